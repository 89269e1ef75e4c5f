from pathlib import Path

import pytest
import torch

from cli_support import run, small

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("batch_size", [None, 16])
def test_the_whole_graph_is_one_step_unless_the_config_gives_a_batch_size(batch_size):
    config = small("links")
    del config["data"]["init_args"]["batch_size"]
    config["data"]["init_args"].update(loader="full", **{"batch_size": batch_size} if batch_size else {})
    run("fit", config)
    steps = torch.load(Path("runs/links/best.ckpt"))["global_step"]
    assert steps > 1 if batch_size else steps == 1


def test_disjoint_samples_can_be_inspected(capsys):
    run("inspect", small("nodes"), "--data.disjoint=true")
    assert "Exact under padding" in capsys.readouterr().out
