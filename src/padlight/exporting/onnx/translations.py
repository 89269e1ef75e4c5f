"""Translations into ONNX that replace the exporter's own, where no other torch operators would do. Needs onnxscript."""

import operator
from typing import Callable, Dict, Optional, Sequence, Union

import numpy as np
import torch
from onnxscript import ir
from onnxscript import opset18 as op

Number = Union[ir.Value, int, float]


def translations() -> Dict[Callable[..., object], Callable[..., ir.Value]]:
    return {
        torch.ops.aten.scalar_tensor.default: _scalar_tensor,
        torch.ops.aten.where.self: _where,
        torch.ops.aten.div.Tensor_mode: _truncated_quotient,
        operator.floordiv: _floordiv,
    }


def name_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    """Name each output on a value of its own. The exporter would rename an input that is returned as it is."""
    for position, (name, value) in enumerate(zip(names, graph.outputs)):
        named = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[named]))
        graph.outputs[position] = named


def _as(number: Number, dtype: int) -> ir.Value:
    """Make a value of ``dtype`` from a number. The exporter would round each of Python's floats to float32."""
    if isinstance(number, ir.Value):
        return op.Cast(number, to=dtype)
    return op.Constant(value=ir.tensor(np.array(number).astype(ir.DataType(dtype).numpy())))


def _scalar_tensor(
    number: Number, dtype: int = ir.DataType.FLOAT, layout: str = "", device: str = "", pin_memory: bool = False
) -> ir.Value:
    return _as(number, dtype)


def _truncated_quotient(x: ir.Value, y: ir.Value, rounding_mode: str = "trunc") -> ir.Value:
    """Divide integers without passing through a float. The rewrites leave this operator to integers alone."""
    return op.Div(x, y)


def _floordiv(x: Number, y: Number) -> ir.Value:
    """Divide and round down, where ONNX would round towards zero."""
    return op.Div(op.Sub(x, op.Mod(x, y)), y)


def _constant(value: ir.Value) -> Optional[np.ndarray]:
    node = value.producer()
    return node.attributes["value"].as_tensor().numpy() if node and node.op_type == "Constant" else None


def _may_be_negative_zero(value: ir.Value) -> bool:
    constant = _constant(value)
    return constant is None or bool(np.any((constant == 0) & np.signbit(constant)))


def _where(condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """Select as torch does. onnxruntime turns a -0 of its first choice into 0, which could flip a result's sign."""
    if not x.dtype.is_floating_point() or not _may_be_negative_zero(x):
        return op.Where(condition, x, y)
    opposite = op.Xor(condition, _as(True, ir.DataType.BOOL))  # It would undo a Not by swapping the choices.
    if not _may_be_negative_zero(y):
        return op.Where(opposite, y, x)
    one = _as(1, x.dtype)
    return op.Mul(op.Where(opposite, one, x), op.Where(condition, one, y))
