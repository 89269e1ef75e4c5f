"""Building an object that a stranger chose the arguments of: it may read files, but not write, download or unpickle."""

import functools
import os
import re
import sys
import tempfile
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Iterator, Optional, Set, Tuple

from padlight.compat import patches
from padlight.configs.trust import UntrustedError
from padlight.utils.patching import assigned

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_EFFECTS = (
    *("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.chmod", "os.truncate", "shutil."),
    *("os.system", "os.exec", "os.posix_spawn", "subprocess.", "urllib.", "socket.connect", "socket.getaddrinfo"),
)
_PICKLED = re.compile(
    r"torch\._utils _rebuild_\w+|collections OrderedDict|torch (Size|\w+Storage)"
    r"|torch_geometric\.data\.(data|hetero_data|storage) (\w*Data|Data\w+Attr|\w+Storage)"
)
# What is being built, the remedy, and the temporary files that it has made. PyG's layers compile code in such files.
_BUILDING: ContextVar[Optional[Tuple[str, str, Set[Any]]]] = ContextVar("padlight_building", default=None)


@contextmanager
def read_only(name: str, remedy: str) -> Iterator[None]:
    _listen()
    without_bytecode = patches.BYTECODE.flag(sys, "dont_write_bytecode", True)
    with assigned(_BUILDING, (name, remedy, {tempfile.gettempdir()})), without_bytecode:
        yield


@functools.lru_cache(maxsize=None)
def _listen() -> None:
    sys.addaudithook(_audit)  # It cannot be removed again.


def _audit(event: str, args: Tuple[Any, ...]) -> None:
    building = _BUILDING.get()
    if building is None:
        return
    name, remedy, temporary = building
    if event == "tempfile.mkstemp":
        temporary.add(args[0])
    writes = event == "open" and args[2] & _WRITING and not isinstance(args[0], int) and args[0] not in temporary
    unpickles = event == "pickle.find_class" and not _PICKLED.fullmatch(" ".join(args))
    if writes or unpickles or event.startswith(_EFFECTS):
        raise UntrustedError(
            f"{name}, as the checkpoint describes it, would write, download or run something ({event} of {args[0]!r}). "
            f"A checkpoint may come from anyone, so it can only read data that is ready. {remedy}"
        )
