"""Zeroing the padding rows of tensors, and of a layer's inputs."""

from abc import ABC, abstractmethod
from typing import Any, Callable, Dict, Optional, Tuple, Union

import torch
from torch import Tensor

from padlight.masking.running import current, expand_rows, level_mask

Entries = Union[Tensor, Tuple[Tensor, ...], Dict[Any, Any]]
Layer = Callable[..., Any]


class Masker(ABC):
    """Each method takes a tensor or a tuple of tensors and returns the same shapes, with padding rows set to zero.

    ``mask`` is boolean with one entry per row, and True is real. On a heterogeneous batch, the entries may be a dict
    by type, such as ``x_dict``.
    """

    @abstractmethod
    def node_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        """For entries with one row per node."""

    @abstractmethod
    def edge_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        """For entries with one row per edge."""

    @abstractmethod
    def graph_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        """For entries with one row per graph."""


class NoMasker(Masker):
    """Returns its entries unchanged: the masker of batches that have no padding."""

    def node_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return entries

    def edge_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return entries

    def graph_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return entries


class PaddingMasker(Masker):
    """Zeroes padding rows, even if they hold NaN. Without ``mask`` it needs a running step, which has none."""

    def node_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return _zero_padding(entries, mask, "node")

    def edge_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return _zero_padding(entries, mask, "edge")

    def graph_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return _zero_padding(entries, mask, "graph")


def _zero_padding(entries: Entries, mask: Optional[Tensor], level: str, store: Any = None) -> Entries:
    if isinstance(entries, dict):
        return {key: _zero_padding(part, mask, level, key) for key, part in entries.items()}
    if mask is None and isinstance(entries, (tuple, list)):
        return tuple(_zero_padding(entry, None, level, store) for entry in entries)  # type: ignore[misc]
    if mask is None:
        state = current()
        if state is None:
            raise RuntimeError(
                f"{level}_masker was called outside a step, so it has no batch to take the mask from. Pass "
                f"mask=batch.{level}_mask, or call it under `with padlight.padded(model, batch):`."
            )
        real = level_mask(state.batch, level, store)
        if type(real) is Tensor:  # In a trace, comparing sizes would add a guard.
            _check_rows(entries, real, level)
        return entries  # A step sees real rows only.
    if mask.dtype != torch.bool or mask.dim() != 1:
        raise ValueError(f"{level}_masker needs a boolean vector as mask, got {mask.dtype} {list(mask.shape)}.")

    def zero(entry: Tensor) -> Tensor:
        _check_rows(entry, mask, level)
        return torch.where(expand_rows(mask, entry), entry, entry.new_zeros(()))

    return tuple(map(zero, entries)) if isinstance(entries, (tuple, list)) else zero(entries)


def _check_rows(entry: Any, mask: Tensor, level: str) -> None:
    if not isinstance(entry, Tensor) or entry.shape[:1] != mask.shape:
        found = f"shape {list(entry.shape)}" if isinstance(entry, Tensor) else f"a {type(entry).__name__}"
        raise ValueError(f"{level}_masker got {found}, but needs tensors with {len(mask)} rows, one per {level}.")


class LayerMasker:
    """Each method takes a layer and returns ``layer(*args, mask=None)``, which masks every argument first."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    def node_masker(self, layer: Layer) -> Layer:
        return _MaskedLayer(layer, self.masker.node_masker)

    def edge_masker(self, layer: Layer) -> Layer:
        return _MaskedLayer(layer, self.masker.edge_masker)

    def graph_masker(self, layer: Layer) -> Layer:
        return _MaskedLayer(layer, self.masker.graph_masker)


class PreLayerMasker(LayerMasker):
    """A ``LayerMasker`` under the name that says when it masks: before the layer."""


class _MaskedLayer(torch.nn.Module):
    """A module, so that the parameters of a wrapped layer still reach the optimizer."""

    def __init__(self, layer: Layer, mask_entries: Callable[..., Entries]) -> None:
        super().__init__()
        self.layer, self.mask_entries = layer, mask_entries

    def forward(self, *args: Tensor, mask: Optional[Tensor] = None) -> Any:
        return self.layer(*self.mask_entries(args, mask))
