"""Every use of a private interface of torch or PyG, and every difference between their supported versions."""

import copy
import functools
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch
from torch_geometric.data import Batch

# A recurrent layer sets these anew whenever its weights are other tensors, as they are in a trace.
SCRATCH_ATTRIBUTES = ("_flat_weights", "_flat_weight_refs")

# Torch 2.0 lets `x[:n]` pass function modes by, and some of its functions take no symbolic size.
HAS_EARLY_SYMBOLS = torch.__version__ < "2.1"
HAS_HALF_ON_CPU = torch.__version__ >= "2.2"
# A base for modes that see each operator, after torch has decomposed what it can.
OperatorMode: Any = _python_dispatch.TorchDispatchMode


def needs_values(error: Optional[BaseException]) -> Optional[str]:
    """If tracing raised ``error`` because code needs a tensor's values or makes a shape from them: what does."""
    if isinstance(error, (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)):
        return str(error.func)
    method, found, _ = str(error).partition(" is not supported for tensor subclasses")
    return method if found and isinstance(error, RuntimeError) else None


def trace_with_fake_tensors(fn: Callable[..., List[Tensor]], examples: Sequence[Tensor]) -> GraphModule:
    """Record ``fn`` on tensors that have shapes and no values, so that no value can be baked in."""
    with _fake_inputs(examples) as (_, inputs):
        return make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


@contextmanager
def _fake_inputs(examples: Sequence[Tensor]) -> Iterator[Tuple[Any, List[Tensor]]]:
    inputs = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
    for blank, example in zip(inputs, examples):
        blank.requires_grad_(example.requires_grad)
    # Left alone, make_fx brings a shape environment, which accepts data-dependent sizes as symbols.
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    if torch.__version__ >= "2.1":
        inputs = [mode.from_tensor(blank) for blank in inputs]
    # cuDNN's recurrent layers read the addresses of their weights, which fake tensors do not have. oneDNN's keep
    # nothing for the backward pass when they are replayed without autograd.
    backends: List[Any] = [torch.backends.cudnn, torch.backends.mkldnn]
    enabled = [backend.enabled for backend in backends]
    for backend in backends:
        backend.enabled = False
    try:
        yield mode, inputs
    finally:
        for backend, was_enabled in zip(backends, enabled):
            backend.enabled = was_enabled


def compile_with_inductor(
    graph: GraphModule, examples: Sequence[Tensor], draws: bool = False
) -> Callable[..., Sequence[Tensor]]:
    """With ``draws``, the code takes its random numbers from torch's own kernels, in the order of the graph."""
    from torch import _inductor  # Takes seconds to import.

    in_order = {"fallback_random": True, "reorder_for_locality": False, "reorder_for_peak_memory": False}
    with _fusing_in_order(), _caching_code():
        return _inductor.compile(graph, list(examples), in_order if draws else None)


@contextmanager
def _caching_code() -> Iterator[None]:
    """Inductor keeps its code on disk only under a shape environment, which Dynamo would bring."""
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    # The cache above Inductor's does not tell constant tensors apart by their values.
    with tracing(TracingContext(mode)), config.patch(enable_autograd_cache=False):
        yield


@contextmanager
def _fusing_in_order() -> Iterator[None]:
    """When Inductor reshapes a CPU loop to fuse it, it forgets that the loop waits for a scatter into its input.

    The loop then reads the zeros from before the scatter. Seen in torch 2.13, on the gradient of ``pos[row]``.
    """
    from torch._inductor.scheduler import SchedulerNode

    stock = getattr(SchedulerNode, "recompute_size_and_body", None)
    if stock is None or not hasattr(getattr(getattr(torch, "compiler", None), "config", None), "cache_key_tag"):
        yield
        return

    def recompute(node: Any, *args: Any, **kwargs: Any) -> None:
        renames, node.mutation_renames = getattr(node, "mutation_renames", {}), {}
        try:
            stock(node, *args, **kwargs)
        finally:
            node.mutation_renames = renames
        node.set_read_writes(node.read_writes.rename(renames))

    # The tag keeps code that was compiled without the repair from being found in the cache.
    config: Any = torch.compiler.config
    with mock.patch.object(SchedulerNode, "recompute_size_and_body", recompute):
        tag, config.cache_key_tag = config.cache_key_tag, f"{config.cache_key_tag}padlight"
        try:
            yield
        finally:
            config.cache_key_tag = tag


def autocast_dtypes() -> Dict[str, torch.dtype]:
    """By type of device, where autocast is on."""
    if torch.__version__ >= "2.4":
        return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    on_cpu = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
    return {**on_cpu, "cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else on_cpu


def load_metric_state(metric: Any, state: Dict[str, Any]) -> None:
    """``load_state_dict`` takes persistent states only, and leaves the metric to warn that it had no update."""
    vars(metric).update(state, _update_count=1)


def copy_all(targets: List[Tensor], sources: List[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def writes_in_place(operator: Any) -> bool:
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def written_arguments(operator: Any) -> List[str]:
    declared = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]


def results_written(operator: Any) -> List[bool]:
    """For each result of an operator, whether it is an argument that was changed in place."""
    declared = operator._schema.returns if hasattr(operator, "_schema") else []
    return [bool(result.alias_info and result.alias_info.is_write) for result in declared]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Dict[str, Any]:
    """All arguments of an operator's call, defaults included. Empty for anything but an operator."""
    declared = operator._schema.arguments if hasattr(operator, "_schema") else []
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def call_as_plain_tensors(func: Callable[..., Any], args: Sequence[Any], kwargs: Dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@contextmanager
def indexing_seen_by_modes(tensors: Sequence[Tensor]) -> Iterator[None]:
    """In torch 2.0, ``x[i]`` passes function modes by unless ``x`` or ``i`` is of a subclass."""
    classes = [type(tensor) for tensor in tensors]
    try:
        for tensor in tensors:
            show_indexing_to_modes(tensor)
        yield
    finally:
        for tensor, own in zip(tensors, classes):
            tensor.__class__ = own


def show_indexing_to_modes(tensor: Tensor) -> None:
    """For good. Replacing ``Tensor.__getitem__`` instead would make Python take every tensor for a sequence."""
    tensor.__class__ = _plain_subclass(type(tensor))


@functools.lru_cache(maxsize=None)
def _plain_subclass(own: type) -> type:
    return type(own.__name__, (own,), {"__torch_function__": torch._C._disabled_torch_function_impl})


def custom_function_of(backward_node: Any) -> Optional[type]:
    """The ``autograd.Function`` behind a node of the autograd graph, unless it is one of torch's operators."""
    return getattr(backward_node, "_forward_cls", None)


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def tensor_slots(module: torch.nn.Module) -> List[Dict[str, Any]]:
    """The dictionaries in which a module holds its own parameters, buffers and plain attributes."""
    return [module._parameters, module._buffers, vars(module)]


def children_of(module: torch.nn.Module) -> Dict[str, Any]:
    return module._modules


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def version_of(value: Any) -> Optional[int]:
    """Changes with each write to a tensor. None for one that does not count them, and for anything else."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def tensor_without_storage(kind: type, like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype)  # type: ignore[arg-type]


# Each `apply` of a custom autograd.Function ends in that of this class, however early it was looked up.
FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
BATCH_NORM: Any = torch.nn.modules.batchnorm._BatchNorm


def check_input_of_batch_norm(layer: Any, x: Tensor) -> None:
    layer._check_input_dim(x)


def stock_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    return super(FUNCTION_BASE, kind).apply(*args, **kwargs)


def has_setup_context(kind: Any) -> bool:
    return kind.setup_context is not FUNCTION_BASE.setup_context


def become(batch: Any, other: Any) -> None:
    """Give ``batch`` the class and the stores of ``other``, which is not used again."""
    object.__setattr__(batch, "__class__", type(other))
    vars(batch).clear()
    vars(batch).update(vars(other))
    for store in batch.stores:
        store._parent = batch


def as_single_graph(batch: Batch) -> Any:
    """A shallow copy, of the class that the batch's graphs have."""
    graph = copy.copy(batch)
    object.__setattr__(graph, "__class__", type(batch).__bases__[-1])
    return graph


def empty_batch(data_class: type) -> Batch:
    return Batch(_base_cls=data_class)


def set_graph_boundaries(
    batch: Batch, slices: Optional[Dict[str, Tensor]], offsets: Optional[Dict[str, Optional[Tensor]]]
) -> None:
    """Leave the notes that ``Batch.get_example`` reads to cut a graph out again. None erases them."""
    batch._slice_dict, batch._inc_dict = slices, offsets


def set_num_graphs(batch: Batch, count: int) -> None:
    """A heterogeneous batch has no ``ptr`` of its own to tell it from."""
    batch._num_graphs = count


def copy_graph_boundaries(source: Batch, target: Batch) -> None:
    if isinstance(source, Batch):
        set_graph_boundaries(target, getattr(source, "_slice_dict", None), getattr(source, "_inc_dict", None))
    if hasattr(source, "_num_graphs"):
        set_num_graphs(target, source._num_graphs)


def forget_step_value(metric: Any) -> None:
    """Lightning would log a metric's latest step value again."""
    metric._forward_cache = None


def has_views(tensor: Tensor) -> bool:
    """Torch 2.0 cannot count the users of a storage, so the tensor lets go of it, to see whether it lives on."""
    place, watched = (tensor.storage_offset(), tensor.shape, tensor.stride()), StorageWeakRef(tensor.untyped_storage())
    tensor.data = tensor.detach().clone()
    storage = torch.UntypedStorage._new_with_weak_ptr(watched.cdata)
    if storage is not None:
        tensor.data = tensor.new_empty(0).set_(storage, *place)
    return storage is not None
