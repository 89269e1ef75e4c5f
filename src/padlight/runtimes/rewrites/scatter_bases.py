"""Letting a sum by index start from what is added to it. On a GPU, the zeros and the addition are a kernel each."""

from typing import Any, Optional, Set

from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.compat import Operator
from padlight.passes.editing import aten, insert
from padlight.passes.patterns import column, is_zero, masking, shape_of
from padlight.runtimes.rewrites.plain import plain_nodes
from padlight.tracing.fx_queries import is_view
from padlight.tracing.prune import prune

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_GATHERS = {aten.scatter_add.default: aten.gather.default, aten.index_add.default: aten.index_select.default}


def fold_into_scatters(module: GraphModule) -> None:
    """A mask between the sum and a product would be a kernel too, so the terms are masked instead."""
    plain = plain_nodes(module)
    for node in list(module.graph.nodes):
        if node.target is not aten.add.Tensor or node.kwargs or node not in plain:
            continue
        for total, addend in (node.args, node.args[::-1]):
            if _is_sum_from_zero(total, node, plain) and addend is not total and addend in plain:
                mask = _mask_before_product(node, plain)
                last = node if mask is None else next(iter(node.users))
                folded = insert(last, _sum_onto, addend, mask, total.target, *total.args)
                last.replace_all_uses_with(folded)
                plain.add(folded)
                break
    prune(module.graph)


def _is_sum_from_zero(node: Any, user: Node, plain: Set[Node]) -> bool:
    if node not in plain or node.target not in _GATHERS or node.kwargs or len(node.users) > 1:
        return False
    base, _, index, source = node.args
    is_whole = shape_of(index) == (shape_of(source) if node.target is aten.scatter_add.default else shape_of(index)[:1])
    is_alike = shape_of(node) == shape_of(user) and node.meta["val"].dtype == user.meta["val"].dtype
    return is_whole and is_alike and (is_zero(base) or base.target in (aten.new_zeros.default, aten.zeros.default))


def _mask_before_product(node: Node, plain: Set[Node]) -> Optional[Node]:
    user = next(iter(node.users)) if len(node.users) == 1 else None
    found = masking(user) if user in plain else None
    return found.mask if found and user and _is_operand(user) else None


def _is_operand(node: Node) -> bool:
    return any(user.target in _PRODUCTS or (is_view(user) and _is_operand(user)) for user in node.users)


def _sum_onto(
    addend: Tensor, mask: Optional[Tensor], scatter: Operator, zeros: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor:
    base = addend.to(zeros.dtype).expand(zeros.shape)
    if mask is not None:
        kept = column(mask, base).expand(base.shape)
        base, source = base.where(kept, 0), source.where(_GATHERS[scatter](kept, dim, index), 0)
    return scatter(base.contiguous(), dim, index, source)
