"""An InMemoryDataset is served from its own concatenated tensors, with the batches of a list of its graphs."""

import pytest
import torch
from torch_geometric.data import InMemoryDataset

from padlight import create_dataloader

from support import close, graphs


def stored(data):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(data)
    return dataset


def plain(count=40):
    data = graphs(count)
    for graph in data:
        del graph.number
        graph.face = torch.randint(graph.num_nodes, (3, 1 + len(graph.name) + graph.num_nodes % 3))
    return data


def with_a_stale_cache(dataset):
    dataset[5]
    dataset._data.y = -dataset._data.y
    return dataset


VIEWS = {"whole": lambda d: d, "shuffled": lambda d: d.shuffle()[:30], "reversed": lambda d: d[::-2]}
VIEWS["slice"] = lambda d: d[7:33]


@pytest.mark.parametrize("view", [*VIEWS.values(), with_a_stale_cache], ids=[*VIEWS, "stale"])
def test_its_batches_and_digests_are_those_of_a_list(view):
    dataset = view(stored(plain()))
    loaders = [create_dataloader(each, batch_size=7) for each in (dataset, list(dataset))]
    assert (
        len({(loader.digest(), repr(loader.contents()), loader.budget, repr(loader.bounds)) for loader in loaders}) == 1
    )
    for found, expected in zip(*loaders):
        assert found.pop("name") == expected.pop("name")
        close(found.to_dict(), expected.to_dict(), 0)


@pytest.mark.parametrize("view", ["whole", "slice"])
def test_only_its_indices_are_copied(view):
    dataset = stored(plain())
    columns = create_dataloader(VIEWS[view](dataset)).source.table.columns
    for key, is_copied in {"x": False, "y": False, "edge_attr": False, "edge_index": True, "face": True}.items():
        memory = (each.untyped_storage().data_ptr() for each in (columns[key].values, dataset._data[key]))
        assert (len(set(memory)) == 2) == is_copied
