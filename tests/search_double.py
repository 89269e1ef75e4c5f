"""A script: with a compiled extra, a trace on the CPU must keep the neighbours that the extra keeps.

If none is installed, a double stands in for it, which prefers the highest indices, unlike padlight's search. It must be
in place before padlight is imported.
"""

import copy
import importlib
import types

import torch
import torch_geometric.nn as gnn
from torch_geometric import typing
from torch_geometric.index import index2ptr

USES_PYG_LIB = hasattr(typing, "WITH_KNN")
KEPT = []  # A library withdraws its operators when it is collected.


def pairs(x, y, ptr_x, ptr_y, choose):
    found = []
    for graph in range(len(ptr_y) - 1):
        for i in range(ptr_y[graph], ptr_y[graph + 1]):
            near = [(float((x[j] - y[i]).norm()), -j) for j in range(ptr_x[graph], ptr_x[graph + 1])][::-1]
            found += [(i, -j) for _, j in choose(i, near)]
    return torch.tensor(found, dtype=torch.long).view(-1, 2).t()


def knn(x, y, ptr_x, ptr_y, k, cosine, workers):
    return pairs(x, y, ptr_x, ptr_y, lambda i, near: sorted(near)[:k])


def radius(x, y, ptr_x, ptr_y, r, most, workers, skips_own=False):
    return pairs(
        x, y, ptr_x, ptr_y, lambda i, near: [(d, j) for d, j in near if d < r and not (skips_own and i == -j)][:most]
    )


def install_double():
    library = torch.library.Library("pyg" if USES_PYG_LIB else "torch_cluster", "DEF")
    KEPT.append(library)
    shared = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
    library.define(f"knn({shared}, int k, bool cosine, int workers) -> Tensor")
    library.define(f"radius({shared}, float r, int most, int workers{', bool skips_own' * USES_PYG_LIB}) -> Tensor")
    library.impl("knn", knn, "CPU")
    library.impl("radius", radius, "CPU")
    if USES_PYG_LIB:
        typing.WITH_KNN = typing.WITH_RADIUS = True
        return

    def radius_graph(x, r, batch, loop, most, flow, workers):
        found = radius(x, x, index2ptr(batch), index2ptr(batch), r, most + 1, 1).flip(0)
        return found[:, found[0] != found[1]]

    double = gnn.pool.torch_cluster = types.ModuleType("torch_cluster")
    double.knn = lambda x, y, k, batch_x, batch_y, *_: knn(x, y, index2ptr(batch_x), index2ptr(batch_y), k, False, 1)
    double.radius_graph, double.radius, double.knn_graph = radius_graph, lambda: None, lambda: None
    importlib.import_module("torch_geometric.nn.conv.edge_conv").knn = double.knn
    typing.WITH_TORCH_CLUSTER = True


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.schnet = gnn.SchNet(6, 5, 1, 4, cutoff=9.0, max_num_neighbors=3)
        self.conv = gnn.DynamicEdgeConv(torch.nn.Linear(6, 1), 3, aggr="mean")

    def forward(self, batch):
        h = self.conv(batch.x[:, :3].round(), batch.batch)  # With ties.
        return {"y": self.schnet(batch.node_class + 1, batch.x, batch.batch) + gnn.global_mean_pool(h, batch.batch)}


def main():
    if not (typing.WITH_KNN if USES_PYG_LIB else typing.WITH_TORCH_CLUSTER):
        install_double()
    x, batch = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)), torch.zeros(40, dtype=torch.long)
    before = gnn.radius_graph(x, 9.0, batch, max_num_neighbors=3)

    import padlight

    from support import Module, Steps, assert_stock_agrees, graphs, trainer

    assert torch.equal(gnn.radius_graph(x, 9.0, batch, max_num_neighbors=3), before)
    assert not torch.equal(padlight.radius_graph(x, 9.0, batch, max_num_neighbors=3), before)
    data, module, steps = graphs(9, largest=25), Module(Net()), Steps()
    stock = copy.deepcopy(module.net)
    trainer("static", callbacks=[steps], max_epochs=1).fit(module, padlight.PaddedDataModule(data, batch_size=3))
    assert_stock_agrees(steps.steps, stock, data)


if __name__ == "__main__":
    main()
