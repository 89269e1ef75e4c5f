"""The benchmark's data and models, each as a stock LightningModule and as a padded one."""

from pathlib import Path

import lightning as L
import torch
import torchmetrics
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GINEConv, GraphSAGE, SchNet, global_add_pool
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock

import padlight

WIDTH, DEPTH, CLASSES = 128, 4, 8


def featurise():
    """RDKit's NCI sample, labelled by polar surface area. Positions are its drawings, with a random depth."""
    import rdkit
    from rdkit import Chem, RDLogger
    from rdkit.Chem import rdDepictor
    from torch_geometric.utils import from_rdmol

    RDLogger.DisableLog("rdApp.*")
    table = Path(rdkit.__file__).parent / "Data" / "NCI" / "first_5k.tpsa.csv"
    records, generator = [], torch.Generator().manual_seed(0)
    for smiles, area in (line.split(",") for line in table.read_text().splitlines() if line and line[0] != "#"):
        molecule = Chem.MolFromSmiles(smiles)
        if molecule is not None:
            rdDepictor.Compute2DCoords(molecule)
            graph, pos = from_rdmol(molecule), torch.tensor(molecule.GetConformer().GetPositions()).float()
            pos[:, 2] = torch.rand(len(pos), generator=generator)
            features = {"x": graph.x.float(), "edge_attr": graph.edge_attr.float(), "pos": pos}
            records.append({**features, "edge_index": graph.edge_index, "y": torch.tensor([[float(area) / 50]])})
    return [records[index] for index in torch.randperm(len(records), generator=generator)]


def save_molecules(path):
    """RDKit is needed only if the file is not there yet."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(featurise(), path)


def molecules(path, model):
    fields = ("x", "edge_index", "y", *MODELS[model].fields)
    return [Data(**{key: record[key] for key in fields}) for record in torch.load(path, weights_only=True)]


def large_graph(nodes=100_000, degree=10, seeds=5000):
    """Degrees follow a power law. Most edges stay within a class, which the features show faintly."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(nodes) % CLASSES
    target = torch.randint(nodes, (nodes * degree,), generator=generator)
    source = (torch.rand(len(target), generator=generator) ** 3 * (nodes - CLASSES)).long()
    within = torch.rand(len(target), generator=generator) < 0.7
    source = torch.where(within, source - source % CLASSES + y[target], source)
    x = torch.randn(nodes, 64, generator=generator)
    x[torch.arange(nodes), y] += 1
    return Data(x=x, y=y, edge_index=torch.stack([source, target])), torch.randperm(nodes, generator=generator)[:seeds]


class GINE(nn.Module):
    fields = ("edge_attr",)

    def __init__(self):
        super().__init__()
        self.atoms, self.bonds, self.head = nn.Linear(9, WIDTH), nn.Linear(3, WIDTH), nn.Linear(WIDTH, 1)
        self.convs = nn.ModuleList(
            GINEConv(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))) for _ in range(DEPTH)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(DEPTH))

    def forward(self, x, edge_index, batch, num_graphs, edge_attr):
        h, bonds = self.atoms(x), self.bonds(edge_attr)
        for conv, norm in zip(self.convs, self.norms):
            h = norm(conv(h, edge_index, bonds)).relu()
        # The size is given so that torch.compile can take the whole model as one graph.
        return self.head(global_add_pool(h, batch, num_graphs))


class GAT(nn.Module):
    fields = ()

    def __init__(self, width=WIDTH, depth=DEPTH):
        super().__init__()
        self.atoms, self.head = nn.Linear(9, width), nn.Linear(width, 1)
        self.convs = nn.ModuleList(GATConv(width, width // 4, heads=4) for _ in range(depth))

    def forward(self, x, edge_index, batch, num_graphs):
        h = self.atoms(x)
        for conv in self.convs:
            h = h + conv(h, edge_index).relu()
        return self.head(global_add_pool(h, batch, num_graphs) / 16)


class SmallGAT(GAT):
    def __init__(self):
        super().__init__(width=32, depth=3)


class Distances(nn.Module):
    """SchNet's interaction blocks, along the bonds."""

    fields = ("pos",)

    def __init__(self):
        super().__init__()
        self.atoms, self.basis, self.head = nn.Linear(9, WIDTH), GaussianSmearing(0, 5, 32), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(InteractionBlock(WIDTH, 32, WIDTH, 5.0) for _ in range(DEPTH))

    def forward(self, x, edge_index, batch, num_graphs, pos):
        lengths = (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=1)
        h, basis = self.atoms(x), self.basis(lengths)
        for block in self.blocks:
            h = h + block(h, edge_index, lengths, basis)
        return self.head(global_add_pool(h, batch, num_graphs) / 16)


class Searching(nn.Module):
    """PyG's SchNet, which finds its edges in each step. Without pyg-lib, the stock settings use padlight's search."""

    fields = ("pos",)

    def __init__(self):
        super().__init__()
        self.schnet = SchNet(WIDTH, WIDTH, DEPTH, num_gaussians=32, cutoff=4.0, max_num_neighbors=16)

    def forward(self, x, edge_index, batch, num_graphs, pos):
        return self.schnet(x[:, 0].long(), pos, batch) / 16


MODELS = {"gine": GINE, "gat": GAT, "small-gat": SmallGAT, "3d": Distances, "schnet": Searching}


class Regressor(L.LightningModule):
    def __init__(self, model, compiled=False):
        super().__init__()
        self.net, self.fields = MODELS[model](), MODELS[model].fields
        if compiled:
            self.net = torch.compile(self.net, dynamic=True)

    def forward(self, batch):
        return self.net(batch.x, batch.edge_index, batch.batch, batch.num_graphs, *(batch[key] for key in self.fields))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


class Stock(Regressor):
    def __init__(self, model, compiled):
        super().__init__(model, compiled)
        self.errors = nn.ModuleDict({f"{stage}_score": torchmetrics.MeanAbsoluteError() for stage in ("train", "val")})

    def scored(self, stage, batch):
        output = self(batch)
        loss = nn.functional.mse_loss(output, batch.y)
        self.errors[f"{stage}_score"].update(output.detach(), batch.y)
        self.log(f"{stage}_loss", loss, on_step=False, on_epoch=True, batch_size=batch.num_graphs)
        return loss

    def finish(self, name):
        self.log(name, self.errors[name].compute())
        self.errors[name].reset()

    def training_step(self, batch):
        return self.scored("train", batch)

    def validation_step(self, batch):
        return self.scored("val", batch)

    def on_train_epoch_end(self):
        self.finish("train_score")

    def on_validation_epoch_end(self):
        self.finish("val_score")


class Padded(padlight.MaskedStepMixin, Regressor):
    def configure_targets(self):
        return padlight.Target("y", "graph", nn.MSELoss(), metrics={"score": torchmetrics.MeanAbsoluteError()})


class Sampled(padlight.MaskedStepMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = GraphSAGE(64, WIDTH, 2, CLASSES)

    def forward(self, batch):
        return self.net(batch.x, batch.edge_index)

    def configure_targets(self):
        accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        return padlight.Target("y", "node", nn.CrossEntropyLoss(), metrics={"score": accuracy})

    configure_optimizers = Regressor.configure_optimizers
