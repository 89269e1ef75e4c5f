"""A pass that leaves only operators that PopTorch 3.4 has a handler for, in forms that it computes as torch does."""

import functools
import operator
from typing import Callable, Optional

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.lowering.spelling import SPELLED, spelled
from padlight.passes.editing import insert, replace
from padlight.passes.patterns import following_weights
from padlight.runtimes.ipu.decompositions import DECOMPOSITIONS, KEEP_GRADIENTS
from padlight.tracing.forward import origin_of, refuse
from padlight.tracing.fx_queries import is_random, name_of
from padlight.tracing.prune import prune

# From the `registerHandler` calls in poptorch/source/popart_canonicalization. The losses are left out, as each would
# mark itself as the one to train on.
_HANDLED = """
    __and__ __or__ __xor__ _cdist_forward _embedding_bag _log_softmax _prelu_kernel _softmax abs acos acosh add addcdiv
    addcmul addmm addmv all amax amin any argmax argmin asin asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm
    bernoulli bitwise_and bitwise_not bitwise_or bitwise_xor bmm bucketize cat ceil clamp clamp_max clamp_min clone
    col2im constant_pad_nd convolution copy cos cosh count_nonzero cumprod cumsum detach div dot elu embedding eq erf
    erfc exp expand expm1 exponential flip floor floor_divide fmod frac full full_like gather ge gelu glu gt hardshrink
    hardsigmoid hardswish hardtanh im2col index index_fill index_reduce index_select isnan le leaky_relu linalg_cross
    linalg_vector_norm log log10 log1p log2 logical_and logical_not logical_or logsumexp lt masked_fill max
    max_pool2d_with_indices max_pool3d_with_indices maximum mean median min minimum mish mm mul mv nansum
    native_batch_norm native_group_norm native_layer_norm ne neg new_full new_ones new_zeros norm normal ones ones_like
    permute pow prod rand randint randn random randperm reciprocal reflection_pad1d reflection_pad2d relu remainder
    repeat replication_pad1d replication_pad2d replication_pad3d reshape roll round rsqrt rsub scatter scatter_add
    scatter_reduce select sigmoid sign silu sin sinh slice softplus softshrink sort split split_with_sizes sqrt squeeze
    stack std std_mean sub sum t tan tanh threshold topk transpose trunc unbind unfold uniform unsqueeze
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d var var_mean where
    zeros zeros_like
"""
HANDLED = frozenset(_HANDLED.split())
# Torch's dispatcher, or PopTorch's, turns these into some of the above.
_DISPATCHED = ("_to_copy", "_weight_norm_interface", "rand_like", "randint_like", "randn_like", "unsafe_split")
# The host computes these, and they become constants of the program.
CONSTANTS = ("arange", "eye", "lift_fresh_copy", "linspace", "logspace", "scalar_tensor")
ALLOWED = HANDLED.union(_DISPATCHED, CONSTANTS, SPELLED)

_FIRST_RESULT_ONLY = ("native_", "max_pool", "_embedding_bag", "_weight_norm")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution")
_UNSUPPORTED_OPTIONS = ("sparse", "scale_grad_by_freq", "divisor_override", "generator")
_WITH_FLAT_PARTS = ("div", "hardtanh_backward", "leaky_relu_backward", "threshold_backward")
_SHORT_SUM = 64
_MAX_DEPTH = 8


def use_handled_operators(module: GraphModule) -> None:
    """Decompose each other operator, or else refuse it. The graph must be as ``remove_writes`` leaves it."""
    graph = module.graph
    for depth in range(_MAX_DEPTH + 1):
        waiting = [node for node in graph.nodes if node.op == "call_function" and not _is_handled(node)]
        if not waiting:
            break
        for node in waiting:
            decomposition = _decomposition(node)
            if depth == _MAX_DEPTH or decomposition is None or not _replace(node, decomposition):
                refuse(
                    node,
                    f"uses the operator {origin_of(node).operator.lstrip('_')}, which PopTorch does not support",
                    "Write it with other operators, or compute it in a dataset transform.",
                )
        prune(graph)
    for node in list(graph.nodes):
        _check_options(node)
        _complete_affine(node)
        if name_of(node.target) in SPELLED:
            _replace(node, functools.partial(spelled, node.target))
    prune(graph)


def _replace(node: Node, function: Callable[..., object]) -> bool:
    """A gradient of zero must not become none at all, with which an optimizer would skip a weight's decay."""

    def connected(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        for x in args:
            if isinstance(result, Tensor) and isinstance(x, Tensor) and x.is_floating_point():
                result = torch.where(torch.ones((), dtype=torch.bool), result, x)
        return result

    return replace(node, connected if name_of(node.target) in _WITH_FLAT_PARTS else function)


def _is_handled(node: Node) -> bool:
    name = name_of(node.target)
    if node.target is operator.getitem:
        return True
    if getattr(node.target, "namespace", None) != "aten" or name not in ALLOWED:
        return False
    if compat.writes_in_place(node.target):
        return is_random(node.target, node.args, node.kwargs) or node.all_input_nodes[0].op == "placeholder"
    if name == "cumsum":  # PopTorch's is a convolution in float32, with a kernel as long as the input.
        value = node.meta["val"]
        return value.is_floating_point() and (not value.dim() or value.size(node.args[1]) <= _SHORT_SUM)
    if node.target is torch.ops.aten.scatter.value:  # PopTorch does not cast the number to the tensor's type.
        return node.meta["val"].dtype != torch.bool
    has_other_results = name.startswith(_FIRST_RESULT_ONLY) and any(user.args[1] for user in node.users)
    return name != "copy" and not has_other_results


def _decomposition(node: Node) -> Optional[Callable[..., object]]:
    name = name_of(node.target)
    if compat.writes_in_place(node.target) or getattr(node.target, "namespace", None) != "aten":
        return None
    if name in DECOMPOSITIONS:
        return DECOMPOSITIONS[name]
    is_frozen_norm = name == "native_batch_norm_backward" and not node.args[7]
    is_safe = name in KEEP_GRADIENTS or is_frozen_norm or node not in following_weights(node.graph, differentiably=True)
    return compat.decomposition_of(node.target) if is_safe else None


def _complete_affine(node: Node) -> None:
    """PopTorch's norms take a weight and a bias, or neither."""
    first = {"native_layer_norm": 2, "native_batch_norm": 1, "native_group_norm": 1}.get(name_of(node.target))
    weight, bias = node.args[first : first + 2] if first else (None, None)
    if first and weight is not None and bias is None:
        node.update_arg(first + 1, insert(node, torch.zeros_like, weight))
    elif first and bias is not None and weight is None:
        node.update_arg(first, insert(node, torch.ones_like, bias))


def _check_options(node: Node) -> None:
    name, given = name_of(node.target), compat.named_arguments(node.target, node.args, node.kwargs)
    options = [*_UNSUPPORTED_OPTIONS, *["align_corners"] * name.startswith("upsample")]
    for option in filter(given.get, options):
        refuse(node, f"calls {name} with the option {option}, which PopTorch lacks", "Leave that option out.")
    if name in ("norm", "linalg_vector_norm") and given.get("p", given.get("ord")) == 0:
        refuse(node, "takes a norm of order 0, which PopTorch gets wrong", "Use (x != 0).sum().")
    if name == "_embedding_bag" and (name_of(given["offsets"].target) != "arange" or given["padding_idx"] >= 0):
        refuse(
            node,
            "calls embedding_bag with offsets or a padding_idx, but PopTorch has bags of a constant size only",
            "Pass a matrix of indices, or use an Embedding and torch_geometric.utils.scatter.",
        )
    values = (source.meta.get("val") for source in node.all_input_nodes)
    if name in _PRODUCTS and {torch.float16, torch.float32} <= {x.dtype for x in values if isinstance(x, Tensor)}:
        refuse(node, "multiplies float32 by float16", "In half precision, cast with .to(self.dtype), not .float().")
