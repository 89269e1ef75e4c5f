import csv
import importlib
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch_geometric.data import Batch
from torch_geometric.datasets import FakeDataset, FakeHeteroDataset
from torch_geometric.nn import GCN, GraphSAGE, global_add_pool, global_max_pool, to_hetero
from torch_geometric.transforms import RandomLinkSplit

import padlight
from padlight.cli import PadlightCLI, main

from cli_support import MANY, SMALL, refusal, run, small
from support import trainer

NAMES = ["=1+1", "plain, é", "'quoted"]


class Named(FakeDataset):
    def __init__(self):
        super().__init__()
        self.data, self.slices = self.collate(named_graphs())


def named_graphs():
    L.seed_everything(1)
    return [graph.update({"name": NAMES[i % 3]}) for i, graph in enumerate(FakeDataset(**MANY))]


@pytest.mark.parametrize(
    "name", ["heterogeneous", *(pytest.param(n, marks=pytest.mark.slow) for n in ("graphs", "nodes", "links"))]
)
def test_each_example_fits_and_predicts_with_its_saved_config_or_its_checkpoint_alone(name):
    run("fit", small(name))
    saved = f"runs/{name}/lightning_logs/version_0/config.yaml"
    main(["predict", "--config", saved, "--ckpt_path", f"runs/{name}/best.ckpt", "--output", "out.pt"])
    main(["predict", "--ckpt_path", f"runs/{name}/best.ckpt", "--output", "alone.pt"])
    found = torch.load("out.pt")
    torch.testing.assert_close(torch.load("alone.pt"), found)
    assert found["index"].tolist() == list(range(len(found["output"]))) and found["output"].isfinite().all()
    assert ("source" in found) == (name == "links")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["graphs", "heterogeneous", "nodes", "links"])
def test_inspect_accepts_and_draws_each_example(name, capsys):
    pytest.importorskip("matplotlib")
    run("inspect", small(name), "--plot", "sizes.png")
    out = capsys.readouterr().out
    assert "Exact under padding; static" in out and "emulator accepts" in out and Path("sizes.png").stat().st_size


def test_the_csv_has_stock_predictions_and_text_stays_text():
    config = small("graphs")
    config["data"]["dataset"] = {"class_path": f"{__name__}.Named"}
    config["model"]["model"] = {**config["model"]["model"], "class_path": "torch_geometric.nn.GCN"}
    run("fit", config)
    run("predict", config, "--ckpt_path", "runs/graphs/best.ckpt", "--output", "out.csv")
    stock = torch.nn.ModuleDict({"model": GCN(12, 32, 3, norm="batch_norm"), "head": torch.nn.Linear(32, 2)}).eval()
    stock.load_state_dict(torch.load("runs/graphs/best.ckpt")["state_dict"])
    whole = Batch.from_data_list(named_graphs())
    expected = stock.head(global_add_pool(stock.model(whole.x, whole.edge_index), whole.batch))
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8").splitlines()))
    torch.testing.assert_close(torch.tensor([[float(row[f"output_{i}"]) for i in (0, 1)] for row in rows]), expected)
    assert [row["name"] for row in rows[:3]] == ["'=1+1", "plain, é", "''quoted"]


@pytest.mark.parametrize(
    ("option", "named"),
    [("--data.batch_sise=3", "batch_sise"), ("--model.head=torch.nn.Lineal", "Lineal"), ("--ckpt_path=no.ckpt", "no.")],
)
def test_a_mistake_gets_a_short_message(option, named, capsys):
    with pytest.raises(SystemExit) as stop:
        run("fit", small("graphs"), option)
    message = capsys.readouterr().err
    assert stop.value.code and named in message and len(message.splitlines()) < 20


def test_an_optimizer_has_its_own_defaults_and_class_weights_arrive(capsys):
    with pytest.raises(SystemExit):
        run("fit", small("graphs"), "--print_config")
    model = yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]
    assert model["optimizer"]["init_args"]["weight_decay"] == 0.01 and model["optimizer"]["init_args"]["lr"] == 3e-3
    assert model["targets"]["init_args"]["loss"]["init_args"]["weight"] == [2, 1]


def test_the_stated_fill_is_that_of_the_batches():
    data = padlight.PaddedDataModule(FakeDataset(**MANY), batch_size=6)
    data.trainer = L.Trainer(accelerator="cpu", logger=False)
    with mock.patch("padlight.training.datamodules.base.rank_zero_info") as say:
        masks = torch.cat([batch.node_mask for batch in data.train_dataloader()])
    assert f"{masks.float().mean():.0%} of node slots" in say.call_args[0][0]


@pytest.mark.parametrize(("delay", "enabled", "shown"), [(0, True, True), (0, False, False), (60, True, False)])
def test_only_a_long_scan_under_a_progress_bar_shows_progress(delay, enabled, shown, monkeypatch, capsys):
    monkeypatch.setattr("padlight.utils.progress.DELAY", delay)
    data = padlight.PaddedDataModule(list(FakeDataset(**MANY)))
    data.trainer = L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=enabled)
    data.setup()
    assert ("Scanning train_dataset" in capsys.readouterr().err) == shown


def test_split_links_are_not_among_the_edges_and_are_predicted_as_stock():
    graph = FakeDataset(**SMALL)[0]
    with pytest.raises(ValueError, match="is_undirected=True"):
        padlight.PaddedLinkDataModule(graph, link_split=RandomLinkSplit(), loader="full").setup()
    data = padlight.PaddedLinkDataModule(graph, link_split=RandomLinkSplit(is_undirected=True), loader="full")
    (batch,) = data.test_dataloader()
    edges, links = batch.edge_index[:, batch.edge_mask], batch.edge_label_index[:, batch.link_mask]
    assert links.numel() and not set(map(tuple, edges.t().tolist())) & set(map(tuple, links.t().tolist()))
    task = padlight.GraphTask(GCN(7, 4, 2), padlight.Target("edge_label", "link", torch.nn.MSELoss()), pair="dot")
    h = task.model(graph.x, edges)
    found = padlight.collect(L.Trainer(accelerator="cpu", logger=False).predict(task, data)).output
    torch.testing.assert_close(found[:, 0], (h[links[0]] * h[links[1]]).sum(1))


class Telling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(12, 32)

    def forward(self, x, edge_index):
        return self.linear(x if type(x.size(0)) is int else -x)


@pytest.mark.slow
def test_inspect_fails_for_a_model_that_tracing_changes(capsys):
    config = small("graphs")
    config["model"]["model"] = {"class_path": f"{__name__}.Telling"}
    with pytest.raises(SystemExit, match="1"):
        run("inspect", config)
    assert "Wrong under padding" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stock_lightning_cli_takes_our_classes():
    Path("run.yaml").write_text(yaml.safe_dump(small("graphs")), "utf-8")
    args = ["fit", "--config", "run.yaml"]
    cli = LightningCLI(padlight.GraphTask, padlight.PaddedDataModule, args=args, auto_configure_optimizers=False)
    assert cli.trainer.global_step == 1 and cli.model.targets.loss.weight.tolist() == [2, 1]


def test_pools_by_type_are_concatenated_in_their_order():
    graphs = FakeHeteroDataset(7, 2, 4, avg_num_nodes=5, avg_degree=2)
    whole, target = Batch.from_data_list(list(graphs)), padlight.Target("y", "graph", torch.nn.MSELoss())
    model = to_hetero(GraphSAGE(-1, 3, 1), whole.metadata())
    h = model(whole.x_dict, whole.edge_index_dict)
    expected = [global_max_pool(h["v1"], whole["v1"].batch), global_add_pool(h["v0"], whole["v0"].batch)]
    task = padlight.GraphTask(model, target, pool={"v1": "max", "v0": "sum"})
    data = padlight.PaddedDataModule(pred_dataset=graphs, batch_size=3)
    found = padlight.collect(L.Trainer(accelerator="cpu", logger=False).predict(task, data)).output
    torch.testing.assert_close(found, torch.cat(expected, 1))


def built(*options):
    Path("run.yaml").write_text(yaml.safe_dump(small("graphs")), "utf-8")
    return PadlightCLI(run=False, args=["--config", "run.yaml", *options])


@pytest.mark.parametrize(("name", "accelerator"), [("StaticStrategy", "cpu"), ("IPUStrategy", "ipu")])
def test_a_strategy_needs_no_sub_option(name, accelerator):
    cli = built("--trainer.strategy", f"padlight.{name}", "--trainer.accelerator", accelerator)
    assert type(cli.trainer.strategy) is getattr(padlight, name)


def test_null_is_none_for_an_argument_that_also_takes_text():
    assert all(isinstance(norm, torch.nn.Identity) for norm in built("--model.model.norm", "null").model.model.norms)


def test_the_error_of_a_dataset_in_the_working_folder_shows_its_type_and_line(capsys):
    code = "from torch.utils.data import Dataset\n\nclass Mine(Dataset):\n    def __init__(self):\n        {}['logs']\n"
    Path("own_data.py").write_text(code, "utf-8")
    config = small("graphs")
    config["data"]["dataset"] = {"class_path": "own_data.Mine"}
    message = refusal(capsys, run, "fit", config)
    assert "KeyError: 'logs'" in message and "own_data.py, line 5: {}['logs']" in message
    Path("broken_data.py").write_text("{}['logs']\n", "utf-8")
    importlib.invalidate_caches()
    message = refusal(capsys, run, "fit", small("graphs"), "--data.dataset=broken_data.Mine")
    assert "KeyError: 'logs'" in message and "broken_data.py, line 1" in message


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_config_in_another_encoding_is_named(encoding, capsys):
    Path("mine.yaml").write_text("# caf\xe9\nseed_everything: 1\n", encoding)
    assert "mine.yaml is not UTF-8" in refusal(capsys, main, ["fit", "--config", "mine.yaml"])


def test_the_learning_rate_finder_sets_the_rate_of_a_graph_task():
    target = padlight.Target("y", "graph", torch.nn.CrossEntropyLoss())
    task = padlight.GraphTask(GCN(12, 4, 1, 2), target, pool="mean")
    data = padlight.PaddedDataModule(FakeDataset(**MANY), batch_size=10)
    runner = trainer(max_epochs=None, max_steps=1)
    suggested = (
        Tuner(runner)
        .lr_find(task, data, num_training=25, min_lr=1e-5, max_lr=0.1, early_stop_threshold=None)
        .suggestion()
    )
    runner.fit(task, data)
    assert runner.optimizers[0].param_groups[0]["lr"] == suggested != 1e-3
