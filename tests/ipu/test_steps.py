"""Conformance: what goes into a step, what comes out, and what is logged on the way."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Batch

from padlight import PaddedDataModule, Target, TraceError, compat, unpad

from ipu_support import KINDS, Annotator, Calls, Ipu, Plain, assert_annotated, in_dtype, slow_on
from support import Module, close, graphs, trainer


class RoundTrip(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.returned = Annotator(), []

    def training_step(self, batch):
        result = self.net(batch)
        return {"loss": result.loss, "batch": result}

    def predict_step(self, batch):
        return self.net(batch)

    def on_train_batch_end(self, outputs, *args):
        self.returned.append(outputs["batch"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def assert_round_trip(run, kind):
    inputs, module = [KINDS[kind](seed) for seed in range(3)], RoundTrip()
    loader = DataLoader(inputs, batch_size=None, collate_fn=copy.deepcopy)
    run.fit(module, loader)
    for results in (module.returned, run.predict(module, loader)):
        assert len(results) == 3
        for result, given in zip(results, inputs):
            assert_annotated(result, given, module.net)


@pytest.mark.parametrize("kind", KINDS)
def test_pyg_objects_come_back_whole(ipu, kind):
    assert_round_trip(ipu.trainer(max_epochs=1), kind)


@pytest.mark.parametrize("runtime", ["eager", "static"])
@pytest.mark.parametrize("kind", KINDS)
def test_pyg_objects_come_back_whole_off_the_ipu_too(runtime, kind):
    assert_round_trip(trainer(runtime, max_epochs=1), kind)


@slow_on("double")
def test_a_padded_batch_with_an_index_mask_trains_and_comes_back(ipu):
    class Returning(Module):
        def validation_step(self, batch):
            batch.out = self(batch)["node_class"]
            return {"batch": batch}

    def loss(output, batch):
        chosen = torch.cat([train[n].train_mask + start for n, start in zip(batch.number.tolist(), batch.ptr)])
        return F.cross_entropy(output["node_class"][chosen], batch.node_class[chosen])

    train, calls, returned = ipu.graphs(20), Calls(), []
    for part in train:
        part.train_mask = torch.arange(0, part.num_nodes, 3)
    module = ipu.module(targets=Target("node_class", "node", F.cross_entropy, mask="train_mask"), kind=Returning)
    stock = copy.deepcopy(module.net)
    keep = LambdaCallback(on_validation_batch_end=lambda *args: returned.extend(unpad(args[2]["batch"])))
    run = ipu.trainer(devices=2, max_epochs=1, callbacks=[calls, keep])
    run.fit(module, PaddedDataModule(train, train, batch_size=4))
    ipu.assert_stock_agrees(calls, module, stock, train, loss)
    assert len(returned) == 20
    for found, given in zip(returned, train):
        assert found.name == given.name and torch.equal(found.train_mask, given.train_mask)
        ipu.close(found.out, stock(Batch.from_data_list([given]))["node_class"].detach())


def test_computed_outputs_have_32_bits_and_passed_ones_stay_intact(ipu):
    class Typed(Module):
        def predict_step(self, batch):
            scores = self(batch)["node_class"]
            return {"class": scores.argmax(1), "wide": scores.double(), "id": batch.big}

    data = in_dtype(graphs(6), torch.float32)
    for part in data:
        part.big = torch.tensor([2**40 + part.number])
    (result,) = ipu.trainer().predict(Typed(Plain(), dtype=torch.float32), PaddedDataModule(pred_dataset=data))
    assert (result["class"].dtype, result["wide"].dtype) == (torch.int32, torch.float32)
    assert result["id"].tolist() == [2**40 + number for number in range(6)]


class Logging(Module):
    def __init__(self, *args):
        super().__init__(*args)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch):
        output = self(batch)
        # One of torch's losses that is no part of the objective, which PopTorch would take for a second one.
        errors = self.masker.graph_masker(F.l1_loss(output["y"], batch.y, reduction="none"))
        self.log("mae", errors.sum() / batch.graph_mask.sum(), on_step=False, on_epoch=True)
        self.update_metric(self.accuracy, output["node_class"].argmax(1), batch.node_class, level="node")
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return self.masked_loss(batch, output)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


@slow_on("double")
def test_logs_and_metrics_inside_a_step_cover_each_real_graph_once(ipu):
    train, module = ipu.graphs(26), ipu.module(kind=Logging)
    run = ipu.trainer({"device_iterations": 2}, devices=2)
    run.fit(module, PaddedDataModule(train, batch_size=4))
    whole = Batch.from_data_list(train)
    output = module(whole)
    assert module.accuracy.device == torch.device("cpu")
    # Lightning sums logged values in float32.
    close(run.callback_metrics["mae"].item(), F.l1_loss(output["y"], whole.y).item(), 1e-5)
    close(run.callback_metrics["accuracy"], (output["node_class"].argmax(1) == whole.node_class).float().mean(), 1e-6)


@slow_on("emulator")
def test_dropout_differs_between_calls_and_follows_the_seed(ipu):
    class Dropping(Module):
        check = "off"

        def training_step(self, batch):
            kept = F.dropout(torch.ones(2000, device=self.device), 0.25) > 0
            noise = torch.rand(2000, device="cpu") < 0.75
            return {"loss": self.masked_loss(batch, self(batch)), "kept": torch.stack([kept, noise])}

    def masks():
        torch.manual_seed(1)
        kept = []
        keep = LambdaCallback(on_train_batch_end=lambda *args: kept.append(args[2]["kept"]))
        ipu.trainer(callbacks=[keep]).fit(ipu.module(kind=Dropping), PaddedDataModule(ipu.graphs(12), batch_size=4))
        return torch.cat(kept)

    first = masks()
    assert len(first.unique(dim=0)) == 12 and first.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert torch.equal(first, masks())


class Faint(nn.Module):
    """Its gradients are about 1e-8, which half precision rounds to zero."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        assert batch.x.dtype == self.weight.dtype
        return {"y": 1e-4 * (1e-4 * self.weight).expand(batch.num_graphs, 1)}


class FaintModule(Module):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e7)


def skip_without_half(ipu):
    if ipu.name != "poptorch" and not compat.HAS_HALF_ON_CPU:
        pytest.skip("this torch has no half precision on the CPU")


@slow_on("double")
def test_half_precision_stays_near_float32(ipu):
    skip_without_half(ipu)
    train, module = in_dtype(graphs(40), torch.float32), Module(Plain(), dtype=torch.float32)
    exact, runs = copy.deepcopy(module), (ipu.trainer(precision="16-true"), trainer())
    for run, each in zip(runs, (module, exact)):
        run.fit(each, PaddedDataModule(train, train, batch_size=10))
    assert module.net.head.weight.dtype == torch.float16 and train[0].x.dtype == torch.float32
    close({key: value.float() for key, value in module.state_dict().items()}, dict(exact.state_dict()), 1e-2)
    close(*(run.callback_metrics["val_mae"].item() for run in runs), 1e-2)


@pytest.mark.parametrize("scaling, learns", [(1.0, False), (4096.0, True)])
def test_loss_scaling_rescues_small_gradients(emulator, scaling, learns):
    skip_without_half(emulator)
    train, module = in_dtype(graphs(8), torch.float32), FaintModule(Faint(), dtype=torch.float32)
    for part in train:
        part.y.fill_(0.5)
    emulator.trainer({"loss_scaling": scaling}, precision="16-true", max_steps=1).fit(module, PaddedDataModule(train))
    assert module.net.weight.item() == pytest.approx(0.1 if learns else 0, abs=1e-3)


def test_values_beyond_half_precision_are_refused():
    ipu = Ipu("emulator")
    skip_without_half(ipu)
    train = in_dtype(graphs(8), torch.float32)
    with pytest.raises(FloatingPointError, match=r"Lower IPUStrategy\(loss_scaling"):
        ipu.trainer({"loss_scaling": 1e9}, precision="16-true").fit(ipu.module(), PaddedDataModule(train))
    train[3].y.fill_(1e5)
    with pytest.raises(TraceError, match=r"batch\.y holds 100000\.0.*float16"):
        ipu.trainer(precision="16-true").fit(ipu.module(), PaddedDataModule(train))


def test_a_cast_to_float32_in_half_precision_is_named(emulator):
    class Casting(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.y.float())

    skip_without_half(emulator)
    with pytest.raises(TraceError, match=r"(?s)batch\.y\.float\(\).*to\(self\.dtype\)"):
        emulator.trainer(precision="16-true").fit(Module(Casting(1, 1)), PaddedDataModule(graphs(8)))


@pytest.mark.slow
def test_a_half_precision_fit_resumes_exactly(emulator, tmp_path):
    class WithAdam(Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    def fit(epochs, **options):
        torch.manual_seed(0)
        module, run = WithAdam(Plain()), emulator.trainer(precision="16-true", max_epochs=epochs)
        run.fit(module, PaddedDataModule(graphs(20), batch_size=5), **options)
        run.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    skip_without_half(emulator)
    fit(1)
    close(fit(2, ckpt_path=tmp_path / "1.ckpt"), fit(2), tolerance=0)
