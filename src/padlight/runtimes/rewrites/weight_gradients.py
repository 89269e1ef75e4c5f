"""The gradients of several linear layers at once. Each alone is too small to fill a GPU, and nothing waits for it."""

from collections import defaultdict
from typing import Dict, Hashable, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.passes.editing import aten, insert, put_in_order
from padlight.passes.patterns import shape_of
from padlight.runtimes.rewrites.plain import column_sums, extended, plain_nodes
from padlight.runtimes.rewrites.thin_products import THIN
from padlight.tracing.fx_queries import is_view
from padlight.tracing.prune import prune

_MOST_ENTRIES = 1 << 20  # Of a layer's operands and result. Copying more would take as long as the starts it saves.
_FEWEST, _MOST = 3, 8  # Layers in a batch. Inductor stacks up to eight tensors in one kernel.
_MOST_PARTS, _ROWS_IN_A_PART = 7, 128  # Inductor adds up to seven terms without a kernel of their own.


class _Layer(NamedTuple):
    """``weight`` is ``left.t() @ right``, and ``bias`` is the sum of the rows of ``left``."""

    left: Node
    right: Node
    weight: Node
    bias: Optional[Node]


def batch_weight_gradients(module: GraphModule) -> None:
    """Layers of one shape share a ``bmm`` and a sum. A thin layer gets both of its gradients from one product."""
    plain = plain_nodes(module)
    by_shape: Dict[Hashable, List[_Layer]] = defaultdict(list)
    made: Dict[Node, Node] = {}
    for layer in filter(None, (_layer_of(node, plain) for node in list(module.graph.nodes))):
        (rows, outputs), inputs = shape_of(layer.left), shape_of(layer.right)[1]
        if layer.bias is not None and 0 < inputs <= THIN and rows > _ROWS_IN_A_PART:
            made.update(zip((layer.weight, layer.bias), insert(layer.weight, _with_ones, layer.left, layer.right)))
        elif rows * outputs * inputs > 0 and rows * (outputs + inputs) + outputs * inputs <= _MOST_ENTRIES:
            by_shape[rows, outputs, inputs, layer.weight.meta["val"].dtype].append(layer)
    for layers in by_shape.values():
        for batch in (layers[start : start + _MOST] for start in range(0, len(layers) - _FEWEST + 1, _MOST)):
            lefts, rights, weights, biases = zip(*batch)
            products, sums = insert(weights[-1], _batched, lefts, rights)
            made.update((old, new) for old, new in zip(weights + biases, products + sums) if old is not None)
    if made:
        output = next(iter(reversed(module.graph.nodes)))
        for old, new in zip(made, insert(output, _separate, list(made.values()), list(map(shape_of, made)))):
            old.replace_all_uses_with(new)
        put_in_order(module.graph)
        prune(module.graph)


def _layer_of(node: Node, plain: Set[Node]) -> Optional[_Layer]:
    if node.target is not aten.mm.default or node not in plain or not _is_only_returned(node):
        return None
    transposed, right = node.all_input_nodes[0], node.all_input_nodes[-1]
    if transposed.target is not aten.t.default:
        return None
    left = transposed.all_input_nodes[0]
    return _Layer(left, right, node, next(filter(_is_only_returned, column_sums(left, plain)), None))


def _is_only_returned(node: Node) -> bool:
    return all(user.op == "output" or (is_view(user) and _is_only_returned(user)) for user in node.users)


def _with_ones(left: Tensor, right: Tensor) -> Tuple[Tensor, Tensor]:
    both = torch.mm(left.t(), extended(right, 1, 1, 1))
    return both.narrow(1, 0, right.size(1)), both.select(1, -1)


def _batched(lefts: List[Tensor], rights: List[Tensor]) -> Tuple[List[Tensor], List[Tensor]]:
    """The rows are split into parts, as cuBLAS does for a single product, so that more of the GPU has work."""
    rows, outputs, inputs = *lefts[0].shape, rights[0].size(1)
    parts = max(1, min(_MOST_PARTS, rows // max(_ROWS_IN_A_PART, min(outputs, inputs))))
    left, right = (
        torch.stack([extended(each, 0, -rows % parts, 0) for each in side]).reshape(len(side) * parts, -1, width)
        for side, width in ((lefts, outputs), (rights, inputs))
    )
    products = torch.bmm(left.transpose(1, 2), right).reshape(len(lefts), -1, outputs, inputs)
    return [each.sum(0) for each in products.unbind()], list(left.reshape(len(lefts), -1, outputs).sum(1).unbind())


def _separate(results: List[Tensor], shapes: List[torch.Size]) -> List[Tensor]:
    """A gradient needs memory of its own, which all get in one kernel."""
    copies = compat.foreach("mul")([each.contiguous() for each in results], 1.0)
    return [each.reshape(shape) for each, shape in zip(copies, shapes)]
