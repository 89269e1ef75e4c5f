"""The private interfaces of torch that padlight uses, and the differences between its supported versions."""

import functools
from contextlib import contextmanager
from operator import attrgetter
from types import FrameType
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple, Type

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.fx import Graph, GraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch
from torch.utils.hooks import RemovableHandle

from padlight.compat import patches

# A recurrent layer sets these anew whenever its weights are other tensors, as they are in a trace.
SCRATCH_ATTRIBUTES = ("_flat_weights", "_flat_weight_refs")

# Torch 2.0 lets `x[:n]` pass function modes by, and some of its functions take no symbolic size. Torch's version is no
# plain string: it compares as a version.
HAS_EARLY_SYMBOLS = torch.__version__ < "2.1"
HAS_HALF_ON_CPU = torch.__version__ >= "2.2"
# A base for modes that see each operator, after torch has decomposed what it can.
OperatorMode: Any = _python_dispatch.TorchDispatchMode
Operator = OpOverload
Group = Dict[str, Any]  # One of an optimizer's `param_groups`.
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
# Each `apply` of a custom autograd.Function ends in that of the base class, however early it was looked up. From torch
# 2.14 on it is a builtin, so only the look-up can be met.
APPLIES_IN_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
OWNER_OF_APPLY: Any = _FUNCTION_BASE if APPLIES_IN_PYTHON else torch.autograd.Function
BATCH_NORM: Any = torch.nn.modules.batchnorm._BatchNorm
# By name, what reads each of torch's settings that can change a step's results without being named in it.
SETTINGS: Dict[str, Callable[[], object]] = {
    "torch's default dtype": torch.get_default_dtype,
    "torch's choice of deterministic algorithms": torch._C._get_deterministic_algorithms,
    "autocast on CUDA": torch.is_autocast_enabled,
    "autocast on the CPU": (
        functools.partial(torch.is_autocast_enabled, "cpu")
        if torch.__version__ >= "2.4"
        else torch.is_autocast_cpu_enabled
    ),
}
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_KNOWN_NAMESPACES = ("aten::", "prim::", "prims::", "poptorch::", "padlight::")


def _accepts(call: Callable[[Tensor], object], value: float) -> bool:
    try:
        call(torch.tensor([value], device="cpu"))
    except (IndexError, RuntimeError):
        return False
    return True


# What torch takes for a valid value has changed back and forth, so it is asked.
COUNTS_BACK_ALONG_DIM = _accepts(lambda index: index.take_along_dim(index, 0), -1)
WRAPS_ANY_INDEX_ALONG_DIM = _accepts(lambda index: index.take_along_dim(index, 0), 1)
CHECKS_BINARY_TARGETS = not _accepts(lambda target: torch.nn.functional.binary_cross_entropy(target / 4, target), 2.0)

SAVED_TENSOR_HOOKS = "_push_saved_tensors_default_hooks"  # What `saved_tensors_hooks` calls.


def trace_with_fake_tensors(fn: Callable[..., List[Tensor]], examples: Sequence[Tensor]) -> GraphModule:
    """Record ``fn`` on tensors that have the shapes of ``examples`` and no values, so that no value is baked in."""
    inputs = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples]
    for blank, example in zip(inputs, examples):
        blank.requires_grad_(example.requires_grad)
    if torch.__version__ >= "2.1":
        # Left alone, make_fx brings a shape environment, which accepts data-dependent sizes as symbols.
        mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        inputs = [mode.from_tensor(blank) for blank in inputs]
    without_cudnn = patches.CUDNN.flag(torch.backends.cudnn, "enabled", False)
    without_onednn = patches.ONEDNN.flag(torch.backends.mkldnn, "enabled", False)
    with without_cudnn, without_onednn:
        return make_fx(fn, _CORRECTIONS, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def graph_being_traced() -> Graph:
    """Return the graph that the running ``trace_with_fake_tensors`` adds its nodes to."""
    name = "get_proxy_mode" if hasattr(proxy_tensor, "get_proxy_mode") else "get_innermost_proxy_mode"
    return getattr(proxy_tensor, name)().tracer.graph


def without_operator_modes() -> ContextManager[object]:
    return _python_dispatch._disable_current_modes()


def batching_quietly() -> ContextManager[None]:
    """Keep ``torch.vmap`` from printing a line for each operator that it runs in a loop."""
    return patches.VMAP_WARNINGS.setting(lambda: True, torch._C._functorch._set_vmap_fallback_warning_enabled, False)  # type: ignore[attr-defined]


def without_values() -> ContextManager[object]:
    """Make a block whose new tensors have shapes and no values."""
    return fake_tensor.FakeTensorMode()


def decomposition_of(operator: object) -> Optional[Callable[..., object]]:
    """Return torch's function that computes an operator by others. It need not have the same gradient."""
    return decomposition_table.get(operator)  # type: ignore[call-overload]


def module_called_in(frame: FrameType) -> Optional[torch.nn.Module]:
    """Return the module whose call ``frame`` is, if it is one."""
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else None


def _with_positive_dims(
    norm: OpOverload, x: Tensor, ord: float = 2, dim: Optional[List[int]] = None, *args: object, **kwargs: object
) -> Tensor:
    if not dim or not x.dim() or not -x.dim() <= min(dim) < 0:
        return NotImplemented
    return norm(x, ord, [axis + x.dim() * (axis < 0) for axis in dim], *args, **kwargs)


# Before torch 2.13, the norm of a fake tensor keeps a dimension of size 1 that is counted from the end.
_ATEN = torch.ops.aten
_NORMS = (_ATEN.linalg_vector_norm.default, _ATEN.norm.ScalarOpt_dim, _ATEN.norm.ScalarOpt_dim_dtype)
_CORRECTIONS: Dict[OpOverload, Callable[..., Tensor]] = {
    norm: functools.partial(_with_positive_dims, norm) for norm in _NORMS if torch.__version__ < "2.13"
}


def _full_with_dtype(size: List[int], value: float, dtype: Optional[torch.dtype] = None, **options: object) -> Tensor:
    if dtype is not None or not isinstance(value, int):
        return NotImplemented
    return _ATEN.full.default(size, value, dtype=torch.bool if isinstance(value, bool) else torch.long, **options)


if torch.__version__ < "2.1":  # A fake tensor that is full of an integer has the default floating dtype.
    _CORRECTIONS[_ATEN.full.default] = _full_with_dtype


@contextmanager
def outside_of_traces() -> Iterator[None]:
    """Make a block whose torch calls run on real tensors, and are seen by no mode."""
    with torch._C.DisableTorchFunction(), without_operator_modes():
        yield


def conditions_on(size: torch.SymInt) -> List[str]:
    """What the trace that made a symbolic ``size`` has assumed of its sizes, beyond the range of each."""
    return [str(condition) for condition in size.node.shape_env.get_nontrivial_guards()]


def is_composite(operator: OpOverload) -> bool:
    """Whether torch itself computes an operator by calling others."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def spellings_of(operator: object) -> List[Callable[..., Any]]:
    """Return each object that a function mode may be given for a ``torch.library`` operator, or none for all else."""
    operator = getattr(operator, "_opoverload", operator)  # Of what `torch.library.custom_op` returns.
    if isinstance(operator, OpOverloadPacket):
        return [operator, *(getattr(operator, name) for name in operator.overloads())]
    if isinstance(operator, OpOverload):
        return [operator, operator.overloadpacket] if len(operator.overloadpacket.overloads()) == 1 else [operator]
    return []


def foreign_name(operator: object) -> Optional[str]:
    """Return ``namespace::name`` for a ``torch.library`` operator of a user or an extension, and None for all else."""
    packet = operator.overloadpacket if isinstance(operator, OpOverload) else operator
    name = packet._qualified_op_name if isinstance(packet, OpOverloadPacket) else None
    return None if name is None or name.startswith(_KNOWN_NAMESPACES) else name


def needs_values(error: Optional[BaseException]) -> Optional[str]:
    """If tracing raised ``error`` because an operator needs a tensor's values, return that operator's name."""
    if isinstance(error, (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)):
        return str(error.func)
    method, found, _ = str(error).partition(" is not supported for tensor subclasses")
    return method if found and isinstance(error, RuntimeError) else None


def autocast_dtypes() -> Dict[str, torch.dtype]:
    """Return the dtype of autocast for each type of device on which it is enabled."""
    if torch.__version__ >= "2.4":
        return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    on_cpu = {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}
    return {**on_cpu, "cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else on_cpu


def laid_out_like(examples: Sequence[Tensor] = ()) -> Callable[..., bool]:
    """Return a quick test that tensors have the classes, devices, dtypes, shapes, strides and flags of ``examples``.

    Only a yes means anything. It says no to a tensor that comes twice, and in another mode of autograd or autocast.
    """
    # A tensor without strides would end the process.
    is_plain = all(type(x) in _PLAIN_TENSORS and x.layout == torch.strided and not x.is_nested for x in examples)
    if not (examples and is_plain) or torch.__version__ < "2.11":
        return lambda *tensors: False
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def copy_all(targets: List[Tensor], sources: List[Tensor]) -> None:
    """Copy each source into its target, in as few kernels as possible."""
    if targets and hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def foreach(name: str) -> Callable[..., List[Tensor]]:
    """Return the operator ``name`` for lists of tensors, which takes as few kernels as possible."""
    return getattr(torch, f"_foreach_{name}")


def writes_in_place(operator: object) -> bool:
    """Return whether an operator declares that it changes an argument."""
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def number_of_arguments(operator: OpOverload) -> int:
    return len(operator._schema.arguments)


def written_arguments(operator: object) -> List[str]:
    """Return the names of the arguments that an operator declares that it changes."""
    declared = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]


def results_written(operator: object) -> List[bool]:
    """For each result of an operator, whether it is an argument that was changed in place."""
    declared = operator._schema.returns if hasattr(operator, "_schema") else []
    return [bool(result.alias_info and result.alias_info.is_write) for result in declared]


def named_arguments(operator: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Dict[str, Any]:
    """All arguments of an operator's call, defaults included. Empty for anything but an operator."""
    declared = operator._schema.arguments if hasattr(operator, "_schema") else []
    defaults = {argument.name: argument.default_value for argument in declared}
    return {**defaults, **dict(zip(defaults, args)), **kwargs}


def call_by_name(operator: OpOverload, arguments: Mapping[str, object]) -> object:
    """Call an operator with what ``named_arguments`` returned."""
    by_keyword = {argument.name for argument in operator._schema.arguments if argument.kwarg_only}
    positional = [value for name, value in arguments.items() if name not in by_keyword]
    return operator(*positional, **{name: arguments[name] for name in by_keyword})


def call_as_plain_tensors(func: Callable[..., Any], args: Sequence[Any], kwargs: Dict[str, Any]) -> Any:
    """Call ``func`` without the ``__torch_function__`` of any tensor subclass."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@contextmanager
def indexing_seen_by_modes(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Let function modes see the indexing of ``tensors`` in a block.

    In torch 2.0, ``x[i]`` passes them by unless ``x`` or ``i`` is of a subclass.
    """
    classes = [type(tensor) for tensor in tensors]
    try:
        for tensor in tensors:
            show_indexing_to_modes(tensor)
        yield
    finally:
        for tensor, own in zip(tensors, classes):
            tensor.__class__ = own


def show_indexing_to_modes(tensor: Tensor) -> None:
    """Give ``tensor`` a subclass for good, so that function modes see its indexing on torch 2.0.

    Replacing ``Tensor.__getitem__`` instead would make Python take every tensor for a sequence.
    """
    tensor.__class__ = _plain_subclass(type(tensor))


@functools.lru_cache(maxsize=None)
def _plain_subclass(own: type) -> type:
    return type(own.__name__, (own,), {"__torch_function__": torch._C._disabled_torch_function_impl})


def custom_function_of(backward_node: object) -> Optional[type]:
    """The ``autograd.Function`` behind a node of the autograd graph, unless it is one of torch's operators."""
    return getattr(backward_node, "_forward_cls", None)


def assert_on_device(holds: Tensor, message: str) -> None:
    """Fail unless the one entry of ``holds`` is True. On a GPU this does not wait, and a failure ends all its work."""
    torch._assert_async(holds, *[message] * (torch.__version__ >= "2.1"))


def drop_cublas_workspaces() -> None:
    """Free the scratch memory of cuBLAS, which must not be shared between a CUDA graph and other work."""
    torch._C._cuda_clearCublasWorkspaces()


def end_allocating_to_pool(device: torch.device, pool: Tuple[int, int]) -> None:
    """Do what the end of a capture leaves undone if that has failed. It raises if nothing is left to do."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def tensor_slots(module: torch.nn.Module) -> List[Dict[str, Any]]:
    """The dictionaries in which a module holds its own parameters, buffers and plain attributes."""
    return [module._parameters, module._buffers, vars(module)]


def children_of(module: torch.nn.Module) -> Dict[str, Any]:
    """Return the dictionary in which a module holds its submodules, not a copy."""
    return module._modules


def forward_pre_hooks(module: torch.nn.Module) -> List[Callable[..., object]]:
    return list(module._forward_pre_hooks.values())


def hooks_registered() -> int:
    """Return how many hooks of any kind this process has given to tensors, modules and optimizers so far."""
    return RemovableHandle.next_id


def has_gradient_hook(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None))


def has_accumulator_hook(weight: Tensor) -> bool:
    """Whether the node that adds to ``weight.grad`` has a hook."""
    with torch.inference_mode(False), torch.enable_grad():
        return has_node_hook(weight.view_as(weight).grad_fn.next_functions[0][0])  # type: ignore[union-attr, arg-type]


def has_node_hook(node: torch.autograd.graph.Node) -> bool:
    """Whether a node of the autograd graph has a hook. Only another hook's handle leads to those."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


def mark_as_parameter(tensor: Tensor) -> None:
    """Make ``isinstance(tensor, Parameter)`` true."""
    vars(tensor)["_is_param"] = True


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def version_of(value: object) -> Optional[int]:
    """Return a number that changes with each write to a tensor, or None if ``value`` does not count its writes."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def tensor_without_storage(kind: type, like: Tensor) -> Any:
    """Make an instance of the tensor subclass ``kind`` that has the shape and dtype of ``like``, and no memory."""
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype)  # type: ignore[arg-type]


def check_input_of_batch_norm(layer: torch.nn.Module, x: Tensor) -> None:
    layer._check_input_dim(x)  # type: ignore[operator]


def stock_apply(kind: Type[torch.autograd.Function], *args: object, **kwargs: object) -> Any:
    """Call ``apply`` of the ``autograd.Function`` ``kind``, past padlight's stand-in."""
    return super(_FUNCTION_BASE, kind).apply(*args, **kwargs)


def has_setup_context(kind: Type[torch.autograd.Function]) -> bool:
    return kind.setup_context is not _FUNCTION_BASE.setup_context


def has_views(tensor: Tensor) -> bool:
    """Return whether another tensor shares the memory of ``tensor``.

    Torch 2.0 cannot count the users of a storage, so the tensor lets go of it, to see whether it lives on.
    """
    place, watched = (tensor.storage_offset(), tensor.shape, tensor.stride()), StorageWeakRef(tensor.untyped_storage())
    tensor.data = tensor.detach().clone()
    storage = torch.UntypedStorage._new_with_weak_ptr(watched.cdata)
    if storage is not None:
        tensor.data = tensor.new_empty(0).set_(storage, *place)
    return storage is not None


# The size of a dense tensor's entries. The attribute, from torch 2.1 on, is much faster.
bytes_in: Callable[[Tensor], int] = (
    attrgetter("nbytes") if hasattr(Tensor, "nbytes") else lambda tensor: tensor.numel() * tensor.element_size()
)
