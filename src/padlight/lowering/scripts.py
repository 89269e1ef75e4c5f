"""Running TorchScript's graph in Python, so that its operators are lowered as the torch calls that they came from."""

import functools
import operator
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from padlight import compat
from padlight.lowering.counts import Number, apply, is_number, pin
from padlight.lowering.expressions import OPERATORS
from padlight.lowering.rules.registry import RULES
from padlight.lowering.state import ADD_A_RULE, NoRuleError, lowering, refuse

Values = Dict[int, Any]  # By the number of each value in a graph.

# TorchScript has these as integers.
_CODES: Dict[str, Sequence[object]] = {
    "ScalarType": (
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double),
        *(torch.complex32, torch.complex64, torch.complex128, torch.bool, None, None, None, torch.bfloat16),
    ),
    "Layout": (torch.strided, torch.sparse_coo),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}
_ENDLESS = 2**63 - 1


class ScriptState:
    """The attributes of a scripted module by item, in a form that a guard can compare."""

    def __init__(self, module: compat.ScriptObject) -> None:
        self.module = module

    def __getitem__(self, name: str) -> object:
        value = compat.script_attribute(self.module, name)
        if isinstance(value, compat.ScriptObject):
            return hash(value)  # Each look gives a new Python object, whose hash is the address of the compiled one.
        return repr(value) if isinstance(value, (list, dict)) else value


def run_script(script: compat.Script, *args: object, **kwargs: object) -> object:
    """Call a scripted function, or a method of a scripted module."""
    owners, parameters, graph = compat.parts_of_script(script)
    given = [*owners, *args]
    given += [kwargs.pop(each.name, each.default_value) for each in parameters[len(given) :]]
    if kwargs or len(given) != len(parameters):
        raise TypeError(f"{script.name} takes {parameters}, but got further arguments.")
    had_grad = torch.is_grad_enabled()
    try:
        return _run_block(graph, given, {})[0]
    except BaseException:
        torch.set_grad_enabled(had_grad)  # It may have come from a `no_grad` block.
        raise


def _run_block(block: compat.ScriptBlock, given: Sequence[object], values: Values) -> List[Any]:
    values.update(zip((each.unique() for each in block.inputs()), given))
    for node in block.nodes():
        outputs = list(node.outputs())
        try:
            result = _run_node(node, [values[each.unique()] for each in node.inputs()], values)
        except NoRuleError as error:
            if "in TorchScript" not in error.problem:
                error.problem += f" (in TorchScript, {compat.source_of_node(node)})"
            raise
        is_single = len(outputs) == 1 and node.kind() not in _WITH_RESULT_LISTS
        values.update(zip((each.unique() for each in outputs), [result] if is_single or not outputs else result))
    return [values[each.unique()] for each in block.outputs()]


def _run_node(node: compat.ScriptNode, args: List[Any], values: Values) -> Any:
    namespace, name = node.kind().split("::")
    if name == "Constant":
        return node.output().toIValue()
    if name == "GetAttr":
        return _attribute(args[0], node.s("name"))
    if name == "CreateObject" and str(node.output().type()).endswith("grad_mode.no_grad"):
        return torch.no_grad()
    if name in ("SetAttr", "Enter", "Exit") and isinstance(args[0], torch.no_grad):
        return (
            args[0].__enter__() if name == "Enter" else args[0].__exit__(None, None, None) if name == "Exit" else None
        )
    if name == "If":
        return _run_block(list(node.blocks())[not args[0]], [], values)
    if name == "Loop":
        (body,), (most, goes_on, *carried), count = node.blocks(), args, 0
        while goes_on and count < pin(most):
            (goes_on, *carried), count = _run_block(body, [count, *carried], values), count + 1
        return carried
    if name == "ConstantChunk":
        return args[0].chunk(node.i("chunks"), node.i("dim"))
    takes_tensor = any(isinstance(each, Tensor) for each in args[:2]) and not isinstance(args[0], (list, dict))
    own = _ANYWHERE.get(name) or (_ON_TENSORS if takes_tensor else _ON_OTHERS).get(name)
    if own is not None:
        return own(*args)
    if name in OPERATORS and args and all(map(is_number, args)):
        return apply(name, *args)
    if node.kind() in RULES:  # An extension's operator.
        return getattr(getattr(torch.ops, namespace), name)(*args)
    schema = compat.schema_of(node) if namespace == "aten" else None
    function = None if schema is None else compat.binding_of(name, takes_tensor)
    if schema is None or (function is None and (takes_tensor or schema.is_mutable)):
        refuse(f"TorchScript's {node.kind()} cannot be followed", f"Use the plain Python version, or {ADD_A_RULE}")
    if not any("Tensor" in str(each.type) for each in (*schema.arguments, *schema.returns)):
        return getattr(torch.ops.aten, name)(*(pin(each) for each in args))
    return _call(function, schema.arguments, args)


def _call(function: Any, parameters: Sequence[compat.ScriptParameter], args: Sequence[object]) -> object:
    """Rules take the arguments that Python code would pass, so those that have their default are left out."""
    given = [(each, _decoded(each, value), _is_default(each, value)) for each, value in zip(parameters, args)]
    positional = [part for part in given if not part[0].kwarg_only]
    while positional and positional[-1][2]:
        positional.pop()
    named = {each.name: value for each, value, is_default in given if each.kwarg_only and not is_default}
    return function(*(value for _, value, _ in positional), **named)


def _decoded(parameter: compat.ScriptParameter, value: object) -> object:
    codes = next((codes for name, codes in _CODES.items() if name in compat.stated_type(parameter)), None)
    return codes[value] if codes and type(value) is int else value


def _is_default(parameter: compat.ScriptParameter, value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    is_plain = not any(isinstance(each, (Tensor, Number)) for each in parts)
    return parameter.has_default_value() and is_plain and value == parameter.default_value


def _attribute(module: compat.ScriptObject, name: str) -> object:
    watch = lowering().watch_item
    if watch is not None:
        watch(ScriptState(module), name, f"{name} of a scripted module")
    return compat.script_attribute(module, name)


def _number(builtin: str, value: Any) -> object:
    number = value.item() if isinstance(value, Tensor) else value
    return apply(builtin, number) if is_number(number) else {"trunc": int, "float": float}[builtin](number)


def _extreme(name: str, *values: Any) -> object:
    return functools.reduce(functools.partial(apply, name), values[0] if len(values) == 1 else values)


def _range(start: Optional[int], end: Optional[int], step: int) -> slice:
    return slice(start, None if type(end) is int and end == _ENDLESS else end, None if step == 1 else step)


def _key(indices: Sequence[Optional[Tensor]]) -> tuple:
    return tuple(slice(None) if index is None else index for index in indices)


def _put(x: Tensor, indices: Sequence[Optional[Tensor]], values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate:
        return x.index_put_(indices, values, True)  # type: ignore[arg-type]
    x[_key(indices)] = values
    return x


def _grad(outputs: List[Tensor], inputs: List[Tensor], *options: Any) -> List[Optional[Tensor]]:
    gradients, retain_graph, create_graph, allow_unused = options
    return list(torch.autograd.grad(outputs, inputs, gradients, retain_graph, create_graph, allow_unused=allow_unused))


def _raise(message: str, *kind: object) -> None:
    raise torch.jit.Error(message)


_WITH_RESULT_LISTS = ("prim::If", "prim::Loop", "prim::ListUnpack", "prim::TupleUnpack", "prim::ConstantChunk")
_ANYWHERE: Dict[str, Callable[..., object]] = {
    **dict.fromkeys(("ListUnpack", "TupleUnpack", "list", "copy"), list),
    **dict.fromkeys(("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional"), lambda value: value),
    **dict.fromkeys(("Int", "IntImplicit"), functools.partial(_number, "trunc")),
    **dict.fromkeys(("Float", "FloatImplicit"), functools.partial(_number, "float")),
    **dict.fromkeys(("Uninitialized", "warn"), lambda *_: None),
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "TupleIndex": operator.getitem,
    "NumToTensor": lambda number: torch.tensor(number, dtype=torch.double if isinstance(number, float) else None),
    "RaiseException": _raise,
    "Bool": bool,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "format": lambda text, *items: text.format(*(x if type(x) in (int, str) else "..." for x in items)),
    "grad": _grad,
}
_ON_TENSORS: Dict[str, Callable[..., object]] = {
    **{name: operator.attrgetter(name) for name in ("device", "requires_grad", "data", "is_cuda", "is_sparse")},
    **dict.fromkeys(("size", "shape"), lambda x, *dim: x.size(*dim) if dim else list(x.shape)),
    "dtype": lambda x: _CODES["ScalarType"].index(x.dtype),
    "layout": lambda x: _CODES["Layout"].index(x.layout),
    "len": lambda x: x.size(0),
    "ScalarImplicit": lambda x: x.item(),
    "slice": lambda x, dim, *bounds: x[(slice(None),) * (dim % x.dim()) + (_range(*bounds),)],
    "index": lambda x, indices: x[_key(indices)],
    "index_put_": _put,
    "index_put": lambda x, *rest: _put(x.clone(), *rest),
    "batch_norm": lambda x, weight, bias, mean, var, *rest: F.batch_norm(x, mean, var, weight, bias, *rest[:3]),
    "embedding": lambda table, index, row, *rest: F.embedding(index, table, None if row < 0 else row, None, 2, *rest),
    "numpy_T": lambda x: x.T,
}
_ON_OTHERS: Dict[str, Callable[..., object]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "floordiv", "pow", "neg", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    **{name: getattr(operator, name) for name in ("__and__", "__or__", "__getitem__", "__contains__")},
    **{name: lambda owner, name=name: list(getattr(owner, name)()) for name in ("keys", "values", "items")},
    **{name: functools.partial(_extreme, name) for name in ("min", "max")},
    **{
        name: lambda owner, *args, name=name: getattr(owner, name)(*args) for name in ("extend", "insert", "pop", "get")
    },
    "append": lambda owner, item: owner.append(item) or owner,
    "_set_item": lambda owner, key, item: operator.setitem(owner, key, item) or owner,
    "add_": operator.iadd,
    "div": operator.truediv,
    "remainder": operator.mod,
    "len": len,
    "slice": lambda items, *bounds: items[_range(*bounds)],
    "__range_length": lambda *bounds: len(range(*bounds)),
    "__derive_index": lambda count, start, step: start + count * step,
}
