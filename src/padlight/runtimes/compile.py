"""Compiling a traced graph with Inductor."""

import warnings
from typing import Callable, List, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.runtimes.agreement import agrees
from padlight.runtimes.indexing import rewrite_indexing
from padlight.tracing.fx_queries import is_random
from padlight.utils.progress import stopwatch


def compile_graph(
    graph: GraphModule, inputs: List[Tensor], gradients: int, is_scaled: bool, progress: bool
) -> Callable[..., Sequence[Tensor]]:
    """``graph`` compiled, or as it is if that fails or changes its results. The arguments are as in ``agrees``."""
    with stopwatch("Compiling the step", progress), torch.inference_mode(False), torch.no_grad():
        try:
            rewrite_indexing(graph)
            draws = any(is_random(node.target, node.args, node.kwargs) for node in graph.graph.nodes)
            compiled = compat.compile_with_inductor(graph, [torch.empty_like(tensor) for tensor in inputs], draws)
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")
            advice = "Compiling needs a C++ compiler and Python's headers, and Triton on CUDA."
        else:
            if agrees(compiled, graph, inputs, gradients, is_scaled):
                return compiled
            cause, advice = "Inductor's code gives other numbers", "Another version of torch may compile it correctly."
    warnings.warn(
        f"padlight could not compile the step, so it runs the uncompiled trace, which is slower ({cause}). {advice} "
        "Pass compile=False to StaticStrategy or the loss closure to skip the attempt.",
        stacklevel=2,
    )
    return graph.forward
