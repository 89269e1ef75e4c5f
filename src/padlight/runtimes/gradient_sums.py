"""The gradients of an update that spans several batches, in one buffer that processes add up with one collective."""

import itertools
from collections import defaultdict
from typing import Dict, Hashable, List, Sequence, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.runtimes.captures import Fixed

_ALIGNMENT = 16  # In entries. Kernels on many tensors are slower for those that start elsewhere.
_LARGEST_RIDER = 1 << 16


class GradientSums:
    """Sums of the gradients of ``parameters``, with a count of the batches that gave each one.

    The first process's ``buffers`` ride along, as the others add zeros to them. One of another dtype travels as its
    bytes, which any float holds exactly.

    Attributes:
        overwrites: Whether the next batch is the first of its update.
        has_share: Whether that batch counts. A mean over no rows may be NaN, which a factor of zero would not remove.
        left_behind: The buffers that are too large to ride along, or are not contiguous.
    """

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], is_first_process: bool) -> None:
        self.parameters = parameters
        self.is_first_process = is_first_process
        self.key = self.key_of(parameters, buffers)
        self.overwrites = self.has_share = True
        self.left_behind = [each for each in buffers if each.numel() > _LARGEST_RIDER or not each.is_contiguous()]
        first, behind = parameters[0], set(map(id, self.left_behind))
        riders = [each.detach().view(-1) for each in buffers if id(each) not in behind and each.numel()]
        as_they_are = [each for each in riders if each.dtype == first.dtype]
        as_bytes = [each.view(torch.uint8) for each in riders if each.dtype != first.dtype]
        others = [first.new_empty(size) for size in (len(parameters), *map(len, as_they_are + as_bytes))]
        self.flats, views = _flat_like([*parameters, *others])
        self.counts, *seats = views[len(parameters) :]
        self.sums = dict(zip(map(id, parameters), views))
        self.count_of = dict(zip(map(id, parameters), self.counts.unbind()))
        self.riders = [(as_they_are, seats[: len(as_they_are)]), (as_bytes, seats[len(as_they_are) :])]

    @staticmethod
    def key_of(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> List[Hashable]:
        """Equal for all arguments that one instance serves."""
        weights = [(id(each), each.shape, each.stride(), each.dtype) for each in parameters]
        return [*weights, *((each.data_ptr(), each.shape) for each in buffers)]

    @torch.no_grad()
    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Add one batch's gradients. A CUDA graph can hold this."""
        for flat in self.flats if self.overwrites else ():
            flat.zero_()
        known = [(id(each), gradient) for each, gradient in zip(parameters, gradients) if id(each) in self.sums]
        if known:
            compat.foreach("add_")([self.count_of[key] for key, _ in known], 1)
        if known and self.has_share:
            compat.foreach("add_")([self.sums[key] for key, _ in known], [gradient for _, gradient in known])
        for buffers, seats in self.riders if self.is_first_process else ():
            compat.copy_all(seats, buffers)

    def prepare(self) -> Hashable:
        return self.overwrites, self.has_share

    def fixed(self) -> Fixed:
        return {"the set of parameters and buffers": [self]}

    def add_up_over_processes(self) -> List[Tensor]:
        """Return the parameters that have a gradient in some process. Only one that lacks a gradient waits for that."""
        for flat in self.flats:
            torch.distributed.all_reduce(flat)
        if all(each.grad is not None for each in self.parameters):
            return list(self.parameters)
        return list(itertools.compress(self.parameters, self.counts.tolist()))

    @torch.no_grad()
    def unload_buffers(self) -> None:
        """Give this process the buffers of the first. A CUDA graph can hold this."""
        for buffers, seats in () if self.is_first_process else self.riders:
            compat.copy_all(buffers, seats)


def _flat_like(tensors: Sequence[Tensor]) -> Tuple[List[Tensor], List[Tensor]]:
    """A vector for each dtype, and views of those with the layouts of ``tensors``, as fused optimizers need them."""
    sizes: Dict[torch.dtype, int] = defaultdict(int)
    starts = []
    for each in tensors:
        starts.append(sizes[each.dtype])
        sizes[each.dtype] += each.numel() + -each.numel() % _ALIGNMENT
    flats = {dtype: torch.zeros(size, dtype=dtype, device=tensors[0].device) for dtype, size in sizes.items()}
    strides = (torch.empty_like(each, device="meta").stride() for each in tensors)
    views = [flats[x.dtype].as_strided(x.shape, stride, start) for x, stride, start in zip(tensors, strides, starts)]
    return list(flats.values()), views
