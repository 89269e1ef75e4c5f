import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import k_hop_subgraph

from padlight import PaddedLinkDataModule
from padlight.sampling import adjacency, neighbors
from padlight.sampling.graph import EDGE, NODE, LargeGraph
from padlight.sampling.neighbors import NeighborSampler
from padlight.sampling.numbering import first_mentions

from sampling_support import BUYS, shop
from support import close, graph


@pytest.fixture
def in_torch(monkeypatch):
    """Call it to have the CPU run the calls that any other device gets."""
    return lambda: monkeypatch.setattr(neighbors, "quickest", lambda values: values)


def draw(data, seeds, fan_outs, key=0, **options):
    sample = NeighborSampler(LargeGraph(data), fan_outs, **options)({NODE: torch.as_tensor(seeds)}, key)
    return sample.nodes[NODE], sample.edges[EDGE], sample.edge_index[EDGE]


def stars(count, weights):
    """``count`` centres, whose edge ``e`` has the weight ``weights[e // count]``."""
    centres = torch.arange(count).repeat(len(weights))
    edge_index = torch.stack([torch.arange(len(centres)) // count + count, centres])
    weight = torch.tensor(weights, dtype=torch.float32).repeat_interleave(count)
    return Data(edge_index=edge_index, weight=weight, num_nodes=count + len(weights))


def assert_frequencies(seen, chances):
    """Pearson's statistic, against Wilson and Hilferty's bound for a tail of one in 30,000."""
    assert set(seen) <= set(chances)
    total, freedom = sum(seen.values()), len(chances) - 1
    statistic = sum((seen[outcome] - total * chance) ** 2 / (total * chance) for outcome, chance in chances.items())
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4 * (2 / (9 * freedom)) ** 0.5) ** 3


@given(
    st.integers(1, 12),
    st.integers(0, 60),
    st.lists(st.integers(-1, 4), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "weight"]),
)
def test_sampled_edges_exist_and_fan_outs_hold(nodes, edges, fan_outs, replace, forward, weight_attr):
    data = graph(nodes, edges)
    data.weight = data.edge_value.exp()
    seeds = torch.randperm(nodes, generator=torch.Generator().manual_seed(edges))[:2]
    sampler = NeighborSampler(LargeGraph(data), fan_outs, replace, weight_attr, "forward" if forward else "backward")
    sampler({NODE: torch.arange(nodes)}, 1)  # Must leave nothing behind.
    n_id, e_id, edge_index = (next(iter(part.values())) for part in sampler({NODE: seeds}, 0)[:3])
    assert torch.equal(n_id[: len(seeds)], seeds)
    assert torch.equal(n_id[edge_index], data.edge_index[:, e_id])
    assert replace or len(e_id.unique()) == len(e_id)
    assert len(e_id) <= sampler.most_edges(EDGE)[NODE][seeds].sum()
    near, far = data.edge_index.flip(0) if forward else data.edge_index
    reached, frontier, expected = set(seeds.tolist()), seeds.tolist(), Counter()
    for fan_out in fan_outs:
        for node in frontier:
            degree = int((near == node).sum())
            expected[node] = degree if fan_out < 0 else fan_out * (degree > 0) if replace else min(degree, fan_out)
        frontier = {int(far[edge]) for edge in e_id if int(near[edge]) in frontier} - reached
        reached |= frontier
    assert Counter(near[e_id].tolist()) == +expected
    assert sorted(n_id.tolist()) == sorted(reached)


@pytest.mark.parametrize("direction, flow", [("forward", "source_to_target"), ("backward", "target_to_source")])
def test_all_neighbours_are_the_k_hop_subgraph(direction, flow, monkeypatch):
    monkeypatch.setattr(adjacency, "CHUNK", 37)
    data = graph(200, 500)
    n_id, _, _ = draw(data, [3, 9], [-1, -1, -1], sample_direction=direction)
    assert torch.equal(n_id.sort()[0], k_hop_subgraph([3, 9], 3, data.edge_index, num_nodes=200, flow=flow)[0])


@pytest.mark.parametrize(
    "weights, count",
    [([1] * 6, 3), ([1] * 4, 3), ([1, 2, 3, 4, 0], 2), ([40, 1, 2, 4, 0], 3), ([1e-30, 2e-30, 1e-30], 1)],
)
def test_subsets_are_as_likely_as_in_successive_draws(weights, count):
    centres = 20_000
    weighted = {"weight_attr": "weight"} if len(set(weights)) > 1 else {}
    _, e_id, _ = draw(stars(centres, weights), torch.arange(centres), [count], **weighted)
    chances = Counter()
    for order in itertools.permutations([edge for edge, weight in enumerate(weights) if weight], count):
        chance, left = 1.0, sum(weights)
        for edge in order:
            chance, left = chance * weights[edge] / left, left - weights[edge]
        chances[frozenset(order)] += chance
    assert_frequencies(Counter(map(frozenset, (e_id // centres).view(centres, count).tolist())), chances)


@pytest.mark.parametrize("weights", [[1, 1, 1], [1, 0, 2, 5, 0]])
def test_draws_with_replacement_are_independent(weights):
    weighted = {"weight_attr": "weight"} if len(set(weights)) > 1 else {}
    _, e_id, _ = draw(stars(10_000, weights), torch.arange(10_000), [2], replace=True, **weighted)
    shares = {edge: weight / sum(weights) for edge, weight in enumerate(weights) if weight}
    chances = {(a, b): shares[a] * shares[b] for a in shares for b in shares}
    assert_frequencies(Counter(map(tuple, (e_id // 10_000).view(-1, 2).tolist())), chances)


@pytest.mark.parametrize("degree", [131, 1000])
def test_a_large_fan_out_is_uniform(degree):
    _, e_id, _ = draw(stars(200, [1] * degree), torch.arange(200), [130])
    assert len(e_id.unique()) == 200 * 130
    assert_frequencies(Counter((e_id // 200).tolist()), dict.fromkeys(range(degree), 1 / degree))


@pytest.mark.parametrize("replace", [False, True])
def test_weight_zero_is_taken_only_with_all_neighbours(replace):
    data = stars(2, [0, 0, 0, 1])
    data.weight[-1] = 0
    assert set(draw(data, [0, 1], [2], weight_attr="weight", replace=replace)[1].tolist()) == {6}
    assert len(draw(data, [0, 1], [-1], weight_attr="weight", replace=replace)[1]) == 8


def test_the_key_settles_the_draws_and_torchs_generator_is_left_alone():
    data, state = graph(50, 900), torch.get_rng_state()
    first, again, other = (draw(data, [1, 2], [3, 3], key)[1].tolist() for key in (5, 5, 6))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weight_attr": "weight"}])
def test_a_call_makes_no_tensor_that_grows_with_the_graph_or_a_hub(options, in_torch):
    in_torch()

    class Sizes(torch.overrides.TorchFunctionMode):
        largest = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not (args and result is args[0]):
                self.largest = max(self.largest, result.numel())
            return result

    sampler = NeighborSampler(LargeGraph(stars(2, [1] * 50_000)), [5, 5], **options)
    with Sizes() as sizes:
        sampler({NODE: torch.arange(2)}, 0)
    assert 10 <= sizes.largest <= 4096  # The slots of a hash table.


@pytest.mark.parametrize(
    "options",
    [
        {"subgraph_type": "induced"},
        {"replace": True, "disjoint": True},
        {"weight_attr": "time"},
        {"time_attr": "time", "input_train_time": "time"},
        {"time_attr": "time", "input_train_time": "time", "temporal_strategy": "last"},
    ],
    ids=str,
)
def test_torch_draws_what_numpy_does(options, in_torch):
    loader = PaddedLinkDataModule(shop(), BUYS, num_neighbors=[3, 2], **options).train_dataloader()
    expected = [step.sample for step in loader.steps(0)]
    in_torch()
    close([step.sample for step in loader.steps(0)], expected, 0)


@given(st.lists(st.integers(0, 40), max_size=300), st.sampled_from([1, 2**20, 2**40 + 1]))
def test_equal_keys_find_their_first_mention(values, spread):
    keys = torch.tensor(values, dtype=torch.long) * spread
    for given_keys in (keys, keys.numpy()):
        assert first_mentions(given_keys, 41 * spread).tolist() == [values.index(value) for value in values]


def test_keys_that_share_slots_stay_apart():
    keys = torch.randperm(50_000) * 977
    assert torch.equal(first_mentions(keys.repeat(2), 2**40), torch.arange(50_000).repeat(2))


def test_the_index_moves_to_a_device_only_if_it_fits():
    sampler = NeighborSampler(LargeGraph(graph(50, 900)), [2])
    for room, device in ((8 * 900, "cpu"), (8 * 1000, "meta")):
        sampler.move_to(torch.device("meta"), room)
        assert sampler.device.type == device


def test_each_edge_type_has_its_own_fan_outs():
    data = HeteroData()
    data["a"].num_nodes, data["b"].num_nodes, data["c"].num_nodes = 5, 40, 3
    everything = torch.cartesian_prod(torch.arange(40), torch.arange(5)).t()
    data["b", "in", "a"].edge_index, data["a", "out", "b"].edge_index = everything, everything.flip(0)
    data["c", "off", "a"].edge_index = torch.tensor([[0], [4]])
    fan_outs = {("b", "in", "a"): [7, 1], "out": [4, 2], ("c", "a"): [0, 0]}
    sample = NeighborSampler(LargeGraph(data), fan_outs)({"a": torch.tensor([4])}, 0)
    assert [len(edges) for edges in sample.edges.values()] == [7, 14, 0]
    for kind, edges in sample.edges.items():
        ends = [sample.nodes[end][rows] for end, rows in zip(kind[::2], sample.edge_index[kind])]
        assert torch.equal(torch.stack(ends), data[kind].edge_index[:, edges])
