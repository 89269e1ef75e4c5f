"""LightningModules in the idioms of PyG's examples, their data, and the stock run that each is compared with.

The modules know nothing of padlight. Random draws cannot be compared with stock's, so dropout has p=0, and noise,
permutations and negatives have deterministic stand-ins.
"""

from functools import partial
from typing import Callable, NamedTuple

import lightning as L
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as gnn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import degree, dropout_edge, remove_self_loops, to_dense_adj, to_dense_batch

import padlight

from support import close, graph, graphs, sgd, trainer

FEATURES, EDGE_FEATURES, WIDTH, CLASSES = 4, 3, 6, 3
WRITES, WRITTEN_BY, CITES = ("author", "writes", "paper"), ("paper", "by", "author"), ("paper", "cites", "paper")


# Data


def small_graphs(fields, count=35):
    """Among them are a lone node and a graph without edges. ``fields(graph)`` gives the labels."""
    return [
        Data(x=part.x, edge_index=part.edge_index, edge_attr=part.edge_attr, number=part.number).update(fields(part))
        for part in graphs(count, largest=9)
    ]


def graph_class(part):
    return {"y": part.node_class[:1]}


def graph_value(part):
    return {"y": part.y.view(1)}


def graph_tasks(part):
    y = (part.x[:1] > 0).double()
    return {"y": y.masked_fill((torch.arange(FEATURES) + part.number) % 3 == 0, float("nan"))}


def node_labels(part):
    return {"y": (part.x[:, :CLASSES] > 0.3).double()}


def clustered(part):
    # PyG shifts a field whose name holds "index" by the nodes before it, so clusters stay within their graph.
    return {**graph_class(part), "cluster_index": torch.arange(part.num_nodes) // 2}


def many(fields):
    data = small_graphs(fields)
    return padlight.PaddedDataModule(data[:24], data[24:], batch_size=8, seed=0)


def citations():
    """As in Planetoid, the first nodes are those to train on."""
    whole, place = graph(60, 200), torch.arange(60)
    return Data(
        x=whole.x,
        edge_index=whole.edge_index,
        edge_type=torch.arange(200) % 3,
        y=whole.node_class,
        train_mask=place < 22,
        val_mask=(place >= 22) & (place < 41),
        test_mask=place >= 41,
    )


def full_graph():
    return padlight.PaddedNodeDataModule(citations(), loader="full", seed=0)


def neighbourhoods():
    return padlight.PaddedNodeDataModule(citations(), num_neighbors=[3, 2], batch_size=8, seed=0)


def links(**options):
    pairs, labels = graph(60, 70, index=1).edge_index, (torch.arange(70) % 5 < 3).double()
    val = {"input_val_edges": pairs[:, 45:], "input_val_labels": labels[45:]}
    return padlight.PaddedLinkDataModule(citations(), pairs[:, :45], labels[:45], seed=0, **val, **options)


def library():
    papers, data = citations(), HeteroData()
    data["paper"].update({key: papers[key] for key in ("x", "y", "train_mask", "val_mask")})
    data["author"].x = graph(25, 0, index=2).x
    data[CITES].edge_index = papers.edge_index
    data[WRITES].edge_index = torch.stack([torch.arange(90) * 7 % 25, torch.arange(90) % 60])
    data[WRITTEN_BY].edge_index = data[WRITES].edge_index.flip(0)
    train, val = ("paper", papers.train_mask), ("paper", papers.val_mask)
    return padlight.PaddedNodeDataModule(data, train, input_val_nodes=val, num_neighbors=[3, 2], batch_size=8, seed=0)


# Modules for one large graph


class Example(L.LightningModule):
    def configure_optimizers(self):
        return sgd(self.parameters())


def adam(parameters):
    # The usual eps would turn the rounding in a gradient that should be zero into a whole step.
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-2, weight_decay=5e-4)


class CoraGCN(Example):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = gnn.GCNConv(FEATURES, WIDTH), gnn.GCNConv(WIDTH, CLASSES)

    def forward(self, x, edge_index):
        x = self.conv1(F.dropout(x, p=0.0, training=self.training), edge_index).relu()
        return self.conv2(x, edge_index)

    def training_step(self, data, batch_idx):
        out = self(data.x, data.edge_index)
        loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        self.log("loss", loss.item())
        return loss

    def validation_step(self, data, batch_idx):
        pred = self(data.x, data.edge_index).argmax(dim=-1)
        for name, mask in (("train", data.train_mask), ("val", data.val_mask), ("test", data.test_mask)):
            self.log(f"{name}_acc", int((pred[mask] == data.y[mask]).sum()) / int(mask.sum()), batch_size=1)

    def configure_optimizers(self):
        return adam([{"params": self.conv1.parameters()}, {"params": self.conv2.parameters(), "weight_decay": 0}])


class CoraGAT(Example):
    def __init__(self):
        super().__init__()
        self.conv1 = gnn.GATConv(FEATURES, 3, heads=2, dropout=0.0)
        self.conv2 = gnn.GATConv(6, CLASSES, heads=2, concat=False, dropout=0.0)
        self.best_val_acc = 0.0

    def forward(self, data):
        x = F.elu(self.conv1(data.x, data.edge_index))
        return F.log_softmax(self.conv2(x, data.edge_index), dim=1)

    def training_step(self, data, batch_idx):
        loss = F.nll_loss(self(data)[data.train_mask], data.y[data.train_mask])
        self.log("loss", loss)
        return loss

    def validation_step(self, data, batch_idx):
        pred = self(data)[data.val_mask].max(1)[1]
        self.log("val_acc", pred.eq(data.y[data.val_mask]).sum().item() / data.val_mask.sum().item(), batch_size=1)

    def on_validation_end(self):
        self.best_val_acc = max(self.best_val_acc, float(self.trainer.callback_metrics["val_acc"]))


class SampledSAGE(Example):
    def __init__(self):
        super().__init__()
        self.gnn = gnn.GraphSAGE(FEATURES, WIDTH, num_layers=2, out_channels=CLASSES, norm="batch_norm")
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.val_acc = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

    def training_step(self, batch, batch_idx):
        y_hat, y = self.gnn(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]
        self.train_acc(y_hat.softmax(dim=-1), y)
        self.log("train_acc", self.train_acc, on_step=True, on_epoch=True)
        return F.cross_entropy(y_hat, y)

    def validation_step(self, batch, batch_idx):
        y_hat, y = self.gnn(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]
        self.val_acc(y_hat.softmax(dim=-1), y)
        self.log("val_acc", self.val_acc)
        self.log("val_loss", F.cross_entropy(y_hat, y), batch_size=batch.batch_size)


class LinkPrediction(Example):
    def __init__(self):
        super().__init__()
        self.encoder, self.criterion = gnn.GCN(FEATURES, WIDTH, num_layers=2), nn.BCEWithLogitsLoss()
        self.auroc = torchmetrics.AUROC("binary")

    def forward(self, data):
        z = self.encoder(data.x, data.edge_index)
        return (z[data.edge_label_index[0]] * z[data.edge_label_index[1]]).sum(dim=-1).view(-1)

    def training_step(self, data, batch_idx):
        out = self(data)
        loss = self.criterion(out, data.edge_label)
        self.log("loss", loss, on_epoch=True, batch_size=out.numel())
        return loss

    def validation_step(self, data, batch_idx):
        self.auroc.update(self(data).sigmoid(), data.edge_label.long())
        self.log("val_auc", self.auroc)


class VariationalEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mu, self.logstd = gnn.GCNConv(FEATURES, WIDTH), gnn.GCNConv(WIDTH, 3), gnn.GCNConv(WIDTH, 3)

    def forward(self, x, edge_index):
        x = self.conv(x, edge_index).relu()
        return self.mu(x, edge_index), self.logstd(x, edge_index)


class RepeatableVGAE(gnn.VGAE):
    def reparametrize(self, mu, logstd):
        return mu + torch.sin(7 * mu.detach()) * logstd.exp() if self.training else mu


class Autoencoder(Example):
    def __init__(self):
        super().__init__()
        self.model = RepeatableVGAE(VariationalEncoder())

    def reconstruction(self, data):
        z, positive = self.model.encode(data.x, data.edge_index), data.edge_label == 1
        return self.model.recon_loss(z, data.edge_label_index[:, positive], data.edge_label_index[:, ~positive])

    def training_step(self, data, batch_idx):
        loss = self.reconstruction(data)
        loss = loss + (1 / data.num_nodes) * self.model.kl_loss()
        self.log("loss", float(loss.detach()))
        return loss

    def validation_step(self, data, batch_idx):
        self.log("val_loss", self.reconstruction(data), batch_size=1)


class Infomax(Example):
    def __init__(self):
        super().__init__()
        layers = [(gnn.GCNConv(FEATURES, WIDTH), "x, edge_index -> x"), nn.PReLU(WIDTH)]
        self.model = gnn.DeepGraphInfomax(
            WIDTH,
            encoder=gnn.Sequential("x, edge_index", layers),
            summary=lambda z, *args, **kwargs: z.mean(dim=0).sigmoid(),
            corruption=lambda x, edge_index: (x[torch.arange(x.size(0)).flip(0)], edge_index),
        )

    def training_step(self, data, batch_idx):
        loss = self.model.loss(*self.model(data.x, data.edge_index))
        self.log("loss", loss)
        return loss

    def validation_step(self, data, batch_idx):
        z, _, summary = self.model(data.x, data.edge_index)
        self.log("val_score", self.model.discriminate(z[data.val_mask], summary).mean(), batch_size=1)


class Heterogeneous(Example):
    def __init__(self):
        super().__init__()
        metadata = (["paper", "author"], [CITES, WRITES, WRITTEN_BY])
        self.sage = gnn.to_hetero(gnn.GraphSAGE((FEATURES, FEATURES), WIDTH, num_layers=1), metadata, aggr="sum")
        self.hgt, self.lin = gnn.HGTConv(WIDTH, WIDTH, metadata, heads=2), nn.Linear(WIDTH, CLASSES)
        self.total_examples = self.total_correct = 0

    def forward(self, batch):
        x_dict = {key: x.relu() for key, x in self.sage(batch.x_dict, batch.edge_index_dict).items()}
        return self.lin(self.hgt(x_dict, batch.edge_index_dict)["paper"])

    def training_step(self, batch, batch_idx):
        batch_size = batch["paper"].batch_size
        loss = F.cross_entropy(self(batch)[:batch_size], batch["paper"].y[:batch_size])
        self.log("loss", loss, on_epoch=True, batch_size=batch_size)
        return loss

    def validation_step(self, batch, batch_idx):
        batch_size = batch["paper"].batch_size
        pred = self(batch)[:batch_size].argmax(dim=-1)
        self.total_examples += batch_size
        self.total_correct += int((pred == batch["paper"].y[:batch_size]).sum())

    def on_validation_epoch_end(self):
        self.log("val_acc", self.total_correct / self.total_examples)


class Entities(Example):
    def __init__(self):
        super().__init__()
        self.conv1 = gnn.RGCNConv(FEATURES, WIDTH, num_relations=3, num_bases=2)
        self.conv2 = gnn.FastRGCNConv(WIDTH, CLASSES, num_relations=3, num_bases=2)

    def forward(self, data):
        x = F.relu(self.conv1(data.x, data.edge_index, data.edge_type))
        return F.log_softmax(self.conv2(x, data.edge_index, data.edge_type), dim=1)

    def training_step(self, data, batch_idx):
        train_idx = data.train_mask.nonzero(as_tuple=False).view(-1)
        loss = F.nll_loss(self(data)[train_idx], data.y[train_idx])
        self.log("loss", loss)
        return loss

    def validation_step(self, data, batch_idx):
        pred = self(data).argmax(dim=-1)
        self.log("val_acc", float((pred[data.val_mask] == data.y[data.val_mask]).float().mean()), batch_size=1)


# Modules for many small graphs


class GraphClassifier(Example):
    """The steps that the TUDataset examples share. ``forward`` gives log-probabilities."""

    def training_step(self, data, batch_idx):
        loss = F.nll_loss(self(data), data.y)
        self.log("loss", loss, on_epoch=True, batch_size=data.num_graphs)
        return loss

    def validation_step(self, data, batch_idx):
        out = self(data)
        self.log("val_loss", F.nll_loss(out, data.y), batch_size=data.num_graphs)
        self.log("val_acc", (out.argmax(dim=-1) == data.y).float().mean(), batch_size=data.num_graphs)


class MutagGIN(Example):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(gnn.GINConv(gnn.MLP([size, WIDTH, WIDTH])) for size in (FEATURES, WIDTH))
        self.mlp = gnn.MLP([WIDTH, WIDTH, CLASSES], norm=None, dropout=0.0)
        self.total_loss, self.total_correct = 0.0, 0

    def forward(self, x, edge_index, batch, batch_size):
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.mlp(gnn.global_add_pool(x, batch, size=batch_size))

    def training_step(self, data, batch_idx):
        loss = F.cross_entropy(self(data.x, data.edge_index, data.batch, data.batch_size), data.y)
        self.total_loss += loss.item() * data.num_graphs
        return loss

    def validation_step(self, data, batch_idx):
        pred = self(data.x, data.edge_index, data.batch, data.batch_size).argmax(dim=-1)
        self.total_correct += int((pred == data.y).sum())

    def on_train_epoch_end(self):
        self.log_dict({"total_loss": self.total_loss, "total_correct": float(self.total_correct)})


class TopK(GraphClassifier):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(gnn.GraphConv(size, WIDTH) for size in (FEATURES, WIDTH))
        self.pools = nn.ModuleList(gnn.TopKPooling(WIDTH, ratio=0.8) for _ in range(2))
        self.lin = nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, data):
        x, edge_index, batch, readout = data.x, data.edge_index, data.batch, 0
        for conv, pool in zip(self.convs, self.pools):
            # ReLU would zero whole rows, whose scores then tie. Ties have a test of their own.
            x, edge_index, _, batch, _, _ = pool(F.leaky_relu(conv(x, edge_index)), edge_index, None, batch)
            readout = readout + torch.cat([gnn.global_max_pool(x, batch), gnn.global_mean_pool(x, batch)], dim=1)
        return F.log_softmax(self.lin(readout), dim=-1)


class DenseBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv, self.bn = gnn.DenseSAGEConv(in_channels, out_channels), nn.BatchNorm1d(out_channels)

    def forward(self, x, adj, mask=None):
        x = self.conv(x, adj, mask).relu()
        batch_size, num_nodes, channels = x.size()
        return self.bn(x.view(-1, channels)).view(batch_size, num_nodes, channels)


class DiffPool(Example):
    def __init__(self):
        super().__init__()
        self.pool, self.embed1 = DenseBlock(FEATURES, 3), DenseBlock(FEATURES, WIDTH)
        self.embed2, self.lin = DenseBlock(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, data):
        x, mask = to_dense_batch(data.x, data.batch, max_num_nodes=10)
        adj = to_dense_adj(data.edge_index, data.batch, max_num_nodes=10).to(x.dtype)
        x, adj, link, entropy = gnn.dense_diff_pool(self.embed1(x, adj, mask), adj, self.pool(x, adj, mask), mask)
        return F.log_softmax(self.lin(self.embed2(x, adj).mean(dim=1)), dim=-1), link, entropy

    def training_step(self, data, batch_idx):
        out, link, entropy = self(data)
        self.log_dict({"link": link, "entropy": entropy}, on_epoch=True, batch_size=data.y.size(0))
        return F.nll_loss(out, data.y.view(-1)) + link + entropy

    def validation_step(self, data, batch_idx):
        correct = self(data)[0].max(dim=1)[1].eq(data.y.view(-1)).sum()
        self.log("val_correct", correct.double(), reduce_fx="sum")


class MinCut(Example):
    def __init__(self):
        super().__init__()
        self.conv1, self.pool = gnn.GCNConv(FEATURES, WIDTH), nn.Linear(WIDTH, 3)
        self.conv2, self.lin = gnn.DenseGraphConv(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x, edge_index, batch):
        x, mask = to_dense_batch(self.conv1(x, edge_index).relu(), batch)
        adj = to_dense_adj(edge_index, batch).to(x.dtype)
        x, adj, cut, ortho = gnn.dense_mincut_pool(x, adj, self.pool(x), mask)
        return F.log_softmax(self.lin(self.conv2(x, adj).mean(dim=1)), dim=-1), cut, ortho

    def loss(self, data):
        out, cut, ortho = self(data.x, data.edge_index, data.batch)
        return F.nll_loss(out, data.y.view(-1)) + cut + ortho

    def training_step(self, data, batch_idx):
        loss = self.loss(data)
        self.log("loss", loss, on_epoch=True, batch_size=data.y.size(0))
        return loss

    def validation_step(self, data, batch_idx):
        self.log("val_loss", self.loss(data), batch_size=data.y.size(0))


def with_edges():
    """MinCut divides by each graph's edge count."""
    data = [part for part in small_graphs(graph_class, 36) if part.num_edges]
    return padlight.PaddedDataModule(data[:24], data[24:], batch_size=8, seed=0)


class Memory(Example):
    def __init__(self):
        super().__init__()
        self.lin = nn.Linear(FEATURES, WIDTH)
        self.layer = gnn.DeepGCNLayer(gnn.GATConv(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.LeakyReLU(), block="res+")
        self.mem1 = gnn.MemPooling(WIDTH, 5, heads=2, num_clusters=3)
        self.mem2 = gnn.MemPooling(5, CLASSES, heads=2, num_clusters=1)

    def forward(self, data):
        x, first = self.mem1(self.layer(self.lin(data.x), data.edge_index), data.batch)
        x, second = self.mem2(F.leaky_relu(x))
        return F.log_softmax(x.squeeze(1), dim=-1), gnn.MemPooling.kl_loss(first) + gnn.MemPooling.kl_loss(second)

    def training_step(self, data, batch_idx):
        out, kl_loss = self(data)
        self.log("kl_loss", kl_loss)
        return F.nll_loss(out, data.y) + kl_loss

    def validation_step(self, data, batch_idx):
        out, kl_loss = self(data)
        self.log_dict({"val_loss": F.nll_loss(out, data.y), "val_kl": kl_loss}, batch_size=len(data.y))


class SortPooling(Example):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([gnn.GraphConv(FEATURES, 4), gnn.GraphConv(4, 1)])
        self.pool, self.conv1d = gnn.SortAggregation(k=4), nn.Conv1d(1, 3, kernel_size=5, stride=5)
        self.maxpool1d, self.mlp = nn.MaxPool1d(2, 2), gnn.MLP([6, WIDTH, 1], norm=None)
        self.y_pred, self.y_true = [], []

    def forward(self, data):
        xs = [data.x]
        for conv in self.convs:
            xs += [conv(xs[-1], data.edge_index).tanh()]
        x = self.pool(torch.cat(xs[1:], dim=-1), data.batch).unsqueeze(1)
        x = self.maxpool1d(self.conv1d(x).relu())
        return self.mlp(x.view(x.size(0), -1))

    def training_step(self, data, batch_idx):
        return F.binary_cross_entropy_with_logits(self(data).view(-1), (data.y > 0).double())

    def validation_step(self, data, batch_idx):
        self.y_pred.append(self(data).view(-1).cpu())
        self.y_true.append((data.y > 0).cpu())

    def on_validation_epoch_end(self):
        scores, labels = torch.cat(self.y_pred).sigmoid(), torch.cat(self.y_true).long()
        self.log("val_auc", torchmetrics.functional.auroc(scores, labels, "binary"))


class ZincPNA(Example):
    def __init__(self):
        super().__init__()
        deg = torch.cat([degree(part.edge_index[1], part.num_nodes, torch.long) for part in graphs(24)]).bincount()
        kinds = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
        self.conv = gnn.PNAConv(FEATURES, WIDTH, *kinds, deg=deg, edge_dim=EDGE_FEATURES, towers=2)
        self.norm, self.lin = gnn.BatchNorm(WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, data):
        x = F.relu(self.norm(self.conv(data.x, data.edge_index, data.edge_attr)))
        return self.lin(gnn.global_add_pool(x, data.batch))

    def training_step(self, data, batch_idx):
        loss = (self(data).squeeze() - data.y).abs().mean()
        self.log("loss", loss, on_epoch=True, batch_size=data.num_graphs)
        return loss

    def validation_step(self, data, batch_idx):
        self.log("val_mae", (self(data).squeeze() - data.y).abs().mean(), batch_size=data.num_graphs)

    def configure_optimizers(self):
        optimizer = adam(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_mae"}}


class ZincGPS(Example):
    def __init__(self):
        super().__init__()
        self.pe_norm, self.node_emb = nn.BatchNorm1d(FEATURES), nn.Linear(FEATURES, WIDTH)
        local = gnn.GINEConv(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()), edge_dim=EDGE_FEATURES)
        self.conv, self.lin = gnn.GPSConv(WIDTH, local, heads=2), nn.Linear(WIDTH, 1)
        self.mae = torchmetrics.MeanAbsoluteError()

    def forward(self, data):
        x = self.conv(self.node_emb(self.pe_norm(data.x)), data.edge_index, data.batch, edge_attr=data.edge_attr)
        return self.lin(gnn.global_add_pool(x, data.batch)).squeeze(-1)

    def training_step(self, data, batch_idx):
        loss = F.l1_loss(self(data), data.y)
        self.log("loss", loss)
        return loss

    def validation_step(self, data, batch_idx):
        self.mae.update(self(data), data.y)

    def on_validation_epoch_end(self):
        self.log("val_mae", self.mae.compute())
        self.mae.reset()


class QM9(Example):
    def __init__(self):
        super().__init__()
        self.lin0, self.gru = nn.Linear(FEATURES, 4), nn.GRU(4, 4)
        self.conv = gnn.NNConv(4, 4, nn.Sequential(nn.Linear(EDGE_FEATURES, 5), nn.ReLU(), nn.Linear(5, 16)), "mean")
        self.set2set, self.lin1 = gnn.Set2Set(4, processing_steps=2), nn.Linear(8, 1)
        self.std, self.error = 1.5, 0.0

    def forward(self, data):
        edge_index, edge_attr = remove_self_loops(data.edge_index, data.edge_attr)
        out = F.relu(self.lin0(data.x))
        h = out.unsqueeze(0)
        for _ in range(2):
            out, h = self.gru(F.relu(self.conv(out, edge_index, edge_attr)).unsqueeze(0), h)
            out = out.squeeze(0)
        return self.lin1(self.set2set(out, data.batch)).view(-1)

    def training_step(self, data, batch_idx):
        loss = F.mse_loss(self(data), data.y)
        self.log("loss", loss)
        return loss

    def validation_step(self, data, batch_idx):
        self.error += (self(data) * self.std - data.y * self.std).abs().sum().item()


class MultiTask(Example):
    def __init__(self):
        super().__init__()
        self.conv = gnn.GINEConv(gnn.MLP([FEATURES, WIDTH, WIDTH]), train_eps=True, edge_dim=EDGE_FEATURES)
        self.virtual, self.lin = gnn.MLP([WIDTH, WIDTH, WIDTH]), nn.Linear(WIDTH, FEATURES)
        self.criterion = nn.BCEWithLogitsLoss()
        self.y_true, self.y_pred = [], []

    def forward(self, batch):
        h = self.conv(batch.x, batch.edge_index, batch.edge_attr)
        h = h + self.virtual(gnn.global_add_pool(h, batch.batch))[batch.batch]
        return self.lin(gnn.global_mean_pool(h, batch.batch))

    def training_step(self, batch, batch_idx):
        is_labeled = batch.y == batch.y
        loss = self.criterion(self(batch)[is_labeled], batch.y[is_labeled])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        pred = self(batch)
        self.y_true.append(batch.y.view(pred.shape).detach().cpu())
        self.y_pred.append(pred.detach().cpu())

    def on_validation_epoch_end(self):
        y_true, y_pred = torch.cat(self.y_true), torch.cat(self.y_pred)
        is_labeled = y_true == y_true
        self.log("val_loss", self.criterion(y_pred[is_labeled], y_true[is_labeled]))
        self.log("val_rows", float(len(y_true)))
        self.y_true.clear()
        self.y_pred.clear()


class PPI(Example):
    def __init__(self):
        super().__init__()
        self.conv1, self.lin1 = gnn.GATConv(FEATURES, 3, heads=2), nn.Linear(FEATURES, 6)
        self.conv2, self.lin2 = gnn.GATConv(6, CLASSES, heads=2, concat=False), nn.Linear(6, CLASSES)
        self.loss_op = nn.BCEWithLogitsLoss()
        self.f1 = torchmetrics.F1Score("multilabel", num_labels=CLASSES, average="micro")

    def forward(self, x, edge_index):
        x = F.elu(self.conv1(x, edge_index) + self.lin1(x))
        return self.conv2(x, edge_index) + self.lin2(x)

    def training_step(self, data, batch_idx):
        loss = self.loss_op(self(data.x, data.edge_index), data.y)
        self.log("loss", loss, on_epoch=True, batch_size=data.num_nodes)
        return loss

    def validation_step(self, data, batch_idx):
        self.f1((self(data.x, data.edge_index) > 0).long(), data.y.long())
        self.log("val_f1", self.f1)


class Contrastive(Example):
    def __init__(self):
        super().__init__()
        self.encoder, self.project = gnn.GIN(FEATURES, WIDTH, num_layers=2, act="elu"), nn.Linear(WIDTH, WIDTH)

    def embed(self, data, edge_index):
        return F.normalize(self.project(gnn.global_mean_pool(self.encoder(data.x, edge_index), data.batch)), dim=1)

    def loss(self, data):
        # With p=0 it would return early. This p draws and selects, and yet keeps every edge.
        first, _ = dropout_edge(data.edge_index, p=1e-12, training=self.training)
        second = data.edge_index[:, data.edge_attr[:, 0] > -0.5]
        logits = self.embed(data, first) @ self.embed(data, second).t() / 0.5
        labels = torch.arange(logits.size(0), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.t(), labels)) / 2

    def training_step(self, data, batch_idx):
        loss = self.loss(data)
        self.log("loss", loss)
        return loss

    def validation_step(self, data, batch_idx):
        self.log("val_loss", self.loss(data), batch_size=data.num_graphs)


class Superpixels(GraphClassifier):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = gnn.GraphConv(FEATURES, WIDTH), gnn.GraphConv(WIDTH, WIDTH)
        self.lin = nn.Linear(WIDTH, CLASSES)

    def forward(self, data):
        x = F.elu(self.conv1(data.x, data.edge_index))
        data = gnn.max_pool(data.cluster_index, Data(x=x, edge_index=data.edge_index, batch=data.batch))
        x = F.elu(self.conv2(data.x, data.edge_index))
        return F.log_softmax(self.lin(gnn.global_mean_pool(x, data.batch)), dim=1)


class Adversarial(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.encoder = gnn.GCN(FEATURES, WIDTH, num_layers=2, out_channels=FEATURES, norm="batch_norm")
        self.discriminator = gnn.MLP([FEATURES, WIDTH, 1], norm=None)

    def judged(self, z, real):
        logits = self.discriminator(z)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, float(real)))

    def training_step(self, data, batch_idx):
        encoder_optimizer, discriminator_optimizer = self.optimizers()
        z = self.encoder(data.x, data.edge_index)
        for _ in range(2):
            discriminator_optimizer.zero_grad()
            discriminator_loss = self.judged(data.x, real=True) + self.judged(z.detach(), real=False)
            self.manual_backward(discriminator_loss)
            discriminator_optimizer.step()
        encoder_optimizer.zero_grad()
        loss = self.judged(z, real=True) + z.mean(dim=0).square().sum()
        self.manual_backward(loss)
        encoder_optimizer.step()
        self.log_dict({"loss": loss, "discriminator_loss": discriminator_loss})

    def validation_step(self, data, batch_idx):
        self.log("val_loss", self.judged(self.encoder(data.x, data.edge_index), real=True), batch_size=data.num_nodes)

    def configure_optimizers(self):
        return sgd(self.encoder.parameters()), adam(self.discriminator.parameters())


class Case(NamedTuple):
    module: type
    data: Callable[[], L.LightningDataModule]
    static: bool = True


CASES = {
    "gcn": Case(CoraGCN, full_graph),
    "gat": Case(CoraGAT, full_graph),
    "sage": Case(SampledSAGE, neighbourhoods),
    "link_pred": Case(LinkPrediction, partial(links, num_neighbors=[3, 2], batch_size=16)),
    "vgae": Case(Autoencoder, partial(links, loader="full")),
    "infomax": Case(Infomax, full_graph),
    "hetero": Case(Heterogeneous, library),
    "rgcn": Case(Entities, full_graph),
    "gin": Case(MutagGIN, partial(many, graph_class)),
    "topk_pool": Case(TopK, partial(many, graph_class)),
    "diff_pool": Case(DiffPool, partial(many, graph_class)),
    "mincut_pool": Case(MinCut, with_edges),
    "mem_pool": Case(Memory, partial(many, graph_class)),
    "sort_pool": Case(SortPooling, partial(many, graph_class)),
    "pna": Case(ZincPNA, partial(many, graph_value)),
    "gps": Case(ZincGPS, partial(many, graph_value)),
    "nn_conv": Case(QM9, partial(many, graph_value)),
    "multi_task": Case(MultiTask, partial(many, graph_tasks)),
    "ppi": Case(PPI, partial(many, node_labels)),
    "contrastive": Case(Contrastive, partial(many, graph_class)),
    "max_pool": Case(Superpixels, partial(many, clustered)),
    "adversarial": Case(Adversarial, partial(many, graph_class), static=False),
}


# The stock run


def stock_graphs(dataset, batch):
    """Collated by PyG from the dataset's own graphs."""
    by_number = {part.number: part for part in dataset}
    return Batch.from_data_list([by_number[number] for number in batch.number[batch.graph_mask].tolist()])


def stock_sample(whole, batch):
    """Read from the large graph by the batch's ids, with the fields that PyG's loaders add."""
    sample = type(whole)()

    def stores(kinds):
        return [(whole[kind], batch[kind], sample[kind]) for kind in kinds]

    is_typed = isinstance(whole, HeteroData)
    for source, padded, store in stores(whole.node_types) if is_typed else [(whole, batch, sample)]:
        store.n_id = padded.n_id[padded.node_mask]
        store.update({key: source[key][store.n_id] for key in source.keys() if source.is_node_attr(key)})  # noqa: SIM118
        if "seed_mask" in padded:
            store.batch_size = int(padded.seed_mask.sum())
    for source, padded, store in stores(whole.edge_types) if is_typed else [(whole, batch, sample)]:
        store.e_id, store.edge_index = padded.e_id[padded.edge_mask], padded.edge_index[:, padded.edge_mask]
        if "edge_type" in source:
            store.edge_type = source.edge_type[store.e_id]
        if "link_mask" in padded:
            store.edge_label_index = padded.edge_label_index[:, padded.link_mask]
            store.edge_label = padded.edge_label[padded.link_mask]
    return sample


class StockLoader:
    batch_sampler = None  # Lightning reads it beside the sampler.

    def __init__(self, loader, convert):
        # Lightning tells the sampler the epoch, on which the order depends.
        self.loader, self.convert, self.sampler = loader, convert, loader.sampler

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from map(self.convert, self.loader)


class Unpadded(L.LightningDataModule):
    """The samples of a padded datamodule, in its order, as stock batches that have no masks."""

    def __init__(self, padded):
        super().__init__()
        self.padded = padded
        padded.setup()

    def loader(self, loader, split):
        if isinstance(self.padded, padlight.PaddedDataModule):
            return StockLoader(loader, partial(stock_graphs, getattr(self.padded, f"{split}_dataset")))
        return StockLoader(loader, partial(stock_sample, self.padded.data))

    def train_dataloader(self):
        return self.loader(self.padded.train_dataloader(), "train")

    def val_dataloader(self):
        return self.loader(self.padded.val_dataloader(), "val")

    def predict_dataloader(self):
        return self.loader(self.padded.predict_dataloader(), "pred")


class History(L.pytorch.loggers.Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        pass


class Run(NamedTuple):
    module: L.LightningModule
    trainer: L.Trainer
    logs: list

    def logged(self, name):
        return [row[name] for row in self.logs if name in row]


def with_mixin(stock):
    return type(stock.__name__, (padlight.MaskedStepMixin, stock), {})


def build(module_class):
    torch.manual_seed(0)
    return module_class().double()


def fit(module_class, data, runtime="eager", **options):
    module, history = build(module_class), History()
    run = trainer(runtime, logger=history, log_every_n_steps=1, **options)
    run.fit(module, datamodule=data)
    return Run(module, run, history.rows)


def assert_alike(found, expected):
    """Weights, buffers, every logged value, and the attributes that the stock module keeps for itself."""
    close(found.module.state_dict(), expected.module.state_dict())
    close(found.logs, expected.logs)
    own = [name for name in vars(expected.module).keys() - vars(L.LightningModule()).keys() if name[0] != "_"]
    close(*({name: getattr(run.module, name) for name in own} for run in (found, expected)))


def assert_trains_as_stock(stock, make_data, runtime, **options):
    """Returns the run of ``stock`` with the mixin added. Each run gets a datamodule of its own."""
    expected = fit(stock, Unpadded(make_data()), **options)
    found = fit(with_mixin(stock), make_data(), runtime, **options)
    assert_alike(found, expected)
    return found
