"""Models for the graphs of PyG's ``from_smiles``."""

from typing import Any, Dict

import torch
from torch import Tensor, nn
from torch_geometric.nn import GINEConv
from torch_geometric.utils.smiles import e_map, x_map

_TYPICAL_ATOMS = 25


class GatedMoleculeGNN(nn.Module):
    """Embeds the atoms and bonds of PyG's ``from_smiles``, and applies residual gated layers with ``BatchNorm``.

    Each message is weighted by a gate from both atoms and their bond, as in PyG's ``ResGatedGraphConv``, but all
    products are made on the atoms, which are fewer than the edges. It returns a row for each atom, scaled so that their
    sum over a typical molecule is of the order of 1.

    Args:
        hidden_channels: The width of the embeddings, the layers and the result.
        num_layers: The number of layers.
        dropout: The share of each layer's result that is dropped in training.

    Examples:
        >>> import padlight, torch
        >>> atoms, bonds = torch.zeros(2, 9, dtype=torch.long), torch.zeros(2, 3, dtype=torch.long)
        >>> padlight.GatedMoleculeGNN(16)(atoms, torch.tensor([[0, 1], [1, 0]]), bonds).shape
        torch.Size([2, 16])
    """

    def __init__(self, hidden_channels: int = 64, num_layers: int = 8, dropout: float = 0.2) -> None:
        super().__init__()
        width = self.out_channels = hidden_channels
        self.atoms = _Embeddings(x_map, width)
        self.bonds = _Embeddings(e_map, width)
        self.lins = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(num_layers))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        x, bonds, source, target = self.atoms(x), self.bonds(edge_attr), edge_index[0], edge_index[1]
        for lin, norm in zip(self.lins, self.norms):
            query, key, value, root = lin(x).chunk(4, 1)
            gate = (query.index_select(0, source) + key.index_select(0, target) + bonds).sigmoid()
            x = norm(x + self.dropout(root.index_add(0, target, gate * value.index_select(0, source)).relu()))
        return x / _TYPICAL_ATOMS


class MoleculeGNN(nn.Module):
    """Embeds the atoms and bonds of PyG's ``from_smiles``, and applies residual ``GINEConv`` layers.

    It returns a row for each atom, scaled so that their sum over a typical molecule is of the order of 1.

    Args:
        hidden_channels: The width of the embeddings, the layers and the result.
        num_layers: The number of layers.
        dropout: The share of each layer's result that is dropped in training.

    Examples:
        >>> import padlight, torch
        >>> atoms, bonds = torch.zeros(2, 9, dtype=torch.long), torch.zeros(2, 3, dtype=torch.long)
        >>> padlight.MoleculeGNN(16)(atoms, torch.tensor([[0, 1], [1, 0]]), bonds).shape
        torch.Size([2, 16])
    """

    def __init__(self, hidden_channels: int = 128, num_layers: int = 3, dropout: float = 0.0) -> None:
        super().__init__()
        width = self.out_channels = hidden_channels
        self.atoms = _Embeddings(x_map, width)
        self.bonds = _Embeddings(e_map, width)
        self.convs = nn.ModuleList(
            GINEConv(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.Dropout(dropout)))
            for _ in range(num_layers)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(num_layers))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        x, bonds = self.atoms(x), self.bonds(edge_attr)
        for conv, norm in zip(self.convs, self.norms):
            x = norm(x + conv(x, edge_index, bonds))
        return x / _TYPICAL_ATOMS


class _Embeddings(nn.Module):
    """The sum of an embedding for each column."""

    offsets: Tensor

    def __init__(self, choices: Dict[str, Any], width: int) -> None:
        super().__init__()
        sizes = torch.tensor([len(values) for values in choices.values()])
        self.register_buffer("offsets", sizes.cumsum(0) - sizes)
        self.table = nn.Embedding(int(sizes.sum()), width)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, columns: Tensor) -> Tensor:
        return self.table(columns + self.offsets).sum(1)
