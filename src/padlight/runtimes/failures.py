"""Stopping a replay whose values break a requirement of torch's, such as an index that is out of bounds."""

from typing import Callable, List, Sequence, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.tracing.trace import Trace

Step = Callable[..., Sequence[Tensor]]
_ASSERTION = "A value of the step is out of bounds. padlight names it when the run ends."


def checking(trace: Trace, step: Step, check: Callable[[Tensor], None]) -> Step:
    """``step``, but its report goes to ``check`` instead of being returned."""
    place = len(trace.record.outputs) - 1

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        outputs = list(step(*inputs))
        check(outputs.pop(place))
        return outputs

    return run


def all_or_nothing(step: Step, written: Sequence[int]) -> Step:
    """``step``, but if it raises, the inputs at the positions ``written`` are as they were."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        saved = [inputs[place].clone() for place in written]
        try:
            return step(*inputs)
        except Exception:
            for place, old in zip(written, saved):
                inputs[place].copy_(old)
            raise

    return run if written else step


class DeviceAssertions:
    """Checks reports on a GPU without a wait.

    A failed assertion ends all work on the device, as in torch's own kernels. So no update follows it, and no buffer,
    metric or log can be read. The report is copied to the host's memory just before, where it outlives the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies: List[Tuple[Trace, Tensor]] = []

    def check_of(self, trace: Trace) -> Callable[[Tensor], None]:
        shape, is_pinned = (3, len(trace.record.requirements)), self.device.type == "cuda"
        with torch.inference_mode(False):
            copy = torch.zeros(shape, dtype=torch.float64, device="cpu", pin_memory=is_pinned)
        self.copies.append((trace, copy))

        def check(report: Tensor) -> None:
            copy.copy_(report, non_blocking=True)
            compat.assert_on_device(~report[0].any(), _ASSERTION)

        return check

    def raise_failure(self) -> None:
        """Wait for the device, and name what has failed there, if anything."""
        try:
            if self.copies and self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        finally:
            for trace, copy in self.copies:
                trace.raise_failure(copy)
