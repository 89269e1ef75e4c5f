"""A torch.sparse matrix as two dense tensors that can be padded: the ``index`` and the ``value`` of its entries."""

from typing import Any, Dict, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.utils import is_torch_sparse_tensor, to_torch_coo_tensor


class MatrixSpec(NamedTuple):
    """What a sparse field has in every graph. ``sizes`` is None along a dimension that batching concatenates."""

    layout: str
    sizes: Tuple[Optional[int], ...]


def is_matrix(value: Any) -> bool:
    return is_torch_sparse_tensor(value) and value.sparse_dim() == 2


def layout_name(matrix: Tensor) -> str:
    return str(matrix.layout)[len("torch.") :]


def entries_in(matrix: Tensor) -> Dict[str, Tensor]:
    """Rows and columns as ``[2, entries]``, and values, in the order in which they are stored."""
    if matrix.layout == torch.sparse_coo:
        return {"index": matrix._indices(), "value": matrix._values()}
    is_by_row = matrix.layout == torch.sparse_csr
    starts = matrix.crow_indices() if is_by_row else matrix.ccol_indices()
    pair = [torch.repeat_interleave(starts.diff()), matrix.col_indices() if is_by_row else matrix.row_indices()]
    return {"index": torch.stack(pair if is_by_row else pair[::-1]).long(), "value": matrix.values()}


def matrix_of(index: Tensor, value: Tensor, sizes: Sequence[int], layout: str) -> Tensor:
    """This undoes ``entries_in``."""
    shape = (*sizes, *value.shape[1:])
    if layout == "sparse_coo":
        if ((index[0] * sizes[1] + index[1]).diff() > 0).all():
            return to_torch_coo_tensor(index, value, tuple(sizes), is_coalesced=True)
        return torch.sparse_coo_tensor(index, value, shape)
    major = int(layout == "sparse_csc")
    starts = torch.searchsorted(index[major].contiguous(), torch.arange(sizes[major] + 1, device=index.device))
    make = torch.sparse_csc_tensor if major else torch.sparse_csr_tensor
    return make(starts, index[1 - major].contiguous(), value, shape, device=value.device)
