"""A loss as a function of no arguments, traced once and replayed."""

import warnings
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Hashable, Iterator, Mapping, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.gather import padding_of
from padlight.masking.layers.registry import needs_probe
from padlight.runtimes.base import Runtime
from padlight.tracing.check import InexactError, check_step
from padlight.tracing.trace import Step, materialize
from padlight.tracing.trees import TraceError, forms_of, named_leaves
from padlight.training.trainer_reads import watching_trainer


class LossClosure:
    """Each call gives ``loss(next_batch())``, with a backward pass to the parameters of ``model``.

    The replay computes the gradients together with the loss, and ``backward`` only scales them. So no activation is
    kept that a later call, or a change to a buffer or parameter, could overwrite.
    """

    def __init__(self, model: Any, loss: Step, next_batch: Callable[[], Any], compile: bool, any_shape: bool) -> None:
        self.model, self.loss, self.next_batch, self.any_shape = model, loss, next_batch, any_shape
        self.runtime = Runtime(compile)
        self.checked: Set[bool] = set()  # By `training`, as BatchNorm and its kin leak in one mode only.

    def __call__(self) -> Tensor:
        batch, differentiate = self.next_batch(), torch.is_grad_enabled()
        leaves = named_leaves(batch, "batch")
        for name, leaf in leaves:
            if differentiate and isinstance(leaf, Tensor) and leaf.requires_grad:
                raise TraceError(
                    f"{name} requires a gradient, but a closure gives gradients to the module only. Detach it, compute "
                    "it inside training_loss, or call training_loss itself. For forces, set input_grads."
                )
        self.model._before_tracing()
        casts = compat.autocast_dtypes()
        key: Hashable = (differentiate, *casts.items(), *(forms_of(leaves) if self.any_shape else ()))

        def step(batch: Any) -> Tensor:
            with _autocast(casts, enabled=True), watching_trainer():
                return self._scalar_loss(batch)

        # The trace holds autocast's casts, which must not be made a second time.
        with _autocast(casts, enabled=False), _advising_to_pad(batch):
            doubt = self._check(step, batch)
            loss, pairs = self.runtime.run(key, self.model, step, batch, differentiate, {})
        if doubt:
            warnings.warn(
                f"padlight could not check that padding leaves the loss of {type(self.model).__name__} unchanged: "
                f"{doubt}. Compare with an unpadded run, then set check = 'off' on the module.",
                stacklevel=2,
            )
        gradients = [gradient for _, gradient in pairs]
        return _KnownGradients.apply(loss, gradients, *(parameter for parameter, _ in pairs))

    def _scalar_loss(self, batch: Any) -> Tensor:
        loss = self.loss(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            shown = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"training_loss returned {shown}. Return a tensor with one value.")
        return loss

    def _check(self, step: Step, batch: Any) -> Optional[str]:
        """Refuse a loss that padding changes. Returns why that could not be checked, if so."""
        model = self.model
        if model.training in self.checked or padding_of(batch) is None:
            return None
        materialize(model, step, batch)
        if model.check == "off" and not needs_probe(model):
            return None
        verdict = check_step(model, self._scalar_loss, batch, differentiate=True)
        if verdict.wrong and model.check == "error":
            raise InexactError(f"{verdict.wrong} To go on regardless, set check = 'warn' on the module.")
        if verdict.wrong and model.check == "warn":
            warnings.warn(str(verdict.wrong), stacklevel=3)
        self.checked.add(model.training)
        return None if model.check == "off" else verdict.unverifiable


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Tuple[Optional[Tensor], ...]:
        if torch.is_grad_enabled():
            raise TraceError(
                "A closure's loss has first derivatives only, but create_graph=True asks for more. Differentiate "
                "inside training_loss, or call training_loss itself."
            )
        return (None, None, *(seed.reshape(()) * gradient for gradient in ctx.saved_tensors))


@contextmanager
def _advising_to_pad(batch: Any) -> Iterator[None]:
    """A graph whose size never changes seems to need no padding, but it is padding that makes stock layers static."""
    try:
        yield
    except TraceError as error:
        if not isinstance(batch, BaseData) or padding_of(batch) or not compat.needs_values(error.__cause__):
            raise
        raise TraceError(
            f"{error} Layers such as GCNConv are static on a padded batch only, and this one is not padded. Use "
            "padlight.pad([graph], padlight.Budget(graph.num_nodes + 1, graph.num_edges + 1, 2)), and mask the loss."
        ) from error


@contextmanager
def _autocast(dtypes: Mapping[str, torch.dtype], enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for device, dtype in dtypes.items():
            # The cache would outlive the trace, and hold its stand-in tensors.
            stack.enter_context(torch.autocast(device, dtype, enabled=enabled, cache_enabled=False))
        yield
