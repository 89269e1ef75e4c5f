import copy

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import LINKX, GraphSAGE, to_hetero

import padlight
from padlight import PaddedLinkDataModule, PaddedNodeDataModule

from sampling_support import (
    Batches,
    Encoder,
    Scorer,
    assert_stock_trains_alike,
    combinations,
    large_graph,
    link_module,
    node_module,
    slow,
    subgraph_of,
    typed_graph,
)
from support import RUNTIMES, Module, close, trainer

ALL = {"num_neighbors": [-1, -1], "batch_size": 16}
PAIRS = torch.randint(120, (2, 40), generator=torch.Generator().manual_seed(1))


def cases(*quick):
    """Every runtime with every loader. Those not named are slow tests."""
    return combinations(RUNTIMES, ["neighbor", "full"], quick=quick)


def node_losses(data):
    def losses(net, batch):
        real = subgraph_of(data, batch)
        seeds = batch.seed_mask[batch.node_mask]
        assert data.train_mask[real.n_id[seeds]].all()
        return F.cross_entropy(net(real)[seeds], real.y[seeds], reduction="none")

    return losses


@pytest.mark.parametrize("runtime, loader", cases(("eager", "neighbor")))
def test_nodes_train_as_in_stock_and_all_neighbours_give_the_full_graphs_results(runtime, loader):
    data, module, batches = large_graph(), node_module(), Batches()
    stock, asked = copy.deepcopy(module.net), torch.randperm(120)[:37]
    options = {"loader": loader, "num_neighbors": [3, 2], "batch_size": 25}
    options["eval_loader_kwargs"] = ALL if loader == "neighbor" else None
    served = PaddedNodeDataModule(data, input_pred_nodes=asked, **options)
    run = trainer(runtime, callbacks=[batches])
    run.fit(module, served)
    assert_stock_trains_alike(module.net, stock, batches.calls, node_losses(data))
    expected = stock.eval()(data).detach()
    close(module.metric_results["val_loss"], F.cross_entropy(expected[data.val_mask], data.y[data.val_mask]))
    right = (expected.argmax(1) == data.y)[data.val_mask]
    assert float(module.metric_results["val_accuracy"]) == pytest.approx(int(right.sum()) / len(right))
    found = padlight.collect(run.predict(module, served))
    assert torch.equal(found.index, asked)
    close(found.output, expected[asked])


@pytest.mark.parametrize("iterations, accumulation", [(3, 1), slow(1, 3)])
def test_an_ipu_call_takes_several_sampled_batches(iterations, accumulation):
    data, module, batches = large_graph(), node_module(Encoder(norm=False)), Batches()
    stock, served = copy.deepcopy(module.net), PaddedNodeDataModule(data, **ALL)
    strategy = padlight.IPUStrategy("emulator", iterations)
    run = trainer(
        "emulator", strategy=strategy, accumulate_grad_batches=accumulation, callbacks=[batches], max_epochs=1
    )
    run.fit(module, served)
    every = [batch for call in batches.calls for batch in call]
    seeds = torch.cat([batch.n_id[batch.seed_mask] for batch in every])
    assert torch.equal(seeds.sort()[0], data.train_mask.nonzero()[:, 0])
    updates = batches.calls if accumulation > 1 else [[batch] for batch in every]
    assert_stock_trains_alike(module.net, stock, updates, node_losses(data))
    close(padlight.collect(run.predict(module, served)).output, stock(data).detach())


@pytest.mark.parametrize("evaluation", [None, slow({"loader": "full"})])
def test_clusters_train_as_in_stock_and_predict_in_input_order(evaluation):
    data, module, batches, part = large_graph(), node_module(), Batches(), torch.arange(120) // 25
    stock, asked, run = copy.deepcopy(module.net), torch.randperm(120)[:37], trainer(callbacks=[batches])
    options = {"loader": "cluster", "partitions": part, "batch_size": 1, "eval_loader_kwargs": evaluation}
    served = PaddedNodeDataModule(data, input_pred_nodes=asked, **options)
    run.fit(module, served)
    assert_stock_trains_alike(module.net, stock, batches.calls, node_losses(data))
    found = padlight.collect(run.predict(module, served))
    seen = data if evaluation else data.edge_subgraph(part[data.edge_index[0]] == part[data.edge_index[1]])
    close(tuple(found), (stock.eval()(seen)[asked].detach(), asked))


class Normalising(Encoder):
    def __init__(self, normalise):
        super().__init__(norm=False)
        self.normalise = normalise

    def forward(self, batch):
        batch.x = self.normalise(batch)
        return super().forward(batch)


OVER_ALL_ROWS = {
    "mean": lambda batch: batch.x - batch.x.mean(0),
    "max": lambda batch: batch.x - batch.x.amax(0),
    "edge mean": lambda batch: batch.x - batch.edge_attr.mean(),
    "count": lambda batch: batch.x / len(batch.x),
}


@pytest.mark.parametrize(
    "name, loader",
    combinations(OVER_ALL_ROWS, ["neighbor", "full"], quick=[("max", "neighbor"), ("edge mean", "full")]),
)
def test_a_statistic_of_a_batch_of_one_graph_is_over_its_real_rows(name, loader):
    data, module, batches = large_graph(), node_module(Normalising(OVER_ALL_ROWS[name])), Batches()
    stock = copy.deepcopy(module.net)
    trainer("static", callbacks=[batches], limit_val_batches=0).fit(
        module, PaddedNodeDataModule(data, loader=loader, **ALL)
    )
    assert_stock_trains_alike(module.net, stock, batches.calls, node_losses(data))


@pytest.mark.parametrize("runtime", ["eager", slow("static")])
def test_a_batch_may_have_no_edges(runtime):
    bare = large_graph(20, 0)
    module = node_module(Encoder(norm=False))
    found = trainer(runtime).predict(module, PaddedNodeDataModule(bare, **ALL))
    close(padlight.collect(found).output, module.net(bare).detach())


def test_a_batch_may_lack_a_type():
    data = typed_graph()
    module = node_module(Typed(data), store="user")
    found = trainer().predict(module, PaddedNodeDataModule(data, ("user", [0]), num_neighbors=[-1, -1], batch_size=1))
    close(padlight.collect(found).output["user"], module.net(data)["user"].detach())


def test_a_model_may_have_weights_for_each_node():
    data = large_graph()
    target = padlight.Target("y", "node", nn.CrossEntropyLoss())
    module = padlight.GraphTask(LINKX(120, 4, 6, 3, 1), target).double()
    found = padlight.collect(trainer("static").predict(module, PaddedNodeDataModule(data, loader="full")))
    close(found.output, module.model.eval()(data.x, data.edge_index).detach())


class ByHand(padlight.MaskedStepMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = Encoder().double(), torchmetrics.Accuracy("multiclass", num_classes=3)

    def test_step(self, batch):
        output = self.net(batch)
        self.update_metric(self.accuracy, output, batch.y, level="node")
        losses = F.cross_entropy(output, batch.y, reduction="none")
        self.log_dict({"loss": (losses * batch.seed_mask).sum() / batch.seed_mask.sum(), "accuracy": self.accuracy})

    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self.net(batch)[: batch.batch_size], batch.y[: batch.batch_size]))

    def predict_step(self, batch):
        return batch.n_id, self.net(batch)


@pytest.mark.parametrize("runtime", [slow("eager"), "static"])
def test_hand_written_steps_count_seeds(runtime):
    data, module = large_graph(), ByHand()
    served = PaddedNodeDataModule(data, input_pred_nodes="test_idx", num_neighbors=[-1, -1], batch_size=25)
    (found,) = trainer(runtime).test(module, served, verbose=False)
    output, labels = module.net.eval()(data).detach()[data.test_idx], data.y[data.test_idx]
    expected = {"loss": F.cross_entropy(output, labels), "accuracy": (output.argmax(1) == labels).double().mean()}
    assert found == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-6)
    close(padlight.collect(trainer(runtime).predict(module, served)).output, (data.test_idx, output))


def test_slicing_by_batch_size_takes_the_seeds():
    data, module = large_graph(), ByHand()
    (found,) = trainer("static").validate(module, PaddedNodeDataModule(data, **ALL), verbose=False)
    expected = F.cross_entropy(module.net.eval()(data)[data.val_mask], data.y[data.val_mask])
    assert found["loss"] == pytest.approx(expected.item(), rel=1e-6)


def test_rows_other_than_seeds_are_neither_scored_nor_predicted():
    class OnEdges(Encoder):
        def forward(self, batch):
            return super().forward(batch)[batch.edge_index[0]]

    module = Module(OnEdges(), padlight.Target("edge_attr", "edge", nn.MSELoss()))
    with pytest.raises(ValueError, match="Only seeds are scored"):
        trainer().fit(module, PaddedNodeDataModule(large_graph(), **ALL))
    with pytest.raises(ValueError, match="only seeds are predicted"):
        trainer().predict(module, PaddedNodeDataModule(large_graph(), **ALL))


def link_losses(data):
    def losses(net, batch):
        real = subgraph_of(data, batch)
        real.edge_label_index = batch.edge_label_index
        return F.binary_cross_entropy_with_logits(net(real), (batch.input_id < 40).double(), reduction="none")

    return losses


@pytest.mark.parametrize("runtime, loader", cases(("static", "neighbor")))
def test_links_train_as_in_stock_and_all_neighbours_give_the_full_graphs_results(runtime, loader):
    data, module, batches = large_graph(), link_module(), Batches()
    stock, asked, labels = copy.deepcopy(module.net), (PAIRS[:, :23] + 1) % 120, (torch.arange(23) % 2).double()
    data.edge_index[:, :5] = asked[:, :5].flip(0)
    is_scored = (data.edge_index.sort(0)[0][:, :, None] == asked.sort(0)[0][:, None]).all(0).any(1)
    splits = {"input_val_edges": asked, "input_val_labels": labels, "input_pred_edges": asked}
    served = PaddedLinkDataModule(data, PAIRS, neg_sampling_ratio=1.5, loader=loader, **splits, **ALL)
    run = trainer(runtime, callbacks=[batches])
    run.fit(module, served)

    assert_stock_trains_alike(module.net, stock, batches.calls, link_losses(data))
    expected = stock.eval()(data.edge_subgraph(~is_scored).update({"edge_label_index": asked})).detach()
    close(module.metric_results["val_loss"], F.binary_cross_entropy_with_logits(expected, labels))
    found = padlight.collect(run.predict(module, served))
    assert found.index.tolist() == list(range(23))
    close(found.output, expected)


def test_a_mean_over_links_is_over_the_real_ones():
    class Centred(Scorer):
        def forward(self, batch):
            scores = super().forward(batch)
            return scores - scores.mean()

    data, module, batches = large_graph(), link_module(Centred()), Batches()
    stock = copy.deepcopy(module.net)
    trainer("static", callbacks=[batches]).fit(module, PaddedLinkDataModule(data, PAIRS, neg_sampling_ratio=1, **ALL))
    assert_stock_trains_alike(module.net, stock, batches.calls, link_losses(data))


class Typed(nn.Module):
    def __init__(self, data, link=None):
        super().__init__()
        self.gnn, self.link = to_hetero(GraphSAGE(4, 5, 2, out_channels=3), data.metadata()), link

    def forward(self, batch):
        h = self.gnn(batch.x_dict, batch.edge_index_dict)
        if self.link is None:
            return h
        source, target = batch[self.link].edge_label_index
        return (h[self.link[0]][source] * h[self.link[2]][target]).sum(1)


@pytest.mark.parametrize("runtime, loader", cases(("eager", "full")))
def test_typed_nodes_give_the_full_graphs_results(runtime, loader):
    data, asked = typed_graph(), torch.randperm(60)[:21]
    module = node_module(Typed(data), store="user")
    stock, run = copy.deepcopy(module.net), trainer(runtime)
    served = PaddedNodeDataModule(data, input_pred_nodes=("user", asked), loader=loader, **{**ALL, "batch_size": 30})
    run.fit(module, served)
    seeds, labels = data["user"].train_mask, data["user"].y

    def losses(net, whole):
        return F.cross_entropy(net(whole)["user"][seeds], labels[seeds], reduction="none")

    assert_stock_trains_alike(module.net, stock, [[data], [data]], losses)
    found = padlight.collect(run.predict(module, served))
    close(found.output, {"user": stock(data)["user"][asked].detach()})
    assert torch.equal(found.index["user"], asked)


@pytest.mark.parametrize("link", [("user", "to", "item"), slow(("user", "to", "user"))], ids="-".join)
@pytest.mark.parametrize("runtime, loader", cases(("eager", "neighbor")))
def test_typed_links_train_as_in_stock_and_give_the_full_graphs_results(runtime, loader, link):
    data, pairs, batches = typed_graph(), PAIRS % 45, Batches()
    module, run = link_module(Typed(data, link), store=link), trainer(runtime, max_epochs=1, callbacks=[batches])
    stock, splits = copy.deepcopy(module.net), {"input_train_edges": (link, pairs), "input_pred_edges": (link, pairs)}
    served = PaddedLinkDataModule(data, neg_sampling_ratio=1, loader=loader, **splits, **ALL)
    run.fit(module, served)

    def losses(net, batch):
        links = batch[link]
        ends = zip(link[::2], links.edge_label_index[:, links.link_mask])
        data[link].edge_label_index = torch.stack([batch[end].n_id[rows] for end, rows in ends])
        is_given = (links.input_id[links.link_mask] < 40).double()
        return F.binary_cross_entropy_with_logits(net(data), is_given, reduction="none")

    assert_stock_trains_alike(module.net, stock, batches.calls, losses)
    found = padlight.collect(run.predict(module, served))
    data[link].edge_label_index = pairs
    close(tuple(found), (stock(data).detach(), torch.arange(40)))
