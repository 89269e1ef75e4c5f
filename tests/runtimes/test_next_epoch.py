"""What the CUDA runtime does for the next epoch while the device still works must never hide an edit."""

import sys

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool

from padlight import PaddedDataModule, Target, create_dataloader
from padlight.batching.planning.epoch_plan import ShuffledPlan
from padlight.batching.planning.sources import Source
from padlight.runtimes.cuda import CudaRuntime
from padlight.training.run.epoch_metrics import EpochScores

from cuda_double import OnRecordedGraphs
from support import Module, close, graph, trainer

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="CUDA graphs need torch 2.11")


@pytest.fixture(autouse=True)
def however_quick_the_check(monkeypatch):
    monkeypatch.setattr("padlight.training.run.next_epoch._LEAST_SECONDS", 0)


class Pooled(nn.Linear):
    def forward(self, batch):
        return {"y": super().forward(global_mean_pool(batch.x, batch.batch))}


def fresh():
    torch.manual_seed(0)
    return Module(Pooled(4, 1)), [graph(4, 6, index) for index in range(12)]


def on_double(iterations=1, **options):
    return trainer(strategy=OnRecordedGraphs(device_iterations=iterations), **{"max_epochs": 3, **options})


def noted(monkeypatch):
    events = []

    def note(owner, name, event):
        stock = getattr(owner, name)
        # These stand-ins must pass for padlight's own, or they would end the watch.
        scope = {"__name__": "padlight.noting", "events": events, "event": event, "stock": stock}
        monkeypatch.setattr(owner, name, eval("lambda *args: events.append(event) or stock(*args)", scope))

    note(ShuffledPlan, "__call__", "plan")
    note(CudaRuntime, "_gather", "gather")
    note(Source, "fingerprint_at", "check")
    note(EpochScores, "end_epoch", "scores")
    return events


@pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger has the hook")
@pytest.mark.parametrize(
    "setting, epoch",
    [
        ("plain", "plan gather check scores"),
        ("calls", "plan gather check scores"),
        ("checkpoints", "plan gather check scores"),
        ("hook", "plan gather scores check"),
    ],
)
def test_the_next_epoch_is_ready_before_the_scores_are_read(setting, epoch, monkeypatch, tmp_path):
    options = {
        "calls": {"iterations": 2},
        "checkpoints": {"callbacks": [ModelCheckpoint(tmp_path)], "enable_checkpointing": True},
        "hook": {"callbacks": [LambdaCallback(on_train_epoch_start=lambda *_: None)]},
    }.get(setting, {})
    (module, data), (expected, _), events = fresh(), fresh(), noted(monkeypatch)
    on_double(max_epochs=4, **options).fit(module, create_dataloader(data, batch_size=4, shuffle=True, seed=1))
    after_the_fit = ["check"] * (setting == "calls")  # The length of a grouped loader is asked for once more.
    wanted = [*epoch.split() * 2, "scores", *after_the_fit]
    assert events[-len(wanted) :] == wanted and sys.gettrace() is None
    trainer(max_epochs=4).fit(expected, create_dataloader(data, batch_size=4, shuffle=True, seed=1))
    close(module.state_dict(), expected.state_dict())


def by_a_builtin(module, data):
    module.on_train_epoch_start = data[5].y.neg_
    return data, []


def by_a_metric(module, data):
    label = data[5].y.numpy()

    class Editing(torchmetrics.MeanAbsoluteError):
        def compute(self):
            label[:] += 3
            return super().compute()

    module.given_targets = Target("y", "graph", nn.MSELoss(), metrics={"mae": Editing()})
    return data, []


def after_the_last_step(module, data):
    def edit(trainer, *args):
        data[5].y.numpy()[:] += 3 * trainer.is_last_batch

    return data, [LambdaCallback(on_train_batch_end=edit)]


def stored(data, kind=InMemoryDataset):
    dataset = kind()
    dataset.data, dataset.slices = dataset.collate(data)
    return dataset


def undone_between_epochs(module, data):
    dataset = stored(data)
    module.on_before_optimizer_step = lambda _: module.trainer.is_last_batch and dataset._data.y.neg_()
    module.on_train_epoch_end = dataset._data.y.neg_
    return dataset, []


def by_the_dataset_itself(module, data):
    class Curriculum(InMemoryDataset):
        def indices(self):
            return range(module.current_epoch, module.current_epoch + 8)

    return stored(data, Curriculum), []


@pytest.mark.parametrize(
    "edit", [by_a_builtin, by_a_metric, after_the_last_step, undone_between_epochs, by_the_dataset_itself]
)
def test_an_edit_reaches_the_next_epoch_as_in_stock(edit):
    def weights(make, serve):
        module, data = fresh()
        dataset, callbacks = edit(module, data)
        make(callbacks=callbacks, max_epochs=3).fit(module, serve(dataset))
        return module.state_dict()

    found = weights(on_double, lambda dataset: PaddedDataModule(dataset, batch_size=4, shuffle=False))
    close(found, weights(trainer, lambda dataset: DataLoader(dataset, batch_size=4)))


@pytest.mark.parametrize(
    "change", [lambda loader: setattr(loader, "random_seed", 7), lambda loader: loader.sampler.set_epoch(9)]
)
def test_another_seed_or_epoch_gets_its_own_plan(change):
    def weights(make):
        module, data = fresh()
        callback = LambdaCallback(
            on_train_epoch_start=lambda run, _: run.current_epoch and change(run.train_dataloader)
        )
        make(callbacks=[callback], max_epochs=2).fit(module, PaddedDataModule(data, batch_size=4))
        return module.state_dict()

    close(weights(on_double), weights(trainer))


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_end"])
def test_an_edit_in_a_validation_reaches_the_next_epoch(hook):
    def weights(make, serve):
        module, data = fresh()
        callback = LambdaCallback(**{hook: lambda *_: data[5].y.add_(3)})
        make(callbacks=[callback], max_epochs=2).fit(module, *(serve(part, batch_size=4) for part in (data, data[:4])))
        return module.state_dict()

    close(weights(on_double, create_dataloader), weights(trainer, DataLoader))


def test_an_edit_by_a_hook_that_has_run_a_validation_itself_reaches_the_next_epoch():
    def weights(make, serve):
        def validate_and_edit(run, *args):
            if run.is_last_batch:
                run.validating = True
                run.fit_loop.epoch_loop.val_loop.run()
                run.training, run._logger_connector._first_loop_iter = True, False
                label.add_(3)

        module, data = fresh()
        label, callback = data[5].y, LambdaCallback(on_train_batch_end=validate_and_edit)
        run = make(callbacks=[callback], max_epochs=2, check_val_every_n_epoch=9)
        run.fit(module, *(serve(part, batch_size=4) for part in (data, data[:4])))
        return module.state_dict()

    close(weights(on_double, create_dataloader), weights(trainer, DataLoader))


def test_a_loader_counts_its_graphs_anew_after_the_tuners_trial(tmp_path):
    module, data = fresh()
    loader, module.lr = create_dataloader(data, batch_size=4), 0.1
    Tuner(trainer(max_epochs=3, default_root_dir=tmp_path)).lr_find(module, loader, num_training=6, update_attr=False)
    assert not loader.is_counted


def test_a_check_does_not_outlast_a_fit_that_stops_early():
    module, data = fresh()
    loader, hook = create_dataloader(data, batch_size=4), sys.gettrace()
    stop = LambdaCallback(on_train_batch_end=lambda run, *_: setattr(run, "should_stop", run.is_last_batch))
    on_double(callbacks=[stop]).fit(module, loader)
    assert sys.gettrace() is hook
    data[0].y.fill_(7)
    assert next(iter(loader)).y[0] == 7
