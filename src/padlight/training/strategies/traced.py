"""What the static and IPU strategies share: steps go through a runtime, and the rest stays Lightning's."""

from operator import attrgetter
from typing import Any, Callable, ContextManager, Generic, Hashable, List, Optional, Sequence, TypeVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, ModelPruning
from lightning.pytorch.strategies import Strategy
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.loading.micro_batches import MicroBatches
from padlight.runtimes.base import Runtime
from padlight.tracing.recording import StepSpec
from padlight.tracing.trace import GRADIENT_HOOK
from padlight.training.lightning_private import detects_anomalies
from padlight.training.packages import is_instance, overrides
from padlight.training.run.refusals import has_sparse_gradients
from padlight.training.run.run import Run
from padlight.training.run.steps import step_spec
from padlight.training.run.transfer_hooks import transfer_hooks
from padlight.utils.arguments import positive_int

OwnRuntime = TypeVar("OwnRuntime", bound=Runtime)

_UPDATE_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
UPDATE_METHODS = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
_hooks_of_callback = attrgetter(*_UPDATE_HOOKS)
_hooks_of_module = attrgetter(*_UPDATE_HOOKS, *UPDATE_METHODS, "backward", "on_before_batch_transfer")


class TracedStrategy(Strategy, Generic[OwnRuntime]):
    """Hands each step of the module to a ``Runtime``, which lives from ``setup`` to ``teardown``."""

    def __init__(self, device_iterations: int) -> None:
        super().__init__()
        self.device_iterations = positive_int("device_iterations", device_iterations)
        self.runtime_in_use: Optional[OwnRuntime] = None
        self._stepping: Optional[Optimizer] = None  # The optimizer whose closure is running.
        self._is_accumulating = False  # Whether the running step is made without `optimizer_step`.
        self._hooks: List[object] = []  # As they were when they were last looked into.

    def make_runtime(self) -> OwnRuntime:
        raise NotImplementedError

    def _train(self, spec: StepSpec, batch: Batch) -> Any:
        """Return what Lightning is to get from ``training_step``. ``batch`` may hold several micro-batches."""
        raise NotImplementedError

    def _evaluate(self, key: Hashable, spec: StepSpec, batch: Batch) -> Any:
        """Return the result of the step that ``key`` names."""
        raise NotImplementedError

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._inspect_training()
        self.runtime_in_use = self.make_runtime()
        # A traced graph keeps autocast's casts, but tensors that it creates still follow the default dtype.
        self._runtime.default_dtype = self.precision_plugin.tensor_init_context

    def teardown(self) -> None:
        runtime, self.runtime_in_use, self._hooks = self.runtime_in_use, None, []
        if runtime is not None:
            runtime.release()
        super().teardown()

    def _follow_hooks(self) -> None:
        """Inspect the training anew if a hook or a callback has come or gone since the last update."""
        callbacks = self._module.trainer.callbacks  # type: ignore[attr-defined]
        hooks = [_hooks_of_module(self._module), *map(_hooks_of_callback, callbacks)]
        if [*hooks, compat.hooks_registered()] != self._hooks:
            self._inspect_training()
            self._hooks = [*hooks, compat.hooks_registered()]

    def training_step(self, *args: Any) -> Any:
        return self._replay("training_step", self.precision_plugin.train_step_context, *args)

    def validation_step(self, *args: Any) -> Any:
        return self._replay("validation_step", self.precision_plugin.val_step_context, *args)

    def test_step(self, *args: Any) -> Any:
        return self._replay("test_step", self.precision_plugin.test_step_context, *args)

    def predict_step(self, *args: Any) -> Any:
        return self._replay("predict_step", self.precision_plugin.predict_step_context, *args)

    @property
    def _runtime(self) -> OwnRuntime:
        assert self.runtime_in_use is not None
        return self.runtime_in_use

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _overridden(self, methods: Sequence[str]) -> List[str]:
        """Which of the hooks around an update, and of the module's ``methods``, have code of the user's."""
        module: Any = self._module
        owners = [(module, (*_UPDATE_HOOKS, *methods)), *((each, _UPDATE_HOOKS) for each in module.trainer.callbacks)]
        return [f"{type(owner).__name__}.{name}" for owner, names in owners for name in names if overrides(owner, name)]

    def _optimizer_of_call(self, batch: Batch, per_call: int) -> Optimizer:
        """For a training step that makes its own updates, from ``per_call`` micro-batches."""
        if self._stepping is None:
            raise NotImplementedError(
                "optimizer_step ran its closure outside optimizer.step, but on an IPU or with device_iterations each "
                "training step makes its update. Call optimizer.step(closure=optimizer_closure) every time."
            )
        if per_call > 1 and not isinstance(batch, MicroBatches):
            raise NotImplementedError(
                "Replicas, accumulation and device_iterations need one training loader, but there are several."
            )
        return self._stepping

    def _refuse_hooks_on_whole_calls(self, updates: int) -> None:
        if updates > 1 and overrides(self._module, "optimizer_step"):
            raise NotImplementedError(
                f"optimizer_step would run once for the {updates} updates of a call. Set learning rates with a "
                "scheduler, or leave device_iterations at 1."
            )
        if "on_before_batch_transfer" in transfer_hooks(self._module):
            raise NotImplementedError(
                "on_before_batch_transfer would get all micro-batches of a call at once. Move its code to "
                "on_after_batch_transfer, which gets each one."
            )

    def _replay(self, name: str, precision: Callable[[], ContextManager[None]], batch: Batch, *indices: int) -> Any:
        """``indices`` are ``batch_idx`` and ``dataloader_idx``, as far as the step takes them."""
        spec, run = step_spec(self._module, name, indices, precision), Run.of(self._module.trainer)
        if name != "training_step":
            return self._evaluate((name, *indices[1:]), spec, batch)
        if self._is_accumulating:
            self._follow_hooks()
        if run is not None:
            run.start_training_step()
        return self._train(spec, batch)

    def _inspect_training(self) -> None:
        """Refuse what a traced training step would ignore."""
        module, trainer = self._module, self._module.trainer
        features = {
            "manual optimisation": not module.automatic_optimization,
            "an overridden backward()": overrides(module, "backward"),
            "an embedding with sparse=True": has_sparse_gradients(module),
            "detect_anomaly=True": detects_anomalies(trainer),
            **{type(each).__name__: is_instance(each, BatchSizeFinder, ModelPruning) for each in trainer.callbacks},  # type: ignore[attr-defined]
        }
        weights = [weight for weight in module.parameters() if weight.requires_grad and not is_lazy(weight)]
        if any(compat.has_gradient_hook(weight) or compat.has_accumulator_hook(weight) for weight in weights):
            raise NotImplementedError(GRADIENT_HOOK)
        for feature, used in features.items():
            if used:
                raise NotImplementedError(
                    f"{type(self).__name__} traces each step with its backward pass, and so does not support "
                    f"{feature}. Drop that, or leave the strategy unset to run eagerly on a CPU or GPU."
                )
