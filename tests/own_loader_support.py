"""A module without the mixin, and the comparison of its static fit with stock Lightning's."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric.nn import GCNConv

from support import Net, close, sgd, trainer


class Own(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.net, self.conv, self.linear = loss, Net(), GCNConv(4, 4), nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.double()

    def training_step(self, batch):
        return self.loss(self, batch)

    def validation_step(self, batch):
        self.log("val", self.loss(self, batch), batch_size=1)

    def configure_optimizers(self):
        return sgd(self.parameters())


class Losses(L.Callback):
    def __init__(self, look=lambda batch: None):
        self.look, self.found = look, []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.found.append((outputs["loss"], self.look(batch)))


def as_loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch) if type(batches) is list else batches


def assert_as_stock(loss, train, val=None, look=lambda batch: None, runtime="static", kind=Own, **options):
    found = []
    for each in ("eager", runtime):
        module, losses = kind(loss), Losses(look)
        run = trainer(each, callbacks=losses, num_sanity_val_steps=0, limit_val_batches=1.0 if val else 0, **options)
        run.fit(module, as_loader(train), val)
        found.append((losses.found, module.state_dict(), run.callback_metrics))
    close(*found)
