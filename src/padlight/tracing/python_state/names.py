"""The attributes and modules that a function's code can name."""

import dis
import functools
import importlib.util
import re
import sys
import types
from typing import FrozenSet, Iterator, List, Tuple

Names = FrozenSet[str]

ALL = "*"  # Stands for every attribute.
_ANY_NAME = frozenset(("vars", "__dict__", "__reduce_ex__", "__getattribute__", "attrgetter", "methodcaller"))
_PATH = re.compile(r"[\w.]+")
_FIELD = re.compile(r"{\w*((?:\.\w+)+)")  # As in "{0.beta}".format(self).


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Return the names that ``code`` can look up, with those of the functions that it defines and may hand on."""
    inner = (names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    texts = [const for const in code.co_consts if isinstance(const, str)]
    paths = [*filter(_PATH.fullmatch, texts), *(path for text in texts for path in _FIELD.findall(text))]
    names = frozenset(code.co_names).union([code.co_name], *inner, *(filter(None, path.split(".")) for path in paths))
    return names | {ALL} if names & _ANY_NAME else names


def names_in_getter(getter: object) -> Names:
    """Return the names that an ``attrgetter`` or a ``methodcaller`` was made with."""
    return frozenset(re.findall(r"\w+", repr(getter)))


def imported_by(frame: types.FrameType) -> Iterator[types.ModuleType]:
    """The modules in a function's own import statements, with their packages, as far as they are loaded."""
    for name in _imports(frame.f_code):
        package = frame.f_globals.get("__package__")
        parts = (importlib.util.resolve_name(name, package) if package else name).split(".")
        yield from filter(None, (sys.modules.get(".".join(parts[: end + 1])) for end in range(len(parts))))


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType) -> Tuple[str, ...]:
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return ()
    steps: List[dis.Instruction] = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # The level of a relative import is loaded two instructions earlier.
    return tuple(
        "." * level.argval + each.argval for level, each in zip(steps, steps[2:]) if each.opname == "IMPORT_NAME"
    )
