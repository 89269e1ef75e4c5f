"""What a module is scored on."""

import copy
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Tuple, Union

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage
from torchmetrics import Metric, MetricCollection, MinMaxMetric
from torchmetrics.wrappers import Running

from padlight.batching.padding.metadata import SEED_ROWS, known_padding, padding_of
from padlight.batching.schema.field_names import LEVELS, axis_in, base_name, fields_of, is_store, stores_of, typed_name
from padlight.batching.schema.layout import Field
from padlight.batching.schema.trees import entries_of, graphs_in
from padlight.masking.losses import check_loss, masked_loss_terms, move_loss
from padlight.masking.maskers import Masker, NoMasker, PaddingMasker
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
            If left out, it is whichever axis the labels lie on.
        loss: A torch loss, as module or function, or a callable that returns one value per entry. It is averaged
            over the labelled entries.
        metrics: torchmetrics by name. Each stage works on copies of them.
        weight: This target's factor in the total loss.
        mask: A further field that picks the rows to score, boolean or indices, or a dict of such fields for
            ``"train"``, ``"val"`` and ``"test"``.
        store: The node or edge type, in a heterogeneous batch, that holds ``key`` and ``mask``. In a tuple or
            dict of batches, the position or key of the one that does.
        output: The entry of ``forward``'s dict or ``Data`` that holds the predictions. A dict defaults to
            ``store``, then to ``key``. An entry may itself be a dict by type.
        activation: Applied to the predictions before the metrics, not before the loss.

    Examples:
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
        level: Optional[str] = None,
        loss: Union[torch.nn.Module, Callable[..., Tensor], None] = None,
        metrics: Union[Dict[str, Metric], MetricCollection, None] = None,
        weight: float = 1.0,
        mask: Union[str, Dict[str, str], None] = None,
        store: Union[str, int, Tuple[str, str, str], None] = None,
        output: Optional[str] = None,
        activation: Union[torch.nn.Module, Callable[..., Tensor], None] = None,
    ) -> None:
        if level not in (None, *SCORED_LEVELS):
            raise ValueError(f"Target {key!r} has level={level!r}. The levels are {SCORED_LEVELS}; it may be left out.")
        if loss is None:
            raise TypeError(f"Target {key!r} has no loss. Pass one, as in loss=torch.nn.MSELoss().")
        store = tuple(store) if isinstance(store, list) else store
        if not isinstance(store, (int, str, type(None))):  # A string may be the key of a part, at any level.
            _check_type(key, level, store)
        if isinstance(mask, Mapping) and not set(mask) <= set(STAGES):
            raise ValueError(f"Target {key!r} has masks for {sorted(mask)}. The stages are {STAGES}.")
        check_loss(loss)
        self.key = key
        self.level = level
        self.loss = loss
        self.weight = weight
        self.mask = mask
        self.store: Any = store
        self.output = output
        self.activation = activation
        self.metrics = _named_metrics(key, {} if metrics is None else metrics)

    def axis_in(self, batch: Batch) -> Optional[str]:
        """The axis of ``batch`` that the predictions lie along, as far as that is known."""
        field = self._settled(batch, self.key)
        if (
            field is None
            or self.level in ("graph", *field.also_fits)
            or (self.level and known_padding(batch).seed_axis)
        ):
            return self.level and axis_in(self.store, self.level)
        return field.level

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
        if entries_of(batch) is not None:
            typed = [part for part in graphs_in(batch) if self._is_in_type_of(part)]
            if len(typed) > 1 and self.store not in dict(entries_of(batch) or ()):
                raise ValueError(
                    f"Target {self.key!r} has store={self.store!r}, a type that has the labels in {len(typed)} parts "
                    "of the batch. Give that field another name in all but one, or write the loss by hand."
                )
            if len(typed) == 1 and self.store not in dict(entries_of(batch) or ()):
                return self.score(typed[0], output, stage, masker)
            whole = copy.copy(self)
            whole.store = whole.output = None
            return whole.score(self._part(batch), self.predictions(output), stage, masker)
        self._holder(batch)
        seeds = getattr(padding_of(batch), "seed_axis", None)
        level = self.level or (base_name(seeds) if seeds else "link")  # Links are any rows that the labels have.
        real = scored_mask(batch, level, self.store)
        preds = self.predictions(output)
        if self._is_of_seeds(batch):
            preds, real = preds[: self._field(batch, self.key).size(0)], None
        preds, labels = self._rows(batch, preds)
        if real is None:
            real = torch.ones(len(labels), dtype=torch.bool, device=labels.device)
            masker = NoMasker() if type(masker) is PaddingMasker else masker  # It would change nothing.
        elif type(masker) is PaddingMasker and type(real) is Tensor and len(real) == len(labels):
            masker = NoMasker()  # The loss zeroes the same rows, and in an eager step each call counts.
        level = self.level or base_name(self.axis_in(batch) or "node")
        zero_others = getattr(masker, f"{'edge' if level == 'link' else level if level in LEVELS else 'node'}_masker")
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
        entries = Labelled(columns[0].detach(), columns[1].detach(), labelled)
        return Score(total, divisor, entries.without_other_predictions() if seeds or selection is not None else entries)

    def _is_in_type_of(self, part: BaseData) -> bool:
        is_typed = isinstance(part, HeteroData) and self.store is not None
        return is_typed and typed_name(self.store, self.key) in fields_of(part)

    def _part(self, batch: Batch) -> BaseData:
        """The one of several batches that has the labels. Labels that lie beside the graphs are made into one."""
        entries = dict(entries_of(batch) or ())
        beside = entries.get(self.key if self.store is None else self.store)
        if isinstance(beside, Tensor):
            tensors = {key: value for key, value in entries.items() if isinstance(key, str) and torch.is_tensor(value)}
            return Data(**{**tensors, self.key: beside}, num_graphs=len(beside))
        holders = [key for key, part in entries.items() if isinstance(part, BaseData) and self.key in part]
        if self.store in holders or (self.store is None and len(holders) == 1):
            return entries[holders[0] if self.store is None else self.store]
        raise ValueError(
            f"Target {self.key!r} has store={self.store!r}, and of the batch's parts {list(entries)}, {holders} have "
            "that field. Pass the position or key of the labels' part as store."
        )

    def _settled(self, batch: Batch, key: str) -> Optional[Field]:
        padding = padding_of(batch) if isinstance(batch, BaseData) else None
        return padding.layout.fields.get(typed_name(self.store, key)) if padding else None

    def _holder(self, batch: BaseData) -> Union[BaseData, BaseStorage]:
        """The batch, or its store that has this target's fields."""
        stores: Dict[Any, Any] = stores_of(batch) if isinstance(batch, HeteroData) else {None: batch}
        if self.store not in stores or (len(stores) > 1 and self.store is None and self.level not in (None, "graph")):
            types = list(stores)[1:]
            remedy = f"has the types {types}. Pass one as store." if types else "is homogeneous. Leave store out."
            raise ValueError(f"Target {self.key!r} has store={self.store!r}, but the batch {remedy}")
        if self.store is not None:
            _check_type(self.key, self.level, self.store)
        return stores[self.store]

    def _field(self, batch: BaseData, key: str) -> Tensor:
        holder = self._holder(batch)
        value = getattr(holder, key, None)
        if not isinstance(value, Tensor):
            tensors = sorted(name for name, field in holder.items() if isinstance(field, Tensor))
            where = "the batch" if self.store is None else f"batch[{self.store!r}]"
            raise ValueError(f"Target {self.key!r} needs the tensor field {key!r}, but {where} has {tensors}.")
        field, labels = self._settled(batch, key), self._settled(batch, self.key)
        if field is None:
            return value
        found = [field.selects or field.level, *field.also_fits]
        if key != self.key and field.points and value.dtype != torch.bool:
            found = [field.points[0] or found[0]]
        if key != self.key and labels is not None:
            allowed = {labels.level, *labels.also_fits}
        elif self.level is None or self._has_own_rows(batch):
            return value
        else:
            allowed = {axis_in(self.store, self.level)}
        if allowed.isdisjoint(found):
            raise ValueError(
                f"Target {self.key!r} has level={self.level!r}, but the field {key!r} is {base_name(found[0])}-level. "
                "Change the target's level or leave it out, or state the field's with levels=."
            )
        return value

    def _is_of_seeds(self, batch: BaseData) -> bool:
        """Whether the labels have a row for each seed node alone, as when a transform attaches them."""
        field = self._settled(batch, self.key)
        return field is not None and base_name(field.level) == SEED_ROWS

    def _has_own_rows(self, batch: BaseData) -> bool:
        """Whether the labels lie on links, a second node set or hyperedges, which ``num_nodes`` does not count."""
        field = self._settled(batch, self.key)
        if field is None or self.level == "graph" or known_padding(batch).seed_axis:
            return self.level == "link" or self._is_of_seeds(batch)
        return self.level == "link" or base_name(field.level) not in LEVELS or field.rows > 1

    def _rows(self, batch: BaseData, preds: Tensor) -> Tuple[Tensor, Tensor]:
        """Predictions and labels with one row for each node, edge, graph or link."""
        labels, field = self._field(batch, self.key), self._settled(batch, self.key)
        level, rows = self.level, len(labels) if labels.dim() else 1
        if level is None and (field is None or field.level == "graph") and preds.shape[:1] != (rows,):
            level = "graph"
        if level == "graph":
            rows = getattr(batch, "num_graphs", 1)
        if level == "graph" and len(labels) != rows and len(labels) % max(rows, 1) == 0:
            # PyG concatenates labels of shape [k] to [num_graphs * k].
            labels = labels.reshape(rows, -1, *labels.shape[1:])
            if preds.dim() and len(preds) == rows * labels.size(1) and preds.numel() == labels.numel():
                preds = preds.reshape(labels.shape)
        if preds.shape[:1] != (rows,) or labels.shape[:1] != (rows,):
            raise ValueError(
                f"Target {self.key!r} has level={self.level!r} and the batch has {rows} {level or 'label'} rows, but "
                f"the output has shape {list(preds.shape)} and the labels {list(labels.shape)}. Return one row for "
                f"each {level or 'label'}, or change the level."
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
        field = self._settled(batch, key)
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


def _check_type(key: str, level: Optional[str], store: Any) -> None:
    if not (is_store(store) and (level in (None, "graph") or isinstance(store, str) == (level == "node"))):
        raise ValueError(
            f"Target {key!r} has level={level!r} and store={store!r}. Nodes take a node type such as 'paper', and "
            "edges an edge type such as ('author', 'writes', 'paper')."
        )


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
