"""What torch demands of the values in a tensor. A trace has no values, so it reports on them in one more output."""

import math
from typing import List, Optional, Sequence, Tuple, Type, Union

import torch
from torch import Tensor

from padlight.lowering.counts import Size, tensor_of
from padlight.lowering.masks import masked
from padlight.lowering.state import Requirement, current_stack, lowering
from padlight.lowering.tensor import Padded


def require(
    holds: Tensor, error: Type[Exception], message: str, value: Optional[Tensor] = None, size: Size = 0
) -> None:
    """Have each replay raise ``error``, with the user's line, unless all real entries of ``holds`` are True.

    The graph still runs to its end, and its results are dropped. So the rule must keep a bad value from any kernel
    that would raise for it. Unlike a guard, this costs no wait for the device.

    Args:
        holds: Flags, as a ``Padded`` or as a plain tensor without padding.
        error: What stock torch raises on the CPU.
        message: A sentence without its full stop, which may name ``{value}`` and ``{size}``.
        value: What was tested, in a shape that broadcasts to the slots of ``holds``. An entry that failed is named.
        size: A size to name, which may be symbolic.
    """
    state = lowering()
    flags = masked(holds.slots, holds.dims, True) if isinstance(holds, Padded) else holds
    if state.requirements is not None and flags.numel():
        if isinstance(value, Padded):  # Slots never change, but a buffer may before the report is made.
            value = value.slots if value.origin is None else value.slots.clone()
        state.requirements.append((Requirement(error, message, current_stack()), flags, value, size))


def report() -> Tensor:
    """Return ``[3, requirements]``: 1 for each one that failed, its value and its size. It is zeros if none did."""
    state, columns = lowering(), []

    def entry(number: Union[Tensor, float]) -> Tensor:
        if isinstance(number, Tensor):
            return number.to(state.device, torch.float64)
        return state.memo(("entry", number), lambda: torch.full((), number, dtype=torch.float64, device=state.device))

    for _, flags, value, size in state.requirements or ():
        shown = 0 if value is None else torch.where(flags, -math.inf, value.detach().double()).max()
        columns.append([flags.all().to(state.device), entry(shown), entry(tensor_of(size))])
    held, values, sizes = map(torch.stack, zip(*columns))
    return torch.where(held, 0.0, torch.stack([torch.ones_like(values), values, sizes]))


def first_failure(requirements: Sequence[Requirement], report: List[List[float]]) -> Optional[Tuple[Requirement, str]]:
    """Return the first of the ``requirements`` that failed, and its message with the numbers of the ``report``."""
    for requirement, has_failed, value, size in zip(requirements, *report):
        if has_failed:
            shown = int(value) if value.is_integer() else f"{value:.8g}"
            return requirement, requirement.message.format(value=shown, size=int(size))
    return None
