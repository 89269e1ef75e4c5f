import pickle

import pytest
import torch
from torch_geometric.utils import to_dense_batch

from padlight import Budget, TraceError, create_dataloader, pad
from padlight.batching.padding.metadata import padding_of

from support import Lazy, Module, Stream, close, graph, graphs, trainer


def maxima(data):
    degree = max(int(ends.bincount(minlength=1).max()) for part in data for ends in part.edge_index)
    return max(part.num_nodes for part in data), max(part.num_edges for part in data), degree


def bounds(batch):
    found = padding_of(pickle.loads(pickle.dumps(batch))).bounds
    return found.widths["node"], found.widths["edge"], found.max_degree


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


class Dense(Module):
    reads = True

    def predict_step(self, batch):
        return to_dense_batch(batch.x, batch.batch)[0] if self.reads else batch.x


def growing():
    options = {"budget": Budget(30, 40, 4), "levels": {"y": "graph"}}
    return [batch for n in (3, 9, 5) for batch in create_dataloader([graph(n, 7)] * 2, **options)]


def test_a_trace_never_serves_wider_graphs_than_it_was_made_for():
    def predict(runtime):
        return trainer(runtime).predict(module, iter(growing()))

    module, expected = Dense(torch.nn.Linear(1, 1)), [torch.stack([graph(n, 7).x] * 2) for n in (3, 9, 5)]
    close(predict("static"), expected, 0)
    with pytest.raises(TraceError, match="may have larger graphs or degrees than the step was traced for"):
        predict("emulator")
    module.reads = False
    close(predict("emulator"), [x.flatten(0, 1) for x in expected], 0)
