"""Many small tensors as few buffers, since starting a copy on a GPU costs more than making a small one."""

import math
from typing import Dict, Hashable, List, Sequence, Tuple

import torch
from torch import Tensor

from padlight import compat

_ALIGNMENT = 16  # In bytes. Inductor's kernels copy an input that starts elsewhere.


def as_byte_rows(stacked: Sequence[Tensor]) -> Tensor:
    """``[steps, bytes]``, from tensors of any dtypes that are each ``[steps, *]``."""
    parts = [each.reshape(len(each), math.prod(each.shape[1:])).view(torch.uint8) for each in stacked]
    gap = parts[0].new_zeros(len(parts[0]), _ALIGNMENT)
    return torch.cat([each for part in parts for each in (part, gap[:, : -part.size(1) % _ALIGNMENT])], 1)


def from_byte_row(row: Tensor, like: Sequence[Tuple[torch.Size, torch.dtype]]) -> List[Tensor]:
    """Views of one step's tensors, which have these shapes and dtypes."""
    tensors, start = [], 0
    for shape, dtype in like:
        size = shape.numel() * torch.empty(0, dtype=dtype).element_size()
        tensors.append(row[start : start + size].view(dtype).view(shape))
        start += size + -size % _ALIGNMENT
    return tensors


def cloned(tensors: Sequence[Tensor]) -> List[Tensor]:
    """Copies of contiguous tensors of any dtypes. As bytes, all of them are one kernel's work."""
    copies = list(map(torch.empty_like, tensors))
    if copies:
        compat.copy_all(*([each.view(torch.uint8) for each in side] for side in (copies, tensors)))
    return copies


def stacked(scalars: Sequence[Tensor]) -> Tensor:
    """``torch.stack``, but as a view if they are one output of a call's steps, and so lie at even distances."""
    first, offsets = scalars[0], list(map(Tensor.storage_offset, scalars))
    distance = offsets[1] - offsets[0] if len(offsets) > 1 else 1
    is_even = distance > 0 and offsets == list(range(offsets[0], offsets[-1] + 1, distance))
    if is_even and len({(each.untyped_storage().data_ptr(), each.dtype, each.numel()) for each in scalars}) == 1:
        return first.as_strided((len(scalars), *first.shape), (distance, *first.stride()))
    return torch.stack(list(scalars))


class OutputLayout:
    """Joins a step's outputs into one vector for each dtype and device. ``torch.save`` refuses mixed views.

    Scalars have vectors of their own, or a loss that is kept would keep all of the step's predictions alive.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        groups: Dict[Hashable, List[int]] = {}
        for place, output in enumerate(outputs):
            groups.setdefault((output.dtype, output.device, output.numel() == 1), []).append(place)
        self.groups = list(groups.values())
        self.shapes = [output.shape for output in outputs]
        self.sizes = [[self.shapes[place].numel() for place in group] for group in self.groups]

    def join(self, outputs: Sequence[Tensor]) -> List[Tensor]:
        return [torch.cat([outputs[place].reshape(-1) for place in group]) for group in self.groups]

    def split(self, joined: Sequence[Tensor], steps: int) -> List[Sequence[Tensor]]:
        """The outputs of each step, from what ``join`` gave for all of them, stacked."""
        columns: List[Sequence[Tensor]] = [()] * len(self.shapes)
        for group, sizes, rows in zip(self.groups, self.sizes, joined):
            for place, part in zip(group, rows.split_with_sizes(sizes, 1)):
                columns[place] = part.view(steps, *self.shapes[place]).unbind()
        return list(zip(*columns)) or [()] * steps
