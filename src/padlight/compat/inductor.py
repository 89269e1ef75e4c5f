"""Compiling a graph with Inductor, which has no public entry for a graph that Dynamo did not make."""

from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx import GraphModule

from padlight.compat import patches

# Torch's version is no plain string: it compares as a version, and a nightly build comes before its release.
HAS_FUSION_FIX = torch.__version__ >= "2.14"


def compile_with_inductor(
    graph: GraphModule, examples: Sequence[Tensor], draws: bool = False
) -> Callable[..., Sequence[Tensor]]:
    """Compile ``graph`` for inputs like ``examples``.

    With ``draws``, the code takes its random numbers from torch's own kernels, in the order of the graph.
    """
    from torch import _inductor  # Takes seconds to import.

    in_order = {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}
    with _fusing_in_order(), _caching_code():
        return _inductor.compile(graph, list(examples), in_order if draws else None)


@contextmanager
def _caching_code() -> Iterator[None]:
    """Let Inductor cache its code on disk, which it does only under a shape environment such as Dynamo's."""
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    # The cache above Inductor's does not tell constant tensors apart by their values.
    with tracing(TracingContext(mode)), config.patch(enable_autograd_cache=False):
        yield


@contextmanager
def _fusing_in_order() -> Iterator[None]:
    """Keep a fused CPU loop from reading its input before a scatter into it, as in the gradient of ``pos[row]``."""
    from torch._inductor.scheduler import SchedulerNode

    config: Any = getattr(getattr(torch, "compiler", None), "config", None)
    if HAS_FUSION_FIX or not hasattr(SchedulerNode, "recompute_size_and_body") or not hasattr(config, "cache_key_tag"):
        yield
        return
    repair = patches.SCHEDULER.entered(SchedulerNode, "recompute_size_and_body", _keeping_renames)
    # The tag keeps code that was compiled without the repair from being found in the cache.
    with repair, config.patch(cache_key_tag=f"{config.cache_key_tag}padlight"):
        yield


def _keeping_renames(stock: Callable[..., None]) -> Callable[..., None]:
    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        if not patches.SCHEDULER.is_entered():
            return stock(node, *args, **kwargs)
        renames = getattr(node, "mutation_renames", {})
        node.mutation_renames = {}
        try:
            stock(node, *args, **kwargs)
        finally:
            node.mutation_renames = renames
        node.set_read_writes(node.read_writes.rename(renames))

    return recompute
