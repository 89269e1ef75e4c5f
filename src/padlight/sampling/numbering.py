"""Giving each node one row in a sample, in a time that depends on the sample's size alone."""

from typing import Tuple

import torch
from torch import Tensor

from padlight.sampling.adjacency import Adjacency, at, ranges, where

_MIXER = 0x2545F4914F6CDD1D  # Large and odd, so that the high bits of a product depend on all of a key.
_SLOTS_PER_KEY, _SLOTS_IN_CACHE = 256, 1 << 15


def first_mentions(keys: Tensor, bound: int) -> Tensor:
    """For each of ``keys``, which lie below ``bound``, the first position that has the same key.

    This is a hash table, which is several times faster than sorting. The earliest position wins each slot, on every run
    and device. The keys that have lost to another one get a table of their own.
    """
    count = keys.numel()
    bits = max(2 * count, min(_SLOTS_PER_KEY * count, _SLOTS_IN_CACHE), 1).bit_length()
    size, slots = bound, keys
    if bound > 4 << bits:
        size = 1 << bits
        slots = (keys * (_MIXER + 2 * count * count)).bitwise_right_shift_(64 - bits).bitwise_and_(size - 1)
    table = torch.full((size,), count, dtype=torch.int32, device=keys.device)
    table.scatter_reduce_(0, slots, torch.arange(count, dtype=torch.int32, device=keys.device), "amin")
    first = at(table, slots).long()
    if slots is keys or not (lost := where(at(keys, first) != keys)).numel():
        return first
    return first.scatter_(0, lost, at(lost, first_mentions(at(keys, lost), bound)))


def number(known: Tensor, keys: Tensor, bound: int) -> Tuple[Tensor, Tensor]:
    """The row of each of ``keys``, and the positions of those that get a new one after the distinct ``known``."""
    count = known.numel()
    first = first_mentions(torch.cat([known, keys]), bound)[count:]
    rows = torch.arange(count + keys.numel(), device=keys.device)
    later = rows[count:]
    fresh = where(first == later)
    later.scatter_(0, fresh, later[: fresh.numel()].clone())
    return at(rows, first), fresh


def edges_among(adjacency: Adjacency, near: Tensor, far: Tensor, bound: int) -> Tuple[Tensor, Tensor, Tensor]:
    """All edges between these distinct nodes: their ids, and the rows of their near and far ends."""
    owner, places = ranges(*adjacency.span(near))
    edges, others = adjacency.edges_at(places)
    rows = first_mentions(torch.cat([far, others]), bound)[len(far) :]
    inside = where(rows < len(far))
    return at(edges, inside), at(owner, inside), at(rows, inside)
