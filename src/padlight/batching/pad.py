"""Padding a list of graphs, and getting them back."""

from dataclasses import replace
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from padlight import compat
from padlight.batching.budget import Budget, PartBudgets, as_budget, types_of
from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.metadata import Padding, known_padding, padding_of
from padlight.batching.padding.real_rows import with_entries
from padlight.batching.padding.steps import padded_batch
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import BESIDE, LEVELS, base_name, fields_of, in_parts, store_of, typed_name
from padlight.batching.schema.layout import Layout
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.nesting import assign, field_name, flat_fields, flattened
from padlight.batching.schema.table import NUMBER, TENSOR, Table
from padlight.batching.schema.tabulate import tabulate
from padlight.batching.schema.trees import entries_of, members_of, rebuilt


def pad(
    graphs: Sequence[Union[Data, HeteroData]],
    budget: Budget,
    *,
    levels: Optional[Mapping[Any, str]] = None,
    follow_batch: Optional[Sequence[Any]] = None,
    exclude_keys: Optional[Sequence[Any]] = None,
) -> Batch:
    """Batch ``graphs`` as PyG does, then pad every axis to ``budget``.

    Real rows come first, and ``node_mask``, ``edge_mask`` and ``graph_mask`` are True on them. Padding rows are
    copies of real ones, apart from positions. Padding edges join padding nodes only. With two spare nodes and edges
    for each unused graph slot, no padding graph is empty and no padding edge has length zero.

    A batch of ``HeteroData`` has every type of the budget, with ``node_mask`` or ``edge_mask`` on its store. Below, a
    field's name then stands for that field in every store, and a pair such as ``("paper", "y")`` for one.

    Args:
        graphs: The real graphs. Each field's level is settled from their sizes.
        budget: The sizes to pad to.
        levels: A field's level, where the sizes leave it open: ``"node"``, ``"edge"``, ``"graph"``, the name of a
            further axis, or ``"node_index"`` and ``"edge_index"`` for an index-valued mask.
        follow_batch: Fields that get a batch vector of their own, as in PyG.
        exclude_keys: Fields to leave out.

    Returns:
        A ``Batch`` with ``x`` of shape ``[budget.num_nodes, *]``, ``edge_index`` of shape ``[2, budget.num_edges]``,
        graph-level fields of shape ``[budget.num_graphs, *]``, and a boolean mask for each of those axes.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import Budget, pad
        >>> graphs = [Data(x=torch.ones(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3, 4, 5)]
        >>> batch = pad(graphs[:2], Budget(num_nodes=10, num_edges=8, num_graphs=4))
        >>> batch.x.shape, batch.edge_index.shape
        (torch.Size([10, 4]), torch.Size([2, 8]))
        >>> batch.graph_mask
        tensor([ True,  True, False, False])
    """
    budget = as_budget(budget)
    table = tabulate(list(graphs), "the list", exclude_keys=exclude_keys or (), empty_stores=types_of(budget))
    layout = settle_layout([table], levels or {}, follow_batch or ())
    for key, field in layout.fields.items():
        if field.also_fits and len(table) == 1 and key.split("_")[0] not in LEVELS and key not in ("z", "n_id", "e_id"):
            raise ValueError(
                f"The field {key!r} could be {'-level or '.join([field.level, *field.also_fits])}-level, as there is "
                f"only one graph, and that decides its padded size. Say which, as in levels={{{key!r}: 'node'}}."
            )
    return padded_batch(CheckedTable(table, layout), np.arange(len(table)), axis_sizes(budget, layout))


def axis_sizes(budget: Budget, layout: Layout) -> Dict[str, int]:
    """The padded size of every axis of ``layout``."""
    if not isinstance(budget, Budget):
        raise TypeError(f"The budget is {budget!r}. Pass a padlight.Budget(num_nodes, num_edges, num_graphs).")
    paths = [path for path in layout.parts if path != BESIDE]
    if isinstance(budget, PartBudgets) and set(budget.parts) != set(paths):
        raise ValueError(
            f"The budget has the parts {list(budget.parts)}, but the items have graphs at {paths or 'the top'}. Pass "
            "one Budget for all of them, or one for each."
        )
    if paths:
        own = budget.parts if isinstance(budget, PartBudgets) else dict.fromkeys(paths, budget)
        return in_parts({path: axis_sizes(own[path], layout.parts[path]) for path in paths})
    given = budget.sizes
    for axis, width in layout.widths.items():
        given.setdefault(axis, given.get(base_name(axis), max(width, 2) * given["graph"] + 2))
    sized = [axis for axis in given if base_name(axis) in LEVELS]
    if set(sized) != set(layout.basic_axes):
        found, wanted = [store for store in map(store_of, sized) if store is not None], list(layout.stores)
        raise ValueError(
            f"The budget is for {f'the types {found}' if found else 'homogeneous graphs'}, but the graphs "
            + (
                f"have the types {wanted}. Give num_nodes and num_edges as dicts with a size for each of them."
                if wanted
                else "are homogeneous. Give num_nodes and num_edges as integers."
            )
        )
    for key, field in layout.fields.items():
        if base_name(field.level) in given:
            given.setdefault(field.level, given[base_name(field.level)])
        if field.level not in given and not field.selects:
            raise ValueError(
                f"The field {key!r} lies along a further axis, {field.level!r}, which the budget does not size. Pass "
                f"Budget(..., extra={{{field.level!r}: size}}), or leave it out with "
                f"exclude_keys=[{field_name(key)!r}]."
            )
    selectors = {key: given.get(key, given[field.selects]) for key, field in layout.fields.items() if field.selects}
    return {**{axis: given[axis] for axis in layout.masked_axes}, **selectors}


def unpad(batch: Batch) -> List[Union[Data, HeteroData]]:
    """Split a padded batch into its real graphs. This undoes ``pad``.

    Args:
        batch: A batch from ``pad`` or from a padded loader. A tensor field that has been added to it is split too, if
            it has a row for each node, edge or graph slot.

    Returns:
        One ``Data`` or ``HeteroData`` for each real graph, in its own shapes and without masks.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import Budget, pad, unpad
        >>> graphs = [Data(x=torch.ones(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3, 4, 5)]
        >>> batch = pad(graphs[:2], Budget(num_nodes=10, num_edges=8, num_graphs=4))
        >>> batch.score = torch.arange(10)
        >>> [graph.score.tolist() for graph in unpad(batch)]
        [[0, 1], [2, 3, 4]]
    """
    padding = padding_of(batch)
    if padding is None:
        raise ValueError(f"unpad got a {type(batch).__name__} that padlight did not pad. Use its to_data_list().")
    if entries_of(batch) is not None:
        return _items_of(batch, padding.real("graph"))
    batch = with_entries(batch if isinstance(batch, Batch) else compat.as_batch(batch))
    graphs = [batch.get_example(position) for position in range(padding.real("graph"))]
    fields, parts = flat_fields(batch), list(map(fields_of, graphs))
    for key, field in padding.layout.fields.items():
        if key in fields and (field.spec.kind == NUMBER or (field.spec.kind == TENSOR and field.spec.dim is None)):
            for graph, value in zip(parts, fields[key]):
                own = flattened(graph)[key] if field.points else value
                assign(graph, key, own.item() if field.spec.kind == NUMBER else own.reshape(value.shape))
    for axis in padding.layout.axes_of("node"):
        key = typed_name(store_of(axis), "num_nodes")
        if key in fields and key not in padding.layout.fields:
            for graph, num_nodes in zip(parts, padding.rows_per_graph(axis).tolist()):
                graph[key] = num_nodes
    for key in padding.layout.matrices:
        for position, graph in enumerate(parts):
            sizes = {axis: int(padding.rows_per_graph(axis)[position]) for axis in padding.capacities}
            graph[key] = padding.matrix(key, graph[key], sizes)
    for key in (key for key in padding.layout.carried if key in fields_of(batch)):
        extent, value = padding.layout.carried[key], fields_of(batch)[key]
        for graph in parts:
            graph[key] = value if extent is None else value[: padding.real(extent.axis)]
    for key, axis in _added_levels(batch, padding).items():
        for graph, part in zip(parts, fields[key][: padding.real(axis)].split(padding.rows_per_graph(axis).tolist())):
            graph[key] = part
    return graphs


def _items_of(batch: Any, count: int) -> List[Any]:
    """The tuples or dicts that a batch of several parts was made from."""
    entries = entries_of(batch)
    if entries is None or all(isinstance(item, str) for _, item in entries):
        return unpad(batch) if padding_of(batch) else list(batch[:count])
    return [rebuilt(batch, list(items)) for items in zip(*(_items_of(item, count) for _, item in entries))]


def regather(batch: Batch) -> Tuple[CheckedTable, Dict[str, int], Bounds]:
    """Return the real graphs of a padded batch, with the batch's sizes and bounds."""
    padding = known_padding(batch)
    assert padding.ids is not None
    table = tabulate(unpad(batch), "the batch", padding.ids.tolist())
    if not table.parts:
        return CheckedTable(table, _layout_again(batch, table)), padding.sizes, padding.bounds
    parts = {path: part for path, part in members_of(batch) if path in table.parts}
    layouts = {
        path: _layout_again(parts[path], part) if path in parts else settle_layout([part], {}, ())
        for path, part in table.parts.items()
    }
    paddings = {path: known_padding(part) for path, part in parts.items()}
    bounds = Bounds(in_parts({path: own.bounds.widths for path, own in paddings.items()}), padding.bounds.max_degree)
    sizes = in_parts({path: own.sizes for path, own in paddings.items()})
    return CheckedTable(table, Layout.of_parts(layouts)), sizes, bounds


def _layout_again(batch: Batch, table: Table) -> Layout:
    """So few graphs may leave open what the whole dataset has settled, so only added fields are settled anew."""
    padding = known_padding(batch)
    levels = {key: level for key, level in padding.layout.levels.items() if key in table.columns}
    layout = settle_layout([table], {**levels, **_added_levels(batch, padding)}, padding.layout.follow_batch)
    fields = {
        key: replace(padding.layout.fields.get(key, field), spec=field.spec) for key, field in layout.fields.items()
    }
    return replace(layout, fields=fields, widths=padding.layout.widths)


def _added_levels(batch: Batch, padding: Padding) -> Dict[str, str]:
    """The axis of each tensor field with rows that was set after padding."""
    own = {*padding.layout.fields, *padding.layout.bookkeeping_keys, *padding.layout.carried}
    return {
        key: padding.axis_with(key, value)
        for key, value in fields_of(batch).items()
        if key not in own and isinstance(value, Tensor) and value.dim()
    }
