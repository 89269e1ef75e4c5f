"""Giving each node one row in a sample, in a time that depends on the sample's size alone."""

from typing import Tuple

import numpy as np
import torch
from torch import Tensor

from padlight import compat
from padlight.sampling.adjacency import Adjacency, ranges
from padlight.sampling.arrays import at, converted, count_up, joined, on_tensors, where

_MIXER = 0x2545F4914F6CDD1D  # Large and odd, so that the high bits of a product depend on all of a key.
_SLOTS_PER_KEY, _SLOTS_IN_CACHE = 256, 1 << 15


def first_mentions(keys: Tensor, bound: int) -> Tensor:
    """For each of ``keys``, which lie below ``bound``, the first position that has the same key.

    This is a hash table, which is several times faster than sorting. The earliest position wins each slot, on every run
    and device. The keys that have lost to another one get a table of their own.
    """
    count = len(keys)
    bits = max(2 * count, min(_SLOTS_PER_KEY * count, _SLOTS_IN_CACHE), 1).bit_length()
    size, slots = bound, keys
    if bound > 4 << bits:
        size = 1 << bits
        slots = keys * (_MIXER + 2 * count * count)
        slots >>= 64 - bits
        slots &= size - 1
    first = converted(at(_winners(slots, size), slots), "int64")
    if slots is not keys and len(lost := where(at(keys, first) != keys)):
        first[lost] = at(lost, first_mentions(at(keys, lost), bound))
    return first


def _winners(slots: Tensor, size: int) -> Tensor:
    if isinstance(slots, np.ndarray) and compat.HAS_QUICK_UFUNC_AT:
        table = np.full(size, len(slots), np.int32)
        np.minimum.at(table, slots, np.arange(len(slots), dtype=np.int32))
        return table
    return on_tensors(_winners_in_torch, slots, size)


def _winners_in_torch(slots: Tensor, size: int) -> Tensor:
    positions = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
    return positions.new_full((size,), len(slots)).scatter_reduce_(0, slots, positions, "amin")


def number(keys: Tensor, bound: int) -> Tuple[Tensor, Tensor]:
    """The row of each of ``keys``, in the order of their first mentions, and the position of each row's."""
    first, rows = first_mentions(keys, bound), count_up(0, len(keys), keys)
    distinct = where(first == rows)
    rows[distinct] = count_up(0, len(distinct), keys)
    return at(rows, first), distinct


def edges_among(adjacency: Adjacency, near: Tensor, far: Tensor, bound: int) -> Tuple[Tensor, Tensor, Tensor]:
    """All edges between these distinct nodes: their ids, and the rows of their near and far ends."""
    owner, places = ranges(*adjacency.span(near))
    edges, others = adjacency.edges_at(places)
    rows = first_mentions(joined([far, others]), bound)[len(far) :]
    inside = where(rows < len(far))
    return at(edges, inside), at(owner, inside), at(rows, inside)
