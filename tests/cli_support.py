"""Small configs, and the command run in this process."""

from pathlib import Path

import pytest
import yaml

from padlight.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
FAKE = {"class_path": "torch_geometric.datasets.FakeDataset"}
SMALL = {"avg_num_nodes": 60, "avg_degree": 4, "num_channels": 7}
MANY = {**SMALL, "num_graphs": 20, "avg_num_nodes": 6, "num_channels": 12, "num_classes": 2}


def small(name):
    """An example on data that needs no download, run eagerly for one epoch."""
    config = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text("utf-8"))
    config["trainer"].update(max_epochs=1, strategy="auto")
    if name == "graphs":
        config["data"]["dataset"] = {**FAKE, "init_args": MANY}
    elif name == "heterogeneous":
        config["data"]["dataset"]["init_args"]["num_graphs"] = 20
    else:
        split = {"class_path": "torch_geometric.transforms.RandomNodeSplit", "init_args": {"num_val": 9, "num_test": 9}}
        config["data"]["init_args"]["data"] = {**FAKE, "init_args": {**SMALL, "num_classes": 7, "transform": split}}
    return config


def run(subcommand, config, *options):
    Path("run.yaml").write_text(yaml.safe_dump(config), "utf-8-sig")
    main([subcommand, "--config", "run.yaml", *options])


def refusal(capsys, command, *args):
    """The message with which the command fails."""
    with pytest.raises(SystemExit) as stop:
        command(*args)
    assert stop.value.code
    return capsys.readouterr().err
