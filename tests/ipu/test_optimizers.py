"""Conformance: optimizers, schedulers, clipping and checkpoints."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import optim

from padlight import PaddedDataModule

from ipu_support import Calls, Ipu, slow, slow_on, train_stock
from support import Module, Net, graph_loss, trainer


def optimized_by(make, schedule=None):
    class Optimized(Module):
        def configure_optimizers(self):
            optimizer = make(self.net.parameters())
            return {"optimizer": optimizer, "lr_scheduler": schedule(optimizer)} if schedule else optimizer

    return Optimized


def in_groups(parameters):
    *first, unused_weight, unused_bias = parameters
    groups = [{"params": [unused_weight, unused_bias]}, {"params": first[1:3], "lr": 0.003}, {"params": first[3:]}]
    return optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def adam(parameters):
    # A wide eps, as a bias before BatchNorm has a gradient of pure rounding, which Adam would blow up.
    return optim.Adam(parameters, lr=0.01, eps=1e-2)


OPTIMIZERS = {
    "nesterov": lambda p: optim.SGD(p, lr=0.01, momentum=0.9, nesterov=True),
    "adam, betas as in YAML": lambda p: optim.Adam(p, lr=0.01, betas=[0.8, 0.9], weight_decay=0.01),
    "adamw in groups, one parameter left out": in_groups,
    "rmsprop": lambda p: optim.RMSprop(p, lr=0.003, alpha=0.9, momentum=0.5, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@slow_on("emulator")
def test_each_optimizer_steps_as_torchs(ipu, name):
    train, module, calls = ipu.graphs(20), ipu.module(kind=optimized_by(OPTIMIZERS[name])), Calls()
    stock = copy.deepcopy(module.net)
    ipu.trainer(callbacks=[calls]).fit(module, PaddedDataModule(train, train, batch_size=5))
    ipu.assert_stock_agrees(calls, module, stock, train, optimizer=OPTIMIZERS[name])


@slow_on("double")
def test_a_scheduler_and_norm_clipping_reach_the_device(ipu):
    def cycle(optimizer):
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)  # It changes the betas too.

    train, calls = ipu.graphs(30), Calls()
    module = ipu.module(kind=optimized_by(adam, lambda optimizer: {"scheduler": cycle(optimizer), "interval": "step"}))
    stock = copy.deepcopy(module.net)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        run = ipu.trainer(devices=2, gradient_clip_val=0.05, callbacks=[calls])
        run.fit(module, PaddedDataModule(train, train, batch_size=5))
    optimizer = adam(stock.parameters())
    train_stock(calls.updates, stock, train, graph_loss, optimizer, clip=0.05, after_update=cycle(optimizer).step)
    ipu.close(module.net.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name, cause", [("nesterov", "momentum"), ("adam, betas as in YAML", "weight_decay")])
def test_clipping_that_poptorch_would_apply_to_something_else_is_named(ipu, name, cause):
    named = pytest.warns(UserWarning, match=cause) if ipu.emulated else pytest.raises(NotImplementedError, match=cause)
    module = ipu.module(kind=optimized_by(OPTIMIZERS[name]))
    with named:
        ipu.trainer(gradient_clip_val=1.0).fit(module, PaddedDataModule(ipu.graphs(10)))


Resumable = optimized_by(adam, lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.5))


def fit(ipu, run, kind=Resumable, **options):
    torch.manual_seed(0)
    module, train = ipu.module(Net(), kind=kind), ipu.graphs(24)
    run.fit(module, PaddedDataModule(train, train, batch_size=8), **options)
    return module.state_dict()


@pytest.mark.parametrize("saved", ["during the fit", slow("after it")])
@slow_on("emulator")
def test_a_resumed_fit_equals_the_unbroken_one(ipu, saved, tmp_path):
    saver = ModelCheckpoint(tmp_path, "during the fit")
    first = ipu.trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    fit(ipu, first)
    first.save_checkpoint(tmp_path / "after it.ckpt")
    resumed = fit(ipu, ipu.trainer(max_epochs=3), ckpt_path=tmp_path / f"{saved}.ckpt")
    ipu.close(resumed, fit(ipu, ipu.trainer(max_epochs=3)))


@slow_on("emulator")
def test_a_checkpoint_loads_with_torch_alone(ipu, tmp_path):
    state = fit(ipu, ipu.trainer(max_epochs=1, callbacks=[ModelCheckpoint(tmp_path, "a")], enable_checkpointing=True))
    script = """
import sys, torch
sys.modules.update(poptorch=None, padlight=None)
state = torch.load(sys.argv[1], weights_only=torch.__version__ >= "2.1")["state_dict"]
assert {type(value) for value in state.values()} == {torch.Tensor}
print(state["net.conv.bias"].tolist())
"""
    found = subprocess.run([sys.executable, "-c", script, tmp_path / "a.ckpt"], check=True, capture_output=True)
    assert found.stdout.decode().strip() == str(state["net.conv.bias"].tolist())


@pytest.mark.parametrize("to_ipu", [True, slow(False)])
@slow_on("emulator")
def test_a_checkpoint_moves_with_its_optimizer_state_or_is_refused(ipu, to_ipu, tmp_path):
    makers = [trainer, ipu.trainer] if to_ipu else [ipu.trainer, trainer]
    first, path = makers[0](max_epochs=1), tmp_path / "first.ckpt"
    fit(ipu, first)
    first.save_checkpoint(path)
    if ipu.emulated:
        ipu.close(fit(ipu, makers[1](), ckpt_path=path), fit(ipu, trainer()))
        return
    with pytest.raises(ValueError, match=r"moment estimates would be lost.*load_from_checkpoint"):
        fit(ipu, makers[1](), ckpt_path=path)


@pytest.mark.slow
@pytest.mark.parametrize("to_ipu", [True, False])
def test_sgd_without_momentum_has_no_state_to_lose(through_poptorch, to_ipu, tmp_path):
    ipu, path, kind = through_poptorch, tmp_path / "first.ckpt", optimized_by(lambda p: optim.SGD(p, lr=0.01))
    makers = [trainer, ipu.trainer] if to_ipu else [ipu.trainer, trainer]
    first = makers[0](max_epochs=1)
    fit(ipu, first, kind)
    first.save_checkpoint(path)
    ipu.close(fit(ipu, makers[1](), kind, ckpt_path=path), fit(ipu, trainer(), kind))


class Dropping(Resumable):
    def forward(self, batch):
        batch.x = torch.nn.functional.dropout(batch.x, 0.5, self.training)
        return super().forward(batch)


@pytest.mark.parametrize("steps", [2, slow(3), slow(5)])
def test_dropout_goes_on_with_the_draws_of_the_unbroken_fit(through_poptorch, steps, tmp_path):
    ipu, path = through_poptorch, tmp_path / f"step={steps}.ckpt"
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=steps)
    unbroken = fit(ipu, ipu.trainer(callbacks=[saver], enable_checkpointing=True, limit_val_batches=0), Dropping)
    ipu.close(fit(ipu, ipu.trainer(limit_val_batches=0), Dropping, ckpt_path=path), unbroken)
    assert torch.load(path, weights_only=torch.__version__ >= "2.1")["padlight"]["processes"][0]["ipu"]


@pytest.mark.slow
def test_a_checkpoint_without_the_executors_random_state_resumes(through_poptorch, tmp_path):
    ipu, path = through_poptorch, tmp_path / "older.ckpt"
    first, second = ipu.trainer(max_epochs=1), ipu.trainer()
    fit(ipu, first, Dropping)
    first.save_checkpoint(path)
    checkpoint = torch.load(path)
    del checkpoint["padlight"]["processes"][0]["ipu"]
    torch.save(checkpoint, path)
    fit(ipu, second, Dropping, ckpt_path=path)
    assert second.current_epoch == 2


@pytest.mark.slow
def test_the_emulator_says_that_it_cannot_read_poptorchs_state(through_poptorch, tmp_path):
    first = through_poptorch.trainer(max_epochs=1)
    fit(through_poptorch, first)
    first.save_checkpoint(tmp_path / "first.ckpt")
    with pytest.raises(ValueError, match="saved by PopTorch, and the emulator cannot"):
        fit(through_poptorch, Ipu("emulator").trainer(), ckpt_path=tmp_path / "first.ckpt")


def test_poptorchs_own_optimizers_keep_their_settings(through_poptorch):
    def theirs(parameters):
        return pytest.importorskip("poptorch").optim.Adam(parameters, lr=0.01, eps=1e-2, max_grad_norm=0.05)

    ipu = through_poptorch
    train, module, calls = ipu.graphs(20), ipu.module(kind=optimized_by(theirs)), Calls()
    stock = copy.deepcopy(module.net)
    ipu.trainer(callbacks=[calls]).fit(module, PaddedDataModule(train, batch_size=5))
    ipu.assert_stock_agrees(calls, module, stock, train, optimizer=adam, clip=0.05)


def hooked(parameters):
    optimizer = adam(parameters)
    optimizer.register_step_post_hook(print)
    return optimizer


REFUSED = {
    "is Adagrad": optim.Adagrad,
    "is Custom": type("Custom", (optim.Adam,), {}),
    "amsgrad": lambda p: optim.Adam(p, amsgrad=True),
    "maximize": lambda p: optim.Adam(p, maximize=True),
    "dampening": lambda p: optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.5),
    "step hook": hooked,
    "not RMSprop": optim.RMSprop,
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_optimizer_that_an_ipu_would_change_is_refused_with_its_line(emulator, message):
    module = emulator.module(kind=optimized_by(REFUSED[message]))
    with pytest.raises(NotImplementedError, match=rf"(?s){message}.*test_optimizers\.py:\d+.*configure_optimizers"):
        emulator.trainer(gradient_clip_val=1.0).fit(module, PaddedDataModule(emulator.graphs(10)))


CHANGES = {
    "parameters changed": lambda run, module: run.optimizers[0].add_param_group({"params": [torch.ones(1)]}),
    "gradient_clip_val changed": lambda run, module: setattr(run, "gradient_clip_val", 1.0),
    "nesterov changed": lambda run, module: run.optimizers[0].param_groups[0].update(nesterov=True),
    "a fixed number": lambda run, module: setattr(run, "accumulate_grad_batches", 2),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_to_the_compiled_update_is_refused(emulator, message):
    run = emulator.trainer(callbacks=[LambdaCallback(on_train_epoch_end=CHANGES[message])])
    with pytest.raises(NotImplementedError, match=message):
        run.fit(emulator.module(), PaddedDataModule(emulator.graphs(10)))
