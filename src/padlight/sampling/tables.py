"""Each sample as a table of one graph. What all samples share is settled once, and features are copied once."""

from dataclasses import replace
from typing import Any, Dict, Iterator, Mapping, Tuple, Union

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from padlight.batching.budget import Budget, types_of
from padlight.batching.pad import axis_sizes
from padlight.batching.padding.gather import CheckedTable
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import base_name, store_in, store_of
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.tabulate import tabulate
from padlight.sampling.fields import Fields, read_rows
from padlight.sampling.graph import Sample, axis_name
from padlight.sampling.stores import whole

PAIRS = ("edge_index", "edge_label_index")


class SampleTables:
    """For the samples of one split. ``added`` shows the fields that its seeds bring along ``axis``."""

    def __init__(self, fields: Fields, budget: Budget, max_degree: int, axis: str, added: Mapping[str, Tensor]) -> None:
        self.fields = fields
        data, levels = _specimen(fields, axis, added)
        table = tabulate([data], "the sample", empty_stores=types_of(budget))
        layout = settle_layout([table], levels, ())
        # PyG takes a name such as `batch_id` or `class_index` for a numbering that goes on in the next graph. Here it
        # is a feature.
        own = {axis_name(fields.graph, field.key, field.kind) for field in fields.fields}
        plain = {key: replace(field, points=()) for key, field in layout.fields.items() if key in own}
        layout = replace(layout, fields={**layout.fields, **plain})
        self.specimen = CheckedTable(table, layout)
        self.sizes = axis_sizes(budget, layout)
        bounds = Bounds.of_sizes(self.sizes)
        self.bounds = replace(bounds, max_degree=min(bounds.max_degree, max_degree))

    def __call__(self, sample: Sample, added: Mapping[str, Tensor]) -> CheckedTable:
        table, layout = self.specimen.table, self.specimen.layout
        counts, columns = dict(self.specimen.counts), dict(table.columns)
        graph = self.fields.graph
        edges = {kind: graph.of_kept(kind, places) for kind, places in sample.edges.items()}
        ids = {"node": _on_cpu(sample.nodes), "edge": _on_cpu(edges)}
        own = {"n_id": ids["node"], "e_id": ids["edge"], "edge_index": _on_cpu(sample.edge_index)}
        found = {axis_name(graph, key, kind): each for key, part in own.items() for kind, each in part.items()}
        for key, values in {**added, **found}.items():
            values = torch.stack(tuple(values), 1) if base_name(key) in PAIRS else values
            counts[layout.fields[key].level] = np.array([len(values)])
            columns[key] = replace(columns[key], values=values)
        for key, values in self._features(ids):
            columns[key] = replace(columns[key], values=values)
        for key, field in layout.fields.items():
            if field.points:
                steps = np.stack([counts[str(axis)] for axis in field.points], 1)
                columns[key] = replace(columns[key], rows=counts[field.level], steps=steps)
        return self.specimen.with_table(replace(table, columns=columns), counts)

    def _features(self, ids: Mapping[str, Mapping[Any, Tensor]]) -> Iterator[Tuple[str, Tensor]]:
        """They are read now, as the graph may be edited before anything looks into the batch."""
        graph = self.fields.graph
        for kind, key, level, _ in self.fields.fields:
            if level in ids:
                rows, values = ids[level][kind], store_in(graph.data, kind)[key]  # It may have been replaced.
                # With its padding, no second copy is needed. A store or a file is asked for the real rows only.
                if isinstance(values, Tensor) and len(rows):
                    rows = torch.from_numpy(np.resize(rows.numpy(), self.sizes[axis_name(graph, level, kind)]))
                yield axis_name(graph, key, kind), read_rows(values, rows)


def _on_cpu(by_type: Mapping[Any, Tensor]) -> Dict[Any, Tensor]:
    return {kind: tensor.cpu() for kind, tensor in by_type.items()}


def _specimen(fields: Fields, axis: str, added: Mapping[str, Tensor]) -> Tuple[Union[Data, HeteroData], Dict[str, str]]:
    """A sample with the first row of each type, and the levels of its fields."""
    graph = fields.graph
    data, levels = HeteroData() if graph.is_hetero else Data(), {}
    first: Dict[Any, Tensor] = {kind: torch.arange(min(count, 1)) for kind, count in graph.num_nodes.items()}
    first.update({kind: torch.arange(min(pairs.size(1), 1)) for kind, pairs in graph.edge_index.items()})
    for kind, key, level, values in fields.fields:
        ids = None if level == "graph" else first[kind]
        store_in(data, kind)[key] = whole(values) if ids is None else read_rows(values, ids)
        levels[axis_name(graph, key, kind)] = level
    for kind in graph.num_nodes:
        store_in(data, kind).update({"n_id": first[kind], "num_nodes": len(first[kind])})
        levels["n_id"] = "node"
    for relation in graph.edge_index:
        store_in(data, relation).update({"e_id": first[relation], "edge_index": first[relation].expand(2, -1)})
        levels["e_id"] = "edge"
    for key, given in added.items():
        store_in(data, store_of(axis))[base_name(key)] = 0 * given[:, :1] if base_name(key) in PAIRS else given[:1]
        levels[key] = base_name(axis)
    return data, levels
