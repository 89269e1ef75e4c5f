"""The strategy that ``accelerator="ipu"`` selects."""

import math
import warnings
from collections import deque
from typing import Any, Callable, Deque, Dict, Hashable, List, Mapping, Optional, Tuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from padlight.batching.loading.micro_batches import (
    CallLoader,
    CallShape,
    CombinedLoader,
    LookAheadLoader,
    MicroBatches,
    real_samples,
)
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.base import Update
from padlight.runtimes.ipu import sdk
from padlight.runtimes.ipu.base import IPURuntime
from padlight.runtimes.ipu.emulator import Emulator
from padlight.runtimes.ipu.executors import PopTorchRuntime
from padlight.runtimes.ipu.narrowing import batch_to_half
from padlight.runtimes.ipu.optimizers import IPUUpdate, load_state, saved_state
from padlight.runtimes.ipu.settings import IPUSettings, agree
from padlight.sampling.loader import TrainingLoader
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.source_locations import definition_of
from padlight.tracing.weighting.divisors import DivisorProbe, weights_of_update
from padlight.training.accelerator import IPUAccelerator
from padlight.training.modules.mixin import MaskedStepMixin
from padlight.training.packages import is_instance
from padlight.training.strategies.traced import TracedStrategy
from padlight.utils.patching import replaced

_RUNTIMES = ("auto", "emulator", "poptorch")
_PRECISIONS = {"32-true": torch.float32, "16-true": torch.float16, "64-true": torch.float64}
_HALF_LOSS_SCALING = 128.0
_FIXED_ACCUMULATION = (
    "accumulate_grad_batches is changed during the fit, but an IPU accumulates by a fixed number. Give that to the "
    "Trainer, and drop the callback that changes it."
)


class IPUStrategy(TracedStrategy[IPURuntime], SingleDeviceStrategy):
    """Runs each step through PopTorch, or on the emulator.

    The Trainer's ``devices`` are replicas, and its ``accumulate_grad_batches`` are accumulated on the device.

    Args:
        runtime: ``"poptorch"``, or ``"emulator"``, which follows the IPU's execution model on the CPU. ``"auto"``
            picks the emulator, with a warning, only where PopTorch is not installed.
        device_iterations: Updates in each call to the device. Lightning counts a call as one step.
        training_options: A ``poptorch.Options`` to start from for training. It is not changed.
        inference_options: The same for validation, testing and prediction.
        loss_scaling: The loss is multiplied by this, and the gradients divided. 128 for ``"16-true"`` by default.
        cache_dir: Where PopTorch keeps compiled executables.
        report_dir: Where PopTorch writes PopVision reports, in a folder for each executable.
        pipeline: The names of the submodules at which the second and each later IPU take over, in order.
        ipu_model: Whether PopTorch runs on Poplar's simulator, the IPU Model, instead of on hardware.

    Examples:
        >>> import lightning as L, padlight
        >>> strategy = padlight.IPUStrategy(runtime="emulator", device_iterations=4)
        >>> L.Trainer(accelerator="ipu", strategy=strategy, logger=False).strategy.runtime
        'emulator'
    """

    strategy_name = "ipu"

    def __init__(
        self,
        runtime: str = "auto",
        device_iterations: int = 1,
        *,
        training_options: Any = None,
        inference_options: Any = None,
        loss_scaling: Optional[float] = None,
        cache_dir: Optional[str] = None,
        report_dir: Optional[str] = None,
        pipeline: Optional[List[str]] = None,
        ipu_model: bool = False,
    ) -> None:
        super().__init__(device_iterations)
        if runtime not in _RUNTIMES:
            raise ValueError(f"IPUStrategy got runtime={runtime!r}. The runtimes are {_RUNTIMES}.")
        if loss_scaling is not None and not (isinstance(loss_scaling, (int, float)) and 0 < loss_scaling < math.inf):
            raise ValueError(f"IPUStrategy got loss_scaling={loss_scaling!r}. Pass a positive number, such as 128.")
        if isinstance(pipeline, (str, Mapping)) or not all(isinstance(name, str) for name in pipeline or ()):
            raise TypeError(f"IPUStrategy got pipeline={pipeline!r}. Pass a list of names, such as ['gnn.convs.2'].")
        if ipu_model and runtime == "emulator":
            raise ValueError("ipu_model=True is Poplar's simulator, which needs PopTorch. Drop runtime='emulator'.")
        self.runtime = runtime
        self.ipu_model = ipu_model
        self.training_options = training_options
        self.inference_options = inference_options
        self.loss_scaling = loss_scaling
        self.pipeline = list(pipeline or ())
        self.cache_dir = cache_dir
        self.report_dir = report_dir
        self.num_nodes = 1  # Lightning fills this in.
        self.devices: List[Any] = []
        self._probe: Optional[DivisorProbe] = None
        self._accumulation: Optional[int] = None  # The Trainer's, while it is taken over.
        self._waiting: Deque[Any] = deque()
        self._unsurveyed: List[Tuple[object, float, bool]] = []

    @property
    def parallel_devices(self) -> List[Any]:
        # Lightning hands over its `devices` only to a strategy that reports none.
        return []

    @parallel_devices.setter
    def parallel_devices(self, devices: List[Any]) -> None:
        self.devices = list(devices)

    def setup_environment(self) -> None:
        if not isinstance(self.accelerator, IPUAccelerator):
            raise ValueError(f"IPUStrategy cannot use {type(self.accelerator).__name__}. Pass accelerator='ipu'.")
        if self.num_nodes > 1:
            raise NotImplementedError(
                f"IPUStrategy runs on one host, not {self.num_nodes}. Pass num_nodes=1, and use devices for replicas."
            )
        if self.precision_plugin.precision not in _PRECISIONS:
            raise NotImplementedError(
                f"An IPU has no autocast and no bfloat16, so no precision={self.precision_plugin.precision!r}. Use "
                "'32-true' or '16-true'."
            )
        # One call holds all micro-batches of an update. Lightning must not divide the loss, or count calls, again.
        trainer = self._module.trainer
        if self._accumulation is None:
            self._accumulation, trainer.accumulate_grad_batches = trainer.accumulate_grad_batches, 1
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._survey()

    def _survey(self) -> None:
        """A loader comes before the runtime if ``configure_optimizers`` asks for the length of the run."""
        while self._unsurveyed and self.runtime_in_use is not None:
            self._runtime.find_sizes(*self._unsurveyed.pop())

    def on_train_start(self) -> None:
        super().on_train_start()
        # Without gradients, the step that Lightning makes on the host changes nothing.
        self._module.zero_grad(set_to_none=True)

    def process_dataloader(self, dataloader: Any) -> Any:
        if isinstance(dataloader, CombinedLoader):
            raise ValueError(
                "This loader combines micro-batches for PopTorch, which IPUStrategy does itself. Drop its options, and "
                "pass them as IPUStrategy(training_options=...)."
            )
        training = self._module.trainer.training
        call_shape = self._settings().call_shape(training)
        self._unsurveyed.append(
            (dataloader, _most_steps(self._module.trainer, training) * call_shape.per_call, training)
        )
        self._survey()
        if call_shape.per_call == 1:
            return dataloader
        if isinstance(dataloader, TrainingLoader) and training:
            dataloader.fill_last_call(call_shape)
        return (
            CallLoader(dataloader, call_shape) if training else LookAheadLoader(dataloader, call_shape, self._waiting)
        )

    def batch_to_device(self, batch: Any, device: Optional[torch.device] = None, dataloader_idx: int = 0) -> Any:
        if isinstance(batch, MicroBatches):
            return MicroBatches(self.batch_to_device(member, device, dataloader_idx) for member in batch)
        return self._cast(super().batch_to_device(batch, device, dataloader_idx))

    def _evaluate(self, key: Hashable, spec: StepSpec, batch: Any) -> Any:
        if self._waiting:
            self._waiting.popleft()
        # Lazy, as only a step that starts a call reads it.
        cut = map(real_rows, self._waiting) if isinstance(self._module, MaskedStepMixin) else self._waiting
        return self._runtime.evaluate(key, spec, batch, map(self._cast, cut))

    def _train(self, spec: StepSpec, batch: Any) -> Any:
        if self._module.trainer.accumulate_grad_batches != 1:
            raise NotImplementedError(_FIXED_ACCUMULATION)
        call_shape = self._runtime.settings.training
        self._runtime.take_over_update(self._update(self._optimizer_of_call(batch, call_shape.per_call)))
        spec.returns_parts = isinstance(self._module, MaskedStepMixin) and self._module._provides_training_step()
        batches = batch if call_shape.per_call > 1 else [batch]
        batch_weights = self._batch_weights(spec, batches, call_shape)
        results = [output.result for output in self._runtime.train("training_step", spec, batches, batch_weights)]
        if call_shape.per_call == 1:
            return results[0]
        losses: List[Any] = [(float(each.loss_share), loss_of(result)) for each, result in zip(batch_weights, results)]
        loss = sum(share * loss for share, loss in losses if share) / call_shape.iterations
        return {"loss": loss, "micro_batches": results}

    def _batch_weights(self, spec: StepSpec, batches: List[Any], call_shape: CallShape) -> List[BatchWeights]:
        """A call holds all micro-batches of its updates, so nothing has to be read ahead."""
        if call_shape.per_update == 1:
            return [BatchWeights.of()] * len(batches)
        updates = [slice(members.start, members.stop) for members in call_shape.updates(len(batches))]
        if padding_of(batches[0]) is None:  # On another loader, Lightning gives each batch the same share.
            counts = [len(batches[members]) for members in updates]
            is_lightnings = call_shape.replicas == 1 and set(counts[:-1]) <= {call_shape.accumulation}
            return [
                BatchWeights.of(1 / (call_shape.accumulation if is_lightnings else n)) for n in counts for _ in range(n)
            ]
        self._probe = self._probe or DivisorProbe(spec)
        self._probe.spec.arguments.update(spec.arguments)
        with self._runtime.default_dtype():
            measured = list(map(self._probe.measure, batches))
        samples = list(map(real_samples, batches))
        return [each for members in updates for each in weights_of_update(measured[members], samples[members])]

    def backward(self, closure_loss: Tensor, optimizer: Optional[Optimizer], *args: Any, **kwargs: Any) -> Tensor:
        """The call has made the backward pass and the update."""
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        self._follow_hooks()
        with replaced(self, "_stepping", optimizer):
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def optimizer_state(self, optimizer: Optimizer) -> Dict[str, Any]:
        if self.runtime_in_use is not None:
            self._runtime.fetch_optimizer_state()
        return {**super().optimizer_state(optimizer), **saved_state(optimizer)}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            load_state(optimizer, state)

    def teardown(self) -> None:
        self._probe = None
        self._waiting.clear()
        self._unsurveyed.clear()
        if self._accumulation is not None:
            self._module.trainer.accumulate_grad_batches, self._accumulation = self._accumulation, None
        super().teardown()

    def _settings(self) -> IPUSettings:
        dtype = _PRECISIONS[self.precision_plugin.precision]
        wanted = CallShape(self.device_iterations, self._accumulation or 1, len(self.devices) or 1)
        inference = agree(wanted._replace(accumulation=1), self.inference_options, "inference_options")
        if inference.accumulation > 1:
            raise ValueError("inference_options sets gradientAccumulation, which PopTorch refuses. Leave it at 1.")
        return IPUSettings(
            training=agree(wanted, self.training_options, "training_options"),
            # A pipeline needs a micro-batch for each of its stages.
            inference=inference._replace(iterations=max(inference.iterations, len(self.pipeline) + 1)),
            dtype=dtype,
            loss_scaling=self.loss_scaling or (_HALF_LOSS_SCALING if dtype == torch.float16 else None),
            pipeline=self.pipeline,
            training_options=self.training_options,
            inference_options=self.inference_options,
            cache_dir=self.cache_dir,
            report_dir=self.report_dir,
            ipu_model=self.ipu_model,
        )

    def make_runtime(self) -> IPURuntime:
        trainer, settings = self._module.trainer, self._settings()
        training = trainer.state.fn == "fit"
        for mode in sorted({training, False}, reverse=True):
            settings.check(self._module, mode)
        for metric in self._module.modules():
            if isinstance(metric, Metric) and settings.dtype == torch.float16:
                metric.set_dtype(torch.float32)  # Half precision cannot count past 2,048.
        if self.runtime == "poptorch" or self.ipu_model or (self.runtime == "auto" and sdk.is_installed()):
            return PopTorchRuntime(self._module, settings, training)
        if self.runtime == "auto":
            warnings.warn(
                "PopTorch is not installed, so accelerator='ipu' runs on padlight's emulator: on the CPU, not on an "
                "IPU. Pass strategy=padlight.IPUStrategy(runtime='emulator') to choose that without this warning.",
                stacklevel=2,
            )
        if self.cache_dir or self.report_dir:
            warnings.warn("The emulator compiles nothing, so it leaves cache_dir and report_dir empty.", stacklevel=2)
        return Emulator(self._module, settings)

    def _cast(self, batch: Any) -> Any:
        """Lightning leaves a PyG batch in float32."""
        return batch_to_half(batch) if self.precision_plugin.precision == "16-true" else batch

    def _update(self, optimizer: Optimizer) -> Update:
        trainer = self._module.trainer
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            raise NotImplementedError("An IPU clips by norm only. Pass gradient_clip_algorithm='norm'.")
        return Update(optimizer, trainer.gradient_clip_val or None, definition_of(self._module.configure_optimizers))

    def _inspect_training(self) -> None:
        super()._inspect_training()
        trainer, settings = self._module.trainer, self._settings()
        for optimizer in self.optimizers:
            IPUUpdate(*self._update(optimizer)[:3])
        for hook in self._overridden(["configure_gradient_clipping", "optimizer_zero_grad"]):
            raise NotImplementedError(
                f"{hook} would run after the update and see no gradients, as one call to an IPU makes the whole step. "
                "Use on_train_batch_start or on_train_batch_end, and Trainer(gradient_clip_val=...) for clipping."
            )
        has_batch_norm = StochasticWeightAveraging.pl_module_contains_batch_norm(self._module)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if is_instance(callback, GradientAccumulationScheduler):
                raise NotImplementedError(_FIXED_ACCUMULATION)
            if is_instance(callback, StochasticWeightAveraging) and has_batch_norm:
                raise NotImplementedError(
                    "StochasticWeightAveraging renews BatchNorm's statistics in steps without an update, which an IPU "
                    "cannot make. Use Lightning's WeightAveraging, or another normalisation."
                )
        if settings.training.per_call > 1:
            self._refuse_hooks_on_whole_calls(settings.training.iterations)


def _most_steps(trainer: Trainer, training: bool) -> float:
    """In a pass of the running stage, as far as the Trainer's limits are counts."""
    assert trainer.state.stage is not None
    limit = getattr(trainer, f"limit_{trainer.state.stage.dataloader_prefix}_batches")
    limits = [limit, trainer.max_steps if training else -1]
    return min((each for each in limits if isinstance(each, int) and each >= 0), default=math.inf)
