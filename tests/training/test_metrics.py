import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data

from padlight import PaddedDataModule, Target

from support import RUNTIMES, Module, close, trainer

generator = torch.Generator().manual_seed(0)
SCORES = torch.randn(300, 3, generator=generator, dtype=torch.float64)
REALS = SCORES + torch.randn(300, 3, generator=generator, dtype=torch.float64)
FLAGS, CLASSES = (REALS > 0).double(), REALS.argmax(1)
THERE = torch.rand(300, 3, generator=generator) < torch.tensor([0.9, 0.6, 0.3])


def holes(labels):
    return labels.masked_fill(~THERE, float("nan"))


def per_column(function, labels):
    return torch.stack([function(SCORES[THERE[:, i], i], labels[THERE[:, i], i]) for i in range(3)])


class Echo(nn.Module):
    def forward(self, batch):
        return batch.scores


def evaluate(metrics, labels, loss, scores=SCORES, runtime="eager", **options):
    data = [Data(x=torch.ones(2 + i % 5, 1), scores=s[None], y=y[None]) for i, (s, y) in enumerate(zip(scores, labels))]
    module = Module(Echo(), Target("y", "graph", loss, metrics, **options))
    # Enough steps that the metrics are fed more than once.
    (logged,) = trainer(runtime).test(module, PaddedDataModule(test_dataset=data, batch_size=4), verbose=False)
    return logged, module.metric_results


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_regression_metrics_see_all_real_rows(runtime):
    metrics = tm.MetricCollection({"rmse": tm.MeanSquaredError(squared=False), "rho": tm.SpearmanCorrCoef(3)})
    logged, results = evaluate(metrics, REALS, F.mse_loss, runtime=runtime)
    close(logged["test_rmse"], F.mse_loss(SCORES, REALS).sqrt().item())
    close(results["test_rho"], tm.functional.spearman_corrcoef(SCORES, REALS))
    close(logged["test_rho_2"], results["test_rho"][2].item())


def test_missing_labels_run_per_column():
    metrics = {"mae": tm.MeanAbsoluteError(), "r": tm.PearsonCorrCoef(3)}
    logged, results = evaluate(metrics, holes(REALS), F.mse_loss)
    close(logged["test_loss"], F.mse_loss(SCORES[THERE], REALS[THERE]).item())
    close(logged["test_mae"], per_column(F.l1_loss, REALS).mean().item())
    close(results["test_r"], per_column(tm.functional.pearson_corrcoef, REALS))


def test_missing_classes_are_ignored_and_never_pooled():
    metrics = {"multi": tm.AUROC("multilabel", num_labels=3), "binary": tm.AUROC("binary")}
    logged, _ = evaluate(metrics, holes(FLAGS), F.binary_cross_entropy_with_logits, activation=torch.sigmoid)
    expected = per_column(lambda s, y: tm.functional.auroc(s.sigmoid(), y.long(), "binary"), FLAGS).mean().item()
    assert logged["test_multi"] == pytest.approx(expected, rel=1e-6)
    assert logged["test_binary"] == pytest.approx(expected, rel=1e-6)


def test_the_activation_comes_before_the_metric():
    # Logits inside [0, 1] would pass for probabilities.
    scores, metrics = SCORES[:, :1].abs().clamp(0.1, 0.4), {"acc": tm.Accuracy("binary")}
    logged, _ = evaluate(metrics, FLAGS[:, 0], nn.BCEWithLogitsLoss(), scores, activation=torch.sigmoid)
    assert logged["test_acc"] == pytest.approx(FLAGS[:, 0].mean().item())


def test_ignored_classes_and_values_that_are_no_scalars():
    labels = CLASSES.masked_fill(~THERE[:, 1], -1)
    metrics = {
        "matrix": tm.ConfusionMatrix("multiclass", num_classes=3),
        "curve": tm.ROC("multiclass", num_classes=3),
        "by": tm.ClasswiseWrapper(tm.Recall("multiclass", num_classes=3, average=None), prefix="class"),
    }
    logged, results = evaluate(metrics, labels, nn.CrossEntropyLoss(ignore_index=-1))
    matrix = tm.functional.confusion_matrix(SCORES[THERE[:, 1]], CLASSES[THERE[:, 1]], "multiclass", num_classes=3)
    assert results["test_matrix"].tolist() == matrix.tolist() and logged["test_matrix_1_2"] == matrix[1, 2]
    assert logged["test_by_class0"] == pytest.approx((matrix[0, 0] / matrix[0].sum()).item())
    assert len(results["test_curve"]) == 3


def test_an_epoch_without_labels_reports_nothing_rather_than_zero():
    assert evaluate({"mae": tm.MeanAbsoluteError()}, REALS * float("nan"), F.mse_loss) == ({}, {})
