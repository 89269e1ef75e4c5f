"""Each cell of the feature table: the result of stock Lightning on unpadded batches, or a refusal."""

import contextlib
import copy

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv, global_add_pool

import padlight

from cuda_double import OnRecordedGraphs
from feature_table import COLUMNS, FEATURES, LATER, PAGE, YES, page
from ipu_support import in_dtype
from support import close, graph, trainer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # A bias before BatchNorm has a gradient of pure rounding error, which Adam would magnify.
        self.conv, self.norm = GCNConv(4, 6, bias=False), nn.BatchNorm1d(6)
        self.head, self.unused = nn.Linear(6, 1), nn.Linear(1, 1)

    def forward(self, batch):
        return self.head(global_add_pool(self.norm(self.conv(batch.x, batch.edge_index)).tanh(), batch.batch) / 4)


class Common(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.lr, self.notes = net, 0.01, []

    def forward(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Stock(Common):
    def loss(self, batch):
        return F.mse_loss(self(batch), batch.y)

    def scored(self, name, batch):
        loss = self.loss(batch)
        self.log(name, loss, on_step=False, on_epoch=True, batch_size=batch.num_graphs)
        return loss

    def training_step(self, batch):
        loss = self.scored("train_loss", batch)
        self.log("train_loss_step", loss, batch_size=batch.num_graphs)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.scored("val_loss", batch)

    def test_step(self, batch):
        return self.scored("test_loss", batch)


class Padded(padlight.MaskedStepMixin, Common):
    def loss(self, batch):
        return self.masked_loss(batch, self(batch))

    def configure_targets(self):
        return padlight.Target("y", "graph", nn.MSELoss())


class StockData(L.LightningDataModule):
    def __init__(self, train, val, test, batch_size):
        super().__init__()
        self.splits, self.batch_size = (train, val, test), batch_size

    def train_dataloader(self):
        return DataLoader(self.splits[0], batch_size=self.batch_size, collate_fn=Batch.from_data_list)

    def val_dataloader(self):
        return DataLoader(self.splits[1], batch_size=self.batch_size, collate_fn=Batch.from_data_list)

    def test_dataloader(self):
        return DataLoader(self.splits[2], batch_size=self.batch_size, collate_fn=Batch.from_data_list)

    predict_dataloader = test_dataloader


class Watcher(L.Callback):
    def __init__(self):
        self.batches, self.rates, self.values = 0, [], []

    def count(self, *args, **kwargs):
        self.batches += 1

    on_validation_batch_start = on_train_batch_start = count

    def on_train_batch_end(self, trainer, *args):
        self.rates.append([float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups])

    def on_validation_end(self, trainer, module):
        logged = trainer.callback_metrics.items()
        if not trainer.sanity_checking:
            self.values.append({key: float(value) for key, value in logged if key.startswith(("val_loss", "bits"))})


def even_pairs(count, seed):
    """Each pair of graphs has the same size, so a chosen budget cuts them as a stock loader does."""
    sizes = [size for first in range(1, count // 2 + 1) for size in (first, 12 - first)]
    return [graph(size, 2 * size, index, seed) for index, size in enumerate(sizes)]


def observe(feature, runtime, net, folder, watcher):
    """``runtime`` is None for stock Lightning."""
    dtype, device = net.head.weight.dtype, "cuda" if watcher.on_gpu else "cpu"
    train, val, test = (in_dtype(even_pairs(count, seed), dtype) for seed, count in enumerate((16, 8, 8)))
    if runtime is None:
        kind, data = Stock, StockData(train, val, test, 4)
    else:
        size = {"batch_size": 4} if "batch_size" in feature.name else {"budget": padlight.Budget(33, 71, 5)}
        kind, data = Padded, padlight.PaddedDataModule(train, val, test, test, shuffle=False, **size)
    module = type("Featured", (kind,), feature.methods or {})(copy.deepcopy(net))
    options = {"max_epochs": 3, "default_root_dir": folder, **feature.options(folder, device)}
    options["callbacks"] = [*options.get("callbacks", ()), watcher]
    if runtime == "cuda" and not watcher.on_gpu:
        runtime, options["strategy"] = "static", OnRecordedGraphs()
    run = trainer(runtime or ("cuda eager" if watcher.on_gpu else "eager"), **options)
    result = feature.run(run, module, data)
    return {
        "weights": module.state_dict(),
        "steps": (run.global_step, run.current_epoch),
        "validation": watcher.values,
        "notes": module.notes,
        "result": result,
        "rates": watcher.rates[-1],
    }


def cells():
    # A quick run takes each feature on one runtime, and every other one eagerly, as tracing takes seconds.
    quick = "eager", "static", "eager", "cuda", "eager", "emulator"
    for number, name in enumerate(FEATURES):
        for column in COLUMNS:
            marks = [] if column == quick[number % len(quick)] else [pytest.mark.slow]
            if column == "cuda":
                marks.append(pytest.mark.skipif(torch.__version__ < "2.11", reason="CUDA graphs need torch 2.11"))
            yield pytest.param(name, column, False, marks=marks, id=f"{name}-{column}")
        yield pytest.param(name, "cuda", True, marks=pytest.mark.cuda, id=f"{name}-gpu")


@pytest.mark.parametrize("name, column, on_gpu", list(cells()))
@pytest.mark.rotated(shares=8)
def test_cell(tmp_path, name, column, on_gpu):
    feature, outcome = FEATURES[name], FEATURES[name].outcome(column)
    is_single = feature.mixed or (column == "cuda" and name != "`64-true`")
    net = Net().to(torch.float32 if is_single else torch.float64)
    ours, stocks = Watcher(), Watcher()
    ours.on_gpu = stocks.on_gpu = on_gpu
    refusals = NotImplementedError, padlight.TraceError
    with contextlib.nullcontext() if outcome == YES else pytest.raises(refusals):
        found = observe(feature, column, net, tmp_path / "padded", ours)
    if outcome != YES:
        assert bool(ours.batches) == (outcome == LATER)
        return
    expected = observe(feature, None, net, tmp_path / "stock", stocks)
    tolerance = 2e-2 if feature.mixed else 1e-4 if is_single else 1e-9
    assert found.pop("steps") == expected.pop("steps")
    close(found.pop("result"), expected.pop("result"), max(tolerance, 1e-6))  # Loggers write float32.
    close(found, expected, tolerance)


def test_the_page_is_the_table():
    assert PAGE.read_text("utf-8") == page(), "Run `python tests/feature_table.py`."
