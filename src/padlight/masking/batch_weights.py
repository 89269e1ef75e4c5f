"""How much one batch counts in an update that spans several, by accumulation or over devices."""

import itertools
from contextlib import nullcontext
from typing import Any, ContextManager, Sequence, Union

import torch
from torch import Tensor

from padlight.masking.losses import dividing, mean_of


class BatchWeights:
    """The factors with which the gradients of an update's batches add up to that of one batch of all graphs.

    Every runtime applies them alike: it runs the step under ``dividing()``, and differentiates ``objective(loss)``.

    Attributes:
        vector: ``[1 + num_targets]``, the numbers packed into one input of a traced graph.
    """

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    @classmethod
    def of(cls, loss_share: float = 1.0, target_divisors: Sequence[float] = ()) -> "BatchWeights":
        return cls(torch.tensor([loss_share, *target_divisors], dtype=torch.float64, device="cpu"))

    @property
    def loss_share(self) -> Tensor:
        """The factor of this batch's loss. The shares of an update add up to 1."""
        return self.vector[0]

    @property
    def target_divisors(self) -> Tensor:
        """What each target's summed loss is divided by, in place of the batch's own count of labels."""
        return self.vector[1:]

    def scaled(self, factor: Union[Tensor, float]) -> "BatchWeights":
        """The same weights with ``loss_share`` multiplied by ``factor``, such as a loss scale."""
        return BatchWeights(torch.cat([self.vector[:1] * factor, self.target_divisors]))

    def to(self, *args: Any, **kwargs: Any) -> "BatchWeights":
        return BatchWeights(self.vector.to(*args, **kwargs))

    def objective(self, loss: Tensor) -> Tensor:
        return loss.to(self.vector.dtype) * self.loss_share

    def dividing(self, returns_parts: bool = False) -> ContextManager[None]:
        """Give the targets' losses, in turn, the gradients that ``target_divisors`` lead to.

        A loss keeps the value of its batch's own mean, which the step may log. With ``returns_parts`` it does not, so
        that the objectives add up to the loss of the whole update.
        """
        if len(self.vector) == 1:
            return nullcontext()
        positions = itertools.cycle(range(1, len(self.vector)))

        def divide(total: Tensor, divisor: Tensor) -> Tensor:
            part = total / self.vector[next(positions)].to(total.dtype)
            return part if returns_parts else with_gradient_of(part, mean_of(total, divisor))

        return dividing(divide)


def with_gradient_of(differentiated: Tensor, value: Tensor) -> Tensor:
    """A tensor that equals ``value``, and whose gradient is that of ``differentiated``."""
    return value.detach() + (differentiated - differentiated.detach()).to(value.dtype)
