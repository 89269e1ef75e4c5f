"""A loss as a function of no arguments, traced once and replayed."""

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Hashable, Iterator, Mapping, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.trees import named_leaves
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.recording import StepFunction, StepSpec
from padlight.tracing.trees import TraceError, specs_of


class LossClosure:
    """Each call gives ``loss(next_batch())``, with a backward pass to the parameters of ``model``.

    The replay computes the gradients together with the loss, and ``backward`` only scales them. So no activation is
    kept that a later call, or a change to a buffer or parameter, could overwrite.
    """

    def __init__(
        self, model: Any, loss: StepFunction, next_batch: Callable[[], Any], compile: bool, any_shape: bool
    ) -> None:
        self.model = model
        self.loss = loss
        self.next_batch = next_batch
        self.any_shape = any_shape
        self.runtime = ReplayRuntime(compile)

    def __call__(self) -> Tensor:
        batch, differentiate = real_rows(self.next_batch()), torch.is_grad_enabled()
        leaves = named_leaves(batch, "batch")
        for name, leaf in leaves:
            if differentiate and isinstance(leaf, Tensor) and leaf.requires_grad:
                raise TraceError(
                    f"{name} requires a gradient, but a closure gives gradients to the module only. Detach it, compute "
                    "it inside training_loss, or call training_loss itself. For forces, set input_grads."
                )
        self.model._before_tracing()
        casts = compat.autocast_dtypes()
        key: Hashable = (differentiate, *casts.items(), *(specs_of(leaves) if self.any_shape else ()))

        def step(batch: Batch) -> Tensor:
            with _autocast(casts, enabled=True):
                return self._scalar_loss(batch)

        # The trace holds autocast's casts, which must not be made a second time.
        with _autocast(casts, enabled=False):
            loss, pairs = self.runtime.run(key, StepSpec(self.model, step), batch, differentiate)
        gradients = [gradient for _, gradient in pairs]
        return _KnownGradients.apply(loss, gradients, *(parameter for parameter, _ in pairs))

    def _scalar_loss(self, batch: Batch) -> Tensor:
        loss = self.loss(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shown = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"training_loss returned {shown}. Return a tensor with one value.")
        return loss


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tuple[Optional[Tensor], ...]:
        if torch.is_grad_enabled():
            raise TraceError(
                "A closure's loss has first derivatives only, but create_graph=True asks for more. Differentiate "
                "inside training_loss, or call training_loss itself."
            )
        return (None, None, *(grad_output.reshape(()) * gradient for gradient in ctx.saved_tensors))


@contextmanager
def _autocast(dtypes: Mapping[str, torch.dtype], enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for device, dtype in dtypes.items():
            # The cache would outlive the trace, and hold its stand-in tensors.
            stack.enter_context(torch.autocast(device, dtype, enabled=enabled, cache_enabled=False))
        yield
