"""How the real entries of a tensor would lie in torch's memory. That decides whether a reshape is a view or a copy."""

from typing import Callable, List, Optional, Sequence, Tuple

from torch import Tensor

from padlight.lowering.counts import Size, decide, identical, product

Dims = Tuple[Size, ...]
Equality = Callable[[Size, Size], bool]


def in_this_batch(first: Size, second: Size) -> bool:
    """Return whether two sizes are equal in this batch, with a guard. ``identical`` asks for every batch."""
    return decide("eq", first, second)


def dense_strides(dims: Sequence[Size], like: Optional[Sequence[float]] = None) -> Dims:
    """Strides that leave no gaps. They descend, or else have the order of the strides ``like``."""
    order = list(range(len(dims)))
    if like is not None:
        movable = [axis for axis in order if like[axis] and not identical(dims[axis], 1)]
        for place, axis in zip(movable, sorted(movable, key=lambda axis: -like[axis])):
            order[place] = axis
    return tuple(product([dims[axis] for axis in order[order.index(own) + 1 :]]) for own in range(len(dims)))


def _blocks(dims: Sequence[Size], strides: Sequence[Size], equal: Equality) -> List[Tuple[Size, Size]]:
    """The size and the stride of each run of dimensions that is evenly spaced, from the last to the first."""
    blocks: List[Tuple[Size, Size]] = []
    for size, stride in zip(dims[::-1], strides[::-1]):
        if blocks and identical(stride, product(blocks[-1])):
            blocks[-1] = product([blocks[-1][0], size]), blocks[-1][1]
        elif not identical(size, 1):
            blocks.append((size, stride))
    if equal is identical:
        return blocks
    merged: List[Tuple[Size, Size]] = []
    for size, stride in (block for block in blocks if not equal(block[0], 1)):
        if merged and equal(stride, product(merged[-1])):
            size, stride = product([merged[-1][0], size]), merged.pop()[1]
        merged.append((size, stride))
    return merged


def is_contiguous(dims: Sequence[Size], strides: Sequence[Size], equal: Equality) -> bool:
    blocks = _blocks(dims, strides, equal)
    return not blocks or (len(blocks) == 1 and equal(blocks[0][1], 1)) or equal(product(dims), 0)


def strides_of_view(
    dims: Sequence[Size], strides: Sequence[Size], to: Sequence[Size], equal: Equality
) -> Optional[Dims]:
    """The strides of the same memory under the sizes ``to``. None if torch has to copy."""
    blocks = _blocks(dims, strides, equal)
    if not blocks or equal(product(dims), 0):
        return dense_strides(to)
    waiting, found = list(to), []
    for size, stride in blocks[:-1]:
        taken: Size = 1
        while not equal(taken, size):
            if not waiting:
                return None
            found.append(product([taken, stride]))
            taken = product([taken, waiting.pop()])
    return (*(product([each, blocks[-1][1]]) for each in dense_strides(waiting)), *found[::-1])


def may_overlap(*tensors: Tensor) -> bool:
    """Whether some memory lies between the first and the last entry of each."""
    return max(x.data_ptr() for x in tensors) < min(x.data_ptr() + x.element_size() * span_of(x) for x in tensors)


def span_of(tensor: Tensor) -> int:
    """The entries of memory from its first to its last."""
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
