import re
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import GAT, global_add_pool

from padlight import GraphTask, PaddedDataModule, Target, collect
from padlight.datasets import ChEMBLActivity
from padlight.runtimes import replay

from support import close, graphs, trainer

ROOT = Path(__file__).parents[1]
CONFIG = str(ROOT / "examples" / "quickstart.yaml")


@pytest.fixture
def padlight_command(tmp_path, monkeypatch):
    pytest.importorskip("rdkit")
    from padlight.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["padlight"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the command's own values are undone.
    return lambda *args: main(list(args))


def rmse_after(command, capsys, *options):
    command("fit", "--config", CONFIG, *options)
    command("test", "--config", CONFIG, "--ckpt_path", "runs/quickstart/best.ckpt", *options)
    return float(re.search(r"test_rmse\W+([\d.]+)", capsys.readouterr().out).group(1))


def test_the_dataset_is_whole():
    pytest.importorskip("rdkit")
    dataset = ChEMBLActivity()
    assert len(dataset) == 1017 and dataset.num_node_features == 20
    assert dataset[0].y.item() == pytest.approx(5.48) and dataset[0].is_undirected()
    assert dataset.y.std().item() == pytest.approx(1.09, abs=0.02)


@pytest.mark.slow
def test_a_short_uncompiled_quickstart_learns_and_its_saved_config_reruns(padlight_command, capsys):
    options = ["--trainer.max_epochs=12", "--model.lr_scheduler.T_max=12"]
    uncompiled = ["--trainer.strategy=padlight.StaticStrategy", "--trainer.strategy.compile=false"]
    assert rmse_after(padlight_command, capsys, *options, *uncompiled) < 0.9
    padlight_command(
        "validate",
        "--config",
        "runs/quickstart/lightning_logs/version_0/config.yaml",
        "--ckpt_path=runs/quickstart/best.ckpt",
    )
    assert "val_rmse" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.rotated
def test_the_quickstart_trains_compiled_and_reaches_its_error(padlight_command, capsys, monkeypatch):
    compiled, compile_graph = [], replay.compile_graph
    monkeypatch.setattr(replay, "compile_graph", lambda *args: compiled.append(args[2]) or compile_graph(*args))
    assert rmse_after(padlight_command, capsys) < 0.75 and any(compiled)


def test_graph_task_passes_fields_by_position_and_keyword():
    data = graphs(12)
    for part in data:
        part.x = part.x.round().long()
    model, head = GAT(4, 6, 2, edge_dim=3), torch.nn.Linear(6, 1)
    target = Target("y", "graph", torch.nn.MSELoss())
    task = GraphTask(model, target, ("x", "edge_index", "edge_attr=edge_attr"), "sum", head).double()
    found = collect(trainer("static").predict(task, PaddedDataModule(pred_dataset=data, batch_size=5))).output
    whole = Batch.from_data_list(data)
    expected = head(global_add_pool(model(whole.x.double(), whole.edge_index, edge_attr=whole.edge_attr), whole.batch))
    close(found, expected.detach())
