"""``padded``: the one place where stock layers are replaced, and only while it is open."""

import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Dict, Iterator, Tuple

import torch
from torch import Tensor

from padlight.batching.gather import padding_of
from padlight.masking import batch_norm, self_loops
from padlight.masking.graph_count import StaticGraphCount
from padlight.masking.isolation import replaced
from padlight.masking.probe import probe_batches, probing
from padlight.masking.running import running

REPLACEMENTS = [(torch.nn.BatchNorm1d, "forward", batch_norm.forward), *self_loops.REPLACEMENTS]


class _Replacements:
    """Installed while any ``padded`` is open. Each one defers to stock where no padded batch is running."""

    def __init__(self) -> None:
        self.lock, self.users, self.undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                for replacement in REPLACEMENTS:
                    self.undo.enter_context(replaced(*replacement))
            self.users += 1

    def __exit__(self, *exception: Any) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.undo.close()


_replacements = _Replacements()


@contextmanager
def padded(model: torch.nn.Module, batch: Any) -> Iterator[None]:
    """Make the stock layers of ``model`` exact and static on ``batch``, and let maskers find its masks.

    This adapts ``BatchNorm1d``, the self-loop handling of GCN, GAT and their kin, and pooling without a size. The
    backward pass may run outside. An unpadded batch leaves the layers stock.
    """
    if padding_of(batch) is None and all(hasattr(batch, f"{level}_mask") for level in ("node", "edge", "graph")):
        raise ValueError(
            "This batch has padding masks, but is not the object that padlight made. Change a padded batch in place, "
            "or change a batch.clone(), instead of building a new one from its fields."
        )
    with ExitStack() as stack:
        state = stack.enter_context(running(model, batch))
        if state.padding is not None:
            stack.enter_context(_replacements)
            batch_norm.track_messages(state, stack)
            stack.enter_context(StaticGraphCount(batch, state.padding))
            sizes = [state.padding.sizes[axis] for axis in state.padding.layout.masked_axes]
            if len(set(sizes)) < len(sizes) and state.padding.ids is not None and batch_norm.needs_probe(model):
                _probe_on_first_call(model, batch, stack)
        yield


def _probe_on_first_call(model: torch.nn.Module, batch: Any, stack: ExitStack) -> None:
    """Settle BatchNorm's axes by repeating the model's call on a batch whose sizes differ."""

    def probe(_: torch.nn.Module, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
        handle.remove()
        _, distinct = probe_batches(batch)
        for key, value in distinct.items():
            if isinstance(value, Tensor) and batch[key].requires_grad:
                distinct[key] = value.detach().requires_grad_()
        twins = {id(batch): distinct, **{id(batch[key]): value for key, value in distinct.items()}}
        if all(id(value) in twins for value in (*args, *kwargs.values()) if isinstance(value, Tensor)):
            with probing(model), batch_norm.learning_axes(), padded(model, distinct):
                model(*(twins.get(id(v), v) for v in args), **{k: twins.get(id(v), v) for k, v in kwargs.items()})

    handle = stack.enter_context(model.register_forward_pre_hook(probe, with_kwargs=True))
