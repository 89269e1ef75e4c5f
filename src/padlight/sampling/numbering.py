"""Giving each node one row in a sample, in a time that depends on the sample's size alone."""

from typing import Tuple

import torch
from torch import Tensor

from padlight.sampling.adjacency import Adjacency, at, ranges, where

_MIXER = 0x2545F4914F6CDD1D  # Large and odd, so that the high bits of a product depend on all of a key.


def first_mentions(keys: Tensor) -> Tensor:
    """For each of ``keys``, the first position that has the same key.

    This is a hash table, which is several times faster than sorting. The earliest position wins each slot, on every run
    and device. The keys that have lost to another one get a table of their own.
    """
    count, bits = len(keys), (2 * len(keys) + 1).bit_length()
    slots = (keys * (_MIXER + 2 * count * count)).bitwise_right_shift_(64 - bits).add_(1 << (bits - 1))
    table = torch.empty(1 << bits, dtype=torch.int32, device=keys.device).fill_(count)
    table.scatter_reduce_(0, slots, torch.arange(count, dtype=torch.int32, device=keys.device), "amin")
    first = at(table, slots).long()
    lost = where(at(keys, first) != keys)
    return first.scatter_(0, lost, at(lost, first_mentions(at(keys, lost)))) if len(lost) else first


def number(known: Tensor, keys: Tensor) -> Tuple[Tensor, Tensor]:
    """The row of each of ``keys``, and the positions of those that get a new one after the distinct ``known``."""
    first = first_mentions(torch.cat([known, keys]))[len(known) :]
    positions = torch.arange(len(known) + len(keys), device=keys.device)
    fresh = where(first == positions[len(known) :])
    rows = positions.clone()
    rows[len(known) :].scatter_(0, fresh, positions[len(known) :][: len(fresh)])
    return at(rows, first), fresh


def edges_among(adjacency: Adjacency, near: Tensor, far: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
    """All edges between these distinct nodes: their ids, and the rows of their near and far ends."""
    owner, places = ranges(*adjacency.span(near))
    rows = first_mentions(torch.cat([far, at(adjacency.others, places).long()]))[len(far) :]
    inside = where(rows < len(far))
    return at(adjacency.order, at(places, inside)).long(), at(owner, inside), at(rows, inside)
