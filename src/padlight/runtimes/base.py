"""What a strategy asks of the place where its traced steps run."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Dict, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from torch import Tensor

from padlight.masking.batch_weights import BatchWeights
from padlight.tracing.recording import StepSpec

Gradients = List[Tuple[Tensor, Tensor]]  # Each parameter with its gradient.


class StepOutput(NamedTuple):
    """What a step returned, and its gradients unless the device keeps them."""

    result: Any
    gradients: Gradients


class Runtime(ABC):
    """Traces the steps of a module, prepares them for a device, and replays them.

    Attributes:
        default_dtype: Sets torch's default dtype to the Trainer's precision, for the tensors that a step creates.
    """

    def __init__(self) -> None:
        self.default_dtype: Callable[[], ContextManager[Any]] = nullcontext

    @abstractmethod
    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[Any], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        """Run the training step, forward and backward, on each of the ``batches`` of one call to the device."""

    @abstractmethod
    def evaluate(self, key: Hashable, spec: StepSpec, batch: Any, following: Iterable[Any] = ()) -> Any:
        """Return the result of the step that ``key`` names. The ``following`` batches may be computed ahead."""

    @abstractmethod
    def release(self) -> None:
        """Bring all state back to the module and its optimizer, and free the device."""

    def generators(self) -> Dict[str, Any]:
        """The state of any random generators that the device has besides torch's, as plain values and tensors."""
        return {}

    def load_generators(self, saved: Dict[str, Any]) -> None:  # noqa: B027
        """Restore what ``generators`` returned, on this runtime or another."""
