"""Splits by a column, by group and into folds."""

import pytest
import torch
from torch_geometric.data import Data

from padlight import PaddedDataModule


def graph(number):
    family, part = f"f{number % 20}", ("Train", "valid", "test")[number % 3]
    return Data(x=torch.full((2, 1), float(number)), number=torch.tensor([number]), family=family, part=part)


def parts_of(data):
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    return [sorted(n for batch in loader for n in batch.number[batch.graph_mask].tolist()) for loader in loaders]


def test_a_column_says_where_each_graph_goes():
    data = PaddedDataModule(dataset=[*map(graph, range(6))], split_column="part")
    assert parts_of(data) == [[0, 3], [1, 4], [2, 5]]


def test_a_group_stays_in_one_part_even_when_the_dataset_grows():
    graphs = [*map(graph, range(60))]
    data = PaddedDataModule(dataset=graphs, split_group="family")
    before = parts_of(data)
    assert [*map(len, before)] == [48, 6, 6]
    assert before != parts_of(PaddedDataModule(dataset=graphs, split_group="family", seed=1))
    graphs += map(graph, range(60, 95))
    data.setup()
    after = parts_of(data)
    assert [[n for n in part if n < 60] for part in after] == before and sum(map(len, after)) == 95
    assert sum(len({n % 20 for n in part}) for part in after) == 20


@pytest.mark.parametrize("group", [None, "family"])
def test_the_folds_test_each_graph_once(group):
    graphs = [*map(graph, range(40))]
    splits = [parts_of(PaddedDataModule(dataset=graphs, folds=4, fold=fold, split_group=group)) for fold in range(4)]
    assert sorted(n for split in splits for n in split[2]) == list(range(40))
    for split in splits:
        assert [*map(len, split)] == [20, 10, 10]
        assert (sum(len({n % 20 for n in part}) for part in split) == 20) == bool(group)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_column": "family"}, "can hold only train"),
        ({"split_group": "series"}, "Graph 0 has none"),
        ({"split_group": "part", "folds": 4}, "3 groups of 'part' are too few"),
        ({"folds": 3, "fold": 3}, "folds=3 and fold=3"),
        ({"fold": 1}, "folds=None and fold=1"),
        ({"folds": 3, "split": [0.5, 0.5]}, "has no effect"),
        ({"split_column": "part", "folds": 3}, "Leave out split_group and folds"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        PaddedDataModule(dataset=[*map(graph, range(9))], **options).setup()
