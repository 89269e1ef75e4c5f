"""Each file gives the results of stock PyG on batches that `export` has never seen."""

import random

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

import padlight

from export_support import (
    MODELS,
    RELATIONS,
    Net,
    examples,
    field,
    graph,
    hetero_graph,
    loaded,
    needs_export,
    stock_outputs,
    unseen,
)
from support import sequential

pytestmark = needs_export


def cases(*quick):
    pairs = [(name, suffix) for name in MODELS for suffix in ("pt2", "onnx")]
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


@pytest.mark.parametrize(("name", "suffix"), cases(("gine", "onnx"), ("max_without_size", "pt2")))
@pytest.mark.rotated(shares=8)
def test_any_batch_size_runs(name, suffix, tmp_path):
    make, model, path = hetero_graph if "hetero" in name else graph, MODELS[name](), tmp_path / f"model.{suffix}"
    exported = padlight.export(model, examples(make), path)
    assert not {"y", "smiles"} & exported.inputs.keys()
    file = loaded(path)
    for graphs in unseen(make):
        batch = Batch.from_data_list(graphs)
        found = file({name: field(batch, name) for name in exported.inputs})
        assert list(found) == list(exported.outputs)
        torch.testing.assert_close(found, stock_outputs(model, graphs), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("name", "suffix"), cases(("mean_without_size", "pt2")))
@pytest.mark.rotated(shares=8)
def test_a_fixed_budget_runs_whatever_the_padding_holds(name, suffix, tmp_path):
    make, model, path = hetero_graph if "hetero" in name else graph, MODELS[name](), tmp_path / f"model.{suffix}"
    budget, levels = padlight.Budget(40, 70, 8), {"x": "node", "z": "node", "bond": "edge", "edge_weight": "edge"}
    if "hetero" in name:
        budget, levels = padlight.Budget({"paper": 40, "author": 30}, dict.fromkeys(RELATIONS, 70), 8), {"x": "node"}
    levels["y"] = "graph"
    exported = padlight.export(model, examples(make), path, budget=budget)
    assert not any("num" in shape or "*" in shape for part in exported for shape in part.values())
    file = loaded(path)
    for graphs in unseen(make)[:-1]:
        batch, expected = padlight.pad(graphs, budget, levels=levels), stock_outputs(model, graphs)
        found = file({name: field(batch, name) for name in exported.inputs})
        real = {name: value[: len(expected[name])] for name, value in found.items()}
        torch.testing.assert_close(real, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "add",
    [
        lambda zeros, index, rows: zeros.index_add_(0, index, rows),
        lambda zeros, index, rows: zeros.t().index_add(1, index, rows.t(), alpha=2).t(),
        lambda zeros, index, rows: zeros.index_put_((index - len(zeros),), rows, accumulate=True),
        lambda zeros, index, rows: scatter(rows, index, dim_size=len(zeros)),
    ],
)
def test_threads_of_onnxruntime_lose_no_part_of_a_sum(add, tmp_path):
    model = Net(lambda _, b: add(torch.zeros_like(b.x), b.edge_index[1], b.x[b.edge_index[0]]))
    padlight.export(model, examples(), tmp_path / "model.onnx")
    onnxruntime, large = pytest.importorskip("onnxruntime"), graph(3, 2_000_000)
    options, large.x = onnxruntime.SessionOptions(), torch.ones(3, 4)
    options.intra_op_num_threads = 4
    session, expected = onnxruntime.InferenceSession(tmp_path / "model.onnx", options), model(large)
    for _ in range(10):
        (found,) = session.run(None, {"x": large.x.numpy(), "edge_index": large.edge_index.numpy()})
        assert torch.from_numpy(found).equal(expected)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, padlight.Budget(40, 70, 8)])
def test_fields_that_no_file_can_take_do_no_harm_unless_they_are_read(budget, tmp_path):
    def make(nodes, edges):
        return Data(
            notes={"mass": torch.rand(nodes)}, adj=torch.eye(nodes).to_sparse(), **graph(nodes, edges).to_dict()
        )

    exported = padlight.export(MODELS["sage_nodes"](), examples(make), tmp_path / "model.pt2", budget=budget)
    assert exported.inputs.keys() - {"node_mask", "edge_mask"} == {"x", "edge_index"}


def test_a_sequential_keeps_its_own_forward_after_the_seed_is_set_again(tmp_path):
    state = random.getstate()
    sequential("x", [(torch.tanh, "x -> x")])
    model = Net(lambda self, batch: self.net(batch.x), net=sequential("x", [(torch.tanh, "x -> x"), torch.neg]))
    random.setstate(state)
    padlight.export(model, examples(), tmp_path / "model.pt2")
    x = torch.randn(3, 4)
    (found,) = torch.export.load(tmp_path / "model.pt2").module()(x=x).values()
    torch.testing.assert_close(found, -x.tanh())
