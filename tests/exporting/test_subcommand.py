"""`padlight export`, on the checkpoints of real fits."""

import csv
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GCN
from torch_geometric.utils import from_smiles

import padlight
from padlight.cli import PadlightCLI, main

from cli_support import EXAMPLES, FAKE, MANY, refusal, run, small
from export_support import field, loaded, needs_export

pytestmark = needs_export


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["padlight"])
    monkeypatch.setattr("sys.path", list(sys.path))
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the command's own values are undone.


def checkpoint():
    return str(next(Path().rglob("*.ckpt")))


def run_file(path, batch, printed):
    names = [line.split(":")[0].strip() for line in printed.split("Inputs:\n")[1].split("Outputs:")[0].splitlines()]
    return loaded(Path(path))({name: field(batch, name) for name in names})


def test_mistakes_are_refused_before_any_work(capsys):
    assert "--ckpt_path" in refusal(capsys, run, "export", small("graphs"), "--output", "model.pt2")
    torch.save({"state_dict": {}}, "any.ckpt")
    Path("model.pt2").write_text("old")
    export = (run, "export", small("graphs"), "--ckpt_path", "any.ckpt", "--output")
    assert "--overwrite" in refusal(capsys, *export, "model.pt2")
    assert "num_graphs" in refusal(capsys, *export, "new.pt2", "--budget", "{num_nodes: 9}")
    assert Path("model.pt2").read_text() == "old"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["graphs", "heterogeneous", "nodes", "links"])
def test_each_kind_of_example_is_exported_from_its_checkpoint(name, capsys):
    config = small(name)
    run("fit", config)
    main(["export", "--ckpt_path", checkpoint(), "--output", "out/model.onnx"])
    module = padlight.GraphTask.load_from_checkpoint(checkpoint()).eval()
    if name in ("nodes", "links"):
        batch = Batch.from_data_list([FakeDataset(avg_num_nodes=90, num_channels=7)[0]])
        batch.edge_label_index = torch.randint(batch.num_nodes, (2, 11))
    else:
        data = PadlightCLI(args=["--config", "run.yaml"], run=False).datamodule
        batch = Batch.from_data_list(list(data.dataset[:7]))
    torch.testing.assert_close(run_file("out/model.onnx", batch, capsys.readouterr().out)["output"], module(batch))


@pytest.mark.slow
def test_a_budget_and_double_precision_are_kept(capsys):
    run("fit", small("graphs"), "--trainer.precision", "64-true")
    budget = "{num_nodes: 60, num_edges: 300, num_graphs: 5}"
    main(["export", "--ckpt_path", checkpoint(), "--output", "model.pt2", "--budget", budget])
    assert "x: float64[60, 12]" in capsys.readouterr().out


class OwnStep(padlight.MaskedStepMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gnn = GCN(12, 2, 1)

    def training_step(self, batch):
        return self.gnn(batch.x, batch.edge_index).square().mean()

    def predict_step(self, batch, batch_idx):
        return self.gnn(batch.x, batch.edge_index).softmax(-1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Scaling(OwnStep):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch.x = batch.x / 2
        return batch


@pytest.mark.slow
def test_the_file_has_all_that_predict_runs_or_is_refused(capsys):
    config = {"data": {"train_dataset": {**FAKE, "init_args": MANY}}, "trainer": {"max_epochs": 1}}
    run("fit", {**config, "model": f"{__name__}.OwnStep"})
    options = ["--ckpt_path", checkpoint(), "--output", "model.pt2"]
    scaling = {**config, "model": f"{__name__}.Scaling"}
    run("export", {**config, "model": f"{__name__}.OwnStep"}, *options)
    batch, module = FakeDataset(**MANY)[0], OwnStep.load_from_checkpoint(checkpoint())
    found = run_file("model.pt2", batch, capsys.readouterr().out)["output"]
    torch.testing.assert_close(found, module.gnn(batch.x, batch.edge_index).softmax(-1))
    Path(checkpoint()).unlink()
    run("fit", scaling)
    options = ["--ckpt_path", checkpoint(), "--output", "other.pt2"]
    assert "Scaling.on_after_batch_transfer" in refusal(capsys, run, "export", scaling, *options)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["model.onnx", "model.pt2"])
def test_a_molecule_model_needs_no_training_file_and_gives_the_numbers_of_predict(path, capsys):
    pytest.importorskip("rdkit")
    rows = [f"{'C' * size}{end},{size / 3},{12 * size + 200}" for size in range(1, 11) for end in ("", "O", "N")]
    Path("train.csv").write_text("\n".join(["smiles,logS (mol/L),weight", *rows]))
    data = ["--data.dataset.path", "train.csv", "--data.dataset.targets", "['logS (mol/L)', weight]"]
    quick = ["--trainer.max_epochs", "1", "--trainer.strategy", "auto"]
    main(["fit", "--config", str(EXAMPLES / "molecules.yaml"), *data, *quick])
    Path("train.csv").unlink()
    new = ["O", "c1ccccc1C(=O)O", "[Na+].[Cl-]", "CCS"]
    Path("new.csv").write_text("\n".join(["smiles", *new]))
    main(["predict", "--ckpt_path", checkpoint(), "--input", "new.csv", "--output", "out.csv"])
    main(["export", "--ckpt_path", checkpoint(), "--output", path])
    found = run_file(path, Batch.from_data_list(list(map(from_smiles, new))), capsys.readouterr().out)
    predicted = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    for name in ("logS (mol/L)", "weight"):
        torch.testing.assert_close(found[f"output_{name}"][:, 0], torch.tensor([float(row[name]) for row in predicted]))
