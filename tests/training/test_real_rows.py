"""Python sees the real rows of a batch, wherever it runs. Each test has stock Lightning and PyG as its oracle."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn
from torch_geometric.datasets import Planetoid
from torch_geometric.nn import GCN, GINEConv, GraphConv, TopKPooling, global_mean_pool
from torch_geometric.utils import add_self_loops, to_dense_batch

import padlight

from example_table import (
    CLASSES,
    EDGE_FEATURES,
    FEATURES,
    WIDTH,
    Example,
    Heterogeneous,
    SampledSAGE,
    Unpadded,
    assert_alike,
    assert_trains_as_stock,
    build,
    fit,
    full_graph,
    graph_class,
    library,
    neighbourhoods,
    small_graphs,
    with_mixin,
)
from sampling_support import combinations
from support import EMULATOR_IF_SLOW, RUNTIMES, close

every_runtime = pytest.mark.parametrize("runtime", RUNTIMES)
emulator_if_slow = pytest.mark.parametrize("runtime", EMULATOR_IF_SLOW)


def molecules(fields=graph_class, kind=padlight.PaddedDataModule, **options):
    """24 graphs to train on, and 37 to validate and predict."""
    data = small_graphs(fields, 61)
    return kind(data[:24], data[24:], pred_dataset=data[24:], batch_size=8, seed=0, **options)


class Classifier(Example):
    classes = CLASSES

    def __init__(self):
        super().__init__()
        self.conv = GINEConv(nn.Linear(FEATURES, WIDTH), edge_dim=EDGE_FEATURES)
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, self.classes)

    def embed(self, batch):
        return self.norm(self.conv(batch.x, batch.edge_index, batch.edge_attr)).tanh()

    def forward(self, batch):
        return self.head(global_mean_pool(self.embed(batch), batch.batch))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch), batch.y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        out = self(batch)
        self.log("val_loss", F.cross_entropy(out, batch.y), batch_size=batch.num_graphs)
        return out


# Ordinary code that padding would get into


class Transductive(Example):
    sizes = FEATURES, CLASSES

    def __init__(self):
        super().__init__()
        self.gnn = GCN(self.sizes[0], WIDTH, num_layers=2, out_channels=self.sizes[1])

    def training_step(self, data, batch_idx):
        out = self.gnn(data.x, data.edge_index)
        self.log("rows", data.train_mask.sum().double())
        return F.cross_entropy(out[data.train_mask], data.y[data.train_mask])

    def validation_step(self, data, batch_idx):
        out = self.gnn(data.x, data.edge_index)
        self.log("val_loss", F.cross_entropy(out[data.val_mask], data.y[data.val_mask]), batch_size=1)


@every_runtime
def test_a_mask_of_the_dataset_picks_no_padding(runtime):
    assert assert_trains_as_stock(Transductive, full_graph, runtime).logged("rows") == [22, 22]


@every_runtime
def test_cora_trains_on_its_140_papers(runtime, public_data):
    pytest.importorskip("scipy")
    cora = Planetoid(public_data("Cora"), "Cora")[0]
    cora.x = cora.x.double()

    class OnCora(Transductive):
        sizes = 1433, 7

    data = partial(padlight.PaddedNodeDataModule, cora, loader="full", seed=0)
    assert assert_trains_as_stock(OnCora, data, runtime).logged("rows") == [140, 140]


@every_runtime
def test_an_accuracy_that_starts_at_zero_is_over_real_graphs(runtime):
    class FortyClasses(Classifier):
        classes = 40

        def __init__(self):
            super().__init__()
            with torch.no_grad():
                self.head.bias[-1] = 2  # No graph has this class, so padding cannot show in the first score.

        def training_step(self, batch, batch_idx):
            out = self(batch)
            self.log("acc", (out.argmax(-1) == batch.y).float().mean())
            return F.cross_entropy(out, batch.y)

        def validation_step(self, batch, batch_idx):
            self.log("val_acc", (self(batch).argmax(-1) == batch.y).float().mean(), batch_size=batch.num_graphs)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    run = assert_trains_as_stock(FortyClasses, molecules, runtime)
    assert run.logged("acc")[0] == 0 and 0 < run.logged("val_acc")[-1] < 1


@every_runtime
def test_a_counter_in_a_step_counts_real_graphs(runtime):
    class Counting(Classifier):
        def __init__(self):
            super().__init__()
            self.total = 0

        def validation_step(self, batch, batch_idx):
            self.total += len(batch.y)

    run = assert_trains_as_stock(Counting, molecules, runtime, num_sanity_val_steps=0)
    assert run.module.total == 2 * 37


@every_runtime
def test_outputs_that_a_step_keeps_have_real_rows(runtime):
    class Keeping(Classifier):
        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch))

    assert len(torch.cat(assert_trains_as_stock(Keeping, molecules, runtime).module.outputs)) == 37


@every_runtime
def test_predictions_as_arrays_have_real_rows(runtime):
    class Predicting(Classifier):
        def predict_step(self, batch, batch_idx):
            return self(batch).cpu().numpy()

    runs = fit(with_mixin(Predicting), molecules(), runtime), fit(Predicting, Unpadded(molecules()))
    found, expected = (run.trainer.predict(run.module, datamodule=run.trainer.datamodule) for run in runs)
    assert all(isinstance(part, np.ndarray) for part in found) and len(np.concatenate(found)) == 37
    close(found, expected)


@every_runtime
def test_a_hook_centres_features_on_real_nodes(runtime):
    class Centring(Classifier):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch.x = batch.x - batch.x.mean(0)
            return batch

    assert_trains_as_stock(Centring, molecules, runtime)


@every_runtime
def test_a_metric_that_a_hook_updates_sees_real_graphs(runtime):
    class Scoring(Classifier):
        def __init__(self):
            super().__init__()
            self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=CLASSES)

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.confusion.update(outputs.softmax(1), batch.y)

        def on_validation_epoch_end(self):
            self.matrix = self.confusion.compute()
            self.confusion.reset()

    assert assert_trains_as_stock(Scoring, molecules, runtime).module.matrix.sum() == 37


def test_a_mean_under_manual_optimisation_is_over_real_graphs():
    class Manual(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(F.cross_entropy(self(batch), batch.y, reduction="none").mean())
            self.optimizers().step()

    assert_trains_as_stock(Manual, molecules, "eager")


class Penalised(Classifier):
    """Has a mean over nodes that the first step hardly shows, or not at all."""

    def training_step(self, batch, batch_idx):
        h = self.embed(batch)
        return F.cross_entropy(self.head(global_mean_pool(h, batch.batch)), batch.y) + self.penalty(h)


class WeightInABuffer(Penalised):
    def __init__(self):
        super().__init__()
        self.register_buffer("beta", torch.tensor(1e-9))

    def penalty(self, h):
        return self.beta * h.square().mean()

    def on_train_epoch_end(self):
        self.beta.fill_(1.0)


class WeightInAnAttribute(Penalised):
    def __init__(self):
        super().__init__()
        self.beta = 1e-9

    def penalty(self, h):
        return self.beta * h.square().mean()

    def on_train_epoch_end(self):
        self.beta = 1.0


class RampedByTheStep(Penalised):
    def penalty(self, h):
        return 0.2 * self.global_step * h.square().mean()


class SwitchedByTheStep(Penalised):
    def penalty(self, h):
        return h.square().mean() if self.global_step >= 2 else 0.0


@every_runtime
@pytest.mark.parametrize("stock", [WeightInABuffer, WeightInAnAttribute, RampedByTheStep, SwitchedByTheStep])
def test_a_mean_that_only_counts_later_is_over_real_nodes(stock, runtime):
    if stock is SwitchedByTheStep and runtime == "emulator":
        # An IPU compiles once, so it cannot take the other branch.
        with pytest.raises(padlight.TraceError):
            fit(with_mixin(stock), molecules(), runtime)
    else:
        assert_trains_as_stock(stock, molecules, runtime)


@every_runtime
def test_update_bn_after_a_fit_takes_real_nodes(runtime):
    found, expected = fit(with_mixin(Classifier), molecules(), runtime), fit(Classifier, Unpadded(molecules()))
    update_bn(molecules().train_dataloader(), found.module)
    update_bn(Unpadded(molecules()).train_dataloader(), expected.module)
    assert_alike(found, expected)


def test_a_module_called_on_a_padded_batch_takes_its_real_rows():
    module, stock = build(with_mixin(Classifier)), build(Classifier)
    for padded, batch in zip(molecules().val_dataloader(), Unpadded(molecules()).val_dataloader()):
        slots = padded.num_nodes
        close(module(padded), stock(batch))
        assert padded.num_nodes == slots > batch.num_nodes  # The caller's batch stays padded.
    close(module.state_dict(), stock.state_dict())


@every_runtime
def test_top_k_pooling_breaks_ties_as_stock_does(runtime, monkeypatch):
    if runtime == "emulator":  # An IPU has no way to call the CPU's sort, and keeps ties in their order.
        monkeypatch.setattr(torch, "sort", lambda x, *args, **kwargs: x.sort(*args, **{**kwargs, "stable": True}))

    class Pooling(Classifier):
        def __init__(self):
            super().__init__()
            # Nodes of one kind tie. Which are kept shows in the edges that are left.
            self.pool, self.conv = TopKPooling(FEATURES, ratio=0.5), GraphConv(FEATURES, WIDTH)

        def forward(self, batch):
            x, edge_index, _, graphs, _, _ = self.pool(batch.x, batch.edge_index, batch=batch.batch)
            return self.head(global_mean_pool(self.conv(x, edge_index).tanh(), graphs))

    def one_hot(part):
        return {**graph_class(part), "x": F.one_hot(part.node_class, FEATURES).double()}

    found = fit(with_mixin(Pooling), molecules(one_hot), runtime)
    assert_alike(found, fit(Pooling, Unpadded(molecules(one_hot))))


def test_which_tied_nodes_stock_keeps_depends_on_the_other_graphs():
    pool, no_edges = TopKPooling(1, ratio=0.5), torch.empty(2, 0, dtype=torch.long)

    def kept_of_the_first(count):
        kept = pool(torch.ones(6 * count, 1), no_edges, batch=torch.arange(6 * count) // 6)[4]
        return frozenset(kept[kept < 6].tolist())

    assert len({kept_of_the_first(count) for count in range(1, 12)}) > 1


@every_runtime
def test_batch_norm_takes_a_transposed_dense_batch(runtime):
    class Dense(Classifier):
        def forward(self, batch):
            x, mask = to_dense_batch(self.conv(batch.x, batch.edge_index, batch.edge_attr), batch.batch)
            x = self.norm(x.transpose(1, 2)).transpose(1, 2).tanh()
            return self.head((x * mask.unsqueeze(-1)).sum(1))

    assert len(assert_trains_as_stock(Dense, molecules, runtime).logged("val_loss")) == 2


# What hooks, callbacks and steps see


def sizes_of(batch):
    counts = {"graphs": batch.num_graphs, "nodes": batch.num_nodes, "edges": batch.num_edges, "length": len(batch)}
    return {**counts, **{key: batch[key].clone() for key in ("ptr", "batch", "x", "edge_index", "y", "number")}}


class Notes:
    """Kept off the module, and by place, since the order between places is Lightning's affair."""

    def __init__(self):
        self.seen, self.batches = {}, []

    def note(self, place, batch, **more):
        self.seen.setdefault(place, []).append({**sizes_of(batch), **more})
        self.batches.append(batch.clone())
        return batch

    def assert_real(self, expected):
        assert self.batches
        close(self.seen, expected.seen)
        for batch in self.batches:
            assert batch.graph_mask.tolist() == [True] * batch.num_graphs
            assert batch.node_mask.tolist() == [True] * batch.num_nodes
            assert batch.edge_mask.tolist() == [True] * batch.num_edges


def transfer_hooks(notes):
    class Hooks:
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return notes.note("before transfer", batch)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return notes.note("transfer", batch).to(device)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return notes.note("after transfer", batch)

    return Hooks


@emulator_if_slow
def test_the_hooks_of_a_module_see_the_real_batch_and_outputs(runtime):
    def watched(notes):
        class Watched(transfer_hooks(notes), Classifier):
            def on_train_batch_start(self, batch, batch_idx):
                notes.note("train start", batch)

            def on_train_batch_end(self, outputs, batch, batch_idx):
                notes.note("train end", batch, outputs=outputs)

            def on_validation_batch_start(self, batch, batch_idx):
                notes.note("validation start", batch)

            def on_validation_batch_end(self, outputs, batch, batch_idx):
                notes.note("validation end", batch, outputs=outputs)

        return Watched

    found, expected = Notes(), Notes()
    assert_alike(fit(with_mixin(watched(found)), molecules(), runtime), fit(watched(expected), Unpadded(molecules())))
    found.assert_real(expected)


@emulator_if_slow
def test_the_hooks_of_a_datamodule_see_the_real_batch(runtime):
    found, expected = Notes(), Notes()
    padded = molecules(kind=type("Watched", (transfer_hooks(found), padlight.PaddedDataModule), {}))
    stock = type("Watched", (transfer_hooks(expected), Unpadded), {})(molecules())
    assert_alike(fit(with_mixin(Classifier), padded, runtime), fit(Classifier, stock))
    found.assert_real(expected)


class Watcher(Notes, L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.note("train start", batch)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note("train end", batch, outputs=outputs)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        self.note("validation start", batch)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note("validation end", batch, outputs=outputs)

    def on_predict_batch_start(self, trainer, module, batch, batch_idx):
        self.note("predict start", batch)

    def on_predict_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.note("predict end", batch, outputs=outputs)


@every_runtime
def test_a_callback_sees_the_real_batch_and_outputs(runtime):
    class Returning(Classifier):
        def training_step(self, batch, batch_idx):
            out = self(batch)
            return {"loss": F.cross_entropy(out, batch.y), "out": out.detach(), "messages": batch.edge_attr.sum(1)}

        def predict_step(self, batch, batch_idx):
            return {"graphs": self(batch), "nodes": self.embed(batch)}

    found, expected = Watcher(), Watcher()
    for run in (
        fit(with_mixin(Returning), molecules(), runtime, callbacks=[found]),
        fit(Returning, Unpadded(molecules()), callbacks=[expected]),
    ):
        run.trainer.predict(run.module, datamodule=run.trainer.datamodule)
    found.assert_real(expected)


@emulator_if_slow
def test_a_forward_hook_sees_real_rows(runtime):
    class Hooked(Classifier):
        def __init__(self):
            super().__init__()
            self.activations = []
            self.norm.register_forward_hook(lambda layer, args, out: self.activations.append(out.detach()))
            self.norm.register_forward_pre_hook(lambda layer, args: args[0] / args[0].std(0))

    assert assert_trains_as_stock(Hooked, molecules, runtime).module.activations


@emulator_if_slow
def test_a_step_computes_with_the_real_counts(runtime):
    class Counting(Classifier):
        def forward(self, batch):
            h = self.embed(batch)
            ends = h[batch.ptr[:-1]] + h[batch.ptr[1:] - 1]
            return self.head(ends.view(batch.num_graphs, -1) + h.sum(0) / batch.num_nodes)

        def training_step(self, batch, batch_idx):
            counts = {"graphs": batch.num_graphs, "nodes": batch.num_nodes, "edges": batch.num_edges}
            self.log_dict({name: 1.0 * count for name, count in {**counts, "rows": len(batch.x)}.items()})
            return super().training_step(batch, batch_idx)

    assert sum(assert_trains_as_stock(Counting, molecules, runtime).logged("graphs")) == 2 * 24


@emulator_if_slow
def test_a_step_that_masks_for_itself_still_trains_as_stock(runtime):
    class Masking(with_mixin(Classifier)):
        def training_step(self, batch, batch_idx):
            losses = F.cross_entropy(self(batch), batch.y, reduction="none")
            loss = self.masker.graph_masker(losses).sum() / batch.graph_mask.sum()
            self.log("loss", loss)
            masks = torch.cat([batch.node_mask, batch.edge_mask, batch.graph_mask])
            return loss * masks.double().mean()  # One, if all are True.

    assert_alike(fit(Masking, molecules(), runtime), fit(Classifier, Unpadded(molecules())))


@pytest.mark.parametrize(
    "kind, runtime", combinations([None, "paper"], RUNTIMES, quick=[(None, "static"), ("paper", "eager")])
)
def test_the_first_batch_size_nodes_are_the_seeds(kind, runtime):
    stock, data = (SampledSAGE, neighbourhoods) if kind is None else (Heterogeneous, library)

    class Seeds(stock):
        def on_train_epoch_start(self):
            self.seeds = []

        def on_train_batch_start(self, batch, batch_idx):
            store = batch if kind is None else batch[kind]
            self.seeds.append({"size": store.batch_size, "ids": store.n_id[: store.batch_size], "all": store.num_nodes})

    seeds = assert_trains_as_stock(Seeds, data, runtime).module.seeds
    assert sorted(torch.cat([step["ids"] for step in seeds]).tolist()) == list(range(22))


# Edits of the batch


def replace_a_field(batch):
    batch.x = batch.x / batch.x.std(0)


def edit_in_place(batch):
    batch.x[-1] = batch.x.sum(0)


def add_a_field(batch):
    batch.share = batch.x[:, :1].softmax(0)


def drop_edges(batch):
    kept = batch.edge_attr[:, 0] > batch.edge_attr[:, 0].mean()
    batch.edge_index, batch.edge_attr = batch.edge_index[:, kept], batch.edge_attr[kept]


def add_loops(batch):
    batch.edge_index, batch.edge_attr = add_self_loops(batch.edge_index, batch.edge_attr, 1.0, batch.num_nodes)


class Editable(Classifier):
    def embed(self, batch):
        h = super().embed(batch)
        return h + 10 * batch.share if "share" in batch else h


EDITS = [replace_a_field, edit_in_place, add_a_field, drop_edges, add_loops]
PLACES = ["on_before_batch_transfer", "on_after_batch_transfer", "datamodule", "on_train_batch_start", "callback"]
# The graph slots fill first, which leaves room for the loops.
ROOMY = padlight.Budget(num_nodes=100, num_edges=300, num_graphs=9)


def fit_edited(edit, place, runtime=None, **options):
    """In stock Lightning, unless given a runtime."""

    def transfer(self, batch, dataloader_idx):
        edit(batch)
        return batch

    def start(self, batch, batch_idx):
        edit(batch)

    own = {place: start if place == "on_train_batch_start" else transfer} if place.startswith("on_") else {}
    hooks = {"on_after_batch_transfer": transfer} if place == "datamodule" else {}
    callback = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *args: start(*args))
    stock, callbacks = type("Edited", (Editable,), own), [callback] if place == "callback" else []
    if runtime is None:
        return fit(stock, type("Editing", (Unpadded,), hooks)(molecules(**options)), callbacks=callbacks)
    data = molecules(kind=type("Editing", (padlight.PaddedDataModule,), hooks), **options)
    return fit(with_mixin(stock), data, runtime, callbacks=callbacks)


def edits():
    """On each runtime, the quick ones have every edit and every place once."""
    for shift, runtime in enumerate(RUNTIMES):
        for row, edit in enumerate(EDITS):
            for column, place in enumerate(PLACES):
                is_quick = column == (row + shift) % len(PLACES)
                yield pytest.param(edit, place, runtime, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("edit, place, runtime", list(edits()))
@pytest.mark.rotated(shares=8)
def test_an_edit_of_the_batch_reaches_the_step(edit, place, runtime):
    assert_alike(fit_edited(edit, place, runtime, budget=ROOMY), fit_edited(edit, place, budget=ROOMY))


@pytest.mark.parametrize("runtime", ["eager", "static"])
def test_an_edit_may_outgrow_the_budget(runtime):
    place = "on_after_batch_transfer"
    assert_alike(fit_edited(add_loops, place, runtime), fit_edited(add_loops, place))
