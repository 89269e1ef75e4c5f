"""Many graphs as one column per field."""

from dataclasses import dataclass, field, replace
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from padlight.batching.schema.digest import digest_of, hash_each
from padlight.batching.schema.field_names import InPart, in_parts, store_of, typed_name
from padlight.batching.schema.matrices import MatrixSpec
from padlight.batching.schema.missing_types import EmptyStores
from padlight.batching.schema.nesting import field_name

TENSOR, NUMBER, OBJECT = "tensor", "number", "object"


@dataclass(frozen=True)
class FieldSpec:
    """The kind, dtype and shape that a field has in every graph."""

    kind: str
    dtype: Optional[torch.dtype] = None
    dim: Optional[int] = None  # The dimension that batching concatenates. None stacks along a new one.
    shape: Tuple[int, ...] = ()  # The other dimensions.
    matrix: Optional[MatrixSpec] = None  # For the index of a sparse matrix's entries.

    def __str__(self) -> str:
        if self.matrix is not None:
            return f"a {self.matrix.layout} matrix of shape [{', '.join(str(n or '*') for n in self.matrix.sizes)}]"
        if self.kind != TENSOR:
            return f"a Python number ({self.dtype})" if self.kind == NUMBER else "a Python object"
        sizes = [str(size) for size in self.shape]
        if self.dim is not None:
            sizes.insert(self.dim, "*")
        return f"a {self.dtype} tensor of shape [{', '.join(sizes)}]"


@dataclass
class Column:
    """One field of many graphs. The arrays have one row per graph."""

    spec: FieldSpec
    rows: np.ndarray
    steps: np.ndarray  # What `__inc__` returned: one column, or one for each entry of a row.
    low: np.ndarray  # The range of integer values, in the shape of `steps`.
    high: np.ndarray
    values: Any  # A tensor with the concatenated dimension first, a list of objects, or None if not kept.


@dataclass
class Table:
    """Many graphs, stored as one concatenated column for each field."""

    name: str
    ids: np.ndarray  # Each graph's index in the dataset.
    data_class: type
    num_nodes: np.ndarray
    has_nodes: bool  # False where PyG finds no node set, and so makes no `batch` vector.
    stores_num_nodes: bool
    columns: Dict[str, Column]
    degrees: np.ndarray  # Each graph's highest in- or out-degree in `edge_index`.
    empty_stores: Optional[EmptyStores] = None  # The types of heterogeneous graphs, whose `num_nodes` is then the sum.
    typed_nodes: Dict[str, np.ndarray] = field(default_factory=dict)  # By the axis of each node type.
    hashed: Optional[Dict[str, np.ndarray]] = None  # What `hashes` gave, in a table that has dropped its values.
    # For items that are tuples or dicts of graphs, the table of each part by its path, and an item's containers.
    parts: Dict[str, "Table"] = field(default_factory=dict)
    structure: Any = None

    def __len__(self) -> int:
        return len(self.ids)

    def graph(self, position: Any) -> str:
        """Name the graph at ``position``, for messages."""
        return f"Graph {self.ids[position]} of {self.name}"

    @property
    def specs(self) -> Dict[str, FieldSpec]:
        return {key: column.spec for key, column in self.columns.items()}

    @property
    def nodes(self) -> Dict[str, np.ndarray]:
        """Each graph's rows on each node axis."""
        return {"node": self.num_nodes} if self.empty_stores is None and not self.parts else self.typed_nodes

    def states_count(self, axis: str) -> bool:
        """Whether the graphs hold ``num_nodes`` as a field, for the nodes of ``axis``."""
        store = store_of(axis)
        return self.stores_num_nodes if store is None else "num_nodes" in ((self.empty_stores or {})[store] or ())

    def digest(self) -> str:
        """Hash the sizes of the graphs, and their tensors if those are kept. ``hashes`` has the rest of large ones."""
        columns = [self.columns[key] for key in sorted(self.columns, key=str)]
        tensors = [column.values for column in columns if isinstance(column.values, Tensor)]
        return digest_of([*(column.rows for column in columns), *tensors], is_short=True)

    def hashes(self) -> Dict[str, np.ndarray]:
        """For each field and node count, a number for each graph that changes with any of its values."""
        if self.hashed is not None:
            return self.hashed
        if self.parts:
            return {InPart(path, k): found for path, part in self.parts.items() for k, found in part.hashes().items()}
        counts = {typed_name(store_of(axis), "num_nodes"): rows.astype(np.uint64) for axis, rows in self.nodes.items()}
        return {**counts, **{key: hash_each(c.values, c.rows, f"{key} {c.spec}") for key, c in self.columns.items()}}

    def measurements(self) -> "Table":
        """The table without its values."""
        if self.parts:
            return table_of_parts({path: part.measurements() for path, part in self.parts.items()}, self.structure)
        columns = {key: replace(column, values=None) for key, column in self.columns.items()}
        return replace(self, columns=columns, hashed=self.hashes())


def table_of_parts(parts: Dict[str, Table], structure: Any) -> Table:
    """One table with the columns and axes of all ``parts``, from which budgets and plans are made as from any other."""
    tables = list(parts.values())
    types: Any = {(path, k): v for path, part in parts.items() for k, v in (part.empty_stores or {}).items()}
    return replace(
        tables[0],
        num_nodes=np.sum([table.num_nodes for table in tables], 0),
        has_nodes=any(table.has_nodes for table in tables),
        columns={InPart(path, key): column for path, part in parts.items() for key, column in part.columns.items()},
        degrees=np.max([table.degrees for table in tables], 0),
        empty_stores=types or None,
        typed_nodes=in_parts({path: part.nodes for path, part in parts.items()}),
        hashed=None,
        parts=parts,
        structure=structure,
    )


def join_measurements(tables: Sequence[Table]) -> Table:
    """One table, without values, for consecutive parts of a dataset."""
    if tables[0].parts:
        by_path = {path: join_measurements([table.parts[path] for table in tables]) for path in tables[0].parts}
        return table_of_parts(by_path, tables[0].structure)
    columns = {}
    for key, first in tables[0].columns.items():
        parts = [table.columns[key] for table in tables]
        arrays = (np.concatenate([getattr(part, name) for part in parts]) for name in ("rows", "steps", "low", "high"))
        rows, steps, low, high = arrays
        columns[key] = Column(first.spec, rows, steps, low, high, None)
    ids = np.concatenate([table.ids for table in tables])
    num_nodes, degrees = (np.concatenate([getattr(t, name) for t in tables]) for name in ("num_nodes", "degrees"))
    nodes = {axis: np.concatenate([table.typed_nodes[axis] for table in tables]) for axis in tables[0].typed_nodes}
    parts_hashed = [table.hashes() for table in tables]
    hashed = {key: np.concatenate([part[key] for part in parts_hashed]) for key in parts_hashed[0]}
    joined = replace(tables[0], ids=ids, num_nodes=num_nodes, columns=columns, degrees=degrees)
    return replace(joined, typed_nodes=nodes, hashed=hashed)


def spec_error(graph: str, key: str, found: FieldSpec, expected: FieldSpec) -> ValueError:
    return ValueError(
        f"{graph} has {found} as {key!r}, where other graphs have {expected}. Give the field one dtype and "
        f"width in every graph, or leave it out with exclude_keys=[{field_name(key)!r}]."
    )
