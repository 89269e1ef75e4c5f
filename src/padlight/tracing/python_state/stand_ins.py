"""What Python's slots hold while a step is traced, so that a replay can repeat what the step did to them."""

import builtins
import collections.abc
import datetime
import functools
import io
import random
import sys
import time
import types
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterator, List, NoReturn, Optional, Set

import numpy as np
from torch import Tensor

from padlight.compat import patches
from padlight.lowering.frames import is_library
from padlight.lowering.state import LOWERING, Restart, current_frames, refuse
from padlight.masking.metrics import widen_integers
from padlight.tracing.effects import Pending, call_method, on_host
from padlight.tracing.python_state.guards import is_liftable
from padlight.tracing.python_state.slots import Slot
from padlight.tracing.python_state.watcher import ATOMS, Read, Watcher, Write
from padlight.tracing.trees import HostValue, map_leaves

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_METRICS = ("torchmetrics.functional", "sklearn.metrics")
_FILE_ADVICE = "Do that in a hook, and keep what the step needs in an attribute"
RANDOM_ADVICE = "Draw with torch, as in torch.rand_like(x)"


@dataclass
class Habits:
    """What earlier runs have shown of a step, by the identity of each slot.

    Attributes:
        lifted: Numbers that change, and so are inputs of the graph.
        unread: Containers that the step only appends to or replaces, so that their contents do not matter.
        needed: Those that turned out to be read after all, and numbers that cannot be inputs.
        defers_metrics: Whether functions that compute a metric run on the host. They cannot if a loss needs them.
    """

    lifted: Dict[Any, Slot] = field(default_factory=dict)
    unread: Dict[Any, Slot] = field(default_factory=dict)
    needed: Set[Any] = field(default_factory=set)
    written: Set[Any] = field(default_factory=set)
    defers_metrics: bool = True
    has_deferred: bool = False

    def lift(self, slot: Slot) -> bool:
        """Make the number in ``slot`` an input of the graph, unless it cannot be. Returns whether that is a change."""
        is_news = slot.identity not in self.lifted and slot.identity not in self.needed
        self.lifted.update({slot.identity: slot} if is_news else {})
        return is_news

    def relax(self) -> bool:
        """After a run that failed, give up what was only a convenience. True if there was any."""
        optional = [identity for identity in self.lifted if identity not in self.written]
        self.needed.update(optional)
        self.lifted = {identity: slot for identity, slot in self.lifted.items() if identity in self.written}
        is_news = bool(optional) or (self.has_deferred and self.defers_metrics)
        self.defers_metrics = self.defers_metrics and not self.has_deferred
        return is_news

    def learn(self, watcher: Watcher, writes: List[Write]) -> bool:
        """Learn from what a run wrote, and return whether the step has to run again."""
        slots = [write.slot for write in writes if write.slot is not None]
        grown = {id(write.whole if write.slot is None else write.slot.holder) for write in writes}
        written = {slot.identity for slot in slots}
        self.written.update(written)
        is_news = False
        for identity, (slot, value, _) in watcher.reads.items():
            if identity in self.needed or identity in self.unread:
                continue
            if identity in written and is_liftable(value):
                is_news |= self.lift(slot)
            elif id(value) in grown or (identity in written and id(value) in watcher.known):
                self.unread[identity], is_news = slot, True
        return is_news


class Unread:
    """Has appends and assignments by key made on the host. Any other use shows that the contents do matter."""

    def __init__(self, read: Read, habits: Habits) -> None:
        vars(self).update(_read=read, _habits=habits)

    def _needed(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._habits.needed.add(self._read.slot.identity)
        del self._habits.unread[self._read.slot.identity]
        raise Restart

    def __getattr__(self, name: str) -> Any:
        if name not in ("append", "appendleft", "extend", "add") or not is_library(type(self._read.value).__module__):
            self._needed()
        return functools.partial(self._add, name)

    def _add(self, method: str, item: Any) -> None:
        is_lazy = method == "extend" and not isinstance(item, (Tensor, Pending, HostValue))
        on_host(add_to, self._read.slot.get, method, list(item) if is_lazy else item)

    def __setitem__(self, key: Any, item: Any) -> None:
        if not isinstance(self._read.value, dict) or not is_library(type(self._read.value).__module__):
            self._needed()
        on_host(add_to, self._read.slot.get, "__setitem__", key, item)

    def __iadd__(self, items: Any) -> "Unread":
        self.extend(items)
        return self

    __class__ = property(lambda self: type(self._read.value))  # type: ignore[assignment]


for _name in [
    "len",
    "iter",
    "getitem",
    "delitem",
    "bool",
    "contains",
    "eq",
    "add",
    "radd",
    "mul",
    "call",
    "setattr",
    "reversed",
    "repr",
    "hash",
]:
    setattr(Unread, f"__{_name}__", Unread._needed)


def add_to(container: Callable[[], Any], method: str, *args: Any) -> None:
    call_method(container(), method, *args)


class StandIns:
    """Chooses what each slot that a ``Watcher`` finds is to hold during the step.

    Args:
        habits: What earlier runs have shown of the step.
        number: Makes the symbol for a Python number that changes from step to step. None in an eager run.
        tensor: Gives what stands in for a tensor, such as a copy.
    """

    def __init__(
        self, habits: Habits, number: Optional[Callable[[Read], Any]], tensor: Callable[[Tensor], Tensor]
    ) -> None:
        self.habits = habits
        self.number = number
        self.tensor = tensor

    def __call__(self, read: Read) -> Any:
        value, identity = read.value, read.slot.identity
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, io.IOBase) and value not in (sys.stdout, sys.stderr):
            return _File(read)
        if self.number is None:
            return self._deferring(value)
        if identity in self.habits.lifted and is_liftable(value):
            return self.number(read)
        if identity in self.habits.unread and not isinstance(value, ATOMS):
            return Unread(read, self.habits)
        if _is_clock(value) or (isinstance(value, collections.abc.Iterator) and not hasattr(value, "write")):
            return _Refusing(read)
        if value is np:
            return _Namespace(np, lambda part: _Refusing(read._replace(value=part)) if part is np.random else part)
        return _Refusing(read) if _draws(value) else self._deferring(value)

    def _deferring(self, value: Any) -> Any:
        if not self.habits.defers_metrics:
            return value
        if isinstance(value, types.FunctionType) and (value.__module__ or "").startswith(_METRICS):
            return functools.partial(self._defer, value)
        if isinstance(value, types.ModuleType) and any(
            f"{name}.".startswith(f"{value.__name__}.") or value.__name__.startswith(name) for name in _METRICS
        ):
            return _Namespace(value, self._deferring)
        return value

    def _defer(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.habits.has_deferred = True
        return on_host(_compute_metric, function, *args, **kwargs)


def _draws(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, (types.MethodType, types.BuiltinMethodType)) else value
    return isinstance(owner, _GENERATORS) or owner is random or owner is np.random


def _is_clock(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, types.BuiltinFunctionType) else value
    return any(owner is clock for clock in (time, datetime, datetime.datetime))


def _compute_metric(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*map_leaves(widen_integers, args), **map_leaves(widen_integers, kwargs))


class _Namespace:
    def __init__(self, module: types.ModuleType, convert: Callable[[Any], Any]) -> None:
        self._module = module
        self._convert = convert

    def __getattr__(self, name: str) -> Any:
        return self._convert(getattr(self._module, name))


class _Refusing:
    """Stands in for a clock, an iterator or a random generator, whose state no replay could follow."""

    def __init__(self, read: Read) -> None:
        self._read = read

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if _draws(self._read.value):
            refuse(
                "it draws from Python's or NumPy's random generator, and a replay would repeat the draw", RANDOM_ADVICE
            )
        what = "reads the clock" if _is_clock(self._read.value) else "advances the iterator"
        refuse(f"it {what} {self._read.label}", "Do that in a hook, and keep the value in an attribute")

    __getattr__ = __call__ = __next__ = __iter__ = _refuse


class _File:
    """An open file, which is written after each replay, and cannot be read."""

    __slots__ = ("_read",)

    def __init__(self, read: Read) -> None:
        self._read = read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in ("write", "writelines", "flush"):
            if LOWERING.get() is None:
                return getattr(self._read.value, name)
            refuse(f"it reads the file {self._read.label}", _FILE_ADVICE)
        return functools.partial(on_host, add_to, self._read.slot.get, name)


@contextmanager
def without_files() -> Iterator[None]:
    """Refuse a lowered step that opens a file, which a replay would not read again."""
    with patches.OPEN.attribute(builtins, "open", _refusing_files), patches.OPEN.attribute(io, "open", _refusing_files):
        yield


def _refusing_files(stock: Callable[..., Any]) -> Callable[..., Any]:
    def open_file(file: Any, *args: Any, **kwargs: Any) -> Any:
        if LOWERING.get() is not None and not _is_opened_by_library():
            refuse(f"it opens the file {str(file)!r}", _FILE_ADVICE)
        return stock(file, *args, **kwargs)

    return open_file


def _is_opened_by_library() -> bool:
    """A library may open files by itself, as when it imports or reads source code."""
    names = [frame.f_globals.get("__name__") or "__main__" for frame, _ in current_frames()]
    below = names[max((place for place, name in enumerate(names) if not is_library(name)), default=-1) + 1 :]
    return any(name.startswith(("importlib", "padlight.lowering.dispatch", "padlight.compat")) for name in below)
