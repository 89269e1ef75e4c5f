"""Feeding torchmetrics with real, labelled entries only. This runs on the host, outside any trace."""

import copy
import warnings
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Union

import torch
from torch import Tensor
from torchmetrics import ClasswiseWrapper, Metric, MetricCollection, MultioutputWrapper
from torchmetrics.classification import MultilabelCoverageError, MultilabelExactMatch, MultilabelRankingLoss
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers.abstract import WrapperMetric

from padlight import compat
from padlight.masking.running import expand_rows

_IGNORED = -100
# These take an ignore_index, but count the entries that have it. Exact match does so in older releases only.
_COUNT_IGNORED = (MultilabelCoverageError, MultilabelRankingLoss, MultilabelExactMatch)
# Feeding a metric makes the host wait for a GPU, so entries are kept until they take too much memory.
MAX_WAITING_ENTRIES = 1 << 22
STEPS_IN_A_BUNDLE = 64


class Labelled(NamedTuple):
    preds: Tensor
    labels: Tensor
    mask: Tensor  # In the shape of `labels`: True where the row is real and the label is there.

    @property
    def has_label(self) -> Tensor:
        return self.mask.flatten(1).any(1) if self.mask.dim() > 1 else self.mask

    def compact(self) -> "Labelled":
        """Return only the rows that have a label."""
        keep = self.has_label
        return Labelled(*(tensor[keep] for tensor in self))

    def without_other_predictions(self) -> "Labelled":
        """With zeros as those of the rows without a label, which a trace then need not compute."""
        return self._replace(
            preds=torch.where(expand_rows(self.has_label, self.preds), self.preds, self.preds.new_zeros(()))
        )

    @property
    def has_columns(self) -> bool:
        return self.labels.shape[1:].numel() > 1


def feed(metric: Any, entries: Labelled, on_step: bool = False) -> None:
    """Update a ``Metric`` or ``MetricCollection`` with compacted ``entries``. ``on_step`` calls it instead."""
    preds, labels, mask = entries
    if not len(labels):
        for part in _parts_of(metric):
            compat.forget_step_value(part)
        return
    members: List[Any] = list(metric.children()) if isinstance(metric, MetricCollection) else [metric]
    if all(isinstance(member, MultioutputWrapper) for member in members):
        for member in members:
            _feed_outputs(member, entries)
        return
    preds, labels = widen_integers(preds), widen_integers(labels)
    if not entries.has_columns:
        labels = labels.reshape(-1)
        preds = preds.reshape(-1) if preds.numel() == labels.numel() else preds
    classifiers = [part for part in _parts_of(metric) if hasattr(part, "ignore_index")]
    if isinstance(metric, MultilabelExactMatch):
        # A missing label becomes a certain hit, which leaves the row to its other labels.
        are_probabilities = ((preds >= 0) & (preds <= 1)).all()
        preds, labels = preds.where(mask, 1 if are_probabilities else float("inf")), labels.where(mask, 1)
    elif not mask.all():
        labels = labels.where(mask, _ignored_by(metric, classifiers))
    if classifiers and labels.is_floating_point() and torch.equal(labels, labels.round()):
        # Labels are stored as floats so that NaN can mark the missing ones.
        labels = labels.long()
    (metric if on_step else metric.update)(preds, labels)


def _feed_outputs(wrapper: MultioutputWrapper, entries: Labelled) -> None:
    """Feed each column's metric. The wrapper would pass on float classes, and empty columns that give NaN."""
    if not entries.has_columns and len(wrapper.metrics) == 1:
        feed(wrapper.metrics[0], entries)
        return
    if entries.labels.dim() < 2 or entries.labels.size(wrapper.output_dim) != len(wrapper.metrics):
        raise ValueError(
            f"A MultioutputWrapper has num_outputs={len(wrapper.metrics)}, but the labels have shape "
            f"{list(entries.labels.shape)}. Give it one output for each column."
        )
    columns = zip(*(tensor.split(1, wrapper.output_dim) for tensor in entries))
    for metric, column in zip(wrapper.metrics, columns):
        parts = (tensor.squeeze(wrapper.output_dim) if wrapper.squeeze_outputs else tensor for tensor in column)
        feed(metric, Labelled(*parts).compact())


def _ignored_by(metric: Union[Metric, MetricCollection], classifiers: List[Any]) -> int:
    """A label that all ``classifiers`` leave out. Those without an ``ignore_index`` are given it."""
    for part in classifiers:
        if isinstance(part, _COUNT_IGNORED):
            raise _row_error(part)
    own = {part.ignore_index for part in classifiers}
    marker = next(iter(own - {None}), _IGNORED)
    # One that is a class for some of them would hide real labels from those.
    if not _skips_missing_labels(metric) or (len(own) > 1 and (marker >= 0 or own != {marker, None})):
        raise ValueError(
            f"Some columns of the labels are missing, which {type(metric).__name__} cannot leave out. Use a "
            "multilabel metric, wrap it in torchmetrics.MultioutputWrapper, or put it in a Target. A collection needs "
            "such wrappers only, or multilabel metrics with one ignore_index."
        )
    for part in classifiers:
        part.ignore_index = marker
    return marker


def _row_error(metric: Metric) -> ValueError:
    return ValueError(
        f"{type(metric).__name__} scores whole rows, but some rows have only part of their labels. Set all labels of "
        "those rows to NaN, or use a metric that scores each column."
    )


def widen_integers(value: object) -> Any:
    """Turn an int32 tensor into int64. An IPU returns int32, and many metrics index with their inputs."""
    return value.long() if isinstance(value, Tensor) and value.dtype == torch.int32 else value


def _parts_of(metric: Union[Metric, MetricCollection]) -> List[Any]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _skips_missing_labels(metric: Union[Metric, MetricCollection]) -> bool:
    if isinstance(metric, MultioutputWrapper):
        return True
    scorers = [part for part in _parts_of(metric) if not isinstance(part, (WrapperMetric, CompositionalMetric))]
    # A binary metric has ignore_index too, but would pool the columns.
    return all(hasattr(m, "ignore_index") and (hasattr(m, "num_labels") or hasattr(m, "num_classes")) for m in scorers)


class Undefined(str):
    """What a metric returns in place of a value that it does not have: the reason."""


class EpochMetrics:
    """Copies of a target's metrics, over one epoch of one loader."""

    def __init__(self, metrics: Mapping[str, Metric], activation: Optional[Callable[..., Tensor]]) -> None:
        self.metrics = {name: metric.clone() for name, metric in metrics.items()}
        for metric in self.metrics.values():
            metric.reset()
        for part in self._parts().values():
            part.distributed_available_fn = _never  # These are fed the entries of all processes.
        self.activation = activation
        self.waiting: List[Labelled] = []
        self.bundles: List[Labelled] = []  # Each joins the entries of several steps that have waited.
        self.waiting_entries = 0
        # Whether these run per column depends on whether any label of the epoch is missing, so they wait for all.
        self.late = [name for name, metric in self.metrics.items() if not _skips_missing_labels(metric)]
        self.held: List[Labelled] = []
        self.has_labels = False

    def add(self, entries: Labelled) -> None:
        if self.metrics:
            self.waiting.append(entries)
            self.waiting_entries += entries.preds.numel()
            if self.waiting_entries >= MAX_WAITING_ENTRIES:
                self.flush()
            elif len(self.waiting) == STEPS_IN_A_BUNDLE:
                self.bundle()

    def bundle(self) -> None:
        if self.waiting:
            self.bundles.append(_join(self.waiting))
            self.waiting = []

    def compute(self) -> Dict[str, Any]:
        """Each metric's value. Empty if the epoch had no label."""
        self.flush()
        if not self.has_labels:
            return {}
        results = {}
        held = _join(self.held) if self.held else None
        for name, metric in self.metrics.items():
            if held is not None and name in self.late:
                if not held.mask.all():
                    results[name] = _per_column(metric, held)
                    continue
                feed(metric, held)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*called before the ``update``")  # A loaded state has had its own.
                results[name] = metric.compute()
        return results

    def state(self) -> Dict[str, Any]:
        self.flush()
        parts = {name: part.metric_state for name, part in self._parts().items()}
        return copy.deepcopy({"metrics": parts, "held": list(map(tuple, self.held)), "has_labels": self.has_labels})

    def load(self, state: Mapping[str, Any]) -> None:
        for name, part in self._parts().items():
            vars(part).update(state["metrics"].get(name, {}))
        self.held = [Labelled(*entries) for entries in state["held"]]
        self.has_labels = state["has_labels"]

    def _parts(self) -> Dict[str, Metric]:
        found = (pair for name, metric in self.metrics.items() for pair in metric.named_modules(prefix=name))
        return {name: part for name, part in found if isinstance(part, Metric)}

    @torch.no_grad()
    def flush(self) -> None:
        """Feed the metrics with all that waits."""
        if not (self.bundles or self.waiting):
            return
        preds, labels, mask = _join(self.bundles + self.waiting).compact()
        self.bundles, self.waiting, self.waiting_entries = [], [], 0
        preds = preds.to(torch.promote_types(preds.dtype, torch.float32))
        entries = Labelled(self.activation(preds) if self.activation else preds, labels, mask)
        # Once, and never to float32: `set_dtype` also casts counts and stored classes.
        widen = preds.dtype == torch.float64 and not self.has_labels
        self.has_labels |= len(labels) > 0
        hold = entries.has_columns and self.late
        if hold:
            self.held.append(entries)
        for name, metric in self.metrics.items():
            if metric.device != preds.device:  # Moving resets the metric's dtype.
                metric.to(preds.device)
            if widen:
                metric.set_dtype(torch.float64)
            if not (hold and name in self.late):
                feed(metric, entries)


def _never() -> bool:
    return False


def _join(parts: List[Labelled]) -> Labelled:
    return Labelled(*(torch.cat(tensors) for tensors in zip(*parts)))


def _per_column(metric: Metric, entries: Labelled) -> object:
    """The metric on each column that has labels, combined as the metric combines outputs, or else averaged."""
    parts, rows = _parts_of(metric), len(entries.labels)
    modes = {getattr(part, "multioutput", None) for part in parts}
    lists = "raw_values" in modes or any(
        getattr(part, "num_outputs", 1) > 1 or isinstance(part, MultioutputWrapper) for part in parts
    )
    labels, mask = entries.labels.reshape(rows, -1), entries.mask.reshape(rows, -1)
    width = labels.size(1)
    preds = entries.preds.reshape(rows, -1, width).squeeze(1)  # Class scores keep their dimension.
    values, variances = {}, []
    for index in mask.any(0).nonzero().view(-1).tolist():
        column = Labelled(preds[..., index], labels[:, index], mask[:, index]).compact()
        variances.append(column.labels.to(preds.dtype).var(unbiased=False))
        if lists:  # A metric that was built for several outputs takes no fewer.
            column = Labelled(*(tensor.unsqueeze(-1).expand(*tensor.shape, width) for tensor in column))
        single = metric.clone()
        try:
            feed(single, column)
            values[index] = single.compute()
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"Some labels are missing, so {type(metric).__name__} runs on each column, and on column {index} it "
                f"fails: {error}. For a metric that scores whole rows, set all labels of incomplete rows to NaN."
            ) from error
    first = next(iter(values.values()))
    if lists and isinstance(metric, ClasswiseWrapper):
        return {key: values[index][key] for index, key in enumerate(first) if index in values}
    if not isinstance(first, Tensor):
        return values  # Curves and the like have no mean.
    if lists and first.shape[:1] == (width,):
        blank = torch.full_like(first[0], float("nan"), dtype=preds.dtype)
        return torch.stack([values[index][index] if index in values else blank for index in range(width)])
    stacked = torch.stack(list(values.values())).to(preds.dtype)
    if "variance_weighted" in modes:
        return stacked @ torch.stack(variances) / sum(variances)
    return stacked.mean(0)
