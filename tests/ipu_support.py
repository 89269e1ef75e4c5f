"""What the IPU tests share: a runtime with its precision, and the oracle for updates of several micro-batches."""

import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, SAGEConv, global_add_pool

import padlight

from support import Module, close, graph_loss, graphs, sgd, trainer

REAL = pytest.param("poptorch", marks=pytest.mark.poptorch)


class Ipu:
    """PopTorch has no float64, so only the emulator is compared at 1e-9."""

    def __init__(self, name):
        self.name, self.emulated = name, name == "emulator"
        self.dtype, self.tolerance = (torch.float64, 1e-9) if self.emulated else (torch.float32, 1e-4)

    def trainer(self, strategy=None, **options):
        chosen = padlight.IPUStrategy("emulator" if self.emulated else "poptorch", **(strategy or {}))
        return trainer("emulator", strategy=chosen, **{"num_sanity_val_steps": 0, **options})

    def graphs(self, count, seed=0):
        return in_dtype(graphs(count, seed), self.dtype)

    def module(self, net=None, targets=None, kind=Module):
        return kind(Plain() if net is None else net, targets, self.dtype)

    def close(self, found, expected):
        close(found, expected, self.tolerance)

    def assert_stock_agrees(self, calls, module, net, data, loss_fn=graph_loss, optimizer=sgd, **options):
        losses = train_stock(calls.updates, net, data, loss_fn, optimizer(net.parameters()), **options)
        self.close(module.net.state_dict(), net.state_dict())
        self.close(torch.stack(calls.losses), losses.view(len(calls.losses), -1).mean(1))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_on(runtime):
    """For a test with the ``ipu`` fixture, to which ``runtime`` adds little."""
    runtimes = [slow(name) if name == runtime else name for name in ("emulator", "double")]
    return pytest.mark.parametrize("ipu", [*runtimes, REAL], indirect=True)


def in_dtype(data, dtype):
    return [part.apply(lambda t: t.to(dtype) if t.is_floating_point() else t) for part in data]


class Plain(nn.Module):
    """Has no BatchNorm, so the way that graphs are divided into micro-batches cannot show."""

    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = GCNConv(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)
        self.node_head, self.unused = nn.Linear(6, 3), nn.Linear(1, 1)

    def forward(self, batch):
        h = self.hidden(self.conv(batch.x, batch.edge_index).tanh()).tanh()
        return {"y": self.head(global_add_pool(h, batch.batch)), "node_class": self.node_head(h)}


CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 2.0])


def two_targets():
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    classes = nn.CrossEntropyLoss(CLASS_WEIGHTS.clone(), label_smoothing=0.1)
    return {
        "graph": padlight.Target("y", "graph", nn.HuberLoss(delta=0.5), {"mae": torchmetrics.MeanAbsoluteError()}),
        "node": padlight.Target("node_class", "node", classes, {"acc": accuracy}, weight=0.5),
    }


def two_losses(output, batch):
    has_y, weights = ~batch.y.isnan(), CLASS_WEIGHTS.to(batch.y.dtype)
    graph_loss = F.huber_loss(output["y"][has_y], batch.y[has_y], delta=0.5) if has_y.any() else 0 * output["y"].sum()
    return graph_loss + 0.5 * F.cross_entropy(output["node_class"], batch.node_class, weights, label_smoothing=0.1)


def with_missing_labels(data):
    for part in data[::3]:
        part.y[:] = float("nan")
    return data


def hand_written(loss_of):
    class HandWritten(Module):
        def training_step(self, batch):
            return loss_of(self, self(batch), batch)

    return HandWritten


UNSHAREABLE = {
    "ends in 'sqrt'": lambda m, output, batch: m.masked_loss(batch, output).sqrt(),
    "ends in 'sum'": lambda m, output, batch: m.masker.graph_masker(output["y"]).sum(),
    "ends in 'max'": lambda m, output, batch: output["y"].max(),
    "ends in 'div'": lambda m, output, batch: (
        (m.masker.node_masker(output["node_class"]).sum(0) / batch.node_mask.sum()).sum() / batch.graph_mask.sum()
    ),
    "ends in 'gt'": lambda m, output, batch: (
        m.masker.node_masker(output["node_class"]).sum() / (m.masker.node_masker(batch.x.abs()).sum(0) > 0).sum()
    ),
    "in 'sqrt'": lambda m, output, batch: m.masker.graph_masker(output["y"]).sum() / batch.graph_mask.sum().sqrt(),
    "ends in 'add'": lambda m, output, batch: m.masker.graph_masker(output["y"]).sum() / (batch.graph_mask.sum() + 1),
    "different counts": lambda m, output, batch: (
        m.masker.graph_masker(output["y"]).sum() / batch.graph_mask.sum()
        + m.masker.node_masker(output["node_class"]).sum() / batch.node_mask.sum()
    ),
}


class Updates(L.Callback):
    """Keeps each update's graphs by batch, where Lightning accumulates."""

    def __init__(self):
        self.by_step = {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.by_step.setdefault(trainer.global_step, []).append(batch.number[batch.graph_mask].tolist())

    @property
    def updates(self):
        return list(self.by_step.values())


class Calls(L.Callback):
    """Keeps each call's loss, and each update's graphs by micro-batch. It reads no weights."""

    def __init__(self):
        self.updates, self.losses = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        numbers = [part.number[part.graph_mask].tolist() for part in (batch if isinstance(batch, list) else [batch])]
        options = trainer.strategy.training_options
        count = options.device_iterations if options else trainer.strategy.device_iterations
        ends = [-(-len(numbers) * update // count) for update in range(count + 1)]
        self.updates += [numbers[start:end] for start, end in zip(ends, ends[1:])]
        self.losses.append(outputs["loss"])

    def seen(self):
        return [number for update in self.updates for part in update for number in part]


def train_stock(updates, net, data, loss_fn, optimizer, forward=None, clip=None, after_update=None):
    """One stock update on one unpadded batch for each of ``updates``. Returns the losses."""
    assert updates
    losses = []
    for update in updates:
        parts = [[data[number] for number in numbers] for numbers in update]
        batch = Batch.from_data_list([graph for part in parts for graph in part])
        optimizer.zero_grad(set_to_none=True)
        loss = loss_fn(net(batch) if forward is None else forward(net, parts), batch)
        loss.backward()
        if clip:
            assert nn.utils.clip_grad_norm_(net.parameters(), clip) > clip
        optimizer.step()
        losses.append(loss.detach())
        if after_update:
            after_update()
    return torch.stack(losses)


def by_micro_batch(replicas):
    """BatchNorm's statistics are those of a micro-batch, and its running ones those of the first replica."""

    def forward(net, parts):
        outputs = []
        for slot, part in enumerate(parts):
            buffers = copy.deepcopy(dict(net.named_buffers())) if slot % replicas else {}
            outputs.append(torch.func.functional_call(net, buffers, Batch.from_data_list(part)))
        return {key: torch.cat([output[key] for output in outputs]) for key in outputs[0]}

    return forward


def _data(seed):
    generator = torch.Generator().manual_seed(seed)
    return Data(
        x=torch.randn(5, 4, generator=generator),
        edge_index=torch.randint(5, (2, 7), generator=generator),
        y=torch.randint(3, (5,), generator=generator),
        train_mask=torch.randperm(5, generator=generator)[:2],
        name=f"graph {seed}",
    )


def _hetero_data(seed):
    paper, author = _data(seed), _data(seed + 100)
    return HeteroData(
        {("author", "writes", "paper"): {"edge_index": author.edge_index}},
        paper={"x": paper.x, "y": paper.y, "train_mask": paper.train_mask},
        author={"x": author.x},
        name=paper.name,
    )


KINDS = {
    "Data": _data,
    "Batch": lambda seed: Batch.from_data_list([_data(seed), _data(seed + 10)]),
    "HeteroData": _hetero_data,
    "hetero Batch": lambda seed: Batch.from_data_list([_hetero_data(seed), _hetero_data(seed + 10)]),
}


class Annotator(nn.Module):
    """Adds ``h``, ``out`` and ``loss`` to the PyG object that it is given."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = SAGEConv(4, 6), nn.Linear(6, 3)

    def forward(self, data):
        if isinstance(data, HeteroData):
            nodes, source, edge_index = data["paper"], data["author"].x, data["author", "paper"].edge_index
        else:
            nodes, source, edge_index = data, data.x, data.edge_index
        nodes.h = self.conv((source, nodes.x), edge_index).tanh()
        nodes.out = self.head(nodes.h)
        chosen = [value.index_select(0, nodes.train_mask) for value in (nodes.out, nodes.y)]
        data.loss = nn.functional.cross_entropy(*chosen)
        return data


def assert_annotated(result, given, net):
    def fields(data):
        stores = {"": data.to_dict()} if isinstance(data, Data) else data.to_dict()
        return {(kind, key): value for kind, store in stores.items() for key, value in store.items()}

    assert type(result) is type(given)
    found, expected = fields(result), fields(net(copy.deepcopy(given)))
    assert set(found) == set(expected) and {"h", "out", "loss"} < {key for _, key in found}
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            close(found[key].detach(), value.detach(), 1e-5 if value.requires_grad else 0)
        else:
            assert found[key] == value
    if isinstance(given, Batch):
        assert result.num_graphs == 2
        for key in ("h", "out", "loss"):
            del result[key]
        assert result.get_example(1).name == given.get_example(1).name
