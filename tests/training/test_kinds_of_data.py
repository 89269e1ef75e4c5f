"""Pairs, sparse matrices, hypergraphs, dense graphs, further axes and metadata train as they do in stock PyG."""

import copy
import itertools
from collections import namedtuple

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as gnn
from torch_geometric import transforms as T
from torch_geometric.data import Data, TemporalData
from torch_geometric.data.hypergraph_data import HyperGraphData
from torch_geometric.loader import DataLoader, DenseDataLoader

import padlight
from padlight import Budget, PaddedDataModule, Target, collect, create_dataloader

import hetero_support
from process_support import in_two_processes
from sampling_support import combinations
from support import RUNTIMES, Lazy, close, count_traces, graph, sgd, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*([Ss]parse|Unable to accurately infer)")
COUNT = 14


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def small(i, nodes=None, **fields):
    full = graph(nodes or 3 + i % 5, 5 + i % 7, i)
    return Data(**{"x": full.x, "edge_index": full.edge_index, "y": full.y, "number": i, **fields})


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = gnn.GCNConv(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)

    def nodes(self, batch):
        return self.norm(self.conv(batch.x, batch.edge_index)).tanh()

    def forward(self, batch):
        return self.head(gnn.global_mean_pool(self.nodes(batch), batch.batch))


class Case(padlight.MaskedStepMixin, L.LightningModule):
    """``loss`` is the oracle's. Without a ``target``, it is the hand-written step too."""

    target, options, loader, network = None, {}, DataLoader, Pooled

    def __init__(self):
        super().__init__()
        self.net = self.network().double()

    def forward(self, batch):
        return self.output(self.net, batch)

    def output(self, net, batch):
        return net(batch)

    def loss(self, output, batch):
        return F.mse_loss(output, batch.y)

    def training_loss(self, batch):
        return super().training_loss(batch) if self.target else self.loss(self(batch), batch)

    def configure_targets(self):
        return self.target

    def configure_optimizers(self):
        return sgd(self.parameters())

    @classmethod
    def data(cls):
        return [cls.item(i) for i in range(COUNT)]

    @classmethod
    def collated(cls, items):
        return next(iter(cls.loader(items, batch_size=len(items), **cls.options)))


class Pairs(Case):
    item = staticmethod(lambda i: (small(i), small(2 * i + 31)))
    target = Target("y", loss=nn.MSELoss(), store=1)

    def output(self, net, batch):
        return net(batch[0]) * net(batch[1])

    def loss(self, output, batch):
        return F.mse_loss(output, batch[1].y)


class LabelledPairs(Case):
    item = staticmethod(lambda i: (small(i), small(i + 32), i / 7, f"pair {i}", i % 2))

    def output(self, net, batch):
        first, second, *_ = batch
        return (net(first) - net(second))[:, 0]

    def loss(self, output, batch):
        return ((output - batch[2]).square() * (1 + batch[4])).mean()


class Contrastive(Case):
    item = staticmethod(lambda i: {"anchor": small(i), "views": [small(i + 21), small(i + 43)]})

    def output(self, net, batch):
        return net(batch["anchor"]) + net(batch["views"][0]) * net(batch["views"][1])

    def loss(self, output, batch):
        return F.cross_entropy(output @ output.t(), torch.arange(len(output)))


class LabelledDicts(Case):
    item = staticmethod(lambda i: {"y": normal(1), "left": small(i), "right": small(i + 22)})
    target = Target("y", loss=nn.MSELoss())

    def output(self, net, batch):
        return net(batch["left"]) - net(batch["right"])

    def loss(self, output, batch):
        return F.mse_loss(output, batch["y"])


Mixed = namedtuple("Mixed", "plain typed")


class MixedPairs(Case):
    item = staticmethod(lambda i: Mixed(small(i), hetero_support.graph((3 + i % 4, 2, 2 + i % 2), i, complete=True)))
    network = staticmethod(lambda: nn.ModuleList([Pooled(), hetero_support.Net()]))

    def output(self, net, batch):
        return net[0](batch.plain) + net[1](batch.typed)["y"]

    def loss(self, output, batch):
        return F.mse_loss(output, batch.typed.y)


def sparse(convs, layout=torch.sparse_csr, width=()):
    class Sparse(Case):
        network = staticmethod(lambda: nn.ModuleList(convs()))
        target = Target("y", "graph", nn.MSELoss())

        @staticmethod
        def item(i):
            data = small(i)
            data.edge_weight = normal(data.num_edges, *width).abs() + 0.1
            return T.ToSparseTensor(layout=layout)(data)

        def output(self, net, batch):
            assert batch.adj_t.layout == layout and "edge_index" not in batch
            h = batch.x
            for conv in net:
                h = conv(h, batch.adj_t).tanh()
            return gnn.global_mean_pool(h, batch.batch).sum(1, keepdim=True)

    return Sparse


class ByHand(nn.Linear):
    def forward(self, x, adj_t):
        h = super().forward(x)
        return adj_t @ h + torch.sparse.mm(adj_t.t(), h) / adj_t.size(0) + adj_t.to_dense().sum(1, keepdim=True)


class Links(Case):
    target = Target("edge_label", "link", nn.BCEWithLogitsLoss())
    count = staticmethod(lambda i: i % 4 + 1)

    @classmethod
    def item(cls, i):
        links = cls.count(i)
        return small(i, edge_label_index=torch.randint(3, (2, links)), edge_label=normal(links).gt(0).double())

    def output(self, net, batch):
        return net.nodes(batch)[batch.edge_label_index].prod(0).sum(1)

    def loss(self, output, batch):
        return F.binary_cross_entropy_with_logits(output, batch.edge_label)


class EquallyManyLinks(Links):
    count = staticmethod(lambda i: 3)


class TypedLinks(Case):
    network = staticmethod(lambda: gnn.SAGEConv((3, 4), 3))
    target = Target("edge_label", "link", nn.MSELoss(), store=hetero_support.WRITES)

    @staticmethod
    def item(i):
        data = hetero_support.graph((3 + i % 4, 2 + i % 3, 1), i, complete=True)
        store = data[hetero_support.WRITES]
        store.edge_label, store.edge_label_index = normal(1 + i % 3), torch.randint(2, (2, 1 + i % 3))
        return data

    def output(self, net, batch):
        store, authors = batch[hetero_support.WRITES], batch["author"].x
        papers = net((authors, batch["paper"].x), store.edge_index)
        return (authors[store.edge_label_index[0]] * papers[store.edge_label_index[1]]).sum(1)

    def loss(self, output, batch):
        return F.mse_loss(output, batch[hetero_support.WRITES].edge_label)


class TwoSets(Data):
    def __inc__(self, key, value, *args, **kwargs):
        if key == "edge_index":
            return torch.tensor([[len(self.x_s)], [len(self.x_t)]])
        return super().__inc__(key, value, *args, **kwargs)


class Bipartite(Case):
    network = staticmethod(lambda: gnn.SAGEConv((4, 2), 3))
    target = Target("y", "node", nn.CrossEntropyLoss(), mask="chosen")

    @staticmethod
    def item(i):
        sources, targets = 3 + i % 3, 2 + i % 4
        edge_index = torch.stack([torch.randint(n, (6 + i % 5,)) for n in (sources, targets)])
        labels = {"y": torch.randint(3, (targets,)), "chosen": torch.arange(targets) != 1}
        return TwoSets(edge_index=edge_index, x_s=normal(sources, 4), x_t=normal(targets, 2), number=i, **labels)

    def output(self, net, batch):
        return net((batch.x_s, batch.x_t), batch.edge_index)

    def loss(self, output, batch):
        return F.cross_entropy(output[batch.chosen], batch.y[batch.chosen])


class BipartiteWithoutLevel(Bipartite):
    target = Target("y", loss=nn.CrossEntropyLoss(), mask="chosen")


class SixNodes(Case):
    item = staticmethod(lambda i: small(i, 6, y=torch.randint(5, (6,)), train_mask=torch.arange(6) != i % 6))
    target = Target("y", "node", nn.CrossEntropyLoss(), mask="train_mask")

    def output(self, net, batch):
        return net.nodes(batch)

    def loss(self, output, batch):
        return F.cross_entropy(output[batch.train_mask], batch.y[batch.train_mask])


class SixNodesWithoutLevel(SixNodes):
    target = Target("y", loss=nn.CrossEntropyLoss(), mask="train_mask")


class FiveTasksOnFiveNodes(Case):
    item = staticmethod(lambda i: small(i, 5, y=normal(5), charge=normal(5, 1)))
    target = Target("y", "graph", nn.MSELoss())

    def output(self, net, batch):
        return gnn.global_mean_pool(net.nodes(batch) * batch.charge, batch.batch)

    def loss(self, output, batch):
        return F.mse_loss(output, batch.y.view(-1, 5))


class Rings(Case):
    """As many edges as nodes."""

    target = Target("y", "edge", nn.MSELoss())

    @staticmethod
    def item(i):
        nodes = torch.arange(3 + i % 5)
        return small(i, edge_index=torch.stack([nodes, nodes.roll(1)]), y=normal(len(nodes), 1))

    def output(self, net, batch):
        return net.head(net.nodes(batch)[batch.edge_index].prod(0))


class Hypergraphs(Case):
    network = staticmethod(lambda: gnn.HypergraphConv(4, 1))
    target = Target("y", "node", nn.MSELoss())

    @staticmethod
    def item(i):
        nodes, edges = 5 + i % 4, 2 + i % 3
        index = torch.stack([torch.arange(2 * nodes) % nodes, torch.arange(2 * nodes) * edges // (2 * nodes)])
        return HyperGraphData(x=normal(nodes, 4), edge_index=index, y=normal(nodes, 1), number=i)

    def output(self, net, batch):
        return net(batch.x, batch.edge_index)


class AttendedHypergraphs(Hypergraphs):
    network = staticmethod(lambda: gnn.HypergraphConv(4, 1, use_attention=True))

    @staticmethod
    def item(i):
        data = Hypergraphs.item(i)
        data.edge_attr = normal(2 + i % 3, 4)
        return data

    def output(self, net, batch):
        return net(batch.x, batch.edge_index, hyperedge_attr=batch.edge_attr, num_edges=batch.num_edges)


class Metadata(Case):
    target = Target("y", loss=nn.MSELoss())

    @staticmethod
    def item(i):
        meta = {"source": f"file {i}", "year": 2000 + i, "run": {"scores": normal(i % 3), "tags": ["a"] * i}}
        return small(i, meta=meta, spectrum=normal(i * 3 % 11, 2), views=[normal(2), normal(1 + i % 2)], notes=None)


class UsedMetadata(Metadata):
    def output(self, net, batch):
        return net(batch) * (batch.meta["year"][:, None] - 2000) / 9 + batch.spectrum.sum() + batch.views[1].mean()


class DiffPool(Case):
    loader = DenseDataLoader
    network = staticmethod(lambda: nn.ModuleList([gnn.DenseSAGEConv(4, 3), gnn.DenseSAGEConv(4, 2)]))
    target = Target("y", loss=nn.CrossEntropyLoss())

    @staticmethod
    def item(i):
        data = small(i, y=torch.tensor([i % 3]))
        data.edge_attr = normal(data.num_edges).abs()
        return T.ToDense(8)(data)

    def output(self, net, batch):
        h, assignment = (conv(batch.x, batch.adj, batch.mask) for conv in net)
        h, _, link, entropy = gnn.dense_diff_pool(h, batch.adj, assignment, batch.mask)
        return h.mean(1) * (1 + link + entropy)

    def loss(self, output, batch):
        return F.cross_entropy(output, batch.y.view(-1))


CASES = {case.__name__: case for case in list(globals().values()) if isinstance(case, type) and hasattr(case, "item")}
CASES.update(
    sparse_gcn=sparse(lambda: [gnn.GCNConv(4, 3)]),
    sparse_coo=sparse(lambda: [gnn.GCNConv(4, 3), gnn.GraphConv(3, 3)], torch.sparse_coo),
    sparse_sage=sparse(lambda: [gnn.SAGEConv(4, 3), gnn.SAGEConv(3, 3, "max"), gnn.GINConv(nn.Linear(3, 3))]),
    sparse_attention=sparse(lambda: [gnn.GATConv(4, 3), gnn.GATv2Conv(3, 3), gnn.TransformerConv(3, 3)]),
    sparse_propagation=sparse(lambda: [gnn.SGConv(4, 3, 2), gnn.APPNP(2, 0.1), gnn.TAGConv(3, 3, 1)]),
    sparse_features=sparse(lambda: [gnn.GINEConv(nn.Linear(4, 3))], torch.sparse_coo, (4,)),
    sparse_by_hand=sparse(lambda: [ByHand(4, 3)], torch.sparse_coo),
)


def numbers_in(batch):
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, (list, tuple)) else [batch]
    return next(part.number.tolist() for part in parts if hasattr(part, "number"))


class Seen(L.Callback):
    def __init__(self, read=numbers_in):
        self.steps, self.read = [], read

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.steps += map(self.read, batch) if type(batch).__name__ == "MicroBatches" else [self.read(batch)]


def assert_stock_agrees(module, stock, updates, collated):
    optimizer = sgd(stock.parameters())
    for update in updates:
        batch = collated(update)
        optimizer.zero_grad()
        module.loss(module.output(stock, batch), batch).backward()
        optimizer.step()
    close(module.net.state_dict(), stock.state_dict())


def fit(case, runtime, wrap=list, served=None, **options):
    data, module, seen = case.data(), case(), Seen()
    stock, run = copy.deepcopy(module.net), trainer(runtime, callbacks=[seen], **options)
    served = PaddedDataModule(wrap(data), pred_dataset=data, **{"batch_size": 4, **(served or {})})
    run.fit(module, served)
    assert sorted(itertools.chain(*seen.steps)) == sorted(2 * list(range(COUNT)))
    assert_stock_agrees(module, stock, seen.steps, lambda numbers: case.collated([data[i] for i in numbers]))
    return run, module, served, stock.eval(), case.collated(data)


QUICK = [(name, "eager") for name in CASES if not name.startswith("sparse")] + [("sparse_gcn", "static")]
QUICK += [("sparse_by_hand", "eager")]


@pytest.mark.parametrize("name, runtime", combinations(CASES, RUNTIMES, quick=QUICK))
@pytest.mark.rotated(shares=8)
def test_training_and_prediction_equal_stock(name, runtime, monkeypatch):
    traces = count_traces(monkeypatch)
    run, module, served, stock, whole = fit(CASES[name], runtime)
    assert len(traces) == (runtime != "eager")
    predictions = collect(run.predict(module, served))
    assert predictions.index.unique().tolist() == list(range(COUNT))
    if name not in ("UsedMetadata", "DiffPool", "sparse_by_hand"):  # These mix the graphs of a batch.
        close(predictions.output, module.output(stock, whole).detach())


SOME = ["LabelledPairs", "MixedPairs", "UsedMetadata", "sparse_gcn", "Hypergraphs", "DiffPool", "SixNodes"]


@pytest.mark.parametrize("name, runtime", combinations(SOME, ["eager", "static"], quick=[]))
def test_lazy_datasets(name, runtime):
    fit(CASES[name], runtime, Lazy)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOME)
def test_calls_whose_last_batches_are_halved(name):
    fit(CASES[name], "emulator", strategy=padlight.IPUStrategy("emulator", device_iterations=3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LabelledPairs", "Metadata", "sparse_gcn", "Hypergraphs", "DiffPool"])
def test_a_budget_of_nodes_edges_and_graphs_is_enough(name):
    fit(CASES[name], "static", served={"budget": Budget(30, 60, 6)})


def same(found, expected):
    if isinstance(expected, Data):
        return all(same(found[key], value) for key, value in expected.items())
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(same(found[key], expected[key]) for key in expected)
    if isinstance(expected, (list, tuple)):
        return len(found) == len(expected) and all(map(same, found, expected))
    if isinstance(expected, torch.Tensor):
        kinds = [(tensor.layout, tensor.dtype) for tensor in (found, expected)]
        return kinds[0] == kinds[1] and torch.equal(found.to_dense(), expected.to_dense())
    return found == expected


@pytest.mark.parametrize("name", ["LabelledPairs", "Contrastive", "Metadata", "sparse_gcn", "sparse_coo", "DiffPool"])
def test_real_rows_are_the_stock_batch_and_unpad_gives_the_items(name):
    case = CASES[name]
    data = case.data()
    (batch,) = create_dataloader(data, batch_size=COUNT)
    assert name == "LabelledPairs" or same(padlight.unpad(batch), data)
    with padlight.padded(nn.Identity(), batch):
        assert same(batch, case.collated(data))


def test_each_part_has_its_budget():
    data = [(small(i), small(i, 30)) for i in range(COUNT)]
    budget = create_dataloader(data, batch_size=4).budget
    assert budget[0].num_nodes < 40 < 120 < budget[1].num_nodes
    given = Budget(20, 50, 4), Budget(100, 60, 4)
    assert {(len(a.x), len(b.x)) for a, b in create_dataloader(data, budget=given)} == {(20, 100)}
    with pytest.raises(ValueError, match=r"in its part \[1\], has 30 nodes"):
        create_dataloader(data, budget=(given[0], given[0]))
    with pytest.raises(TypeError, match="Item 14 of the dataset has the parts"):
        create_dataloader([*data, data[0][:1]])


def test_an_edit_of_a_part_is_served():
    data = Pairs.data()
    loader = create_dataloader(data, batch_size=COUNT)
    data[0][1].y = torch.full((1, 1), 7.0, dtype=torch.float64)
    assert next(iter(loader))[1].y[0] == 7


class TwoLoaders(Case):
    def output(self, net, batch):
        return [net(part) for part in batch.values()]

    def loss(self, output, batch):
        return F.mse_loss(output[0], batch["a"].y) + F.l1_loss(output[1], batch["b"].y)


@pytest.mark.parametrize(
    "mode, runtime", combinations(["min_size", "max_size_cycle"], RUNTIMES, quick=[("max_size_cycle", "eager")])
)
def test_a_combined_loader(mode, runtime):
    data, module = {"a": [small(i) for i in range(COUNT)], "b": [small(i, 9) for i in range(6)]}, TwoLoaders()
    loaders = {key: create_dataloader(data[key], batch_size=n, shuffle=True) for key, n in zip(data, (4, 3))}
    stock, seen = copy.deepcopy(module.net), Seen(lambda batch: {key: numbers_in(batch[key]) for key in batch})
    trainer(runtime, callbacks=[seen]).fit(module, CombinedLoader(loaders, mode))
    assert len(seen.steps) == (4 if mode == "min_size" else 8)
    assert_stock_agrees(
        module, stock, seen.steps, lambda step: {key: Case.collated([data[key][i] for i in step[key]]) for key in step}
    )


def test_several_loaders_resume_from_the_end_of_an_epoch_only(tmp_path):
    def fit(ckpt_path=None, **options):
        torch.manual_seed(0)
        loaders = {key: create_dataloader([small(i) for i in range(COUNT)], batch_size=4, shuffle=True) for key in "ab"}
        run = trainer(**options)
        run.fit(TwoLoaders(), loaders, ckpt_path=ckpt_path)
        return run

    fit(max_steps=1).save_checkpoint(tmp_path / "inside.ckpt")
    with pytest.raises(ValueError, match="inside an epoch over several"):
        fit(tmp_path / "inside.ckpt")
    fit(max_epochs=1).save_checkpoint(tmp_path / "end.ckpt")
    close(fit(tmp_path / "end.ckpt").lightning_module.state_dict(), fit().lightning_module.state_dict())
    with pytest.raises(NotImplementedError, match="accumulat"):
        fit(accumulate_grad_batches=2)


class LinksOfAPart(Links):
    item = staticmethod(lambda i: {"first": Links.item(i), "second": Links.item(i + 1)})
    target = Target("edge_label", "link", nn.BCEWithLogitsLoss(), store="second")

    def output(self, net, batch):
        return super().output(net, batch["second"])

    def loss(self, output, batch):
        return super().loss(output, batch["second"])


class TypeOfAPart(TypedLinks):
    item = staticmethod(lambda i: (small(i), TypedLinks.item(i)))

    def output(self, net, batch):
        return super().output(net, batch[1])

    def loss(self, output, batch):
        return super().loss(output, batch[1])


class PairsWithSlopes(Pairs):
    input_grads = ("x",)

    def output(self, net, batch):
        inputs = [part.x if "node_mask" in part else part.x.requires_grad_() for part in batch]
        energy = super().output(net, batch)
        slopes = torch.autograd.grad(energy.sum(), inputs, create_graph=True)
        return energy + sum(gnn.global_add_pool(s[:, :1].square(), part.batch) for s, part in zip(slopes, batch))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["eager", "static"])
@pytest.mark.parametrize("case", [LinksOfAPart, TypeOfAPart, PairsWithSlopes])
def test_targets_and_input_grads_reach_into_parts(case, runtime):
    fit(case, runtime)


def test_a_target_refuses_a_type_that_is_unclear_or_of_another_level():
    module, graph = TypedLinks(), TypedLinks.item(0)
    with pytest.raises(ValueError, match="labels in 2 parts"):
        module.masked_loss(Case.collated([(graph, graph)]), normal(1))
    with pytest.raises(ValueError, match="Nodes take"):
        Target("y", "edge", nn.MSELoss(), store="paper").score(graph, normal(1), "train", module.masker)


@pytest.mark.slow
@pytest.mark.parametrize("case", [Pairs, LabelledPairs, LabelledDicts])
def test_check_takes_items_of_several_graphs(case):
    assert padlight.check(case(), case.data())
    assert padlight.check(case(), create_dataloader(case.data(), batch_size=4))
    with pytest.raises(TypeError, match="Pass their dataset"):
        padlight.check(case(), DataLoader(case.data(), batch_size=4))


def test_a_graph_task_refuses_pairs_by_name():
    task = padlight.GraphTask(gnn.GCN(4, 3, 1, 1), Pairs.target, pool="mean")
    with pytest.raises(TypeError, match="takes single graphs"):
        task(Pairs.collated(Pairs.data()))


@pytest.mark.parametrize("odd", [{"run": {"a": 1, "b": 2}}, {"run": {"a": "one"}}])
def test_the_remedy_for_an_odd_entry_of_a_dict_works(odd):
    data = [small(0, meta={"run": {"a": 1}}), small(1, meta=odd)]
    with pytest.raises(ValueError, match=r"exclude_keys=\['meta'\]"):
        create_dataloader(data)
    assert "meta" not in next(iter(create_dataloader(data, exclude_keys=["meta"])))


def test_temporal_data_is_refused_by_name():
    events = TemporalData(src=torch.arange(3), dst=torch.arange(3), t=torch.arange(3))
    for dataset in (events, [events], [(small(0), events)]):
        with pytest.raises(TypeError, match="TemporalData"):
            create_dataloader(dataset)


class NormFreePairs(LabelledPairs):
    def __init__(self):
        super().__init__()
        self.net.norm = nn.Identity()


class Typed(Case):
    item = staticmethod(lambda i: hetero_support.graphs(i + 1, complete=True)[i])
    network = staticmethod(lambda: hetero_support.Net("HGT", lambda width: nn.Identity()))
    target = Target("y", "node", nn.CrossEntropyLoss(), store="paper", mask="train_mask")

    def loss(self, output, batch):
        papers = batch["paper"]
        return F.cross_entropy(output["paper"][papers.train_mask], papers.y[papers.train_mask])


def two_processes(name, runtime, sampled):
    case, seen = globals()[name], Seen()
    data, module = case.data(), case()
    stock = copy.deepcopy(module.net)
    strategy = {"strategy": "ddp_find_unused_parameters_true"} if runtime == "eager" else {}
    sampler = torch.utils.data.WeightedRandomSampler(torch.arange(COUNT), COUNT) if sampled else None
    # The graphs that the loader gets leave out the types that they have no rows of.
    given = hetero_support.graphs(COUNT) if case is Typed else data
    run = trainer(runtime, devices=2, callbacks=[seen], **strategy)
    run.fit(module, PaddedDataModule(given, batch_size=3, sampler=sampler))
    both = [None, None]
    torch.distributed.all_gather_object(both, seen.steps)
    updates = [first + second for first, second in zip(*both)]
    assert len(both[0]) == len(both[1]) == 6 and len([*itertools.chain(*updates)]) == 2 * COUNT
    assert sampled or sorted(itertools.chain(*updates)) == sorted(2 * list(range(COUNT)))
    assert_stock_agrees(module, stock, updates, lambda numbers: case.collated([data[i] for i in numbers]))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["eager", "static"])
@pytest.mark.parametrize("name, sampled", [("Typed", False), ("NormFreePairs", True)])
def test_two_processes(name, sampled, runtime):
    in_two_processes(two_processes, name, runtime, sampled)
