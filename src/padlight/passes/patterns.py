"""Recognising what a node does to rows: masking, gathering or scattering them. Rules spell these in several ways."""

from typing import Any, Iterable, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from padlight.lowering.masks import along
from padlight.passes.editing import aten, is_discrete
from padlight.tracing.fx_queries import name_of, reads_shape_only

_RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze")


class Masking(NamedTuple):
    """``source``, but with zeros in the rows whose flag in the vector ``mask`` is False."""

    source: Node
    mask: Node


class Gather(NamedTuple):
    table: Node
    index: Node  # type: ignore[assignment]


class Scatter(NamedTuple):
    """Each row of ``source`` that any ``mask`` keeps goes to a row of ``base``. Without a ``reduce``, it is added."""

    base: Node
    index: Node  # type: ignore[assignment]
    source: Node
    mask: Optional[Node]
    reduce: Optional[str] = None
    include_self: bool = True


def shape_of(node: object) -> torch.Size:
    """That of a node's tensor. Anything else has no dimensions."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value.shape if isinstance(value, Tensor) else torch.Size()


def is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()


def is_zero(node: Any) -> bool:
    return node.target in (aten.full.default, aten.scalar_tensor.default) and node.args[-1] == 0


def is_reshape(node: Node) -> bool:
    return name_of(node.target) in _RESHAPES and node.target is not aten.view.dtype


def vector_of(node: Any) -> Optional[Node]:
    """The vector that ``node`` repeats along all dimensions but the first, if it is seen to."""
    shape = shape_of(node)
    if len(shape) < 2:
        return node if shape else None
    if node.op != "call_function" or not node.args or shape_of(node.args[0])[:1] != shape[:1]:
        return None
    is_spread = node.target is aten.expand.default and len(shape_of(node.args[0])) == len(shape)
    return vector_of(node.args[0]) if is_spread or is_reshape(node) else None


def row_mask(node: Any) -> Optional[Node]:
    """The flags by which ``node`` chooses between whole rows, if it does."""
    if node.target is not aten.where.self or not shape_of(node):
        return None
    shape, flags = shape_of(node), shape_of(node.args[0])
    return vector_of(node.args[0]) if (len(flags), flags[:1]) == (len(shape), shape[:1]) else None


def masking(node: Any) -> Optional[Masking]:
    mask = row_mask(node)
    if mask is None or not is_zero(node.args[2]) or shape_of(node.args[1]) != shape_of(node):
        return None
    return Masking(node.args[1], mask) if node.args[1].meta["val"].dtype == node.meta["val"].dtype else None


def gather(node: Any) -> Optional[Gather]:
    if node.target in (aten.index_select.default, aten.gather.default) and _is_along_rows(node):
        table, index = node.args[0], vector_of(node.args[2])
        if index is not None and shape_of(table)[1:] == shape_of(node)[1:]:
            return Gather(table, index)
    return None


def scatter(node: Any) -> Optional[Scatter]:
    is_reduction = node.target is aten.scatter_reduce.two
    is_sum = node.target in (aten.scatter_add.default, aten.index_add.default) and not node.kwargs
    if (is_reduction or is_sum) and _is_along_rows(node):
        base, _, spread, source, *reduce = node.args
        index, shape = vector_of(spread), shape_of(source)
        is_whole = node.target is aten.index_add.default or shape_of(spread) == shape
        if index is not None and is_whole and shape == (*shape_of(index), *shape_of(base)[1:]):
            if is_sum:
                return Scatter(base, index, *(masking(source) or (source, None)))
            index, mask = without_spare_row(node, index)
            return Scatter(base, index, source, mask, *reduce, **node.kwargs)
    return None


def without_spare_row(node: Node, index: Any) -> Tuple[Node, Optional[Node]]:
    """An index may send padding to a last row, which is then cut off. If so, what it was before, and the mask."""
    last, mask = shape_of(node)[0] - 1, row_mask(index)
    is_spare = mask is not None and (index.args[2].target, index.args[2].args) == (aten.scalar_tensor.default, (last,))
    is_cut = all(is_prefix(user) and shape_of(user)[0] <= last for user in node.users)
    return (
        (index.args[1], mask) if is_spare and is_cut and shape_of(index.args[1]) == shape_of(index) else (index, None)
    )


def is_prefix(node: Node) -> bool:
    return node.target is aten.slice.Tensor and node.args[1:3] == (0, 0) and node.args[4:] in ((), (1,))


def _is_along_rows(node: Any) -> bool:
    return bool(shape_of(node)) and node.args[1] % len(shape_of(node)) == 0


def following_weights(graph: Graph, differentiably: bool) -> Set[Node]:
    """The nodes that depend on the module's tensors, or ``differentiably`` on those that are trained."""
    found = {node for node in graph.nodes if node.meta.get("is_trained" if differentiably else "is_state")}
    for node in graph.nodes:
        name, is_whole = name_of(node.target), is_discrete(node.meta.get("val"))
        is_cut = reads_shape_only(name) or (differentiably and (is_whole or name == "detach"))
        if not is_cut and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def ancestors(nodes: Iterable[Node], known: Set[Node]) -> None:
    """Add ``nodes``, and all that they are computed from, to ``known``."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in known:
            known.add(node)
            waiting += node.all_input_nodes


def column(vector: Tensor, like: Tensor) -> Tensor:
    """``vector`` in the shape that gives each row of ``like`` one entry."""
    return along(vector, 0, like.dim())


def zeroed(rows: Tensor, mask: Tensor) -> Tensor:
    """``rows``, with zeros in those that ``mask`` leaves out. No gradient passes there either."""
    return rows & column(mask, rows) if rows.dtype == torch.bool else torch.where(column(mask, rows), rows, 0)


def marked(index: Tensor, flags: Optional[Tensor], rows: int) -> Tensor:
    """Which of ``rows`` rows some entry of ``index`` points at, among the entries that have one of the ``flags``."""
    places = index if flags is None else torch.where(flags, index, rows)
    return index.new_zeros(rows + 1, dtype=torch.bool).scatter(0, places.long(), True)[:rows]


def summed(base: Tensor, index: Tensor, source: Tensor) -> Tensor:
    return base.scatter_add(0, column(index.long(), source).expand(source.shape), source)
