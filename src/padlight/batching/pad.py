"""Padding a list of graphs, and getting them back."""

from dataclasses import replace
from typing import Any, Dict, List, Mapping, Optional, Sequence, Union

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from padlight.batching.budget import Budget, types_of
from padlight.batching.padding.gather import Gatherer
from padlight.batching.padding.metadata import Padding, known_padding, padding_of
from padlight.batching.schema.field_names import LEVELS, base, fields_of, store_of, typed
from padlight.batching.schema.layout import Layout
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.table import NUMBER, TENSOR
from padlight.batching.schema.tabulate import tabulate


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
    """
    table = tabulate(list(graphs), "the list", exclude_keys=exclude_keys or (), blanks=types_of(budget))
    layout = settle_layout([table], levels or {}, follow_batch or ())
    return Gatherer(table, layout)(np.arange(len(table)), axis_sizes(budget, layout))


def axis_sizes(budget: Budget, layout: Layout) -> Dict[str, int]:
    """The padded size of every axis of ``layout``."""
    if not isinstance(budget, Budget):
        raise TypeError(f"The budget is {budget!r}. Pass a padlight.Budget(num_nodes, num_edges, num_graphs).")
    given = budget.sizes
    sized = [axis for axis in given if base(axis) in LEVELS]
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
        if base(field.level) in given:
            given.setdefault(field.level, given[base(field.level)])
        if field.level not in given and not field.selects:
            raise ValueError(
                f"The field {key!r} lies along a further axis, {field.level!r}, which the budget does not size. Pass "
                f"Budget(..., extra={{{field.level!r}: size}}), or leave it out with exclude_keys=[{key!r}]."
            )
    selectors = {key: given.get(key, given[field.selects]) for key, field in layout.fields.items() if field.selects}
    return {**{axis: given[axis] for axis in layout.masked_axes}, **selectors}


def unpad(batch: Batch) -> List[Any]:
    """The real graphs of a padded batch, without masks. Tensor fields added since padding are split too."""
    padding = padding_of(batch)
    if padding is None:
        raise ValueError(f"unpad got a {type(batch).__name__} that padlight did not pad. Use its to_data_list().")
    if padding.seeds is not None and not isinstance(batch, Batch):
        return unpad(padding.source)
    graphs = [batch.get_example(position) for position in range(padding.real("graph"))]
    fields, parts = fields_of(batch), list(map(fields_of, graphs))
    for key, field in padding.layout.fields.items():
        form = field.form
        if key in fields and (form.kind == NUMBER or (form.kind == TENSOR and form.dim is None and not form.shape)):
            for graph in parts:
                graph[key] = graph[key].item() if form.kind == NUMBER else graph[key].reshape(())
    for axis in padding.layout.axes_of("node"):
        key = typed(store_of(axis), "num_nodes")
        if key in fields:
            for graph, num_nodes in zip(parts, padding.rows_per_graph(axis).tolist()):
                graph[key] = num_nodes
    for key, axis in _added_levels(batch, padding).items():
        for graph, part in zip(parts, fields[key][: padding.real(axis)].split(padding.rows_per_graph(axis).tolist())):
            graph[key] = part
    return graphs


def regather(batch: Batch) -> Gatherer:
    """A gatherer over the real graphs of a padded batch."""
    padding = known_padding(batch)
    assert padding.ids is not None
    levels = {key: level for key, level in padding.layout.levels.items() if key in fields_of(batch)}
    levels.update(_added_levels(batch, padding))
    table = tabulate(unpad(batch), "the batch", padding.ids.tolist())
    layout = settle_layout([table], levels, padding.layout.follow_batch)
    # So few graphs may leave open what an index points into, which the whole dataset has settled.
    known = {key: field.points for key, field in padding.layout.fields.items()}
    fields = {key: replace(field, points=known.get(key, field.points)) for key, field in layout.fields.items()}
    return Gatherer(table, replace(layout, fields=fields))


def _added_levels(batch: Batch, padding: Padding) -> Dict[str, str]:
    """The axis of each tensor field with rows that was set after padding."""
    own = {*padding.layout.fields, *padding.layout.bookkeeping_keys}
    return {
        key: padding.axis_with(key, value)
        for key, value in fields_of(batch).items()
        if key not in own and isinstance(value, Tensor) and value.dim()
    }
