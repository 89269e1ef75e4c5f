"""Collects the stand-ins that are in place while a step is lowered. ``compat.patches`` has the reason for each."""

import functools
from contextlib import ExitStack, contextmanager
from typing import Callable, Iterator, List, Tuple

from padlight.compat.registry import Patch, Wrap
from padlight.lowering.shadows import IMPORTABLE
from padlight.lowering.state import LOWERING
from padlight.lowering.tensor import Stock

# Each entry has a patch, a class or Python module, the name of its attribute, and what makes the stand-in.
REPLACEMENTS: List[Tuple[Patch, object, str, Wrap]] = []


def replacing(patch: Patch, owner: object, name: str) -> Callable[[Stock], Stock]:
    """Have ``ours(stock, *arguments)`` stand in for ``owner.name``, also where a file has imported it by name."""

    def register(ours: Stock) -> Stock:
        def wrap(stock: Stock) -> Stock:
            @functools.wraps(stock)
            def stand_in(*args: object, **kwargs: object) -> object:
                return stock(*args, **kwargs) if LOWERING.get() is None else ours(stock, *args, **kwargs)

            return stand_in

        REPLACEMENTS.append((patch, owner, name, wrap))
        IMPORTABLE[id(getattr(owner, name))] = wrap(getattr(owner, name))
        return ours

    return register


@contextmanager
def installed() -> Iterator[None]:
    """Put all stand-ins in place for the duration. In a thread that is not lowering, each calls the stock function."""
    with ExitStack() as stack:
        for patch, owner, name, wrap in REPLACEMENTS:
            stack.enter_context(patch.attribute(owner, name, wrap))
        yield
