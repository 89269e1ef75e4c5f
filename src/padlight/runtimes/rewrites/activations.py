"""Smooth activations with one exponential for each entry. Under forces, torch takes five, and a slow logarithm."""

from typing import Any, Callable, Dict, List, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.runtimes.rewrites.segments import viewed
from padlight.tracing.fx_queries import written_in

aten = torch.ops.aten
Shared = Tuple[Tensor, Tensor]
_LARGE = 4096
_SATURATED = 18  # From here on, a sigmoid is 1 in float32.
_TERMS = 7  # Of the series for the logarithm. The rest is a quarter of float32's rounding.


def share_sigmoids(module: GraphModule) -> None:
    changed = written_in(module)
    users: Dict[Tuple[Node, float], List[Node]] = {}
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.target in _FORMS and value.dtype == torch.float32 and value.numel() >= _LARGE:
            given = compat.named_arguments(node.target, node.args, node.kwargs)
            x, beta = _unscaled(given["self"], given.get("beta", 1), node)
            is_alike = (x.meta["val"].shape, x.meta["val"].dtype) == (value.shape, value.dtype)
            is_plain = beta > 0 and given.get("threshold", _SATURATED) >= _SATURATED and x.meta["val"].is_contiguous()
            if is_alike and is_plain and changed.isdisjoint([node, viewed(x), given["self"]]):
                users.setdefault((x, beta), []).append(node)
    for (x, beta), nodes in users.items():
        # A SiLU and its gradient would gain less than keeping the sigmoid costs.
        if len(nodes) > 2 or nodes[0].target is aten.softplus.default:
            with module.graph.inserting_before(nodes[0]):
                shared = module.graph.call_function(_exponentials, (x, beta))
            for node in nodes:
                gradient = node.args[:1] if "backward" in str(node.target) else ()
                node.target, node.args, node.kwargs = _FORMS[node.target], (x, beta, shared, *gradient), {}


def _unscaled(x: Any, beta: float, user: Node) -> Tuple[Node, float]:
    """The second derivative of a softplus has the sigmoid of a product with its ``beta``."""
    is_scaled = x.target in (aten.mul.Scalar, aten.mul.Tensor) and not isinstance(x.args[1], Node)
    return x.args if is_scaled and user.target is aten.sigmoid.default else (x, beta)


def _exponentials(x: Tensor, beta: float) -> Shared:
    """``exp(-abs(z))``, which cannot overflow, and the sigmoid of ``z = beta * x``."""
    z = x * beta
    small = (-z.abs()).exp()
    return small, torch.where(z < 0, small, 1) / (1 + small)


def _softplus(x: Tensor, beta: float, shared: Shared) -> Tensor:
    """``log1p(u)`` is ``2 * atanh(u / (2 + u))``, whose series is short for ``u`` up to 1."""
    ratio = shared[0] / (2 + shared[0])
    square, series = ratio * ratio, torch.full_like(ratio, 2 / (2 * _TERMS - 1))
    for term in reversed(range(1, _TERMS)):
        series = series * square + 2 / (2 * term - 1)
    return ((x * beta).relu() + ratio * series) * (1 / beta)


def _softplus_backward(x: Tensor, beta: float, shared: Shared, gradient: Tensor) -> Tensor:
    return gradient * shared[1]


def _sigmoid(x: Tensor, beta: float, shared: Shared) -> Tensor:
    return shared[1].clone()


def _silu(x: Tensor, beta: float, shared: Shared) -> Tensor:
    return x * shared[1]


def _silu_backward(x: Tensor, beta: float, shared: Shared, gradient: Tensor) -> Tensor:
    return gradient * shared[1] * (1 + x * (1 - shared[1]))


_FORMS: Dict[object, Callable[..., Tensor]] = {
    aten.softplus.default: _softplus,
    aten.softplus_backward.default: _softplus_backward,
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: _silu,
    aten.silu_backward.default: _silu_backward,
}
