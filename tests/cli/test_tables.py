"""From a user's CSV files to predictions, compared with stock PyG on the checkpoint's weights."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import GraphSAGE, global_add_pool
from torch_geometric.utils import from_smiles

import padlight
from padlight.cli import PadlightCLI, main
from padlight.datasets import GraphCSV, MoleculeCSV

from cli_support import EXAMPLES, refusal
from support import trainer

pytest.importorskip("rdkit")

BEST, SPLIT = "runs/molecules/best.ckpt", "runs/molecules/lightning_logs/version_0/split.csv"
LOG_S = "log S (mol/l) [25.0 °C]"
RINGS = [f"C1{'C' * size}{atom}1" for size in range(1, 6) for atom in "CN"]
SMILES = [f"{tail}{ring}" for ring in RINGS for tail in ("", "O", "ClC", "CCC")]
slow = pytest.mark.slow


def fit(*options, targets=f'["{LOG_S}", weight, kind]'):
    rows = [
        f"{text},{'' if i % 7 == 0 else -len(text) / 100},{5000 + 30 * len(text)},{'yes' if 'N' in text else 'no'}"
        for i, text in enumerate(SMILES)
    ]
    Path("train.csv").write_text("\n".join([f"SMILES,{LOG_S},weight,kind", *rows]), "utf-8")
    words = ["--data.dataset.path", "train.csv", "--data.dataset.targets", targets, "--trainer.max_epochs=2"]
    return PadlightCLI(args=["fit", "--config", str(EXAMPLES / "molecules.yaml"), *words, *options])


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("first"))
        patch.setattr("sys.argv", ["padlight"])
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")
        fit("--data.split_group=scaffold", "--model.model.hidden_channels=16")
        return Path.cwd()


@pytest.fixture
def fitted(first_run):
    shutil.copytree(first_run, ".", dirs_exist_ok=True)


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def labels(name, part):
    """The SMILES and the labels of those rows of a part that have one."""
    pairs = zip(rows_of("train.csv"), rows_of(SPLIT))
    rows = [row for row, split in pairs if split["split"] == part and row[name]]
    return [row["SMILES"] for row in rows], np.array([float(row[name]) for row in rows])


def stock(smiles, width=16):
    """The head's outputs, from plain modules."""
    weights = torch.load(BEST, weights_only=True)["state_dict"]
    layers = torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, len(weights["head.2.bias"]))
    parts = torch.nn.ModuleDict({"model": padlight.GatedMoleculeGNN(width), "head": torch.nn.Sequential(*layers)})
    parts.eval().load_state_dict(weights)
    batch = Batch.from_data_list([from_smiles(each) for each in smiles])
    return parts.head(global_add_pool(parts.model(batch.x, batch.edge_index, batch.edge_attr), batch.batch)).detach()


def in_units(output, name):
    _, trained = labels(name, "train")
    return output.double().numpy() * trained.std() + trained.mean()


def test_predictions_stand_beside_the_input_in_its_units_without_the_training_file(fitted, capsys):
    large = "C" * 400
    output = stock(["CCO", large])
    expected = {name: in_units(output[:, place], name) for place, name in enumerate([LOG_S, "weight"])}
    os.remove("train.csv")
    Path("new.csv").write_text(f"id;Smiles;weight\n007;CCO;-1,5\n=1+1;C(;\n9;{large};3\n", "utf-8")
    main(["predict", "--ckpt_path", BEST, "--input", "new.csv", "--output", "out.csv"])
    first, bad, last = rows_of("out.csv")
    assert list(first) == ["id", "Smiles", "weight", LOG_S, "predicted_weight", "kind", "kind_no", "kind_yes"]
    assert list(first.values())[:3] == ["007", "CCO", "-1,5"] and list(bad.values()) == ["'=1+1", "C(", *[""] * 6]
    assert "new.csv, line 3" in capsys.readouterr().err
    for name, column in ((LOG_S, LOG_S), ("weight", "predicted_weight")):
        assert [float(row[column]) for row in (first, last)] == pytest.approx(expected[name], rel=1e-5)
    for row, chances in zip((first, last), output[:, 2:].softmax(1).tolist()):
        assert [float(row["kind_no"]), float(row["kind_yes"])] == pytest.approx(chances, rel=1e-5)
        assert row["kind"] == ("no", "yes")[np.argmax(chances)]
    loaded = padlight.TableTask.load_from_checkpoint(BEST).eval()(Batch.from_data_list([from_smiles("CCO")]))
    assert loaded["weight"].item() == pytest.approx(expected["weight"][0])


def test_the_recorded_test_rows_are_scored_in_the_users_units_whatever_split_is_asked_for(fitted):
    assert sorted(len({row["split"] for row in rows_of(SPLIT)[i : i + 4]}) for i in range(0, 40, 4)) == [1] * 10
    logged = PadlightCLI(args=["test", "--ckpt_path", BEST, "--data.split_group=null"]).model.metric_results
    losses = [float(logged["test_kind_loss"])]
    for place, name in enumerate([LOG_S, "weight"]):
        smiles, wanted = labels(name, "test")
        error = np.sqrt(np.mean((in_units(stock(smiles)[:, place], name) - wanted) ** 2))
        assert float(logged[f"test_{name}_rmse"]) == pytest.approx(error, rel=1e-4)
        losses.append((error / labels(name, "train")[1].std()) ** 2)
    assert float(logged["test_loss"]) == pytest.approx(np.mean(losses), rel=1e-4)


def test_a_file_that_numbers_its_classes_otherwise_is_refused(fitted):
    Path("other.csv").write_text(f"smiles,{LOG_S},weight,kind\nCN,2,3,yes\n", "utf-8")
    data = padlight.PaddedDataModule(test_dataset=MoleculeCSV("other.csv", [LOG_S, "weight", "kind"]))
    with pytest.raises(ValueError, match=r"'kind': \['yes'\]}, but the model has"):
        trainer().test(padlight.TableTask.load_from_checkpoint(BEST), data)


CLASS_AS_TEXT = '{"class_path": "logging.FileHandler", "init_args": {"filename": "planted"}}'
TABLE = {"class_path": "padlight.datasets.MoleculeCSV", "init_args": {"path": CLASS_AS_TEXT}}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transform", CLASS_AS_TEXT, "may come from anyone"),
        ("targets", CLASS_AS_TEXT, "may come from anyone"),
        ("path", {"class_path": "logging.FileHandler"}, "may come from anyone"),
        ("classes", {"class_path": "logging.FileHandler"}, "may come from anyone"),
        ("transform", TABLE, "may come from anyone"),
        pytest.param("path", CLASS_AS_TEXT, "padlight: error", marks=slow),
        pytest.param("targets", [CLASS_AS_TEXT], "padlight: error", marks=slow),
        pytest.param("smiles", "more.yaml", "no column 'more.yaml'", marks=slow),
        pytest.param("path", "more.yaml", "more.yaml has no header", marks=slow),
    ],
)
def test_the_free_text_of_a_stored_config_stays_text(fitted, name, value, message, capsys):
    Path("more.yaml").write_text(CLASS_AS_TEXT, "utf-8")
    checkpoint = torch.load(BEST, weights_only=True)
    checkpoint["padlight"]["config"]["data"]["init_args"]["dataset"]["init_args"][name] = value
    torch.save(checkpoint, "theirs.ckpt")
    assert message in refusal(capsys, main, ["test", "--ckpt_path", "theirs.ckpt"]) and not os.path.exists("planted")


@slow
def test_the_input_is_not_replaced(fitted, capsys):
    words = ["predict", "--ckpt_path", BEST, "--input", "train.csv", "--output", "./train.csv", "--overwrite"]
    assert "is the input" in refusal(capsys, main, words)


@slow
def test_the_input_gets_the_fits_transform():
    fit('--data.dataset.transform={"class_path": "torch_geometric.transforms.RemoveIsolatedNodes"}', targets="[weight]")
    Path("new.csv").write_text("smiles\nCCO.Cl\n", "utf-8")
    main(["predict", "--ckpt_path", BEST, "--input", "new.csv", "--output", "out.pt"])
    expected = in_units(stock(["CCO"], 64)[:, 0], "weight")
    assert torch.load("out.pt")["weight"].tolist() == pytest.approx(expected)


@slow
def test_a_traced_fit_equals_the_eager_one_and_inspect_accepts_the_config(capsys):
    options = ["--trainer.precision=64-true", "--data.batch_size=8", "--data.folds=4", "--data.fold=1"]
    options.append("--model.model.dropout=0")
    eager = fit(*options).model
    traced = fit(*options, "--trainer.strategy=padlight.StaticStrategy", "--trainer.strategy.compile=false").model
    torch.testing.assert_close(traced.state_dict(), eager.state_dict())
    torch.testing.assert_close(traced.metric_results, eager.metric_results)
    words = ["--data.dataset.path=train.csv", "--data.dataset.targets=[weight, kind]"]
    main(["inspect", "--config", str(EXAMPLES / "molecules.yaml"), *words])
    out = capsys.readouterr().out
    assert "Exact under padding; static" in out and "emulator accepts" in out


@slow
def test_a_resumed_fit_keeps_its_statistics_and_its_split(fitted):
    before = padlight.TableTask.load_from_checkpoint(BEST).columns
    same = ["--model.model.hidden_channels=16", "--data.split_group=scaffold"]
    resumed = fit(*same, "--ckpt_path", BEST, "--trainer.max_epochs=3")
    assert resumed.model.columns == before and rows_of(SPLIT.replace("version_0", "version_1")) == rows_of(SPLIT)


def write_graph(folder, header="id,a,b,role"):
    Path(folder).mkdir()
    nodes = [{"id": f"{i:03}", "a": i % 3, "b": i / 40, "role": "xyz"[i % 3] if i else ""} for i in range(40)]
    lines = [",".join(str(node[key]) for key in header.split(",")) for node in nodes]
    Path(folder, "nodes.csv").write_text("\n".join([header, *lines]), "utf-8")
    edges = [f"{i:03},{(i + step) % 40:03}" for i in range(40) for step in (1, 3)]
    Path(folder, "edges.csv").write_text("\n".join(["source,target", *edges]), "utf-8")


def fit_graph(name, *options):
    write_graph("graph")
    words = ["--config", str(EXAMPLES / f"{name}.yaml"), "--data.data.path=graph", "--trainer.max_epochs=1"]
    return PadlightCLI(args=["fit", *words, *options]), rows_of(f"runs/{name}/lightning_logs/version_0/split.csv")


@slow
def test_the_nodes_of_another_graph_are_predicted_by_the_names_of_their_features():
    cli, split = fit_graph("csv_nodes", "--data.data.targets=[role]")
    graph = GraphCSV("graph", ["role"])[0]
    assert [row["split"] == "test" for row in split] == graph.test_mask.tolist() and split[0]["split"] == "unused"
    model = GraphSAGE(2, 64, 2).eval()
    model.load_state_dict(cli.model.model.state_dict())
    expected = cli.model.head(model(cli.model.scaling["x"](graph.x), graph.edge_index)).softmax(1)
    shutil.rmtree("graph")
    write_graph("new", "b,id,a")
    main(["predict", "--ckpt_path=runs/csv_nodes/best.ckpt", "--input=new", "--output=out.csv"])
    rows = rows_of("out.csv")
    torch.testing.assert_close(torch.tensor([[float(row[f"role_{c}"]) for c in "xyz"] for row in rows]), expected)
    assert rows[7]["id"] == "007"


@slow
def test_nodes_that_are_dealt_anew_are_not_scored(capsys):
    fit_graph("csv_nodes", "--data.data.targets=[role]")
    words = ["test", "--ckpt_path=runs/csv_nodes/best.ckpt"]
    main(words)
    header, *rows = Path("graph/nodes.csv").read_text().splitlines()
    Path("graph/nodes.csv").write_text("\n".join([header, *rows[1::2], *rows[::2]]))
    assert "could hold what was trained on" in refusal(capsys, main, words)
    main([*words, "--data.data.split=[0, 0, 1]"])


@slow
def test_a_target_in_molar_units_keeps_its_mean_in_onnx():
    pytest.importorskip("onnxscript")
    Path("ki.csv").write_text("\n".join(["smiles,Ki", *(f"{text},{len(text)}e-10" for text in SMILES)]))
    fit("--data.dataset.path=ki.csv", "--model.model.hidden_channels=16", targets="[Ki]")
    main(["export", f"--ckpt_path={BEST}", "--output=model.onnx"])  # It keeps only a file that agrees.
    assert Path("model.onnx").exists()


@slow
def test_links_are_recorded_and_predicted_under_their_ids(capsys):
    _, split = fit_graph("csv_links", "--data.data.features=[a, b]")
    words = ["predict", "--ckpt_path=runs/csv_links/best.ckpt", "--output=out.csv"]
    assert "--input needs a model" in refusal(capsys, main, [*words, "--input=graph"])
    main(words)
    predicted = {frozenset([row["source_id"], row["target_id"]]) for row in rows_of("out.csv")}
    tested = [frozenset([row["source"], row["target"]]) in predicted for row in split]
    assert tested == [row["split"] == "test" for row in split] and sum(tested) == 8
