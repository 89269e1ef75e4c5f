"""The mean and the variance of columns in one pass over the rows. A GPU needs two kernels for each pass."""

from typing import Any, Set, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.passes.editing import aten, insert
from padlight.passes.patterns import masking, shape_of
from padlight.runtimes.rewrites.plain import column_sums, in_blocks, plain_nodes
from padlight.tracing.prune import prune

_BLOCK = 64  # The most rows that Inductor keeps in registers between two sums.


def take_moments_in_one_pass(module: GraphModule) -> None:
    """Each block of rows is centred on its own mean, so nothing cancels. The true centre then corrects its sums."""
    plain = plain_nodes(module)
    for centred in list(module.graph.nodes):
        found = masking(centred) if centred in plain and len(shape_of(centred)) == 2 else None
        if found is None or found.source not in plain or found.source.target is not aten.sub.Tensor:
            continue
        rows, centre = found.source.all_input_nodes[0], found.source.args[1]
        if found.source.kwargs or not _is_centre_of(rows, centre, centred, plain):
            continue
        totals = column_sums(rows, plain)
        squares = [each for user in centred.users if _is_square(user) for each in column_sums(user, plain)]
        if totals and squares and len(centred.meta["val"]) > 2 * _BLOCK:
            for node in totals:
                _put(node, insert(node, _total, rows))
            first, second = insert(centred, _moments, rows, found.mask, centre)
            for node in (*column_sums(centred, plain), *squares):
                _put(node, second if node in squares else first)
    prune(module.graph)


def _is_centre_of(rows: Node, centre: Any, centred: Node, plain: Set[Node]) -> bool:
    shape, dtype = shape_of(centred), centred.meta["val"].dtype
    fits = rows in plain and shape_of(rows) == shape and shape_of(centre) in (shape[1:], (1, shape[1]))
    return fits and rows.meta["val"].dtype == centre.meta["val"].dtype == dtype


def _is_square(node: Node) -> bool:
    is_product = node.target is aten.mul.Tensor and node.args[0] is node.args[1]
    return is_product or (node.target is aten.pow.Tensor_Scalar and node.args[1:] == (2,))


def _put(old: Node, vector: Node) -> None:
    old.replace_all_uses_with(insert(old, torch.reshape, vector, shape_of(old)))


def _total(rows: Tensor) -> Tensor:
    return in_blocks(rows, _BLOCK).sum(1).sum(0)


def _moments(rows: Tensor, mask: Tensor, centre: Tensor) -> Tuple[Tensor, Tensor]:
    """The sums of ``rows - centre`` and of its square, over the rows that ``mask`` keeps."""
    blocks, kept = in_blocks(rows, _BLOCK), in_blocks(mask.unsqueeze(1).expand(rows.shape), _BLOCK)
    counts = kept.to(rows.dtype).sum(1)
    means = torch.where(kept, blocks, 0).sum(1) / counts.clamp(min=1)
    # Inductor would store a difference that both sums share, and start a kernel for that.
    sums, squares = (torch.where(kept, blocks - means.unsqueeze(1), 0).pow(power).sum(1) for power in (1, 2))
    shifts = torch.where(counts > 0, means - centre, 0)
    return (sums + counts * shifts).sum(0), (squares + (2 * sums + counts * shifts) * shifts).sum(0)
