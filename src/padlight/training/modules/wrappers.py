"""What the mixin wraps around the methods of a user's module."""

import functools
from typing import Any, Callable, Dict

from torch_geometric.data import Batch, Data, HeteroData

from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import is_padded, real_rows
from padlight.checkpoints import TrainedSplit, add_to_entry
from padlight.masking.running import current_stage, in_stage
from padlight.tracing.effects import is_recording, on_host
from padlight.tracing.padded import on_real_rows
from padlight.training.modules.input_grads import differentiable, field_names, without_graph
from padlight.training.modules.loss_mixins import holds_masks
from padlight.training.modules.node_pairs import may_hold_node_pairs, with_node_pairs_noted
from padlight.training.modules.predictions import of_seeds_alone, with_rows_known
from padlight.training.run.batch_weights import run_weighted
from padlight.training.run.empty_step import is_all_padding, run_empty_step
from padlight.training.run.steps import STEP_NAMES


def step_on_real_rows(stage: str, step: Callable[..., Any], provided: bool = False) -> Callable[..., Any]:
    """Wrap a step so that it gets the real rows of its batch. A ``provided`` step is the mixin's own."""

    def on_batch(self: Any, batch: Batch, *args: object, **kwargs: object) -> Any:
        outer, fields = current_stage(), field_names(self.input_grads, type(self).__name__)
        with differentiable(batch, fields) as batch, on_real_rows(self, batch), in_stage(self, batch, stage, provided):
            result = step(self, batch, *args, **kwargs)
            if fields and stage != "train" and outer is None:
                result = without_graph(self, result)
            padding = padding_of(batch)
            if stage == "predict" and outer is None and (provided or (padding and padding.seed_axis)):
                result = of_seeds_alone(result, batch) if is_recording() else result
                return on_host(with_rows_known, result, self._output_levels(batch) if provided else {}, provided)
            if stage == "predict" and outer is None and may_hold_node_pairs(result):
                return on_host(with_node_pairs_noted, result)
            return result

    @functools.wraps(step)
    def masked_step(self: Any, batch: Batch, *args: object, **kwargs: object) -> Any:
        if padding_of(batch) is None and not isinstance(batch, (Data, HeteroData)) and holds_masks(batch):
            raise TypeError(
                f"{STEP_NAMES[stage]} got padded batches inside a {type(batch).__name__}. Keep them in tuples, lists "
                "or dicts, as the loaders made them."
            )
        batch = real_rows(batch)
        call = functools.partial(on_batch, self, batch, *args, **kwargs)
        if current_stage() is not None or is_recording():
            return call()
        if is_all_padding(batch):
            call = functools.partial(run_empty_step, self, lambda given: on_batch(self, given, *args, **kwargs), batch)
        return _train_eagerly(self, call, batch) if stage == "train" else call()

    masked_step.sees_real_rows = True  # type: ignore[attr-defined]
    return masked_step


def cutting_arguments(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``forward`` so that any padded batch among its arguments is cut to its real rows."""

    @functools.wraps(method)
    def call(self: Any, *args: object, **kwargs: object) -> Any:
        padded = [value for value in (*args, *kwargs.values()) if is_padded(value)]
        if not padded:
            return method(self, *args, **kwargs)
        cut = {id(batch): real_rows(batch) for batch in padded}
        with on_real_rows(self, cut[id(padded[0])]):
            return method(self, *(cut.get(id(v), v) for v in args), **{k: cut.get(id(v), v) for k, v in kwargs.items()})

    call.sees_real_rows = True  # type: ignore[attr-defined]
    return call


def followed_by(hook: Callable[..., Any], own: Callable[[Any, Dict[str, Any]], None]) -> Callable[..., Any]:
    """Wrap a checkpoint hook of the user's, which need not call ``super()``, so that ``own`` runs after it."""

    @functools.wraps(hook)
    def call(self: Any, checkpoint: Dict[str, Any]) -> None:
        hook(self, checkpoint)
        own(self, checkpoint)

    call.keeps_split = True  # type: ignore[attr-defined]
    return call


def save_split(module: Any, checkpoint: Dict[str, Any]) -> None:
    if module._trained_split is not None:
        add_to_entry(checkpoint, split=module._trained_split.state)


def load_split(module: Any, checkpoint: Dict[str, Any]) -> None:
    module._trained_split = TrainedSplit.of(checkpoint)


def provided_step(stage: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return functools.partial(step_on_real_rows, stage, provided=True)


def _train_eagerly(module: Any, step: Callable[[], Any], batch: Batch) -> Any:
    """A strategy that traces the step asks the run for the batch's weights itself."""
    run = module._run()
    if run is None or hasattr(module.trainer.strategy, "make_runtime"):
        return step()
    run.start_training_step()
    batch_weights = run.batch_weights([batch])
    if batch_weights is None:
        return step()
    # Undo Lightning's 1/accumulate_grad_batches and DDP's 1/world_size.
    return run_weighted(step, batch_weights.scaled(module.trainer.accumulate_grad_batches * module.trainer.world_size))
