"""Torch's losses. Each is computed entry by entry, and then reduced over the real ones."""

import inspect
import math
from typing import Any, Dict, Optional, Tuple, Union

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight import compat
from padlight.lowering.counts import Size, apply
from padlight.lowering.indices import in_range, own_indices
from padlight.lowering.masks import agreed, filled, fitted
from padlight.lowering.requirements import require
from padlight.lowering.rules.pointwise import pointwise
from padlight.lowering.rules.reductions import widened
from padlight.lowering.rules.registry import composite, rule
from padlight.lowering.rules.rowwise import over_last
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Padded, Stock, like, slots_of

_BY_ENTRY = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.soft_margin_loss, F.poisson_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.margin_ranking_loss, F.hinge_embedding_loss),
)
_BY_ROW = (F.cosine_embedding_loss, F.triplet_margin_loss, F.multi_margin_loss, F.multilabel_margin_loss)
_BY_CLASS = (F.cross_entropy, F.nll_loss)
LOSSES = (*_BY_ENTRY, *_BY_ROW, *_BY_CLASS)


def arguments_of(func: Stock, *args: object, **kwargs: object) -> Dict[str, Any]:
    """Return a loss function's arguments by name, with ``size_average`` and ``reduce`` turned into ``reduction``."""
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    named = dict(bound.arguments)
    size_average, reduce = named.pop("size_average", None), named.pop("reduce", None)
    if size_average is not None or reduce is not None:
        named["reduction"] = "none" if reduce is False else "sum" if size_average is False else "mean"
    return named


def terms_of(func: Stock, named: Dict[str, Any]) -> Tuple[Tensor, Union[Tensor, Size]]:
    """A loss without its reduction, and what the mean divides the sum of that by."""
    values = func(**{**named, "reduction": "none"})
    target: Any = named.get("target")
    weight = named.get("weight")
    if func in _BY_CLASS and not target.is_floating_point():
        counted = target != named["ignore_index"]
        return values, (counted if weight is None else weight[torch.where(counted, target, 0)] * counted).sum()
    if weight is not None and func in (F.mse_loss, F.l1_loss):
        return values, weight.sum()
    is_by_row = named["reduction"] == "batchmean" and named["input"].dim()
    return values, named["input"].size(0) if is_by_row else values.numel()


@rule(*LOSSES)
def _loss(func: Stock, *args: object, **kwargs: object) -> Tensor:
    named = arguments_of(func, *args, **kwargs)
    if named["reduction"] != "none":
        return _reduced(func, named)
    if func is F.binary_cross_entropy:
        named["input"] = _as_probabilities(named["input"], "prediction")
        if compat.CHECKS_BINARY_TARGETS:
            named["target"] = _as_probabilities(named["target"], "target")
    if func in (F.multi_margin_loss, F.multilabel_margin_loss):
        classes = named["input"].dims[-1] if named["input"].ndim else 1
        named["target"] = in_range(named["target"], classes, ignored=-1 if func is F.multilabel_margin_loss else None)
    if func in _BY_ENTRY:
        return pointwise(func, **named)
    first, *others = named.values()
    if func in _BY_ROW:
        return over_last(1, lambda *given: func(**dict(zip(named, given))), first, *others)
    return _by_class(func, **named)


@rule(F.gaussian_nll_loss)
@composite
def _gaussian(
    func: Stock,
    input: Padded,
    target: Padded,
    var: Union[Tensor, float],
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Torch's own branches on whether a variance is negative."""
    spread = var if isinstance(var, Tensor) else torch.full_like(input, var)
    require(~(spread < 0), ValueError, "gaussian_nll_loss got the negative variance {value}", spread)
    spread = spread.unsqueeze(-1) if spread.ndim == input.ndim - 1 else spread
    sizes = [own for own, size in zip(spread.shape, input.shape) if own != size]
    if spread.ndim != input.ndim or sizes not in ([], [1]) or reduction not in ("none", "mean", "sum"):
        raise ValueError(f"gaussian_nll_loss got variances of size {list(spread.shape)} and reduction={reduction!r}.")
    spread = torch.where(spread < eps, spread - spread.detach() + eps, spread)  # Torch's clamp passes the gradient.
    values = (spread.log() + (input - target) ** 2 / spread + full * math.log(2 * math.pi)) / 2
    return values if reduction == "none" else getattr(values, reduction)()


def _as_probabilities(x: Padded, role: str) -> Padded:
    if lowering().requirements is None:
        return x
    holds = (x.slots >= 0) & (x.slots <= 1)
    require(
        like(x, holds), RuntimeError, f"binary_cross_entropy got the {role} {{value}}, which is not between 0 and 1", x
    )
    return like(x, torch.where(holds, x.slots, 0.5))


@composite
def _reduced(func: Stock, named: Dict[str, Any]) -> Tensor:
    if named["reduction"] not in ("mean", "sum", "batchmean"):
        raise ValueError(f"{named['reduction']} is not a valid value for reduction")
    values, divisor = terms_of(func, named)
    total = widened(values).sum()
    return (total if named["reduction"] == "sum" else total / divisor).to(values.dtype)


def _by_class(func: Stock, input: Padded, target: Padded, weight: Optional[Padded], **options: Any) -> Tensor:
    axis = min(input.ndim - 1, 1)
    classes, rows = input.dims[axis], (*input.dims[:axis], *input.dims[axis + 1 :])
    is_soft = target.dtype.is_floating_point
    if target.ndim != (input.ndim if is_soft else len(rows)):
        raise RuntimeError(f"{func.__name__} got scores of size {list(input.dims)} and labels of {list(target.dims)}.")
    if not is_soft:
        labels = like(target, target.slots.long()) if target.dtype == torch.uint8 else target
        target = in_range(labels, classes, ignored=options["ignore_index"])
    if axis in input.padded_axes:
        return _among_rows(func, input, target, weight, axis, **options)
    rows = tuple(map(agreed, rows, (*target.dims[:axis], *target.dims[axis + is_soft :])))
    scores = fitted(input, (*rows[:axis], classes, *rows[axis:]))
    labels = fitted(target, scores.dims if is_soft else rows)
    return Padded(func(scores.slots, filled(labels), slots_of(weight), **options), rows)


@composite
def _among_rows(
    func: Stock,
    x: Padded,
    target: Padded,
    weight: Optional[Padded],
    axis: int,
    ignore_index: int,
    label_smoothing: float = 0,
    **_: object,
) -> Tensor:
    """Lower a class loss whose classes are rows of the batch, as in a contrastive loss."""
    neg_log_probs = -(x.log_softmax(axis) if func is F.cross_entropy else x)
    neg_log_probs = neg_log_probs if weight is None else neg_log_probs * weight.view(-1, *[1] * (x.ndim - axis - 1))
    if target.dtype.is_floating_point:
        return (neg_log_probs * (target * (1 - label_smoothing) + label_smoothing / apply("max", x.dims[axis], 1))).sum(
            axis
        )
    counted = target != ignore_index
    with own_indices():
        values = neg_log_probs.gather(axis, torch.where(counted, target, 0).unsqueeze(axis)).squeeze(axis)
    values = values * (1 - label_smoothing) + neg_log_probs.mean(axis) * label_smoothing if label_smoothing else values
    return torch.where(counted, values, 0)
