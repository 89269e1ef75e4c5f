"""Layers whose stock code fixes a size, or that a lowering replaces, in uses that the layer table does not have."""

import copy

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils

import padlight
from padlight.lowering.replacements.registry import REPLACEMENTS

from lowering_support import assert_lowers_exactly
from support import Module, Steps, assert_stock_agrees, graph, graphs, trainer


class OwnLSTM(gnn.aggr.LSTMAggregation):
    def forward(self, x, index, **options):
        return super().forward(x.tanh(), index)


def gated(layers, b):
    return layers[0](b.x, b.edge_index, layers[1](b.edge_attr)[:, 0].sigmoid() * (b.edge_index[0] <= b.edge_index[1]))


def stored_loops(conv, b):
    b.edge_index = utils.add_self_loops(b.edge_index, num_nodes=b.num_nodes)[0]
    return conv(b.x, b.edge_index)


def top_k(pool, b):
    return pool(b.x, b.edge_index, batch=b.batch)


def without_a_node_count(helper):
    return lambda: gnn.GraphConv(4, 3), lambda conv, b: conv(b.x, *helper(b.edge_index))


USES = {
    "a norm applied twice": (lambda: nn.BatchNorm1d(4, momentum=None), lambda f, b: f(f(b.x) + 1)),
    "a norm in 3D": (lambda: nn.BatchNorm1d(2), lambda f, b: f(b.x.view(-1, 2, 2))),
    "a norm of half rows": (lambda: nn.BatchNorm1d(2), lambda f, b: f(b.x.view(-1, 2))),
    "a norm far from zero": (lambda: nn.BatchNorm1d(4), lambda f, b: f(b.x + 1e4)),
    "add_self_loops": without_a_node_count(utils.add_self_loops),
    "add_remaining_self_loops": without_a_node_count(utils.add_remaining_self_loops),
    "gcn_norm": without_a_node_count(lambda edges: gnn.conv.gcn_conv.gcn_norm(edges, dtype=torch.float64)),
    "get_laplacian": without_a_node_count(lambda edges: utils.get_laplacian(edges, None, "sym", torch.float64)),
    "weights cut to a count": (
        lambda: nn.Embedding(99, 4),
        lambda f, b: f.weight[: len(b.x)] * f.weight.exp()[: len(b.x)] * b.x,
    ),
    "edge weights of zero": (lambda: nn.ModuleList([gnn.GCNConv(4, 3), nn.Linear(3, 1)]), gated),
    "Cheb with a mean": (lambda: gnn.ChebConv(4, 3, 2, aggr="mean"), lambda f, b: f(b.x, b.edge_index)),
    "a subclass that leaves sizes out": (lambda: OwnLSTM(4, 3), lambda f, b: f(b.x, b.batch)),
    "loops stored in the batch": (lambda: gnn.EdgeConv(gnn.MLP([8, 5, 3])), stored_loops),
    "edges stacked by axis": (
        lambda: gnn.SAGEConv(4, 3),
        lambda f, b: f(b.x, torch.stack([b.edge_index[1], b.edge_index[0]], axis=1).t()),
    ),
    "two poolings added": (
        lambda: nn.ModuleList([gnn.TopKPooling(4), gnn.SAGPooling(4)]),
        lambda f, b: top_k(f[0], b)[0] + top_k(f[1], b)[0],
    ),
}


@pytest.mark.parametrize("name", USES)
def test_an_unusual_use_is_static_and_exact(name):
    make, call = USES[name]
    report = padlight.check(make().double(), [*graphs(6), graph(5, 0, 6)], call, levels={"y": "graph"})
    assert report, report


def test_pooling_in_a_checkpoint_is_exact():
    pool = gnn.TopKPooling(4).double().requires_grad_(False)

    def pooled(x, batch):
        x, _, _, vector, *_ = pool(x, batch.edge_index, batch=batch.batch)
        return gnn.global_add_pool(x, vector)

    assert assert_lowers_exactly(lambda h, b, w: checkpoint(pooled, h, b, use_reentrant=False))[1] >= 2


def test_equal_capacities_are_told_apart():
    data, module, steps = graphs(8), Module(), Steps()
    stock = copy.deepcopy(module.net)
    trainer("static", callbacks=steps).fit(module, padlight.PaddedDataModule(data, budget=padlight.Budget(64, 64, 64)))
    assert_stock_agrees(steps.steps, stock, data)


@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_one_real_row_is_normalised_as_allow_single_element_does(runtime):
    class Pooling(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.first, self.norm = nn.Linear(4, 1), norm

        def forward(self, batch):
            return {"y": self.norm(self.first(gnn.global_add_pool(batch.x, batch.batch)))}

    data, module, steps = graphs(5), Module(Pooling(gnn.BatchNorm(1))), Steps()
    stock = copy.deepcopy(module.net)
    stock.norm.allow_single_element = True
    loaders = padlight.PaddedDataModule(data, budget=padlight.Budget(60, 120, 5), shuffle=False)
    trainer(runtime, callbacks=steps).fit(module, loaders)
    assert len(steps.steps[1][0]) == 1
    assert_stock_agrees(steps.steps, stock, data)


def test_all_is_stock_again_after_a_refusal():
    def current():
        names = [getattr(owner, name) for _, owner, name, _ in REPLACEMENTS]
        return [*names, gnn.conv.gps_conv.to_dense_batch, globals().get("len")]

    def call(conv, batch):
        out = conv(batch.x, batch.edge_index, batch.batch) / len(batch.x)
        return out if torch.rand_like(out).sum() > 0 else -out

    stock = current()
    assert not padlight.check(gnn.GPSConv(4, None).double(), graphs(6), call).static
    assert current() == stock
    assert torch.tensor([torch.ones(()), torch.ones(())]).tolist() == [1, 1]
