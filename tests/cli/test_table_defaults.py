"""The example configs give a right model of a user's files, or a refusal that says what to change."""

import csv
import random
import re
import shlex
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import GraphSAGE

import padlight
from padlight.batching.planning.split_rule import PARTS
from padlight.cli import PadlightCLI, main
from padlight.datasets import GraphCSV, MoleculeCSV

from cli_support import EXAMPLES, refusal
from support import trainer

SMILES = ["C" * n + end for n in range(1, 11) for end in ("O", "N", "Cl", "C(=O)O", "c1ccccc1", "C#N")]
BEST, NODES = "runs/molecules/best.ckpt", "runs/csv_nodes/best.ckpt"
slow = pytest.mark.slow


def write(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fit_words(path, *options, targets="[y]"):
    pytest.importorskip("rdkit")
    small = ["--trainer.max_epochs=1", "--model.model.hidden_channels=8"]
    data = [f"--data.dataset.path={path}", f"--data.dataset.targets={targets}"]
    return ["fit", f"--config={EXAMPLES / 'molecules.yaml'}", *small, *data, *options]


@pytest.fixture
def said(monkeypatch):
    lines = []
    for module in ("datamodules.overlap", "run.epoch_metrics"):
        monkeypatch.setattr(f"padlight.training.{module}.rank_zero_info", lines.append)
    return lines


@pytest.fixture
def fitted():
    write("a.csv", ["smiles", "y"], [(text, len(text) / 2) for text in SMILES[:45]])
    write("b.csv", ["y", "SMILES"], [(50 - len(text) / 2, text) for text in SMILES[30:]])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(is not empty|callbacks used to create)")
        yield PadlightCLI(args=fit_words("a.csv"))


def test_a_fit_ends_with_its_scores_and_another_file_is_scored(capsys, fitted, said, monkeypatch):
    monkeypatch.setattr("padlight.datasets.smiles._CHUNK", 8)  # A checkpoint's dataset may use processes too.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    logged = fitted.model.metric_results["val_y_rmse"]
    assert f"val_y_rmse: {logged:.4g}\n" in capsys.readouterr().out.split("Validation scores of the best")[1]
    trained = {row["smiles"] for row in read(next(Path("runs").rglob("split.csv"))) if row["split"] == "train"}
    Path("a.csv").unlink()
    tested = PadlightCLI(args=["test", "--ckpt_path", BEST, "--input", "b.csv"]).model
    batch = Batch.from_data_list(MoleculeCSV("b.csv", ["y"]))
    error = (tested.eval()(batch)["y"] - batch.y).square().mean().sqrt().item()
    assert float(tested.metric_results["test_y_rmse"]) == pytest.approx(error, rel=1e-5)
    assert f"{len(trained & set(SMILES[30:]))} of the 30 test rows have a molecule that is trained on" in said[0]


@slow
def test_a_test_dataset_without_targets_is_told_to_name_them(fitted, capsys):
    other = ["--data.test_dataset=padlight.datasets.MoleculeCSV", "--data.test_dataset.path=b.csv"]
    assert "as targets and classes" in refusal(
        capsys, main, ["test", "--ckpt_path", BEST, "--data.dataset=null", *other]
    )


@slow
@pytest.mark.parametrize("epochs", [1, 2])
def test_resuming_on_another_file_is_refused_and_replaces_nothing(fitted, epochs, capsys):
    before = Path(BEST).read_bytes()
    message = refusal(capsys, main, fit_words("b.csv", f"--ckpt_path={BEST}", f"--trainer.max_epochs={epochs}"))
    assert "--init_from" in message and Path(BEST).read_bytes() == before


@slow
def test_fine_tuning_starts_from_the_weights_and_takes_the_new_targets(fitted, said):
    shutil.copy(BEST, "a.ckpt")
    old = torch.load("a.ckpt", weights_only=True)["state_dict"]
    frozen = PadlightCLI(args=fit_words("b.csv", "--init_from=a.ckpt", "--model.optimizer.lr=0")).model
    assert all(value.equal(old[name]) for name, value in frozen.named_parameters())
    assert 40 < frozen.columns["y"].mean < 50 and "trained on" in said[0]
    config = sorted(Path("runs").rglob("config.yaml"))[-1]
    main(["test", f"--config={config}", f"--ckpt_path={BEST}"])
    write("c.csv", ["smiles", "z"], [(text, "ab"["N" in text]) for text in SMILES])
    tuned = PadlightCLI(args=fit_words("c.csv", "--init_from=a.ckpt", targets="[z]")).model
    moved = (tuned.model.atoms.table.weight - old["model.atoms.table.weight"]).abs().max()
    assert list(tuned.columns) == ["z"] and 0 < moved < 0.05


def test_codes_are_refused_with_the_options_that_settle_them(capsys):
    write("t.csv", ["smiles", "y"], [(text, i % 3) for i, text in enumerate(SMILES)])
    choices = re.findall(r"classes=(\{.*?})", refusal(capsys, main, fit_words("t.csv")))
    found = [PadlightCLI(args=fit_words("t.csv", f"--data.dataset.classes={each}")).model for each in choices]
    assert [each.columns["y"].classes for each in found] == [["0", "1", "2"], []]


@slow
def test_labels_of_one_class_have_no_auroc_and_a_sampler_is_named_by_its_class(said):
    parts = ["train"] * 48 + ["val"] * 6 + ["test"] * 6
    write("t.csv", ["smiles", "y", "set"], [(text, int(i in (3, 20, 50)), parts[i]) for i, text in enumerate(SMILES)])
    sampler = "--data.sampler=torch_geometric.loader.ImbalancedSampler"
    fitted = PadlightCLI(args=fit_words("t.csv", "--data.split_column=set", sampler))
    assert sum(batch.y[batch.graph_mask].sum() for batch in fitted.datamodule.train_dataloader()) > 12
    tested = PadlightCLI(args=["test", "--ckpt_path", BEST])
    assert "val_y_auroc" in fitted.model.metric_results
    assert {*tested.trainer.callback_metrics} == {*tested.model.metric_results} == {"test_loss", "test_y_accuracy"}
    assert said == ["test_y_auroc has no value, since all of the labels are of one class, and it compares two."]


@slow
def test_the_snippet_of_the_docs_predicts_any_spelling_as_the_command_does():
    pytest.importorskip("onnxscript")
    root = EXAMPLES.parent
    write("train.csv", ["smiles", "logS", "weight"], [(text, len(text) / 2, len(text) / 3) for text in SMILES])
    write("new.csv", ["smiles"], [["C[C@H](N)C(=O)O"], ["N[C@@H](C)C(=O)O"], ["OC(=O)[C@@H](N)C"]])
    commands = re.findall(r"^padlight (\w+ +--.*)$", (root / "README.md").read_text("utf-8"), re.MULTILINE)
    for command in commands:
        words = shlex.split(command.replace("examples/", f"{EXAMPLES.as_posix()}/"), comments=True)
        main([*words, *["--trainer.max_epochs=1"] * (words[0] == "fit")])
    (snippet,) = re.findall(r"```py\n(import[^`]*onnxruntime[^`]*)```", (root / "docs" / "cli.md").read_text("utf-8"))
    names = {}
    exec(snippet, names)
    predicted = [float(row["logS"]) for row in read("out.csv")]
    assert predicted == pytest.approx([names["log_s"].item()] * 3, rel=1e-5)


def fit_graph(name, *options):
    return PadlightCLI(args=["fit", f"--config={EXAMPLES / name}.yaml", "--data.data.path=.", *options])


def write_people():
    draw = random.Random(0)
    ages = [draw.randrange(20, 70) for _ in range(400)]
    rows = [(i, age, round(draw.gauss(50000, 15000)), ("junior", "senior")[age > 45]) for i, age in enumerate(ages)]
    write("nodes.csv", ["id", "age", "income", "role"], rows)
    write("edges.csv", ["source", "target"], [draw.sample(range(400), 2) for _ in range(800)])


def accuracy_on(folder):
    main(["predict", f"--ckpt_path={NODES}", f"--input={folder}", "--output=out.csv", "--overwrite"])
    rows = read("out.csv")
    return sum(row["role"] == row["predicted_role"] for row in rows) / len(rows)


def test_features_are_standardised_by_the_training_rows():
    write_people()
    fit_graph("csv_nodes", "--data.data.targets=[role]", "--trainer.max_epochs=1")
    task, graph = padlight.TableTask.load_from_checkpoint(NODES).eval(), GraphCSV(".", ["role"])[0]
    model, trained = GraphSAGE(2, 64, 2).eval(), graph.x[graph.train_mask]
    model.load_state_dict(task.model.state_dict())
    expected = task.head(model((graph.x - trained.mean(0)) / trained.std(0, unbiased=False), graph.edge_index))
    torch.testing.assert_close(task(graph)["role"], expected)


@slow
def test_features_in_their_own_units_are_learned_and_exported():
    write_people()
    fit_graph("csv_nodes", "--data.data.targets=[role]")
    assert accuracy_on(".") >= 0.97
    main(["export", f"--ckpt_path={NODES}", "--output=model.pt2"])
    graph = GraphCSV(".", ["role"])[0]
    inputs = {"x": graph.x, "edge_index": graph.edge_index, "batch": torch.zeros(400, dtype=torch.long)}
    output = torch.export.load("model.pt2").module()(**inputs)["output_role"]
    assert output.argmax(1).tolist() == [row["predicted_role"] == "senior" for row in read("out.csv")]


@slow
def test_a_traced_fit_standardises_as_the_eager_one():
    write_people()
    options = ["--data.data.features=[age, income]", "--trainer.max_epochs=2", "--trainer.precision=64-true"]
    eager = fit_graph("csv_links", *options).model
    traced = fit_graph(
        "csv_links", *options, "--trainer.strategy=padlight.StaticStrategy", "--trainer.strategy.compile=false"
    )
    torch.testing.assert_close(traced.model.state_dict(), eager.state_dict())
    torch.testing.assert_close(eager.scaling["x"].mean.float(), GraphCSV(".", features=["age", "income"])[0].x.mean(0))


def write_stars(folder, hubs, name):
    Path(folder).mkdir(exist_ok=True)
    write(f"{folder}/nodes.csv", ["id", "role"], [(f"{name}{i}", ("leaf", "hub")[i < hubs]) for i in range(6 * hubs)])
    write(
        f"{folder}/edges.csv",
        ["source", "target"],
        [(f"{name}{i % hubs}", f"{name}{i}") for i in range(hubs, 6 * hubs)],
    )


@slow
def test_roles_are_learned_without_features_and_carry_over_to_another_graph():
    write_stars(".", 10, "a")
    write_stars("other", 30, "b")
    fit_graph("csv_nodes", "--data.data.targets=[role]")
    assert accuracy_on(".") == accuracy_on("other") == 1
    scores = PadlightCLI(args=["test", f"--ckpt_path={NODES}", "--input=other"]).model.metric_results
    assert scores["test_role_accuracy"] == 1


@slow
def test_communities_and_their_links_are_learned_without_features():
    draw = random.Random(0)
    pairs = [(i, draw.randrange(i % 4, 400, 4) if n else draw.randrange(400)) for i in range(400) for n in range(6)]
    write("edges.csv", ["source", "target"], pairs)
    assert fit_graph("csv_links").model.metric_results["val_auroc"] > 0.7
    write("nodes.csv", ["id", "role"], [(i, "abcd"[i % 4]) for i in range(400)])
    assert fit_graph("csv_nodes", "--data.data.targets=[role]").model.metric_results["val_role_accuracy"] > 0.9


def test_a_model_of_format_2_refuses_features_that_it_never_saw():
    pytest.importorskip("rdkit")
    task = padlight.TableTask.load_from_checkpoint(Path(__file__).parent / "format_2" / "molecules" / "best.ckpt")
    write("new.csv", ["smiles"], [["N[C@@H](C)C(=O)O"]])
    with pytest.raises(ValueError, match="version=1"):
        trainer().predict(task, padlight.PaddedDataModule(pred_dataset=MoleculeCSV("new.csv")))
    assert trainer().predict(task, padlight.PaddedDataModule(pred_dataset=MoleculeCSV("new.csv", version=1)))


def parts_of(name, version, *keys):
    rows = read(f"runs/{name}/lightning_logs/version_{version}/split.csv")
    return {part: {frozenset(row[key] for key in keys) for row in rows if row["split"] == part} for part in PARTS}


@slow
def test_fine_tuning_on_a_grown_file_scores_no_molecule_that_was_trained_on(fitted, said):
    shutil.copy(BEST, "a.ckpt")
    write("c.csv", ["smiles", "y"], [(text, len(text) / 2) for text in SMILES[::-1]])
    main(fit_words("c.csv", "--init_from=a.ckpt"))
    first, second = (parts_of("molecules", version, "smiles") for version in (0, 1))
    assert second["test"] and not first["train"] & (second["val"] | second["test"])
    tested = PadlightCLI(args=["test", f"--ckpt_path={BEST}"]).trainer.test_dataloaders
    assert sum(int(batch.graph_mask.sum()) for batch in tested) == len(second["test"])
    main(fit_words("c.csv", f"--ckpt_path={BEST}", "--trainer.max_epochs=2"))
    assert parts_of("molecules", 2, "smiles") == second and not any("flatter" in line for line in said)


@slow
@pytest.mark.parametrize("name", ["csv_nodes", "csv_links"])
def test_fine_tuning_on_a_grown_graph_scores_nothing_that_was_trained_on(name, said):
    write_people()
    best, option = f"runs/{name}/best.ckpt", "features=[age]" if name == "csv_links" else "targets=[role]"
    options = [f"--data.data.{option}", "--trainer.max_epochs=1"]
    fit_graph(name, *options)
    shutil.copy(best, "a.ckpt")
    for path, row in (("nodes.csv", "new,30,1,junior"), ("edges.csv", "new,0")):
        header, rest = Path(path).read_text().split("\n", 1)
        Path(path).write_text(f"{header}\n{row}\n{rest}")
    if name == "csv_nodes":
        main(["test", "--ckpt_path=a.ckpt", "--input=."])
        assert "320 of the 401 test rows have the id of a node that is trained on" in said.pop()
    tuned = fit_graph(name, *options, "--init_from=a.ckpt")
    keys = ["id"] if name == "csv_nodes" else ["source", "target"]
    first, second = (parts_of(name, version, *keys) for version in (0, tuned.trainer.logger.version))
    assert second["test"] and not first["train"] & (second["val"] | second["test"])
    tested = PadlightCLI(args=["test", f"--ckpt_path={best}"])
    assert tested.datamodule._seeds["test"].given == tuned.datamodule._seeds["test"].given
    assert not any("flatter" in line for line in said)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_second_fit_in_python_scores_no_molecule_that_the_first_was_trained_on(is_loaded):
    pytest.importorskip("rdkit")
    write("a.csv", ["smiles", "y"], [(text, len(text) / 2) for text in SMILES[:30]])
    write("b.csv", ["smiles", "y"], [(text, len(text) / 2) for text in SMILES[::-1]])
    first, second = (padlight.PaddedDataModule(dataset=MoleculeCSV(path, ["y"])) for path in ("a.csv", "b.csv"))
    task, fit = padlight.TableTask(GraphSAGE(9, 2, 1), pool="sum"), trainer(max_epochs=1)

    def molecules(loader, texts):
        return {texts[number] for number in loader.ids}

    fit.fit(task, first)
    known, drawn = molecules(first.train_dataloader(), SMILES), molecules(second.test_dataloader(), SMILES[::-1])
    if is_loaded:
        fit.save_checkpoint("a.ckpt")
        task = padlight.TableTask.load_from_checkpoint("a.ckpt", model=GraphSAGE(9, 2, 1), pool="sum")
    for _ in range(2):  # Going on with the same data changes nothing.
        trainer(max_epochs=1).fit(task, second)
        assert drawn & known and molecules(second.test_dataloader(), SMILES[::-1]) == drawn - known
        assert not molecules(second.val_dataloader(), SMILES[::-1]) & known


def test_any_module_keeps_to_the_classes_that_it_was_trained_on():
    pytest.importorskip("rdkit")
    write("a.csv", ["smiles", "kind"], [(text, ("hi", "lo")[i % 2]) for i, text in enumerate(SMILES[:8])])
    write("b.csv", ["smiles", "kind"], [(text, "lo") for text in SMILES[8:12]])
    task = padlight.GraphTask(
        GraphSAGE(9, 1, 1), padlight.Target("y", "graph", torch.nn.BCEWithLogitsLoss()), pool="sum"
    )
    trainer(max_epochs=1).fit(task, padlight.PaddedDataModule(MoleculeCSV("a.csv", ["kind"])))
    with pytest.raises(ValueError, match=r"trained on \{'kind': \['hi', 'lo']}"):
        trainer().test(task, padlight.PaddedDataModule(test_dataset=MoleculeCSV("b.csv", ["kind"])))


@slow
def test_the_masks_of_the_edges_split_the_links():
    rows = [(i, (i + step) % 40, int(i > 3), int(i < 2), int(i in (2, 3))) for i in range(40) for step in (1, 2)]
    write("edges.csv", ["source", "target", "train_mask", "val_mask", "test_mask"], rows)
    fit_graph("csv_links", "--trainer.max_epochs=1")
    split = read("runs/csv_links/lightning_logs/version_0/split.csv")
    assert [row["split"] for row in split] == ["val"] * 4 + ["test"] * 4 + ["train"] * 72
