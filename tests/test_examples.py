"""Each script of examples/ on a few made-up graphs. Those on public data have slow tests of their scores elsewhere."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch_geometric import datasets
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import global_mean_pool

from support import close, graphs

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Loads a script, in which the PyG dataset classes that are named give these graphs."""
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the example's own values are undone.

    def load(name, run_name=None, **stand_ins):
        for kind, data in stand_ins.items():
            monkeypatch.setattr(datasets, kind, lambda *args, data=data, **kwargs: data)
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)

    return load


def plain(count, dtype=torch.float32):
    return [Data(x=g.x.to(dtype), edge_index=g.edge_index, y=3 * g.y.to(dtype)) for g in graphs(count)]


def test_every_script_is_tested():
    tested = set(re.findall(r'example\("(\w+)"', Path(__file__).read_text("utf-8")))
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*tested, "qm7"}  # See test_qm7.py.


def test_the_subclass_predicts_as_its_layers_do_without_padding(example):
    data = plain(20)
    model, found = example("subclass")["main"](data, epochs=1)
    with torch.no_grad():
        torch.testing.assert_close(found, model.eval()(Batch.from_data_list(data)))


def test_the_plain_loop_makes_the_updates_of_an_unpadded_one(example):
    script, data = example("plain_loop"), plain(10, torch.float64)
    model = script["Regressor"](4, 8).double()
    stock, whole = copy.deepcopy(model), Batch.from_data_list(data)
    script["train"](model, data, epochs=3, batch_size=10)
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(stock(whole), whole.y).backward()
        optimizer.step()
    close(model.state_dict(), stock.state_dict())


def test_the_custom_masker_changes_the_loss_and_not_the_metric(example):
    trainer = example("custom_masker")["main"](plain(40), epochs=1)
    whole = Batch.from_data_list(list(trainer.datamodule.test_dataloader().dataset))
    with torch.no_grad():
        output = global_mean_pool(trainer.lightning_module.model(whole.x, whole.edge_index), whole.batch)
    expected = {
        "test_loss": (output.asinh() - whole.y.asinh()).square().mean(),
        "test_mae": (output - whole.y).abs().mean(),
    }
    found = {name: trainer.callback_metrics[name].float() for name in expected}
    torch.testing.assert_close(found, expected)


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch.library.custom_op")
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_custom_rules_make_their_model_static_and_exact(compile, example):
    assert example("custom_rule")["main"](plain(12), epochs=1, compile=compile)


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("name", ["subclass", "plain_loop", "custom_masker"])
def test_the_short_scripts_run_whole(name, example):
    pytest.importorskip("rdkit")
    example(name, "__main__")


@pytest.mark.parametrize("dataset", ["NCI1", pytest.param("ESOL", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_both_sides_of_the_score_table_agree_where_an_epoch_is_one_batch(dataset, example):
    data = plain(50)
    if dataset == "NCI1":
        data = [g.update({"y": (g.y > 0).long().view(1)}) for g in data]
    main = example("gin_scores", TUDataset=data, MoleculeNet=data)["main"]
    # Adam turns the rounding error of a bias before BatchNorm, whose gradient is zero, into a whole step.
    torch.set_default_dtype(torch.float64)
    try:
        for g in data:
            g.x, g.y = g.x.double(), g.y.double() if dataset == "ESOL" else g.y
        scores = main([dataset, "unused", "--seeds", "1", "--epochs", "2"])
    finally:
        torch.set_default_dtype(torch.float32)
    assert scores["padded"] == pytest.approx(scores["stock"], rel=1e-6)


def communities(count=60):
    """Features, labels and edges of three classes, which either of the first and the last gives away."""
    y = torch.arange(count) % 3
    source = torch.arange(count).repeat(3)
    edges = torch.stack([source, (source + 3 * (1 + torch.arange(3 * count) // count)) % count])
    masks = {f"{split}_mask": torch.arange(count) // 3 % 3 == i for i, split in enumerate(["train", "val", "test"])}
    return {"x": torch.eye(3)[y].repeat(1, 4), "y": y, **masks}, torch.cat([edges, edges.flip(0)], 1)


@pytest.mark.parametrize("task", ["gcn", "sage", "links"])
def test_the_cora_script_learns_a_small_graph(task, example):
    nodes, edges = communities()
    main = example("cora", Planetoid=[Data(edge_index=edges, **nodes)])["main"]
    assert main([task, "unused", "--epochs", "15"]) > 0.75


def test_the_recommender_finds_the_planted_preference(example):
    recall = example("recommender")["main"](["--users", "400", "--epochs", "3"])
    assert recall["model"] > 2.5 * recall["popularity"] > 0


@pytest.mark.slow
def test_the_imdb_script_learns_a_small_graph(example):
    graph, (nodes, edges) = HeteroData(), communities()
    graph["movie"].update(nodes)
    graph["actor"].x = nodes["x"][:, :5]
    graph["actor", "to", "movie"].edge_index, graph["movie", "to", "actor"].edge_index = edges, edges.flip(0)
    assert example("imdb", IMDB=[graph])["main"](["unused", "--epochs", "10"]) > 0.75


@pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
@pytest.mark.slow
def test_the_tox21_script_scores_labels_with_gaps(example):
    data = plain(60)
    for g in data:
        g.x, g.edge_attr = torch.randint(2, (g.num_nodes, 9)), torch.randint(2, (g.num_edges, 3))
        g.y = torch.randint(2, (1, 12)).float().masked_fill(torch.rand(1, 12) < 0.17, float("nan"))
    trainer = example("tox21", MoleculeNet=data)["main"](["unused", "--epochs", "1"])
    assert 0 < trainer.callback_metrics["test_auroc"] < 1 and trainer.callback_metrics["test_loss"].isfinite()
