"""``strategy="static"``."""

import functools
import math
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Hashable, Iterator, List, Literal, Optional, Sequence, Union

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
from padlight.runtimes.base import Gradients, Update
from padlight.runtimes.captures import CudaGraphs
from padlight.runtimes.cuda import CudaRuntime
from padlight.runtimes.fused_update import fusing
from padlight.runtimes.packing import stacked
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.trace import materialize
from padlight.training.datamodules.fill import shows_progress
from padlight.training.lightning_private import running_loaders, skips_backward, take_loss_as_it_is
from padlight.training.packages import PACKAGES
from padlight.training.run.distributed import take_from_first_process
from padlight.training.run.empty_step import is_all_padding
from padlight.training.run.run import Run
from padlight.training.run.transfer_hooks import transfer_hooks
from padlight.training.strategies.parallel import OneOrMoreProcesses
from padlight.training.strategies.spanning import SpanningUpdate
from padlight.training.strategies.traced import UPDATE_METHODS, TracedStrategy
from padlight.utils.patching import replaced


class StaticStrategy(TracedStrategy[ReplayRuntime], OneOrMoreProcesses):
    """Traces each stage's step once and replays it: on CUDA as one graph, with the update where possible.

    With several devices or machines, each process replays its own step, and their gradients are added up.

    Args:
        compile: Whether Inductor compiles the trace. ``"auto"`` leaves out a stage that is too short to repay that
            on its device. Without a compiler the trace runs as it is, with a warning.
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
        self._gradients: Gradients = []
        self._update_is_plain = self._update_is_captured = self._transfer_is_plain = False
        self._weights_agree = False
        self._spanning = SpanningUpdate()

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
        if self.compile == "auto":
            self._runtime.steps_ahead = self._steps_ahead
        self._transfer_is_plain = not transfer_hooks(self._module)

    def _inspect_training(self) -> None:
        super()._inspect_training()
        self._update_is_plain = not self._overridden([*UPDATE_METHODS, "clip_gradients"])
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
        if not is_all_padding(batch):
            return self._runtime.evaluate(key, spec, batch)
        with self._runtime.default_dtype():
            return spec.eagerly(batch)

    def _steps_ahead(self) -> float:
        """About how many steps the running stage makes. A resumed fit counts from the start, and so decides alike."""
        trainer = self._module.trainer
        epochs = math.inf if trainer.max_epochs in (None, -1) else float(trainer.max_epochs or 0)
        calls = math.inf if trainer.max_steps == -1 else trainer.max_steps * self._accumulation
        if trainer.training:
            return min(calls, epochs * trainer.num_training_batches) * self.device_iterations
        steps = sum(math.inf if sized_len(loader) is None else len(loader) for loader in running_loaders(trainer))
        passes = min(epochs, calls) / (trainer.check_val_every_n_epoch or 1) if trainer.state.fn == "fit" else 1
        return steps * max(passes, 1)

    def _train(self, spec: StepSpec, batch: Batch) -> Any:
        if self._is_accumulating:
            self._offer_update(self.optimizers[0])
        if self.device_iterations == 1:
            return self._train_on(spec, [batch], 0)
        self._refuse_accumulation()
        optimizer = self._optimizer_of_call(batch, self.device_iterations)
        results: List[Any] = []

        def closure(number: int) -> Optional[Tensor]:
            results[number:] = [self._train_on(spec, batch, number)]
            optimizer.zero_grad()
            self._hand_over_gradients(self.is_distributed)
            return loss_of(results[number])

        if self._update_is_captured and not self.is_distributed:
            outputs = self._runtime.train("training_step", spec, batch, [None] * len(batch))
            results, self._gradients = [output.result for output in outputs], outputs[-1].gradients
        for number in range(len(results), len(batch)):
            if self._update_is_captured:
                self._with_captured_update(functools.partial(closure, number))
            else:
                with self._fusing(optimizer, functools.partial(closure, number)) as own:
                    self.precision_plugin.optimizer_step(optimizer, self._module, own)
        losses = [loss for loss in map(loss_of, results) if loss is not None]
        return {"loss": stacked(losses).mean(), "micro_batches": results} if losses else None

    def _train_on(self, spec: StepSpec, call: Sequence[Batch], place: int) -> Any:
        """Return the step's result on one batch of a call, and keep its gradients for ``backward``."""
        batch = call[place]
        self._share_initial_weights(spec, batch)
        batch_weights, sums = self._batch_weights(call, place), None
        # A mean over no rows may be NaN, which a share of zero would not remove.
        has_share = batch_weights is None or bool(batch_weights.loss_share)
        scaler = getattr(self.precision_plugin, "scaler", None)
        if batch_weights is not None and scaler is not None:
            batch_weights = batch_weights.to(self.root_device, non_blocking=True)
            batch_weights = batch_weights.scaled(scaler.scale(torch.ones_like(batch_weights.loss_share)))
        if batch_weights is not None and self._update_is_captured:
            is_first = self._module.trainer.fit_loop.epoch_loop.batch_idx % self._accumulation == 0
            sums = self._spanning.start_batch(self._module, is_first, has_share)
        self._runtime.sums = sums
        gradients: Gradients = []
        if is_all_padding(batch):
            with self._runtime.default_dtype():
                result = spec.eagerly(batch)
            self._runtime.end_by_hand(gradients)
        else:
            ((result, gradients),) = self._runtime.train("training_step", spec, [batch], [batch_weights])
        is_kept = has_share or sums is not None
        self._gradients = gradients if is_kept else [(weight, torch.zeros_like(weight)) for weight, _ in gradients]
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
        self._hand_over_gradients(self.is_distributed and not self._is_accumulating and self.device_iterations == 1)
        return self.precision_plugin.post_backward(closure_loss, self._module)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        self._follow_hooks()
        self._offer_update(optimizer)
        if self.device_iterations > 1:
            with replaced(self, "_stepping", optimizer):
                return closure()
        if self._update_is_captured:
            return self._with_captured_update(closure)
        with self._fusing(optimizer, closure) as closure:
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _offer_update(self, optimizer: Optimizer) -> None:
        trainer = self._module.trainer
        is_altered = getattr(self.precision_plugin, "scaler", None) is not None or skips_backward(trainer)
        update = Update(optimizer) if self._update_is_plain and not is_altered else None
        if update is not None and (trainer.gradient_clip_val or 0) > 0:
            limit = "max_grad_value" if trainer.gradient_clip_algorithm == "value" else "max_grad_norm"
            is_stock = type(self.precision_plugin).__module__.startswith(PACKAGES)
            update = update._replace(**{limit: trainer.gradient_clip_val}) if is_stock else None  # type: ignore[arg-type]
        self._update_is_captured = self._runtime.take_over_update(update)
        take_loss_as_it_is(trainer, self._update_is_captured)

    def _with_captured_update(self, closure: Callable[[], Any]) -> Any:
        """The step makes the update itself, unless that spans several batches."""
        result = closure()
        if self._runtime.sums is not None:
            self._runtime.update_from(self._runtime.sums)
        return result

    def _fusing(self, optimizer: Optimizer, closure: Callable[[], Any]) -> ContextManager[Callable[[], Any]]:
        is_unseen = self._update_is_plain and getattr(self.precision_plugin, "scaler", None) is None
        return fusing(optimizer, closure) if is_unseen else nullcontext(closure)

    def _hand_over_gradients(self, of_all_processes: bool) -> None:
        gradients, self._gradients, sums = self._gradients, [], self._runtime.sums
        if sums is None:
            kept = [(parameter.grad, gradient) for parameter, gradient in gradients if parameter.grad is not None]
            added = iter(compat.foreach("add")(*zip(*kept)) if kept else ())
            for parameter, gradient in gradients:
                parameter.grad = gradient if parameter.grad is None else next(added)
        else:
            self._spanning.show(sums, [parameter for parameter, _ in gradients])
        if of_all_processes:
            self._spanning.add_up_over_processes(self._module, sums)

    def _refuse_what_a_call_would_ignore(self) -> None:
        self._refuse_accumulation()
        self._refuse_hooks_on_whole_calls(self.device_iterations)
        for hook in self._overridden(["optimizer_zero_grad"]):
            if not hook.endswith(".on_before_optimizer_step"):
                raise NotImplementedError(
                    f"{hook} would run once for the {self.device_iterations} updates of a call. Move its code to "
                    "on_before_optimizer_step, which runs for each, or leave device_iterations at 1."
                )

    def _refuse_accumulation(self) -> None:
        if self._accumulation > 1:
            raise NotImplementedError(
                f"device_iterations={self.device_iterations} needs one batch of each process for each update, so no "
                "accumulation. Leave it at 1, or raise batch_size instead."
            )

    @property
    def _accumulation(self) -> int:
        return self._module.trainer.accumulate_grad_batches

    def _batch_weights(self, call: Sequence[Batch], place: int) -> Optional[BatchWeights]:
        """On the host. None if the loss is differentiated as it is."""
        run, batches = Run.of(self._module.trainer), self._accumulation * self.world_size
        weighed = None if run is None else run.batch_weights(call, place)
        if batches == 1 and getattr(self.precision_plugin, "scaler", None) is None:
            return None
        return weighed or BatchWeights.of(1 / batches)

    def teardown(self) -> None:
        if self.runtime_in_use is not None:
            self._runtime.raise_failure()  # After a failure on a GPU, nothing below would work.
        self._gradients, self._spanning = [], SpanningUpdate()
        super().teardown()
