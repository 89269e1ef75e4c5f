"""An index that the loader has checked costs a step nothing, and one that may have changed since is checked again."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch_geometric.data import Data, HeteroData

import padlight
from padlight.batching.padding.real_rows import real_rows
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.inputs import inputs_from
from padlight.tracing.recording import StepSpec

WRITES = ("author", "writes", "paper")


def ring():
    data = Data(x=torch.randn(4, 2), edge_index=torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]]))
    return padlight.pad([data], padlight.Budget(9, 7, 3))


def bipartite():
    data = HeteroData(author={"x": torch.randn(4, 2)}, paper={"x": torch.randn(2, 2)})
    data[WRITES].edge_index = torch.tensor([[0, 3, 1], [0, 1, 1]])
    return padlight.pad([data], padlight.Budget({"author": 8, "paper": 9}, {WRITES: 6}, 3))


def replayed(step, batch, layer=None, runtime=None):
    """Returns the trace's requirements."""
    layer, runtime = layer or torch.nn.Linear(2, 2), runtime or ReplayRuntime(compile=False)
    runtime.run("step", StepSpec(layer, lambda batch: step(layer, batch).sum()), real_rows(batch), True)
    return runtime.stages["step"].traces.known[0].record.requirements


def pooled(layer, batch):
    h = layer(batch.x, batch.edge_index)
    return gnn.global_mean_pool(h, batch.batch) + gnn.global_add_pool(h, batch.batch, batch.num_graphs)


@pytest.mark.parametrize("kind", [gnn.GCNConv, pytest.param(gnn.GATConv, marks=pytest.mark.slow)])
def test_message_passing_with_added_loops_and_pooling_need_no_check(kind):
    assert not replayed(pooled, ring(), kind(2, 2))


def test_each_row_of_a_bipartite_index_is_known_to_fit_its_own_type_only():
    def step(layer, batch):
        return layer((batch["author"].x, batch["paper"].x), batch[WRITES].edge_index)

    assert not replayed(step, bipartite(), gnn.SAGEConv(2, 2))
    with pytest.raises(IndexError, match="Index 3 is out of bounds for a dimension of size 2"):
        replayed(lambda layer, batch: layer(batch["paper"].x)[batch[WRITES].edge_index.flip(0)[1]], bipartite())
    with pytest.raises(IndexError, match="Index 3 is out of bounds for a dimension of size 2"):
        replayed(lambda layer, batch: layer(batch["paper"].x)[batch[WRITES].edge_index[0]], bipartite())


@pytest.mark.parametrize(
    "look_up",
    [
        lambda h, batch: h[batch.edge_index[0] + 1],
        lambda h, batch: h[1:][batch.edge_index[0]],
        lambda h, batch: h[torch.cat([batch.edge_index[0], torch.arange(len(h) + 1)])],
        lambda h, batch: h[batch.edge_index.clone().index_fill_(1, torch.tensor([0]), 4)[0]],
        lambda h, batch: gnn.global_add_pool(h, batch.batch)[batch.edge_index[0]],
    ],
)
def test_a_computed_index_or_another_size_is_checked(look_up):
    with pytest.raises(IndexError, match=r"Index \d is out of bounds"):
        replayed(lambda layer, batch: look_up(layer(batch.x), batch), ring())


@pytest.mark.parametrize("value", [4, -5])
def test_an_edge_that_was_changed_in_the_padded_batch_is_checked(value):
    def step(layer, batch):
        return layer(batch.x)[batch.edge_index[1]]

    layer, runtime, batch = torch.nn.Linear(2, 2), ReplayRuntime(compile=False), ring()
    assert not replayed(step, ring(), layer, runtime)
    batch.edge_index.numpy()[1, 2] = value
    with pytest.raises(IndexError, match=f"Index {value} is out of bounds for a dimension of size 4"):
        replayed(step, batch, layer, runtime)


@pytest.mark.parametrize(("is_unseen", "into"), [(True, ("node",)), (False, ())])
def test_indices_on_a_device_are_not_read_and_are_trusted_only_if_nobody_has_had_them(is_unseen, into):
    inputs = inputs_from(real_rows(ring().to("meta")), is_unseen=is_unseen)
    assert inputs.fields["batch.edge_index"].indices.into == into
