"""Python runs once in a traced step. Whatever state it reads or writes is followed, or the run stops."""

import argparse
import copy
import dataclasses
import itertools
import logging
import math
import os
import random
import sys
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GCN, GraphUNet, global_add_pool
from torch_geometric.utils import batched_negative_sampling

from padlight import Budget, PaddedDataModule, TraceError, padded

from example_table import (
    Example,
    Unpadded,
    assert_trains_as_stock,
    fit,
    full_graph,
    graph_value,
    small_graphs,
    with_mixin,
)
from support import Module, close, count_traces, graphs, trainer

traced_runtimes = pytest.mark.parametrize("runtime", ["static", "emulator"])
pytestmark = pytest.mark.filterwarnings("error:(?s).*(runs|run) eagerly, which is slower")

SETTINGS = {"weight": 1.0}
WEIGHT = 1.0


def data(**options):
    parts = small_graphs(graph_value, 19)
    return PaddedDataModule(parts[:12], parts[12:], batch_size=4, seed=0, **options)


def assert_as_stock(stock, runtime, **options):
    return assert_trains_as_stock(stock, data, runtime, **{"max_epochs": 3, "num_sanity_val_steps": 0, **options})


class Regressor(Example):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, batch):
        return self.head(global_add_pool(self.first(batch.x).tanh(), batch.batch)).view(-1)

    def loss(self, batch):
        return F.mse_loss(self(batch), batch.y.view(-1))

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


# What a step reads


@dataclasses.dataclass
class Helper:
    weight: float = 1.0

    def scale(self):
        return self.weight


class Slotted:
    __slots__ = ("weight",)


class Weighing(L.Callback):
    weight = 1.0


def closure():
    weight = 1.0

    def assign(value):
        nonlocal weight
        weight = value

    return lambda: weight, assign


READ_CELL, WRITE_CELL = closure()


class Scaled(Regressor):
    """Multiplies the loss by ``read``. ``write`` gets a new weight before each epoch."""

    def __init__(self):
        super().__init__()
        self._plain, self._helper, self._slotted = 1.0, Helper(), Slotted()
        self._config, self._table, self._array = argparse.Namespace(), {"weights": [1.0]}, np.ones(1)
        self._tensors, self._numbers = [torch.ones(2)], itertools.count()
        self._generator, self._history = np.random.default_rng(0), []
        self.register_buffer("buffer", torch.ones(()))
        self.mean = torchmetrics.MeanMetric()

    def write(self, weight):
        pass

    def on_train_epoch_start(self):
        self.write(0.5**self.current_epoch)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.read(batch, batch_idx)


def scaled(read, write=Scaled.write):
    return type("Scaled", (Scaled,), {"read": read, "write": write})


def weighing(module):
    return next(callback for callback in module.trainer.callbacks if isinstance(callback, Weighing))


NUMBERS = {
    "a module-level dict": (lambda *_: SETTINGS["weight"], lambda m, w: SETTINGS.update(weight=w)),
    "the datamodule": (
        lambda m, *_: m.trainer.datamodule.weight,
        lambda m, w: setattr(m.trainer.datamodule, "weight", w),
    ),
    "a callback": (lambda m, *_: weighing(m).weight, lambda m, w: setattr(weighing(m), "weight", w)),
    "a helper object": (lambda m, *_: m._helper.scale(), lambda m, w: setattr(m._helper, "weight", w)),
    "the learning rate": (
        lambda m, *_: 20 * m.trainer.optimizers[0].param_groups[0]["lr"],
        lambda m, w: m.trainer.optimizers[0].param_groups[0].update(lr=w / 20),
    ),
    "batch_idx": (lambda m, batch, index: 1 / (1 + index),),
    "global_step": (lambda m, *_: min(1.0, 0.2 * m.global_step),),
    "a function of math": (lambda m, *_: math.exp(-m.current_epoch) / len(m._tensors[0]),),
    "a buffer": (lambda m, *_: m.buffer, lambda m, w: m.buffer.fill_(w)),
    "a tensor in a list": (lambda m, *_: m._tensors[0].mean(), lambda m, w: m._tensors[0].fill_(w)),
    "a new tensor": (lambda m, *_: m._tensors[0][0], lambda m, w: m._tensors.__setitem__(0, torch.full([2], w))),
}
OTHER_STATE = {
    "an attribute": (lambda m, *_: m._plain, lambda m, w: setattr(m, "_plain", w)),
    "a global": (lambda *_: WEIGHT, lambda m, w: globals().update(WEIGHT=w)),
    "a closure": (lambda *_: READ_CELL(), lambda m, w: WRITE_CELL(w)),
    "a class attribute": (lambda *_: Weighing.weight, lambda m, w: setattr(Weighing, "weight", w)),
    "slots": (lambda m, *_: m._slotted.weight, lambda m, w: setattr(m._slotted, "weight", w)),
    "a computed name": (lambda m, *_: getattr(m._config, "w" * 2), lambda m, w: setattr(m._config, "w" * 2, w)),
    "a growing list": (lambda m, *_: m._table["weights"][-1], lambda m, w: m._table["weights"].append(w)),
    "an array": (lambda m, *_: float(m._array[0]), lambda m, w: m._array.fill(w)),
    "a new attribute": (lambda m, *_: getattr(m, "_later", 1.0), lambda m, w: w < 1 and setattr(m, "_later", w)),
    "a string": (lambda m, *_: float(m._plain), lambda m, w: setattr(m, "_plain", str(w))),
    "a function": (lambda m, *_: m._plain(), lambda m, w: setattr(m, "_plain", lambda: w)),
    "a branch on the epoch": (lambda m, *_: 1.0 if m.current_epoch < 2 else 0.5,),
    "a branch on batch_idx": (lambda m, batch, index: 1.0 if index % 2 else 0.5,),
    "a frozen layer": (lambda *_: 1.0, lambda m, w: m.first.requires_grad_(w != 0.5)),
    "a new layer": (lambda *_: 1.0, lambda m, w: w == 0.5 and setattr(m, "head", nn.Sequential(m.head, nn.Tanh()))),
    "a new hook": (lambda *_: 1.0, lambda m, w: m.first.register_forward_hook(lambda _, x, out: out * w)),
}


@pytest.fixture(autouse=True)
def weights_as_at_first():
    yield
    Weighing.weight = 1.0


@pytest.mark.parametrize(
    "name, runtime", [*((name, "static") for name in {**NUMBERS, **OTHER_STATE}), *((n, "emulator") for n in NUMBERS)]
)
def test_a_change_between_steps_is_followed(name, runtime):
    assert_as_stock(scaled(*{**NUMBERS, **OTHER_STATE}[name]), runtime, callbacks=[Weighing()])


def test_a_number_may_change_without_end():
    assert_as_stock(scaled(*OTHER_STATE["an attribute"]), "static", max_epochs=12)


@pytest.mark.parametrize("name", ["a string", "a frozen layer", "a branch on the epoch"])
def test_the_emulator_refuses_a_change_that_needs_another_program(name):
    with pytest.raises(TraceError, match=r"_plain|requires_grad|epoch"):
        fit(with_mixin(scaled(*OTHER_STATE[name])), data(), "emulator", max_epochs=3)


def test_tracing_again_without_end_is_refused():
    with pytest.raises(TraceError, match=r"_plain changed.*traced 8 times"):
        fit(with_mixin(scaled(*OTHER_STATE["a string"])), data(), "static", max_epochs=12)


def test_the_environment_is_followed(monkeypatch):
    assert_as_stock(
        scaled(lambda *_: float(os.environ["LOSS_WEIGHT"]), lambda m, w: monkeypatch.setenv("LOSS_WEIGHT", str(w))),
        "static",
    )


def test_an_open_file_is_written_at_each_step_and_never_read(tmp_path):
    def run(use, runtime, mode):
        with open(tmp_path / runtime, mode) as file:
            fit(with_mixin(scaled(use, lambda m, w: setattr(m, "_file", file))), data(), runtime)
        return (tmp_path / runtime).read_text()

    texts = [run(lambda m, b, _: [m._file.write(f"{b.num_nodes} "), 1][1], each, "w") for each in ("eager", "static")]
    assert texts[0] == texts[1] and len(texts[0].split()) == 6
    with pytest.raises(TraceError, match="reads the file"):
        run(lambda m, *_: len(m._file.read(2)), "static", "r")


# What a step writes


@traced_runtimes
def test_assigning_to_data_updates_a_teacher(runtime):
    class Distilling(Regressor):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(4, 4).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            for t, s in zip(self.teacher.parameters(), self.first.parameters()):
                t.data = 0.5 * t.data + 0.5 * s.data
            return self.loss(batch) + F.mse_loss(self.first(batch.x), self.teacher(batch.x))

    assert_as_stock(Distilling, runtime)


def test_assigning_to_data_clamps_a_trained_weight_except_on_the_emulator():
    class Clamping(Regressor):
        def training_step(self, batch, batch_idx):
            self.head.weight.data = self.head.weight.data.clamp(-0.2, 0.2)
            return self.loss(batch)

    assert_as_stock(Clamping, "static")
    with pytest.raises(TraceError, match=r"'head\.weight' is a parameter that the step changes"):
        fit(with_mixin(Clamping), data(), "emulator")


class Redrawing:
    """As in PyG's example of GPS."""

    def __init__(self, projection):
        self.projection, self.since = projection, 0

    def step(self):
        if self.since >= 2:
            self.projection.copy_(self.projection.roll(1) * 0.9)
            self.since = 0
            return
        self.since += 1


class Projecting(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.arange(4.0, dtype=torch.float64))
        self._redrawing = Redrawing(self.projection)

    def training_step(self, batch, batch_idx):
        self._redrawing.step()
        return self.loss(batch) + (self.first(batch.x) @ self.projection).square().mean() / 10


def test_a_counter_on_a_helper_object_redraws_every_third_step():
    assert assert_as_stock(Projecting, "static").module.projection[0] == pytest.approx(0.9**3)


def test_the_emulator_refuses_to_redraw_before_a_wrong_update():
    run = trainer("emulator")
    with pytest.raises(TraceError, match="since"):
        run.fit(with_mixin(Projecting)().double(), data())
    assert run.global_step <= 2


@traced_runtimes
def test_a_forward_hook_keeps_the_real_activations_of_each_step(runtime):
    class Watching(Regressor):
        def __init__(self):
            super().__init__()
            self.activations = []
            self.first.register_forward_hook(lambda layer, inputs, out: self.activations.append(out.detach()))

    assert len(assert_as_stock(Watching, runtime).module.activations) == 9


@traced_runtimes
def test_a_hook_sees_how_the_step_has_edited_the_batch(runtime):
    class Editing(Regressor):
        def __init__(self):
            super().__init__()
            self.seen = []

        def training_step(self, batch, batch_idx):
            batch.y = batch.y * 0.1
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(batch.y.clone())

    assert_as_stock(Editing, runtime)


@traced_runtimes
def test_values_reach_counters_lists_logs_and_metrics_after_the_replay(runtime):
    class Keeping(Regressor):
        def __init__(self):
            super().__init__()
            self.total, self.correct, self.losses, self.outputs, self.last = 0, 0, 0.0, [], None
            self.mae = torchmetrics.MeanAbsoluteError()

        def training_step(self, batch, batch_idx):
            out = self.last = self(batch)
            loss = F.mse_loss(out, batch.y)
            self.total += len(batch.y)
            self.correct += int((out.sign() == batch.y.sign()).sum())
            self.losses += loss.item() * batch.num_graphs
            self.outputs.append(out.detach().cpu())
            self.log("mae", self.mae(out, batch.y))
            self.log("mse", torchmetrics.functional.mean_squared_error(out, batch.y))
            self.log("twice", 2 * float(loss))
            return loss

    assert assert_as_stock(Keeping, runtime).module.total == 36


@traced_runtimes
def test_strings_keys_and_lists_get_the_values_of_each_step(runtime, capsys):
    logger = logging.Logger("user")
    logger.addHandler(logging.StreamHandler(sys.stdout))

    class Reporting(Regressor):
        def __init__(self):
            super().__init__()
            self._lines, self._names, self.by_step, self.by_name, self.signs, self.sums = [], [], {}, {}, [], []

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self._lines.append(f"{batch_idx}: {loss:.3f} {loss.item():.2f} {batch.number} {batch.x.shape}")
            self._names.extend(batch.name)
            self.by_step[batch_idx] = self.by_name[f"step {batch_idx}"] = round(loss.item(), 6)
            self.signs.extend((batch.y > 0).tolist())
            self.sums.append(np.mean(batch.y.cpu().numpy()) + batch.y.cpu().numpy().sum().round(5))
            print(f"{loss:.4f}", batch.num_nodes)
            logger.warning("%d nodes", batch.num_nodes)
            return loss

    def named():
        return PaddedDataModule(graphs(12), batch_size=4, seed=0)

    found = []
    for where in ("eager", runtime):
        module = fit(with_mixin(Reporting), named(), where).module
        kept = [getattr(module, name) for name in ("_lines", "_names", "by_step", "by_name", "signs")]
        found.append((capsys.readouterr().out, kept, pytest.approx(module.sums)))
    assert found[0][:2] == found[1][:2] and module.sums == found[0][2] and found[0][0].count("nodes") == 6


def test_tracing_leaves_the_globals_of_a_file_as_they_were():
    before = dict(globals())
    assert_as_stock(scaled(*NUMBERS["a function of math"]), "static")
    assert all(before.get(name) is value for name, value in globals().items())


def test_a_branch_on_what_the_host_knows_skips_a_lone_graph():
    class Skipping(Regressor):
        def training_step(self, batch, batch_idx):
            if batch.x.shape[0] == 1 or batch.batch[-1] == 0:
                return None
            return self.loss(batch)

    def nine():
        return PaddedDataModule(small_graphs(graph_value, 9), budget=Budget(60, 130, 5), shuffle=False)

    class Nine(Skipping):
        def on_train_batch_start(self, batch, batch_idx):
            self.sizes = [*getattr(self, "sizes", []), batch.num_graphs]

    assert 1 in assert_trains_as_stock(Nine, nine, "static").module.sizes


@traced_runtimes
def test_a_module_without_the_mixin_may_mask_for_itself(runtime):
    class Masking(Regressor):
        def training_step(self, batch, batch_idx):
            with padded(self, batch):
                out = self(batch)
            return ((out - batch.y).square() * batch.graph_mask).sum() / batch.graph_mask.sum()

    found = fit(Masking, data(require_mixin=False), runtime)
    close(found.module.state_dict(), fit(Regressor, Unpadded(data())).module.state_dict())


# What is refused


class Branching(Regressor):
    def validation_step(self, batch, batch_idx):
        out = self(batch)
        self.log("error", sum(abs(a - b) for a, b in zip(out.tolist(), batch.y.tolist())), batch_size=1)


def test_an_evaluation_step_that_cannot_be_traced_runs_eagerly_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_as_stock(Branching, "static")
    (message,) = [str(warning.message) for warning in caught if "runs eagerly" in str(warning.message)]
    assert "out.tolist()" in message


REFUSED = {
    "Python's or NumPy's": lambda *_: random.random(),
    "NumPy's random": lambda *_: np.random.rand(),
    r"(?s)random generator.*_generator\.random": lambda m, *_: m._generator.random(),
    r"advances the iterator self\._numbers": lambda m, *_: next(m._numbers),
    "reads the clock": lambda *_: time.process_time() % 1,
    r"(?s)only after the step.*time\.time": lambda *_: 1 if time.time() > 0 else 2,
    "opens the file": lambda *_: len(Path(__file__).read_text()),
    r"(?s)uses a string.*SETTINGS": lambda m, batch, index: SETTINGS.get(f"step {index}", 1.0),
    r"(?s)only after the step.*for value": lambda m, batch, _: sum(1 for value in batch.y.tolist()),
    "builds a MeanMetric": lambda *_: torchmetrics.MeanMetric(),
    "sets the layer": lambda m, *_: setattr(m, "extra", nn.Tanh()) or 1,
    r"(?s)not static.*self\.read\(": lambda m, batch, _: m._history.append(1) or np.mean(batch.y.numpy()),
    r"(?s)not static.*tolist": lambda m, batch, _: setattr(m, "_plain", 2.0) or batch.number.tolist()[0],
    r"(?s)not static.*Draw negative edges": lambda m, batch, _: batched_negative_sampling(
        batch.edge_index, batch.batch
    ),
    r"(?s)only after the step.*m\.mean": lambda m, batch, _: 1 if m.mean(batch.y) > 0 else 2,
    r"(?s)depends on chance.*m\(batch\)": lambda m, batch, _: 1 if F.dropout(m(batch)).sum() > 0 else 2,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_replay_cannot_repeat_is_refused_and_leaves_the_module_intact(message):
    module = with_mixin(scaled(REFUSED[message]))().double()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(TraceError, match=message):
        trainer("static").fit(module, data())
    close(module.state_dict(), before, tolerance=0)
    assert module._history == [] and module._plain == 1


class Pooled(nn.Module):
    def __init__(self, gnn):
        super().__init__()
        self.gnn = gnn

    def forward(self, batch):
        return global_add_pool(self.gnn(batch.x, batch.edge_index), batch.batch)


def test_a_layer_that_is_not_static_is_named():
    with pytest.raises(TraceError, match=r"(?s)'net\.gnn' \(GraphUNet\).*self\.gnn\(.*graph_unet\.py"):
        trainer("static").fit(Module(Pooled(GraphUNet(4, 4, 1, 1))), PaddedDataModule(graphs(15), batch_size=5))


def test_a_layer_may_cache_what_it_computes_of_a_whole_graph():
    class Caching(Example):
        def __init__(self):
            super().__init__()
            self.gnn = GCN(4, 4, 2, 3, cached=True)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.gnn(batch.x, batch.edge_index), batch.y)

    assert_trains_as_stock(Caching, full_graph, "static", max_epochs=3)


def test_an_import_inside_a_step_is_not_taken_for_its_state(tmp_path, monkeypatch):
    (tmp_path / "late_helpers.py").write_text("import sys\n\nSCALE = 2.0 * bool(sys.path)\n", "utf-8")
    monkeypatch.syspath_prepend(tmp_path)

    class Importing(Module):
        def forward(self, batch):
            from late_helpers import SCALE

            return {"y": self.net(batch)["y"] * SCALE}

    made = count_traces(monkeypatch)
    trainer("static").fit(Importing(), PaddedDataModule(graphs(12), batch_size=4))
    assert len(made) == 1
