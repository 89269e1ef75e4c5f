"""State that a step does not name itself, or that lives outside plain attributes, is followed or refused as well."""

import collections
import configparser
import contextvars
import ctypes
import datetime
import enum
import functools
import itertools
import os
import queue
import sys
import threading
import time
import types
import weakref

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
import tqdm
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch_geometric.nn import GraphConv, global_add_pool

import padlight
from padlight import TraceError

from example_table import Example, Unpadded, assert_trains_as_stock, fit, graph_value, small_graphs, with_mixin
from support import close, count_traces, graphs

pytestmark = pytest.mark.filterwarnings("error:(?s).*(runs|run) eagerly, which is slower", "ignore:.*validation")


def data():
    parts = small_graphs(graph_value, 12)
    return padlight.PaddedDataModule(parts[:8], parts[8:], batch_size=4, seed=0)


class Base(Example):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def loss(self, batch, middle=torch.tanh):
        return (self.head(global_add_pool(middle(self.first(batch.x)), batch.batch)).view(-1) - batch.y).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def module_with(**methods):
    return type("Module", (Base,), methods)


def at_second_epoch(change):
    return lambda module: change(module) if module.current_epoch == 1 else None


def assert_as_stock(stock, runtime="static", **options):
    return assert_trains_as_stock(stock, data, runtime, limit_val_batches=0, **options)


class Weights(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, run, module, *args):
        self.seen.append({name: value.clone() for name, value in module.state_dict().items()})


def assert_refused(stock, message, runtime="static", updates=0, **options):
    """After as many updates, each as in stock."""
    found, expected = Weights(), Weights()
    with pytest.raises((TraceError, NotImplementedError), match=message):
        fit(with_mixin(stock), data(), runtime, callbacks=[found], limit_val_batches=0, **options)
    if updates:
        fit(stock, Unpadded(data()), callbacks=[expected], limit_val_batches=0)
    close(found.seen, expected.seen[:updates])


# Whatever holds a value


class Box:
    weight = 1.0


def parser():
    found = configparser.ConfigParser()
    found["loss"] = {"weight": "1"}
    return found


def in_module_called(name):
    module = types.ModuleType(name)
    exec("weight = 1.0\ndef read():\n    return weight", vars(module))
    return module


def set_item(holder, weight):
    holder["weight"] = weight


def set_attribute(holder, weight):
    holder.weight = weight


KEPT = Box()
HOLDERS = {
    "UserDict": (collections.UserDict, lambda h: h["weight"], set_item),
    "ChainMap": (collections.ChainMap, lambda h: h["weight"], set_item),
    "ConfigParser": (parser, lambda h: h.getfloat("loss", "weight"), lambda h, w: h.set("loss", "weight", str(w))),
    "threading.local": (threading.local, lambda h: h.weight, set_attribute),
    "Event": (threading.Event, lambda h: 1 + h.is_set(), lambda h, w: w < 1 and h.set()),
    "Queue": (queue.Queue, lambda h: h.qsize(), lambda h, w: h.put(w)),
    "a weak reference": (lambda: weakref.ref(KEPT), lambda h: h().weight, lambda h, w: set_attribute(h(), w)),
    "a weak proxy": (lambda: weakref.proxy(KEPT), lambda h: h.weight, set_attribute),
    "partial": (lambda: functools.partial(dict), lambda h: h()["weight"], lambda h, w: set_item(h.keywords, w)),
    "bytearray": (lambda: bytearray(1), lambda h: h[0], lambda h, w: h.__setitem__(0, int(2 * w))),
    "a file named like a library": (lambda: in_module_called("numpy_helpers"), lambda h: h.read(), set_attribute),
    "a file named like Python's own": (lambda: in_module_called("code"), lambda h: h.read(), set_attribute),
}


def holding(make, read, write=lambda holder, weight: None):
    def setup(module, stage):
        module._holder = make()

    return module_with(
        setup=setup,
        on_train_epoch_start=lambda module: write(module._holder, 0.5**module.current_epoch),
        training_step=lambda module, batch: module.loss(batch) * read(module._holder),
    )


@pytest.mark.parametrize("name", HOLDERS)
def test_a_value_is_followed_whatever_holds_it(name):
    assert_as_stock(holding(*HOLDERS[name]))


UNSEEN = {
    "a c_double that keeps its state": (ctypes.c_double, lambda h: 1 + h.value),
    "a ContextVar that keeps its state": (lambda: contextvars.ContextVar("weight"), lambda h: h.get(1)),
    "a SimpleQueue that keeps its state": (queue.SimpleQueue, lambda h: 1 + h.qsize()),
    "reads the clock self._holder": (lambda: time.process_time, lambda h: h()),
    "reads the clock datetime.datetime": (dict, lambda h: datetime.datetime.now().year),
    "asks the system through os.stat": (dict, lambda h: os.path.getsize(__file__)),
    "seeds, reads or makes a random generator": (dict, lambda h: torch.manual_seed(0) and 1),
}


@pytest.mark.parametrize("message", UNSEEN)
def test_a_value_that_cannot_be_followed_is_refused(message):
    assert_refused(holding(*UNSEEN[message]), message)


# Whoever reads it


class Normalised(Base):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = GraphConv(4, 4), nn.BatchNorm1d(4)

    def training_step(self, batch):
        return self.loss(batch, lambda x: self.norm(self.conv(x, batch.edge_index)).tanh())


def double(module, args, output):
    return 2 * output if isinstance(module, nn.Linear) else None


CHANGES = {
    "eval": lambda m: m.norm.eval(),
    "momentum": lambda m: setattr(m.norm, "momentum", 0.5),
    "flow": lambda m: setattr(m.conv, "flow", "target_to_source"),
    "a message hook": lambda m: m.conv.register_message_forward_hook(lambda conv, inputs, out: 2 * out),
    "a global hook": lambda m: m._hooks.append(register_module_forward_hook(double)),
    "a backward hook": lambda m: m.head.register_full_backward_hook(lambda layer, given, _: (2 * given[0],)),
    "a backward pre-hook": lambda m: m.head.register_full_backward_pre_hook(lambda layer, given: (2 * given[0],)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_only_a_library_reads_is_followed(name, monkeypatch):
    class Changing(Normalised):
        _hooks, on_train_epoch_start = [], at_second_epoch(CHANGES[name])

        def teardown(self, stage):
            for handle in self._hooks:
                handle.remove()

    made = count_traces(monkeypatch)
    try:
        assert_as_stock(Changing)
        assert len(made) == 2
    finally:
        Changing().teardown("fit")


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch.library.custom_op")
def test_what_the_backward_formula_of_an_operator_reads_is_followed():
    settings = {}

    @torch.library.custom_op("padlight_tests::reverse", mutates_args=())
    def reverse(weight: torch.Tensor) -> torch.Tensor:
        return weight.clone()

    reverse.register_fake(torch.empty_like)
    reverse.register_autograd(lambda ctx, gradient: -settings["weight"] * gradient)
    stock = module_with(
        on_train_epoch_start=lambda module: settings.update(weight=0.5**module.current_epoch),
        training_step=lambda m, batch: m.loss(batch) * torch.ops.padlight_tests.reverse(m.head.bias).sum(),
    )
    assert_as_stock(stock)


def test_a_step_that_gives_a_layer_another_class_is_refused():
    class Other(nn.Linear):
        pass

    def training_step(module, batch):
        loss = module.loss(batch)
        module.head.__class__ = Other
        return loss

    assert_refused(module_with(training_step=training_step), "changes the class of self.head")


COUNTERS = ("global_step", "current_epoch", "is_last_batch", "max_epochs")


@pytest.mark.parametrize(
    "first, second",
    [
        pytest.param(*pair, marks=[] if set(pair) == set(COUNTERS[:2]) else pytest.mark.slow)
        for pair in itertools.permutations(COUNTERS, 2)
    ],
)
def test_properties_that_pass_through_one_object_are_each_followed(first, second):
    def training_step(module, batch):
        return module.loss(batch) / (1 + getattr(module.trainer, first)) / (1 + getattr(module.trainer, second))

    assert_as_stock(module_with(training_step=training_step))


def test_what_changes_no_result_needs_no_further_trace(monkeypatch, capsys):
    def training_step(module, batch):
        assert np.isclose(np.linalg.inv(np.eye(2)).sum(), 2)
        tqdm.tqdm.write(f"step {module.global_step}")
        with nn.utils.parametrize.cached(), module.head.register_forward_hook(double):
            return module.loss(batch)

    def setup(module, stage):
        nn.utils.parametrize.register_parametrization(module.first, "weight", nn.Tanh())

    made = count_traces(monkeypatch)
    assert_as_stock(module_with(setup=setup, training_step=training_step))
    assert len(made) == 2 and capsys.readouterr().out == 2 * "step 0\nstep 1\nstep 2\nstep 3\n"


# What the step has just changed


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


def shared_dict(module):
    module._settings["weight"] = 1 / (1 + module.global_step)
    return module._box.settings["weight"]


def list_in_tuple(module):
    module._kept.append(1)
    return len(module._pair[0])


def phase_by_identity(module):
    weight = 0.1 if module._phase is Phase.WARM else 1.0
    module._phase = Phase.MAIN if module.global_step % 2 else Phase.WARM
    return weight


def metric_state(module):
    module.mean.update(module.head.bias)
    module.log("mean", module.mean.mean_value / module.mean.weight)
    return 1


def logged_value(module):
    module.log("bias", module.head.bias.sum())
    module.log("again", module.trainer.callback_metrics["bias"])
    return 1


def weighted_by(read):
    def setup(module, stage):
        module._settings, module._box, module._kept, module._phase = {"weight": 0.0}, Box(), [], Phase.WARM
        module._box.settings, module._pair = module._settings, (module._kept, 0)
        module.add_module("mean", torchmetrics.MeanMetric().set_dtype(torch.float64))

    return module_with(setup=setup, training_step=lambda module, batch: module.loss(batch) * read(module))


@pytest.mark.parametrize("read", [shared_dict, list_in_tuple, phase_by_identity, metric_state, logged_value])
def test_a_step_reads_what_it_has_just_written(read):
    assert_as_stock(weighted_by(read))


def test_a_loss_that_needs_the_state_of_a_metric_after_its_update_is_refused():
    assert_refused(weighted_by(lambda m: m.mean.update(m.head.bias) or m.mean.weight), "only after the step")


def test_a_step_that_tells_a_list_from_its_stand_in_is_refused():
    stock = weighted_by(lambda m: m._log.append(1) or 1 + (type(m._log) is list))
    stock._log = []
    with pytest.raises(padlight.InexactError):
        fit(with_mixin(stock), data(), "static")


# The optimizer


def scheduled(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.5)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7), "interval": "step"}]


@pytest.mark.parametrize("runtime", ["static", "emulator"])
def test_a_step_reads_the_learning_rate_of_the_moment(runtime):
    def training_step(module, batch):
        module.log("scheduled", module.lr_schedulers().get_last_lr()[0])
        return module.loss(batch) + module.optimizers().param_groups[0]["lr"] * module.head.weight.square().sum()

    run = assert_as_stock(module_with(training_step=training_step, configure_optimizers=scheduled), runtime)
    assert len(set(run.logged("scheduled"))) == 4


class SettingRate(Base):
    def training_step(self, batch):
        (group,) = self.optimizers().param_groups
        group["lr"] = 0.9 * group["lr"] + 0.01 * min(1.0, self.global_step / 3)
        return self.loss(batch)


class Stepping(Base):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self._scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer

    def training_step(self, batch):
        self._scheduler.step()
        return self.loss(batch)


class WarmingUp(Base):
    def training_step(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (1 + self.global_step)
        return self.loss(batch)


@pytest.mark.parametrize(
    "stock, runtime",
    [(SettingRate, "static"), (SettingRate, "emulator"), (WarmingUp, "emulator"), (Stepping, "static")],
)
def test_a_learning_rate_that_the_step_sets_reaches_its_own_update(stock, runtime):
    assert_as_stock(stock, runtime)


def test_an_ipu_refuses_a_learning_rate_that_it_cannot_know_before_the_call():
    def training_step(module, batch):
        loss = module.loss(batch)
        module.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 / (1 + loss.item())
        return loss

    assert_refused(module_with(training_step=training_step), r"changes .*'lr'.*with a scheduler", "emulator")
    assert_refused(SettingRate, r"changes .*'lr'", "emulator", accumulate_grad_batches=2)


@pytest.mark.parametrize(
    "read, message",
    [
        (lambda m: 1 + (m.head.weight.grad is None), "uses the grad of a tensor"),
        (lambda m: 1 + len(m.trainer.optimizers[0].state.get(m.head.weight, ())), "as an optimizer's state is"),
    ],
)
def test_gradients_and_the_optimizers_state_are_refused_in_a_step(read, message):
    assert_refused(module_with(training_step=lambda module, batch: module.loss(batch) * read(module)), message)


def hook_accumulator(module):
    module._node = module.head.bias.expand(1).grad_fn.next_functions[0][0]
    module._node.register_prehook(lambda given: (2 * given[0],))


@pytest.mark.parametrize("runtime", ["static", "emulator"])
@pytest.mark.parametrize("add", [lambda module: module.head.weight.register_hook(torch.neg) and None, hook_accumulator])
def test_a_gradient_hook_is_refused_whenever_it_comes(add, runtime):
    assert_refused(module_with(on_train_epoch_start=at_second_epoch(add)), "gradient hook", runtime, updates=2)


def test_a_gradient_hook_that_the_step_adds_is_refused():
    def training_step(module, batch):
        module.head.weight.register_hook(lambda gradient: gradient / 2)
        return module.loss(batch)

    assert_refused(module_with(training_step=training_step), "gradient hook")


class Halving(L.Callback):
    def on_after_backward(self, run, module):
        module.head.weight.grad /= 2


def test_a_callback_that_comes_during_the_fit_is_run_or_refused():
    stock = module_with(on_train_epoch_start=at_second_epoch(lambda module: module.trainer.callbacks.append(Halving())))
    assert_as_stock(stock)
    assert_refused(stock, "Halving.on_after_backward", "emulator", updates=2)


# The rest of the process


def test_a_profiler_that_displaces_the_watcher_is_refused():
    get_tracer, set_tracer = functools.partial(sys.gettrace), functools.partial(sys.settrace)

    def training_step(module, batch):
        earlier = get_tracer()
        set_tracer(None)
        try:
            return module.loss(batch)
        finally:
            set_tracer(earlier)

    assert_refused(module_with(training_step=training_step), "profiler or debugger")


def test_a_debugger_that_wraps_settrace_keeps_its_place(monkeypatch):
    settrace, earlier, complaints = sys.settrace, sys.gettrace(), []

    def debugger(frame, event, argument):
        return None

    monkeypatch.setattr(sys, "settrace", lambda function: complaints.append(function) or settrace(function))
    settrace(debugger)
    try:
        assert_as_stock(Base, max_epochs=1)
        assert sys.gettrace() is debugger and not complaints
    finally:
        settrace(earlier)


def test_another_thread_may_use_what_a_step_may_not():
    class Scaling(nn.Linear):
        def forward(self, x, edge_index):
            return super().forward(x) * np.pi

    results, stop = [], threading.Event()

    def work():
        while not stop.wait(0.001):
            try:
                results.append(np.random.default_rng(0).random() + time.time() + os.path.getsize(__file__))
            except Exception as error:
                results.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert padlight.check(Scaling(4, 2).double(), graphs(3))
    finally:
        stop.set(), thread.join()
    assert set(map(type, results)) == {float}


def test_a_cache_is_filled_with_real_tensors():
    @functools.lru_cache(maxsize=None)
    def ramp(size):
        return torch.arange(size, dtype=torch.float64)

    stock = module_with(training_step=lambda module, batch: module.loss(batch, lambda x: x.tanh() * ramp(4)))
    found = fit(with_mixin(stock), data(), "static", limit_val_batches=0)
    assert type(ramp(4)) is torch.Tensor and ramp(4).tolist() == [0, 1, 2, 3]
    close(found.module.state_dict(), fit(stock, Unpadded(data()), limit_val_batches=0).module.state_dict())
