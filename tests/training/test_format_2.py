"""The checkpoints of release 0.2.0 open whole, give that release's numbers, and resume."""

from pathlib import Path

import pytest
import torch

from padlight import StaticStrategy

from stored_support import CHECKPOINTS, Stored, ending, evaluation, module_and_data, stored_trainer
from support import close

FOLDER = Path(__file__).parent / "checkpoints" / "format_2"


def stored(name):
    """The run, the checkpoint, and what the release computed."""
    return name.split(".")[0], FOLDER / f"{name}.ckpt", torch.load(FOLDER / "results.pt", weights_only=False)[name]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_predicts_and_scores_as_its_release_did(name):
    run, path, results = stored(name)
    checkpoint = torch.load(path, weights_only=torch.__version__ >= "2.6")
    assert checkpoint["padlight"]["format"] == 2
    close(Stored.load_from_checkpoint(path).state_dict(), checkpoint["state_dict"], 0)
    found, expected = evaluation(run, path), results["evaluation"]
    if run == "negatives":  # Which negatives are drawn is no part of the format.
        del found["loss"], expected["loss"]
    close(found, expected)


@pytest.mark.parametrize("is_static", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "static"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_ends_as_the_unbroken_fit_of_its_release_did(name, is_static):
    run, path, results = stored(name)
    torch.manual_seed(1)
    trainer = stored_trainer(strategy=StaticStrategy(compile=False) if is_static else "auto")
    trainer.fit(*module_and_data(run), ckpt_path=path)
    found, expected = ending(trainer), results["ending"]
    if run == "negatives":
        found, expected = found["steps"], expected["steps"]
    close(found, expected)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_its_digests_still_tell_that_the_data_has_changed(name):
    run, path, _ = stored(name)
    with pytest.raises(ValueError, match=r"training data has changed|not the dataset"):
        stored_trainer().fit(*module_and_data(run, edit=1), ckpt_path=path)


@pytest.mark.parametrize("name", ["graphs.end", "in_memory.inside"])
def test_its_split_is_kept(name):
    run, path, results = stored(name)
    module, data = module_and_data(run)
    data.seed = 4
    stored_trainer().test(module, data, ckpt_path=path, verbose=False)
    close(module.metric_results["test_loss"], results["evaluation"]["loss"])
    with pytest.raises(ValueError, match="not the dataset"):
        stored_trainer().test(*module_and_data(run, edit=1), ckpt_path=path, verbose=False)
