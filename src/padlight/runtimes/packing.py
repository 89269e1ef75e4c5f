"""Many small tensors as few buffers, since starting a copy on a GPU costs more than making a small one."""

import math
from typing import Dict, List, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT = 16  # In bytes. Inductor's kernels copy an input that starts elsewhere.


def as_byte_rows(stacked: Sequence[Tensor]) -> Tensor:
    """``[steps, bytes]``, from tensors of any dtypes that are each ``[steps, *]``."""
    parts = [each.reshape(len(each), math.prod(each.shape[1:])).view(torch.uint8) for each in stacked]
    return torch.cat([F.pad(part, (0, -part.size(1) % _ALIGNMENT)) for part in parts], 1)


def from_byte_row(row: Tensor, like: Sequence[Tuple[torch.Size, torch.dtype]]) -> List[Tensor]:
    """Views of one step's tensors, which have these shapes and dtypes."""
    tensors, start = [], 0
    for shape, dtype in like:
        size = shape.numel() * torch.empty(0, dtype=dtype).element_size()
        tensors.append(row[start : start + size].view(dtype).view(shape))
        start += size + -size % _ALIGNMENT
    return tensors


class OutputLayout:
    """Joins a step's outputs into one vector for each dtype and device. ``torch.save`` refuses mixed views."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        groups: Dict[Tuple[torch.dtype, torch.device], List[int]] = {}
        for place, output in enumerate(outputs):
            groups.setdefault((output.dtype, output.device), []).append(place)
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
