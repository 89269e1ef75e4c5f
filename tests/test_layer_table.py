"""Each case of the layer table, trained by a real Trainer and compared with stock PyG in float64, step by step."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Batch

import padlight
from padlight import TraceError
from padlight.runtimes import compile
from padlight.runtimes.rewrites import activations, loops, products

from layer_table import (
    CASES,
    IS_NEWEST_PYG,
    NEWEST_ONLY,
    NOT_ON_IPU,
    NOT_RUN,
    PAGE,
    SECTIONS,
    STATIC,
    Wrapped,
    class_of,
    page,
    pyg_classes,
    small_graphs,
)
from optimiser_support import force_passes
from support import Module, Steps, assert_stock_agrees, budget_for, close, trainer

pytestmark = pytest.mark.filterwarnings("error:(?s).*(runs|run) eagerly, which is slower")

BUDGET = padlight.Budget(59, 150, 8, extra={"item": 37, "link_index": 101})
LEVELS = {"y": "graph", "edge_value": "edge", "node_class": "node"}
ALL_LEVELS = {**LEVELS, "x": "node", "pos": "node", "chosen": "node", "edge_attr": "edge", "edge_type": "edge"}


def loss_of(output, batch):
    flat = output.flatten()
    return (flat.sin() * torch.arange(len(flat)).cos()).sum() / 10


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
    module.check = "off"  # Stock is the oracle here.
    trainer(runtime, max_epochs=1, callbacks=steps, num_sanity_val_steps=0).fit(module, loaders)
    assert len(steps.steps) > 1 or len(data) == 1
    assert bool(steps.outputs) == validate
    if case.is_random:
        assert report_on(case).verdict == "exact"
        return
    assert_stock_agrees(steps.steps, stock, data, loss_of)
    with torch.no_grad():
        for numbers, output in steps.outputs:
            expected = stock.eval()(Batch.from_data_list([data[number] for number in numbers]))
            close(output if output.is_floating_point() else output.long(), expected)  # An IPU narrows integers.


def report_on(case):
    levels = {key: level for key, level in ALL_LEVELS.items() if key in case.data()[0]}
    return padlight.check(Harness(build(case)), case.data(), levels=levels)


def slow_if_like_others(number, name):
    """Layers of one kind share most of their rules, so two cases in three wait for a slow run, as do some variants."""
    is_variant = "," in name and CASES[name] in (*SECTIONS["Convolutions"], *SECTIONS["Models"])
    is_slow = is_variant or number % 3 > 0
    return pytest.param(name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("name", [slow_if_like_others(*each) for each in enumerate(CASES)])
def test_a_case_is_static_or_refused_by_name_as_the_table_says(name):
    case = CASES[name]
    if case.outcome == STATIC:
        return assert_trains_as_stock(case, "static")
    assert_trains_as_stock(case, "eager")
    with pytest.raises(TraceError, match="layer_table.py" if name == "LPFormer" else r"in 'net\.layer"):
        assert_trains_as_stock(case, "static")


# Compiling takes seconds for each case, so that is kept to the layers that need the most rules.
REWRITTEN = ("Cheb", "GPSConv", "HGT", "RGCN", "HeteroBatch", "InstanceNorm, r", "LCM", "LSTM", "Quantile", "TopK")
REWRITTEN += ("GroupAddRev", "DeepGCNLayer, c", "SGFormer", "DenseGCN", "GraphSAGE, l", "VGAE")
STATICS = [name for name, case in CASES.items() if case.outcome == STATIC]


@pytest.mark.parametrize("name", ["GPSConv", "RGCNConv", "SAGEConv, lstm", "TopKPooling"])
@pytest.mark.slow
def test_layers_with_many_rules_are_exact_on_the_emulator(name):
    assert_trains_as_stock(CASES[name], "emulator")


def of_some_rows(output, batch):
    return loss_of(output[1:3] if output.dim() else output, batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", STATICS)
@pytest.mark.rotated
def test_a_case_is_exact_with_every_pass_forced_on_it(monkeypatch, name):
    """Most slots are padding and most rows reach no result, so that nearly every tensor is trimmed."""
    force_passes(monkeypatch)
    case, steps = CASES[name], Steps()
    data, module = case.data(), Harness(build(case))
    module.training_step = lambda batch: of_some_rows(module(batch), batch)
    module.check = "error" if case.is_random else "off"
    budget = padlight.Budget(159, 450, 5, extra={"item": 137, "link_index": 301})
    levels = {key: level for key, level in LEVELS.items() if key in data[0]}
    loaders = padlight.PaddedDataModule(data, budget=budget, shuffle=False, levels=levels)
    trainer("static", max_epochs=1, callbacks=steps).fit(module, loaders)
    if not case.is_random:
        assert_stock_agrees(steps.steps, build(case), data, of_some_rows)


@pytest.mark.slow
def test_features_that_a_norm_adds_up_may_be_trimmed_for_another_reader(monkeypatch):
    test_a_case_is_exact_with_every_pass_forced_on_it(monkeypatch, "GPSENodeEncoder")


@pytest.mark.slow
def test_rounding_in_a_gradient_that_is_zero_is_no_fault():
    assert report_on(CASES["XConv, one neighbour"])


def stock_results(net, data):
    batch = Batch.from_data_list(data)
    loss = loss_of(net(batch), batch)
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in net.named_parameters() if p.grad is not None}, net.state_dict()


def static_results(net, data, budget):
    steps, loaders = Steps(), DataLoader([padlight.pad(data, budget, levels=ALL_LEVELS)], batch_size=None)
    module = Harness(net)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), lr=0)
    trainer("static", max_epochs=1, callbacks=steps).fit(module, loaders)
    ((_, *results),) = steps.steps
    return tuple(results)


def is_finite(results):
    loss, gradients, state = results
    return all(tensor.isfinite().all() for tensor in (loss, *gradients.values(), *state.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in STATICS if CASES[n].data is small_graphs and not CASES[n].is_random])
@pytest.mark.rotated
def test_a_case_is_exact_with_the_least_padding_and_with_the_fewest_real_rows(name):
    case, data = CASES[name], small_graphs()[:6]
    close(static_results(build(case), data, budget_for(data)), stock_results(build(case), data))

    lone = [data[1].edge_subgraph(torch.zeros(2, dtype=torch.bool))]
    try:
        expected = stock_results(build(case), lone)
    except (ValueError, RuntimeError, IndexError):
        return
    if is_finite(expected):
        # The trace of this layer takes it that some graph has two nodes.
        with pytest.warns(UserWarning, match="run eagerly") if name == "LCMAggregation" else nullcontext():
            found = static_results(build(case), lone, padlight.Budget(14, 23, 3))
        assert is_finite(found)
        close(found[0], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.rotated
def test_check_and_the_other_runtimes_agree_with_the_table(name):
    case = CASES[name]
    report = report_on(case)
    assert (report.verdict, report.static) == ("exact", case.outcome == STATIC), report
    if case.outcome == STATIC:
        assert_trains_as_stock(case, "static", validate=True)
        try:
            assert_trains_as_stock(case, "emulator", validate=True)
        except TraceError as refusal:
            assert case.name in NOT_ON_IPU, refusal
        else:
            assert case.name not in NOT_ON_IPU


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("name", [name for name in STATICS if name.startswith(REWRITTEN)])
def test_a_static_case_is_exact_when_compiled(name):
    assert_trains_as_stock(CASES[name], "compiled")


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="compiling needs torch 2.11")
@pytest.mark.parametrize(
    ("name", "code"),
    [pytest.param(name, "rewritten", marks=pytest.mark.rotated) for name in STATICS]
    + [
        pytest.param(name, code, marks=pytest.mark.rotated)
        for name in STATICS
        if name.startswith(REWRITTEN)
        for code in ("serial", "parallel")
    ],
)
def test_the_rewrites_for_float32_agree_with_the_trace(monkeypatch, name, code):
    """They are made to apply to small tensors too. If the comparison finds other numbers, its warning is an error."""
    torch.set_default_dtype(torch.float32)
    of_products = {"_FEW_COLUMNS": 4, "_ROWS_IN_A_PART": 4, "_ONEDNN_WORK": 500, "_WIDE_ROW": 8, "_MANY_ROWS": 8}
    of_products.update(_AVX2_FACTOR=1, _CACHED_ENTRIES=600)
    of_loops = {"_LARGE": 1, "_REPEATS": 2}
    for module, limits in [(loops, of_loops), (products, of_products), (activations, {"_LARGE": 1})]:
        for key, value in limits.items():
            monkeypatch.setattr(module, key, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 if code == "serial" else 2)
    monkeypatch.setattr(products, "prefers_onednn", torch.backends.mkldnn.is_available)
    force_passes(monkeypatch)
    monkeypatch.setattr(compile, "runs_serially", lambda graph: code == "serial")
    made, build_library = [], (lambda graph, *_: graph.forward) if code == "rewritten" else compile.compile_library
    monkeypatch.setattr(compile, "compile_library", lambda *args: made.append(build_library(*args)) or made[-1])
    case = CASES[name]
    data = [each.apply(lambda t: t.float() if t.is_floating_point() else t) for each in case.data()]
    levels = {key: level for key, level in LEVELS.items() if key in data[0]}
    module = Harness(build(case), dtype=torch.float32)
    module.check = "off"
    trainer("compiled", max_steps=1).fit(module, padlight.PaddedDataModule(data, budget=BUDGET, levels=levels))
    assert made


def test_the_table_has_every_class_and_most_of_it_is_static():
    not_run = {name for names in NOT_RUN.values() for name in names.split()}
    not_run |= set() if IS_NEWEST_PYG else {"GRetriever", *NEWEST_ONLY}
    assert pyg_classes() - not_run - set(map(class_of, CASES.values())) == set()
    assert len(STATICS) >= 0.94 * len(CASES)


@pytest.mark.skipif(not IS_NEWEST_PYG, reason="the page lists the classes of the newest PyG")
def test_the_page_is_up_to_date():
    assert PAGE.read_text("utf-8") == page(), "run `python tests/layer_table.py`"
