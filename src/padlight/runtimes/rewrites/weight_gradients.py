"""The gradients of several linear layers at once. Each alone is too small to fill a GPU, and nothing waits for it."""

from collections import defaultdict
from itertools import chain, islice
from typing import Dict, Hashable, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.passes.editing import aten, insert, put_in_order
from padlight.passes.patterns import shape_of
from padlight.runtimes.rewrites.plain import column_sums, extended, in_blocks, plain_nodes
from padlight.runtimes.rewrites.thin_products import THIN
from padlight.tracing.fx_queries import is_view
from padlight.tracing.prune import prune

_MOST_ENTRIES = 1 << 20  # Of a layer's operands and result. Copying more would take as long as the starts it saves.
_FEWEST = 3  # Layers in a batch.
_MOST_PARTS, _ROWS_IN_A_PART = 7, 128  # Inductor adds up to seven terms without a kernel of their own.
_Operands = List[Tuple[Tensor, Tensor]]  # Each layer's `left` and `right`.


class _Layer(NamedTuple):
    """``weight`` is ``left.t() @ right``, and ``bias`` is the sum of the rows of ``left``."""

    left: Node
    right: Node
    weight: Node
    bias: Optional[Node]


def batch_weight_gradients(module: GraphModule) -> None:
    """Layers of one shape share two ``bmm``. A thin layer gets both of its gradients from one product."""
    plain = plain_nodes(module)
    thin: List[_Layer] = []
    by_shape: Dict[Hashable, List[_Layer]] = defaultdict(list)
    for layer in filter(None, (_layer_of(node, plain) for node in module.graph.nodes)):
        (rows, outputs), inputs = shape_of(layer.left), shape_of(layer.right)[1]
        if layer.bias is not None and 0 < inputs <= THIN and rows > _ROWS_IN_A_PART:
            thin.append(layer)
        elif rows * outputs * inputs > 0 and rows * (outputs + inputs) + outputs * inputs <= _MOST_ENTRIES:
            by_shape[rows, outputs, inputs, layer.weight.meta["val"].dtype].append(layer)
    batches = [layers for layers in by_shape.values() if len(layers) >= _FEWEST]
    olds = [node for layer in chain(thin, *batches) for node in (layer.weight, layer.bias)]
    if olds:
        output = next(iter(reversed(module.graph.nodes)))
        operands = [[(layer.left, layer.right) for layer in layers] for layers in (thin, *batches)]
        made = {old: new for old, new in zip(olds, insert(output, _gradients, *operands)) if old is not None}
        # A gradient needs memory of its own.
        for old, new in zip(made, insert(output, _stored, list(made.values()))):
            old.replace_all_uses_with(insert(output, torch.reshape, new, shape_of(old)))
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


def _gradients(thin: _Operands, *batches: _Operands) -> List[Tensor]:
    """Of each layer's weight and bias, in turn. A bias's is a product with ones, as a long sum takes two kernels."""
    stored = iter(_stored([*(extended(right, 1, 1, 1) for _, right in thin), *chain(*map(_in_parts, batches))]))
    results = []
    for left, _ in thin:
        both = torch.mm(left.t(), next(stored))
        results += [both.narrow(1, 0, both.size(1) - 1), both.select(1, -1)]
    for batch in batches:
        # Inductor has that kernel write straight into the joined tensors.
        left, right, ones = (torch.cat(list(islice(stored, len(batch)))) for _ in range(3))
        products = torch.bmm(left.transpose(1, 2), right), torch.bmm(ones, left)
        layers = zip(*(each.reshape(len(batch), -1, *each.shape[1:]).unbind() for each in products))
        results += [parts.sum(0) for parts in chain(*layers)]
    return results


def _in_parts(batch: _Operands) -> List[Tensor]:
    """The lefts, rights and ones. Their rows are split, as cuBLAS does for one product, to give a GPU more work."""
    (rows, outputs), inputs = batch[0][0].shape, batch[0][1].size(1)
    parts = max(1, min(_MOST_PARTS, rows // max(_ROWS_IN_A_PART, min(outputs, inputs))))
    size = -(-rows // parts)
    blocks = [in_blocks(each, size) for each in chain(*zip(*batch))]
    return blocks + [blocks[0].new_ones(parts, 1, size)] * len(batch)


def _stored(tensors: List[Tensor]) -> List[Tensor]:
    """Copies, which one kernel computes although their shapes differ."""
    return list(compat.foreach("mul")([each.contiguous() for each in tensors], 1.0))
