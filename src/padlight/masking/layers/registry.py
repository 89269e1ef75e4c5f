"""The list of everything that ``padded`` replaces."""

import functools
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Tuple

import torch
from torch.overrides import TorchFunctionMode

from padlight.masking.axes import current_axes, is_probed, note_call

Stock = Callable[..., Any]

REPLACEMENTS: List[Tuple[Any, str, Any]] = []  # A class or Python module, an attribute, and its stand-in.
# By the id of the stock function: stand-ins that also take the place of a name that a model's own file imported.
IMPORTABLE: Dict[int, Stock] = {}
_REDUCING: Dict[type, Callable[[Any], bool]] = {}


def replacing(
    owner: Any, name: str, reduces: Optional[Callable[[Any], bool]] = None, importable: bool = False
) -> Callable[[Stock], Stock]:
    """Have ``ours(axes, stock, *arguments)`` stand in for ``owner.name`` on a padded batch.

    ``reduces`` marks a method that asks for its real rows, and says of a layer whether it does so in its present
    mode. ``owner`` may be None, for a class that this version of PyG lacks.
    """

    def register(ours: Stock) -> Stock:
        if owner is None:
            return ours
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            axes = current_axes()
            if axes is None or (reduces is not None and not reduces(args[0])):
                return stock(*args, **kwargs)
            if reduces is not None:
                note_call(args[0])
            return ours(axes, stock, *args, **kwargs)

        REPLACEMENTS.append((owner, name, stand_in))
        if importable:
            IMPORTABLE[id(stock)] = stand_in
        if reduces is not None:
            _REDUCING[owner] = reduces
        return ours

    return register


def always(layer: Any) -> bool:
    return True


def reduces_rows(layer: torch.nn.Module) -> bool:
    kind: Any = type(layer)
    return any(test(layer) for test in _tests_of(kind))


@functools.lru_cache(maxsize=1024)
def _tests_of(kind: type) -> List[Callable[[Any], bool]]:
    return [test for owner, test in _REDUCING.items() if issubclass(kind, owner)]


def needs_probe(model: torch.nn.Module) -> bool:
    return any(reduces_rows(layer) and not is_probed(layer) for layer in model.modules())


class Overriding(TorchFunctionMode):
    """Changes what a few torch functions do inside one stock method. Each override is given the function first."""

    def __init__(self, overrides: Mapping[Any, Stock]) -> None:
        super().__init__()
        self.overrides = overrides

    def __torch_function__(
        self, func: Stock, types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        if func in self.overrides:
            return self.overrides[func](func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
