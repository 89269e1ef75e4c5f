"""A sampler or drop_last picks each epoch's graphs."""

import copy
import itertools
import random

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch_geometric.loader import ImbalancedSampler

from padlight import Budget, PaddedDataModule, create_dataloader

from sampling_support import combinations
from support import RUNTIMES, Lazy, Module, Steps, Stream, assert_stock_agrees, close, graph, graphs, trainer


def labelled(count):
    data = graphs(count)
    for each in data:
        each.y = torch.tensor([int(each.number % 5 == 0)])
    return data


def epoch_of(loader):
    return [batch.number[batch.graph_mask].tolist() for batch in loader]


OPTIONS = {
    "imbalanced": lambda: {"sampler": ImbalancedSampler(labelled(22))},
    "weighted": lambda: {"sampler": WeightedRandomSampler(torch.arange(22), 31), "drop_last": True},
    "drop_last": lambda: {"drop_last": True},
}
LENGTHS = {"imbalanced": [4] * 5 + [2], "weighted": [4] * 7, "drop_last": [4] * 5}


@pytest.mark.parametrize("name, runtime", combinations(OPTIONS, RUNTIMES, quick=[("imbalanced", "eager")]))
def test_training_equals_stock(name, runtime):
    data, module, seen = graphs(22), Module(), Steps()
    stock, run = copy.deepcopy(module.net), trainer(runtime, callbacks=[seen])
    served = PaddedDataModule(data, test_dataset=data, batch_size=4, **OPTIONS[name]())
    run.fit(module, served)
    assert [len(step[0]) for step in seen.steps] == 2 * LENGTHS[name]
    assert_stock_agrees(seen.steps, stock, data)
    assert [*itertools.chain(*epoch_of(served.test_dataloader()))] == list(range(22))


class Noting(WeightedRandomSampler):
    def __iter__(self):
        self.drawn = list(super().__iter__())
        return iter(self.drawn)


@pytest.mark.parametrize("sizes", [{"batch_size": 2}, {"batch_size": 16}, {"budget": Budget(150, 300, 9)}])
@pytest.mark.parametrize("epochs", [5, pytest.param(300, marks=pytest.mark.slow)])
def test_every_epoch_has_the_drawn_graphs_in_one_number_of_steps(sizes, epochs):
    data = [graph(n, 2 * n, i) for i, n in enumerate([60, 40, 35, *range(3, 9), *[4] * 51])]
    sampler = Noting([8, 8, 0.3, *[1] * 57], 60)
    loader, orders = create_dataloader(data, sampler=sampler, **sizes), set()
    for _ in range(epochs):
        steps = epoch_of(loader)
        assert len(steps) == len(loader) and all(steps) and sorted(itertools.chain(*steps)) == sorted(sampler.drawn)
        orders.add(tuple(sampler.drawn))
    assert len(orders) == epochs


@pytest.mark.parametrize("wrap", [list, Lazy])
def test_the_order_of_a_sampler_is_kept(wrap):
    loader = create_dataloader(wrap(graphs(9)), batch_size=2, sampler=[8, 8, 3, 1, 0])
    assert epoch_of(loader) == [[8, 8], [3, 1], [0]]


@pytest.mark.parametrize("wrap", [list, Lazy, Stream])
def test_drop_last_without_shuffling(wrap):
    data = [graph(4, 6, i) for i in range(11)]
    assert epoch_of(create_dataloader(wrap(data), batch_size=4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_sampler_is_made_for_the_training_part_of_a_split():
    served = PaddedDataModule(dataset=labelled(50), batch_size=8, sampler=ImbalancedSampler)
    loader = served.train_dataloader()
    drawn = [number for _ in range(10) for step in epoch_of(loader) for number in step]
    assert set(drawn).isdisjoint(
        itertools.chain(*epoch_of(served.val_dataloader()), *epoch_of(served.test_dataloader()))
    )
    assert 0.4 < sum(number % 5 == 0 for number in drawn) / len(drawn) < 0.6


class Unseeded(SubsetRandomSampler):
    def __iter__(self):
        return iter(random.Random().sample(self.indices, len(self.indices)))


@pytest.mark.parametrize("runtime", ["eager", pytest.param("static", marks=pytest.mark.slow)])
def test_a_fit_resumes_inside_an_epoch(tmp_path, runtime):
    def fit(sampler, folder, **options):
        module, saver = Module(), ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, every_n_train_steps=6)
        served = PaddedDataModule(graphs(16), batch_size=4, sampler=sampler)
        trainer(runtime, callbacks=[saver], enable_checkpointing=True).fit(module, served, **options)
        return module.state_dict()

    first, second = (RandomSampler(range(16), True, generator=torch.Generator().manual_seed(3)) for _ in range(2))
    whole = fit(first, "a")
    close(fit(second, "b", ckpt_path=tmp_path / "a" / "step=6.ckpt"), whole, 0)
    fit(Unseeded(list(range(16))), "c")
    with pytest.raises(ValueError, match="the sampler draws others"):
        fit(Unseeded(list(range(16))), "d", ckpt_path=tmp_path / "c" / "step=6.ckpt")


def test_what_cannot_be_drawn_is_refused():
    data = graphs(6)
    for options, problem in [
        ({"sampler": [0, 6]}, "indices from 0 to 5"),
        ({"sampler": iter([0])}, "can be read again"),
        ({"sampler": DistributedSampler(data, 2, 0)}, "shares its steps out by itself"),
        ({"sampler": [0], "shuffle": True}, "the sampler decides the order"),
        ({"drop_last": True, "batch_size": 7}, "leaves none of 6 graphs"),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            create_dataloader(data, **options)
    with pytest.raises(ValueError, match="is a stream"):
        create_dataloader(Stream(data), sampler=[0])
    with pytest.raises(ValueError, match="would also pick validation and test graphs"):
        PaddedDataModule(dataset=data, sampler=[0])
