"""Where each kind of Python object keeps its state."""

import array
import collections
import contextlib
import copy
import datetime
import decimal
import functools
import gc
import operator
import re
import threading
import types
import weakref
from typing import Any, Container, Dict, Iterable, List, Tuple, Union

import numpy as np
import torch
from torch import Tensor

from padlight import compat

ATOMS = (int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device, range)
SEQUENCES = (list, collections.deque)
WHOLES = (set, np.ndarray, bytearray, array.array)  # Containers without slots.
CACHE = type(functools.lru_cache(abs))
GETTERS = (operator.attrgetter, operator.methodcaller)
# They cannot change, but what they refer to can.
_WRAPPERS: Tuple[type, ...] = (
    *(tuple, frozenset, slice, staticmethod, classmethod, property, types.MappingProxyType, operator.itemgetter),
    *(type({}.keys()), type({}.values()), type({}.items()), *GETTERS),
)
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_UNCHANGING = (
    *(re.Pattern, decimal.Decimal, datetime.date, datetime.timedelta, datetime.tzinfo, BaseException, types.CodeType),
    *(np.dtype, np.ufunc, type(threading.Lock()), type(threading.RLock())),
)
_KNOWN: Tuple[Any, ...] = (
    *(*ATOMS, *SEQUENCES, *WHOLES, *_WRAPPERS, *_BOUND, *_UNCHANGING, CACHE, dict, type, threading.local, weakref.ref),
    *(*weakref.ProxyTypes, functools.partial, types.FunctionType, types.ModuleType, types.SimpleNamespace),
)
_HEAP_TYPE = 1 << 9


def is_a(value: object, kinds: Union[type, Tuple[type, ...]]) -> bool:
    """As ``isinstance``, but it runs none of the object's code, and no proxy can mislead it."""
    return issubclass(type(value), kinds)


@functools.lru_cache(maxsize=4096)
def is_written_in_c(kind: type) -> bool:
    own = (types.WrapperDescriptorType, types.MethodDescriptorType)
    if not kind.__flags__ & _HEAP_TYPE or getattr(vars(kind).get("__new__"), "__self__", None) is kind:
        return True
    return any(isinstance(member, own) and member.__objclass__ is kind for member in vars(kind).values())


def hides_state(value: object) -> bool:
    """Whether an object may keep state in C, where nothing here can read it. Descriptors and torch's have none."""
    kind = type(value)
    if is_a(value, _KNOWN) or (hasattr(kind, "__get__") and not callable(value)):
        return False
    bases = (base for base in kind.__mro__ if base.__basicsize__ > object.__basicsize__ and is_written_in_c(base))
    return any(
        base.__module__.partition(".")[0] not in ("torch", "pybind11_builtins", "types", "typing") for base in bases
    )


def classes_of(value: object) -> Tuple[type, ...]:
    """The classes in which an attribute of an object or a class is looked up, as far as Python can change them."""
    return _python_classes(value if is_a(value, type) else type(value))


@functools.lru_cache(maxsize=4096)
def _python_classes(kind: type) -> Tuple[type, ...]:
    return tuple(base for base in kind.__mro__ if not is_written_in_c(base))


def module_of(value: object) -> str:
    """The name of a module, or of the one that defines a function, a class or an object's class."""
    if is_a(value, types.ModuleType):
        return str(vars(value).get("__name__"))
    return str(getattr(value if is_a(value, (type, types.FunctionType, CACHE)) else type(value), "__module__", None))


def is_scope(value: object) -> bool:
    """Whether ``value`` is the globals of a file."""
    return type(value) is dict and "__name__" in value and ("__builtins__" in value or "__spec__" in value)


def holders_of(value: Any) -> List[Dict[str, Any]]:
    """The dictionaries of an object's attributes. Its own comes last."""
    if is_a(value, torch.nn.Module) and vars(value):
        holders = [compat.children_of(value), *compat.tensor_slots(value)]
        return [each for each in holders if isinstance(each, dict)]  # A scripted module's are in compiled code.
    if is_a(value, threading.local):
        return [threading.local.__getattribute__(value, "__dict__")]  # type: ignore[arg-type]
    if is_a(value, (type, staticmethod, classmethod, *_BOUND)) or not type(value).__dictoffset__:
        return []
    own = object.__getattribute__(value, "__dict__")
    return [own] if isinstance(own, dict) and own is not value else []


def parts_of(value: Any) -> Iterable[object]:
    """What an object refers to other than through a slot."""
    if is_a(value, functools.partial):
        return value.func, value.args, value.keywords
    if is_a(value, _BOUND):
        owner = [] if is_a(value.__self__, types.ModuleType) else [value.__self__]
        return [*owner, value.__func__] if is_a(value, types.MethodType) else owner
    if is_a(value, (staticmethod, classmethod)):
        return [value.__func__]
    if is_a(value, weakref.ref):
        return [weakref.ref.__call__(value)]
    if is_a(value, weakref.ProxyTypes):
        with contextlib.suppress(ReferenceError):
            return [value.__getattribute__.__self__]
    if is_a(value, CACHE):
        entries = entries_of_cache(value)
        found = [*gc.get_referents(value), *(entries.values() if value.cache_info().maxsize is None else ())]
        return [each for each in found if each is not entries and each is not vars(value) and not is_a(each, type)]
    for kind in (tuple, frozenset, set, dict):
        if is_a(value, kind):
            return list(kind.__iter__(value))  # type: ignore[attr-defined]
    if is_a(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    return [each for each in gc.get_referents(value) if not is_a(each, type)] if is_a(value, _WRAPPERS) else ()


def entries_of_cache(function: object) -> Dict[object, object]:
    """The dictionary behind a ``functools.lru_cache``, which must only be read."""
    return [each for each in gc.get_referents(function) if type(each) is dict and each is not vars(function)][-1]


def is_keyed_by_tensor(container: object, ids: Container[int]) -> bool:
    """Whether a dict or set has a key that is a tensor, a weak reference to one, or one of their ``ids``."""
    keys = parts_of(container) if is_a(container, (dict, set, frozenset)) else ()
    return any(is_a(k() if is_a(k, weakref.ref) else k, Tensor) or (type(k) is int and k in ids) for k in keys)  # type: ignore[operator]


def is_param_groups(value: object) -> bool:
    """Whether ``value`` is an optimizer's ``param_groups``, or one of them."""
    first = value[0] if type(value) is list and value else value
    return type(first) is dict and "params" in first and "lr" in first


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
