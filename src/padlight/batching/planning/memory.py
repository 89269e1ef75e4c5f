"""Refusing sizes whose batches cannot fit in memory, before any is made."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Dict, Mapping

import torch

from padlight.batching.schema.layout import Layout

# For each slot: its mask, the row that it copies, its graph, and the arrays that these are made from.
_OWN_BYTES = 32
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_memory() -> float:
    """In bytes, or a container's share of it. Infinite where the system does not say."""
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def row_bytes(layout: Layout) -> Dict[str, int]:
    """What one slot of each axis takes, over all fields."""
    found: Dict[str, int] = {}
    for field in layout.fields.values():
        entry = torch.empty(0, dtype=field.spec.dtype or torch.int64).element_size()
        found[field.level] = found.get(field.level, 0) + entry * field.rows * math.prod(field.spec.shape)
    return found


def check_memory(sizes: Mapping[str, int], bytes_per_row: Mapping[str, int], choices: str) -> None:
    """Raise ``MemoryError`` if batches of these ``sizes`` cannot fit, even alone. ``choices`` ends the message."""
    per_row = {axis: bytes_per_row.get(axis, 0) + _OWN_BYTES for axis in sizes}
    needed, there = sum(sizes[axis] * per_row[axis] for axis in sizes), machine_memory()
    if 2 * needed > there:
        largest = max(sizes, key=lambda axis: sizes[axis] * per_row[axis])
        raise MemoryError(
            f"One padded batch would take {needed / 1e9:,.1f} GB, the largest part for {sizes[largest]:,} {largest} "
            f"rows of {per_row[largest]:,} bytes each. The next is made while it is in use, and this machine has "
            f"{there / 1e9:,.1f} GB. {choices}"
        )
