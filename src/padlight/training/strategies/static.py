"""``strategy="static"``."""

import functools
import math
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Hashable, Iterator, List, Literal, Optional, Tuple, Union

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.loading.micro_batches import CallShape, MicroBatches, ShortEndLoader
from padlight.batching.padding.metadata import known_padding
from padlight.batching.padding.real_rows import has_real_rows
from padlight.batching.padding.steps import step_of
from padlight.batching.schema.nesting import flat_fields
from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.base import Update
from padlight.runtimes.cuda import CudaGraphs, CudaRuntime
from padlight.runtimes.fused_update import fusing
from padlight.runtimes.packing import stacked
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.trace import materialize
from padlight.training.datamodules.fill import shows_progress
from padlight.training.lightning_private import running_loaders, skips_backward, take_loss_as_it_is
from padlight.training.run.distributed import sum_over_processes, take_from_first_process
from padlight.training.run.empty_step import is_all_padding, weights_behind
from padlight.training.run.run import Run
from padlight.training.run.transfer_hooks import transfer_hooks
from padlight.training.strategies.parallel import OneOrMoreProcesses
from padlight.training.strategies.traced import UPDATE_METHODS, TracedStrategy
from padlight.utils.patching import replaced

_STEPS_TO_REPAY = 1000  # Compiling takes tens of seconds, and saves milliseconds in a step.


class StaticStrategy(TracedStrategy[ReplayRuntime], OneOrMoreProcesses):
    """Traces each stage's step once and replays it: on CUDA as one graph, with the update where possible.

    With several devices or machines, each process replays its own step, and their gradients are added up.

    Args:
        compile: Whether Inductor compiles the trace. ``"auto"`` leaves out a validation, test or prediction of fewer
            than 1,000 steps in all. Without a compiler the trace runs as it is, with a warning.
        device_iterations: Updates in each call to the device, each from one batch. Lightning counts a call as one step.

    Examples:
        >>> import lightning as L, padlight
        >>> trainer = L.Trainer(accelerator="cpu", strategy=padlight.StaticStrategy(device_iterations=4), logger=False)
        >>> trainer.strategy.strategy_name
        'static'
    """

    strategy_name = "static"

    def __init__(self, compile: Union[bool, Literal["auto"]] = "auto", device_iterations: int = 1) -> None:
        super().__init__(device_iterations)
        if compile not in (True, False, "auto"):
            raise ValueError(f"StaticStrategy got compile={compile!r}. Pass True, False or 'auto'.")
        self.compile = compile
        self._gradients: List[Tuple[Tensor, Tensor]] = []
        self._update_is_plain = self._update_is_captured = self._transfer_is_plain = False
        self._weights_agree = False

    def make_runtime(self) -> ReplayRuntime:
        if self.root_device.type == "cuda":
            return CudaRuntime(bool(self.compile), CudaGraphs(self.root_device))
        if self.root_device.type != "cpu":
            raise ValueError(f"strategy='static' runs on CPU or CUDA, not {self.root_device}. Pass accelerator='cpu'.")
        return ReplayRuntime(bool(self.compile))

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._weights_agree = not self.is_distributed
        self._runtime.shows_progress = shows_progress(trainer)
        self._transfer_is_plain = not transfer_hooks(self._module)

    def _inspect_training(self) -> None:
        super()._inspect_training()
        self._update_is_plain = not self._overridden(UPDATE_METHODS)
        if self.device_iterations > 1:
            self._refuse_what_a_call_would_ignore()

    def process_dataloader(self, dataloader: Any) -> Any:
        is_grouped = self._module.trainer.training and self.device_iterations > 1
        return ShortEndLoader(dataloader, CallShape(self.device_iterations)) if is_grouped else dataloader

    def batch_to_device(self, batch: Batch, device: Optional[torch.device] = None, dataloader_idx: int = 0) -> Any:
        if isinstance(batch, MicroBatches):
            return MicroBatches(self.batch_to_device(member, device, dataloader_idx) for member in batch)
        if not has_real_rows(batch):
            return super().batch_to_device(batch, device, dataloader_idx)
        step, padding, is_plain = step_of(batch), known_padding(batch), device is None and self._transfer_is_plain
        if step is not None and is_plain:
            step.on_gathering = self._transfer
            return batch
        unchanged = [key for key, value in flat_fields(batch).items() if padding.is_unchanged(key, value)]
        moved = self._transfer(batch) if is_plain else super().batch_to_device(batch, device, dataloader_idx)
        if has_real_rows(moved):
            padding.note_versions(moved, unchanged)
        return moved

    def _transfer(self, batch: Batch) -> Batch:
        """A hook may have kept the batch until after ``teardown``."""
        return batch.to(self.root_device) if self.runtime_in_use is None else self._runtime.transfer(batch)

    def _evaluate(self, key: Hashable, spec: StepSpec, batch: Batch) -> Any:
        self._share_initial_weights(spec, batch)
        if self.compile == "auto" and key not in self._runtime.stages and self._steps_ahead() < _STEPS_TO_REPAY:
            self._runtime.uncompiled.add(key)
        if not is_all_padding(batch):
            return self._runtime.evaluate(key, spec, batch)
        with self._runtime.default_dtype():
            return spec.eagerly(batch)

    def _steps_ahead(self) -> float:
        """About how many steps the running evaluation will make, over all its passes."""
        trainer = self._module.trainer
        loaders = running_loaders(trainer)
        steps = sum(math.inf if sized_len(loader) is None else len(loader) for loader in loaders)
        if trainer.state.fn != "fit":
            return steps
        epochs = trainer.max_epochs if trainer.max_epochs not in (None, -1) else math.inf
        return steps * (epochs - trainer.current_epoch) / (trainer.check_val_every_n_epoch or 1)  # type: ignore[operator]

    def _train(self, spec: StepSpec, batch: Batch) -> Any:
        if self.device_iterations == 1:
            return self._train_on(spec, batch)
        self._refuse_spanning_updates()
        optimizer = self._optimizer_of_call(batch, self.device_iterations)
        results: List[Any] = []

        def closure(number: int) -> Optional[Tensor]:
            results[number:] = [self._train_on(spec, batch[number])]
            optimizer.zero_grad()
            self._hand_over_gradients()
            return loss_of(results[number])

        if self._update_is_captured:
            outputs = self._runtime.train("training_step", spec, batch, [None] * len(batch))
            results, self._gradients = [output.result for output in outputs], outputs[-1].gradients
        for number in range(len(results), len(batch)):
            with self._fusing(optimizer, functools.partial(closure, number)) as own:
                self.precision_plugin.optimizer_step(optimizer, self._module, own)
        losses = [loss for loss in map(loss_of, results) if loss is not None]
        return {"loss": stacked(losses).mean(), "micro_batches": results} if losses else None

    def _train_on(self, spec: StepSpec, batch: Batch) -> Any:
        """Return the step's result on one batch, and keep its gradients for ``backward``."""
        self._share_initial_weights(spec, batch)
        batch_weights = self._batch_weights(batch)
        has_share = not is_all_padding(batch) and (batch_weights is None or batch_weights.loss_share > 0)
        if batch_weights is not None:
            self._runtime.take_over_update(None)
            batch_weights = batch_weights.to(self.root_device, non_blocking=True)
            scaler = getattr(self.precision_plugin, "scaler", None)
            if scaler is not None:
                batch_weights = batch_weights.scaled(scaler.scale(torch.ones_like(batch_weights.loss_share)))
        if is_all_padding(batch):
            with self._runtime.default_dtype():
                result = spec.eagerly(batch)
            gradients = [(weight, weight) for weight in weights_behind(loss_of(result))]
        else:
            ((result, gradients),) = self._runtime.train("training_step", spec, [batch], [batch_weights])
        # A mean over no rows may be NaN, which a share of zero would not remove.
        self._gradients = gradients if has_share else [(weight, torch.zeros_like(weight)) for weight, _ in gradients]
        return result

    def _share_initial_weights(self, spec: StepSpec, batch: Batch) -> None:
        """Not in ``setup``, where lazy layers have no weights yet."""
        if not self._weights_agree:
            materialize(spec, batch)
            take_from_first_process([*self._module.parameters(), *self._module.buffers()])
            self._weights_agree = True

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with replaced(self, "_is_accumulating", True):
            yield

    def backward(self, closure_loss: Tensor, optimizer: Optional[Optimizer], *args: Any, **kwargs: Any) -> Tensor:
        """The replay has computed the gradients already. They are handed over here, between the usual hooks."""
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self._module)
        self._hand_over_gradients()
        if self.is_distributed and not self._is_accumulating:
            sum_over_processes(weight.grad for weight in self._module.parameters() if weight.grad is not None)
            take_from_first_process(self._module.buffers())  # As DDP does.
        return self.precision_plugin.post_backward(closure_loss, self._module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        self._follow_hooks()
        trainer = self._module.trainer
        is_altered = trainer.gradient_clip_val or self._scales_loss() or skips_backward(trainer)
        is_plain = self._update_is_plain and not is_altered
        self._update_is_captured = self._runtime.take_over_update(Update(optimizer) if is_plain else None)
        take_loss_as_it_is(trainer, self._update_is_captured)
        if self.device_iterations > 1:
            with replaced(self, "_stepping", optimizer):
                return closure()
        if self._update_is_captured:
            return closure()
        with self._fusing(optimizer, closure) as closure:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _fusing(self, optimizer: Optimizer, closure: Callable[[], Any]) -> ContextManager[Callable[[], Any]]:
        is_unseen = self._update_is_plain and getattr(self.precision_plugin, "scaler", None) is None
        return fusing(optimizer, closure) if is_unseen else nullcontext(closure)

    def _hand_over_gradients(self) -> None:
        kept = [(parameter.grad, gradient) for parameter, gradient in self._gradients if parameter.grad is not None]
        sums = iter(compat.add_all(*zip(*kept)) if kept else ())
        for parameter, gradient in self._gradients:
            parameter.grad = gradient if parameter.grad is None else next(sums)
        self._gradients = []

    def _refuse_what_a_call_would_ignore(self) -> None:
        self._refuse_spanning_updates()
        self._refuse_hooks_on_whole_calls(self.device_iterations)
        for hook in self._overridden(["optimizer_zero_grad"]):
            if not hook.endswith(".on_before_optimizer_step"):
                raise NotImplementedError(
                    f"{hook} would run once for the {self.device_iterations} updates of a call. Move its code to "
                    "on_before_optimizer_step, which runs for each, or leave device_iterations at 1."
                )

    def _refuse_spanning_updates(self) -> None:
        if self._module.trainer.accumulate_grad_batches * self.world_size > 1:
            raise NotImplementedError(
                f"device_iterations={self.device_iterations} needs one batch for each update, so one process and no "
                "accumulation. Leave it at 1, or raise batch_size instead."
            )

    def _scales_loss(self) -> bool:
        spans_batches = self._module.trainer.accumulate_grad_batches * self.world_size > 1
        return spans_batches or getattr(self.precision_plugin, "scaler", None) is not None

    def _batch_weights(self, batch: Batch) -> Optional[BatchWeights]:
        """On the host. None if the loss is differentiated as it is."""
        trainer = self._module.trainer
        run = Run.of(trainer)
        weighed = None if run is None else run.batch_weights(batch)
        if not self._scales_loss():
            return None
        return weighed or BatchWeights.of(1 / (trainer.accumulate_grad_batches * self.world_size))

    def teardown(self) -> None:
        if self.runtime_in_use is not None:
            self._runtime.raise_failure()  # After a failure on a GPU, nothing below would work.
        self._gradients = []
        super().teardown()
