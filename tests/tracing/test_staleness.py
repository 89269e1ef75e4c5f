"""Python runs once in a traced step. Whatever that would freeze is refreshed or refused."""

import argparse
import copy
import random

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, GIN, SuperGATConv, global_add_pool
from torch_geometric.utils import negative_sampling

from padlight import PaddedDataModule, TraceError

from support import Module, close, graphs, trainer


class Scaled(Module):
    """Multiplies the loss by ``factor(self, batch, batch_idx)``."""

    check = "off"

    def __init__(self, factor):
        super().__init__()
        self.factor, self.scale, self.history = factor, 1.0, []
        self.config, self.table = argparse.Namespace(scale=1.0), {"scale": [1.0]}
        self.plain, self.listed, self.array = torch.ones(()), [torch.ones(2)], np.ones(1)
        self.generator = np.random.default_rng(0)
        self.register_buffer("buffer", torch.ones(()))
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        return super().training_step(batch) * self.factor(self, batch, batch_idx)


def fit(module, runtime, change=None, epochs=3):
    callbacks = [LambdaCallback(on_train_epoch_end=lambda _, module: change(module))] if change else []
    run = trainer(runtime, max_epochs=epochs, callbacks=callbacks)
    run.fit(module, PaddedDataModule(graphs(15), batch_size=5))
    return module.state_dict(), run.callback_metrics


def log_a_metric(module, batch, batch_idx):
    module.log("mean", module.mean(batch.y[0]), on_epoch=True)
    return 1.0


CHANGES = {
    "attribute": (lambda m, *_: m.scale, lambda m: setattr(m, "scale", m.scale / 2)),
    "namespace": (lambda m, *_: m.config.scale, lambda m: setattr(m.config, "scale", 0.5)),
    "nested list": (lambda m, *_: m.table["scale"][-1], lambda m: m.table["scale"].append(0.5)),
    "array": (lambda m, *_: float(m.array[0]), lambda m: m.array.fill(0.5)),
    "new attribute": (lambda m, *_: getattr(m, "later", 1.0), lambda m: setattr(m, "later", 0.5)),
    "epoch": (lambda m, *_: 1.0 if m.current_epoch < 2 else 0.5, None),
    "mode": (lambda *_: 1.0, lambda m: m.net.node_norm.eval()),
    "frozen": (lambda *_: 1.0, lambda m: m.net.conv.requires_grad_(m.current_epoch == 1)),
    "new layer": (lambda *_: 1.0, lambda m: m.net.graph_head.append(nn.Tanh())),
}
FOLLOWED = {
    "buffer": (lambda m, *_: m.buffer, lambda m: m.buffer.mul_(0.5)),
    "rebound tensor": (lambda m, *_: m.plain, lambda m: setattr(m, "plain", m.plain / 2)),
    "tensor in a list": (lambda m, *_: m.listed[0].mean(), lambda m: m.listed[0].mul_(0.5)),
    "unread attribute": (lambda *_: 1.0, lambda m: m.history.append(1)),
    "metric called directly": (log_a_metric, None),
}


@pytest.mark.parametrize(
    "name, runtime", [*((name, "static") for name in CHANGES), *((name, "emulator") for name in FOLLOWED)]
)
def test_a_change_between_steps_is_followed(name, runtime):
    factor, change = {**CHANGES, **FOLLOWED}[name]
    module = Scaled(factor)
    eager = copy.deepcopy(module)
    close(fit(module, runtime, change), fit(eager, "eager", change))


def test_the_emulator_refuses_a_second_trace():
    factor, change = CHANGES["attribute"]
    with pytest.raises(TraceError, match=r"'scale' of Scaled changed from 1\.0 to 0\.5.*Make it a buffer"):
        fit(Scaled(factor), "emulator", change)


@pytest.mark.parametrize("name, cause", [("mode", "'training'"), ("frozen", "requires_grad"), ("epoch", "epoch")])
def test_the_emulator_refuses_every_kind_of_change(name, cause):
    factor, change = CHANGES[name]
    with pytest.raises(TraceError, match=cause):
        fit(Scaled(factor), "emulator", change)


def test_repeated_retracing_raises():
    factor, change = CHANGES["attribute"]
    with pytest.raises(TraceError, match=r"'scale'.*Make it a buffer"):
        fit(Scaled(factor), "static", change, epochs=12)


REFUSED = {
    "reads batch_idx": lambda m, batch, index: index % 2,
    "reads trainer.global_step": lambda m, *_: m.global_step,
    "reads trainer.strategy": lambda m, *_: m.optimizers().param_groups[0]["lr"],
    "reads batch.name": lambda m, batch, _: len(batch.name[0]),
    "Python's or NumPy's": lambda *_: random.random(),
    "NumPy's random": lambda *_: np.random.rand(),
    "self.generator": lambda m, *_: m.generator.random(),
    "attribute 'history'": lambda m, batch, _: m.history.append(batch.y) or 1,
    "attribute 'scale'": lambda m, *_: setattr(m, "scale", m.scale + 1) or 1,
    "attribute 'buffer'": lambda m, *_: setattr(m, "buffer", m.buffer + 1) or 1,
    "attribute 'kept'": lambda m, batch, _: setattr(m, "kept", batch.y * 2) or 1,
    "builds a MeanMetric": lambda *_: torchmetrics.MeanMetric(),
    r"(?s)not static.*numpy.*test_staleness.*np\.mean": lambda m, batch, _: np.mean(batch.y.numpy()),
    r"(?s)not static.*test_staleness.*tolist": lambda m, batch, _: batch.number.tolist()[0],
    r"(?s)not static.*test_staleness.*unique": lambda m, batch, _: len(batch.node_class.unique()),
    r"(?s)not static.*Draw negative edges": lambda m, batch, _: negative_sampling(batch.edge_index).size(1),
    "result of a metric": lambda m, batch, _: 2 * m.mean(batch.y),
    r"(?s)not static.*test_staleness.*\.item\(\)": lambda m, batch, _: batch.y.sum().item(),
    r"(?s)not static.*test_staleness.*graph_mask": lambda m, batch, _: batch.y[batch.graph_mask].mean(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_replay_cannot_repeat_is_refused_and_leaves_the_module_intact(message):
    module = Scaled(REFUSED[message])
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(TraceError, match=message):
        fit(module, "static")
    close(module.state_dict(), before, tolerance=0)
    assert module.history == [] and module.scale == 1


class Pooled(nn.Module):
    def __init__(self, gnn):
        super().__init__()
        self.gnn = gnn

    def forward(self, batch):
        return global_add_pool(self.gnn(batch.x, batch.edge_index), batch.batch)


def test_a_layer_that_is_not_static_is_named():
    with pytest.raises(TraceError, match=r"(?s)'net\.gnn' \(SuperGATConv\).*self\.gnn\(.*supergat_conv\.py"):
        fit(Module(Pooled(SuperGATConv(4, 1))), "static")


def test_a_cached_layer_is_refused():
    with pytest.raises(TraceError, match=r"net\.gnn\.convs\.0.*cached=False"):
        fit(Module(Pooled(GCN(4, 4, 1, 1, cached=True))), "static")


def test_batches_of_changing_shape_are_refused():
    module = Module(Pooled(GIN(4, 4, 1, 1)))
    module.net.forward = lambda batch: global_add_pool(
        module.net.gnn(batch.x, batch.edge_index), batch.batch, len(batch)
    )
    with pytest.raises(TraceError, match=r"traced for batch\.\w+ \[\d+, \d+\].*PaddedDataModule"):
        trainer("static").fit(module, DataLoader(graphs(15), batch_size=5))
