"""Data that grows or is edited after set-up."""

import copy
import functools
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_add_pool

from padlight import PaddedDataModule, collect, create_dataloader, unpad

from support import RUNTIMES, Lazy, Module, Stream, close, count_traces, graph, graphs, trainer


class Stored(InMemoryDataset):
    def __init__(self, data, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(data)


class Epochs(L.Callback):
    """Keeps each epoch's labels by graph number, and calls ``change`` between epochs."""

    def __init__(self, change):
        self.change, self.seen = change, []

    def on_train_epoch_start(self, *args):
        self.seen.append({})

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen[-1].update(zip(batch.number.tolist(), batch.y.flatten().tolist()))

    def on_train_epoch_end(self, *args):
        self.change()


def alike(count):
    return [graph(4 + index % 2, 9, index) for index in range(count)]


def numbers(loader):
    return [number for batch in loader for number in batch.number[batch.graph_mask].tolist()]


def assert_serves(loader, dataset):
    found = Batch.from_data_list([part for batch in loader for part in unpad(batch)])
    expected = Batch.from_data_list([dataset[index] for index in range(len(dataset))])
    assert found.name == expected.name
    close(*({key: value for key, value in each if key != "name"} for each in (found, expected)), 0)


def doubled(data):
    data.y = data.y * 2
    return data


def in_inference_mode(data):
    with torch.inference_mode():
        return [each.clone() for each in data]


def set_every_label(data):
    for each in data:
        each.y.numpy()[:] = 3


def sliced(data):
    return Stored(data)[2:]


def cached(data):
    dataset = Stored(data)
    list(dataset)
    return dataset


def swap_two(values):
    entries = values.numpy().reshape(-1)
    entries[[0, -1]] = entries[[-1, 0]]


def move_a_row(data):
    """The bytes of all graphs together stay the same."""
    data[4].extra.data, data[5].extra.data = torch.cat([data[4].extra, data[5].extra]).split([1, 3])


def with_field(make):
    return lambda data: [each.update({"extra": make()}) for each in data]


EDITS = {
    "grown": (list, lambda data: data.extend(graphs(9, seed=1))),
    "shrunk": (list, lambda data: data.pop(3)),
    "reordered": (list, list.reverse),
    "item replaced": (list, lambda data: data.__setitem__(5, graph(17, 30, 5))),
    "field assigned": (list, lambda data: doubled(data[5])),
    "field renamed": (list, lambda data: [each.update({"title": each.pop("number")}) for each in data]),
    "text assigned": (tuple, lambda data: setattr(data[5], "name", "other")),
    "tensor written": (list, lambda data: data[5].x[0].zero_()),
    "written through numpy": (list, set_every_label),
    "one entry through numpy": (list, lambda data: data[7].edge_attr.numpy().put(4, 9)),
    "one index through data": (list, lambda data: data[7].edge_index.data[0].zero_()),
    "two entries swapped": (list, lambda data: swap_two(data[7].x)),
    "data assigned": (list, lambda data: setattr(data[7].y, "data", data[7].y + 1)),
    "row moved": (with_field(lambda: torch.ones(2)), move_a_row),
    "reshaped": (with_field(lambda: torch.ones(2, 3)), lambda data: [each.extra.t_() for each in data]),
    "entry of a dict": (with_field(lambda: {"a": torch.zeros(1)}), lambda data: data[7].extra["a"].numpy().fill(1)),
    "number assigned": (list, lambda data: setattr(data[7], "number", 99)),
    "store's indices": (Stored, lambda data: data._data.edge_index.numpy().put(-1, 0)),
    "shuffled store": (lambda data: Stored(data)[[9, 3, 5]], lambda data: swap_two(data[1].x)),
    "scattered store": (lambda data: Stored(data * 3)[[35, 0]], lambda data: swap_two(data[1].x)),
    "subset of a store": (lambda data: Subset(Stored(data), [-1, 4]), lambda data: swap_two(data[0].x)),
    "cached graph replaced": (cached, lambda data: data._data_list.__setitem__(3, data[4])),
    "cached data assigned": (cached, lambda data: setattr(data[7].y, "data", data[7].y + 1)),
    "text behind the cache": (cached, lambda data: data._data.name.__setitem__(4, "other")),
    "inference tensor": (in_inference_mode, torch.inference_mode()(lambda data: data[5].y.zero_())),
    "store assigned": (Stored, lambda data: doubled(data._data)),
    "store written": (sliced, lambda data: data[3].y.zero_()),
    "store's text": (Stored, lambda data: data._data.name.__setitem__(4, "other")),
    "transform set": (Stored, lambda data: setattr(data, "transform", doubled)),
    "subset's graph": (lambda data: Subset(data, [1, 5, 7]), lambda data: doubled(data[1])),
    "subset's indices": (lambda data: Subset(data, [1, 5, 7]), lambda data: data.indices.__setitem__(0, 9)),
    "subset's array": (lambda data: Subset(data, torch.arange(6).numpy()), lambda data: data.indices.fill(3)),
    "concatenated": (
        lambda data: ConcatDataset([data[:4], Subset(data, range(4, 12))]),
        lambda data: data[6].y.zero_(),
    ),
    "lazy grown": (Lazy, lambda data: data.data.extend(graphs(9, seed=1))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_each_pass_serves_the_data_as_it_is(edit):
    wrap, change = EDITS[edit]
    dataset = wrap(graphs(12))
    module = PaddedDataModule(pred_dataset=dataset, batch_size=6)
    loaders = [create_dataloader(dataset, batch_size=6), module.predict_dataloader()]
    change(dataset)
    for loader in (*loaders, module.predict_dataloader()):
        assert_serves(loader, dataset)


def test_a_type_of_a_heterogeneous_graph_is_followed():
    data = [HeteroData(a={"x": torch.ones(2 + index, 1)}) for index in range(4)]
    loader = create_dataloader(data)
    data[1]["a"].x = torch.zeros(3, 1)
    assert next(iter(loader))["a"].x[:14].sum() == 11
    data[2]["b"].x = torch.ones(2, 1)
    assert next(iter(loader))["b"].node_mask.sum() == 2


def test_a_write_to_a_sparse_field_or_a_typed_store_is_followed():
    data = [Data(x=torch.ones(2, 1), adj_t=torch.eye(2).to_sparse_csr()) for _ in range(3)]
    typed = Stored([HeteroData(a={"x": torch.ones(2, 1)}) for _ in range(3)])
    sparse, stored = create_dataloader(data), create_dataloader(typed)
    data[1].adj_t.values().numpy()[0] = typed._data["a"].x.numpy()[2] = 5
    assert unpad(next(iter(sparse)))[1].adj_t.to_dense()[0, 0] == unpad(next(iter(stored)))[1]["a"].x[0] == 5


@pytest.mark.parametrize("wrap", [list, lambda data: Stored(data).shuffle()])
@pytest.mark.parametrize("runtime", ["eager", *(pytest.param(r, marks=pytest.mark.slow) for r in RUNTIMES[1:])])
def test_a_fit_follows_writes_through_numpy_as_stock_does(runtime, wrap):
    def weights(runtime, serve):
        torch.manual_seed(0)
        dataset, module = wrap(alike(24)), Module()
        label, features = dataset[5].y.numpy(), dataset[17].x.numpy()
        watch = Epochs(lambda: (label.__iadd__(3), features.sort(0)))
        trainer(runtime, max_epochs=3, callbacks=[watch]).fit(module, serve(dataset))
        return module.state_dict()

    found = weights(runtime, lambda dataset: PaddedDataModule(dataset, batch_size=8, shuffle=False))
    close(found, weights("eager", lambda dataset: DataLoader(dataset, batch_size=8)))


def test_each_split_follows_its_own_graphs():
    data = graphs(20)
    module = PaddedDataModule(dataset=data, shuffle=False)
    for loader in (module.train_dataloader(), module.val_dataloader()):
        swap_two(loader.dataset[1].x)
        assert_serves(loader, loader.dataset)


def test_set_up_reads_every_graph_of_a_lazy_dataset_again():
    data = [Data(x=torch.ones(2, 1)) for _ in range(600)]
    module = PaddedDataModule(pred_dataset=Lazy(data), batch_size=100)
    module.setup("predict")
    data[1].x = torch.ones(300, 1)
    module.setup("predict")
    assert sum(int(batch.node_mask.sum()) for batch in module.predict_dataloader()) == 1498


def test_a_graph_of_another_class_is_shifted_by_its_own_rule():
    class Unshifted(Data):
        def __inc__(self, key, value, *args, **kwargs):
            return 1 if key == "kind" else super().__inc__(key, value, *args, **kwargs)

    data = [kind(x=torch.ones(2, 1), kind=torch.tensor([0])) for kind in (Data, Unshifted, Data)]
    (batch,) = create_dataloader(data)
    assert batch.kind[:3].tolist() == Batch.from_data_list(data).kind.tolist() == [0, 0, 1]


def test_only_what_has_changed_is_read_again():
    train, val = list(Stored(graphs(8))), Stored(graphs(8))
    module = PaddedDataModule(train, val)
    loader, table = module.train_dataloader(), module.val_dataloader().source.table
    source = loader.source
    val[0], list(loader), module.setup("fit")
    assert loader.source is source is module.train_dataloader().source
    doubled(train[0])
    assert module.val_dataloader().source.table is table


def test_a_trainer_looks_at_the_data_of_a_reused_loader_once_in_a_pass(monkeypatch):
    loaders, looks = [create_dataloader(alike(8)) for _ in range(2)], []
    look = type(loaders[0].source).fingerprint_at
    monkeypatch.setattr(type(loaders[0].source), "fingerprint_at", lambda *args: looks.append(1) or look(*args))
    trainer(max_epochs=3, callbacks=[Epochs(lambda: looks.append(None))]).fit(Module(), *loaders)
    assert looks[-4:] == [None, 1, 1, None]


@pytest.mark.parametrize("abandoned_by", ["the Tuner", "the user"])
def test_a_fit_counts_its_steps_anew_after_a_pass_was_abandoned(abandoned_by, tmp_path):
    data, module, watch = alike(16), Module(), Epochs(list)
    loader, run = create_dataloader(data, num_nodes=40), trainer(max_epochs=3, default_root_dir=tmp_path)
    if abandoned_by == "the Tuner":
        Tuner(run).lr_find(module, loader, num_training=len(loader) + 1, max_lr=1e-3, update_attr=False)
    else:
        next(kept := iter(loader))  # noqa: F841
    steps = len(loader)
    data[:] = [graph(12, 9, index) for index in range(16)]
    run.callbacks.append(watch)
    run.fit(module, loader)
    assert run.num_training_batches > steps and list(map(len, watch.seen)) == [16] * 3


def test_a_pass_that_goes_on_tells_its_length_without_a_look_at_the_data(monkeypatch):
    loader = create_dataloader(alike(16), batch_size=4)
    earlier, batches = iter(loader), iter(loader)
    next(earlier), next(batches), earlier.close()
    monkeypatch.setattr(type(loader.source), "fingerprint_at", None)
    assert [len(loader) for _ in batches] == [4] * 3


def test_a_copied_loader_follows_its_own_data():
    for loader in (create_dataloader(graphs(8)), PaddedDataModule(graphs(8), shuffle=False).train_dataloader()):
        loader = pickle.loads(pickle.dumps(loader))
        doubled(loader.dataset[3])
        assert_serves(loader, loader.dataset)


@pytest.mark.parametrize(
    "kind", [*(r if r == "eager" else pytest.param(r, marks=pytest.mark.slow) for r in RUNTIMES), "loader"]
)
def test_a_growing_pool_gives_the_epochs_of_stock(kind, monkeypatch):
    def epochs(runtime, serve):
        data = alike(40)
        pool = data[:16]
        watch = Epochs(lambda: (pool.extend(data[len(pool) : len(pool) + 8]), doubled(pool[3])))
        run = trainer(runtime, max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[watch])
        run.fit(Module(), serve(pool))
        assert run.global_step == 2 + 3 + 4
        return watch.seen

    traces = count_traces(monkeypatch)
    if kind == "loader":
        found = epochs("eager", lambda pool: create_dataloader(pool, batch_size=8, shuffle=True))
    else:
        found = epochs(kind, lambda pool: PaddedDataModule(pool, batch_size=8))
    assert list(map(len, found)) == [16, 24, 32] and len(traces) <= 1
    assert found == epochs("eager", lambda pool: DataLoader(pool, batch_size=8))


def test_without_reloading_edits_are_followed_and_another_length_is_refused():
    pool = alike(16)
    watch = Epochs(lambda: pool[3].y.fill_(7))
    trainer(callbacks=[watch]).fit(Module(), PaddedDataModule(pool, batch_size=8))
    assert watch.seen[0][3] != 7 and watch.seen[1][3] == 7
    for name in ("train_dataset", "val_dataset"):
        module = PaddedDataModule(alike(16), alike(16), batch_size=8)
        watch = Epochs(functools.partial(getattr(module, name).extend, alike(8)))
        with pytest.raises(ValueError, match=f"{name} has changed.* 3 batches .* counted 2.*reload_dataloaders"):
            trainer(callbacks=[watch]).fit(Module(), module)


@pytest.mark.parametrize("serve", [lambda pool: PaddedDataModule(dataset=pool, batch_size=4), create_dataloader])
def test_a_second_prediction_covers_the_data_as_it_is(serve):
    data, module, run = graphs(37), Module().eval(), trainer()
    pool = data[:10]
    served = serve(pool)
    for change in (list, lambda: pool.extend(data[10:]), lambda: pool.pop(0), lambda: doubled(pool[2]).x.zero_()):
        change()
        close(collect(run.predict(module, served)).output["y"], module(Batch.from_data_list(pool))["y"])


def test_a_shallow_copy_tries_another_batch_size_without_disturbing_the_original():
    module = PaddedDataModule(alike(16), batch_size=8)
    budget = module.train_dataloader().budget
    trial = copy.copy(module)
    trial.batch_size = 2
    assert len(trial.train_dataloader()) == 8
    assert module.train_dataloader().budget is budget
    module.batch_size = 4
    assert len(module.train_dataloader()) == 4


def test_the_budget_stays_while_it_fits():
    pool = alike(16)
    module = PaddedDataModule(pool, batch_size=8)
    budget = module.train_dataloader().budget
    pool.append(graph(3, 4, 16))
    assert module.train_dataloader().budget is budget != PaddedDataModule(pool, batch_size=8).train_dataloader().budget
    pool.extend(graph(9, 20, index) for index in range(17, 32))
    loader = module.train_dataloader()
    assert len(loader) == 4 and loader.budget.num_nodes > budget.num_nodes


@pytest.mark.slow
def test_a_pool_that_outgrows_its_budget_is_traced_again_or_refused_on_an_ipu():
    def fit(runtime):
        pool = alike(16)
        watch = Epochs(lambda: pool.extend(graph(9, 20, index) for index in range(16, 24)))
        run = trainer(runtime, reload_dataloaders_every_n_epochs=1, callbacks=[watch])
        run.fit(Module(), PaddedDataModule(pool, batch_size=8))
        return list(map(len, watch.seen))

    assert fit("static") == [16, 24]
    with pytest.raises(ValueError, match="Pass a budget that suits the whole fit"):
        fit("emulator")


def test_a_refused_edit_is_refused_at_each_pass():
    data = graphs(8)
    loader = create_dataloader(data, num_nodes=40)
    data[3] = graph(50, 3, 3)
    for _ in range(2):
        with pytest.raises(ValueError, match="Graph 3 of the dataset has 50 nodes"):
            list(loader)


def split_of(module):
    return [set(numbers(get())) for get in (module.train_dataloader, module.val_dataloader, module.test_dataloader)]


@pytest.mark.parametrize("wrap", [lambda data: data, Lazy])
def test_graphs_keep_their_split_as_the_dataset_grows(wrap):
    data = graphs(40)
    pool = data[:20]
    module = PaddedDataModule(dataset=wrap(pool))
    first = split_of(module)
    assert first[0] == set(torch.randperm(20, generator=torch.Generator().manual_seed(0))[:16].tolist())
    pool.extend(data[20:30])
    list(map(doubled, pool))
    second = split_of(module)
    module.dataset = wrap(data)
    third = split_of(module)
    assert all(a < b < c for a, b, c in zip(first, second, third)) and list(map(len, third)) == [32, 4, 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.dataset.pop(0),
        lambda module: module.dataset.reverse(),
        lambda module: (module.dataset.insert(0, graph(3, 3, 99)), list(map(doubled, module.dataset))),
        lambda module: setattr(module, "dataset", copy.deepcopy(module.dataset[1:])),
    ],
)
def test_graphs_that_change_places_in_a_split_dataset_are_refused(change):
    module = PaddedDataModule(dataset=graphs(20))
    module.setup("fit")
    change(module)
    for get in (module.train_dataloader, module.test_dataloader):
        with pytest.raises(ValueError, match="changed places since it was split"):
            get()
    assert_serves(module.predict_dataloader(), module.dataset)


def test_contents_are_the_same_in_memory_and_lazily_and_name_what_changed():
    data = graphs(260, largest=3)
    before = create_dataloader(data).contents()
    assert before.keys() == {*data[0].keys(), "num_nodes"}
    assert before == create_dataloader(Lazy(data), num_workers=1).contents()
    doubled(data[258]).name = "other"
    after = create_dataloader(Lazy(data)).contents()
    assert {key for key in before if before[key] != after[key]} == {"y", "name"}
    assert create_dataloader(Stream(data[:5])).contents() == {}


def test_contents_leave_out_what_is_drawn_and_do_not_depend_on_chance():
    def augment(data):
        data.x = data.x + torch.rand(())
        return doubled(data) if torch.rand(()) < 0.02 else data

    found = []
    for seed in (0, 1):
        state = torch.manual_seed(seed).get_state()
        found.append(create_dataloader(Stored(graphs(10), augment)).contents())
        assert torch.equal(torch.get_rng_state(), state)
    assert found[0] == found[1] and "x" not in found[0] and "edge_attr" in found[0]


def test_contents_cover_every_row_and_a_lazy_edit(monkeypatch):
    monkeypatch.setattr("padlight.batching.schema.digest._MOST_ENTRIES", 16)
    data = graphs(10)
    modules = PaddedDataModule(data), PaddedDataModule(Lazy(data))
    before = [module.train_dataloader().contents() for module in modules]
    data[0].x[1, 0] += 1
    for module, contents in zip(modules, before):
        module.setup("fit")
        assert module.train_dataloader().contents()["x"] != contents["x"]


class Relabelling(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.train_dataset[3].y.fill_(trainer.global_rank)


class Pooling(nn.Module):
    def forward(self, batch):
        return global_add_pool(batch.x, batch.batch)


class ByRank(Lazy):
    def __getitem__(self, index):
        return self.data[index].clone().update({"y": torch.full((1, 1), float(torch.distributed.get_rank())).double()})


@pytest.mark.slow
@pytest.mark.parametrize("wrap, callbacks", [(list, [Relabelling()]), (ByRank, [])])
def test_processes_whose_values_differ_are_refused(wrap, callbacks):
    with pytest.raises(Exception, match="loaders differ in their data"):
        trainer(devices=2, strategy="ddp_fork", callbacks=callbacks).fit(
            Module(nn.Sequential(Pooling(), nn.Linear(4, 1))), PaddedDataModule(wrap(alike(8)), batch_size=4)
        )


class Continuing(Stream):
    def __iter__(self):
        yield from self.data


class Draining(Stream):
    def __iter__(self):
        while self.data:
            yield self.data.pop()


def test_a_stream_that_does_not_start_again_is_refused():
    with pytest.raises(TypeError, match="an iterator that it holds"):
        create_dataloader(Continuing(iter(graphs(5))))
    with pytest.raises(ValueError, match="yields none now"):
        list(create_dataloader(Draining(graphs(5))))
