"""What a traced step may read from the Trainer."""

from contextlib import contextmanager
from typing import Any, Iterator

from lightning.pytorch import Trainer

from padlight.masking.isolation import replaced
from padlight.tracing.guards import note_read
from padlight.tracing.trees import TraceError, is_constant


@contextmanager
def watching_trainer() -> Iterator[None]:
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
