"""Neighbour lists that a step builds, against loops that do what the CUDA kernels of pyg-lib and torch-cluster do."""

import copy
import inspect
import math
import sys

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data

import padlight
from padlight import Budget, PaddedDataModule, Target, create_dataloader
from padlight.geometry import cells, extras, search
from padlight.lowering.rules import neighbors
from padlight.tracing import trace_cache

from lowering_support import assert_lowers_exactly
from sampling_support import slow
from support import Module, Steps, Stream, assert_stock_agrees, graph_loss, trainer

pytestmark = [
    pytest.mark.filterwarnings("error:(?s).*(runs|run) eagerly, which is slower"),
    pytest.mark.skipif(extras.HAS_PYG_LIB or bool(extras.TORCH_CLUSTER), reason="an extra has an order of its own"),
]


def brute_force(x, y, batch_x, batch_y, most, r=None, cosine=False, skips_own=False):
    def distance(a, b):
        if cosine:
            return 1 - sum(p * q for p, q in zip(a, b)) / (math.hypot(*a) * math.hypot(*b))
        return sum((p - q) ** 2 for p, q in zip(a, b))

    pairs, theirs = [], list(enumerate(zip(x.tolist(), batch_x.tolist())))
    for i, (point, graph) in enumerate(zip(y.tolist(), batch_y.tolist())):
        near = [(distance(other, point), j) for j, (other, g) in theirs if g == graph and not (skips_own and i == j)]
        near = sorted(near) if r is None else [(d, j) for d, j in near if d < r * r]
        pairs += [(i, j) for _, j in near[:most]]
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).t()


def brute_radius_graph(pos, r, batch, most=32, loop=False):
    return brute_force(pos, pos, batch, batch, most, r, skips_own=not loop).flip(0)


def brute_knn_graph(pos, k, batch, loop=False, cosine=False):
    pairs = brute_force(pos, pos, batch, batch, k + (not loop), cosine=cosine)
    return (pairs if loop else pairs[:, pairs[0] != pairs[1]]).flip(0)


def lattice(sizes):
    """Far from the origin, with ties, coinciding points and distances of exactly 1 and 2."""
    batch = torch.repeat_interleave(torch.tensor(sizes))
    return torch.randint(3, (len(batch), 2)).float() + 4096, batch


@pytest.mark.parametrize("at_once", [2**20, 30])
@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("library", [padlight, gnn])
def test_graphs_equal_the_brute_force_list_in_order(library, loop, at_once, monkeypatch):
    monkeypatch.setattr(search, "_PAIRS_AT_ONCE", at_once)
    pos, batch = lattice([5, 0, 1, 30, 2])
    for most in (1, 3, 40):
        expected = brute_radius_graph(pos, 2, batch, most, loop)
        assert torch.equal(library.radius_graph(pos, 2, batch, loop, most), expected)
        assert torch.equal(library.radius_graph(pos, 2, batch, loop, most, "target_to_source", 1, 7), expected.flip(0))
        assert torch.equal(library.knn_graph(pos, most, batch, loop), brute_knn_graph(pos, most, batch, loop))
    assert torch.equal(library.radius_graph(pos, 1.0, loop=loop), brute_radius_graph(pos, 1, batch * 0, loop=loop))
    assert library.knn_graph(pos[:0], 2, batch[:0], loop).shape == (2, 0)
    pos = torch.randn(len(batch), 3, dtype=torch.float64)
    expected = brute_knn_graph(pos, 3, batch, loop, cosine=True).flip(0)
    assert torch.equal(library.knn_graph(pos, 3, batch, loop, "target_to_source", True), expected)


SHAPES = {
    "normal": lambda points: points,
    "tied": lambda points: (4 * points).round() / 4 + 4096,
    "clustered": lambda points: points**5,
    "flat": lambda points: points * (torch.arange(points.size(1)) == 0),
    "wide": lambda points: points.index_fill(0, torch.arange(0, len(points), 3), 1e6).cumsum(1) + points,
    "with NaN": lambda points: torch.where(points > 2, math.nan, torch.where(points < -2, -math.inf, points)),
}


@given(
    sizes=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 100)), min_size=1, max_size=3),
    dimensions=st.integers(1, 3),
    shape=st.sampled_from(list(SHAPES)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    most=st.sampled_from([1, 5, 400, sys.maxsize]),
    r=st.sampled_from([0.01, 0.25, torch.tensor(0.5, requires_grad=True), 3.0]),
)
def test_cell_lists_find_what_comparing_all_pairs_finds(sizes, dimensions, shape, dtype, most, r):
    torch.manual_seed(0)
    ptr_x, ptr_y = F.pad(torch.tensor(sizes).t(), (1, 0)).cumsum(1)
    x, y = (SHAPES[shape](torch.randn(ptr[-1], dimensions)).to(dtype) for ptr in (ptr_x, ptr_y))
    searches = [(x, y, ptr_x, ptr_y, most), (x, y, ptr_x, ptr_y, most, r), (x, x, ptr_x, ptr_x, most, r, False, True)]
    expected = [search.neighbor_pairs(*each) for each in searches]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_LARGE_CLOUD", 0)
        patch.setattr(cells, "_COST", 1)
        patch.setattr(cells, "_CANDIDATES_AT_ONCE", 500)
        assert all(torch.equal(search.neighbor_pairs(*each), pairs) for each, pairs in zip(searches, expected))


def halves(pos):
    return torch.arange(len(pos)) * 2 // len(pos)


LARGE_SEARCHES = {
    "nearest": lambda pos: gnn.knn_graph(pos, 8),
    "radius": lambda pos: gnn.radius_graph(pos, 0.1),
    "far apart": lambda pos: gnn.knn_graph(pos + 1000 * halves(pos)[:, None], 8, halves(pos)),
    "two scales": lambda pos: gnn.knn_graph(pos * 1000 ** halves(pos)[:, None], 8, halves(pos)),
    "itself": lambda pos: gnn.knn(pos, pos, 1),
    "copies": lambda pos: gnn.knn_graph(pos[:400].repeat(10, 1), 8),
    "a line": lambda pos: gnn.knn_graph(torch.rand(40_000, 1), 8),
    "beside small ones": lambda pos: gnn.knn_graph(pos, 3, (torch.arange(len(pos)) - 2000).clamp(min=0) // 5),
}


@pytest.mark.parametrize("name", LARGE_SEARCHES)
def test_in_a_large_cloud_few_points_are_compared_with_all_others(name, monkeypatch):
    compared, table = [], search.neighbor_table
    monkeypatch.setattr(search, "neighbor_table", lambda *args: compared.append(len(args[1]) * args[4]) or table(*args))
    pairs = LARGE_SEARCHES[name](torch.rand(4000, 3))
    assert pairs.size(1) >= 4000 and sum(compared) < 100 * pairs.max()


@pytest.mark.parametrize("sizes", [([4, 0, 9], [2, 3, 1, 2]), ([4, 6, 3], [0, 5])])
def test_two_sets_of_points_may_each_lack_a_graph(sizes):
    (x, batch_x), (y, batch_y) = map(lattice, sizes)
    assert torch.equal(gnn.knn(x, y, 5, batch_x, batch_y), brute_force(x, y, batch_x, batch_y, 5))
    assert torch.equal(gnn.radius(x, y, 2.0, batch_x, batch_y, 3), brute_force(x, y, batch_x, batch_y, 3, 2))


def test_the_signatures_are_pygs_and_bad_arguments_are_named():
    for name in ("radius_graph", "knn_graph"):
        ours, theirs = (inspect.signature(getattr(each, name)).parameters.values() for each in (padlight, gnn))
        assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    pos, batch = lattice([2, 3])
    for message, call in {
        "not sorted": lambda: padlight.knn_graph(pos, 2, batch.flip(0)),
        "4 entries for 5": lambda: padlight.knn_graph(pos, 2, batch[1:]),
        "flow is 'up'": lambda: padlight.knn_graph(pos, 2, flow="up"),
        "k=0": lambda: padlight.knn_graph(pos, 0, loop=True),
        "r=-1": lambda: padlight.radius_graph(pos, -1),
        "shapes": lambda: padlight.radius_graph(pos[None], 1),
        "Pass both": lambda: gnn.knn(pos, pos, 2, batch),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ImportError):
        gnn.fps(pos)


def some(h, b):
    chosen = b.node_class > 0
    return h[chosen], b.batch[chosen]


SEARCHES = {
    "radius": lambda h, b, _: padlight.radius_graph(h, 1.5, b.batch, max_num_neighbors=2),
    "ties": lambda h, b, _: gnn.knn_graph(b.x.round(), 2, b.batch),
    "among some": lambda h, b, _: gnn.knn(some(h, b)[0], h, 3, some(h, b)[1], b.batch),
    "for some": lambda h, b, _: gnn.radius(h, some(h, b)[0], 2.0, b.batch, some(h, b)[1]),
    "cosine": lambda h, b, _: gnn.knn_graph(h, 9, b.batch, True, "target_to_source", True, batch_size=b.num_graphs),
    "no batch": lambda h, b, _: gnn.radius_graph(b.x.round(), 2.0, loop=True),
    "one feature": lambda h, b, _: padlight.knn_graph(h[:, 0], 2, b.batch // 2),
    "a computed radius": lambda h, b, _: padlight.radius_graph(h, h.detach().abs().max(), b.batch),
    "fixed points": lambda h, b, _: gnn.knn(torch.eye(4, dtype=h.dtype), h, 2),
    "pointers": lambda h, b, _: extras.knn_operator(h, h, b.ptr, b.ptr, 2),
}


@pytest.mark.parametrize("name", [name if number < 2 else slow(name) for number, name in enumerate(SEARCHES)])
def test_a_trace_gives_the_eager_list_on_hostile_padding(name):
    assert assert_lowers_exactly(SEARCHES[name])[1] >= 5


def clouds(sizes):
    def normal(*shape):
        return torch.randn(*shape, dtype=torch.float64)

    return [
        Data(z=torch.randint(1, 5, (n,)), pos=normal(n, 3), force=normal(n, 3), y=normal(1, 1), number=number)
        for number, n in enumerate(sizes)
    ]


class Energy(nn.Module):
    def __init__(self, forces=False):
        super().__init__()
        self.schnet, self.forces = gnn.SchNet(6, 5, 1, 4, cutoff=2.0, max_num_neighbors=3), forces

    def forward(self, batch):
        pos = batch.pos.requires_grad_() if self.forces else batch.pos
        output = {"y": self.schnet(batch.z, pos, batch.batch)}
        if self.forces:
            output["force"] = -torch.autograd.grad(output["y"].sum(), pos, create_graph=True)[0]
        return output

    def search_by_brute_force(self):
        def interactions(pos, batch):
            edges = brute_radius_graph(pos, 2.0, batch, 3)
            return edges, (pos[edges[0]] - pos[edges[1]]).norm(dim=-1)

        self.schnet.interaction_graph.forward = interactions


class Dynamic(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(gnn.DynamicEdgeConv(gnn.MLP([6, 5, 3], act="tanh"), 3) for _ in range(2))

    def forward(self, batch):
        h = batch.pos
        for conv in self.convs:
            h = conv(h, batch.batch)
        return {"y": gnn.global_mean_pool(h.sum(1, keepdim=True), batch.batch)}

    def search_by_brute_force(self):
        for conv in self.convs:
            conv.forward = lambda h, b, conv=conv: conv.propagate(brute_knn_graph(h, 3, b, loop=True), x=(h, h))


@pytest.fixture
def traces(monkeypatch):
    made, trace_step = [], trace_cache.trace_step
    monkeypatch.setattr(trace_cache, "trace_step", lambda *args: made.append(trace_step(*args)) or made[-1])
    return made


def assert_trains_as_brute_force(runtime, module, data, loader, loss=graph_loss):
    stock, steps = copy.deepcopy(module.net), Steps()
    stock.search_by_brute_force()
    trainer(runtime, callbacks=[steps], max_epochs=1).fit(module, loader)
    assert sorted(number for numbers, *_ in steps.steps for number in numbers) == list(range(len(data)))
    assert_stock_agrees(steps.steps, stock, data, loss)


@pytest.mark.parametrize("runtime", ["eager", "static", slow("emulator"), slow("compiled")])
@pytest.mark.parametrize("net", [Energy, Dynamic])
def test_pygs_own_models_train_with_one_trace_that_checks_nothing_on_the_device(net, runtime, traces):
    data = clouds([4, 1, 9, 2, 7, 5, 8, 3, 6, 9, 4, 5])
    assert_trains_as_brute_force(runtime, Module(net()), data, PaddedDataModule(data, batch_size=4))
    if runtime == "static":
        (trace,) = traces
        assert not trace.checks


@pytest.mark.parametrize("runtime", [slow("eager"), "static"])
def test_schnet_trains_on_forces(runtime):
    class Forces(Module):
        input_grads = ("pos",)

    def loss(output, batch):
        return graph_loss(output, batch) + F.mse_loss(output["force"], batch.force)

    data = clouds([4, 1, 9, 2, 7, 5, 8, 3])
    targets = {"y": Target("y", "graph", nn.MSELoss()), "force": Target("force", "node", nn.MSELoss())}
    module = Forces(Energy(forces=True), targets)
    assert_trains_as_brute_force(runtime, module, data, PaddedDataModule(data, batch_size=3), loss)


@pytest.fixture
def widths(monkeypatch):
    """The points that each point is compared with, in each traced search."""
    seen, table = [], neighbors.neighbor_table
    monkeypatch.setattr(neighbors, "neighbor_table", lambda *args: seen.append(args[4]) or table(*args))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [8, 80])
def test_a_point_is_compared_with_its_own_graph_only(batch_size, widths):
    data = clouds([5, 9, 7, 3] * 40)
    trainer("static", max_epochs=1).fit(Module(Energy()), PaddedDataModule(data, batch_size=batch_size))
    assert set(widths) == {9}


@pytest.mark.parametrize("runtime", ["static", slow("compiled")])
def test_a_trace_searches_large_clouds_by_cells(runtime, widths, monkeypatch):
    monkeypatch.setattr(neighbors, "_LARGE_CLOUD", 60)
    monkeypatch.setattr(search, "_LARGE_CLOUD", 60)
    data = clouds([70, 1, 90, 5, 65, 8])
    for cloud in data:
        cloud.pos *= 4
    assert_trains_as_brute_force(runtime, Module(Energy()), data, PaddedDataModule(data, batch_size=2))
    assert not widths


def outgrowing_stream():
    """A stream's graphs may be as large as its budget, so the width is learned from the first batch."""
    data = clouds([3] * 8 + [40, 3, 3, 3] + [4] * 4)
    return data, create_dataloader(Stream(data), budget=Budget(300, 1, 5))


def test_a_graph_that_outgrows_a_learned_width_is_traced_again(widths):
    assert_trains_as_brute_force("static", Module(Energy()), *outgrowing_stream())
    assert set(widths) == {8, 64}


@pytest.mark.slow
def test_a_graph_that_outgrows_a_learned_width_adds_a_branch_to_an_ipus_program(widths):
    assert_trains_as_brute_force("emulator", Module(Energy()), *outgrowing_stream())
    assert set(widths) == {8, 64}


@pytest.mark.slow
def test_a_trace_refuses_a_batch_vector_that_is_not_sorted():
    class Reversed(Dynamic):
        def forward(self, batch):
            row, col = padlight.knn_graph(batch.pos, 2, batch.batch.flip(0))
            return {"y": super().forward(batch)["y"] + (row - col).abs().sum()}

    with pytest.raises(ValueError, match="not sorted"):
        trainer("static").fit(Module(Reversed()), PaddedDataModule(clouds([3, 4, 5, 6]), batch_size=2))
