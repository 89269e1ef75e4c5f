"""Which module and which line of the user's code to name in a refusal, and what to advise."""

import inspect
import os
import re
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Iterable, List, Optional, Sequence, Tuple

import numpy as np
import torch
import torch_geometric

from padlight import compat
from padlight.lowering.frames import is_standard_file
from padlight.lowering.state import NoRuleError
from padlight.masking.running import describe

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = torch.__path__[0] + os.sep
LIBRARIES = (_TORCH, torch_geometric.__path__[0] + os.sep, np.__path__[0] + os.sep, OURS)
_LAYERS = os.path.join(torch_geometric.__path__[0], "nn")
_STEP_RUNNERS = ("record_step", "record_eagerly")

# By the name of a helper that the user's code calls.
_REMEDIES = {
    "batched_negative_sampling": "Draw negative edges in a dataset transform, or with PaddedLinkDataModule",
    "to_data_list": "Work on the whole batch, with its batch vector",
}
_IN_USER_CODE = "Replace `if tensor` and the like with torch.where"
_IN_STOCK_CODE = "Pass the layer its sizes, such as dim_size or max_num_elements, if it takes them, or use another"
_IN_A_LIBRARY = ". If you cannot edit it, override its method in a subclass, or assign its module a function of yours"
# PyG writes each layer's `propagate` into a temporary file.
_GENERATED = re.compile(r"_(propagate|edge_updater)_\w+\.py$")


@dataclass(frozen=True)
class Finding:
    """One fault. ``module`` is a name and a class, and ``line`` has a row for each of the user's line and PyG's."""

    problem: str
    module: Optional[str] = None
    line: Optional[str] = None
    remedy: str = ""

    def __str__(self) -> str:
        place = (f" in {self.module}" if self.module else "") + (f", at\n{self.line}\n" if self.line else ". ")
        return f"{self.problem}{place}{self.remedy}".strip()


def user_location(stack: Optional[Sequence[traceback.FrameSummary]] = None) -> str:
    """Format the innermost line of the user's step in ``stack``, which defaults to the current one.

    If the fault lies below it in one of PyG's layers, that line follows.
    """
    frames = list(filter(_is_written, stack or traceback.extract_stack()))
    starts = [i for i, frame in enumerate(frames) if frame.name in _STEP_RUNNERS and frame.filename.startswith(OURS)]
    frames = frames[max(starts, default=0) :]
    user = [i for i, frame in enumerate(frames) if not frame.filename.startswith(LIBRARIES)]
    below = [frame for frame in frames[max(user, default=0) :] if frame.filename.startswith(_LAYERS)]
    named: List[traceback.FrameSummary] = [frames[i] for i in user[-1:]] + below[-1:]
    return "\n".join(f"  {frame.filename}:{frame.lineno}: {frame.line}" for frame in named) or "  a Target or its loss"


def _is_written(frame: traceback.FrameSummary) -> bool:
    """Return whether a person wrote the frame's code: in a file, at a prompt or in a notebook."""
    name = frame.filename
    is_typed = name.startswith(("<stdin", "<python-input", "<ipython")) or "ipykernel" in name
    return is_typed or (os.path.exists(name) and not is_standard_file(name) and not _GENERATED.search(name))


def is_stock(line: Optional[str]) -> bool:
    """Whether what ``user_location`` named lies in one of PyG's layers."""
    return _LAYERS in (line or "")


def locate(model: torch.nn.Module, frames: Iterable[Tuple[FrameType, int]]) -> Tuple[torch.nn.Module, str]:
    """The innermost of the model's modules among ``frames``, which run from the outside in, and the line to name."""
    frames, own = list(frames), set(map(id, model.modules()))
    owners = [frame.f_locals.get("self", frame.f_locals.get("layer")) for frame, _ in frames]
    module: Any = next((owner for owner in reversed(owners) if id(owner) in own), model)
    return module, user_location(traceback.StackSummary.extract(iter(frames)))


def finding_of(model: torch.nn.Module, error: BaseException, problem: str, remedy: str) -> Finding:
    module, line = locate(model, traceback.walk_tb(error.__traceback__))
    return Finding(problem, describe(model, module), line, remedy)


def not_static(model: torch.nn.Module, error: BaseException) -> Finding:
    """Describe an ``error`` that the traced step raised and the eager one does not, with its line and a remedy."""
    frames = getattr(error, "frames", None) or list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, NoRuleError):
        problem, remedy = error.problem, error.remedy
    elif compat.needs_values(error):
        problem, remedy = f"{compat.needs_values(error)} needs the values of a tensor", _IN_USER_CODE
    else:
        problem = f"on symbolic sizes it raises {type(error).__name__} ({str(error).partition(chr(10))[0]})"
        remedy = "Write that line with other operators"
    module, line = locate(model, frames)
    known = (_REMEDIES[frame.f_code.co_name] for frame, _ in frames if frame.f_code.co_name in _REMEDIES)
    remedy = next(known, _IN_STOCK_CODE if is_stock(line) else remedy)
    if "-packages" in line and not is_stock(line):
        remedy += _IN_A_LIBRARY
    remedy += "; or leave the strategy unset, to run eagerly on a CPU or GPU."
    return Finding(f"The step is not static: {problem},", describe(model, module), line, remedy)


def definition_of(function: Callable[..., object]) -> str:
    code = inspect.unwrap(function).__code__
    return f"  {code.co_filename}:{code.co_firstlineno}: {function.__qualname__}"
