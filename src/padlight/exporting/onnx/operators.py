"""The operators that may go into an ONNX file.

Each is translated as it is, decomposed by torch, or rewritten here, and ``tests/exporting/test_operators.py`` compares
each with torch on hard values. Any other is refused, since agreeing on a few examples proves nothing.
"""

from functools import partial
from typing import TYPE_CHECKING, Callable, Iterator, Set

import torch
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.exporting.onnx import indexing, pointwise, reductions  # noqa: F401
from padlight.exporting.onnx.rewriting import REWRITES, Result, refuse

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def _names(text: str) -> Set[str]:
    return set(text.split())


# These compute no tensor. They hand on a constant, or make up torch's own checks of sizes.
_BOOKKEEPING = _names("""
    lift_fresh_copy _assert_scalar _assert_tensor_metadata sym_constrain_range_for_size eq ne lt le gt ge and_ or_
""")
TRANSLATED = _names("""
    alias cat clone expand flip permute repeat select.int slice.Tensor split_with_sizes squeeze.dims unsqueeze view
    _to_copy empty.memory_format scalar_tensor mm bmm addmm convolution logical_and logical_not logical_or logical_xor
    constant_pad_nd avg_pool2d unfold slice_scatter index.Tensor sym_size.int _local_scalar_dense _assert_async.msg
    getitem add sub mul neg sym_max sym_min sym_float truediv floordiv mod pow cond
""")
DECOMPOSED = _names("""
    _euclidean_dist _prelu_kernel _safe_softmax _scaled_dot_product_flash_attention_for_cpu _unsafe_view
    _weight_norm_interface addcdiv addcmul addr all all.dim all.dims aminmax arange arange.start baddbmm block_diag celu
    clamp_max clamp_max.Tensor clamp_min clamp_min.Tensor count_nonzero deg2rad detach diag_embed dot eye
    eye.m fill.Scalar fill.Tensor frac glu hardsigmoid hardswish heaviside huber_loss index_fill.int_Scalar index_copy
    isin.Tensor_Tensor isneginf isposinf lerp.Scalar lerp.Tensor linalg_cross linspace log_sigmoid_forward logaddexp
    logit logsumexp masked_fill.Scalar masked_fill.Tensor mish mse_loss mv nan_to_num nansum new_empty new_full new_ones
    new_zeros ones ones_like rad2deg roll rsub.Scalar rsub.Tensor select_scatter sgn silu sinc smooth_l1_loss softplus
    special_entr split.Tensor squeeze squeeze.dim stack std.correction std_mean.correction sum t diagonal_copy
    norm.ScalarOpt_dim take threshold trace transpose.int tril triu unbind.int unsafe_split.Tensor xlogy.Tensor zero
    zeros zeros_like
""")


def name_of(operator: object) -> str:
    """Name an operator, as in ``"add.Tensor"`` or ``"exp"``. Python's operators, which compute sizes, keep theirs."""
    name = str(getattr(operator, "__name__", operator))
    return name[: -len(".default")] if name.endswith(".default") else name


def in_known_operators(program: "ExportedProgram") -> "ExportedProgram":
    """Return ``program`` in operators that onnxruntime computes as torch does, or raise a ``TraceError``."""
    table = torch.export.default_decompositions()
    for operator in list(table.keys()):
        # A composite operator is made of the others in eager torch too.
        if name_of(operator) not in DECOMPOSED and not compat.is_composite(operator):
            table.pop(operator)
    active: Set[object] = set()
    for name, rewrite in REWRITES.items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        table[operator] = partial(_unless_active, active, rewrite, operator)
    program = program.run_decompositions(table)
    known = {*_BOOKKEEPING, *TRANSLATED, *REWRITES}
    for node in _calls(program.graph_module):
        if getattr(node.target, "namespace", "") == "prims" or name_of(node.target) not in known:
            refuse(f"it uses {node.target}, which onnxruntime lacks or is not known to compute as torch does")
        if isinstance(node.meta.get("val"), torch.SymFloat) and not all(map(_needs_only_float32, node.users)):
            refuse("it needs a Python float that varies in all its digits, and ONNX would keep it as a float32")
    return program


def _unless_active(
    active: Set[object], rewrite: Callable[..., Result], operator: object, *args: object, **options: object
) -> Result:
    """Apply ``rewrite``, unless it is the caller: inside its own rewrite, an operator stays as it is."""
    if operator in active:
        return NotImplemented
    active.add(operator)
    try:
        return rewrite(operator, *args, **options)
    finally:
        active.remove(operator)


def _calls(root: GraphModule) -> Iterator[Node]:
    for module in root.modules():
        if isinstance(module, GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def _needs_only_float32(user: Node) -> bool:
    value = user.meta.get("val")
    return isinstance(value, torch.SymFloat) or getattr(value, "dtype", None) in (torch.float32, torch.float16)
