import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Batch, HeteroData

import padlight
from padlight import Budget, PaddedDataModule, create_dataloader, pad, unpad

from hetero_support import AT, CITES, HOSTS, METADATA, WRITES, budget_for, graph, graphs
from support import Lazy, Stream, close
from support import graphs as plain_graphs


def assert_same(found, expected):
    found, expected = found.to_dict(), expected.to_dict()
    assert found["_global_store"].pop("name") == expected["_global_store"].pop("name")
    close(found, expected, 0)


def shapes(batch):
    return [
        (kind, key, getattr(v, "shape", None)) for kind, store in batch.to_dict().items() for key, v in store.items()
    ]


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=4), st.integers(0, 9), st.integers(0, 3))
def test_real_rows_are_those_of_stock_collation_with_all_types(counts, spare, slots):
    data, complete = ([graph(c, i, complete=full) for i, c in enumerate(counts)] for full in (False, True))
    last = graph((1, 1, 1), 9, complete=True)
    data, complete = [*data, last], [*complete, last]
    budget = budget_for(complete, spare, slots)
    batch, stock = pad(data, budget), Batch.from_data_list(complete)
    assert isinstance(batch, Batch) and isinstance(batch, HeteroData) and batch.validate()
    assert batch.num_graphs == budget.num_graphs
    close(batch.y[batch.graph_mask], stock.y, 0)
    for kind in METADATA[0]:
        store = batch[kind]
        assert len(store.x) == budget.num_nodes[kind]
        close([store[key][store.node_mask] for key in ("x", "batch")], [stock[kind].x, stock[kind].batch], 0)
        assert torch.equal(batch.graph_mask[store.batch], store.node_mask)
    for kind in METADATA[1]:
        store = batch[kind]
        assert store.num_edges == budget.num_edges[kind]
        close(store.edge_index[:, store.edge_mask], stock[kind].edge_index, 0)
        for end, nodes in zip(kind[::2], store.edge_index):
            assert torch.equal(batch[end].node_mask[nodes], store.edge_mask)
        assert torch.equal(batch[kind[0]].batch[store.edge_index[0]], batch[kind[2]].batch[store.edge_index[1]])
    for found, expected in zip(unpad(pickle.loads(pickle.dumps(batch))), complete):
        assert_same(found, expected)


def test_padding_leaves_the_graphs_as_they_were():
    data = graphs(4)
    pad(data, budget_for(graphs(4, complete=True)))
    for found, expected in zip(data, graphs(4)):
        assert_same(found, expected)


def test_a_chosen_budget_fills_in_a_type_that_the_whole_batch_lacks():
    data = graphs(8)
    budget = pickle.loads(pickle.dumps(Budget.from_dataset(data, 2)))
    assert budget == Budget(dict(budget.num_nodes), dict(budget.num_edges), budget.num_graphs)
    assert "venue" not in data[0].node_types
    lacking = pad(data[:1], budget)
    assert shapes(lacking) == shapes(pad(data[1:3], budget))
    assert not lacking["venue"].node_mask.any() and not lacking[HOSTS].edge_mask.any()


@pytest.mark.parametrize("wrap", [list, Lazy, Stream])
def test_every_split_has_every_type_and_every_graph_once(wrap, monkeypatch):
    monkeypatch.setattr("padlight.batching.planning.sources._CHUNK", 4)
    late = {"venues": lambda i: 2 * (i == 7)}
    data = PaddedDataModule(wrap(graphs(8, **late)), wrap(graphs(3, **late)), batch_size=3)
    data.setup("fit")
    batches = [batch for loader in (data.train_dataloader(), data.val_dataloader()) for batch in loader]
    assert all(sorted(map(str, shapes(batch))) == sorted(map(str, shapes(batches[0]))) for batch in batches)
    seen, complete = [g for batch in batches for g in unpad(batch)], graphs(8, complete=True, **late)
    assert sorted(g.number for g in seen) == sorted([*range(8), *range(3)])
    for found in seen:
        assert_same(found, complete[found.number])


def test_featureless_nodes_index_masks_and_further_axes():
    def made(count):
        data = HeteroData(paper={"x": torch.ones(3, 2), "train_idx": torch.tensor([2, 0])}, author={"num_nodes": count})
        data[WRITES].edge_index = torch.tensor([[0], [2]])
        data[WRITES].edge_label_index, data[WRITES].edge_label = torch.tensor([[1, 0], [0, 1]]), torch.ones(2)
        data["paper"].note = torch.ones(count)
        return data

    budget = Budget({"paper": 9, "author": 8}, {WRITES: 5}, 3, {(WRITES, "link"): 6})
    levels = {"edge_label_index": "link", (WRITES, "edge_label"): "link"}
    batch = pad([made(2), made(4)], budget, levels=levels, exclude_keys=[("paper", "note")])
    assert batch["author"].num_nodes == 8 and "note" not in batch["paper"]
    assert batch["paper"].train_idx[:4].tolist() == [2, 0, 5, 3] and batch["paper"].train_idx[4:].min() >= 6
    assert batch[WRITES].edge_label_index[:, batch[WRITES].link_mask].tolist() == [[1, 0, 3, 2], [0, 1, 3, 4]]
    batch["author"].score = torch.arange(8)
    assert [(g["author"].num_nodes, g["author"].score.tolist()) for g in unpad(batch)] == [
        (2, [0, 1]),
        (4, [2, 3, 4, 5]),
    ]


def test_create_dataloader_completes_the_sizes_of_some_types():
    loader = create_dataloader(graphs(9), {"paper": 20}, collater_args={"num_edges": {CITES: 17}})
    assert {(batch["paper"].num_nodes, batch[CITES].num_edges) for batch in loader} == {(20, 17)}
    assert sum(int(batch.graph_mask.sum()) for batch in loader) == 9


def changed(change):
    data = graphs(4)
    change(data)
    return lambda: Budget.from_dataset(data, 2)


ROOMY = budget_for(graphs(4, complete=True))
MISTAKES = {
    "two integers, or for HeteroData": lambda: Budget({"paper": 4}, 4, 2),
    "Its keys are edge types": lambda: Budget({"paper": 4}, {"cites": 4}, 2),
    r"num_nodes\['paper'\], which counts": lambda: Budget({"paper": 0}, {}, 2),
    "is for homogeneous graphs, but the graphs have the types": lambda: pad(graphs(2), Budget(99, 99, 9)),
    "graphs are homogeneous": lambda: pad(plain_graphs(3), ROOMY),
    "a size for each of them": lambda: pad(graphs(2), Budget(ROOMY.num_nodes, {AT: 9}, 9)),
    "node type 'venue', but no graph": lambda: pad(graphs(1), ROOMY),
    r"21 'paper' nodes.*Raise num_nodes\['paper'\] to 22": lambda: pad(
        graphs(5), Budget(ROOMY.num_nodes, ROOMY.num_edges, 9)
    ),
    "dicts by type for HeteroData": lambda: create_dataloader(graphs(4), 64),
    r"Graph 2 .* lacks the field \('paper', 'y'\)": changed(lambda data: data[2]["paper"].pop("y")),
    r"Graph 1 .* index \d in .* only 0 node\['venue'\]": changed(lambda data: data[1].__delitem__("venue")),
    "'topic', which no graph has": changed(lambda data: data[0]["paper", "on", "topic"].update({"y": torch.ones(1)})),
    "how many 'topic' nodes": changed(lambda data: data[0]["topic"].update({"y": torch.ones(1)})),
    "not a field of a node type": lambda: padlight.pad(graphs(4), ROOMY, levels={"y": "node"}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
