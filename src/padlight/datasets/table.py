"""What the datasets from CSV files share: a file's text, and its columns of labels."""

import hashlib
from typing import Dict, Iterable, List, Optional, Sequence

import numpy as np
from torch_geometric.data import InMemoryDataset

from padlight.batching.schema.stored_graphs import selections_of
from padlight.datasets.labels import read_labels
from padlight.datasets.reading import Problems, Sheet

Classes = Dict[str, List[str]]  # By column. A column of numbers has none.
VERSION = 2
# The arguments of `PaddedDataModule` that take a dataset. The datamodules of one graph take theirs as `data`.
DATASET_ARGUMENTS = ("dataset", "train_dataset", "val_dataset", "test_dataset", "pred_dataset")


class TableDataset(InMemoryDataset):
    """A dataset whose graphs or nodes are the rows of a file.

    Attributes:
        version: How the file is read and split. A model must get its data as it did in training.
        depends_on_version: Whether another version could give this dataset other tensors, such as features or masks.
        sheet: The file's text.
        key: The column that identifies a row.
        classes: For each target, in the order of the columns of ``y``, its classes. Numbers have none.
        labels: ``[rows of the sheet, targets]``. A class is given by its place, and a missing label is NaN.
        ambiguities: A message for each target whose numbers could also be classes.
        features: The columns that make up ``x``.
        identities: A number for each row of the sheet, alike in any file for the same molecule or id.
    """

    version: int
    depends_on_version: bool
    sheet: Sheet
    key: str
    classes: Classes
    labels: np.ndarray
    ambiguities: List[str]
    features: Sequence[str] = ()
    identities: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        """The sheet's row for each graph or node."""
        return np.arange(len(self.sheet.cells))

    def column(self, name: str) -> List[str]:
        """The text of each graph or node in a column."""
        return self.sheet.filled(name, self.rows.tolist())

    def strata(self, rows: np.ndarray) -> np.ndarray:
        """For each of these rows, the rank of its rarest class among those of all targets. No class comes last."""
        labels = self.labels[rows]
        ranks, counts = np.full(len(labels), -1), [len(labels) + 1]
        for column, classes in zip(labels.T, self.classes.values()):
            for has in (column == place for place in range(len(classes))):
                ranks[has & (has.sum() < np.array(counts)[ranks + 1])] = len(counts) - 1
                counts.append(int(has.sum()))
        return np.unique(np.array(counts)[ranks + 1] * len(counts) + ranks, return_inverse=True)[1]

    def _read_labels(self, targets: Optional[Sequence[str]], classes: Optional[Classes]) -> Problems:
        if self.version not in (1, VERSION):
            raise ValueError(f"Got version={self.version}. Leave it out, or pass 1 for a model of padlight 0.2.")
        names = listed("targets", targets)
        given = {name: listed(f"the classes of {name}", each) for name, each in (classes or {}).items()}
        if not set(given) <= set(names):
            raise ValueError(f"classes names the columns {list(given)}, but the targets are {names}.")
        self.classes, self.labels, self.ambiguities = {}, np.empty((len(self.sheet.cells), len(names))), []
        problems: Problems = {}
        for place, name in enumerate(names):
            found = read_labels(self.sheet, name, given.get(name), self.version > 1)
            self.classes[name], self.labels[:, place] = found.classes, found.values
            self.ambiguities += [found.ambiguity] if found.ambiguity else []
            problems = {**found.problems, **problems}
        return problems


def listed(argument: str, names: Optional[Sequence[object]]) -> List[str]:
    if isinstance(names, str) or len(set(names or ())) < len(names or ()):
        raise ValueError(f"Got {names!r} as {argument}. Pass a list that has each name once.")
    return list(map(str, names or ()))


def hashes_of(texts: Iterable[str]) -> np.ndarray:
    """Hash each text to an int64. Checkpoints hold these, so the function must not change."""
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<i8")


def tables_in(dataset: object) -> List[TableDataset]:
    """Return the CSV datasets that ``dataset`` is, or is made of by torch's ``Subset`` and ``ConcatDataset``."""
    return [stored for stored, _ in selections_of(dataset) if isinstance(stored, TableDataset)]


def tables_of(datamodule: object) -> List[TableDataset]:
    """Return the CSV datasets that a datamodule was given."""
    return [table for name in (*DATASET_ARGUMENTS, "data") for table in tables_in(getattr(datamodule, name, None))]


def require_classes(table: TableDataset, trained: Classes, advice: str = "") -> None:
    """Refuse a file whose targets are in another order than the model's, or whose classes are numbered otherwise."""
    if list(table.classes.items()) != list(trained.items()):
        raise ValueError(
            f"{table.sheet.path} has the targets and classes {table.classes}, but the model has been trained on "
            f"{trained}. Give its dataset the model's, as targets and classes. {advice}".rstrip()
        )
