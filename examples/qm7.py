"""Predict the atomization energies of QM7 molecules with PyG's own SchNet, which finds its edges in the step.

    python examples/qm7.py path/to/qm7.npz

In the file, molecule ``i`` owns rows ``ptr[i]:ptr[i + 1]`` of ``z`` (atomic numbers) and ``pos`` (ångström), and
entry ``i`` of ``energy_pbe0`` (kcal/mol).

QM7 is by Blum and Reymond (2009) and Rupp et al. (2012). This edition of 7,101 molecules, with PBE0/def2-TZVP energies,
is from A. S. Christensen's QML tutorial (MIT licence).
"""

import argparse
from typing import Any, List, Optional, Sequence, Tuple

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import SchNet, global_add_pool

import padlight

CUTOFF = 4.0  # ångström
ELEMENTS = 17  # Atomic numbers go up to sulfur's.


def read_molecules(path: str) -> List[Data]:
    """The molecules have no edges."""
    with np.load(path) as file:
        ptr, z, pos, energy = (torch.from_numpy(file[key]) for key in ("ptr", "z", "pos", "energy_pbe0"))
    sizes = ptr.diff().tolist()
    parts = zip(z.long().split(sizes), pos.float().split(sizes), energy.float())
    return [Data(z=numbers, pos=places, y=label.view(1, 1)) for numbers, places, label in parts]


def counts_and_energies(molecules: Sequence[Data]) -> Tuple[Tensor, Tensor]:
    counts = torch.stack([molecule.z.bincount(minlength=ELEMENTS) for molecule in molecules])
    return counts.double(), torch.cat([molecule.y for molecule in molecules]).double()


class Energy(padlight.MaskedStepMixin, L.LightningModule):
    """A sum over atoms: the energy of the element, plus SchNet's correction of about ``scale`` for the surroundings."""

    def __init__(self, per_element: Tensor, scale: float) -> None:
        super().__init__()
        self.register_buffer("per_element", per_element)
        self.schnet = SchNet(48, 48, num_interactions=2, num_gaussians=25, cutoff=CUTOFF, mean=0.0, std=scale)

    def forward(self, batch: Batch) -> Tensor:
        return global_add_pool(self.per_element[batch.z], batch.batch) + self.schnet(batch.z, batch.pos, batch.batch)

    def configure_targets(self) -> padlight.Target:
        return padlight.Target("y", "graph", nn.L1Loss(), metrics={"mae": torchmetrics.MeanAbsoluteError()})

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=3e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def main(argv: Optional[Sequence[str]] = None) -> None:
    parser = argparse.ArgumentParser(description="Train SchNet on QM7.")
    parser.add_argument("path", help="qm7.npz, with the arrays ptr, z, pos and energy_pbe0")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the split, the weights and the shuffle")
    parser.add_argument("--accelerator", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--eager", action="store_true", help="run the step as it is, without a trace")
    parser.add_argument("--compile", action="store_true", help="compile the traced step")
    options = parser.parse_args(argv)

    L.seed_everything(options.seed)
    train, val, test = torch.utils.data.random_split(read_molecules(options.path), [0.8, 0.1, 0.1])

    # The baseline, a least-squares fit to atom counts, is also the model's starting point.
    counts, energies = counts_and_energies(train)
    per_element = torch.linalg.pinv(counts) @ energies
    scale = float((counts @ per_element - energies).std() / counts.sum(1).mean().sqrt())
    counts, energies = counts_and_energies(test)
    baseline = float((counts @ per_element - energies).abs().mean())

    model, data = Energy(per_element.float(), scale), padlight.PaddedDataModule(train, val, test, batch_size=32)
    trainer = L.Trainer(
        accelerator=options.accelerator,
        devices=1,
        strategy="auto" if options.eager else padlight.StaticStrategy(compile=options.compile),
        max_epochs=options.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, data)
    (scores,) = trainer.test(model, data, verbose=False)
    print(f"Test MAE on {len(test)} molecules, in kcal/mol")
    print(f"  fit to atom counts: {baseline:.2f}")
    print(f"  SchNet:             {scores['test_mae']:.2f}")


if __name__ == "__main__":
    main()
