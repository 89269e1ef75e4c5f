import math
from collections import Counter

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.transforms import RandomLinkSplit

from padlight import Budget, PaddedLinkDataModule

from sampling_support import large_graph, slow, typed_graph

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
        ({"neg_sampling": "triplet"}, "Only mode='binary'"),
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
