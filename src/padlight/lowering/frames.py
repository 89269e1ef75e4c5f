"""Noticing which Python functions a step runs, and whose they are."""

import functools
import os
import sys
import sysconfig
from contextlib import contextmanager
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, Optional, Tuple

_LIBRARIES = (
    "torch",
    "torch_geometric",
    "lightning",
    "lightning_utilities",
    "torchmetrics",
    "numpy",
    "padlight",
    "poptorch",
)
_STANDARD = sysconfig.get_paths()["stdlib"] + os.sep


@functools.lru_cache(maxsize=None)
def is_standard(module_name: str) -> bool:
    """Return whether a module belongs to Python's standard library."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name in sys.builtin_module_names
    return is_standard_file(file)


def is_standard_file(path: str) -> bool:
    return path.startswith(_STANDARD) and "-packages" not in path


def is_library(module_name: Optional[str]) -> bool:
    """Return whether a module belongs to Python or to a library that padlight knows. All others count as the user's."""
    name = module_name or "__main__"
    return name.partition(".")[0] in _LIBRARIES or is_standard(name)


def is_called_by_user(frames: Iterable[Tuple[FrameType, int]]) -> bool:
    """Whether the first of ``frames``, from the inside out, that does not come with Python is the user's."""
    modules = (frame.f_globals.get("__name__") or "__main__" for frame, _ in frames)
    return not is_library(next((name for name in modules if not is_standard(name)), "padlight"))


@contextmanager
def on_each_call(notice: Optional[Callable[[FrameType], Any]]) -> Iterator[None]:
    """Call ``notice`` before a Python function starts. A debugger gets its place back afterwards.

    An import runs once in any case, so it is no part of the step.
    """
    is_importing = False

    def before(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal is_importing
        assert notice is not None
        if is_importing:
            return None
        if frame.f_globals.get("__name__") == "importlib._bootstrap":
            is_importing = True
            return until_imported
        notice(frame)
        if frame.f_code.co_freevars:
            frame.f_locals  # noqa: B018  Python 3.8 writes its last reading of the cells back, over any stand-in.
        return None

    def until_imported(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal is_importing
        is_importing = event != "return"
        return until_imported

    earlier = sys.gettrace()
    sys.settrace(None if notice is None else before)
    try:
        yield
    finally:
        sys.settrace(earlier)
