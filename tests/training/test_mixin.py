import copy
import dataclasses
import subprocess
import sys

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_add_pool

import padlight
from padlight import Budget, GraphTask, NoMasker, PaddedDataModule, PaddingMasker, Target, collect, create_dataloader

from support import (
    EMULATOR_IF_SLOW,
    RUNTIMES,
    Module,
    Net,
    Steps,
    assert_stock_agrees,
    close,
    graphs,
    sequential,
    sgd,
    trainer,
)


class Existing(L.LightningModule):
    """Hand-written steps, with no forward and no targets."""

    def __init__(self):
        super().__init__()
        self.net, self.mae = Net().double(), torchmetrics.MeanAbsoluteError().set_dtype(torch.float64)

    def loss(self, batch):
        output, labels = self.masker.graph_masker((self.net(batch)["y"], batch.y))
        return output, F.mse_loss(output, labels, reduction="sum") / batch.graph_mask.sum()

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch)[1], "position": batch_idx}

    def validation_step(self, batch):
        output, loss = self.loss(batch)
        self.update_metric(self.mae, output, batch.y, level="graph")
        self.log("default", loss)
        self.log_dict({"by_graphs": loss, "mae": self.mae}, batch_size=batch.num_graphs)
        self.log("by_nodes", self.masker.node_masker(batch.x).sum() / batch.node_mask.sum(), batch_size=len(batch.x))

    def predict_step(self, batch, batch_idx):
        return {"y": self.net(batch)["y"], "name": batch.name}

    def configure_optimizers(self):
        return sgd(self.parameters())


class Ported(padlight.MaskedStepMixin, Existing):
    pass


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_hand_written_steps_are_exact_and_weighted_by_real_counts(runtime):
    train, held_out = graphs(30), graphs(19, seed=1)
    module, steps, data = Ported(), Steps(), PaddedDataModule(train, held_out, None, held_out, batch_size=8)
    stock = copy.deepcopy(module.net)
    positions = []
    position = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *args: positions.append(args[2]["position"])
    )
    run = trainer(runtime, callbacks=[steps, position])
    run.fit(module, data)

    assert_stock_agrees(steps.steps, stock, train)
    assert positions == [0, 1, 2, 3] * 2
    whole = Batch.from_data_list(held_out)
    output = stock.eval()(whole)["y"].detach()
    loss = F.mse_loss(output, whole.y)
    expected = {
        "default": loss,
        "by_graphs": loss,
        "mae": F.l1_loss(output, whole.y),
        "by_nodes": whole.x.sum(1).mean(),
    }
    close(run.callback_metrics, expected)
    predictions = collect(run.predict(module, data)).output
    close(predictions["y"], output)
    assert predictions["name"] == whole.name


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW)
def test_overriding_hooks_and_steps_loses_nothing(runtime):
    class Overriding(Module):
        def setup(self, stage):
            self.seen = []

        def configure_callbacks(self):
            return []

        def on_validation_epoch_end(self):
            self.seen.append(self.trainer.callback_metrics["val_mae"])

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.masked_loss(batch, self(batch))

    module = Overriding()
    run = trainer(runtime, num_sanity_val_steps=0, log_every_n_steps=2)
    run.fit(module, PaddedDataModule(graphs(30), graphs(9), batch_size=8))
    assert len(module.seen) == 2 and module.seen[0] != module.seen[1] == run.callback_metrics["val_mae"]
    assert set(run.callback_metrics) == {"train_loss", "train_loss_step", "train_mae", "val_loss", "val_mae"}


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW)
def test_forward_may_return_the_data_and_lazy_layers_work(runtime):
    class Annotating(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = GCNConv(-1, 5), nn.LazyBatchNorm1d(), nn.LazyLinear(1)

        def forward(self, batch):
            batch.out = self.head(global_add_pool(self.norm(self.conv(batch.x, batch.edge_index)), batch.batch))
            return batch

    data = graphs(20)
    module = Module(Annotating(), Target("y", "graph", F.mse_loss, output="out"))
    run, loaders = trainer(runtime), PaddedDataModule(data, data, None, data, batch_size=5)
    run.fit(module, loaders)
    assert module.net.norm.num_batches_tracked == 8
    close(collect(run.predict(module, loaders)).output, {"out": module.eval()(Batch.from_data_list(data)).out.detach()})


@pytest.mark.parametrize("runtime", ["static", "emulator"])
def test_lazy_layers_may_get_their_weights_from_a_checkpoint(runtime):
    def build():
        layers = [(GCNConv(-1, 5), "x, edge_index -> x"), nn.LazyBatchNorm1d(), nn.LazyLinear(1)]
        return GraphTask(sequential("x, edge_index", layers), Target("y", "graph", F.mse_loss), pool="sum").double()

    data, trained, loaded = graphs(10), build(), build()
    loaders = PaddedDataModule(data, pred_dataset=data, batch_size=5)
    trainer(max_epochs=1).fit(trained, loaders)
    loaded.load_state_dict(trained.state_dict())
    close(*(collect(trainer(*each[1:]).predict(each[0], loaders)).output for each in [(loaded, runtime), (trained,)]))


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW)
def test_several_loaders_keep_their_own_values(runtime):
    module, parts = Module().eval(), [graphs(9), graphs(14, seed=1)]
    run = trainer(runtime)
    run.validate(module, [create_dataloader(part, batch_size=4) for part in parts], verbose=False)
    for index, part in enumerate(parts):
        whole = Batch.from_data_list(part)
        close(run.callback_metrics[f"val_mae/dataloader_idx_{index}"], F.l1_loss(module(whole)["y"], whole.y).detach())


def test_the_same_module_runs_on_a_stock_loader():
    data, module = graphs(20), Module().eval()
    whole = Batch.from_data_list(data)
    (logged,) = trainer().test(module, DataLoader(data, batch_size=7), verbose=False)
    close(logged["test_loss"], F.mse_loss(module(whole)["y"], whole.y).item())
    assert isinstance(module.masker, NoMasker)


def test_the_masker_comes_from_the_datamodule_unless_assigned():
    theirs, own, module = PaddingMasker(), PaddingMasker(), Module()
    trainer().test(module, PaddedDataModule(test_dataset=graphs(9), masker=theirs), verbose=False)
    assert module.masker is theirs
    module.masker = own
    assert module.masker is own


def test_a_module_without_the_mixin_is_refused_unless_it_masks_for_itself():
    class Plain(L.LightningModule):
        def test_step(self, batch):
            self.log("graphs", batch.graph_mask.sum().float(), reduce_fx="sum")

    with pytest.raises(TypeError, match=r"Plain would train and score on padding.*require_mixin=False"):
        trainer().test(Plain(), PaddedDataModule(test_dataset=graphs(9)))
    data = PaddedDataModule(test_dataset=graphs(9), batch_size=4, require_mixin=False)
    assert trainer("static").test(Plain(), data, verbose=False) == [{"graphs": 9}]


def test_the_wrong_order_of_bases_is_refused():
    with pytest.raises(TypeError, match="List MaskedStepMixin first"):
        type("Backwards", (L.LightningModule, padlight.MaskedStepMixin), {})


def test_the_targets_of_a_later_base_are_not_hidden():
    class Base(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net().double()

        def forward(self, batch):
            return self.net(batch)

        def configure_targets(self):
            return Target("y", "graph", nn.MSELoss())

    data, module = graphs(9), type("Later", (padlight.MaskedStepMixin, Base), {})().eval()
    whole = Batch.from_data_list(data)
    (logged,) = trainer().test(module, PaddedDataModule(test_dataset=data, batch_size=4), verbose=False)
    close(logged["test_loss"], F.mse_loss(module(whole)["y"], whole.y).item())


def test_padded_batches_inside_an_unknown_container_are_refused():
    @dataclasses.dataclass
    class Held:
        batch: object

    with pytest.raises(TypeError, match="inside a Held"):
        trainer().fit(Module(), map(Held, create_dataloader(graphs(9))))


def test_a_split_is_seeded_disjoint_and_complete():
    def parts(**options):
        data = PaddedDataModule(dataset=graphs(50), batch_size=8, **options)
        loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
        return [sorted(n for batch in loader for n in batch.number[batch.graph_mask].tolist()) for loader in loaders]

    train, val, test = parts(seed=1)
    assert (len(train), len(val), len(test)) == (40, 5, 5) and sorted(train + val + test) == list(range(50))
    assert parts(seed=1) == [train, val, test] != parts(seed=2)
    with pytest.raises(ValueError, match="adding up to 1"):
        parts(split=(80, 10, 10))
    with pytest.raises(ValueError, match="needs test_dataset"):
        parts(split=(0.8, 0.2))


def test_prediction_needs_no_labels_and_comes_in_input_order():
    unlabelled = graphs(20, seed=2)
    for part in unlabelled:
        del part.y
    module = Module().eval()
    expected = module(Batch.from_data_list(unlabelled))["y"].detach()
    data = PaddedDataModule(graphs(20), pred_dataset=unlabelled, budget=Budget(40, 90, 7))
    for loader in (data, create_dataloader(unlabelled, batch_size=6, shuffle=True)):
        predictions = collect(trainer().predict(module, loader))
        close(predictions.output["y"], expected)
        assert predictions.index["y"].tolist() == list(range(20))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_run_resumed_after_an_epoch_equals_the_unbroken_one(runtime, tmp_path):
    whole = Module()
    first, second = copy.deepcopy(whole), Module()
    trainer(runtime, max_epochs=3).fit(whole, PaddedDataModule(graphs(30), batch_size=8))
    run = trainer(runtime, max_epochs=1)
    run.fit(first, PaddedDataModule(graphs(30), batch_size=8))
    run.save_checkpoint(tmp_path / "1.ckpt")
    trainer(runtime, max_epochs=3).fit(
        second, PaddedDataModule(graphs(30), batch_size=8), ckpt_path=tmp_path / "1.ckpt"
    )
    close(second.state_dict(), whole.state_dict())


def test_a_checkpoint_loads_without_padlight(tmp_path):
    run = trainer("static", max_epochs=1)
    run.fit(Module(), PaddedDataModule(graphs(20), batch_size=5))
    run.save_checkpoint(tmp_path / "a.ckpt")
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=True); assert 'padlight' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.ckpt"], check=True)


@pytest.mark.parametrize("runtime", ["eager", "static", pytest.param("emulator", marks=pytest.mark.slow)])
@pytest.mark.parametrize("views", [0, 1, 2])
def test_train_loss_has_what_training_loss_adds(runtime, views):
    class Penalised(Module):
        def training_loss(self, batch):
            penalty = self.net.node_head.weight.square().sum()
            return sum((Module.training_loss(self, batch) for _ in range(views)), penalty)

    seen = []
    note = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda run, module, outputs, batch, index: seen.append((outputs["loss"], batch.num_graphs))
    )
    run = trainer(runtime, max_epochs=1, callbacks=[note])
    run.fit(Penalised(), PaddedDataModule(graphs(10), batch_size=4))
    close(run.lightning_module.metric_results["train_loss"], sum(loss * count for loss, count in seen) / 10)
