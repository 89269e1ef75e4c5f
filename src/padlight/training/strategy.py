"""What the static and IPU strategies share: steps go through a runtime, and the rest stays Lightning's."""

from contextlib import contextmanager
from typing import Any, Callable, Iterator, List, Optional, Tuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from padlight import compat
from padlight.batching.budget import positive_int
from padlight.masking.isolation import replaced
from padlight.runtimes.base import Runtime
from padlight.tracing.guards import note_read
from padlight.tracing.trees import HostValue, TraceError, is_constant
from padlight.training.lightning_private import detects_anomalies
from padlight.training.supervisor import refuse_accumulation

_UPDATE_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_UPDATE_METHODS = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")


class TracedStrategy(SingleDeviceStrategy):
    def __init__(self, device_iterations: int) -> None:
        super().__init__()
        if positive_int("device_iterations", device_iterations) != 1:
            raise NotImplementedError(f"device_iterations={device_iterations} is not supported. Leave it at 1.")
        self.device_iterations = device_iterations
        self.num_nodes = 1  # Lightning fills this in.
        self.devices: List[Any] = []
        self._runtime: Optional[Runtime] = None
        self._gradients: List[Tuple[Tensor, Tensor]] = []
        self._update_is_plain = False

    def make_runtime(self) -> Runtime:
        raise NotImplementedError

    @property
    def parallel_devices(self) -> List[Any]:
        # Lightning hands over its `devices` only to a strategy that reports none.
        return []

    @parallel_devices.setter
    def parallel_devices(self, devices: List[Any]) -> None:
        self.devices = list(devices)

    def setup_environment(self) -> None:
        if len(self.devices) > 1 or self.num_nodes > 1:
            raise NotImplementedError(
                f"{type(self).__name__} runs on one device, but the Trainer has {len(self.devices)} on each of "
                f"{self.num_nodes} machines. Pass devices=1 and num_nodes=1."
            )
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._refuse_what_a_trace_would_ignore(trainer)
        super().setup(trainer)
        self._runtime = self.make_runtime()

    def on_train_start(self) -> None:
        module = self._module
        trainer: Any = module.trainer
        if any(map(compat.has_gradient_hooks, module.parameters())):
            raise NotImplementedError(
                "A parameter has a gradient hook, which a traced backward pass would skip. Change the gradients in "
                "on_after_backward instead."
            )
        self._update_is_plain = not (
            any(is_overridden(name, module, LightningModule) for name in _UPDATE_HOOKS + _UPDATE_METHODS)
            or any(is_overridden(name, callback, Callback) for name in _UPDATE_HOOKS for callback in trainer.callbacks)
        )

    def training_step(self, *args: Any) -> Any:
        refuse_accumulation(self._module.trainer)
        return self._replay("training_step", self.precision_plugin.train_step_context, *args)

    def validation_step(self, *args: Any) -> Any:
        return self._replay("validation_step", self.precision_plugin.val_step_context, *args)

    def test_step(self, *args: Any) -> Any:
        return self._replay("test_step", self.precision_plugin.test_step_context, *args)

    def predict_step(self, *args: Any) -> Any:
        return self._replay("predict_step", self.precision_plugin.predict_step_context, *args)

    def backward(self, closure_loss: Tensor, optimizer: Optional[Optimizer], *args: Any, **kwargs: Any) -> Tensor:
        """The replay has computed the gradients already. They are handed over here, between the usual hooks."""
        self.precision_plugin.pre_backward(closure_loss, self._module)
        for parameter, gradient in self._gradients:
            kept = parameter.grad
            parameter.grad = gradient if kept is None else kept + gradient
        self._gradients = []
        return self.precision_plugin.post_backward(closure_loss, self._module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self._runtime is not None
        is_plain = self._update_is_plain and not self._module.trainer.gradient_clip_val
        if self._runtime.take_over_update(optimizer if is_plain else None):
            return closure()
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def teardown(self) -> None:
        if self._runtime is not None:
            self._runtime.release()
        self._runtime, self._gradients = None, []
        super().teardown()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _replay(self, name: str, precision: Callable[[], Any], batch: Any, *indices: int) -> Any:
        """``indices`` are ``batch_idx`` and ``dataloader_idx``, as far as the step takes them."""
        assert self._runtime is not None

        def step(batch: Any) -> Any:
            batch_idx = [HostValue("batch_idx")] if indices else []
            with precision(), _watching_trainer():
                return getattr(self._module, name)(batch, *batch_idx, *indices[1:])

        host_values = dict(zip(["batch_idx"], indices))
        # The graph keeps autocast's casts, but tensors that it creates still follow the default dtype.
        with self.precision_plugin.tensor_init_context():
            result, self._gradients = self._runtime.run(
                (name, *indices[1:]), self._module, step, batch, name == "training_step", host_values
            )
        return result

    def _refuse_what_a_trace_would_ignore(self, trainer: Trainer) -> None:
        refuse_accumulation(trainer)
        module = self._module
        features = {
            "manual optimisation": not module.automatic_optimization,
            "an overridden backward()": is_overridden("backward", module, LightningModule),
            "precision='16-mixed', which scales the loss ('bf16-mixed' does not)": (
                getattr(self.precision_plugin, "scaler", None) is not None
            ),
            "detect_anomaly=True": detects_anomalies(trainer),
        }
        for feature, used in features.items():
            if used:
                raise NotImplementedError(
                    f"{type(self).__name__} traces the backward pass, and so does not support {feature}. Drop that, "
                    "or leave the strategy unset to run eagerly on a CPU or GPU."
                )


@contextmanager
def _watching_trainer() -> Iterator[None]:
    """Guard the plain values that a step reads from the Trainer, and refuse the rest, which moves on unseen."""
    inside = False

    def spy(trainer: Trainer, name: str) -> Any:
        nonlocal inside
        if inside or name.startswith("__"):
            return object.__getattribute__(trainer, name)
        inside = True
        try:
            value = object.__getattribute__(trainer, name)
        finally:
            inside = False
        is_plain = is_constant(value) or isinstance(value, str) or name in ("datamodule", "state")
        if name == "global_step" or not is_plain:
            raise TraceError(
                f"The step reads trainer.{name}, perhaps through the module, but Python runs only once in a traced "
                "step. Read it in a hook such as on_train_batch_start, and log it there or write it into a buffer."
            )
        note_read(trainer, name)
        return value

    with replaced(Trainer, "__getattribute__", spy):
        yield
