"""Setting something for the duration of a block."""

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Iterator, TypeVar

T = TypeVar("T")
_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class, a Python module or an instance for the duration."""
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
    """The same for a context variable."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
