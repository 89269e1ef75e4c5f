"""Knowing that none of the user's Python has run in this thread since some moment."""

import functools
import sys
from types import FrameType
from typing import Mapping, Set

from padlight.utils.libraries import LIBRARIES, is_standard_file

# What runs between two epochs, and changes no dataset unless the user's own code tells it to.
HARMLESS = {*LIBRARIES, "tqdm", "fsspec", "typing_extensions"}
_known: Set[object] = set()  # The names of modules that were found to be theirs.


def is_harmless(scope: Mapping[str, object]) -> bool:
    """Whether these are the globals of one of the ``HARMLESS`` packages or of Python's own modules."""
    name, file = str(scope.get("__name__")), str(scope.get("__file__"))
    is_standard = is_standard_file(file) and name != "__main__"
    return is_standard or name.partition(".")[0] in HARMLESS or name.startswith("namedtuple_")


def _notice(frame: FrameType, event: str, argument: object) -> None:
    name = frame.f_globals.get("__name__")
    if name not in _known:
        if is_harmless(frame.f_globals):
            _known.add(name)
        else:
            sys.settrace(None)


class Watch:
    """A hook on calls, which takes itself off at the first one that is not a library's.

    It sees neither a builtin nor a return to a caller, so stop it before either could be the user's. Beside a debugger
    it never holds.
    """

    def __init__(self) -> None:
        self._hook = functools.partial(_notice)  # An object of its own.

    def start(self) -> None:
        if sys.gettrace() is None:
            sys.settrace(self._hook)

    def holds(self) -> bool:
        return sys.gettrace() is self._hook

    def stop(self) -> bool:
        """Return whether it held until now."""
        has_held = self.holds()
        if has_held:
            sys.settrace(None)
        return has_held
