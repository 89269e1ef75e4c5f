"""Getting the next training epoch ready while a GPU still works on this one."""

from typing import Optional

from lightning.pytorch import Trainer

from padlight.batching.loading.micro_batches import planned
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.padding.steps import step_of
from padlight.runtimes.cuda import CudaRuntime
from padlight.training.lightning_private import frames_in_loop
from padlight.utils.watch import is_harmless

_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_train_epoch_end", "on_train_epoch_start")
_MOST_MISSES = 2  # In a row. Each costs a second look at all the data.
_LEAST_SECONDS = 0.003  # A quicker check saves no more than it costs to watch the calls that follow it.


class NextEpoch:
    """Does the host's work for the next epoch before this one's scores are read, which waits for the device.

    Attributes:
        loader: The training loader, from an epoch's last step until the next one's first.
        misses: How many checks of the data in a row were made ahead in vain.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.loader: Optional[PaddedLoader] = None
        self.misses = 0
        self._has_checked = False

    @property
    def runtime(self) -> Optional[CudaRuntime]:
        runtime = getattr(self.trainer.strategy, "runtime_in_use", None)
        return runtime if isinstance(runtime, CudaRuntime) else None

    def prepare(self) -> None:
        """Call once an epoch's last step is launched."""
        trainer, loader = self.trainer, planned(self.trainer.train_dataloader)
        runtime = self.runtime
        is_last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
        is_kept = not (is_last or trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
        if is_kept and runtime is not None and isinstance(loader, PaddedLoader):
            self.loader, step = loader, step_of(loader.plan_ahead())
            if step is not None:
                runtime.gather_ahead(step.steps)

    def check_data(self) -> None:
        """Call before scores are read. It is no use once the device is idle, or if a hook of the user's is to come."""
        if self.loader is None or self.runtime is None or self._has_checked or self.misses == _MOST_MISSES:
            return
        if self.loader.check_seconds >= _LEAST_SECONDS and self.runtime.graphs.has_work() and not self._has_hooks():
            self._has_checked = True
            self.loader.check_ahead()

    def end(self) -> None:
        """Call when the next epoch has begun or the fit is over, since what was done ahead must not outlast either."""
        if self.loader is not None:
            if self._has_checked:
                self.misses = 0 if self.loader.was_checked_ahead else self.misses + 1
            self.loader.forget_ahead()
            self.loader, self._has_checked = None, False

    def _has_hooks(self) -> bool:
        """These include a builtin such as ``graphs.reverse``, and one that is running, which a ``Watch`` misses."""
        if not all(is_harmless(frame.f_globals) for frame in frames_in_loop()):
            return True
        module = self.trainer.lightning_module
        hooks = [(each, getattr(each, name)) for each in (module, *self.trainer.callbacks) for name in _HOOKS]  # type: ignore[attr-defined]
        return not all(
            getattr(hook, "__self__", None) is owner and is_harmless(getattr(hook, "__globals__", {}))
            for owner, hook in (*hooks, (module, module.on_validation_model_train))
        )
