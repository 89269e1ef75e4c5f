"""State that no guard can follow, such as a clock, a file or a counter written in C. A step that uses it is refused."""

import collections.abc
import contextvars
import datetime
import functools
import random
import sys
import types
from typing import Callable, NamedTuple, Optional, Tuple

import numpy as np
import torch

from padlight import compat
from padlight.lowering.frames import DISPLACED, is_library, is_part_of_step, is_paused, on_each_call
from padlight.lowering.state import LOWERING, refuse_or_pass
from padlight.tracing.python_state.objects import (
    ATOMS,
    CACHE,
    SEQUENCES,
    WHOLES,
    hides_state,
    is_a,
    is_written_in_c,
    module_of,
    parts_of,
)


class Problem(NamedTuple):
    """What a step does by using an object, with ``{}`` for that object's label, and what to do instead."""

    text: str
    remedy: str = "Do that in a hook, and keep what the step needs in an attribute"

    def of(self, label: str) -> "Problem":
        return self._replace(text=self.text.replace("{}", label))


_DRAW = Problem(
    "it draws from Python's or NumPy's random generator, and a replay would repeat the draw",
    "Draw with torch, as in torch.rand_like(x)",
)
_CLOCK = Problem("it reads the clock {}")
_FILE = Problem("it opens the file or asks the system through {}")
SEEDING = Problem("it seeds, reads or makes a random generator of torch's, which a replay would not do again")
BY_TENSOR = Problem(
    "it reads {}, which is looked up by tensor, as an optimizer's state is",
    "Read it in a hook such as on_before_optimizer_step, or keep the entries by name",
)
GRAPHS = Problem("it reads a graph from the dataset {}")
# Modules whose functions in C compute from their arguments alone. Those of any other module may do anything.
_PURE_MODULES = (
    "abc array binascii bisect blake2 builtins cmath codecs collections contextvars decimal functools hashlib heapq "
    "itertools json math numpy operator re scipy sre stat statistics string struct torch types typing unicodedata "
    "warnings weakref zlib"
)
# Harmless ones in other modules.
_PURE_FUNCTIONS = (
    "BytesIO RLock StringIO _getframe _local _path_normpath _path_splitroot_ex allocate_lock audit collect empty_cache "
    "exc_info fspath get_ident getpid getrecursionlimit getrefcount gettrace intern lock sleep timedelta"
)
_BY_NAME = {
    **dict.fromkeys(("open", "input", "fromfile"), _FILE),
    **dict.fromkeys(("settrace", "breakpoint"), Problem(*DISPLACED)),
}
_BY_MODULE = {
    **dict.fromkeys(("time", "datetime", "_datetime", "torch.cuda.streams"), _CLOCK),
    **dict.fromkeys(("posix", "nt", "io", "_io"), _FILE),
    **dict.fromkeys(("torch.random", "torch.cuda.random"), SEEDING),
    **dict.fromkeys(("torch.cuda.memory", "torch.accelerator.memory"), Problem("it reads the device's {}")),
}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def problem_of(value: object) -> Optional[Problem]:
    """Why a traced step may not use ``value``. None if all its state can be followed."""
    if is_a(value, (*ATOMS, *SEQUENCES, *WHOLES, dict, torch.Tensor, types.ModuleType)):
        return None
    if is_a(value, _GENERATORS) or (is_a(value, type) and issubclass(value, _GENERATORS)):  # type: ignore[arg-type]
        return _DRAW
    if is_a(value, contextvars.ContextVar) and value.name.startswith("padlight_"):  # type: ignore[attr-defined]
        return None
    if is_a(value, compat.SCRIPTS) or is_stream(value) or (is_a(value, CACHE) and is_library(module_of(value))):
        return None
    found = next(filter(None, map(problem_of, parts_of(value))), None)
    if found is not None or is_a(value, (types.MethodType, CACHE, staticmethod, Refusing)):
        return found
    if is_a(value, (type, types.FunctionType)) or _is_compiled_function(value):
        return _problem_of_function(value)
    if not hides_state(value):
        return None
    if is_a(value, collections.abc.Iterator):
        return Problem("it advances the iterator {}")
    return Problem(f"it uses {{}}, a {type(value).__name__} that keeps its state in compiled code")


def is_stream(value: object) -> bool:
    """Whether ``value`` is the standard output or error, where text decides nothing."""
    return any(value is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))


def _is_compiled_function(value: object) -> bool:
    kind: type = type(value)
    return callable(value) and is_written_in_c(kind) and hasattr(value, "__qualname__") and not parts_of(value)


def _problem_of_function(function: object) -> Optional[Problem]:
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    module = str(getattr(function, "__module__", None) or getattr(owner, "__module__", None) or "builtins")
    name = function.__name__  # type: ignore[attr-defined]
    if name in _PURE_FUNCTIONS.split():
        return None
    if module.startswith("numpy.random"):
        return _DRAW
    if module.startswith("torch."):
        return _BY_MODULE.get(module)
    if is_a(function, type):
        is_compiled = is_written_in_c(function) and not issubclass(function, (BaseException, tuple))  # type: ignore[arg-type]
        if not is_compiled or (module == "datetime" and not issubclass(function, datetime.date)):  # type: ignore[arg-type]
            return None
    elif is_a(function, types.FunctionType):
        return None
    if module.lstrip("_").partition(".")[0] in _PURE_MODULES.split() and name not in _BY_NAME:
        return None
    unknown = Problem("it calls {}, which is compiled code that may read or change anything")
    return _BY_NAME.get(name) or _BY_MODULE.get(module) or unknown


class Refusing:
    """Stands in for an object that the step must not use. For other threads, it is that object."""

    __slots__ = ("_is_shared", "_problem", "_value")

    def __getattribute__(self, name: str) -> object:
        value = object.__getattribute__(self, "_value")
        if name not in ("__class__", "__name__", "__qualname__", "__module__", "__doc__"):
            _refuse_in_step(self)
        return getattr(value, name)


def _refuse_in_step(stand_in: Refusing) -> None:
    problem, is_shared = (object.__getattribute__(stand_in, name) for name in ("_problem", "_is_shared"))
    caller = sys._getframe(2)
    while caller.f_code.co_name == "by_name" and caller.f_back:  # The stand-in for `getattr`.
        caller = caller.f_back
    if LOWERING.get() is not None and (is_part_of_step(caller) if is_shared else not is_paused()):
        with on_each_call(None):
            refuse_or_pass(*problem)


_HARMLESS = ("__hash__", "__eq__", "__ne__", "__instancecheck__", "__subclasscheck__")
_NOT_FORWARDED = (
    *("__new__", "__init__", "__del__", "__class__", "__getattribute__", "__getattr__", "__init_subclass__"),
    *("__subclasshook__", "__class_getitem__", "__get__", "__set_name__", "__prepare__"),
)


def _forwarding(name: str, is_harmless: bool) -> Callable[..., object]:
    def method(self: Refusing, *args: object, **kwargs: object) -> object:
        if not is_harmless:
            _refuse_in_step(self)
        value = object.__getattribute__(self, "_value")
        return getattr(type(value), name)(value, *args, **kwargs)

    return method


@functools.lru_cache(maxsize=None)
def _refusing_class(kind: type, harmless: Tuple[str, ...]) -> type:
    """Make a ``Refusing`` with the special methods of ``kind``, which Python looks up on the class."""
    names = {name for base in kind.__mro__ for name, member in vars(base).items() if callable(member)}
    special = (name for name in names if name.startswith("__") and name not in _NOT_FORWARDED)
    return type(kind.__name__, (Refusing,), {name: _forwarding(name, name in harmless) for name in special})


def refusing(value: object, label: str, problem: Problem, is_shared: bool) -> Refusing:
    """Make a stand-in that refuses the step's use of ``value``. If it ``is_shared``, the tracer may still use it."""
    kind: type = type(value)
    stand_in: Refusing = object.__new__(_refusing_class(kind, _HARMLESS + ("__len__",) * (problem is GRAPHS)))
    for name, given in (("_value", value), ("_is_shared", is_shared), ("_problem", problem.of(label))):
        object.__setattr__(stand_in, name, given)
    return stand_in
