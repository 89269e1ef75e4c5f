"""Loops and products that end after the last row in use, so that the margin of a learned capacity costs no time.

The tail of a tensor is its rows after the last one that a mask keeps, and its head is the rest. A node that works row
by row is cut to its head if its tail is zero, or read by no one. Its ``meta`` stays that of the whole tensor, so that
later rewrites choose by the capacity.
"""

from collections import Counter
from typing import Any, Collection, Dict, List, Optional, Sequence, Set, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.passes import patterns
from padlight.passes.editing import aten
from padlight.passes.rowwise import num_rows, row_operands, with_rows
from padlight.runtimes.rewrites.indexing import share_indices
from padlight.runtimes.rewrites.segments import viewed
from padlight.tracing.fx_queries import is_random, is_view, name_of, written_in

STEP = 64  # A head has a multiple of so many rows, which leaves vector loops and blocks no remainder.
LEAST_ENTRIES = 1 << 22  # In all tensors that are cut. Fewer do not repay the longer time to compile.


def skip_spare_slots(module: GraphModule, capacities: Collection[int]) -> bool:
    """For each of the ``capacities``, cut by its most frequent mask. Return whether anything was cut."""
    share_indices(module)  # So that equal masks are one node.
    masks = Counter(found.mask for found in map(patterns.masking, module.graph.nodes) if found)
    by_slots = {num_rows(mask): mask for mask, _ in reversed(masks.most_common())}
    is_cut = False
    for slots in sorted(by_slots.keys() & capacities):
        if slots > STEP and slots % STEP == 0:
            tails = _Tails(module, by_slots[slots])
            if sum(node.meta["val"].numel() for node in tails.cut if not is_view(node)) >= LEAST_ENTRIES:
                tails.drop()
                is_cut = True
    module.recompile()
    return is_cut


class _Tails:
    """Finds the tails that need not be computed, from the last node backwards.

    Attributes:
        heads: For each node, the arguments of which it reads only the head.
        cut: The nodes that compute only their own head.
    """

    def __init__(self, module: GraphModule, mask: Any) -> None:
        self.graph, self.mask, self.slots, self.changed = module.graph, mask, num_rows(mask), written_in(module)
        self.heads: Dict[Node, List[Node]] = {}
        self.cut: Set[Node] = set()
        if viewed(mask) in self.changed:
            return
        if patterns.is_prefix(mask) and mask.args[0].op == "call_function":
            mask.args[0].append(mask)  # Only what comes after the mask can be cut.
        for node in reversed(self.graph.nodes):
            if node is mask:
                break
            if node.op == "call_function" and node not in self.heads and self._is_pure(node):
                own = self._row_operands(node) if self._is_unread(node) or self._is_zero(node) else None
                self.heads[node] = self._terms(node) if own is None else own
                self.cut.update(() if own is None else [node])

    def drop(self) -> None:
        nodes = list(self.graph.nodes)
        with self.graph.inserting_before(next(node for node in nodes if node in self.cut or self.heads.get(node))):
            rows = self.graph.call_function(_rows_in_use, (self.mask,))
        rows.meta["val"] = self.slots
        resized: Dict[Node, Node] = {}
        for node in nodes:
            for each in () if _takes_only_type(node) else node.all_input_nodes:
                if (each in self.cut) != (each in self.heads.get(node, ())):
                    if each not in resized:
                        how: Tuple[Any, Any] = (_whole, self.slots) if each in self.cut else (_head, rows)
                        with self.graph.inserting_before(node):
                            resized[each] = self.graph.call_function(how[0], (each, how[1]))
                        resized[each].meta.update(val=each.meta["val"], is_head=each not in self.cut)
                    node.replace_input_with(each, resized[each])
            if node in self.cut:
                node.args = with_rows(node, rows)  # type: ignore[arg-type]
            elif node.target is aten.sum.dim_IntList and self.heads.get(node) and not node.kwargs:
                node.target = _sum_in_blocks if node.meta["val"].dtype == torch.float32 else node.target

    def _is_pure(self, node: Node) -> bool:
        is_changed = any(viewed(each) in self.changed for each in (node, *node.all_input_nodes))
        return not (is_changed or compat.writes_in_place(node.target) or is_random(node.target, node.args, node.kwargs))

    def _is_unread(self, node: Node) -> bool:
        return all(node in self.heads.get(user, ()) or _takes_only_type(user) for user in node.users)

    def _is_zero(self, node: Any) -> bool:
        """Whether its tail is, in a tensor whose layout a filled copy would keep."""
        if num_rows(node) != self.slots or node in self.changed:
            return False
        found = patterns.masking(node)
        is_masked = found.mask is self.mask if found else patterns.is_reshape(node) and self._is_zero(node.args[0])
        return is_masked and node.meta["val"].is_contiguous()

    def _row_operands(self, node: Any) -> Optional[List[Node]]:
        if num_rows(node) != self.slots or not isinstance(node.meta["val"], Tensor):
            return None
        if node.target in (aten.gather.default, aten.index_select.default) and node.args[1] == 0:
            return None if node.args[0] is node.args[2] else [node.args[2]]
        if patterns.is_reshape(node):
            return [node.args[0]] if num_rows(node.args[0]) == self.slots else None
        is_other = patterns.is_prefix(node) or name_of(node.target) == "getitem"
        return None if is_other else row_operands(node)

    def _terms(self, node: Any) -> List[Node]:
        """The arguments of a sum or a maximum over rows, if their tails make no difference to it."""
        args = node.args
        if node.target is aten.sum.dim_IntList and 0 in (args[1] or ()):
            return [args[0]] if self._is_zero(args[0]) else []
        if node.target is aten.mm.default and args[0].target is aten.t.default:
            return self._factors(node) if self._is_zero(args[0].args[0]) or self._is_zero(args[1]) else []
        if node.target is aten.scatter_reduce.two and args[1] == 0:
            index = args[2].args[0] if args[2].target is aten.expand.default else args[2]
            is_spare = patterns.without_spare_row(node, index)[1] is self.mask
        else:
            is_sum = node.target in (aten.scatter_add.default, aten.index_add.default) and args[1] == 0
            is_spare = is_sum and self._is_zero(args[3])
        is_alike = is_spare and num_rows(args[2]) == num_rows(args[3]) and args[0] not in args[2:4]
        return list(args[2:4]) if is_alike else []

    def _factors(self, product: Any) -> List[Node]:
        """It gets a transpose of its own, which is the one node to be cut in its columns."""
        shared, right = product.args
        with self.graph.inserting_before(product):
            left = self.graph.node_copy(shared)
        product.update_arg(0, left)
        if not shared.users:
            self.graph.erase_node(shared)
        self.heads[left] = left.all_input_nodes
        self.cut.add(left)
        return [left, right]


def _takes_only_type(node: Node) -> bool:
    return name_of(node.target).startswith("new_")


def _rows_in_use(mask: Tensor) -> int:
    steps: Any = (torch.where(mask, torch.arange(len(mask), device=mask.device), 0).max() // STEP + 1).item()
    compat.promise_range(steps, 1, len(mask) // STEP)
    return steps * STEP


def _head(tensor: Tensor, rows: int) -> Tensor:
    """As no operator of torch's, so that other rewrites do not take it for the tensor that it is a view of."""
    return tensor[:rows]


def _sum_in_blocks(head: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """Inductor adds up a long run in parts only if it knows its length, and would otherwise lose digits."""
    blocks = head.reshape(head.size(0) // STEP, STEP, *head.shape[1:])
    return blocks.sum([dim % head.dim() + 1 for dim in dims], keepdim).sum(0)


def _whole(head: Tensor, slots: int) -> Tensor:
    return F.pad(head, (0, 0) * (head.dim() - 1) + (0, slots - head.size(0)))
