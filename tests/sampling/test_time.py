"""The oracle is the whole graph cut at each seed's time, searched with plain Python."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.transforms import RandomLinkSplit

from padlight import PaddedLinkDataModule, PaddedNodeDataModule
from padlight.batching.padding.real_rows import real_rows
from padlight.sampling import adjacency, sizing

from sampling_support import BOUGHT, BUYS, shop, timed_graph

LOOP = ("node", "to", "node")


def typed(data, level="edge"):
    """Any graph or batch as a ``HeteroData``."""
    if isinstance(data, HeteroData):
        return data
    result = HeteroData()
    for key, value in data.items():
        is_of_edges = key.startswith("edge") or key in ("e_id", "input_id") or (key, level) == ("time", "edge")
        result[LOOP if is_of_edges else "node"][key] = value
    return result


def edges_seen(data, kind, node, time, fan_outs, is_hidden=lambda *edge: False):
    """What a seed reaches if each node takes its latest edges, as pairs of a type and an id."""
    found, reached, frontier = [], {(kind, node)}, [(kind, node)]
    for fan_out in fan_outs:
        sources = set()
        for relation, store in data.edge_items():
            pairs, far = store.edge_index.t().tolist(), data[relation[0]]
            times = store.time if "time" in store else far.time[store.edge_index[0]] if "time" in far else None
            when = [0] * len(pairs) if times is None else times.tolist()
            for end in (node for kind, node in frontier if kind == relation[2]):
                own = [(when[e], e) for e, pair in enumerate(pairs) if pair[1] == end and when[e] <= time]
                own = [e for at, e in sorted(own) if not is_hidden(relation, pairs[e], at if "time" in store else None)]
                own = own if fan_out < 0 else own[-fan_out:]
                found += [(relation, e) for e in own]
                sources.update((relation[0], pairs[e][0]) for e in own)
        frontier = sources - reached
        reached |= sources
    return found


def edges_by_seed(batch, data):
    found = {}
    for relation, store in batch.edge_items():
        ends = [batch[end] for end in relation[::2]]
        ids, owners = (
            torch.stack([s[key][rows] for s, rows in zip(ends, store.edge_index)]) for key in ("n_id", "batch")
        )
        assert torch.equal(ids, data[relation].edge_index[:, store.e_id]) and torch.equal(owners[0], owners[1])
        assert "time" not in store or torch.equal(store.time, data[relation].time[store.e_id])
        for owner, edge in zip(owners[0].tolist(), store.e_id.tolist()):
            found.setdefault(owner, Counter())[relation, edge] += 1
    return found


@st.composite
def cases(draw):
    """A graph, and how it is sampled. With ``is_exact``, nothing is left to chance."""
    level, seed, is_typed = draw(st.sampled_from(["edge", "node"])), draw(st.integers(0, 99)), draw(st.booleans())
    data = shop(5, 4, 25, seed, level) if is_typed else timed_graph(7, 25, seed, level)
    fan_outs = draw(st.lists(st.sampled_from([-1, 1, 3]), min_size=1, max_size=3))
    strategy, replace = draw(st.sampled_from(["uniform", "last"])), draw(st.sampled_from([False, False, True]))
    takes_last = strategy == "last" and not replace and not (is_typed and level == "node")
    options = {"num_neighbors": fan_outs, "temporal_strategy": strategy, "replace": replace, "time_attr": "time"}
    return data, level, {**options, "batch_size": 4}, takes_last or set(fan_outs) == {-1}


@pytest.fixture
def few_trials(monkeypatch):
    monkeypatch.setattr(sizing, "_TRIALS", 4)
    monkeypatch.setattr(adjacency, "CHUNK", 7)


@settings(max_examples=25)
@given(cases(), st.lists(st.tuples(st.integers(0, 4), st.integers(-1, 20)), min_size=1, max_size=6))
def test_no_seed_node_sees_a_later_row(few_trials, case, seeds):
    (data, level, options, is_exact), (nodes, times) = case, torch.tensor(seeds).t()
    kind, whole = "user" if isinstance(data, HeteroData) else "node", typed(data, case[1])
    module = PaddedNodeDataModule(data, (kind, nodes) if kind == "user" else nodes, input_train_time=times, **options)
    places = []
    for padded in module.train_dataloader():
        real = real_rows(padded)
        batch, own = typed(real, level), real[kind] if kind == "user" else real
        found, ids = edges_by_seed(batch, whole), own.input_id[: own.batch_size]
        assert torch.equal(own.seed_time, times[ids]) and own.batch[: own.batch_size].tolist() == [*range(len(ids))]
        for number, (node, time) in enumerate(zip(nodes[ids].tolist(), times[ids].tolist())):
            fan_outs = options["num_neighbors"] if is_exact else [-1] * 3
            expected, seen = Counter(edges_seen(whole, kind, node, time, fan_outs)), found.get(number, Counter())
            assert seen == expected if is_exact else seen.keys() <= expected.keys()
        places += ids.tolist()
    assert sorted(places) == list(range(len(seeds)))


@settings(max_examples=25)
@given(
    cases(), st.sampled_from(["train", "val"]), st.sampled_from([0, -1]), st.sampled_from([None, "binary", "triplet"])
)
def test_no_link_sees_a_later_row_or_itself(few_trials, case, split, shift, negatives):
    data, level, options, is_exact = case
    whole, kind = typed(data, level), BUYS if isinstance(data, HeteroData) else LOOP
    pairs = whole[kind].edge_index[:, :6]
    times = whole[kind].time[:6] + shift if level == "edge" else torch.arange(6) * 4
    links = {f"input_{split}_edges": (kind, pairs) if kind == BUYS else pairs, f"input_{split}_time": times}
    module = PaddedLinkDataModule(data, neg_sampling=negatives, **links, **options)
    for padded in getattr(module, f"{split}_dataloader")():
        batch = typed(real_rows(padded), level)
        found, (sources, targets) = edges_by_seed(batch, whole), (batch[end] for end in kind[::2])
        ids = batch[kind].input_id[batch[kind].input_id < 6]
        if negatives == "triplet":
            ends = [sources.src_index, torch.cat([targets.dst_pos_index, targets.dst_neg_index])]
            assert torch.equal(sources.seed_time, times[ids]) and torch.equal(targets.seed_time, times[ids])
        else:
            ends = batch[kind].edge_label_index
            assert torch.equal(batch[kind].edge_label_time, times[ids].repeat(2 if negatives else 1))
        for number, place in enumerate(ids.tolist()):
            time, expected = int(times[place]), Counter()
            hidden = pairs.t().tolist() if (split, level) == ("val", "node") else [pairs[:, place].tolist()]

            def is_hidden(relation, pair, at, hidden=hidden, time=time):
                is_link = (relation != BOUGHT and pair in hidden) or (relation != BUYS and pair[::-1] in hidden)
                return is_link and (at is None or (at == time and not shift))

            for end, rows in zip(kind[::2], ends):
                own = rows[number :: len(ids)]
                assert (batch[end].batch[own] == number).all()
                assert "time" not in batch[end] or (batch[end].time[own[1:]] <= time).all()
                for node in batch[end].n_id[own].tolist():
                    fan_outs = options["num_neighbors"] if is_exact else [-1] * 3
                    expected.update(edges_seen(whole, end, node, time, fan_outs, is_hidden))
            seen = found.get(number, Counter())
            assert seen == expected if is_exact else seen.keys() <= expected.keys()
            assert (kind, place) not in seen


def test_earlier_edges_are_drawn_alike_around_a_hidden_one():
    data = Data(edge_index=torch.stack([torch.arange(1, 7), torch.zeros(6).long()]), num_nodes=7)
    data.time = torch.tensor([1, 5, 5, 5, 2, 6])
    links = {"input_train_edges": torch.tensor([[3], [0]]).repeat(1, 3000), "input_train_time": torch.full((3000,), 5)}
    module = PaddedLinkDataModule(data, time_attr="time", num_neighbors=[2], batch_size=3000, **links)
    (batch,) = map(real_rows, module.train_dataloader())
    seen = Counter(map(frozenset, batch.e_id.view(3000, 2).tolist()))
    assert len(seen) == 6 and set().union(*seen) == {0, 1, 3, 4}
    assert all(abs(count - 500) < 4 * 500**0.5 for count in seen.values())


def purchases(times):
    """User 0 buys item 0 at the first two times, and item 1 at the last."""
    data = shop(2, 3, 3)
    data[BUYS].edge_index = torch.tensor([[0, 0, 0], [0, 0, 1]])
    data[BOUGHT].edge_index = data[BUYS].edge_index.flip(0)
    data[BUYS].time = data[BOUGHT].time = torch.tensor(times)
    return data


@pytest.mark.parametrize(
    "items, time, expected",
    [([0], 5, {0}), ([0], 9, {0, 2}), ([0, 2], 9, {0, 1, 2})],
    ids=["at its own time", "taken from the edges", "later than all edges"],
)
def test_a_scored_link_keeps_the_earlier_edges_between_its_ends(items, time, expected):
    links = {"input_val_edges": (BUYS, torch.tensor([[0] * len(items), items])), "input_val_time": [time] * len(items)}
    module = PaddedLinkDataModule(purchases([1, 5, 7]), time_attr="time", num_neighbors=[-1], batch_size=1, **links)
    assert set(real_rows(next(iter(module.val_dataloader())))[BOUGHT].e_id.tolist()) == expected


def test_training_leaves_out_the_scored_links_and_keeps_their_history():
    data = purchases([1, 5, 7])
    links = {
        "input_val_edges": (BUYS, data[BUYS].edge_index[:, 1:2]),
        "input_val_time": [5],
        "input_train_time": "time",
    }
    (batch,) = PaddedLinkDataModule(data, BUYS, time_attr="time", num_neighbors=[-1], **links).train_dataloader()
    assert sorted(real_rows(batch)[BUYS].input_id.tolist()) == [0, 2]


def repeated_purchases():
    """Purchase ``i`` is made at time ``i``. The first six are made again, twice."""
    data = shop(6, 6, 18)
    data[BUYS].edge_index = data[BOUGHT].edge_index = (torch.arange(18) % 6).repeat(2, 1)
    data[BUYS].time = data[BOUGHT].time = torch.arange(18)
    return data


@pytest.mark.parametrize("shift", [0, -1])
@pytest.mark.parametrize("val_time", [range(12, 18), range(11, 17), [12] * 6, [18] * 6], ids=str)
def test_no_scored_link_is_trained_on_however_the_splits_give_their_times(shift, val_time):
    data, options = repeated_purchases(), {"time_attr": "time", "num_neighbors": [1]}
    links = {"input_val_edges": (BUYS, data[BUYS].edge_index[:, 12:]), "input_val_time": list(val_time)}
    module = PaddedLinkDataModule(data, BUYS, input_train_time=data[BUYS].time + shift, **links, **options)
    (batch,) = module.train_dataloader()
    assert sorted(real_rows(batch)[BUYS].input_id.tolist()) == list(range(12))


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("own, time", [(range(12, 18), 40), (range(6, 12), 23), (range(6, 18), 40)], ids=str)
def test_links_that_share_one_late_time_see_their_history_but_not_themselves(split, own, time):
    data = repeated_purchases()
    data[BUYS].time *= 2
    data[BUYS].edge_index[:, 17] = torch.tensor([5, 5 if own[-1] == 17 else 0])  # One pair does not come again.
    data[BOUGHT].edge_index = data[BUYS].edge_index.flip(0)
    links = {f"input_{split}_edges": (BUYS, data[BUYS].edge_index[:, own]), f"input_{split}_time": [time] * len(own)}
    module = PaddedLinkDataModule(data, time_attr="time", num_neighbors=[-1], **links)
    (batch,) = map(real_rows, getattr(module, f"{split}_dataloader")())
    assert all(set(batch[kind].e_id.tolist()) == set(range(own[0])) for kind in (BUYS, BOUGHT))


def test_training_negatives_do_not_avoid_the_future():
    links = {"input_train_edges": (BUYS, torch.tensor([[0], [0]])), "input_train_time": [1]}
    sampling = {"neg_sampling": {"mode": "triplet", "amount": 50}, "time_attr": "time", "num_neighbors": [1]}
    (batch,) = map(real_rows, PaddedLinkDataModule(purchases([1, 5, 7]), **links, **sampling).train_dataloader())
    assert set(batch["item"].n_id[batch["item"].dst_neg_index[0]].tolist()) == {1, 2}


def test_a_node_sees_up_to_its_own_time_and_floats_are_not_rounded():
    data = Data(edge_index=torch.tensor([[1, 2], [0, 0]]), num_nodes=3)
    data.time = 1.7e9 + torch.tensor([2, 1, 3], dtype=torch.float64)
    for given_time, expected in ((None, [0, 1]), ([1.7e9 + 0.5], [0]), ("time", [0, 1])):
        options = {"input_train_time": given_time, "time_attr": "time", "num_neighbors": [-1]}
        (batch,) = PaddedNodeDataModule(data, [0], **options).train_dataloader()
        assert batch.n_id[batch.node_mask].tolist() == expected


@pytest.mark.parametrize("held", [list, tuple, lambda times: np.array(times, np.uint32)])
def test_times_in_a_list_or_without_a_sign_are_compared_exactly(held):
    if held not in (list, tuple) and not hasattr(torch, "uint32"):
        pytest.skip("needs a later torch")
    data = Data(edge_index=torch.tensor([[1, 2], [0, 0]]), num_nodes=3, time=held([1.7e9, 1.7e9 + 1, 1.7e9 + 3]))
    options = {"input_train_time": held([1.7e9 + 2]), "time_attr": "time", "num_neighbors": [-1]}
    (batch,) = PaddedNodeDataModule(data, [0], **options).train_dataloader()
    assert batch.n_id[batch.node_mask].tolist() == [0, 1]


def test_a_sampler_of_ones_own_gets_the_times():
    class Alone(BaseSampler):
        def sample_from_nodes(self, index, **kwargs):
            asked.update(zip(index.node.tolist(), index.time.tolist()))
            return SamplerOutput(index.node, *[index.node[:0]] * 3, batch=torch.arange(len(index.node)))

        def sample_from_edges(self, index, neg_sampling=None):
            raise NotImplementedError

    asked, options = set(), {"input_train_time": [7, 8, 9], "node_sampler": Alone(), "shuffle": False}
    (batch,) = PaddedNodeDataModule(timed_graph(), [4, 2, 4], **options).train_dataloader()
    assert asked == {(4, 7), (2, 8), (4, 9)}
    assert (real_rows(batch).batch.tolist(), real_rows(batch).seed_time.tolist()) == ([0, 1, 2], [7, 8, 9])


def without_reverse_times(name="rev_buys"):
    data = shop()
    data["item", name, "user"].edge_index = data[BOUGHT].edge_index
    data[BOUGHT].time = data[BOUGHT].time if name != "rev_buys" else None
    return data


@pytest.mark.parametrize(
    "options, message",
    [
        ({"input_train_time": None}, "Pass input_train_time"),
        ({"input_train_time": [1]}, "each of the 2 seeds"),
        ({"input_train_time": [1.0, 2.0]}, "holds integers"),
        ({"time_attr": None}, "without time_attr"),
        ({"time_attr": "when"}, "neither nodes nor edges"),
        ({"time_attr": "x"}, "needs a time for each"),
        ({"data": timed_graph().update({"time": torch.full((70,), torch.nan)})}, "holds NaN"),
        ({"data": without_reverse_times()}, "its reverse .* has not"),
        ({"data": without_reverse_times("bought_by")}, "its reverse .*bought_by.* has not"),
        ({"input_val_time": [1]}, "without input_val_nodes"),
        ({"input_val_nodes": [0, 1], "input_val_time": [5, 9]}, "1 of the 2 nodes .* at the same time"),
        ({"loader": "full"}, "needs loader='neighbor'"),
        ({"eval_loader_kwargs": {"loader": "full"}}, "in every stage"),
        ({"weight_attr": "time"}, "PyG cannot combine"),
        ({"temporal_strategy": "first"}, "'uniform', 'last'"),
        ({"time_attr": None, "input_train_time": None, "temporal_strategy": "last"}, "needs times"),
    ],
)
def test_bad_times_are_refused_in_setup(options, message):
    usual = {"data": timed_graph(), "input_train_nodes": [0, 1], "input_train_time": [5, 6], "time_attr": "time"}
    with pytest.raises((ValueError, TypeError), match=message):
        PaddedNodeDataModule(**{**usual, **options}, num_neighbors=[2]).setup("fit")


def test_a_split_without_times_is_not_served():
    options = {"time_attr": "time", "num_neighbors": [2]}
    with pytest.raises(ValueError, match="Pass input_pred_time"):
        PaddedNodeDataModule(timed_graph(), [0], input_train_time=[5], **options).predict_dataloader()
    with pytest.raises(ValueError, match="Pass input_train_time"):
        PaddedLinkDataModule(timed_graph(), **options).train_dataloader()
    with pytest.raises(ValueError, match="without regard to time"):
        PaddedLinkDataModule(timed_graph(), link_split=RandomLinkSplit(), **options).setup()
    with pytest.raises(ValueError, match="at which no node exists"):
        links = {"input_train_time": [-1] * 70, "neg_sampling": "triplet"}
        PaddedLinkDataModule(timed_graph(level="node"), **links, **options).setup()
