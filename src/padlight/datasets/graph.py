"""One graph from a table of nodes and a table of edges."""

import os
from typing import Callable, Dict, List, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, to_undirected

from padlight.batching.planning.split_rule import PARTS, SHARES, SplitRule
from padlight.datasets.reading import Sheet, read_sheet
from padlight.datasets.table import TableDataset, listed


class GraphCSV(TableDataset):
    """One graph from ``nodes.csv`` and ``edges.csv``, for the node and link datamodules. It needs the ``csv`` extra.

    The nodes are in the order of their file. With ``targets``, the graph has a ``y`` of shape ``[nodes, targets]``, and
    the nodes that have a label are split into ``train_mask``, ``val_mask`` and ``test_mask``.

    Args:
        path: The folder of the two files.
        targets: The columns of ``nodes.csv`` to predict, as in ``MoleculeCSV``.
        features: The columns of numbers that make up ``x``. By default all that no other argument names. Without
            any, ``x`` is a column of ones.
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
    ) -> None:
        super().__init__(None, transform)
        rule = SplitRule(split, split_column, split_group, folds, fold)
        if len(listed("ends", ends)) != 2:
            raise ValueError(f"Got {ends!r} as ends. Name the two columns of edges.csv that hold ids.")
        nodes = self.sheet = read_sheet(os.path.join(path, "nodes.csv"), [id], "id")
        self.key, self.ends, self.directed = id, ends, directed
        self.ids = nodes.filled(id, range(len(nodes.cells)))
        self.edges = read_sheet(os.path.join(path, "edges.csv"), ends[:1], "ends")
        self.pairs = self._read_pairs()
        nodes.refuse(self._read_labels(targets, classes), "Correct such labels, or leave their cells blank.")
        taken = {nodes.place(name) for name in (id, *self.classes, split_column, split_group) if name}
        others = [name for place, name in enumerate(nodes.header) if name and place not in taken]
        self.features = others if features is None else listed("features", features)
        if {nodes.place(name) for name in self.features} & {nodes.place(name) for name in self.classes}:
            raise ValueError(f"The features {self.features} include one of the targets {targets}. Leave it out.")
        graph = Data(x=_matrix(nodes, self.features) if self.features else torch.ones(len(self.ids), 1))
        attributes = _matrix(self.edges, listed("edge_features", edge_features)) if edge_features else None
        merged = (coalesce if directed else to_undirected)(self.pairs, attributes, len(self.ids), "mean")
        graph.edge_index, graph.edge_attr = merged
        # The datamodule then refuses to score a changed graph, whose nodes are dealt anew.
        self._split_is_drawn = bool(targets) and not split_column and max(split) < 1
        if targets:
            graph.y = torch.tensor(self.labels, dtype=torch.get_default_dtype())
            labelled, parts = np.flatnonzero(~np.isnan(self.labels).all(1)), np.full(len(self.ids), -1)
            parts[labelled] = rule.deal(len(labelled), lambda name: nodes.filled(name, labelled.tolist()), seed)
            for number in np.unique(parts[labelled]):
                graph[f"{PARTS[number]}_mask"] = torch.from_numpy(parts == number)
        self.data, self.slices = self.collate([graph])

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


def _matrix(sheet: Sheet, names: Sequence[str]) -> Tensor:
    columns = []
    for name in names:
        values, problems = sheet.numbers(name)
        blanks = dict.fromkeys(np.flatnonzero(np.isnan(values)).tolist(), f"{name} is blank")
        sheet.refuse({**blanks, **problems}, "A feature needs a number in each row. List the features to use.")
        columns.append(values)
    return torch.tensor(np.stack(columns, 1), dtype=torch.get_default_dtype())
