"""No command loses a model, replaces a file, or runs other weights or another model than were trained."""

import csv
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.datasets import FakeDataset

from padlight import GraphTask
from padlight.cli import PadlightCLI, main

from cli_support import EXAMPLES, MANY, refusal, run, small

BEST = "runs/graphs/best.ckpt"
OWN = "runs/graphs/lightning_logs/version_{}/checkpoints/best.ckpt"
FORMAT_1, FORMAT_1_LOSS = Path(__file__).parent / "format_1", 1.4678126441107855
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Made with another pool and another split than the config's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("first"))
        patch.setattr("sys.argv", ["padlight"])
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")
        cli = command("fit", "--model.pool=max", "--data.seed=1")
        loader = cli.datamodule.test_dataloader()
        return Path.cwd(), cli.model.eval(), Batch.from_data_list(list(loader.dataset))


@pytest.fixture
def fitted(first_run):
    Path(BEST).parent.mkdir(parents=True)
    shutil.copy(first_run[0] / BEST, BEST)
    return first_run[1:]


def command(subcommand, *options, config="graphs"):
    Path("run.yaml").write_text(yaml.safe_dump(small(config)), "utf-8")
    return PadlightCLI(args=[subcommand, "--config", "run.yaml", *options])


def loss_of(cli):
    return float(cli.trainer.callback_metrics["test_loss"])


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def edited(change):
    checkpoint = torch.load(BEST, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, "theirs.ckpt")
    return "theirs.ckpt"


def test_a_checkpoint_alone_gives_its_model_and_its_test_graphs(fitted):
    model, graphs = fitted
    expected = float(model.targets.loss(model(graphs), graphs.y).detach())
    assert loss_of(PadlightCLI(args=["test", "--ckpt_path", BEST])) == pytest.approx(expected)
    # The config's own seed would split otherwise, and the learning rate is no part of the model.
    other = command("test", "--ckpt_path", BEST, "--model.pool=max", "--model.optimizer.lr=1")
    assert loss_of(other) == pytest.approx(expected)
    loaded = GraphTask.load_from_checkpoint(BEST).eval()
    torch.testing.assert_close(loaded(graphs), model(graphs))
    assert loaded.configure_optimizers()["optimizer"].defaults["lr"] == 3e-3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ([], "model.pool is 'sum' here and 'max' there"),
        pytest.param(["--model.pool=max", "--model.model.act=tanh"], "model.model.act is 'tanh'", marks=slow),
        pytest.param(["--model.pool=max", "--model.targets.key=z"], "model.targets.key is 'z'", marks=slow),
        pytest.param(["--model.pool=max", "--model.model.dict_kwargs.more=1"], "more is set here only", marks=slow),
        (["--model.pool=max", "--data.dataset.num_graphs=19"], "not the dataset that the checkpoint was trained on"),
    ],
)
def test_another_model_or_dataset_is_refused_by_name(fitted, options, named, capsys):
    assert named in refusal(capsys, run, "test", small("graphs"), "--ckpt_path", BEST, *options)


def test_python_refuses_another_pool_too(fitted):
    with pytest.raises(ValueError, match="pool is 'MeanAggregation' here and 'MaxAggregation' there"):
        GraphTask.load_from_checkpoint(BEST, pool="mean")


def test_each_fit_keeps_its_own_checkpoint_and_says_how_to_test_it(fitted, capsys):
    earlier = weights(BEST)
    shutil.copy(edited(lambda checkpoint: checkpoint.pop("padlight")), BEST)  # The only copy, as in format 1.
    run("fit", small("graphs"))
    first = weights(BEST)
    # Without validation, the monitored loss never comes.
    run("fit", small("graphs"), "--data.split=[0.8,0,0.2]", "--model.lr_scheduler=null")
    torch.testing.assert_close(weights("runs/graphs/earlier-best.ckpt"), earlier)
    torch.testing.assert_close(weights(OWN.format(0)), first)
    torch.testing.assert_close(weights(OWN.format(1)), weights(BEST))
    assert not torch.equal(weights(BEST)["head.weight"], first["head.weight"])
    assert len(list(Path("runs").rglob("*.ckpt"))) == 4
    printed = shlex.split(re.findall("Test it with: padlight (.*)", capsys.readouterr().out)[-1])
    assert printed == ["test", "--ckpt_path", OWN.format(1)] and loss_of(PadlightCLI(args=printed)) > 0


@slow
def test_a_resumed_fit_that_does_not_improve_keeps_its_best_whatever_ran_between(capsys):
    run("fit", small("graphs"))
    run("fit", small("graphs"), "--seed_everything=1")
    run("fit", small("graphs"), "--ckpt_path", OWN.format(0))
    for path in (BEST, OWN.format(2)):
        torch.testing.assert_close(weights(path), weights(OWN.format(0)))


def test_the_saved_config_of_a_resumed_fit_does_not_score_the_weights_from_before(fitted, capsys):
    run("fit", small("graphs"), "--model.pool=max", "--data.seed=1", "--ckpt_path", BEST, "--trainer.max_epochs=2")
    saved = "runs/graphs/lightning_logs/version_0/config.yaml"
    assert "what its fit resumed from" in refusal(capsys, main, ["test", "--config", saved])


@pytest.mark.parametrize("options", [[], ["--ckpt_path=last"]])
@pytest.mark.parametrize(
    "subcommand", [pytest.param("validate", marks=slow), pytest.param("test", marks=slow), "predict"]
)
@pytest.mark.filterwarnings("ignore:.*no last checkpoint")
def test_random_weights_are_not_evaluated(subcommand, options, capsys):
    options = options + ["--output=out.csv"] * (subcommand == "predict")
    assert "random" in refusal(capsys, run, subcommand, small("graphs"), *options) and not os.path.exists("out.csv")


def test_no_file_is_replaced_unless_asked(fitted, capsys):
    Path("train.csv").write_text("mine", "utf-8")
    words = ["predict", "--ckpt_path", BEST, "--output", "train.csv"]
    assert "--overwrite" in refusal(capsys, main, words) and Path("train.csv").read_text("utf-8") == "mine"
    main([*words, "--overwrite"])
    assert Path("train.csv").read_text("utf-8").startswith('"index"')


class WithABadMolecule(InMemoryDataset):
    def __init__(self):
        super().__init__()
        graphs = [Data(x=graph.x, edge_index=graph.edge_index) for graph in FakeDataset(**MANY)[:3]]
        graphs[1] = Data(x=torch.zeros(0, 12), edge_index=torch.zeros(2, 0, dtype=torch.long))
        self.data, self.slices = self.collate(graphs)


@pytest.mark.filterwarnings("ignore:.*no nodes")
def test_a_graph_without_nodes_gets_no_number(fitted):
    own = ["--data.dataset=null", f"--data.pred_dataset={__name__}.WithABadMolecule"]
    main(["predict", "--ckpt_path", BEST, "--output", "out.csv", *own])
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8").splitlines()))
    assert [(row["index"], row["output_0"] == "") for row in rows] == [("0", False), ("1", True), ("2", False)]


def setting(section, name, value):
    return lambda checkpoint: checkpoint["padlight"]["config"][section]["init_args"].update({name: value})


SEQUENTIAL = {"input_args": "x=open('planted','w'), edge_index", "modules": []}
DOWNLOADING = {"class_path": "torch_geometric.datasets.TUDataset", "init_args": {"root": "planted", "name": "MUTAG"}}
PLANTED = {
    "a module": setting("model", "head", {"class_path": "theirs.Head"}),
    "a function": setting("model", "optimizer", "os.mkdir"),
    "another base": setting("model", "head", {"class_path": "torch.utils.tensorboard.SummaryWriter"}),
    "a file": setting("model", "head", "more"),
    "a key": setting("model", "head.class_path", "theirs"),
    "code": setting("model", "model", {"class_path": "torch_geometric.nn.Sequential", "init_args": SEQUENTIAL}),
    "a class as text": setting("data", "levels", {"root": '{"class_path": "logging.FileHandler"}'}),
    "a folder in a list": setting("data", "follow_batch", [DOWNLOADING]),
    "a folder": setting("data", "dataset", DOWNLOADING),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_strangers_config_runs_no_code_and_writes_no_file(fitted, name, capsys, monkeypatch):
    monkeypatch.setattr("torch_geometric.datasets.TUDataset.download", lambda self: pytest.fail("It would download."))
    Path("theirs.py").write_text("open('planted', 'w')", "utf-8")
    Path("more").write_text("class_path: theirs.Head", "utf-8")
    path = edited(PLANTED[name])
    assert "may come from anyone" in refusal(capsys, main, ["test", "--ckpt_path", path])
    if not name.startswith(("a folder", "a class as")):
        with pytest.raises(ValueError, match="may come from anyone"):
            GraphTask.load_from_checkpoint(path)
    assert not os.path.exists("planted")


def test_a_strangers_hyperparameters_are_not_built(fitted):
    Path("theirs.py").write_text("open('planted', 'w')", "utf-8")
    planted = {"_instantiator": "lightning.pytorch.cli.instantiate_module", "head": {"class_path": "theirs.Head"}}
    path = edited(lambda checkpoint: checkpoint.update(hyper_parameters=planted))
    main(["test", "--ckpt_path", path])
    assert isinstance(GraphTask.load_from_checkpoint(path).head, torch.nn.Linear) and not os.path.exists("planted")


def test_a_strangers_pickle_is_not_loaded(fitted, capsys):
    class Planting:
        def __reduce__(self):
            return os.mkdir, ("planted",)

    path = edited(lambda checkpoint: checkpoint.update(more=Planting()))
    assert "could run code" in refusal(capsys, main, ["test", "--ckpt_path", path]) and not os.path.exists("planted")


@slow
def test_a_dataset_that_is_ready_on_disk_is_read_through_the_checkpoint_alone():
    raw = Path("data/MUTAG/raw")
    raw.mkdir(parents=True)
    files = {
        "A": [f"{node + 1}, {(node ^ 1) + 1}" for node in range(40)],
        "graph_indicator": [node // 2 + 1 for node in range(40)],
        "graph_labels": [graph % 2 for graph in range(20)],
        "node_labels": [node % 7 for node in range(40)],
    }
    for name, lines in files.items():
        (raw / f"MUTAG_{name}.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    main(["fit", "--config", str(EXAMPLES / "graphs.yaml"), "--trainer.max_epochs=1", "--trainer.strategy=auto"])
    assert loss_of(PadlightCLI(args=["test", "--ckpt_path", BEST])) > 0


def test_the_data_does_not_depend_on_the_models_size():
    Path("run.yaml").write_text(yaml.safe_dump(small("nodes")), "utf-8")
    batches = []
    for width in (4, 8):
        cli = PadlightCLI(
            run=False,
            args=["--config=run.yaml", "--model.model.in_channels=7", f"--model.model.hidden_channels={width}"],
        )
        batches.append(next(iter(cli.datamodule.test_dataloader())))
    torch.testing.assert_close(*(batch.to_dict() for batch in batches))


def test_format_1_is_tested_on_its_own_split_with_its_saved_config(capsys):
    """A transform draws the split. Never change the two files, or the loss that their release gave."""
    config, checkpoint = (["--config", str(FORMAT_1 / "config.yaml")], ["--ckpt_path", str(FORMAT_1 / "best.ckpt")])
    assert loss_of(PadlightCLI(args=["test", *config, *checkpoint])) == pytest.approx(FORMAT_1_LOSS, rel=1e-5)
    assert "supplies no config" in refusal(capsys, main, ["test", *checkpoint])
    PadlightCLI(args=["fit", *config, *checkpoint, "--trainer.max_epochs=2", "--trainer.callbacks=null"])
    (resumed,) = Path("runs").rglob("epoch*.ckpt")
    tested = [
        PadlightCLI(args=["test", *each]).datamodule for each in ([*config, *checkpoint], ["--ckpt_path", str(resumed)])
    ]
    assert torch.equal(*(data.test_dataloader().seeds.ids for data in tested))


class Doubled(GraphTask):
    def forward(self, batch):
        return 2 * super().forward(batch)


def test_a_resumed_fit_of_ones_own_class_without_validation_or_logger_prints_a_command_for_its_last_weights(capsys):
    config = small("graphs")
    config["model"] = {"class_path": f"{__name__}.Doubled", "init_args": {**config["model"], "lr_scheduler": None}}
    config["data"]["split"], config["trainer"]["logger"] = [0.8, 0, 0.2], False
    del config["trainer"]["callbacks"][0]["init_args"]["dirpath"]
    run("fit", config)
    run("fit", config, "--ckpt_path=runs/graphs/run/best.ckpt", "--trainer.max_epochs=3")
    first, second = map(shlex.split, re.findall("Test it with: padlight (.*)", capsys.readouterr().out))
    assert [torch.load(each[-1], weights_only=True)["global_step"] for each in (first, second)] == [1, 3]
    assert str(PadlightCLI(args=["test", *second[3:], *second[1:3]]).trainer.ckpt_path) == second[-1]
    with pytest.raises(TypeError, match="Doubled"):
        GraphTask.load_from_checkpoint(second[-1])
