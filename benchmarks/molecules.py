"""The commands on MoleculeNet's CSV files, beside Chemprop's with its defaults.

    python benchmarks/molecules.py path/to/root --chemprop path/to/bin/chemprop

The root holds ``esol``, ``lipo``, ``bbbp`` and ``hiv``, each with its file in ``raw``. Chemprop is optional, and is
best installed in an environment of its own. Both tools get the same rows and splits. Times are those of whole commands.
"""

import argparse
import csv
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Dict, List, Sequence

import torch
from torchmetrics.functional import auroc, mean_squared_error

import padlight
from padlight.datasets import MoleculeCSV

TARGETS = {"esol": "measured log solubility in mols per litre", "lipo": "exp", "bbbp": "p_np"}
CONFIG = Path(__file__).parents[1] / "examples" / "molecules.yaml"
PREDICTED = 20_000


class Padlight:
    command = (sys.executable, "-m", "padlight")

    def fit(self, data: Path, seed: int, has_classes: bool) -> List[object]:
        options = [f"--data.dataset.path={data}", "--data.dataset.targets=[y]", "--data.split_column=split"]
        return [*self.command, "fit", f"--config={CONFIG.resolve()}", *options, f"--seed_everything={seed}"]

    def predict(self, data: Path) -> List[object]:
        files = [f"--input={data}", "--output=out.csv", "--overwrite"]
        return [*self.command, "predict", "--ckpt_path=runs/molecules/best.ckpt", *files]

    def value(self, row: Dict[str, str]) -> float:
        return float(row.get("y_1") or row["y"])


class Chemprop:
    def __init__(self, command: str) -> None:
        self.command = Path(shutil.which(command) or command).absolute()

    def fit(self, data: Path, seed: int, has_classes: bool) -> List[object]:
        options = ["--target-columns", "y", "--splits-column", "split", "--pytorch-seed", seed, "--output-dir", "run"]
        task = ["--task-type", "classification" if has_classes else "regression"]
        return [self.command, "train", "--data-path", data, *options, *task]

    def predict(self, data: Path) -> List[object]:
        return [self.command, "predict", "-i", data, "--model-paths", "run/model_0/best.pt", "-o", "out.csv"]

    def value(self, row: Dict[str, str]) -> float:
        return float(row["y"])


def timed(command: Sequence[object], folder: Path) -> float:
    start = time.perf_counter()
    with open(folder / "log.txt", "a", encoding="utf-8") as log:
        subprocess.run(list(map(str, command)), cwd=folder, stdout=log, stderr=log, check=True)
    return time.perf_counter() - start


def write(path: Path, rows: Sequence[Sequence[object]]) -> Path:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def molecules_in(root: Path, name: str) -> MoleculeCSV:
    targets = [TARGETS[name]] if name in TARGETS else None
    return MoleculeCSV(str(next((root / name / "raw").glob("*.csv"))), targets, skip_invalid=True)


def split_rows(dataset: MoleculeCSV, seed: int) -> List[tuple]:
    """The SMILES, label and part of each row, as padlight splits them by default."""
    data = padlight.PaddedDataModule(dataset=dataset, seed=seed, shuffle=False)
    loaders = {"train": data.train_dataloader(), "val": data.val_dataloader(), "test": data.test_dataloader()}
    graphs = [(graph, part) for part in loaders for batch in loaders[part] for graph in padlight.unpad(batch)]
    return [(graph.smiles, f"{graph.y.item():.6g}", part) for graph, part in graphs]


def fit_and_score(tool, rows: List[tuple], seed: int, has_classes: bool, folder: Path) -> Dict[str, float]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    data = write(folder / "data.csv", [("smiles", "y", "split"), *rows])
    results, scored = {"fit": timed(tool.fit(data, seed, has_classes), folder)}, [r for r in rows if r[2] != "train"]
    timed(tool.predict(write(folder / "scored.csv", [["smiles"], *(row[:1] for row in scored)])), folder)
    with open(folder / "out.csv", newline="", encoding="utf-8") as file:
        values = list(map(tool.value, csv.DictReader(file)))
    for part in ("val", "test"):
        found, wanted = torch.tensor([(v, float(row[1])) for v, row in zip(values, scored) if row[2] == part]).T
        score = auroc(found, wanted.long(), "binary") if has_classes else mean_squared_error(found, wanted, False)
        results[part] = float(score)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--chemprop", help="its command")
    parser.add_argument("--only", choices=("padlight", "chemprop"))
    parser.add_argument("--datasets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--predictions", type=int, default=3, help="how often to time that command")
    parser.add_argument("--output", type=Path, default=Path("runs/molecules-benchmark"))
    args = parser.parse_args()
    tools = {"padlight": Padlight(), **({"chemprop": Chemprop(args.chemprop)} if args.chemprop else {})}
    tools, output = {name: tools[name] for name in tools if args.only in (None, name)}, args.output.resolve()
    for name in args.datasets:
        dataset, results = molecules_in(args.root, name), {tool: [] for tool in tools}
        for seed in args.seeds:
            rows, has_classes = split_rows(dataset, seed), any(dataset.classes.values())
            for tool in tools:
                results[tool].append(fit_and_score(tools[tool], rows, seed, has_classes, output / tool))
                print(name, tool, f"seed {seed}", json.dumps(results[tool][-1]), flush=True)
        for tool, found in results.items():
            print(
                name, tool, "mean", json.dumps({key: statistics.mean(each[key] for each in found) for key in found[0]})
            )
    if args.predictions:
        texts = molecules_in(args.root, "hiv").column("smiles")[:PREDICTED]
        data = write(output / "predicted.csv", [["smiles"], *([text] for text in texts)])
        for _ in range(args.predictions):
            times = {tool: timed(tools[tool].predict(data), output / tool) for tool in tools}
            print(f"predicting {len(texts):,}", json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
