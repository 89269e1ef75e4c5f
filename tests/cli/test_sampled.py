import pytest
import torch

from padlight import PaddedNodeDataModule
from padlight.cli.measuring import step_rows

from cli_support import run, small
from sampling_support import timed_graph


@pytest.mark.slow
def test_the_whole_graph_is_one_step_if_the_config_gives_no_batch_size():
    config = small("links")
    del config["data"]["init_args"]["batch_size"]
    run("fit", config, "--data.loader=full")
    assert torch.load("runs/links/best.ckpt")["global_step"] == 1


def test_disjoint_samples_are_inspected_by_the_axes_of_their_budget():
    loader = PaddedNodeDataModule(timed_graph(), num_neighbors=[2], disjoint=True).train_dataloader()
    assert step_rows(loader).keys() == {"node", "edge"}
