"""Steps are gathered only in the form that is needed, and their real rows only if Python looks into them."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import FakeHeteroDataset

from padlight import PaddedDataModule, PaddedNodeDataModule, StaticStrategy, TraceError, create_dataloader
from padlight.batching.padding.gather import DeviceTable
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import TableSteps, step_of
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
@pytest.mark.parametrize("on_device", [False, True])
def test_each_form_of_a_step_has_the_rows_of_pygs_batch(options, on_device):
    given = options()
    loader = create_dataloader(**given, batch_size=4, shuffle=True)
    loader.yields_steps = True
    table = DeviceTable(loader.checked.table, torch.device("cpu"), torch.cat) if on_device else None
    for batch in loader:
        step, real = step_of(batch), fields_of(real_rows(batch))
        graphs = [given["dataset"][index] for index in step.padding.ids]
        stock = fields_of(Batch.from_data_list(graphs, given.get("follow_batch")))
        expected = {key: value for key, value in stock.items() if torch.is_tensor(value)}
        for (key, value), fixed in zip(expected.items(), step.steps.fixed_size(list(expected), table)):
            padded, prefix = fields_of(batch)[key], tuple(map(slice, value.shape))
            assert fixed[step.number].shape == padded.shape and real[key].is_contiguous()
            close([real[key], fixed[step.number][prefix], padded[prefix]], [value] * 3, 0)


class Annealed(Module):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch) * (1 + 0.1 * self.current_epoch)
        self.log("size", batch.x.sum() / batch.num_nodes, on_step=False, on_epoch=True)
        return loss


def count_built(monkeypatch):
    built, build = [], TableSteps.batch
    monkeypatch.setattr(TableSteps, "batch", lambda *args: built.append(args[2]) or build(*args))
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
def test_an_eager_run_gathers_real_rows_and_a_static_one_fixed_size_tensors(
    monkeypatch, strategy, iterations, free_bytes
):
    monkeypatch.setattr(RecordedGraphs, "free_bytes", lambda self: free_bytes)
    built = count_built(monkeypatch)
    expected, steps = fitted(), len(built)
    assert steps > 50 and not any(padding.is_padded for padding in built)
    close(fitted(strategy(False, iterations)), expected, 1e-4)
    assert len(built) <= steps + 3  # One for each trace.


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


def through_numpy(batch):
    batch.edge_index.numpy()[1] = 0
    batch.x.numpy()[:, 0] = 1


def in_another_order(batch):
    batch.batch.data.copy_(batch.batch.flip(0))


def with_fewer_edges(batch):
    batch.edge_index, batch.edge_attr = batch.edge_index[:, ::2], batch.edge_attr[::2]


@pytest.mark.parametrize("edit", [through_numpy, in_another_order, with_fewer_edges])
@pytest.mark.slow
def test_any_edit_of_a_batch_reaches_the_step_and_later_batches_are_as_they_were(edit):
    def run(strategy):
        editing = LambdaCallback(on_train_batch_start=lambda run, module, batch, index: index == 3 and edit(batch))
        return fitted(strategy, callbacks=[editing], limit_val_batches=0)

    close(run(StaticStrategy(compile=False)), run(None), 1e-4)


class Weighted(Module):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch) * getattr(batch, "_weight", 1)


def test_a_number_beside_the_fields_is_followed_and_a_tensor_refused():
    def weights(runtime, value):
        def weigh(run, module, batch, index):
            if index == 2:
                batch._weight = value

        torch.manual_seed(0)
        module, run = Weighted(), trainer(runtime, max_epochs=1, callbacks=LambdaCallback(on_train_batch_start=weigh))
        run.fit(module, PaddedDataModule(graphs(16), batch_size=4))
        return module.state_dict()

    close(weights("static", 3.0), weights("eager", 3.0))
    with pytest.raises(TraceError, match=r"batch._weight, which is no field"):
        weights("static", torch.tensor(3.0))


class Memoising(Data):
    def __init__(self, **fields):
        super().__init__(**fields)
        self._cache = {}


def test_each_batch_has_its_own_state_and_the_node_counts_that_its_graphs_stated():
    data = [Memoising(edge_index=torch.zeros(2, 1, dtype=torch.long), num_nodes=count) for count in (2, 3, 4, 5)]
    loader = create_dataloader(data, batch_size=2)
    for loader.yields_steps in (False, True):
        batches = list(map(real_rows, loader))
        assert len({id(batch._cache) for batch in batches}) == len(batches) > 1
        assert [graph.num_nodes for batch in batches for graph in batch.to_data_list()] == [2, 3, 4, 5]


def test_a_clone_does_not_keep_its_original_alive():
    loader = create_dataloader(graphs(8), batch_size=4)
    loader.yields_steps = True
    batch = real_rows(next(iter(loader)))
    clone, originals = batch.clone(), [weakref.ref(batch.x), weakref.ref(batch.edge_index)]
    del batch
    gc.collect()
    assert [each() for each in originals] == [None, None] and len(clone.to_data_list()) == clone.num_graphs


def test_a_sample_has_the_features_that_the_graph_had_when_it_was_drawn():
    graph = Data(x=torch.ones(30, 2), edge_index=torch.randint(30, (2, 90)), train_mask=torch.arange(30) < 8)
    loader = PaddedNodeDataModule(graph, num_neighbors=[2], batch_size=4).train_dataloader()
    loader.yields_steps = True
    batch = real_rows(next(iter(loader)))
    graph.x.zero_()
    assert step_of(batch) and batch.x.all()


def test_a_loader_yields_gathered_batches_again_after_a_fit():
    loader = create_dataloader(graphs(8), batch_size=4)
    trainer(max_epochs=1).fit(Module(), loader)
    assert not any(map(step_of, loader))


@pytest.mark.parametrize("change", [lambda batch: batch["new"], lambda batch: batch.rename("v0", "other")])
def test_a_step_whose_stores_have_changed_no_longer_stands_for_its_batch(change):
    loader = create_dataloader(**with_types(), batch_size=4)
    loader.yields_steps = True
    batch = real_rows(next(iter(loader)))
    assert batch.num_graphs > 1 and step_of(batch)
    change(batch)
    assert not step_of(batch) and len(batch["v1"].x) == batch["v1"].ptr[-1]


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
