"""A ready module whose outputs, losses and metrics follow from the columns of a CSV file."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import Aggregation
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC
from torchmetrics.utilities import dim_zero_cat

from padlight.checkpoints import add_to_entry, entry_of
from padlight.datasets.table import TableDataset, require_classes, tables_in, tables_of
from padlight.masking.metrics import Undefined
from padlight.masking.target import Target
from padlight.training.datamodules.base import PaddedDataBase
from padlight.training.lightning_private import attached_trainer
from padlight.training.modules.graph_task import GraphTask, OptimizerFactory, SchedulerFactory

_NEW_TARGETS = (
    "To fine-tune these weights on other targets, pass --init_from to `padlight fit`, or in Python call "
    "adapt_to(datamodule, anew=True) before the fit."
)


class Column(NamedTuple):
    """A target. One of numbers has no ``classes``, and its output is ``mean + std * head(...)``."""

    classes: List[str]
    mean: float = 0.0
    std: float = 1.0


class TableTask(GraphTask):
    """A ``GraphTask`` that takes its head, losses and metrics from the targets of a ``MoleculeCSV`` or ``GraphCSV``.

    ``forward`` returns a dict by column: ``[rows, 1]`` in the file's units, or ``[rows, classes]`` of logits. The loss
    is the mean over columns of the cross-entropy, or of the squared error in standard deviations.

    Args:
        model: Gives a row of ``model.out_channels`` numbers for each node.
        inputs: As in ``GraphTask``, and so are the next three.
        pool: Turns node rows into graph rows. Leave it out for a ``GraphCSV``.
        optimizer: Adam by default.
        lr_scheduler: Stepped after each epoch.
        standardize: Whether targets of numbers, and a ``GraphCSV``'s features, are standardised by the training rows.

    Attributes:
        columns: For each target, its ``classes``, ``mean`` and ``std``. The first fit or a checkpoint sets them.

    Examples:
        >>> import padlight
        >>> from torch_geometric.nn import GCN
        >>> task = padlight.TableTask(GCN(-1, 16, 2))
        >>> task.columns
        {}
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[str] = ("x", "edge_index"),
        pool: Union[Aggregation, str, None] = None,
        optimizer: Optional[OptimizerFactory] = None,
        lr_scheduler: Optional[SchedulerFactory] = None,
        standardize: bool = True,
    ) -> None:
        if not isinstance(getattr(model, "out_channels", None), int):
            raise TypeError(f"TableTask sizes its head by model.out_channels. Give {type(model).__name__} that number.")
        super().__init__(model, {}, inputs, pool, None, optimizer, lr_scheduler, standardize=standardize)
        self.columns: Dict[str, Column] = {}

    def adapt_to(self, datamodule: PaddedDataBase, anew: bool = False) -> None:
        """Make the head for the targets of ``datamodule``, unless there is one. A fit does this when it starts.

        Args:
            datamodule: One of padlight's, whose training data is a ``MoleculeCSV`` or a ``GraphCSV``.
            anew: Whether trained weights are to be fine-tuned on this data. Its targets and their statistics then
                replace the earlier ones, and the head stays only if they have the same names and classes.
        """
        super().adapt_to(datamodule, anew)
        if anew or not self.columns:
            self._take_targets(datamodule)

    def _take_targets(self, datamodule: PaddedDataBase) -> None:
        dataset, ids = _training_rows(datamodule)
        if dataset.ambiguities:
            options = "--data.dataset.classes '{...}', or for a graph --data.data.classes '{...}'"
            raise ValueError("\n".join([*dataset.ambiguities, f"On the command line, that is {options}."]))
        columns = {}
        for (name, classes), labels in zip(dataset.classes.items(), dataset.labels[dataset.rows[ids]].T):
            known = labels[~np.isnan(labels)]
            if not len(known) or len(classes) == 1:
                problem = f"only the class {classes[0]!r}" if len(known) else "no label in the training rows"
                raise ValueError(f"The target {name!r} has {problem}. Leave it out of targets.")
            columns[name] = Column(classes)
            if self.standardize and not classes:
                columns[name] = Column([], float(known.mean()), float(known.std()) if np.ptp(known) else 1.0)
            kind = f"the classes {classes}" if classes else f"numbers around {known.mean():.4g} ± {known.std():.4g}"
            rank_zero_info(f"{name} has {kind}, in {len(known):,} training rows.")
        self._set_columns(columns)

    def on_save_checkpoint(self, checkpoint: Dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        columns = {name: column._asdict() for name, column in self.columns.items()}
        add_to_entry(checkpoint, columns=columns)

    def on_load_checkpoint(self, checkpoint: Dict[str, Any]) -> None:
        entry = entry_of(checkpoint)
        if not entry.get("columns"):
            raise ValueError("The checkpoint names no columns, so it is not of a TableTask. Use its own class.")
        self._set_columns({name: Column(**column) for name, column in entry["columns"].items()})
        super().on_load_checkpoint(checkpoint)

    def forward(self, batch: Batch) -> Dict[str, Tensor]:
        if not self.columns:
            raise RuntimeError("This TableTask has no head yet. Fit it, load a checkpoint, or call adapt_to.")
        output, found, start = super().forward(batch), {}, 0
        output = output.to(torch.promote_types(output.dtype, torch.float32))  # Half precision cannot hold a mean.
        for name, (classes, mean, std) in self.columns.items():
            part = output[:, start : start + (len(classes) or 1)]
            found[name] = part if classes else part * std + mean
            start += len(classes) or 1
        return found

    def _set_columns(self, columns: Dict[str, Column]) -> None:
        if _classes(columns) != _classes(self.columns):  # Otherwise an optimizer may hold the head already.
            width: Any = self.model.out_channels
            outputs = sum(len(column.classes) or 1 for column in columns.values())
            head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs))
            self.head = head.to(self.device, self.dtype).train(self.training)  # type: ignore[arg-type]
        self.columns = columns
        level = "node" if self.pool is None else "graph"
        self.targets = {name: _ColumnTarget(columns, name, level) for name in columns}
        self._forget_targets()

    def _require_its_data(self) -> None:
        super()._require_its_data()
        trainer = attached_trainer(self)
        stage, datamodule = trainer and trainer.state.fn, getattr(trainer, "datamodule", None)
        unscored = next(iter(tables_in(getattr(datamodule, "pred_dataset", None))), None)
        advice = _NEW_TARGETS if stage == "fit" else "The command does that for a file that --input names."
        for dataset in tables_of(datamodule) if self.columns else ():
            if dataset.classes or (stage != "predict" and dataset is not unscored):
                require_classes(dataset, dict(_classes(self.columns)), advice)


class _AUROC(MulticlassAUROC):
    """An AUROC that has no value for labels of one class, where torchmetrics would give 0."""

    def compute(self) -> Any:
        if len(dim_zero_cat(self.target).unique()) < 2:
            return Undefined("all of the labels are of one class, and it compares two")
        return super().compute()


class _ColumnTarget(Target):
    """Scores one column of ``y``."""

    def __init__(self, columns: Dict[str, Column], name: str, level: str) -> None:
        classes, _, std = columns[name]
        metrics: Dict[str, Metric] = {"rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
        if classes:
            metrics = {"accuracy": MulticlassAccuracy(len(classes), average="micro")}
        if len(classes) == 2:
            metrics["auroc"] = _AUROC(2)
        if len(columns) == 1:  # The name of an only target is not logged.
            metrics = {f"{name}_{key}": metric for key, metric in metrics.items()}
        loss, activation = (nn.CrossEntropyLoss(), nn.Softmax(-1)) if classes else (nn.MSELoss(), None)
        super().__init__("y", level, loss, metrics, 1 / (std**2 * len(columns)), output=name, activation=activation)
        self.place = list(columns).index(name)

    def _rows(self, batch: Batch, preds: Tensor) -> Tuple[Tensor, Tensor]:
        preds, labels = super()._rows(batch, preds)
        return preds, labels[:, self.place]


def _classes(columns: Dict[str, Column]) -> List[Tuple[str, List[str]]]:
    return [(name, column.classes) for name, column in columns.items()]


def _training_rows(datamodule: PaddedDataBase) -> Tuple[TableDataset, np.ndarray]:
    """The dataset, and its graphs or nodes that are trained on."""
    given = (getattr(datamodule, argument, None) for argument in ("dataset", "train_dataset", "data"))
    dataset = next((each for each in given if each is not None), None)
    if not isinstance(dataset, TableDataset) or not dataset.classes:
        raise ValueError(
            "TableTask needs a datamodule whose training data is a MoleculeCSV or a GraphCSV with targets. Name the "
            "columns to predict, as in --data.dataset.targets '[logS]'. For other data, use GraphTask."
        )
    loader = datamodule.train_dataloader()
    return dataset, np.asarray(loader.seeds.ids if hasattr(loader, "seeds") else loader.ids)
