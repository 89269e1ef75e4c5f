import copy

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.utils import add_self_loops

from padlight import Budget, compat, pad, padded
from padlight.masking.adapt import REPLACEMENTS

from support import Net, budget_for, close, graph, graph_lists, graphs


def plain(layer, b):
    return layer(b.x, b.edge_index)


def weighted(layer, b):
    return layer(b.x, b.edge_index, b.edge_value.exp())


def with_attributes(layer, b):
    return layer(b.x, b.edge_index, b.edge_attr)


def with_positions(layer, b):
    return layer(b.x, b.x[:, :3], b.edge_index)


def pooled(pool):
    return lambda: nn.Linear(4, 4), lambda layer, b: pool(layer(b.x), b.batch)


class OwnLoops(gnn.MessagePassing):
    def __init__(self):
        super().__init__()
        self.mlp = gnn.MLP([4, 5, 3])

    def forward(self, x, edge_index):
        return self.propagate(add_self_loops(edge_index, num_nodes=len(x))[0], x=x)

    def message(self, x_j):
        return self.mlp(x_j)


LAYERS = {
    "GCN": (lambda: gnn.GCNConv(4, 3), plain),
    "GCN, weighted": (lambda: gnn.GCNConv(4, 3, improved=True), weighted),
    "GCN, reversed": (lambda: gnn.GCNConv(4, 3, flow="target_to_source"), weighted),
    "GCN2": (lambda: gnn.GCN2Conv(4, 0.1), lambda layer, b: layer(b.x, b.x, b.edge_index)),
    "SG": (lambda: gnn.SGConv(4, 3, K=2), weighted),
    "SSG": (lambda: gnn.SSGConv(4, 3, 0.1), plain),
    "APPNP": (lambda: gnn.APPNP(2, 0.1), weighted),
    "MixHop": (lambda: gnn.MixHopConv(4, 3), plain),
    "FA": (lambda: gnn.FAConv(4), lambda layer, b: layer(b.x, b.x, b.edge_index)),
    "PDN": (lambda: gnn.PDNConv(4, 3, 3, 5), with_attributes),
    "EG": (lambda: gnn.EGConv(4, 8), plain),
    "EG, no symnorm": (lambda: gnn.EGConv(4, 8, ["sum"]), plain),
    "GAT": (lambda: gnn.GATConv(4, 3, heads=2), plain),
    "GAT, edge features": (lambda: gnn.GATConv(4, 3, edge_dim=3), with_attributes),
    "GATv2": (lambda: gnn.GATv2Conv(4, 3, edge_dim=3), with_attributes),
    "AGNN": (gnn.AGNNConv, plain),
    "FeaSt": (lambda: gnn.FeaStConv(4, 3, heads=2), plain),
    "PointNet with BatchNorm": (lambda: gnn.PointNetConv(gnn.MLP([7, 5, 3])), with_positions),
    "PointTransformer": (lambda: gnn.PointTransformerConv(4, 3), with_positions),
    "PPF": (lambda: gnn.PPFConv(), lambda layer, b: layer(b.x, b.x[:, :3], b.x[:, 1:], b.edge_index)),
    "GIN with BatchNorm": (lambda: gnn.GIN(4, 5, 2, norm="batch_norm"), plain),
    "GEN": (lambda: gnn.GENConv(4, 3, edge_dim=3), with_attributes),
    "BatchNorm on edges": (lambda: gnn.EdgeConv(gnn.MLP([8, 5, 3]), aggr="mean"), plain),
    "BatchNorm on added loops": (OwnLoops, plain),
    "BatchNorm, cumulative": (lambda: nn.BatchNorm1d(4, momentum=None), lambda layer, b: layer(layer(b.x) + 1)),
    "BatchNorm, bare": (lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False), lambda f, b: f(b.x)),
    "BatchNorm, 3D": (lambda: nn.BatchNorm1d(2), lambda layer, b: layer(b.x.view(-1, 2, 2))),
    "BatchNorm, far from zero": (lambda: nn.BatchNorm1d(4), lambda layer, b: layer(b.x + 1e4)),
    "add pool": pooled(gnn.global_add_pool),
    "mean pool": pooled(gnn.global_mean_pool),
    "max pool": pooled(gnn.global_max_pool),
    "softmax aggregation": (lambda: gnn.aggr.SoftmaxAggregation(learn=True), lambda f, b: f(b.x, b.batch)),
    "GraphNorm": (lambda: gnn.GraphNorm(4), lambda layer, b: layer(b.x, b.batch)),
    "edge pool": (lambda: nn.Linear(3, 2), lambda f, b: gnn.global_add_pool(f(b.edge_attr), b.batch[b.edge_index[0]])),
}


def assert_exact(model, call, data, budget):
    stock, stock_batch = copy.deepcopy(model), Batch.from_data_list(data)
    batch = pad(data, budget, levels={"y": "graph"})
    batch.x.requires_grad_(), stock_batch.x.requires_grad_(), batch.edge_attr.requires_grad_()
    stock_batch.edge_attr.requires_grad_()
    expected = call(stock, stock_batch)
    with padded(model, batch):
        found = call(model, batch)
    if not isinstance(expected, dict):
        found, expected = {"": found}, {"": expected}
    found = {key: value[: len(expected[key])] for key, value in found.items()}
    close(found, expected)
    for outputs in (found, expected):
        sum(value.sin().sum() for value in outputs.values()).backward()
    close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])
    close(model.state_dict(), stock.state_dict())
    if stock_batch.x.grad is not None:
        close(batch.x.grad[batch.node_mask], stock_batch.x.grad)


@pytest.mark.parametrize("spare", [(0, 0, 0), (23, 40, 4)])
@pytest.mark.parametrize("name", LAYERS)
def test_padding_changes_no_output_gradient_or_buffer(name, spare):
    if name == "PPF" and torch.__version__ < "2.1":
        pytest.skip("the stock layer's own gradient is NaN, from atan2(0, 0)")
    make, call = LAYERS[name]
    data = [*graphs(6), graph(9, 2, 6)]  # Ends in nodes without edges.
    assert_exact(make().double(), call, data, budget_for(data, *spare))


@pytest.mark.parametrize("name", LAYERS)
def test_adapted_layers_trace_once_and_replay_on_other_graphs(name):
    make, call = LAYERS[name]
    model = make().double()
    first, second = (pad(graphs(count, seed=count), Budget(80, 170, 9)) for count in (4, 6))
    keys = [key for key, value in first.items() if torch.is_tensor(value)]

    def run(*tensors):
        batch = copy.copy(first).update(dict(zip(keys, tensors)))
        with padded(model, batch):
            return [call(model, batch)]

    with torch.no_grad():
        traced = compat.trace_with_fake_tensors(run, [first[key] for key in keys])
        before = copy.deepcopy(model.state_dict())
        (found,) = traced(*(second[key] for key in keys))
        model.load_state_dict(before)
        close(found, run(*(second[key] for key in keys))[0])


@given(graph_lists(2), st.integers(0, 12), st.integers(0, 12), st.integers(0, 12))
def test_any_graphs_in_any_budget_are_exact(data, nodes, edges, slots):
    assume(sum(part.num_edges for part in data) > 1)
    torch.manual_seed(0)
    assert_exact(Net().double(), lambda net, batch: net(batch), data, budget_for(data, nodes, edges, slots))


def test_equal_sizes_are_told_apart_by_a_probe_or_refused():
    data = graphs(4)
    assert_exact(Net().double(), lambda net, batch: net(batch), data, Budget(64, 64, 64))
    batch, norm = pad(data, Budget(64, 64, 8)), nn.Sequential(nn.BatchNorm1d(4)).double()
    with pytest.raises(ValueError, match=r"'0' \(BatchNorm1d\).*sizes all differ"), padded(norm, batch):
        norm(batch.x + 1)


def test_batch_norm_on_rows_of_no_axis_is_refused():
    batch, norm = pad(graphs(4), Budget(50, 90, 8)), nn.BatchNorm1d(2).double()
    with pytest.raises(ValueError, match="one row for each node"), padded(norm, batch):
        norm(batch.x.view(-1, 2))


def test_one_real_row_is_normalised_as_allow_single_element_does():
    norm = gnn.BatchNorm(4, allow_single_element=True).double()
    norm(torch.randn(9, 4, dtype=torch.float64))
    assert_exact(norm, lambda layer, b: layer(gnn.global_add_pool(b.x, b.batch)), [graph(5, 3)], Budget(9, 7, 4))


def test_batch_norm_ignores_nan_in_padding_rows():
    batch, norm = pad(graphs(4), Budget(50, 90, 8)), nn.BatchNorm1d(4).double()
    with padded(norm, batch):
        output = norm(batch.x.masked_fill(~batch.node_mask[:, None], float("nan")))
    assert output.isfinite().all() and norm.running_var.isfinite().all()


def test_layers_are_stock_again_after_an_error():
    stock = [getattr(owner, name) for owner, name, _ in REPLACEMENTS]
    net, batch = Net(), pad(graphs(4), Budget(50, 90, 8))
    with pytest.raises(KeyError), padded(net, batch), padded(net, batch):
        assert all(getattr(owner, name) is ours for owner, name, ours in REPLACEMENTS)
        raise KeyError
    assert [getattr(owner, name) for owner, name, _ in REPLACEMENTS] == stock


def test_a_rebuilt_batch_is_not_mistaken_for_an_unpadded_one():
    batch = pad(graphs(4), Budget(50, 90, 8))
    with pytest.raises(ValueError, match="not the object that padlight made"), padded(Net(), Batch(**batch.to_dict())):
        pass
