"""Handing each torch call on padded tensors or symbolic sizes to its rule."""

import functools
import inspect
import sys
import traceback
import types
from typing import Any, Dict, Hashable, List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padlight import compat
from padlight.lowering import rules  # noqa: F401
from padlight.lowering.counts import Number, hint, key_of, settle
from padlight.lowering.custom_rules import CUSTOM_RULES, has_padding
from padlight.lowering.frames import on_each_call, origin_of
from padlight.lowering.masks import agreed, filled, fitted
from padlight.lowering.rules.registry import MAKES_SIZES, RULES, is_composing, reads_shape_only, takes_indices
from padlight.lowering.shadows import SHADOWS
from padlight.lowering.sparse import SparseMatrix, lower_call
from padlight.lowering.state import ADD_A_RULE, LOWERING, Lowering, NoRuleError, current_frames, lowering, refuse
from padlight.lowering.stock_call import StockCall
from padlight.lowering.tensor import Padded, Stock, flat_arguments, map_arguments, same_dims, slots_of, wrapped
from padlight.lowering.writes import Rule, write
from padlight.utils.patching import assigned

_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "self": "input"}
_AUGMENTED = {
    f"__i{name}__": f"__{name}__"
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
}
_AUGMENTED["__idiv__"] = "__truediv__"
_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
_HANDING_OVER = ("__torch_function__", "handle_torch_function", "_handle")
_REWRITE = f"Write it with other operators, compute it in a dataset transform, or {ADD_A_RULE}"


def name_of_function(func: Any) -> str:
    """Return the name of a function that ``__torch_function__`` is given.

    The getter or setter of a property has the property's name, and a user's operator has its namespace in front, so
    that it cannot pass for one of torch's.
    """
    name = compat.foreign_name(func) or getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def changes_first_argument(name: str) -> bool:
    """Return whether the torch function of this name works in place, as ``add_`` and ``__iadd__`` do."""
    return name in _AUGMENTED or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


class Lowerer(TorchFunctionMode):
    """The function mode that turns each torch call on padded tensors into calls on their slots, or refuses it."""

    def __init__(self, state: Lowering) -> None:
        super().__init__()
        self.state = state

    def __torch_function__(
        self, func: Stock, types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> object:
        with on_each_call(None):
            hints, earlier = self.state.hints, self.state.refusal
            if hints.reads_at_once and name_of_function(func) in ("tolist", "numpy"):
                return _on_real_rows(func, args, kwargs or {})
            try:
                return self._handle(func, args, kwargs or {})
            except NoRuleError as error:
                if hints.passed is None or is_composing():
                    raise
                hints.passed.append(error)
                self.state.refusal = earlier
                return _on_real_rows(func, args, kwargs or {})

    def _handle(self, func: Stock, args: Sequence[Any], kwargs: Dict[str, Any]) -> Any:
        state = self.state
        name = name_of_function(func)
        if state.unsettled and name != "__index__":
            settle(by_torch=True)
        if name == "data" and len(args) == 2 and not isinstance(args[0], Padded):
            return _rebind(args[0], args[1])
        if name in ("grad", "_version") and func is not torch.autograd.grad and not isinstance(args[0], Padded):
            _refuse_what_updates_change(name)
        if kwargs.get("generator") is not None:
            state.generators.append((kwargs["generator"], current_frames()))
        if state.rebound:
            args, kwargs = map_arguments(lambda x: state.rebound.get(id(x), (x, x))[1], (tuple(args), kwargs))
        given = flat_arguments((args, kwargs))
        state.touched.update(map(id, given))
        if any(isinstance(value, SparseMatrix) for value in given):
            with self:
                return lower_call(name, args, kwargs)
        if func in CUSTOM_RULES and has_padding(args, kwargs):
            return CUSTOM_RULES[func].lower(args, kwargs)
        makes_size = name in MAKES_SIZES and MAKES_SIZES[name](given[1:], kwargs)
        if not makes_size and not any(isinstance(value, (Padded, Number)) for value in given):
            if state.requirements is not None and takes_indices(name, given):
                result = slots_of(_lowered(func, name, RULES.get(func) or RULES.get(name), args, kwargs, given))
            else:
                result = func(*args, **kwargs)
            if compat.HAS_EARLY_SYMBOLS and type(result) is Tensor and not any(result is value for value in given):
                compat.show_indexing_to_modes(result)
            return result
        rule = RULES.get(func) or (None if _is_composite(func) else RULES.get(name))
        if rule is None and not changes_first_argument(name) and _has_body(func):
            with self:
                return _body_of(func)(*args, **kwargs)
        return _lowered(func, name, rule, args, kwargs, given)

    def finished(self, x: Padded) -> Tensor:
        """Return the slots of ``x`` with zeros as padding, after the lowering has ended."""
        with assigned(LOWERING, self.state):
            return filled(x)


def _on_real_rows(func: Stock, args: Sequence[object], kwargs: Dict[str, object]) -> object:
    """Get past a refused call. A result is taken to vary where an argument does, if it has the same size there."""
    tensors = [x for x in flat_arguments((args, kwargs)) if isinstance(x, Padded)]
    varying = {(axis, hint(x.dims[axis])): x.dims[axis] for x in tensors for axis in x.padded_axes}

    def real(x: object) -> object:
        return x.slots[tuple(slice(hint(size)) for size in x.dims)].clone() if isinstance(x, Padded) else hint(x)  # type: ignore[arg-type]

    def padded(y: Tensor) -> Tensor:
        dims = [varying.get(place, place[1]) for place in enumerate(y.shape)]
        return fitted(wrapped(y), dims)

    inputs, options = map_arguments(real, (args, kwargs))
    result = func(*inputs, **options)
    return map_arguments(lambda y: padded(y) if _is_strided(y) else y, result)


def _refuse_what_updates_change(name: str) -> None:
    """Refuse the step's use of a weight's ``grad`` or ``_version``. ``Module.to`` and function modes may look."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next(frame for frame in frames if frame.f_code.co_name not in _HANDING_OVER)
    if caller.f_code.co_name != "_apply" and origin_of(caller) != "tracer":
        refuse(
            f"it uses the {name} of a tensor, which the optimizer changes between steps",
            "Read gradients in on_before_optimizer_step, and leave zero_grad to Lightning",
        )


def _rebind(tensor: Tensor, data: Tensor) -> None:
    """Lower ``tensor.data = data``. Earlier results keep the old values, so the write waits for the step's end."""
    new = wrapped(data)
    if new.ndim != tensor.dim() or new.dtype != tensor.dtype:
        refuse("it gives a tensor's data another shape or dtype", "Do that in a hook, such as on_train_batch_start")
    values = fitted(new, list(map(agreed, tensor.shape, new.dims))).slots.detach().clone()
    with torch.enable_grad():
        lowering().rebound[id(tensor)] = tensor, values + (tensor - tensor.detach()) if tensor.requires_grad else values


def _lowered(
    func: Any, name: str, rule: Optional[Rule], args: Sequence[Any], kwargs: Dict[str, Any], given: List[Any]
) -> object:
    """Apply ``rule``, and do what all rules share: writes in place, ``out=``, and what is known of the results."""
    state = lowering()
    draws = state.draws
    kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    stock, stock_arguments = func, map_arguments(wrapped, (tuple(args), kwargs))
    stock_call = StockCall(name, stock, *stock_arguments) if StockCall.is_possible(name, stock) else None
    target = kwargs.pop("out", None)
    if isinstance(target, (list, tuple)):
        refuse(f"it gives {name} several tensors as out", "Use its results instead")
    if rule is None and changes_first_argument(name):
        plain = _AUGMENTED.get(name, name[:-1])
        if plain in RULES:
            target, rule = args[0], RULES[plain]
            func = next((getattr(owner, plain) for owner in (Tensor, F, torch) if hasattr(owner, plain)), None)
    call = _call_key(name, func, args, kwargs)
    inputs, options = stock_arguments[0], {key: stock_arguments[1][key] for key in kwargs}
    # PopTorch moves tensors by itself, and would lose the writes to a buffer that had been copied.
    is_gpu = state.device.type in ("cuda", "meta")
    if is_gpu and name not in ("to", "type_as") and any(map(_has_symbols, given)):
        written = args[0] if changes_first_argument(name) else None
        inputs, options = map_arguments(functools.partial(_on_device, written), (inputs, options))
    if target is not None and not isinstance(target, Padded) and inputs and target is args[0]:
        inputs = (wrapped(target.clone()), *inputs[1:])  # Autograd may keep what the write overwrites.
    rule = rule if rule is not None and _takes(rule, len(inputs), tuple(options)) else _without_padding
    result = rule(func, *inputs, **options)
    if target is not None and not changes_first_argument(name) and not same_dims(wrapped(target).dims, result.dims):
        refuse(f"it gives {name} a tensor of another size as out", "Use its result instead")
    if stock_call is not None:

        def again(old: Padded, new: Padded) -> object:
            given, named = map_arguments(lambda x: new if x is old else x, (inputs, options))
            return rule(func, *given, **named)

        found = stock_call.check(result, rule is not _without_padding)
        if target is None and not changes_first_argument(name):
            result = stock_call.with_stock_layout(result, found, again)

    sources = [] if reads_shape_only(name) else given
    is_learned = state.draws != draws or any(map(_is_learned, sources))
    for number, part in enumerate(flat_arguments(result)):
        if isinstance(part, Padded) and not any(part is value for value in given):
            part.is_learned = part.is_learned or is_learned
            part.wants_cpu = part.wants_cpu or any(getattr(value, "wants_cpu", False) for value in sources[:1])
            if call is not None and state.draws == draws:
                part._token = state.memo((call, number), lambda part=part: part.token)  # type: ignore[misc]
    if target is None:
        return map_arguments(
            lambda part: part.origin if isinstance(part, Padded) and part.origin is not None else part, result
        )
    write(wrapped(target), result)
    return target


@functools.lru_cache(maxsize=None)
def _takes(rule: Rule, positional: int, keywords: Tuple[str, ...]) -> bool:
    """Whether a rule accepts these arguments. If not, the call is treated as one of a function without a rule."""
    try:
        inspect.signature(rule).bind(None, *[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _has_symbols(value: object) -> bool:
    return isinstance(value, Number) or (isinstance(value, Padded) and bool(value.padded_axes))


def _on_device(written: object, value: object) -> object:
    """Move a CPU tensor to the device of the counts and masks, as ``HGTConv`` needs, unless it is ``written`` to."""
    if not isinstance(value, Padded) or not value.is_cpu or value is written:
        return value
    if written is not None and value.origin is written:
        return value
    return Padded(value.slots.to(lowering().device), value.dims, value.facts, value.zeroed)


def _is_learned(value: object) -> bool:
    if isinstance(value, Number):
        return any(leaf.is_learned for leaf in value.expression.leaves)
    return value.refresh().is_learned if isinstance(value, Padded) else isinstance(value, Tensor)


def _call_key(name: str, func: Stock, args: Sequence[Any], kwargs: Dict[str, Any]) -> Optional[Hashable]:
    """Return a key that is equal for calls with equal results, or None if a plain tensor takes part."""
    is_known = True

    def key(value: object) -> object:
        nonlocal is_known
        if isinstance(value, (Padded, Number)):
            return f"tensor {value.token}" if isinstance(value, Padded) else f"number {hash(key_of(value))} {value!r}"
        is_known &= value is None or value is ... or isinstance(value, (int, float, str, torch.dtype, torch.device))
        return value if is_known else None

    described = map_arguments(key, (args, kwargs))
    return (name, id(func), repr(described)) if is_known else None


def _without_padding(func: Stock, *args: object, **kwargs: object) -> Any:
    """Run a function that has no rule as it is, or refuse it if it would meet padding."""
    name = name_of_function(func)
    for value in flat_arguments((args, kwargs)):
        if _has_symbols(value):
            size = value if isinstance(value, Number) else value.dims[value.padded_axes[0]]
            form = "This form of " * (name in RULES)
            refuse(f"{form}{name} has no rule for the size {size}, which changes from batch to batch", _REWRITE)
    inputs, options = map_arguments(slots_of, (args, kwargs))
    if changes_first_argument(name) and isinstance(args[0], Padded) and args[0].origin is None:
        write(args[0], wrapped(func(inputs[0].clone(), *inputs[1:], **options)))
        return args[0]
    lowering().draws += 1  # An unknown function may have drawn random numbers.
    return map_arguments(lambda v: Padded(v, v.shape) if _is_strided(v) else v, func(*inputs, **options))


def _is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_composite(func: Stock) -> bool:
    """Whether ``func`` is torch's Python wrapper, which may have a builtin's name but other arguments."""
    return inspect.isfunction(func) and func.__module__ in ("torch.nn.functional", "torch.functional")


def _has_body(func: Stock) -> bool:
    return inspect.isfunction(func) and not set(_TESTS).isdisjoint(func.__code__.co_names)


@functools.lru_cache(maxsize=None)
def _body_of(func: Stock) -> Stock:
    """One of torch's Python functions without its hand-over to modes, so that the calls inside it are seen."""
    scope = {**func.__globals__, **dict.fromkeys(_TESTS, lambda *tensors: False), **SHADOWS["len"], **SHADOWS["float"]}
    body = types.FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body
