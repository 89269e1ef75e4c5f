import pickle

import pytest
import torch

from padlight import Budget, create_dataloader, pad
from padlight.batching.notes import padding_of

from support import Lazy, Module, Stream, graph, graphs, trainer


def maxima(data):
    degree = max(int(ends.bincount(minlength=1).max()) for part in data for ends in part.edge_index)
    return max(part.num_nodes for part in data), max(part.num_edges for part in data), degree


def bounds(batch):
    padding = padding_of(pickle.loads(pickle.dumps(batch)))
    return padding.widths["node"], padding.widths["edge"], padding.max_degree


@pytest.mark.parametrize("wrap", [list, Lazy])
def test_known_sizes_give_the_maxima_of_the_dataset(wrap):
    data = [*graphs(280), graph(3, 40)]
    assert {bounds(batch) for batch in create_dataloader(wrap(data), batch_size=32)} == {maxima(data)}


def test_unknown_sizes_give_whatever_fits_the_budget():
    data, budget = graphs(4), Budget(60, 130, 6)
    batches = [pad(data, budget), *create_dataloader(Stream(data), budget=budget)]
    assert set(map(bounds, batches)) == {(59, 129, 129)}


def test_a_graph_that_is_rewired_later_widens_its_batch():
    data = graphs(8)
    loader = create_dataloader(Lazy(data), batch_size=8)
    max(data, key=lambda part: part.num_edges).edge_index.zero_()
    assert [bounds(batch) for batch in loader] == [maxima(data)]


def test_a_probe_has_other_widths_and_avoids_sizes():
    data = graphs(3)
    batch = pad(data, Budget(60, 130, 6))
    plain, heavy = probe_batches(batch)
    assert bounds(plain) == maxima(data) and bounds(heavy) == tuple(value + 2 for value in maxima(data))
    for size in (heavy.num_nodes, heavy.num_edges, heavy.num_graphs, heavy.num_nodes + heavy.num_edges):
        other = probe_batches(batch, avoid={size})[1]
        assert size not in (other.num_nodes, other.num_edges, other.num_graphs, other.num_nodes + other.num_edges)


class Width(Module):
    check, reads = "off", True

    def predict_step(self, batch):
        return batch.y * 0 + (padding_of(batch).widths["node"] if self.reads else 0)


def growing():
    return [batch for n in (3, 9, 5) for batch in create_dataloader([graph(n, 7)] * 2, **GROWING)]


GROWING = {"budget": Budget(30, 40, 4), "levels": {"y": "graph"}}


def predict(runtime, module):
    return [int(output.max()) for output in trainer(runtime).predict(module, iter(growing()))]


def test_a_trace_never_serves_wider_graphs_than_it_was_made_for():
    module = Width(torch.nn.Identity())
    assert predict("static", module) == [3, 9, 9]
    with pytest.raises(RuntimeError, match="at most 3 node rows in a graph, but this batch may have 9"):
        predict("emulator", module)
    module.reads = False
    assert predict("emulator", module) == [0, 0, 0]
