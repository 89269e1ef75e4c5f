"""Fits whose static steps multiply by weights on other rows than the model does."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GCNConv, SAGEConv
from torch_geometric.utils import scatter

import padlight

from optimiser_support import Learner, share_of_eager_arithmetic
from support import graph


def data(offset=0.0, dtype=torch.float64):
    graphs = [graph(40, 400, index) for index in range(8)]
    for each in graphs:
        each.x, each.edge_attr = (each.x + offset).to(dtype), each.edge_attr.to(dtype)
    return padlight.PaddedDataModule(graphs, batch_size=4)


def of_concatenation(net, batch):
    h, (j, i) = net[0](batch.x), batch.edge_index
    return net[1](torch.cat([h[i], h[j] - h[i], batch.edge_attr], 1)).tanh().mean()


def of_last_product(net, batch):
    messages = net[1](net[0](batch.edge_attr).tanh())
    return scatter(messages, batch.edge_index[1], 0, batch.num_nodes, "mean").tanh().mean()


@pytest.mark.parametrize(
    ("net", "loss"),
    [
        ([nn.Linear(4, 64), nn.Linear(131, 64)], of_concatenation),
        ([nn.Linear(3, 64), nn.Linear(64, 64)], of_last_product),
    ],
)
def test_a_product_on_edges_is_made_on_nodes(net, loss):
    share = share_of_eager_arithmetic(Learner(nn.ModuleList(net), loss), data)
    assert share < 0.25


@pytest.mark.parametrize("conv", [GCNConv(64, 256), SAGEConv(64, 8)])
def test_rows_are_summed_where_they_are_narrowest(conv):
    module, made = (
        Learner(
            nn.ModuleList([nn.Linear(4, 64), conv]),
            lambda net, b: net[1](net[0](b.x).tanh(), b.edge_index).sin().mean(),
        ),
        [],
    )

    def note(self):
        for stage in getattr(getattr(self.trainer.strategy, "runtime_in_use", None), "stages", {}).values():
            made.extend(
                n.meta["val"].shape for n in stage.traces.known[0].forward.graph.nodes if "scatter_add" in n.name
            )

    module.__class__ = type("Noting", (Learner,), {"on_train_end": note})
    share_of_eager_arithmetic(module, data)
    assert {shape[1] for shape in made if len(shape) > 1} <= {1, min(conv.in_channels, conv.out_channels)} and made


def test_a_difference_of_data_far_from_the_origin_keeps_its_digits():
    def loss(net, batch):
        x, (j, i) = batch.x.repeat(1, 16) * net.scale, batch.edge_index
        return net(x[j] - x[i]).sin().mean()

    module = Learner(nn.Linear(64, 64), loss, torch.float32)
    module.net.register_buffer("scale", torch.ones(64))
    share_of_eager_arithmetic(module, lambda: data(1e5, torch.float32), tolerance=1e-5)
