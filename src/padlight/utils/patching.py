"""Setting something for the duration of a block."""

from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Iterator, TypeVar

T = TypeVar("T")
_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of one object for the duration of a block.

    All threads share a class or a Python module, so those are patched through ``padlight.compat.patches`` instead.
    """
    assert not isinstance(owner, (type, ModuleType)), f"Declare the patch of {owner} in padlight.compat.patches."
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for the duration of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
