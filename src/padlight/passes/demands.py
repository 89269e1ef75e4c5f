"""Which rows of each tensor reach a result.

Going backwards through a graph, each tensor gets vectors of flags on the rows that are needed. They are nodes, which
every replay computes, so nothing is assumed of a loader. The example batch only tells how many slots the rows take.
"""

import functools
import operator
from typing import Any, Callable, Dict, FrozenSet, Optional, Set, Tuple

from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.passes import patterns
from padlight.passes.editing import aten, insert
from padlight.passes.patterns import Masking, is_float, marked, masking, shape_of
from padlight.passes.rows import Capacities, Rows, converted, example_values, resized
from padlight.passes.rowwise import num_rows, row_operands
from padlight.tracing.fx_queries import is_random

Demand = FrozenSet[Node]  # Vectors of flags. A row is needed if one of them has its flag, or if there are none.
_ALL: Demand = frozenset()


class Demands:
    """The analysis of one graph.

    Attributes:
        stored: The rows to compute, for each node that needs clearly fewer than it has.
        entries: For a node that adds up or scatters rows, the flags of those that matter, and their ``Rows``.
        within: For a vector of flags, the masks that are known to be True wherever it is.
    """

    def __init__(self, module: GraphModule, capacities: Capacities) -> None:
        self.stored: Dict[Node, Rows] = {}
        self.entries: Dict[Node, Tuple[Optional[Node], Optional[Rows]]] = {}
        self.within: Dict[Node, Set[Node]] = {}
        self._choose = functools.partial(capacities.choose, samples=module.meta["samples"])
        self._sized = module.meta["sized"]
        self._value_of = example_values(module)
        self._learned = patterns.following_weights(module.graph, differentiably=False)
        self._wanted: Dict[Node, Demand] = {}
        self._whole: Set[Node] = set()  # What flags are computed from, and so cannot depend on them.
        self._rows: Dict[Demand, Optional[Rows]] = {_ALL: None}
        self._made: Dict[Tuple[object, ...], Node] = {}
        self._read: Dict[Tuple[Node, Demand, int], Demand] = {}
        self._hit: Dict[Node, Tuple[Node, Demand]] = {}  # For the flags of a scatter's entries, where those go.
        nodes = list(module.graph.nodes)
        self._end = nodes[-1]
        for self._node in reversed(nodes):
            if self._node in self._wanted or not self._node.users:
                for operand, demand in self._demands_of(self._node):
                    earlier = self._wanted.get(operand, demand)
                    self._wanted[operand] = earlier | demand if earlier and demand else _ALL

    def _demands_of(self, node: Any) -> Tuple[Tuple[Node, Demand], ...]:
        """What ``node`` needs of each node that it reads."""
        gather, scatter, operands = patterns.gather(node), patterns.scatter(node), row_operands(node)
        added = total(node)
        if node in self._whole or not (gather or scatter or added or operands is not None):
            return tuple((each, _ALL) for each in node.all_input_nodes)
        demand = self._wanted.get(node, _ALL)
        if node.target is operator.getitem:
            return ((node.args[0], demand),)
        rows = self._rows_for(demand) if self._is_worth_trimming(node) else None
        # Only a prefix of random draws is the same as in the eager step that a trace is compared with.
        if rows is None or (not rows.is_prefix and is_random(node.target, node.args, node.kwargs)):
            demand = _ALL
        else:
            self.stored.update(dict.fromkeys([node, *(n for n in node.users if n.target is operator.getitem)], rows))
        if gather:
            return (gather.table, self._read_by(*gather, demand)), (gather.index, _ALL)
        if scatter:
            terms = self._of_terms(scatter.source, scatter.mask, scatter.index, demand)
            return (scatter.base, demand), (scatter.index, _ALL), *terms
        if operands is None:
            assert added is not None
            return self._of_terms(added.source, added.mask, None, _ALL)
        mask = patterns.row_mask(node)
        if mask is not None and not demand and node.args[1] in operands:
            return *self._of_terms(node.args[1], mask, None, _ALL), (node.args[0], _ALL), (node.args[2], _ALL)
        return tuple((each, demand if each in operands else _ALL) for each in node.all_input_nodes)

    def _of_terms(
        self, source: Node, mask: Optional[Node], index: Optional[Node], demand: Demand
    ) -> Tuple[Tuple[Node, Demand], ...]:
        """A row of ``source`` is needed if ``mask`` lets it through, and its ``index`` is a row in ``demand``."""
        flags = mask
        if index is not None and demand:
            flags = self._make(_looked_up, self._flags(demand), index, mask)
            self._hit[flags] = index, demand
            patterns.ancestors([flags], self._whole)
        if flags is not None and mask is not None:
            self.within.setdefault(flags, set()).add(mask)
        is_sized = flags is mask and num_rows(source) in self._sized
        own = frozenset([flags]) if flags is not None and not is_sized and self._is_worth_trimming(source) else _ALL
        rows = self._rows_for(own)
        self.entries[self._node] = flags, rows
        return (source, own if rows else _ALL), *([] if mask is None else [(mask, _ALL)])

    def _read_by(self, table: Node, index: Node, demand: Demand) -> Demand:
        """The rows of ``table`` that the entries of ``index`` in ``demand`` read."""
        if not self._is_worth_trimming(table):
            return _ALL
        if (index, demand, num_rows(table)) not in self._read:
            self._read[index, demand, num_rows(table)] = self._newly_read_by(table, index, demand)
        return self._read[index, demand, num_rows(table)]

    def _newly_read_by(self, table: Node, index: Node, demand: Demand) -> Demand:
        # A softmax reads the sums that its own entries have gone to.
        hits = [self._hit.get(flags, (None, _ALL)) for flags in demand]
        known = frozenset().union(*(rows for _, rows in hits))
        if hits and all(each is index for each, _ in hits) and max(map(num_rows, known)) <= num_rows(table):
            return known
        entries = self._rows[demand]
        index = converted(self._end, index, None, entries, num_rows(index))
        read = frozenset([self._make(marked, index, entries and entries.needed, num_rows(table))])
        return read if self._rows_for(read) else _ALL

    def _is_worth_trimming(self, node: Node) -> bool:
        """Indices, and single numbers such as degrees, cost no more than their flags would."""
        is_wide = is_float(node) and shape_of(node).numel() > num_rows(node)
        return node.op == "call_function" and (is_wide or node in self._learned)

    def _rows_for(self, demand: Demand) -> Optional[Rows]:
        if demand not in self._rows:
            flags: Any = self._flags(demand)
            choice = self._choose(f"{self._node.name} {len(demand)} {num_rows(flags)}", self._value_of(flags))
            self._rows[demand] = choice and Rows(self._end, flags, choice)
            patterns.ancestors([flags] if choice else [], self._whole)
        return self._rows[demand]

    def _flags(self, demand: Demand) -> Optional[Node]:
        parts = sorted(demand, key=operator.attrgetter("name"))
        if len(parts) < 2:
            return parts[0] if parts else None
        flags = self._make(_any, *parts)
        self.within[flags] = set.intersection(*(self.within.get(part, set()) for part in parts))
        return flags

    def _make(self, function: Callable[..., Tensor], *args: object) -> Node:
        key = function, *args
        if key not in self._made:
            self._made[key] = insert(self._end, function, *args)
        return self._made[key]


def total(node: Any) -> Optional[Masking]:
    """The terms of a masked sum over all rows."""
    terms = masking(node.args[0]) if node.target in (aten.sum.default, aten.sum.dim_IntList) else None
    dims = (*node.args, None, None)[1] or [0]
    return terms if terms and 0 in [dim % len(shape_of(terms.source)) for dim in dims] else None


def _any(*vectors: Tensor) -> Tensor:
    return functools.reduce(operator.or_, (resized(each, max(map(len, vectors))) for each in vectors))


def _looked_up(flags: Tensor, index: Tensor, mask: Optional[Tensor]) -> Tensor:
    found = flags.index_select(0, index.clamp(0, len(flags) - 1)) & (index < len(flags))
    return found if mask is None else found & mask
