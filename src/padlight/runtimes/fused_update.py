"""An optimizer's step on a CPU as one kernel. By default, torch calls about ten for each parameter."""

from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Callable, Iterator, List, Mapping, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from padlight import compat

Result = TypeVar("Result")

_kind_of = attrgetter("dtype", "is_cpu")


@contextmanager
def fusing(optimizer: Optimizer, closure: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """A closure after which the step is fused, if it can be. Neither ``closure`` nor later code sees a change."""

    def then_fused() -> Result:
        result = closure()
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and compat.FUSES_ON_CPU:
            restoring.enter_context(compat.fusing_groups(optimizer, _may_fuse))
        return result

    with ExitStack() as restoring:
        yield then_fused


def _may_fuse(group: Mapping[str, object], weights: List[Tensor], *others: List[Tensor]) -> bool:
    is_default = group["fused"] is group["foreach"] is None
    if not (is_default or group["fused"]) or group["differentiable"] or group["capturable"]:
        return False
    # The kernel reads a weight, its gradient and its moments alike, without looking at their strides.
    are_dense = all(map(Tensor.is_contiguous, chain(weights, *others)))
    return are_dense and set(map(_kind_of, weights)) == {(torch.float32, True)}
