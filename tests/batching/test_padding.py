import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

from padlight import Budget, pad, unpad

from support import budget_for, graph, graph_lists, graphs

SPARE = st.integers(0, 9)


def assert_same_graphs(found, expected):
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        assert type(a) is type(b)
        assert a.to_dict().keys() == b.to_dict().keys()
        for key, value in b.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(a[key], value, rtol=0, atol=0)
            else:
                assert a[key] == value


def assert_starts_as_stock(batch, stock):
    for key, value in stock.items():
        if isinstance(value, torch.Tensor):
            corner = tuple(slice(size) for size in value.shape)
            torch.testing.assert_close(batch[key][corner], value, rtol=0, atol=0, msg=key)


@given(graph_lists(), SPARE, SPARE, SPARE)
def test_real_rows_come_first_and_padding_touches_no_real_node(data, nodes, edges, slots):
    budget = budget_for(data, nodes, edges, slots)
    batch, stock = pad(data, budget, levels={"y": "graph"}), Batch.from_data_list(data)

    assert isinstance(batch, Batch)
    assert (batch.num_nodes, batch.num_edges, batch.num_graphs) == (
        budget.num_nodes,
        budget.num_edges,
        budget.num_graphs,
    )
    assert_starts_as_stock(batch, stock)
    for mask, real in (
        (batch.node_mask, stock.num_nodes),
        (batch.edge_mask, stock.num_edges),
        (batch.graph_mask, len(data)),
    ):
        assert mask.tolist() == [index < real for index in range(len(mask))]
    assert not batch.node_mask[batch.edge_index[:, ~batch.edge_mask]].any()
    assert not batch.graph_mask[batch.batch[~batch.node_mask]].any()
    assert batch.batch.max() + 1 == budget.num_graphs
    assert batch.ptr.diff().tolist() == batch.batch.bincount().tolist()
    assert batch.name[: len(data)] == stock.name and len(batch.name) == budget.num_graphs
    assert all(part.validate() for part in batch.to_data_list())
    assert_same_graphs(unpad(batch), data)


def test_padding_edges_are_spread_over_the_padding_nodes():
    data = graphs(3)
    batch = pad(data, budget_for(data, nodes=99, edges=999))
    padding = batch.edge_index[:, ~batch.edge_mask]
    assert padding[1].bincount().max() <= 12
    assert (padding[0] != padding[1]).all()


def test_a_batch_survives_pickling_and_cloning():
    data = graphs(4)
    batch = pad(data, budget_for(data, 3, 3, 3))
    for twin in (pickle.loads(pickle.dumps(batch)), batch.clone(), copy.deepcopy(batch)):
        assert_same_graphs(unpad(twin), data)


def test_unpad_splits_fields_added_later():
    data = graphs(4)
    batch = pad(data, budget_for(data, 3, 5, 2))
    batch.h = 2 * batch.x
    assert all(torch.equal(part.h, 2 * original.x) for part, original in zip(unpad(batch), data))


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "link_index":
            return torch.tensor([[len(self.left)], [len(self.right)]])
        if key == "cluster":
            return int(value.max()) + 1
        return len(self.left) if key == "left_index" else 0

    def __cat_dim__(self, key, value, *args, **kwargs):
        return {"stacked": None, "sideways": 1}.get(key, super().__cat_dim__(key, value, *args, **kwargs))


def pair(left, right, links):
    return Pair(
        left=torch.randn(left, 2),
        right=torch.randn(right, 3),
        left_index=torch.randint(left, (2, left + 3)),
        link_index=torch.stack([torch.randint(left, (links,)), torch.randint(right, (links,))]),
        link_weight=torch.randn(links),
        cluster=torch.arange(left) // 2,
        stacked=torch.randn(2, 5),
        sideways=torch.randn(4, right),
        scalar=torch.tensor(1.5),
    )


def test_custom_inc_cat_dim_and_follow_batch_match_stock():
    data = [pair(3, 5, 4), pair(6, 2, 0), pair(1, 4, 7)]
    extra = {"left": 14, "right": 13, "left_index": 25, "link_index": 17}
    batch = pad(data, Budget(1, 1, 6, extra), follow_batch=["left", "right"])
    stock = Batch.from_data_list(data, follow_batch=["left", "right"])

    assert isinstance(batch, Pair)
    assert_starts_as_stock(batch, stock)
    assert batch.stacked.shape == (6, 2, 5) and batch.sideways.shape == (4, 13)
    padding = batch.link_index[:, ~batch.link_index_mask]
    assert not batch.left_mask[padding[0]].any() and not batch.right_mask[padding[1]].any()
    assert batch.cluster[~batch.left_mask].min() > stock.cluster.max()
    assert batch.left_batch.max() == batch.right_batch.max() == 5
    assert_same_graphs(unpad(batch), data)
    with pytest.raises(ValueError, match=r"'left'.*extra=\{'left': size\}"):
        pad(data, Budget(1, 1, 6))


def test_follow_batch_on_edges_and_exclude_keys():
    data = graphs(5)
    options = {"follow_batch": ["edge_attr"], "exclude_keys": ["name", "y"]}
    batch = pad(data, budget_for(data, 2, 4, 1), **options)
    assert_starts_as_stock(batch, Batch.from_data_list(data, **options))
    assert "name" not in batch and "y" not in batch


@pytest.mark.parametrize("key, levels", [("train_mask", None), ("val_idx", None), ("focus", {"focus": "node_index"})])
def test_an_index_valued_mask_follows_its_nodes(key, levels):
    data = [graph(4, 3), graph(6, 5, 1), graph(3, 2, 2)]
    for part, picked in zip(data, ([3, 0], [], [2])):
        part[key] = torch.tensor(picked, dtype=torch.long)
    batch = pad(data, Budget(20, 16, 5), levels=levels)
    assert batch[key].shape == (20,)
    assert batch[key][batch.node_mask[batch[key]]].tolist() == [3, 0, 12]
    assert_same_graphs(unpad(batch), data)


def test_integer_flags_and_graph_numbers_are_not_shifted():
    data = graphs(4)
    for number, part in enumerate(data):
        part.train_mask, part.mol_idx = torch.arange(part.num_nodes) % 2, torch.tensor([number])
    assert_starts_as_stock(pad(data, budget_for(data)), Batch.from_data_list(data))


def test_levels_come_from_all_graphs_not_from_one():
    # In the first graph, every field has three rows.
    data = [
        Data(
            x=torch.randn(n, 2),
            edge_index=torch.randint(n, (2, e)),
            bond=torch.randn(e),
            charge=torch.randn(n),
            y=torch.randn(3),
        )
        for n, e in ((3, 3), (4, 6))
    ]
    batch = pad(data, Budget(11, 13, 4))
    assert (len(batch.charge), len(batch.bond), len(batch.y)) == (11, 13, 12)
    with pytest.raises(ValueError, match=r"could be node-level or edge-level or graph-level.*levels=\{'y'"):
        pad(data[:1], Budget(11, 13, 4))
    batch = pad(data[:1], Budget(11, 13, 4), levels={"bond": "edge", "charge": "node", "y": "graph"})
    assert (len(batch.charge), len(batch.bond), len(batch.y)) == (11, 13, 12)


def test_graphs_without_features_or_without_edges():
    bare = [Data(edge_index=torch.tensor([[0], [1]]), num_nodes=3), Data(edge_index=torch.tensor([]), num_nodes=2)]
    batch = pad(bare, Budget(8, 4, 3))
    assert batch.num_nodes == 8 and batch.edge_index.dtype == torch.long
    assert [part.num_nodes for part in unpad(batch)] == [3, 2]
    clouds = [Data(pos=torch.randn(3, 3)), Data(pos=torch.randn(2, 3))]
    assert_same_graphs(unpad(pad(clouds, Budget(8, 1, 3))), clouds)


@pytest.mark.parametrize(
    "sizes, message",
    [
        ((9, 20, 5), "9 nodes.*num_nodes to 10"),
        ((20, 7, 5), "7 edges.*num_edges to 8"),
        ((20, 20, 2), "2 graphs.*num_graphs to 3"),
    ],
)
def test_an_overfull_batch_is_refused_with_the_size_it_needs(sizes, message):
    with pytest.raises(ValueError, match=message):
        pad([graph(4, 3), graph(5, 4, 1)], Budget(*sizes))


def test_budget_is_an_immutable_value():
    budget = Budget(10, 20, 3, {"face": 7})
    assert budget == pickle.loads(pickle.dumps(budget)) and len({budget, Budget(10, 20, 3, {"face": 7})}) == 1
    with pytest.raises(AttributeError):
        budget.num_nodes = 5
    with pytest.raises(TypeError):
        budget.extra["face"] = 5


@pytest.mark.parametrize("sizes", [(0, 5, 5), (5, -1, 5), (5, 5, 1), (5.5, 5, 5), (5, 5, 5, {"node": 3})])
def test_impossible_budgets_are_refused(sizes):
    with pytest.raises(ValueError, match="Budget"):
        Budget(*sizes)
