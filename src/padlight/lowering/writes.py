"""Writing in place, to a tensor or through a view. Slots never change, so each write makes new ones."""

import functools
from typing import Any, Callable

import torch

from padlight.lowering.masks import expanded, filled, positions
from padlight.lowering.tensor import Facts, Padded, View, like

Rule = Callable[..., Any]


def as_view(x: Padded, derive: Callable[[Padded], Padded]) -> Padded:
    """``derive(x)``, which from now on shares its writes with ``x``."""
    has_grad = torch.is_grad_enabled()

    def again(base: Padded) -> Padded:
        with torch.set_grad_enabled(has_grad):
            return derive(base)

    made = derive(x)
    view = like(made, made.slots, made.zeroed, made.facts)
    view.narrow_slots = made.narrow_slots
    view.is_dense = made.is_dense and x.is_dense
    view.view_of = View(x, again)
    view.seen_writes = x.writes
    view.is_learned = x.is_learned
    return view


def viewing(rule: Rule) -> Rule:
    """Decorate a rule whose result is a view of its first argument, so that the two share their writes."""

    @functools.wraps(rule)
    def view(func: Any, input: Padded, *args: Any, **kwargs: Any) -> Padded:
        return as_view(input, lambda base: rule(func, base, *args, **kwargs))

    return view


def write(x: Padded, new: Padded, differentiable: bool = True) -> None:
    """Give ``x`` the entries of ``new``. Unless that is ``differentiable``, autograd does not notice."""
    x.is_learned |= new.is_learned
    new = expanded(new, x.dims)
    slots = new.slots.to(x.device, x.dtype)
    differentiable = differentiable and torch.is_grad_enabled()
    if x.origin is not None:
        target = x.origin if differentiable or not x.origin.requires_grad else x.origin.detach()
        target.copy_(slots if differentiable else slots.detach())
        x.bind(x.origin, Facts(), False)
    elif x.view_of is not None:
        base = x.view_of.base
        is_cut_off = base.requires_grad and not x.requires_grad  # By `detach`, or as it was taken under `no_grad`.
        write(base, _written_through(x, slots), differentiable and not is_cut_off)
        return
    elif differentiable or not x.requires_grad:
        x.bind(slots if differentiable else slots.detach(), new.facts, new.zeroed)
    elif x.is_leaf:
        x.bind(slots.detach().requires_grad_(), new.facts, False)
    else:
        with torch.enable_grad():
            x.bind(slots.detach() + (x.slots - x.slots.detach()), new.facts, False)
    x.writes += 1


def _written_through(view: Padded, slots: torch.Tensor) -> Padded:
    """The view's base with ``slots`` in its place, which is found by taking the same view of the slots' numbers."""
    assert view.view_of is not None
    base, derive = view.view_of
    size = base.slots.numel()
    places = filled(derive(like(base, positions(size).view(base.slots.shape))), size)
    flat = torch.cat([base.slots.reshape(-1), base.slots.new_zeros(1)])
    result = like(base, flat.scatter(0, places.reshape(-1), slots.reshape(-1))[:size].view(base.slots.shape))
    result.is_learned = view.is_learned
    return result
