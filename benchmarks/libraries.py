"""Whole epochs of a model on its own loader, in stock Lightning and with only the strategy changed.

    make test-libraries
    PYTHONPATH=.venv-libraries/all python benchmarks/libraries.py chemprop schnetpack

The two fits take turns epoch by epoch, each in a process of its own. `gine` is the model of epochs.py on PyG's loader.
"""

import argparse
import logging
import multiprocessing
import sys
import time
import warnings
from pathlib import Path
from statistics import median

import lightning as L
import torch
from torch_geometric.loader import DataLoader
from workloads import Stock, molecules

import padlight

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from library_table import LIBRARIES, split

# The number of molecules, the batch size and the width.
SIZES = {"chemprop": (4000, 64, 300), "schnetpack": (800, 16, 64), "nequip": (400, 16, 32), "gine": (4991, 128, 128)}


def gine(count, batch_size, width):
    return L, Stock("gine", False), split(DataLoader, molecules("runs/molecules.pt", "gine"), batch_size=batch_size)


def fit(name, strategy, epochs, pipe):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "padlight could not|(?s:.*)eagerly, which is slower")
    torch.manual_seed(0)
    package, module, (train, _) = {**LIBRARIES, "gine": gine}[name](*SIZES[name])

    class Turns(package.Callback):
        def on_train_epoch_start(self, *args):
            pipe.recv()
            self.start = time.perf_counter()

        def on_train_epoch_end(self, *args):
            pipe.send((time.perf_counter() - self.start, len(train.dataset)))

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = padlight.StaticStrategy(compile=True) if strategy == "static" else "auto"
    options = {"max_epochs": epochs, "limit_val_batches": 0, "callbacks": Turns(), **quiet}
    package.Trainer(accelerator="cpu", strategy=strategy, **options).fit(module, train)
    pipe.recv()  # Its exit would take time from the other's last turn.


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=SIZES)
    parser.add_argument("--epochs", type=int, default=5, help="timed epochs, after one of warm-up")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    for name in args.models:
        pipes, seconds = {}, {"stock": [], "static": []}
        for strategy in seconds:
            pipes[strategy], theirs = context.Pipe()
            context.Process(target=fit, args=(name, strategy, args.epochs + 1, theirs)).start()
            theirs.close()
        for _ in range(args.epochs + 1):
            for strategy, pipe in pipes.items():
                pipe.send(None)
                taken, count = pipe.recv()
                seconds[strategy].append(round(taken, 2))
        for pipe in pipes.values():
            pipe.send(None)
        for process in multiprocessing.active_children():
            process.join()
        stock, static = (median(each[1:]) for each in seconds.values())
        print(
            f"{name}: stock {count / stock:,.0f} molecules/s, ratio {stock / static:.2f}, seconds {seconds}", flush=True
        )


if __name__ == "__main__":
    main()
