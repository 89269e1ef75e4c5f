"""A loss summed over labelled entries, with the count that stock torch would divide it by."""

import copy
import functools
import inspect
from contextvars import ContextVar
from typing import Any, Callable, ContextManager, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight.masking.running import expand_rows
from padlight.utils.patching import assigned

Loss = Callable[..., Tensor]
Divide = Callable[[Tensor, Tensor], Tensor]
_CLASS_FUNCTIONS = (F.cross_entropy, F.nll_loss)
_CLASS_MODULES = (torch.nn.CrossEntropyLoss, torch.nn.NLLLoss)


class LossTerms(NamedTuple):
    total: Tensor
    divisor: Tensor
    labelled: Tensor  # Boolean, in the shape of the labels.


def mean_of(total: Tensor, divisor: Tensor) -> Tensor:
    """Divide a summed loss by its count. The result is zero, with zero gradients, when nothing is labelled."""
    return total / torch.where(divisor > 0, divisor, 1)


_DIVIDE: ContextVar[Divide] = ContextVar("padlight_divide", default=mean_of)


def target_mean(total: Tensor, divisor: Tensor) -> Tensor:
    """A target's term in the loss of the running step."""
    return _DIVIDE.get()(total, divisor)


def dividing(divide: Divide) -> ContextManager[None]:
    """Have ``target_mean`` call ``divide`` in a block, as an update's divisor is not that of one micro-batch."""
    return assigned(_DIVIDE, divide)


def check_loss(loss: object) -> None:
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"The loss is {loss!r}. Pass a loss instance such as torch.nn.MSELoss(), or a function.")
    if _setting(loss, "reduction") == "sum":
        raise ValueError(
            "The loss has reduction='sum', but a Target averages over labelled entries. Use reduction='mean', and "
            "scale it with Target(weight=...)."
        )


def move_loss(loss: Loss, device: torch.device, dtype: torch.dtype) -> Loss:
    """The loss with its class weights on ``device``, and in ``dtype``."""
    if isinstance(loss, torch.nn.Module):
        return loss.to(device, dtype)
    if isinstance(loss, functools.partial):
        moved = {key: value.to(device, dtype) for key, value in loss.keywords.items() if isinstance(value, Tensor)}
        return functools.partial(loss, **moved)
    return loss


def masked_loss_terms(loss: Loss, preds: Tensor, labels: Tensor, real: Tensor) -> LossTerms:
    """Apply ``loss`` to the entries whose row is ``real`` and whose label is neither NaN nor ignored."""
    labelled = expand_rows(real, labels).expand(labels.shape)
    if labels.is_floating_point():
        labelled = labelled & ~labels.isnan()
    takes_classes = isinstance(loss, _CLASS_MODULES) or getattr(loss, "func", loss) in _CLASS_FUNCTIONS
    same_shape = _squeezed_shape(preds) == _squeezed_shape(labels)
    class_shape = preds.shape[:1] + preds.shape[2:]
    if not same_shape and (takes_classes or not labels.is_floating_point()) and preds.dim() > 1:
        if _squeezed_shape(labels) != _squeezed_shape(preds[:, 0]):
            raise _shape_error(preds, labels)
        terms = _class_terms(loss, takes_classes, preds, labels.reshape(class_shape), labelled.reshape(class_shape))
    elif same_shape:
        terms = _entry_terms(loss, takes_classes, preds, labels.reshape(preds.shape), labelled.reshape(preds.shape))
    else:
        raise _shape_error(preds, labels)
    return terms._replace(labelled=terms.labelled.reshape(labels.shape))


def _class_terms(loss: Loss, is_stock: bool, preds: Tensor, labels: Tensor, labelled: Tensor) -> LossTerms:
    ignore_index = _setting(loss, "ignore_index")
    if ignore_index is not None:
        labelled = labelled & (labels != ignore_index)
    # Inputs are cleaned as well as results: a NaN that is masked afterwards still reaches the gradient.
    classes = torch.where(labelled, labels, 0).long()
    scores = torch.where(labelled.unsqueeze(1), preds, 0)
    weight = _setting(loss, "weight") if is_stock else None
    smoothing = _setting(loss, "label_smoothing") if is_stock else None
    if _stock_kind(loss) in _CLASS_FUNCTIONS + _CLASS_MODULES and (weight is not None or smoothing):
        values = _weighted_class_loss(loss, scores, classes, weight, smoothing)
    else:
        values = _elementwise(loss)(scores, classes)
    if values.shape != labels.shape:
        raise _shape_error(preds, labels) if values.dim() else _reduced_error(values, labels)
    return _sum_up(values, labelled, torch.ones_like(values) if weight is None else weight[classes], labelled)


def _weighted_class_loss(
    loss: Loss, scores: Tensor, classes: Tensor, weight: Optional[Tensor], smoothing: Optional[float]
) -> Tensor:
    """Compute a class loss with weights or smoothing as torch does. An IPU's own has neither."""
    neg_log_probs = -(scores if _stock_kind(loss) in (F.nll_loss, torch.nn.NLLLoss) else scores.log_softmax(1))
    if weight is not None:
        if weight.shape != scores.shape[1:2]:
            raise ValueError(f"The loss has {list(weight.shape)} class weights for {scores.size(1)} classes.")
        neg_log_probs = neg_log_probs * weight.view(-1, *[1] * (scores.dim() - 2))
    values = neg_log_probs.gather(1, classes.unsqueeze(1)).squeeze(1)
    return (1 - smoothing) * values + smoothing * neg_log_probs.mean(1) if smoothing else values


def _entry_terms(loss: Loss, takes_classes: bool, preds: Tensor, labels: Tensor, labelled: Tensor) -> LossTerms:
    if takes_classes and (preds.dim() < 2 or preds.size(1) < 2):
        raise ValueError(
            f"A class loss needs one column of scores for each class, got shape {list(preds.shape)}. For a single "
            "logit use torch.nn.BCEWithLogitsLoss()."
        )
    dtype = torch.promote_types(labels.dtype, preds.dtype)
    preds, labels = _zeroed_unless(labelled, preds.to(dtype), labels.to(dtype))
    values = _elementwise(loss)(preds, labels)
    if _squeezed_shape(values) == _squeezed_shape(labels):
        shares = torch.ones_like(values)
        if _setting(loss, "reduction") == "batchmean":
            shares = shares / values.shape[1:].numel()
        return _sum_up(values, labelled.reshape(values.shape), shares, labelled)
    # One value for a whole row, as from class probabilities or a distance, needs all of the row's labels.
    if preds.dim() < 2 or _squeezed_shape(values) != _squeezed_shape(preds[:, 0]):
        raise _reduced_error(values, labels)
    whole = labelled.all(1, keepdim=True)
    return _sum_up(values, whole.reshape(values.shape), torch.ones_like(values), whole.expand(labels.shape))


def _sum_up(values: Tensor, counted: Tensor, shares: Tensor, labelled: Tensor) -> LossTerms:
    # Half precision cannot count past 2,048.
    dtype = torch.promote_types(values.dtype, torch.float32)
    total, divisor = (terms.to(dtype).sum() for terms in _zeroed_unless(counted, values, shares))
    return LossTerms(total, divisor, labelled)


def _zeroed_unless(kept: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
    """Only an eager step on a CPU can look at the flags for nothing."""
    if type(kept) is Tensor and kept.is_cpu and kept.numpy().all():
        return tensors
    return [torch.where(kept, each, 0) for each in tensors]


def _setting(loss: Loss, name: str) -> Optional[Any]:
    """A module's attribute, or the value that a function's argument would take."""
    if isinstance(loss, torch.nn.Module):
        return getattr(loss, name, None)
    if inspect.isbuiltin(loss):
        return None
    parameter = inspect.signature(loss).parameters.get(name)
    return None if parameter is None or parameter.default is parameter.empty else parameter.default


def _stock_kind(loss: Loss) -> object:
    """The function or the exact class behind a loss, so that a subclass with its own formula is not taken for it."""
    return type(loss) if isinstance(loss, torch.nn.Module) else getattr(loss, "func", loss)


def _elementwise(loss: Loss) -> Loss:
    if _stock_kind(loss) in (F.huber_loss, torch.nn.HuberLoss) and _setting(loss, "weight") is None:
        delta: Any = _setting(loss, "delta")  # An IPU has the same function only under another name.
        return lambda preds, labels: delta * F.smooth_l1_loss(preds, labels, reduction="none", beta=delta)
    if _setting(loss, "reduction") is None:
        return loss
    if not isinstance(loss, torch.nn.Module):
        return functools.partial(loss, reduction="none")
    unreduced: Any = copy.copy(loss)
    unreduced.reduction = "none"
    return unreduced


def _squeezed_shape(tensor: Tensor) -> torch.Size:
    return tensor.shape[:-1] if tensor.dim() > 1 and tensor.size(-1) == 1 else tensor.shape


def _shape_error(preds: Tensor, labels: Tensor) -> ValueError:
    return ValueError(
        f"The output has shape {list(preds.shape)} and the labels {list(labels.shape)}. They must match up to a "
        "trailing 1, or be [rows, classes] and [rows] for a class loss; nothing is broadcast. Change the model's "
        "last layer, or the labels."
    )


def _reduced_error(values: Tensor, labels: Tensor) -> ValueError:
    return ValueError(
        f"The loss returned shape {list(values.shape)} for labels of shape {list(labels.shape)}, so padding cannot be "
        "left out. Return one value for each entry or row, as with reduction='none'."
    )
