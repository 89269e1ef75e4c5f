"""Copies, casts and questions about a tensor, and reading its values."""

import types
from typing import Any, NoReturn, Optional

import torch
from torch import Tensor

from padlight.lowering.counts import Number, Size, as_index, converted, new_leaf, span
from padlight.lowering.expressions import ANY
from padlight.lowering.masks import agreed, fitted
from padlight.lowering.requirements import require
from padlight.lowering.rules.registry import composite, no_rule, rule
from padlight.lowering.state import lowering, refuse
from padlight.lowering.strides import dense_strides
from padlight.lowering.tensor import Operand, Padded, Stock, copied, like, map_arguments, slots_of, with_strides
from padlight.lowering.writes import as_view, viewing, write


@rule(
    "is_floating_point is_complex is_signed is_sparse is_sparse_csr is_quantized is_meta is_nested is_mkldnn is_mps "
    "is_xpu is_ipu is_inference is_conj is_neg is_pinned get_device element_size itemsize result_type has_names"
)
def _ask_slots(func: Stock, *args: object) -> object:
    return func(*map_arguments(slots_of, args))


@rule("numel")
def _numel(func: Stock, input: Padded) -> Size:
    return input.numel()


@rule("clone")
def clone(func: Stock, input: Padded, **options: object) -> Padded:
    return copied(input, input.slots.clone())


@rule("detach")
@viewing
def _detach(func: Stock, input: Padded) -> Padded:
    return with_strides(like(input, input.slots.detach(), input.zeroed, input.facts), input.strides)


@rule("detach_")
def _detach_in_place(func: Stock, input: Padded) -> Padded:
    input.requires_grad = False
    return input


@rule("data")
def _data(func: Stock, input: Padded, *value: Padded) -> Optional[Padded]:
    if not value:
        return _detach(func, input)
    write(input, value[0], differentiable=False)
    return None


@rule("cpu")
def _cpu(func: Stock, input: Padded, **options: object) -> Padded:
    result = as_view(input, lambda base: base) if input.is_cpu else clone(func, input)
    result.wants_cpu = True
    return result


@rule("to type type_as float double half bfloat16 long int short char byte bool cuda")
@rule("chalf cfloat cdouble resolve_conj resolve_neg conj_physical")
def cast(func: Stock, input: Padded, *args: object, **kwargs: object) -> Any:
    args, kwargs = map_arguments(slots_of, (args, kwargs))
    # `to(self.device)` is no move to the host on an IPU, although the module reports the CPU. It passes no string.
    if any(isinstance(value, str) and value == "cpu" for value in (*args, *kwargs.values())):
        args, kwargs = map_arguments(lambda v: input.device if isinstance(v, str) else v, (args, kwargs))
        return _cpu(func, cast(func, input, *args, **kwargs))
    slots = func(input.slots, *args, **kwargs)
    if not isinstance(slots, Tensor) or slots is input.slots:
        return input if slots is input.slots else slots
    if slots.is_cpu and not input.is_cpu:
        return _cpu(func, like(input, input.slots.to(slots.dtype)))
    layout = kwargs.get("memory_format")
    order = [span(stride)[1] for stride in input.strides] if layout != torch.contiguous_format else None
    if layout in (torch.channels_last, torch.channels_last_3d):
        order = [input.ndim, 1, *range(input.ndim - 1, 1, -1)]
    return with_strides(like(input, slots, input.zeroed, input.facts), dense_strides(input.dims, order))


@rule("item")
def item(func: Stock, input: Padded) -> Any:
    x = fitted(input, [agreed(size, 1) for size in input.dims])
    if x.facts.largest is not None:
        return x.facts.largest
    slots = x.slots.detach().reshape(())
    # A bound marks a size, on which Python may branch whatever it depends on.
    is_size = not x.dtype.is_floating_point and x.dtype != torch.bool
    bounds = x.facts.span if is_size else ANY
    slots = slots.double() if x.dtype.is_floating_point else slots.long()
    return lowering().memo(("item", input.token), lambda: new_leaf(slots, bounds, is_learned=input.is_learned))


@rule("__bool__ is_nonzero")
def _bool(func: Stock, input: Padded) -> bool:
    return bool(item(func, input))


@rule("_is_all_true")
def _is_all_true(func: Stock, input: Padded) -> bool:
    """Torch asks this only to raise otherwise, as when a distribution checks its arguments."""
    require(input, ValueError, "A value is not among those that torch allows, as for an argument of a distribution")
    return True


@rule("__int__ __float__")
def _convert(func: Stock, input: Padded) -> float:
    builtin = func.__name__.strip("_")
    return {"int": int, "float": float}[builtin](converted(item(func, input), builtin))


@rule("__index__")
def _index(func: Stock, input: Padded) -> int:
    if input.dtype.is_floating_point or any(isinstance(size, Number) or size != 1 for size in input.dims):
        raise TypeError("only integer tensors of a single element can be converted to an index")
    number = item(func, input)
    return as_index(number) if isinstance(number, Number) else number


@rule("tolist numpy")
def _on_host(func: Stock, input: Padded, **options: object) -> object:
    defer = lowering().defer
    return _unreadable(func) if defer is None else defer(func, _cpu(func, input), **options)


@rule("__array__ __reduce_ex__ data_ptr storage __dlpack__")
def _unreadable(func: Stock, *args: object, **kwargs: object) -> NoReturn:
    refuse(f"{func.__name__} needs the values of a tensor", "Compute with torch, or return the tensor to a hook")


@rule("equal allclose")
@composite
def _equal(func: Stock, input: Padded, other: Padded, *args: Any, **kwargs: Any) -> bool:
    if func.__name__ == "allclose":
        return bool(torch.isclose(input, other, *args, **kwargs).all())
    return input.shape == other.shape and bool((input == other).all())


@rule("__contains__")
@composite
def _contains(func: Stock, input: Padded, element: Operand) -> bool:
    return bool((input == element).any())


@rule("untyped_storage")
def _storage(func: Stock, input: Padded) -> types.SimpleNamespace:
    """Return a storage whose ``resize_`` does nothing. Reversible layers free it, and later set the tensor anew."""
    return types.SimpleNamespace(resize_=lambda size: None)


@rule("set_", torch.ops.aten.set_.source_Tensor)
def _set(func: Stock, input: Padded, source: Padded) -> Padded:
    write(input, source, differentiable=False)
    return input


@rule("as_strided stride storage_offset resize_ resize_as_")
def _of_memory(func: Stock, *args: object, **kwargs: object) -> NoReturn:
    no_rule(f"{func.__name__}, which depends on how entries lie in memory,")
