"""Compiling a graph with Inductor, which has no public entry for a graph that Dynamo did not make."""

import gc
import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx import GraphModule

from padlight.compat import patches
from padlight.compat.onednn import call_onednn_directly

# Torch's version is no plain string: it compares as a version, and a nightly build comes before its release.
HAS_FUSION_FIX = torch.__version__ >= "2.14"
CAN_COMPILE = torch.__version__ >= "2.11"
# They take longer to make than a run gains by them. The tests build many libraries, and so switch them on.
PRECOMPILES_HEADERS = False
TOOLCHAIN_ERRORS = ("InvalidCxxCompiler", "CppCompileError", "TritonMissing", "GPUTooOldForTriton")


def inductor_options(draws: bool, is_serial: bool, is_narrow: bool, on_cpu: bool = True) -> Dict[str, Any]:
    """Return Inductor's options for a graph. If it ``draws``, it does so with torch's kernels, in the graph's order.

    If it ``is_serial``, its loops run on one thread of the CPU, and scatter by themselves. Otherwise a CPU's scatters
    are torch's own, even in a process with one thread. If it ``is_narrow``, it takes vectors of 256 bits instead of
    512, which Inductor would leave unused.
    """
    in_order = {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}
    otherwise = {"cpp.dynamic_threads": True} if torch.get_num_threads() == 1 else {}
    capability = torch.backends.cpu.get_cpu_capability()
    vectors = {"cpp.simdlen": 256} if is_narrow and capability == "AVX512" else {}
    # Otherwise Inductor takes seconds to find out whether the compiler knows these instructions.
    known = {"cpp.vec_isa_ok": True} if capability in ("AVX2", "AVX512") else {}
    # A CPU would compute a tensor again for each user, such as a norm's result for each edge that gathers it.
    stored = {"realize_reads_threshold": 1} if on_cpu else {}
    # A GPU's kernels are worth joining even if all that they share is a count. A CPU gains nothing from trying distant
    # loops that share a mask, which may take a third of the compiler's time.
    joined = {"max_fusion_buffer_group_pairwise_attempts": 8} if on_cpu else {"score_fusion_memory_threshold": 1}
    return {
        **(in_order if draws else {}),
        **({"cpp.threads": 1} if is_serial else otherwise),
        **vectors,
        **known,
        **stored,
        **joined,
    }


def compile_with_inductor(
    graph: GraphModule, examples: Sequence[Tensor], options: Optional[Dict[str, Any]] = None
) -> Callable[..., Sequence[Tensor]]:
    """Compile ``graph`` for inputs like ``examples``."""
    constants = repr([(value.dtype, value.tolist()) for value in graph.buffers()])
    # The cache above Inductor's does not tell constant tensors apart by their values, so the tag has to.
    tagged = _tagging_cache(hashlib.sha256(constants.encode()).hexdigest())
    with tagged, _compiling(examples) as fakes:
        return torch._inductor.compile(graph, list(fakes), options)


def build_library(graph: GraphModule, examples: Sequence[Tensor], options: Dict[str, Any], folder: Path) -> List[Path]:
    """Compile a graph for the CPU in ``folder``. Return the shared library, and any list of operators that it needs."""
    # It would be compiled for these and not for the examples, and refused if passes have made some in other fake modes.
    for node in graph.graph.nodes:
        node.meta.pop("val", None)
    # The patterns would join each product with its bias again, and none of the others helps on a CPU.
    options = {"aot_inductor.output_path": str(folder), "pattern_matcher": False, **options}
    # The wrapper only calls kernels, and takes most of the compiler's time if it is optimised.
    options["aot_inductor.compile_wrapper_opt_level"] = "O0"
    options["aot_inductor.precompile_headers"] = PRECOMPILES_HEADERS
    options["size_asserts"] = False  # They would be compiled, but run only if the environment asks for them.
    with _compiling(examples) as fakes, _building_side_by_side(), _probing_meanwhile(options):
        path = Path(str(torch._inductor.aot_compile(graph, tuple(fakes), options=options)))
    return [each for each in (path, path.with_suffix(".json")) if each.exists()]


def promise_range(size: int, least: int, most: int) -> None:
    """Tell the compiler the bounds of a size that the graph computes."""
    torch._check(size >= least)
    torch._check(size <= most)
    # Without a guess at it, Inductor joins no loops of that size. Early versions take none.
    getattr(torch._dynamo, "override_optimization_hint", lambda *_: None)(size, most)


def load_library(path: Path) -> Callable[..., List[Tensor]]:
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run  # type: ignore[attr-defined,call-arg]


def is_from_toolchain(error: Optional[BaseException]) -> bool:
    """Whether Inductor has raised ``error`` because a compiler is missing, or refuses its code."""
    return error is not None and (type(error).__name__ in TOOLCHAIN_ERRORS or is_from_toolchain(error.__context__))


def cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def compiler_settings() -> List[Any]:
    """All that a library depends on, besides its graph and its inputs."""
    from torch._inductor import config

    build = torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()
    machine = sorted(processor().items()), os.cpu_count(), torch.get_num_threads()
    modes = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
    # With the caches off, no earlier library may be found.
    salt = torch.compiler.config.cache_key_tag, torch.compiler.config.force_disable_caches and os.urandom(16)
    options = {**config.save_config_portable(), "aot_inductor.metadata": None}  # Each build writes to that.
    return [build, machine, modes, salt, sorted(options.items())]


def processor() -> Dict[str, Any]:
    """Return the processor's name and instruction sets, as far as torch tells them."""
    return dict(getattr(torch.cpu, "get_capabilities", lambda: {})())


@contextmanager
def _compiling(examples: Sequence[Tensor]) -> Iterator[List[Tensor]]:
    """Set Inductor up, and give what it is to take for the ``examples``."""
    with patches.COLLECTION_THRESHOLD.setting(gc.get_threshold, lambda counts: gc.set_threshold(*counts), (50_000,)):
        import torch._inductor  # noqa: F401

        if all(each.is_cpu for each in examples):
            call_onednn_directly()
        with _fusing_in_order(), _with_scalar_index_loops(), _of_fixed_sizes(examples) as fakes:
            yield fakes


@contextmanager
def _of_fixed_sizes(examples: Sequence[Tensor]) -> Iterator[List[Tensor]]:
    """Inductor needs a shape environment to cache its code, and for a size that the graph computes.

    Under one, it would take the sizes of real ``examples`` for variables, so this gives fake ones in their place.
    """
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with tracing(TracingContext(mode)):
        yield list(map(mode.from_tensor, examples))


def _tagging_cache(tag: str) -> ContextManager[None]:
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=config.cache_key_tag + tag)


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
    with repair, _tagging_cache("padlight"):
        yield


def _with_scalar_index_loops() -> ContextManager[None]:
    from torch._inductor.codegen import cpp

    def choosing(stock: Callable[..., List[int]]) -> Callable[..., List[int]]:
        def select(tiling: object, bodies: Any, sizes: Any, factor: int) -> List[int]:
            dtypes = cpp._get_dtype_from_loopbodies(cpp._get_loop_body(bodies))
            loops = max(([*outer, *reduced] for outer, reduced in sizes), key=len)
            is_on_indices = len(loops) < 2 and torch.int64 in dtypes and torch.int32 not in dtypes
            is_narrow = len(loops) > 1 and torch.int64 in dtypes and loops[-1] in range(factor)
            is_scalar = (is_on_indices or is_narrow) and patches.INDEX_LOOPS.is_entered()
            return [] if is_scalar else stock(tiling, bodies, sizes, factor)

        return select

    return patches.INDEX_LOOPS.entered(cpp.TilingSelect, "_select_tiling_indices", choosing)


@contextmanager
def _building_side_by_side() -> Iterator[None]:
    """Compile the wrapper in a thread, until a command needs its object file."""
    from torch._inductor.cpp_builder import CppBuilder

    started: Dict[str, Future] = {}

    def overlapping(stock: Callable[[CppBuilder], None]) -> Callable[[CppBuilder], None]:
        def build(builder: CppBuilder) -> None:
            if not patches.CPP_BUILDER.is_entered():
                return stock(builder)
            for path in [path for path in started if Path(path).name in builder.get_command_line()]:
                started.pop(path).result()
            if not builder.get_target_file_path().endswith(".wrapper.o"):
                return stock(builder)
            started[builder.get_target_file_path()] = thread.submit(stock, builder)

        return build

    with ThreadPoolExecutor(1) as thread, patches.CPP_BUILDER.entered(CppBuilder, "build", overlapping):
        yield


@contextmanager
def _probing_meanwhile(options: Dict[str, Any]) -> Iterator[None]:
    """Find out in a thread which vector instructions the compiler knows."""
    from torch._inductor import config, cpu_vec_isa

    with config.patch(options), ThreadPoolExecutor(1) as thread:
        found = thread.submit(copy_context().run, cpu_vec_isa.valid_vec_isa_list)
        # Other threads wait for it too, as two probes at once would mix up their flags.
        with patches.VECTOR_PROBES.attribute(cpu_vec_isa, "valid_vec_isa_list", lambda _: found.result):
            yield


def _keeping_renames(stock: Callable[..., None]) -> Callable[..., None]:
    def recompute(node: Any, *args: object, **kwargs: object) -> None:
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
