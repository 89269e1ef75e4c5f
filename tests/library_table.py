"""Installed libraries as their users set them up: a Lightning package, a module, and loaders for training and validation.

Each function takes the number of molecules, the batch size and the model's width.
"""

import sys

import lightning as L
import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader

CUTOFF = 3.0
ELEMENTS = [1, 6, 8]


def molecules(count):
    """Chains of 4 to 18 atoms, with random energies and forces."""
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator

    rng, found = np.random.default_rng(0), []
    for size in rng.integers(4, 19, count):
        steps = rng.normal(size=(size, 3)) + np.array([1.5, 0, 0])
        atoms = Atoms(rng.choice(ELEMENTS, size), (1.4 * steps / np.linalg.norm(steps, axis=1)[:, None]).cumsum(0))
        atoms.calc = SinglePointCalculator(atoms, energy=rng.normal(), forces=rng.normal(size=(size, 3)))
        found.append(atoms)
    return found


def graphs_of(structures):
    def graph(atoms):
        pos = torch.tensor(atoms.positions, dtype=torch.get_default_dtype())
        x = F.one_hot(torch.tensor([ELEMENTS.index(z) for z in atoms.numbers]), 3).to(pos.dtype)
        is_near = (torch.cdist(pos, pos) < CUTOFF).fill_diagonal_(False)
        labels = {"y": pos.new_tensor([atoms.get_potential_energy()]), "forces": pos.new_tensor(atoms.get_forces())}
        return Data(x=x, pos=pos, edge_index=is_near.nonzero().t(), **labels)

    return list(map(graph, structures))


def split(loader, items, **options):
    cut = len(items) // 5
    return loader(items[cut:], shuffle=True, **options), loader(items[:cut], shuffle=False, **options)


class Fitting(L.LightningModule):
    """For a library that has a model, but no LightningModule."""

    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        with torch.enable_grad():
            self.log("val_loss", self.loss(self.model, batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, eps=1e-4)


def graphgym(count, batch_size, width):
    from torch_geometric.graphgym.config import cfg, set_cfg
    from torch_geometric.graphgym.model_builder import create_model

    set_cfg(cfg)
    cfg.dataset.task, cfg.dataset.task_type, cfg.model.loss_fun = "graph", "regression", "mse"
    cfg.gnn.head, cfg.gnn.layers_post_mp, cfg.gnn.dim_inner = "graph", 2, width
    return L, create_model(False, 3, 1), split(GraphLoader, graphs_of(molecules(count)), batch_size=batch_size)


def chemprop(count, batch_size, width):
    from chemprop import data, models, nn

    rng = np.random.default_rng(0)
    parts = ["C", "CC", "N", "O", "C(=O)", "c1ccccc1", "C(C)C", "C1CCNCC1", "C(F)", "S"]
    smiles = ["C" + "".join(rng.choice(parts, size)) for size in rng.integers(2, 14, count)]
    points = [data.MoleculeDatapoint.from_smi(each, rng.normal(size=1)) for each in smiles]

    def loader(points, **options):
        dataset = data.MoleculeDataset(points)
        dataset.cache = True
        return data.build_dataloader(dataset, **options)

    head = nn.RegressionFFN(input_dim=width, hidden_dim=width)
    module = models.MPNN(nn.BondMessagePassing(d_h=width), nn.NormAggregation(), head, batch_norm=True)
    return L, module, split(loader, points, batch_size=batch_size)


def schnetpack(count, batch_size, width):
    vars(sys.modules["torch.utils.data.dataloader"]).setdefault("T_co", object)  # Its last release for Python 3.11.
    import schnetpack as spk
    import torchmetrics

    def sample(index, atoms):
        dtype, neighbours = torch.get_default_dtype(), spk.transform.TorchNeighborList(CUTOFF)
        labels = {"energy": [atoms.get_potential_energy()], "forces": atoms.get_forces()}
        floats = {"_positions": atoms.positions, "_cell": atoms.cell.array[None], **labels}
        fields = {"_idx": [index], "_n_atoms": [len(atoms)], "_atomic_numbers": atoms.numbers, "_pbc": atoms.pbc}
        tensors = {name: torch.tensor(value) for name, value in fields.items()}
        return neighbours({**tensors, **{name: torch.tensor(value, dtype=dtype) for name, value in floats.items()}})

    basis = spk.nn.BesselRBF(20, CUTOFF)
    painn = spk.representation.PaiNN(width, 3, basis, spk.nn.CosineCutoff(CUTOFF))
    heads = [spk.atomistic.Atomwise(width, output_key="energy"), spk.atomistic.Forces()]
    model = spk.model.NeuralNetworkPotential(painn, [spk.atomistic.PairwiseDistances()], heads)
    outputs = [
        spk.task.ModelOutput(name, torch.nn.MSELoss(), 0.5, {"mae": torchmetrics.MeanAbsoluteError()})
        for name in ("energy", "forces")
    ]
    task = spk.task.AtomisticTask(model, outputs, optimizer_args={"lr": 1e-3, "eps": 1e-4})
    samples = [sample(*each) for each in enumerate(molecules(count))]
    return pl, task, split(spk.data.AtomsLoader, samples, batch_size=batch_size)


def nequip(count, batch_size, width):
    from nequip.data import AtomicDataDict, from_ase, transforms
    from nequip.train import NequIPLightningModule
    from nequip.utils.global_state import set_global_state

    dtype, names = str(torch.get_default_dtype())[6:], ["H", "C", "O"]
    set_global_state()
    shape = {"num_layers": 2, "l_max": 1, "num_features": width, "radial_mlp_width": width, "avg_num_neighbors": 4.0}
    common = {"seed": 0, "model_dtype": dtype, "type_names": names, "r_max": CUTOFF}
    module = NequIPLightningModule(
        {"_target_": "nequip.model.NequIPGNNModel", **common, **shape},
        {"train": 1, "val": 1, "test": 0, "predict": 0},
        {"_target_": "torch.optim.Adam", "lr": 1e-3, "eps": 1e-4},
        loss={"_target_": "nequip.train.EnergyForceLoss"},
        val_metrics={"_target_": "nequip.train.EnergyForceMetrics"},
    )
    types = transforms.ChemicalSpeciesToAtomTypeMapper(names, dict(zip(names, names)))
    frames = [transforms.NeighborListTransform(CUTOFF)(types(from_ase(atoms))) for atoms in molecules(count)]
    return L, module, split(DataLoader, frames, batch_size=batch_size, collate_fn=AtomicDataDict.batched_from_list)


def mace(count, batch_size, width):
    from mace import data, modules, tools

    def graph(atoms):
        labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
        config = data.Configuration(atoms.numbers, atoms.positions, labels, dict.fromkeys(labels, 1.0))
        return data.AtomicData.from_config(config, tools.AtomicNumberTable(ELEMENTS), CUTOFF)

    o3 = sys.modules["e3nn.o3"]  # The release that MACE pins can be imported only after MACE.
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    irreps = o3.Irreps(f"{width}x0e + {width}x1o"), o3.Irreps("8x0e")
    model = modules.MACE(CUTOFF, 8, 5, 2, block, block, 2, 3, *irreps, np.zeros(3), 4.0, ELEMENTS, 2, F.silu)
    error = modules.WeightedEnergyForcesLoss()
    module = Fitting(model, lambda model, batch: error(batch, model(batch.to_dict(), training=True)))
    loader = tools.torch_geometric.dataloader.DataLoader
    return L, module, split(loader, list(map(graph, molecules(count))), batch_size=batch_size)


def e3nn(count, batch_size, width):
    from e3nn.nn.models.v2106.gate_points_networks import SimpleNetwork

    def loss(model, batch):
        pos = batch.pos.clone().requires_grad_()
        energy = model({"pos": pos, "x": batch.x, "batch": batch.batch})[:, 0]
        (slope,) = torch.autograd.grad(energy.sum(), pos, create_graph=True)
        return F.mse_loss(energy, batch.y) + F.mse_loss(-slope, batch.forces)

    model = SimpleNetwork("3x0e", "0e", CUTOFF, 4.0, 10.0, mul=width, layers=1, lmax=1)
    return L, Fitting(model, loss), split(GraphLoader, graphs_of(molecules(count)), batch_size=batch_size)


def egnn_pytorch(count, batch_size, width):
    from egnn_pytorch import EGNN_Network
    from torch.nn.utils.rnn import pad_sequence

    def collate(graphs):
        columns = ([g.x.argmax(1), g.pos, torch.ones(g.num_nodes, dtype=torch.bool), g.y] for g in graphs)
        return [pad_sequence(list(column), batch_first=True) for column in zip(*columns)]

    def loss(model, batch):
        atoms, pos, mask, y = batch
        features, moved = model(atoms, pos, mask=mask)
        return F.mse_loss((features * mask[..., None]).mean((1, 2)), y[:, 0]) + (moved - pos).square().mean()

    model = EGNN_Network(num_tokens=3, dim=width, depth=2, num_nearest_neighbors=3, norm_coors=True)
    loaders = split(DataLoader, graphs_of(molecules(count)), batch_size=batch_size, collate_fn=collate)
    return L, Fitting(model, loss), loaders


LIBRARIES = {each.__name__: each for each in (graphgym, chemprop, schnetpack, nequip, mace, e3nn, egnn_pytorch)}
