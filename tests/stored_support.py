"""The runs whose checkpoints release 0.2.0 wrote into ``training/checkpoints/format_2``. Never change either.

Nothing here is drawn, so the data has the same bytes on every stack. To store the runs of a later format, run this
file with a new folder as its argument.
"""

import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, WeightedRandomSampler
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.nn import SAGEConv, global_add_pool
from torchmetrics import MeanAbsoluteError

import padlight

EPOCHS = 3


def features(count, shift):
    return ((torch.arange(count)[:, None] * torch.arange(1, 4) + shift) % 11 / 8).double()


def ring(count, *steps):
    nodes = torch.arange(count)
    return torch.cat([torch.stack([nodes, nodes.roll(step)]) for step in steps], 1)


def small_graphs(edit):
    made = [
        Data(features(2 + i % 5, i), ring(2 + i % 5, 1), y=features(1, i)[:, :1], number=i, name=f"graph {i}")
        for i in range(20)
    ]
    for graph in made:
        graph.x[-1, -1] += edit
    return made


def large_graph(edit):
    nodes = torch.arange(40)
    data = Data(features(40, 0), ring(40, 1, 3, 7), y=features(40, 5)[:, :1], train_mask=nodes % 4 < 3)
    data.test_mask = nodes % 4 == 3
    data.x[-1, -1] += edit
    return data


def typed(graph):
    data = HeteroData()
    for key, value in graph.items():
        data[("a", "to", "a") if key == "edge_index" else "a"][key] = value
    return data


class InMemory(InMemoryDataset):
    def __init__(self, graphs):
        super().__init__()
        self.data, self.slices = self.collate(graphs)


class Lazy(Dataset):
    def __init__(self, graphs):
        self.graphs = graphs

    def __len__(self):
        return len(self.graphs)

    def __getitem__(self, index):
        return self.graphs[index]


class Stream(IterableDataset):
    def __init__(self, graphs):
        self.graphs = graphs

    def __iter__(self):
        return iter(self.graphs)


def many(edit, split=None, train=None, **options):
    graphs = small_graphs(edit)
    if split:
        options.update(dataset=split(graphs), split=(0.8, 0, 0.2), pred_dataset=split(graphs[:5]))
    else:
        options.update(train_dataset=train(graphs[:16]), test_dataset=graphs[16:], pred_dataset=graphs[:5])
    return padlight.PaddedDataModule(batch_size=4, seed=3, **options)


def nodes(data, **options):
    return padlight.PaddedNodeDataModule(data, seed=3, **(options or {"num_neighbors": [2], "batch_size": 8}))


def links(edit, labelled, **options):
    pairs = ring(40, 2)
    for split, part in (("train", slice(32)), ("test", slice(32, 40)), ("pred", slice(30, 36))):
        options[f"input_{split}_edges"] = pairs[:, part]
        if labelled:
            options[f"input_{split}_labels"] = features(40, 2)[part, 0]
    return padlight.PaddedLinkDataModule(large_graph(edit), num_neighbors=[2], batch_size=8, seed=3, **options)


# The level of the target, and the datamodule. ``edit`` is added to one feature of each graph.
RUNS = {
    "graphs": ("graph", lambda edit: many(edit, split=list)),
    "in_memory": ("graph", lambda edit: many(edit, split=InMemory)),
    "lazy": ("graph", lambda edit: many(edit, train=Lazy)),
    "stream": ("graph", lambda edit: many(edit, train=Stream, budget=padlight.Budget(25, 25, 5))),
    "sampler": ("graph", lambda edit: many(edit, train=list, sampler=WeightedRandomSampler(range(1, 17), 16))),
    "nodes": ("node", lambda edit: nodes(large_graph(edit))),
    "full": ("node", lambda edit: nodes(large_graph(edit), loader="full")),
    "typed_nodes": ("node", lambda edit: nodes(typed(large_graph(edit)))),
    "links": ("link", lambda edit: links(edit, True)),
    "negatives": ("link", lambda edit: links(edit, False, neg_sampling_ratio=1.0)),
}
# Checkpoints are taken in the second epoch: at its end, or with half of an update gathered.
CHECKPOINTS = [
    *(f"{run}.end" for run in ("graphs", "nodes", "full", "negatives")),
    *(f"{run}.inside" for run in RUNS if run != "full"),
]


class Stored(padlight.MaskedStepMixin, L.LightningModule):
    def __init__(self, level, store=None):
        super().__init__()
        self.save_hyperparameters()
        self.conv = SAGEConv(3, 1).double()
        for weight in self.parameters():
            weight.data = (torch.arange(weight.numel()) / 8 - 0.1).double().view(weight.shape)

    def forward(self, batch):
        if self.hparams.store:
            return self.conv(batch["a"].x, batch["a", "a"].edge_index).tanh()
        h = self.conv(batch.x, batch.edge_index).tanh()
        if self.hparams.level == "link":
            return h[batch.edge_label_index[0], 0] * h[batch.edge_label_index[1], 0]
        return global_add_pool(h, batch.batch) if self.hparams.level == "graph" else h

    def configure_targets(self):
        key = "edge_label" if self.hparams.level == "link" else "y"
        metrics = {"mae": MeanAbsoluteError()}
        return padlight.Target(key, self.hparams.level, nn.MSELoss(), metrics, store=self.hparams.store)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def module_and_data(run, edit=0):
    level, data = RUNS[run]
    return Stored(level, "a" if run == "typed_nodes" else None), data(edit)


def stored_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fixed = {"accelerator": "cpu", "devices": 1, "max_epochs": EPOCHS, "accumulate_grad_batches": 2}
    return L.Trainer(enable_model_summary=False, **quiet, **fixed, **options)


def evaluation(run, path):
    module, data = Stored.load_from_checkpoint(path), module_and_data(run)[1]
    found = padlight.collect(stored_trainer().predict(module, data))
    stored_trainer().test(module, data, verbose=False)
    return {"index": found.index, "output": found.output, "loss": module.metric_results["test_loss"]}


def ending(trainer):
    loss = trainer.lightning_module.metric_results["train_loss"]
    return {"weights": dict(trainer.lightning_module.state_dict()), "steps": trainer.global_step, "loss": loss}


class Saving(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.path.stem.endswith("inside") and (trainer.current_epoch, batch_idx) == (1, 2):
            trainer.save_checkpoint(self.path)

    def on_train_epoch_end(self, trainer, module):
        if self.path.stem.endswith("end") and trainer.current_epoch == 1:
            trainer.save_checkpoint(self.path)


def store(folder):
    folder.mkdir()
    results = {}
    for name in CHECKPOINTS:
        run, path = name.split(".")[0], folder / f"{name}.ckpt"
        torch.manual_seed(0)
        trainer = stored_trainer(callbacks=[Saving(path)])
        trainer.fit(*module_and_data(run))
        results[name] = {"ending": ending(trainer), "evaluation": evaluation(run, path)}
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
