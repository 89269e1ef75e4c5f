"""Hashed draws, the search's selection, what is computed once for a full graph, and the fused update."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAT, GCN, MLP, DynamicEdgeConv

import padlight
from padlight import compat
from padlight.runtimes import compile
from padlight.runtimes.rewrites import draws, hoisting, searches, segments, spare_slots

from optimiser_support import Learner, fitted, share_of_eager_arithmetic
from sampling_support import large_graph
from support import close, graph, trainer

needs_compiler = pytest.mark.skipif(torch.__version__ < "2.11", reason="compiling needs torch 2.11")


@pytest.fixture(params=["rewritten", pytest.param("compiled", marks=pytest.mark.slow)])
def rewritten(request, monkeypatch):
    """The targets of each graph that goes to Inductor. Unless that is to compile them, they run as they are."""
    made, build = [], compile.compile_library if request.param == "compiled" else lambda graph, *_: graph.forward
    monkeypatch.setattr(compile, "runs_serially", lambda graph: False)
    monkeypatch.setattr(segments, "_LONG", 0)
    monkeypatch.setattr(
        compile,
        "compile_library",
        lambda graph, *rest: made.extend(n.target for n in graph.graph.nodes) or build(graph, *rest),
    )
    return made


def mask(seed, p):
    keys = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed))
    return draws.bernoulli(keys, [2048, 128], p, torch.float64)


@pytest.mark.parametrize("p", [0.03, 0.5, 0.9])
def test_hashed_draws_are_independent_with_the_right_mean(p):
    first, second = ((mask(seed, p) - p) / (p * (1 - p)) ** 0.5 for seed in range(2))
    others = [1, second, *(first.roll(shift, dim) for shift in (1, 2, 8, 32) for dim in (0, 1))]
    assert all(abs((first * other).mean()) < 4 / first.numel() ** 0.5 for other in others)
    assert all(abs(first.sum(dim).var() / first.size(dim) - 1) < 4 * (2 / first.size(1 - dim)) ** 0.5 for dim in (0, 1))
    assert mask(0, 1.0).all() and not mask(0, 0.0).any()


@needs_compiler
def test_a_large_dropout_is_hashed_anew_in_each_step_and_follows_the_seed(rewritten):
    graphs = [Data(x=torch.ones(600, 128, dtype=torch.float64)) for _ in range(2)]
    module = Learner(nn.Linear(1, 1), lambda net, batch: F.dropout(batch.x, 0.25).mean() + 0 * net.bias.sum())
    runs = [fitted("compiled", module, lambda: padlight.PaddedDataModule(graphs, batch_size=1)) for _ in range(2)]
    losses, again = ([float(loss) for loss, _ in run.steps] for run in runs)
    assert draws.bernoulli in rewritten and losses == again and len(set(losses)) == 4
    assert losses == pytest.approx([1] * 4, abs=0.01)


@given(
    st.lists(
        st.sampled_from([0.0, -0.0, 1.0, -2.5, 1e-40, torch.inf, -torch.inf, torch.nan]), min_size=12, max_size=12
    ),
    st.integers(1, 5),
)
def test_the_smallest_entries_come_in_the_order_of_a_stable_sort(entries, count):
    x = torch.tensor(entries).view(2, 6)
    assert torch.equal(torch.ops.padlight.smallest(x, count), x.sort(dim=1, stable=True)[1][:, :count])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20))
def test_segments_are_those_of_a_stable_sort(entries):
    index, rows = torch.tensor(entries), 5
    order, starts = torch.ops.padlight.segments(index % rows, rows, index < rows)
    assert torch.equal(order, index.sort(stable=True)[1])
    assert starts.tolist() == [int((index < row).sum()) for row in (*range(rows + 1), rows)]


@needs_compiler
def test_a_search_among_many_features_finds_the_same_neighbours(rewritten):
    graphs = [Data(x=torch.randn(30 + n, 12)) for n in range(4)]
    module = Learner(DynamicEdgeConv(MLP([24, 8]), 4), lambda net, b: net(b.x, b.batch).sin().mean(), torch.float32)
    share_of_eager_arithmetic(module, lambda: padlight.PaddedDataModule(graphs, batch_size=2), "compiled", 1e-4)
    assert searches._squared_distances in rewritten and torch.ops.padlight.smallest.default in rewritten


def full_graph():
    graph = large_graph(300, 2000)
    graph.x = graph.x.float()
    return padlight.PaddedNodeDataModule(graph, loader="full")


class OnFullGraph(Learner):
    def __init__(self):
        super().__init__(GCN(4, 16, 2, 3), self.scored, torch.float32)

    @staticmethod
    def scored(net, batch):
        return F.cross_entropy(net(batch.x, batch.edge_index)[batch.seed_mask], batch.y[batch.seed_mask])


class EditingTheBatch(OnFullGraph):
    def on_train_batch_start(self, batch, batch_idx):
        if self.current_epoch == 2:
            batch.x.numpy()[17, 2] = 50


class EditingTheGraph(OnFullGraph):
    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            self.trainer.datamodule.data.edge_index.numpy()[0, :9] = 5


@needs_compiler
@pytest.mark.parametrize("kind", [OnFullGraph, EditingTheBatch, EditingTheGraph])
def test_what_follows_from_a_full_graph_is_computed_once_and_again_after_an_edit(rewritten, monkeypatch, kind):
    results, stock = [], hoisting.Hoisted.__call__
    monkeypatch.setattr(
        hoisting.Hoisted, "__call__", lambda self, *given: (stock(self, *given), results.append(self.results))[0]
    )
    share_of_eager_arithmetic(kind(), full_graph, "compiled", 1e-5, max_epochs=5, limit_val_batches=0)
    assert results[-1] is results[-2] and results[-1]
    assert torch.ops.padlight.segments.default not in rewritten and torch.ops.aten.pow.Tensor_Scalar not in rewritten


@needs_compiler
def test_a_gradient_that_follows_from_the_graph_alone_may_be_clipped(rewritten):
    module = Learner(nn.Linear(4, 1), lambda net, batch: net(batch.x).sum(), torch.float32)
    share_of_eager_arithmetic(module, full_graph, "compiled", 1e-4, max_epochs=3, gradient_clip_val=0.1)


class Settings(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        self.found = dict(trainer.optimizers[0].param_groups[0], params=None)


@pytest.mark.skipif(not compat.FUSES_ON_CPU, reason="this torch does not fuse the update on a CPU")
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"amsgrad": True, "weight_decay": 0.1, "betas": (0.5, 0.7), "eps": 0.01, "maximize": True}, True),
        ({"decoupled_weight_decay": True, "weight_decay": 0.5, "lr": torch.tensor(0.02)}, True),
        ({"foreach": True}, False),
    ],
)
def test_adam_is_fused_unless_told_otherwise_and_keeps_its_settings(monkeypatch, options, is_fused):
    name = "_fused_adamw_" if "decoupled_weight_decay" in options else "_fused_adam_"
    calls, stock, found = [], getattr(torch, name), []
    monkeypatch.setattr(torch, name, lambda *args, **kwargs: calls.append(None) or stock(*args, **kwargs))
    for runtime in ("eager", "static"):
        torch.manual_seed(0)
        module, settings = OnFullGraph(), Settings()
        optimizer = torch.optim.Adam([{"params": module.parameters()}, {"params": []}], **{"lr": 0.01, **options})
        module.configure_optimizers = lambda optimizer=optimizer: optimizer
        trainer(runtime, max_epochs=3, callbacks=settings, gradient_clip_val=0.01).fit(module, full_graph())
        found.append((module.state_dict(), optimizer.state_dict()["state"], settings.found))
    close(found[0][:2], found[1][:2], 1e-5)
    assert found[0][2] == found[1][2] and len(calls) == 3 * is_fused


@needs_compiler
def test_a_step_with_learned_capacities_ends_after_the_last_row_in_use(rewritten, monkeypatch):
    monkeypatch.setattr(spare_slots, "LEAST_ENTRIES", 1)
    graphs = [graph(nodes, 3 * nodes, index) for index, nodes in enumerate([300, 500, 450, 400, 20, 90])]
    module = Learner(GAT(4, 4, 1), lambda net, batch: net(batch.x, batch.edge_index).sin().mean())
    slots, drop = [], spare_slots._Tails.drop
    monkeypatch.setattr(spare_slots._Tails, "drop", lambda tails: slots.append(tails.slots) or drop(tails))
    eager, cut = (fitted(each, module, lambda: DataLoader(graphs, 2)) for each in ("eager", "compiled"))
    close(cut.steps, eager.steps)
    assert slots == [1344, 1344 + 3968]  # The nodes, and the edges with their self-loops.
    assert spare_slots._head in rewritten and rewritten.count("output") == 1  # A second graph would be the fallback.
