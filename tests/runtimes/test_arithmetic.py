"""What ``check`` says of the static step's arithmetic."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_dense_batch

import padlight

from sampling_support import large_graph
from support import graphs


def test_plain_layers_waste_next_to_nothing():
    arithmetic = padlight.check(GraphSAGE(4, 32, 2).double(), graphs(20)).arithmetic
    assert 0.9 < arithmetic.ratio < 1.1 and arithmetic.line is None


def test_the_line_that_wastes_most_is_named():
    def call(net, batch):
        dense, _ = to_dense_batch(net[0](batch.x), batch.batch)
        return net[1](dense)

    data = [Data(x=torch.randn(size, 4)) for size in [200] + [5] * 40]
    loader = padlight.create_dataloader(data, budget=padlight.Budget(210, 2, 42), shuffle=False)
    report = padlight.check(nn.ModuleList([nn.Linear(4, 64), nn.Linear(64, 64)]), list(loader)[-1], call)
    assert report and report.arithmetic.ratio > 20
    assert report.arithmetic.line.endswith("return net[1](dense)") and report.arithmetic.line in str(report)


def test_trimming_shows_as_less_arithmetic_than_the_eager_step():
    data = padlight.PaddedNodeDataModule(large_graph(4000, 30000), num_neighbors=[5, 5, 5], batch_size=8)
    data.setup("fit")
    report = padlight.check(
        GraphSAGE(4, 32, 3).double(), data.train_dataloader(), lambda net, b: net(b.x, b.edge_index)[: b.batch_size]
    )
    assert report.arithmetic.ratio < 0.5
