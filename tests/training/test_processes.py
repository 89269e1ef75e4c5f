"""Two real processes give the results of stock PyG on one batch with the graphs of both."""

import copy
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from padlight import (
    PaddedDataModule,
    PaddedLinkDataModule,
    PaddedNodeDataModule,
    StaticStrategy,
    collect,
    create_dataloader,
)
from padlight.batching.padding.metadata import padding_of
from padlight.training.run import epoch_metrics, termination

from cuda_double import OnRecordedGraphs, Traffic
from ipu_support import (
    Plain,
    Updates,
    by_micro_batch,
    in_dtype,
    train_stock,
    two_losses,
    two_targets,
    with_missing_labels,
)
from own_loader_support import Own
from process_support import in_two_processes
from sampling_support import (
    Batches,
    Encoder,
    Scorer,
    assert_stock_trains_alike,
    combinations,
    large_graph,
    link_module,
    node_module,
    subgraph_of,
)
from support import Module, close, graph_loss, graphs, sgd, trainer

on_both = pytest.mark.parametrize("runtime", ["eager", "static"])


def two(runtime, nodes=1, **options):
    chosen = {"strategy": DDPStrategy(find_unused_parameters=True)} if runtime == "eager" else {}
    return trainer(runtime, **{"devices": 2 // nodes, "num_nodes": nodes, **chosen, **options})


def of_both(value):
    values = [None, None]
    torch.distributed.all_gather_object(values, value)
    return values


def merged(seen):
    """Each update's batches that have graphs, with the processes in turn."""
    first, second = of_both(seen.updates)
    assert list(map(len, first)) == list(map(len, second))
    return [[part for part in itertools.chain(*zip(*pair)) if part] for pair in zip(first, second)]


def every_stage(runtime, count, held, accumulation, nodes):
    train, held_out = with_missing_labels(graphs(count)), with_missing_labels(graphs(held, seed=1))
    data = PaddedDataModule(train, held_out, held_out, held_out, batch_size=4)
    module, seen = Module(Plain(), two_targets()), Updates()
    stock = copy.deepcopy(module.net)
    run = two(runtime, nodes, accumulate_grad_batches=accumulation, callbacks=[seen])
    run.fit(module, data)
    updates = merged(seen)
    numbers = [number for update in updates for part in update for number in part]
    assert sorted(numbers[:count]) == sorted(numbers[count:]) == list(range(count))
    train_stock(updates, stock, train, two_losses, sgd(stock.parameters()))
    close(module.net.state_dict(), stock.state_dict())

    whole = Batch.from_data_list(held_out)
    expected = {key: value.detach() for key, value in stock(whole).items()}
    accuracy = (expected["node_class"].argmax(1) == whole.node_class).float().mean().item()
    for stage, logged in (("val", dict(run.callback_metrics)), ("test", run.test(module, data, verbose=False)[0])):
        assert float(logged[f"{stage}_loss"]) == pytest.approx(two_losses(expected, whole).item())
        assert float(logged[f"{stage}_graph_mae"]) == pytest.approx((expected["y"] - whole.y).abs().nanmean().item())
        assert float(logged[f"{stage}_node_acc"]) == pytest.approx(accuracy)
    predictions = collect(run.predict(module, data))
    close(predictions.output, expected)
    assert predictions.index["y"].tolist() == list(range(held))


# The graphs to train on, those held out, the accumulation and the machines.
RUNS = {"accumulated": (27, 11, 3, 1), "fewer batches than machines": (3, 3, 1, 2), "uneven": (20, 9, 1, 1)}
QUICK = [("accumulated", "static"), ("fewer batches than machines", "eager")]


@pytest.mark.parametrize("name, runtime", combinations(RUNS, ["eager", "static"], quick=QUICK))
def test_every_stage_equals_stock_and_counts_each_graph_once(name, runtime):
    count, held, accumulation, nodes = RUNS[name]
    in_two_processes(every_stage, runtime, count, held, accumulation, nodes, nodes=nodes)


def sharing_often():
    epoch_metrics.STEPS_IN_A_BUNDLE, epoch_metrics._STEPS_BETWEEN_VOTES, epoch_metrics._ENTRIES_IN_A_STEP = 3, 2, 0
    epoch_metrics.MAX_WAITING_ENTRIES = 170  # About two steps, so at times only one process has reached it.
    every_stage("eager", 27, 59, 1, 1)


@pytest.mark.slow
def test_processes_agree_on_when_to_share_their_scores():
    in_two_processes(sharing_often, seconds=60)


@pytest.mark.slow
@pytest.mark.rotated
def test_the_compiled_step_is_kept():
    in_two_processes(every_stage, "compiled", 27, 11, 3, 1)


class Collectives(L.Callback):
    """Keeps each call's graphs without looking into its batches, and what it has sent, launched and read."""

    def __init__(self):
        self.updates, self.sent, self.counts, self.traffic = [], [], [], None

    def on_train_start(self, trainer, module):
        for name in ("all_reduce", "broadcast", "all_gather_object"):
            stock = getattr(torch.distributed, name)
            setattr(torch.distributed, name, lambda *a, s=stock, n=name, **k: self.sent.append(n) or s(*a, **k))

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and hasattr(trainer.strategy, "graphs"):
            self.traffic = Traffic(trainer.strategy.graphs, module).start()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.updates += [[padding_of(each).ids.tolist()] for each in (batch if isinstance(batch, list) else [batch])]
        launches, reads = (self.traffic.launches, self.traffic.reads) if self.traffic else ([], [])
        self.counts.append((self.sent[:], len(launches), len(reads)))
        for each in (self.sent, launches, reads):
            each.clear()

    def on_train_end(self, *args):
        if self.traffic:
            self.traffic.stop()


class Normalising(nn.Module):
    """Its loss depends on buffers of two dtypes that each step changes."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = GCNConv(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 1)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("rows", torch.tensor(300))

    def forward(self, batch):
        h = self.norm(self.conv(batch.x - self.total / self.rows, batch.edge_index))
        self.total += batch.x.sum(0)
        self.rows += batch.num_nodes
        return {"y": self.head(global_mean_pool(h.tanh(), batch.batch))}


def from_the_first_ones_buffers(net, parts):
    before, outputs = copy.deepcopy(dict(net.named_buffers())), []
    for part in reversed(parts):
        buffers = copy.deepcopy(before) if part is not parts[0] else {}
        outputs.insert(0, torch.func.functional_call(net, buffers, Batch.from_data_list(part))["y"])
    return {"y": torch.cat(outputs)}


def labelled_loss(output, batch):
    return F.mse_loss(output["y"][~batch.y.isnan()], batch.y[~batch.y.isnan()])


def one_collective(is_captured, iterations):
    termination._SECONDS = float("inf")
    dtype, tolerance = (torch.float32, 2e-5) if is_captured else (torch.float64, 1e-9)
    train = in_dtype(with_missing_labels(graphs(78)), dtype)
    module, seen = Module(Normalising(), dtype=dtype), Collectives()
    stock, kind = copy.deepcopy(module.net), OnRecordedGraphs if is_captured else StaticStrategy
    run = two("static", strategy=kind(False, iterations), callbacks=[seen], gradient_clip_val=0.01)
    run.fit(module, PaddedDataModule(train, batch_size=6))
    updates = merged(seen)
    assert sorted(number for update in updates for part in update for number in part) == sorted([*range(78)] * 2)
    train_stock(updates, stock, train, labelled_loss, sgd(stock.parameters()), from_the_first_ones_buffers, 0.01)
    close(module.net.state_dict(), stock.state_dict(), tolerance)
    sent, launches, reads = seen.counts[-2]
    assert sent == ["all_reduce"] * iterations and reads == 0, seen.counts
    # Two copies into the graph and one out of it, and for a call the mean of its losses.
    assert launches == (3 * iterations + 2 * (iterations > 1)) * is_captured, seen.counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_captured, iterations",
    [(True, 1), (False, 3), *(pytest.param(*each, marks=pytest.mark.rotated) for each in [(True, 2), (False, 1)])],
)
def test_an_update_has_one_collective_and_equals_one_batch(is_captured, iterations):
    if is_captured and torch.__version__ < "2.11":
        pytest.skip("CUDA graphs need torch 2.11")
    in_two_processes(one_collective, is_captured, iterations)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

    def forward(self, batch):
        head = self.heads[0] if batch.num_nodes % 2 else self.heads[1]
        return {"y": head(global_mean_pool(batch.x, batch.batch))}


class Switching(Module):
    def training_step(self, batch):
        errors = (self(batch)["y"] - batch.y).square()
        return errors[batch.y > 0].mean() if self.global_step > 4 else errors.mean()


def on_pygs_loader():
    def loss(module, batch):
        return F.mse_loss(global_mean_pool(module.conv(batch.x, batch.edge_index), batch.batch)[:, :1], batch.y)

    found = []
    for runtime in ("eager", "static"):
        module, run = Own(loss), two(runtime, accumulate_grad_batches=2, limit_val_batches=0)
        run.fit(module, GraphLoader(graphs(37), batch_size=4, shuffle=True))
        found.append(module.state_dict())
    close(*found)


@pytest.mark.slow
def test_on_another_loader_the_processes_are_lightnings():
    in_two_processes(on_pygs_loader)


def other_branches():
    train, module, seen = graphs(60), Switching(TwoHeads()), Collectives()
    stock, steps = copy.deepcopy(module.net), itertools.count()
    two("static", callbacks=[seen], max_epochs=1).fit(module, PaddedDataModule(train, batch_size=4))
    updates = merged(seen)
    assert any(len({sum(train[n].num_nodes for n in part) % 2 for part in update}) == 2 for update in updates)

    def forward(net, parts):
        return torch.cat([net(Batch.from_data_list(part))["y"] for part in parts])

    def loss(output, batch):
        errors = (output - batch.y).square()
        return errors[batch.y > 0].mean() if next(steps) > 4 else errors.mean()

    train_stock(updates, stock, train, loss, sgd(stock.parameters()), forward)
    close(module.net.state_dict(), stock.state_dict())


@pytest.mark.slow
def test_processes_may_train_other_weights_and_change_their_labels_by_the_step():
    in_two_processes(other_branches)


def terminated(folder):
    def fit(callbacks=(), ckpt_path=None):
        torch.manual_seed(0)
        options = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        module, run = Module(Plain()), two("static", strategy=StaticStrategy(False, 2), **options)
        run.fit(module, PaddedDataModule(graphs(60), batch_size=3), ckpt_path=ckpt_path)
        return module.state_dict()

    def ask(trainer, module, outputs, batch, index):
        if trainer.global_rank == index == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    termination._MOST_STEPS = 2
    with pytest.raises(SystemExit):
        fit([LambdaCallback(on_train_batch_end=ask), OnExceptionCheckpoint(folder)])
    assert torch.load(folder / "on_exception.ckpt")["global_step"] in (3, 4)
    close(fit(ckpt_path=folder / "on_exception.ckpt"), fit(), 0)


@pytest.mark.slow
@pytest.mark.skipif(L.__version__ < "2.6", reason="in this Lightning, each process stops by itself")
def test_all_processes_stop_after_the_same_step_if_one_is_asked_to(tmp_path):
    in_two_processes(terminated, tmp_path, seconds=60)


def batch_norm(runtime):
    torch.manual_seed(int(os.environ["LOCAL_RANK"]))
    train, module, seen = graphs(20), Module(), Updates()
    stock = copy.deepcopy(module.net)
    run = two(runtime, callbacks=[seen])
    run.fit(module, PaddedDataModule(train, batch_size=4))
    stock, updates = of_both(stock)[0], merged(seen)
    train_stock(updates, stock, train, graph_loss, sgd(stock.parameters()), by_micro_batch(2))
    close(dict(module.net.named_parameters()), dict(stock.named_parameters()))
    close(of_both(module.net.state_dict())[0], stock.state_dict())

    hook = LambdaCallback(on_train_batch_end=lambda trainer, module, *_: module.log("rate", 0.1, sync_dist=True))
    run = two(runtime, accumulate_grad_batches=2, val_check_interval=1, max_epochs=1, callbacks=[hook, Agreeing()])
    run.fit(module, PaddedDataModule(train, train, batch_size=4))
    assert float(run.callback_metrics["rate"]) == pytest.approx(0.1)


class Agreeing(L.Callback):
    def on_validation_end(self, trainer, module):
        close(*of_both(module.state_dict()), 0)


@on_both
@pytest.mark.slow
def test_processes_start_from_the_first_ones_weights_and_keep_its_statistics(runtime):
    in_two_processes(batch_norm, runtime)


class HandWritten(Module):
    def __init__(self):
        super().__init__(Plain())
        self.mae, self.auroc = torchmetrics.MeanAbsoluteError(), torchmetrics.AUROC("multiclass", num_classes=3)

    def training_step(self, batch):
        self.log("mean_y", self.masker.graph_masker(batch.y).sum() / batch.graph_mask.sum(), sync_dist=True)
        return self.loss(batch)

    def loss(self, batch):
        return self.masker.graph_masker((self(batch)["y"] - batch.y).square()).sum() / batch.graph_mask.sum()

    def validation_step(self, batch):
        self.update_metric(self.mae, self(batch)["y"], batch.y)
        self.log_dict({"loss": self.loss(batch), "mae": self.mae})
        self.update_metric(self.auroc, self(batch)["node_class"], batch.node_class, "node")
        self.log("auroc", self.auroc)


def hand_written_steps(runtime):
    for count in (3, 11):
        train, module, seen = graphs(count), HandWritten(), Updates()
        stock, run = copy.deepcopy(module.net), two(runtime, callbacks=[seen])
        loaders = [create_dataloader(train, batch_size=4, shuffle=shuffle) for shuffle in (True, False)]
        run.fit(module, *loaders)
        updates = merged(seen)
        train_stock(updates, stock, train, graph_loss, sgd(stock.parameters()))
        close(module.net.state_dict(), stock.state_dict())
        last = torch.cat([train[number].y for part in updates[-1] for number in part])
        assert float(run.callback_metrics["mean_y"]) == pytest.approx(last.mean().item())
        whole = Batch.from_data_list(train)
        errors = (stock(whole)["y"] - whole.y).detach()
        assert float(run.callback_metrics["loss"]) == pytest.approx(errors.square().mean().item())
        assert float(run.callback_metrics["mae"]) == pytest.approx(errors.abs().mean().item())
        auroc = torchmetrics.functional.auroc(stock(whole)["node_class"], whole.node_class, "multiclass", num_classes=3)
        assert float(run.callback_metrics["auroc"]) == pytest.approx(auroc.item())


@on_both
@pytest.mark.slow
def test_hand_written_losses_logs_and_metrics_cover_both_processes(runtime):
    in_two_processes(hand_written_steps, runtime)


def one_large_graph(runtime):
    data, module, seen = large_graph(), node_module(Encoder(norm=False)), Batches()
    stock, run = copy.deepcopy(module.net), two(runtime, max_epochs=1, callbacks=[seen])
    served = PaddedNodeDataModule(data, num_neighbors=[-1, -1], batch_size=24)
    run.fit(module, served)
    updates = [[batch for (batch,) in pair if batch.seed_mask.any()] for pair in zip(*of_both(seen.calls))]
    seeds = torch.cat([batch.n_id[batch.seed_mask] for update in updates for batch in update])
    assert seeds.sort().values.tolist() == data.train_mask.nonzero()[:, 0].tolist()

    def terms(net, batch):
        subgraph, count = subgraph_of(data, batch), int(batch.seed_mask.sum())
        return F.cross_entropy(net(subgraph)[:count], subgraph.y[:count], reduction="none")

    assert_stock_trains_alike(module.net, stock, updates, terms)
    expected = stock(data).detach()
    loss = F.cross_entropy(expected[data.val_mask], data.y[data.val_mask])
    assert float(run.callback_metrics["val_loss"]) == pytest.approx(loss.item())
    predictions = collect(run.predict(module, served))
    close(predictions.output, expected[predictions.index])
    assert len(predictions.index.unique()) == len(predictions.index) > 24

    links, labels = data.edge_index[:, :50], (torch.arange(50) % 2).double()
    module = link_module(Scorer(norm=False))
    options = {"input_train_edges": links, "input_train_labels": labels, "num_neighbors": [-1, -1], "batch_size": 20}
    served = PaddedLinkDataModule(data, input_val_edges=links, input_val_labels=labels, **options)
    run = two(runtime, max_epochs=1)
    run.fit(module, served)
    close(*of_both(module.state_dict()), 0)
    data.edge_label_index = links
    loss = F.binary_cross_entropy_with_logits(module.net(data), labels)
    assert float(run.callback_metrics["val_loss"]) == pytest.approx(loss.item())


@pytest.mark.parametrize("runtime", ["eager", pytest.param("static", marks=pytest.mark.slow)])
def test_processes_share_the_seeds_of_a_large_graph(runtime):
    in_two_processes(one_large_graph, runtime)


class Unfreezing(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.net.conv.requires_grad_(trainer.current_epoch > 0)


def refusals():
    rank, data = int(os.environ["LOCAL_RANK"]), PaddedDataModule(graphs(12), batch_size=4)
    with pytest.raises(ValueError, match=r"differ in their .*data"):
        two("eager").fit(Module(Plain()), PaddedDataModule(graphs(12, seed=rank), batch_size=4))
    with pytest.raises(ValueError, match="among 1 processes, but the Trainer has 2"):
        two("eager").fit(Module(Plain()), create_dataloader(graphs(12), batch_size=4, distributed=False))
    with pytest.raises(NotImplementedError, match="sync_batchnorm"):
        two("static", sync_batchnorm=True).fit(Module(), data)
    module = Module(Plain())
    module.table = torch.nn.Embedding(2, 2, sparse=True)
    for runtime in ("eager", "static"):
        with pytest.raises(NotImplementedError, match="sparse"):
            two(runtime).fit(module, data)
    module = Module(Plain())
    module.automatic_optimization = False
    with pytest.raises(NotImplementedError, match="manual optimisation"):
        two("eager").fit(module, data)
    module = Module(Plain())
    module.net.conv.requires_grad_(False)
    with pytest.raises(NotImplementedError, match="was unfrozen"):
        two("eager", callbacks=[Unfreezing()]).fit(module, data)
    module.net.conv.requires_grad_(False)
    before = module.net.conv.bias.clone()
    two("static", callbacks=[Unfreezing()]).fit(module, data)
    close(*of_both(module.state_dict()), 0)
    assert not torch.equal(before, module.net.conv.bias)


def test_what_would_give_other_numbers_is_refused():
    in_two_processes(refusals)


SCRIPT = """
import copy
import padlight
from ipu_support import Plain
from support import Module, graphs, torch, trainer

module, data = Module(Plain()), padlight.PaddedDataModule(graphs(20), batch_size=4)
del module.net.unused, module.net.node_head
module.net.node_head = torch.nn.Identity()
run = trainer(strategy={strategy!r}, devices=2)
run.fit(module, data)
torch.save((run.global_step, module.state_dict()), f"rank{{run.global_rank}}.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "static"])
def test_lightning_launches_the_processes_of_a_script(tmp_path, strategy):
    (tmp_path / "train.py").write_text(SCRIPT.format(strategy=strategy))
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, check=True, timeout=600)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert first[0] == second[0] == 6
    close(first[1], second[1], 0)
