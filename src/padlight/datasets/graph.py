"""One graph from a table of nodes and a table of edges."""

import re
from pathlib import Path
from typing import Callable, Dict, List, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from padlight.batching.planning.split_rule import PARTS, SHARES, UNUSED, SplitRule
from padlight.datasets.numbers import vectors_in
from padlight.datasets.reading import COMPRESSIONS, Sheet, read_sheet
from padlight.datasets.splitting import deal_nodes, follows_masks, masked_parts, masks_in, split_columns_in
from padlight.datasets.structure import WIDTH, structure_features
from padlight.datasets.table import VERSION, TableDataset, hashes_of, listed

_ROW_NUMBERS = re.compile(r"Unnamed: [\d.]+|index|level_0")  # What pandas calls an index that it has saved.


class GraphCSV(TableDataset):
    """One graph from ``nodes.csv`` and ``edges.csv``, for the node and link datamodules.

    The nodes are in the order of their file, or without one, in the order in which the edges name them. With
    ``targets``, the graph has a ``y`` of shape ``[nodes, targets]``, and the nodes that have a label are split into
    ``train_mask``, ``val_mask`` and ``test_mask``: as columns with those names say, or else by the arguments.

    Args:
        path: The folder of the two files.
        targets: The columns of ``nodes.csv`` to predict, as in ``MoleculeCSV``.
        features: The columns of numbers or vectors that make up ``x``. By default all but the masks and those that
            another argument names.
        id: The column of the nodes' ids, which are compared as text.
        ends: The two columns of ``edges.csv`` that hold ids.
        edge_features: The columns of ``edges.csv`` that make up ``edge_attr``.
        directed: If False, each edge goes both ways. A repeated edge counts once, with the mean of its features.
        classes: The classes of some targets, as in ``MoleculeCSV``.
        split: The shares of training, validation and test nodes.
        split_column: As in ``PaddedDataModule``, and so are the next three.
        split_group: A column whose equal values stay in one part.
        folds: The number of folds.
        fold: The fold to test on.
        seed: Seeds the split.
        transform: Applied to the graph when it is read.
        structure: Whether ``x`` ends in features that are computed from the edges. By default it does if there are
            targets and no features. With neither, ``x`` is a column of ones, which the link datamodule replaces by
            such features of the edges that it does not score.
        version: As in ``MoleculeCSV``.

    Examples:
        >>> from pathlib import Path
        >>> from padlight.datasets import GraphCSV
        >>> _ = Path("nodes.csv").write_text("id,age,role\\n007,41,spy\\n7,35,clerk\\n")
        >>> _ = Path("edges.csv").write_text("source,target\\n7,007\\n")
        >>> dataset = GraphCSV(".", ["role"], split=[1], directed=True)
        >>> dataset[0].edge_index.tolist(), dataset.ids
        ([[1], [0]], ['007', '7'])
    """

    def __init__(
        self,
        path: str,
        targets: Optional[List[str]] = None,
        features: Optional[List[str]] = None,
        id: str = "id",
        ends: Sequence[str] = ("source", "target"),
        edge_features: Optional[List[str]] = None,
        directed: bool = False,
        classes: Optional[Dict[str, List[str]]] = None,
        split: Sequence[float] = SHARES,
        split_column: Optional[str] = None,
        split_group: Optional[str] = None,
        folds: Optional[int] = None,
        fold: int = 0,
        seed: int = 0,
        transform: Optional[Callable] = None,
        structure: Optional[bool] = None,
        version: int = VERSION,
    ) -> None:
        super().__init__(None, transform)
        rule = SplitRule(split, split_column, split_group, folds, fold)
        if len(listed("ends", ends)) != 2:
            raise ValueError(f"Got {ends!r} as ends. Name the two columns of edges.csv that hold ids.")
        self.key, self.ends, self.directed, self.version = id, ends, directed, version
        self._read_files(path, needs_nodes=bool(targets or features))
        self.sheet.refuse(self._read_labels(targets, classes), "Correct such labels, or leave their cells blank.")
        others = self._columns_besides(id, *self.classes, split_column, split_group)
        usable = self._usable_as_features(others) if version > 1 else others
        self.features = usable if features is None else listed("features", features)
        if set(map(self.sheet.place, self.features)) & set(map(self.sheet.place, self.classes)):
            raise ValueError(f"The features {self.features} include one of the targets {targets}. Leave it out.")
        self._lacks_features = structure is None and not self.features and version > 1
        self.structure = bool(structure or (self._lacks_features and targets))
        graph = self._unlabelled_graph(listed("edge_features", edge_features))
        # The datamodule then refuses to score a changed graph, whose nodes are dealt anew.
        self._split_is_drawn = bool(targets) and not (split_column or follows_masks(self, rule)) and max(split) < 1
        is_stratified = self._split_is_drawn and any(self.classes.values())
        self.depends_on_version = is_stratified or not self.features or usable != others or bool(masks_in(self.sheet))
        if targets:
            graph.y = torch.tensor(self.labels, dtype=torch.get_default_dtype())
            parts = deal_nodes(self, rule, seed)
            for number in np.setdiff1d(parts, [UNUSED]):
                graph[f"{PARTS[number]}_mask"] = torch.from_numpy(parts == number)
        self.data, self.slices = self.collate([graph])

    def x_over(self, x: Tensor, edge_index: Tensor) -> Tensor:
        """The features ``x`` of the graph, with those of its structure computed from these edges only."""
        is_as_stored = torch.equal(x, self._data.x.to(x))
        if self.structure and not is_as_stored:
            raise ValueError(
                "The transform changes features that were computed from all edges, so they would give away the links "
                "that are scored. Leave out the transform, or pass structure=False."
            )
        if not is_as_stored or not (self.structure or self._lacks_features):
            return x
        return torch.cat([x[:, :-WIDTH], structure_features(edge_index.cpu(), self.ids).to(x)], 1)

    def masked_links(self) -> Dict[str, Tensor]:
        """By part, the links that the masks of the edges' file select. It is empty if the file has none."""
        edges = self.edges
        for name in filter(edges.has, ("label", "edge_label")) if self.version > 1 else ():
            cells = edges.text(name)
            if set(cells) == {"0", "1"}:
                absent = {row: f"{name} is 0" for row, cell in enumerate(cells) if cell == "0"}
                edges.refuse(absent, "Each row counts as a link that exists. Remove such rows, or rename the column.")
        if self.version == 1 or not masks_in(edges):
            return {}
        parts = torch.from_numpy(masked_parts(edges))
        return {name: self.pairs[:, parts == number] for number, name in enumerate(PARTS) if (parts == number).any()}

    def _read_files(self, path: str, needs_nodes: bool) -> None:
        if Path(path).is_file():
            raise ValueError(f"Got the file {path} as path. Name the folder that holds edges.csv and nodes.csv.")
        self.edges = read_sheet(_file(path, "edges"), self.ends[:1], "ends")
        is_listed = needs_nodes or Path(_file(path, "nodes")).exists()
        self.sheet = read_sheet(_file(path, "nodes"), [self.key], "id") if is_listed else self._ends_as_nodes()
        self.ids = self.column(self.key)
        self.identities = hashes_of(self.ids)
        self.pairs = self._read_pairs()

    def _columns_besides(self, *names: Optional[str]) -> List[str]:
        taken = {self.sheet.place(name) for name in names if name}
        return [name for place, name in enumerate(self.sheet.header) if name and place not in taken]

    def _usable_as_features(self, names: List[str]) -> List[str]:
        """Leave out masks and row numbers, and all columns if the rest would not tell any two nodes apart."""
        masks = masks_in(self.sheet)
        usable = [name for name in names if name not in masks and not _numbers_rows(self.sheet, name)]
        return [] if len(self.ids) > 2 and all(len(set(self.sheet.text(name))) == 1 for name in usable) else usable

    def _unlabelled_graph(self, edge_features: List[str]) -> Data:
        attributes = _matrix(self.edges, edge_features) if edge_features else None
        merged = (coalesce if self.directed else to_undirected)(self.pairs, attributes, len(self.ids), "mean")
        columns = [_matrix(self.sheet, self.features)] if self.features else []
        columns += [structure_features(merged[0], self.ids)] if self.structure else []
        return Data(torch.cat(columns, 1) if columns else torch.ones(len(self.ids), 1), *merged)

    def _ends_as_nodes(self) -> Sheet:
        ends = [self.edges.filled(name, range(len(self.edges.cells))) for name in self.ends]
        lines: Dict[str, int] = {}
        for line, *pair in zip(self.edges.lines, *ends):
            lines.update({each: line for each in pair if each not in lines})
        for each in (each for each in lines if each.endswith(".0") and each[:-2] in lines):
            raise ValueError(
                f"{self.edges.path}, line {lines[each]}: the id {each!r} and the id {each[:-2]!r} would be two nodes, "
                "since ids are compared as text. Write them alike, or list both in a nodes.csv."
            )
        cells = np.array(list(lines), object)[:, None]
        return self.edges._replace(header=[self.key], cells=cells, lines=np.array(list(lines.values())))

    def _read_pairs(self) -> Tensor:
        """The two nodes of each row of the edges' file."""
        rows: Dict[str, int] = {}
        again = {row: each for row, each in enumerate(self.ids) if rows.setdefault(each, row) != row}
        repeats = {row: f"the id {each!r} is on line {self.sheet.lines[rows[each]]} too" for row, each in again.items()}
        self.sheet.refuse(repeats, "Give each node one row.")
        ends = [self.edges.text(name) for name in self.ends]
        unknown = {
            row: f"no node has the id {each!r}" for end in ends for row, each in enumerate(end) if each not in rows
        }
        self.edges.refuse(unknown, f"Add the node to {self.sheet.path}, or remove the edge. Ids are compared as text.")
        return torch.tensor([[rows[each] for each in end] for end in ends])


def files_of(folder: str, name: str) -> List[Path]:
    """The paths that the table of ``"nodes"`` or ``"edges"`` may have, in any letter case."""
    names = [f"{name}.csv{suffix}" for suffix in ("", *COMPRESSIONS)]
    typed = sorted(file for file in Path(folder).expanduser().glob("*") if file.name.lower() in names)
    return [*(Path(folder, each).expanduser() for each in names), *typed]


def _file(folder: str, name: str) -> str:
    files = files_of(folder, name)
    return str(next(filter(Path.exists, files), files[0]))


def _numbers_rows(sheet: Sheet, name: str) -> bool:
    cells = sheet.text(name) if _ROW_NUMBERS.fullmatch(name) else [""]
    return all(map(str.isdigit, cells)) and len(set(cells)) == len(cells)


def _matrix(sheet: Sheet, names: Sequence[str]) -> Tensor:
    columns = []
    for name in names:
        values, problems = vectors_in(sheet, name)
        if problems and name in split_columns_in(sheet):
            raise ValueError(f"The column {name!r} of {sheet.path} holds a split. Pass it as split_column.")
        sheet.refuse(problems, "A feature needs a number in each row. List the features to use.")
        columns.append(values)
    return torch.tensor(np.concatenate(columns, 1), dtype=torch.get_default_dtype())
