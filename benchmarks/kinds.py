"""Kinds of model that stress the optimiser, each as plain PyG code and, where an expert can, tuned by hand.

All settings get their batches from padlight's loaders, which are faster than PyG's, and sample without pyg-lib.
"""

from typing import Callable, NamedTuple, Optional, Tuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import (
    MLP,
    DynamicEdgeConv,
    GCNConv,
    GINEConv,
    GPSConv,
    HeteroConv,
    SAGEConv,
    SchNet,
    global_add_pool,
    global_max_pool,
)
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import grid, remove_self_loops, scatter, to_torch_csr_tensor
from workloads import CLASSES, WIDTH, large_graph, molecules

import padlight


class Learner(padlight.MaskedStepMixin, L.LightningModule):
    """Its network takes a batch, and returns the loss."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def scored(self, stage, batch):
        loss = self.net(batch)
        self.log(f"{stage}_score", loss, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def training_step(self, batch):
        return self.scored("train", batch)

    def validation_step(self, batch):
        return self.scored("val", batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


def stack(layer, *widths):
    return nn.ModuleList(map(layer, widths, widths[1:]))


def in_fifths(graphs, batch_size):
    train, val = graphs[len(graphs) // 5 :], graphs[: len(graphs) // 5]
    return padlight.PaddedDataModule(train, val, batch_size=batch_size), train, val


class Sage(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = stack(SAGEConv, 64, WIDTH, WIDTH, CLASSES)

    def forward(self, batch):
        x = batch.x
        for conv in self.convs[:-1]:
            x = F.dropout(conv(x, batch.edge_index).relu(), 0.2, self.training)
        x = self.convs[-1](x, batch.edge_index)
        return F.cross_entropy(x[: batch.batch_size], batch.y[: batch.batch_size])


def edges_into(edge_index, targets):
    """The edges into the first ``targets`` nodes, which a sampler puts first, and how many nodes they come from."""
    edges = edge_index[:, : int(torch.searchsorted(edge_index[1].contiguous(), targets))]
    return edges, int(edges[0].max()) + 1 if edges.numel() else 0


class TrimmedSage(Sage):
    """Each layer computes only the rows that reach the seeds, which is fewer than with PyG's ``trim_to_layer``."""

    def forward(self, batch):
        hops, targets, x = [], batch.batch_size, batch.x
        for _ in self.convs:
            edges, sources = edges_into(batch.edge_index, targets)
            hops, targets = [(edges, targets), *hops], max(sources, targets)
        for conv, (edges, targets) in zip(self.convs, hops):
            x = conv((x, x[:targets]), edges)
            x = x if conv is self.convs[-1] else F.dropout(x.relu(), 0.2, self.training)
        return F.cross_entropy(x, batch.y[: batch.batch_size])


def three_hops(batch_size, _):
    graph, seeds = large_graph(400_000, 15, 20 * batch_size)
    train, val = seeds.split([16 * batch_size, 4 * batch_size])
    options = {"input_val_nodes": val, "num_neighbors": [15, 10, 5], "batch_size": batch_size}
    return padlight.PaddedNodeDataModule(graph, train, **options), train, val


RELATIONS = [("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "by", "author")]


class HeteroSage(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.convs = stack(lambda *ends: HeteroConv({kind: SAGEConv(*ends) for kind in RELATIONS}), 64, WIDTH, WIDTH)

    def forward(self, batch):
        x, seeds = batch.x_dict, batch["paper"].batch_size
        for conv in self.convs:
            x = {kind: rows.relu() for kind, rows in conv(x, batch.edge_index_dict).items()}
        return F.cross_entropy(self.head(x["paper"][:seeds]), batch["paper"].y[:seeds])


class TrimmedHeteroSage(HeteroSage):
    def forward(self, batch):
        x, seeds = batch.x_dict, batch["paper"].batch_size
        hops, targets = [], {"paper": seeds}
        for _ in self.convs:
            found = {
                kind: edges_into(batch[kind].edge_index, targets[kind[2]]) for kind in RELATIONS if kind[2] in targets
            }
            hops, targets = [(found, targets), *hops], dict(targets)
            for (source, _, _), (_, count) in found.items():
                targets[source] = max(targets.get(source, 0), count)
        for conv, (found, targets) in zip(self.convs, hops):
            sums = dict.fromkeys(targets, 0)
            for kind, (edges, _) in found.items():
                sums[kind[2]] += conv.convs[kind]((x[kind[0]], x[kind[2]][: targets[kind[2]]]), edges)
            x = {kind: rows.relu() for kind, rows in sums.items()}
        return F.cross_entropy(self.head(x["paper"]), batch["paper"].y[:seeds])


def heterogeneous(batch_size, _):
    papers, seeds = large_graph(200_000, 10, 20 * batch_size)
    graph, authors = HeteroData(), 100_000
    graph["paper"].update({"x": papers.x, "y": papers.y})
    graph["author"].x = torch.randn(authors, 64)
    writes = torch.stack([torch.randint(count, (1_000_000,)) for count in (authors, papers.num_nodes)])
    for kind, edges in zip(RELATIONS, (papers.edge_index, writes, writes.flip(0))):
        graph[kind].edge_index = edges
    train, val = seeds.split([16 * batch_size, 4 * batch_size])
    options = {"input_val_nodes": ("paper", val), "num_neighbors": [10, 10], "batch_size": batch_size}
    data = padlight.PaddedNodeDataModule(graph, ("paper", train), **options)
    return data, train, val


class Gcn(nn.Module):
    def __init__(self, normalize=True):
        super().__init__()
        self.convs = stack(lambda *ends: GCNConv(*ends, normalize=normalize), 64, WIDTH, WIDTH, CLASSES)

    def edges(self, batch):
        return batch.edge_index

    def forward(self, batch):
        x, edges = batch.x, self.edges(batch)
        for conv in self.convs[:-1]:
            x = conv(x, edges).relu()
        return F.cross_entropy(self.convs[-1](x, edges)[batch.seed_mask], batch.y[batch.seed_mask])


class CachedGcn(Gcn):
    def __init__(self):
        super().__init__(normalize=False)
        self.matrix = None

    def edges(self, batch):
        if self.matrix is None:
            edge_index, weights = gcn_norm(batch.edge_index, num_nodes=batch.num_nodes)
            self.matrix = to_torch_csr_tensor(edge_index.flip(0), weights, batch.num_nodes)
        return self.matrix


def full_graph(nodes, _):
    graph, seeds = large_graph(nodes, 10, nodes)
    train, val = seeds[: nodes // 2], seeds[nodes // 2 :]
    data = padlight.PaddedNodeDataModule(graph, train, input_val_nodes=val, loader="full")
    return data, train, val


def mesh_mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))


class Simulator(nn.Module):
    """Encodes, processes and decodes, as MeshGraphNets does (Pfaff et al. 2021)."""

    def __init__(self):
        super().__init__()
        self.nodes, self.edges, self.head = mesh_mlp(6), mesh_mlp(3), nn.Linear(WIDTH, 2)
        self.on_edges = nn.ModuleList(mesh_mlp(3 * WIDTH) for _ in range(4))
        self.on_nodes = nn.ModuleList(mesh_mlp(2 * WIDTH) for _ in range(4))

    def messages(self, mlp, x, e, i, j):
        return mlp(torch.cat([x[i], x[j], e], 1))

    def forward(self, batch):
        x, e, (j, i) = self.nodes(batch.x), self.edges(batch.edge_attr), batch.edge_index
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes):
            e = e + self.messages(on_edges, x, e, i, j)
            x = x + on_nodes(torch.cat([x, scatter(e, i, 0, x.size(0))], 1))
        return F.mse_loss(self.head(x), batch.y)


class FactoredSimulator(Simulator):
    def messages(self, mlp, x, e, i, j):
        target, source, own = mlp[0].weight.chunk(3, 1)
        gathered = F.linear(x, target, mlp[0].bias).index_select(0, i) + F.linear(x, source).index_select(0, j)
        return mlp[1:](torch.addmm(gathered, e, own.t()))


def meshes(batch_size, _):
    def mesh(number):
        edge_index, pos = grid(14 + number % 5, 16 + number % 3)
        edge_index, x = remove_self_loops(edge_index)[0], torch.randn(len(pos), 6)
        offsets = pos[edge_index[0]] - pos[edge_index[1]]
        lengths, y = offsets.norm(dim=1, keepdim=True), scatter(x[edge_index[0], :2], edge_index[1], reduce="mean")
        return Data(x, edge_index, torch.cat([offsets, lengths], 1), y)

    return in_fifths(list(map(mesh, range(80))), batch_size)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.schnet = SchNet(64, 64, 3, num_gaussians=32, cutoff=5.0)

    def forward(self, batch):
        with torch.enable_grad():
            pos = batch.pos.clone().requires_grad_()
            energy = self.schnet(batch.x[:, 0].long(), pos, batch.batch) / 16
            (gradient,) = torch.autograd.grad(energy.sum(), pos, create_graph=self.training)
        return F.mse_loss(energy, batch.y) + F.mse_loss(-gradient, batch.pos.sin())


def forces(batch_size, path):
    return in_fifths(molecules(path, "schnet")[:1280], batch_size)


class Clouds(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = stack(lambda inputs, width: DynamicEdgeConv(MLP([2 * inputs, width, width]), k=16), 3, 64, 128)
        self.head = MLP([64 + 128, WIDTH, CLASSES], norm=None)

    def forward(self, batch):
        first = self.convs[0](batch.pos, batch.batch)
        both = torch.cat([first, self.convs[1](first, batch.batch)], 1)
        return F.cross_entropy(self.head(global_max_pool(both, batch.batch)), batch.y)


def clouds(batch_size, _):
    def cloud(label):
        return Data(pos=torch.randn(256, 3) * torch.tensor([1, 1, 1 + label / 4]), y=torch.tensor([label]))

    return in_fifths([cloud(number % CLASSES) for number in range(160)], batch_size)


class Transformer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.atoms, self.bonds, self.head = nn.Linear(9, width), nn.Linear(3, width), nn.Linear(width, 1)
        self.convs = nn.ModuleList(GPSConv(width, GINEConv(MLP([width] * 3, norm=None)), heads=4) for _ in range(3))

    def forward(self, batch):
        x, bonds = self.atoms(batch.x), self.bonds(batch.edge_attr)
        for conv in self.convs:
            x = conv(x, batch.edge_index, batch.batch, edge_attr=bonds)
        return F.mse_loss(self.head(global_add_pool(x, batch.batch) / 16), batch.y)


def attention(batch_size, path):
    return in_fifths(molecules(path, "gine"), batch_size)


class Kind(NamedTuple):
    """``data`` takes one of the ``sizes``, which are of a batch or of the one full graph, and the molecules' file."""

    plain: type
    tuned: Optional[type]
    data: Callable
    sizes: Tuple[int, int]


KINDS = {
    "three-hops": Kind(Sage, TrimmedSage, three_hops, (128, 512)),
    "heterogeneous": Kind(HeteroSage, TrimmedHeteroSage, heterogeneous, (256, 1024)),
    "full-graph": Kind(Gcn, CachedGcn, full_graph, (20_000, 100_000)),
    "meshes": Kind(Simulator, FactoredSimulator, meshes, (2, 8)),
    "forces": Kind(Forces, None, forces, (16, 64)),
    "clouds": Kind(Clouds, None, clouds, (4, 16)),
    "gps": Kind(Transformer, None, attention, (32, 128)),
}
