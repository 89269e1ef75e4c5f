"""What a CUDA graph holds, how long it lives, and when the host waits for it, over a CPU double of graph capture."""

import copy
import gc
import weakref

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch_geometric.data import Batch, InMemoryDataset
from torch_geometric.nn import ChebConv, GCNConv, SAGPooling, TopKPooling, avg_pool_x, global_mean_pool
from torch_geometric.nn.models.visnet import NeighborEmbedding

from padlight import PaddedDataModule, create_dataloader
from padlight.batching.padding.metadata import padding_of
from padlight.runtimes.base import Update
from padlight.runtimes.captured_update import CapturedUpdate

from cuda_double import OnRecordedGraphs, Traffic
from ipu_support import in_dtype, slow, with_missing_labels
from support import Module, close, graphs, sgd, trainer

FLOAT32 = 2e-5
DATA = in_dtype(graphs(48), torch.float32)
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="CUDA graphs need torch 2.11")


class Net(nn.Module):
    def __init__(self, conv=None, call=lambda conv, batch: conv(batch.x, batch.edge_index), pool=global_mean_pool):
        super().__init__()
        self.conv, self.head, self.call, self.pool = conv or GCNConv(4, 4), nn.Linear(4, 1), call, pool

    def forward(self, batch):
        return {"y": self.head(self.pool(self.call(self.conv, batch).tanh(), batch.batch))}


class Watching(Callback):
    """Keeps each update's graphs without looking into a batch, and each call's launches and reads in epoch 1."""

    def __init__(self):
        self.updates, self.counts, self.traffic = [], [], None

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.traffic = Traffic(trainer.strategy.graphs, module).start()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for each in batch if isinstance(batch, list) else [batch]:
            self.updates += [[]] * (batch_idx % trainer.accumulate_grad_batches == 0)
            self.updates[-1] = self.updates[-1] + padding_of(each).ids.tolist()
        if self.traffic is not None:
            self.counts.append((len(self.traffic.launches), len(self.traffic.reads)))
            self.traffic.launches, self.traffic.reads = [], []

    def on_train_end(self, *args):
        if self.traffic is not None:
            self.traffic.stop()

    on_exception = on_train_end


def assert_trains_as_stock(net, data=DATA, after=lambda net: None, clip=None, iterations=1, callbacks=(), **options):
    """``after`` runs on both sides after each update."""
    module, stock, seen = Module(net, dtype=torch.float32), copy.deepcopy(net), Watching()
    hook = LambdaCallback(on_train_batch_end=lambda *_: after(net))
    run = trainer("static", strategy=OnRecordedGraphs(False, iterations), callbacks=[seen, hook, *callbacks], **options)
    run.fit(module, PaddedDataModule(data, batch_size=4))
    optimizer = sgd(stock.parameters())
    for numbers in seen.updates:
        batch = Batch.from_data_list([data[number] for number in numbers])
        optimizer.zero_grad()
        nn.functional.mse_loss(stock(batch)["y"][~batch.y.isnan()], batch.y[~batch.y.isnan()]).backward()
        if clip:
            clip(stock.parameters(), options["gradient_clip_val"])
        optimizer.step()
        after(stock)
    close(net.state_dict(), stock.state_dict(), FLOAT32)
    return run.strategy.graphs, seen.counts


@pytest.mark.parametrize(
    "clip, algorithm, accumulation",
    [
        (nn.utils.clip_grad_norm_, "norm", 5),
        slow(nn.utils.clip_grad_norm_, "norm", 1),
        slow(nn.utils.clip_grad_value_, "value", 1),
    ],
)
def test_clipping_and_accumulation_are_inside_the_graphs(clip, algorithm, accumulation):
    data = with_missing_labels(copy.deepcopy(DATA))
    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": accumulation}
    captured, counts = assert_trains_as_stock(Net(), data, clip=clip, **options)
    assert any(captured.holds_update())
    # One copy into the graph and one out of it. Accumulating adds the weights, and Lightning divides and copies a loss.
    assert set(counts[1:]) == {(2 if accumulation == 1 else 5, 0)}


@pytest.mark.slow
@pytest.mark.rotated
def test_an_accumulated_update_goes_on_from_gradients_that_a_checkpoint_holds(tmp_path):
    def fit(module, strategy, ckpt_path=None, callbacks=()):
        run = trainer(strategy=strategy, accumulate_grad_batches=3, callbacks=list(callbacks))
        run.fit(module, PaddedDataModule(DATA, batch_size=4), ckpt_path=ckpt_path)
        return module.state_dict()

    def save(run, module, outputs, batch, index):
        if (run.current_epoch, index) == (0, 7):
            run.save_checkpoint(tmp_path / "inside.ckpt")

    module = Module(Net(), dtype=torch.float32)
    expected = fit(copy.deepcopy(module), "auto")
    fit(module, OnRecordedGraphs(False), callbacks=[LambdaCallback(on_train_batch_end=save)])
    close(fit(module, OnRecordedGraphs(False), tmp_path / "inside.ckpt"), expected, FLOAT32)


@pytest.mark.parametrize(
    "kind, options",
    [
        (Adam, {"weight_decay": 0.1, "maximize": True, "eps": 0.01}),
        (AdamW, {"weight_decay": 0.5, "amsgrad": True}),
        (SGD, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}),
        (SGD, {"momentum": 0.5, "dampening": 0.3, "maximize": True}),
    ],
)
def test_a_changing_momentum_gives_the_steps_of_torchs_optimizer(kind, options):
    weights = [nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(5))]
    twins = copy.deepcopy(weights)
    ours, stock = (kind(each, lr=0.1, **options) for each in (weights, twins))
    schedulers = [lr_scheduler.OneCycleLR(each, 0.1, 20) for each in (ours, stock)]
    update = CapturedUpdate(Update(ours), torch.device("cpu"))
    for step in range(20):
        gradients = [torch.randn_like(each) / (1 + step) for each in weights[: 1 + step % 2]]  # The counts part ways.
        assert update.is_current()
        update.prepare()
        update(weights, copy.deepcopy(gradients))
        stock.zero_grad()
        for twin, gradient in zip(twins, gradients):
            twin.grad = gradient
        stock.step()
        for scheduler in schedulers:
            scheduler.step()
    assert update.momentum_changes
    close((weights, ours.state_dict()["state"]), (twins, stock.state_dict()["state"]), 1e-6)


def test_gradients_outlive_other_graphs_and_nothing_on_the_device_outlives_the_fit():
    kept, tables = [], []

    def keep(run, module, *args):
        kept[:] = [weight.grad.clone() for weight in module.parameters()]

    def compare(run, module):
        close([weight.grad for weight in module.parameters()], kept, 0)
        tables[:] = map(weakref.ref, run.strategy.runtime_in_use.tables.values())

    hooks = LambdaCallback(on_train_batch_end=keep, on_train_epoch_end=compare)
    run = trainer("static", strategy=OnRecordedGraphs(False), callbacks=[hooks])
    module = Module(Net(), dtype=torch.float32)
    module.on_validation_model_zero_grad = lambda: None
    gc.disable()
    try:
        run.fit(module, PaddedDataModule(DATA[:12], DATA[:12], batch_size=4))
        assert len(run.strategy.graphs.captured) >= 2 and not run.strategy.graphs.alive
        assert tables and not any(getattr(each(), "columns", None) for each in tables)
    finally:
        gc.enable()


def clamp(net):
    for weight in net.parameters():
        weight.data = weight.data.clamp(-0.3, 0.3)


def test_a_hook_that_assigns_to_data_keeps_the_capture():
    kept = []
    keeping = LambdaCallback(on_train_batch_end=lambda run, module, *_: kept.append(module.net.head.weight.data))
    captured, _ = assert_trains_as_stock(Net(), after=clamp, callbacks=[keeping])
    assert captured.holds_update() == [True] and captured.replays >= 24 - 4
    assert len({each.data_ptr() for each in kept}) == 24


@pytest.mark.slow
def test_such_a_hook_keeps_the_capture_of_an_accumulated_update():
    def clamp_after_update(run, module, outputs, batch, index):
        if index % 2:
            kept.extend(weight.data for weight in module.parameters())
            clamp(module)

    kept, module = [], Module(Net(), dtype=torch.float32)
    twin, strategy = copy.deepcopy(module), OnRecordedGraphs(False)
    for each, chosen in ((module, strategy), (twin, "auto")):
        hook = LambdaCallback(on_train_batch_end=clamp_after_update)
        run = trainer(strategy=chosen, callbacks=[hook], accumulate_grad_batches=2)
        run.fit(each, PaddedDataModule(DATA, batch_size=4))
    close(module.state_dict(), twin.state_dict(), FLOAT32)
    assert strategy.graphs.holds_update().count(True) == 1 and strategy.graphs.replays >= 24 + 12 - 8


@pytest.mark.slow
def test_a_tensor_that_cannot_be_followed_is_named():
    def replace(net):
        kept.append(net.conv.running_mean)
        net.conv.running_mean = net.conv.running_mean / 2

    kept, net = [], Net(nn.BatchNorm1d(4), lambda norm, batch: norm(batch.x))
    with pytest.warns(UserWarning, match="could not capture.*running_mean.* keeps changing"):
        assert_trains_as_stock(net, after=replace)


@pytest.mark.slow
def test_a_step_that_waits_while_it_warms_up_is_never_captured():
    def call(layer, batch):
        return batch.x @ (layer.weight / 4 + torch.eye(4, device=batch.x.device)).inverse()

    net = Net(nn.Linear(4, 4, bias=False), call)
    with pytest.warns(UserWarning, match="could not capture.*makes the host wait"):
        captured, _ = assert_trains_as_stock(net)
    assert captured.captured == []


def in_pairs(h, batch):
    return global_mean_pool(*avg_pool_x(torch.arange(len(h)) // 2 + len(h) * batch, h, batch))


def by_a_branch(conv, batch):
    return conv(batch.x, batch.edge_index) * (2 if (batch.node_class == 0).sum() % 4 == 0 else 1)


@pytest.mark.parametrize(
    "make, iterations",
    [
        (lambda: Net(ChebConv(4, 4, 2)), 3),
        slow(lambda: Net(pool=in_pairs), 1),
        slow(lambda: Net(call=by_a_branch), 2),
    ],
    ids=["ChebConv", "avg_pool_x", "branch"],
)
def test_a_branch_on_the_batch_alone_is_decided_ahead(make, iterations):
    captured, counts = assert_trains_as_stock(make(), iterations=iterations)
    assert any(captured.holds_update()) and not any(reads for _, reads in counts)


class Pooled(nn.Module):
    def __init__(self, *pools):
        super().__init__()
        self.pools, self.head = nn.ModuleList(pools), nn.Linear(4, 1)

    def forward(self, batch):
        x, edge_index, vector = batch.x, batch.edge_index, batch.batch
        for pool in self.pools:
            x, edge_index, _, vector, *_ = pool(x, edge_index, batch=vector)
        return {"y": self.head(global_mean_pool(x, vector))}


def on_chosen_edges(layer, batch):
    """The weights choose, so that the host cannot tell ahead whether a self-loop is left."""
    edges = batch.edge_index[:, layer.embedding(batch.node_class)[batch.edge_index[0], 0] < 9]
    return layer(batch.node_class, batch.x, edges, batch.x[edges[0], 0].abs(), batch.x[edges[1]])


@pytest.mark.parametrize(
    "make, waits",
    [
        (lambda: Pooled(TopKPooling(4, 0.7), SAGPooling(4, 2)), False),
        (lambda: Pooled(TopKPooling(4, min_score=0.3), SAGPooling(4, min_score=0.9)), False),
        slow(lambda: Pooled(TopKPooling(4, min_score=0.1).requires_grad_(False)), True),
        slow(lambda: Net(NeighborEmbedding(4, 4, 5.0), on_chosen_edges), False),
    ],
    ids=["top-k", "min_score", "frozen min_score", "ViSNet"],
)
def test_the_host_waits_for_a_selection_only_if_its_outcome_is_open(make, waits):
    captured, counts = assert_trains_as_stock(make())
    assert any(captured.holds_update()) != waits and any(reads for _, reads in counts) == waits


def test_a_last_graph_that_keeps_no_node_stops_the_training_where_stock_stops():
    def weights(runtime, error, match):
        torch.manual_seed(0)
        module = Module(Pooled(TopKPooling(4, min_score=0.1)), dtype=torch.float32)
        with pytest.raises(error, match=match):
            trainer(runtime).fit(module, PaddedDataModule(data, batch_size=4, shuffle=False))
        return module.state_dict()

    data = copy.deepcopy(DATA[:12])
    data[-1].x[0] = torch.nan
    found = weights("static", RuntimeError, r"(?s)min_score keeps no node.*pool\(x, edge_index")
    torch.testing.assert_close(found, weights("eager", ValueError, "one row for each graph"))


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_labels_that_are_counted_ahead_follow_an_edit_from_the_next_pass_on(runtime):
    def fitted(hidden_after):
        def hide(run, module, outputs, batch, index):
            if index == hidden_after:
                dataset._data.y[::2] = torch.nan

        torch.manual_seed(0)
        dataset, module = InMemoryDataset(), Module(Net())
        dataset.data, dataset.slices = dataset.collate(list(map(without_names, graphs(140))))
        run = trainer(runtime, accumulate_grad_batches=2, callbacks=[LambdaCallback(on_train_batch_end=hide)])
        run.fit(module, create_dataloader(dataset, batch_size=2))
        return module.net.head.weight

    early, late, never = map(fitted, (3, 69, None))
    close(early, late)
    assert not torch.allclose(late, never)


def without_names(graph):
    return type(graph)(x=graph.x, edge_index=graph.edge_index, y=graph.y)
