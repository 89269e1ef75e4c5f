import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch_geometric.nn import global_add_pool

from padlight import IPUAccelerator, IPUStrategy, PaddedDataModule, StaticStrategy

from support import EMULATOR_IF_SLOW, Module, close, graphs, trainer

needs_inductor = pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")


def data(dtype=torch.float64):
    parts = [part.apply(lambda t: t.to(dtype) if t.is_floating_point() else t) for part in graphs(20)]
    return PaddedDataModule(parts, parts, batch_size=5)


def test_the_ipu_accelerator_selects_its_strategy_and_others_keep_theirs():
    for accelerator in ("ipu", IPUAccelerator()):
        assert type(L.Trainer(accelerator=accelerator, logger=False).strategy) is IPUStrategy
    assert type(L.Trainer(accelerator="ipu", devices=4, logger=False).strategy) is IPUStrategy
    assert type(L.Trainer(accelerator="cpu", logger=False).strategy) is SingleDeviceStrategy
    assert type(L.Trainer(accelerator="cpu", strategy="static", logger=False).strategy) is StaticStrategy


def test_the_emulator_warns_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    with pytest.warns(UserWarning, match="on the CPU, not on an IPU"):
        trainer("emulator", max_steps=1, strategy="auto").fit(Module(), data())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "PopTorch")
        trainer("emulator", max_steps=1).fit(Module(), data())


@pytest.mark.parametrize(
    "runtime, options, message",
    [
        ("emulator", {"strategy": "static"}, "would run on the CPU"),
        ("eager", {"strategy": "ipu"}, "accelerator='ipu'"),
        ("emulator", {"num_nodes": 2}, "num_nodes=1"),
        ("emulator", {"precision": "bf16-mixed"}, "precision"),
        ("static", {"detect_anomaly": True}, "detect_anomaly"),
    ],
)
def test_what_a_strategy_would_ignore_is_refused(runtime, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        trainer(runtime, **options).fit(Module(), data())


def test_what_a_traced_backward_pass_would_skip_is_refused():
    class OwnBackward(Module):
        def backward(self, loss):
            loss.backward()

    manual, hooked = Module(), Module()
    manual.automatic_optimization = False
    hooked.net.conv.bias.register_hook(torch.neg)
    for module, message in ((manual, "manual"), (OwnBackward(), "backward"), (hooked, "gradient hook")):
        with pytest.raises(NotImplementedError, match=message):
            trainer("static").fit(module, data())


class Twins(nn.Module):
    """Two parameters with one gradient, a weight that is used twice, and a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))
        self.first, self.second, self.rnn = nn.Linear(4, 4), nn.Linear(4, 4), nn.GRU(4, 1)
        self.second.weight = self.first.weight

    def forward(self, batch):
        h = self.second(self.first(batch.x * (self.a + self.b)).tanh())
        return global_add_pool(self.rnn(h[None])[0][0], batch.batch)


@pytest.mark.parametrize("runtime", ["static", pytest.param("compiled", marks=[needs_inductor, pytest.mark.slow])])
def test_clipping_and_gradient_hooks_work_as_in_eager(runtime):
    def fit(module, runtime):
        norms = []
        watch = LambdaCallback(on_after_backward=lambda _, module: norms.append(module.net.a.grad.norm()))
        trainer(runtime, gradient_clip_val=0.05, limit_val_batches=0, callbacks=[watch]).fit(module, data())
        assert len(norms) == 8
        return norms, module.state_dict()

    module = Module(Twins())
    eager = copy.deepcopy(module)
    close(fit(module, runtime), fit(eager, "eager"))


@pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW[1:])
def test_an_lstm_trains_as_in_eager(runtime):
    class Recurrent(nn.LSTM):
        def forward(self, batch):
            return global_add_pool(super().forward(batch.x[None])[0][0], batch.batch)

    module = Module(Recurrent(4, 1), dtype=torch.float32)
    eager = copy.deepcopy(module)
    for each, name in ((module, runtime), (eager, "eager")):
        trainer(name, max_epochs=1).fit(each, data(torch.float32))
    close(module.state_dict(), eager.state_dict(), tolerance=1e-5)


def test_autocast_is_traced():
    module = Module(dtype=torch.float32)
    eager, exact = copy.deepcopy(module), copy.deepcopy(module)
    for each, runtime, precision in (
        (module, "static", "bf16-mixed"),
        (eager, "eager", "bf16-mixed"),
        (exact, "eager", 32),
    ):
        trainer(runtime, precision=precision, max_steps=1).fit(each, data(torch.float32))
    close(module.state_dict(), eager.state_dict(), tolerance=1e-6)
    assert (module.net.conv.lin.weight - exact.net.conv.lin.weight).abs().max() > 1e-5


@pytest.mark.parametrize("runtime", ["static", pytest.param("compiled", marks=needs_inductor)])
def test_dropout_draws_anew_in_each_replay_and_outputs_outlive_it(runtime):
    class Dropping(Module):
        def training_step(self, batch):
            return {"loss": self.net.unused.bias.sum(), "kept": nn.functional.dropout(torch.ones(2000), 0.25) > 0}

    kept = []
    keep = LambdaCallback(on_train_batch_end=lambda *args: kept.append(args[2]["kept"]))
    trainer(runtime, limit_val_batches=0, callbacks=[keep]).fit(Dropping(), data())
    assert len(torch.stack(kept).unique(dim=0)) == 8
    assert torch.stack(kept).float().mean().item() == pytest.approx(0.75, abs=0.02)


@pytest.mark.slow
@needs_inductor
def test_without_a_compiler_it_warns_and_runs_the_trace(tmp_path):
    script = """
import copy, pytest
from support import *
module, steps, data = Module(), Steps(), graphs(20)
stock = copy.deepcopy(module.net)
with pytest.warns(UserWarning, match="could not compile.*C.. compiler"):
    trainer("compiled", callbacks=[steps]).fit(module, padlight.PaddedDataModule(data, batch_size=5))
assert_stock_agrees(steps.steps, stock, data)
"""
    env = {**os.environ, "CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=env, cwd=Path(__file__).parents[1])
