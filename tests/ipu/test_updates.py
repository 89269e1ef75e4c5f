"""Conformance: an update from replicas and accumulation equals that of one stock batch with the same graphs."""

import copy
import itertools

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torch_geometric.data import Batch

from padlight import Budget, PaddedDataModule, TraceError, collect

from ipu_support import (
    UNSHAREABLE,
    Calls,
    by_micro_batch,
    hand_written,
    slow,
    slow_on,
    two_losses,
    two_targets,
    with_missing_labels,
)
from support import Net, close, graph_loss, sgd, trainer


@pytest.mark.parametrize(
    "devices, accumulation, iterations", [slow(1, 1, 1), slow(2, 1, 1), slow(1, 3, 1), slow(1, 1, 4), (2, 2, 3)]
)
def test_every_stage_equals_stock_and_sees_each_graph_once(ipu, devices, accumulation, iterations):
    train, held_out = with_missing_labels(ipu.graphs(52)), with_missing_labels(ipu.graphs(19, seed=1))
    data = PaddedDataModule(train, held_out, held_out, held_out, batch_size=4)
    module, calls = ipu.module(targets=two_targets()), Calls()
    stock = copy.deepcopy(module.net)
    options = {"devices": devices, "accumulate_grad_batches": accumulation, "num_sanity_val_steps": 2}
    run = ipu.trainer({"device_iterations": iterations}, callbacks=[calls], **options)
    run.fit(module, data)

    assert sorted(calls.seen()[:52]) == sorted(calls.seen()[52:]) == list(range(52))
    assert all(calls.updates) and max(map(len, calls.updates)) <= devices * accumulation
    assert run.global_step == 2 * -(-13 // (devices * accumulation * iterations))
    assert run.accumulate_grad_batches == accumulation
    ipu.assert_stock_agrees(calls, module, stock, train, two_losses)

    whole = Batch.from_data_list(held_out)
    expected = {key: value.detach() for key, value in stock.eval()(whole).items()}
    accuracy = (expected["node_class"].argmax(1) == whole.node_class).float().mean().item()
    for stage, logged in (("val", dict(run.callback_metrics)), ("test", run.test(module, data, verbose=False)[0])):
        ipu.close(float(logged[f"{stage}_loss"]), two_losses(expected, whole).item())
        ipu.close(float(logged[f"{stage}_graph_mae"]), (expected["y"] - whole.y).abs().nanmean().item())
        assert float(logged[f"{stage}_node_acc"]) == pytest.approx(accuracy)
    predictions = collect(run.predict(module, data))
    ipu.close(predictions.output, expected)
    assert predictions.index["y"].tolist() == list(range(19))


@pytest.mark.parametrize("devices, accumulation", [slow(1, 1), slow(1, 3), (2, 2)])
@slow_on("double")
def test_batch_norm_counts_real_micro_batches_only(ipu, devices, accumulation):
    train, module, calls = ipu.graphs(40), ipu.module(Net()), Calls()
    stock = copy.deepcopy(module.net)
    run = ipu.trainer(devices=devices, accumulate_grad_batches=accumulation, callbacks=[calls])
    run.fit(module, PaddedDataModule(train, train, batch_size=8))
    assert len(calls.updates[-1]) == (5 % (devices * accumulation) or 1)
    ipu.assert_stock_agrees(calls, module, stock, train, forward=by_micro_batch(devices))


@slow_on("double")
def test_a_hand_written_mean_and_a_penalty_are_shared_out(ipu):
    def penalty(net):
        return 0.1 * net.head.weight.pow(2).sum()

    def ours(module, output, batch):
        errors = F.cross_entropy(output["node_class"], batch.node_class, reduction="none")
        count = batch.node_mask.sum().clamp(min=1).to(errors.dtype)
        by_class = output["node_class"].pow(2).sum(0) / batch.node_mask.sum()
        return 2 * (module.masker.node_masker(errors).sum() / count).mean() + by_class.mean() + penalty(module.net)

    def stocks(output, batch):
        scores = output["node_class"]
        return 2 * F.cross_entropy(scores, batch.node_class) + scores.pow(2).mean() + penalty(stock)

    train, module, calls = ipu.graphs(20), ipu.module(kind=hand_written(ours)), Calls()
    stock = copy.deepcopy(module.net)
    ipu.trainer(accumulate_grad_batches=3, callbacks=[calls]).fit(module, PaddedDataModule(train, batch_size=4))
    ipu.assert_stock_agrees(calls, module, stock, train, stocks)


@slow_on("double")
def test_torchs_own_mean_with_ignored_labels_is_shared_out(ipu):
    def loss(output, batch, real):
        labels = batch.node_class.masked_fill(~real | (batch.node_class == 2), -100)
        return F.cross_entropy(output["node_class"], labels)

    kind = hand_written(lambda module, output, batch: loss(output, batch, batch.node_mask))
    train, module, calls = ipu.graphs(20), ipu.module(kind=kind), Calls()
    stock = copy.deepcopy(module.net)
    ipu.trainer(devices=2, callbacks=[calls]).fit(module, PaddedDataModule(train, batch_size=4))
    ipu.assert_stock_agrees(calls, module, stock, train, lambda output, batch: loss(output, batch, batch.batch >= 0))


def test_a_number_that_changes_is_followed_and_the_optimizer_keeps_its_state(ipu):
    train, calls = ipu.graphs(10), Calls()
    module = ipu.module(kind=hand_written(lambda module, output, batch: module.scale * graph_loss(output, batch)))
    stock, module.scale = copy.deepcopy(module.net), 1.0
    halve = LambdaCallback(on_train_batch_end=lambda *_: setattr(module, "scale", module.scale / 2))
    ipu.trainer(callbacks=[calls, halve]).fit(module, PaddedDataModule(train, batch_size=5))
    scales = (0.5**step for step in itertools.count())
    ipu.assert_stock_agrees(calls, module, stock, train, lambda *args: next(scales) * graph_loss(*args))


@slow_on("double")
def test_validation_data_without_a_validation_step_does_not_stop_a_fit(ipu):
    class Untargeted(hand_written(lambda module, output, batch: graph_loss(output, batch))):
        def configure_targets(self):
            return None

    train, module, calls = ipu.graphs(10), ipu.module(kind=Untargeted), Calls()
    stock, run = copy.deepcopy(module.net), ipu.trainer(callbacks=[calls], num_sanity_val_steps=2)
    with pytest.warns(UserWarning, match="no configure_targets or validation_step"):
        run.fit(module, PaddedDataModule(train, train, batch_size=5))
    assert run.current_epoch == 2
    ipu.assert_stock_agrees(calls, module, stock, train)


def test_plain_tensors_of_one_shape_need_no_mixin(ipu):
    class Dense(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            output = self.layer(batch[0])
            return F.mse_loss(output, batch[1]) + output.abs().mean()

        def configure_optimizers(self):
            return sgd(self.parameters())

    rows, module = TensorDataset(torch.randn(20, 3), torch.randn(20, 1)), Dense()
    stock = copy.deepcopy(module)
    ipu.trainer(accumulate_grad_batches=3).fit(module, DataLoader(rows, 4))
    trainer(accumulate_grad_batches=3).fit(stock, DataLoader(rows, 4))
    close(module.state_dict(), stock.state_dict(), 1e-6)


def test_a_batch_that_outgrows_the_program_gets_another_with_the_optimizers_state(ipu):
    class Dense(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    batches, module = [torch.randn(rows, 3) for rows in (4, 4, 40, 7)], Dense()
    stock = copy.deepcopy(module)
    ipu.trainer().fit(module, batches_in_turn(batches))
    trainer().fit(stock, batches_in_turn(batches))
    close(module.state_dict(), stock.state_dict(), 1e-5)


def batches_in_turn(batches):
    """No pass is made over a stream ahead of the run."""
    stream = type("Stream", (IterableDataset,), {"__iter__": lambda _: iter(batches)})
    return DataLoader(stream(), batch_size=None)


@pytest.mark.parametrize("message", UNSHAREABLE)
def test_a_loss_that_cannot_be_shared_out_is_refused(emulator, message):
    module = emulator.module(kind=hand_written(UNSHAREABLE[message]))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(TraceError, match=message):
        emulator.trainer(devices=2).fit(module, PaddedDataModule(emulator.graphs(20), batch_size=4))
    emulator.close(module.state_dict(), before)


def test_too_few_graphs_for_the_updates_of_a_call_are_refused(emulator):
    data = PaddedDataModule(emulator.graphs(3), budget=Budget(99, 199, 5))
    with pytest.raises(ValueError, match="Lower device_iterations"):
        emulator.trainer({"device_iterations": 4}).fit(emulator.module(), data)


@pytest.mark.slow
def test_a_pipeline_gives_the_same_updates_and_predictions(ipu):
    train, module, calls = ipu.graphs(40), ipu.module(Net()), Calls()
    stock, data = copy.deepcopy(module.net), PaddedDataModule(train, pred_dataset=train, batch_size=8)
    run = ipu.trainer({"pipeline": ["net.graph_head"]}, accumulate_grad_batches=3, callbacks=[calls])
    run.fit(module, data)
    ipu.assert_stock_agrees(calls, module, stock, train, forward=by_micro_batch(1))
    ipu.close(collect(run.predict(module, data)).output["y"], stock.eval()(Batch.from_data_list(train))["y"].detach())
