"""Keeping a step's memory in the process from one replay to the next."""

import torch

_BLOCK = 31 << 20  # glibc learns from blocks of up to 32 MiB.


def keep_freed_memory() -> None:
    """glibc gives back free memory beyond twice the largest block that it has unmapped, and each page then faults anew.

    So this frees large blocks, which are never touched. There are several, as gaps in the heap take the first ones.
    """
    [torch.empty(_BLOCK, dtype=torch.uint8, device="cpu") for _ in range(8)]
