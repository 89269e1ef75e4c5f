"""Large graphs, and modules for their nodes and links."""

import copy
import itertools

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GINEConv, SAGEConv

import padlight

from support import Module, close, graph, sgd


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def combinations(*choices, quick):
    """Every combination of the ``choices``. Those that are not ``quick`` are slow tests."""
    every = list(itertools.product(*choices))
    assert all(case in every for case in quick)
    return [pytest.param(*case) if case in quick else slow(*case) for case in every]


def large_graph(nodes=120, edges=400):
    data = graph(nodes, edges)
    part = torch.arange(nodes) % 4
    return Data(
        x=data.x,
        edge_index=data.edge_index,
        edge_attr=data.edge_attr,
        y=data.node_class,
        train_mask=part < 2,
        val_mask=part == 2,
        test_idx=(part == 3).nonzero()[:, 0].flip(0),
    )


def with_hubs(nodes=400, edges=1600):
    """In-degrees follow a power law, and the first nodes have the highest."""
    data = large_graph(nodes, edges)
    chance = torch.rand(edges, generator=torch.Generator().manual_seed(0))
    data.edge_index[1] = (chance**4 * nodes).long()
    return data


def typed_graph():
    generator, data = torch.Generator().manual_seed(0), HeteroData()
    counts = {"user": 60, "item": 45, "tag": 1}
    for kind, count in counts.items():
        data[kind].x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    for source, target, count in (
        ("user", "item", 130),
        ("item", "user", 110),
        ("user", "user", 70),
        ("item", "tag", 2),
    ):
        ends = [torch.randint(counts[end], (count,), generator=generator) for end in (source, target)]
        data[source, "to", target].edge_index = torch.stack(ends)
    data["tag", "to", "item"].edge_index = torch.tensor([[0], [7]])
    data["user"].y = torch.randint(3, (60,), generator=generator)
    data["user"].train_mask = torch.arange(60) % 2 == 0
    return data


BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")


def shop(users=14, items=11, purchases=70, seed=0, level="edge"):
    """Times from 0 to 19, of the purchases or of the items. Some purchases are repeated."""
    generator, data = torch.Generator().manual_seed(seed), HeteroData()
    for kind, count in (("user", users), ("item", items)):
        data[kind].x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    data[BUYS].edge_index = torch.stack([torch.randint(n, (purchases,), generator=generator) for n in (users, items)])
    data[BOUGHT].edge_index = data[BUYS].edge_index.flip(0)
    if level == "edge":
        data[BUYS].time = data[BOUGHT].time = torch.randint(20, (purchases,), generator=generator)
    else:
        data["item"].time = torch.randint(20, (items,), generator=generator) * (torch.arange(items) > 0)
    return data


def timed_graph(nodes=20, edges=70, seed=0, level="edge"):
    data, count = graph(nodes, edges, seed=seed), edges if level == "edge" else nodes
    time = torch.randint(20, (count,), generator=torch.Generator().manual_seed(seed)) * (torch.arange(count) > 0)
    return Data(x=data.x, edge_index=data.edge_index, time=time)


class Encoder(nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        self.first, self.second = GINEConv(nn.Linear(4, 6), edge_dim=3), SAGEConv(6, 3)
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()

    def forward(self, batch):
        return self.second(self.norm(self.first(batch.x, batch.edge_index, batch.edge_attr)).tanh(), batch.edge_index)


class Scorer(Encoder):
    def forward(self, batch):
        h, (source, target) = super().forward(batch), batch.edge_label_index
        return (h[source] * h[target].tanh()).sum(1)


def node_module(net=None, **options):
    metrics = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}
    return Module(net or Encoder(), padlight.Target("y", "node", nn.CrossEntropyLoss(), metrics, **options))


def link_module(net=None, **options):
    return Module(net or Scorer(), padlight.Target("edge_label", "link", nn.BCEWithLogitsLoss(), **options))


class Batches(L.Callback):
    """Keeps the training batches, as lists of those of one call."""

    def __init__(self):
        self.calls = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.calls.append(copy.deepcopy(list(batch) if isinstance(batch, list) else [batch]))


def subgraph_of(data, batch):
    """Stock and unpadded, read from the large graph by the batch's ids."""
    n_id, e_id = batch.n_id[batch.node_mask], batch.e_id[batch.edge_mask]
    rows = torch.full((data.num_nodes,), -1).index_copy(0, n_id, torch.arange(len(n_id)))
    edges = {"edge_index": rows[data.edge_index[:, e_id]], "edge_attr": data.edge_attr[e_id]}
    return Data(x=data.x[n_id], y=data.y[n_id], n_id=n_id, **edges)


def assert_stock_trains_alike(trained, net, updates, loss_terms):
    """``loss_terms(net, batch)`` gives a loss for each seed. An update takes their mean over its batches."""
    assert updates
    optimizer = sgd(net.parameters())
    for batches in updates:
        optimizer.zero_grad()
        torch.cat([loss_terms(net, batch) for batch in batches]).mean().backward()
        optimizer.step()
    close(trained.state_dict(), net.state_dict())
