"""Putting the stand-ins in place of stock code, under every name that a model may call it by."""

import functools
import inspect
import itertools
import sys
import threading
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, Dict, Iterator, List, MutableMapping, Tuple
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint

from padlight.masking.isolation import replaced
from padlight.masking.layers.registry import IMPORTABLE, REPLACEMENTS

_OWN_PACKAGES = ("torch", "torch_geometric", "padlight")
_imports: MutableMapping[type, List[Tuple[Dict[str, Any], str]]] = WeakKeyDictionary()


def _imported_names(kind: type) -> List[Tuple[Dict[str, Any], str]]:
    """Where the files that define a class's methods hold a replaceable function under a name of their own."""
    if kind not in _imports:
        methods = (value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value))
        scopes = {id(scope): scope for scope in (getattr(inspect.unwrap(m), "__globals__", {}) for m in methods)}
        ours = set(map(id, IMPORTABLE.values()))
        _imports[kind] = [
            (scope, name)
            for scope in scopes.values()
            for name, value in scope.items()
            if id(value) in IMPORTABLE or id(value) in ours
        ]
    return _imports[kind]


@functools.lru_cache(maxsize=1)
def _scopes_of_helpers(module_count: int) -> List[Dict[str, Any]]:
    """The files, other than torch's, PyG's and ours, that import a replaceable function. A model may call into any."""
    names = {stand_in.__name__ for stand_in in IMPORTABLE.values()}
    others = (module for name, module in list(sys.modules.items()) if name.split(".")[0] not in _OWN_PACKAGES)
    scopes = (vars(module) for module in others if type(module) is ModuleType)
    return [scope for scope in scopes if scope.get("__name__") == "__main__" or any(map(scope.__contains__, names))]


class _Replacements:
    """Installed while any ``padded`` is open. Each one defers to stock where no padded batch is running."""

    def __init__(self) -> None:
        self.lock, self.users, self.undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def installed(self, modules: List[torch.nn.Module]) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                for replacement in REPLACEMENTS:
                    self.undo.enter_context(replaced(*replacement))
            named = [(s, f.__name__) for s in _scopes_of_helpers(len(sys.modules)) for f in IMPORTABLE.values()]
            for scope, name in itertools.chain(named, *map(_imported_names, set(map(type, modules)))):
                if id(scope.get(name)) in IMPORTABLE:
                    self.undo.callback(scope.__setitem__, name, scope[name])
                    scope[name] = IMPORTABLE[id(scope[name])]
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.undo.close()


replacements = _Replacements()
