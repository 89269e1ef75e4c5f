"""How long a GPU would have no work between two epochs of the GINE. It needs no GPU, and measures none.

python benchmarks/pause.py

The pause lasts from the end of an epoch's last replay to the launch of the next one's first. Only replays run on the
double of the device. All else takes the host's time, even the gathering and the metrics that a GPU would run.
"""

import argparse
from pathlib import Path
from statistics import median

import lightning as L
from changes import collated
from host import QUIET, Empty, quieten
from workloads import Padded, molecules, save_molecules

import padlight

from queue_double import OnQueue, Queue

WARM_UP, EPOCHS = 4, 15


class Hooked(Padded):
    def on_train_epoch_end(self):
        """It does nothing, but might have changed the data."""


class EmptyOnQueue(Empty):
    def __init__(self, queue):
        super().__init__()
        self.queue = queue

    def training_step(self, batch):
        self.queue.launch(self.current_epoch, 0)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        self.log_dict({"train_loss": self.weight.detach(), "train_score": self.weight.detach()}, prog_bar=True)


def fit(module, data, **options):
    L.Trainer(accelerator="cpu", max_epochs=WARM_UP + EPOCHS, **{**QUIET, **options}).fit(module, data)


def cells(queue):
    timed = queue.gaps[WARM_UP:]
    return f"{1000 * median(gaps[0] for gaps in timed):.1f} | {1000 * median(map(sum, timed)):.1f}"


def print_pauses(graphs, seconds, all_iterations):
    print(
        "| Data | Epoch hook | Updates in a call | Pause, ms | Idle in a whole epoch, ms |", "|---" * 5 + "|", sep="\n"
    )
    for name, dataset in (("List", graphs), ("`InMemoryDataset`", collated(graphs))):
        for kind, iterations in ((kind, count) for count in all_iterations for kind in (Padded, Hooked)):
            queue = Queue(seconds)
            fit(kind("gine"), padlight.PaddedDataModule(dataset, batch_size=128), strategy=OnQueue(queue, iterations))
            print(f"| {name} | {'yes' if kind is Hooked else 'no'} | {iterations} | {cells(queue)} |", flush=True)
    queue = Queue(0)
    fit(EmptyOnQueue(queue), range(-(-len(graphs) // 128)))
    print(f"| An empty Lightning step, with two logs in an epoch | | 1 | {cells(queue)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--update", type=float, default=0.5, help="the device's time for an update, in milliseconds")
    parser.add_argument("--iterations", type=int, nargs="+", default=[1, 16], help="updates in a call")
    parser.add_argument("--graphs", type=Path, default=Path("runs/molecules.pt"), help="the featurised molecules")
    args = parser.parse_args()
    quieten()
    save_molecules(args.graphs)
    print_pauses(molecules(args.graphs, "gine"), args.update / 1000, args.iterations)
