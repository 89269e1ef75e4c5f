"""Energies and forces through real Trainers, against stock, unpadded, eager PyG in float64."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_add_pool

import padlight
from padlight import Budget, GraphTask, PaddedDataModule, Target, collect

from ipu_support import Calls, Ipu
from support import Module, Steps, assert_stock_agrees, close, graphs, trainer

COMPILED = pytest.param(
    "compiled", marks=[pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")]
)


def molecules(count):
    data = graphs(count)
    for part in data:
        part.pos, part.force = torch.randn(2, part.num_nodes, 3, dtype=torch.float64)
    return data


class Potential(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(1, 4), nn.SiLU())
        self.head = nn.Sequential(nn.Linear(4, 5), norm or nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, batch):
        row, col = batch.edge_index
        squared = (batch.pos[row] - batch.pos[col]).square().sum(1, keepdim=True)
        h = batch.x.index_add(0, col, batch.x[row] * self.filter((squared + 0.1).sqrt()))
        energy = global_add_pool(self.head(h), batch.batch)
        return {"y": energy, "force": -torch.autograd.grad(energy.sum(), batch.pos, create_graph=self.training)[0]}


class Stock(Potential):
    def forward(self, batch):
        batch.pos.requires_grad_()
        return super().forward(batch)


def stock_copy(net):
    twin = Stock(copy.deepcopy(net.head[1])).double()
    twin.load_state_dict(copy.deepcopy(net.state_dict()))
    return twin


def stock_loss(output, batch):
    return F.mse_loss(output["y"], batch.y) + 3 * F.mse_loss(output["force"], batch.force)


class Forces(Module):
    input_grads = ("pos",)

    def __init__(self, net=None):
        force = Target("force", "node", nn.MSELoss(), {"mae": torchmetrics.MeanAbsoluteError()}, weight=3.0)
        super().__init__(net or Potential(), {"energy": Target("y", "graph", nn.MSELoss()), "force": force})


@pytest.mark.parametrize("runtime", ["eager", "static", COMPILED, pytest.param("emulator", marks=pytest.mark.slow)])
def test_energies_and_forces_equal_stock_in_every_stage(runtime):
    data, module, steps = molecules(14), Forces(), Steps()
    stock = stock_copy(module.net)
    datamodule = PaddedDataModule(data, data, data, data, batch_size=5)
    runner = trainer(runtime, callbacks=[steps])
    runner.fit(module, datamodule)
    assert_stock_agrees(steps.steps, stock, data, stock_loss)

    batch = Batch.from_data_list(data)
    expected = stock.eval()(batch)
    logged = {**runner.callback_metrics, **runner.test(module, datamodule, verbose=False)[0]}
    for stage in ("val", "test"):
        close(float(logged[f"{stage}_loss"]), stock_loss(expected, batch).item())
        close(float(logged[f"{stage}_force_mae"]), F.l1_loss(expected["force"], batch.force).item())
    predicted = collect(runner.predict(module, datamodule)).output
    close(predicted, expected)
    assert not any(value.requires_grad for value in predicted.values())


@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_hand_written_steps_leak_no_graph_and_leave_the_batch_alone(runtime):
    class HandWritten(Forces):
        def __init__(self):
            super().__init__()
            self.mae = torchmetrics.MeanAbsoluteError().set_dtype(torch.float64)

        def on_test_start(self):
            self.mae.reset()
            self.unit = torch.ones((), dtype=torch.float64)

        def validation_step(self, batch, batch_idx):
            output = self(batch)
            self.update_metric(self.mae, output["force"], batch.force, level="node")
            self.log("mae", self.mae, on_step=False, on_epoch=True)
            return {"energy": output["y"] * self.unit, "batch": batch}

        def test_step(self, batch, batch_idx):
            return self.validation_step(batch, batch_idx)

        def on_test_batch_end(self, outputs, batch, batch_idx):
            seen.extend([outputs["energy"], outputs["batch"].pos, batch.pos])

    data, module, seen = molecules(9), HandWritten(), []
    (logged,) = trainer(runtime).test(module, PaddedDataModule(test_dataset=data, batch_size=4), verbose=False)
    batch = Batch.from_data_list(data)
    close(logged["mae"], F.l1_loss(stock_copy(module.net).eval()(batch)["force"], batch.force).item())
    assert seen and not any(tensor.requires_grad for tensor in seen)


def test_a_metric_that_keeps_its_inputs_keeps_no_graph():
    class Keeping(Forces):
        def test_step(self, batch, batch_idx):
            self.kept.update(self(batch)["y"])

    module = Keeping()
    module.kept = torchmetrics.CatMetric()
    trainer().test(module, DataLoader(molecules(6), batch_size=3), verbose=False)
    assert len(module.kept.value) == 2 and not any(part.requires_grad for part in module.kept.value)


def test_a_step_can_be_called_directly_in_inference_mode():
    data, module = molecules(4), Forces().eval()
    with torch.inference_mode():
        predicted = module.predict_step(padlight.pad(data, Budget(60, 120, 6)))
    close(predicted.output, stock_copy(module.net).eval()(Batch.from_data_list(data)))


def test_a_training_step_can_be_called_on_a_budget_with_equal_sizes():
    data, module = molecules(4), Forces()
    batch = Batch.from_data_list(data)
    expected = stock_loss(stock_copy(module.net)(batch), batch)
    close(module.training_step(padlight.pad(data, Budget(100, 100, 6))), expected)


def test_a_mean_that_only_forces_show_is_over_real_nodes():
    class Spreading(nn.Module):
        def forward(self, h):
            return h + (h - h.detach()).mean(0)

    data, module, steps = molecules(12), Forces(Potential(Spreading())), Steps()
    stock = stock_copy(module.net)
    trainer("static", callbacks=[steps]).fit(module, PaddedDataModule(data, batch_size=6))
    assert_stock_agrees(steps.steps, stock, data, stock_loss)


def test_graph_task_takes_input_grads():
    class Well(nn.Module):
        def forward(self, pos):
            return -torch.autograd.grad(pos.square().sum(), pos)[0]

    data = molecules(5)
    task = GraphTask(Well(), Target("force", "node", nn.MSELoss()), inputs=["pos"], input_grads=["pos"])
    predicted = trainer("static").predict(task, PaddedDataModule(pred_dataset=data, batch_size=2))
    close(collect(predicted).output, -2 * Batch.from_data_list(data).pos)


@pytest.mark.parametrize("runtime", ["eager", "static"])
@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (("position",), ValueError, r"'position', but the batch's floating-point fields are .*'pos'"),
        (("node_class",), TypeError, "'node_class', which is torch.int64"),
        ("pos", TypeError, r"Forces.input_grads is 'pos'. Give a tuple of field names, such as \('pos',\)"),
    ],
)
def test_bad_fields_are_named(runtime, names, error, message):
    module = Forces()
    module.input_grads = names
    with pytest.raises(error, match=message):
        trainer(runtime).fit(module, PaddedDataModule(molecules(6), batch_size=3))


def test_a_bare_string_is_refused_when_the_class_is_defined():
    with pytest.raises(TypeError, match="Give a tuple"):
        type("Bare", (padlight.MaskedStepMixin, L.LightningModule), {"input_grads": "pos"})


def test_forces_train_on_the_emulator_with_accumulation():
    data, module, calls = molecules(12), Forces(Potential(nn.LayerNorm(5))), Calls()
    stock = stock_copy(module.net)
    trainer("emulator", accumulate_grad_batches=2, callbacks=[calls]).fit(module, PaddedDataModule(data, batch_size=3))
    Ipu("emulator").assert_stock_agrees(calls, module, stock, data, stock_loss)
