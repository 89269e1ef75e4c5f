"""Steps that are replayed from the epoch's plan, whose batches are built only if Python looks into them."""

import copy
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback
from torch_geometric.data import Batch
from torch_geometric.datasets import FakeHeteroDataset

from padlight import PaddedDataModule, StaticStrategy, create_dataloader
from padlight.batching.padding.deferred import StepChunk
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.resident import ResidentTable
from padlight.batching.schema.field_names import fields_of
from padlight.masking import metrics
from padlight.runtimes.packing import cloned, stacked
from padlight.training.run import epoch_metrics

from cuda_double import OnRecordedGraphs, RecordedGraphs, Traffic
from ipu_support import Plain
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


class Calls(Callback):
    """The launches and the host's reads from the end of each call to the end of the next, in the last epoch."""

    def __init__(self):
        self.traffic, self.launches, self.reads, self.losses = None, [], [], []

    def on_train_epoch_start(self, run, module):
        if run.current_epoch == run.max_epochs - 1:
            self.traffic = Traffic(run.strategy.graphs, module).start()

    def on_train_batch_end(self, run, module, outputs, *args):
        if self.traffic is not None:
            self.losses.append(outputs)
            self.launches.append(self.traffic.launches[:])
            self.reads += self.traffic.reads
            self.traffic.launches.clear()

    def on_train_end(self, *args):
        self.traffic.stop()


def watched_calls(iterations, count, epochs):
    calls, data = Calls(), [graph.apply(lambda t: t.float() if t.is_floating_point() else t) for graph in graphs(count)]
    run = trainer(max_epochs=epochs, strategy=OnRecordedGraphs(False, iterations), callbacks=[calls])
    run.fit(Module(Plain(), dtype=torch.float32), PaddedDataModule(data, batch_size=2))
    return calls


@needs_capture
@pytest.mark.parametrize(("iterations", "further"), [(1, []), (3, ["mean.default"])])
def test_outside_its_graph_a_call_copies_in_and_out_and_averages_its_losses(iterations, further):
    calls = watched_calls(iterations, 18, epochs=2)
    assert calls.launches[-1] == ["copy_.default", "_foreach_copy_.default", *further]
    for outputs in calls.losses:
        losses = outputs.get("micro_batches", [outputs["loss"]])
        close(outputs["loss"], torch.stack(losses).mean(), 1e-6)
        assert losses[0].untyped_storage().nbytes() <= iterations * 3 * 4  # It keeps no predictions alive.


@needs_capture
@pytest.mark.parametrize(("epochs", "most_entries", "waits"), [(2, 1 << 22, False), (1, 1 << 22, True), (2, 20, True)])
def test_metrics_are_fed_within_an_epoch_only_at_first_or_to_save_memory(monkeypatch, epochs, most_entries, waits):
    monkeypatch.setattr(metrics, "MAX_WAITING_ENTRIES", most_entries)
    for module in (metrics, epoch_metrics):
        monkeypatch.setattr(module, "STEPS_IN_A_BUNDLE", 4)
    assert bool(watched_calls(1, 26, epochs).reads) == waits


@pytest.mark.parametrize("most_entries", [1 << 22, 45])
def test_bundling_steps_changes_no_epoch_value(monkeypatch, most_entries):
    expected = fitted()[1]
    monkeypatch.setattr(metrics, "MAX_WAITING_ENTRIES", most_entries)
    for module in (metrics, epoch_metrics):
        monkeypatch.setattr(module, "STEPS_IN_A_BUNDLE", 5)
    close(fitted()[1], expected, 1e-6)


def test_only_evenly_spaced_scalars_are_stacked_as_a_view():
    rows = torch.arange(12.0).view(4, 3)
    assert stacked(rows[:, 1].unbind()).data_ptr() == rows[0, 1].data_ptr()
    for picked in ([1, 4, 7], [1, 4, 8], [7, 4, 1], [1, 1], [5], [0, 2, 2, 4]):
        assert stacked([rows.view(-1)[place] for place in picked]).tolist() == picked
    assert stacked([rows[0, 0], (rows + 20)[0, 1]]).tolist() == [0, 21]


@needs_capture
def test_outputs_of_any_dtype_and_size_are_cloned():
    outputs = [torch.randn(2, 3), torch.rand(2, 5) > 0.5, torch.ones(2, 0, dtype=torch.int64), torch.ones(1, 1).half()]
    copies = cloned(outputs)
    close(copies, outputs, 0)
    assert not {each.data_ptr() for each in copies} & {each.data_ptr() for each in outputs} - {0}
