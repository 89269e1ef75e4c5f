"""Dense batches. Stock PyG branches on whether a given width cuts a graph, and forgets how many rows its mask has."""

from typing import Any, NamedTuple, Optional, Tuple

import torch
from torch import Tensor
from torch_geometric import utils

from padlight.compat import patches
from padlight.lowering.counts import Size, capacity
from padlight.lowering.indices import in_range, is_sorted, own_indices
from padlight.lowering.masks import agreed
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Padded, Stock, like, wrapped


class DenseBatch(NamedTuple):
    """Copies of what ``to_dense_batch`` made a tensor from, and of the mask that it gave, which had this ``token``."""

    rows: Any
    batch: Any
    counts: Any
    starts: Any
    fill: Tensor
    mask: Any
    token: int

    def dense(self, rows: Tensor, fill: Tensor) -> Tensor:
        """``rows`` in their places, and ``fill`` in the others."""
        columns = torch.arange(self.mask.size(1), device=rows.device)
        places = torch.where(self.mask, self.starts[:, None] + columns, 0).clamp(0, max(capacity(rows.size(0)) - 1, 0))
        with own_indices():
            found = rows[places]
        return torch.where(self.mask.view(*self.mask.shape, *[1] * (rows.dim() - 1)), found, fill)


def _groups(batch: Any, batch_size: Optional[Size]) -> Tuple[Tensor, Tensor]:
    """Each graph's number of rows, and its first row."""
    counts = batch.new_zeros(batch.max().item() + 1 if batch_size is None else batch_size)
    counts = counts.scatter_add(0, batch, torch.ones_like(batch))
    return counts, counts.cumsum(0) - counts


@replacing(patches.DENSE_BATCH, utils, "to_dense_batch")
def _to_dense_batch(
    stock: Stock,
    x: Tensor,
    batch: Optional[Tensor] = None,
    fill_value: float = 0.0,
    max_num_nodes: Optional[int] = None,
    batch_size: Optional[int] = None,
) -> Tuple[Tensor, Tensor]:
    if not isinstance(batch, Padded) or not is_sorted(batch):
        return stock(x, batch, fill_value, max_num_nodes, batch_size)
    counts, starts = _groups(batch, batch_size)
    width: Any = counts.max().item() if max_num_nodes is None else max_num_nodes
    mask: Any = torch.arange(width, device=x.device) < counts[:, None]
    agreed(x.size(0), batch.size(0))
    fill = torch.as_tensor(fill_value, device=x.device, dtype=x.dtype)
    source = DenseBatch(x.clone(), batch.clone(), counts, starts, fill, mask.clone(), mask.token)
    dense: Any = source.dense(x, fill)
    if max_num_nodes is None:
        places: Any = batch * capacity(width) + torch.arange(batch.size(0), device=x.device) - starts[batch]
        facts = Facts((0, mask.slots.numel() - 1), 1)
        lowering().memos["true entries", mask.token] = like(places, places.slots, facts=facts)
    if max_num_nodes is None and lowering().hints.takes_shortcuts:
        lowering().memos["dense batch", dense.token] = source
        lowering().bypassed.add(dense.token)
    return dense, mask


@replacing(patches.DENSE_ADJACENCY, utils, "to_dense_adj")
def _to_dense_adj(
    stock: Stock,
    edge_index: Tensor,
    batch: Optional[Tensor] = None,
    edge_attr: Optional[Tensor] = None,
    max_num_nodes: Optional[int] = None,
    batch_size: Optional[int] = None,
) -> Tensor:
    if not isinstance(batch, Padded):
        return stock(edge_index, batch, edge_attr, max_num_nodes, batch_size)
    counts, starts = _groups(batch, batch_size)
    width: Any = counts.max().item() if max_num_nodes is None else max_num_nodes
    edge_index = in_range(wrapped(edge_index), batch.dims[0])  # PyG would put a negative one into another row.
    row, column = (torch.arange(batch.size(0), device=batch.device) - starts[batch])[edge_index].clamp(min=0)
    values = torch.ones(row.size(0), device=row.device) if edge_attr is None else edge_attr
    fits = (row < width) & (column < width)
    values = torch.where(fits.view(-1, *[1] * (values.dim() - 1)), values, 0)
    places = batch[edge_index[0]], torch.where(fits, row, 0), torch.where(fits, column, 0)
    blank = values.new_zeros(counts.size(0), width, width, *values.shape[1:])
    return blank.index_put(places, values, accumulate=True)
