"""Telling glibc which blocks to give back to the system. Torch's aligned ones leave gaps that double a heap's size."""

import ctypes
import os
import platform
from contextlib import nullcontext
from typing import ContextManager

from padlight.compat import patches

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE = 1 << 18
_LARGEST = 1 << 25  # glibc's own limit, to which it raises the threshold as it sees such blocks freed.


def returning_large_blocks() -> ContextManager[None]:
    """For work that runs once. Afterwards freed blocks are kept, so that their pages do not fault in each step."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) and "ARENA" not in name for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return nullcontext()
    return patches.HEAP.setting(lambda: _LARGEST, _keep_blocks_below, _LARGE)


def _keep_blocks_below(size: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, size)
    mallopt(_M_TRIM_THRESHOLD, 2 * size)
