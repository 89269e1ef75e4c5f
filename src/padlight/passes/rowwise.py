"""Which operators compute each row of their result from the same row of some arguments, and from no other row."""

import operator
from typing import Any, Dict, List, Optional, Sequence, Tuple

import torch
from torch.fx import Node

from padlight import compat
from padlight.passes.patterns import is_prefix, shape_of
from padlight.tracing.fx_queries import is_random, name_of

_UNTAGGED = {
    *("_to_copy", "alias", "detach", "clone", "_prelu_kernel", "log_sigmoid_forward"),
    *("leaky_relu", "elu", "celu", "softplus", "hardtanh", "hardswish", "hardsigmoid", "mish"),
    *("leaky_relu_backward", "elu_backward", "softplus_backward", "hardtanh_backward", "mish_backward"),
}
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")  # Of integers, they raise on a row that is not needed.
# By name, the places of the arguments that have the result's rows.
_PRODUCTS = {"mm": [0], "addmm": [1], "bmm": [0, 1], "embedding": [1]}
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits")
_ALONG_DIMS = {
    *("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "logsumexp", "linalg_vector_norm"),
    *("any", "all", "cumsum", "_softmax", "_log_softmax", "_softmax_backward_data", "gather", "cat", "stack"),
    *("slice", "select", "unbind", "split", "split_with_sizes", "slice_backward", "select_backward"),
}
_FACTORIES = ("full", "rand", "randn")
_OF_A_SHAPE = ("rand_like", "randn_like")
_DRAWS = ("bernoulli", "uniform", "normal", "native_dropout")
_SIZE_ARGUMENTS = ("size", "shape", "input_sizes")


def num_rows(node: Node) -> int:
    """The first size of its tensor, or of the first of its tensors. Zero if there is none."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, (list, tuple)) and value else value
    return len(value) if isinstance(value, torch.Tensor) and value.dim() else 0


def is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ()) or name_of(node.target) in _UNTAGGED
    return is_tagged and bool(shape_of(node))


def row_operands(node: Any) -> Optional[List[Node]]:
    """The arguments whose rows are those of ``node``. None if a row of it may depend on other rows."""
    rows, name = num_rows(node), name_of(node.target)
    if node.target is operator.getitem:
        return [node.args[0]] if rows == num_rows(node.args[0]) and row_operands(node.args[0]) is not None else None
    if rows < 2 or getattr(node.target, "namespace", None) != "aten":
        return None
    given = compat.named_arguments(node.target, node.args, node.kwargs)
    if is_random(node.target, node.args, node.kwargs) or compat.writes_in_place(node.target):
        if name not in (*_DRAWS, *_FACTORIES, *_OF_A_SHAPE):
            return None
    elif name in _DIVISIONS and not node.meta["val"].is_floating_point():
        return None
    inputs = node.all_input_nodes
    if name in _FACTORIES or is_prefix(node):
        return inputs
    if is_pointwise(node) or name in (*_DRAWS, "expand") or (name in _LOSSES and given["reduction"] == 0):
        rank = len(shape_of(node) or shape_of(inputs[0]))
        return [each for each in inputs if (len(shape_of(each)), num_rows(each)) == (rank, rows)]
    places = _places(node, name, given)
    own = [] if places is None else [each for place in places for each in _nodes_in(node.args[place])]
    others = [each for place, arg in enumerate(node.args) if place not in (places or ()) for each in _nodes_in(arg)]
    return own if own and all(num_rows(each) == rows for each in own) and set(own).isdisjoint(others) else None


def _places(node: Any, name: str, given: Dict[str, Any]) -> Optional[Sequence[int]]:
    rank = len(shape_of(node.all_input_nodes[0])) if node.all_input_nodes else 0
    if name in _PRODUCTS:
        is_mixed = given.get("scale_grad_by_freq") or (name == "addmm" and len(shape_of(node.args[0])) > 1)
        return None if is_mixed else _PRODUCTS[name]
    if name in ("reshape", *_OF_A_SHAPE):
        return [0]
    if name == "native_layer_norm":
        return [0] if len(given["normalized_shape"]) < rank else None
    if name == "nll_loss_forward":
        return [0, 1] if given["reduction"] == 0 else None
    if name in ("permute", "transpose"):
        is_kept = given["dims"][0] % rank == 0 if name == "permute" else given["dim0"] % rank and given["dim1"] % rank
        return [0] if is_kept else None
    if name == "index_select":
        return [0] if given["dim"] % rank else None
    if name in _ALONG_DIMS and given.get("dim") not in (None, [], ()):
        dims = given["dim"] if isinstance(given["dim"], (list, tuple)) else [given["dim"]]
        rank += name in ("stack", "select_backward")
        if rank and all(dim % rank for dim in dims):
            return [place for place, arg in enumerate(node.args) if _nodes_in(arg)]
    return None


def _nodes_in(argument: object) -> List[Node]:
    found: List[Node] = []
    torch.fx.node.map_arg(argument, found.append)  # type: ignore[type-var]
    return found


def with_rows(node: Any, rows: int) -> Tuple[Any, ...]:
    """Its positional arguments, where any shape among them has ``rows`` rows."""
    given = list(compat.named_arguments(node.target, node.args, node.kwargs))
    is_shape = [name in _SIZE_ARGUMENTS for name in given]
    return tuple([rows, *shape_of(node)[1:]] if flag else arg for flag, arg in zip(is_shape, node.args))
