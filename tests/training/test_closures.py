"""Loss closures against stock, unpadded, eager PyG in float64."""

import copy
import itertools

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv, GraphConv, global_add_pool, global_mean_pool

import padlight
from padlight import Budget, InexactError, PaddedDataModule, Target, TraceError

from support import (
    Module,
    Net,
    Steps,
    assert_stock_agrees,
    close,
    count_traces,
    graph,
    graph_loss,
    graphs,
    sgd,
    trainer,
)

BUDGET = Budget(67, 131, 7)
COMPILED = pytest.param(
    True, marks=[pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")]
)


class External(padlight.ExternalDataTrainingLossMixin, nn.Module):
    def __init__(self, net=None):
        super().__init__()
        self.net, self.scale = (net or Net()).double(), 1.0

    def training_loss(self, batch):
        return self.scale * graph_loss(self.net(batch), batch)


class Internal(padlight.InternalDataTrainingLossMixin, nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.net, self.graph = Net().double(), batch

    def training_loss(self):
        return graph_loss(self.net(self.graph), self.graph)


def stock_loss(net, data):
    batch = Batch.from_data_list(data)
    return graph_loss(net(batch), batch)


def gradients(net):
    return {name: parameter.grad for name, parameter in net.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("compile", [False, COMPILED])
@pytest.mark.parametrize("make", [External, Module])
def test_a_closure_trains_as_stock_and_is_traced_once(make, compile, monkeypatch):
    data, model = graphs(20), make()
    parts = [data[start : start + size] for start, size in ((0, 5), (5, 3), (8, 4), (12, 5), (17, 3))]
    stock, traces = copy.deepcopy(model.net), count_traces(monkeypatch)
    closure = model.training_loss_closure((padlight.pad(part, BUDGET) for part in parts), compile=compile)
    optimizers = sgd(model.parameters()), sgd(stock.parameters())
    for part in parts:
        losses = closure(), stock_loss(stock, part)
        for loss, optimizer in zip(losses, optimizers):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        close((losses[0], gradients(model.net)), (losses[1], gradients(stock)))
        close(model.net.state_dict(), stock.state_dict())
    assert len(traces) == 1
    with pytest.raises(RuntimeError, match="no batch left"):
        closure()


def test_training_loss_is_eager_and_takes_a_batch_or_an_iterator():
    data, model = graphs(8), External()
    stock, batches = copy.deepcopy(model.net), [padlight.pad(part, BUDGET) for part in (data[:4], data[4:])]
    stream = iter(batches)
    found = [model.training_loss(stream), model.training_loss(stream), model.training_loss(batches[0])]
    close(found, [stock_loss(stock, part) for part in (data[:4], data[4:], data[:4])])


def test_lbfgs_reaches_the_optimum_of_unpadded_eager():
    class Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = GCNConv(4, 1)

        def forward(self, batch):
            return {"y": global_mean_pool(self.conv(batch.x, batch.edge_index), batch.batch)}

    def minimise(net, loss_fn):
        options = {"tolerance_grad": 1e-13, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        optimizer = torch.optim.LBFGS(net.parameters(), max_iter=60, **options)

        def reevaluate():
            optimizer.zero_grad()
            loss = loss_fn()
            loss.backward()
            return loss

        optimizer.step(reevaluate)

    data, model = graphs(20), External(Linear())
    stock = copy.deepcopy(model.net)
    minimise(model, model.training_loss_closure(padlight.pad(data, Budget(301, 601, 29)), compile=False))
    minimise(stock, lambda: stock_loss(stock, data))
    assert (
        max(gradient.abs().max() for gradient in torch.autograd.grad(stock_loss(stock, data), stock.parameters()))
        < 1e-7
    )
    # A line search cannot see a step smaller than the root of the loss's rounding error.
    close(model.net.state_dict(), stock.state_dict(), 1e-7)


def test_several_losses_can_wait_for_one_backward_pass():
    data, model = graphs(8), External()
    stock, parts = copy.deepcopy(model.net), (data[:4], data[4:])
    closure = model.training_loss_closure((padlight.pad(part, BUDGET) for part in parts), compile=False)
    for first, second in ((closure(), closure()), [stock_loss(stock, part) for part in parts]):
        (first.sqrt() - 3 * second).backward(retain_graph=True)
        first.backward()
    close(gradients(model.net), gradients(stock))
    close(model.net.state_dict(), stock.state_dict())


def test_a_closure_follows_the_module_and_the_grad_mode():
    data, model = graphs(4), External()
    stock, closure = copy.deepcopy(model.net), model.training_loss_closure(padlight.pad(data, BUDGET), compile=False)
    with torch.no_grad():
        loss = closure()
    close(loss, stock_loss(stock, data))
    assert not loss.requires_grad
    close(closure(), stock_loss(stock, data))
    model.scale = 2.0
    for net in (model.eval().net, stock.eval()):
        net.conv.requires_grad_(False)
    closure().backward(), (2 * stock_loss(stock, data)).backward()
    close(gradients(model.net), gradients(stock))
    for scale in range(3, 13):  # More values than a step may have traces.
        model.scale = float(scale)
        close(closure(), scale * stock_loss(stock, data))


def test_a_closure_follows_autocast():
    class Product(padlight.ExternalDataTrainingLossMixin, nn.Linear):
        def training_loss(self, x):
            with torch.autocast("cpu", enabled=False):
                exact = self(x)
            return (self(x).float() + exact).square().mean()

    model, x = Product(8, 8), torch.randn(5, 8)
    closure = model.training_loss_closure(x, compile=False)
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            found, expected = closure(), model.training_loss(x)
        close(found, expected, 0)


@pytest.mark.parametrize("mode", ["error", "warn", "off"])
def test_a_trace_that_differs_is_found_before_the_first_call_changes_anything(mode):
    class Telling(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, batch):
            scale = 1 if type(batch.num_nodes) is int else 2
            return {"y": scale * global_add_pool(self.norm(batch.x), batch.batch)[:, :1]}

    model = External(Telling())
    model.check = mode
    closure = model.training_loss_closure(padlight.pad(graphs(5), BUDGET), compile=False)
    if mode == "error":
        for _ in range(2):
            with pytest.raises(InexactError, match="Tracing changes"):
                closure()
    elif mode == "warn":
        with pytest.warns(UserWarning, match="Tracing changes"):
            closure()
    else:
        closure()
    assert model.net.norm.num_batches_tracked == (mode != "error")


def test_a_module_that_owns_its_graph_follows_changes_to_it(monkeypatch):
    data = graphs(9)
    model = Internal(padlight.pad(data[:4], BUDGET))
    stock, traces = copy.deepcopy(model.net), count_traces(monkeypatch)
    closure = model.training_loss_closure(compile=False)
    close(model.training_loss(), stock_loss(stock, data[:4]))
    closure().backward(), stock_loss(stock, data[:4]).backward()
    close(gradients(model.net), gradients(stock))

    model.graph.y = model.graph.y + 1
    for part in data[:4]:
        part.y += 1
    close(closure(), stock_loss(stock, data[:4]))
    assert len(traces) == 1
    model.graph = padlight.pad(data[4:], Budget(71, 137, 8))
    close(closure(), stock_loss(stock, data[4:]))
    close(model.net.state_dict(), stock.state_dict())


def test_a_graph_of_its_own_gives_the_same_loss_padded_or_not():
    class Nodes(padlight.InternalDataTrainingLossMixin, nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.data = GCNConv(4, 3).double(), graph(9, 20)
            self.data.train_mask = torch.arange(9) < 5

        def training_loss(self):
            data = self.data
            return F.cross_entropy(
                self.conv(data.x, data.edge_index)[data.train_mask], data.node_class[data.train_mask]
            )

    model = Nodes()
    expected = F.cross_entropy(model.conv(model.data.x, model.data.edge_index)[:5], model.data.node_class[:5])
    closure = model.training_loss_closure(compile=False)
    close(closure(), expected)
    levels = {"train_mask": "node", "node_class": "node", "edge_value": "edge"}
    model.data = padlight.pad([model.data], Budget(10, 21, 2), levels=levels)
    close(closure(), expected)


def test_an_unpadded_graph_of_its_own_can_have_input_grads():
    class Slope(padlight.InternalDataTrainingLossMixin, nn.Module):
        input_grads = ("x",)

        def __init__(self):
            super().__init__()
            self.conv, self.data, self.other = GraphConv(4, 1).double(), graph(6, 11), graph(3, 2)

        def training_loss(self):
            energy = self.conv(self.data.x, self.data.edge_index).tanh().sum()
            return torch.autograd.grad(energy, self.data.x, create_graph=True)[0].square().mean()

    model = Slope()
    x = model.data.x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model.conv(x, model.data.edge_index).tanh().sum(), x, create_graph=True)
    expected = torch.autograd.grad(slope.square().mean(), model.parameters())
    for loss in (model.training_loss(), model.training_loss_closure(compile=False)()):
        close(torch.autograd.grad(loss, model.parameters()), expected)
    with torch.no_grad():
        assert not model.training_loss().requires_grad and not model.data.x.requires_grad


@pytest.mark.parametrize("runtime", ["eager", "static", "emulator"])
def test_the_provided_step_trains_on_an_overridden_training_loss(runtime):
    class Penalised(Module):
        def training_loss(self, batch):
            return super().training_loss(batch) + self.net.conv.lin.weight.square().sum()

    data, module, steps = graphs(8), Penalised(), Steps()
    stock, runner = copy.deepcopy(module.net), trainer(runtime, callbacks=[steps], max_epochs=1)
    runner.fit(module, PaddedDataModule(data, batch_size=4))
    assert_stock_agrees(steps.steps, stock, data, lambda *a: graph_loss(*a) + stock.conv.lin.weight.square().sum())
    assert "train_loss" in runner.callback_metrics


def test_training_loss_uses_the_training_mask_in_any_mode():
    data = graphs(4)
    for part in data:
        part.train_mask = torch.arange(part.num_nodes) % 2 == 0
        part.val_mask = ~part.train_mask
    masks = {"train": "train_mask", "val": "val_mask"}
    module = Module(targets=Target("node_class", "node", F.cross_entropy, mask=masks)).eval()
    batch = Batch.from_data_list(data)
    expected = F.cross_entropy(module(batch)["node_class"][batch.train_mask], batch.node_class[batch.train_mask])
    close(module.training_loss(padlight.pad(data, BUDGET)), expected)


def test_the_method_of_a_later_base_is_not_hidden():
    class Base(L.LightningModule):
        def training_loss(self, batch):
            return batch.y.sum()

    data = graphs(3)
    module = type("Later", (padlight.MaskedStepMixin, Base), {})()
    close(module.training_step(padlight.pad(data, BUDGET)), Batch.from_data_list(data).y.sum())


def test_bad_data_is_named():
    data, model = graphs(4), External()
    batch = padlight.pad(data, BUDGET)
    with pytest.raises(TypeError, match=r"iter\(loader\)"):
        model.training_loss_closure(padlight.create_dataloader(data, batch_size=2))
    with pytest.raises(TypeError, match=r"iter\(batches\)"):
        model.training_loss([batch, batch])
    closure = model.training_loss_closure(batch, compile=False)
    with pytest.raises(TraceError, match="first derivatives only"):
        torch.autograd.grad(closure(), model.net.conv.lin.weight, create_graph=True)
    batch.x.requires_grad_()
    with pytest.raises(TraceError, match=r"batch\.x requires a gradient"):
        model.training_loss_closure(itertools.repeat(batch), compile=False)()


def test_unpadded_batches_may_have_several_shapes():
    class Squares(padlight.ExternalDataTrainingLossMixin, nn.Linear):
        def training_loss(self, x):
            return self(x).square().mean()

    module, batches = Squares(2, 1), [torch.randn(3, 2), torch.randn(4, 2), torch.randn(1, 2)]
    closure = module.training_loss_closure(iter(batches), compile=False)
    close([closure() for _ in batches], list(map(module.training_loss, batches)), 1e-6)


def test_bad_modules_are_named():
    external, internal = padlight.ExternalDataTrainingLossMixin, padlight.InternalDataTrainingLossMixin

    def closure_of(**members):
        return type("Bad", (external, L.LightningModule), members)().training_loss_closure(torch.ones(2), compile=False)

    with pytest.raises(NotImplementedError, match="Define training_loss"):
        closure_of()()
    with pytest.raises(TypeError, match=r"takes \(self, batch\)"):
        closure_of(training_loss=lambda self, output, labels: output)
    with pytest.raises(TypeError, match=r"returned shape \[2\]"):
        closure_of(training_loss=lambda self, x: x)()
    with pytest.raises(ValueError, match="check is True"):
        closure_of(check=True)
    with pytest.raises(TypeError, match="both loss mixins"):
        type("Both", (padlight.MaskedStepMixin, internal, L.LightningModule), {})
    model = Internal(graph(3, 2))
    model.second = graph(3, 2)
    with pytest.raises(ValueError, match=r"\['graph', 'second'\].*self\.data"):
        model.training_loss()


def test_a_closure_follows_the_trainers_step():
    class Annealed(padlight.ExternalDataTrainingLossMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.losses = nn.Parameter(torch.ones(())), []
            self.closure = self.training_loss_closure(torch.ones(2), compile=False)

        def training_loss(self, x):
            return self.weight * x.sum() * self.global_step

        def training_step(self, batch):
            self.losses.append(self.closure())
            return self.losses[-1]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    module = Annealed()
    trainer(max_epochs=1).fit(module, torch.utils.data.DataLoader(range(12)))
    assert torch.stack(module.losses).tolist() == list(range(0, 24, 2))
