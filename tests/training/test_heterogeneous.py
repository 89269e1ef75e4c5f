import copy
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric import nn as gnn
from torch_geometric import utils
from torch_geometric.data import Batch

import padlight
from padlight import PaddedDataModule, Target

from hetero_support import CITES, CONVS, METADATA, WRITES, Lazy, Net, Sage, budget_for, graph, graphs
from sampling_support import combinations, slow
from support import RUNTIMES, Module, Steps, assert_stock_agrees, close, trainer

needs_inductor = pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")


def targets():
    accuracy = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=3)}
    return {
        "graph": Target("y", "graph", nn.MSELoss()),
        "paper": Target("y", "node", nn.CrossEntropyLoss(), accuracy, mask="train_mask", store="paper"),
        "writes": Target("y", "edge", nn.L1Loss(), store=WRITES, weight=0.5),
    }


def stock_loss(output, batch):
    chosen = batch["paper"].train_mask
    papers = F.cross_entropy(output["paper"][chosen], batch["paper"].y[chosen])
    return F.mse_loss(output["y"], batch.y) + papers + 0.5 * F.l1_loss(output[WRITES], batch[WRITES].y)


@pytest.mark.parametrize(
    ("conv", "runtime"),
    [
        *combinations(CONVS, RUNTIMES, quick=[("HeteroConv", "static"), ("to_hetero", "eager")]),
        pytest.param("to_hetero", "compiled", marks=[pytest.mark.slow, needs_inductor]),
    ],
)
def test_training_equals_stock_step_by_step(conv, runtime):
    module, steps = Module(Net(conv), targets()), Steps()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[steps], max_epochs=1).fit(module, PaddedDataModule(graphs(15), batch_size=5))
    assert sorted(number for step in steps.steps for number in step[0]) == list(range(15))
    assert_stock_agrees(steps.steps, stock, graphs(15, complete=True), stock_loss)


@pytest.mark.parametrize(("conv", "runtime"), combinations(["to_hetero"], RUNTIMES, quick=[("to_hetero", "eager")]))
def test_metrics_and_predictions_equal_stock(conv, runtime):
    module, data = Module(Net(conv), targets()), PaddedDataModule(None, graphs(7), None, graphs(7), batch_size=3)
    whole = Batch.from_data_list(graphs(7, complete=True))
    expected = copy.deepcopy(module.net).eval()(whole)
    (logged,) = trainer(runtime).validate(module, data, verbose=False)
    right = (expected["paper"].argmax(1) == whole["paper"].y)[whole["paper"].train_mask]
    close(module.metric_results["val_loss"], stock_loss(expected, whole))
    assert logged["val_paper_accuracy"] == pytest.approx(right.double().mean().item())
    found = padlight.collect(trainer(runtime).predict(module, data))
    close(found.output, expected)
    owners = whole["paper"].batch
    close(found.index, {"y": torch.arange(7), "paper": owners, WRITES: owners[whole[WRITES].edge_index[1]]})


class Venues(nn.Module):
    """Scores graphs by their venues, which some batches lack."""

    def __init__(self, layer):
        super().__init__()
        self.lin, self.layer, self.head = nn.Linear(2, 4), layer, nn.Linear(4, 1)

    def forward(self, batch):
        h = self.layer(self.lin(batch["venue"].x)).tanh()
        return {"y": self.head(gnn.global_add_pool(h, batch["venue"].batch, batch.num_graphs))}


def in_pairs(venues, complete=False):
    data = graphs(len(venues), complete, venues.__getitem__)
    budget = budget_for(graphs(2, True, lambda i: 3), spare=16)
    return data if complete else PaddedDataModule(data, budget=budget, shuffle=False)


@pytest.mark.parametrize(
    ("lenient", "runtime"), combinations([False, True], RUNTIMES, quick=[(False, "eager"), (True, "static")])
)
def test_batch_norm_equals_stock_where_a_type_is_absent_or_has_one_node(lenient, runtime):
    # Stock refuses one row, unless it is lenient.
    venues = [0, 0, 2, 3, 0, 0, 0, 1 if lenient else 2, 2, 2]
    module, steps = Module(Venues(gnn.BatchNorm(4, momentum=None, allow_single_element=lenient))), Steps()
    stock = copy.deepcopy(module.net)
    trainer(runtime, callbacks=[steps], max_epochs=1).fit(module, in_pairs(venues))
    assert [step[0] for step in steps.steps] == [[i, i + 1] for i in range(0, 10, 2)]
    assert_stock_agrees(steps.steps, stock, in_pairs(venues, complete=True))


class Centre(nn.Module):
    def forward(self, x):
        return x - x.sum(0) / max(len(x), 1)


@pytest.mark.parametrize("venues", [[2, 3, 0, 0], [0, 0, 2, 3]], ids=str)
def test_a_mean_over_one_type_equals_stock_where_that_is_absent_first_or_later(venues):
    module, steps = Module(Venues(Centre())), Steps()
    stock = copy.deepcopy(module.net)
    trainer("static", callbacks=[steps]).fit(module, in_pairs(venues))
    assert_stock_agrees(steps.steps, stock, in_pairs(venues, complete=True))


@pytest.mark.parametrize("conv", combinations(CONVS, quick=[("to_hetero",), ("HGT",), ("HAN",)]))
def test_a_batch_without_a_type_gives_stock_results(conv):
    net, complete = Net(conv).double(), graphs(3, True, lambda i: 0)
    stock, whole = copy.deepcopy(net), Batch.from_data_list(complete)
    batch = padlight.pad(graphs(3, venues=lambda i: 0), padlight.Budget.from_dataset(graphs(8), 4))
    with padlight.padded(net, batch):
        found = net(batch)["y"][batch.graph_mask]
    expected = stock(whole)["y"]
    (found.sum() + expected.sum()).backward()
    close([found, net.state_dict()], [expected, stock.state_dict()])
    close(*({name: p.grad for name, p in model.named_parameters()} for model in (net, stock)))


def same_widths(count):
    data = graphs(count, complete=True)
    for store in (store for g in data for store in g.node_stores):
        store.x = store.x.repeat(1, 2)[:, :4]
    return data


@pytest.mark.slow
def test_check_passes_fields_by_type_and_takes_loops_between_types():
    assert padlight.check(gnn.to_hetero(Sage(), METADATA).double(), same_widths(6))
    model = gnn.HeteroConv({WRITES: gnn.GATConv(4, 4, add_self_loops=False)}).double()
    model.convs[WRITES].add_self_loops = True  # PyG refuses it in the constructor.
    report = padlight.check(model, same_widths(6), lambda model, batch: model(batch.x_dict, batch.edge_index_dict))
    assert report, str(report)


EQUAL = padlight.Budget(dict.fromkeys(METADATA[0], 30), dict.fromkeys(METADATA[1], 40), 5)


class Calling(padlight.ExternalDataTrainingLossMixin, nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.double(), call

    def training_loss(self, batch):
        return self.call(self.layer, batch).sin().mean()


def assert_traces_as_stock(layer, call, data, budget):
    model = Calling(layer, call)
    stock = copy.deepcopy(layer)
    found = model.training_loss_closure(padlight.pad(data, budget), compile=False)()
    expected = call(stock, Batch.from_data_list(data)).sin().mean()
    (found + expected).backward()
    close([found, layer.state_dict()], [expected, stock.state_dict()])
    close(*([p.grad for p in each.parameters()] for each in (layer, stock)))


def test_types_of_equal_size_keep_their_own_statistics():
    def call(model, batch):
        return torch.cat(list(model(batch.x_dict, batch.edge_index_dict).values()))

    assert_traces_as_stock(gnn.to_hetero(Sage(), METADATA), call, same_widths(4), EQUAL)


def with_loops(conv, x, edges):
    return conv(x, utils.add_self_loops(edges)[0])


ON_ONE_TYPE = {
    "weighted GCN": (lambda: gnn.GCNConv(4, 3), lambda f, x, edges: f(x, edges, x[edges[0], 0].exp())),
    "EGConv": (lambda: gnn.EGConv(4, 8, ["sum", "max"]), lambda f, x, edges: f(x, edges)),
    "own loops": (lambda: gnn.GraphConv(4, 3), with_loops),
    "featureless RGCN": (lambda: gnn.RGCNConv(9, 3, 2), lambda f, x, edges: f(None, edges, edges[0] % 2)),
    "LINKX": (lambda: gnn.LINKX(9, 4, 5, 3, 1), lambda f, x, edges: f(x, edges)),
    "LightGCN": (lambda: gnn.LightGCN(9, 4, 2), lambda f, x, edges: f.get_embedding(edges)),
}
DISTINCT = padlight.Budget(dict(zip(METADATA[0], (14, 17, 11))), dict(zip(METADATA[1], range(20, 25))), 2)


@pytest.mark.parametrize("budget", [EQUAL, slow(DISTINCT)], ids=["equal", "distinct"])
@pytest.mark.parametrize("rebuild", [slow(lambda edges: edges), lambda edges: edges + 0], ids=["own", "rebuilt"])
@pytest.mark.parametrize("name", ON_ONE_TYPE)
def test_layers_that_count_nodes_find_their_type(name, rebuild, budget):
    (make, call), data = ON_ONE_TYPE[name], graph((9, 3, 2), complete=True)
    data[CITES].edge_index.clamp_(max=6)  # Where PyG counts the nodes by the edges, the last ones get no loop.
    assert_traces_as_stock(make(), lambda f, b: call(f, b["paper"].x, rebuild(b[CITES].edge_index)), [data], budget)


def test_a_layer_may_have_weights_for_the_nodes_of_two_types_in_a_row():
    def call(layer, batch):
        return layer.get_embedding(batch[WRITES].edge_index + torch.tensor([[9], [0]]))

    assert_traces_as_stock(gnn.LightGCN(12, 4, 2), call, [graph((9, 3, 2), complete=True)], DISTINCT)


@pytest.mark.parametrize(("runtime", "context"), [("eager", None), slow("static", "spawn"), slow("emulator", None)])
def test_batches_from_workers_train_as_in_stock(runtime, context):
    class InWorker(Steps):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            assert batch.in_worker.all()
            super().on_train_batch_start(trainer)

    module, steps = Module(Venues(nn.Identity())), InWorker()
    stock = copy.deepcopy(module.net)
    data = PaddedDataModule(Lazy(), batch_size=3, num_workers=1, multiprocessing_context=context)
    trainer(runtime, callbacks=[steps], max_epochs=1).fit(module, data)
    assert sorted(number for step in steps.steps for number in step[0]) == list(range(10))
    assert_stock_agrees(steps.steps, stock, graphs(10, complete=True))


class ByHand(Module):
    def __init__(self):
        super().__init__(nn.Linear(3, 1))
        self.mae = torchmetrics.MeanAbsoluteError().set_dtype(torch.float64)

    def validation_step(self, batch):
        authors = batch["author"]
        output = self.net(authors.x).view(-1)
        self.update_metric(self.mae, output, authors.x[:, 0], level="node", store="author")
        mean = self.masker.node_masker(output).sum() / authors.node_mask.sum()
        self.log("mean", mean, batch_size=authors.num_nodes)
        total = sum(x.sum() for x in self.masker.node_masker(batch.x_dict).values())
        self.log(
            "per_node", total / sum(mask.sum() for mask in batch.node_mask_dict.values()), batch_size=batch.num_nodes
        )

    def forward(self, batch):
        batch["author"].score = self.net(batch["author"].x)
        return batch


@pytest.mark.parametrize("runtime", combinations(RUNTIMES, quick=[("static",)]))
def test_hand_written_steps_count_the_real_rows_of_a_type(runtime):
    module, whole = ByHand(), Batch.from_data_list(graphs(7, complete=True))
    output = module.net(whole["author"].x).detach()
    data = PaddedDataModule(val_dataset=graphs(7), pred_dataset=graphs(7), batch_size=2)
    (logged,) = trainer(runtime).validate(module, data, verbose=False)
    per_node = sum(x.sum() for x in whole.x_dict.values()) / whole.num_nodes
    assert logged == pytest.approx({"mean": output.mean().item(), "per_node": per_node.item()}, rel=1e-5)
    close(module.mae.compute(), (output.view(-1) - whole["author"].x[:, 0]).abs().mean())
    found = padlight.collect(trainer(runtime).predict(module, data))
    close(tuple(found), ({"score": {"author": output}}, {"score": {"author": whole["author"].batch}}))


def test_a_padded_size_that_several_types_share_does_not_weight_a_log():
    class Counts(ByHand):
        def validation_step(self, batch):
            self.log("mean", batch["author"].x.mean(), batch_size=batch["author"].num_nodes)

    data = PaddedDataModule(val_dataset=graphs(7), budget=EQUAL)
    (logged,) = trainer("static").validate(Counts(), data, verbose=False)
    assert logged["mean"] == pytest.approx(Batch.from_data_list(graphs(7, complete=True))["author"].x.mean().item())


def test_graph_task_takes_a_to_hetero_model_and_stock_batches():
    target = Target("y", "node", nn.CrossEntropyLoss(), store="author")
    task = padlight.GraphTask(gnn.to_hetero(Sage(), METADATA), target, head=nn.Linear(4, 3)).double().eval()
    whole = Batch.from_data_list(same_widths(5))
    expected = F.cross_entropy(task.head(task.model(whole.x_dict, whole.edge_index_dict)["author"]), whole["author"].y)
    close(task.masked_loss(whole, task(whole)), expected)
    trainer().validate(task, PaddedDataModule(val_dataset=same_widths(5), batch_size=2), verbose=False)
    close(task.metric_results["val_loss"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has the types .* Pass one as store"),
        ({"store": "topic"}, "store='topic'"),
        ({"store": WRITES}, "Nodes take"),
    ],
)
def test_a_target_needs_one_of_the_types(options, message):
    batch = padlight.pad([graph((3, 3, 3), complete=True)], EQUAL)
    with pytest.raises(ValueError, match=message):
        Module(targets=Target("y", "node", nn.CrossEntropyLoss(), **options)).masked_loss(batch, torch.ones(3, 3))


def test_combined_batches_stack_the_micro_batches_of_each_type():
    options = SimpleNamespace(device_iterations=1, replication_factor=3, input_group_size=1)
    options.Distributed, options.Training = SimpleNamespace(numProcesses=1), SimpleNamespace(gradient_accumulation=1)
    (batch,) = padlight.create_dataloader(graphs(7), options=options, budget=EQUAL)
    whole = Batch.from_data_list(graphs(7, complete=True))
    for kind in METADATA[0]:
        assert len(batch[kind].x) == 90
        close(batch[kind].x[batch[kind].node_mask], whole[kind].x)
