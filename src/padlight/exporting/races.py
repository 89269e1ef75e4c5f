"""Keeping sums over repeated indices out of ONNX's ``ScatterND``.

onnxruntime shares that operator out to threads that overwrite each other's sums. It does so only now and then, and on
large batches, so no comparison would find it. ``ScatterElements``, which ``scatter_add`` becomes, is safe.
"""

from typing import Any, Optional, Sequence

import torch
from torch import Tensor

from padlight.tracing.trees import TraceError


def without_racing_sums(program: Any) -> Any:
    """Return a ``torch.export`` program in which ``scatter_add`` stands for its other spellings."""
    if not any(str(node.target).startswith(("aten.index_add", "aten.index_put")) for node in program.graph.nodes):
        return program
    aten = torch.ops.aten
    return program.run_decompositions({aten.index_add.default: _index_add, aten.index_put.default: _index_put})


def require_no_race(model: Any) -> None:
    for node in model.graph.all_nodes():
        if node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") != "none":
            raise TraceError(
                "The module cannot be exported to ONNX: it accumulates by several indices, as index_put can, and "
                "onnxruntime's threads lose parts of such sums. Use scatter_add, or write a .pt2 file instead."
            )


def _index_add(target: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    shape = [1] * source.dim()
    shape[dim] = index.numel()
    return target.scatter_add(dim, index.long().view(shape).expand_as(source), source if alpha == 1 else alpha * source)


def _index_put(target: Tensor, indices: Sequence[Optional[Tensor]], values: Tensor, accumulate: bool = False) -> Any:
    index = indices[0]
    if not accumulate or len(indices) > 1 or index is None or index.dim() != 1 or index.dtype == torch.bool:
        return NotImplemented
    rows = torch.where(index < 0, index + target.size(0), index)
    return _index_add(target, 0, rows, values.expand(index.size(0), *target.shape[1:]))
