"""Fits that keep each step's results and arithmetic, for comparing the optimised trace with the eager step."""

import copy

import lightning as L
import torch

import padlight
from padlight import compat
from padlight.passes import products, rows, trimming
from padlight.runtimes import optimising
from padlight.tracing.fx_queries import name_of

from support import close, sgd, trainer


class Learner(padlight.MaskedStepMixin, L.LightningModule):
    """``loss(net, batch)`` is its step."""

    def __init__(self, net, loss, dtype=torch.float64):
        super().__init__()
        self.net, self.loss = net.to(dtype), loss

    def training_step(self, batch):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return sgd(self.parameters())


class Multiplications(compat.OperatorMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if name_of(func) in ("mm", "addmm"):
            self.count += result.numel() * args[-2].size(1)
        return result


class Results(L.Callback):
    """Each step's loss and gradients, and the multiplications in the last one's products."""

    def __init__(self):
        self.steps, self.multiplications = [], None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        is_last = (trainer.current_epoch + 1, batch_idx + 1) == (trainer.max_epochs, trainer.num_training_batches)
        self.counter = Multiplications().__enter__() if is_last and trainer.current_epoch else None

    def on_train_batch_end(self, trainer, module, outputs, *args):
        if self.counter:
            self.counter.__exit__(None, None, None)
            self.multiplications = self.counter.count
        gradients = {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}
        self.steps.append((outputs["loss"], gradients))


def fitted(runtime, module, make_data, **options):
    results = Results()
    torch.manual_seed(0)
    trainer(runtime, callbacks=results, **options).fit(copy.deepcopy(module), make_data())
    return results


def share_of_eager_arithmetic(module, make_data, runtime="static", tolerance=1e-9, **options):
    """Assert that each step equals the eager one."""
    eager, static = (fitted(each, module, make_data, **options) for each in ("eager", runtime))
    assert len(eager.steps) > 1
    close(static.steps, eager.steps, tolerance)
    return static.multiplications / eager.multiplications


def force_passes(monkeypatch):
    """Have them rewrite whatever they can, however small."""
    monkeypatch.setattr(optimising, "LEAST_ROWS", 0)
    monkeypatch.setattr(trimming, "_LEAST_SHARE", 0)
    monkeypatch.setattr(rows, "_PREFIX_SHARE", 1)
    monkeypatch.setattr(products, "_WORTH", float("inf"))
    monkeypatch.setattr(products, "PER_INDEXED_ENTRY", 0)
