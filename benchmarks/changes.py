"""What it costs to follow edits of the data, as a share of the processor time of a compiled static epoch.

python benchmarks/changes.py
"""

import argparse
import logging
import time
import warnings
from pathlib import Path
from statistics import median
from unittest.mock import patch

import lightning as L
import torch
from torch_geometric.data import InMemoryDataset
from workloads import Padded, Sampled, large_graph, molecules, save_molecules

import padlight
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.sampling.loader import Watched

WARM_UP, EPOCHS = 2, 7
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def collated(graphs):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(graphs)
    return dataset


def cached(graphs):
    dataset = collated(graphs)
    list(dataset)
    return dataset


def settings(path):
    for model, size in (("gine", 128), ("small-gat", 32)):
        for name, wrap in (("list", list), ("InMemoryDataset", collated), ("cached InMemoryDataset", cached)):
            yield (
                f"{model}, {name}",
                Padded(model),
                padlight.PaddedDataModule(wrap(molecules(path, model)), batch_size=size),
            )
    graph, seeds = large_graph()
    for name, options in (("sampled", {"num_neighbors": [10, 10], "batch_size": 512}), ("full", {"loader": "full"})):
        yield f"sage, {name}", Sampled(), padlight.PaddedNodeDataModule(graph, input_train_nodes=seeds, **options)


def measure(module, data):
    """The median times of an epoch, and of the checks in it."""
    spent, marks = [0.0], []

    def timed(owner, name):
        stock = getattr(owner, name)

        def call(*args, **options):
            start = time.process_time()
            result = stock(*args, **options)
            spent[0] += time.process_time() - start
            return result

        return patch.object(owner, name, call)

    clock = L.pytorch.callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: marks.append((time.process_time(), spent[0]))
    )
    strategy = padlight.StaticStrategy(compile=True)
    with timed(PaddedLoader, "_follow_edits"), timed(Watched, "is_current"):
        trainer = L.Trainer(
            accelerator="cpu", strategy=strategy, max_epochs=WARM_UP + EPOCHS, callbacks=[clock], **QUIET
        )
        trainer.fit(module, data)
    return map(median, torch.tensor(marks[WARM_UP - 1 :], dtype=torch.float64).diff(dim=0).t().tolist())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=Path, default=Path("runs/molecules.pt"), help="the featurised molecules")
    parser.add_argument("-k", default="", help="run only the settings with this in their name")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "padlight could not|(?s:.*)eagerly, which is slower")
    save_molecules(args.graphs)
    print("| Setting | Epoch, ms | Fingerprint, ms | Share |", "|---" * 4 + "|", sep="\n")
    for name, module, data in settings(args.graphs):
        if args.k in name:
            epoch, check = measure(module, data)
            print(f"| {name} | {1000 * epoch:,.0f} | {1000 * check:.1f} | {100 * check / epoch:.1f} % |", flush=True)
