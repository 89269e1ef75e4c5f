"""What a file says about its own split: its masks, its classes, and the rows that are about the same thing."""

from typing import Callable, List, Optional, Sequence

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from padlight.batching.planning.split_rule import UNUSED, SplitRule
from padlight.datasets.reading import Sheet
from padlight.datasets.table import TableDataset, tables_in

MASKS = {"train_mask": 0, "val_mask": 1, "valid_mask": 1, "validation_mask": 1, "test_mask": 2}
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "f", "no", "n", ""), False),
}
Values = Callable[[str], Sequence[object]]  # Those of a column or a field, by its name.


def deal_graphs(
    dataset: object, count: int, rule: SplitRule, values: Values, seed: int, kept: Sequence[int]
) -> Optional[np.ndarray]:
    """The part of each of the ``count`` graphs of any dataset, or None if plain chance will do."""
    if any(table.version == 1 for table in tables_in(dataset)):
        return None if rule.is_random else rule.deal(count, values, seed, kept)
    identities, strata = identities_of(dataset), None
    if isinstance(dataset, TableDataset) and identities is not None:
        if follows_masks(dataset, rule):
            return _masked_parts(dataset.sheet)[dataset.rows]
        strata = dataset.strata(dataset.rows) if any(dataset.classes.values()) else None
    if rule.is_random and strata is None and (identities is None or len(np.unique(identities)) == count):
        return None
    return rule.deal(count, values, seed, kept, identities, strata)


def deal_nodes(dataset: TableDataset, rule: SplitRule, seed: int) -> np.ndarray:
    """The part of each node. Those without a label are in none."""
    sheet, rows = dataset.sheet, np.flatnonzero(~np.isnan(dataset.labels).all(1))
    parts, strata = np.full(len(sheet.cells), UNUSED), dataset.strata(rows) if dataset.version > 1 else None
    if follows_masks(dataset, rule):
        parts[rows] = _masked_parts(sheet)[rows]
    else:
        parts[rows] = rule.deal(len(rows), lambda name: sheet.filled(name, rows.tolist()), seed, strata=strata)
    return parts


def follows_masks(dataset: TableDataset, rule: SplitRule) -> bool:
    return dataset.version > 1 and rule.is_default and any(map(dataset.sheet.has, MASKS))


def identities_of(dataset: object) -> Optional[np.ndarray]:
    """A number for each graph that is alike for equal molecules, if all graphs come from a ``MoleculeCSV``."""
    if isinstance(dataset, Subset):
        inner = identities_of(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices, int)]
    if isinstance(dataset, ConcatDataset):
        parts: List[np.ndarray] = [each for each in map(identities_of, dataset.datasets) if each is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if isinstance(dataset, TableDataset) and dataset.identities is not None:
        return dataset.identities[dataset.rows]
    return None


def _masked_parts(sheet: Sheet) -> np.ndarray:
    """Without a ``train_mask``, the rows that no mask has are trained on."""
    parts = np.full(len(sheet.cells), UNUSED)
    for name in filter(sheet.has, MASKS):
        cells = sheet.text(name)
        bad = {row: f"{name} is {cell!r}" for row, cell in enumerate(cells) if cell.casefold() not in _FLAGS}
        sheet.refuse(bad, "A mask holds 1 and 0, or true and false.")
        mask = np.array([_FLAGS[cell.casefold()] for cell in cells])
        twice = np.flatnonzero(mask & (parts != UNUSED)).tolist()
        sheet.refuse(dict.fromkeys(twice, f"{name} and another mask are both set"), "Put each row in one part.")
        parts[mask] = MASKS[name]
    return parts if sheet.has("train_mask") else np.where(parts == UNUSED, 0, parts)
