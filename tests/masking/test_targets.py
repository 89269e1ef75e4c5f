from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data

from padlight import Budget, Masker, Target, pad

from support import Module, close, graphs

NAN = float("nan")
WEIGHT = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
CLASSES = torch.tensor([0, 2, 1, 1, 2, 0, 2])
REALS = torch.linspace(0, 1, 21, dtype=torch.float64).view(7, 3)
HOLES = REALS.masked_fill(torch.arange(21).view(7, 3) % 4 == 0, NAN)
SIMPLEX = REALS.softmax(1)


def on_labelled(loss):
    return lambda preds, labels: loss(preds[~labels.isnan()], labels[~labels.isnan()])


# name: (our loss, labels, output width, the stock computation)
CASES = {
    "MSE": (nn.MSELoss(), REALS, 3, F.mse_loss),
    "L1 function": (F.l1_loss, HOLES, 3, on_labelled(F.l1_loss)),
    "Huber": (nn.HuberLoss(delta=0.3), HOLES, 3, on_labelled(nn.HuberLoss(delta=0.3))),
    "trailing 1": (nn.MSELoss(), REALS[:, 0], 1, lambda p, y: F.mse_loss(p[:, 0], y)),
    "BCE with holes": (nn.BCEWithLogitsLoss(), HOLES, 3, on_labelled(F.binary_cross_entropy_with_logits)),
    "BCE pos_weight": (nn.BCEWithLogitsLoss(pos_weight=WEIGHT), REALS, 3, nn.BCEWithLogitsLoss(pos_weight=WEIGHT)),
    "BCE on integers": (
        nn.BCEWithLogitsLoss(),
        CLASSES % 2,
        1,
        lambda p, y: nn.BCEWithLogitsLoss()(p[:, 0], y.double()),
    ),
    "cross entropy": (nn.CrossEntropyLoss(), CLASSES, 3, F.cross_entropy),
    "class weights": (
        nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1),
        CLASSES,
        3,
        nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1),
    ),
    "ignore_index": (nn.NLLLoss(WEIGHT, ignore_index=0), CLASSES, 3, nn.NLLLoss(WEIGHT, ignore_index=0)),
    "default ignore_index": (F.cross_entropy, CLASSES.masked_fill(CLASSES == 1, -100), 3, F.cross_entropy),
    "partial": (
        partial(F.cross_entropy, weight=WEIGHT, ignore_index=2),
        CLASSES,
        3,
        nn.CrossEntropyLoss(WEIGHT, ignore_index=2),
    ),
    "NaN classes": (
        F.cross_entropy,
        CLASSES.double().masked_fill(CLASSES == 1, NAN)[:, None],
        3,
        lambda p, y: F.cross_entropy(p, y[:, 0].nan_to_num(-100).long()),
    ),
    "class probabilities": (nn.CrossEntropyLoss(WEIGHT), SIMPLEX, 3, nn.CrossEntropyLoss(WEIGHT)),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), SIMPLEX, 3, nn.KLDivLoss(reduction="batchmean")),
    "singular at zero": (
        lambda p, y: ((p - y) / (y + p.abs())).abs().sqrt(),
        HOLES,
        3,
        on_labelled(lambda p, y: ((p - y) / (y + p.abs())).abs().sqrt().mean()),
    ),
    "one value a row": (lambda p, y: (p - y).norm(dim=1), REALS, 3, lambda p, y: (p - y).norm(dim=1).mean()),
}


def batch_of(labels):
    return pad([Data(x=torch.ones(2 + i, 1), y=label[None]) for i, label in enumerate(labels)], Budget(50, 3, 11))


def loss_of(target, batch, output):
    return Module(targets=target).masked_loss(batch, output)


@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_its_gradient_are_the_stock_ones(name):
    loss, labels, width, stock = CASES[name]
    output = torch.randn(7, width, dtype=torch.float64, requires_grad=True)
    found, expected = loss_of(Target("y", "graph", loss), batch_of(labels), output), stock(output, labels)
    close(found, expected)
    close(torch.autograd.grad(found, output), torch.autograd.grad(expected, output))


def test_no_labels_give_zero_loss_and_zero_gradient():
    output = torch.randn(7, 3, dtype=torch.float64, requires_grad=True)
    loss = loss_of(Target("y", "graph", F.mse_loss), batch_of(REALS * NAN), output)
    assert loss == 0 and not torch.autograd.grad(loss, output)[0].any()


@pytest.mark.parametrize("shape", [(7, 3), (21,), (21, 1)])
def test_several_labels_per_graph_that_pyg_concatenates(shape):
    batch = pad([Data(x=torch.ones(2 + i, 1), y=row) for i, row in enumerate(REALS)], Budget(50, 3, 11))
    output = torch.randn(shape, dtype=torch.float64)
    close(loss_of(Target("y", "graph", F.mse_loss), batch, output), F.mse_loss(output.view(7, 3), REALS))


@pytest.mark.parametrize("form", ["boolean", "integer flags", "indices"])
def test_a_further_mask_picks_the_rows(form):
    data = graphs(5)
    flags = [torch.arange(part.num_nodes) % 3 == 2 for part in data]
    for part, picked in zip(data, flags):
        part.train_mask = {"boolean": picked, "integer flags": picked.long(), "indices": picked.nonzero()[:, 0]}[form]
    picked = torch.cat(flags)
    output = torch.randn(len(picked), 3, dtype=torch.float64)
    target = Target("node_class", "node", F.cross_entropy, mask={"train": "train_mask"})
    expected = F.cross_entropy(output[picked], Batch.from_data_list(data).node_class[picked])
    close(loss_of(target, pad(data, Budget(70, 150, 9)), output), expected)
    if form == "indices":
        with pytest.raises(ValueError, match="does not shift"):
            loss_of(target, Batch.from_data_list(data), output)


def test_an_assigned_masker_sees_outputs_and_labels_before_the_loss():
    class Halving(Masker):
        def graph_masker(self, entries, mask=None):
            return tuple(entry / 2 for entry in entries)

        node_masker = edge_masker = graph_masker

    module, output = Module(), torch.randn(7, 3, dtype=torch.float64)
    module.masker = Halving()
    close(module.masked_loss(batch_of(REALS), output), F.mse_loss(output, REALS) / 4)


@pytest.mark.parametrize(
    "target, shape, message",
    [
        (Target("y", "graph", F.mse_loss), (7, 1), r"\[7, 1\].*\[7, 3\].*nothing is broadcast"),
        (Target("y", "graph", F.mse_loss), (11, 3), "7 graph rows.*one row for each graph"),
        (Target("y", "node", F.mse_loss), (50, 3), "'y' is graph-level"),
        (Target("z", "graph", F.mse_loss), (7, 3), "needs the tensor field 'z'"),
        (Target("y", "graph", lambda p, y: (p - y).mean()), (7, 3), "one value for each entry"),
        (Target("y", "graph", F.mse_loss, output="out"), (7, 3), "output='out'"),
        (Target("y", "graph", F.mse_loss, mask={"val": "m"}), (7, 3), "Add one for 'train'"),
    ],
)
def test_a_target_that_does_not_fit_is_refused(target, shape, message):
    with pytest.raises(ValueError, match=message):
        loss_of(target, batch_of(REALS), torch.zeros(shape))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"level": "nodes"}, "levels are"),
        ({"loss": nn.MSELoss}, "instance"),
        ({"loss": nn.MSELoss(reduction="sum")}, "reduction='sum'"),
        ({"metrics": {"mae": F.l1_loss}}, "torchmetrics instance"),
        ({"mask": {"training": "m"}}, "stages are"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Target(**{"key": "y", "level": "graph", "loss": F.mse_loss, **arguments})
