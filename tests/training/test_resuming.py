"""A fit that is resumed from any checkpoint ends with the weights of the unbroken one."""

import os
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import Dataset, IterableDataset
from torch_geometric.data import Data
from torchmetrics import MeanAbsoluteError

from padlight import Budget, PaddedDataModule, PaddedLinkDataModule, PaddedNodeDataModule, StaticStrategy, Target

from ipu_support import Plain
from process_support import in_two_processes, start
from sampling_support import Encoder, Scorer, large_graph
from support import Lazy, Module, close, graphs, sgd, trainer

FORMAT_1 = Path(__file__).parent / "checkpoints" / "format_1.ckpt"
slow = pytest.mark.slow


class Dropping(nn.Module):
    """Draws from torch's generator in every training step."""

    def __init__(self, net):
        super().__init__()
        self.net, self.dropout = net, nn.Dropout(0.2)

    def forward(self, batch):
        batch.x = self.dropout(batch.x)
        return self.net(batch)


class Scheduled(Module):
    """Halves its rate at every validation, so that a skipped or repeated one shows in the weights."""

    interval = "epoch"

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=10)
        watching = {"scheduler": plateau, "monitor": "val_loss", "interval": self.interval, "strict": False}
        return [optimizer], [watching, {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}]


class Noisy(Dataset):
    def __init__(self):
        self.graphs = graphs(20)

    def __len__(self):
        return len(self.graphs)

    def __getitem__(self, index):
        graph = self.graphs[index].clone()
        graph.x += 0.1 * torch.randn_like(graph.x)
        return graph


class Stream(IterableDataset):
    def __iter__(self):
        data = graphs(20)
        return (data[index] for index in torch.randperm(20).tolist())


def task(kind, workers=0):
    """A module and a datamodule with five training batches."""
    torch.manual_seed(0)
    sampling = {"num_neighbors": [3, 2], "batch_size": 12, "num_workers": workers}
    if kind == "node":
        module = Scheduled(Dropping(Encoder()), Target("y", "node", nn.CrossEntropyLoss()))
        return module, PaddedNodeDataModule(large_graph(), **sampling)
    if kind == "link":
        module, data = (
            Scheduled(Dropping(Scorer()), Target("edge_label", "link", nn.BCEWithLogitsLoss())),
            large_graph(),
        )
        links = {"input_train_edges": data.edge_index[:, :60], "input_val_edges": data.edge_index[:, 60:70]}
        return module, PaddedLinkDataModule(data, neg_sampling_ratio=1.0, **links, **sampling)
    if kind == "stream":
        return Scheduled(Dropping(Plain())), PaddedDataModule(Stream(), graphs(4, 1), budget=Budget(60, 120, 5))
    train = Noisy() if kind == "lazy" else graphs(20)
    return Scheduled(Dropping(Plain())), PaddedDataModule(train, graphs(4, 1), batch_size=4, num_workers=workers)


class History(L.Callback):
    """Keeps the epoch values."""

    def __init__(self):
        self.values = []

    def on_train_epoch_end(self, trainer, module):
        self.values.append({k: float(v) for k, v in trainer.callback_metrics.items() if not k.endswith("_step")})


def fit(runtime, kind, callbacks=(), ckpt_path=None, workers=0, interval="epoch", dropout=0.2, **options):
    (module, data), history = task(kind, workers), History()
    module.interval, module.net.dropout.p = interval, dropout
    if ckpt_path:
        torch.manual_seed(1)
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    run = trainer(
        runtime, **{"max_epochs": 3, "enable_checkpointing": saves, **options}, callbacks=[*callbacks, history]
    )
    run.fit(module, data, ckpt_path=ckpt_path)
    return module.state_dict(), run.global_step, history.values


def assert_resumes(unbroken, resumed):
    close(resumed[0], unbroken[0], 1e-12)
    assert resumed[1] == unbroken[1]
    assert resumed[2]
    for found, expected in zip(reversed(resumed[2]), reversed(unbroken[2])):
        assert found == pytest.approx(expected)


def saving_in(folder, hooks, batches=(1, 2, 4)):
    """A callback that saves from each of ``hooks`` in the second epoch."""

    def save(hook):
        def method(self, trainer, module, *args):
            if trainer.current_epoch == 1 and (not hook.startswith("on_train_batch") or args[-1] in batches):
                self.paths.append(folder / f"{len(self.paths)}-{hook}.ckpt")
                trainer.save_checkpoint(self.paths[-1])

        return method

    return type("Saving", (L.Callback,), {"paths": [], **{hook: save(hook) for hook in hooks}})()


HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
]
INSIDE = {"val_check_interval": 2, "accumulate_grad_batches": 2, "interval": "step"}


@pytest.mark.parametrize(
    "runtime, options",
    [
        ("eager", {}),
        ("eager", INSIDE),
        pytest.param("static", {}, marks=slow),
        pytest.param("static", INSIDE, marks=slow),
        pytest.param("emulator", {}, marks=slow),
        pytest.param("emulator", {"accumulate_grad_batches": 2}, marks=slow),
    ],
    ids=str,
)
def test_a_checkpoint_from_any_hook(tmp_path, runtime, options):
    saving = saving_in(tmp_path, HOOKS)
    unbroken = fit(runtime, "graph", [saving], **options)
    assert len(saving.paths) >= 7
    for path in saving.paths:
        print(path.name)
        assert_resumes(unbroken, fit(runtime, "graph", ckpt_path=path, **options))


@pytest.mark.parametrize(
    "runtime, kind",
    [
        ("static", "graph"),
        pytest.param("emulator", "graph", marks=slow),
        *(("eager", kind) for kind in ("lazy", "stream", "node", "link")),
        *(pytest.param(runtime, kind, marks=slow) for runtime in ("static", "emulator") for kind in ("node", "link")),
    ],
)
def test_a_fit_that_max_steps_ended_goes_on(tmp_path, runtime, kind):
    fit(runtime, kind, [ModelCheckpoint(tmp_path, every_n_train_steps=7, filename="cut")], max_steps=7, max_epochs=2)
    assert_resumes(fit(runtime, kind, max_epochs=2), fit(runtime, kind, ckpt_path=tmp_path / "cut.ckpt", max_epochs=2))


def test_a_fit_with_device_iterations_goes_on(tmp_path):
    saving = saving_in(tmp_path, ["on_train_batch_end"], batches=[1])
    unbroken = fit("static", "graph", [saving], strategy=StaticStrategy(False, 2))
    assert_resumes(unbroken, fit("static", "graph", [], saving.paths[0], strategy=StaticStrategy(False, 2)))


class Killed(L.Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 9:
            os.killpg(os.getpid(), signal.SIGKILL)


def until_killed(runtime, kind, folder):
    os.setsid()  # The signal then reaches this process and its workers, and no other.
    fit(runtime, kind, [Killed(), ModelCheckpoint(folder, every_n_train_steps=7, filename="last")], workers=2)


@pytest.mark.parametrize(
    "runtime, kind",
    [
        ("eager", "lazy"),
        ("eager", "node"),
        *(pytest.param(*case, marks=slow) for case in (("static", "lazy"), ("eager", "link"), ("eager", "graph"))),
    ],
)
@pytest.mark.slow
def test_a_killed_process_with_prefetching_workers(tmp_path, runtime, kind):
    process = start(until_killed, runtime, kind, tmp_path)
    process.join(300)
    assert process.exitcode == -signal.SIGKILL
    assert_resumes(fit(runtime, kind), fit(runtime, kind, ckpt_path=tmp_path / "last.ckpt", workers=1))


def resumed_in_both(folder):
    options = {"devices": 2, "accumulate_grad_batches": 2}
    saving = saving_in(folder, ["on_train_batch_end"], batches=[0])
    unbroken = fit("static", "lazy", [saving], **options)
    assert_resumes(unbroken, fit("static", "lazy", [], saving.paths[0], **options))
    # Eager dropout draws for real rows only, and so otherwise than a traced step.
    options["dropout"], saving = 0.0, saving_in(folder / "without dropout", ["on_train_batch_end"], batches=[0])
    unbroken, stock = fit("static", "lazy", [saving], **options), DDPStrategy(find_unused_parameters=True)
    assert_resumes(unbroken, fit("eager", "lazy", [], saving.paths[0], strategy=stock, **options))


@pytest.mark.slow
def test_two_processes_resume_inside_an_update(tmp_path):
    in_two_processes(resumed_in_both, tmp_path)


class HandWritten(Module):
    """Its learning rate follows a hook, a logged mean and a metric."""

    def __init__(self):
        super().__init__(Plain())
        self.train_mae, self.val_mae = MeanAbsoluteError(), MeanAbsoluteError()

    def training_step(self, batch):
        output = self(batch)
        self.update_metric(self.train_mae, output["y"], batch.y)
        loss = self.masked_loss(batch, output)
        self.log_dict({"mean": loss, "mae": self.train_mae}, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=True, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch):
        self.update_metric(self.val_mae, self(batch)["y"], batch.y)
        self.log("val_mae", self.val_mae)

    def on_train_epoch_start(self):
        logged = sum(self.trainer.callback_metrics.get(name, 0) for name in ("mean", "mae", "worst_epoch", "val_mae"))
        self.optimizers().param_groups[0]["lr"] *= 1 / (1 + 0.1 * float(logged))


def test_what_hand_written_steps_have_gathered_is_kept(tmp_path):
    def run(callbacks=(), ckpt_path=None):
        torch.manual_seed(0)
        module, data = HandWritten(), PaddedDataModule(graphs(20), graphs(4, 1), batch_size=4)
        trainer(max_epochs=3, val_check_interval=2, callbacks=list(callbacks)).fit(module, data, ckpt_path=ckpt_path)
        return module.state_dict()

    saving = saving_in(tmp_path, ["on_train_batch_end", "on_validation_end"], batches=[2, 4])
    unbroken = run([saving])
    assert len(saving.paths) == 4
    for path in saving.paths:
        torch.load(path, weights_only=torch.__version__ >= "2.6")
        close(run(ckpt_path=path), unbroken)


class Interrupted(L.Callback):
    def __init__(self, hook, action):
        def interrupt(trainer, *args):
            if trainer.current_epoch == 1 and trainer.fit_loop.epoch_loop.batch_idx >= 3:
                action()

        setattr(self, hook, interrupt)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("hook, options", [("on_validation_end", {}), ("on_train_batch_end", INSIDE)], ids=str)
@pytest.mark.slow
def test_a_fit_that_was_asked_to_terminate_goes_on(tmp_path, hook, options):
    with pytest.raises(SystemExit):
        fit("eager", "graph", [Interrupted(hook, terminate), OnExceptionCheckpoint(tmp_path)], **options)
    resumed = fit("eager", "graph", ckpt_path=tmp_path / "on_exception.ckpt", **options)
    assert_resumes(fit("eager", "graph", **options), resumed)


@pytest.mark.parametrize(
    ("runtime", "hook", "options"),
    [
        ("eager", "on_after_backward", {}),
        ("eager", "on_after_backward", {"accumulate_grad_batches": 2}),
        ("static", "on_before_optimizer_step", {}),
    ],
    ids=str,
)
def test_a_step_that_an_exception_ended_counts_once(tmp_path, runtime, hook, options):
    with pytest.raises(ZeroDivisionError):
        fit(runtime, "graph", [Interrupted(hook, lambda: 1 / 0), OnExceptionCheckpoint(tmp_path)], **options)
    resumed = fit(runtime, "graph", ckpt_path=tmp_path / "on_exception.ckpt", **options)
    assert_resumes(fit(runtime, "graph", **options), resumed)


def test_a_checkpoint_from_inside_a_step_that_cannot_be_undone_is_refused(tmp_path):
    save = LambdaCallback(on_after_backward=lambda run, _: run.save_checkpoint(tmp_path / "torn.ckpt"))
    plain_fit("eager", callbacks=[save], max_steps=2)
    with pytest.raises(ValueError, match="inside a step"):
        plain_fit("eager", tmp_path / "torn.ckpt")


def test_a_lazy_dataset_with_other_labels_is_refused(tmp_path):
    plain_fit("eager", train=Lazy(graphs(20)), max_steps=2)[1].save_checkpoint(tmp_path / "cut.ckpt")
    with pytest.raises(ValueError, match="training data has changed"):
        plain_fit("eager", tmp_path / "cut.ckpt", Lazy([graph.update({"y": -graph.y}) for graph in graphs(20)]))


class Saved(Module):
    def __init__(self, rate=0.01):
        super().__init__(Plain())
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def plain_fit(runtime, ckpt_path=None, train=None, batch_size=4, **options):
    torch.manual_seed(0)
    module, run = Saved(0.02), trainer(runtime, **options)
    run.fit(module, PaddedDataModule(train or graphs(20), batch_size=batch_size), ckpt_path=ckpt_path)
    return module, run


@pytest.fixture
def cut(tmp_path):
    plain_fit("eager", max_steps=7)[1].save_checkpoint(tmp_path / "cut.ckpt")
    return tmp_path / "cut.ckpt"


def test_a_checkpoint_moves_between_runtimes(cut):
    for runtime, steps in (("static", 9), ("emulator", 12), ("eager", 15)):
        module, run = plain_fit(runtime, cut, max_epochs=3, max_steps=steps)
        run.save_checkpoint(cut)
    close(module.state_dict(), plain_fit("eager", max_epochs=3)[0].state_dict())


def test_a_checkpoint_has_plain_values_and_no_dataset(cut, tmp_path):
    checkpoint = torch.load(cut, weights_only=torch.__version__ >= "2.6")
    loaded = Saved.load_from_checkpoint(cut)
    assert loaded.hparams.rate == 0.02
    close(loaded.state_dict(), checkpoint["state_dict"], 0)
    plain_fit("eager", train=graphs(400), max_steps=7)[1].save_checkpoint(tmp_path / "large.ckpt")
    assert (tmp_path / "large.ckpt").stat().st_size < cut.stat().st_size + 500


def test_changed_data_is_an_error(cut):
    edited = graphs(20)
    edited[11].y += 1
    for train in (edited, graphs(21), graphs(20)[::-1]):
        with pytest.raises(ValueError, match="training data has changed"):
            plain_fit("eager", cut, train)


def test_other_batches_are_an_error_inside_an_epoch_only(cut, tmp_path):
    with pytest.raises(ValueError, match="the epoch's batches from 5 to 4"):
        plain_fit("eager", cut, batch_size=5)
    plain_fit("eager", max_epochs=1)[1].save_checkpoint(tmp_path / "whole.ckpt")
    assert plain_fit("eager", tmp_path / "whole.ckpt", batch_size=5)[1].global_step == 5 + 4


def test_a_refused_resume_leaves_its_checkpoint_as_it_was(cut):
    with pytest.raises(ValueError, match="whose steps have changed"):
        plain_fit(
            "eager",
            cut,
            batch_size=5,
            enable_checkpointing=True,
            callbacks=[OnExceptionCheckpoint(cut.parent, cut.stem)],
        )
    close(plain_fit("eager", cut)[0].state_dict(), plain_fit("eager")[0].state_dict())


def test_a_later_format_is_refused(cut):
    checkpoint = torch.load(cut, weights_only=False)
    checkpoint["padlight"]["format"] += 1
    torch.save(checkpoint, cut)
    with pytest.raises(ValueError, match="Upgrade padlight"):
        plain_fit("eager", cut)


def fit_without_chance(runtime, ckpt_path=None, callbacks=()):
    """The run of ``FORMAT_1``, which was saved after the third batch of the second epoch. Never change either."""
    train = []
    for number in range(20):
        nodes = torch.arange(2 + number % 7)
        x = (nodes[:, None] * torch.arange(1, 5) + number) % 8 / 8
        y = torch.tensor([[number % 4 / 4]])
        train.append(Data(x=x.double(), edge_index=torch.stack([nodes, nodes.roll(1)]), y=y.double()))
    module, history = Saved(0.02), History()
    for weight in module.parameters():
        weight.data = (torch.arange(weight.numel()) % 5 / 8 - 0.25).double().view(weight.shape)
    run = trainer(runtime, accumulate_grad_batches=2, max_epochs=3, callbacks=[*callbacks, history])
    run.fit(module, PaddedDataModule(train, batch_size=4, seed=0), ckpt_path=ckpt_path)
    return module.state_dict(), run.global_step, history.values


@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_format_1_still_resumes(runtime):
    assert Saved.load_from_checkpoint(FORMAT_1).hparams.rate == 0.02
    assert_resumes(fit_without_chance(runtime), fit_without_chance(runtime, FORMAT_1))
