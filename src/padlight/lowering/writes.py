"""Writing in place, to a tensor or through a view. Slots never change, so each write makes new ones."""

import functools
import math
from typing import Any, Callable, Optional

import torch

from padlight.lowering.masks import expanded, filled, positions
from padlight.lowering.requirements import require
from padlight.lowering.state import refuse
from padlight.lowering.tensor import Facts, Padded, Stock, View, like

Rule = Callable[..., Any]


def as_view(x: Padded, derive: Callable[[Padded], Padded], is_shared: Optional[Callable[[], bool]] = None) -> Padded:
    """``derive(x)``, which from now on shares its writes with ``x``, or does so in the batches where ``is_shared``."""
    has_grad = torch.is_grad_enabled()

    def again(base: Padded) -> Padded:
        with torch.set_grad_enabled(has_grad):
            return derive(base)

    made = derive(x)
    view = like(made, made.slots, made.zeroed, made.facts)
    view.narrow_slots = made.narrow_slots
    if is_shared is None:
        view.strides = made.strides
    view.view_of = View(x, again, is_shared)
    view.seen_writes = x.writes
    view.is_learned = x.is_learned
    return view


def viewing(rule: Rule) -> Rule:
    """Decorate a rule whose result is a view of its first argument, so that the two share their writes."""

    @functools.wraps(rule)
    def view(func: Stock, input: Padded, *args: object, **kwargs: object) -> Padded:
        return as_view(input, lambda base: rule(func, base, *args, **kwargs))

    return view


def write(x: Padded, new: Padded, differentiable: bool = True) -> None:
    """Give ``x`` the entries of ``new``. Unless that is ``differentiable``, autograd does not notice."""
    x.refresh().is_learned |= new.is_learned
    new = expanded(new, x.dims)
    slots = new.slots.to(x.device, x.dtype)
    differentiable = differentiable and torch.is_grad_enabled()
    if x.view_of is not None and _hand_to_base(x, x.view_of, slots, differentiable):
        return
    if x.origin is not None:
        target = x.origin if differentiable or not x.origin.requires_grad else x.origin.detach()
        target.copy_(slots if differentiable else slots.detach())
        x.bind(x.origin, Facts(), False)
    elif differentiable or not x.requires_grad:
        x.bind(slots if differentiable else slots.detach(), new.facts, new.zeroed)
    elif x.is_leaf:
        x.bind(slots.detach().requires_grad_(), new.facts, False)
    else:
        with torch.enable_grad():
            x.bind(_with_gradient_of(x, slots.detach()), new.facts, False)
    x.writes += 1


def _with_gradient_of(x: Padded, new: torch.Tensor) -> torch.Tensor:
    """``new``, whose gradient goes to ``x``. No operator can do that for an entry that ceases to be infinite or NaN."""
    old = x.slots
    is_kept = (new == old) | ((new != new) & (old != old))
    message = "padlight cannot overwrite the value {value} behind autograd's back. Use torch.where or torch.nan_to_num"
    require(like(x, is_kept | (old.abs() < math.inf)), NotImplementedError, message, x)
    return torch.where(is_kept, old, new + (old - old.detach()))


def _hand_to_base(x: Padded, view_of: View, slots: torch.Tensor, differentiable: bool) -> bool:
    """Write to the base of ``x``, now or when that is next read. Returns whether ``x`` will follow from there."""
    base, derive, is_shared = view_of
    root, is_learned, has_grad = x.with_bases()[-1], x.is_learned, x.requires_grad

    def complete() -> None:
        if is_shared is None or is_shared():
            is_cut_off = base.requires_grad and not has_grad  # By `detach`, or as it was taken under `no_grad`.
            with torch.set_grad_enabled(differentiable):
                new = _written_through(base, derive, slots)
                new.is_learned = is_learned
                write(base, new, not is_cut_off)

    if is_shared is None or root.origin is not None:  # A plain tensor is read out of the lowering's sight.
        complete()
    else:
        root.pending += ((x, complete),)
    return is_shared is None


def _written_through(base: Padded, derive: Callable[[Padded], Padded], slots: torch.Tensor) -> Padded:
    """``base`` with ``slots`` in the place of a view, which is found by taking the same view of the slots' numbers."""
    if slots.dtype != base.dtype:
        refuse("it writes to a view of another dtype", "Write to a clone")
    size = base.slots.numel()
    places = filled(derive(like(base, positions(size).view(base.slots.shape))), size)
    flat = torch.cat([base.slots.reshape(-1), base.slots.new_zeros(1)])
    return like(base, flat.scatter(0, places.reshape(-1), slots.reshape(-1))[:size].view(base.slots.shape))
