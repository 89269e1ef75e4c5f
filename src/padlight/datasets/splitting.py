"""What a file says about its own split: its masks, its classes, and the rows that are about the same thing."""

import re
from typing import Dict, List, Optional

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from padlight.batching.planning.sources import Source
from padlight.batching.planning.split_rule import UNUSED, WORDS, SplitRule, random_parts, values_in
from padlight.datasets.molecules import MoleculeCSV
from padlight.datasets.reading import Sheet
from padlight.datasets.table import TableDataset, tables_in

_MASK = re.compile(r"(is_|mask_)?(?P<part>train|training|val|valid|validation|test)([ _-]?mask)?", re.IGNORECASE)
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "f", "no", "n", ""), False),
}


def deal_graphs(source: Source, rule: SplitRule, seed: int, kept: np.ndarray) -> np.ndarray:
    """Return the part of each graph of any dataset. The first ones stay as they are in ``kept``."""
    dataset, count = source.dataset, len(source.table)
    looks_at_rows = all(table.version > 1 for table in tables_in(dataset))
    identities, strata = identities_of(dataset) if looks_at_rows else None, None
    if looks_at_rows and isinstance(dataset, MoleculeCSV):
        if follows_masks(dataset, rule):
            return masked_parts(dataset.sheet)[dataset.rows]
        strata = dataset.strata(dataset.rows) if any(dataset.classes.values()) else None
    if rule.is_random and strata is None and (identities is None or len(np.unique(identities)) == count):
        return random_parts(count, rule.shares, seed, kept)
    return rule.deal(count, lambda name: values_in(source, name), seed, kept, identities, strata)


def deal_nodes(dataset: TableDataset, rule: SplitRule, seed: int) -> np.ndarray:
    """The part of each node. Those without a label are in none."""
    sheet, rows = dataset.sheet, np.flatnonzero(~np.isnan(dataset.labels).all(1))
    parts, strata = np.full(len(sheet.cells), UNUSED), dataset.strata(rows) if dataset.version > 1 else None
    if not len(rows):
        raise ValueError(f"{sheet.path} has no label in any row of {list(dataset.classes)}. Name other targets.")
    if follows_masks(dataset, rule):
        parts[rows] = masked_parts(sheet)[rows]
    else:
        parts[rows] = rule.deal(len(rows), lambda name: sheet.filled(name, rows.tolist()), seed, strata=strata)
    return parts


def masks_in(sheet: Sheet) -> Dict[str, int]:
    """Return the part that each mask column marks. A bare name such as ``valid`` needs a ``train`` beside it."""
    masks = {match[0]: WORDS[match["part"].lower()] for match in map(_MASK.fullmatch, sheet.header) if match}
    bare = {name for name in masks if "mask" not in name.lower()}
    are_flags = all(cell.casefold() in _FLAGS for name in bare for cell in sheet.text(name))
    return masks if are_flags and {0} < set(masks.values()) else {k: v for k, v in masks.items() if k not in bare}


def split_columns_in(sheet: Sheet) -> List[str]:
    """Return the columns that would do as ``split_column``."""
    columns = zip(sheet.header, sheet.cells.T)
    return [name for name, cells in columns if all(cell.strip().lower() in WORDS for cell in cells)]


def follows_masks(dataset: TableDataset, rule: SplitRule) -> bool:
    return dataset.version > 1 and rule.is_default and bool(masks_in(dataset.sheet))


def identities_of(dataset: object) -> Optional[np.ndarray]:
    """A number for each graph that is alike for equal molecules, if all graphs come from a ``MoleculeCSV``."""
    if isinstance(dataset, Subset):
        inner = identities_of(dataset.dataset)
        return None if inner is None else inner[np.asarray(dataset.indices, int)]
    if isinstance(dataset, ConcatDataset):
        parts: List[np.ndarray] = [each for each in map(identities_of, dataset.datasets) if each is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    return dataset.identities[dataset.rows] if isinstance(dataset, MoleculeCSV) else None


def masked_parts(sheet: Sheet) -> np.ndarray:
    """Return the part that the masks give each row. Without a ``train_mask``, unmasked rows are trained on."""
    parts, masks = np.full(len(sheet.cells), UNUSED), masks_in(sheet)
    for name, part in masks.items():
        cells = sheet.text(name)
        bad = {row: f"{name} is {cell!r}" for row, cell in enumerate(cells) if cell.casefold() not in _FLAGS}
        sheet.refuse(bad, "A mask holds 1 and 0, or true and false.")
        mask = np.array([_FLAGS[cell.casefold()] for cell in cells])
        twice = np.flatnonzero(mask & (parts != UNUSED)).tolist()
        sheet.refuse(dict.fromkeys(twice, f"{name} and another mask are both set"), "Put each row in one part.")
        parts[mask] = part
    return parts if 0 in masks.values() else np.where(parts == UNUSED, 0, parts)
