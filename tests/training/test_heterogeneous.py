import copy

import pytest
import torch
import torchmetrics
from hetero_support import CONVS, WRITES, Net, graphs
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch

import padlight
from padlight import PaddedDataModule, Target

from support import RUNTIMES, Module, Steps, assert_stock_agrees, close, trainer


def targets():
    accuracy = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}
    return {
        "graph": Target("y", "graph", nn.MSELoss()),
        "paper": Target("y", "node", nn.CrossEntropyLoss(), accuracy, mask="train_mask", store="paper"),
        "writes": Target("y", "edge", nn.L1Loss(), store=WRITES, weight=0.5),
    }


def stock_loss(output, batch):
    chosen = batch["paper"].train_mask
    papers = F.cross_entropy(output["paper"][chosen], batch["paper"].y[chosen])
    return F.mse_loss(output["y"], batch.y) + papers + 0.5 * F.l1_loss(output[WRITES], batch[WRITES].y)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("conv", CONVS)
def test_training_equals_stock_step_by_step(conv, runtime):
    module, steps = Module(Net(conv), targets()), Steps()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[steps], max_epochs=1).fit(module, PaddedDataModule(graphs(15), batch_size=5))
    assert sorted(number for step in steps.steps for number in step[0]) == list(range(15))
    assert_stock_agrees(steps.steps, stock, graphs(15, complete=True), stock_loss)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_metrics_and_predictions_equal_stock(runtime):
    module, data = Module(Net(), targets()), PaddedDataModule(None, graphs(7), None, graphs(7), batch_size=3)
    whole = Batch.from_data_list(graphs(7, complete=True))
    expected = copy.deepcopy(module.net).eval()(whole)
    (logged,) = trainer(runtime).validate(module, data, verbose=False)
    right = (expected["paper"].argmax(1) == whole["paper"].y)[whole["paper"].train_mask]
    close(module.metric_results["val_loss"], stock_loss(expected, whole))
    assert logged["val_paper_accuracy"] == pytest.approx(right.double().mean().item())
    found = padlight.collect(trainer(runtime).predict(module, data))
    close(found.output, expected)
    owners = whole["paper"].batch
    close(found.index, {"y": torch.arange(7), "paper": owners, WRITES: owners[whole[WRITES].edge_index[1]]})
