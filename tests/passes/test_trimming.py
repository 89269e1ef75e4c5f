"""Fits on sampled graphs and on selections, whose static steps leave out the rows that reach no result."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GAT, GCN, GraphSAGE, HeteroConv, SAGEConv, TopKPooling, global_mean_pool

import padlight
from padlight.passes import rows
from padlight.runtimes import compile

from optimiser_support import Learner, share_of_eager_arithmetic
from sampling_support import large_graph, slow
from support import Module, close, count_traces, trainer

pytestmark = pytest.mark.filterwarnings("error:(?s).*(runs|run) eagerly, which is slower")
needs_compiler = pytest.mark.skipif(torch.__version__ < "2.11", reason="compiling needs torch 2.11")


def sampled(**options):
    graph = large_graph(4000, 30000)
    options = {"num_neighbors": [5, 5, 5], "batch_size": 8, **options}
    return padlight.PaddedNodeDataModule(Data(graph.x, graph.edge_index, y=graph.y), torch.arange(24), **options)


def of_seeds(net, batch):
    return F.cross_entropy(net(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size])


@pytest.mark.parametrize(("model", "share"), [(GraphSAGE, 0.2), (GAT, 0.5), slow(GCN, 0.5)])
def test_layers_on_a_sampled_graph_compute_only_what_reaches_the_seeds(model, share):
    """The last two multiply before they gather, and so on the rows of one more hop."""
    assert share_of_eager_arithmetic(Learner(model(4, 32, 3, 3), of_seeds), sampled) < share


@pytest.mark.slow
@pytest.mark.rotated(shares=2)
@needs_compiler
def test_a_trimmed_step_compiles():
    share_of_eager_arithmetic(Learner(GAT(4, 32, 3, 3), of_seeds), sampled, "compiled")


@pytest.mark.slow
def test_whatever_reads_all_rows_stops_the_trimming_there():
    net = GraphSAGE(4, 32, 3, 3, norm="batch_norm")
    share = share_of_eager_arithmetic(Learner(net, of_seeds), sampled)
    assert share > 0.9


@pytest.mark.slow
def test_links_are_trimmed():
    def of_links(net, batch):
        source, target = net(batch.x, batch.edge_index)[batch.edge_label_index]
        return F.binary_cross_entropy_with_logits((source * target).sum(1), batch.edge_label.double())

    def data():
        graph = large_graph(4000, 30000)
        options = {"num_neighbors": [5, 5], "batch_size": 8, "neg_sampling_ratio": 1.0}
        return padlight.PaddedLinkDataModule(graph, graph.edge_index[:, :24], **options)

    assert share_of_eager_arithmetic(Learner(GraphSAGE(4, 32, 2), of_links), data) < 0.3


@pytest.mark.slow
def test_a_heterogeneous_graph_is_trimmed():
    graph, relations = HeteroData(), [("a", "to", "a"), ("b", "to", "a"), ("a", "to", "b")]
    for kind in "ab":
        graph[kind].update({"x": torch.randn(2000, 16, dtype=torch.float64), "y": torch.randint(16, (2000,))})
    for kind in relations:
        graph[kind].edge_index = torch.randint(2000, (2, 16000))

    def loss(convs, batch):
        x, seeds = batch.x_dict, batch["a"].batch_size
        for conv in convs:
            x = {kind: each.tanh() for kind, each in conv(x, batch.edge_index_dict).items()}
        return F.cross_entropy(x["a"][:seeds], batch["a"].y[:seeds])

    def data():
        return padlight.PaddedNodeDataModule(graph, ("a", torch.arange(24)), num_neighbors=[5, 5], batch_size=8)

    convs = nn.ModuleList(HeteroConv({kind: SAGEConv(16, 16) for kind in relations}) for _ in range(2))
    assert share_of_eager_arithmetic(Learner(convs, loss), data) < 0.3


def clouds(scales):
    return [Data(pos=torch.randn(8 + n % 5, 3, dtype=torch.float64) * scale) for n, scale in enumerate(scales)]


def of_close_pairs(net, batch):
    is_close = (torch.cdist(batch.pos, batch.pos) < 3) & (batch.batch[:, None] == batch.batch)
    i, j = is_close.nonzero().t()
    return net(batch.pos[i] - batch.pos[j]).square().mean()


def test_edges_from_nonzero_get_slots_for_their_number():
    net, graphs = nn.Sequential(nn.Linear(3, 16), nn.Linear(16, 16)), clouds([1] * 64)
    share = share_of_eager_arithmetic(
        Learner(net, of_close_pairs), lambda: padlight.PaddedDataModule(graphs, batch_size=32)
    )
    assert share < 2


@pytest.mark.slow
def test_a_capacity_grows_before_the_update_of_a_batch_that_overflows(monkeypatch):
    """Each batch is denser than the one before. BatchNorm would count a replay that was not undone."""
    traces, graphs = count_traces(monkeypatch), clouds([scale for scale in (9, 3, 2, 1.5, 1, 0.5) for _ in range(32)])
    module = Learner(nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)), of_close_pairs)
    states = []
    for runtime in ("eager", "static"):
        fitting, data = copy.deepcopy(module), padlight.PaddedDataModule(graphs, batch_size=32, shuffle=False)
        fitting.check = "off"
        trainer(runtime).fit(fitting, data)
        states.append(fitting.state_dict())
    close(*states)
    assert 1 < len(traces) <= 4


def assert_pooling_agrees(runtime):
    """The large graphs keep few nodes, and the last two nearly all."""

    def loss(net, batch):
        h, _, _, graph_of, *_ = net[1](net[0](batch.x), batch.edge_index, batch=batch.batch)
        return global_mean_pool(net[2](h).tanh(), graph_of).square().mean()

    torch.manual_seed(0)
    graphs = [Data(torch.randn(n, 8, dtype=torch.float64), torch.randint(n, (2, n))) for n in (600, 590, 99, 99)]
    module = Learner(nn.ModuleList([nn.Linear(8, 64), TopKPooling(64, min_score=0.005), nn.Linear(64, 64)]), loss)
    share_of_eager_arithmetic(module, lambda: padlight.PaddedDataModule(graphs, batch_size=2, shuffle=False), runtime)


def test_a_capacity_grows_when_pooling_keeps_more_nodes(monkeypatch):
    traces = count_traces(monkeypatch)
    assert_pooling_agrees("static")
    assert len(traces) > 1


@pytest.mark.slow
@needs_compiler
def test_a_bad_index_in_a_compiled_step_that_overflows_leaves_the_batch_to_the_eager_step(monkeypatch):
    monkeypatch.setattr("padlight.lowering.replacements.branches.capacity", lambda size: 1000)
    monkeypatch.setattr(compile, "compile_library", lambda graph, *_: graph.forward)
    with pytest.warns(UserWarning, match="before its branches could be checked .An index or a label"):
        assert_pooling_agrees("compiled")


def test_a_bad_index_raises_although_its_row_reaches_no_result():
    def loss(net, batch):
        codes = torch.where(torch.arange(batch.num_nodes) < 200, 0, 7)
        return net["head"](net["table"](codes) * batch.x)[: batch.batch_size].sum()

    with pytest.raises(IndexError, match="Index 7"):
        module = Learner(nn.ModuleDict({"table": nn.Embedding(7, 4), "head": nn.Linear(4, 64)}), loss)
        trainer("static").fit(module, sampled())


class OnEdges(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = GraphSAGE(4, 32, 3, 3, **options)

    def forward(self, batch):
        return self.net(batch.x, batch.edge_index)


def on_seeds(**options):
    return Module(OnEdges(**options), padlight.Target("y", "node", nn.CrossEntropyLoss()))


class WithMetric(Learner):
    def training_step(self, batch):
        scores = self.net["gnn"](batch.x, batch.edge_index)
        self.update_metric(self.net["accuracy"], scores, batch.y, "node")
        self.log("train_accuracy", self.net["accuracy"], on_epoch=True)
        return F.cross_entropy(scores[batch.seed_mask], batch.y[batch.seed_mask])


@pytest.mark.slow
def test_a_target_and_a_metric_read_the_seeds_alone():
    net = nn.ModuleDict({"gnn": GraphSAGE(4, 32, 3, 3), "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)})
    for module in (on_seeds(), WithMetric(net, None)):
        assert share_of_eager_arithmetic(module, sampled) < 0.25


def test_predictions_of_seeds_are_trimmed_too():
    module, found = on_seeds(), []
    for runtime in ("eager", "static"):
        fit = trainer(runtime, callbacks=(counts := Checks()))
        found.append([each.output for each in fit.predict(module, sampled(input_pred_nodes=torch.arange(30)))])
    close(*found)
    assert counts.found


@needs_compiler
@pytest.mark.filterwarnings("error:padlight could not compile")
def test_a_trimmed_evaluation_reaches_the_compiler(monkeypatch):
    graphs = []
    monkeypatch.setattr(compile, "compile_library", lambda graph, *_: graphs.append(graph) or graph.forward)
    module, options = on_seeds(), {"input_val_nodes": torch.arange(30, 60), "budget": padlight.Budget(2000, 2000, 2)}
    close(*(trainer(runtime).validate(module, sampled(**options), verbose=False) for runtime in ("eager", "compiled")))
    assert graphs


class Checks(L.Callback):
    found = None

    def on_predict_end(self, trainer, module):
        for stage in getattr(getattr(trainer.strategy, "runtime_in_use", None), "stages", {}).values():
            self.found = [guard for trace in stage.traces.known for guard in trace.checks if guard.capacity]


@pytest.mark.slow
def test_a_resumed_fit_has_the_same_capacities_and_so_the_same_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "rounded_up", round)
    whole, first, rest = (torch.manual_seed(0) and on_seeds(dropout=0.5) for _ in range(3))
    for module, epochs in ((whole, 2), (first, 1)):
        torch.manual_seed(0)
        (fit := trainer("static", max_epochs=epochs)).fit(module, sampled())
    fit.save_checkpoint(tmp_path / "first.ckpt")
    trainer("static").fit(rest, sampled(), ckpt_path=tmp_path / "first.ckpt")
    close(rest.state_dict(), whole.state_dict())
