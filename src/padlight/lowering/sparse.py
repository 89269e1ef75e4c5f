"""The sparse matrix that a traced step sees. It answers as torch's does, and computes on its entries."""

from typing import Any, Callable, Dict, NoReturn, Optional, Sequence, Union

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.counts import Scalar, Size
from padlight.lowering.state import lowering, refuse
from padlight.lowering.strides import Dims
from padlight.lowering.tensor import Stock, shape_of


class SparseMatrix(Tensor):
    """A torch.sparse matrix in a traced step, kept as its entries. Calls on those are lowered as any others.

    Attributes:
        index: ``[2, entries]``, the rows and columns in the order in which the layout stores them.
        value: ``[entries, *]``.
        is_merged: Whether the entries are sorted, and none is repeated.
    """

    index: Tensor  # type: ignore[assignment]
    value: Tensor
    sizes: Dims
    kind: torch.layout
    is_merged: bool

    @staticmethod
    def __new__(
        cls, index: Tensor, value: Tensor, sizes: Sequence[Size], kind: torch.layout, is_merged: bool = True
    ) -> "SparseMatrix":
        self = compat.tensor_without_storage(cls, torch.empty(0))
        self.index, self.value, self.sizes, self.kind, self.is_merged = index, value, tuple(sizes), kind, is_merged
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Do nothing: ``Tensor.__init__`` would reject the arguments of ``__new__``."""

    layout = property(lambda self: self.kind)  # type: ignore[assignment]
    shape = property(lambda self: shape_of((*self.sizes, *self.value.shape[1:])))  # type: ignore[assignment]
    ndim = property(lambda self: len(self.shape))  # type: ignore[assignment]
    dtype = property(lambda self: self.value.dtype)  # type: ignore[assignment]
    device = property(lambda self: self.value.device)  # type: ignore[assignment]
    is_cuda = property(lambda self: self.value.is_cuda)  # type: ignore[assignment]
    is_cpu = property(lambda self: self.value.is_cpu)  # type: ignore[assignment]
    requires_grad = property(lambda self: self.value.requires_grad)  # type: ignore[assignment]
    is_sparse = property(lambda self: self.kind == torch.sparse_coo)  # type: ignore[assignment]
    is_sparse_csr = property(lambda self: self.kind == torch.sparse_csr)  # type: ignore[assignment]

    def size(self, dim: Optional[int] = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return f"tensor(..., size={list(self.shape)}, layout={self.kind})"

    def with_value(self, value: Tensor) -> "SparseMatrix":
        return SparseMatrix(self.index, value, self.sizes, self.kind, self.is_merged)

    @classmethod
    def __torch_function__(cls, func: Stock, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        _refuse(getattr(func, "__name__", str(func)))

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def lower_call(name: str, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """Answer a call of the torch function ``name`` that has a sparse matrix among its arguments."""
    if name not in _CALLS or not args or not isinstance(args[0], SparseMatrix):
        _refuse(name)
    if any(isinstance(other, SparseMatrix) for other in (*args[1:], *kwargs.values())):
        _refuse(f"{name} with a second sparse matrix")
    return _CALLS[name](*args, **kwargs)


def _refuse(name: str) -> NoReturn:
    refuse(
        f"{name} has no rule for a sparse matrix",
        "Compute on its entries, which torch_geometric.utils.to_edge_index gives, or do it in a transform",
    )


def in_layout(matrix: SparseMatrix, kind: torch.layout) -> SparseMatrix:
    """Sort the entries as ``kind`` has them, and add up those that are repeated."""
    by_column = kind == torch.sparse_csc
    if matrix.is_merged and by_column == (matrix.kind == torch.sparse_csc):
        return SparseMatrix(matrix.index, matrix.value, matrix.sizes, kind)
    major, minor = matrix.index.flip(0) if by_column else matrix.index
    keys, order = (major * matrix.sizes[0 if by_column else 1] + minor).sort()
    index, value = matrix.index[:, order], matrix.value[order]
    if not matrix.is_merged:
        places = torch.arange(keys.size(0), device=keys.device)
        is_first = (keys != keys[(places - 1).clamp(min=0)]) | (places == 0)
        index = index[:, is_first]
        value = value.new_zeros(index.size(1), *value.shape[1:]).index_add(0, is_first.long().cumsum(0) - 1, value)
    return SparseMatrix(index, value, matrix.sizes, kind)


def _times(matrix: SparseMatrix, other: Tensor, reduce: str = "sum") -> Tensor:
    if other.dim() > 2 or matrix.value.dim() > 1:
        _refuse("a product of more than two dimensions")
    if other.dim() == 1:
        return _times(matrix, other[:, None], reduce)[:, 0]
    row, column = matrix.index
    terms = other.index_select(0, column) * matrix.value[:, None].to(other.dtype)
    blank = terms.new_zeros(matrix.sizes[0], terms.size(1))
    if reduce == "mean":
        return blank.index_add(0, row, terms) / _counts(row, matrix.sizes[0]).clamp(min=1)[:, None]
    if reduce != "sum":  # Torch gives the whole gradient to the first entry that has the extreme value.
        rows, count = row[:, None].expand_as(terms), terms.size(0)
        best = blank.scatter_reduce(0, rows, terms.detach(), "a" + reduce[-3:], include_self=False)
        places = torch.arange(count, device=row.device)[:, None].expand_as(terms)
        tied = torch.where(terms == best[row], places, count)
        first = blank.long().scatter_reduce(0, rows, tied, "amin", include_self=False)
        terms = torch.where((places == first[row]) | terms.isnan(), terms, 0)
    return blank.index_add(0, row, terms)


def _counts(index: Tensor, size: Size) -> Tensor:
    return index.new_zeros(size).index_add(0, index, torch.ones_like(index))


def _starts(matrix: SparseMatrix, dim: int) -> Tensor:
    """Return the compressed indices along ``dim``, and note what they were made from for ``ptr2index``."""
    counts = _counts(matrix.index[dim], matrix.sizes[dim])
    starts: Any = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    for form in (starts, starts.detach()):
        lowering().memos["expanded", form.token] = matrix.index[dim]
    return starts


def _transposed(matrix: SparseMatrix, dim0: int = 0, dim1: int = 1) -> SparseMatrix:
    if {dim0 % matrix.ndim, dim1 % matrix.ndim} != {0, 1}:
        _refuse("transposing other dimensions than the first two")
    kind = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}.get(matrix.kind, matrix.kind)
    return SparseMatrix(matrix.index.flip(0), matrix.value, matrix.sizes[::-1], kind, kind != torch.sparse_coo)


def _dense(matrix: SparseMatrix) -> Tensor:
    return matrix.value.new_zeros(*matrix.shape).index_put(tuple(matrix.index), matrix.value, accumulate=True)


def _scaled(name: str) -> Callable[..., SparseMatrix]:
    def scale(matrix: SparseMatrix, factor: Union[Tensor, Scalar]) -> SparseMatrix:
        if isinstance(factor, Tensor) and factor.dim():
            _refuse(f"{name} by a tensor")
        return matrix.with_value(getattr(torch, name)(matrix.value, factor))

    return scale


def _of_values(name: str) -> Callable[..., SparseMatrix]:
    return lambda matrix, *args, **kwargs: matrix.with_value(getattr(matrix.value, name)(*args, **kwargs))


_CALLS: Dict[str, Callable[..., Any]] = {
    **{name: _of_values(name) for name in ("to", "float", "double", "half", "type_as", "detach", "clone", "cpu")},
    **dict.fromkeys(("mm", "_sparse_mm", "matmul", "__matmul__", "spmm", "mv"), _times),
    **dict.fromkeys(("t", "T", "transpose"), _transposed),
    **dict.fromkeys(("indices", "_indices"), lambda matrix: matrix.index),
    **dict.fromkeys(("values", "_values"), lambda matrix: matrix.value),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _scaled("mul")),
    **dict.fromkeys(("div", "__truediv__"), _scaled("div")),
    **dict.fromkeys(("coalesce", "to_sparse_coo"), lambda matrix: in_layout(matrix, torch.sparse_coo)),
    "to_sparse_csr": lambda matrix: in_layout(matrix, torch.sparse_csr),
    "to_sparse_csc": lambda matrix: in_layout(matrix, torch.sparse_csc),
    "to_dense": _dense,
    "linear": lambda matrix, weight, bias=None: _times(matrix, weight.t()) + (0 if bias is None else bias),
    "row_indices": lambda matrix: matrix.index[0],
    "col_indices": lambda matrix: matrix.index[1],
    "crow_indices": lambda matrix: _starts(matrix, 0),
    "ccol_indices": lambda matrix: _starts(matrix, 1),
    "_nnz": lambda matrix: matrix.value.size(0),
    "sparse_dim": lambda matrix: 2,
    "is_coalesced": lambda matrix: matrix.is_merged,
    "is_floating_point": lambda matrix: matrix.value.is_floating_point(),
    "is_inference": lambda matrix: False,
}
