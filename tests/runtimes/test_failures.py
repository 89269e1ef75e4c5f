"""A bad index stops a fit on every runtime, is named, and leaves all as it was after the last good update."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch_geometric.data import Data

import padlight
from padlight.runtimes.replay import ReplayRuntime

from cuda_double import OnRecordedGraphs, Traffic
from support import Module, close, graph, trainer

GOOD = 6  # Updates before the bad batch.


class Scoring(Module):
    """Changes all kinds of state before it looks the labels up."""

    def __init__(self, dtype=torch.float64, counts_in_python=True):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), dtype=dtype)
        self.mean, self.seen = torchmetrics.MeanMetric(), [] if counts_in_python else None

    def chosen(self, scores, batch):
        return scores[torch.arange(len(scores)), batch.label] + scores[batch.root].sum() / 100

    def training_step(self, batch):
        scores = self.net(batch.x).log_softmax(1)
        self.mean.update(scores.detach().sum())
        self.log("total", scores.sum(), batch_size=1)
        if self.seen is not None:
            self.seen.append(len(scores))
        return -self.chosen(scores, batch).mean()

    def validation_step(self, batch):
        self.log("score", self.chosen(self.net(batch.x), batch).mean(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Learned(Scoring):
    """Its index depends on the weights, so that no host can test it ahead."""

    def chosen(self, scores, batch):
        return scores.gather(1, (batch.label + scores.argmax(1) // 3)[:, None])


def data_with(dtype=torch.float64, **faults):
    """Graphs of four nodes. The one after the good ones gets the ``faults`` as its last entries."""
    made = []
    for number in range(GOOD + 2):
        fields = {"label": torch.tensor([0, 1, 2, number % 3]), "root": torch.tensor([number % 4])}
        for name, value in faults.items() if number == GOOD else ():
            fields[name][-1] = value
        made.append(Data(x=graph(4, 0, number).x.to(dtype), **fields))
    return made


def loaded(data, **splits):
    options = {"levels": {"label": "node", "root": "graph"}, "budget": padlight.Budget(9, 1, 2), "shuffle": False}
    return padlight.PaddedDataModule(data, batch_size=1, **options, **splits)


def state_of(module, run):
    optimizer = run.optimizers[0].state_dict()["state"]
    return copy.deepcopy([module.state_dict(), optimizer, module.mean.compute(), module.seen, run.global_step])


def after_good_updates(module, dtype=torch.float64):
    run = trainer(max_steps=GOOD)
    run.fit(module, loaded(data_with(dtype)))
    return state_of(module, run)


FAULTS = {
    "label": (3, r"Index 3 is out of bounds for a dimension of size 3, at\n.*test_failures.py:\d+: return scores"),
    "root": (4, r"Index 4 is out of bounds for a dimension of size 4, at\n.*test_failures.py:\d+: return scores"),
}


@pytest.mark.parametrize(
    ("runtime", "kind", "field"),
    [
        ("static", Scoring, "root"),
        ("emulator", Scoring, "label"),
        ("emulator", Learned, "label"),
        pytest.param("static", Scoring, "label", marks=pytest.mark.slow),
        pytest.param("emulator", Scoring, "root", marks=pytest.mark.slow),
        pytest.param("compiled", Scoring, "label", marks=pytest.mark.slow),
        pytest.param("compiled", Scoring, "root", marks=pytest.mark.slow),
    ],
)
def test_a_bad_index_is_named_and_changes_nothing(runtime, kind, field):
    module, run, (value, message) = kind(), trainer(runtime), FAULTS[field]
    with pytest.raises(IndexError, match=message):
        run.fit(module, loaded(data_with(**{field: value})))
    close(state_of(module, run), after_good_updates(kind()))


@pytest.mark.parametrize("iterations", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_planned_replay_stops_before_its_update(iterations, monkeypatch):
    built = []
    monkeypatch.setattr(ReplayRuntime, "_on_real_rows", counting(built))
    module = Scoring(counts_in_python=False)
    run = trainer(strategy=padlight.StaticStrategy(compile=False, device_iterations=iterations))
    with pytest.raises(IndexError, match=FAULTS["root"][1]):
        run.fit(module, loaded(data_with(root=4)))
    assert len(built) == 1
    close(state_of(module, run)[:3], after_good_updates(Scoring())[:3])


def counting(calls, replay=ReplayRuntime._on_real_rows):
    return lambda *args: calls.append(None) or replay(*args)


@pytest.mark.parametrize("runtime", ["static", pytest.param("emulator", marks=pytest.mark.slow)])
def test_an_edge_that_a_hook_points_at_padding_is_named_with_the_line_in_the_layer(runtime):
    class Rewiring(Module):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch.edge_index[0, 0] = batch.num_nodes if self.global_step == 1 else 0
            return batch

    run, data = trainer(runtime), [graph(4, 3, number) for number in range(4)]
    with pytest.raises(IndexError, match=r"Index 8 .* size 8, at\n.*support.py.*self.conv.*\n.*gcn_conv.py"):
        run.fit(Rewiring(), padlight.PaddedDataModule(data, batch_size=2, budget=padlight.Budget(20, 20, 3)))
    assert run.global_step == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Scoring, Learned])
def test_an_ipu_does_not_raise_for_a_batch_that_it_computes_ahead_and_that_is_never_asked_for(kind):
    def validated(limit):
        strategy = padlight.IPUStrategy("emulator", device_iterations=4)
        run = trainer("emulator", strategy=strategy, limit_val_batches=limit)
        return run.validate(kind(), loaded(None, val_dataset=data_with(label=3)), verbose=False)

    data = loaded(None, val_dataset=data_with())
    close(validated(GOOD), trainer(limit_val_batches=GOOD).validate(kind(), data, verbose=False), 1e-6)
    with pytest.raises(IndexError, match=FAULTS["label"][1]):
        validated(GOOD + 1)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the CUDA runtime needs torch 2.11")
@pytest.mark.parametrize("iterations", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_captured_step_is_checked_without_a_read_and_before_its_update(iterations):
    watched = []

    def watch(run, module, batch, number):
        if (number + 1) * iterations == GOOD:
            watched.append(Traffic(run.strategy.graphs, module).start())

    def stop(*_):
        for traffic in watched:
            traffic.stop()

    module, strategy = Scoring(torch.float32, counts_in_python=False), OnRecordedGraphs(device_iterations=iterations)
    module.mean.nan_strategy = "disable"
    hooks = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=watch, on_exception=stop)
    run = trainer(strategy=strategy, callbacks=[hooks])
    with pytest.raises(IndexError, match=FAULTS["root"][1]) as caught:
        run.fit(module, loaded(data_with(torch.float32, root=4)))
    assert "padlight names it" in str(caught.value.__context__)  # The device's assertion has stopped the replay.
    # The first call's steps run one by one, in a graph of their own.
    assert strategy.graphs.holds_update() == [True] * iterations and watched[0].reads == []
    stock = Scoring(torch.float32)
    expected = after_good_updates(stock, torch.float32)
    close([list(module.parameters()), state_of(module, run)[1]], [list(stock.parameters()), expected[1]], 1e-5)


@pytest.mark.parametrize("runtime", ["static", pytest.param("emulator", marks=pytest.mark.slow)])
def test_an_update_is_not_made_if_its_last_micro_batch_has_a_bad_index(runtime):
    data, stock, module = data_with(root=4), Scoring(), Scoring()
    data[-2:] = data[:-3:-1]
    trainer(accumulate_grad_batches=2, max_steps=GOOD // 2).fit(stock, loaded(data))
    run = trainer(runtime, accumulate_grad_batches=2)
    with pytest.raises(IndexError, match=FAULTS["root"][1]):
        run.fit(module, loaded(data))
    assert run.global_step == GOOD // 2
    close(list(module.parameters()), list(stock.parameters()))
