"""Help and errors that are short enough to read."""

import importlib
import io
import logging
import os
import re
import sys
import textwrap
import traceback
import warnings
from argparse import ArgumentError
from contextlib import contextmanager, redirect_stdout
from linecache import getline
from pathlib import Path
from types import FrameType
from typing import Iterator, NoReturn, Sequence

from padlight.lowering.frames import is_library

_MOST_LINES = 16
# With a union type, the parser also says why the value is none of the alternatives that were not meant.
_NOISE = re.compile(
    r"Given value|Subtypes:|Errors:|Does not validate|Expected a (<class '(NoneType|collections)|path but)"
)


@contextmanager
def short_help() -> Iterator[None]:
    """Print help without the long lists of known subclasses. No formatter of ours reaches a class's own help."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        sys.stdout.write(re.sub(r",\s+known\s+subclasses:[^)]*", "", printed.getvalue()))


@contextmanager
def without_info_logs() -> Iterator[None]:
    """Keeps the info messages of a trial run from the user."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def without_harmless_warnings(is_fit: bool) -> Iterator[None]:
    """Hide Lightning's warnings about used folders, where no file is lost, and outside a fit about callbacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Checkpoint|Experiment logs) directory .* exists and is not empty")
        if not is_fit:
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`, callbacks used to create")
        yield


def fail(error: Exception) -> NoReturn:
    is_usage = isinstance(error, ArgumentError)
    lines = [line.rstrip() for line in str(error).splitlines() if line.strip() and not _NOISE.search(line)]
    if "loading state_dict" in str(error):
        lines = [*(textwrap.shorten(line, 200) for line in lines), "Use the config that the checkpoint's fit saved."]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["..."]
    own = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_the_users(frame)]
    if own:
        frame, line = own[-1]
        lines += [f"  at {frame.f_code.co_filename}, line {line}: {getline(frame.f_code.co_filename, line).strip()}"]
    kind = "" if is_usage else f"{type(error).__name__}: "
    hint = "See --help for the options." if is_usage else "Set PADLIGHT_TRACEBACK=1 to see where this was raised."
    print(f"padlight: error: {kind}" + "\n".join([*lines, hint]), file=sys.stderr)
    sys.exit(2 if is_usage else 1)


def raise_what_an_import_raises(error: ArgumentError, words: Sequence[str]) -> None:
    """Import a user's module again to raise its own error, which the parser reports as a value of the wrong type.

    Only classes count that the user has named, in the command's ``words`` or in a YAML file among them.
    """
    files = (Path(word.rpartition("=")[2]) for word in words if word.endswith((".yaml", ".yml")))
    named = " ".join([*words, *(file.read_text("utf-8", "replace") for file in files if file.is_file())])
    for class_path in re.findall(r"[\w.]+\.[A-Z]\w*", str(error)):
        module = class_path.rpartition(".")[0]
        if class_path in named and module not in sys.modules and os.path.isfile(module.replace(".", os.sep) + ".py"):
            importlib.import_module(module)


def _is_the_users(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__") or ""
    return (
        not is_library(name)
        and not name.startswith(("jsonargparse", "fsspec"))
        and os.path.isfile(frame.f_code.co_filename)
    )
