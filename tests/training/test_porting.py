"""The port in docs/tutorial.md, against its stock module in stock Lightning."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch_geometric.loader import DataLoader

import padlight

from example_table import History
from support import EMULATOR_IF_SLOW, close, graphs, trainer

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
BEFORE, AFTER = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), flags=re.DOTALL)[:2]
COMPILED = pytest.param(
    "compiled", marks=[pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")]
)


def build(name, before=BEFORE):
    names = {"__name__": __name__}
    exec(before + AFTER, names)
    torch.manual_seed(0)
    return names[name](features=4, classes=3).double()


def labelled(count, seed):
    return [part.update({"y": part.node_class[:1]}) for part in graphs(count, seed)]


class Watch(L.Callback):
    """Keeps the graphs of each training step."""

    def __init__(self):
        self.epochs = {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.epochs.setdefault(trainer.current_epoch, []).append(batch.number.tolist())


def fit(module, runtime, **options):
    history, watch = History(), Watch()
    run = trainer(runtime, logger=history, log_every_n_steps=1, callbacks=[watch], reload_dataloaders_every_n_epochs=1)
    run.fit(module, **options)
    return history.rows, watch


@pytest.mark.parametrize("runtime", [*EMULATOR_IF_SLOW, COMPILED])
def test_the_port_has_the_weights_and_logs_of_the_stock_run(runtime):
    stock, ported, train, val = build("Classifier"), build("Ported"), labelled(30, 0), labelled(19, 1)
    found, ours = fit(ported, runtime, datamodule=padlight.PaddedDataModule(train, val, batch_size=8))
    stock.train_dataloader = lambda: DataLoader(train, batch_sampler=ours.epochs[stock.current_epoch])
    stock.val_dataloader = lambda: DataLoader(val, batch_size=5)
    expected, _ = fit(stock, "eager")
    close(ported.state_dict(), stock.state_dict())
    close(found, expected)
    names = {name for row in found for name in row}
    assert names >= {"train_loss_step", "train_loss_epoch", "train_acc_step", "val_loss", "val_acc", "val_auroc"}


def test_a_step_without_labels_does_not_log_the_metric_of_the_step_before():
    only_first = "self.update_metric(self.train_acc, logits, batch.y, mask=batch.number == 0, on_step=True)"
    data = padlight.PaddedDataModule(labelled(30, 0), batch_size=8)
    rows, _ = fit(
        build("Ported", BEFORE.replace("self.train_acc(logits, batch.y)", only_first)), "eager", datamodule=data
    )
    assert sum("train_acc_step" in row for row in rows) == 2  # Once in each epoch.
