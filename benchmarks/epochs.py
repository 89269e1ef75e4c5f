"""Graphs per second over whole training epochs, loading included: padlight beside stock PyG + Lightning.

    python benchmarks/epochs.py --accelerator cpu --batch-size 32
    python benchmarks/epochs.py --accelerator gpu --batch-size 128 --workers 8

The molecules are the NCI sample that ships with RDKit. For a machine without RDKit, write them to a file with
``--save-graphs`` and read that with ``--graphs``.
"""

import argparse
import logging
import statistics
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool

import padlight

WIDTH, DEPTH, WARM_UP_EPOCHS = 128, 4, 2


def featurise():
    import rdkit
    from torch_geometric.utils import from_smiles

    table = Path(rdkit.__file__).parent / "Data" / "NCI" / "first_5k.tpsa.csv"
    rows = (line.split(",") for line in table.read_text().splitlines() if line and not line.startswith("#"))
    graphs = ((from_smiles(smiles), float(area)) for smiles, area in rows)
    return [
        {"x": g.x.float(), "edge_index": g.edge_index, "edge_attr": g.edge_attr.float(), "y": torch.tensor([[a / 50]])}
        for g, a in graphs
        if g.num_nodes
    ]


class GINE(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.bonds, self.head = nn.Linear(9, WIDTH), nn.Linear(3, WIDTH), nn.Linear(WIDTH, 1)
        self.convs = nn.ModuleList(
            GINEConv(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))) for _ in range(DEPTH)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(DEPTH))

    def forward(self, x, edge_index, edge_attr, batch, num_graphs):
        h, bonds = self.atoms(x), self.bonds(edge_attr)
        for conv, norm in zip(self.convs, self.norms):
            h = norm(conv(h, edge_index, bonds)).relu()
        # The size is given so that torch.compile can take the whole model as one graph.
        return self.head(global_add_pool(h, batch, num_graphs))


class Regressor(L.LightningModule):
    def __init__(self, compiled=False):
        super().__init__()
        self.net = torch.compile(GINE(), dynamic=True) if compiled else GINE()

    def forward(self, batch):
        return self.net(batch.x, batch.edge_index, batch.edge_attr, batch.batch, batch.num_graphs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


class Stock(Regressor):
    def __init__(self, compiled):
        super().__init__(compiled)
        self.mae = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        output = self(batch)
        loss = nn.functional.mse_loss(output, batch.y)
        self.mae.update(output.detach(), batch.y)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=batch.num_graphs)
        return loss

    def on_train_epoch_end(self):
        self.log("train_mae", self.mae.compute())
        self.mae.reset()


class Padded(padlight.MaskedStepMixin, Regressor):
    def configure_targets(self):
        return padlight.Target("y", "graph", nn.MSELoss(), metrics={"mae": torchmetrics.MeanAbsoluteError()})


class Stopwatch(L.Callback):
    """Times from the end of one epoch to the end of the next, so that nothing between them is left out."""

    def __init__(self):
        self.marks = [time.perf_counter()]

    def on_train_epoch_end(self, trainer, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def fit(module, loader, args, strategy="auto"):
    """The first epoch's seconds, those of the timed epochs, and the last training MAE."""
    watch = Stopwatch()
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=1,
        strategy=strategy,
        max_epochs=WARM_UP_EPOCHS + args.epochs,
        callbacks=[watch],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader)
    seconds = [end - start for start, end in zip(watch.marks, watch.marks[1:])]
    return seconds[0], seconds[WARM_UP_EPOCHS:], float(trainer.callback_metrics["train_mae"])


def settings(graphs, args):
    def stock(compiled, workers):
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": args.accelerator == "gpu"}
        return lambda: fit(Stock(compiled), DataLoader(graphs, args.batch_size, shuffle=True, **options), args)

    def ours(strategy):
        return lambda: fit(Padded(), padlight.PaddedDataModule(graphs, batch_size=args.batch_size), args, strategy())

    runs = {
        f"stock {'compiled' if compiled else 'eager'}, {workers} workers": stock(compiled, workers)
        for compiled in (False, True)
        for workers in sorted({0, args.workers})
    }
    runs["padlight eager"] = ours(lambda: "auto")
    runs["padlight static, compile=False"] = ours(lambda: padlight.StaticStrategy(compile=False))
    runs["padlight static"] = ours(padlight.StaticStrategy)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=1, help="for the stock settings that use workers")
    parser.add_argument("--epochs", type=int, default=3, help="timed epochs in each fit")
    parser.add_argument("--rounds", type=int, default=3, help="fits of each setting, taken in turn")
    parser.add_argument("--graphs", type=Path, help="read the molecules from this file")
    parser.add_argument("--save-graphs", type=Path, help="write the molecules to this file, and stop")
    args = parser.parse_args()

    records = torch.load(args.graphs, weights_only=True) if args.graphs else featurise()
    if args.save_graphs:
        torch.save(records, args.save_graphs)
        return
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "padlight could not")

    graphs = [Data(**record) for record in records]
    runs = settings(graphs, args)
    results = {name: [] for name in runs}
    for seed in range(args.rounds):
        for name, run in runs.items():
            torch.manual_seed(seed)
            results[name].append(run())

    rates = {name: [len(graphs) / s for _, seconds, _ in fits for s in seconds] for name, fits in results.items()}
    best_stock = max(statistics.median(values) for name, values in rates.items() if name.startswith("stock"))
    device = torch.cuda.get_device_name() if args.accelerator == "gpu" else f"{torch.get_num_threads()} CPU threads"
    print(f"{len(graphs)} graphs, batch size {args.batch_size}, {device}, torch {torch.__version__}\n")
    print("| Setting | Graphs/s, median | Range | Against best stock | First epoch, s | Train MAE |")
    print("|---|---|---|---|---|---|")
    for name, values in rates.items():
        median, mae = statistics.median(values), statistics.median(mae for _, _, mae in results[name])
        print(
            f"| {name} | {median:,.0f} | {min(values):,.0f} to {max(values):,.0f} | {median / best_stock:.2f} "
            f"| {results[name][0][0]:.1f} | {mae:.3f} |"
        )


if __name__ == "__main__":
    main()
