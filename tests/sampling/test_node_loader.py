import itertools
import pickle

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.testing import MyFeatureStore, MyGraphStore
from torch_geometric.typing import WITH_METIS, WITH_TORCH_SPARSE
from torch_geometric.utils import coalesce, k_hop_subgraph, to_undirected

import padlight
from padlight import Budget, PaddedNodeDataModule
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import step_of

from sampling_support import BOUGHT, BUYS, combinations, large_graph, shop, slow, subgraph_of, typed_graph, with_hubs
from support import close


def seeds_of(loader):
    return [batch.n_id[batch.seed_mask].tolist() for batch in loader]


def test_a_batch_has_the_graphs_rows_with_the_seeds_first():
    data, seeds = large_graph(), torch.randperm(120)[:50]
    module = PaddedNodeDataModule([data], seeds, num_neighbors=[3, 2], batch_size=16)
    batches = list(module.train_dataloader())
    assert len(batches) == 4
    for batch in batches:
        count = int(batch.seed_mask.sum())
        assert batch.seed_mask[:count].all() and (batch.input_id[count:] == -1).all()
        assert torch.equal(seeds[batch.input_id[:count]], batch.n_id[:count])
        assert (batch.num_nodes, batch.num_edges) == (module.budget.num_nodes, module.budget.num_edges)
        (real,) = padlight.unpad(pickle.loads(pickle.dumps(batch)))
        assert all(torch.equal(real[key], value) for key, value in subgraph_of(data, batch).items())
        assert not batch.node_mask[batch.edge_index[:, ~batch.edge_mask]].any()


@pytest.mark.parametrize("loader", ["neighbor", "full"])
def test_fields_of_every_kind_keep_their_rows(loader):
    rows = {"batch_id": torch.arange(120) % 7, "grid": np.arange(720).reshape(120, 2, 3), "pos": torch.randn(120, 3)}
    data, options = changed(u=torch.randn(2, 5), **rows), {"levels": {"u": "graph"}, "num_neighbors": [2]}
    for batch in PaddedNodeDataModule(data, loader=loader, **options).train_dataloader():
        (real,) = padlight.unpad(batch)
        assert all(torch.equal(real[key], torch.as_tensor(values)[real.n_id]) for key, values in rows.items())
        assert torch.equal(real.u, data.u)
        assert torch.equal(batch.batch_id, batch.n_id % 7)  # PyG's batching would shift it, by its name.


@pytest.mark.parametrize("loader", ["neighbor", "full"])
def test_no_tensor_is_dropped_for_its_name_or_size(loader):
    rows = {"class_index": torch.arange(120) + 500, "mass_index": torch.rand(120)}
    whole = {"u": torch.randn(2, 5), "face": torch.randint(120, (3, 9))}
    data = changed(road_index=torch.arange(400) % 7, edge_label=torch.rand(400), few_index=torch.arange(2) * 4)
    options = {"loader": loader, "num_neighbors": [2], "levels": {"face": "graph"}}
    served = PaddedNodeDataModule(data.update({**rows, **whole}), "few_index", **options).train_dataloader()
    ((real,),) = map(padlight.unpad, served)
    assert all(torch.equal(real[key], values[real.n_id]) for key, values in rows.items())
    assert all(torch.equal(real[key], data[key][real.e_id]) for key in ("road_index", "edge_label"))
    assert all(torch.equal(real[key], values) for key, values in whole.items())
    # Released checkpoints hold a digest without these fields.
    plain = changed(face=data.face)
    assert served.digest() == PaddedNodeDataModule(plain, [0, 4], **options).train_dataloader().digest()
    assert len(served.contents()) == 5


def test_no_tensor_of_a_typed_graph_is_dropped():
    data = typed_graph()
    data.u, data["user"].u, data["user"].group_index = torch.rand(3), torch.rand(2, 2), torch.rand(60, 2)
    ((real,),) = map(padlight.unpad, PaddedNodeDataModule(data, num_neighbors=[2]).train_dataloader())
    assert torch.equal(real["user"].group_index, data["user"].group_index[real["user"].n_id])
    assert torch.equal(real.u, data.u) and torch.equal(real["user"].u, data["user"].u)
    data["user", "to", "item"].road_index = torch.arange(130)
    with pytest.raises(ValueError, match="Rename it"):
        PaddedNodeDataModule(data, loader="full").setup()


@pytest.mark.parametrize("loader", ["neighbor", "full"])
def test_no_value_is_dropped_for_its_kind(loader):
    rows = {"names": [f"node {n}" for n in range(120)], "codes": np.array(list("abc") * 40)}
    whole = {"title": "papers", "classes": 3, "meta": {"mean": torch.ones(122)}, "nothing": torch.ones(0)}
    data = changed(notes=tuple(range(400)), **rows, **whole)
    for batch in PaddedNodeDataModule(data, loader=loader, num_neighbors=[2]).train_dataloader():
        for each in (batch, real_rows(batch), *padlight.unpad(batch)):
            assert all(list(each[key]) == [values[n] for n in each.n_id] for key, values in rows.items())
            assert each.notes == each.e_id.tolist()
            assert (each.title, each.classes, each.meta["mean"].shape, each.nothing.shape) == (
                "papers",
                3,
                (122,),
                (0,),
            )


@pytest.mark.parametrize("data", [large_graph(), typed_graph()], ids=["homogeneous", "typed"])
def test_a_padded_batch_counts_its_seeds_and_hops(data):
    is_typed = isinstance(data, HeteroData)
    for batch in PaddedNodeDataModule(data, num_neighbors=[3, 2], batch_size=16).train_dataloader():
        seeds = pickle.loads(pickle.dumps(batch)) if not is_typed else batch["user"]
        assert seeds.batch_size == seeds.seed_mask.sum() == seeds.num_sampled_nodes[0]
        for each in (batch, real_rows(batch)):
            assert all(sum(store.num_sampled_nodes) == store.num_nodes for store in each.node_stores)
            assert all(sum(store.num_sampled_edges) == store.num_edges for store in each.edge_stores)
        if not is_typed:
            model = GraphSAGE(4, 5, 2).double()
            trimmed = model(batch.x, batch.edge_index, None, None, None, None, *hops_of(batch))
            close(trimmed[: batch.batch_size], model(batch.x, batch.edge_index)[: batch.batch_size])
            real, padding = batch.to_data_list()
            assert real.num_nodes == batch.node_mask.sum() and padding.edge_index.max() == padding.num_nodes - 1


def hops_of(batch):
    return batch.num_sampled_nodes, batch.num_sampled_edges


@pytest.mark.parametrize("options", [{"subgraph_type": "induced"}, {"directed": False}])
def test_an_induced_sample_has_all_edges_among_its_nodes(options):
    data = with_hubs()
    for batch in PaddedNodeDataModule(data, num_neighbors=[2, 1], batch_size=50, **options).train_dataloader():
        (real,) = padlight.unpad(batch)
        inside = torch.isin(data.edge_index, real.n_id).all(0)
        assert torch.equal(real.e_id.sort()[0], inside.nonzero()[:, 0]) and "num_sampled_nodes" not in batch
        assert all(torch.equal(real[key], value) for key, value in subgraph_of(data, batch).items())


def test_a_bidirectional_sample_has_each_drawn_edge_once_in_each_direction():
    def samples(data, **options):
        loader = PaddedNodeDataModule(data, num_neighbors=[-1, -1], batch_size=10, **options).predict_dataloader()
        return [real_rows(batch) for batch in itertools.islice(loader, 3)]

    data = large_graph()
    for both, one in zip(samples(data, subgraph_type="bidirectional"), samples(data)):
        assert torch.equal(both.edge_index, coalesce(to_undirected(one.edge_index), sort_by_row=False))
        assert torch.equal(both.n_id[both.edge_index].sort(0)[0], data.edge_index[:, both.e_id].sort(0)[0])
        assert torch.equal(both.edge_attr, data.edge_attr[both.e_id])
    data = shop()
    with pytest.raises(ValueError, match=r"exclude_keys=\['time'\]"):
        samples(data, input_pred_nodes="user", subgraph_type="bidirectional")
    options = {"input_pred_nodes": "user", "exclude_keys": ["time"]}
    for both, one in zip(samples(data, subgraph_type="bidirectional", **options), samples(data, **options)):
        joined = torch.cat([one[BUYS].edge_index, one[BOUGHT].edge_index.flip(0)], 1)
        assert torch.equal(both[BUYS].edge_index, coalesce(joined, sort_by_row=False))
        assert torch.equal(both[BOUGHT].edge_index, both[BUYS].edge_index.flip(0))


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weight_attr": "weight"}, {"loader": "full"}])
def test_a_graph_on_a_gpu_is_sampled_there(options):
    data = changed(weight=torch.rand(400))
    batches = list(PaddedNodeDataModule(data.clone().cuda(), num_neighbors=[3, 2], **options).train_dataloader())
    assert sorted(np.concatenate(seeds_of(batches))) == data.train_mask.nonzero()[:, 0].tolist()
    for batch in batches:
        (real,) = padlight.unpad(batch)
        assert all(torch.equal(real[key], value) for key, value in subgraph_of(data, batch).items())


@pytest.mark.parametrize("loader", [slow("neighbor"), "full"])
def test_every_form_of_seeds(loader):
    data = large_graph()
    ids = data.val_mask.nonzero()[:, 0]
    for seeds in (None, ids, ids.int(), ids.tolist(), ids.numpy(), data.val_mask, "val_mask"):
        module = PaddedNodeDataModule(data, input_val_nodes=seeds, loader=loader, num_neighbors=[2], batch_size=64)
        assert np.concatenate(seeds_of(module.val_dataloader())).tolist() == ids.tolist()
    assert sorted(np.concatenate(seeds_of(module.test_dataloader()))) == sorted(data.test_idx.tolist())
    assert np.concatenate(seeds_of(module.predict_dataloader())).tolist() == list(range(120))


def test_batches_depend_on_seed_and_epoch_only():
    def edges(seed, epochs, stage="train"):
        module = PaddedNodeDataModule(large_graph(), num_neighbors=[2, 2], batch_size=20, seed=seed)
        loader = getattr(module, f"{stage}_dataloader")()
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            torch.rand(1)
            found = [batch.e_id.tolist() for batch in loader]
        return found

    assert edges(1, [3]) == edges(1, [0, 3]) != edges(1, [2])
    assert edges(1, [3]) != edges(2, [3])
    assert edges(1, [0], "val") == edges(1, [0, 5], "val")


@pytest.mark.parametrize(
    "batch_size, shuffle", combinations([2, 16, 200], [True, False], quick=[(16, False), (200, True)])
)
def test_overflow_loses_no_seed_cuts_no_neighbourhood_and_keeps_the_length(batch_size, shuffle):
    data, budget = with_hubs(), Budget(390, 1080, 2) if batch_size == 200 else None
    seeds = torch.arange(min(400, 40 * batch_size)).flip(0)  # The hubs come last.
    options = {"num_neighbors": [-1, -1], "batch_size": batch_size, "budget": budget, "shuffle": shuffle}
    module = PaddedNodeDataModule(data, seeds, input_val_nodes=seeds, **options)
    for loader, epochs in ((module.train_dataloader(), 2), (module.val_dataloader(), 1)):
        length = len(loader)
        for _ in range(epochs):
            batches = list(loader)
            assert len(batches) == length
            assert sorted(np.concatenate(seeds_of(batches))) == sorted(seeds.tolist())
            for batch in batches:
                near = k_hop_subgraph(batch.n_id[batch.seed_mask], 1, data.edge_index, num_nodes=400)[0]
                needed = torch.isin(data.edge_index[1], near).nonzero()[:, 0]
                assert torch.equal(batch.e_id[batch.edge_mask].sort()[0], needed)
        assert budget is None or length > 400 / batch_size


@pytest.mark.parametrize("seeds", [60, slow(400)])
def test_steps_that_overflow_at_random_keep_the_length_in_every_epoch(seeds):
    module = PaddedNodeDataModule(with_hubs(), torch.arange(seeds), num_neighbors=[4, 4], budget=Budget(45, 50, 2))
    loader = module.train_dataloader()
    for epoch in range(3):
        steps = [step.items[:, 1].tolist() for step in loader.steps(epoch)]
        assert len(steps) == len(loader) and all(steps)
        assert sorted(np.concatenate(steps)) == list(range(seeds))


@pytest.mark.parametrize("budget", [None, Budget(75, 70, 2)])
def test_a_rare_hub_among_alike_seeds_fits_wherever_it_comes(budget):
    ring = torch.stack([torch.arange(1, 3001), torch.arange(3000)])
    hub = torch.stack([torch.arange(1000, 1064), torch.full((64,), 17)])
    data = Data(edge_index=torch.cat([ring, hub], 1), num_nodes=3001)
    loader = PaddedNodeDataModule(data, num_neighbors=[-1], budget=budget).train_dataloader()
    items = torch.randperm(3001)
    items = torch.cat([items[items != 17], torch.tensor([17])])[:, None].expand(-1, 2)
    steps = list(loader.packer.in_steps(items, loader.shares, 0, shuffle=True))
    assert len(steps) == len(loader) and sum(len(step.items) for step in steps) == 3001


def test_the_learned_budget_is_well_filled_and_says_so():
    data = with_hubs(20_000, 100_000)
    module = PaddedNodeDataModule(data, num_neighbors=[10, 5], batch_size=512)
    batches = list(module.train_dataloader())
    assert len(batches) == 20
    for level in ("node", "edge"):
        fill = float(torch.cat([batch[f"{level}_mask"] for batch in batches]).double().mean())
        assert fill > 0.85 and module.fill[level] == pytest.approx(fill, abs=0.02)


def test_evaluation_can_have_its_own_fan_outs_and_budget():
    data, other = large_graph(), {"num_neighbors": [-1], "batch_size": 30}
    module = PaddedNodeDataModule(data, num_neighbors=[1], batch_size=8, eval_loader_kwargs=other)
    (batch,) = module.val_dataloader()
    assert batch.edge_mask.sum() == data.val_mask[data.edge_index[1]].sum()
    assert batch.num_edges == module.eval_budget.num_edges > module.budget.num_edges


def test_a_replaced_argument_is_noticed():
    module = PaddedNodeDataModule(large_graph(), num_neighbors=[2], batch_size=10)
    steps, budget = len(module.train_dataloader()), module.budget
    module.batch_size = 30
    assert (steps, len(module.train_dataloader())) == (6, 2)
    assert module.budget.num_nodes > budget.num_nodes


def test_features_can_be_memory_mapped(tmp_path):
    data = large_graph()
    np.save(tmp_path / "x.npy", data.x.numpy())
    mapped = Data(x=np.load(tmp_path / "x.npy", mmap_mode="r"), edge_index=data.edge_index)
    for batch in PaddedNodeDataModule(mapped, num_neighbors=[2], batch_size=60).train_dataloader():
        assert torch.equal(batch.x, data.x[batch.n_id])


@pytest.mark.parametrize("data", [large_graph(), typed_graph()], ids=["homogeneous", "typed"])
def test_a_feature_store_is_read_by_rows(data):
    class Features(MyFeatureStore):
        def _get_tensor(self, attr):
            read.append(len(attr.index))
            return tensors[attr.group_name, attr.attr_name][attr.index]

        def _get_tensor_size(self, attr):
            return tensors[attr.group_name, attr.attr_name].shape

    features, structure, read, tensors = Features(), MyGraphStore(), [], {}
    for store in data.node_stores:
        tensors[store._key, "x"] = store.x
        features.put_tensor(store.x, group_name=store._key, attr_name="x", index=None)
    for store in data.edge_stores:
        structure.put_edge_index(tuple(store.edge_index), edge_type=store._key, layout="coo", size=store.size())
    seeds = ("user", [5, 9, 2]) if isinstance(data, HeteroData) else [5, 9, 2]
    modules = [PaddedNodeDataModule(given, seeds, num_neighbors=[2]) for given in ((features, structure), data)]
    (found,), (expected,) = (module.train_dataloader() for module in modules)
    assert all(torch.equal(a.x, b.x) for a, b in zip(found.node_stores, expected.node_stores))
    assert 3 < max(read) < 20


def test_a_graph_can_be_its_own_stores():
    data = large_graph()
    for batch in PaddedNodeDataModule((data, data), num_neighbors=[2], batch_size=60).train_dataloader():
        assert torch.equal(batch.x, data.x[batch.n_id])
        assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])


def test_clusters_have_all_edges_among_their_nodes_and_every_seed_once():
    data, part = large_graph(), torch.arange(120) ** 2 // 1000
    loader = PaddedNodeDataModule(data, loader="cluster", partitions=part, batch_size=4).train_dataloader()
    first, second = list(loader), list(loader)
    assert len(first) == len(loader) == 4 and seeds_of(first) != seeds_of(second)
    assert sorted(np.concatenate(seeds_of(first))) == data.train_mask.nonzero()[:, 0].tolist()
    for batch in first:
        inside = torch.isin(part, part[batch.n_id[batch.seed_mask]])
        assert torch.equal(batch.n_id[batch.node_mask].sort()[0], inside.nonzero()[:, 0])
        assert torch.equal(batch.e_id[batch.edge_mask].sort()[0], inside[data.edge_index].all(0).nonzero()[:, 0])
        assert torch.equal(padlight.unpad(batch)[0].edge_index, subgraph_of(data, batch).edge_index)


def test_metis_makes_the_parts_or_is_asked_for():
    ring = torch.stack([torch.arange(40), torch.arange(40) // 10 * 10 + (torch.arange(40) + 1) % 10])
    data = Data(edge_index=torch.randperm(40)[ring], num_nodes=40)
    module = PaddedNodeDataModule(data, loader="cluster", num_parts=4, batch_size=1)
    if WITH_METIS or WITH_TORCH_SPARSE:
        assert [int(batch.edge_mask.sum()) for batch in module.train_dataloader()] == [10] * 4
    else:
        with pytest.raises(ImportError, match="or pass partitions"):
            module.setup()


def test_the_full_graph_is_padded_once():
    module = PaddedNodeDataModule(large_graph(), loader="full")
    loaders = module.train_dataloader(), module.val_dataloader()
    (first,), (second,) = (step_of(next(each.batches(0, 0, 1, 0))).steps.fixed_size(["x"]) for each in loaders)
    assert first.data_ptr() == second.data_ptr()
    (train,), (val,) = loaders
    assert train.seed_mask.sum() == 60 and val.seed_mask.sum() == 30


class OneEdgeEach(BaseSampler):
    """Works on sorted edges, as PyG's own sampler does."""

    def __init__(self, data, honest=True):
        self.order, self.honest = data.edge_index[1].argsort(), honest
        self.edges = data.edge_index[:, self.order]

    def sample_from_nodes(self, index, **kwargs):
        options = [(self.edges[1] == seed).nonzero()[:, 0] for seed in index.node]
        edge = torch.cat([each[torch.randperm(len(each))[:1]] for each in options])
        nodes = list(dict.fromkeys(index.node.tolist() + self.edges[0, edge].tolist()))
        row, col = (
            torch.tensor([nodes.index(n) for n in end], dtype=torch.long) for end in self.edges[:, edge].tolist()
        )
        return SamplerOutput(torch.tensor(nodes), row, col, edge)

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError

    @property
    def edge_permutation(self):
        return self.order if self.honest else None


def test_one_of_pygs_samplers_can_be_passed():
    data = large_graph()
    loader = PaddedNodeDataModule(data, node_sampler=OneEdgeEach(data), batch_size=12).val_dataloader()
    state = torch.get_rng_state()
    for batch, again in zip(list(loader), list(loader)):
        assert torch.equal(batch.e_id, again.e_id)
        assert torch.equal(padlight.unpad(batch)[0].edge_index, subgraph_of(data, batch).edge_index)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="edge_permutation"):
        PaddedNodeDataModule(data, node_sampler=OneEdgeEach(data, honest=False)).setup()


def changed(**fields):
    return large_graph().update(fields)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"input_train_nodes": [3, 120]}, "input_train_nodes has the node 120, but data has 120 nodes"),
        ({"input_test_nodes": [-1]}, "input_test_nodes has the node -1"),
        ({"input_train_nodes": [3, 4, 3]}, "the node 3 2 times"),
        ({"input_train_nodes": []}, "selects no nodes"),
        ({"input_train_nodes": torch.ones(7, dtype=torch.bool)}, "each of the 120 nodes"),
        ({"input_train_nodes": torch.ones(120, 2, dtype=torch.bool)}, "one column"),
        ({"input_train_nodes": [1.0]}, "vector of node ids"),
        ({"input_train_nodes": "trainmask"}, "names the field 'trainmask'"),
        ({"input_train_nodes": ("paper", [1])}, "has no types"),
        ({"num_neighbors": None}, "num_neighbors is None"),
        ({"num_neighbors": [5, -2]}, "-1 takes all"),
        ({"num_neighbors": 5}, "for each hop"),
        ({"weight_attr": "weight"}, "not a field"),
        ({"weight_attr": "edge_attr"}, "one number for each"),
        ({"data": changed(weight=-torch.ones(400)), "weight_attr": "weight"}, "not negative"),
        ({"sample_direction": "both"}, "'forward', 'backward'"),
        ({"loader": "saint"}, "loader is 'saint'"),
        ({"loader": "cluster"}, "needs either partitions"),
        ({"loader": "cluster", "partitions": [0, 1]}, "each of 120 nodes"),
        ({"loader": "cluster", "partitions": "y", "budget": Budget(20, 400, 2)}, "The largest part has"),
        ({"num_parts": 3}, "need loader='cluster'"),
        ({"disjoint": True, "loader": "full"}, "needs loader='neighbor'"),
        ({"disjoint": True, "subgraph_type": "induced"}, "goes with neither"),
        ({"subgraph_type": "both"}, "subgraph_type is 'both'"),
        ({"data": changed(bags=[torch.ones(2)] * 120)}, "Stack them"),
        ({"drop_last": True}, "does not support drop_last=True"),
        ({"eval_loader_kwargs": {"shuffle": True}}, "eval_loader_kwargs has 'shuffle'"),
        ({"budget": Budget(6, 100, 2)}, "neighbourhood of the seed .* num_nodes is larger"),
        ({"budget": Budget(200, 400, 2), "loader": "full"}, "has 400 edges, but the budget holds 399"),
        ({"data": [large_graph(), large_graph()]}, "holds 2 graphs"),
        ({"data": changed(edge_index=torch.tensor([[0], [500]]))}, "edge_index has the node 500"),
        ({"data": changed(edge_attr=torch.ones(3))}, "needs 400 rows"),
        ({"data": changed(other_edge_index=torch.zeros(2, 400).long())}, "exclude_keys=.'other_edge_index'"),
        ({"data": changed(mass_index=torch.ones(120, 1))}, "Rename it"),
        ({"data": changed(face=torch.zeros(3, 5).long())}, "takes it for node ids"),
        ({"data": changed(n_id=torch.arange(120) + 1)}, "needs for itself"),
        ({"data": large_graph(50, 50)}, "node-level or edge-level"),
        ({"data": typed_graph(), "input_train_nodes": ("film", [0])}, "node types are"),
        ({"data": typed_graph(), "input_train_nodes": [0]}, "has no node type"),
        ({"data": typed_graph(), "num_neighbors": {("user", "to", "item"): [2]}}, "lacks the edge types"),
        ({"data": typed_graph(), "num_neighbors": {("user", "of", "item"): [2]}}, "edge types are"),
        ({"data": typed_graph(), "budget": Budget(99, 999, 2)}, "dicts with the types"),
        (
            {"data": typed_graph(), "num_neighbors": {k: [1] * len(k[0]) for k in typed_graph().edge_types}},
            "differ in length",
        ),
    ],
)
def test_bad_input_is_refused_in_setup(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PaddedNodeDataModule(**{"data": large_graph(), "num_neighbors": [3, 3], **options}).setup("fit")


@pytest.mark.parametrize("fan_out", [399, 10**9, 10**30])
def test_a_fan_out_above_every_degree_takes_all_edges(fan_out):
    def edges(count, **options):
        data = large_graph()
        data.weight = torch.ones(400)
        loader = PaddedNodeDataModule(data, num_neighbors=[count] * 2, **options).val_dataloader()
        return [batch.e_id[batch.edge_mask].tolist() for batch in loader]

    assert edges(fan_out) == edges(fan_out, weight_attr="weight") == edges(-1)


def test_more_draws_with_replacement_than_fit_in_memory_are_refused():
    with pytest.raises(MemoryError, match="pass -1"):
        PaddedNodeDataModule(large_graph(), num_neighbors=[10**12], replace=True).setup()
