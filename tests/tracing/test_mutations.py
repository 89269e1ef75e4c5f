"""Between two steps, change each number, flag, string and hook that the module or the Trainer leads to.

The next step must give the stock step's result, or give up its trace. The search here shares no code with padlight's.
"""

import copy
import types
from contextlib import contextmanager
from typing import NamedTuple

import lightning as L
import pytest
import torch

from padlight import TraceError
from padlight.batching.padding.metadata import Padding, padding_of
from padlight.tracing import trace_cache
from padlight.tracing.python_state.guards import Guards
from padlight.training.run.steps import step_spec

from example_table import CASES, build, with_mixin
from support import close, trainer

QUICK = ("gin",)
NOT_SEARCHED = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    torch.Tensor,
    L.pytorch.strategies.Strategy,
)
ABSENT = object()


class Finished(Exception):
    pass


class Mutation(NamedTuple):
    path: str
    holder: object
    key: object
    value: object


def failing_hook(*args):
    raise LookupError("The hook has run.")


def other_than(value):
    if value is None or isinstance(value, bool):
        return not value
    return value + "?" if isinstance(value, str) else value + 1 if isinstance(value, int) else 0.5 * value + 0.25


def mutations(roots, seen):
    waiting = list(roots.items())
    for path, found in waiting:
        if id(found) in seen or isinstance(found, (*NOT_SEARCHED, Padding, Mutating)):
            continue
        seen.add(id(found))
        if isinstance(found, dict) and path.endswith("hooks"):
            yield Mutation(path, found, -1, failing_hook)
        holder = found if isinstance(found, (dict, list, tuple)) else getattr(found, "__dict__", {})
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if type(value) not in (bool, int, float, str, type(None)):
                waiting.append((f"{path}.{key}", value))
            elif not isinstance(holder, tuple):
                yield Mutation(f"{path}.{key}", holder, key, other_than(value))


def put(holder, key, value):
    holder.pop(key) if value is ABSENT else holder.__setitem__(key, value)


def get(holder, key):
    return holder.get(key, ABSENT) if isinstance(holder, dict) else holder[key]


class Mutating(L.Callback):
    """Tries the mutations in groups before the third step, and halves a group until it is harmless or a single one."""

    def __init__(self, stock, logs, prefix):
        self.stock, self.logs, self.prefix = stock, logs, prefix
        self.harmless, self.noticed, self.wrong = [], [], []

    def on_train_batch_start(self, run, module, batch, batch_idx):
        if run.global_step == 2:
            self.module, self.step = module, (batch, batch_idx)
            self.runtime, self.state = run.strategy.runtime_in_use, copy.deepcopy(module.state_dict())
            self.tensors, self.weights = module.state_dict(keep_vars=True), list(module.parameters())
            roots = {"module": module, "optimizers": run.optimizers, "trainer": run}
            seen = set()
            # What belongs to the batch is an input, and no state.
            list(mutations({"batch": batch, "copy": copy.copy(batch), "notes": vars(padding_of(batch))}, seen))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(trace_cache, "trace_step", self.give_up)
                self.search([each for each in mutations(roots, seen) if each.path.startswith(self.prefix)])
            raise Finished

    def give_up(self, *args):
        raise TraceError("The trace was given up.")

    def search(self, group):
        found = self.outcome(group, self.replayed)
        if isinstance(found, TraceError):
            kind = self.noticed
        else:
            expected = self.outcome(group, self.eager)
            if isinstance(found, Exception):
                kind = self.noticed if isinstance(expected, Exception) else self.wrong
            else:
                kind = self.harmless if agree(found, expected) else self.wrong
        if kind is self.harmless or len(group) == 1:
            kind += [each.path for each in group]
        else:
            self.search(group[: len(group) // 2]), self.search(group[len(group) // 2 :])

    def replayed(self, batch, batch_idx):
        """Lightning's loops are left out, as few of them would survive a change to their own state."""
        spec = step_spec(self.module, "training_step", [batch_idx])
        ((result, gradients),) = self.runtime.train("training_step", spec, [batch], [None])
        for weight, gradient in gradients:
            weight.grad = gradient
        return result["loss"] if isinstance(result, dict) else result

    def eager(self, batch, batch_idx):
        result = self.stock.training_step(self.module, batch, batch_idx)
        loss = result["loss"] if isinstance(result, dict) else result
        loss.backward()
        return loss

    def outcome(self, group, step):
        batch, batch_idx = self.step
        try:
            with self.mutated(group):
                loss = step(copy.copy(batch), batch_idx)
                tensors = {name: tensor.detach().clone() for name, tensor in self.tensors.items()}
                return loss.detach(), tensors, [weight.grad for weight in self.weights], list(self.logs)
        except Exception as error:
            return error

    @contextmanager
    def mutated(self, group):
        before = [(holder, key, get(holder, key)) for _, holder, key, _ in group]
        attributes = [(vars(layer), dict(vars(layer))) for layer in self.module.modules()]  # A step may set some.
        for weight in self.weights:
            weight.grad = None
        for name, tensor in self.tensors.items():
            tensor.data.copy_(self.state[name])
        self.logs.clear()
        for _, holder, key, value in group:
            put(holder, key, value)
        try:
            yield
        finally:
            for each in before:
                put(*each)
            for own, earlier in attributes:
                own.clear(), own.update(earlier)


def agree(found, expected):
    try:
        close(found, expected)
    except (AssertionError, TypeError):
        return False
    return True


def mutate(name, prefix=""):
    case, logs = CASES[name], []

    class Logging(case.module):
        def log(self, name, value, **options):  # Lightning's would fail on any change to the Trainer.
            logs.append(float(value.detach()) if torch.is_tensor(value) else value if type(value) is float else 0.0)

    mutating = Mutating(case.module, logs, prefix)
    with pytest.raises(Finished):
        run = trainer("static", callbacks=[mutating], max_epochs=3, limit_val_batches=0)
        run.fit(build(with_mixin(Logging)), case.data())
    return mutating


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES if CASES[name].static],
)
def test_no_mutation_goes_unnoticed(name):
    found = mutate(name)
    assert not found.wrong
    assert len(found.harmless) > 100 and any(path.endswith("._forward_hooks") for path in found.noticed)


def test_the_search_finds_what_missing_guards_would_let_through(monkeypatch):
    monkeypatch.setattr(Guards, "changes", lambda self: iter(()))
    wrong = mutate("gcn", "module._modules.conv1.").wrong
    assert {"normalize", "_forward_pre_hooks"} <= {path.rpartition(".")[2] for path in wrong}
