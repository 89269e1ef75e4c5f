"""A drawn split keeps a molecule together and shares out each class. A given one is followed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.loader import ImbalancedSampler

from padlight import PaddedDataModule, unpad
from padlight.batching.planning.split_rule import SHARES, SplitRule
from padlight.datasets import MoleculeCSV

Chem = pytest.importorskip("rdkit.Chem")

SMILES = ["C" * n + end for n in range(1, 11) for end in ("O", "N", "Cl", "C(=O)O", "c1ccccc1", "C#N")]
RESPELLED = [Chem.MolToSmiles(Chem.MolFromSmiles(each), rootedAtAtom=1, kekuleSmiles=True) for each in SMILES]


def table(header, rows, targets, name="in.csv"):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return MoleculeCSV(name, targets)


def served(**options):
    """The SMILES and labels of each part."""
    data = PaddedDataModule(batch_size=500, **options)
    data.setup()
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    parts = ([graph for batch in loader for graph in unpad(batch)] for loader in loaders)
    return [([graph.smiles for graph in part], torch.cat([graph.y for graph in part])) for part in parts]


@pytest.mark.parametrize("options", [{}, {"seed": 3}, {"folds": 4, "fold": 1}, {"split_group": "series"}, "joined"])
def test_the_rows_of_a_molecule_stay_together(options):
    rows = [(text, i / 7, i // 2) for i, text in enumerate(SMILES + RESPELLED[1:40:3] + SMILES[:5])]
    dataset = table("smiles,y,series", rows, ["y"])
    if options == "joined":
        dataset, options = ConcatDataset([Subset(dataset, range(50)), dataset[50:]]), {}
    parts = [texts for texts, _ in served(dataset=dataset, **options)]
    molecules = [set(map(Chem.CanonSmiles, texts)) for texts in parts]
    assert sum(map(len, parts)) == len(rows) and sum(map(len, molecules)) == len(SMILES)


@pytest.mark.parametrize("seed", range(5))
def test_each_part_gets_the_rare_class_of_each_target(seed):
    rows = [(text, int(i < 4), int(i % 10 == 5), i / 7) for i, text in enumerate(SMILES)]
    parts = served(dataset=table("smiles,a,b,c", rows, ["a", "b", "c"]), seed=seed)
    assert [len(y) for _, y in parts] == [48, 6, 6]
    assert [y[:, :2].sum(0).tolist() for _, y in parts] == [[2, 4], [1, 1], [1, 1]]


@given(st.lists(st.integers(10, 90), min_size=2, max_size=7), st.integers(0, 99), st.sampled_from([None, 5]))
def test_strata_and_parts_get_their_shares(sizes, seed, folds):
    strata, shares = np.arange(len(sizes)).repeat(sorted(sizes)), np.array((0.6, 0.2, 0.2) if folds else SHARES)
    parts = SplitRule(SHARES, None, None, folds, 0).deal(len(strata), list, seed, strata=strata)
    assert np.abs(np.bincount(parts) - shares * len(strata)).max() <= 2
    for stratum, size in enumerate(sorted(sizes)):
        counts = np.bincount(parts[strata == stratum], minlength=3)
        assert counts.min() > 0 and np.abs(counts - shares * size).max() <= 3


def test_masks_are_the_split_unless_another_is_asked_for():
    rows = [(text, i / 7, i < 10, int(10 <= i < 30), "x" * (i >= 35)) for i, text in enumerate(SMILES)]
    dataset = table("smiles,y,train_mask,Valid_Mask,test_mask", rows, ["y"])
    assert [set(texts) for texts, _ in served(dataset=dataset)] == [{*SMILES[:10]}, {*SMILES[10:30]}, {*SMILES[35:]}]
    assert [len(y) for _, y in served(dataset=dataset, split=[0.6, 0.2, 0.2])] == [36, 12, 12]


def test_the_overlap_of_a_given_split_is_stated(monkeypatch):
    said = []
    monkeypatch.setattr("padlight.training.datamodules.overlap.rank_zero_info", said.append)
    parts = {"train": SMILES[:40], "val": SMILES[40:50], "test": RESPELLED[37:]}
    served(**{f"{part}_dataset": table("smiles,y", [(t, 0.5) for t in parts[part]], ["y"], part) for part in parts})
    rows = [(text, 0.5, part) for part in parts for text in parts[part]]
    served(dataset=table("smiles,y,set", rows, ["y"]), split_column="set")
    assert len(said) == 2 and all(line.startswith("3 of the 23 test rows have a molecule that") for line in said)


def test_imbalanced_sampler_balances_classes_and_refuses_numbers():
    rows = [(text, "" if i == 0 else int(i % 10 == 3), i / 7) for i, text in enumerate(SMILES[1:], 1)]
    data = PaddedDataModule(dataset=table("smiles,a,b", rows, ["a", "b"]), sampler=ImbalancedSampler, seed=0)
    assert 12 <= sum(int(batch.y[batch.graph_mask, 0].sum()) for batch in data.train_dataloader()) <= 36
    with pytest.raises(ValueError, match="hold no classes to balance"):
        PaddedDataModule(dataset=MoleculeCSV("in.csv", ["b"]), sampler=ImbalancedSampler).setup()
