"""Watching a rehearsal of the step for what PopTorch refuses, or would get wrong without a word."""

from typing import Any, Callable, Dict, Mapping, NoReturn, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padlight import compat
from padlight.lowering.dispatch import changes_first_argument, name_of_function
from padlight.lowering.rules.autograd import Recomputed, autograd_nodes
from padlight.lowering.tensor import Padded
from padlight.runtimes.ipu.aliases import Aliases
from padlight.runtimes.ipu.narrowing import check_flag, current_stack, overflows
from padlight.tracing.effects import InTraceOnly, on_host
from padlight.tracing.fx_queries import name_of
from padlight.tracing.source_locations import definition_of, user_location
from padlight.tracing.trees import TraceError, tensors_in

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook)

# Operators that PopTorch 3.4 has no handler for, with a way round where there is one.
UNSUPPORTED = {
    "huber_loss": "Use delta * smooth_l1_loss(beta=delta), or put the loss in a Target.",
    "index_add": "Use scatter_add, or torch_geometric.utils.scatter.",
    "index_copy": "Use scatter.",
    "nan_to_num": "Use torch.where(x.isnan(), 0, x).",
    "repeat_interleave": "Use index_select with an index that is part of the batch, such as batch.batch.",
    "searchsorted": "Use bucketize.",
    "lerp": "Write it as start + weight * (end - start).",
    "logical_xor": "Use a != b.",
    "xlogy": "Use torch.where(x == 0, 0, x * y.log()).",
    **dict.fromkeys(("masked_select", "masked_scatter", "nonzero"), "Keep all rows, and use torch.where."),
}
_WITHOUT_A_WAY_ROUND = (
    "unique unique2 unique_dim unique_consecutive cummax cummin logcumsumexp kthvalue mode histc multinomial poisson "
    "lgamma digamma polygamma erfinv i0 sinc hypot logaddexp logit renorm take put isin trace segment_reduce "
    "grid_sampler_2d grid_sampler_3d multi_margin_loss multilabel_margin_loss_forward aminmax exp2 fmax fmin "
    "copysign heaviside gcd lcm nextafter signbit isposinf isneginf bitwise_left_shift bitwise_right_shift nanmedian"
)
UNSUPPORTED.update(dict.fromkeys(_WITHOUT_A_WAY_ROUND.split(), ""))
_UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("embedding", "embedding_bag", "embedding_bag_forward_only"), ("sparse", "scale_grad_by_freq")),
    "upsample_bilinear2d": ("align_corners",),
}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_UNSUPPORTED_FAMILIES = ("linalg_", "special_", "fft_", "sparse_")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution")
_SUPPORTED_KIN = ("linalg_cross", "linalg_vector_norm")


def _refuse(problem: str, remedy: str, where: Optional[str] = None) -> NoReturn:
    raise TraceError(f"The step {problem}, at\n{where or user_location()}\n{remedy}")


class FunctionScreen(TorchFunctionMode):
    """With ``strict`` it also refuses what PopTorch itself would, and on which PopTorch has the last word."""

    def __init__(self, strict: bool, training: bool) -> None:
        super().__init__()
        self.strict = strict
        self.training = training

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _AUTOGRAD:
            _refuse(
                f"calls {func.__name__}(), but an IPU builds the one backward pass itself, without torch's autograd",
                "Compute the quantity in the forward pass, or train this model on a CPU or GPU.",
            )
        if func in _DROPOUTS and not self.training and kwargs.get("training") and kwargs.get("p"):
            _refuse(
                "uses dropout outside training, where an IPU turns it off",
                "Pass training=self.training. To sample on purpose, multiply by torch.rand_like(x) > p.",
            )
        is_in_place = changes_first_argument(name_of_function(func)) or kwargs.get("inplace")
        changed = args[0] if args and is_in_place else kwargs.get("out")
        if not torch.is_grad_enabled() and not isinstance(changed, Padded) and getattr(changed, "grad_fn", None):
            _refuse("changes a tensor under no_grad, which an IPU would differentiate", "Use x + (new - x).detach().")
        is_weighted = kwargs.get("weight") is not None or kwargs.get("label_smoothing")
        if self.strict and func in (F.cross_entropy, F.nll_loss) and is_weighted:
            _refuse(
                f"calls {func.__name__} with class weights or label smoothing, which PopTorch does not support",
                "Put the loss in a Target, which computes both in another way.",
            )
        if self.strict and func is F.embedding_bag and (args[0].dim() == 1 or kwargs.get("padding_idx") is not None):
            _refuse(
                "calls embedding_bag with offsets or a padding_idx, but PopTorch has bags of a constant size only",
                "Pass a matrix of indices, or use an Embedding and torch_geometric.utils.scatter.",
            )
        if self.strict and func in _RECURRENT and len(args) == 9:
            has_bias, layers, dropout, _, bidirectional = args[3:8]
            if layers != 1 or dropout or bidirectional or not (has_bias or func is torch.gru):
                _refuse(
                    "uses a recurrent layer that is stacked, bidirectional, or has dropout or no bias, which PopTorch "
                    "does not support",
                    "Use single layers with a bias, and flip the input for the other direction.",
                )
        if func is F.one_hot and not isinstance([*args, *kwargs.values()][0], Padded):
            return _one_hot(*args, **kwargs)
        return func(*args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's reads the values to check them, which PopTorch's does not."""
    classes = torch.arange(int(tensor.max()) + 1 if num_classes < 0 else num_classes)
    return (tensor.unsqueeze(-1) == classes).long()


class OperatorScreen(compat.OperatorMode):
    """Also notes in ``first_uses`` the line that first reads each of ``inputs``.

    Results of a type in ``narrowed`` are checked after each call, as they would wrap around on an IPU.
    """

    def __init__(
        self,
        strict: bool,
        narrowed: Mapping[torch.dtype, torch.dtype],
        inputs: Mapping[int, str],
        first_uses: Dict[str, str],
        aliases: Aliases,
    ) -> None:
        super().__init__()
        self.strict = strict
        self.narrowed = narrowed
        self.inputs = inputs
        self.first_uses = first_uses
        self.aliases = aliases

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func).lstrip("_")
        if func.namespace == "prim":
            return func(*args, **kwargs)
        named = compat.named_arguments(func, args, kwargs)
        tensors = tensors_in(named)
        for field in filter(None, (self.inputs.get(id(tensor)) for tensor in tensors)):
            if field not in self.first_uses:
                self.first_uses[field] = user_location()
        if name in ("index_put", "index_put_impl") and named["accumulate"]:
            _refuse("calls index_put with accumulate=True, which PopTorch ignores", "Use scatter_add.")
        if named.get("divisor_override"):
            _refuse("pools with a divisor_override, which PopTorch ignores", "Multiply the result instead.")
        if name in ("norm", "linalg_vector_norm") and named.get("p", named.get("ord")) == 0:
            _refuse("takes a norm of order 0, which PopTorch gets wrong", "Use (x != 0).sum().")
        for option in filter(named.get, _UNSUPPORTED_OPTIONS.get(name, ()) if self.strict else ()):
            _refuse(f"calls {name} with {option}=True, which PopTorch does not support", "Leave that option out.")
        if name in _PRODUCTS and {torch.float16, torch.float32} <= {tensor.dtype for tensor in tensors}:
            _refuse("multiplies float32 by float16", "In half precision, cast with .to(self.dtype), not .float().")
        is_missing = name in UNSUPPORTED or (name.startswith(_UNSUPPORTED_FAMILIES) and name not in _SUPPORTED_KIN)
        if self.strict and is_missing:
            remedy = UNSUPPORTED.get(name) or "Write it with other operators, or compute it in a dataset transform."
            _refuse(f"uses the operator {name}, which PopTorch does not support", remedy)
        result = func(*args, **kwargs)
        self.aliases.follow(func, named, result)
        is_computed = isinstance(result, Tensor) and not func.is_view and name != "clone" and "empty" not in name
        if self.strict and is_computed and result.dtype in self.narrowed:
            dtype = self.narrowed[result.dtype]
            on_host(InTraceOnly(check_flag, name, dtype, current_stack()), overflows(result, dtype))
        return result


def refuse_custom_gradients(loss: Optional[Tensor]) -> None:
    for node in autograd_nodes(loss):
        function: Any = compat.custom_function_of(node)
        function = getattr(function, "stands_for", function)
        if function not in (None, Recomputed):
            _refuse(
                f"uses the autograd.Function {function.__name__}, whose backward() an IPU would ignore",
                "Write it with torch's operators, using detach() to shape the gradient.",
                definition_of(function.backward),
            )
