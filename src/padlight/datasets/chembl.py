"""A small real dataset that needs no download."""

import csv
from pathlib import Path
from typing import Any, Callable, Optional

import torch
from torch_geometric.data import Data, InMemoryDataset

_ELEMENTS = ("C", "N", "O", "S", "F", "Cl", "Br", "I")
_BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")


class ChEMBLActivity(InMemoryDataset):
    """1,017 molecules with their measured activity in ChEMBL assay CHEMBL2321810, read from RDKit's own files.

    The data is from ChEMBL (EMBL-EBI), and ships with RDKit's Free-Wilson example. A graph has 20
    features for each atom (``x``), the bond type as ``edge_attr``, the activity on a log scale (``y``, shape
    ``[1, 1]``) and its ``smiles``.

    Args:
        transform: Applied to each graph when it is read.
    """

    def __init__(self, transform: Optional[Callable] = None) -> None:
        super().__init__(None, transform)
        try:
            import rdkit.Chem
        except ImportError as error:
            raise ImportError("ChEMBLActivity needs RDKit. Install padlight with its 'demo' extra.") from error
        folder = Path(rdkit.__file__).parent / "Contrib" / "FreeWilson" / "data"
        with open(folder / "CHEMBL2321810_act.csv", newline="", encoding="utf-8") as file:
            activity = {row["Name"]: float(row["Act"]) for row in csv.DictReader(file)}
        lines = (folder / "CHEMBL2321810.smi").read_text(encoding="utf-8").splitlines()
        graphs = [_graph(rdkit.Chem.MolFromSmiles(s), s, activity[name]) for s, name in map(str.split, lines)]
        self.data, self.slices = self.collate(graphs)


def _graph(molecule: Any, smiles: str, activity: float) -> Data:
    atoms = [
        [atom.GetSymbol() == element for element in _ELEMENTS]
        + [atom.GetDegree() == degree for degree in range(1, 5)]
        + [atom.GetTotalNumHs() == hydrogens for hydrogens in range(4)]
        + [atom.GetIsAromatic(), atom.IsInRing(), atom.IsInRingSize(5), atom.GetFormalCharge()]
        for atom in molecule.GetAtoms()
    ]
    bonds = molecule.GetBonds()
    ends = torch.tensor([[bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()] for bond in bonds]).t()
    kinds = torch.tensor([[bond.GetBondType().name == kind for kind in _BONDS] for bond in bonds])
    return Data(
        x=torch.tensor(atoms, dtype=torch.float32),
        edge_index=torch.cat([ends, ends.flip(0)], 1),
        edge_attr=kinds.repeat(2, 1).float(),
        y=torch.tensor([[activity]]),
        smiles=smiles,
    )
