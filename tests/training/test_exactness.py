"""Whole runs of real Trainers against stock, unpadded, eager PyG in float64."""

import copy

import pytest
import torch
import torchmetrics
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.datasets import TUDataset
from torch_geometric.nn import GAT, global_mean_pool

from padlight import Budget, PaddedDataModule, Target, collect

from support import (
    EMULATOR_IF_SLOW,
    RUNTIMES,
    Module,
    Steps,
    assert_stock_agrees,
    close,
    count_traces,
    graph,
    graphs,
    trainer,
)

CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
ON_CUDA = [pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda eager", "cuda", "cuda compiled")]
COMPILED = pytest.param("compiled", marks=pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor"))


def three_targets():
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    return {
        "graph": Target("y", "graph", nn.MSELoss(), {"mae": torchmetrics.MeanAbsoluteError()}),
        "node": Target("node_class", "node", nn.CrossEntropyLoss(CLASS_WEIGHTS.clone()), {"acc": accuracy}, weight=0.5),
        "edge": Target("edge_value", "edge", F.l1_loss, {"r2": torchmetrics.R2Score()}, weight=2.0),
    }


def with_missing_labels(data):
    for part in data:
        part.edge_value[::3] = float("nan")
        if part.number % 7 == 3:
            part.y[:] = float("nan")
    return data


def stock_values(output, batch):
    has_y, has_edge = ~batch.y.isnan(), ~batch.edge_value.isnan()
    edge_output, edge_labels = output["edge_value"][has_edge, 0], batch.edge_value[has_edge]
    values = {
        "graph_loss": F.mse_loss(output["y"][has_y], batch.y[has_y]),
        "node_loss": F.cross_entropy(output["node_class"], batch.node_class, CLASS_WEIGHTS),
        "edge_loss": F.l1_loss(edge_output, edge_labels),
        "graph_mae": F.l1_loss(output["y"][has_y], batch.y[has_y]),
        "node_acc": (output["node_class"].argmax(1) == batch.node_class).double().mean(),
        "edge_r2": 1 - F.mse_loss(edge_output, edge_labels) / edge_labels.var(unbiased=False),
    }
    return {**values, "loss": values["graph_loss"] + 0.5 * values["node_loss"] + 2 * values["edge_loss"]}


def assert_logged(logged, stage, output, batch):
    for name, value in stock_values(output, batch).items():
        # torchmetrics divides its integer counts in float32.
        close(float(logged[f"{stage}_{name}"]), value.item(), 1e-7 if name.endswith("acc") else 1e-9)


@pytest.mark.parametrize("runtime", [*RUNTIMES, COMPILED, *ON_CUDA])
def test_fit_validate_test_and_predict_equal_stock(runtime):
    train, held_out = with_missing_labels(graphs(42)), with_missing_labels(graphs(19, seed=1))
    data = PaddedDataModule(train, held_out, held_out, held_out, batch_size=8)
    module, steps = Module(targets=three_targets()), Steps()
    stock = copy.deepcopy(module.net)
    run = trainer(runtime, callbacks=[steps])
    run.fit(module, data)

    seen = assert_stock_agrees(steps.steps, stock, train, lambda *args: stock_values(*args)["loss"])
    assert len(seen) == 12
    outputs = {key: torch.cat([output[key] for output, _ in seen[6:]]) for key in seen[0][0]}
    last_epoch = Batch.from_data_list([part for _, batch in seen[6:] for part in batch.to_data_list()])
    assert_logged(run.callback_metrics, "train", outputs, last_epoch)

    whole = Batch.from_data_list(held_out)
    expected = {key: value.detach() for key, value in stock.eval()(whole).items()}
    assert_logged(run.callback_metrics, "val", expected, whole)
    assert_logged(run.validate(module, data, verbose=False)[0], "val", expected, whole)
    assert_logged(run.test(module, data, verbose=False)[0], "test", expected, whole)
    predictions = collect(run.predict(module, data))
    close(predictions.output, expected)
    owners = {"y": torch.arange(19), "node_class": whole.batch, "edge_value": whole.batch[whole.edge_index[0]]}
    close(predictions.index, owners)
    assert list(module.state_dict()) == [f"net.{key}" for key in stock.state_dict()]


def test_class_weights_serve_a_fit_after_a_validation():
    def loss(output, batch):
        return F.cross_entropy(output["node_class"], batch.node_class, CLASS_WEIGHTS)

    train, steps = graphs(12), Steps()
    module = Module(targets=Target("node_class", "node", nn.CrossEntropyLoss(CLASS_WEIGHTS.float())))
    stock, data = copy.deepcopy(module.net), PaddedDataModule(train, train, batch_size=4)
    trainer().validate(module, data, verbose=False)
    trainer(callbacks=[steps]).fit(module, data)
    assert_stock_agrees(steps.steps, stock, train, loss)


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW)
@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(2, 9)), min_size=6, max_size=12),
    st.sampled_from([None, (40, 40, 40), (40, 40, 4), (19, 28, 4), (25, 61, 5), (200, 300, 7)]),
)
def test_any_graphs_and_budget_train_as_stock(runtime, sizes, budget):
    torch.manual_seed(0)
    train = [graph(nodes, edges, index) for index, (nodes, edges) in enumerate(sizes)]
    data = PaddedDataModule(train, batch_size=3, budget=budget and Budget(*budget), levels={"y": "graph"})
    module, steps = Module(), Steps()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[steps]).fit(module, data)
    assume(all(len(numbers) > 1 for numbers, *_ in steps.steps))  # Stock BatchNorm refuses a single row.
    assert_stock_agrees(steps.steps, stock, train)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.gnn, self.head = GAT(7, 8, 2, norm="batch_norm", act="tanh", heads=2, edge_dim=4), nn.Linear(8, 2)

    def forward(self, batch):
        return self.head(global_mean_pool(self.gnn(batch.x, batch.edge_index, edge_attr=batch.edge_attr), batch.batch))


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW)
def test_real_molecules_train_as_stock(runtime, public_data):
    molecules = [part.apply(torch.Tensor.double, "x", "edge_attr") for part in TUDataset(public_data("MUTAG"), "MUTAG")]
    for number, part in enumerate(molecules):
        part.number = number
    module, steps = Module(Classifier(), Target("y", "graph", F.cross_entropy)), Steps()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[steps], precision="64-true").fit(module, PaddedDataModule(dataset=molecules))
    assert_stock_agrees(steps.steps, stock, molecules, lambda output, batch: F.cross_entropy(output, batch.y))


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW[1:])
def test_a_whole_fit_traces_each_stage_once(runtime, monkeypatch):
    traces, calls, module = count_traces(monkeypatch), [], Module()
    module.net.register_forward_hook(lambda net, *_: calls.append(net.training))
    trainer(runtime, max_epochs=4).fit(module, PaddedDataModule(graphs(30), graphs(21), batch_size=8))
    assert [settings.differentiate for settings in traces] == [False, True]
    assert calls == [False] * 2 + ([True] * 4 + [False] * 3) * 4
