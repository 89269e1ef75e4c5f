"""The only code that changes an attribute of another library's class or module. ``patches`` lists its uses."""

import threading
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Dict, FrozenSet, Iterator, List, Tuple

from padlight.utils.patching import assigned

Wrap = Callable[[Any], Any]  # Makes a stand-in from the value that it replaces.

_ABSENT = object()
_LOCK = threading.RLock()  # Re-entrant, as the tracer's hook on function calls may patch while a patch is being made.
_ENTERED: ContextVar[FrozenSet["Patch"]] = ContextVar("padlight_patches", default=frozenset())


@dataclass
class _Place:
    """An attribute that is patched now. Its stand-in is rebuilt from ``stock`` whenever a user comes or goes.

    Attributes:
        own: What to put back. It is absent for an inherited attribute.
        stock: What a look-up gave before the first patch.
        users: One entry for each block that is open, in any thread.
    """

    own: Any
    stock: Any
    write: Callable[[Any], None]
    users: List[Tuple["Patch", Wrap]] = field(default_factory=list)

    def update(self) -> None:
        value = self.stock if self.users else self.own
        for wrap in dict(self.users).values():  # A patch that has several users is applied once.
            value = wrap(value)
        self.write(value)


_PLACES: Dict[Tuple[int, str], _Place] = {}  # By the id of the owner, and the name.


@dataclass(frozen=True, eq=False)
class Patch:
    """One change to another library. Blocks that apply it may nest, and may overlap in several threads.

    All threads share the patched attribute, so a stand-in must call the stock function unless its own thread needs
    the change. It can tell by ``is_entered``, or by a context variable of its own.

    Attributes:
        targets: What is changed, in Markdown. It must name each attribute that is patched.
        scope: The heading under which docs/patches.md lists it, which says how long the change lasts.
        reason: Why no public interface will do.
        upstream: A link to the code that is changed, or to its fix.
    """

    targets: str
    scope: str
    reason: str
    upstream: str

    def is_entered(self) -> bool:
        """Return whether the calling thread is inside a block of ``entered``."""
        return self in _ENTERED.get()

    @contextmanager
    def entered(self, owner: object, name: str, wrap: Wrap) -> Iterator[None]:
        """Do as ``attribute`` does, and make ``is_entered`` true in the calling thread."""
        with self.attribute(owner, name, wrap), assigned(_ENTERED, _ENTERED.get() | {self}):
            yield

    def attribute(self, owner: object, name: str, wrap: Wrap) -> ContextManager[None]:
        """Replace an attribute of a class or a Python module by ``wrap(stock)`` for the duration of a block."""
        return self._held((id(owner), name), self._attribute(owner, name), wrap)

    def for_good(self, owner: object, name: str, wrap: Wrap) -> None:
        """Replace an attribute by ``wrap(stock)`` until the process ends."""
        self._acquire((id(owner), name), self._attribute(owner, name), wrap)

    def global_name(self, scope: Dict[str, Any], name: str, value: object) -> ContextManager[None]:
        """Bind a name in ``scope``, the globals of a file, for the duration of a block."""

        def write(new: object) -> None:
            if new is _ABSENT:
                scope.pop(name, None)
            else:
                scope[name] = new

        return self._held((id(scope), name), lambda: _Place(scope.get(name, _ABSENT), None, write), lambda _: value)

    def setting(self, read: Callable[[], Any], write: Callable[[Any], Any], value: object) -> ContextManager[None]:
        """Change the process-wide setting that this patch stands for. Other threads do see the change."""
        return self._held((id(self), ""), lambda: _Place(read(), None, write), lambda _: value)

    def flag(self, owner: object, name: str, value: object) -> ContextManager[None]:
        """Change a process-wide setting that is an attribute of a module. Other threads do see the change."""
        assert name in self.targets, f"{name} is not listed in {self.targets}"

        def find() -> _Place:
            return _Place(getattr(owner, name), None, lambda new: setattr(owner, name, new))

        return self._held((id(owner), name), find, lambda _: value)

    def _attribute(self, owner: object, name: str) -> Callable[[], _Place]:
        assert name in self.targets, f"{name} is not listed in {self.targets}"

        def write(new: object) -> None:
            if new is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, new)

        return lambda: _Place(vars(owner).get(name, _ABSENT), getattr(owner, name, None), write)

    def _acquire(self, key: Tuple[int, str], find: Callable[[], _Place], wrap: Wrap) -> _Place:
        with _LOCK:
            place = _PLACES.get(key) or find()
            place.users.append((self, wrap))
            try:
                place.update()
            except BaseException:
                place.users.pop()
                raise
            _PLACES[key] = place
            return place

    @contextmanager
    def _held(self, key: Tuple[int, str], find: Callable[[], _Place], wrap: Wrap) -> Iterator[None]:
        place = self._acquire(key, find, wrap)
        try:
            yield
        finally:
            with _LOCK:
                place.users.remove((self, wrap))
                if not place.users:
                    del _PLACES[key]
                place.update()


def is_patched(owner_id: int, name: object) -> bool:
    """Whether an attribute of a class, or a name in the globals of a file, holds a stand-in now."""
    return (owner_id, name) in _PLACES


def stock_globals(scope: Dict[str, Any]) -> Dict[str, Any]:
    """Return a copy of the globals of a file, as they are without any patch."""
    with _LOCK:
        own = {name: place.own for (owner, name), place in list(_PLACES.items()) if owner == id(scope)}
        return {name: value for name, value in {**scope, **own}.items() if value is not _ABSENT}
