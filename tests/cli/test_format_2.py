"""The runs of release 0.2.0 on CSV files open whole, give that release's numbers, and resume.

That release wrote all in ``format_2`` but the input files, and computed ``RESULTS``. Never change either.
"""

import shutil
from pathlib import Path

import lightning as L
import pytest

from padlight import MaskedStepMixin, PaddedDataModule, TableTask
from padlight.cli import PadlightCLI, main
from padlight.datasets import MoleculeCSV

from cli_support import refusal
from support import trainer

pandas = pytest.importorskip("pandas")

FOLDER = Path(__file__).parent / "format_2"
# The test loss, and the steps and the training loss after a second epoch. The negatives of links are drawn anew.
RESULTS = {
    "molecules": (1.0431101661204965, 8, 0.8740712618003567),
    "csv_nodes": (1.163015365600586, 8, 1.105227562689012),
    "csv_links": (0.7447171211242676, 2, None),
}
slow = pytest.mark.slow


@pytest.fixture(params=["molecules", pytest.param("csv_nodes", marks=slow), pytest.param("csv_links", marks=slow)])
def run(request):
    if request.param == "molecules":
        pytest.importorskip("rdkit")
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    return request.param


def assert_same_table(found, expected):
    pandas.testing.assert_frame_equal(pandas.read_csv(found), pandas.read_csv(expected), rtol=1e-5)


def test_the_checkpoint_alone_predicts_and_scores_as_its_release_did(run):
    main(["predict", f"--ckpt_path={run}/best.ckpt", "--output=out.csv"])
    assert_same_table("out.csv", f"{run}/predicted.csv")
    tested = PadlightCLI(args=["test", f"--ckpt_path={run}/best.ckpt"])
    assert float(tested.model.metric_results["test_loss"]) == pytest.approx(RESULTS[run][0], rel=1e-5)


@slow
def test_the_saved_config_resumes_on_the_same_split(run):
    words = [f"--config={run}/config.yaml", f"--ckpt_path={run}/best.ckpt", "--trainer.max_epochs=2"]
    resumed = PadlightCLI(args=["fit", *words])
    _, steps, loss = RESULTS[run]
    assert resumed.trainer.global_step == steps
    assert loss is None or float(resumed.model.metric_results["train_loss"]) == pytest.approx(loss, rel=1e-5)
    assert_same_table(f"runs/{run}/lightning_logs/version_0/split.csv", f"{run}/split.csv")


@slow
def test_its_digests_still_tell_that_the_data_has_changed(run, capsys):
    for path, old, new in (("molecules.csv", "\nOC1CC1,", "\nSC1CC1,"), ("graph/nodes.csv", "\nn4,1,", "\nn4,2,")):
        Path(path).write_text(Path(path).read_text("utf-8").replace(old, new), "utf-8")
    words = ["fit", f"--config={run}/config.yaml", f"--ckpt_path={run}/best.ckpt", "--trainer.max_epochs=2"]
    message = refusal(capsys, main, words)
    assert "training data has changed" in message or "not the dataset" in message


class Own(MaskedStepMixin, L.LightningModule):
    """The weights and the steps of a task, without its checks of the data."""

    def __init__(self, task):
        super().__init__()
        self.model, self.head, self.forward = task.model, task.head, task.forward
        self.configure_targets, self.configure_optimizers = task.configure_targets, task.configure_optimizers


@pytest.mark.parametrize("is_own", [False, True], ids=["task", "own module"])
@pytest.mark.parametrize("run", ["molecules"], indirect=True)
def test_resuming_in_python_names_the_version_that_splits_as_its_release_did(run, is_own):
    """The file has classes and no stereocentre, so only its split depends on the version."""

    def data(**version):
        dataset = MoleculeCSV("molecules.csv", ["weight", "kind"], **version)
        return PaddedDataModule(dataset=dataset, split_group="scaffold", batch_size=8)

    def resumed(**version):
        task, fit = TableTask.load_from_checkpoint(path), trainer(max_epochs=2)
        fit.fit(Own(task) if is_own else task, data(**version), ckpt_path=path)
        return fit

    path = f"{run}/best.ckpt"
    with pytest.raises(ValueError, match="version=1"):
        resumed()
    assert resumed(version=1).global_step == RESULTS[run][1]
    # A test takes the split from the checkpoint, and so needs no version.
    (scores,) = trainer().test(TableTask.load_from_checkpoint(path), data(), verbose=False)
    assert scores["test_loss"] == pytest.approx(RESULTS[run][0], rel=1e-5)
