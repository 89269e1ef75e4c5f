"""The CUDA runtime. Its host logic runs everywhere, over a CPU double of graph capture; the rest needs a GPU."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_geometric
from lightning.pytorch.callbacks import Callback, LambdaCallback
from torch import nn
from torch_geometric.nn import GCNConv, global_max_pool, global_mean_pool

from padlight import PaddedDataModule, StaticStrategy, compat, create_dataloader
from padlight.runtimes.host_operators import host_operator, upload_constants

from cuda_double import OnRecordedGraphs, RecordedGraphs, Traffic, host_work_on_meta
from layer_table import CASES, STATIC, Wrapped
from support import Module, Steps, assert_stock_agrees, close, graphs, trainer

FLOAT32 = 2e-5
pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="CUDA graphs need torch 2.11")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # A bias before BatchNorm has a gradient of pure rounding, which Adam would blow up.
        self.conv, self.norm, self.head = GCNConv(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 1)

    def forward(self, batch):
        h = self.norm(self.conv(batch.x, batch.edge_index)).tanh()
        return {"y": self.head(global_mean_pool(h, batch.batch))}


class Configured(Module):
    def __init__(self, optimizer, scheduler):
        super().__init__(Net(), dtype=torch.float32)
        self.recipe = optimizer, scheduler

    def configure_optimizers(self):
        optimizer = self.recipe[0](self.parameters())
        return [optimizer], [{"scheduler": self.recipe[1](optimizer), "interval": "step"}]


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 20)


def two_groups(parameters):
    first, *rest = parameters
    return torch.optim.AdamW([{"params": [first], "lr": 0.03}, {"params": rest}], lr=0.01, amsgrad=True)


# name: (optimizer, scheduler, whether the update is captured)
RECIPES = {
    "Adam": (adam, decay, True),
    "AdamW in groups": (two_groups, decay, True),
    "SGD": (lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, nesterov=True), decay, True),
    "RMSprop": (lambda parameters: torch.optim.RMSprop(parameters, lr=0.001), decay, False),
    "changing momentum": (adam, one_cycle, True),
}
DATA = [part.apply(lambda t: t.float() if t.is_floating_point() else t) for part in graphs(30)]


@pytest.fixture(params=["double", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda compiled"))])
def fit(request):
    def run(module, ckpt_path=None, iterations=1, **options):
        if request.param == "double":
            run = trainer("static", strategy=OnRecordedGraphs(False, iterations), **options)
        else:
            run = trainer(request.param, strategy=StaticStrategy("compiled" in request.param, iterations), **options)
        run.fit(module, PaddedDataModule(DATA, DATA, batch_size=6), ckpt_path=ckpt_path)
        return run

    return run


def eager_twin(module, **options):
    twin = copy.deepcopy(module)
    run = trainer(**options)
    run.fit(twin, PaddedDataModule(DATA, DATA, batch_size=6))
    return twin.state_dict(), run.callback_metrics


@pytest.mark.parametrize("name", RECIPES)
def test_replayed_steps_equal_stock_and_capture_adds_no_update(name, fit):
    make_optimizer, make_scheduler, captured = RECIPES[name]
    module, steps = Configured(make_optimizer, make_scheduler), Steps()
    stock = copy.deepcopy(module.net)
    run = fit(module, callbacks=[steps])

    optimizer = make_optimizer(stock.parameters())
    scheduler = make_scheduler(optimizer)
    assert_stock_agrees(steps.steps, stock, DATA, optimizer=optimizer, after_step=scheduler.step, tolerance=FLOAT32)
    found, expected = run.optimizers[0].state_dict(), optimizer.state_dict()
    assert found["param_groups"] == expected["param_groups"]
    close(found["state"], expected["state"], FLOAT32)
    if isinstance(run.strategy, OnRecordedGraphs):
        assert sorted(run.strategy.graphs.holds_update()) == [False, captured]  # Of validation and of training.
        assert run.strategy.graphs.replays >= 8


def test_a_learning_rate_that_the_step_sets_reaches_its_own_update(fit):
    class WarmingUp(Configured):
        def training_step(self, batch):
            self.optimizers().param_groups[0]["lr"] = 0.002 * (1 + self.global_step)
            return nn.functional.mse_loss(self(batch)["y"], batch.y)

    module = WarmingUp(adam, decay)
    expected, _ = eager_twin(module)
    fit(module)
    close(module.state_dict(), expected, FLOAT32)


def double_gradients(trainer, module, optimizer):
    module.net.head.weight.grad.mul_(2)


def move_weights(trainer, module):
    module.net.head.weight.data = module.net.head.weight.data * 0.5


def reload_optimizer(trainer, module):
    trainer.optimizers[0].load_state_dict(copy.deepcopy(trainer.optimizers[0].state_dict()))


def start_clipping(trainer, module):
    trainer.gradient_clip_val = 0.05


class DoubleGradients(Callback):
    def on_before_optimizer_step(self, *args):
        double_gradients(*args)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"gradient_clip_val": 0.05}, marks=pytest.mark.slow),
        {"callbacks": [LambdaCallback(on_train_epoch_end=start_clipping)]},
        pytest.param({"callbacks": [DoubleGradients()]}, marks=pytest.mark.slow),
        {"callbacks": [LambdaCallback(on_before_optimizer_step=double_gradients)]},
        {"callbacks": [LambdaCallback(on_train_epoch_end=move_weights)]},
        {"callbacks": [LambdaCallback(on_train_epoch_end=reload_optimizer)]},
        {
            "callbacks": [
                LambdaCallback(on_train_epoch_start=lambda t, m: m.net.conv.requires_grad_(t.current_epoch == 1))
            ]
        },
    ],
    ids=["clipping", "later clipping", "hook", "lambda hook", "moved weights", "reloaded optimizer", "unfreezing"],
)
def test_what_a_capture_would_fix_is_followed(options, fit):
    module = Configured(RECIPES["SGD"][0], decay)
    expected = eager_twin(module, **copy.deepcopy(options))
    run = fit(module, **copy.deepcopy(options))
    close((module.state_dict(), run.callback_metrics), expected, FLOAT32)


def test_a_retrace_that_gives_the_same_graph_keeps_its_capture():
    class Scheduled(Configured):
        def training_step(self, batch):
            return super().training_step(batch) * (1 if self.current_epoch < 9 else 2)

    run = trainer("static", strategy=OnRecordedGraphs(), max_epochs=4)
    run.fit(Scheduled(adam, decay), PaddedDataModule(DATA, batch_size=6))
    assert run.strategy.graphs.holds_update() == [True, True]  # On planned batches, and on built ones.


@pytest.mark.parametrize(
    "step, operator",
    [
        (lambda x, host: x * torch.rand(()), "rand"),
        (lambda x, host: x * torch.tensor([1.0, 2.0]).to(x.device), "_to_copy"),
        (lambda x, host: x * host.to(x.device), "_to_copy"),
        (lambda x, host: x * host.add_(1), "add_"),
        (lambda x, host: torch.where(x > 0, x, host), "where"),
        (lambda x, host: x * torch.rand_like(x), None),
        (lambda x, host: x * (host + 1), None),
        (lambda x, host: x * int(torch.tensor(3)), None),
    ],
)
def test_work_on_the_host_is_found(step, operator):
    x = torch.ones(2, device="meta")
    found = host_operator(compat.trace_with_fake_tensors(lambda *ts: [step(*ts)], [x, torch.ones(())]), x.device)
    assert (found and found.split(".")[1]) == operator


def test_a_step_with_work_on_the_host_runs_without_a_capture(monkeypatch):
    def on_another_device(graph, device, state):  # The whole step is then on the host.
        return host_operator(graph, torch.device("meta"), state)

    monkeypatch.setattr("padlight.runtimes.cuda.host_operator", on_another_device)
    module = Configured(adam, decay)
    expected, _ = eager_twin(module)
    run = trainer("static", strategy=OnRecordedGraphs())
    with pytest.warns(UserWarning, match="could not capture"):
        run.fit(module, PaddedDataModule(DATA, batch_size=6))
    close(module.state_dict(), expected, FLOAT32)
    assert run.strategy.graphs.captured == []


def test_after_a_failed_capture_the_step_runs_without_one(monkeypatch):
    def fail(self, work):
        try:
            raise RuntimeError("operation not permitted when stream is capturing")
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(RecordedGraphs, "capture", fail)
    module = Configured(adam, decay)
    expected = eager_twin(module)
    run = trainer("static", strategy=OnRecordedGraphs())
    with pytest.warns(UserWarning, match="could not capture.*operation not permitted"):
        run.fit(module, PaddedDataModule(DATA, DATA, batch_size=6))
    close((module.state_dict(), run.callback_metrics), expected, FLOAT32)


@pytest.mark.cuda
def test_cublas_workspaces_can_be_dropped():
    x = torch.ones(64, 64, device="cuda")
    x @ x
    before = torch.cuda.memory_allocated()
    compat.drop_cublas_workspaces()
    assert torch.cuda.memory_allocated() < before


def test_a_resumed_run_equals_the_unbroken_one(fit, tmp_path):
    module = Configured(adam, decay)
    expected, _ = eager_twin(module)
    fit(module, max_epochs=1).save_checkpoint(tmp_path / "1.ckpt")
    resumed = Configured(adam, decay)
    fit(resumed, ckpt_path=tmp_path / "1.ckpt")
    close(resumed.state_dict(), expected, FLOAT32)


@pytest.mark.parametrize("recipe", ["Adam", pytest.param("RMSprop", marks=pytest.mark.slow)])
def test_several_updates_in_a_call_equal_single_ones(fit, recipe):
    def constant(optimizer):
        return torch.optim.lr_scheduler.ConstantLR(optimizer, 1)

    module = Configured(RECIPES[recipe][0], constant)
    single = copy.deepcopy(module)
    run, expected = fit(module, iterations=3), fit(single).callback_metrics
    assert run.global_step == 2 * 2
    close(module.state_dict(), single.state_dict(), FLOAT32)
    close(dict(run.callback_metrics), dict(expected), FLOAT32)


class Steady(Callback):
    """Watches the second epoch's training, from before its first batch is moved."""

    def __init__(self):
        self.traffic, self.is_on = None, False

    def switch(self, trainer, on):
        if on != self.is_on and trainer.strategy.root_device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if on else "default")
        elif on and not self.is_on:
            self.traffic = Traffic(trainer.strategy.graphs, trainer.lightning_module).start()
        elif self.is_on and not on:
            self.traffic.stop()
        self.is_on = on

    def on_train_epoch_start(self, trainer, module):
        self.switch(trainer, trainer.current_epoch == 1)

    def on_train_batch_end(self, trainer, *args):
        self.switch(trainer, self.is_on and not trainer.is_last_batch)

    def on_exception(self, trainer, *args):
        self.switch(trainer, False)


@pytest.mark.parametrize("options", [{}, {"iterations": 2}, {"accumulate_grad_batches": 2}], ids=str)
def test_a_steady_step_does_not_wait_for_the_device(fit, options):
    steady = Steady()
    run = fit(Configured(adam, decay), callbacks=[steady], limit_val_batches=0, **options)
    if isinstance(run.strategy, OnRecordedGraphs):
        assert steady.traffic.reads == []
        assert run.strategy.graphs.uploads <= 3 + 2 * 8  # The first batch by dtype, then each epoch's fields at once.


def test_a_step_that_reads_a_value_is_noticed(fit):
    steady = Steady()
    reading = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batch.y.sum().item())
    try:
        fit(Configured(adam, decay), callbacks=[steady, reading])
    except RuntimeError as error:
        assert "synchronizing" in str(error)
    else:
        assert steady.traffic.reads


def test_labels_that_a_hook_changes_on_the_device_are_refused_before_any_update(fit):
    def hide(trainer, module, batch, index):
        if index == 1:
            batch.y.data[0] = torch.nan  # It leaves the tensor's version as it is.

    module = Configured(adam, decay)
    before = copy.deepcopy(list(module.parameters()))
    with pytest.raises(NotImplementedError, match="other labels in its step"):
        fit(module, callbacks=[LambdaCallback(on_train_batch_start=hide)], accumulate_grad_batches=2)
    close(list(module.parameters()), before, 0)


def test_each_trace_of_a_call_follows_a_reloaded_optimizer(fit):
    class Branching(Configured):
        def training_step(self, batch):
            loss = super().training_step(batch)
            return loss if batch.num_nodes % 2 else 2 * loss

    def options():
        return {
            "callbacks": [LambdaCallback(on_train_epoch_end=reload_optimizer)],
            "max_epochs": 5,
            "limit_val_batches": 0,
        }

    module = Branching(RECIPES["SGD"][0], lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 1))
    expected, _ = eager_twin(module, **options())
    fit(module, iterations=5, **options())
    close(module.state_dict(), expected, 10 * FLOAT32)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(4))

    def forward(self, batch):
        return self.function(batch.x * self.scale, batch)


CONSTANTS = {"scale": torch.ones(4)}


@pytest.mark.parametrize(
    "function, operator",
    [
        (lambda x, batch: x * CONSTANTS["scale"].to(x.device), "_to_copy"),
        (lambda x, batch: x * torch.rand(4).to(x.device), "rand"),
        (lambda x, batch: x[:, torch.arange(4).flip(0)] * torch.linspace(0, 1, 4).to(x.device), None),
        (lambda x, batch: x * torch.ones(x.size(0)).cumsum(0).to(x.device)[:, None], None),
    ],
)
def test_constants_stay_on_the_device_and_other_host_tensors_are_named(function, operator):
    found = host_work_on_meta(Calling(function), next(iter(create_dataloader(DATA, batch_size=6))))
    assert (found and found.split(".")[1]) == operator


def test_a_host_tensor_that_is_written_to_is_no_constant():
    def step(x):
        made = torch.zeros(2)
        made[:1].add_(1)
        return [x * made.to(x.device)]

    x = torch.ones(2, device="meta")
    graph = compat.trace_with_fake_tensors(step, [x])
    upload_constants(graph, x.device)
    assert host_operator(graph, x.device) and not list(graph.buffers())


@pytest.mark.parametrize(
    "name",
    [
        name if name == "HGTConv" else pytest.param(name, marks=pytest.mark.slow)
        for name, case in CASES.items()
        if case.outcome == STATIC
    ],
)
@pytest.mark.rotated(shares=8)
def test_no_layer_loses_its_capture_to_a_host_tensor(name):
    data, net = CASES[name].data(), Wrapped(CASES[name]).double()
    levels = {"y": "graph", "edge_value": "edge", "node_class": "node"}
    loader = create_dataloader(data, batch_size=4, levels={key: levels[key] for key in levels if key in data[0]})
    torch.set_default_dtype(torch.float64)
    try:
        assert host_work_on_meta(net, next(iter(loader))) is None
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_trace_does_not_call_torch_scatter(monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", True)
    monkeypatch.setattr("padlight.lowering.tensor.Padded.is_cuda", True)  # PyG asks before it chooses.
    module = Module(Calling(lambda x, batch: {"y": global_max_pool(x, batch.batch).sum(1, keepdim=True)}))
    stock, steps, data = copy.deepcopy(module.net), Steps(), graphs(12)
    trainer("static", callbacks=[steps], max_epochs=1).fit(module, PaddedDataModule(data, batch_size=4))
    assert_stock_agrees(steps.steps, stock, data)


@pytest.mark.slow
@pytest.mark.rotated(shares=8)
def test_the_gpu_check_passes_without_development_tools():
    """In one process, which is quicker than `make gpu-check`."""
    absent = "import sys, pytest; sys.modules.update(dict.fromkeys(['rdkit', 'jsonargparse', 'hypothesis']))"
    script = f"{absent}; sys.exit(pytest.main(['--disable-plugin-autoload', 'gpu_check/cases.py']))"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
