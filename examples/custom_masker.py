"""A ``Masker`` of your own, which also puts graph-level values on a compressed scale.

    python examples/custom_masker.py

Outputs and labels pass through the masker before the loss, but not before the metrics. So here large values weigh less
in training, while the reported error keeps the labels' unit. The molecules are from ChEMBL, and ship with RDKit, the
``demo`` extra.
"""

from typing import Any, Optional, Sequence

import lightning as L
import torchmetrics
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import padlight
from padlight.datasets import ChEMBLActivity


class CompressingMasker(padlight.PaddingMasker):
    """Inherits the node and edge methods. A direct subclass of ``padlight.Masker`` would define all three."""

    def graph_masker(self, entries: Any, mask: Optional[Tensor] = None) -> Any:
        # As asinh(0) is 0, the rows that `mask` leaves out stay zero.
        masked = super().graph_masker(entries, mask)
        return masked.asinh() if isinstance(masked, Tensor) else tuple(entry.asinh() for entry in masked)


def main(graphs: Sequence[Data], epochs: int = 10) -> L.Trainer:
    target = padlight.Target("y", "graph", nn.MSELoss(), metrics={"mae": torchmetrics.MeanAbsoluteError()})
    task = padlight.GraphTask(GCN(graphs[0].num_features, 64, 2, out_channels=1), target, pool="mean")
    data = padlight.PaddedDataModule(dataset=graphs, masker=CompressingMasker())
    trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, logger=False, enable_checkpointing=False)
    trainer.fit(task, data)
    trainer.test(task, data)
    return trainer


if __name__ == "__main__":
    L.seed_everything(0)
    main(ChEMBLActivity())
