"""``strategy="static"``."""

from typing import Any, Callable, Dict, Hashable, List, Optional, Tuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from padlight.runtimes.base import Runtime
from padlight.runtimes.cuda import CudaGraphs, CudaRuntime
from padlight.tracing.trace import Step
from padlight.training.strategy import TracedStrategy

_UPDATE_METHODS = ("optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")


class StaticStrategy(TracedStrategy):
    """Traces each stage's step once and replays it: on CUDA as one graph, with the update where possible.

    Args:
        compile: Whether Inductor compiles the trace. Without a compiler the trace runs as it is, with a warning.
        device_iterations: Steps in each call to the device. Must be 1.
    """

    strategy_name = "static"

    def __init__(self, compile: bool = True, device_iterations: int = 1) -> None:
        super().__init__(device_iterations)
        if device_iterations != 1:
            raise NotImplementedError(f"device_iterations={device_iterations} is not supported. Leave it at 1.")
        self.compile = compile
        self._runtime: Optional[Runtime] = None
        self._gradients: List[Tuple[Tensor, Tensor]] = []
        self._update_is_plain = False

    @property
    def root_device(self) -> torch.device:
        return self.devices[0] if self.devices else super().root_device

    def make_runtime(self) -> Runtime:
        if self.root_device.type == "cuda":
            return CudaRuntime(self.compile, CudaGraphs(self.root_device))
        if self.root_device.type != "cpu":
            raise ValueError(f"strategy='static' runs on CPU or CUDA, not {self.root_device}. Pass accelerator='cpu'.")
        return Runtime(self.compile)

    def setup_environment(self) -> None:
        if len(self.devices) > 1 or self.num_nodes > 1:
            raise NotImplementedError(
                f"StaticStrategy runs on one device, but the Trainer has {len(self.devices)} on each of "
                f"{self.num_nodes} machines. Pass devices=1 and num_nodes=1."
            )
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._runtime = self.make_runtime()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._update_is_plain = not self._overridden(_UPDATE_METHODS)

    def run_step(self, key: Hashable, step: Step, batch: Any, training: bool, host_values: Dict[str, Any]) -> Any:
        assert self._runtime is not None
        # The graph keeps autocast's casts, but tensors that it creates still follow the default dtype.
        with self.precision_plugin.tensor_init_context():
            result, self._gradients = self._runtime.run(key, self._module, step, batch, training, host_values)
        return result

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
