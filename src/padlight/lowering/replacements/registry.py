"""The list of everything that a lowering replaces."""

import functools
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, List, Tuple

from padlight.lowering.shadows import IMPORTABLE
from padlight.lowering.state import LOWERING
from padlight.utils.patching import replaced

Stock = Callable[..., Any]

REPLACEMENTS: List[Tuple[Any, str, Any]] = []  # A class or Python module, an attribute, and its stand-in.
_lock, _undo = threading.Lock(), ExitStack()
_users = 0


def replacing(owner: Any, name: str) -> Callable[[Stock], Stock]:
    """Have ``ours(stock, *arguments)`` stand in for ``owner.name``, also where a file has imported it by name."""

    def register(ours: Stock) -> Stock:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return stock(*args, **kwargs) if LOWERING.get() is None else ours(stock, *args, **kwargs)

        REPLACEMENTS.append((owner, name, stand_in))
        IMPORTABLE[id(stock)] = stand_in
        return ours

    return register


@contextmanager
def installed() -> Iterator[None]:
    """They stay while any thread is lowering. In the other threads each one defers to stock."""
    global _users
    with _lock:
        for replacement in REPLACEMENTS if _users == 0 else ():
            _undo.enter_context(replaced(*replacement))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _undo.close()
