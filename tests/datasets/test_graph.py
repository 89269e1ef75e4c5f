import gzip
import re
from pathlib import Path

import pytest
import torch
from torch_geometric.transforms import Constant, RandomLinkSplit

from padlight import PaddedLinkDataModule
from padlight.datasets import GraphCSV

NODES = "id;age;role;set\n007;41,5;spy;train\n7;35;clerk;test\nx;20;;\n"
EDGES = "source,target,w\n7,007,1\nx,7,5\n007,7,3\n"


def read(nodes=NODES, edges=EDGES, **options):
    Path("nodes.csv").write_text(nodes, "utf-8")
    Path("edges.csv").write_text(edges, "utf-8")
    return GraphCSV(".", **{"targets": ["role"], "split_column": "set", **options})


def test_ids_features_classes_and_split_are_the_files():
    dataset = read(edge_features=["w"])
    graph = dataset[0]
    assert graph.x.tolist() == [[41.5], [35], [20]] and dataset.classes == {"role": ["clerk", "spy"]}
    torch.testing.assert_close(graph.y, torch.tensor([[1], [0], [torch.nan]]), equal_nan=True)
    assert graph.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]] and graph.edge_attr[:, 0].tolist() == [2, 2, 5, 5]
    assert graph.train_mask.tolist() == [True, False, False] and graph.test_mask.tolist() == [False, True, False]
    assert read(directed=True)[0].edge_index.tolist() == [[0, 1, 2], [1, 0, 1]]


def test_a_row_that_holds_the_name_of_a_column_is_not_the_header():
    nodes, edges = ",id,age\n0,FR,1\n1,ID,2\n2,US,3\n", "source,target\nUS,US\n"
    assert read(nodes, edges, targets=None, split_column=None).ids == ["FR", "ID", "US"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": EDGES + "\n07,x,1\n"}, "edges.csv, line 6: no node has the id '07'"),
        ({"nodes": NODES + "7;1;;\n"}, "nodes.csv, line 5: the id '7' is on line 3 too"),
        ({"nodes": NODES.replace("35", "")}, "line 3: age is blank"),
        ({"nodes": NODES.replace("test", "")}, "line 3: set is blank"),
        ({"features": ["age", "Role"]}, "include one of the targets"),
    ],
)
def test_a_fault_is_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(**options)


def test_the_split_follows_its_seed_and_leaves_out_nodes_without_a_label():
    nodes = "id,role\n" + "".join(f"{i},{'ab'[i % 2] if i < 50 else ''}\n" for i in range(60))
    first, again, other = (read(nodes, "source,target\n0,1\n", split_column=None, seed=seed)[0] for seed in (1, 1, 2))
    masks = torch.stack([first.train_mask, first.val_mask, first.test_mask])
    assert masks.sum(1).tolist() == [40, 5, 5] and masks.sum(0).tolist() == [1] * 50 + [0] * 10
    assert first.test_mask.equal(again.test_mask) and not first.test_mask.equal(other.test_mask)


def test_masks_are_the_split_and_no_features():
    rows = [f"{i},{i},{'ab'[i % 2]},{i < 2},{int(i == 2)},{float(i > 3)},{i / 2}" for i in range(6)]
    nodes, edges = "\n".join(["Unnamed: 0,id,role,train_mask,val_mask,test_mask,size", *rows]), "source,target\n0,1\n"
    graph = read(nodes, edges, split_column=None)[0]
    assert graph.x.tolist() == [[i / 2] for i in range(6)]
    assert [graph[f"{part}_mask"].nonzero()[:, 0].tolist() for part in ("train", "val", "test")] == [
        [0, 1],
        [2],
        [4, 5],
    ]
    with pytest.raises(ValueError, match="line 4: val_mask and another mask are both set"):
        read(nodes.replace("a,False,1", "a,True,1"), edges, split_column=None)


@pytest.mark.parametrize(
    "vector", ['"{}, {}, {}"', '"[{},{},{}]"', "[{} {}  {}]", "{} {} {}", "{};{};{}", '"({}, {}, {})"']
)
def test_a_vector_is_several_features(vector):
    nodes = f"id,v,w\n0,{vector.format(0.5, -2, 1e-05)},7\n1,{vector.format(1, 0, 100)},8\n"
    options = {"edges": "source,target\n0,1\n", "targets": None, "split_column": None}
    assert read(nodes, **options)[0].x.equal(torch.tensor([[0.5, -2, 1e-5, 7], [1, 0, 100, 8]]))
    with pytest.raises(ValueError, match="line 4: v is '3', but other rows have a vector of 3"):
        read(nodes + "2,3,9\n", **options)


@pytest.mark.parametrize("number", ["1,250", "1,250,000", "1,250.5", "1 250", "1,25,000"])
def test_a_number_with_thousands_is_no_vector(number):
    with pytest.raises(ValueError, match=f"line 2: v is '{number}', wh"):
        read(f'id,v\n0,"{number}"\n1,"{number}"\n', "source,target\n0,1\n", targets=None, split_column=None)


def test_edges_alone_make_a_graph():
    Path("edges.csv.gz").write_bytes(gzip.compress(EDGES.encode()))
    dataset = GraphCSV(".", directed=True)
    assert dataset.ids == ["7", "007", "x"] and dataset[0].edge_index.tolist() == [[0, 1, 2], [1, 0, 0]]
    with pytest.raises(FileNotFoundError, match="no file nodes"):
        GraphCSV(".", ["role"])
    with pytest.raises(ValueError, match="Name the folder"):
        GraphCSV("edges.csv.gz")


def ring(order, more=""):
    nodes = "id,role\n" + "".join(f"{i},{'ab'[i % 2]}\n" for i in order)
    return nodes, "source,target\n" + "".join(f"{i},{(i + step) % 40}\n" for i in order for step in (1, 2)) + more


def test_the_features_of_the_structure_do_not_depend_on_the_order_of_rows():
    first, second = (read(*ring(order, "0,20\n"), split_column=None)[0] for order in (range(40), range(39, -1, -1)))
    torch.testing.assert_close(first.x, second.x.flip(0))
    assert first.x[:, 0].exp().round().tolist() == [6 if i in (0, 20) else 5 for i in range(40)]


@pytest.mark.parametrize("targets", [None, ["role"]])
@pytest.mark.parametrize("is_drawn", [False, True])
def test_those_features_know_nothing_of_the_links_that_are_scored(targets, is_drawn):
    dataset = read(*ring(range(40)), targets=targets, features=[], split_column=None)
    options = {"link_split": RandomLinkSplit(is_undirected=True)}
    options = options if is_drawn else {"input_test_edges": torch.tensor([[0, 5], [1, 7]])}
    batch = next(iter(PaddedLinkDataModule(dataset, loader="full", **options).test_dataloader()))
    edges = batch.edge_index[:, batch.edge_mask]
    assert edges.size(1) < dataset[0].num_edges
    seen = "source,target\n" + "".join(f"{a},{b}\n" for a, b in edges.t().tolist())
    torch.testing.assert_close(batch.x[batch.node_mask], read(ring(range(40))[0], seen, split_column=None)[0].x)


def test_a_transform_of_those_features_is_refused_for_links():
    dataset = read(*ring(range(40)), split_column=None, transform=Constant())
    with pytest.raises(ValueError, match="would give away the links"):
        PaddedLinkDataModule(dataset, loader="full").setup()


def test_what_tells_no_node_apart_and_masks_by_other_names_are_no_features():
    nodes = "index,id,role,one,Train,is_test\n" + "".join(
        f"{i},{i},{'ab'[i % 2]},1,{i < 3},{i > 2}\n" for i in range(5)
    )
    dataset = read(nodes, "source,target\n0,1\n", split_column=None)
    assert not dataset.features and dataset.structure and dataset[0].test_mask.tolist() == [False] * 3 + [True] * 2
    with pytest.raises(ValueError, match=r"'set' of nodes\.csv holds a split. Pass it as split_column"):
        read(NODES.replace(";;", ";;val"), split_column=None)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("source,target\n1,2.0\n2,3.0\n", "line 2: the id '2.0'"),
        ("source,target,label\n1,2,1\n2,3,0\n", "line 3: label is 0"),
    ],
)
def test_edges_that_would_make_another_graph_are_refused(edges, message):
    Path("Edges.csv").write_text(edges)
    with pytest.raises(ValueError, match=message):
        PaddedLinkDataModule(GraphCSV("."), loader="full").setup()
