"""A pass that computes only the rows that reach a result, as an expert trims the layers on a sampled graph.

A selection whose slots are mostly padding, such as the edges within a radius, shrinks in the same way.
"""

import functools
import operator
from typing import Any, Dict, List, Optional, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from padlight.passes import patterns
from padlight.passes.demands import Demands, total
from padlight.passes.editing import aten, insert, put_in_order
from padlight.passes.patterns import Scatter, column, is_float, is_prefix, masking, shape_of, summed, zeroed
from padlight.passes.rows import Capacities, Rows, converted, resized
from padlight.passes.rowwise import is_pointwise, num_rows, row_operands, with_rows
from padlight.passes.work import work_of
from padlight.tracing.fx_queries import outputs_of
from padlight.tracing.prune import prune

_LEAST_SHARE = 0.1  # Of the step's work.


def trim_rows(capacities: Capacities, least_saving: float, module: GraphModule) -> None:
    """``least_saving`` is the work that repays reading the counts of rows after each replay."""
    nodes, outputs = list(module.graph.nodes), outputs_of(module)
    demands = Demands(module, capacities)
    saved = sum(work_of(node) * (1 - rows.capacity / num_rows(node)) for node, rows in demands.stored.items())
    is_trimmed = saved > max(_LEAST_SHARE * sum(map(work_of, nodes)), least_saving)
    module.meta.update({"is_faster": True} if is_trimmed else {})
    trimming = _Trimming(module, demands, nodes[:-1] if is_trimmed else [])
    for place in module.meta["cut"]:  # The host cuts these outputs to their real rows.
        source, _ = masking(outputs[place]) or (outputs[place], None)
        if source not in trimming.trimmed or demands.stored[source].is_prefix:
            outputs[place] = trimming.trimmed.get(source, source)
    nodes[-1].args = (outputs,)
    nodes[-1].kwargs = {"needs": [(rows.count, rows.capacity) for rows in trimming.used if rows]}
    trimming.finish()


class _Trimming:
    """Computes each of ``nodes`` anew that is trimmed, or reads one that is.

    A slot that is not needed is like padding. It may hold NaN, so it is masked wherever it could hand a gradient to a
    weight or to another row.
    """

    def __init__(self, module: GraphModule, demands: Demands, nodes: List[Node]) -> None:
        self.module, self.demands = module, demands
        self.has_gradient = patterns.following_weights(module.graph, differentiably=True)
        self.trimmed: Dict[Node, Any] = {}
        self.replaced: Dict[Node, Node] = {}
        self.used: Dict[Optional[Rows], None] = {}
        self.converted: Dict[Tuple[Node, Optional[Rows]], Node] = {}
        for node in nodes:
            self.insert = functools.partial(insert, node)
            self.node, rows = node, demands.stored.get(node)
            if rows:
                self.used[rows], self.trimmed[node] = None, self._rebuilt(node, rows)
            elif demands.entries.get(node, (None, None))[1] or self._reads_trimmed(node):
                self.replaced[node] = self._rebuilt(node, None)

    def finish(self) -> None:
        for old, new in self.replaced.items():
            old.replace_all_uses_with(new)
        put_in_order(self.module.graph)
        prune(self.module.graph, dropped=set(self.trimmed))
        assert set(self.trimmed).isdisjoint(self.module.graph.nodes), "A trimmed tensor is still computed in full."

    def _reads_trimmed(self, node: Node) -> bool:
        """A sum demands its terms from before their mask, so the masked ones may be trimmed for another reader."""
        is_reader = patterns.gather(node) is not None or node in self.demands.entries
        return is_reader and any(each in self.trimmed for each in node.all_input_nodes)

    def _rebuilt(self, node: Any, rows: Optional[Rows]) -> Any:
        gather, scatter = patterns.gather(node), patterns.scatter(node)
        if gather:
            index, held = self._on(gather.index, rows), self.demands.stored.get(gather.table)
            index = held.locate(node, index) if held else index
            found = self.insert(torch.index_select, self.trimmed.get(gather.table, gather.table), 0, index)
            return self._sealed(found, rows, node in self.has_gradient)
        if scatter:
            return self._scattered(scatter, rows)
        terms = total(node)
        if terms:
            return self.insert(node.target, self._terms(terms.source), *node.args[1:], **node.kwargs)
        if node.target is operator.getitem:
            return self._sealed(self.trimmed[node.args[0]][node.args[1]], rows, self._has_weights(node.args[0]))
        terms = masking(node)
        if rows and is_float(node) and terms and terms.mask in self.demands.within.get(rows.flags, ()):
            return self._on(terms.source, rows)
        return self._on(node.args[0], rows) if is_prefix(node) else self._row_by_row(node, rows)

    def _row_by_row(self, node: Any, rows: Optional[Rows]) -> Any:
        operands, has_weights = row_operands(node) or [], self._has_weights(node)

        def argument(each: Node) -> Node:
            if each in operands:
                is_index = each in self.trimmed and not is_float(each)
                return self._sealed(self._on(each, rows), rows, not is_pointwise(node) and (has_weights or is_index))
            if rows and is_pointwise(node) and each in self.has_gradient:
                shape = [-1] + [1] * (len(shape_of(node)) - 1)
                return self.insert(lambda x, needed: torch.where(needed.view(shape), x, 0), each, rows.needed)
            return each

        args, kwargs = map_arg((with_rows(node, rows.capacity) if rows else node.args, node.kwargs), argument)
        result = self.insert(node.target, *args, **kwargs)
        if not isinstance(result, Node):
            return result
        result = self.insert(Tensor.to, result, node.meta["val"].dtype)  # A scalar with rows may promote it.
        return self._sealed(result, rows, has_weights and not is_pointwise(node))

    def _scattered(self, scatter: Scatter, rows: Optional[Rows]) -> Node:
        flags, entries = self.demands.entries[self.node]
        base, index = self._on(scatter.base, rows), self._on(scatter.index, entries)
        index = rows.locate(self.node, index) if rows else index
        if not scatter.reduce:
            return self.insert(summed, base, index, self._terms(scatter.source))
        source, needed = self._on(scatter.source, entries), entries.needed if entries else flags
        return self.insert(_reduced, base, index, source, needed, scatter.reduce, scatter.include_self)

    def _terms(self, source: Node) -> Node:
        flags, entries = self.demands.entries[self.node]
        return self.insert(zeroed, self._on(source, entries), entries.needed if entries else flags)

    def _has_weights(self, node: Node) -> bool:
        return not self.has_gradient.isdisjoint(set(node.all_input_nodes) - set(row_operands(node) or ()))

    def _sealed(self, tensor: Node, rows: Optional[Rows], is_needed: bool) -> Node:
        return self.insert(zeroed, tensor, rows.needed) if rows and is_needed else tensor

    def _on(self, node: Any, rows: Optional[Rows]) -> Node:
        """The values of ``node`` on ``rows``."""
        held, self.used[rows] = self.demands.stored.get(node), None
        if node.target is aten.full.default:
            return self.insert(node.target, *with_rows(node, rows.capacity if rows else num_rows(node)), **node.kwargs)
        if (node, rows) not in self.converted:
            found = converted(self.node, self.trimmed.get(node, node), held, rows, num_rows(node))
            self.converted[node, rows] = self._sealed(found, rows, held is not rows and node in self.has_gradient)
        return self.converted[node, rows]


def _reduced(base: Tensor, index: Tensor, source: Tensor, needed: Tensor, reduce: str, include_self: bool) -> Tensor:
    """The entries that are not needed go to a spare row."""
    places = column(torch.where(needed, index.long(), len(base)), source).expand(source.shape)
    return resized(base, len(base) + 1).scatter_reduce(0, places, source, reduce, include_self=include_self)[:-1]
