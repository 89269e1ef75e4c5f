"""Which line of the user's code to name in a refusal."""

import inspect
import os
import traceback
from typing import Any, List, Optional, Sequence

import torch
import torch_geometric

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(path + os.sep for path in (*torch.__path__, *torch_geometric.__path__, _OURS))
_LAYERS = os.path.join(torch_geometric.__path__[0], "nn")


def blame(stack: Optional[Sequence[traceback.FrameSummary]] = None) -> str:
    """The innermost line of the user's step, and the PyG layer's if the fault lies below it. By default, of now."""
    frames = [frame for frame in stack or traceback.extract_stack() if os.path.exists(frame.filename)]
    starts = [i for i, frame in enumerate(frames) if frame.name == "record_step" and frame.filename.startswith(_OURS)]
    frames = frames[max(starts, default=0) :]
    user = [i for i, frame in enumerate(frames) if not frame.filename.startswith(_LIBRARIES)]
    below = [frame for frame in frames[max(user, default=0) :] if frame.filename.startswith(_LAYERS)]
    named: List[traceback.FrameSummary] = [frames[i] for i in user[-1:]] + below[-1:]
    return "\n".join(f"  {frame.filename}:{frame.lineno}: {frame.line}" for frame in named) or "  a Target or its loss"


def definition_of(function: Any) -> str:
    code = inspect.unwrap(function).__code__
    return f"  {code.co_filename}:{code.co_firstlineno}: {function.__qualname__}"
