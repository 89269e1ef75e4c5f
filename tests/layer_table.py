"""Every class of ``torch_geometric.nn`` that runs without extras, common variants, and idioms of user code.

``tests/test_layer_table.py`` holds each case to the outcome stated here. Running this file writes docs/layers.md.
"""

import copy
import inspect
from collections import Counter
from pathlib import Path
from typing import Any, Callable, NamedTuple
from unittest import mock

import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils
from torch_geometric.data import Data
from torch_geometric.nn import aggr, global_add_pool, global_max_pool, global_mean_pool, models
from torch_geometric.utils import to_dense_adj, to_dense_batch

from support import graph

STATIC, EAGER = "exact and static", "exact, eager only"
PAGE = Path(__file__).parents[1] / "docs" / "layers.md"


class TwoSets(Data):
    """Each graph has a second set of nodes, ``item``, that ``link_index`` joins to the first."""

    def __inc__(self, key, value, *args, **kwargs):
        if key == "link_index":
            return torch.tensor([[self.num_nodes], [len(self.item)]])
        return super().__inc__(key, value, *args, **kwargs)


def small_graphs():
    """With a lone node, a graph without edges, self-loops, repeated edges and isolated nodes."""
    sizes = [(5, 9), (1, 2), (4, 0), (8, 17), (3, 7), (7, 4), (9, 20), (2, 3), (6, 13), (4, 6)]
    data = [graph(nodes, edges, index) for index, (nodes, edges) in enumerate(sizes)]
    for g in data:
        g.edge_type, g.chosen = torch.arange(g.num_edges) % 3, g.x[:, 0] > 0
        g.pos = g.x[:, :3].sin() * 2
    return data


def sorted_graphs():
    data = small_graphs()
    for g in data:
        g.edge_index = g.edge_index[:, g.edge_index[1].argsort()]
    return data


def two_sets():
    data = [TwoSets(**g.to_dict()) for g in small_graphs()]
    for index, g in enumerate(data):
        count, links = 2 + index % 4, torch.arange(3 + 2 * index)
        g.item = graph(count, 0, index, seed=1).x
        g.link_index = torch.stack([links * 7 % g.num_nodes, links % count])
    return data


def meshes():
    """MeshCNN's nodes are the edges of a mesh, and each has four neighbours in a row."""
    data = small_graphs()
    for g in data:
        ends = torch.arange(4 * g.num_nodes)
        g.edge_index = torch.stack([ends * 3 % 5 % g.num_nodes, ends // 4])
        del g.edge_attr, g.edge_value, g.edge_type
    return data


def one_graph():
    return [graph(9, 20)]


def plain(f, b):
    return f(b.x, b.edge_index)


class Case(NamedTuple):
    name: str
    make: Callable[[], Any]
    call: Callable[[Any, Any], Any] = plain
    outcome: str = STATIC
    why: str = ""
    data: Callable[[], list] = small_graphs
    is_random: bool = False  # Then only `padlight.check`, which gives both runs the same draws, can compare it.


def eager(why):
    return {"outcome": EAGER, "why": why}


def weighted(f, b):
    return f(b.x, b.edge_index, b.edge_attr[:, 0].exp())


def attributed(f, b):
    return f(b.x, b.edge_index, b.edge_attr)


def typed(f, b):
    return f(b.x, b.edge_index, b.edge_type)


def placed(f, b):
    return f(b.x, b.pos, b.edge_index)


def batched(f, b):
    return f(b.x, b.edge_index, batch=b.batch)


def rows(f, b):
    return f(b.x)


def by_graph(f, b):
    return f(b.x, b.batch)


def atoms(f, b):
    return f(b.node_class + 1, b.pos, b.batch)


def by_type(f, b):
    return f(b.x, b.node_class)


def bipartite(f, b):
    return f((b.item, b.x), b.link_index.flip(0))


LINKS = [("node", "to", "node"), ("node", "has", "item"), ("item", "of", "node")]
METADATA = (["node", "item"], LINKS)


def hetero(f, b):
    edges = dict(zip(LINKS, (b.edge_index, b.link_index, b.link_index.flip(0))))
    return f({"node": b.x, "item": b.item}, edges)["node"]


def mlp(*sizes):
    """With BatchNorm, as PyG's is by default."""
    return gnn.MLP(list(sizes))


def linear():
    return nn.Linear(4, 4)


def several(*layers):
    return nn.ModuleList(layers)


def rgat(**options):
    conv = gnn.RGATConv(4, 3, 3, **options)
    nn.init.zeros_(conv.l2)  # PyG 2.6 leaves it uninitialised.
    return conv


DEGREES = torch.tensor([3, 5, 4, 2])
PNA = {"aggregators": ["mean", "min", "max", "std"], "scalers": ["identity", "amplification", "attenuation"]}
SPARSE_PRODUCT = "It multiplies sparse matrices, whose number of entries depends on the data."

# fmt: off
CONV = [
    Case("AGNNConv", gnn.AGNNConv),
    Case("AntiSymmetricConv", lambda: gnn.AntiSymmetricConv(4, num_iters=2)),
    Case("APPNP", lambda: gnn.APPNP(2, 0.1)),
    Case("APPNP, weighted", lambda: gnn.APPNP(2, 0.1), weighted),
    Case("ARMAConv", lambda: gnn.ARMAConv(4, 3, num_stacks=2, num_layers=2)),
    Case("CGConv", lambda: gnn.CGConv(4, 3), attributed),
    Case("CGConv, batch_norm", lambda: gnn.CGConv(4, 3, batch_norm=True), attributed),
    Case("ChebConv", lambda: gnn.ChebConv(4, 3, 3)),
    Case("ChebConv, no normalization, weighted", lambda: gnn.ChebConv(4, 3, 3, None), weighted),
    Case("ChebConv, rw, lambda_max for each graph", lambda: gnn.ChebConv(4, 3, 2, "rw"),
         lambda f, b: f(b.x, b.edge_index, None, b.batch, b.y[:, 0].exp())),
    Case("ClusterGCNConv", lambda: gnn.ClusterGCNConv(4, 3, diag_lambda=0.5)),
    Case("DirGNNConv", lambda: gnn.DirGNNConv(gnn.GCNConv(4, 3))),
    Case("DNAConv", lambda: gnn.DNAConv(4, heads=2), lambda f, b: f(torch.stack([b.x, b.x.sin()], 1), b.edge_index)),
    Case("DynamicEdgeConv", lambda: gnn.DynamicEdgeConv(mlp(8, 5, 3), 3), by_graph),
    Case("EdgeConv", lambda: gnn.EdgeConv(mlp(8, 5, 3))),
    Case("EGConv", lambda: gnn.EGConv(4, 8)),
    Case("EGConv, several aggregators", lambda: gnn.EGConv(4, 8, ["sum", "max", "std"])),
    Case("FAConv", lambda: gnn.FAConv(4), lambda f, b: f(b.x, b.x, b.edge_index)),
    Case("FastRGCNConv", lambda: gnn.FastRGCNConv(4, 3, 3), typed),
    Case("FeaStConv", lambda: gnn.FeaStConv(4, 3, heads=2)),
    Case("FiLMConv", lambda: gnn.FiLMConv(4, 3)),
    Case("FiLMConv, relations", lambda: gnn.FiLMConv(4, 3, 3), typed),
    Case("GATConv", lambda: gnn.GATConv(4, 3, heads=2)),
    Case("GATConv, edge features", lambda: gnn.GATConv(4, 3, edge_dim=3), attributed),
    Case("GATConv, bipartite", lambda: gnn.GATConv((4, 4), 3, add_self_loops=False), bipartite, data=two_sets),
    Case("GATConv, bipartite with self-loops", lambda: gnn.GATConv((4, 4), 3),
         lambda f, b: f((b.item, b.x), b.link_index[[1, 0]] + 0), data=two_sets),
    Case("GatedGraphConv", lambda: gnn.GatedGraphConv(4, 2)),
    Case("GATv2Conv", lambda: gnn.GATv2Conv(4, 3, heads=2)),
    Case("GATv2Conv, edge features", lambda: gnn.GATv2Conv(4, 3, edge_dim=3), attributed),
    Case("GCN2Conv", lambda: gnn.GCN2Conv(4, 0.1), lambda f, b: f(b.x, b.x, b.edge_index)),
    Case("GCNConv", lambda: gnn.GCNConv(4, 3)),
    Case("GCNConv, improved, weighted", lambda: gnn.GCNConv(4, 3, improved=True), weighted),
    Case("GCNConv, target_to_source", lambda: gnn.GCNConv(4, 3, flow="target_to_source"), weighted),
    Case("GENConv", lambda: gnn.GENConv(4, 3, edge_dim=3), attributed),
    Case("GENConv, powermean, layer norm", lambda: gnn.GENConv(4, 4, "powermean", msg_norm=True, norm="layer")),
    Case("GeneralConv", lambda: gnn.GeneralConv(4, 3)),
    Case("GeneralConv, attention", lambda: gnn.GeneralConv(4, 3, 3, heads=2, attention=True), attributed),
    Case("GINConv", lambda: gnn.GINConv(mlp(4, 5, 3), train_eps=True)),
    Case("GINEConv", lambda: gnn.GINEConv(mlp(4, 5, 3), edge_dim=3), attributed),
    Case("GMMConv", lambda: gnn.GMMConv(4, 3, 3, 2), attributed),
    Case("GPSConv", lambda: gnn.GPSConv(4, gnn.GCNConv(4, 4), heads=2), batched),
    Case("GPSConv, performer", lambda: gnn.GPSConv(4, None, attn_type="performer", attn_kwargs={"head_channels": 6}),
         batched),
    Case("GraphConv", lambda: gnn.GraphConv(4, 3), weighted),
    Case("GravNetConv", lambda: gnn.GravNetConv(4, 3, 2, 3, k=3), by_graph),
    Case("HANConv", lambda: gnn.HANConv(4, 4, METADATA, heads=2), hetero, data=two_sets),
    Case("HEATConv", lambda: gnn.HEATConv(4, 3, 3, 3, 2, 3, 2),
         lambda f, b: f(b.x, b.edge_index, b.node_class, b.edge_type, b.edge_attr)),
    Case("HeteroConv", lambda: gnn.HeteroConv({link: gnn.SAGEConv(4, 3) for link in LINKS}), hetero, data=two_sets),
    Case("HGTConv", lambda: gnn.HGTConv(4, 4, METADATA, heads=2), hetero, data=two_sets),
    Case("HypergraphConv", lambda: gnn.HypergraphConv(4, 3), lambda f, b: f(b.x, b.link_index), data=two_sets),
    Case("HypergraphConv, attention", lambda: gnn.HypergraphConv(4, 3, use_attention=True),
         lambda f, b: f(b.x, b.link_index, None, b.item), data=two_sets),
    Case("LEConv", lambda: gnn.LEConv(4, 3)),
    Case("LGConv", gnn.LGConv),
    Case("MeshCNNConv", lambda: gnn.MeshCNNConv(4, 3), data=meshes),
    Case("MFConv", lambda: gnn.MFConv(4, 3, max_degree=3)),
    Case("MixHopConv", lambda: gnn.MixHopConv(4, 3)),
    Case("NNConv", lambda: gnn.NNConv(4, 3, mlp(3, 5, 12)), attributed),
    Case("PDNConv", lambda: gnn.PDNConv(4, 3, 3, 5), attributed),
    Case("PNAConv", lambda: gnn.PNAConv(4, 4, deg=DEGREES, edge_dim=3, towers=2, **PNA), attributed),
    Case("PointGNNConv", lambda: gnn.PointGNNConv(mlp(4, 5, 3), mlp(7, 5, 4), mlp(4, 5, 4)), placed),
    Case("PointNetConv", lambda: gnn.PointNetConv(mlp(7, 5, 3), mlp(3, 5, 3)), placed),
    Case("PointTransformerConv", lambda: gnn.PointTransformerConv(4, 3, mlp(3, 5, 3), mlp(3, 5, 3)), placed),
    Case("PPFConv", lambda: gnn.PPFConv(mlp(8, 5, 3)), lambda f, b: f(b.x, b.pos, b.pos.cos(), b.edge_index)),
    Case("ResGatedGraphConv", lambda: gnn.ResGatedGraphConv(4, 3, edge_dim=3), attributed),
    Case("RGATConv", rgat, typed),
    Case("RGATConv, within-relation", lambda: rgat(attention_mechanism="within-relation"), typed),
    Case("RGCNConv", lambda: gnn.RGCNConv(4, 3, 3), typed),
    Case("RGCNConv, bases, sum", lambda: gnn.RGCNConv(4, 3, 3, num_bases=2, aggr="add"), typed),
    Case("RGCNConv, blocks", lambda: gnn.RGCNConv(4, 6, 3, num_blocks=2), typed),
    Case("RGCNConv, node ids for features", lambda: gnn.RGCNConv(3, 4, 3),
         lambda f, b: f(b.node_class, b.edge_index, b.edge_type)),
    Case("SAGEConv", lambda: gnn.SAGEConv(4, 3)),
    Case("SAGEConv, bipartite", lambda: gnn.SAGEConv((4, 4), 3, "max", normalize=True), bipartite, data=two_sets),
    Case("SAGEConv, lstm", lambda: gnn.SAGEConv(4, 3, "lstm"), data=sorted_graphs),
    Case("SGConv", lambda: gnn.SGConv(4, 3, K=2)),
    Case("SignedConv", lambda: gnn.SignedConv(4, 3, True), lambda f, b: f(b.x, b.edge_index, b.edge_index.flip(0))),
    Case("SimpleConv", lambda: gnn.SimpleConv("mean", "self_loop")),
    Case("SSGConv", lambda: gnn.SSGConv(4, 3, 0.1, K=2)),
    Case("SuperGATConv", lambda: gnn.SuperGATConv(4, 3, heads=2), is_random=True),
    Case("SuperGATConv, attention loss", lambda: gnn.SuperGATConv(4, 3),
         lambda f, b: (f(b.x, b.edge_index, b.edge_index.flip(0)), f.get_attention_loss())[1]),
    Case("TAGConv", lambda: gnn.TAGConv(4, 3, K=2)),
    Case("TransformerConv", lambda: gnn.TransformerConv(4, 3, heads=2, beta=True, edge_dim=3), attributed),
    Case("WLConv", gnn.WLConv, lambda f, b: b.x * f(b.node_class, b.edge_index)[:, None],
         **eager("It hashes each neighbourhood in Python.")),
    Case("WLConvContinuous", gnn.WLConvContinuous),
    Case("XConv, one neighbour", lambda: gnn.XConv(4, 4, 3, 1), lambda f, b: f(b.x, b.pos, b.batch)),
]

NORM = [
    Case("BatchNorm", lambda: gnn.BatchNorm(4), rows),
    Case("BatchNorm, cumulative average", lambda: gnn.BatchNorm(4, momentum=None), rows),
    Case("BatchNorm, no running statistics", lambda: gnn.BatchNorm(4, track_running_stats=False), rows),
    Case("BatchNorm, on edges", lambda: gnn.BatchNorm(3), lambda f, b: f(b.edge_attr)),
    Case("BatchNorm, on graphs", lambda: gnn.BatchNorm(4), lambda f, b: f(global_add_pool(b.x, b.batch))),
    Case("DiffGroupNorm", lambda: gnn.DiffGroupNorm(4, 2), rows),
    Case("GraphNorm", lambda: gnn.GraphNorm(4), by_graph),
    Case("GraphNorm, without batch", lambda: gnn.GraphNorm(4), rows),
    Case("GraphSizeNorm", gnn.GraphSizeNorm, by_graph),
    Case("GraphSizeNorm, without batch", gnn.GraphSizeNorm, rows),
    Case("HeteroBatchNorm", lambda: gnn.HeteroBatchNorm(4, 4), by_type),
    Case("HeteroBatchNorm, cumulative average", lambda: gnn.HeteroBatchNorm(4, 3, momentum=None), by_type),
    Case("HeteroLayerNorm", lambda: gnn.HeteroLayerNorm(4, 3), by_type),
    Case("InstanceNorm", lambda: gnn.InstanceNorm(4), by_graph),
    Case("InstanceNorm, without batch", lambda: gnn.InstanceNorm(4, affine=True), rows),
    Case("InstanceNorm, running statistics", lambda: gnn.InstanceNorm(4, track_running_stats=True), by_graph),
    Case("InstanceNorm, running statistics, without batch", lambda: gnn.InstanceNorm(4, track_running_stats=True),
         rows),
    Case("LayerNorm", lambda: gnn.LayerNorm(4), by_graph),
    Case("LayerNorm, without batch", lambda: gnn.LayerNorm(4), rows),
    Case("LayerNorm, node mode", lambda: gnn.LayerNorm(4, mode="node"), rows),
    Case("MeanSubtractionNorm", gnn.MeanSubtractionNorm, by_graph),
    Case("MeanSubtractionNorm, without batch", gnn.MeanSubtractionNorm, rows),
    Case("MessageNorm", lambda: gnn.MessageNorm(True), lambda f, b: f(b.x, b.x.sin())),
    Case("PairNorm", gnn.PairNorm, by_graph),
    Case("PairNorm, without batch", gnn.PairNorm, rows),
    Case("PairNorm, each node, without batch", lambda: gnn.PairNorm(scale_individually=True), rows),
]

AGGR = [
    Case("AttentionalAggregation", lambda: aggr.AttentionalAggregation(mlp(4, 5, 1), mlp(4, 5, 3)), by_graph),
    Case("DeepSetsAggregation", lambda: aggr.DeepSetsAggregation(mlp(4, 5, 3), mlp(3, 5, 3)), by_graph),
    Case("DegreeScalerAggregation", lambda: aggr.DegreeScalerAggregation(["mean"], PNA["scalers"], DEGREES), by_graph),
    Case("EquilibriumAggregation", lambda: aggr.EquilibriumAggregation(4, 3, [5], grad_iter=2), by_graph),
    Case("GraphMultisetTransformer", lambda: aggr.GraphMultisetTransformer(4, 2, heads=2), by_graph),
    Case("GRUAggregation", lambda: aggr.GRUAggregation(4, 3), by_graph),
    Case("LCMAggregation", lambda: aggr.LCMAggregation(4, 3), by_graph),
    Case("LSTMAggregation", lambda: aggr.LSTMAggregation(4, 3), by_graph),
    Case("LSTMAggregation, bidirectional", lambda: aggr.LSTMAggregation(4, 3, bidirectional=True), by_graph),
    Case("MaxAggregation", aggr.MaxAggregation, by_graph),
    Case("MeanAggregation", aggr.MeanAggregation, by_graph),
    Case("MedianAggregation", aggr.MedianAggregation, by_graph),
    Case("MinAggregation", aggr.MinAggregation, by_graph),
    Case("MLPAggregation", lambda: aggr.MLPAggregation(4, 3, 6, hidden_channels=5, num_layers=2), by_graph),
    Case("MulAggregation", aggr.MulAggregation, by_graph),
    Case("MultiAggregation", lambda: aggr.MultiAggregation(["sum", "max", "std"]), by_graph),
    Case("MultiAggregation, attention", lambda: aggr.MultiAggregation(
        ["mean", "min"], mode="attn", mode_kwargs={"in_channels": 4, "out_channels": 4, "num_heads": 2}), by_graph),
    Case("PatchTransformerAggregation", lambda: aggr.PatchTransformerAggregation(4, 3, 2, 4), by_graph),
    Case("PatchTransformerAggregation, max_num_elements", lambda: aggr.PatchTransformerAggregation(4, 3, 2, 4),
         lambda f, b: f(b.x, b.batch, max_num_elements=6)),
    Case("PowerMeanAggregation", lambda: aggr.PowerMeanAggregation(2.0, learn=True),
         lambda f, b: f(b.x.exp(), b.batch)),
    Case("QuantileAggregation", lambda: aggr.QuantileAggregation([0.25, 0.6]), by_graph),
    Case("Set2Set", lambda: aggr.Set2Set(4, 2), by_graph),
    Case("SetTransformerAggregation", lambda: aggr.SetTransformerAggregation(4, heads=2), by_graph),
    Case("SoftmaxAggregation", lambda: aggr.SoftmaxAggregation(learn=True), by_graph),
    Case("SortAggregation", lambda: aggr.SortAggregation(3), by_graph),
    Case("StdAggregation", aggr.StdAggregation, by_graph),
    Case("SumAggregation", aggr.SumAggregation, by_graph),
    Case("SumAggregation, by ptr", aggr.SumAggregation, lambda f, b: f(b.x, ptr=b.ptr)),
    Case("VarAggregation", aggr.VarAggregation, by_graph),
    Case("VariancePreservingAggregation", aggr.VariancePreservingAggregation, by_graph),
]


def then_conv(pool):
    return several(pool, gnn.GCNConv(4, 4), nn.BatchNorm1d(4), copy.deepcopy(pool))


def pooled_twice(f, b):
    pool, conv, norm, again = f
    x, edge_index, weight, batch, *_ = pool(b.x, b.edge_index, b.edge_attr[:, 0].exp(), b.batch)
    x, _, _, second, *_ = again(norm(conv(x, edge_index, weight)), edge_index, None, batch)
    return global_mean_pool(x, second)


def read_out(position):
    def call(f, b):
        result = f(b.x, b.edge_index, batch=b.batch)
        return global_mean_pool(result[0], result[position])

    return call


def clusters(b):
    return b.batch * 3 + b.node_class


def pooled_data(pool):
    def call(f, b):
        data = pool(clusters(b), Data(x=f(b.x), edge_index=b.edge_index, batch=b.batch))
        return global_add_pool(data.x, data.batch)

    return call


POOL = [
    Case("global_add_pool", linear, lambda f, b: global_add_pool(f(b.x), b.batch)),
    Case("global_max_pool", linear, lambda f, b: global_max_pool(f(b.x), b.batch)),
    Case("global_mean_pool", linear, lambda f, b: global_mean_pool(f(b.x), b.batch)),
    Case("global_mean_pool, of edges", linear,
         lambda f, b: global_mean_pool(b.edge_attr, b.batch[b.edge_index[0]], b.num_graphs)),
    Case("ASAPooling", lambda: gnn.ASAPooling(4), read_out(3), **eager(SPARSE_PRODUCT)),
    Case("ClusterPooling", lambda: gnn.ClusterPooling(4), read_out(2), **eager("It finds clusters with SciPy.")),
    Case("EdgePooling", lambda: gnn.EdgePooling(4, gnn.EdgePooling.compute_edge_score_tanh), read_out(2),
         **eager("It contracts edges one by one in Python.")),
    Case("MemPooling", lambda: gnn.MemPooling(4, 3, 2, 2), lambda f, b: f(b.x, b.batch)[0]),
    Case("MemPooling, kl_loss", lambda: gnn.MemPooling(4, 3, 2, 2), lambda f, b: f.kl_loss(f(b.x, b.batch)[1])),
    Case("SAGPooling", lambda: then_conv(gnn.SAGPooling(4)), pooled_twice),
    Case("TopKPooling", lambda: then_conv(gnn.TopKPooling(4, 0.7)), pooled_twice),
    Case("TopKPooling, fixed number", lambda: gnn.TopKPooling(4, 3), read_out(3)),
    Case("TopKPooling, min_score", lambda: then_conv(gnn.TopKPooling(4, min_score=0.1)), pooled_twice),
    Case("avg_pool", linear, pooled_data(gnn.avg_pool)),
    Case("max_pool", linear, pooled_data(gnn.max_pool)),
    Case("avg_pool_x", linear, lambda f, b: global_add_pool(*gnn.avg_pool_x(clusters(b), b.x, b.batch))),
    Case("max_pool_x", linear, lambda f, b: global_add_pool(*gnn.max_pool_x(clusters(b), b.x, b.batch))),
    Case("avg_pool_x, size", linear, lambda f, b: gnn.avg_pool_x(clusters(b), b.x, b.batch, size=3)[0].view(-1, 12)),
    Case("max_pool_x, size", linear, lambda f, b: gnn.max_pool_x(clusters(b), b.x, b.batch, size=3)[0].view(-1, 12)),
    Case("avg_pool_neighbor_x", linear, lambda f, b: gnn.avg_pool_neighbor_x(b).x),
    Case("max_pool_neighbor_x", linear, lambda f, b: gnn.max_pool_neighbor_x(b).x),
]


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = gnn.GCNConv(4, 6)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).chunk(2, 1)


class EdgeModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp(12, 5, 3)

    def forward(self, source, target, edge_attr, u, batch):
        return self.mlp(torch.cat([source, target, edge_attr, u[batch]], 1))


def reconstruction(f, b):
    # Torch's noise depends on the shape of the draw, so a function of the values stands in for it.
    with mock.patch("torch.randn_like", lambda like: like.detach().cos()):
        z = f.encode(b.x, b.edge_index)
        loss = f.recon_loss(z, b.edge_index, torch.stack([b.edge_index[0], b.edge_index[0]]))
        loss = loss + f.kl_loss() if hasattr(f, "kl_loss") else loss
        return loss + f.reg_loss(z) + f.discriminator_loss(z) if hasattr(f, "reg_loss") else loss


class Neighbours(nn.Module):
    """SchNet's ``interaction_graph``, for edges that the dataset holds."""

    def __init__(self, **options):
        super().__init__()
        self.edges = {}
        self.schnet = models.SchNet(6, 5, 2, 7, interaction_graph=self.given, **options)

    def given(self, pos, batch):
        row, column = self.edges["index"]
        return self.edges["index"], (pos[row] - pos[column]).norm(dim=1)

    def forward(self, b):
        self.edges["index"] = b.edge_index
        energy = self.schnet(b.node_class + 1, b.pos, b.batch)
        del self.edges["index"]
        return energy


def globally(polynormer):
    polynormer._global = True
    return polynormer


def events(f, b):
    subject = (b.y[:, 0] > 0).long()
    history = {"h_sub": b.node_class, "h_sub_t": b.chosen.long(), "h_sub_batch": b.batch}
    history.update({key.replace("sub", "obj"): value for key, value in history.items()})
    return f(Data(sub=subject, rel=1 - subject, obj=subject + 1, **history))[0]


def gpse(head):
    model = models.GPSE(4, 3, 6, layers_mp=2, num_node_targets=2, num_graph_targets=1, dropout=0.0)
    model.post_mp = model.post_mp if head else models.gpse.IdentityHead()
    return model


def encodings(f, b):
    b.y_graph, b.y = b.y, b.x[:, :2]
    return f(b)[0]


def memory():
    return models.TGNMemory(3, 2, 4, 2, models.tgn.IdentityMessage(2, 4, 2), models.tgn.MeanAggregator())


def pairwise(f, b):
    ranks = ((b.batch[:, None] == b.batch) * (0.1 + 0.05 * b.node_class)).to_sparse()
    return f(b.edge_index, b.x, b.edge_index, ranks)


def correct(f, b):
    return b.x * f(b.x.detach()[:, :3].softmax(1), b.node_class[b.chosen], b.chosen, b.edge_index)[:, :1]


NO_DROPOUT = {"in_dropout": 0.0, "dropout": 0.0, "global_dropout": 0.0}
MODELS = [
    Case("ARGA", lambda: models.ARGA(gnn.GCNConv(4, 3), mlp(3, 5, 1)), reconstruction),
    Case("ARGVA", lambda: models.ARGVA(TwoHeads(), mlp(3, 5, 1)), reconstruction),
    Case("ARLinkPredictor", lambda: models.ARLinkPredictor(4, 6)),
    Case("AttentiveFP", lambda: models.AttentiveFP(4, 5, 3, 3, 2, 2),
         lambda f, b: f(b.x, b.edge_index, b.edge_attr, b.batch)),
    Case("CorrectAndSmooth", lambda: models.CorrectAndSmooth(2, 0.5, 2, 0.5), correct),
    Case("DeepGCNLayer", lambda: models.DeepGCNLayer(gnn.GENConv(4, 4), gnn.BatchNorm(4), nn.ReLU())),
    Case("DeepGCNLayer, ckpt_grad", lambda: models.DeepGCNLayer(gnn.GENConv(4, 4), ckpt_grad=True)),
    Case("DeepGraphInfomax", lambda: models.DeepGraphInfomax(
        3, gnn.GCNConv(4, 3), lambda z, *_: z.mean(0).sigmoid(), lambda x, edges: (x[torch.randperm(len(x))], edges)),
         lambda f, b: f.loss(*f(b.x, b.edge_index)), is_random=True),
    Case("EdgeCNN", lambda: models.EdgeCNN(4, 5, 2, norm="batch_norm")),
    Case("GAE", lambda: models.GAE(gnn.GCNConv(4, 3)), reconstruction),
    Case("GAE, sampled negatives", lambda: models.GAE(gnn.GCNConv(4, 3)),
         lambda f, b: f.recon_loss(f.encode(b.x, b.edge_index), b.edge_index), is_random=True),
    Case("GAT", lambda: models.GAT(4, 6, 2, heads=2)),
    Case("GAT, v2, graph_norm", lambda: models.GAT(4, 6, 2, v2=True, norm="graph_norm"), batched),
    Case("GCN", lambda: models.GCN(4, 5, 2)),
    Case("GCN, jk=lstm", lambda: models.GCN(4, 5, 2, jk="lstm")),
    Case("GIN", lambda: models.GIN(4, 5, 2)),
    Case("GIN, batch_norm, jk=cat", lambda: models.GIN(4, 5, 2, norm="batch_norm", jk="cat")),
    Case("GPSE", lambda: gpse(head=False), encodings),
    Case("GPSE, with its training head", lambda: gpse(head=True), lambda f, b: encodings(f, b).mean(),
         **eager("The head loops over the graphs in Python.")),
    Case("GPSENodeEncoder", lambda: models.GPSENodeEncoder(6, 3, 2, 4, True, dropout_be=0.0, dropout_ae=0.0),
         lambda f, b: f(b.x, b.pos)),
    Case("GraphSAGE", lambda: models.GraphSAGE(4, 5, 2)),
    Case("GraphSAGE, layer_norm", lambda: models.GraphSAGE(4, 5, 2, norm="layer_norm")),
    Case("GraphUNet", lambda: models.GraphUNet(4, 5, 3, 2, act="tanh"), batched, **eager(SPARSE_PRODUCT)),
    Case("GroupAddRev", lambda: models.GroupAddRev(gnn.SAGEConv(2, 2), num_groups=2)),
    Case("HeteroJumpingKnowledge", lambda: models.HeteroJumpingKnowledge(["node"], "lstm", 4, 2),
         lambda f, b: f({"node": [b.x, b.x.sin()]})["node"]),
    Case("InnerProductDecoder", models.InnerProductDecoder),
    Case("JumpingKnowledge", lambda: models.JumpingKnowledge("max"), lambda f, b: f([b.x, b.x.sin()])),
    Case("LabelPropagation", lambda: models.LabelPropagation(2, 0.5), lambda f, b: b.x * plain(f, b)),
    Case("LightGCN", lambda: models.LightGCN(9, 4, 2), lambda f, b: f(b.edge_index), data=one_graph),
    Case("LINKX", lambda: models.LINKX(9, 4, 5, 3, 2), data=one_graph),
    Case("LPFormer", lambda: models.LPFormer(4, 4, gnn_dropout=0.0, transformer_dropout=0.0), pairwise,
         **eager("It picks the nodes near each pair by their PageRank.")),
    Case("MaskLabel", lambda: models.MaskLabel(3, 4), lambda f, b: f(b.x, b.node_class, b.chosen)),
    Case("MetaLayer", lambda: models.MetaLayer(EdgeModel()),
         lambda f, b: f(b.x, b.edge_index, b.edge_attr, b.y, b.batch)[1]),
    Case("MetaPath2Vec", lambda: models.MetaPath2Vec({LINKS[0]: torch.tensor([[0, 1], [1, 2]])}, 4, LINKS[:1], 2, 2),
         lambda f, b: f("node", b.node_class)),
    Case("MLP", lambda: mlp(4, 5, 3), rows),
    Case("MLP, instance_norm", lambda: gnn.MLP([4, 5, 3], norm="instance_norm"), rows),
    Case("NeuralFingerprint", lambda: models.NeuralFingerprint(4, 5, 3, 2, max_degree=2), batched),
    Case("PMLP", lambda: models.PMLP(4, 5, 3, 2)),
    Case("PNA", lambda: models.PNA(4, 4, 2, deg=DEGREES, **PNA)),
    Case("Polynormer", lambda: models.Polynormer(4, 4, 3, 2, 1, **NO_DROPOUT), batched),
    Case("Polynormer, global", lambda: globally(models.Polynormer(4, 4, 3, 1, 1, **NO_DROPOUT)), batched),
    Case("RECT_L", lambda: models.RECT_L(4, 5)),
    Case("RENet", lambda: models.RENet(3, 2, 4, 2), events),
    Case("SchNet", lambda: models.SchNet(6, 5, 2, 7, 2.0, max_num_neighbors=4), atoms),
    Case("SchNet, edges from the dataset", Neighbours, lambda f, b: f(b)),
    Case("SGFormer", lambda: models.SGFormer(4, 4, 3, 1, 2, 0.0, 1, 0.0), batched),
    Case("SignedGCN", lambda: models.SignedGCN(4, 6, 2), lambda f, b: f(b.x, b.edge_index, b.edge_index.flip(0))),
    Case("TGNMemory", memory, lambda f, b: f(b.node_class)[0],
         **eager("It keeps the messages of each node in a Python dictionary.")),
    Case("VGAE", lambda: models.VGAE(TwoHeads()), reconstruction),
    Case("ViSNet, small", lambda: models.ViSNet(num_heads=2, num_layers=2, hidden_channels=4, num_rbf=3),
         lambda f, b: atoms(f, b)[0]),
]


def densely(f, b):
    x, mask = to_dense_batch(b.x, b.batch)
    return f(x, to_dense_adj(b.edge_index, b.batch), mask)[mask]


def coarsened(f, b):
    x, mask = to_dense_batch(b.x, b.batch)
    return gnn.dense_diff_pool(x, to_dense_adj(b.edge_index, b.batch), f(x), mask)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = gnn.SAGEConv(4, 4), gnn.BatchNorm(4)

    def forward(self, x, edge_index):
        return self.norm(self.conv(x, edge_index))


OTHER = [
    Case("DenseGATConv", lambda: gnn.DenseGATConv(4, 3), densely),
    Case("DenseGCNConv", lambda: gnn.DenseGCNConv(4, 3), densely),
    Case("DenseSAGEConv", lambda: gnn.DenseSAGEConv(4, 3), densely),
    Case("dense_diff_pool", linear, lambda f, b: coarsened(f, b)[0]),
    Case("dense_diff_pool, its losses", linear, lambda f, b: sum(coarsened(f, b)[2:])),
    Case("HeteroLinear", lambda: gnn.HeteroLinear(4, 3, 3), by_type),
    Case("HeteroLinear, many types", lambda: gnn.HeteroLinear(4, 3, 7, bias=False), by_type),
    Case("Sequential", lambda: gnn.Sequential("x, e", [(gnn.GCNConv(4, 3), "x, e -> x"), gnn.BatchNorm(3)])),
    Case("to_hetero", lambda: gnn.to_hetero(Stack(), METADATA), hetero, data=two_sets),
]


class OwnLoops(gnn.MessagePassing):
    def __init__(self, remove=False):
        super().__init__()
        self.mlp, self.remove = mlp(4, 5, 3), remove

    def forward(self, x, edge_index):
        edge_index = utils.remove_self_loops(edge_index)[0] if self.remove else edge_index
        return self.propagate(utils.add_self_loops(edge_index, num_nodes=len(x))[0], x=x)

    def message(self, x_j):
        return self.mlp(x_j)


def own_attention(f, b):
    row, column = b.edge_index
    weights = utils.softmax((f(b.x)[row] * b.x[column]).sum(1), column)
    return utils.scatter(weights[:, None] * b.x[row], column, dim_size=b.num_nodes)


def transformer(f, b):
    x, mask = to_dense_batch(b.x, b.batch)
    return f(x, src_key_padding_mask=~mask)[mask]


def virtual_node(f, b):
    conv, update = f
    return conv(b.x + update(global_add_pool(b.x, b.batch))[b.batch], b.edge_index)


def contrastive(f, b):
    z = global_mean_pool(f(b.x), b.batch)
    return (z @ z.t()).log_softmax(1).diagonal()


def masked_mean(f, b):
    real = b.node_mask[:, None] if "node_mask" in b else torch.ones_like(b.x[:, :1])
    return b.x - (b.x * real).sum(0) / real.sum()


IDIOMS = [
    Case("A `MessagePassing` with added loops and BatchNorm on messages", OwnLoops),
    Case("A `MessagePassing` that calls `remove_self_loops`", lambda: OwnLoops(remove=True)),
    Case("Attention by `softmax(score, index)` and `scatter`", linear, own_attention),
    Case("`index_add_` over edges", linear,
         lambda f, b: torch.zeros_like(b.x).index_add_(0, b.edge_index[1], f(b.x)[b.edge_index[0]])),
    Case("`degree(edge_index[0], num_nodes)`", linear,
         lambda f, b: b.x / (1 + utils.degree(b.edge_index[0], b.num_nodes))[:, None]),
    Case("Both directions, by `cat([edge_index, edge_index.flip(0)], 1)`", lambda: gnn.GATConv(4, 3),
         lambda f, b: f(b.x, torch.cat([b.edge_index, b.edge_index.flip(0)], 1))),
    Case("A virtual node", lambda: several(gnn.GCNConv(4, 3), mlp(4, 5, 4)), virtual_node),
    Case("The number of graphs as `batch[-1].item() + 1`", linear,
         lambda f, b: global_add_pool(b.x, b.batch, b.batch[-1].item() + 1)),
    Case("A sum divided by `bincount(batch)`", linear,
         lambda f, b: global_add_pool(f(b.x), b.batch) / b.batch.bincount()[:, None]),
    Case("Each graph's first node, `x[ptr[:-1]]`", linear, lambda f, b: b.x[b.ptr[:-1]]),
    Case("`to_dense_batch`, a transformer, `h[mask]`",
         lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), transformer),
    Case("`checkpoint(layer, ..., use_reentrant=False)`", Stack,
         lambda f, b: checkpoint(f, b.x, b.edge_index, use_reentrant=False)),
    Case("A mean over nodes, weighted by `node_mask`", linear, masked_mean),
    Case("`x - x.mean(0)`", linear, lambda f, b: b.x - b.x.mean(0)),
    Case("`F.batch_norm`", linear, lambda f, b: F.batch_norm(b.x, None, None, training=True)),
    Case("An in-batch contrastive loss", linear, contrastive),
    Case("`to_dense_batch(...)[0].mean(1)`", linear, lambda f, b: to_dense_batch(b.x, b.batch)[0].mean(1)),
    Case("Edges picked by a mask, `edge_index[:, keep]`", lambda: gnn.SAGEConv(4, 3),
         lambda f, b: f(b.x, b.edge_index[:, b.edge_type > 0])),
]
# fmt: on

SECTIONS = {
    "Convolutions": CONV,
    "Norms": NORM,
    "Aggregations": AGGR,
    "Pooling": POOL,
    "Models": MODELS,
    "Dense, typed and composed layers": OTHER,
    "Idioms of user code": IDIOMS,
}
IS_NEWEST_PYG = hasattr(models, "SGFormer")
# PyG 2.6 lacks the first six. Torch 2.0 cannot trace the next two, and that stack cannot run the others.
NEWEST_ONLY = ("ARLink", "GPSE", "LPFormer", "MeshCNN", "Polynormer", "SGFormer", "GroupAddRev", "MulAggregation")
NEWEST_ONLY += ("ASAPooling", "GraphUNet", "ClusterPooling")
CASES = {
    case.name: case
    for cases in SECTIONS.values()
    for case in cases
    if IS_NEWEST_PYG or not case.name.startswith(NEWEST_ONLY)
}
NOT_ON_IPU = {"GroupAddRev"}

NOT_RUN = {
    "need a compiled extra": "CuGraphGATConv CuGraphRGCNConv CuGraphSAGEConv DimeNet DimeNetPlusPlus "
    "FusedGATConv GNNFF Node2Vec PANConv PANPooling SplineConv",
    "are base classes": "Aggregation MessagePassing",
}


def class_of(case):
    return case.name.split(",")[0]


def pyg_classes():
    packages = (gnn.conv, gnn.norm, gnn.aggr, gnn.pool, gnn.models)
    members = {name: getattr(package, name) for package in packages for name in package.__all__}
    return {name for name, member in members.items() if inspect.isclass(member) and issubclass(member, nn.Module)}


class Wrapped(nn.Module):
    """A case behind two linear layers, whose gradients stand for those of its inputs."""

    def __init__(self, case):
        super().__init__()
        self.nodes, self.edges, self.layer, self.call = nn.Linear(4, 4), nn.Linear(3, 3), case.make(), case.call

    def forward(self, batch):
        batch = copy.copy(batch)
        batch.x = self.nodes(batch.x)
        if "edge_attr" in batch:
            batch.edge_attr = self.edges(batch.edge_attr)
        return self.call(self.layer, batch)


INTRODUCTION = """# Layers

This page says which of PyG's layers and models can be traced. The test of a case trains it with a Trainer on padded
batches, and compares the loss, gradients, buffers and outputs of each step with stock, unpadded PyG in float64.
`make test` leaves more than half of the cases, and the emulator, to `make test-slow`. For your own model,
run [`padlight.check`](running.md#checking-a-model). `tests/layer_table.py` holds the cases and writes this page.

| Outcome | Meaning |
|---|---|
| Exact and static | It gives the numbers of unpadded PyG eagerly and under `strategy="static"`. |
| Exact, eager only | It gives them eagerly. The static strategy and the IPU refuse to train it, and name the line. |

† marks a static case that the IPU emulator refuses, for a backward pass of its own. The
others match stock PyG on the emulator too. Layers for typed graphs are tested on a second node set, sized by
`Budget.extra`. On torch 2.0, `MulAggregation` and `GroupAddRev` are not static.
"""


def page():
    def row(*cells):
        return "| " + " | ".join(map(str, cells)) + " |"

    def summary(title, cases):
        counts = Counter(case.outcome for case in cases)
        share = f"{counts[STATIC]} ({100 * counts[STATIC] // len(cases)} %)"
        return row(title, len(cases), share, counts[EAGER])

    def label(case):
        name, comma, variant = case.name.partition(",")
        return (case.name if case in IDIOMS else f"`{name}`{comma}{variant}") + " †" * (case.name in NOT_ON_IPU)

    firsts = {class_of(case): case for case in reversed(CASES.values()) if class_of(case) in pyg_classes()}
    lines = [INTRODUCTION, row("", "Cases", "Exact and static", "Exact, eager only"), "|---" * 4 + "|"]
    lines += [summary(title, cases) for title, cases in SECTIONS.items()]
    lines += [summary("**All**", CASES.values()), summary("Each class once, in its plainest form", firsts.values())]
    for title, cases in SECTIONS.items():
        lines += ["", f"## {title}", "", row("Case", "Outcome", "Why"), "|---" * 3 + "|"]
        lines += [row(label(case), case.outcome, case.why) for case in cases]
    lines += ["", "## Not run", ""]
    lines += [f"- These {why}: " + ", ".join(f"`{n}`" for n in names.split()) + "." for why, names in NOT_RUN.items()]
    lines += ["- `fps` and `nearest` need a compiled extra too. [Neighbour lists](batching.md#neighbour-lists) do not."]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
