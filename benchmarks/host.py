"""The host's work for each batch, which is what limits a GPU on small graphs. It needs no GPU, and measures none.

python benchmarks/host.py
python benchmarks/host.py --counts
python benchmarks/host.py --processes
"""

import argparse
import logging
import sys
import time
import warnings
from pathlib import Path
from statistics import median
from unittest import mock

import lightning as L
import torch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_add_pool
from workloads import MODELS, Padded, Stock, molecules, save_molecules

import padlight
from padlight.runtimes.cuda import CudaRuntime

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from cuda_double import OnRecordedGraphs, Traffic
from process_support import in_two_processes

ROUNDS = 9
COLLECTIVES = ("all_reduce", "broadcast", "all_gather_object")
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class IdleGraphs:
    """In place of a GPU: a replay returns at once."""

    device = torch.device("cpu")
    upload = staticmethod(torch.cat)

    def has_work(self):
        return False

    def free_bytes(self):
        return 1 << 40

    def warm_up(self, work):
        return work(), False

    def capture(self, work):
        return lambda: None, work()


class OnIdleGraphs(padlight.StaticStrategy):
    def make_runtime(self):
        return CudaRuntime(False, IdleGraphs())


def per_batch(loader):
    start = time.perf_counter()
    count = sum(1 for _ in loader)
    return (time.perf_counter() - start) / count


class Clock(L.Callback):
    """Times whole epochs."""

    def __init__(self):
        self.ends = []

    def on_train_epoch_end(self, *args):
        self.ends.append(time.perf_counter())

    @property
    def epoch(self):
        return median(end - start for start, end in zip(self.ends, self.ends[1:]))


def timed(module, data, **options):
    clock = Clock()
    L.Trainer(accelerator="cpu", max_epochs=ROUNDS + 1, callbacks=[clock], **QUIET, **options).fit(module, data)
    return clock


def per_update(graphs, batch_size, iterations):
    data = padlight.PaddedDataModule(graphs, batch_size=batch_size)
    clock = timed(Padded("gine"), data, strategy=OnIdleGraphs(device_iterations=iterations))
    return clock.epoch / len(data.train_dataloader())


class SmallGIN(torch.nn.Module):
    fields = ()

    def __init__(self):
        super().__init__()
        self.convs, self.head = GIN(9, 32, 3, norm="batch_norm"), torch.nn.Linear(32, 1)

    def forward(self, x, edge_index, batch, num_graphs):
        return self.head(global_add_pool(self.convs(x, edge_index), batch, num_graphs))


def race_processes(path):
    """Runs in both processes. The settings take turns twice."""
    quieten()
    torch.set_num_threads(1)
    MODELS["gin"] = SmallGIN
    graphs, seconds = molecules(path, "gin"), {}
    for name, iterations in [("Stock DDP", 0), ("Static", 1), ("Static, 16 iterations", 16)] * 2:
        if iterations:
            module, data = Padded("gin"), padlight.PaddedDataModule(graphs, batch_size=32)
        else:
            module, data = Stock("gin", False), DataLoader(graphs, 32, shuffle=True)
        strategy = padlight.StaticStrategy(True, iterations) if iterations else "ddp"
        seconds.setdefault(name, []).append(timed(module, data, strategy=strategy, devices=2).epoch)
    for name, own in seconds.items() if torch.distributed.get_rank() == 0 else ():
        rates = ", ".join(f"{len(graphs) / each:,.0f}" for each in own)
        print(f"| {name} | {rates} | {sum(seconds['Stock DDP']) / sum(own):.2f} |", flush=True)


def print_processes(path):
    print("| Two processes of one thread | Graphs per second, in two runs | Ratio |", "|---" * 3 + "|", sep="\n")
    in_two_processes(race_processes, path, seconds=900)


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
    """The launches, reads, collectives and replays of each call, up to its end, in the second epoch."""

    def __init__(self):
        self.traffic, self.totals, self.sent = None, [], 0

    def counting(self, collective):
        def call(*args, **kwargs):
            self.sent += 1
            return collective(*args, **kwargs)

        return call

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.traffic = Traffic(trainer.strategy.graphs, module).start()
            self.on_train_batch_end()

    def on_train_batch_end(self, *args):
        if self.traffic is not None:
            graphs = self.traffic.graphs
            launches = len(self.traffic.launches) + graphs.uploads
            self.totals.append((graphs.replays, launches, self.sent, len(self.traffic.reads)))

    def on_train_end(self, *args):
        self.traffic.stop()


class Cycling(Padded):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def print_traffic(name, graphs, iterations=1, kind=Padded, **options):
    """Of the median call. It does not gather the next steps, which is done once in 64 updates."""
    calls, strategy = Calls(), OnRecordedGraphs(device_iterations=iterations)
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=2, callbacks=[calls], **QUIET, **options)
    data = padlight.PaddedDataModule(graphs[: 40 if iterations == 1 else 224], batch_size=2)
    counting = {each: calls.counting(getattr(torch.distributed, each)) for each in COLLECTIVES}
    with mock.patch.multiple(torch.distributed, **counting):
        trainer.fit(kind("gine"), data)
    counts = torch.tensor(calls.totals).diff(dim=0).median(0).values.tolist()
    if trainer.is_global_zero:
        print(f"| {name} | {' | '.join(map(str, counts))} | {'yes' if any(strategy.graphs.holds_update()) else 'no'} |")


def count_in_processes(graphs):
    quieten()
    # The vote on SIGTERM comes four times a second, and so in every step of a double on a busy machine.
    with mock.patch("padlight.training.run.termination._SECONDS", float("inf")):
        print_traffic("Two processes", graphs, devices=2)


def print_counts(graphs):
    print("| A steady call | Replays | Other launches | Collectives | Host reads | Update in a graph |")
    print("|---" * 6 + "|")
    print_traffic("One update", graphs)
    print_traffic("16 updates", graphs, 16)
    print_traffic("Clipping", graphs, gradient_clip_val=1.0)
    print_traffic("`OneCycleLR`", graphs, kind=Cycling)
    print_traffic("One of four accumulated batches", graphs, accumulate_grad_batches=4)
    sys.stdout.flush()
    in_two_processes(count_in_processes, graphs[:40])
    data = padlight.PaddedDataModule(graphs, batch_size=32)
    calls = [python_calls(Padded("gine"), data, strategy=OnIdleGraphs(device_iterations=count)) for count in (1, 16)]
    updates = len(data.train_dataloader())
    one, sixteen, empty = (f"{each / updates:,.0f}" for each in (*calls, python_calls(Empty(), range(updates))))
    print(f"\nAn update makes {one} Python calls, and {sixteen} among 16. An empty Lightning step makes {empty}.")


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


def quieten():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "padlight could not|(?s:.*)eagerly, which is slower")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", action="store_true", help="count calls, launches and reads instead of timing")
    parser.add_argument("--processes", action="store_true", help="time a small GIN in two CPU processes, beside DDP")
    parser.add_argument("--graphs", type=Path, default=Path("runs/molecules.pt"), help="the featurised molecules")
    args = parser.parse_args()
    quieten()
    save_molecules(args.graphs)
    if args.processes:
        print_processes(args.graphs)
    else:
        (print_counts if args.counts else print_times)(molecules(args.graphs, "gine"))
