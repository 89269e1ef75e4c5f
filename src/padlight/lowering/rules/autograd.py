"""Autograd inside a step. It works on the slots, and whatever Python it calls back sees padded tensors again."""

from contextvars import ContextVar
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.counts import identical
from padlight.lowering.masks import expanded
from padlight.lowering.rules.registry import composite, no_rule, rule, sizes_in
from padlight.lowering.state import lowering, resumed
from padlight.lowering.tensor import Padded, flat_arguments, like, map_arguments, slots_of


class SecondRun(NamedTuple):
    """A checkpoint's function, which a backward pass through any of autograd's ``nodes`` would call again."""

    nodes: List[object]
    call: Callable[[], object]


# Where this holds a list, a checkpoint is a plain call, and leaves its second run to the owner of that list.
SECOND_RUNS: ContextVar[Optional[List[SecondRun]]] = ContextVar("padlight_second_runs", default=None)


def _learned(x: Padded) -> Padded:
    x.is_learned = True
    return x


def _gradient_of(x: object, gradient: Optional[Tensor]) -> Optional[Tensor]:
    return _learned(like(x, gradient)) if gradient is not None and isinstance(x, Padded) else gradient


def _listed(value: object) -> List[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


@rule(torch.autograd.grad)
def _grad(
    func: Callable[..., Any], outputs: Any, inputs: Any, grad_outputs: Any = None, *args: object, **kwargs: object
) -> Any:
    outputs, inputs = _listed(outputs), _listed(inputs)
    given = _listed(grad_outputs) if grad_outputs is not None else [None] * len(outputs)
    if kwargs.get("is_grads_batched"):
        no_rule("autograd.grad with is_grads_batched")
    for node in (node for y in outputs for node in autograd_nodes(y)) if kwargs.get("create_graph") else ():
        if ("differentiable once", node) in lowering().memos:
            no_rule(f"A second derivative of {lowering().memos['differentiable once', node]}")
    for each in inputs:
        lowering().needs_gradient_at(getattr(each, "token", -1))
    grad_outputs = [None if grad is None else expanded(grad, y.dims).slots for grad, y in zip(given, outputs)]
    found = func(*map_arguments(slots_of, (outputs, inputs)), grad_outputs, *args, **kwargs)
    return tuple(map(_gradient_of, inputs, found))


def differentiable_once(func: Callable[..., object], result: Tensor) -> Tensor:
    """Refuse a second derivative through the ``result`` of a rule, where stock ``func`` gives a wrong one."""
    lowering().memos["differentiable once", slots_of(result).grad_fn] = func.__name__
    return result


@rule("backward", torch.autograd.backward)
def _backward(func: Callable[..., Any], *args: object, **kwargs: object) -> None:
    no_rule("backward() inside a step")


@rule("requires_grad_")
def _requires_grad(func: Callable[..., Any], input: Padded, requires_grad: bool = True) -> Padded:
    input.requires_grad = requires_grad
    return input


@rule("grad")
def _kept_gradient(func: Callable[..., Any], input: Padded, *value: object) -> None:
    """No backward pass has run."""


@rule("retain_grad")
def _retain_grad(func: Callable[..., Any], input: Padded) -> None:
    no_rule("retain_grad, whose gradient a replay does not keep,")


@rule("register_hook")
def _register_hook(func: Callable[..., Any], input: Padded, hook: Callable[[Any], Any]) -> Any:
    state = lowering()
    state.needs_gradient_at(input.token)

    def on_slots(gradient: Tensor) -> Any:
        with resumed(state):
            result = hook(_gradient_of(input, gradient))
        return slots_of(result)

    return input.slots.register_hook(on_slots)


class _Context:
    """What a custom function's ``ctx`` offers, for tensors that autograd does not know."""

    saved_tensors: Sequence[Any] = ()
    undifferentiated: Sequence[Any] = ()
    materializes = True

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.undifferentiated = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        no_rule("An autograd.Function that changes its input in place")

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes = value


def apply_function(kind: Any, *args: Any) -> Any:
    """``kind.apply(*args)``, for a custom ``autograd.Function``."""
    if kind is torch.utils.checkpoint.CheckpointFunction:
        return checkpoint(args[0], *args[2:])
    state, ours = lowering(), _Context()
    made: List[Any] = []

    def forward(ctx: Any, *slots: object) -> Any:
        ours.needs_input_grad = ctx.needs_input_grad  # type: ignore[attr-defined]
        with resumed(state):
            if compat.has_setup_context(kind):
                result = kind.forward(*args)
                kind.setup_context(ours, args, result)
            else:
                result = kind.forward(ours, *args)
        made[:] = [result, *_listed(result)]
        # Copies, so that a saved tensor does not become part of the graph.
        found = [slots_of(x).clone() if isinstance(x, Tensor) else x for x in made[1:]]
        ctx.set_materialize_grads(ours.materializes)
        ctx.mark_non_differentiable(*(y for x, y in zip(made[1:], found) if any(x is z for z in ours.undifferentiated)))
        return tuple(found)

    def backward(ctx: Any, *gradients: Optional[Tensor]) -> Any:
        with resumed(state):
            found = _listed(kind.backward(ours, *map(_gradient_of, made[1:], gradients)))
            found = [g.sum_to_size(x.shape) if g is not None and x is not None else None for g, x in zip(found, args)]
        return tuple(map(slots_of, found))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "stands_for": kind}
    found = type(kind.__name__, (torch.autograd.Function,), methods).apply(*map(slots_of, args))  # type: ignore[attr-defined]
    results = [_learned(like(x, y)) if isinstance(x, Padded) else y for x, y in zip(made[1:], found)]
    # A second derivative goes through a result that was saved.
    connected = {id(x): y for x, y in zip(made[1:], results) if not any(x is arg for arg in args)}
    ours.saved_tensors = tuple(connected.get(id(x), x) for x in ours.saved_tensors)
    return tuple(results) if isinstance(made[0], tuple) else results[0]


@rule("sum_to_size")
@composite
def _sum_to_size(func: Callable[..., Any], input: Padded, *sizes: Any, **options: Any) -> Any:
    size = sizes_in(sizes, options)
    lead = input.ndim - len(size)
    pairs = enumerate(zip(input.dims[lead:], size), lead)
    axes = [*range(lead), *(axis for axis, (mine, own) in pairs if not identical(mine, own) and own == 1)]
    return (input.sum(axes, True)[(0,) * lead] if axes else input).expand(size)


class Recomputed(torch.autograd.Function):
    """Gives results that were computed before their gradient, by a function that computes them again."""

    @staticmethod
    def forward(
        ctx: Any, gradients: Callable[[Sequence[Tensor]], Sequence[Tensor]], results: Sequence[Tensor], *sources: Tensor
    ) -> Any:
        ctx.gradients = gradients
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        return (None, None, *ctx.gradients(grad_outputs))


_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


def checkpoint(function: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """As torch's, whose second run would be out of the trace's sight. Both kinds repeat the whole function."""
    state, kwargs = lowering(), {key: value for key, value in kwargs.items() if key not in _CHECKPOINT_OPTIONS}
    inputs = [x for x in args if isinstance(x, Tensor) and x.requires_grad]

    def run() -> Any:
        fresh = {id(x): x.detach().requires_grad_() for x in inputs}
        result = function(*(fresh.get(id(x), x) for x in args), **kwargs)
        outputs = [y for y in flat_arguments(result) if isinstance(y, Tensor) and y.requires_grad]
        return result, outputs, [fresh[id(x)] for x in inputs]

    def run_again() -> Any:
        with resumed(state), torch.enable_grad():
            return run()

    def gradients(grad_outputs: Sequence[Tensor]) -> Any:
        if torch.is_grad_enabled():
            no_rule("A second derivative through a checkpoint")
        _, again, fresh = run_again()
        wanted = [*map(slots_of, fresh), *weights]
        return torch.autograd.grad(
            list(map(slots_of, again)), wanted, grad_outputs, retain_graph=True, allow_unused=True
        )

    second_runs = SECOND_RUNS.get()
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if second_runs is not None:
        result = function(*args, **kwargs)
        made = (slots_of(y).grad_fn for y in flat_arguments(result) if isinstance(y, Tensor))
        second_runs.append(SecondRun(list(made), run_again))
        return result
    result, outputs, own = run()
    nodes = (node for y in outputs for node in autograd_nodes(y) if hasattr(node, "variable"))
    weights = list(
        {id(n.variable): n.variable for n in nodes if all(n.variable is not slots_of(x) for x in own)}.values()
    )
    kept = Recomputed.apply(gradients, [slots_of(y).detach() for y in outputs], *map(slots_of, inputs), *weights)
    new = {id(y): _learned(like(y, slots)) if isinstance(y, Padded) else slots for y, slots in zip(outputs, kept)}
    return map_arguments(lambda y: new.get(id(y), y), result)


def autograd_nodes(loss: object) -> List[Any]:
    """All that a backward pass from ``loss`` would visit."""
    waiting: List[Any] = [getattr(loss, "grad_fn", None)]
    seen: Dict[Any, None] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(seen)
