import gc
import itertools
import re
import warnings

import pytest
import torch
from torch_geometric.data import Data

from padlight import Budget, PaddedDataModule, create_dataloader

from support import Stream, graph, graphs


@pytest.mark.parametrize("nodes", [10**13, 10**30])
def test_a_budget_beyond_memory_is_refused_with_its_numbers(nodes):
    message = f"would take .* GB.* {nodes:,} node rows of 72 bytes.*this machine has .* GB.*Lower batch_size"
    with pytest.raises(MemoryError, match=message):
        PaddedDataModule(graphs(5), budget=Budget(nodes, 100, 4)).setup("fit")
    with pytest.raises(MemoryError, match=message):
        create_dataloader(graphs(5), num_nodes=nodes, batch_size=2)


def test_a_container_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("padlight.batching.planning.memory._CONTAINER_LIMITS", [tmp_path / "limit"])
    (tmp_path / "limit").write_text("max\n")
    create_dataloader(graphs(5), budget=Budget(10**6, 100, 4))
    (tmp_path / "limit").write_text("100000000\n")
    with pytest.raises(MemoryError, match=r"has 0\.1 GB"):
        create_dataloader(graphs(5), budget=Budget(10**6, 100, 4))


@pytest.mark.parametrize("name, choice", [("train_dataset", "oversized='skip'"), ("val_dataset", "of its own")])
def test_an_outlier_is_named_once_with_the_share_of_padding(name, choice):
    data = {"train_dataset": graphs(400), "val_dataset": graphs(20)}
    data[name][7] = graph(700, 1400)
    module = PaddedDataModule(**data, batch_size=8)
    message = f"Graph 7 of {name} has 1,400 edge rows, .*batch_size=8 has 1..\\. .* about 9.% padding.*{choice}"
    with pytest.warns(UserWarning, match=message) as caught:
        module.setup("fit")
        batches = list(module.train_dataloader())
    assert len(caught) == 1
    real = torch.tensor([torch.cat([b.node_mask, b.edge_mask, b.graph_mask]).double().mean() for b in batches])
    stated = int(re.findall(r"(\d+)% padding", str(caught[0].message))[0]) / 100
    assert 1 - real.median() == pytest.approx(stated, abs=0.01)


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 32}, {"budget": Budget(999, 999, 3)}])
def test_a_merely_large_graph_is_no_outlier(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert create_dataloader([*graphs(99), graph(40, 90)], shuffle=True, **options).num_oversized == 0


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Data(x=torch.ones(2 + i % 5, 1)) for i in itertools.count())


def test_a_stream_holds_a_bounded_number_of_graphs():
    def alive():
        return sum(type(thing) is Data for thing in gc.get_objects())

    batches = iter(create_dataloader(Endless(), batch_size=16))
    before = alive()
    assert len(list(itertools.islice(batches, 100))) == 100
    assert alive() - before < 8 * 16


@pytest.mark.parametrize("batch_size", [700, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_stream_fills_steps_that_are_larger_than_its_sample(batch_size):
    batch = next(iter(create_dataloader(Endless(), batch_size=batch_size)))
    assert batch.graph_mask.sum() == pytest.approx(batch_size, rel=0.04)


def test_a_stream_that_cannot_start_over_is_refused():
    with pytest.raises(TypeError, match="would miss the graphs that set-up reads"):
        create_dataloader(Stream(iter(graphs(9))))
