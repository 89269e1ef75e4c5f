import re
from pathlib import Path

import pytest
import torch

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
