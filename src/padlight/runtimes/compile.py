"""Compiling a traced graph with Inductor."""

import traceback
import warnings
from contextlib import suppress
from copy import deepcopy
from typing import Callable, List, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.runtimes.agreement import agreement_with, strided_copy
from padlight.runtimes.library import checking_layout, compile_library, suits_library
from padlight.runtimes.rewrites.activations import share_sigmoids
from padlight.runtimes.rewrites.checks import keep_checks, raising
from padlight.runtimes.rewrites.draws import hash_draws
from padlight.runtimes.rewrites.hoisting import Hoisted
from padlight.runtimes.rewrites.indexing import rewrite_indexing, share_indices
from padlight.runtimes.rewrites.kernels import save_kernels
from padlight.runtimes.rewrites.loops import multiply_by_casts, store_broadcast_operands
from padlight.runtimes.rewrites.products import rewrite_products
from padlight.runtimes.rewrites.searches import rewrite_searches
from padlight.runtimes.rewrites.spare_slots import skip_spare_slots
from padlight.runtimes.rewrites.writes import return_writes, writes_shared_memory, writing_back
from padlight.tracing.fx_queries import inputs_of, is_random
from padlight.utils.progress import stopwatch

_SERIAL_ENTRIES = 1 << 17  # In the largest tensor. On two cores, about here the second begins to pay.
_NARROW_ROW = 8


def compile_graph(
    graph: GraphModule, inputs: List[Tensor], gradients: int, is_scaled: bool, progress: bool
) -> Callable[..., Sequence[Tensor]]:
    """``graph`` compiled, or as it is if that fails or changes its results. Its arguments are as in ``agreement_with``.

    Its ``meta`` may list the capacities that were ``learned``, as in ``skip_spare_slots``.
    """
    if writes_shared_memory(graph, inputs):
        return _uncompiled(graph, "it changes a tensor that shares memory with another", "Take the view in the step.")
    watch = stopwatch("Compiling the step", progress)
    with watch, torch.inference_mode(False), torch.no_grad(), compat.returning_large_blocks():
        try:
            hashing, on_cpu = _copy(graph), all(tensor.is_cpu for tensor in inputs)
            if on_cpu:
                hash_draws(hashing)
            agrees = agreement_with(hashing, inputs, gradients, is_scaled)
            if on_cpu:
                shorter = _copy(hashing)
                with suppress(Exception):  # Inductor cannot compile every operator for a size that it does not know.
                    if skip_spare_slots(shorter, graph.meta.get("learned", ())):
                        compiled = rewrite_and_compile(shorter, inputs)
                        if agrees(compiled):
                            return compiled
            compiled = rewrite_and_compile(hashing, inputs)
            if agrees(compiled):
                return compiled
            cause, advice = "Inductor's code gives other numbers", "Another version of torch may compile it correctly."
        except Exception as error:
            cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
            advice = _advice_on(error)
    return _uncompiled(graph, cause, advice)


def _copy(graph: GraphModule) -> GraphModule:
    return GraphModule(graph, deepcopy(graph.graph))


def _advice_on(error: Exception) -> str:
    if not compat.CAN_COMPILE:
        return "Compiling needs torch 2.11 or later."
    if compat.is_from_toolchain(error):
        if " " in (folder := compat.cache_folder()):
            return f"Inductor cannot compile in '{folder}'. Set TORCHINDUCTOR_CACHE_DIR to a path without spaces."
        return "Compiling needs a C++ compiler and Python's headers, and Triton on CUDA."
    last = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"It was raised at {last.filename}:{last.lineno}. That is a fault of padlight or of torch, and worth a report."
    )


def _uncompiled(graph: GraphModule, cause: str, advice: str) -> Callable[..., Sequence[Tensor]]:
    warnings.warn(
        f"padlight could not compile the step, so it runs the uncompiled trace, which is slower ({cause}). {advice} "
        "Pass compile=False to StaticStrategy or the loss closure to skip the attempt.",
        stacklevel=3,
    )
    return graph.forward


def rewrite_for_speed(graph: GraphModule, on_cpu: bool, is_serial: bool = False) -> None:
    rewrite_indexing(graph, is_serial)
    if on_cpu:
        share_sigmoids(graph)
        store_broadcast_operands(graph)
        multiply_by_casts(graph)
        rewrite_products(graph)
        rewrite_searches(graph)
    else:
        save_kernels(graph)
    graph.recompile()


def runs_serially(graph: GraphModule) -> bool:
    """Whether the loops are best left to one thread, where a scatter needs no sort and joins the loop before it."""
    values = [value for value in (node.meta.get("val") for node in graph.graph.nodes) if isinstance(value, Tensor)]
    if any(value.dtype in (torch.float16, torch.bfloat16) for value in values):
        return False  # Such a scatter would round after each term, so that a sum in bfloat16 stalls at 256.
    return torch.get_num_threads() == 1 or all(value.numel() <= _SERIAL_ENTRIES for value in values)


def scatters_narrow_rows(graph: GraphModule) -> bool:
    """Whether its largest sum by index has rows that fill at most half a vector of AVX-512, as small heads do."""
    sums = (torch.ops.aten.scatter_add.default, torch.ops.aten.index_add.default)
    sources = [node.args[3].meta["val"] for node in graph.graph.nodes if node.target in sums]
    largest = max(sources, key=Tensor.numel, default=None)
    return largest is not None and largest.dim() > 1 and 1 < largest.size(-1) <= _NARROW_ROW


def rewrite_and_compile(graph: GraphModule, inputs: List[Tensor]) -> Callable[..., Sequence[Tensor]]:
    on_cpu = all(tensor.is_cpu for tensor in inputs)
    is_serial = on_cpu and runs_serially(graph)
    draws = any(is_random(node.target, node.args, node.kwargs) for node in graph.graph.nodes)
    options = compat.inductor_options(draws, is_serial, is_serial and scatters_narrow_rows(graph), on_cpu)
    examples = list(map(strided_copy, inputs))
    # The original stays as it is, so that the comparison with it covers the rewrites too.
    faster = _copy(graph)
    places = return_writes(faster)
    share_indices(faster)
    failures = keep_checks(faster, on_cpu)
    rewrite_for_speed(faster, on_cpu, is_serial)

    fixed = [(place, entry) for place, node in enumerate(inputs_of(graph)) for entry in node.meta.get("fixed", ())]
    hoisted = Hoisted(faster, examples, fixed) if fixed and on_cpu else None
    faster, given = (faster, examples) if hoisted is None else (hoisted.rest, hoisted(*examples))

    def completed(step: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        whole = step if hoisted is None else lambda *inputs: step(*hoisted(*inputs))
        return writing_back(raising(whole, failures), places, examples)

    if on_cpu and suits_library(faster):
        library = None
        with suppress(Exception):  # A library cannot call every operator that Inductor's Python can.
            library = compile_library(faster, given, options)
        if library is not None:
            return checking_layout(completed(library), examples, graph.forward)
    return completed(compat.compile_with_inductor(faster, given, options))
