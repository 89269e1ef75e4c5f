"""A pass that multiplies by weights where there are fewest rows.

Masking, scaling, gathering and summing rows all commute with a product, so a product can move along a chain of them.
A product of a concatenation or of a sum is a sum of products, each of which can move by itself.
"""

from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.passes import patterns
from padlight.passes.editing import aten, insert, is_discrete, put_in_order
from padlight.passes.patterns import column, is_zero, marked, masking, shape_of, summed, vector_of, zeroed
from padlight.passes.work import PER_ENTRY, PER_INDEXED_ENTRY
from padlight.tracing.prune import prune

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_WORTH = 0.85  # Of the present work, what a new order may take.


class Link(NamedTuple):
    """A linear function of the rows of ``source``: a mask, mul, div, gather or sum, by the vector ``by``."""

    kind: str
    source: Node
    by: Node
    rows: int  # Of its result.


class Term(NamedTuple):
    """A part of a product's input: ``chain`` applied to ``source``. It meets these rows of the weight, with signs."""

    source: Node
    chain: Tuple[Link, ...]
    parts: Tuple[Tuple[int, int], ...]


def move_products(module: GraphModule) -> None:
    has_gradient = patterns.following_weights(module.graph, differentiably=True)
    for node in list(module.graph.nodes):
        is_product = node.target in _PRODUCTS and not node.kwargs and node.users
        is_plain = is_product and all(len(shape_of(bias)) == 1 for bias in node.args[:-2])
        if is_plain and node.meta["val"].dtype in (torch.float32, torch.float64):
            product = _Product(node, has_gradient)
            if product.move_earlier() or product.move_later():
                module.meta["is_faster"] = True
                prune(module.graph)
                has_gradient = patterns.following_weights(module.graph, differentiably=True)


def link_of(node: Any) -> Optional[Link]:
    if len(shape_of(node)) != 2:
        return None
    rows, masked, gather, scatter = shape_of(node)[0], masking(node), patterns.gather(node), patterns.scatter(node)
    if masked:
        return Link("mask", masked.source, masked.mask, rows)
    if gather:
        return Link("gather", gather.table, gather.index, rows)
    if scatter and not scatter.reduce and is_zero(scatter.base):
        return Link("sum", node.args[3], scatter.index, rows)
    orders = {aten.mul.Tensor: (node.args, node.args[::-1]), aten.div.Tensor: (node.args,)}.get(node.target, ())
    for source, factor in orders:
        is_alike = all(shape_of(each)[:1] == (rows,) and len(shape_of(each)) == 2 for each in (source, factor))
        is_alike = is_alike and source.meta["val"].dtype == factor.meta["val"].dtype
        vector = (vector_of(factor) or (factor if shape_of(factor)[1] == 1 else None)) if is_alike else None
        if vector is not None and shape_of(source) == shape_of(node) and shape_of(node)[1] > 1:
            return Link("mul" if node.target is aten.mul.Tensor else "div", source, vector, rows)
    return None


class _Product:
    def __init__(self, node: Any, has_gradient: Set[Node]) -> None:
        self.node = node
        *self.bias, self.input, self.weight = node.args
        self.inner, self.columns = shape_of(self.weight)
        self.has_gradient = has_gradient

    def move_earlier(self) -> bool:
        """Multiply the tables that the input's rows are gathered from."""
        merged: Dict[Tuple[Node, Tuple[Link, ...]], Tuple[Tuple[int, int], ...]] = {}
        for term in self._terms(self.input, (), 0, 1):
            merged[term[:2]] = merged.get(term[:2], ()) + term.parts
        terms = [self._best(Term(*key, parts)) for key, parts in merged.items()]
        rows = shape_of(self.node)[0]
        present = self._multiplying(self.input, rows) + sum(self._moving(*key, shape_of(key[0])[1]) for key in merged)
        present += (len(terms) > 1) * 2 * PER_ENTRY * shape_of(self.input).numel()
        if sum(work for work, _, _ in terms) > _WORTH * present or not any(_is_indexed(t.chain) for _, _, t in terms):
            return False
        results = [self._term(before, term) for _, before, term in terms]
        self.node.replace_all_uses_with(self._insert(lambda first, *others: sum(others, first), *results, *self.bias))
        return True

    def move_later(self) -> bool:
        """Multiply the sums that the result's rows go to."""
        node = self.node
        chain: List[Link] = []
        while len(node.users) == 1 and not (chain and chain[-1].kind == "sum"):
            (user,), link = node.users, link_of(next(iter(node.users)))
            if link is None or link.source is not node:
                return False
            node, chain = user, [*chain, link]
        if not chain or chain[-1].kind != "sum":
            return False
        present = self._multiplying(self.input, shape_of(self.node)[0]) + self._moving(self.node, chain, self.columns)
        if (
            self._moving(self.input, chain, self.inner) + self._multiplying(node, chain[-1].rows, chain)
            > _WORTH * present
        ):
            return False
        sums, flags = self._through(self.input, chain), None
        for link in chain:
            flags = self._flags_after(link, flags)
        result = self._insert(torch.mm, sums, self.weight)
        if self.bias:
            counts = self._through(self._insert(lambda x: x.new_ones(len(x), 1), self.input), chain)
            result = self._insert(lambda x, counts, bias: x + counts * bias, result, counts, *self.bias)
        node.replace_all_uses_with(self._insert(zeroed, result, flags))
        put_in_order(node.graph)
        return True

    def _terms(self, node: Any, chain: Tuple[Link, ...], start: int, sign: int) -> Iterator[Term]:
        """The parts of ``node``, which ``chain`` takes to the columns of the input from ``start`` on."""
        link = link_of(node)
        is_shared = link and len(node.users) > 1 and _is_indexed((link, *chain), "sum")  # That sum would be made twice.
        if link and not is_shared and not _is_indexed(chain, "gather"):
            yield from self._terms(link.source, (link, *chain), start, sign)
        elif _is_indexed(chain):
            yield Term(node, chain, ((start, sign),))
        elif node.target is aten.cat.default and node.args[1:] in ((1,), (-1,)) and self._has_parts(node, node.args[0]):
            for part in node.args[0]:
                yield from self._terms(part, chain, start, sign)
                start += shape_of(part)[1]
        elif self._is_sum_of_gathers(node):
            yield from self._terms(node.args[0], chain, start, sign)
            yield from self._terms(node.args[1], chain, start, -sign if node.target is aten.sub.Tensor else sign)
        else:
            yield Term(node, chain, ((start, sign),))

    def _has_parts(self, node: Node, parts: Sequence[Node]) -> bool:
        return all(len(shape_of(each)) == 2 and each.meta["val"].dtype == node.meta["val"].dtype for each in parts)

    def _is_sum_of_gathers(self, node: Any) -> bool:
        """Data such as positions may lie far from the origin, where a difference of products would lose digits.

        What follows from a product has been rounded as coarsely before.
        """
        if node.target not in (aten.add.Tensor, aten.sub.Tensor) or node.kwargs or not _follows_products(node):
            return False
        if not self._has_parts(node, node.args) or any(shape_of(each) != shape_of(node) for each in node.args):
            return False
        return all(_is_indexed(term.chain, "gather") for each in node.args for term in self._terms(each, (), 0, 1))

    def _best(self, term: Term) -> Tuple[float, Tuple[Link, ...], Term]:
        """The least work for a term, and its chain before and after the product."""
        source, chain, width = term.source, term.chain, shape_of(term.source)[1]
        last = self._moving(source, chain, width) + self._multiplying(source, shape_of(self.node)[0])
        first = self._multiplying(source, shape_of(source)[0]) + self._moving(self.node, chain, self.columns)
        if first < last and _is_indexed(chain, "gather"):
            return first, (), term
        return last, chain, term._replace(chain=())

    def _multiplying(self, source: Node, rows: int, chain: Sequence[Link] = ()) -> int:
        """The work of the product of ``rows`` rows as wide as ``source``, or with a ``chain`` as the input."""
        inputs = [self.input, *(link.by for link in chain)] if chain else [source]
        passes = 1 + (self.weight in self.has_gradient) + (not self.has_gradient.isdisjoint(inputs))
        return passes * 2 * rows * shape_of(inputs[0])[1] * self.columns

    def _moving(self, source: Node, chain: Sequence[Link], width: int) -> int:
        """The work of ``chain`` on rows of this ``width``. A gather and its sum are one pass."""
        entries = max((shape_of(link.by)[0] for link in chain if link.kind in ("gather", "sum")), default=0)
        passes = 1 + (not self.has_gradient.isdisjoint([source, *(link.by for link in chain)]))
        return passes * PER_INDEXED_ENTRY * entries * width

    def _term(self, before: Sequence[Link], term: Term) -> Node:
        width = shape_of(term.source)[1]

        def part(weight: Tensor) -> Tensor:
            first, *others = (
                weight[at : at + width] if sign > 0 else -weight[at : at + width] for at, sign in term.parts
            )
            return sum(others, first)

        # Rows that a mask keeps from the result may be NaN, and must not reach the weight's gradient.
        reaching: List[Optional[Node]] = [None]
        for link in reversed(term.chain):
            reaching.insert(0, self._flags_before(link, reaching[0]))
        rows = self._zeroed(self._through(term.source, before), reaching[0])
        result = self._insert(torch.mm, rows, self._insert(part, self.weight))
        for link, flags in zip(term.chain, reaching[1:]):
            result = self._through(result, [link])
            result = self._zeroed(result, flags) if link.kind == "gather" else result
        return result

    def _flags_before(self, link: Link, flags: Optional[Node]) -> Optional[Node]:
        """Which rows of the link's source reach those of its result that have one of the ``flags``."""
        if link.kind == "gather":
            return self._insert(marked, link.by, flags, shape_of(link.source)[0])
        if link.kind == "sum":
            return flags and self._insert(torch.index_select, flags, 0, link.by)
        return self._flags_after(link, flags)

    def _flags_after(self, link: Link, flags: Optional[Node]) -> Optional[Node]:
        """Which rows of the link's result are reached by those of its source that have one of the ``flags``."""
        if link.kind == "gather":
            return flags and self._insert(torch.index_select, flags, 0, link.by)
        if link.kind == "sum":
            return self._insert(marked, link.by, flags, link.rows)
        if link.kind == "mask":
            return link.by if flags in (None, link.by) else self._insert(torch.bitwise_and, flags, link.by)
        return flags

    def _zeroed(self, rows: Node, flags: Optional[Node]) -> Node:
        return self._insert(zeroed, rows, flags) if flags and self.node in self.has_gradient else rows

    def _through(self, rows: Node, chain: Sequence[Link]) -> Node:
        for link in chain:
            rows = self._insert(_applied, link.kind, rows, link.by, link.rows)
        return rows

    def _insert(self, function: Any, *args: object) -> Node:
        return insert(self.node, function, *args)


def _follows_products(wanted: Node) -> bool:
    found: Set[Node] = set()
    for node in wanted.graph.nodes:
        is_joined = node.target in (aten.cat.default, aten.stack.default) or node is wanted
        sources = [each in found for each in node.all_input_nodes]
        is_whole = is_discrete(node.meta.get("val"))
        if node.target in _PRODUCTS or (sources and not is_whole and (all if is_joined else any)(sources)):
            found.add(node)
    return wanted in found


def _is_indexed(chain: Sequence[Link], *kinds: str) -> bool:
    return any(link.kind in (kinds or ("gather", "sum")) for link in chain)


def _applied(kind: str, rows: Tensor, by: Tensor, count: int) -> Tensor:
    if kind == "gather":
        return rows.index_select(0, by)
    if kind == "sum":
        return summed(torch.full((count, rows.size(1)), 0, dtype=rows.dtype, device=rows.device), by, rows)
    return zeroed(rows, by) if kind == "mask" else getattr(torch, kind)(rows, column(by, rows))
