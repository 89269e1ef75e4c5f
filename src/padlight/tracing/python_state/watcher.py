"""The Python state that a step can reach: found while it runs, compared afterwards, and put back as it was.

Before a function starts, all that its code can name is looked up, from its globals, its closure and the objects that
were there before the step. The user's names are tried on every such object, and a library's on its arguments only.
"""

import argparse
import array
import collections
import copy
import functools
import inspect
import os
import traceback
import types
from typing import Any, Callable, Collection, Dict, FrozenSet, Iterator, List, NamedTuple, Set, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.lowering.counts import pin
from padlight.lowering.frames import is_called_by_user, is_library, is_standard
from padlight.lowering.shadows import is_shadow
from padlight.tracing.python_state.slots import ABSENT, Attributes, Slot
from padlight.tracing.trees import map_leaves

ATOMS = (int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device, range)
SEQUENCES = (list, collections.deque)
WHOLES = (set, np.ndarray, bytearray, array.array)  # Containers without slots.
_BY_COMPUTED_NAME = frozenset(("getattr", "vars", "__dict__", "attrgetter"))
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_ALL = "*"
_MANY = 256
_STATELESS = "math cmath itertools functools operator typing copy collections contextlib warnings logging re json abc"
# Their state is the tracer's own, or does not decide what a step computes.
_UNWATCHED = (
    "padlight.lowering",
    "padlight.tracing",
    "padlight.runtimes",
    "padlight.batching",
    "padlight.utils",
    "padlight.compat",
    "torch._",
    "torch.fx",
    "torch.overrides",
    "torch.utils._",
    "torch.autograd",
    "numpy",
    "torch.amp",
    "torch_geometric.inspector",
    "lightning.pytorch.plugins",
    "lightning.fabric.plugins",
)


class Read(NamedTuple):
    slot: Slot
    value: Any  # From before the step.
    label: str


class Write(NamedTuple):
    """``slot`` has another value, or else the container in ``whole`` has other contents."""

    slot: Any
    value: Any
    label: str
    whole: Any = None


class _Known(NamedTuple):
    value: Any
    label: str
    tried: Set[str]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> FrozenSet[str]:
    """With those of the functions that it defines, which may be handed to a library."""
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    words = (const for const in code.co_consts if isinstance(const, str) and const.isidentifier())
    return frozenset().union(code.co_names, words, *inner)


class Watcher:
    """Finds the Python state that a step can reach, notices what the step changes, and puts it back.

    ``stand_in(read)`` gives what a slot is to hold during the step, which is mostly its own value.

    Attributes:
        reads: By the identity of each slot that was named.
        containers: By id, each one that was reached, with its contents from before and its label.
        known: By id, the objects that were there before the step.
        is_blind: Whether the user's code can reach state that no slot shows, such as the size of a file.
    """

    def __init__(self, model: torch.nn.Module, stand_in: Callable[[Read], Any]) -> None:
        self.model = model
        self.stand_in = stand_in
        self.reads: Dict[Any, Read] = {}
        self.given: Dict[Any, Any] = {}  # What `stand_in` put into a slot.
        self.containers: Dict[int, Tuple[Any, Any, str]] = {}
        self.known: Dict[int, _Known] = {}
        self.names: FrozenSet[str] = frozenset()
        self.classes: Set[type] = set()
        self.generators: List[Tuple[torch.Generator, Tensor]] = []
        self.is_blind = False
        self.functions: Dict[types.CodeType, List[Any]] = {}
        self.started: Set[types.CodeType] = set()
        for name, module in model.named_modules():
            self._meet(module, f"self.{name}".rstrip("."))

    def reach(self, value: Any, label: str) -> None:
        """Note an object that is older than the step."""
        self._meet(value, label)
        self._try(value, self.names, by_user=True)

    def notice(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or "__main__"
        if code is _READ_ENVIRONMENT and is_called_by_user(traceback.walk_stack(frame)):
            name = frame.f_locals["key"]
            self._read(Slot(os.environ, name), f"os.environ[{name!r}]", frozenset(), True, or_absent=True)
        if module.startswith(_UNWATCHED) or is_standard(module):
            return
        names = _names_in(code)
        if is_library(module):
            given = list(frame.f_locals.values())
            words = [value for value in given if type(value) is str] if names & _BY_COMPUTED_NAME else []
            for value in given:
                self._try(value, names.union(words), by_user=False)
        elif code not in self.started:
            self.started.add(code)
            self.names = self.names.union(names, [_ALL] if names & _BY_COMPUTED_NAME else [])
            for name in names.difference(("__name__", "__builtins__")):
                self._read(Slot(frame.f_globals, name), name, frozenset(), True, or_absent=name in code.co_names)
            for function in self.functions.get(code, ()):
                self._open(function)
            for known in list(self.known.values()):
                self._try(known.value, self.names, by_user=True)

    def writes(self) -> Iterator[Write]:
        for container, before, label in self.containers.values():
            if isinstance(container, dict):
                for key in {**before, **container}:
                    key = key if type(key) is str else map_leaves(pin, key)
                    slot = Slot(container, key)
                    if self._has_changed(slot, before.get(key, ABSENT)):
                        yield Write(
                            slot,
                            slot.get(),
                            self.reads[slot.identity].label if slot.identity in self.reads else f"{label}.{key}",
                        )
            elif isinstance(container, SEQUENCES) and len(container) == len(before):
                slots = (Slot(container, index) for index in range(len(before)))
                yield from (
                    Write(s, s.get(), f"{label}[{s.key}]") for s in slots if self._has_changed(s, before[s.key])
                )
            elif not same_contents(container, before):
                yield Write(None, contents_of(container), label, container)
        for slot, value, label in self.reads.values():
            if id(slot.holder) not in self.containers and self._has_changed(slot, value):
                yield Write(slot, slot.get(), label)

    def absent_attributes(self) -> Dict[int, Set[str]]:
        """By the id of an object's own dictionary, the names that were tried on it in vain."""
        closed = (known for known in self.known.values() if _ALL not in known.tried)
        return {id(own): known.tried - own.keys() for known in closed for own in _holders_of(known.value)[-1:]}

    def held(self, slot: Slot) -> Any:
        """What the step found in a slot."""
        return self.given.get(slot.identity, self._before(slot))

    def restore(self, spared: Collection[int] = ()) -> None:
        for generator, state in self.generators:
            generator.set_state(state)
        for slot, value, _ in self.reads.values():
            is_own = id(slot.holder) not in self.containers or (
                id(slot.holder) in spared and slot.identity in self.given
            )
            if is_own and slot.get() is not value:
                slot.set(value)
        for container, before, _ in self.containers.values():
            if id(container) not in spared and not same_contents(container, before):
                set_contents(container, before)

    def _has_changed(self, slot: Slot, before: Any) -> bool:
        return not is_unchanged(self.given.get(slot.identity, before), slot.get())

    def _meet(self, value: Any, label: str) -> None:
        if isinstance(value, (*ATOMS, Tensor)) or value is ABSENT or id(value) in self.known:
            return
        self.known[id(value)] = _Known(value, label, set())
        if isinstance(value, (dict, *WHOLES, *SEQUENCES)):
            self._keep(value, label)
        if isinstance(value, torch.Generator):
            self.generators.append((value, value.get_state()))
        holders = _holders_of(value)
        for holder in holders if not isinstance(value, types.ModuleType) else ():
            self._keep(holder, label)
        for kind in (value if isinstance(value, type) else type(value)).__mro__:
            if not is_library(kind.__module__) and kind not in self.classes:
                self.classes.add(kind)
                for member in vars(kind).values():
                    self._register(member)
        self._register(value)

    def _keep(self, container: Any, label: str) -> None:
        if id(container) not in self.containers:
            self.containers[id(container)] = container, contents_of(container), label

    def _register(self, member: Any) -> None:
        """A function's closure is opened when its code starts, as a frame does not show its cells."""
        for name in ("__func__", "fget", "func", "__wrapped__") if isinstance(member, _WRAPPERS) else ():
            if getattr(member, name, None) is not None:
                self._register(getattr(member, name))
        if isinstance(member, types.FunctionType) and member not in self.functions.setdefault(member.__code__, []):
            self.functions[member.__code__].append(member)
            if member.__code__ in self.started:
                self._open(member)

    def _open(self, function: Any) -> None:
        names = self.names
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._read(Slot(Attributes(cell), "cell_contents"), name, names, True)
        self.reach((function.__defaults__, function.__kwdefaults__), f"a default of {function.__qualname__}")

    def _read(self, slot: Slot, label: str, names: FrozenSet[str], by_user: bool, or_absent: bool = False) -> None:
        if slot.identity not in self.reads:
            value = self._before(slot)
            if (value is ABSENT and not or_absent) or is_shadow(slot.holder, value):
                return
            self.reads[slot.identity] = read = Read(slot, value, label)
            given = self.stand_in(read) if slot.get() is value else value
            if given is not value:
                self.given[slot.identity] = given
                slot.set(given)
        if slot.identity not in self.given:
            value = self.reads[slot.identity].value
            self.is_blind |= by_user and _is_opaque(value)
            self._meet(value, label)
            self._try(value, names, by_user)
            self._try(value, self.names, True)

    def _before(self, slot: Slot) -> Any:
        if id(slot.holder) not in self.containers:
            return slot.get()
        return Slot(self.containers[id(slot.holder)][1], slot.key).get()

    def _try(self, value: Any, names: FrozenSet[str], by_user: bool) -> None:
        known = self.known.get(id(value))
        if known is None or (known.tried and names <= known.tried):
            return
        fresh, is_first = names - known.tried, not known.tried
        known.tried.update(names, [""])
        label = known.label
        if isinstance(value, (dict, *SEQUENCES)):
            before = self.containers[id(value)][1]
            is_dataset = len(before) > _MANY and isinstance(next(iter(before)), BaseData)
            for key in before if isinstance(value, dict) else range(len(before) * (not is_dataset)):
                if is_first or not isinstance(before[key], (*ATOMS, Tensor)):
                    self._read(Slot(value, key), f"{label}[{key!r}]", names, by_user)
        for part in _fixed_parts(value):
            self._meet(part, label)
            self._try(part, names, by_user)
        holders = _holders_of(value)
        if _ALL in fresh and (isinstance(value, torch.nn.Module) or not is_library(type(value).__module__)):
            fresh = fresh.union(key for holder in holders[-1:] for key in holder if not str(key).startswith("_"))
        if isinstance(value, types.ModuleType) and is_library(value.__name__):
            return
        for name in fresh:
            holder = next((holder for holder in holders if name in holder), None)
            if holder is not None:
                self._read(Slot(holder, name), f"{label}.{name}", names, by_user)
            elif not name.startswith("__"):
                self._try_class(value, name, label, names, by_user)

    def _try_class(self, value: Any, name: str, label: str, names: FrozenSet[str], by_user: bool) -> None:
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        kind = next((kind for kind in kinds if name in vars(kind)), None)
        member = None if kind is None else vars(kind)[name]
        if isinstance(member, property) and inspect.isfunction(member.fget) and not by_user:
            self._try(value, names | _names_in(member.fget.__code__), by_user)
        elif isinstance(member, types.MemberDescriptorType) and not is_library(type(value).__module__):
            self._read(Slot(Attributes(value), name), f"{label}.{name}", names, by_user)
        elif kind is not None and not is_library(kind.__module__) and not hasattr(type(member), "__get__"):
            self._read(Slot(Attributes(kind), name), f"{kind.__name__}.{name}", names, by_user)


_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_WRAPPERS = (types.MethodType, types.FunctionType, staticmethod, classmethod, property, functools.partial)


def _holders_of(value: Any) -> List[Dict[str, Any]]:
    """The dictionaries of an object's attributes. Its own comes last."""
    if isinstance(value, torch.nn.Module):
        return [compat.children_of(value), *compat.tensor_slots(value)]
    kind = type(value)
    if (
        isinstance(value, (type, types.FunctionType))
        or not kind.__dictoffset__
        or kind.__module__ in ("logging", "threading")
    ):
        own = vars(value) if isinstance(value, types.FunctionType) else None
    else:
        own = object.__getattribute__(value, "__dict__")
    return [own] if isinstance(own, dict) and own is not value else []


def _is_opaque(value: Any) -> bool:
    if isinstance(value, (types.ModuleType, types.BuiltinFunctionType, types.FunctionType, type)):
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or "builtins"
        return is_standard(name) and name.lstrip("_").partition(".")[0] not in (*_STATELESS.split(), "builtins")
    is_plain = isinstance(value, (*ATOMS, *SEQUENCES, *_WRAPPERS, *WHOLES, Tensor, dict, tuple, frozenset, slice))
    return not is_plain and is_standard(type(value).__module__) and not isinstance(value, _RECORDS)


def _fixed_parts(value: Any) -> Any:
    """What an object that cannot change refers to."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return (value.__self__,) if not isinstance(value.__self__, types.ModuleType) else ()
    return value if isinstance(value, (tuple, frozenset)) else ()


def is_unchanged(before: Any, now: Any) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if type(before) in (tuple, torch.Size):
        return len(before) == len(now) and all(map(is_unchanged, before, now))
    return issubclass(type(before), (*ATOMS, types.MethodType)) and bool(before == now)


def contents_of(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(container.items())
    return copy.copy(container) if isinstance(container, WHOLES) else list(container)


def same_contents(container: Any, before: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.shape == before.shape and container.tobytes() == before.tobytes()
    if isinstance(container, WHOLES):
        return bool(container == before)
    if isinstance(container, dict):
        return same_contents([*container, *container.values()], [*before, *before.values()])
    return len(container) == len(before) and all(item is old for item, old in zip(container, before))


def set_contents(container: Any, contents: Any) -> None:
    if isinstance(container, WHOLES) and not isinstance(container, set):
        everything: Any = ... if isinstance(container, np.ndarray) else slice(None)
        container[everything] = contents
    elif isinstance(container, dict):
        # Others are not emptied first, as another thread may be reading. A size that is a key has no hash by now.
        if not all(type(key) is str for key in container):
            container.clear()
        for key in [key for key in container if key not in contents]:
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
