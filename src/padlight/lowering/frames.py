"""Noticing which Python functions a step runs, and whose they are."""

import functools
import gc
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinFunctionType, FrameType
from typing import Callable, Iterable, Iterator, Literal, Optional, Tuple

from padlight.lowering.state import LOWERING, refuse
from padlight.utils.libraries import LIBRARIES, is_standard_file

Origin = Literal["tracer", "standard", "library", "user"]
# Gets the frame of a function that starts. What it returns is called with that function's result.
Notice = Callable[[FrameType], Optional[Callable[[object], None]]]
TraceFunction = Callable[[FrameType, str, object], object]

# These record the step, and get all that they work on from it.
_TRACER = (
    *(f"padlight.{name}." for name in ("lowering", "tracing", "runtimes", "utils", "compat")),
    *("torch._", "torch.fx.", "torch.overrides.", "torch.utils._", "torch_geometric.inspector."),
)
# By module and function. Neither they nor what they call decides what a step computes, and an import runs only once.
_BOOKKEEPING = (
    *("importlib._bootstrap", "warnings._showwarnmsg", "warnings.filterwarnings", "warnings.simplefilter"),
    *("warnings.__e", "logging.", "linecache.", "traceback.", "inspect.", "typing.", "abc.", "re._compile"),
    *("torch.autograd.function.__init__", "torch.utils.hooks.__init__"),  # They number each new subclass and hook.
)
_LOGGING_QUERIES = ("isEnabledFor", "getEffectiveLevel")
LOADS_MODULE = "_find_and_load_unlocked"  # The one function among those that is noticed.
DISPLACED = (
    "a profiler or debugger inside it calls sys.settrace, and so hides which Python state it reads",
    "Remove the breakpoint or the profiler's decorator",
)


@functools.lru_cache(maxsize=None)
def is_standard(module_name: str) -> bool:
    """Return whether a module belongs to Python's standard library."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name in sys.builtin_module_names
    return is_standard_file(file)


def is_library(module_name: Optional[str]) -> bool:
    """Return whether a module belongs to Python or to a library that padlight knows. All others count as the user's."""
    name = module_name or "__main__"
    return name.partition(".")[0] in LIBRARIES or is_standard(name)


def is_tracer(module_name: str) -> bool:
    """Return whether a module records steps. padlight's replacements do not: they are a part of the step."""
    name = f"{module_name}."
    return name.startswith(_TRACER) and not name.startswith("padlight.lowering.replacements.")


def origin_of(frame: FrameType) -> Origin:
    """Whose code a frame runs. What comes with Python is told by its file, as a user's may have the same name."""
    origin = _origin(frame.f_globals.get("__name__"), frame.f_globals.get("__file__"))
    is_called_by_tracer = origin == "standard" and frame.f_back is not None and origin_of(frame.f_back) == "tracer"
    return "tracer" if is_called_by_tracer else origin


@functools.lru_cache(maxsize=None)
def _origin(name: Optional[str], file: Optional[str]) -> Origin:
    if is_standard_file(file or ""):
        return "standard"
    if name is None or name.partition(".")[0] not in LIBRARIES:
        return "user"
    return "tracer" if is_tracer(name) else "library"


def is_called_by_user(frames: Iterable[Tuple[FrameType, int]]) -> bool:
    """Whether the first of ``frames``, from the inside out, that does not come with Python is the user's."""
    origins = (origin_of(frame) for frame, _ in frames)
    return next((origin for origin in origins if origin != "standard"), None) == "user"


def _is_bookkeeping(frame: FrameType) -> bool:
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    origin = _origin(module, frame.f_globals.get("__file__"))
    if origin in ("standard", "library"):
        return f"{module}.{function}".startswith(_BOOKKEEPING) and function not in _LOGGING_QUERIES
    return origin == "tracer" and function == "__torch_dispatch__"


class _Hook:
    """The trace function that Python calls when a function starts."""

    def __init__(self, notice: Notice) -> None:
        self.notice = notice
        self.is_paused = self.was_displaced = False

    def __call__(self, frame: FrameType, event: str, argument: object) -> Optional[TraceFunction]:
        if self.is_paused:
            if frame.f_code.co_name == LOADS_MODULE:
                self.notice(frame)
            return None
        self.is_paused = _is_bookkeeping(frame)
        on_return = self._resume if self.is_paused else self.notice(frame)
        _keep_cells(frame)
        if on_return is None:
            return None
        frame.f_trace_lines = False

        def on_event(frame: FrameType, event: str, argument: object) -> object:
            if event == "return":
                on_return(argument)
                _keep_cells(frame)
            return frame.f_trace  # Naming itself would make a cycle, which keeps the caller's tensors alive.

        return on_event

    def _resume(self, result: object) -> None:
        self.is_paused = False


def _keep_cells(frame: FrameType) -> None:
    if frame.f_code.co_freevars:
        frame.f_locals  # noqa: B018  Before 3.13, Python writes its last reading of the cells back, over any stand-in.


_HOOK: ContextVar[Optional[_Hook]] = ContextVar("padlight_hook", default=None)


def is_paused() -> bool:
    """Whether this thread is in the middle of an import, a warning or the like, inside a step."""
    return getattr(_HOOK.get(), "is_paused", False)


def is_part_of_step(frame: FrameType) -> bool:
    """Whether a running frame belongs to a step that this thread watches, and not to what records that step."""
    return _HOOK.get() is not None and not is_paused() and origin_of(frame) != "tracer"


@functools.lru_cache(maxsize=None)
def _builtin_settrace() -> Callable[..., None]:
    """Find the real ``sys.settrace``. VS Code's debugger wraps it, to complain of each call."""
    candidates = [sys.settrace] if type(sys.settrace) is BuiltinFunctionType else gc.get_objects()
    builtins = (each for each in candidates if type(each) is BuiltinFunctionType and each.__self__ is sys)
    return next((each for each in builtins if each.__name__ == "settrace"), sys.settrace)


@contextmanager
def on_each_call(notice: Optional[Notice]) -> Iterator[None]:
    """Call ``notice`` before a Python function starts. A debugger gets its place back afterwards.

    If another tool takes the hook's place meanwhile, some calls were not seen, and the block is refused.
    """
    outer, earlier, settrace = _HOOK.get(), sys.gettrace(), _builtin_settrace()
    if outer is not None and earlier is not outer:
        outer.was_displaced = True
    settrace(None)
    hook = None if notice is None else _Hook(notice)
    token = _HOOK.set(hook)
    settrace(hook)
    try:
        yield
    finally:
        last = sys.gettrace()
        settrace(None)
        _HOOK.reset(token)
        settrace(earlier)
    if hook is not None and (hook.was_displaced or last is not hook):
        if LOWERING.get() is not None:
            refuse(*DISPLACED)
        raise RuntimeError("padlight has to follow this step's Python, but {}. {}.".format(*DISPLACED))
