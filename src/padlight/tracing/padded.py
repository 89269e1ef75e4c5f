"""``padded``: a step of one's own, outside a Trainer."""

import functools
from contextlib import ExitStack, contextmanager
from typing import Iterator

import torch
from torch_geometric.data import Batch, HeteroData

from padlight import compat
from padlight.batching.padding.fixed_size import PaddedField, indices_of
from padlight.batching.padding.metadata import known_padding, padding_of
from padlight.batching.padding.real_rows import is_padded, real_rows
from padlight.batching.schema.field_names import fields_of, suffixed
from padlight.batching.schema.trees import entries_of, graphs_in
from padlight.lowering.batch import field_of
from padlight.lowering.context import lowered
from padlight.lowering.counts import host_number
from padlight.lowering.replacements.batch_norm import allowing_single_rows
from padlight.lowering.spelling import Spelled
from padlight.lowering.state import LOWERING, Hints, Lowering, resumed
from padlight.masking.running import running


@contextmanager
def padded(model: torch.nn.Module, batch: Batch) -> Iterator[None]:
    """Run a step of your own on a padded batch, outside a Trainer, with the results of stock PyG.

    The batch is cut to its real rows in place, and maskers find its masks. It stays cut after the block, so that it
    goes on matching the results. Under a PopTorch executor of your own, where sizes must stay fixed, the calls inside
    the block are masked instead.

    Args:
        model: The module that runs inside the block.
        batch: A batch from ``pad``, ``create_dataloader`` or a padded datamodule. A field of shape ``[num_slots, *]``
            has the shape ``[num_real_rows, *]`` afterwards.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> model, batch = torch.nn.Linear(4, 2), padlight.pad(graphs, padlight.Budget(8, 4, 3))
        >>> batch.x.shape
        torch.Size([8, 4])
        >>> with padlight.padded(model, batch):
        ...     model(batch.x).shape
        torch.Size([5, 2])
    """
    masks = ("graph_mask", "node_mask") if isinstance(batch, HeteroData) else ("graph_mask", "node_mask", "edge_mask")
    padding = padding_of(batch)
    is_rebuilt = padding is None and all(any(hasattr(s, m) for s in getattr(batch, "stores", [batch])) for m in masks)
    if is_rebuilt and LOWERING.get() is None and not batch.graph_mask.all():
        raise ValueError(
            "This batch has padding masks, but is not the object that padlight made. Change a padded batch in "
            "place, or change a batch.clone(), instead of building a new one from its fields."
        )
    cut_in_place(batch)
    with ExitStack() as stack:
        if padding is not None and padding.is_padded and padding.counts is None:
            stack.enter_context(_masked_in_place(batch))
        stack.enter_context(on_real_rows(model, batch))
        yield


def cut_in_place(batch: Batch) -> None:
    """Cut a padded batch to its real rows in place. Anything else is left as it is."""
    if is_padded(batch) and entries_of(batch) is None:
        compat.become(batch, real_rows(batch))
    elif is_padded(batch):
        for (key, part), (_, real) in zip(entries_of(batch) or (), entries_of(real_rows(batch)) or ()):
            if not isinstance(batch, tuple):
                batch[key] = real
            else:
                cut_in_place(part)


@contextmanager
def on_real_rows(model: torch.nn.Module, batch: Batch) -> Iterator[None]:
    """Run an eager step on a batch that has been cut.

    It differs from stock only in that maskers find the batch, and that BatchNorm takes a single row, as a short last
    batch may have.
    """
    paddings = filter(None, map(padding_of, graphs_in(batch)))
    with ExitStack() as stack:
        stack.enter_context(running(model, batch))
        if LOWERING.get() is None and any(1 in padding.sizes.values() for padding in paddings):
            stack.enter_context(allowing_single_rows())
        yield


@contextmanager
def _masked_in_place(batch: Batch) -> Iterator[None]:
    """Lower the calls in the block, with counts that come from the masks.

    Nobody checks guards here, so each axis is taken to have several rows.
    """
    padding, fields = known_padding(batch), fields_of(batch)
    given = dict(fields.items())
    state = Lowering(Hints(), batch.graph_mask.device)
    state.is_guarded = state.stock_ties = False
    state.requirements = None
    with Spelled(), lowered(state):
        masks = {axis: given[suffixed(axis, "mask")] for axis in padding.layout.masked_axes}
        counts = {a: host_number(a, (2, len(m)), True, functools.partial(_count, m)) for a, m in masks.items()}
        indices = indices_of(padding)
        counts.update({each.end: counts["graph"] for each in indices.values() if each.end})
        try:
            for key, extent in padding.layout.extents.items():
                if key in given and extent.axis in counts and (extent.dim is None or torch.is_tensor(given[key])):
                    slots = None if extent.dim is None else given[key]
                    fields[key] = field_of(PaddedField(slots, (extent,), indices.get(key)), slots, counts)
            compat.set_num_graphs(batch, counts["graph"])
            with resumed(state):
                yield
        finally:
            compat.set_num_graphs(batch, padding.sizes["graph"])
            for key, value in fields.items():
                fields[key] = given[key] if key in given else getattr(value, "outside", lambda v=value: v)()


def _count(mask: torch.Tensor) -> torch.Tensor:
    return mask.long().sum()
