"""Positions for padding nodes. Copies of real ones could coincide, and give an edge of length zero."""

import functools
import re
from typing import List, Optional

import numpy as np
import torch
from torch import Tensor

from padlight.batching.schema.field_names import base_name
from padlight.batching.schema.layout import Layout

_NAME = re.compile(r"(.*_)?(pos|positions?|coords?|coordinates)(_.*|\d+)?")
_GOLDEN, _PLASTIC = 0.6180339887498949, 1.324717957244746


def position_keys(layout: Layout) -> List[str]:
    """The floating-point vectors that are named like positions, other than those of edges and graphs."""
    return [
        key
        for key, field in layout.fields.items()
        if base_name(field.level) not in ("edge", "graph") and _NAME.fullmatch(base_name(key)) and not field.points
        if field.spec.dtype is not None and field.spec.dtype.is_floating_point
        if len(field.spec.shape) < 2 and all(field.spec.shape)
    ]


def place_on_ellipsoid(values: Tensor, numbers: np.ndarray, edges: Optional[Tensor], phase: float) -> None:
    """Overwrite the last ``len(numbers)`` rows with the points of those numbers on an ellipsoid.

    No three such points are in line. Where it can, the ellipsoid lies within the range of the real rows and is no
    wider than the real ``edges`` are long, so that cutoffs and radial bases meet values that they were made for.
    Fields of different ``phase`` get different points.
    """
    real = len(values) - len(numbers)
    rows = (values.float() if values.dtype == torch.bfloat16 else values).numpy().reshape(len(values), -1)
    # Coordinates first, as NumPy is slow along short rows.
    points = np.ascontiguousarray(rows[:real].T, np.float64)
    if edges is not None and edges.size(1):
        steps = points.take(edges[0].numpy(), 1) - points.take(edges[1].numpy(), 1)
    else:
        steps = points[:, 1:] - points[:, :-1]
    is_finite = np.isfinite(points).all(0)
    points = points.compress(is_finite, 1) if is_finite.any() else np.zeros((len(points), 1))
    lengths = np.sqrt((steps * steps).sum(0))
    lengths = lengths[(lengths > 0) & (lengths < np.inf)]
    radius = lengths.sum() / len(lengths) / 2 if len(lengths) else 0.5
    centre = points.mean(1)
    radii = np.minimum(np.abs([points.min(1) - centre, points.max(1) - centre]).min(0), radius)
    if (radii[:3] > radius / 8).sum() < min(len(radii), 2):
        radii[:] = radius  # The real rows lie along a line.
    unit = _unit_points(1 << int(numbers.max()).bit_length(), len(radii), phase)
    values[real:] = torch.from_numpy((centre + radii * unit[numbers]).reshape(-1, *values.shape[1:]))


@functools.lru_cache(maxsize=64)
def _unit_points(count: int, width: int, phase: float) -> np.ndarray:
    """Irrational turns keep neighbours far apart, and never come back to a point."""
    t = np.arange(count) + 0.5 + phase
    if width == 1:
        columns = [2 * (t * _GOLDEN % 1) - 1]
    elif width == 2:
        # Even turns would make some chords parallel.
        angle = 2 * np.pi * _GOLDEN * t
        angle += 0.4 * np.sin(angle + 1)
        columns = [np.cos(angle), np.sin(angle)]
    else:
        height, angle = 2 * (t / _PLASTIC**2 % 1) - 1, 2 * np.pi * t / _PLASTIC
        radius = np.sqrt(1 - height**2)
        columns = [radius * np.cos(angle), radius * np.sin(angle), height, *[0 * t] * (width - 3)]
    return np.stack(columns, 1)
