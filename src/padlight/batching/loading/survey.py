"""One pass over a loader that is not padlight's, which leaves the loader and all random state as they were."""

import multiprocessing
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Callable, Optional, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

Result = TypeVar("Result")


def survey(loader: object, read: Callable[[DataLoader], Result]) -> Optional[Result]:
    """Return ``read(loader)`` from a copy of this process, as no one can know what state a sampler or a dataset keeps.

    None for a stream, which a pass might use up, and if the pass fails. The run will meet that error itself.
    """
    can_fork = "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    if not can_fork or not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None

    def in_copy(pipe: Connection) -> None:
        torch.set_num_threads(1)  # A copy has none of the pool's threads.
        loader.num_workers, loader.pin_memory, loader.timeout = 0, False, 0  # Any workers serve the original.
        with suppress(Exception):
            pipe.send(read(loader))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=in_copy, args=(theirs,), daemon=True)
    with ours, suppress(EOFError):
        with theirs:
            process.start()
        try:
            return ours.recv()
        finally:
            process.kill()
            process.join()
    return None
