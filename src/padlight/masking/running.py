"""The batch of the step that is running, for code that is not handed it."""

from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple, Optional

import torch
from torch import Tensor

from padlight.batching.gather import Padding, padding_of


@dataclass
class Running:
    model: torch.nn.Module
    batch: Any
    padding: Optional[Padding]  # None unless the batch has padding rows.


_RUNNING: ContextVar[Optional[Running]] = ContextVar("padlight_running", default=None)


def current() -> Optional[Running]:
    return _RUNNING.get()


@contextmanager
def running(model: torch.nn.Module, batch: Any) -> Iterator[Running]:
    padding = padding_of(batch)
    state = Running(model, batch, padding if padding and padding.present else None)
    token = _RUNNING.set(state)
    try:
        yield state
    finally:
        _RUNNING.reset(token)


def level_mask(batch: Any, level: str) -> Optional[Tensor]:
    """Which rows of ``level`` are real. None for a batch that padlight did not make, whose rows all are."""
    return batch[f"{level}_mask"] if padding_of(batch) else None


class Rows(NamedTuple):
    """A tensor along one of the batch's axes."""

    values: Tensor
    mask: Tensor
    level: str


def expand_rows(mask: Tensor, like: Tensor) -> Tensor:
    """A row mask with trailing dimensions added, so that it broadcasts along the rows of ``like``."""
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))


def reset_padding(rows: Tensor, real: Tensor, dim: int = 0) -> Tensor:
    """``rows`` with copies of the first for padding, which is like data and cannot grow from layer to layer.

    The copies are detached, or the gradient of a sum over all rows, as for forces, would reach real rows.
    """
    real = real.view(-1, *[1] * (rows.dim() - dim % rows.dim() - 1))
    return torch.where(real, rows, rows.detach().narrow(dim, 0, 1))


def describe(model: torch.nn.Module, module: torch.nn.Module) -> str:
    name = next((name for name, candidate in model.named_modules() if candidate is module), "")
    return f"{name!r} ({type(module).__name__})" if name else type(module).__name__
