"""Conformance: what an IPU can run because it gets the traced graph, and not the user's Python."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_geometric.nn import global_add_pool

import padlight
from padlight import PaddedDataModule, TraceError, compat
from padlight.runtimes.ipu import program

from ipu_support import Calls, Ipu, Plain, by_micro_batch, hand_written, in_dtype, slow_on
from support import Module, Net, graph, graph_loss, trainer


class Slopes(Plain):
    def forward(self, batch):
        x = batch.x.clone().requires_grad_()
        energy = global_add_pool(self.head(self.conv(x, batch.edge_index).tanh()), batch.batch)
        (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return {"y": energy + global_add_pool(slope.square(), batch.batch).mean(1, True)}


class Gaps(Plain):
    def forward(self, batch):
        return {"y": super().forward(batch)["y"] - global_add_pool(batch.x.log().nan_to_num(0), batch.batch)[:, :1] / 9}


class Checkpointed(Plain):
    """Stock updates the statistics once more for each checkpoint, in the order of the backward pass."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)

    def forward(self, batch):
        h = self.conv(batch.x, batch.edge_index)
        for _ in range(2):
            h = checkpoint(lambda x: self.norm(x).sin(), h, use_reentrant=True)
        return {"y": self.head(global_add_pool(h.tanh(), batch.batch))}


class Recurrent(Plain):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, batch):
        return {"y": self.head(global_add_pool(self.lstm(batch.x.view(-1, 2, 2))[0][:, -1], batch.batch))}


@pytest.mark.parametrize("net", [Slopes, Gaps, Checkpointed, pytest.param(Recurrent, marks=pytest.mark.slow)])
def test_a_model_that_poptorch_could_not_trace_itself_trains_as_stock(ipu, net):
    train, module, calls = ipu.graphs(10), ipu.module(net()), Calls()
    stock = copy.deepcopy(module.net)
    ipu.trainer(callbacks=[calls]).fit(module, PaddedDataModule(train, batch_size=5))
    ipu.assert_stock_agrees(calls, module, stock, train)


class OnEdges(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.edges, self.head = nn.Linear(4, 32), nn.Linear(67, 48), nn.Linear(48, 1)

    def forward(self, batch):
        h, (j, i) = self.nodes(batch.x), batch.edge_index
        messages = self.edges(torch.cat([h[i], h[j], batch.edge_attr], 1)).tanh()
        return {"y": self.head(global_add_pool(messages, batch.batch[i], batch.num_graphs)) / 100}


@pytest.mark.parametrize("pipeline", [(), ("net.edges",)])
def test_a_product_on_edges_is_made_on_nodes_unless_there_is_a_pipeline(ipu, pipeline, monkeypatch):
    targets, handle = [], program.use_handled_operators

    def noting(module):
        handle(module)
        targets.extend(node.target for node in module.graph.nodes)

    monkeypatch.setattr(program, "use_handled_operators", noting)
    train = in_dtype([graph(12, 150, index) for index in range(4)], ipu.dtype)
    module, calls = ipu.module(OnEdges()), Calls()
    stock = copy.deepcopy(module.net)
    options = {"accumulate_grad_batches": 3, "devices": 2} if pipeline else {}
    ipu.trainer({"pipeline": pipeline}, callbacks=[calls], **options).fit(module, PaddedDataModule(train, batch_size=2))
    ipu.assert_stock_agrees(calls, module, stock, train)
    assert (torch.ops.aten.cat.default in targets) == bool(pipeline) and torch.ops.aten.scatter.value not in targets


class Branching(Plain):
    """The way for several graphs gives NaN for one, in values and in gradients."""

    def __init__(self):
        super().__init__()
        self.register_buffer("singles", torch.zeros(()))

    def forward(self, batch):
        y = super().forward(batch)["y"]
        if batch.num_graphs > 1:
            return {"y": y / (y.std() + 1)}
        self.singles += 1
        return {"y": y.sin()}


def loader_of(data, *parts):
    budget = padlight.Budget(60, 130, 5)
    return DataLoader([padlight.pad([data[number] for number in part], budget) for part in parts], batch_size=None)


@pytest.mark.parametrize("accumulation", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_branch_that_only_a_short_batch_takes_trains_as_stock(ipu, accumulation):
    train, module, calls = ipu.graphs(11), ipu.module(Branching()), Calls()
    stock, loader = copy.deepcopy(module.net), loader_of(train, [0, 1, 2], [3, 4, 5, 6], [7, 8, 9], [10])
    ipu.trainer(accumulate_grad_batches=accumulation, callbacks=[calls]).fit(module, loader)
    ipu.assert_stock_agrees(calls, module, stock, train, forward=by_micro_batch(1))
    assert module.net.singles == 2


@slow_on("double")
def test_batches_that_are_computed_ahead_get_the_results_of_their_own_branch(ipu):
    class Predicting(Module):
        def predict_step(self, batch):
            return self(batch)["y"].squeeze()

    module, loader = ipu.module(kind=Predicting), loader_of(ipu.graphs(9), [0, 1], [2], [3, 4, 5], [6], [7, 8])
    ipu.close(ipu.trainer({"device_iterations": 3}).predict(module, loader), trainer().predict(module, loader))


def logging_a_variance(module, y, batch):
    variance = y.var()
    module.log("variance", variance)
    return variance if batch.num_graphs > 1 else 0


# Each is a further term of the loss, whose way for several graphs fails or is NaN for one.
TERMS = {
    "logged": logging_a_variance,
    "two buffers": lambda module, y, batch: y.mean() * (module.first if batch.num_graphs > 1 else module.second),
    "counts": lambda module, y, batch: (y[torch.arange(n) * 2 % n] * y).sum() if (n := batch.num_graphs) > 1 else 0,
    "integers": lambda module, y, batch: y.mean() * (9 // batch.batch.max()) if batch.num_graphs > 1 else 0,
    "infinity": lambda module, y, batch: F.huber_loss(y, y.detach() + torch.inf, reduction="none").clamp(max=1).sum(),
}


@pytest.mark.parametrize("name", TERMS)
def test_the_way_that_is_not_taken_leaves_no_mark(emulator, name):
    def weights(run):
        def loss(module, output, batch):
            return graph_loss(output, batch) + 0.01 * TERMS[name](module, output["y"], batch)

        torch.manual_seed(0)
        module = emulator.module(Plain(), kind=hand_written(loss))
        module.register_buffer("first", torch.tensor(1.0))
        module.register_buffer("second", torch.tensor(9.0))
        run.fit(module, loader_of(emulator.graphs(8), [0, 1, 2], [3, 4, 5, 6], [7]))
        return module.state_dict()

    emulator.close(weights(emulator.trainer({"device_iterations": 3}, max_epochs=1)), weights(trainer(max_epochs=1)))


def test_a_view_of_a_buffer_that_the_step_changes_is_refused(emulator):
    def loss(module, output, batch):
        module.totals.add_(1)
        return graph_loss(output, batch) * module.first.clone()

    module = emulator.module(Plain(), kind=hand_written(loss))
    module.register_buffer("totals", torch.zeros(2))
    module.first = module.totals[0]
    with pytest.raises(TraceError, match="shares memory with 'totals'"):
        emulator.trainer().fit(module, loader_of(emulator.graphs(2), [0, 1]))


def test_a_branch_that_trains_other_weights_is_refused(emulator):
    def loss(module, output, batch):
        return graph_loss(output, batch) if batch.num_graphs > 1 else output["node_class"].mean()

    with pytest.raises(TraceError, match=r"(?s)batch\.num_graphs > 1.*compiles a step once"):
        emulator.trainer().fit(emulator.module(kind=hand_written(loss)), loader_of(emulator.graphs(3), [0, 1], [2]))


def test_the_steps_python_does_not_run_under_poptorch(through_poptorch, monkeypatch):
    poptorch, module = pytest.importorskip("poptorch"), through_poptorch.module()
    wrap = poptorch.trainingModel

    def without_forward(*args):
        monkeypatch.setattr(F, "mse_loss", None)
        monkeypatch.setattr(Plain, "forward", None)
        return wrap(*args)

    monkeypatch.setattr(poptorch, "trainingModel", without_forward)
    before = module.net.head.weight.detach().clone()
    through_poptorch.trainer(max_steps=1).fit(module, PaddedDataModule(through_poptorch.graphs(5)))
    assert Plain.forward is None and not torch.equal(module.net.head.weight, before)


def test_batch_norms_buffers_are_written_where_they_are_held_on_a_device_that_is_not_the_cpu(double):
    """The double computes on the CPU, where a write to a copy that was moved to the device cannot be told apart."""
    ipu = Ipu("double")
    ipu.trainer(max_steps=1).fit(ipu.module(Net()), PaddedDataModule(ipu.graphs(8)))
    (executor,) = double.executors
    state = {name: tensor.to("meta") for name, tensor in executor.model.state_dict().items()}
    torch.func.functional_call(executor.model, state, tuple(tensor.to("meta") for tensor in executor.inputs))
    written = {name.rpartition("node_norm__")[2] for name, tensor in state.items() if compat.version_of(tensor)}
    assert {"running_mean", "running_var", "num_batches_tracked"} < written and "weight" not in written
