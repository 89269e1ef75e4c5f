"""Progress bars that appear only once a job has proved long, and leave nothing behind."""

import sys
import threading
from contextlib import contextmanager
from typing import Iterator, Optional

from tqdm import tqdm  # type: ignore[import-untyped]

DELAY = 2.0  # Seconds.


class _OneLine:
    """Takes a bar's place in a log, which would keep every redraw."""

    def __init__(self, label: str) -> None:
        self.line = f"{label} ...\n"

    def write(self, text: str) -> None:
        if text.strip() and self.line:
            print(self.line, end="", file=sys.stderr, flush=True)
            self.line = ""


def progress_bar(label: str, total: Optional[int], shown: bool, **options: object) -> tqdm:
    """Make a bar that appears after ``DELAY`` seconds. Outside a terminal it writes a single line."""
    file = sys.stderr if getattr(sys.stderr, "isatty", lambda: False)() else _OneLine(label)
    return tqdm(desc=label, total=total, disable=not shown, delay=DELAY, leave=False, file=file, **options)


@contextmanager
def stopwatch(label: str, shown: bool) -> Iterator[None]:
    """Shows the elapsed time of a call that reports no progress of its own."""
    if not shown:
        yield
        return
    done = threading.Event()
    with progress_bar(label, None, shown, bar_format="{desc}: {elapsed}") as bar:

        def tick() -> None:
            while not done.wait(DELAY / 4):
                bar.update()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
