import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset
from torch_geometric.data import Dataset, InMemoryDataset
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader

from padlight import Budget, NoMasker, PaddedDataModule, PaddingMasker, create_dataloader, pad, unpad

from support import Stream, close, graph, graph_lists, graphs


def members(loader):
    return [batch.number[batch.graph_mask].tolist() for batch in loader]


def flat(steps):
    return [number for step in steps for number in step]


class Lazy(Dataset):
    def __init__(self, data, transform=None):
        super().__init__(transform=transform)
        self.graphs = data

    def len(self):
        return len(self.graphs)

    def get(self, index):
        return self.graphs[index].clone()


class Stored(InMemoryDataset):
    def __init__(self, data, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(data)


def mark_worker(data):
    data.in_worker = torch.utils.data.get_worker_info() is not None
    return data


def drop_edges(data):
    return data.edge_subgraph(torch.rand(data.num_edges) < 0.7)


@given(graph_lists(1, 40), st.integers(1, 9), st.booleans(), st.one_of(st.none(), st.tuples(*[st.integers(0, 20)] * 3)))
def test_every_epoch_has_one_length_one_shape_and_each_graph_once(data, batch_size, shuffle, spare):
    budget = spare and Budget(8 + spare[0], 13 + spare[1], 2 + spare[2])
    loader = create_dataloader(data, batch_size=batch_size, budget=budget, shuffle=shuffle, levels={"y": "graph"})
    for _ in range(3):
        batches = list(loader)
        steps = members(batches)
        assert len(steps) == len(loader) and all(steps)
        assert (sorted(flat(steps)) if shuffle else flat(steps)) == list(range(len(data)))
        assert {(b.num_nodes, b.num_edges, b.num_graphs) for b in batches} == {tuple(loader.budget.sizes.values())}
    if shuffle and budget is None:
        assert len(loader) == math.ceil(len(data) / batch_size)


@pytest.mark.parametrize("batch_size", [2, 3, 4])
@pytest.mark.parametrize("count", [*(pytest.param(count, marks=pytest.mark.slow) for count in range(90, 98)), 98, 99])
def test_a_chosen_budget_gives_the_promised_length_when_it_is_hard_to_fill(count, batch_size):
    data = [graph(nodes, 2 * nodes, nodes - 3) for nodes in range(3, count + 3)]
    loader = create_dataloader(data, batch_size=batch_size, shuffle=True, seed=0)
    steps = members(loader)
    assert len(steps) == len(loader) == math.ceil(count / batch_size)
    assert sorted(flat(steps)) == list(range(count))


def test_the_plan_is_a_function_of_seed_and_epoch():
    def epoch(seed, number):
        loader = create_dataloader(graphs(200), batch_size=10, shuffle=True, seed=seed)
        loader.sampler.set_epoch(number)
        return members(loader)

    assert epoch(1, 5) == epoch(1, 5)
    for other in (epoch(1, 6), epoch(2, 5)):
        assert not set(map(frozenset, other)) & set(map(frozenset, epoch(1, 5)))


def test_a_perfect_fit_still_reshuffles_at_one_length():
    # Only pairs that add up to 12 nodes fit, which trading from a random start rarely finds for all steps.
    data = [graph(1 + index % 11, 0, index) for index in range(220)]
    loader = create_dataloader(data, budget=Budget(13, 1, 3), shuffle=True, seed=0)
    epochs = [members(loader) for _ in range(6)]
    assert all(len(steps) == len(loader) and sorted(flat(steps)) == list(range(220)) for steps in epochs)
    assert len({frozenset(map(frozenset, steps)) for steps in epochs}) == 6


@pytest.mark.filterwarnings("ignore:Graph .* Every batch must be able to hold it")
def test_the_budget_holds_the_largest_graph_of_every_split():
    module = PaddedDataModule(graphs(40), [graph(300, 5)], [graph(5, 700)], batch_size=4)
    module.setup("fit")
    assert module.budget.num_nodes > 300 and module.budget.num_edges > 700
    loaders = module.train_dataloader(), module.val_dataloader(), module.test_dataloader()
    assert len({(b.num_nodes, b.num_edges, b.num_graphs) for loader in loaders for b in loader}) == 1
    assert len(loaders[0]) == 10


@pytest.fixture(scope="module")
def hiv(public_data):
    pytest.importorskip("rdkit")
    module = PaddedDataModule(MoleculeNet(public_data("hiv"), "HIV"))
    module.setup()
    return module


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping molecule")
@pytest.mark.parametrize("batch_size, least", [(32, 0.97), (128, 0.985)])
def test_hiv_fills_its_slots(hiv, batch_size, least):
    hiv.batch_size = batch_size
    batches = list(hiv.train_dataloader())
    assert sum(int(batch.graph_mask.sum()) for batch in batches) == len(hiv.train_dataset)
    assert len(batches) == math.ceil(len(hiv.train_dataset) / batch_size)
    for mask in ("node_mask", "edge_mask"):
        fill = torch.cat([batch[mask] for batch in batches]).double().mean()
        print(f"batch_size={batch_size}: {fill:.2%} of {mask} is real")
        assert fill >= least


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Skipping molecule")
def test_hiv_packs_tighter_than_published_and_anew_in_each_epoch(hiv):
    loader = create_dataloader(hiv.train_dataset, budget=Budget(222 + 1, 502 + 1, 16), shuffle=True)
    first, second = ([batch.smiles[: int(batch.graph_mask.sum())] for batch in loader] for _ in range(2))
    assert sorted(flat(first)) == sorted(flat(second)) == sorted(hiv.train_dataset.smiles)
    nodes, edges = len(hiv.train_dataset.x), hiv.train_dataset.edge_index.size(1)
    fills = nodes / (222 * len(first)), edges / (502 * len(first))
    print(f"{len(first)} steps, {fills[0]:.2%} of the nodes and {fills[1]:.2%} of the edges")
    assert fills[0] > 0.9878 and fills[1] > 0.9356
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.01 * len(first)


def test_batches_that_are_made_together_equal_single_ones_and_share_no_memory():
    data = graphs(90)
    for part in data:
        part.pos, part.node_half = part.x[:, :3], part.x.bfloat16()
    loader = create_dataloader(data, batch_size=4, shuffle=True)
    batches = list(loader)
    for batch, numbers in zip(batches, members(batches)):
        alone = pad([data[number] for number in numbers], loader.budget)
        assert batch.name == alone.name
        close(*({key: value for key, value in each if key != "name"} for each in (batch, alone)), 0)
        close(batch.get_example(1).edge_index, data[numbers[1]].edge_index, 0)
    for key in ("x", "edge_index", "batch", "node_mask"):
        assert batches[1][key].untyped_storage().nbytes() == batches[1][key].numpy().nbytes


@pytest.mark.parametrize("wrap", [Stored, lambda data: Subset(Stored(data), range(30))])
def test_data_in_memory_is_read_once(wrap, monkeypatch):
    loader = create_dataloader(wrap(graphs(30)), batch_size=8)
    monkeypatch.delattr(Dataset, "__getitem__")
    assert flat(members(loader)) == list(range(30))


@pytest.mark.parametrize(
    "kind, workers",
    [(Lazy, 1), (Stored, 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(Lazy, 0), (Stored, 1)])],
)
def test_lazy_and_transformed_data_give_the_same_batches_through_workers(kind, workers):
    data = graphs(300)
    options = {"batch_size": 50, "shuffle": True, "seed": 3}
    lazy = create_dataloader(kind(data, mark_worker), num_workers=workers, persistent_workers=workers > 0, **options)
    stored = create_dataloader(data, **options)
    for _ in range(2):
        pairs = list(zip(list(lazy), list(stored)))
        assert len(pairs) == len(lazy) == 6
        for found, expected in pairs:
            assert found.in_worker.tolist() == [workers > 0] * found.num_graphs
            assert all(torch.equal(found[key], value) for key, value in expected.items() if torch.is_tensor(value))
            assert [part.name for part in unpad(found)] == [part.name for part in unpad(expected)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [Stream, lambda data: Lazy(data, drop_edges)])
def test_unknown_sizes_are_packed_on_arrival(wrap, workers):
    loader = create_dataloader(wrap(graphs(120)), batch_size=8, shuffle=True, num_workers=workers)
    with pytest.raises(TypeError, match="not known ahead"):
        len(loader)
    batches = list(loader)
    assert sorted(flat(members(batches))) == list(range(120))
    assert len({batch.num_edges for batch in batches}) == 1


def test_an_oversized_graph_that_arrives_later_is_named():
    data = graphs(20)
    loaders = [create_dataloader(wrap(data), batch_size=4) for wrap in (Stream, Lazy)]
    data[13] = graph(500, 3, 13)
    for loader in loaders:
        with pytest.raises(ValueError, match=r"Graph 13 of the dataset (now )?has 500 node"):
            list(loader)


def test_create_dataloader_takes_sizes_and_has_a_masker():
    data = graphs(50)
    loader = create_dataloader(data, num_nodes=64, collater_args={"num_edges": 128, "num_graphs": 9})
    assert loader.budget == Budget(64, 128, 9) and isinstance(loader.masker, PaddingMasker)
    partial = create_dataloader(data, num_nodes=64)
    assert {batch.num_nodes for batch in partial} == {64} and flat(members(partial)) == list(range(50))
    assert torch.cat([batch.node_mask for batch in partial]).float().mean() > 0.75
    stock = create_dataloader(data, fixed_size=False, batch_size=7)
    assert isinstance(stock, DataLoader) and isinstance(stock.masker, NoMasker) and len(stock) == 8
    assert create_dataloader(data, batch_size=5).budget == Budget.from_dataset(data, 5)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"batch_sampler": [[0]]}, "plans its own batches"),
        ({"collater_args": {"edges": 5}}, "num_edges and num_graphs"),
        ({"options": object()}, "poptorch.Options"),
        ({"batch_size": 0}, "batch_size"),
        ({"follow_batch": "x"}, r"\['x'\]"),
        ({"levels": {"z": "node"}}, "levels names 'z'"),
        ({"levels": {"x": "nodes"}}, "built-in levels"),
    ],
)
def test_options_that_would_be_ignored_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        create_dataloader(graphs(5), **arguments)
