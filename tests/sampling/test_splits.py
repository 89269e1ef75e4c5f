"""What is scored is not trained on, and a random split is the same every time."""

import random

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.transforms import NormalizeFeatures, RandomLinkSplit, RandomNodeSplit

from padlight import PaddedLinkDataModule, PaddedNodeDataModule

from sampling_support import large_graph, typed_graph

FULL = {"loader": "full"}
RATES = ("user", "rates", "item")


def unsplit(**fields):
    data = large_graph()
    return Data(x=data.x, edge_index=data.edge_index, edge_attr=data.edge_attr, **fields)


def nodes_of(loader, kind=None):
    stores = [batch[kind] if kind else batch for batch in loader]
    return sorted(node for store in stores for node in store.n_id[store.seed_mask].tolist())


def pairs_of(pairs):
    return list(zip(*pairs.tolist()))


@pytest.mark.parametrize(
    "options", [FULL, {"num_neighbors": [1], "batch_size": 70}, {"loader": "cluster", "partitions": [0, 1] * 60}]
)
def test_training_takes_the_nodes_that_are_not_scored(options):
    module = PaddedNodeDataModule(unsplit(test_mask=torch.arange(120) >= 100), input_val_nodes=range(50), **options)
    assert nodes_of(module.train_dataloader()) == list(range(50, 100))
    assert nodes_of(module.val_dataloader()) == list(range(50))
    assert nodes_of(module.predict_dataloader()) == list(range(120))


def test_given_nodes_are_taken_out_of_a_training_field_of_their_type():
    splits = {"input_val_nodes": ("user", range(10)), "input_test_nodes": ("item", range(45))}
    module = PaddedNodeDataModule(typed_graph(), **splits, **FULL)
    assert nodes_of(module.train_dataloader(), "user") == list(range(10, 60, 2))
    (batch,) = module.train_dataloader()
    assert (
        torch.equal(batch["user"].train_mask[:60], batch["user"].seed_mask[:60]) and module.data["user"].train_mask[0]
    )


def test_all_nodes_can_be_scored_but_then_not_trained_on():
    module = PaddedNodeDataModule(unsplit(), input_test_nodes=range(120), **FULL)
    assert nodes_of(module.test_dataloader()) == list(range(120))
    with pytest.raises(ValueError, match="needs input_train_nodes"):
        module.train_dataloader()


def test_other_overlaps_of_nodes_are_refused():
    with pytest.raises(ValueError, match="10 of the 30 nodes of input_test_nodes, such as 40, are also in input_train"):
        PaddedNodeDataModule(unsplit(), range(50), input_test_nodes=range(40, 70), **FULL).setup("fit")
    with pytest.raises(ValueError, match="the field 'val_idx', such as 1, are also in the field 'train_idx'"):
        PaddedNodeDataModule(unsplit(train_idx=torch.arange(2), val_idx=torch.tensor([1, 2])), **FULL).setup("fit")
    module = PaddedNodeDataModule(large_graph(), [0, 1, 2], **FULL)
    assert nodes_of(module.train_dataloader()) == [0, 1, 2] and len(nodes_of(module.test_dataloader())) == 30
    with pytest.raises(ValueError, match="the field 'val_mask'"):
        module.val_dataloader()
    module = PaddedNodeDataModule(unsplit(), [0, 1], input_val_nodes=[1, 0], **FULL)
    assert nodes_of(module.train_dataloader()) == nodes_of(module.val_dataloader()) == [0, 1]


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("options", [FULL, {"num_neighbors": [2], "weight_attr": "weight", "batch_size": 100}])
def test_scored_links_are_neither_trained_on_nor_passed_over(options, is_given):
    edges = torch.randint(30, (2, 60), generator=torch.Generator().manual_seed(0))
    edges = torch.cat([edges, edges.flip(0), edges[:, :20]], 1)
    data = Data(edge_index=edges, num_nodes=30, rating=torch.arange(140) + 1, weight=torch.arange(140.0) % 5)
    splits = {"input_val_edges": edges[:, :8], "input_val_labels": torch.arange(8) % 2}
    splits.update(input_test_edges=edges[:, 8:16], input_test_labels=data.rating[8:16], neg_sampling_ratio=1)
    module = PaddedLinkDataModule(data, edges if is_given else None, "rating", **splits, **options)
    scored = {*pairs_of(edges[:, :16]), *pairs_of(edges[:, :16].flip(0))}
    others = [place for place, pair in enumerate(pairs_of(edges)) if pair not in scored]
    train = list(module.train_dataloader())
    for batch in [*train, *module.val_dataloader(), *module.test_dataloader()]:
        e_id = batch.e_id[batch.edge_mask]
        assert e_id.tolist() == others if options is FULL else set(e_id.tolist()) <= set(others)
        assert options is FULL or (data.weight[e_id] > 0).all()
        assert torch.equal(batch.n_id[batch.edge_index[:, batch.edge_mask]], edges[:, e_id])
        assert torch.equal(batch.rating[batch.edge_mask], data.rating[e_id])
    places = []
    for batch in train:
        given = batch.link_mask & (batch.input_id < 140)
        places += batch.input_id[given].tolist()
        assert torch.equal(batch.n_id[batch.edge_label_index[:, given]], edges[:, batch.input_id[given]])
        assert torch.equal(batch.edge_label[given], data.rating[batch.input_id[given]])
        assert not batch.edge_label[batch.link_mask & ~given].any()
    assert sorted(places) == others and data.num_edges == 140


@pytest.mark.parametrize("reverse, first", [("rev_rates", 0), ("rated_by", 0), ("rated_by", 3), ("rated_by", 6)])
def test_scored_links_leave_a_reverse_type_but_not_another_relation(reverse, first):
    pairs, data = torch.stack([torch.arange(12), torch.arange(12) % 5]), HeteroData()
    data["user"].num_nodes, data["item"].num_nodes = 12, 5
    data[RATES].edge_index, data["item", reverse, "user"].edge_index = pairs[:, first:], pairs.flip(0)
    data["item", "shown_to", "user"].edge_index = torch.tensor([[0, 4], [0, 0]])
    (batch,) = PaddedLinkDataModule(data, input_val_edges=(RATES, pairs[:, :3]), **FULL).val_dataloader()
    found = {kind[1]: store.e_id[store.edge_mask].tolist() for kind, store in batch.edge_items()}
    assert found == {
        "rates": list(range(max(3 - first, 0), 12 - first)),
        reverse: list(range(3, 12)),
        "shown_to": [0, 1],
    }


def user_item_pairs(count):
    codes = torch.randperm(900, generator=torch.Generator().manual_seed(0))[:count]
    return torch.stack([codes // 30, codes % 30])


RATINGS, VIEWS = user_item_pairs(100), user_item_pairs(400)
REVERSES = {
    "whole": RATINGS,
    "thinned": RATINGS[:, ::3],
    "repeated": RATINGS.repeat(1, 2),
    "held out only": RATINGS[:, :30],
    "with other edges": VIEWS[:, :300],
}


@pytest.mark.parametrize("item", ["item", "user"])
@pytest.mark.parametrize("reverse", REVERSES)
def test_a_reverse_is_known_by_its_edges_among_many_relations(reverse, item):
    """Ten links are for validation, and twenty for a test that the datamodule does not know of."""
    data, rates, val = HeteroData(), ("user", "rates", item), RATINGS[:, :10]
    data["user"].num_nodes = data[item].num_nodes = 30
    data[rates].edge_index, data[item, "rated_by", "user"].edge_index = RATINGS[:, 30:], REVERSES[reverse].flip(0)
    data["user", "views", item].edge_index, data[item, "viewed_by", "user"].edge_index = VIEWS, VIEWS.flip(0)
    data[item, "shown_to", "user"].edge_index = VIEWS[:, ::7].flip(0)
    (batch,) = PaddedLinkDataModule(data, input_val_edges=(rates, val), **FULL).val_dataloader()
    either = torch.cat([val, val.flip(0)], 1)
    hidden = {"rates": either if item == "user" else val, "rated_by": either if item == "user" else val.flip(0)}
    for kind, store in batch.edge_items():
        left_out = set(pairs_of(hidden.get(kind[1], val[:, :0])))
        expected = [pair for pair in pairs_of(data[kind].edge_index) if pair not in left_out]
        assert list(pairs_of(store.edge_index[:, store.edge_mask])) == expected


def test_link_split_leaves_no_repeat_of_a_scored_link():
    data = large_graph(10, 60)
    (batch,) = PaddedLinkDataModule(data, link_split=RandomLinkSplit(neg_sampling_ratio=0), **FULL).test_dataloader()
    edges, links = batch.edge_index[:, batch.edge_mask], batch.edge_label_index[:, batch.link_mask]
    assert not set(pairs_of(edges)) & {*pairs_of(links), *pairs_of(links.flip(0))}


def test_no_negative_of_evaluation_is_the_reverse_of_a_link():
    data, link = Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=3), torch.tensor([[1], [2]])
    (batch,) = PaddedLinkDataModule(data, input_val_edges=link, neg_sampling_ratio=50, **FULL).val_dataloader()
    assert set(pairs_of(batch.edge_label_index[:, batch.link_mask & (batch.edge_label == 0)])) == {(0, 2), (2, 0)}


EDGES = large_graph().edge_index


@pytest.mark.parametrize(
    "options, message",
    [
        ({"input_val_edges": EDGES}, "Every edge of data is among input_val_edges"),
        ({"input_train_edges": EDGES[:, :3].flip(0)}, "Every link of input_train_edges, or its reverse"),
        ({"link_sampler": object(), "loader": "neighbor"}, "link_sampler would pass messages"),
        ({"input_train_labels": torch.arange(400) + 1, "neg_sampling_ratio": 1}, "Pass input_val_labels"),
    ],
)
def test_links_that_cannot_be_scored_rightly_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        PaddedLinkDataModule(unsplit(), **{"input_val_edges": EDGES[:, :5], **FULL, **options}).val_dataloader()


class One(InMemoryDataset):
    def __init__(self, transform):
        super().__init__(None, transform)
        self._data = unsplit(y=torch.zeros(120))


def test_a_random_transform_gives_one_split_whatever_was_drawn_before():
    def transform(data):
        data.pred_idx = torch.tensor([np.random.randint(60), 60 + random.randrange(60)])
        return RandomNodeSplit(num_val=10, num_test=20)(data)

    def split(module):
        torch.rand(1), np.random.rand(), random.random()
        before = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()
        found = nodes_of(module.test_dataloader()), nodes_of(module.predict_dataloader())
        assert before == (torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate())
        assert module.split_is_drawn
        return found

    first, second, other = (PaddedNodeDataModule(One(transform), seed=seed, **FULL) for seed in (None, 0, 1))
    assert split(first) == split(second) != split(other)
    first.split_seed = 1
    assert split(first) == split(other)


def test_a_datamodule_says_whether_its_split_is_drawn():
    plain = PaddedNodeDataModule(One(NormalizeFeatures()), **FULL)
    drawn = PaddedLinkDataModule(One(None), link_split=RandomLinkSplit(), **FULL)
    plain.setup(), drawn.setup()
    assert not plain.split_is_drawn and drawn.split_is_drawn
