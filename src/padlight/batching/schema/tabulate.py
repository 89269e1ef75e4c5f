"""Making a table: graphs are checked for common fields, measured and concatenated."""

from typing import Any, Collection, Dict, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage
from torch_geometric.utils import is_sparse

from padlight.batching.schema.field_names import (
    BESIDE,
    Store,
    base_name,
    end_axes,
    fields_of,
    meant_by,
    of_part,
    own_axis,
    store_of,
    stores_of,
)
from padlight.batching.schema.matrices import MatrixSpec, entries_in, is_matrix, layout_name
from padlight.batching.schema.missing_types import EmptyStores, find_empty_stores, with_all_types
from padlight.batching.schema.nesting import collated_as, field_name, flattened, inner_name, outer_name
from padlight.batching.schema.table import NUMBER, OBJECT, TENSOR, Column, FieldSpec, Table, spec_error, table_of_parts
from padlight.batching.schema.trees import entries_of, graphs_in, map_members, members_of


def tabulate(
    graphs: Sequence[BaseData],
    name: str,
    ids: Optional[Sequence[int]] = None,
    exclude_keys: Collection[Any] = (),
    like: Optional[Mapping[str, Optional[FieldSpec]]] = None,
    empty_stores: Optional[EmptyStores] = None,
) -> Table:
    """Check and concatenate ``graphs``, which must have the fields of ``like``, or else those of the first.

    Heterogeneous graphs are each given the types that any of them has, and those of ``empty_stores``.
    """
    if len(graphs) == 0:
        raise ValueError(f"There are no graphs in {name}. Pass at least one; check any filter or slice applied to it.")
    numbers = np.arange(len(graphs)) if ids is None else np.asarray(ids)
    if entries_of(graphs[0]) and graphs_in(graphs[0]):
        return _tabulate_parts(graphs, name, numbers, exclude_keys, like, empty_stores)
    zeros = np.zeros(len(graphs), np.int64)
    table = Table(name, numbers, type(graphs[0]), zeros, False, False, {}, zeros.copy())
    kind = HeteroData if isinstance(graphs[0], HeteroData) else Data
    for position, graph in enumerate(graphs):
        if not isinstance(graph, kind):
            raise TypeError(
                f"{table.graph(position)} is a {type(graph).__name__}. The items must be all "
                "torch_geometric.data.Data, or all HeteroData, or all tuples or dicts of those."
            )
    is_stacked = is_dense(graphs[0])
    if is_stacked:
        graphs = [_Stacked.from_dict({key: _stackable(v, torch.float64) for key, v in g.items()}) for g in graphs]
    if kind is HeteroData:
        graphs = _complete_types(table, graphs, empty_stores or {})
    records = [dict(fields_of(graph).items()) if kind is HeteroData else graph.to_dict() for graph in graphs]
    present = {key: None for record in records for key in record}
    table.stores_num_nodes = kind is Data and "num_nodes" in records[0] and not is_stacked
    skipped = {key for given in (*["num_nodes"] * (not is_stacked), *exclude_keys) for key in meant_by(given, present)}
    matrices: Dict[str, List[Any]] = {}
    if any(type(v) not in (int, float, str) and not _is_plain(v) for record in records for v in record.values()):
        records = [_in_dense_fields(record, skipped, matrices) for record in records]
    if kind is HeteroData:
        if like is not None:
            # A type that is new here brings its own fields.
            like = {**like, **{key: None for key in records[0] if store_of(key) not in (None, *(empty_stores or ()))}}
        # Every table of the same types has its fields in the same order, whichever graph comes first.
        order = [None, *(table.empty_stores or ())]
        keys = sorted(_common_keys(table, records, skipped, like), key=lambda key: (order.index(store_of(key)), key))
    else:
        keys = _common_keys(table, records, skipped, like)
        table.has_nodes = graphs[0].stores[0].can_infer_num_nodes and not isinstance(graphs[0], _Stacked)
        if table.has_nodes:
            table.num_nodes[:] = [int(graph.num_nodes or 0) for graph in graphs]
    for key in keys:
        values, spec = [record[key] for record in records], (like or {}).get(key)
        if key in matrices:
            column = _matrix_column(table, graphs, key, matrices[key], values, spec)
        else:
            column = _column(table, graphs, key, values, spec)
        table.columns[key] = column
        if base_name(key) == "edge_index" and column.spec.shape == (2,) and len(column.values):
            table.degrees = np.maximum(table.degrees, degrees_of(column))
    return table


class _Stacked(Data):
    """Its fields get a new first dimension in a batch, as torch's own collation gives them."""

    def __cat_dim__(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __inc__(self, *args: Any, **kwargs: Any) -> int:
        return 0


def is_dense(graph: Any) -> bool:
    """Whether ``ToDense`` has made this graph. Its fields are stacked, as ``DenseDataLoader`` does."""
    if type(graph).__cat_dim__ is not Data.__cat_dim__ or "edge_index" in graph:
        return False
    adj, mask = (getattr(graph, key, None) for key in ("adj", "mask"))
    return _is_plain(adj) and _is_plain(mask) and adj.shape[:2] == (*mask.shape, *mask.shape)  # type: ignore[union-attr]


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _stackable(value: Any, float_type: torch.dtype) -> Any:
    if isinstance(value, (np.ndarray, np.number)) and not isinstance(value, float) and value.dtype.kind in "biuf":
        return torch.as_tensor(value)
    return torch.tensor(value, dtype=float_type) if isinstance(value, float) else value


def _tabulate_parts(
    items: Sequence[Any], name: str, ids: Any, exclude_keys: Collection[Any], like: Any, empty_stores: Any
) -> Table:
    """Tabulate each place in the items by itself. Whatever is no graph goes into one further part."""
    members = [dict(members_of(item)) for item in items]
    paths = [path for path, member in members[0].items() if isinstance(member, BaseData)]
    for number, own in zip(ids, members):
        if own.keys() != members[0].keys():
            raise TypeError(
                f"Item {number} of {name} has the parts {list(own)}, where others have {list(members[0])}. Give all "
                "items one structure."
            )
    columns: Dict[str, List[Any]] = {path: [own.pop(path) for own in members] for path in paths}
    if members[0]:
        columns[BESIDE] = [_Stacked(**{k: _stackable(v, torch.float32) for k, v in own.items()}) for own in members]
    parts = {}
    for path, graphs in columns.items():
        types = {key[1]: fields for key, fields in (empty_stores or {}).items() if key[0] == path}
        label = f"{name} ({path if path == BESIDE else 'part ' + path})"
        parts[path] = tabulate(graphs, label, ids, exclude_keys, like and of_part(like, path), types)
        parts[path].name = name
    return table_of_parts(parts, map_members(lambda _: None, items[0]))


def _in_dense_fields(record: Dict[str, Any], skipped: Collection[str], matrices: Dict[str, List[Any]]) -> Any:
    """Take dicts, lists of tensors and sparse matrices apart. The last are added to ``matrices``."""
    fields = {}
    for key, value in record.items():
        if key not in skipped:
            fields[key] = entries_in(value) if is_matrix(value) else value
            if is_matrix(value):
                matrices.setdefault(inner_name(key, "index"), []).append(value)
    return flattened(fields)


def _matrix_column(
    table: Table, graphs: Sequence[Data], key: str, matrices: List[Tensor], indices: List[Tensor], spec: Any
) -> Column:
    """The column of the entries' rows and columns, which are shifted along the dimensions that PyG concatenates."""
    dims = np.atleast_1d(graphs[0].__cat_dim__(base_name(outer_name(key)), matrices[0], _holder(graphs[0], key)))
    for position, matrix in enumerate(matrices):
        sizes = tuple(None if dim in dims or dim - 2 in dims else matrix.size(dim) for dim in range(2))
        found = FieldSpec(TENSOR, torch.int64, 1, (2,), MatrixSpec(layout_name(matrix), sizes))
        spec = spec or found
        if found != spec:
            raise spec_error(table.graph(position), outer_name(key), found, spec)
    rows, joined = np.array([index.size(1) for index in indices]), torch.cat(indices, 1).t().cpu().contiguous()
    steps = np.array([matrix.shape[:2] for matrix in matrices]) * [size is None for size in spec.matrix.sizes]
    return Column(spec, rows, steps, *ranges_of(joined, rows, 2), joined)


def _complete_types(table: Table, graphs: Sequence[HeteroData], known: EmptyStores) -> List[HeteroData]:
    """The graphs with all types. Notes those in the table, with the node counts."""
    table.empty_stores = empty_stores = {**known, **find_empty_stores(graphs)}
    graphs = [with_all_types(graph, empty_stores) for graph in graphs]
    for kind, empty_store in empty_stores.items():
        lacking = [end for end in (kind[0], kind[-1]) if end not in empty_stores] if isinstance(kind, tuple) else []
        if lacking:
            raise ValueError(
                f"The edge type {kind!r} of {table.name} joins nodes of type {lacking[0]!r}, which no graph has. Set "
                f"data[{lacking[0]!r}].x or data[{lacking[0]!r}].num_nodes."
            )
        if empty_store is None:
            raise ValueError(
                f"The budget has the node type {kind!r}, but no graph of {table.name} shows its fields. Use "
                f"Budget.from_dataset on graphs that do, or give one graph data[{kind!r}].x with no rows."
            )
        if isinstance(kind, str):
            counts = [_count_nodes(table, position, graph, kind) for position, graph in enumerate(graphs)]
            table.typed_nodes[own_axis(kind)] = np.array(counts, np.int64)
            table.num_nodes += counts
    if not table.typed_nodes:
        raise ValueError(f"The graphs of {table.name} have no node type. Set data[type].x or data[type].num_nodes.")
    table.has_nodes = True
    return graphs


def _count_nodes(table: Table, position: int, graph: HeteroData, kind: Store) -> int:
    store = graph[kind]
    if not (store.can_infer_num_nodes or "n_id" in store) or store.num_nodes is None:
        raise ValueError(
            f"{table.graph(position)} does not show how many {kind!r} nodes it has. Set data[{kind!r}].num_nodes."
        )
    return int(store.num_nodes)


def _common_keys(
    table: Table, records: List[Dict[str, Any]], skipped: Collection[str], like: Optional[Mapping[str, Any]]
) -> List[str]:
    keys = [key for key in (records[0] if like is None else like) if key not in skipped]
    expected = set(keys)
    for position, record in enumerate(records):
        for key in sorted((record.keys() ^ expected).difference(skipped)):
            problem = "lacks the field {!r}, which other graphs have"
            if key in record:
                problem = "has the field {!r}, which graphs before it lack"
            raise ValueError(
                f"{table.graph(position)} {problem.format(key)}. Give it to every graph (NaN for a missing label, "
                f"an empty tensor for no edges), or leave it out with exclude_keys=[{field_name(key)!r}]."
            )
    return keys


def _holder(graph: BaseData, key: str) -> BaseStorage:
    return graph.stores[0] if store_of(key) is None else stores_of(graph)[store_of(key)]


def _spec_of(table: Table, position: int, graph: Data, key: str, value: Any) -> FieldSpec:
    if isinstance(value, (int, float)):
        return FieldSpec(NUMBER, torch.tensor(value).dtype)
    if is_sparse(value) or getattr(value, "is_nested", False):
        raise TypeError(
            f"{table.graph(position)} has a sparse or nested {type(value).__name__} as {key!r}, which cannot be "
            "padded. Store it as a field that is dense or a torch.sparse matrix, as "
            f"ToSparseTensor(layout=torch.sparse_csr) makes, or leave it out with exclude_keys=[{field_name(key)!r}]."
        )
    if not isinstance(value, Tensor):
        return FieldSpec(OBJECT)
    dim = graph.__cat_dim__(collated_as(key), value, _holder(graph, key))
    if dim is None or value.dim() == 0:
        return FieldSpec(TENSOR, value.dtype, None, tuple(value.shape))
    dim %= value.dim()
    return FieldSpec(TENSOR, value.dtype, dim, tuple(value.shape[:dim] + value.shape[dim + 1 :]))


def _column(table: Table, graphs: Sequence[Data], key: str, values: List[Any], spec: Optional[FieldSpec]) -> Column:
    if spec is None:
        # An empty tensor says little: `torch.tensor([])` is a float vector whatever it stands for.
        first = next((i for i, value in enumerate(values) if not isinstance(value, Tensor) or value.numel()), 0)
        spec = _spec_of(table, first, graphs[first], key, values[first])
        if spec.kind == NUMBER and all(isinstance(value, (int, float)) for value in values):
            spec = FieldSpec(NUMBER, torch.tensor(values).dtype)
    for position, value in enumerate(values):
        if spec.dim is not None and isinstance(value, Tensor) and 0 in value.shape and not _fits(value, spec):
            values[position] = torch.empty(0, *spec.shape, dtype=spec.dtype).movedim(0, spec.dim)
        elif not _fits(value, spec):
            raise spec_error(table.graph(position), key, _spec_of(table, position, graphs[position], key, value), spec)

    rows = np.ones(len(values), np.int64)
    if spec.kind == OBJECT:
        zeros = np.zeros((len(values), 1), np.int64)
        return Column(spec, rows, zeros, zeros, zeros, values)
    if spec.kind == NUMBER:
        joined = torch.tensor(values, dtype=spec.dtype)
    elif spec.dim is None:
        joined = torch.stack(values)
    else:
        rows[:] = [value.size(spec.dim) for value in values]
        plain = [value.as_tensor() if isinstance(value, (Index, EdgeIndex)) else value for value in values]
        joined = torch.cat(plain, spec.dim).movedim(spec.dim, 0)
    joined = joined.detach().cpu().contiguous()
    steps = _steps(table, graphs, key, values, spec)
    low, high = ranges_of(joined, rows, steps.shape[1])
    return Column(spec, rows, steps, low, high, joined)


def _fits(value: Any, spec: FieldSpec) -> bool:
    if spec.kind == OBJECT:
        return not isinstance(value, (Tensor, int, float))
    if spec.kind == NUMBER:
        assert spec.dtype is not None
        return isinstance(value, (int, float) if spec.dtype.is_floating_point else int)
    if not isinstance(value, Tensor) or value.dtype != spec.dtype:
        return False
    shape = list(value.shape)
    if spec.dim is not None:
        if len(shape) != len(spec.shape) + 1:
            return False
        del shape[spec.dim]
    return tuple(shape) == spec.shape


def _steps(table: Table, graphs: Sequence[Data], key: str, values: List[Any], spec: FieldSpec) -> np.ndarray:
    methods = {kind.__inc__ for kind in {type(graph) for graph in graphs}}
    if methods == {Data.__inc__} and "batch" not in collated_as(key):
        # Stock PyG shifts a field by the node count or not at all, so one question settles it.
        largest = int(table.num_nodes.argmax())
        shifted = graphs[largest].__inc__(collated_as(key), values[largest], graphs[largest].stores[0]) != 0
        return table.num_nodes[:, None] * int(shifted)
    if methods == {HeteroData.__inc__} and "batch" not in collated_as(key):
        if not isinstance(store_of(key), tuple) or "index" not in collated_as(key):
            return np.zeros((len(graphs), 1), np.int64)
        if spec.shape != (2,) or spec.dim != 1:
            raise ValueError(
                f"{table.graph(0)} has {spec} as {key!r}. PyG takes a field of an edge type whose name contains "
                "'index' for pairs of nodes. Give it the shape [2, *], or another name."
            )
        return np.stack([table.nodes[axis] for axis in end_axes(store_of(key))], 1)
    steps = [
        np.asarray(graph.__inc__(collated_as(key), value, _holder(graph, key))) for graph, value in zip(graphs, values)
    ]
    if steps[0].size > 1:
        one_row = list(spec.shape)
        one_row.insert(spec.dim or 0, 1)
        steps = [np.broadcast_to(step, one_row) for step in steps]
    return np.stack(steps).reshape(len(graphs), -1)


def degrees_of(edges: Column) -> np.ndarray:
    degrees = np.zeros_like(edges.rows)
    owner = np.arange(len(degrees)).repeat(edges.rows)
    for ends in edges.values.long().numpy().T:
        span = ends.max() - ends.min() + 1
        nodes, counts = np.unique(owner * span + ends - ends.min(), return_counts=True)
        np.maximum.at(degrees, nodes // span, counts)
    return degrees


def ranges_of(values: Tensor, rows: np.ndarray, width: int) -> Tuple[np.ndarray, np.ndarray]:
    low, high = np.zeros((len(rows), width), np.int64), np.full((len(rows), width), -1)
    if values.dtype in (torch.int64, torch.int32) and values.numel():
        entries = values.numpy().reshape(len(values), width, -1)
        filled = rows > 0
        starts = (np.cumsum(rows) - rows)[filled]
        if width == 1:  # One pass over a vector is several times faster than over short rows.
            entries, starts = entries.reshape(-1, 1, 1), starts * entries.shape[2]
        low[filled] = np.minimum.reduceat(entries, starts).min(-1)
        high[filled] = np.maximum.reduceat(entries, starts).max(-1)
    return low, high
