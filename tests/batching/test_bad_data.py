import pytest
import torch
from torch_geometric.data import HeteroData

from padlight import Budget, PaddedDataModule

from support import Lazy, graph, graphs

FAULTS = {
    "index too high": ("edge_index", lambda g: g.edge_index + 5, "index .* only 5 node rows.*Number each"),
    "negative index": ("edge_index", lambda g: g.edge_index - 9, "index -.*Number each"),
    "other dtype": ("x", lambda g: g.x.float(), "float32.*float64.*one dtype and width"),
    "other width": ("x", lambda g: g.x[:, :3], r"\[\*, 3\].*\[\*, 4\].*one dtype and width"),
    "other rank": ("y", lambda g: g.y[0], r"\[\*\].*\[\*, 1\].*one dtype and width"),
    "text for a number": ("number", lambda g: "7", "object.*number.*exclude_keys"),
    "missing field": ("y", lambda g: None, "lacks.*Give it to every graph"),
    "extra field": ("note", lambda g: 1, "has the field.*Give it to every graph"),
    "too few edge rows": ("edge_attr", lambda g: g.edge_attr[1:], "7 rows.*needs 8.*Mend"),
    "too few node rows": ("node_class", lambda g: g.node_class[1:], "4 rows.*node-level field needs 5.*Mend"),
    "two labels": ("y", lambda g: g.y.repeat(2, 1), "2 rows.*graph-level field needs 1.*Mend"),
}


@pytest.mark.parametrize("wrap", [list, Lazy])
@pytest.mark.parametrize("fault", FAULTS)
def test_setup_names_the_graph_the_field_and_the_remedy(fault, wrap):
    key, spoil, message = FAULTS[fault]
    data = graphs(300)
    data[270] = graph(5, 8)
    data[270][key] = spoil(data[270])
    with pytest.raises(ValueError, match=message) as caught:
        PaddedDataModule(graphs(10), wrap(data)).setup("fit")
    assert "Graph 270 of val_dataset" in str(caught.value) and repr(key) in str(caught.value)


def test_an_empty_dataset():
    with pytest.raises(ValueError, match="no graphs in test_dataset"):
        PaddedDataModule(graphs(10), test_dataset=[]).setup("fit")
    with pytest.raises(ValueError, match="has no data"):
        PaddedDataModule().setup("fit")


def test_a_graph_over_the_budget():
    data = [*graphs(6), graph(30, 4)]
    with pytest.raises(ValueError, match=r"Graph 6 of test_dataset has 30 nodes.*Raise num_nodes to 31"):
        PaddedDataModule(graphs(10), test_dataset=data, budget=Budget(30, 99, 4)).setup("fit")


@pytest.mark.parametrize("key", ["node_mask", "edge_mask", "graph_mask", "ptr"])
def test_a_field_that_collides_with_a_mask_name(key):
    data = graphs(6)
    for part in data:
        part[key] = torch.ones(1, dtype=torch.bool)
    with pytest.raises(ValueError, match=f"Graph 0 of train_dataset has a field '{key}'.*Rename"):
        PaddedDataModule(data).setup("fit")
    PaddedDataModule(data, exclude_keys=[key]).setup("fit")


def test_splits_that_disagree():
    with pytest.raises(ValueError, match=r"Graph 0 of val_dataset has a torch\.float32 .* as 'x'"):
        PaddedDataModule(graphs(6), [part.apply(torch.Tensor.float, "x") for part in graphs(6)]).setup("fit")


def test_what_cannot_be_padded():
    with pytest.raises(TypeError, match="Graph 1 of train_dataset is a HeteroData"):
        PaddedDataModule([*graphs(1), HeteroData()]).setup("fit")
    with pytest.raises(TypeError, match="Got a Data as train_dataset"):
        PaddedDataModule(graph(3, 3)).setup("fit")
    nested = graph(3, 4)
    nested.parts = torch.ones(2, 2, 2).to_sparse()
    with pytest.raises(TypeError, match=r"sparse or nested Tensor as 'parts'.*exclude_keys"):
        PaddedDataModule([nested]).setup("fit")
    pairs = graph(3, 4)
    pairs.edge_index = pairs.edge_index.t()
    with pytest.raises(ValueError, match=r"\[2, num_edges\]"):
        PaddedDataModule([pairs]).setup("fit")
