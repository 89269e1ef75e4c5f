"""What the batch of a sample holds: the graph's fields at its rows, and the fields that its seeds bring."""

from dataclasses import replace
from typing import Collection, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from padlight.batching.padding.gather import CheckedTable
from padlight.batching.padding.metadata import SEED_ROWS
from padlight.batching.schema.field_names import base_name, end_axes, store_in
from padlight.batching.schema.layout import Layout
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.table import Table
from padlight.batching.schema.tabulate import tabulate
from padlight.sampling.fields import Fields, read_rows
from padlight.sampling.graph import NODE, EdgeType, Kind, LargeGraph, Sample, axis_name
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds
from padlight.sampling.stores import whole


class Placed(NamedTuple):
    """A field's values, which may be padded already, and the axis of their rows. Without one, they stay as they are."""

    values: object
    axis: Optional[str]
    points: Tuple[str, ...] = ()  # As in `Field`.


class Content(NamedTuple):
    """One batch before it is padded.

    Attributes:
        table: One graph, with the fields that are not ``placed``.
        counts: The real rows of each axis.
        hops: By the name of such a field, the nodes or edges that each hop has added.
    """

    table: CheckedTable
    placed: Dict[str, Placed]
    counts: Dict[str, int]
    hops: Dict[str, List[int]]


def row_dim(key: str) -> int:
    """The dimension along which a placed field has its rows."""
    return int(base_name(key) in ("edge_index", "edge_label_index"))


def cycled(values: Tensor, dim: int, size: int) -> Tensor:
    """The rows in turn, until there are ``size``."""
    count = values.size(dim)
    if not count:  # A float may be a length or a weight, to be divided by.
        shape = [size if each == dim else rows for each, rows in enumerate(values.shape)]
        return values.new_full(shape, int(values.is_floating_point()))
    if size > 2 * count:
        turns = [size // count if each == dim else 1 for each in range(values.dim())]
        values, count = values.repeat(turns), size - size % count
    return torch.cat([values, values.narrow(dim, 0, size - count)], dim)


def plain_layout(table: Table, levels: Mapping[str, str]) -> Layout:
    """PyG takes a name such as ``batch_id`` for a numbering that goes on in the next graph. Here it is a feature."""
    layout = settle_layout([table], levels, ())
    fields = {
        key: field if base_name(key) == "edge_index" or field.spec.matrix else replace(field, points=(), selects=None)
        for key, field in layout.fields.items()
    }
    return replace(layout, fields=fields)


class Reader:
    """Reads the fields of samples. ``without_ids`` are the types whose edges have no ids in them."""

    def __init__(self, fields: Fields, without_ids: Collection[EdgeType]) -> None:
        self.fields = fields
        self.graph = graph = fields.graph
        for kind, key, level, _ in fields.fields + fields.carried:
            if level == "edge" and kind in without_ids:
                raise ValueError(
                    f"With subgraph_type='bidirectional', the edges of {graph.name(kind)} are joined with those of "
                    f"another direction, and have no rows of {key!r}. Leave it out with exclude_keys=[{key!r}]."
                )
        data: Union[Data, HeteroData] = HeteroData() if graph.is_hetero else Data()
        for kind in graph.num_nodes:
            store_in(data, kind).num_nodes = 1
        for relation in graph.edge_index:
            store_in(data, relation).edge_index = torch.zeros(2, 0, dtype=torch.long)
        of_graph = [field for field in fields.fields if field.level == "graph"]
        for kind, key, _, values in of_graph:
            store_in(data, kind)[key] = whole(values)
        table = tabulate([data], "the sample")
        levels = {axis_name(graph, field.key, field.kind): "graph" for field in of_graph}
        self.table = CheckedTable(table, plain_layout(table, levels))

    def __call__(self, sample: Sample, sizes: Optional[Mapping[str, int]] = None) -> Content:
        """With ``sizes``, features are read with their padding, which spares a second copy.

        They are read now, as the graph may be edited before anything looks into the batch.
        """
        graph, content = self.graph, Content(self.table, {}, {"graph": 1}, {})
        for relation, pairs in sample.edge_index.items():
            axis = axis_name(graph, "edge", relation)
            content.placed[axis_name(graph, "edge_index", relation)] = Placed(pairs, axis, _ends(graph, relation))
            content.counts[axis] = pairs.size(1)
        edges = {relation: graph.of_kept(relation, places) for relation, places in sample.edges.items()}
        ids: Dict[str, Tuple[Tensor, Tensor]] = {}
        for level, name, by_type in (("node", "n_id", sample.nodes), ("edge", "e_id", edges)):
            for kind, real in by_type.items():
                axis = axis_name(graph, level, kind)
                ids[axis] = real, real if sizes is None or not len(real) else cycled(real, 0, sizes[axis])
                content.placed[axis_name(graph, name, kind)], content.counts[axis] = (
                    Placed(ids[axis][1], axis),
                    len(real),
                )
        for kind, key, level, _ in self.fields.fields + self.fields.carried:
            values, axis = store_in(graph.data, kind)[key], axis_name(graph, level, kind)  # It may have been replaced.
            known = (sample.known or {}).get((kind, key))
            if known is not None and isinstance(values, Tensor) and (values.dim(), values.dtype) == (1, known.dtype):
                content.placed[axis_name(graph, key, kind)] = Placed(known, axis)
            elif axis in ids:  # A store or a file is asked for the real rows only.
                rows = read_rows(values, ids[axis][isinstance(values, Tensor)])
                content.placed[axis_name(graph, key, kind)] = Placed(rows, axis)
            elif level != "graph":
                content.placed[axis_name(graph, key, kind)] = Placed(whole(values), None)
        for kind, counts in (sample.hops or {}).items():
            content.hops[axis_name(graph, f"num_sampled_{'node' if kind in sample.nodes else 'edge'}s", kind)] = counts
        return content


def seed_axis(graph: LargeGraph, seeds: Seeds) -> str:
    """The axis that has a row for each seed and for nothing else."""
    return axis_name(graph, "link" if isinstance(seeds, LinkSeeds) else SEED_ROWS, seeds.kind)


def seed_fields(
    graph: LargeGraph, seeds: Seeds, items: Tensor, sample: Sample, rows: Sequence[Tensor]
) -> Dict[str, Placed]:
    """The fields that PyG's loaders add for the seeds. ``rows`` are as from a ``Sampler``."""
    axis, found = seed_axis(graph, seeds), {}
    for kind, owners in (sample.batch or {}).items():
        found[axis_name(graph, "batch", kind)] = Placed(owners, axis_name(graph, "node", kind), (axis,))
    times = None if seeds.times is None else seeds.times[items[:, 0]]
    if isinstance(seeds, NodeSeeds):
        return found if times is None else {**found, axis_name(graph, "seed_time", seeds.kind): Placed(times, axis)}
    count, (source, _, target) = len(rows[0]), seeds.kind
    places, ends = seeds.scored(items)[:count, 0].clone(), _ends(graph, seeds.kind)  # A batch may be edited.
    named: List[Tuple[str, Kind, Tensor, Tuple[str, ...]]] = [("input_id", seeds.kind, seeds.input_ids_at(places), ())]
    if seeds.are_triplets:
        negatives = rows[1][count:].view(-1, count).t().squeeze(1)
        named += [("src_index", source, rows[0], ends[:1]), ("dst_pos_index", target, rows[1][:count], ends[-1:])]
        named += [("dst_neg_index", target, negatives, ends[-1:])]
    if not seeds.are_triplets or seeds.name == "input_pred_edges":
        named += [("edge_label_index", seeds.kind, torch.stack([rows[0], rows[1][:count]]), ends)]
    if (labels := seeds.labels_at(places)) is not None:
        named += [("edge_label", seeds.kind, labels, ())]
    if times is not None and seeds.are_triplets:
        named += [("seed_time", end, times, ()) for end in (source, target)]
    elif times is not None:
        named += [("edge_label_time", seeds.kind, cycled(times, 0, count), ())]
    return {**found, **{axis_name(graph, key, kind): Placed(values, axis, to) for key, kind, values, to in named}}


def seed_marks(graph: LargeGraph, seeds: NodeSeeds, items: Tensor, rows: Tensor, count: int) -> Dict[str, Placed]:
    """``seed_mask`` and ``input_id``, for ``count`` nodes of which those at ``rows`` are seeds."""
    places, is_seed = np.full(count, -1, np.int64), np.zeros(count, bool)
    places[rows.numpy()], is_seed[rows.numpy()] = seeds.places(items).numpy(), True
    marks = {"seed_mask": torch.from_numpy(is_seed), "input_id": torch.from_numpy(places)}
    axis = axis_name(graph, "node", seeds.kind)
    return {axis_name(graph, key, seeds.kind): Placed(values, axis) for key, values in marks.items()}


def _ends(graph: LargeGraph, kind: EdgeType) -> Tuple[str, ...]:
    return end_axes(kind) if graph.is_hetero else (NODE,)
