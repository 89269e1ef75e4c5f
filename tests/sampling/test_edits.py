"""A graph that is edited is served as it now is."""

import copy
import pickle

import lightning as L
import pytest
import torch
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.loader import DataLoader

import padlight
from padlight import PaddedLinkDataModule, PaddedNodeDataModule
from padlight.batching.schema.digest import same_digest

from sampling_support import (
    Batches,
    Encoder,
    assert_stock_trains_alike,
    combinations,
    large_graph,
    node_module,
    slow,
    subgraph_of,
)
from support import close, trainer

ALL = {"num_neighbors": [-1, -1], "batch_size": 60}


def fewer_edges(data):
    data.edge_index, data.edge_attr = data.edge_index[:, ::2], data.edge_attr[::2]


def more_edges(data):
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    data.edge_attr = data.edge_attr.repeat(2, 1)


EDITS = {
    "features": lambda data: data.x.neg_(),
    "through numpy": lambda data: data.x.numpy().sort(0),
    "new features": lambda data: data.update({"x": data.x + 1}),
    "new field": lambda data: data.update({"pos": data.x + 1}),
    "edges": lambda data: data.edge_index.copy_(data.edge_index.flip(0)),
    "fewer edges": fewer_edges,
    "split": lambda data: data.train_mask[:8].fill_(False),
}


@pytest.mark.parametrize("loader", ["neighbor", "full"])
def test_a_loader_that_is_kept_follows_edits(loader):
    data = large_graph()
    options = {"loader": loader, "num_neighbors": [2], "batch_size": 60}
    served = PaddedNodeDataModule([data], **options).train_dataloader()
    list(served)
    for epoch, edit in enumerate(EDITS.values(), 1):
        edit(data)
        fresh = PaddedNodeDataModule(data.clone(), **options).train_dataloader()
        fresh.sampler.set_epoch(epoch)
        close([batch.to_dict() for batch in served], [batch.to_dict() for batch in fresh])


def test_a_graph_that_is_not_edited_is_indexed_once():
    module = PaddedNodeDataModule(large_graph(), list(range(0, 120, 4)), **ALL)
    loader = module.val_dataloader()
    module.data.x += 1
    assert module.val_dataloader() is loader


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copied_datamodule_follows_its_own_dataset(duplicate):
    dataset = InMemoryDataset()
    dataset.data = large_graph()
    module = PaddedNodeDataModule(dataset, loader="full")
    module.setup()
    module = duplicate(module)
    module.data.transform = lambda data: data.update({"x": torch.zeros_like(data.x)})
    (batch,) = module.train_dataloader()
    assert not batch.x.any()


def test_a_large_tensor_is_followed_when_two_of_its_entries_swap():
    data = large_graph()
    data.x = torch.arange(data.num_nodes * 200.0).view(-1, 200)
    module = PaddedNodeDataModule(data, loader="full")
    module.setup()
    data.x.numpy()[[3, 70], 5] = data.x.numpy()[[70, 3], 5]
    (batch,) = module.train_dataloader()
    assert torch.equal(batch.x[batch.node_mask], data.x)


def test_edited_seeds_and_labels_are_followed():
    pairs, labels = torch.tensor([[0, 1], [2, 3]]), torch.zeros(2)
    module = PaddedLinkDataModule(large_graph(), pairs, labels, loader="full")
    module.setup()
    pairs += 1
    labels += 1
    (batch,) = module.train_dataloader()
    assert torch.equal(batch.edge_label_index[:, batch.link_mask].sort()[0], pairs) and batch.edge_label[:2].all()


@pytest.mark.parametrize("loader", [slow("neighbor"), "full"])
def test_a_later_stage_sees_an_edit(loader):
    data, module, run = large_graph(), node_module(Encoder(norm=False)), trainer()
    served = PaddedNodeDataModule(data, loader=loader, **ALL)
    run.predict(module, served)
    data.x.neg_(), more_edges(data)
    close(padlight.collect(run.predict(module, served)).output, module.net(data).detach())


class Editing(L.Callback):
    def __init__(self, edit):
        self.edit = edit

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            self.edit(trainer.datamodule.data)


@pytest.mark.parametrize(
    "runtime, loader", combinations(["eager", "static"], ["neighbor", "full"], quick=[("eager", "full")])
)
def test_a_later_epoch_sees_an_edit(runtime, loader):
    data, module, batches = large_graph(), node_module(), Batches()
    run = trainer(runtime, callbacks=[batches, Editing(more_edges)])
    run.fit(module, PaddedNodeDataModule(data, loader=loader, **ALL))
    (last,) = batches.calls[-1]
    assert last.e_id[last.edge_mask].max() >= 400
    assert torch.equal(last.edge_index[:, last.edge_mask], subgraph_of(data, last).edge_index)
    expected = torch.nn.functional.cross_entropy(module.net.eval()(data)[data.val_mask], data.y[data.val_mask])
    close(module.metric_results["val_loss"], expected.detach())


class Doubling(Encoder):
    def forward(self, batch):
        batch.x.mul_(2)
        batch.x[batch.val_mask] = 0
        return super().forward(batch)


@pytest.mark.parametrize("runtime", ["eager", slow("static"), slow("emulator")])
def test_a_steps_edit_of_the_whole_graph_reaches_no_other_step(runtime):
    data, module = large_graph(), node_module(Doubling(norm=False))
    stock, loader = copy.deepcopy(module.net), DataLoader([large_graph()])
    trainer(runtime).fit(module, PaddedNodeDataModule(data, loader="full"))

    def losses(net, batch):
        return torch.nn.functional.cross_entropy(net(batch), batch.y, reduction="none")[batch.train_mask]

    assert_stock_trains_alike(module.net, stock, [list(loader), list(loader)], losses)
    assert torch.equal(data.x, large_graph().x)


def test_an_edit_that_changes_the_number_of_steps_needs_a_new_loader():
    def fit(**options):
        run = trainer(
            callbacks=[Editing(lambda data: data.train_mask[60:].fill_(False))], limit_val_batches=0, **options
        )
        run.fit(node_module(), PaddedNodeDataModule(large_graph(), num_neighbors=[1], batch_size=30))
        return run.global_step

    with pytest.raises(RuntimeError, match="reload_dataloaders_every_n_epochs=1"):
        fit()
    assert fit(reload_dataloaders_every_n_epochs=1) == 3


def test_the_digest_covers_every_row_and_begins_with_the_one_of_earlier_releases(monkeypatch):
    monkeypatch.setattr("padlight.batching.schema.digest._MOST_ENTRIES", 100)
    data = Data(x=torch.arange(400.0).view(100, 4), edge_index=torch.arange(200).view(2, 100) % 97)
    loader = PaddedNodeDataModule(data, num_neighbors=[2]).train_dataloader()
    before = loader.digest()
    data.x.numpy()[1, 0] = -1
    assert not same_digest(before, loader.digest()) and same_digest("07090bebf0f55908", before)


def test_a_transform_that_works_in_place_applies_once_and_leaves_the_dataset_alone():
    dataset, expected = InMemoryDataset(transform=lambda data: data.update({"x": data.x.sub_(1)})), large_graph().x
    dataset.data = large_graph()
    module = PaddedNodeDataModule(dataset, loader="full")
    for _ in range(2):
        (batch,) = module.train_dataloader()
        assert torch.equal(batch.x[batch.node_mask], expected - 1) and torch.equal(dataset._data.x, expected)
        dataset._data.train_mask[:4] = False
