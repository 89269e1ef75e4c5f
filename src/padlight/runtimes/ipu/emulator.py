"""The IPU's execution model on the CPU. It is not an IPU, and says nothing of operator support, memory or speed."""

from typing import Any

from padlight.runtimes.base import Runtime
from padlight.tracing.trees import TraceError


class Emulator(Runtime):
    """Runs Python once for each stage, as PopTorch does, and so refuses whatever would need a second trace."""

    def __init__(self) -> None:
        super().__init__(compile=False)

    def allow_retrace(self, stage: Any, change: str) -> None:
        raise TraceError(
            f"{change} after the step was traced, and an IPU traces only once. Make it a buffer (register_buffer), "
            "and change that in place."
        )
