"""A new trace is compared with the eager step, in case a rule is wrong or Python can tell that it is traced."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCN

from padlight import GraphTask, InexactError, PaddedDataModule, Target, compat

from support import Module, close, count_traces, graphs, trainer


class Telling(Module):
    """``use(self, loss, difference)``, where the difference is 0 in an eager step only."""

    def __init__(self, use):
        super().__init__()
        self.use, self.kept = use, []

    def training_step(self, batch):
        loss = F.mse_loss(self(batch)["y"], batch.y)
        return self.use(self, loss, 0 if type(batch.num_nodes) is int else 1e-3)


def fit(module, runtime="static"):
    trainer(runtime, max_epochs=1).fit(module, PaddedDataModule(graphs(10), batch_size=5))


USES = {
    "the result": lambda m, loss, difference: loss + difference,
    "the gradient": lambda m, loss, difference: loss + difference * (loss - loss.detach()),
    "logged, scored or kept": lambda m, loss, difference: m.log("other", loss + difference) or loss,
    "what is assigned": lambda m, loss, difference: setattr(m, "last", loss.detach() + difference) or loss,
}


@pytest.mark.parametrize("what, runtime", [*((what, "static") for what in USES), ("the result", "emulator")])
def test_a_difference_stops_the_run_before_any_update(what, runtime):
    module = Telling(USES[what])
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(InexactError, match=f"Tracing changes .*{what}"):
        fit(module, runtime)
    close(module.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("runtime", ["static", "emulator"])
def test_the_graph_itself_is_compared(runtime, monkeypatch):
    def miswritten(*args):
        graph = trace_with_fake_tensors(*args)
        for node in graph.graph.nodes:
            node.target = aten.sigmoid.default if node.target is aten.tanh.default else node.target
        graph.recompile()
        return graph

    aten, trace_with_fake_tensors = torch.ops.aten, compat.trace_with_fake_tensors
    monkeypatch.setattr(compat, "trace_with_fake_tensors", miswritten)
    with pytest.raises(InexactError, match="Tracing changes"):
        fit(Module(), runtime)


def test_a_step_that_fails_on_real_rows_only_raises_as_in_stock():
    with pytest.raises(ZeroDivisionError):
        fit(Telling(lambda m, loss, difference: loss * (1 / difference)))


def test_a_large_step_is_not_run_again_in_float64(monkeypatch):
    """That would take several times the memory of the run. Sums of this many rows differ by rounding."""
    nodes = 2**16 + 1
    whole = Data(x=torch.randn(nodes, 64), y=torch.randn(nodes, 1), edge_index=torch.randint(nodes, (2, 8)))
    made = count_traces(monkeypatch)
    task = GraphTask(GCN(64, 64, 2, 1), Target("y", "node", F.mse_loss))
    trainer("static", max_epochs=1).fit(task, PaddedDataModule([whole], batch_size=1))
    assert len(made) == 1


def test_the_eager_run_frees_what_stock_frees():
    def doubled(x):
        wide = x.repeat(1, 2)
        return weakref.ref(wide), nn.Identity()(wide).sum()

    class Freeing(Module):
        def training_step(self, batch):
            reference, total = doubled(batch.x)
            is_kept = type(batch.x) is torch.Tensor and reference() is not None
            return F.mse_loss(self(batch)["y"], batch.y) + total * is_kept

    fit(Freeing())


def test_the_comparison_can_warn_or_be_turned_off():
    module = Telling(USES["the result"])
    module.check = "warn"
    with pytest.warns(UserWarning, match="Tracing changes the result"):
        fit(module)
    module.check = "off"
    fit(module)
    assert module.net.node_norm.num_batches_tracked == 4
    module.check = False
    with pytest.raises(ValueError, match="check is False"):
        fit(module)


def test_the_comparison_accepts_dropout_and_casts_and_leaves_no_trace():
    class Casting(nn.Dropout):
        def forward(self, x):
            return super().forward(x.float()).double()

    def run(check):
        torch.manual_seed(0)
        module = Module()
        module.net.graph_head.insert(0, Casting())
        module.check = check
        fit(module)
        return module.state_dict(), torch.rand(1)

    close(run("error"), run("off"), tolerance=0)
