"""Steps that are replayed from the epoch's plan, whose batches are built only if Python looks into them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Batch
from torch_geometric.datasets import FakeHeteroDataset

from padlight import PaddedDataModule, StaticStrategy, create_dataloader
from padlight.batching.padding.deferred import StepChunk
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.resident import ResidentTable
from padlight.batching.schema.field_names import fields_of

from cuda_double import OnRecordedGraphs, RecordedGraphs
from support import Module, close, graphs, trainer

needs_capture = pytest.mark.skipif(torch.__version__ < "2.11", reason="CUDA graphs need torch 2.11")


def with_further_axes():
    data = graphs(23)
    for graph in data:
        graph.face = torch.randint(graph.num_nodes, (3, graph.number % 5))
        graph.pair = torch.randn(2, 3)
    return {"dataset": data, "follow_batch": ["edge_attr"], "levels": {"pair": "graph"}}


def with_types():
    return {"dataset": list(FakeHeteroDataset(11, 2, 3, avg_num_nodes=5, avg_degree=2, edge_dim=2))}


@pytest.mark.parametrize("options", [with_further_axes, with_types])
def test_a_resident_table_gives_the_real_rows_of_every_field(options):
    loader = create_dataloader(**options(), batch_size=4, shuffle=True)
    table = ResidentTable(loader.gather, torch.device("cpu"))
    for batch in loader:
        real = {key: value for key, value in fields_of(real_rows(batch)).items() if torch.is_tensor(value)}
        ids = np.pad(batch._padding.ids, (0, loader.sizes["graph"] - len(batch._padding.ids)), constant_values=-1)
        for key, (found,) in table.gather(torch.from_numpy(ids)[None], loader.sizes, list(real)).items():
            assert found.shape == fields_of(batch)[key].shape
            close(found[tuple(map(slice, real[key].shape))], real[key], 0)


class Annealed(Module):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch) * (1 + 0.1 * self.current_epoch)
        self.log("size", batch.x.sum() / batch.num_nodes, on_step=False, on_epoch=True)
        return loss


def count_built(monkeypatch):
    built, build = [], StepChunk.build
    monkeypatch.setattr(StepChunk, "build", lambda *args: built.append(None) or build(*args))
    return built


def fitted(strategy=None, **options):
    torch.manual_seed(0)
    module = Annealed(dtype=torch.float32)
    data = [graph.apply(lambda t: t.float() if t.is_floating_point() else t) for graph in graphs(48)]
    run = trainer(max_epochs=3, **({"strategy": strategy} if strategy else {}), **options)
    run.fit(module, PaddedDataModule(data, data[:20], batch_size=4))
    return module.state_dict(), dict(run.callback_metrics)


@pytest.mark.parametrize(
    ("strategy", "iterations", "free_bytes"),
    [
        (StaticStrategy, 1, None),
        pytest.param(OnRecordedGraphs, 5, 1 << 30, marks=needs_capture),
        pytest.param(OnRecordedGraphs, 1, 0, marks=[needs_capture, pytest.mark.slow]),
    ],
)
def test_planned_steps_equal_eager_ones(monkeypatch, strategy, iterations, free_bytes):
    monkeypatch.setattr(RecordedGraphs, "free_bytes", lambda self: free_bytes)
    built = count_built(monkeypatch)
    close(fitted(strategy(False, iterations)), fitted(), 1e-4)
    assert len(built) <= 3  # One for each trace, of 53 batches.


def test_a_hook_gets_the_real_batch_whenever_it_looks_and_its_edit_counts():
    kept = []

    def edit_some(run, module, batch, index):
        kept.append(batch)
        if index % 5 == 3:
            batch.y = batch.y + 1

    def run(strategy):
        kept.clear()
        found = fitted(strategy, callbacks=[LambdaCallback(on_train_batch_start=edit_some)], limit_val_batches=0)
        assert all(isinstance(batch, Batch) for batch in kept)
        return found, [copy.copy(kept[1]).x, pickle.loads(pickle.dumps(kept[2])).x, kept[4]["x"], len(kept[5])]

    close(run(StaticStrategy(compile=False)), run(None), 1e-4)


class Launches(TorchDispatchMode):
    """Notes the operators that would start work on a device, outside a replay."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view and "empty" not in str(func):
            self.found.append(func.__name__)
        return func(*args, **(kwargs or {}))


@needs_capture
def test_a_call_is_one_copy_in_one_replay_and_a_copy_out_for_each_dtype(monkeypatch):
    launches, stock = Launches(), OnRecordedGraphs.training_step
    monkeypatch.setattr(RecordedGraphs, "capture", lambda self, work: (lambda: launches.found.append("replay"), work()))

    def watched(strategy, *args):
        launches.found.clear()
        with launches:
            return stock(strategy, *args)

    monkeypatch.setattr(OnRecordedGraphs, "training_step", watched)
    data = [graph.apply(lambda t: t.float() if t.is_floating_point() else t) for graph in graphs(48)]
    run = trainer(max_steps=5, strategy=OnRecordedGraphs(False))
    run.fit(Module(dtype=torch.float32), PaddedDataModule(data, batch_size=4))
    assert launches.found == ["_foreach_copy_.default", "replay", "clone.default", "clone.default"]  # The last step's.
