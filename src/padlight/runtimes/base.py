"""What a strategy asks of the place where its traced steps run."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Dict, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from torch import Tensor
from torch.optim import Optimizer
from torch_geometric.data import Batch

from padlight.masking.batch_weights import BatchWeights
from padlight.passes.rows import Capacities
from padlight.tracing.recording import StepSpec

Gradients = List[Tuple[Tensor, Tensor]]  # Each parameter with its gradient.


class StepOutput(NamedTuple):
    """What a step returned, and its gradients unless the device keeps them."""

    result: Any
    gradients: Gradients


class Update(NamedTuple):
    """An optimizer's step, with the clipping before it. ``where`` is the line that made the optimizer."""

    optimizer: Optimizer
    max_grad_norm: Optional[float] = None
    where: str = ""
    max_grad_value: Optional[float] = None


class Runtime(ABC):
    """Traces the steps of a module, prepares them for a device, and replays them.

    Attributes:
        default_dtype: Sets torch's default dtype to the Trainer's precision, for the tensors that a step creates.
        capacities: By stage, the slots that its traces have learned. Random draws depend on them.
    """

    def __init__(self) -> None:
        self.default_dtype: Callable[[], ContextManager[object]] = nullcontext
        self.capacities: Dict[str, Capacities] = {}

    @abstractmethod
    def train(
        self, key: Hashable, spec: StepSpec, batches: Sequence[Batch], batch_weights: Sequence[Optional[BatchWeights]]
    ) -> List[StepOutput]:
        """Run the training step, forward and backward, on each of the ``batches`` of one call to the device."""

    @abstractmethod
    def evaluate(self, key: Hashable, spec: StepSpec, batch: Batch, following: Iterable[Batch] = ()) -> object:
        """Return the result of the step that ``key`` names. The ``following`` batches may be computed ahead."""

    @abstractmethod
    def take_over_update(self, update: Optional[Update]) -> bool:
        """Return whether ``train`` will make this ``update`` too from now on. None says that it may make none."""

    @abstractmethod
    def release(self) -> None:
        """Bring all state back to the module and its optimizer, and free the device."""

    def generators(self) -> Dict[str, Any]:
        """The state of any random generators that the device has besides torch's, as plain values and tensors."""
        return {}

    def load_generators(self, saved: Dict[str, Any]) -> None:  # noqa: B027
        """Restore what ``generators`` returned, on this runtime or another."""
