"""The mixins, datamodules, strategies and the accelerator give the same results under either package of Lightning."""

import pickle

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN

import padlight

from support import Net, close, graphs, sgd

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
RUNTIMES = {
    "eager": lambda: {"accelerator": "cpu"},
    "static": lambda: {"accelerator": "cpu", "strategy": padlight.StaticStrategy(compile=False)},
    "emulator": lambda: {"accelerator": "ipu", "strategy": padlight.IPUStrategy(runtime="emulator")},
}


class Steps:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.error = Net().double(), torchmetrics.MeanAbsoluteError()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch.x = 2 * batch.x
        return batch

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch)["y"], batch.y)

    def validation_step(self, batch):
        self.error(self.net(batch)["y"], batch.y)
        self.log("error", self.error, batch_size=batch.num_graphs)

    def configure_optimizers(self):
        return sgd(self.parameters())


class New(padlight.MaskedStepMixin, Steps, L.LightningModule):
    pass


class Old(padlight.MaskedStepMixin, Steps, pl.LightningModule):
    pass


class Installed(Steps, pl.LightningModule):
    pass


def fit(package, module, data, runtime, **options):
    run = package.Trainer(**{"max_epochs": 1, "devices": 1, **QUIET, **RUNTIMES[runtime](), **options})
    run.fit(module, *data)
    return module.state_dict(), run.callback_metrics


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_one_datamodule_serves_both(runtime):
    data = padlight.PaddedDataModule(graphs(20), graphs(7, 1), batch_size=6)
    found = fit(pl, Old(), [data], runtime, accumulate_grad_batches=2)
    assert type(data) is padlight.PaddedDataModule
    close(found, fit(L, New(), [data], "eager", accumulate_grad_batches=2), 1e-6)


@pytest.mark.slow
def test_a_module_needs_no_mixin_on_its_own_loader():
    loaders = [DataLoader(graphs(count), batch_size=6) for count in (20, 7)]
    close(*(fit(pl, Installed(), loaders, runtime) for runtime in ("static", "eager")), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_a_fit_resumes_under_the_other_package(runtime, tmp_path):
    data = [padlight.PaddedDataModule(graphs(20), batch_size=6)]
    first = pl.Trainer(max_steps=2, **QUIET, **RUNTIMES[runtime]())
    first.fit(Old(), *data)
    first.save_checkpoint(tmp_path / "half.ckpt")
    for package, module in ((pl, Old()), (L, New())):
        package.Trainer(max_epochs=1, **QUIET, **RUNTIMES[runtime]()).fit(
            module, *data, ckpt_path=tmp_path / "half.ckpt"
        )
        close(module.state_dict(), fit(L, New(), data, "eager")[0])


def test_a_ready_task_runs_under_the_old_package():
    task = padlight.GraphTask(GCN(4, 4, 1, 1), padlight.Target("y", "graph", nn.MSELoss()), pool="sum").double()
    data = padlight.PaddedDataModule(test_dataset=graphs(9), batch_size=4)
    close(*(each.Trainer(accelerator="cpu", **QUIET).test(task, data, verbose=False) for each in (pl, L)))


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"accelerator": "ipu"}, padlight.IPUStrategy),
        ({"accelerator": padlight.IPUAccelerator}, padlight.IPUStrategy),
        ({"accelerator": "cpu", "strategy": "static"}, padlight.StaticStrategy),
    ],
)
def test_names_and_objects_choose_the_strategy_which_can_be_sent_to_a_process(options, kind):
    options = {key: value() if callable(value) else value for key, value in options.items()}
    strategy = pl.Trainer(**QUIET, **options).strategy
    assert isinstance(strategy, kind) and pl.strategies.Strategy in type(strategy).__mro__
    assert type(pickle.loads(pickle.dumps(strategy))) is type(strategy)


def test_the_old_packages_callbacks_are_refused_as_the_new_ones():
    data = [padlight.PaddedDataModule(graphs(20), batch_size=6)]
    with pytest.raises(NotImplementedError, match="ModelPruning"):
        fit(pl, Old(), data, "static", callbacks=pl.callbacks.ModelPruning("l1_unstructured"))
