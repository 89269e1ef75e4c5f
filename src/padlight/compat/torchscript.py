"""The private interfaces of TorchScript that padlight uses."""

import functools
from typing import Callable, List, Optional, Union

import torch
from torch import Tensor

ScriptObject = torch._C.ScriptObject  # Among these are the compiled parts of modules.
ScriptNode, ScriptParameter = torch._C.Node, torch._C.Argument
ScriptBlock = Union[torch._C.Graph, torch._C.Block]
SCRIPTS = (torch._C.ScriptFunction, torch._C.ScriptMethod)
Script = Union[torch._C.ScriptFunction, torch._C.ScriptMethod]

_parsed = functools.lru_cache(maxsize=None)(torch._C.parse_schema)
_BINDINGS = (torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft)  # type: ignore[attr-defined]


def owners_of(script: Script) -> List[ScriptObject]:
    """The module that a method belongs to, which is its first argument."""
    return [script.owner] if isinstance(script, torch._C.ScriptMethod) else []


def script_attribute(module: ScriptObject, name: str) -> object:
    return module.getattr(name)  # type: ignore[attr-defined]


def compiled_part_with(module: object, name: str) -> Optional[ScriptObject]:
    """What holds this attribute, if ``module`` is scripted and has it."""
    compiled = module._c if issubclass(type(module), torch.jit.ScriptModule) else None  # type: ignore[attr-defined]
    return compiled if compiled is not None and compiled.hasattr(name) else None


def schema_of(node: ScriptNode) -> torch._C.FunctionSchema:
    return _parsed(node.schema())


def binding_of(name: str, takes_tensor: bool) -> Optional[Callable[..., object]]:
    """The builtin that Python calls for an operator, which has the operator's own arguments."""
    method = (lambda x, /, *args, **kwargs: getattr(x, name)(*args, **kwargs)) if hasattr(Tensor, name) else None
    return next((getattr(owner, name) for owner in _BINDINGS if hasattr(owner, name)), method if takes_tensor else None)
