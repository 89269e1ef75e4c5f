"""Comparing a tensor with the one that was expected."""

from typing import Optional, Tuple

import torch
from torch import Tensor


def largest(tensor: Tensor) -> float:
    """The size of its largest finite entry, or 0 if it has no floating-point ones."""
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.is_floating_point() and tensor.numel() else 0.0


def first_mismatch(
    found: Tensor, expected: Tensor, allowed: float, outliers: float = 0.0
) -> Optional[Tuple[float, float]]:
    """The first entry of each that differs by more than ``allowed``, if more than the share ``outliers`` do."""
    dtype = torch.promote_types(expected.dtype, torch.float32) if expected.is_floating_point() else expected.dtype
    dtype = torch.promote_types(dtype, found.dtype)
    expected, found = expected.to(dtype), found.to(expected.device, dtype)
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    off = found != expected if is_whole else ~torch.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
    return (found[off][0].item(), expected[off][0].item()) if int(off.sum()) > int(outliers * off.numel()) else None
