"""Two real processes give the results of stock PyG on one batch with the graphs of both."""

import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch.nn import functional as F
from torch_geometric.data import Batch

from padlight import PaddedDataModule, PaddedLinkDataModule, PaddedNodeDataModule, collect, create_dataloader
from padlight.training.run import epoch_metrics

from ipu_support import Plain, Updates, by_micro_batch, train_stock, two_losses, two_targets, with_missing_labels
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
