"""Products that sum over a dimension. Both factors get zeros as padding, since zero times NaN is NaN."""

import math
import string
from typing import Any, Dict, List, Optional, Sequence

import torch
from torch import Tensor

from padlight.lowering.counts import Scalar, Size, apply, span, tensor_of
from padlight.lowering.masks import agreed, aligned, broadcast_dims, filled, fitted, resized, sealed
from padlight.lowering.rules.registry import composite, constant, no_rule, rule
from padlight.lowering.tensor import Padded, Stock, capacities, slots_of

# Beyond so many rows, `cdist` takes a matrix product, by which equal points are not quite at a distance of zero.
_BY_SIZE, _MOST_WITHOUT_PRODUCT = "use_mm_for_euclid_dist_if_necessary", 25


def _factors(summed: Sequence[Size], *tensors: Optional[Padded]) -> List[Tensor]:
    """Return the slots of ``tensors``, with zeros as padding if a sum or the backward pass would read it."""
    is_read = any(type(size) is not int for size in summed) or (
        torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    )
    return [filled(x) if is_read and x is not None else slots_of(x) for x in tensors]


@rule("matmul mm bmm mv dot __matmul__ linalg_matmul")
def matmul(func: Stock, input: Padded, other: Any = None, **named: Padded) -> Padded:
    first, second = input, next(iter(named.values()), other)
    rows, columns = first.dims[-2:-1], second.dims[-1:] if second.ndim > 1 else ()
    summed = agreed(first.dims[-1], second.dims[-1 - len(columns)])
    lead = broadcast_dims(first.dims[:-2], second.dims[:-2])
    first = aligned(fitted(first, (*first.dims[:-1], summed)), (*lead, *rows, summed))
    second = aligned(fitted(second, (*second.dims[:-2], summed, *columns)), (*lead, summed, *columns))
    dims = (*lead, *rows, *columns)
    capacities(dims)
    return sealed(torch.matmul(*_factors([summed], first, second)), dims)


@rule("__rmatmul__")
def _reflected(func: Stock, input: Padded, other: Padded) -> Padded:
    return matmul(func, other, input)


@rule("linear")
def _linear(func: Stock, input: Padded, weight: Padded, bias: Optional[Padded] = None) -> Tensor:
    if weight.padded_axes or weight.ndim != 2 or (bias is not None and bias.padded_axes):
        return _affine(input, weight, bias)
    x = fitted(input, (*input.dims[:-1], agreed(input.dims[-1], weight.dims[1])))
    return sealed(func(*_factors([], x, weight, bias)), (*x.dims[:-1], weight.dims[0]))


@composite
def _affine(x: Padded, weight: Padded, bias: Optional[Padded]) -> Tensor:
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@rule("addmm addmv baddbmm")
@composite
def _add_product(
    func: Stock, input: Padded, first: Padded, second: Padded, beta: Scalar = 1, alpha: Scalar = 1
) -> Tensor:
    product = first @ second
    if not product.is_floating_point():
        alpha, beta = apply("trunc", alpha), apply("trunc", beta)
    # With a factor of zero, torch ignores even NaN.
    added = input * beta if beta else torch.where(input.new_zeros((), dtype=torch.bool), input, 0)
    return product * alpha + added.expand_as(product)


@rule("outer ger")
@composite
def _outer(func: Stock, input: Padded, vec2: Padded) -> Tensor:
    return input[:, None] * vec2


@rule("linalg_vecdot")
@composite
def _vecdot(func: Stock, x: Padded, y: Padded, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


@rule("einsum")
def _einsum(func: Stock, equation: str, operands: Sequence[Padded], path: Optional[Sequence[int]] = None) -> Padded:
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    widths = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(widths)]
    terms = [term.replace("...", spare[len(spare) - width :]) for term, width in zip(terms, widths)]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    output = output.replace("...", spare) if arrow else spare + "".join(once)

    sizes: Dict[str, Size] = {}
    for term, x in zip(terms, operands):
        for letter, size in zip(term, x.dims):
            sizes[letter] = broadcast_dims([sizes.get(letter, 1)], [size])[0]
    factors = [aligned(x, [sizes[letter] for letter in term]) for term, x in zip(terms, operands)]
    summed, dims = [size for letter, size in sizes.items() if letter not in output], [sizes[each] for each in output]
    capacities(dims)
    return sealed(torch.einsum(f"{','.join(terms)}->{output}", *_factors(summed, *factors)), dims)


@rule("tensordot")
def _tensordot(func: Stock, a: Padded, b: Padded, of_a: Sequence[int], of_b: Sequence[int]) -> Padded:
    first, second = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for mine, other in zip(of_a, of_b):
        second[other] = first[mine]
    output = [letter for letter in (*first, *second) if (letter in first) != (letter in second)]
    return _einsum(func, f"{''.join(first)},{''.join(second)}->{''.join(output)}", [a, b])


@rule(torch.cdist)
def _cdist(func: Stock, x1: Padded, x2: Padded, p: float = 2.0, compute_mode: str = _BY_SIZE) -> Padded:
    lead, width = broadcast_dims(x1.dims[:-2], x2.dims[:-2]), agreed(x1.dims[-1], x2.dims[-1])
    first, second = (filled(aligned(x, (*lead, x.dims[-2], width))) for x in (x1, x2))
    dims, rows = (*lead, x1.dims[-2], x2.dims[-2]), apply("max", x1.dims[-2], x2.dims[-2])
    shape, (fewest, most) = capacities(dims), span(rows)
    distances = torch.cdist(first, second, constant(p), compute_mode)
    if p == 2 and compute_mode == _BY_SIZE and fewest <= _MOST_WITHOUT_PRODUCT < most:
        exact = torch.cdist(first[..., :_MOST_WITHOUT_PRODUCT, :], second[..., :_MOST_WITHOUT_PRODUCT, :])
        exact = resized(resized(exact, len(lead), shape[-2]), len(lead) + 1, shape[-1])
        distances = torch.where(tensor_of(rows) > _MOST_WITHOUT_PRODUCT, distances, exact)
    return sealed(distances, dims)


@rule("cosine_similarity")
@composite
def _cosine_similarity(func: Stock, x1: Padded, x2: Padded, dim: int = 1, eps: float = 1e-8) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        length = x.norm(dim=dim, keepdim=True)
        return x / (length + (length.clamp(min=eps) - length).detach())  # Torch hides its floor from autograd.

    first, second = torch.broadcast_tensors(x1, x2)
    return (unit(first) * unit(second)).sum(dim)


@rule("pairwise_distance")
@composite
def _pairwise_distance(
    func: Stock, x1: Padded, x2: Padded, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@rule("dist")
@composite
def _dist(func: Stock, input: Padded, other: Padded, p: float = 2) -> Tensor:
    return (input - other).norm(p)


@rule("pdist")
@composite
def _pdist(func: Stock, input: Padded, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(input.dims[0], input.dims[0], 1)
    if p == math.inf:  # A norm would share the gradient among ties.
        return torch.cdist(input[first, None], input[second, None], p).view(-1)
    return (input[first] - input[second]).norm(p, -1)


@rule("cov corrcoef")
@composite
def _covariance(
    func: Stock,
    input: Padded,
    correction: int = 1,
    fweights: Optional[Padded] = None,
    aweights: Optional[Padded] = None,
) -> Tensor:
    if fweights is not None or aweights is not None or input.ndim > 2:
        no_rule("cov with weights, or of more than two dimensions,")
    x = input.reshape(1, -1) if input.ndim < 2 else input
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    centred = x - x.mean(1, keepdim=True)
    matrix = centred @ centred.t() / apply("max", x.size(1) - correction, 0)
    if func.__name__ == "cov":
        return matrix.squeeze()
    if matrix.size(0) == 1:
        return (matrix / matrix).squeeze()
    deviations = matrix.diagonal().sqrt()
    return (matrix / deviations[:, None] / deviations).clamp(-1, 1)
