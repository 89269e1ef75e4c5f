"""What torch and NumPy spell differently. On a CPU, the sampler's many small calls take NumPy half the time.

Where the sampler says ``Tensor``, it takes an array too, and returns what it was given.
"""

from types import ModuleType
from typing import Callable, Sequence, cast

import numpy as np
import torch
from torch import Tensor

from padlight.batching.schema.trees import tensors_in


def quickest(values: Tensor) -> Tensor:
    """A CPU's tensor as an array on the same memory."""
    return cast(Tensor, values.numpy()) if values.is_cpu else values


def as_tensor(values: Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def on_tensors(function: Callable[..., Tensor], *given: object) -> Tensor:
    """Call a ``function`` that needs torch. The result is an array if the first argument is."""
    found = function(*[torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in given])
    return found if isinstance(given[0], Tensor) else quickest(found)


def bytes_in(tree: object) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(tree))


def library(values: Tensor) -> ModuleType:
    return torch if isinstance(values, Tensor) else np


def at(values: Tensor, places: Tensor) -> Tensor:
    """``values[places]``, which takes torch several times as long on a CPU. The result is an array if ``places`` is."""
    if isinstance(places, Tensor):
        return values.index_select(0, places)
    return (values.numpy() if isinstance(values, Tensor) else values).take(places)


def where(flags: Tensor) -> Tensor:
    """The positions that are True."""
    return flags.nonzero()[:, 0] if isinstance(flags, Tensor) else flags.nonzero()[0]


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else library(parts[0]).concatenate(parts)


def count_up(start: int, stop: int, like: Tensor) -> Tensor:
    if isinstance(like, Tensor):
        return torch.arange(start, stop, dtype=like.dtype, device=like.device)
    return np.arange(start, stop, dtype=like.dtype)


def converted(values: Tensor, dtype: str) -> Tensor:
    return values.to(getattr(torch, dtype)) if isinstance(values, Tensor) else values.astype(dtype, copy=False)


def owners(counts: Tensor) -> Tensor:
    """Each position, as often as its count says."""
    if isinstance(counts, Tensor):
        return torch.repeat_interleave(counts)
    return count_up(0, len(counts), counts).repeat(counts)


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the host, so that every device gets the same samples."""
    # Single precision has too few values to treat a hub's edges alike.
    drawn = torch.rand(like.shape, generator=generator, dtype=torch.float64)
    return drawn.to(like.device) if isinstance(like, Tensor) else drawn.numpy()
