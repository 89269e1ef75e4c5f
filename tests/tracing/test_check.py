import copy
import random

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
import torchmetrics
from torch import nn
from torch.nn import functional as F

from padlight import Budget, InexactError, PaddedDataModule

from support import RUNTIMES, Module, close, graphs, trainer


class Around(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer, self.head = nn.Linear(4, 4), layer, nn.Linear(4, 1)

    def forward(self, batch):
        h = self.layer(self.first(batch.x.to(self.head.weight.dtype)))
        return self.head(gnn.global_mean_pool(h, batch.batch))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def fit(module, runtime="eager"):
    trainer(runtime, max_epochs=1).fit(module, PaddedDataModule(graphs(48), batch_size=24))


LEAKS = {
    "mean over nodes": lambda: Apply(lambda x: x - x.mean(0)),
    "softmax over nodes": lambda: Apply(lambda x: x.softmax(0)),
    "functional batch norm": lambda: Apply(lambda x: F.batch_norm(x, None, None, training=True)),
    "behind noise": lambda: Apply(lambda x: (x + torch.randn_like(x.T).T).softmax(0)),
    "shuffled rows": lambda: Apply(lambda x: x.index_select(0, torch.randperm(len(x)))),
    "count of rows": lambda: Apply(lambda x: x / len(x)),
    "behind dropout": lambda: nn.Sequential(nn.Dropout(), Apply(lambda x: x / x.norm())),
}


@pytest.mark.parametrize(
    "name, runtime", [*((name, "eager") for name in LEAKS), *(("mean over nodes", r) for r in RUNTIMES[1:])]
)
def test_a_leak_stops_the_run_before_any_update_and_names_the_layer(name, runtime):
    module = Module(Around(LEAKS[name]()))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(InexactError, match=r"Real rows first differ in 'net\.layer.*\(Apply\), at\n.*Apply\(lambda"):
        fit(module, runtime)
    close(module.state_dict(), before, tolerance=0)


class UnmaskedLoss(Module):
    def training_step(self, batch):
        return F.mse_loss(self(batch)["y"], batch.y)


class UnmaskedMetric(Module):
    def __init__(self):
        super().__init__()
        self.mae = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch):
        output = self(batch)
        self.mae(output["y"], batch.y)
        return self.masked_loss(batch, output)


class PaddedCount(Module):
    def training_step(self, batch):
        self.log("graphs", batch.num_graphs)
        return super().training_step(batch)


@pytest.mark.parametrize("kind", [UnmaskedLoss, UnmaskedMetric, PaddedCount])
def test_a_step_that_counts_padding_is_refused(kind):
    with pytest.raises(InexactError, match=r"self\.masked_loss and self\.update_metric"):
        fit(kind())


def test_a_nan_gradient_from_an_empty_padding_graph_is_refused():
    class OwnMean(Around):
        def forward(self, batch):
            return self.head(gnn.global_add_pool(self.first(batch.x), batch.batch) / batch.ptr.diff()[:, None])

    with pytest.raises(InexactError, match=r"(?s)gradient of 'net\.head\.weight': nan.*ptr\.diff.*roomier budget"):
        trainer().fit(Module(OwnMean(None)), PaddedDataModule(graphs(20), budget=Budget(40, 90, 37)))


class Annealed(Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.plain = weight, 0.0
        self.register_buffer("buffer", torch.zeros(()))

    def on_train_epoch_end(self):
        self.plain = 1.0

    def training_step(self, batch):
        output = self(batch)
        return self.masked_loss(batch, output) + self.weight(self) * output["node_class"].square().mean()


@pytest.mark.parametrize("runtime", ["eager", "static"])
@pytest.mark.parametrize(
    "weight, updates", [(lambda m: m.buffer, 0), (lambda m: m.plain, 2), (lambda m: m.current_epoch >= 2, 4)]
)
def test_a_leak_that_is_switched_on_later_is_refused_before_it_counts(weight, updates, runtime):
    run = trainer(runtime, max_epochs=3)
    with pytest.raises(InexactError, match=r"square\(\)\.mean\(\)"):
        run.fit(Annealed(weight), PaddedDataModule(graphs(20), batch_size=10))
    assert run.global_step == updates


def test_the_check_can_warn_or_be_turned_off():
    module = UnmaskedLoss()
    module.check = "warn"
    with pytest.warns(UserWarning, match="Padding changes the loss"):
        fit(module)
    module.check = "off"
    fit(module)
    assert module.net.node_norm.num_batches_tracked == 4
    module.check = False
    with pytest.raises(ValueError, match="check is False"):
        fit(module)


def test_noise_that_depends_on_the_size_is_reported_as_unverifiable_not_as_wrong():
    with pytest.warns(UserWarning, match=r"could not check.*draws random numbers"):
        fit(Module(Around(Apply(lambda x: x + torch.randn_like(x.T.contiguous()).T))))


def test_the_check_accepts_dropout_and_casts_and_leaves_no_trace():
    def run(check):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        noisy = Apply(lambda x: x.float() * (1 + random.random() + np.random.rand()))
        module = Module(Around(nn.Sequential(nn.Dropout(), noisy)), dtype=torch.float32)
        module.check = check
        fit(module)
        return module.state_dict(), torch.rand(1), random.random(), np.random.rand()

    close(run("error"), run("off"), tolerance=0)
