"""Conformance: the module on the host and the weights on the device never disagree where anyone can see it."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.nn import global_add_pool

from padlight import PaddedDataModule, TraceError, collect

from ipu_support import Plain, slow_on
from support import Module, Net, trainer


def both(ipu, action, make=None, **options):
    """What ``action(trainer, module, data)`` gives on the IPU runtime and eagerly, with the final weights."""
    train, results = ipu.graphs(20), []
    for make_trainer in (ipu.trainer, trainer):
        torch.manual_seed(0)
        module = ipu.module(Net()) if make is None else make()
        result = action(make_trainer, module, PaddedDataModule(train, train, train, train, batch_size=5, **options))
        results.append((result, module.state_dict()))
    return results


@pytest.mark.slow
def test_fit_then_test_then_fit_again(ipu):
    def action(make_trainer, module, data):
        run = make_trainer(max_epochs=1, num_sanity_val_steps=2)
        run.fit(module, data)
        tested = run.test(module, data, verbose=False)
        run.fit_loop.max_epochs = 2
        run.fit(module, data)
        make_trainer(max_epochs=1).fit(module, data)
        assert {type(tensor) for tensor in (*module.parameters(), *module.buffers())} == {nn.Parameter, torch.Tensor}
        return tested, run.test(module, data, verbose=False)

    ipu.close(*both(ipu, action))


READS = [
    lambda net: net.conv.bias * 1,
    lambda net: torch.cat([net.conv.bias, net.node_norm.running_mean]),
    lambda net: net.conv.bias.data.clone(),
    lambda net: net.node_norm.num_batches_tracked.item(),
    lambda net: net.state_dict()["node_norm.running_var"].clone(),
    lambda net: copy.deepcopy(net.node_norm).weight,
    lambda net: pickle.loads(pickle.dumps(net.node_norm.running_mean)),
    lambda net: torch.nn.utils.parameters_to_vector(net.parameters()),
]


@slow_on("emulator")
def test_a_hook_reads_current_values(ipu):
    def action(make_trainer, module, data):
        seen = []
        read = LambdaCallback(on_train_batch_end=lambda _, module, *args: seen.append(READS[len(seen)](module.net)))
        make_trainer(callbacks=[read], limit_val_batches=0).fit(module, data)
        assert len(seen) == len(READS) and {type(value) for value in seen} == {int, nn.Parameter, torch.Tensor}
        return seen

    ipu.close(*both(ipu, action))


class Stateful(Module):
    """Reads and writes each kind of tensor that a module can hold."""

    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("scale", torch.ones((), dtype=self.dtype))
        self.register_buffer("columns", torch.tensor([3, 1, 2, 0]))
        self.register_buffer("enabled", torch.tensor([True, True, False, True]))
        self.register_buffer("graphs_seen", torch.tensor(0))
        self.plain, self.listed = torch.ones(4, dtype=self.dtype), [torch.ones(4, dtype=self.dtype)]

    def forward(self, batch):
        self.graphs_seen.add_(batch.graph_mask.sum())
        shift = torch.eye(4, dtype=batch.x.dtype)[0] + torch.ones(4, dtype=batch.x.dtype, device=self.device)
        batch.x = batch.x[:, self.columns] * self.enabled * self.scale * self.plain * self.listed[0] + shift
        return self.net(batch)


@slow_on("emulator")
def test_edits_on_the_host_reach_the_device(ipu):
    def edit(run, module, *args):
        edits = [
            lambda: module.scale.mul_(0.5),
            lambda: module.net.head.weight.data.clamp_(-0.1, 0.1),
            lambda: module.load_state_dict({key: value * 1 for key, value in start.items()}),
            lambda: setattr(module, "plain", module.plain / 2),
            lambda: module.columns.copy_(torch.arange(4)),
            lambda: module.enabled.fill_(True),
            lambda: module.listed[0].mul_(2),
        ]
        edits[(run.global_step - 1) % len(edits)]()

    def action(make_trainer, module, data):
        start.update(copy.deepcopy(module.state_dict()))
        run = make_trainer(callbacks=[LambdaCallback(on_train_batch_end=edit)], num_sanity_val_steps=0)
        run.fit(module, data)
        return run.callback_metrics["val_loss"].item()

    start = {}
    ipu.close(*both(ipu, action, lambda: ipu.module(kind=Stateful)))


@slow_on("emulator")
def test_a_buffer_that_a_step_writes_counts_each_graph_once(ipu):
    module, train = ipu.module(kind=Stateful), ipu.graphs(20)
    run = ipu.trainer({"device_iterations": 2}, accumulate_grad_batches=3, max_epochs=1, limit_val_batches=1)
    data = PaddedDataModule(train, train, batch_size=4)
    run.fit(module, data)
    assert module.graphs_seen.item() == 20 + next(iter(data.val_dataloader())).graph_mask.sum()


def test_replicas_may_not_write_to_buffers(emulator):
    with pytest.raises(TraceError, match=r"'graphs_seen'.*each replica"):
        emulator.trainer(devices=2).fit(emulator.module(kind=Stateful), PaddedDataModule(emulator.graphs(9)))


@slow_on("emulator")
def test_a_view_that_was_kept_shows_and_takes_current_values(ipu):
    def action(make_trainer, module, data):
        view, state, seen = module.net.head.weight.data, module.state_dict(), []

        def use(*_):
            seen.append(state["net.conv.bias"].clone())
            view.mul_(0.5)

        make_trainer(callbacks=[LambdaCallback(on_train_batch_end=use)], limit_val_batches=0).fit(module, data)
        return seen

    ipu.close(*both(ipu, action, ipu.module))


@slow_on("double")
def test_a_hook_may_change_a_batch_that_was_evaluated_ahead(ipu):
    def change(run, module, batch, batch_idx, *args):
        if batch_idx == 1:
            batch.x.mul_(2)
        if batch_idx == 3:
            module.net.head.bias.data.add_(1)

    def action(make_trainer, module, data):
        options = {"strategy": {"device_iterations": 4}} if make_trainer is not trainer else {}
        run = make_trainer(callbacks=[LambdaCallback(on_predict_batch_start=change)], **options)
        return collect(run.predict(module, data)).output

    ipu.close(*both(ipu, action, ipu.module))


class Awkward(Plain):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.lazy = nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyLinear(4)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, batch):
        batch.x = self.lazy(self.second(self.first(batch.x).tanh()))
        return super().forward(batch)


class Idioms(Plain):
    """Each means something else to PopTorch's tracer, unless it is spelled out."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(3))
        self.register_buffer("filled", torch.zeros(3))
        self.rows = nn.Parameter(torch.ones(2, 1))

    def forward(self, batch):
        batch.x.mul_(2)
        batch.x[:, 0] *= 0.5
        batch.x[:, 1] = batch.x[:, 2]
        output = super().forward(batch)
        with torch.no_grad():
            teacher = 2 * output["y"]
            self.average.data.mul_(0.5)
            self.average.detach().add_(output["node_class"][0])
            self.filled.copy_(teacher[0])
        half = batch.graph_mask.sum() / (2 * batch.graph_mask.sum())
        pooled = global_add_pool(batch.x[:, :1], batch.batch[torch.arange(len(batch.x))])
        return {"y": half * (output["y"] + teacher + output["y"].data) * self.rows[1] + 0.1 * pooled * self.average[0]}


@slow_on("emulator")
def test_what_torch_implies_holds_on_the_ipu(ipu):
    def action(make_trainer, module, data):
        make_trainer(num_sanity_val_steps=0).fit(module, data)

    ipu.close(*both(ipu, action, lambda: ipu.module(Idioms())))


@slow_on("emulator")
def test_tied_lazy_and_frozen_parameters(ipu):
    def action(make_trainer, module, data):
        make_trainer(limit_val_batches=0).fit(module, data)
        assert module.net.second.weight is module.net.first.weight

    ipu.close(*both(ipu, action, lambda: ipu.module(Awkward())))


@pytest.mark.slow
def test_the_learning_rate_finder_sees_the_losses_of_a_cpu(ipu, tmp_path):
    def action(make_trainer, module, data):
        module.lr = 0.1
        finder = Tuner(make_trainer(default_root_dir=tmp_path)).lr_find(module, data, max_lr=0.01, num_training=6)
        return finder.results["loss"]

    ipu.close(*both(ipu, action))


@slow_on("emulator")
def test_the_module_is_whole_after_an_interruption(ipu):
    def fail(run, *args):
        if run.global_step == 3:
            raise OSError("disk full")

    def action(make_trainer, module, data):
        with pytest.raises(OSError, match="disk full"):
            make_trainer(callbacks=[LambdaCallback(on_train_batch_end=fail)]).fit(module, data)
        assert type(module.net.conv.bias) is nn.Parameter
        return module.net.eval()(Batch.from_data_list(data.train_dataset))["y"]

    ipu.close(*both(ipu, action))


WRITES = {
    "out": lambda buffer, value: torch.add(value, buffer, out=buffer),
    "foreach": lambda buffer, value: torch._foreach_add_([buffer], [value]),
}


@pytest.mark.parametrize("name", WRITES)
@slow_on("emulator")
def test_a_buffer_comes_back_whichever_argument_it_is_written_through(ipu, name):
    if name == "foreach" and not ipu.emulated and torch.__version__ < "2.1":
        pytest.skip("torch 2.0 has foreach operators for the CPU and CUDA only")

    class Summing(Module):
        def __init__(self):
            super().__init__(Plain(), None, ipu.dtype)
            self.register_buffer("total", torch.zeros(4, dtype=ipu.dtype))

        def forward(self, batch):
            WRITES[name](self.total, self.masker.node_masker(batch.x).sum(0))
            return super().forward(batch)

    def action(make_trainer, module, data):
        make_trainer(num_sanity_val_steps=0).fit(module, data)

    ipu.close(*both(ipu, action, Summing))
