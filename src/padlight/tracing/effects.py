"""Calls that belong on the host, such as logging and metrics: recorded in a traced step, made after each replay."""

import functools
import logging
import operator
import sys
import traceback
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, NoReturn, Optional, Tuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from padlight import compat
from padlight.batching.schema.trees import map_leaves, tensors_in
from padlight.compat import patches
from padlight.lowering.counts import shadow_in_caller
from padlight.lowering.frames import is_library, origin_of
from padlight.lowering.state import LOWERING, current_frames, lowering, refuse, refuse_later
from padlight.lowering.tensor import Padded
from padlight.lowering.texts import stand_in
from padlight.masking.metrics import widen_integers
from padlight.tracing.trees import TraceError
from padlight.utils.patching import assigned

_LOG_METHODS = ("log", "log_dict")
_METRIC_METHODS = ("update", "forward", "compute", "reset")
_METRIC_SUMMARIES = ("metric_state", "update_count", "update_called")
_LOGGED_VALUES = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
_LOGGER_METHODS = ("debug", "info", "warning", "error", "critical", "log")
_TOO_EARLY = (
    "Python needs a value that the host gets only after the step, such as a metric's or that of tolist()",
    "Log it, return it or keep it as it is, and go on with it in a hook",
)
_DEEPEST = 32


class Effect(NamedTuple):
    """A call that the step made, and that the host makes again after each replay."""

    call: Callable[..., Any]
    args: Tuple[Any, ...]
    kwargs: Dict[str, Any]


class InTraceOnly(functools.partial):
    """A call that is an effect of a traced step, and none of an eager one, which makes it at once, as ``tolist``."""


class Pending:
    """The result of a recorded call. What is computed from it is recorded too, as it has no value yet."""

    __array_ufunc__ = None

    def __init__(self, index: int, is_in_trace_only: bool) -> None:
        self._index = index
        self._is_in_trace_only = is_in_trace_only
        self._depth = 0  # How many subscripts have led to it.

    def __repr__(self) -> str:
        return stand_in(lambda: self, str, f"<result {self._index}>")

    def deferred(self, call: Callable[..., Any], *args: object, **kwargs: object) -> object:
        return _derived(call, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.deferred(getattr, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.deferred(call_method, "__call__", *args, **kwargs)

    def __getitem__(self, key: object) -> object:
        item = self.deferred(operator.getitem, key)
        if isinstance(item, Pending):
            item._depth = self._depth + 1
        return item

    def __float__(self) -> NoReturn:
        shadow_in_caller("float")
        self.refuse()

    def __int__(self) -> NoReturn:
        shadow_in_caller("int")
        self.refuse()

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        if LOWERING.get() is None:
            raise TraceError(". ".join(_TOO_EARLY) + ".")
        refuse(*_TOO_EARLY)

    def refuse_as_loss(self) -> NoReturn:
        refuse(*_TOO_EARLY, lowering().deferrals[self._index])

    def __len__(self) -> int:
        """Return 1, and refuse at the end of the run, unless the result only extended a list, which needs no length."""
        # Torch's C++ would search it as a nested list until the stack overflows.
        if LOWERING.get() is None or self._depth > _DEEPEST:
            self.refuse()
        refuse_later(*_TOO_EARLY)
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter([self] * len(self))

    def __format__(self, spec: str) -> str:
        return stand_in(lambda: self, lambda value: format(value, spec), f"<result {self._index}>")

    __bool__ = __index__ = __array__ = __contains__ = refuse
    __hash__ = object.__hash__


def _deferring(call: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: _derived(call, *others, self) if reflected else _derived(call, self, *others)


def _derived(call: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Record a ``call`` whose arguments include the ``Pending`` results of other calls."""
    is_in_trace_only = all(each._is_in_trace_only for each in args if isinstance(each, Pending))
    return on_host(InTraceOnly(call) if is_in_trace_only else call, *args, **kwargs)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow"):
    setattr(Pending, f"__r{_name}__", _deferring(getattr(operator, _name), reflected=True))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Pending, f"__{_name}__", _deferring(getattr(operator, _name)))

_EFFECTS: ContextVar[Optional[List[Effect]]] = ContextVar("padlight_effects", default=None)
# None while a metric computes its value inside the step.
_MAY_DEFER: ContextVar[Optional[Callable[[], bool]]] = ContextVar("padlight_may_defer", default=None)


def is_recording() -> bool:
    return _EFFECTS.get() is not None


def on_host(call: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Make a call now, or, while a step is recorded, have it made after each replay and return a ``Pending``."""
    effects = _EFFECTS.get()
    if effects is None:
        return call(*args, **kwargs)
    args, kwargs = map_leaves(_snapshot, (args, kwargs))
    effects.append(Effect(call, args, kwargs))
    if LOWERING.get() is not None:
        lowering().deferrals[len(effects) - 1] = current_frames()
    return Pending(len(effects) - 1, isinstance(call, InTraceOnly))


def _snapshot(leaf: object) -> object:
    """Copy a tensor that goes to the host, since the step may go on to change it in place."""
    if isinstance(leaf, Padded):
        return leaf.snapshot()
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


@contextmanager
def recording(model: torch.nn.Module, may_defer: Callable[[], bool] = lambda: True) -> Iterator[List[Effect]]:
    """Collect the ``on_host`` calls, all that is logged and all calls to metrics, instead of making them.

    ``may_defer`` is asked whether the value of a metric that could be a loss may wait for the host.
    """
    effects: List[Effect] = []
    with ExitStack() as stack:
        stack.enter_context(assigned(_EFFECTS, effects))
        stack.enter_context(assigned(_MAY_DEFER, may_defer))
        for metric_class in (Metric, MetricCollection):
            stack.enter_context(patches.METRIC_CALLS.attribute(metric_class, "__getattribute__", _deferring_metric))
        for kind in set(map(type, model.modules())):
            for name in (*_LOG_METHODS, "print") if all(hasattr(kind, name) for name in _LOG_METHODS) else ():
                stack.enter_context(patches.MODULE_LOGS.attribute(kind, name, functools.partial(_deferring_log, name)))
        for kind in set(map(type, vars(model).values())):
            for name in _LOGGED_VALUES if all(hasattr(kind, name) for name in _LOGGED_VALUES) else ():
                stack.enter_context(patches.LOGGED_VALUES.attribute(kind, name, _deferring_after_log))
        for name in _LOGGER_METHODS:
            stack.enter_context(patches.LOGGER_CALLS.attribute(logging.Logger, name, _deferring_message))
        yield effects


def _deferring_metric(stock: Callable[..., Any]) -> Callable[..., Any]:
    def look_up(metric: torch.nn.Module, name: str) -> object:
        value = stock(metric, name)
        if name in _METRIC_METHODS and is_recording():
            call = functools.partial(on_host, call_metric, metric, name)
            return functools.partial(_forward, metric, call) if name == "forward" else call
        if _MAY_DEFER.get() and (name in _METRIC_SUMMARIES or name in compat.state_names(stock(metric, "__dict__"))):
            called = (effect.args[0] for effect in _EFFECTS.get() or () if effect.call is call_metric)
            callers = (origin_of(frame) for frame, _ in traceback.walk_stack(sys._getframe(1)))
            # The metric's own `__hash__` reads its states too.
            is_by_user = next((each for each in callers if each != "tracer"), None) == "user"
            if is_by_user and any(metric is part for each in called for part in each.modules()):
                return on_host(getattr, metric, name)  # The call that changes it has not been made yet.
        return value

    return look_up


def _forward(metric: torch.nn.Module, on_the_host: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """The host updates the metric in any case. The step computes the batch's value too, if its loss needs that."""
    pending, may_defer = on_the_host(*args, **kwargs), _MAY_DEFER.get()
    if may_defer is None or not isinstance(metric, Metric) or type(metric).forward is not Metric.forward:
        return pending
    has_gradient = not torch.is_grad_enabled() or any(x.requires_grad for x in tensors_in((args, kwargs)))
    is_shared = metric.dist_sync_on_step and metric.distributed_available_fn()
    if metric.is_differentiable is False or is_shared or not has_gradient or may_defer():
        return pending
    with assigned(_MAY_DEFER, None):
        return compat.batch_value(metric, *args, **kwargs)


def _deferring_log(name: str, stock: Callable[..., None]) -> Callable[..., None]:
    def log(module: torch.nn.Module, /, *args: object, **kwargs: object) -> None:
        if is_recording():
            on_host(call_method, module, name, *args, **kwargs)
        else:
            stock(module, *args, **kwargs)

    return log


def _deferring_after_log(stock: property) -> property:
    def read(trainer: object) -> object:
        is_outdated = any(map(is_log, _EFFECTS.get() or ()))
        return on_host(stock.__get__, trainer) if is_outdated else stock.__get__(trainer)

    return property(read)


def _deferring_message(stock: Callable[..., None]) -> Callable[..., None]:
    def emit(logger: logging.Logger, /, *args: object, **kwargs: Any) -> None:
        if is_recording() and not is_library(logger.name):
            on_host(functools.partial(stock, logger), *args, **kwargs)
        else:
            # The record is to name the caller's line, and not this one.
            stock(logger, *args, **{**kwargs, "stacklevel": kwargs.get("stacklevel", 1) + 1})

    return emit


def read_clock(clock: Callable[[], float]) -> object:
    """The host reads it after the replay, which is right for a timestamp, but not for the time between two."""
    if LOWERING.get() is not None and any(each.call is _now for each in _EFFECTS.get() or ()):
        refuse("it reads the clock twice", "Measure the time in hooks around the step")
    return on_host(_now, clock)


def _now(clock: Callable[[], float]) -> float:
    return clock()


def call_method(owner: object, name: str, /, *args: object, **kwargs: object) -> object:
    return getattr(owner, name)(*args, **kwargs)


def call_metric(metric: torch.nn.Module, name: str, /, *args: object, **kwargs: object) -> object:
    return call_method(metric, name, *map_leaves(widen_integers, args), **map_leaves(widen_integers, kwargs))


def is_log(effect: Effect) -> bool:
    return effect.call is call_method and effect.args[1] in _LOG_METHODS
