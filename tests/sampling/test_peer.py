"""Batches beside those of PyG's own loaders, where nothing is left to chance. They need pyg-lib."""

import pytest
import torch
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from padlight import Budget, PaddedLinkDataModule, PaddedNodeDataModule
from padlight.batching.padding.real_rows import real_rows

from sampling_support import BUYS, shop, timed_graph

pytestmark = pytest.mark.skipif(not WITH_PYG_LIB, reason="needs pyg-lib")
TIMES = torch.tensor([4, 19, 11, 8, 15])
OPTIONS = {
    "plain": {},
    "disjoint": {"disjoint": True},
    "uniform": {"time_attr": "time"},
    "last": {"time_attr": "time", "temporal_strategy": "last", "num_neighbors": [3, 2]},
    "bidirectional": {"time_attr": "time", "subgraph_type": "bidirectional"},
    "induced": {"subgraph_type": "induced"},
}


@pytest.fixture(params=["plain-edge", "plain-node", "typed-edge", "typed-node"])
def data(request):
    kind, level = request.param.split("-")
    return (shop if kind == "typed" else timed_graph)(level=level)


@pytest.fixture(params=OPTIONS)
def options(request, data):
    is_by_chance = request.param == "last" and "item" in getattr(data, "node_types", ()) and "time" in data["item"]
    if is_by_chance or (request.param == "induced" and not WITH_TORCH_SPARSE):
        pytest.skip("users have no time to be taken by" if is_by_chance else "needs torch-sparse")
    return {"num_neighbors": [-1, -1], "batch_size": 5, "shuffle": False, **OPTIONS[request.param]}


def assert_alike(found, expected):
    """PyG sorts a node's edges without keeping their order, so rows are compared as sets."""

    def nodes(store):
        return list(zip(store.n_id.tolist(), store.batch.tolist() if is_disjoint else [0] * store.num_nodes))

    def pairs(batch, store, key):
        ends = [nodes(batch[end] if end else batch) for end in (store._key or [None] * 3)[::2]]
        return [(ends[0][source], ends[1][target]) for source, target in store[key].t().tolist()]

    is_disjoint = "batch" in expected.node_stores[0]
    for ours, theirs in zip(found.node_stores, expected.node_stores):
        assert sorted(nodes(ours)) == sorted(nodes(theirs))
    for ours, theirs in zip(found.edge_stores, expected.edge_stores):
        assert sorted(pairs(found, ours, "edge_index")) == sorted(pairs(expected, theirs, "edge_index"))
        if "edge_label_index" in theirs:
            assert pairs(found, ours, "edge_label_index") == pairs(expected, theirs, "edge_label_index")
    for ours, theirs in zip(found.stores, expected.stores):
        assert set(theirs) <= set(ours)
        for key in ("num_sampled_nodes", "num_sampled_edges", "seed_time", "edge_label_time"):
            assert torch.as_tensor(ours.get(key, [])).tolist() == torch.as_tensor(theirs.get(key, [])).tolist()


def budget_for(data):
    nodes, edges = (dict.fromkeys(getattr(data, kinds, ()), 999) for kinds in ("node_types", "edge_types"))
    return Budget(nodes or 999, edges or 999, 2)


def left_out(data, options):
    """What PyG drops."""
    is_dropped = options.get("subgraph_type") == "bidirectional" and BUYS in getattr(data, "edge_types", ())
    return [(kind, "time") for kind in data.edge_types] if is_dropped else None


def test_nodes(data, options):
    seeds = torch.tensor([3, 1, 7, 9, 2])
    seeds, times = ("user", seeds) if hasattr(data, "node_types") else seeds, TIMES if "time_attr" in options else None
    module = PaddedNodeDataModule(data, seeds, input_train_time=times, exclude_keys=left_out(data, options), **options)
    ((found,), (expected,)) = (
        module.train_dataloader(),
        NeighborLoader(data, input_nodes=seeds, input_time=times, **options),
    )
    assert_alike(real_rows(found), expected)


def test_links(data, options):
    pairs = torch.tensor([[3, 1, 7, 9, 3], [2, 2, 5, 0, 8]])
    pairs, times = (BUYS, pairs) if hasattr(data, "node_types") else pairs, TIMES if "time_attr" in options else None
    train = {
        "input_train_edges": pairs,
        "input_train_time": times,
        "budget": budget_for(data),
        "exclude_keys": left_out(data, options),
    }
    (found,) = PaddedLinkDataModule(
        data, input_pred_edges=pairs, input_pred_time=times, **train, **options
    ).predict_dataloader()
    (expected,) = LinkNeighborLoader(data, edge_label_index=pairs, edge_label_time=times, **options)
    assert_alike(real_rows(found), expected)
