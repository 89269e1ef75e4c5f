"""For people who call PopTorch themselves: the argument parser, and combined batches."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch

import padlight

from ipu_support import KINDS, Annotator, Plain, assert_annotated, train_stock
from support import graph_loss, graphs, sgd


@pytest.fixture
def poptorch(through_poptorch):
    padlight.register_poptorch_parser()
    return pytest.importorskip("poptorch")


class Marked(Annotator):
    def __init__(self, poptorch):
        super().__init__()
        self.mark = poptorch.identity_loss

    def forward(self, data):
        data = super().forward(data)
        data.loss = self.mark(data.loss, reduction="sum")
        return data


@pytest.mark.parametrize("kind", KINDS)
def test_pyg_objects_go_through_executors_and_come_back_whole(poptorch, kind):
    net, stock = Marked(poptorch), Annotator()
    stock.load_state_dict(net.state_dict())
    for wrap in (poptorch.inferenceModel, lambda net: poptorch.trainingModel(net, None, still(poptorch, net))):
        executor = wrap(net)
        for seed in range(3):
            assert_annotated(executor(KINDS[kind](seed)), KINDS[kind](seed), stock)
        executor.destroy()


def still(poptorch, net):
    return poptorch.optim.SGD(net.parameters(), lr=0.0)


class Swapping(nn.Module):
    def forward(self, first, second):
        first.x, second.x = first.x + second.pos, second.x + 0
        return second, first


def test_each_result_gets_the_names_of_its_own_argument_whatever_the_order_of_keys(poptorch):
    executor = poptorch.inferenceModel(Swapping())
    for seed in range(2):
        first, second = KINDS["Data"](seed), KINDS["Data"](seed + 5)
        second.pos = torch.full((5, 4), float(seed))
        if seed:
            second.x = second.pop("x")
        results = executor(first, second)
        assert [result.name for result in results] == [second.name, first.name]
        torch.testing.assert_close(results[1].x, first.x + seed)
    executor.destroy()


class Masked(nn.Module):
    def __init__(self, poptorch):
        super().__init__()
        self.net, self.mark = Plain(), poptorch.identity_loss

    def forward(self, batch):
        with padlight.padded(self, batch):
            errors = padlight.PaddingMasker().graph_masker((self.net(batch)["y"] - batch.y) ** 2)
        return self.mark(errors.sum() / batch.graph_mask.sum(), reduction="sum")


def test_combined_batches_train_as_stock(poptorch, through_poptorch):
    train, model = through_poptorch.graphs(28), Masked(poptorch)
    model.net.unused = model.net.node_head = nn.Identity()
    stock = copy.deepcopy(model.net)
    options = poptorch.Options().deviceIterations(3).outputMode(poptorch.OutputMode.All)
    loader = padlight.create_dataloader(train, options=options, batch_size=4, shuffle=True)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)
    executor, updates, losses = poptorch.trainingModel(model, options, optimizer), [], []
    for batch in loader:
        losses.append(executor(batch))
        updates += [[n[real].tolist()] for n, real in zip(batch.number.chunk(3), batch.graph_mask.chunk(3))]
    executor.destroy()
    assert len(losses) == len(loader) and sorted(n for (part,) in updates for n in part) == list(range(28))
    through_poptorch.close(torch.cat(losses), train_stock(updates, stock, train, graph_loss, sgd(stock.parameters())))


def test_a_combined_batch_has_local_indices_and_a_tail_of_padding(double):
    data, budget = graphs(10), padlight.Budget(99, 199, 5)
    loader = padlight.create_dataloader(data, options=double.Options().replicationFactor(2), budget=budget)
    found = []
    for batch in loader:
        assert batch.edge_index.shape == (4, loader.budget.num_edges)
        for slot in range(2):
            part = {key: batch[key].chunk(2)[slot] for key in ("edge_index", "edge_mask", "number", "graph_mask")}
            numbers = part["number"][part["graph_mask"]].tolist()
            found.append(numbers)
            if numbers:
                stock = Batch.from_data_list([data[number] for number in numbers])
                assert torch.equal(part["edge_index"][:, part["edge_mask"]], stock.edge_index)
    assert found[-1] == [] and [number for numbers in found for number in numbers] == list(range(10))
