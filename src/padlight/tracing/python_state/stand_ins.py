"""What Python's slots hold while a step is traced, so that a replay can repeat what the step did to them."""

import functools
import io
import sys
import time
import types
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Callable, Container, Dict, Iterable, List, Mapping, Optional, Set, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight.batching.schema.trees import map_leaves
from padlight.lowering.frames import is_library, is_part_of_step
from padlight.lowering.state import LOWERING, Restart, lowering, refuse
from padlight.masking.metrics import widen_integers
from padlight.tracing.effects import Pending, call_method, is_recording, on_host, read_clock
from padlight.tracing.python_state.objects import ATOMS, is_a, is_keyed_by_tensor, is_param_groups
from padlight.tracing.python_state.slots import Identity, Read, Slot, Write, take_attributes
from padlight.tracing.python_state.unseen import BY_TENSOR, GRAPHS, Problem, is_stream, problem_of, refusing
from padlight.tracing.trees import HostValue

_METRICS = ("torchmetrics.functional", "sklearn.metrics")
_PRINT = print
_CLOCKS = (time.time, time.perf_counter, time.monotonic)
_MANY_GRAPHS = 256  # Guarding each field of more would slow every step down.


def is_liftable(value: object) -> bool:
    return type(value) in (int, float) or is_a(value, (np.integer, np.floating))


@dataclass
class StateUsage:
    """What earlier runs have shown of a step, by the identity of each slot.

    Attributes:
        lifted: Numbers that change, and so are inputs of the graph.
        unread: Containers that the step only appends to or replaces, so that their contents do not matter.
        needed: Those that turned out to be read after all, and numbers that cannot be inputs.
        defers_metrics: Whether the values of metrics come from the host. They cannot if a loss needs them.
        scopes, needs_values: As in ``Hints``, so that a later trace need not find them out again.
    """

    lifted: Dict[Identity, Slot] = field(default_factory=dict)
    unread: Dict[Identity, Slot] = field(default_factory=dict)
    needed: Set[Identity] = field(default_factory=set)
    written: Set[Identity] = field(default_factory=set)
    defers_metrics: bool = True
    has_deferred: bool = False
    scopes: Dict[int, Tuple[Dict[str, object], Set[str]]] = field(default_factory=dict)
    needs_values: bool = False

    def lift(self, slot: Slot) -> bool:
        """Make the number in ``slot`` an input of the graph, unless it cannot be. Returns whether that is a change."""
        if slot.identity in self.lifted or slot.identity in self.needed:
            return False
        self.lifted[slot.identity] = slot
        return True

    def may_defer(self) -> bool:
        """Whether a metric's value is left to the host. If the run then fails, the next one computes it."""
        self.has_deferred = True
        return self.defers_metrics

    def relax(self) -> bool:
        """After a run that failed, give up what was only a convenience. True if there was any."""
        optional = [identity for identity in self.lifted if identity not in self.written]
        self.needed.update(optional)
        self.lifted = {identity: slot for identity, slot in self.lifted.items() if identity in self.written}
        has_changed = bool(optional) or (self.has_deferred and self.defers_metrics)
        self.defers_metrics = self.defers_metrics and not self.has_deferred
        return has_changed

    def learn(
        self, reads: Mapping[Identity, Read], older: Container[int], reached: Container[int], writes: List[Write]
    ) -> bool:
        """Learn from what a run wrote, and return whether it has to run again.

        ``older`` has the ids of the objects from before the step, and ``reached`` of those that it could get hold of.
        """
        slots = [write.slot for write in writes if write.slot is not None]
        grown = {id(write.whole if write.slot is None else write.slot.holder) for write in writes}
        written = {slot.identity for slot in slots}
        self.written.update(written)
        has_changed = False
        for identity, (slot, value, _) in reads.items():
            if identity in self.unread and id(value) in reached:  # By another name, which may read it or compare it.
                self.needed.add(identity)
                del self.unread[identity]
                has_changed = True
            if identity in self.needed or identity in self.unread or is_param_groups(value):
                continue
            if identity in written and is_liftable(value):
                has_changed |= self.lift(slot)
            elif id(value) in grown or (identity in written and id(value) in older and not is_a(value, type)):
                self.unread[identity], has_changed = slot, True
        return has_changed


class Unread:
    """Stands in for a container, and defers additions to the host. Any other use restarts the step without it."""

    def __init__(self, read: Read, state_usage: StateUsage) -> None:
        vars(self).update(_read=read, _state_usage=state_usage)

    def _needed(self, name: str) -> Any:
        if not is_recording():  # In another thread.
            return getattr(self._read.value, name)
        self._state_usage.needed.add(self._read.slot.identity)
        del self._state_usage.unread[self._read.slot.identity]
        raise Restart

    def __getattr__(self, name: str) -> Any:
        is_adding = name in ("append", "appendleft", "extend", "add") and is_library(type(self._read.value).__module__)
        return functools.partial(self._add, name) if is_adding and is_recording() else self._needed(name)

    def _add(self, method: str, item: Any) -> None:
        is_lazy = method == "extend" and not isinstance(item, (Tensor, Pending, HostValue))
        on_host(add_to, self._read.slot.get, method, list(item) if is_lazy else item)

    def __setitem__(self, key: object, item: object) -> None:
        if isinstance(self._read.value, dict) and is_library(type(self._read.value).__module__) and is_recording():
            on_host(add_to, self._read.slot.get, "__setitem__", key, item)
        else:
            self._needed("__setitem__")(key, item)

    def __bool__(self) -> bool:
        self._needed("__class__")
        return bool(self._read.value)

    def __iadd__(self, items: Iterable[object]) -> "Unread":
        self.extend(items)
        return self

    __class__ = property(lambda self: type(self._read.value))  # type: ignore[assignment]


def _needing(name: str) -> Callable[..., object]:
    return lambda self, *args, **kwargs: self._needed(name)(*args, **kwargs)


_SPECIAL = "len iter getitem delitem contains eq add radd mul call setattr reversed repr hash enter exit next"
for _name in _SPECIAL.split():
    setattr(Unread, f"__{_name}__", _needing(f"__{_name}__"))


def add_to(container: Callable[[], Any], method: str, *args: object) -> None:
    call_method(container(), method, *args)


class Copies:
    """One stand-in for each tensor, wherever it is found. ``known`` has pairs of a tensor and its stand-in."""

    def __init__(
        self, make: Callable[[Tensor], Tensor] = lambda tensor: tensor, known: Iterable[Tuple[Tensor, Tensor]] = ()
    ) -> None:
        self.make = make
        self.made = {id(key): (key, copy) for pair in known for key, copy in (pair, (pair[1],) * 2)}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.made:
            copy = take_attributes(self.make(tensor), tensor) if tensor.layout == torch.strided else tensor
            self.made.update({id(key): (key, copy) for key in (tensor, copy)})
        return self.made[id(tensor)][1]


class StandIns:
    """Chooses what each slot that a ``Watcher`` finds is to hold during the step.

    Args:
        state_usage: What earlier runs have shown of the step.
        number: Makes the symbol for a Python number that changes from step to step. None in an eager run.
        copies: Gives what stands in for a tensor.
    """

    def __init__(self, state_usage: StateUsage, number: Optional[Callable[[Read], object]], copies: Copies) -> None:
        self.state_usage = state_usage
        self.number = number
        self.copies = copies

    def choose(self, read: Read, owner: object, is_shared: bool) -> object:
        """Return what a slot of ``owner`` is to hold. One that ``is_shared`` with the whole process keeps its data."""
        value, identity = read.value, read.slot.identity
        if is_a(value, Tensor):
            return value if is_shared else self.copies(value)
        if is_a(value, io.IOBase) and not is_stream(value):
            return _File(read)
        if is_a(value, types.FunctionType) and str(value.__module__).startswith(_METRICS):
            return functools.partial(self._defer, value) if self.state_usage.defers_metrics else value
        if is_a(value, classmethod) and (value.__func__.__module__, read.slot.key) == ("tqdm.std", "write"):
            return classmethod(functools.partial(on_host, value.__func__))
        if any(value is clock for clock in _CLOCKS):
            return functools.partial(_read_clock, value)
        if identity in self.state_usage.unread and not (is_a(value, ATOMS) or is_shared):
            return Unread(read, self.state_usage)
        if self.number is None:
            return _print_unless_undone if value is _PRINT else value
        if identity in self.state_usage.lifted and is_liftable(value) and not is_shared:
            return self.number(read)
        # A library's own context, such as NumPy's handling of errors, changes no result.
        problem = None if is_shared and is_a(value, ContextVar) else self._problem_of(read, owner)
        return value if problem is None else refusing(value, read.label, problem, is_shared)

    def refuse(self, problem: Optional[Problem], label: str) -> None:
        """Stop a lowering for an object that nothing can stand in for."""
        if problem is not None and self.number is not None:
            refuse(*problem.of(label))

    def before_importing(self, name: str) -> None:
        self._run_eagerly_first(name)

    def before_caching(self, function: object, label: str) -> None:
        self._run_eagerly_first(function)
        problem = "it calls {}, which has an lru_cache, with arguments that are new in each step"
        self.refuse(Problem(problem, "Remove the cache"), label)

    def _run_eagerly_first(self, cause: object) -> None:
        """Restart with an eager run first: a cache or a module that is kept must be made from real tensors."""
        if self.number is not None and cause not in lowering().hints.made_eagerly:
            lowering().hints.made_eagerly.add(cause)
            lowering().hints.needs_eager_run = True
            raise Restart

    def _problem_of(self, read: Read, owner: object) -> Optional[Problem]:
        value = read.value
        # The tensors in the step are stand-ins, which would not be found.
        if is_keyed_by_tensor(value, self.copies.made) or (
            is_a(owner, torch.optim.Optimizer) and read.slot.key == "state"
        ):
            return BY_TENSOR
        is_dataset = is_a(value, list) and len(value) > _MANY_GRAPHS and is_a(value[0], BaseData)
        return GRAPHS if is_dataset else problem_of(value)

    def _defer(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not is_recording():
            return function(*args, **kwargs)
        self.state_usage.has_deferred = True
        return on_host(_compute_metric, function, *args, **kwargs)


def _read_clock(clock: Callable[[], float]) -> object:
    return read_clock(clock) if is_part_of_step(sys._getframe(1)) else clock()


def _print_unless_undone(*values: object, **options: Any) -> None:
    if not is_recording():
        _PRINT(*values, **options)


def _compute_metric(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*map_leaves(widen_integers, args), **map_leaves(widen_integers, kwargs))


class _File:
    """An open file, which is written after each replay, and cannot be read."""

    __slots__ = ("_read",)

    def __init__(self, read: Read) -> None:
        self._read = read

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("write", "writelines", "flush") and is_recording():
            return functools.partial(on_host, add_to, self._read.slot.get, name)
        if LOWERING.get() is not None:
            refuse(*Problem("it reads the file {}").of(self._read.label))
        file = self._read.slot.get()
        return getattr(self._read.value if file is self else file, name)
