"""Trainer features, each with its outcome on every runtime. Run this file to rewrite the page that lists them."""

import csv
from pathlib import Path
from typing import Any, Callable, NamedTuple

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import optim
from torch.optim import lr_scheduler

PAGE = Path(__file__).parents[1] / "docs" / "features.md"
COLUMNS = {"eager": "Eager", "static": "Static, CPU", "cuda": "Static, CUDA", "emulator": "IPU emulator"}
YES, REFUSED, LATER = "Yes", "Refused", "Refused when it happens"
INTRODUCTION = """# Trainer features

<!-- Written by tests/feature_table.py. -->

This table says which of Lightning's features work with each way of running a step. The test of a cell fits a model on
padded batches, and the same model in stock Lightning on unpadded batches of the same graphs, with the same Trainer
arguments. `make test` runs one cell of each row, and `make test-slow` runs the other three.

- **Yes:** weights, step counts, learning rates and validation losses agree. The tolerance is 1e-9 in float64, 1e-4 in
  the float32 of the CUDA column, and 2e-2 under mixed precision.
- **Refused:** an error says what to change, before any batch is run.
- **Refused when it happens:** set-up cannot know of the change. The error comes before a step would ignore it.

[Limits](limits.md#what-has-not-run-on-hardware) says how the CUDA column is tested. See also
[accumulation and several processes](running.md#accumulation-and-several-processes) and
[resuming](running.md#checkpoints-and-resuming).
"""


def fit(trainer, module, data):
    trainer.fit(module, data)


class Feature(NamedTuple):
    """``options(folder, device)`` are the Trainer's. ``methods`` join the module. ``run``'s result is compared."""

    name: str
    options: Callable[..., dict] = lambda folder, device: {}
    methods: Any = None
    run: Callable[..., Any] = fit
    traced: str = YES
    ipu: str = ""
    note: str = ""
    mixed: bool = False

    def outcome(self, column):
        return {"eager": YES, "emulator": self.ipu or self.traced}.get(column, self.traced)


def given(**options):
    return lambda folder, device: options


def calling(make, **options):
    return lambda folder, device: {"callbacks": [make()], **options}


def optimizing(make):
    return {"configure_optimizers": lambda self: make(self)}


def optimizer(kind, **options):
    return optimizing(lambda self: kind(self.parameters(), **{"lr": 0.01, **options}))


def scheduling(make, **config):
    def configure(self):
        adam = optim.Adam(self.parameters(), 0.01)
        return [adam], [{"scheduler": make(adam, self.trainer), **config}]

    return optimizing(configure)


def groups(self):
    head = {"params": self.net.head.parameters(), "lr": 0.03, "weight_decay": 0}
    return optim.AdamW([{"params": [*self.net.conv.parameters(), *self.net.norm.parameters()]}, head], 0.01)


def with_scaler(folder, device):
    if device == "cuda":
        return {"precision": "16-mixed"}
    if torch.__version__ < "2.3":
        pytest.skip("this torch has no gradient scaler for the CPU")
    # The first steps overflow, and so must be skipped.
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**18))]}


def noting_bits(self, batch):
    output = self.net(batch)
    if self.training:
        self.log("bits", float(torch.finfo(output.dtype).bits), batch_size=1)
    return output


def manual_step(self, batch):
    optimizers = self.optimizers()
    for each in optimizers if isinstance(optimizers, list) else [optimizers]:
        each.zero_grad()
        self.manual_backward(self.loss(batch))
        each.step()


MANUAL = {"automatic_optimization": False, "training_step": manual_step}


def two_optimizers(self):
    return optim.SGD(self.net.conv.parameters(), 0.02), optim.Adam(self.net.head.parameters(), 0.01)


def halve_gradients(self, *args, **kwargs):
    self.net.head.weight.grad.mul_(0.5)


def decay_weights(self, *args):
    self.net.unused.weight.data.mul_(0.9)


def note_loss(self, loss):
    self.notes.append(loss.detach().clone())


def warm_up(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer.param_groups[0]["lr"] = 0.002 * (self.global_step + 1)
    optimizer.step(closure=optimizer_closure)


def keep_odd_gradients(self, epoch, batch_idx, optimizer):
    if batch_idx % 2 == 0:
        optimizer.zero_grad()


def hook_gradient(self, stage):
    self.net.head.weight.register_hook(lambda gradient: gradient / 2)


def switch_layer(self):
    self.net.conv.requires_grad_(self.current_epoch != 1)


class Finetuning(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.net.conv, module.net.norm], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.net.conv, module.net.norm], optimizer)


def best_checkpoint(folder, device):
    return {"callbacks": [callbacks.ModelCheckpoint(folder, monitor="val_loss")], "enable_checkpointing": True}


def best_weights(trainer, module, data):
    trainer.fit(module, data)
    return torch.load(trainer.checkpoint_callback.best_model_path, "cpu", weights_only=False)["state_dict"]


def moving_average():
    if not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    return callbacks.WeightAveraging(avg_fn=optim.swa_utils.get_ema_avg_fn(0.7))


def find_rate(trainer, module, data):
    found = Tuner(trainer).lr_find(module, datamodule=data, max_lr=0.1, num_training=14, early_stop_threshold=None)
    trainer.fit(module, data)
    return torch.tensor([*found.results["loss"], module.lr], dtype=torch.float64)


def find_batch_size(trainer, module, data):
    found = Tuner(trainer).scale_batch_size(module, datamodule=data, init_val=2, max_trials=2, steps_per_trial=2)
    trainer.fit(module, data)
    return found


def every_stage(trainer, module, data):
    trainer.fit(module, data)
    return trainer.test(module, data, verbose=False)[0]["test_loss"], len(trainer.predict(module, data))


def two_validation_sets(trainer, module, data):
    data.setup("fit")
    trainer.fit(module, data.train_dataloader(), [data.val_dataloader(), data.test_dataloader()])


def from_csv(trainer, module, data):
    trainer.fit(module, data)
    with open(Path(trainer.logger.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    return {key: torch.tensor([(int(r["step"]), float(r[key])) for r in rows if r[key]]) for key in LOGGED}


def from_tensorboard(trainer, module, data):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer.fit(module, data)
    events = EventAccumulator(trainer.logger.log_dir).Reload()
    return {key: torch.tensor([(event.step, event.value) for event in events.Scalars(key)]) for key in LOGGED}


LOGGED = "train_loss_step", "train_loss", "val_loss", "lr-Adam"


def logging_with(kind):
    def options(folder, device):
        if kind is TensorBoardLogger:
            pytest.importorskip("tensorboard")
        return {"logger": kind(folder), "log_every_n_steps": 2, "callbacks": [callbacks.LearningRateMonitor("epoch")]}

    return options


def keep_training_loss(self, outputs, batch, batch_idx):
    self.notes.append(outputs["loss"])


def keep_validation_loss(self, outputs, batch, batch_idx):
    self.notes.append(outputs)


ONE_CALL = "One call to an IPU makes the whole step."
SECTIONS = {
    "Updates": [
        Feature("`gradient_clip_val`, by norm", given(gradient_clip_val=0.1)),
        Feature(
            "`gradient_clip_val`, by value", given(gradient_clip_val=0.1, gradient_clip_algorithm="value"), ipu=REFUSED
        ),
        Feature("`accumulate_grad_batches`", given(accumulate_grad_batches=2, gradient_clip_val=0.5)),
        Feature(
            "`GradientAccumulationScheduler`",
            calling(lambda: callbacks.GradientAccumulationScheduler({1: 2})),
            ipu=REFUSED,
        ),
        Feature("`detect_anomaly`", given(detect_anomaly=True), traced=REFUSED),
    ],
    "Schedulers": [
        Feature("By step", methods=scheduling(lambda o, t: lr_scheduler.LambdaLR(o, lambda n: n / 5), interval="step")),
        Feature(
            "`OneCycleLR` over `estimated_stepping_batches`",
            given(accumulate_grad_batches=2),
            scheduling(lambda o, t: lr_scheduler.OneCycleLR(o, 0.05, t.estimated_stepping_batches), interval="step"),
        ),
        Feature("By epoch", methods=scheduling(lambda o, t: lr_scheduler.StepLR(o, 1, 0.5))),
        Feature(
            "On a plateau",
            methods=scheduling(
                lambda o, t: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=10), monitor="val_loss"
            ),
        ),
    ],
    "Precision": [
        Feature("`bf16-mixed`", given(precision="bf16-mixed"), {"forward": noting_bits}, ipu=REFUSED, mixed=True),
        Feature(
            "`16-mixed`",
            with_scaler,
            {"forward": noting_bits},
            ipu=REFUSED,
            mixed=True,
            note="With its gradient scaler.",
        ),
        Feature(
            "`64-true`",
            given(precision="64-true"),
            {"forward": noting_bits},
            note="An IPU has no float64, so PopTorch refuses it. The emulator takes it.",
        ),
    ],
    "Optimizers": [
        Feature("`SGD`", methods=optimizer(optim.SGD, momentum=0.9, weight_decay=0.01)),
        Feature("`Adam`", methods=optimizer(optim.Adam, weight_decay=0.01)),
        Feature("`AdamW`", methods=optimizer(optim.AdamW)),
        Feature("`RMSprop`", methods=optimizer(optim.RMSprop, momentum=0.5)),
        Feature("`Adagrad`", methods=optimizer(optim.Adagrad), ipu=REFUSED, note="PopTorch has no such optimizer."),
        Feature("`LBFGS`", methods=optimizer(optim.LBFGS, lr=0.1, max_iter=2), ipu=REFUSED),
        Feature("Parameter groups", methods=optimizing(groups)),
        Feature("Manual optimisation", methods=MANUAL, traced=REFUSED),
        Feature("Several optimizers", methods={**MANUAL, **optimizing(two_optimizers)}, traced=REFUSED),
    ],
    "Hooks": [
        Feature("`on_before_zero_grad`", methods={"on_before_zero_grad": decay_weights}, ipu=REFUSED, note=ONE_CALL),
        Feature("`on_before_backward`", methods={"on_before_backward": note_loss}, ipu=REFUSED),
        Feature("`on_after_backward`", methods={"on_after_backward": halve_gradients}, ipu=REFUSED),
        Feature("`on_before_optimizer_step`", methods={"on_before_optimizer_step": halve_gradients}, ipu=REFUSED),
        Feature("`configure_gradient_clipping`", methods={"configure_gradient_clipping": halve_gradients}, ipu=REFUSED),
        Feature("`optimizer_step`", methods={"optimizer_step": warm_up}),
        Feature("`optimizer_zero_grad`", methods={"optimizer_zero_grad": keep_odd_gradients}, ipu=REFUSED),
        Feature("`backward`", methods={"backward": lambda self, loss: (loss / 2).backward()}, traced=REFUSED),
        Feature("A parameter's `register_hook`", methods={"setup": hook_gradient}, traced=REFUSED),
        Feature(
            "Keeping a step's outputs",
            methods={"on_train_batch_end": keep_training_loss, "on_validation_batch_end": keep_validation_loss},
        ),
    ],
    "Freezing": [
        Feature("`requires_grad`, switched during the fit", methods={"on_train_epoch_start": switch_layer}, ipu=LATER),
        Feature(
            "`BaseFinetuning`",
            calling(Finetuning),
            optimizing(lambda self: optim.Adam(self.net.head.parameters(), 0.01)),
            ipu=LATER,
        ),
    ],
    "Callbacks": [
        Feature("`EarlyStopping`", calling(lambda: callbacks.EarlyStopping("val_loss", min_delta=10, patience=1))),
        Feature("`ModelCheckpoint`", best_checkpoint, run=best_weights),
        Feature(
            "`StochasticWeightAveraging`",
            calling(lambda: callbacks.StochasticWeightAveraging(0.02, 2, 1, device=None)),
            ipu=REFUSED,
        ),
        Feature("`WeightAveraging`", calling(moving_average)),
        Feature(
            "`ModelPruning`",
            calling(lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2)),
            traced=REFUSED,
        ),
        Feature("`Tuner.lr_find`", run=find_rate),
        Feature("`Tuner.scale_batch_size`", run=find_batch_size, traced=REFUSED),
    ],
    "Loops": [
        Feature("`fast_dev_run`", given(fast_dev_run=2), run=every_stage),
        Feature("`overfit_batches`", given(overfit_batches=2)),
        Feature(
            "`limit_*_batches`",
            given(limit_train_batches=3, limit_val_batches=1, limit_test_batches=0.5, limit_predict_batches=1),
            run=every_stage,
        ),
        Feature("`val_check_interval`", given(val_check_interval=3)),
        Feature("`check_val_every_n_epoch`, `max_steps`", given(check_val_every_n_epoch=2, max_steps=10)),
        Feature("`reload_dataloaders_every_n_epochs`", given(reload_dataloaders_every_n_epochs=1)),
        Feature("Several validation sets", run=two_validation_sets),
    ],
    "Loggers": [
        Feature("`CSVLogger`, `LearningRateMonitor`", logging_with(CSVLogger), run=from_csv),
        Feature("`TensorBoardLogger`", logging_with(TensorBoardLogger), run=from_tensorboard),
    ],
}
FEATURES = {feature.name: feature for features in SECTIONS.values() for feature in features}


def page():
    def row(*cells):
        return "| " + " | ".join(cells) + " |"

    lines = [INTRODUCTION, row("Feature", *COLUMNS.values(), "Note"), "|---" * 6 + "|"]
    for title, features in SECTIONS.items():
        lines.append(row(f"**{title}**", *[""] * 5))
        lines += [row(feature.name, *map(feature.outcome, COLUMNS), feature.note) for feature in features]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
