"""A model is scored on the split that it was trained on, or not at all."""

import lightning as L
import pytest
import torch
from torch import nn
from torch_geometric.transforms import RandomLinkSplit, RandomNodeSplit

from padlight import PaddedDataModule, PaddedLinkDataModule, PaddedNodeDataModule, Target

from process_support import start
from sampling_support import Encoder, Scorer, large_graph
from support import Module, graphs, trainer


class WithHooks(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = 1

    def on_load_checkpoint(self, checkpoint):
        self.own = checkpoint["own"]


def scored(module, data, **options):
    run = trainer()
    run.test(module, data, verbose=False, **options)
    loader = run.test_dataloaders
    if isinstance(data, PaddedDataModule):
        return loader.ids.tolist()
    return (loader.seeds.ids if isinstance(data, PaddedNodeDataModule) else loader.seeds.pairs).tolist()


def fitted(module, data, path, weights_only=False):
    run = trainer(max_steps=1, limit_val_batches=0)
    run.fit(module, data)
    run.save_checkpoint(path, weights_only)
    assert "split" in torch.load(path, weights_only=True)["padlight"]
    return scored(module, data)


def many(count=20, **options):
    return PaddedDataModule(dataset=graphs(20)[:count], split=(0.5, 0.2, 0.3), **options)


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_recorded_split_holds_under_another_seed(tmp_path, weights_only):
    path, module = tmp_path / "model.ckpt", WithHooks()
    expected = fitted(module, many(seed=1), path, weights_only)
    assert scored(WithHooks(), many()) != expected
    assert scored(WithHooks(), many(), ckpt_path=path) == expected
    assert scored(WithHooks.load_from_checkpoint(path), many()) == expected
    assert scored(module, many()) == expected


def test_another_dataset_is_not_split_but_may_be_scored_whole(tmp_path):
    fitted(Module(), many(), tmp_path / "model.ckpt")
    module = Module.load_from_checkpoint(tmp_path / "model.ckpt")
    for other in (many(19), PaddedDataModule(dataset=graphs(20)[::-1])):
        with pytest.raises(ValueError, match="not the dataset that the checkpoint was trained on"):
            scored(module, other)
    assert scored(module, PaddedDataModule(test_dataset=graphs(3, seed=1))) == [0, 1, 2]
    # A new fit makes its own split the one to keep to.
    assert fitted(module, many(19), tmp_path / "tuned.ckpt") == scored(Module(), many(19))


def test_a_dataset_that_was_trained_on_whole_is_not_split_for_a_test(tmp_path):
    run = trainer(max_steps=1)
    run.fit(Module(), PaddedDataModule(graphs(20)))
    run.save_checkpoint(tmp_path / "model.ckpt")
    with pytest.raises(ValueError, match="is split otherwise"):
        scored(Module(), many(), ckpt_path=tmp_path / "model.ckpt")


def test_appended_graphs_move_no_other_to_another_split(tmp_path):
    path = tmp_path / "model.ckpt"
    expected = fitted(Module(), many(10), path)
    assert scored(Module(), many(), ckpt_path=path) == expected
    module, data = Module(), many()
    trainer(reload_dataloaders_every_n_epochs=1).fit(module, data, ckpt_path=path)
    found = scored(module, data)
    assert found[:3] == expected and len(found) == 6 and found[3] >= 10


class Drawn(torch.utils.data.Dataset):
    def __init__(self, nodes):
        self.graph = large_graph().subgraph(torch.arange(nodes))

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return RandomNodeSplit(num_val=5, num_test=10)(self.graph)


def on_nodes():
    return Module(Encoder(), Target("y", "node", nn.CrossEntropyLoss()))


def on_links():
    return Module(Scorer(), Target("edge_label", "link", nn.BCEWithLogitsLoss()))


def drawn_nodes(nodes=50, **options):
    return PaddedNodeDataModule(Drawn(nodes), loader="full", **options)


def drawn_links(nodes=50, **options):
    return PaddedLinkDataModule(Drawn(nodes).graph, link_split=RandomLinkSplit(), loader="full", **options)


@pytest.mark.parametrize(("module", "data"), [(on_nodes, drawn_nodes), (on_links, drawn_links)])
def test_a_drawn_split_of_one_graph_is_drawn_again_or_refused(tmp_path, module, data):
    path = tmp_path / "model.ckpt"
    expected = fitted(module(), data(seed=1), path)
    assert scored(module(), data()) != expected == scored(module(), data(), ckpt_path=path)
    with pytest.raises(ValueError, match="not the one that the model was trained on"):
        scored(module(), data(49, seed=1), ckpt_path=path)


def test_given_nodes_are_scored_unless_they_were_trained_on(tmp_path):
    def data(train, test):
        return PaddedNodeDataModule(large_graph(), train, input_val_nodes=[59], input_test_nodes=test, loader="full")

    path = tmp_path / "model.ckpt"
    fitted(on_nodes(), data(range(10), range(10, 20)), path)
    assert scored(on_nodes(), data(range(10), [30, 31]), ckpt_path=path) == [30, 31]
    with pytest.raises(ValueError, match="could hold what was trained on"):
        scored(on_nodes(), data(range(10, 20), range(10)), ckpt_path=path)


def fit_in_launched_processes(method):
    module = Module()
    strategy = L.pytorch.strategies.DDPStrategy(start_method=method, find_unused_parameters=True)
    run = trainer(strategy=strategy, devices=2, max_epochs=1)
    run.fit(module, many(seed=1, batch_size=5))
    assert module.metric_results["val_mae"] == run.callback_metrics["val_mae"]
    assert scored(module, many()) == scored(Module(), many(seed=1))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_launched_processes_hand_back_their_results_and_split(method):
    process = start(fit_in_launched_processes, method, environment={"GLOO_SOCKET_IFNAME": "lo"})
    process.join(200)
    assert process.exitcode == 0
