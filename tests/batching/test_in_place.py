"""Datasets whose reads write to the graphs that they store."""

import copy
import functools

import lightning as L
import pytest
import torch
from torch.utils.data import Subset
from torch_geometric.data import Batch, InMemoryDataset
from torch_geometric.loader import DataLoader

from padlight import Budget, MaskedStepMixin, PaddedDataModule, StaticStrategy, check, create_dataloader

from support import RUNTIMES, Lazy, Stream, close, graph, graphs, trainer

GLOBAL = []


def stored(data, transform):
    dataset = InMemoryDataset(transform=transform)
    dataset.data, dataset.slices = dataset.collate(data)
    return dataset


class Mapped(Lazy):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __getitem__(self, index):
        return self.transform(self.data[index])


class OfGlobal(Mapped):
    def __init__(self, data, transform):
        GLOBAL[:] = data
        super().__init__(range(len(data)), transform)

    def __getitem__(self, index):
        return self.transform(GLOBAL[index])


class WritingBack(Mapped):
    def __getitem__(self, index):
        self.data[index] = self.transform(self.data[index].clone())
        return self.data[index]


class MappedStream(Stream):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __iter__(self):
        return map(self.transform, self.data)


class Once(Mapped):
    def __init__(self, data, transform):
        super().__init__(data, transform)
        self.done = set()

    def __getitem__(self, index):
        if index not in self.done:
            self.done.add(index)
            self.transform(self.data[index])
        return self.data[index]


def subtract(data):
    data.x -= 1
    return data


def through_numpy(data):
    data.x.numpy()[:] *= 2
    return data


def assign(data):
    data.x = data.x - 1
    return data


def clamp(data):
    data.x.clamp_(min=0)
    return data


def wrapped(data, transform):
    return Mapped(stored(data, None), transform)


def held(dataset):
    """The features that a dataset stores."""
    if isinstance(dataset, InMemoryDataset):
        return dataset._data.x.clone()
    inner = (
        GLOBAL if isinstance(dataset, OfGlobal) else dataset.dataset if isinstance(dataset, Subset) else dataset.data
    )
    return torch.cat([each.x for each in inner]) if isinstance(inner, list) else held(inner)


def jitter(data):
    data.x += torch.rand(())
    return data


def loop(data):
    data.edge_index = torch.cat([data.edge_index, torch.zeros(2, 1, dtype=torch.long)], 1)
    data.edge_attr, data.edge_value = (
        torch.cat([each, each.sum(0)[None]]) for each in (data.edge_attr, data.edge_value)
    )
    return data


def widen(data):
    data.x = torch.cat([data.x, data.x[:, :1]], 1)
    return data


@pytest.mark.parametrize(
    "make, transform",
    [
        (stored, subtract),
        (stored, through_numpy),
        (lambda *args: Subset(stored(*args), [7, 2]), subtract),
        (wrapped, subtract),
        (Mapped, assign),
        (OfGlobal, subtract),
        (WritingBack, assign),
        (stored, clamp),
        (stored, assign),
        (stored, lambda data: subtract(data.clone())),
        (Mapped, clamp),
        (Once, subtract),
        (MappedStream, clamp),
    ],
)
def test_each_pass_gives_the_batches_of_stock_and_stores_what_stock_does(make, transform):
    def passes(serve, real):
        dataset = make(graphs(9), transform)
        loader = serve(dataset, batch_size=4)
        return held(dataset), [(torch.cat(list(map(real, loader))), held(dataset)) for _ in range(2)]

    close(passes(create_dataloader, lambda batch: batch.x[batch.node_mask]), passes(DataLoader, lambda b: b.x), 0)


class Module(MaskedStepMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4, dtype=torch.float64))

    def forward(self, batch):
        return batch.x @ self.weight

    def training_step(self, batch):
        return self(batch).tanh().square().mean()

    def validation_step(self, batch):
        self.log("loss", self(batch).mean(), batch_size=batch.num_graphs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("runtime", ["eager", *(pytest.param(r, marks=pytest.mark.slow) for r in RUNTIMES[1:])])
def test_stages_that_end_passes_early_transform_as_often_as_stock(runtime):
    def run(runtime, serve):
        datasets = [stored([graph(4, 6, index) for index in range(16)], subtract) for _ in range(2)]
        module, fitter, given = Module(), trainer(runtime, limit_train_batches=3), serve(*datasets)
        fitter.fit(module, *given)
        return module.weight, fitter.validate(module, given[-1], verbose=False)[0]["loss"], list(map(held, datasets))

    found = run(runtime, lambda *datasets: [PaddedDataModule(*datasets, batch_size=4, shuffle=False)])
    expected = run("eager", lambda *datasets: [DataLoader(each, batch_size=4) for each in datasets])
    close(found[::2], expected[::2])
    assert found[1] == pytest.approx(expected[1])


@pytest.mark.parametrize("transform", [subtract, jitter])
@pytest.mark.parametrize(
    "look",
    [
        lambda dataset: Budget.from_dataset(dataset, 4),
        lambda dataset: PaddedDataModule(dataset, sampler=lambda each: range(len(list(each)))).setup("fit"),
        pytest.param(lambda dataset: check(Module(), dataset), marks=pytest.mark.slow),
    ],
)
def test_a_look_at_the_dataset_alters_nothing(look, transform):
    dataset = stored(graphs(9), transform)
    before = held(dataset)
    look(dataset)
    assert torch.equal(held(dataset), before)


def in_calls(dataset):
    strategy = StaticStrategy(compile=False, device_iterations=2)
    trainer(strategy=strategy).fit(Module(), PaddedDataModule(dataset, batch_size=2))


@pytest.mark.parametrize(
    "make, transform, read, problem",
    [
        (MappedStream, subtract, create_dataloader, "unknown sizes"),
        (Mapped, loop, create_dataloader, "unknown sizes"),
        (Mapped, widen, create_dataloader, "a second read of a graph fails"),
        (stored, subtract, in_calls, "calls of several batches"),
    ],
)
def test_writes_that_add_up_are_refused_where_reads_cannot_be_those_of_stock(make, transform, read, problem):
    dataset = make(graphs(9), transform)
    before = held(dataset)
    with pytest.raises(ValueError, match=rf"in place.*{problem}.*data\.clone\(\)"):
        read(dataset)
    assert torch.equal(held(dataset), before)


def test_a_split_by_a_field_alters_nothing():
    dataset = stored(graphs(12), clamp)
    before = held(dataset)
    PaddedDataModule(dataset=dataset, split_group="name", split=(0.5, 0.5)).setup("fit")
    assert torch.equal(held(dataset), before)


def test_a_random_field_may_be_assigned_to_the_stored_graph():
    dataset = Mapped(graphs(9), lambda data: data.update({"noise": torch.rand(data.num_nodes)}))
    loader = create_dataloader(dataset)
    assert not any("noise" in each for each in dataset.data)
    (batch,) = loader
    close(batch.noise[batch.node_mask], Batch.from_data_list(dataset.data).noise, 0)


def test_a_cache_that_set_up_has_written_to_is_emptied():
    class Caching(Mapped):
        def __getitem__(self, index):
            return self.transform(cache.setdefault(index, copy.deepcopy(self.data[index])))

    cache = {}
    (batch,) = create_dataloader(Caching(graphs(9), subtract))
    close(batch.x[batch.node_mask], Batch.from_data_list(graphs(9)).x - 1, 0)


def test_a_write_that_cannot_be_undone_is_refused(monkeypatch):
    data = graphs(9)
    once = functools.lru_cache(None)(lambda index: subtract(data[index]))
    remembering = Mapped(data, lambda each: once(each.number))
    with pytest.raises(ValueError, match="Load the dataset again"):
        create_dataloader(remembering)
    cached = functools.lru_cache(None)(lambda index: data[index].clone())
    with pytest.raises(ValueError, match="Load the dataset again"):
        create_dataloader(Mapped(range(9), lambda index: subtract(cached(index))))
    monkeypatch.setattr("padlight.batching.planning.snapshot.machine_memory", lambda: 8000)
    with pytest.raises(ValueError, match="Load the dataset again"):
        create_dataloader(stored(graphs(9), clamp))
