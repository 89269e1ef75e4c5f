"""Random numbers. Real entries get the distribution that they would have without padding."""

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Scalar, Size, apply, assume, capacity, span, tensor_of
from padlight.lowering.masks import broadcast_dims, expanded, filled, masked
from padlight.lowering.rules.factories import of_kind
from padlight.lowering.rules.pointwise import in_place_of
from padlight.lowering.rules.registry import Dtype, Sizes, composite, constant, no_rule, rule, scalar, sizes_in
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Padded, SizeLike, Stock, capacities, like
from padlight.lowering.writes import write


def _drawn(dims: Sequence[Size], draw: Callable[[Sequence[int]], Tensor], facts: Facts = Facts()) -> Padded:  # noqa: B008
    lowering().draws += 1
    return Padded(draw(capacities(dims)), dims, facts)


@rule("rand randn")
def _rand(func: Stock, *sizes: Sizes, **options: object) -> Padded:
    return _drawn(sizes_in(sizes, options), lambda shape: func(shape, **options))


@rule("rand_like randn_like")
def _rand_like(func: Stock, input: Padded, **options: object) -> Padded:
    return _rand(getattr(torch, func.__name__[:-5]), input.dims, **of_kind(input, options))


@rule("randint")
def _randint(func: Stock, *given: Any, **options: Any) -> Padded:
    dims = sizes_in([options.pop("size")] if "size" in options else given[-1:])
    bounds = [each for each in given if not isinstance(each, (list, tuple))]
    if "high" in options:
        bounds.append(options.pop("high"))
    low, high = (scalar(bound) for bound in [options.pop("low", 0), *bounds][-2:])
    if not assume("lt", low, high):
        raise RuntimeError(f"randint expects low to be less than high, but got {low} and {high}")
    facts = Facts((span(low)[0], span(high)[1] - 1))

    def draw(shape: Sequence[int]) -> Tensor:
        if not any(isinstance(bound, Number) for bound in (low, high)):
            return torch.randint(low, high, shape, **options)
        dtype, width = options.pop("dtype", None) or torch.long, tensor_of(apply("max", high - low, 1))
        options["device"] = lowering().device
        picks = (torch.rand(shape, dtype=torch.float64, **options) * width).long()
        return (picks.clamp(max=width - 1) + tensor_of(low)).to(dtype)

    return _drawn(dims, draw, facts)


@rule("randint_like")
def _randint_like(func: Stock, input: Padded, *bounds: SizeLike, **options: object) -> Padded:
    return _randint(func, *bounds, size=input.dims, **of_kind(input, options))


@rule("randperm")
def _randperm(func: Stock, n: SizeLike, dtype: Dtype = None, **options: Any) -> Padded:
    size, options["device"] = scalar(n), lowering().device

    def draw(shape: Sequence[int]) -> Tensor:
        return masked(torch.rand(shape, dtype=torch.float64, **options), [size], 2).argsort().to(dtype or torch.long)

    return _drawn([size], draw, Facts((0, capacity(size) - 1), 1))


@rule("uniform_ normal_ exponential_ random_ geometric_ cauchy_ log_normal_ bernoulli_")
def _draw_in_place(func: Stock, input: Padded, *args: object, **kwargs: object) -> Padded:
    if args and isinstance(args[0], Padded):
        new = _with_parameters(torch.bernoulli, expanded(args[0], input.dims), **kwargs)
    else:
        new = _drawn(input.dims, lambda shape: func(input.slots.new_empty(shape), *map(constant, args), **kwargs))
    new.is_learned = True
    write(input, new)
    return input


@rule("bernoulli poisson normal")
def _with_parameters(func: Stock, *given: Any, **options: object) -> Padded:
    if "size" in options or isinstance(given[-1], (list, tuple)):
        sizes = sizes_in([options.pop("size")] if "size" in options else given[2:])
        return _drawn(sizes, lambda shape: func(*map(constant, given[:2]), size=shape, **options))
    dims = broadcast_dims(*(x.dims for x in (*given, *options.values()) if isinstance(x, Padded)))

    def draw(shape: Sequence[int]) -> Tensor:
        def parameter(x: object) -> object:
            return filled(expanded(x, dims)).detach() if isinstance(x, Padded) else constant(x)

        return func(*map(parameter, given), **{key: parameter(value) for key, value in options.items()})

    result = _drawn(dims, draw)
    for x in (*given, *options.values()):
        result = in_place_of(expanded(x, dims), result) if isinstance(x, Padded) else result
    return result


@rule("multinomial")
def _multinomial(
    func: Stock, input: Padded, num_samples: SizeLike, replacement: bool = False, **options: object
) -> Padded:
    count, last = scalar(num_samples), input.ndim - 1
    if not replacement and (isinstance(count, Number) or (count > 1 and last in input.padded_axes)):
        no_rule("multinomial without replacement")
    weights = masked(filled(input).detach(), input.dims, 1, range(last))

    def draw(shape: Sequence[int]) -> Tensor:
        return func(weights, shape[-1], replacement, **options)

    return _drawn((*input.dims[:-1], count), draw, Facts((0, weights.size(-1) - 1)))


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(func: Stock, input: Padded, p: Scalar, train: bool) -> Padded:
    if not train or (not isinstance(p, Number) and p == 0):
        return input
    if isinstance(p, Number) and func.__name__ == "dropout":
        return _dropout_at_a_changing_rate(input, p)
    lowering().draws += 1
    stock = getattr(torch, func.__name__)
    return like(input, stock(input.slots, constant(p), True), input.zeroed and "alpha" not in func.__name__)


@composite
def _dropout_at_a_changing_rate(x: Padded, p: Scalar) -> Tensor:
    return torch.where(torch.rand_like(x) >= p, x / apply("max", 1 - p, 1e-30), 0)


@rule("rrelu")
def _rrelu(func: Stock, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    lowering().draws += 1
    return like(input, torch.rrelu(input.slots, *args, **kwargs))
