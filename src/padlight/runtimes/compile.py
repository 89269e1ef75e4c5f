"""Compiling a traced graph with Inductor."""

import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Callable, List, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.runtimes.agreement import agrees
from padlight.runtimes.library import compile_library, suits_library
from padlight.runtimes.rewrites.indexing import rewrite_indexing
from padlight.runtimes.rewrites.loops import store_broadcast_operands, sum_columns_in_blocks
from padlight.runtimes.rewrites.products import rewrite_products
from padlight.tracing.fx_queries import is_random
from padlight.utils.progress import stopwatch


def compile_graph(
    graph: GraphModule, inputs: List[Tensor], gradients: int, is_scaled: bool, progress: bool
) -> Callable[..., Sequence[Tensor]]:
    """``graph`` compiled, or as it is if that fails or changes its results. The arguments are as in ``agrees``."""
    with stopwatch("Compiling the step", progress), torch.inference_mode(False), torch.no_grad():
        try:
            compiled = rewrite_and_compile(graph, inputs)
            if agrees(compiled, graph, inputs, gradients, is_scaled):
                return compiled
            cause, advice = "Inductor's code gives other numbers", "Another version of torch may compile it correctly."
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")
            advice = "Compiling needs a C++ compiler and Python's headers, and Triton on CUDA."
    warnings.warn(
        f"padlight could not compile the step, so it runs the uncompiled trace, which is slower ({cause}). {advice} "
        "Pass compile=False to StaticStrategy or the loss closure to skip the attempt.",
        stacklevel=2,
    )
    return graph.forward


def rewritten(graph: GraphModule, on_cpu: bool) -> GraphModule:
    """A faster copy. The original stays as it is, so that the comparison with it covers the rewrites too."""
    copy = GraphModule(graph, deepcopy(graph.graph))
    rewrite_indexing(copy)
    if on_cpu:
        store_broadcast_operands(copy)
        sum_columns_in_blocks(copy)
        rewrite_products(copy)
    copy.recompile()
    return copy


def rewrite_and_compile(graph: GraphModule, inputs: List[Tensor]) -> Callable[..., Sequence[Tensor]]:
    draws = any(is_random(node.target, node.args, node.kwargs) for node in graph.graph.nodes)
    graph, examples = rewritten(graph, all(tensor.is_cpu for tensor in inputs)), list(map(torch.empty_like, inputs))
    if suits_library(graph, inputs):
        with suppress(Exception):  # A library cannot call every operator that Inductor's Python can.
            return compile_library(graph, examples, draws)
    return compat.compile_with_inductor(graph, examples, draws)
