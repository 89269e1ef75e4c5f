"""Zeroing the padding rows of tensors, and of a layer's inputs."""

from abc import ABC, abstractmethod
from typing import Any, Callable, Dict, Optional, Tuple, Union

import torch
from torch import Tensor

from padlight.masking.running import current, expand_rows, level_mask

Entries = Union[Tensor, Tuple[Tensor, ...], Dict[Any, Any]]
Layer = Callable[..., Any]


class Masker(ABC):
    """The interface of maskers, which set the padding rows of tensors to zero. Subclass it to mask in another way.

    Each method takes ``entries``: a tensor of shape ``[rows, *]``, a tuple of those, or for a heterogeneous batch a
    dict by type, such as ``x_dict``. It returns the same shapes. Its ``mask`` is boolean with shape ``[rows]``, and
    True marks a real row.

    Examples:
        >>> import torch
        >>> from padlight import Masker
        >>> class Multiplying(Masker):
        ...     def node_masker(self, entries, mask=None):
        ...         return entries if mask is None else entries * mask
        ...     edge_masker = graph_masker = node_masker
        >>> Multiplying().node_masker(torch.ones(2), torch.tensor([True, False]))
        tensor([1., 0.])
    """

    @abstractmethod
    def node_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        """Mask tensors that have one row for each node.

        Args:
            entries: A tensor of shape ``[num_nodes, *]``, or a tuple or dict of such tensors.
            mask: ``[num_nodes]``, True for real nodes, such as ``batch.node_mask``. It is optional inside a step.
        """

    @abstractmethod
    def edge_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        """Mask tensors that have one row for each edge.

        Args:
            entries: A tensor of shape ``[num_edges, *]``, or a tuple or dict of such tensors.
            mask: ``[num_edges]``, True for real edges, such as ``batch.edge_mask``. It is optional inside a step.
        """

    @abstractmethod
    def graph_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        """Mask tensors that have one row for each graph.

        Args:
            entries: A tensor of shape ``[num_graphs, *]``, or a tuple or dict of such tensors.
            mask: ``[num_graphs]``, True for real graphs, such as ``batch.graph_mask``. It is optional inside a step.
        """


class NoMasker(Masker):
    """The masker of batches that have no padding. It returns its entries unchanged.

    Examples:
        >>> import torch
        >>> from padlight import NoMasker
        >>> NoMasker().node_masker(torch.ones(2))
        tensor([1., 1.])
    """

    def node_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return entries

    def edge_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return entries

    def graph_masker(self, entries: Entries, mask: Optional[Tensor] = None) -> Entries:
        return entries


class PaddingMasker(Masker):
    """The masker of padded batches. It sets padding rows to zero, even if they hold NaN.

    Outside a step, pass the batch's mask. Inside a step, or under ``padlight.padded``, it can be left out: such code
    sees real rows only, so the entries are returned unchanged.

    Examples:
        >>> import torch
        >>> from padlight import PaddingMasker
        >>> values = torch.tensor([1.0, 2.0, float("nan")])
        >>> PaddingMasker().node_masker(values, mask=torch.tensor([True, True, False]))
        tensor([1., 2., 0.])
    """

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
    """Wraps a layer, so that the padding rows of its arguments are set to zero before it runs.

    Each method takes a module or a function, and returns a module that is called as ``layer(*args, mask=None)``. Every
    argument must have the shape ``[rows, *]``, and ``mask`` is as in ``Masker``.

    Args:
        masker: The masker to apply, such as a loader's ``masker``.

    Examples:
        >>> import torch
        >>> from padlight import LayerMasker, PaddingMasker
        >>> total = LayerMasker(PaddingMasker()).node_masker(torch.sum)
        >>> total(torch.ones(3), mask=torch.tensor([True, True, False]))
        tensor(2.)
    """

    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    def node_masker(self, layer: Layer) -> Layer:
        """Wrap a ``layer`` whose arguments all have one row for each node."""
        return _MaskedLayer(layer, self.masker.node_masker)

    def edge_masker(self, layer: Layer) -> Layer:
        """Wrap a ``layer`` whose arguments all have one row for each edge."""
        return _MaskedLayer(layer, self.masker.edge_masker)

    def graph_masker(self, layer: Layer) -> Layer:
        """Wrap a ``layer`` whose arguments all have one row for each graph."""
        return _MaskedLayer(layer, self.masker.graph_masker)


class PreLayerMasker(LayerMasker):
    """The same as ``LayerMasker``, under a name that says when it masks: before the layer runs.

    Args:
        masker: The masker to apply, such as a loader's ``masker``.

    Examples:
        >>> import torch
        >>> from padlight import PaddingMasker, PreLayerMasker
        >>> total = PreLayerMasker(PaddingMasker()).node_masker(torch.sum)
        >>> total(torch.ones(3), mask=torch.tensor([True, True, False]))
        tensor(2.)
    """


class _MaskedLayer(torch.nn.Module):
    """A module, so that the parameters of a wrapped layer still reach the optimizer."""

    def __init__(self, layer: Layer, mask_entries: Callable[..., Entries]) -> None:
        super().__init__()
        self.layer = layer
        self.mask_entries = mask_entries

    def forward(self, *args: Tensor, mask: Optional[Tensor] = None) -> Any:
        return self.layer(*self.mask_entries(args, mask))
