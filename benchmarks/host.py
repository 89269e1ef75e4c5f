"""The host's work for each batch, which is what limits a GPU on small graphs. It needs no GPU, and measures none.

python benchmarks/host.py
"""

import logging
import time
from statistics import median

import lightning as L
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from workloads import Padded, featurise

import padlight
from padlight.runtimes.cuda import CudaRuntime

ROUNDS = 9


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
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = OnIdleGraphs(device_iterations=iterations)
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=ROUNDS + 1, callbacks=[clock], **quiet)
    trainer.fit(Padded("gine"), data)
    return median(end - start for start, end in zip(marks, marks[1:])) / len(data.train_dataloader())


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    graphs = [Data(**{key: value for key, value in record.items() if key != "pos"}) for record in featurise()]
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
