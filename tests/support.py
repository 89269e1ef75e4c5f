"""Graphs, modules and the stock, unpadded, eager oracle that the tests share."""

import copy
import functools

import lightning as L
import pytest
import torch
import torchmetrics
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, Sequential, global_add_pool

import padlight
from padlight.tracing import trace_cache

RUNTIMES = ["eager", "static", "emulator"]
# For what the emulator shares with the static strategy, which traces faster.
EMULATOR_IF_SLOW = ["eager", "static", pytest.param("emulator", marks=pytest.mark.slow)]


def graph(num_nodes, num_edges, index=0, seed=0):
    """Float64, with self-loops and repeated edges wherever chance puts them."""
    generator = torch.Generator().manual_seed(1000 * seed + index)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    return Data(
        x=normal(num_nodes, 4),
        edge_index=torch.randint(num_nodes, (2, num_edges), generator=generator),
        edge_attr=normal(num_edges, 3),
        y=normal(1, 1),
        node_class=torch.randint(3, (num_nodes,), generator=generator),
        edge_value=normal(num_edges),
        number=index,
        name=f"graph {index}",
    )


def graphs(count, seed=0, largest=12):
    """Graph 1 has one node and graph 2 has no edges."""
    sizes = torch.randint(2, largest + 1, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
    return [graph(1 if i == 1 else n, 0 if i == 2 else 2 * n + i % 3, i, seed) for i, n in enumerate(sizes)]


@st.composite
def graph_lists(draw, least=1, most=6):
    sizes = draw(st.lists(st.tuples(st.integers(1, 7), st.integers(0, 12)), min_size=least, max_size=most))
    return [graph(nodes, edges, index) for index, (nodes, edges) in enumerate(sizes)]


def budget_for(data, nodes=0, edges=0, slots=0):
    """An exact fit, plus the given spare slots."""
    return padlight.Budget(
        sum(g.num_nodes for g in data) + 1 + nodes, sum(g.num_edges for g in data) + 1 + edges, len(data) + 1 + slots
    )


def close(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def trainer(runtime="eager", **options):
    devices = {
        "eager": lambda: {"accelerator": "cpu"},
        "static": lambda: {"accelerator": "cpu", "strategy": padlight.StaticStrategy(compile=False)},
        "compiled": lambda: {"accelerator": "cpu", "strategy": padlight.StaticStrategy(compile=True)},
        "emulator": lambda: {"accelerator": "ipu", "strategy": padlight.IPUStrategy(runtime="emulator")},
        "cuda eager": lambda: {"accelerator": "gpu"},
        "cuda": lambda: {"accelerator": "gpu", "strategy": padlight.StaticStrategy(compile=False)},
        "cuda compiled": lambda: {"accelerator": "gpu", "strategy": padlight.StaticStrategy(compile=True)},
    }
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(**{"devices": 1, "max_epochs": 2, "logger": False, **quiet, **devices[runtime](), **options})


def count_traces(monkeypatch):
    """A list that gains the settings of each trace. A step cannot count its own, as its appends are replayed."""
    made, trace_step = [], trace_cache.trace_step
    monkeypatch.setattr(trace_cache, "trace_step", lambda *args: made.append(args[2]) or trace_step(*args))
    return made


class Net(nn.Module):
    """Has self-loops, BatchNorm over nodes, edges and graphs, and pooling without a size."""

    def __init__(self):
        super().__init__()
        self.conv, self.node_norm, self.node_head = GCNConv(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.edge_head = nn.Sequential(nn.Linear(9, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))
        self.graph_head = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1))
        self.unused = nn.Linear(1, 1)

    def forward(self, batch):
        h = self.node_norm(self.conv(batch.x, batch.edge_index)).tanh()
        row, col = batch.edge_index
        return {
            "y": self.graph_head(global_add_pool(h, batch.batch)),
            "node_class": self.node_head(h),
            "edge_value": self.edge_head(torch.cat([h[row] * h[col], batch.edge_attr], 1)),
        }


class Module(padlight.MaskedStepMixin, L.LightningModule):
    """Scores the graph-level output of ``Net``, unless given other targets."""

    def __init__(self, net=None, targets=None, dtype=torch.float64):
        super().__init__()
        self.net = Net() if net is None else net
        self.given_targets = targets
        self.to(dtype)

    def forward(self, batch):
        return self.net(batch)

    def configure_targets(self):
        mae = {"mae": torchmetrics.MeanAbsoluteError()}
        return self.given_targets or padlight.Target("y", "graph", nn.MSELoss(), metrics=mae)

    def configure_optimizers(self):
        return sgd(self.parameters())


def sequential(inputs, layers):
    """PyG generates a forward only for a caller that it can import. A test module would get an earlier one's."""
    return Sequential(inputs, layers)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9, weight_decay=0.01)


def graph_loss(output, batch):
    return nn.functional.mse_loss(output["y"], batch.y)


class Steps(L.Callback):
    """Keeps each training step's graphs, loss, gradients and resulting state."""

    def __init__(self):
        self.steps, self.patch = [], pytest.MonkeyPatch()

    def on_train_batch_start(self, trainer, *args):
        # The emulator steps copies of the parameters, which share their optimizer state with the originals.
        def noting(optimizer, *args, **kwargs):
            self.by_state.update({id(state): p.grad for p, state in optimizer.state.items() if p.grad is not None})
            return step(optimizer, *args, **kwargs)

        self.by_state, kind = {}, type(trainer.optimizers[0])
        if isinstance(trainer.strategy, padlight.IPUStrategy):
            step = kind.step
            self.patch.setattr(kind, "step", functools.wraps(step)(noting))

    def on_exception(self, *args):
        self.patch.undo()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.patch.undo()
        state = trainer.optimizers[0].state
        emulated = isinstance(trainer.strategy, padlight.IPUStrategy)
        parameters = module.net.named_parameters()
        gradients = {name: self.by_state.get(id(state.get(p))) if emulated else p.grad for name, p in parameters}
        gradients = {name: gradient.clone() for name, gradient in gradients.items() if gradient is not None}
        numbers = batch.number[batch.graph_mask].tolist()
        self.steps.append((numbers, outputs["loss"], gradients, copy.deepcopy(module.net.state_dict())))


def assert_stock_agrees(steps, net, data, loss_fn=graph_loss, optimizer=sgd, after_step=None, tolerance=1e-9):
    """Train ``net`` with stock PyG on the graphs of each recorded step. Returns each step's output and batch."""
    assert steps
    optimizer = optimizer(net.parameters()) if callable(optimizer) else optimizer
    seen = []
    for numbers, loss, gradients, state in steps:
        batch = Batch.from_data_list([data[number] for number in numbers])
        optimizer.zero_grad(set_to_none=True)
        output = net(batch)
        expected = loss_fn(output, batch)
        expected.backward()
        close(loss, expected.detach(), tolerance)
        close(gradients, {name: p.grad for name, p in net.named_parameters() if p.grad is not None}, tolerance)
        optimizer.step()
        close(state, net.state_dict(), tolerance)
        seen.append((output, batch))
        if after_step:
            after_step()
    return seen


class Lazy(torch.utils.data.Dataset):
    """Has an index, but does not count as data in memory."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)
