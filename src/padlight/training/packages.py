"""Lightning installs itself twice, as ``lightning.pytorch`` and as ``pytorch_lightning``, with separate classes.

padlight's classes derive from the first. For a Trainer of the second, each gets a twin that has the other's bases.
"""

import copyreg
from abc import ABCMeta
from importlib import import_module
from typing import Dict, List, Type, TypeVar, cast

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

T = TypeVar("T")

_RENAMED = {"lightning.pytorch.": "pytorch_lightning.", "lightning.fabric.": "lightning_fabric."}
PACKAGES = ("lightning.", "pytorch_lightning.")  # How the names of their modules begin.
_TWINS: Dict[type, type] = {}
_WITH_HOOKS = (LightningModule, LightningDataModule, Callback)


def _counterpart(kind: type) -> type:
    """The class of ``pytorch_lightning`` that stands for one of ``lightning``. Any other stands for itself."""
    for old, new in _RENAMED.items():
        if kind.__module__.startswith(old):
            return cast(type, getattr(import_module(kind.__module__.replace(old, new, 1)), kind.__name__))
    return kind


class _Twin(ABCMeta):
    """Its classes have one base, whose methods they keep. Their ``super()`` calls reach ``pytorch_lightning``."""

    def mro(cls) -> List[type]:
        own = cls.__bases__[0].__mro__[:-1]
        theirs = (base for kind in own if _counterpart(kind) is not kind for base in _counterpart(kind).__mro__[:-1])
        return list(dict.fromkeys([cls, *map(_counterpart, own), *theirs, object]))


def twin(kind: Type[T]) -> Type[T]:
    """``kind``, as if it had been derived from ``pytorch_lightning``."""
    if kind not in _TWINS:
        _TWINS[kind] = _new_twin(kind)
    return _TWINS[kind]


def _new_twin(kind: type) -> type:
    if isinstance(kind, _Twin) or all(_counterpart(base) is base for base in kind.__mro__):
        return kind
    if _counterpart(kind) is not kind:
        return _counterpart(kind)
    return _Twin(kind.__name__, (kind,), {"__module__": kind.__module__, "__doc__": kind.__doc__})


# A spawned process gets the Trainer as a pickle.
copyreg.pickle(_Twin, lambda kind: (twin, kind.__bases__))  # type: ignore[arg-type,return-value]


def as_for(owner: object, kind: Type[T]) -> Type[T]:
    """``kind`` or its twin, whichever goes with the package that ``owner`` derives from."""
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    return twin(kind) if any(base.__module__.startswith("pytorch_lightning.") for base in bases) else kind


def is_instance(value: object, *kinds: type) -> bool:
    """Whether ``value`` has one of these classes of Lightning's, from either package."""
    return isinstance(value, (*kinds, *map(twin, kinds)))


def overrides(owner: object, name: str) -> bool:
    """Whether a module, a datamodule or a callback has a hook of its own."""
    parent = next((as_for(owner, kind) for kind in _WITH_HOOKS if is_instance(owner, kind)), None)
    return parent is not None and is_overridden(name, owner, parent)
