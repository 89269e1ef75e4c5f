"""The batch of the step that is running, for code that is not handed it."""

from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Iterator, Optional

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.padding.metadata import padding_of
from padlight.batching.schema.field_names import Store, axis_in, base_name, fields_of, store_of, suffixed, typed_name
from padlight.utils.patching import assigned


@dataclass
class Running:
    """A step in progress.

    Attributes:
        stage: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``. A step that calls another keeps its own.
        logs_scores: Whether the targets' scores count for the epoch's values. A hand-written step logs for itself.
    """

    model: torch.nn.Module
    batch: Batch
    stage: Optional[str] = None
    logs_scores: bool = False


_RUNNING: ContextVar[Optional[Running]] = ContextVar("padlight_running", default=None)


def current() -> Optional[Running]:
    return _RUNNING.get()


def current_stage() -> Optional[str]:
    return getattr(_RUNNING.get(), "stage", None)


@contextmanager
def in_stage(model: torch.nn.Module, batch: Batch, stage: str, logs_scores: bool = False) -> Iterator[None]:
    with running(model, batch) as state:
        state.stage = state.stage or stage
        state.logs_scores |= logs_scores
        yield


@contextmanager
def running(model: torch.nn.Module, batch: Batch) -> Iterator[Running]:
    outer = _RUNNING.get()
    state = Running(model, batch) if outer is None else Running(model, batch, outer.stage, outer.logs_scores)
    with assigned(_RUNNING, state):
        yield state


def level_mask(batch: Batch, level: str, store: Optional[Store] = None) -> Optional[Tensor]:
    """The batch's mask of ``level``. None if it has none, or if it is not said which type's or part's."""
    padding = padding_of(batch)
    if padding is None or not isinstance(batch, BaseData):
        return None
    axis = axis_in(store, level)
    if axis not in padding.sizes and store is not None:
        types = [store_of(name) for name in padding.layout.axes_of(level) if store_of(name) is not None]
        raise ValueError(f"{store!r} is no {level} type: the batch has the {level} types {types}. Name one of them.")
    return fields_of(batch)[suffixed(axis, "mask")] if axis in padding.sizes else None


def scored_mask(batch: Batch, level: str, store: Optional[Store] = None) -> Optional[Tensor]:
    """In a batch of one large graph, which rows are seeds. None if all rows are scored."""
    padding = padding_of(batch)
    if padding is None:
        return None
    if padding.seed_axis is None:
        if level != "link":
            level_mask(batch, level, store)
        return None
    own = store_of(padding.seed_axis)
    if level != base_name(padding.seed_axis) or store not in (None, own):
        raise ValueError(
            f"Only seeds are scored, as other rows recur from batch to batch or belong to another split. They have "
            f"level={base_name(padding.seed_axis)!r} and store={own!r}, not level={level!r} and store={store!r}. "
            "Change the level or the seeds: nodes come from PaddedNodeDataModule, and edges as links from "
            "PaddedLinkDataModule."
        )
    return fields_of(batch)[typed_name(own, "seed_mask")] if level == "node" else None


def expand_rows(mask: Tensor, like: Tensor) -> Tensor:
    """A row mask with trailing dimensions added, so that it broadcasts along the rows of ``like``."""
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))


def describe(model: torch.nn.Module, module: torch.nn.Module) -> str:
    name = next((name for name, candidate in model.named_modules() if candidate is module), "")
    return f"{name!r} ({type(module).__name__})" if name else type(module).__name__
