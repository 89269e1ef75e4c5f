import math
from collections import Counter

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, NegativeSampling, SamplerOutput
from torch_geometric.transforms import RandomLinkSplit

import padlight
from padlight import Budget, PaddedLinkDataModule
from padlight.batching.padding.real_rows import real_rows

from sampling_support import BOUGHT, BUYS, large_graph, shop, slow, typed_graph

PAIRS = torch.randint(30, (2, 50), generator=torch.Generator().manual_seed(1))


def links_of(batches):
    """By place in the input: source, target and label."""
    links = []
    for batch in batches:
        assert not batch.node_mask[batch.edge_label_index[:, ~batch.link_mask]].any()
        columns = [batch.input_id, *batch.n_id[batch.edge_label_index], batch.edge_label]
        links += zip(*(column[batch.link_mask].tolist() for column in columns))
    assert len({link[0] for link in links}) == len(links)
    return [link[1:] for link in sorted(links)]


@pytest.mark.parametrize("options", [{}, {"loader": "full"}, slow({"budget": Budget(30, 60, 2)})])
def test_negatives_are_no_links_new_in_each_epoch_and_fixed_in_evaluation(options):
    data, labels = large_graph(30, 200), torch.arange(50) % 3 + 1
    splits = {
        "input_val_edges": PAIRS,
        "input_val_labels": labels,
        "input_pred_edges": PAIRS,
        "input_pred_labels": labels,
    }
    sampling = {"neg_sampling": {"mode": "binary", "amount": 1.5}, "num_neighbors": [2, 1], "batch_size": 16}
    module = PaddedLinkDataModule(data, PAIRS, labels, **splits, **sampling, **options)
    train, val = module.train_dataloader(), module.val_dataloader()
    first, second = links_of(train), links_of(train)
    assert len(first) >= 125 and first[50:] != second[50:]
    assert first[:50] == second[:50] == links_of(module.predict_dataloader()) == list(zip(*PAIRS.tolist(), labels))
    assert links_of(val) == links_of(val)
    known = {*zip(*data.edge_index.tolist()), *zip(*PAIRS.tolist())}
    for source, target, label in first[50:] + links_of(val)[50:]:
        assert (source, target) not in known and source != target and label == 0
    assert not {link[:2] for link in links_of(val)[50:]} & set(zip(*PAIRS.flip(0).tolist()))


@pytest.mark.parametrize(
    "ratio, options",
    [(1.0, {}), (0.3, {"shuffle": False}), (2.5, {"loader": "full"}), slow(2, {"budget": Budget(30, 60, 2)})],
)
def test_each_step_has_as_many_negatives_as_in_pyg(ratio, options):
    sampling = {"neg_sampling_ratio": ratio, "num_neighbors": [2, 1], "batch_size": 16, **options}
    module = PaddedLinkDataModule(large_graph(30, 101), PAIRS[:, :41], input_test_edges=PAIRS[:, :41], **sampling)
    for loader in (module.train_dataloader(), module.test_dataloader()):
        places = []
        for batch in loader:
            labels = batch.edge_label[batch.link_mask].tolist()
            count = labels.count(1)
            assert count and labels == [1] * count + [0] * math.ceil(count * ratio)
            places += batch.input_id[:count].tolist()
        assert sorted(places) == list(range(41))


def test_negatives_are_uniform_over_the_free_pairs():
    data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 2, 0]]), num_nodes=4)
    module = PaddedLinkDataModule(data, neg_sampling_ratio=3000, loader="full")
    seen = Counter(link[:2] for link in links_of(module.train_dataloader())[3:])
    assert len(seen) == 9 and all(abs(count - 1000) < 4 * 1000**0.5 for count in seen.values())


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_weighted_negatives_are_in_proportion_among_the_free_pairs(mode):
    data = Data(edge_index=torch.tensor([[0, 1], [1, 2]]), num_nodes=5)
    weights = {"src_weight": torch.tensor([1.0, 3, 0, 0, 0]), "dst_weight": torch.tensor([1.0, 5, 2, 0, 4])}
    options = {"loader": "full", "neg_sampling": NegativeSampling(mode, 4000, **weights)}
    (batch,) = map(real_rows, PaddedLinkDataModule(data, **options).train_dataloader())
    if mode == "binary":
        drawn, chances = batch.edge_label_index[:, 2:].tolist(), {(0, 2): 2, (0, 4): 4, (1, 0): 3, (1, 4): 12}
    else:
        drawn = batch.src_index.repeat_interleave(4000).tolist(), batch.dst_neg_index.flatten().tolist()
        chances = {(0, 2): 2 / 6, (0, 4): 4 / 6, (1, 0): 1 / 5, (1, 4): 4 / 5}
    seen, total = Counter(zip(*drawn)), sum(chances.values())
    assert seen.keys() == chances.keys()
    assert all(abs(seen[pair] - 8000 * each / total) < 4 * seen[pair] ** 0.5 for pair, each in chances.items())


@pytest.mark.parametrize("amount", [1, 3])
@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"loader": "full"}], ids=["shared", "disjoint", "full"])
def test_triplets_have_each_link_once_with_negatives_of_its_source(amount, options):
    data, sampling = shop(purchases=40), {"mode": "triplet", "amount": amount}
    module = PaddedLinkDataModule(data, BUYS, neg_sampling=sampling, num_neighbors=[2], batch_size=16, **options)
    known, places = set(zip(*data[BUYS].edge_index.tolist())), []
    for batch in module.train_dataloader():
        assert not batch["item"].node_mask[batch["item"].dst_neg_index[~batch[BUYS].link_mask]].any()
        (real,) = padlight.unpad(batch)
        users, items, ids = real["user"], real["item"], real[BUYS].input_id
        pairs = torch.stack([users.n_id[users.src_index], items.n_id[items.dst_pos_index]])
        assert torch.equal(pairs, data[BUYS].edge_index[:, ids]) and "edge_label_index" not in real[BUYS]
        assert items.dst_neg_index.shape == ((len(ids), amount) if amount > 1 else (len(ids),))
        for others in items.n_id[items.dst_neg_index].view(len(ids), -1).t():
            assert known.isdisjoint(zip(pairs[0].tolist(), others.tolist()))
        places += ids.tolist()
    assert sorted(places) == list(range(40))


def test_a_source_that_is_linked_to_all_nodes_gets_a_linked_negative_as_in_pyg():
    data = Data(edge_index=torch.tensor([[0, 0, 1], [1, 2, 2]]), num_nodes=3)
    (batch,) = PaddedLinkDataModule(
        data, neg_sampling={"mode": "triplet", "amount": 2}, loader="full"
    ).train_dataloader()
    (real,) = padlight.unpad(batch)
    assert real.dst_neg_index.shape == (3, 2) and real.dst_neg_index[real.src_index == 1].tolist() == [[0, 0]]


def test_the_whole_graph_comes_with_a_mini_batch_of_links_if_a_batch_size_is_given():
    data, splits = large_graph(30, 200), {"input_val_edges": PAIRS, "input_val_labels": torch.ones(50)}
    module = PaddedLinkDataModule(data, PAIRS, torch.ones(50), loader="full", batch_size=16, **splits)
    for loader in (module.train_dataloader(), module.val_dataloader()):
        batches = list(loader)
        assert len(batches) == len(loader) == 4 and links_of(batches) == list(zip(*PAIRS.tolist(), [1] * 50))
        for batch in batches:
            assert torch.equal(real_rows(batch).x, data.x) and batch.link_mask.sum() == batch.batch_size <= 16
            batch.x.zero_()
    assert len(PaddedLinkDataModule(data, loader="full").train_dataloader()) == 1
    options = {"num_neighbors": [2], "batch_size": 16, "eval_loader_kwargs": {"loader": "full"}}
    assert len(PaddedLinkDataModule(data, **options, **splits).val_dataloader()) == 1


def test_the_labels_of_another_edge_type_are_a_feature():
    data = shop()
    data[BUYS].edge_label = data[BOUGHT].edge_label = torch.rand(70)
    batch = real_rows(next(iter(PaddedLinkDataModule(data, BUYS, "edge_label", num_neighbors=[2]).train_dataloader())))
    assert torch.equal(batch[BOUGHT].edge_label, data[BOUGHT].edge_label[batch[BOUGHT].e_id])
    assert torch.equal(batch[BUYS].edge_label, data[BUYS].edge_label[batch[BUYS].input_id])


def test_one_of_pygs_samplers_can_be_passed():
    class NoEdges(BaseSampler):
        def sample_from_nodes(self, index, **kwargs):
            raise NotImplementedError

        def sample_from_edges(self, index, neg_sampling=None):
            nodes, rows = torch.stack([index.row, index.col]).unique(return_inverse=True)
            return SamplerOutput(nodes, nodes[:0], nodes[:0], nodes[:0], metadata=(index.input_id, rows, None, None))

    module = PaddedLinkDataModule(large_graph(), PAIRS, torch.ones(50), link_sampler=NoEdges())
    assert links_of(module.train_dataloader()) == list(zip(*PAIRS.tolist(), [1] * 50))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"input_train_edges": PAIRS + 100}, "input_train_edges has the node 129"),
        ({"input_train_edges": PAIRS.t()}, r"shape \[2, num_links\]"),
        ({"input_train_labels": torch.ones(3)}, "each of 400 links"),
        ({"input_val_labels": torch.ones(3)}, "without input_val_edges"),
        ({"input_train_labels": torch.arange(400) % 2, "neg_sampling_ratio": 1}, "holds zeros"),
        ({"neg_sampling_ratio": -1}, "negatives for each link"),
        ({"neg_sampling": "triplet", "input_train_labels": torch.ones(400)}, "Triplets have no labels"),
        ({"neg_sampling": {"mode": "triplet", "dst_weight": torch.ones(7)}}, "each of the 120 nodes"),
        ({"neg_sampling": {"mode": "binary", "src_weight": torch.zeros(120)}}, "one above"),
        ({"data": large_graph(3, 200), "neg_sampling_ratio": 1}, "cannot be found"),
        ({"data": typed_graph()}, "There are no links"),
        ({"data": typed_graph(), "input_train_edges": PAIRS}, "has no edge type"),
        ({"data": typed_graph(), "input_train_edges": (("user", "of", "item"), PAIRS)}, "edge types are"),
        ({"data": typed_graph(), "input_train_edges": (("item", "to", "tag"), PAIRS)}, r"data\['tag'\] has 1 nodes"),
    ],
)
def test_bad_input_is_refused_in_setup(options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        PaddedLinkDataModule(**{"data": large_graph(), "num_neighbors": [3], **options}).setup("fit")


def test_a_typed_link_split_may_not_leave_its_answers_in_the_reverse_type():
    data, kind, reverse = typed_graph(), ("user", "to", "item"), ("item", "rev_to", "user")
    data[reverse].edge_index = data[kind].edge_index.flip(0)
    with pytest.raises(ValueError, match="rev_edge_types"):
        PaddedLinkDataModule(data, link_split=RandomLinkSplit(edge_types=kind), loader="full").setup()
    split = RandomLinkSplit(edge_types=kind, rev_edge_types=reverse)
    (batch,) = PaddedLinkDataModule(data, link_split=split, loader="full").test_dataloader()
    assert batch[reverse].edge_mask.sum() == batch[kind].edge_mask.sum() < data[kind].num_edges
