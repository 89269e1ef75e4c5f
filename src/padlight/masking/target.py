"""What a module is scored on."""

import copy
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage
from torchmetrics import Metric, MetricCollection, MinMaxMetric
from torchmetrics.wrappers import Running

from padlight.batching.padding.metadata import padding_of
from padlight.batching.schema.field_names import LEVELS, axis_in, base_name, fields_of, is_store, stores_of, typed_name
from padlight.masking.losses import check_loss, masked_loss_terms, move_loss
from padlight.masking.maskers import Masker
from padlight.masking.metrics import Labelled
from padlight.masking.running import scored_mask

SCORED_LEVELS = (*LEVELS, "link")
STAGES = ("train", "val", "test")


class Score(NamedTuple):
    """One target on one batch. Its loss is ``total / divisor``."""

    total: Tensor
    divisor: Tensor
    entries: Labelled


class Target:
    """A label field, the output that predicts it, and how the two are compared.

    Labels and predictions have one row for each node, edge, graph or link. Their shapes must match up to a trailing 1,
    or be ``[rows]`` and ``[rows, classes]`` for a class loss. Nothing is broadcast.

    Args:
        key: The batch's field that holds the labels. NaN marks a missing one.
        level: ``"node"``, ``"edge"``, ``"graph"`` or ``"link"``. In a batch of one large graph, only seeds count.
        loss: A torch loss, as module or function, or a callable that returns one value per entry. It is averaged
            over the labelled entries.
        metrics: torchmetrics by name. Each stage works on copies of them.
        weight: This target's factor in the total loss.
        mask: A further field that picks the rows to score, boolean or indices, or a dict of such fields for
            ``"train"``, ``"val"`` and ``"test"``.
        store: The node or edge type, in a heterogeneous batch, that holds ``key`` and ``mask``.
        output: The entry of ``forward``'s dict or ``Data`` that holds the predictions. A dict defaults to
            ``store``, then to ``key``. An entry may itself be a dict by type.
        activation: Applied to the predictions before the metrics, not before the loss.

    Example:
        >>> import torch
        >>> from torchmetrics import MeanAbsoluteError
        >>> from padlight import Target
        >>> energy = Target("y", "graph", torch.nn.MSELoss(), metrics={"mae": MeanAbsoluteError()})
        >>> masks = {"train": "train_mask", "val": "val_mask", "test": "test_mask"}
        >>> topic = Target("y", "node", torch.nn.CrossEntropyLoss(), mask=masks, store="paper")
        >>> list(energy.metrics), topic.level
        (['mae'], 'node')
    """

    def __init__(
        self,
        key: str,
        level: str,
        loss: Union[torch.nn.Module, Callable[..., Tensor]],
        metrics: Union[Dict[str, Metric], MetricCollection, None] = None,
        weight: float = 1.0,
        mask: Union[str, Dict[str, str], None] = None,
        store: Union[str, Tuple[str, str, str], None] = None,
        output: Optional[str] = None,
        activation: Union[torch.nn.Module, Callable[..., Tensor], None] = None,
    ) -> None:
        if level not in SCORED_LEVELS:
            raise ValueError(f"Target {key!r} has level={level!r}. The levels are {SCORED_LEVELS}.")
        store = tuple(store) if isinstance(store, list) else store
        if store is not None and not (
            is_store(store) and (level == "graph" or isinstance(store, str) == (level == "node"))
        ):
            raise ValueError(
                f"Target {key!r} has level={level!r} and store={store!r}. Nodes take a node type such as 'paper', and "
                "edges an edge type such as ('author', 'writes', 'paper')."
            )
        if isinstance(mask, Mapping) and not set(mask) <= set(STAGES):
            raise ValueError(f"Target {key!r} has masks for {sorted(mask)}. The stages are {STAGES}.")
        check_loss(loss)
        self.key = key
        self.level = level
        self.loss = loss
        self.weight = weight
        self.mask = mask
        self.store = store
        self.output = output
        self.activation = activation
        self.metrics = _named_metrics(key, {} if metrics is None else metrics)

    @property
    def axis(self) -> str:
        return axis_in(self.store, self.level)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Target":
        """Return a copy whose loss has its class weights on ``device`` and in ``dtype``."""
        moved = copy.copy(self)
        moved.loss = move_loss(self.loss, device, dtype)
        return moved

    def predictions(self, output: Any) -> Tensor:
        """This target's part of what ``forward`` returned."""
        if isinstance(output, Tensor) and self.output is None:
            return output
        name = self.key if self.output is None and isinstance(output, Mapping) else self.output
        if isinstance(output, Mapping) and self.output is None and output.get(self.store) is not None:
            return output[self.store]
        if isinstance(output, HeteroData) and name is not None and typed_name(self.store, name) in fields_of(output):
            return fields_of(output)[typed_name(self.store, name)]
        if isinstance(output, (Mapping, Data)) and name is not None and name in output:
            entry = output[name].get(self.store) if isinstance(output[name], Mapping) else output[name]
            if entry is not None:
                return entry
        has_entries = isinstance(output, (Mapping, Data, HeteroData))
        entries = f" with the entries {sorted(output.keys(), key=str)}" if has_entries else ""
        raise ValueError(
            f"forward returned a {type(output).__name__}{entries}, and target {self.key!r} has output={self.output!r}. "
            "Return a tensor and leave output unset, or return a dict or Data and name the entry with output=."
        )

    def score(self, batch: BaseData, output: Any, stage: str, masker: Masker) -> Score:
        """Compare ``forward``'s ``output`` with the labels of ``batch``, on the rows that ``stage`` scores."""
        self._holder(batch)
        real = scored_mask(batch, self.level, self.store)
        preds, labels = self._rows(batch, self.predictions(output))
        if real is None:
            real = torch.ones(len(labels), dtype=torch.bool, device=labels.device)
        zero_others = masker.edge_masker if self.level == "link" else getattr(masker, f"{self.level}_masker")
        columns = [preds, labels, *zero_others((preds, labels), real), real]
        selection = self._selection(batch, stage, len(labels))
        if selection is not None and selection.dtype == torch.bool:
            columns[-1] = real & selection
        elif selection is not None:
            columns = [column.index_select(0, selection) for column in columns]
        try:
            total, divisor, labelled = masked_loss_terms(self.loss, *columns[2:])
        except ValueError as error:
            raise ValueError(f"Target {self.key!r}: {error}") from error
        return Score(total, divisor, Labelled(columns[0].detach(), columns[1].detach(), labelled))

    def _holder(self, batch: BaseData) -> Union[BaseData, BaseStorage]:
        """The batch, or its store that has this target's fields."""
        stores: Dict[Any, Any] = stores_of(batch) if isinstance(batch, HeteroData) else {None: batch}
        if self.store not in stores or (len(stores) > 1 and self.store is None and self.level != "graph"):
            types = list(stores)[1:]
            remedy = f"has the types {types}. Pass one as store." if types else "is homogeneous. Leave store out."
            raise ValueError(f"Target {self.key!r} has store={self.store!r}, but the batch {remedy}")
        return stores[self.store]

    def _field(self, batch: BaseData, key: str) -> Tensor:
        holder = self._holder(batch)
        value = getattr(holder, key, None)
        if not isinstance(value, Tensor):
            tensors = sorted(name for name, field in holder.items() if isinstance(field, Tensor))
            where = "the batch" if self.store is None else f"batch[{self.store!r}]"
            raise ValueError(f"Target {self.key!r} needs the tensor field {key!r}, but {where} has {tensors}.")
        padding = padding_of(batch)
        field = padding.layout.fields.get(typed_name(self.store, key)) if padding else None
        if field is not None:
            level = field.selects or field.level
            if key != self.key and field.points and value.dtype != torch.bool:
                level = field.points[0] or level
            if level != self.axis:
                raise ValueError(
                    f"Target {self.key!r} has level={self.level!r}, but the field {key!r} is {base_name(level)}-level. "
                    "Change the target's level, or state the field's with levels=."
                )
        return value

    def _rows(self, batch: BaseData, preds: Tensor) -> Tuple[Tensor, Tensor]:
        """Predictions and labels with one row for each node, edge or graph."""
        labels = self._field(batch, self.key)
        rows = getattr(batch if self.level == "graph" else self._holder(batch), f"num_{self.level}s", 1)
        rows = len(labels) if self.level == "link" else rows
        if self.level == "graph" and len(labels) != rows and len(labels) % max(rows, 1) == 0:
            # PyG concatenates labels of shape [k] to [num_graphs * k].
            labels = labels.reshape(rows, -1, *labels.shape[1:])
            if preds.dim() and len(preds) == rows * labels.size(1) and preds.numel() == labels.numel():
                preds = preds.reshape(labels.shape)
        if preds.shape[:1] != (rows,) or labels.shape[:1] != (rows,):
            raise ValueError(
                f"Target {self.key!r} has level={self.level!r} and the batch has {rows} {self.level} rows, but the "
                f"output has shape {list(preds.shape)} and the labels {list(labels.shape)}. Return one row for each "
                f"{self.level}, or change the level."
            )
        return preds, labels

    def _selection(self, batch: BaseData, stage: str, rows: int) -> Optional[Tensor]:
        """Return the rows that ``mask`` picks in this stage, as a boolean vector or as indices. None stands for all."""
        if isinstance(self.mask, Mapping) and stage not in self.mask:
            raise ValueError(f"Target {self.key!r} has masks for {sorted(self.mask)}. Add one for {stage!r}.")
        key = self.mask[stage] if isinstance(self.mask, Mapping) else self.mask
        if key is None:
            return None
        selection = self._field(batch, key)
        padding = padding_of(batch)
        field = padding.layout.fields.get(typed_name(self.store, key)) if padding else None
        if selection.dtype == torch.bool or (field is not None and not field.points):
            if selection.numel() != rows:
                raise ValueError(
                    f"The mask {key!r} has shape {list(selection.shape)}, but needs one flag for each of the {rows} "
                    f"{self.level} rows. Keep one column of it, and mark single missing labels with NaN."
                )
            return selection.reshape(rows).bool()
        if field is None and getattr(batch, "num_graphs", 1) > 1 and not batch.__inc__(key, selection):
            raise ValueError(
                f"The mask {key!r} holds indices, which PyG's own loader does not shift from graph to graph. Make it "
                "boolean, or load the data with padlight."
            )
        return selection.reshape(-1).long()


def _named_metrics(key: str, metrics: Any) -> Dict[str, Metric]:
    if not isinstance(metrics, (Mapping, MetricCollection)):
        raise TypeError(f"Target {key!r} got {metrics!r} as metrics. Pass a dict such as {{'mae': metric}}.")
    named = dict(metrics.items())
    for name, metric in named.items():
        if not isinstance(metric, Metric):
            raise TypeError(f"The metric {name!r} of target {key!r} is {metric!r}. Pass a torchmetrics instance.")
        if any(isinstance(part, (MinMaxMetric, Running)) for part in metric.modules()):
            raise ValueError(
                f"The metric {name!r} of target {key!r} follows steps or epochs, but a target's metrics start anew in "
                "each epoch and get many steps at once. Keep it on the module, and call update_metric in your own step."
            )
    if "loss" in named:
        raise ValueError(f"Target {key!r} has a metric named 'loss', the name that its loss is logged by. Rename it.")
    return named
