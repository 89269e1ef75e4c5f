"""Each file gives the results of stock PyG on batches that `export` has never seen."""

import pytest
import torch
from torch_geometric.data import Batch

import padlight

from export_support import (
    MODELS,
    RELATIONS,
    examples,
    field,
    graph,
    hetero_graph,
    loaded,
    needs_export,
    stock_outputs,
    unseen,
)

pytestmark = needs_export


def cases(*quick):
    pairs = [(name, suffix) for name in MODELS for suffix in ("pt2", "onnx")]
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


@pytest.mark.parametrize(("name", "suffix"), cases(("gine", "onnx"), ("max_without_size", "pt2")))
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
