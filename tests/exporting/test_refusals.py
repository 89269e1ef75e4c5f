"""What cannot be exported is refused by name, and the folder stays as it was."""

import functools
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch

import padlight
from padlight import InexactError, TraceError

from export_support import Net, examples, graph, loaded, needs_export, task

BUDGET = padlight.Budget(40, 70, 8)
slow = pytest.mark.slow


def net(function):
    return Net(lambda self, batch: function(self.linear(batch.x), batch), linear=nn.Linear(4, 2))


@functools.lru_cache(maxsize=None)
def own_operator():
    twice = torch.library.custom_op(
        "export_test::twice", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    twice.register_fake(torch.empty_like)
    return twice


def case(function, error, message, budget=None, suffix="pt2", marks=slow):
    return pytest.param(function, error, message, budget, suffix, marks=marks, id=f"{message}-{bool(budget)}-{suffix}")


@needs_export
@pytest.mark.parametrize(
    ("function", "error", "message", "budget", "suffix"),
    [
        case(lambda x, b: x if x.sum() > 0 else -x, TraceError, "(?s)values of a tensor.*x.sum", marks=()),
        case(lambda x, b: x if x.sum() > 0 else -x, TraceError, "(?s)fixed budget.*x.sum", BUDGET),
        # No batch of the comparison is as large as these ask for.
        case(lambda x, b: x if len(x) < 5000 else -x, TraceError, "depends on a size", suffix="onnx"),
        case(lambda x, b: x if len(x) != 5000 else -x, TraceError, "depends on a size"),
        case(lambda x, b: x if b.num_edges < 9 * len(x) else -x, TraceError, "num_edges < 9.num_nodes", marks=()),
        case(lambda x, b: x if len(x) != 38 else -x, TraceError, "(?s)holds only if.*38", BUDGET),
        case(lambda x, b: x if b.num_graphs > 1 else -x, InexactError, "on one graph, its output has", marks=()),
        case(lambda x, b: x if b.num_edges else -x, InexactError, "on a graph without edges"),
        case(lambda x, b: x if b.num_edges else -x, InexactError, "on a graph without edges", BUDGET),
        case(lambda x, b: x if b.num_edges != 1 else -x, InexactError, "one node with a self-loop"),
        case(lambda x, b: x if len(x) > 1 else -x, InexactError, "on a graph of one node", suffix="onnx"),
        case(lambda x, b: F.dropout(x), InexactError, "random draws"),
        case(lambda x, b: x * len(b.smiles[0]), TraceError, "(?s)smiles.*takes no text", marks=()),
        case(lambda x, b: x * len(b.smiles[0]), TraceError, "(?s)smiles.*takes no text", BUDGET),
        case(lambda x, b: x[x[:, 0] > 0], TraceError, "rows of its output depends on values", BUDGET),
        case(lambda x, b: {"x": x, "names": b.smiles}, TypeError, "output_names_0 is a str", marks=()),
        case(lambda x, b: x, ValueError, "Raise num_nodes to 4", padlight.Budget(3, 70, 8), marks=()),
        case(lambda x, b: own_operator()(x), TraceError, "operator export_test.twice"),
        case(lambda x, b: x.index_put((b.batch, b.batch * 0), x[:, 1], True), TraceError, "threads", suffix="onnx"),
        case(lambda x, b: torch.special.bessel_j0(x), TraceError, "to ONNX.*bessel_j0", suffix="onnx"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_old_file(function, error, message, budget, suffix, tmp_path, capfd):
    path = tmp_path / f"model.{suffix}"
    path.write_text("old")
    with pytest.raises(error, match=message):
        padlight.export(net(function), examples(), path, budget=budget, overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    assert capfd.readouterr() == ("", "")


@needs_export
def test_modules_that_no_file_can_stand_for_are_refused(tmp_path):
    path = tmp_path / "new" / "model.pt2"
    with pytest.raises(ValueError, match="lazy weight"):
        padlight.export(gnn.GCN(-1, 2, 1), examples(), path)
    with pytest.raises(TraceError, match="input_grads"):
        padlight.export(task(gnn.GCN(4, 2, 1), input_grads=["x"]), examples(), path)
    with pytest.raises(TraceError, match="cached=True"):
        padlight.export(gnn.GCNConv(4, 2, cached=True), examples(), path)
    data = padlight.PaddedNodeDataModule(graph(30, 60), torch.arange(12), num_neighbors=[2], batch_size=4)
    with pytest.raises(TraceError, match="seeds"):
        padlight.export(net(lambda x, b: x[: b.batch_size]), data.train_dataloader(), path)
    with pytest.raises(ValueError, match=r"ends in \.onnx or \.pt2"):
        padlight.export(gnn.GCN(4, 2, 1), examples(), tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


@needs_export
def test_a_file_is_replaced_only_if_asked_and_the_module_stays_as_it_is(tmp_path):
    model, path, graphs = gnn.MLP([4, 8, 2], dropout=0.5), tmp_path / "model.pt2", examples()
    path.write_text("old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        padlight.export(model, graphs, path)
    assert path.read_text() == "old"
    before, generator = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    exported = padlight.export(model, graphs, path, lambda module, batch: module(batch.x), overwrite=True)
    assert exported == ({"x": "float32[num_nodes, 4]"}, {"output": "float32[num_nodes, 2]"})
    assert model.training and torch.get_rng_state().equal(generator) and list(tmp_path.iterdir()) == [path]
    torch.testing.assert_close(dict(model.state_dict()), before)
    torch.testing.assert_close(loaded(path)({"x": graphs[0].x})["output"], model.eval()(graphs[0].x))
    assert torch.export.load(path).example_inputs is None


@needs_export
@slow
@pytest.mark.parametrize("budget", [None, BUDGET])
def test_a_program_runs_where_padlight_and_pyg_cannot_be_imported(budget, tmp_path):
    model, graphs = task(gnn.GCN(4, 8, 2), pool="mean").eval(), examples()
    names = padlight.export(model, graphs, tmp_path / "model.pt2", budget=budget).inputs
    batch = padlight.pad(graphs, budget) if budget else Batch.from_data_list(graphs)
    torch.save([{name: batch[name] for name in names}, model(batch)], tmp_path / "case.pt")
    script = """
import sys
sys.modules.update(padlight=None, torch_geometric=None, lightning=None)
import torch
inputs, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(**inputs)["output"][:4], expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.mark.skipif(torch.__version__ >= "2.11", reason="torch can export")
def test_an_old_torch_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"needs torch 2\.11"):
        padlight.export(gnn.GCN(4, 2, 1), examples(), tmp_path / "model.pt2")
