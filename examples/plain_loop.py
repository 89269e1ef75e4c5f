"""Train without Lightning, with ``create_dataloader``, ``padded`` and the maskers.

    python examples/plain_loop.py

The molecules are from ChEMBL, and ship with RDKit, the ``demo`` extra.
"""

from typing import Sequence

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN, global_mean_pool

import padlight
from padlight.datasets import ChEMBLActivity


class Regressor(nn.Module):
    def __init__(self, features: int, width: int = 64) -> None:
        super().__init__()
        self.gnn, self.head = GCN(features, width, 2, norm="batch_norm"), nn.Linear(width, 1)

    def forward(self, batch: Batch) -> Tensor:
        return self.head(global_mean_pool(self.gnn(batch.x, batch.edge_index), batch.batch))


def train(model: nn.Module, graphs: Sequence[Data], epochs: int = 10, batch_size: int = 32) -> None:
    # The loop below is eager, and so exact. This shows whether a traced step would be too.
    report = padlight.check(model, graphs)
    if report.verdict != "exact":
        raise SystemExit(str(report))

    loader = padlight.create_dataloader(graphs, batch_size=batch_size, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            with padlight.padded(model, batch):  # Cuts the batch to its real rows, in place.
                output, labels = loader.masker.graph_masker((model(batch), batch.y))
            squares = (output - labels).square().sum()
            optimizer.zero_grad()
            (squares / batch.graph_mask.sum()).backward()
            optimizer.step()
            total += squares.item()
        print(f"Epoch {epoch}: mean squared error {total / len(graphs):.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    molecules = ChEMBLActivity()
    train(Regressor(molecules.num_features), molecules)
