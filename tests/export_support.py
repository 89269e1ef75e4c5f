"""Models to export, and running a file as its user would, beside stock PyG."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData

import padlight

needs_export = pytest.mark.skipif(torch.__version__ < "2.11", reason="torch is too old to export")
RELATIONS = [("author", "writes", "paper"), ("paper", "by", "author"), ("paper", "cites", "paper")]


def graph(nodes, edges):
    return Data(
        x=torch.randn(nodes, 4),
        z=torch.randint(5, (nodes, 2)),
        edge_index=torch.randint(nodes, (2, edges)),
        bond=torch.randint(3, (edges,)),
        edge_weight=torch.rand(edges),
        y=torch.randn(1, 1),
        smiles="C" * nodes,
    )


def hetero_graph(nodes, edges):
    data = HeteroData(y=torch.randn(1, 1))
    data["paper"].x, data["author"].x = torch.randn(nodes, 4), torch.randn(nodes // 2 + 1, 4)
    for kind in RELATIONS:
        data[kind].edge_index = torch.stack([torch.randint(data[end].num_nodes, (edges,)) for end in kind[::2]])
    return data


def examples(make=graph):
    return [make(nodes, 2 * nodes + 1) for nodes in (3, 6, 4, 5)]


def unseen(make=graph):
    """Batches of other graphs than the examples. The last is far larger than any that `export` has tried."""
    several = [make(1, 0), make(7, 12), make(2, 5), make(3, 0)]
    return [[make(9, 14)], [make(3, 0)], [make(1, 0)], several, [make(n % 30 + 1, n % 50) for n in range(300)]]


class Net(nn.Module):
    """Computes ``function(self, batch)`` with the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, batch):
        return self.function(self, batch)


def task(model, **options):
    return padlight.GraphTask(model, padlight.Target("y", "graph", nn.MSELoss()), **options)


def gine():
    def forward(self, batch):
        x = self.conv(self.atom(batch.z).sum(1), batch.edge_index, self.bond(batch.bond))
        return gnn.global_mean_pool(self.norm(x).relu(), batch.batch, batch.num_graphs)

    norm = nn.BatchNorm1d(8)
    norm(3 * torch.randn(9, 8) + 1)
    return Net(forward, atom=nn.Embedding(5, 8), bond=nn.Embedding(3, 8), conv=gnn.GINEConv(nn.Linear(8, 8)), norm=norm)


def pooled(pool):
    return Net(lambda self, b: pool(self.conv(b.x, b.edge_index), b), conv=gnn.SAGEConv(4, 3))


def with_dict(self, batch):
    nodes = self.conv(batch.x, batch.edge_index)
    edges = (nodes[batch.edge_index[0]] * nodes[batch.edge_index[1]]).sum(-1)
    return {"nodes": nodes, "edges": edges, "graphs": gnn.global_add_pool(nodes, batch.batch, len(batch))}


def hetero():
    model = gnn.to_hetero(gnn.GraphSAGE(4, 8, 2), (["paper", "author"], RELATIONS))
    return task(model, pool={"paper": "mean", "author": "max"}, head=nn.Linear(16, 1))


def hetero_nodes():
    return task(gnn.HeteroConv({kind: gnn.GATConv(4, 3, add_self_loops=False) for kind in RELATIONS}))


MODELS = {
    "gin": lambda: task(gnn.GIN(4, 8, 2), pool="sum", head=nn.Linear(8, 2)),
    "gine": gine,
    "gcn": lambda: task(gnn.GCN(4, 8, 2), pool="mean"),
    "weighted_gcn": lambda: task(gnn.GCN(4, 8, 1), inputs=["x", "edge_index", "edge_weight"]),
    "gat": lambda: task(gnn.GAT(4, 8, 2, heads=2), pool="max"),
    "sage_nodes": lambda: task(gnn.GraphSAGE(4, 8, 2)),
    "max_aggregation": lambda: task(gnn.GraphSAGE(4, 8, 1, aggr="max"), pool="min"),
    "mean_without_size": lambda: pooled(lambda x, b: gnn.global_mean_pool(x, b.batch)),
    "max_without_size": lambda: pooled(lambda x, b: gnn.global_max_pool(x, b.batch)),
    "aggregation_without_size": lambda: pooled(lambda x, b: gnn.SumAggregation()(x, b.batch)),
    "counts": lambda: pooled(lambda x, b: x / len(x) + b.num_graphs * b.num_edges),
    "masks": lambda: pooled(lambda x, b: x[b.node_mask].sum(0) + b.edge_mask.sum() * b.graph_mask.sum()),
    "index_add": lambda: pooled(lambda x, b: x.new_zeros(b.num_graphs, 3).index_add(0, b.batch, x)),
    "dict": lambda: Net(with_dict, conv=gnn.GraphConv(4, 3)),
    "hetero": hetero,
    "hetero_nodes": hetero_nodes,
}


def loaded(path):
    """The file as a function from a dict of tensors to another."""
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: module(**inputs)
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, map(torch.as_tensor, session.run(None, as_arrays(inputs)))))


def as_arrays(inputs):
    return {name: value.numpy() for name, value in inputs.items()}


def field(batch, name):
    *store, key = name.split("__")
    return (batch[store[0] if len(store) == 1 else tuple(store)] if store else batch)[key]


def stock_outputs(model, graphs):
    batch = Batch.from_data_list(graphs)
    if isinstance(batch, Data):
        for level in ("node", "edge", "graph"):
            batch[f"{level}_mask"] = torch.ones(getattr(batch, f"num_{level}s"), dtype=torch.bool)
    with torch.no_grad():
        output = model.eval()(batch)
    return {f"output_{key}": value for key, value in output.items()} if isinstance(output, dict) else {"output": output}
