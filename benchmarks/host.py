"""The host's work for each batch, which is what limits a GPU on small graphs. It needs no GPU, and measures none.

python benchmarks/host.py
python benchmarks/host.py --counts
"""

import argparse
import logging
import sys
import time
import warnings
from pathlib import Path
from statistics import median

import lightning as L
import torch
from torch_geometric.loader import DataLoader
from workloads import Padded, featurise, molecules

import padlight
from padlight.runtimes.cuda import CudaRuntime

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cuda_double import OnRecordedGraphs, Traffic

ROUNDS = 9
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class IdleGraphs:
    """In place of a GPU: a replay returns at once."""

    device = torch.device("cpu")
    upload = staticmethod(torch.cat)

    def free_bytes(self):
        return 1 << 40

    def warm_up(self, work):
        return work()

    def capture(self, work):
        return lambda: None, work()


class OnIdleGraphs(padlight.StaticStrategy):
    def make_runtime(self):
        return CudaRuntime(False, IdleGraphs())


def per_batch(loader):
    start = time.perf_counter()
    count = sum(1 for _ in loader)
    return (time.perf_counter() - start) / count


def per_update(graphs, batch_size, iterations):
    marks, data = [], padlight.PaddedDataModule(graphs, batch_size=batch_size)
    clock = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: marks.append(time.perf_counter()))
    strategy = OnIdleGraphs(device_iterations=iterations)
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=ROUNDS + 1, callbacks=[clock], **QUIET)
    trainer.fit(Padded("gine"), data)
    return median(end - start for start, end in zip(marks, marks[1:])) / len(data.train_dataloader())


class Empty(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def python_calls(module, data, **options):
    """Of functions that are written in Python, in the fifth epoch, which has no capture."""
    calls = [0]

    def count(frame, event, argument):
        calls[0] += event == "call"

    def switch(trainer, module):
        sys.setprofile(count if trainer.current_epoch == 4 else None)

    watch = L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=switch)
    L.Trainer(accelerator="cpu", max_epochs=6, callbacks=[watch], **QUIET, **options).fit(module, data)
    return calls[0]


class Calls(L.Callback):
    """The launches and the reads of each call, from the end of one to the end of the next, in the second epoch."""

    def __init__(self):
        self.traffic, self.totals = None, []

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.traffic = Traffic(trainer.strategy.graphs, module).start()
            self.on_train_batch_end()

    def on_train_batch_end(self, *args):
        if self.traffic is not None:
            graphs = self.traffic.graphs
            self.totals.append((len(self.traffic.launches) + graphs.uploads, len(self.traffic.reads)))

    def on_train_end(self, *args):
        self.traffic.stop()


def traffic(graphs, iterations=1, **options):
    """Of the median call. It does not gather the next steps, which is done once in 64 updates."""
    calls, strategy = Calls(), OnRecordedGraphs(device_iterations=iterations)
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=2, callbacks=[calls], **QUIET, **options)
    updates = 20 if iterations == 1 else 112
    trainer.fit(Padded("gine"), padlight.PaddedDataModule(graphs[: 2 * updates], batch_size=2))
    return list(map(str, torch.tensor(calls.totals).diff(dim=0).median(0).values.tolist()))


def print_counts(graphs):
    data = padlight.PaddedDataModule(graphs, batch_size=32)
    calls = [python_calls(Padded("gine"), data, strategy=OnIdleGraphs(device_iterations=count)) for count in (1, 16)]
    updates = len(data.train_dataloader())
    empty = python_calls(Empty(), range(updates))
    launches, reads = zip(traffic(graphs), traffic(graphs, 16), traffic(graphs, accumulate_grad_batches=4))
    print("| Measure | One update in a call | 16 iterations | Accumulating 4 batches |", "|---" * 4 + "|", sep="\n")
    print(f"| Python calls for each update | {calls[0] / updates:,.0f} | {calls[1] / updates:,.0f} | |")
    print(f"| Launches and copies outside the CUDA graph, in a steady call | {' | '.join(launches)} |")
    print(f"| Host reads in a steady call | {' | '.join(reads)} |")
    print(f"\nAn empty Lightning step makes {empty / updates:,.0f} Python calls.")


def print_times(graphs):
    print(
        "| Batch size | PyG's `DataLoader`, ms | Padded loader, ms | Ratio | Whole step, ms | With 16 iterations, ms |"
    )
    print("|---" * 6 + "|")
    for size in (32, 128, 1024):
        loaders = (
            DataLoader(graphs, size, shuffle=True),
            padlight.create_dataloader(graphs, batch_size=size, shuffle=True),
        )
        stock, ours = map(median, zip(*(list(map(per_batch, loaders)) for _ in range(ROUNDS))))
        steps = " | ".join(f"{1000 * per_update(graphs * 4, size, count):.2f}" for count in (1, 16))
        print(f"| {size} | {1000 * stock:.2f} | {1000 * ours:.2f} | {stock / ours:.1f} | {steps} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", action="store_true", help="count calls, launches and reads instead of timing")
    parser.add_argument("--graphs", type=Path, default=Path("runs/molecules.pt"), help="the featurised molecules")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "padlight could not|(?s:.*)eagerly, which is slower")
    if not args.graphs.exists():
        args.graphs.parent.mkdir(parents=True, exist_ok=True)
        torch.save(featurise(), args.graphs)
    (print_counts if args.counts else print_times)(molecules(args.graphs, "gine"))
