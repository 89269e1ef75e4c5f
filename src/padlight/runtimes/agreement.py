"""Whether compiled code gives the numbers of the graph that it was made from, up to rounding."""

import functools
from typing import Any, Callable, List, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight.lowering.strides import span_of
from padlight.masking.batch_weights import BatchWeights
from padlight.tracing.fx_queries import inputs_of, written_in

_SINGLE = torch.finfo(torch.float32).eps
# A loss scale may start so high that half precision overflows. It is lowered as GradScaler would, in larger steps.
_RESCALINGS = [16.0**-n for n in range(5)]


def agreement_with(graph: GraphModule, inputs: List[Tensor], gradients: int, is_scaled: bool) -> Callable[[Any], bool]:
    """A test that compares outputs and buffers on ``inputs``, which stay untouched, with the same random draws.

    ``graph`` runs now, before the compiler and its code take memory too. The last ``gradients`` outputs are gradients.
    With ``is_scaled``, the last input holds ``BatchWeights``.
    """
    values = (node.meta.get("val") for node in graph.graph.nodes)
    dtypes = {value.dtype for value in values if isinstance(value, Tensor) and value.is_floating_point()}
    epsilon = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
    # In half precision, the root would be a disturbance that changes the gradients entirely.
    disturbance = epsilon**0.5 if epsilon <= _SINGLE else epsilon
    changed = written_in(graph)
    written = [index for index, node in enumerate(inputs_of(graph)) if node in changed]
    generator = torch.Generator().manual_seed(0)

    def results(run: Any, scale: float, disturbance: float = 0.0) -> List[Tensor]:
        copies = list(map(strided_copy, inputs))
        for tensor, copy in zip(inputs, copies):
            if disturbance and isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
                copy += copy * disturbance * torch.randn(copy.shape, generator=generator, device="cpu").to(copy)
        if is_scaled:
            copies[-1] = BatchWeights(copies[-1]).scaled(scale).vector
        with torch.random.fork_rng({tensor.device for tensor in inputs if tensor.is_cuda}):
            outputs = run(*copies)
        return [*(copies[index] for index in written), *outputs]

    @functools.lru_cache(1)
    def disturbed(scale: float) -> List[List[Tensor]]:
        """They measure how far rounding can carry, as the weights are disturbed more than it does."""
        return [results(graph.forward, scale, disturbance) for _ in range(2)]

    for scale in _RESCALINGS if is_scaled else [1.0]:
        expected = results(graph.forward, scale)
        first = len(expected) - gradients
        if is_scaled and all(each.isfinite().all() for run in (expected, *disturbed(scale)) for each in run[first:]):
            break

    def are_alike(*runs: List[Tensor]) -> bool:
        parts = ([run[part] for run in runs] for part in (slice(first), slice(first, None)))
        return all(_within_rounding(part, epsilon) for part in parts) and all(map(_same_integers, zip(*runs)))

    def agrees(compiled: Any) -> bool:
        found = results(compiled, scale)
        return are_alike(expected, found) or are_alike(expected, *disturbed(scale), found)

    return agrees


def strided_copy(tensor: Tensor) -> Tensor:
    """Code is compiled for its inputs' strides. ``clone`` changes those of a slice or of an expanded tensor."""
    return tensor.detach().as_strided((span_of(tensor),), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _within_rounding(runs: List[List[Tensor]], epsilon: float) -> bool:
    """``runs`` are the expected tensors, those of any disturbed runs, and the ones in question."""
    expected, *disturbed, found = (
        [tensor.double().nan_to_num(0, 0, 0) for tensor in run if tensor.is_floating_point()] for run in runs
    )
    sizes = [float(tensor.norm()) for tensor in expected]
    for tensor, size, other, *moved in zip(expected, sizes, found, *disturbed):
        noise = max((float((each - tensor).norm()) for each in moved), default=0.0)
        # Terms that cancel leave a rounding error of their own size, for which the largest result stands.
        floor = max(sizes) * (100 * epsilon if epsilon <= _SINGLE else epsilon)
        allowed = 4 * noise + epsilon**0.5 * size
        if noise < size / 4:
            allowed = min(allowed, size / 2)
        if (other - tensor).norm() > allowed + floor:
            return False
    return True


def _same_integers(tensors: Sequence[Tensor]) -> bool:
    """One result in each of the runs. Rounding may decide a few near ties otherwise."""
    expected, *others = tensors
    if expected.is_floating_point() or expected.is_complex():
        return True
    *noise, wrong = (int((each != expected).sum()) for each in others)
    return wrong <= 4 * max(noise, default=0) + expected.numel() // 100
