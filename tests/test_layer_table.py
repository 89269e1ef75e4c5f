"""Each case of the layer table, trained by a real Trainer and compared with stock PyG in float64, step by step."""

import pytest
import torch
from torch_geometric.data import Batch

import padlight
from padlight import InexactError, TraceError

from layer_table import (
    CASES,
    EAGER,
    IS_NEWEST_PYG,
    NEWEST_ONLY,
    NOT_ON_IPU,
    NOT_RUN,
    PAGE,
    REFUSED,
    SECTIONS,
    STATIC,
    Wrapped,
    class_of,
    page,
    pyg_classes,
    small_graphs,
)
from support import Module, Steps, assert_stock_agrees, budget_for, close, trainer

BUDGET = padlight.Budget(59, 150, 8, extra={"item": 37, "link_index": 101})
LEVELS = {"y": "graph", "edge_value": "edge", "node_class": "node"}
ALL_LEVELS = {**LEVELS, "x": "node", "pos": "node", "chosen": "node", "edge_attr": "edge", "edge_type": "edge"}


def loss_of(output, batch):
    if output.dim() == 0:
        return output
    masks = [batch[key] for key in ("node_mask", "edge_mask", "graph_mask") if key in batch]
    real = next((mask for mask in masks if len(mask) == len(output)), None)
    output = output.flatten(1) if output.dim() > 1 else output[:, None]
    output = output if real is None else torch.where(real[:, None], output, 0)
    return (output.sin() * torch.arange(output.numel()).view_as(output).cos()).sum() / 10


class Harness(Module):
    def training_step(self, batch):
        return loss_of(self(batch), batch)

    def validation_step(self, batch):
        return self(batch)


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Outputs(Steps):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, *args):
        self.outputs.append((batch.number[batch.graph_mask].tolist(), outputs.clone()))


def build(case):
    torch.manual_seed(0)
    return Wrapped(case)


def assert_trains_as_stock(case, runtime, validate=False):
    data, steps, stock = case.data(), Outputs(), build(case)
    levels = {key: level for key, level in LEVELS.items() if key in data[0]}
    loaders = padlight.PaddedDataModule(data, data if validate else None, budget=BUDGET, shuffle=False, levels=levels)
    module = Harness(build(case))
    trainer(runtime, max_epochs=1, callbacks=steps, num_sanity_val_steps=0).fit(module, loaders)
    assert len(steps.steps) > 1 or len(data) == 1
    assert_stock_agrees(steps.steps, stock, data, loss_of)
    module.eval(), stock.eval()
    with torch.no_grad():
        if not validate:
            batch = padlight.pad(data[:6], BUDGET, levels=levels)
            with padlight.padded(module, batch):
                steps.outputs.append((range(len(data[:6])), module(batch)))
        assert steps.outputs
        for numbers, output in steps.outputs:
            expected = stock(Batch.from_data_list([data[number] for number in numbers]))
            close(output[: len(expected)] if output.dim() else output, expected)


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_exact_or_refused_by_name_as_the_table_says(name):
    case = CASES[name]
    if case.outcome == STATIC:
        return assert_trains_as_stock(case, "static")
    if case.outcome == EAGER:
        assert_trains_as_stock(case, "eager")
    with pytest.raises(TraceError if case.outcome == EAGER else InexactError) as refusal:
        assert_trains_as_stock(case, "static")
    # A class is named as the module at fault, and anything else by its line.
    is_class = class_of(case) in pyg_classes() and "loss" not in name and "head" not in name
    assert ("in 'net.layer" if is_class else "layer_table.py") in str(refusal.value)


# Compiling takes seconds for each case, so that is kept to the layers whose stand-ins do most.
REWRITTEN = ("Cheb", "GPSConv", "HGT", "RGCN", "HeteroBatch", "InstanceNorm, r", "LCM", "LSTM", "Quantile", "TopK")
REWRITTEN += ("GroupAddRev", "DeepGCNLayer, c", "SGFormer", "DenseGCN", "GraphSAGE, l", "VGAE")
STATICS = [name for name, case in CASES.items() if case.outcome == STATIC]


@pytest.mark.parametrize("name", ["GPSConv", "RGCNConv", "SAGEConv, lstm", "TopKPooling"])
def test_adapted_layers_are_exact_on_the_emulator(name):
    assert_trains_as_stock(CASES[name], "emulator")


def loss_and_gradients(net, batch):
    with padlight.padded(net, batch):
        loss = loss_of(net(batch), batch)
    loss.backward()
    return [loss.detach(), *(p.grad for p in net.parameters() if p.grad is not None), *net.buffers()]


def is_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


def slow_unless_it_reduces(name):
    reduces = CASES[name] in (*SECTIONS["Norms"], *SECTIONS["Pooling"])
    return name if reduces else pytest.param(name, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [slow_unless_it_reduces(name) for name in STATICS if CASES[name].data is small_graphs])
def test_a_case_is_exact_with_the_least_padding_and_with_the_fewest_real_rows(name):
    case, data = CASES[name], small_graphs()[:6]
    found = loss_and_gradients(build(case), padlight.pad(data, budget_for(data), levels=ALL_LEVELS))
    close(found, loss_and_gradients(build(case), Batch.from_data_list(data)))

    lone = [data[1].edge_subgraph(torch.zeros(2, dtype=torch.bool))]
    found = loss_and_gradients(build(case), padlight.pad(lone, padlight.Budget(14, 23, 3), levels=ALL_LEVELS))
    try:
        expected = loss_and_gradients(build(case), Batch.from_data_list(lone))
    except (ValueError, RuntimeError, IndexError):
        # As BatchNorm does on one row. A short last batch must still do no harm.
        assert is_finite(found)
    else:
        if is_finite(expected):
            assert is_finite(found)
            close(found[0], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_check_and_the_other_runtimes_agree_with_the_table(name):
    case = CASES[name]
    levels = {key: level for key, level in ALL_LEVELS.items() if key in case.data()[0]}
    report = padlight.check(Harness(build(case)), case.data(), levels=levels)
    assert report.verdict == ("wrong" if case.outcome == REFUSED else "exact"), report
    if case.outcome != REFUSED:
        assert report.static == (case.outcome == STATIC), report
    if case.outcome == STATIC:
        assert_trains_as_stock(case, "static", validate=True)
        try:
            assert_trains_as_stock(case, "emulator", validate=True)
        except TraceError as refusal:
            assert case.name in NOT_ON_IPU, refusal
        else:
            assert case.name not in NOT_ON_IPU


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in STATICS if name.startswith(REWRITTEN)])
def test_a_static_case_is_exact_when_compiled(name):
    assert_trains_as_stock(CASES[name], "compiled")


def test_the_table_has_every_class_and_most_of_it_is_static():
    not_run = {name for names in NOT_RUN.values() for name in names.split()}
    not_run |= set() if IS_NEWEST_PYG else {"GRetriever", *NEWEST_ONLY}
    assert pyg_classes() - not_run - set(map(class_of, CASES.values())) == set()
    assert len(STATICS) >= 0.85 * len(CASES)


@pytest.mark.skipif(not IS_NEWEST_PYG, reason="the page lists the classes of the newest PyG")
def test_the_page_is_up_to_date():
    assert PAGE.read_text("utf-8") == page(), "run `python tests/layer_table.py`"
