"""Each case of the layer table, trained by a real Trainer and compared with stock PyG in float64, step by step."""

import copy

import pytest
import torch
from torch_geometric.data import Batch

import padlight
from padlight import InexactError, TraceError

from layer_table import CASES, EAGER, REFUSED, STATIC, Wrapped, class_of, pyg_classes, small_graphs
from support import Module, Steps, assert_stock_agrees, close, trainer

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


LONE = [name for name, case in CASES.items() if case.outcome == STATIC and case.data is small_graphs]


@pytest.mark.parametrize("name", LONE)
def test_a_batch_of_one_node_and_no_edges_is_exact_or_at_least_finite(name):
    """Where stock PyG fails on so few rows, as BatchNorm does, a short last batch must still do no harm."""
    net, stock, data = build(CASES[name]), build(CASES[name]), small_graphs()
    lone = data[1].edge_subgraph(torch.zeros(2, dtype=torch.bool))
    batch = padlight.pad([lone], padlight.Budget(14, 23, 3), levels=ALL_LEVELS)
    with padlight.padded(net, batch):
        loss = loss_of(net(batch), batch)
    loss.backward()
    found = [loss.detach(), *(p.grad for p in net.parameters() if p.grad is not None), *net.buffers()]
    try:
        plain = Batch.from_data_list([lone])
        expected = loss_of(stock(plain), plain)
    except (ValueError, RuntimeError, IndexError):
        expected = torch.tensor(torch.nan)
    assert all(tensor.isfinite().all() for tensor in found)
    if expected.isfinite():
        close(loss, expected)
