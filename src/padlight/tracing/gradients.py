"""The backward pass of a trace. Autograd makes it, so no derivative is written here."""

from typing import Any, Dict, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.frames import on_each_call
from padlight.tracing.fx_queries import is_random
from padlight.tracing.trees import TraceError


def gradients_of(seeded: Sequence[Tuple[Tensor, Optional[Tensor]]], wanted: Sequence[Tensor]) -> Dict[int, Tensor]:
    """Return the gradients of ``wanted`` by position, given pairs of an output and its gradient.

    A tensor that no output depends on has no entry. Autograd runs only the operators that lead to ``wanted``, so
    whatever else is frozen costs nothing.
    """
    if not seeded or not wanted:
        return {}
    outputs, seeds = zip(*seeded)
    with _RefusingDraws():
        gradients = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
    return {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}


class _RefusingDraws(compat.OperatorMode):
    """Checkpointing rewinds the generator to get the same dropout mask again, and a trace does not record that."""

    def __torch_dispatch__(
        self, func: compat.Operator, types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        if is_random(func, args, kwargs or {}):
            raise TraceError(
                f"The backward pass draws random numbers ({func}), as torch.utils.checkpoint does around dropout. A "
                "replay would draw other ones than in the forward pass. Move dropout out of the checkpointed part."
            )
        with on_each_call(None):
            return func(*args, **(kwargs or {}))
