"""The hashes of data that checkpoints store. They are alike in every process, and must not change between releases."""

import hashlib
import math
from contextlib import suppress
from typing import Any, Iterable, Iterator, Mapping, Union

import numpy as np
import torch
from torch import Tensor

Array = Union[Tensor, np.ndarray]
_MOST_ENTRIES = 1 << 24
_PIECE_ENTRIES = 1 << 19
_LENGTH = 16


def digest_of(parts: Iterable[Any], is_short: bool = False) -> str:
    """Hash a sequence of tensors, arrays, other things with a ``shape`` and rows, and plain values.

    The first 16 characters cover only evenly spaced rows of an array with over 16 million entries. A second 16 then
    cover all its rows, unless ``is_short``. A stored digest may lack those, so compare two with ``same_digest``.
    """
    found, rest, has_rest = hashlib.sha256(), hashlib.sha256(), False
    for part in parts:
        if not hasattr(part, "shape"):
            found.update(repr(part).encode())
            continue
        found.update(repr(tuple(part.shape)).encode())
        stride = -(-math.prod(part.shape) // _MOST_ENTRIES)
        for piece in pieces_of(part, max(stride, 1)):
            found.update(bytes_of(piece))
        for piece in pieces_of(part) if stride > 1 and not is_short else ():
            rest.update(bytes_of(piece))
            has_rest = True
    return found.hexdigest()[:_LENGTH] + rest.hexdigest()[:_LENGTH] * has_rest


def same_digest(first: str, second: str) -> bool:
    """Compare two results of ``digest_of``, as far as both go."""
    return first.startswith(second) or second.startswith(first)


def same_contents(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Compare two results of ``contents()`` on the fields that both have. A field that is drawn anew has no digest."""
    return all(same_digest(first[key], second[key]) for key in first.keys() & second.keys())


def pieces_of(values: Any, stride: int = 1) -> Iterator[Array]:
    """Every ``stride``-th row of a tensor, an array or a store, in pieces that are small enough to copy."""
    shape, is_array = tuple(values.shape), isinstance(values, (Tensor, np.ndarray))
    if is_array and stride == 1 and math.prod(shape) <= _PIECE_ENTRIES:
        yield values
        return
    step = stride * max(_PIECE_ENTRIES // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, shape[0], step):
        end = min(start + step, shape[0])
        rows = values[start:end:stride] if is_array else values[torch.arange(start, end, stride)]
        yield from pieces_of(rows[0]) if len(rows) == 1 and len(shape) > 1 else [rows]


def bytes_of(values: Array) -> memoryview:
    """The entries in row-major order. They are not copied if they lie so in the host's memory."""
    if type(values) is Tensor:
        with suppress(TypeError, RuntimeError):  # Where NumPy can hold it, that spares most of the calls below.
            values = values.numpy()
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        return memoryview(repr(_plain(values)).encode())
    if isinstance(values, np.ndarray):
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    flat = values.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    # With fewer than two entries, it counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def hash_each(values: Union[Tensor, Iterable[object]], rows: np.ndarray, label: str) -> np.ndarray:
    """A number for each graph, from all of its ``rows`` of a tensor, or from its item of a list."""
    parts: Iterable[Union[bytes, memoryview]]
    if isinstance(values, Tensor):
        data = bytes_of(values)
        ends = (rows.cumsum() * (len(data) // max(len(values), 1))).tolist()
        parts = (data[start:end] for start, end in zip([0, *ends], ends))
    else:
        parts = (repr(_plain(value)).encode() for value in values)
    salt = hashlib.blake2b(label.encode(), digest_size=16).digest()
    return np.frombuffer(b"".join(hashlib.blake2b(part, digest_size=8, salt=salt).digest() for part in parts), "<u8")


def _plain(value: object) -> object:
    """Convert ``value`` so that its ``repr`` is whole, and holds no address that would differ between processes."""
    if isinstance(value, (np.ndarray, np.generic, Tensor)):
        value = value.tolist()
    if isinstance(value, (list, tuple, Mapping)):
        return [_plain(item) for item in (value.items() if isinstance(value, Mapping) else value)]
    return value if isinstance(value, (str, bytes, int, float)) else type(value).__name__
