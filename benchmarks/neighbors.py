"""Time and memory of a static step that builds a neighbour list, at a batch size and at ten times that.

    python benchmarks/neighbors.py path/to/qm7.npz

Each setting has a process of its own. Memory is read with getrusage, in the units of Linux.
"""

import argparse
import multiprocessing
import resource
import statistics
import time

import lightning as L
import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import MLP, DynamicEdgeConv, SchNet, global_mean_pool

import padlight

STEPS = 7


class Timed(padlight.MaskedStepMixin, L.LightningModule):
    check = "off"  # The comparison in float64 would set the peak of memory.

    def __init__(self, model):
        super().__init__()
        self.net = SchNet(48, 48, 2, 25, 4.0) if model == "SchNet" else DynamicEdgeConv(MLP([6, 32, 1]), k=16)
        self.times = []

    def training_step(self, batch):
        if isinstance(self.net, SchNet):
            return self.net(batch.z, batch.pos, batch.batch).square().mean()
        return global_mean_pool(self.net(batch.pos, batch.batch), batch.batch).square().mean()

    def on_train_batch_end(self, *args):
        self.times.append(time.process_time())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(model, batch_size, path):
    torch.set_num_threads(1)
    if model == "SchNet":
        with np.load(path) as file:
            sizes, z, pos = np.diff(file["ptr"]).tolist(), torch.tensor(file["z"]).long(), torch.tensor(file["pos"])
        graphs = [Data(z=numbers, pos=places) for numbers, places in zip(z.split(sizes), pos.float().split(sizes))]
    else:
        graphs = [Data(pos=torch.randn(512, 3)) for _ in range(batch_size * STEPS)]
    module, loader = Timed(model), padlight.create_dataloader(graphs, batch_size=batch_size, shuffle=True)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", strategy=padlight.StaticStrategy(compile=False), max_steps=STEPS, **quiet)
    before = peak()
    trainer.fit(module, loader)
    milliseconds = 1000 * statistics.median(np.diff(module.times))
    print(f"| {model} | {batch_size} | {milliseconds:.0f} ms | {peak() - before:.0f} MB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="qm7.npz, as examples/qm7.py describes it")
    path = parser.parse_args().path
    for setting in (("SchNet", 32), ("SchNet", 320), ("DynamicEdgeConv", 8), ("DynamicEdgeConv", 80)):
        process = multiprocessing.Process(target=measure, args=(*setting, path))
        process.start()
        process.join()
