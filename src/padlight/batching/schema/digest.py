"""A short text that tells whether data has changed."""

import hashlib
from typing import Any, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

# Of a larger array, evenly spaced rows are read, as it may lie on a disk.
_MOST_ENTRIES = 1 << 24


def digest_of(parts: Iterable[Any]) -> str:
    """Hash a sequence of tensors, arrays, other things with a ``shape`` and rows, and plain values."""
    found = hashlib.sha256()
    for part in parts:
        if hasattr(part, "shape"):
            found.update(repr(tuple(part.shape)).encode())
            stride = -(-int(np.prod(part.shape)) // _MOST_ENTRIES)
            rows = part
            if stride > 1 or not isinstance(part, (Tensor, np.ndarray)):
                chosen = torch.arange(0, part.shape[0], max(stride, 1))
                rows = part[chosen.numpy() if isinstance(part, np.ndarray) else chosen]
            found.update(_bytes_of(rows) if isinstance(rows, Tensor) else np.ascontiguousarray(rows).data)
        else:
            found.update(repr(part).encode())
    return found.hexdigest()[:16]


def same_contents(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Compare two results of ``contents()`` on the fields that both have. A field that is drawn anew has no digest."""
    return all(first[key] == second[key] for key in first.keys() & second.keys())


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    # With fewer than two entries, it counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def hash_each(values: Any, rows: np.ndarray, label: str) -> np.ndarray:
    """A number for each graph, from all of its ``rows`` of a tensor, or from its item of a list."""
    parts: Iterable[Any]
    if isinstance(values, Tensor):
        data = _bytes_of(values)
        ends = (rows.cumsum() * (len(data) // max(len(values), 1))).tolist()
        parts = (data[start:end] for start, end in zip([0, *ends], ends))
    else:
        parts = (repr(_plain(value)).encode() for value in values)
    salt = hashlib.blake2b(label.encode(), digest_size=16).digest()
    return np.frombuffer(b"".join(hashlib.blake2b(part, digest_size=8, salt=salt).digest() for part in parts), "<u8")


def _plain(value: Any) -> Any:
    """With a ``repr`` that is whole, and the same in every process. That of an unknown object may hold its address."""
    if isinstance(value, (np.ndarray, np.generic, Tensor)):
        value = value.tolist()
    if isinstance(value, (list, tuple, Mapping)):
        return [_plain(item) for item in (value.items() if isinstance(value, Mapping) else value)]
    return value if isinstance(value, (str, bytes, int, float)) else type(value).__name__
