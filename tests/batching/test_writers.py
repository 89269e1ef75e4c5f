"""What a ``BasePredictionWriter`` is told."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import padlight
from padlight import PaddedDataModule, create_dataloader

from support import Module, Stream, graphs, trainer


class Writer(BasePredictionWriter):
    def __init__(self, folder=None):
        super().__init__("batch_and_epoch")
        self.folder, self.batches = folder, {}

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        assert batch_indices == (prediction.output if isinstance(prediction, tuple) else prediction).tolist()
        self.batches.setdefault(dataloader_idx, []).append(batch_indices)

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        assert batch_indices == list(self.batches.values())
        self.indices = [[index for batch in each for index in batch] for each in batch_indices]
        if self.folder:
            torch.save(self.indices[0], self.folder / str(trainer.global_rank))


class Numbering(Module):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch.number


LOOKING_AHEAD = {"runtime": "emulator", "strategy": padlight.IPUStrategy("emulator", device_iterations=3)}


@pytest.mark.parametrize("options", [{}, pytest.param(LOOKING_AHEAD, marks=pytest.mark.slow)])
def test_a_writer_gets_the_dataset_indices_of_each_loader(options):
    data, writer = graphs(14), Writer()
    loaders = [create_dataloader(data, batch_size=4), create_dataloader(Stream(data[:9]), batch_size=4)]
    loaders = loaders[:1] if options else [*loaders, DataLoader(data[:5], batch_size=4)]
    trainer(callbacks=[writer], **options).predict(Numbering(), loaders)
    assert writer.indices == [list(range(count)) for count in (14, 9, 5)][: len(loaders)]


def test_so_does_that_of_a_module_without_the_mixin():
    class Plain(L.LightningModule):
        def predict_step(self, batch):
            return batch.number[batch.graph_mask]

    writer, data = Writer(), PaddedDataModule(pred_dataset=graphs(9), batch_size=4, require_mixin=False)
    trainer(callbacks=[writer]).predict(Plain(), data)
    assert writer.indices == [list(range(9))]


@pytest.mark.slow
def test_each_process_gets_its_own_indices(tmp_path):
    run = trainer(callbacks=[Writer(tmp_path)], devices=2, strategy="ddp_fork")
    run.predict(Numbering(), PaddedDataModule(pred_dataset=graphs(11), batch_size=4), return_predictions=False)
    assert sorted(torch.load(tmp_path / "0") + torch.load(tmp_path / "1")) == list(range(11))


def test_one_large_graph_gives_node_ids_or_the_places_of_links():
    class Ids(padlight.MaskedStepMixin, L.LightningModule):
        def forward(self, batch):
            return batch.input_id if "edge_label_index" in batch else batch.n_id

    ring = Data(x=torch.ones(20, 1), edge_index=torch.stack([torch.arange(20), torch.arange(20).roll(1)]))
    nodes, links, options = [7, 3, 19, 0, 12], torch.tensor([[0, 5, 9], [4, 1, 15]]), {"batch_size": 2}
    for data, expected in (
        (padlight.PaddedNodeDataModule(ring, input_pred_nodes=nodes, num_neighbors=[2], **options), nodes),
        (padlight.PaddedLinkDataModule(ring, input_pred_edges=links, num_neighbors=[2], **options), [0, 1, 2]),
    ):
        writer = Writer()
        trainer(callbacks=[writer]).predict(Ids(), data)
        assert writer.indices == [expected]
