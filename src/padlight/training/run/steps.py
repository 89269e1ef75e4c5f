"""A module's step as a function that can be traced."""

from contextlib import nullcontext
from typing import Any, Callable, ContextManager, List, Sequence

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from padlight.tracing.recording import StepSpec

STEP_NAMES = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}


def step_spec(
    module: LightningModule,
    name: str,
    indices: Sequence[int],
    precision: Callable[[], ContextManager[Any]] = nullcontext,
) -> StepSpec:
    """The module's method ``name``, run under the context that ``precision`` makes.

    ``indices`` are ``batch_idx`` and ``dataloader_idx``, as far as the method takes them.
    """

    def step(batch: Any, *batch_idx: Any) -> Any:
        with precision():
            return getattr(module, name)(batch, *batch_idx, *indices[1:])

    return StepSpec(module, step, dict(zip(["batch_idx"], indices)))


def training_indices(module: LightningModule, batch_idx: int) -> List[int]:
    """The ``indices`` that Lightning would pass to ``training_step``."""
    return [batch_idx] if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else []
