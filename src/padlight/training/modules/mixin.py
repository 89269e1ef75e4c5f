"""The LightningModule mixin that keeps padding out of steps, losses and metrics."""

import functools
import inspect
import warnings
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, Mapping, Optional, Union

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torchmetrics import Metric, MetricCollection

from padlight.batching.loading.micro_batches import MicroBatches, real_samples
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.field_names import Store, base_name, fields_of, store_of
from padlight.checkpoints import TrainedSplit
from padlight.masking.losses import target_mean
from padlight.masking.maskers import Masker, NoMasker, PaddingMasker
from padlight.masking.metrics import Labelled, feed
from padlight.masking.running import current, current_stage, expand_rows, in_stage, running, scored_mask
from padlight.masking.target import SCORED_LEVELS, Score, Target
from padlight.tracing.effects import is_recording, on_host
from padlight.training.lightning_private import (
    ReceivingBatches,
    attached_trainer,
    evaluate_under_no_grad,
    leaving_tally_in_place,
)
from padlight.training.modules.log_options import over_real_rows
from padlight.training.modules.loss_mixins import ExternalDataTrainingLossMixin
from padlight.training.modules.wrappers import (
    cutting_arguments,
    followed_by,
    load_split,
    provided_step,
    save_split,
    step_on_real_rows,
)
from padlight.training.packages import as_for
from padlight.training.run.distributed import allow_for_empty_processes
from padlight.training.run.run import Run
from padlight.training.run.steps import STEP_NAMES, step_spec, training_indices

if TYPE_CHECKING:
    _Base = LightningModule
else:
    _Base = object

_LOG_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]


class MaskedStepMixin(ExternalDataTrainingLossMixin, ReceivingBatches, _Base):
    """Lets a ``LightningModule`` take padded batches. Its steps, hooks and callbacks see their real rows only.

    List it before ``LightningModule``. Keep your own steps, or define ``forward(batch)`` and ``configure_targets``.

    Attributes:
        check: What to do if a traced step differs from the eager one: ``"error"``, ``"warn"`` or ``"off"``.
        input_grads: Fields of the batch, such as ``("pos",)``, that require a gradient in the steps of every stage.
        weigh_batches_by: How the batches of one update count: ``"labels"`` gives the gradient of one batch with all
            their graphs. ``"graphs"`` weights each loss by its real graphs or seeds, for a loss that is no mean.

    Examples:
        >>> import lightning as L, padlight, torch
        >>> from torch_geometric.data import Data
        >>> edges = torch.tensor([[0, 1], [1, 0]])
        >>> graphs = [Data(x=torch.ones(n, 3), edge_index=edges, y=torch.ones(1, 1)) for n in (2, 3, 4)]
        >>> class Regressor(padlight.MaskedStepMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.linear = torch.nn.Linear(3, 1)
        ...
        ...     def forward(self, batch):
        ...         return self.linear(batch.x)
        >>> batch = padlight.pad(graphs, padlight.Budget(num_nodes=16, num_edges=8, num_graphs=4))
        >>> batch.x.shape, Regressor()(batch).shape
        (torch.Size([16, 3]), torch.Size([9, 1]))
    """

    weigh_batches_by = "labels"
    _own_masker: Optional[Masker] = None
    _placed_targets: Optional[Dict[str, Target]] = None
    _placement: Any = None
    _trained_split: Optional[TrainedSplit] = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        order, stock = cls.__mro__, as_for(cls, LightningModule)
        after = order[order.index(MaskedStepMixin) + 1 :]
        if stock in order and stock not in after:
            raise TypeError(f"List MaskedStepMixin first among the bases of {cls.__name__}, or its steps are unused.")
        for stage, name in STEP_NAMES.items():
            step = getattr(cls, name)
            if step is getattr(MaskedStepMixin, name):
                # The mixin's step must not hide one that a later base class wrote by hand.
                bases = (base for base in after if base is not stock)
                step = next((vars(base)[name] for base in bases if name in vars(base)), step)
            if callable(step) and not hasattr(step, "sees_real_rows"):
                setattr(cls, name, step_on_real_rows(stage, step))
        # No callback is asked about a checkpoint of weights only, or about one that is loaded for a test.
        for name, own in (("on_save_checkpoint", save_split), ("on_load_checkpoint", load_split)):
            if hasattr(cls, name) and not hasattr(getattr(cls, name), "keeps_split"):
                setattr(cls, name, followed_by(getattr(cls, name), own))
        forward = getattr(cls, "forward", stock.forward)
        if forward is not stock.forward and not hasattr(forward, "sees_real_rows"):
            cls.forward = cutting_arguments(cls.forward)  # type: ignore[method-assign]

    @cutting_arguments
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def configure_targets(self) -> Union[Target, Mapping[str, Target], None]:
        """What to score: one ``Target``, or a dict of them. Modules with hand-written steps need none."""
        return getattr(super(), "configure_targets", lambda: None)()

    def training_loss(self, data: Any) -> Tensor:
        """The targets' loss on one batch, or on the next of an iterator. The provided ``training_step`` returns it."""
        return self._scored_step(data, record=current().logs_scores)  # type: ignore[union-attr]

    @provided_step("train")
    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        loss = self.training_loss(batch)
        if not self._provides("training_loss"):
            on_host(self._record_loss, loss.detach())
        return loss

    @provided_step("val")
    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Optional[Tensor]:
        if not self._targets() and attached_trainer(self) and self.trainer.state.fn == "fit":
            warnings.warn("There is validation data, but no configure_targets or validation_step.", stacklevel=2)
            return None
        return self._scored_step(batch)

    @provided_step("test")
    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self._scored_step(batch)

    @provided_step("predict")
    def predict_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        given = dict(fields_of(batch).items()) if isinstance(batch, (Data, HeteroData)) else {}
        output = self(batch)
        if not isinstance(output, (Data, HeteroData)):
            return output
        added: Dict[Any, Any] = {}
        for key, value in fields_of(output).items():
            if value is not given.get(key):
                holder = added if store_of(key) is None else added.setdefault(base_name(key), {})
                holder[store_of(key) or key] = value
        return added

    @property
    def masker(self) -> Masker:
        """The assigned masker, else the datamodule's, else the one that suits the running batch."""
        if self._own_masker is not None:
            return self._own_masker
        masker = getattr(getattr(attached_trainer(self), "datamodule", None), "masker", None)
        if isinstance(masker, Masker):
            return masker
        state = current()
        return PaddingMasker() if state is not None and padding_of(state.batch) else NoMasker()

    @masker.setter
    def masker(self, masker: Optional[Masker]) -> None:
        if masker is not None and not isinstance(masker, Masker):
            raise TypeError(f"masker must be a padlight.Masker instance, or None for the data's; got {masker!r}.")
        self._own_masker = masker

    @property
    def metric_results(self) -> Dict[str, Any]:
        """The targets' latest epoch values by logged name, including those that no logger takes, such as curves."""
        return vars(self).setdefault("_metric_results", {})

    def masked_loss(self, batch: Batch, output: Any) -> Tensor:
        """Return the weighted sum of the targets' losses, each a mean over real, labelled entries.

        Args:
            batch: The batch that holds the labels.
            output: What ``forward`` returned for it.
        """
        return self._total_loss(self._scores(real_rows(batch), output))

    def update_metric(
        self,
        metric: Union[Metric, MetricCollection],
        preds: Tensor,
        target: Tensor,
        level: str = "graph",
        mask: Optional[Tensor] = None,
        store: Optional[Store] = None,
        on_step: bool = False,
    ) -> None:
        """Update a metric on the rows that have a label. Of one large graph, only the seeds count.

        Args:
            metric: A torchmetrics metric or collection. Log it as usual.
            preds: ``[num_rows, *]``, with a row for each node, edge, graph or link of the step's batch.
            target: ``[num_rows, *]``. NaN marks a missing label.
            level: What the rows are: ``"node"``, ``"edge"``, ``"graph"`` or ``"link"``.
            mask: ``[num_rows]``, boolean. Only the rows where it is True count.
            store: In a heterogeneous batch, the node or edge type of the rows.
            on_step: Whether to compute the step's own value for ``self.log`` too, as calling the metric does.
        """
        state = current()
        if state is None:
            raise RuntimeError("update_metric was called outside a step. Call it in one, or under padlight.padded.")
        if level not in SCORED_LEVELS:
            raise ValueError(f"update_metric got level={level!r}. The levels are {SCORED_LEVELS}.")
        labelled = ~target.isnan()
        real = scored_mask(state.batch, level, store)
        for name, rows in ((f"the batch's {level}_mask", real), ("mask", mask)):
            if rows is None:
                continue
            if rows.dtype != torch.bool or not len(rows) == len(preds) == len(target):
                raise ValueError(
                    f"update_metric got {len(preds)} rows of preds and {len(target)} of target, and {name} is "
                    f"{rows.dtype} {list(rows.shape)}. Pass the right level, and a boolean mask with as many rows."
                )
            labelled = labelled & expand_rows(rows, target)
        entries = Labelled(preds.detach(), target.detach(), labelled)
        is_few = mask is not None or (real is not None and getattr(padding_of(state.batch), "seeds", None))
        on_host(_update, metric, entries.without_other_predictions() if is_few else entries, on_step)

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Log as ``LightningModule.log`` does, but ``batch_size`` defaults to the number of graphs or seeds.

        With several processes, a step's epoch value covers the batches of all, unless ``sync_dist=False``.
        """
        options = {**dict(zip(_LOG_OPTIONS, args)), **kwargs}
        if options.get("sync_dist", False) is None:
            del options["sync_dist"]
        run = Run.of(attached_trainer(self))
        if run is not None and run.padding is not None:
            value, options = over_real_rows(self.trainer, run.padding, value, options)
        with leaving_tally_in_place(self, name, value):
            super().log(name, value, **options)

    def log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        """Call ``log`` for each entry of ``dictionary``."""
        # Lightning would pass its own default on, as if it had been chosen.
        options: Dict[str, Any] = {"sync_dist": None, **dict(zip(_LOG_OPTIONS, args)), **kwargs}
        super().log_dict(dictionary, **options)

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Optional[Trainer]) -> None:
        vars(as_for(self, LightningModule))["trainer"].fset(self, trainer)
        if trainer is not None:
            Run.attach(self, trainer)
        if trainer is not None and self.input_grads:
            # What hooks and metrics make in inference mode, a step with autograd can neither save nor update.
            evaluate_under_no_grad(trainer)

    def _receive(self, batch: Batch) -> Any:
        """Where a Trainer's batch first reaches the module, before any hook. Returns what the hooks are to see."""
        # The Tuner makes its trial steps with a list of callbacks of its own, and reads its results from the first.
        Run.attach(self, self.trainer, first=False)
        return MicroBatches(map(real_rows, batch)) if isinstance(batch, MicroBatches) else real_rows(batch)

    def _run(self) -> Optional[Run]:
        """None outside a Trainer, and for a module that is a part of the Trainer's."""
        run = Run.of(attached_trainer(self))
        return run if run is not None and run.module is self else None

    @contextmanager
    def _training_on(self, batch: Batch) -> Iterator[Any]:
        with super()._training_on(batch) as batch, in_stage(self, batch, "train"):
            yield batch

    def _before_tracing(self) -> None:
        self._targets()

    @classmethod
    def _provides_training_step(cls) -> bool:
        return cls._provides("training_step") and cls._provides("training_loss")

    @classmethod
    def _provides(cls, method: str) -> bool:
        return inspect.unwrap(getattr(cls, method)).__module__ == __name__

    def _step_to_check(self) -> Optional[Callable[[Any], Any]]:
        if (not self._targets() and self._provides_training_step()) or not self.automatic_optimization:
            return None
        return step_spec(self, "training_step", training_indices(self, 0)).eagerly

    def _forget_targets(self) -> None:
        self._placed_targets = self._placement = None

    def _targets(self) -> Dict[str, Target]:
        """The targets by name, on the device of the weights and in their dtype."""
        if self._placed_targets is not None and is_recording():
            return self._placed_targets
        weight = next((weight for weight in self.parameters() if weight.is_floating_point()), None)
        placement = (self.device, torch.get_default_dtype()) if weight is None else (weight.device, weight.dtype)
        if self._placed_targets is None or placement != self._placement:
            # Class weights that were made or moved in inference mode could not serve a later fit.
            with torch.inference_mode(False):
                targets = _by_name(self.configure_targets()) if self._placed_targets is None else self._placed_targets
                self._placed_targets = {name: target.to(*placement) for name, target in targets.items()}
            self._placement = placement
        return self._placed_targets

    def _output_levels(self, batch: Batch) -> Dict[Any, Optional[str]]:
        axes = {target: target.axis_in(batch) for target in self._targets().values()}
        by_type = {t.store: axis for t, axis in axes.items() if t.store is not None and t.output is None}
        return {**{t.output: a for t, a in axes.items()}, **{t.output or t.key: a for t, a in axes.items()}, **by_type}

    def _scores(self, batch: Batch, output: Any) -> Dict[str, Score]:
        targets = self._targets()
        if not targets:
            raise NotImplementedError(
                f"{type(self).__name__} has nothing to score. Define configure_targets, or write this step by hand."
            )
        stage = current_stage() or ("train" if self.training else "val")
        with running(self, batch):
            return {name: target.score(batch, output, stage, self.masker) for name, target in targets.items()}

    def _total_loss(self, scores: Mapping[str, Score]) -> Tensor:
        targets = self._placed_targets or {}
        terms = [(targets[name].weight, target_mean(score.total, score.divisor)) for name, score in scores.items()]
        return functools.reduce(torch.add, [mean if _is_one(weight) else weight * mean for weight, mean in terms])

    def _scored_step(self, batch: Batch, record: bool = True) -> Tensor:
        scores = self._scores(batch, self(batch) if self._placed_targets or self._targets() else None)
        if record:
            on_host(self._record, current_stage(), scores)
        return self._total_loss(scores)

    def _record(self, stage: str, scores: Mapping[str, Score]) -> None:
        run = self._run()
        if run is not None:
            run.scores.add(stage, run.dataloader_idx, scores)

    def _record_loss(self, loss: Tensor) -> None:
        run, batch = self._run(), current().batch  # type: ignore[union-attr]
        if run is not None:
            run.scores.add_loss(loss, real_samples(batch) if padding_of(batch) else getattr(batch, "num_graphs", 1))


def _update(metric: Any, entries: Labelled, on_step: bool) -> None:
    allow_for_empty_processes(metric)
    feed(metric, entries.compact(), on_step)


def _is_one(weight: float) -> bool:
    """A weight that changes is a symbol in a trace, which a comparison would tie to its present value."""
    return type(weight) in (int, float) and weight == 1


def _by_name(targets: object) -> Dict[str, Target]:
    named = {targets.key: targets} if isinstance(targets, Target) else {} if targets is None else targets
    if not isinstance(named, Mapping) or not all(isinstance(target, Target) for target in named.values()):
        raise TypeError(f"configure_targets returned {targets!r}. Return a padlight.Target, or a dict of them.")
    return dict(named)
