"""Gradients with respect to fields of the batch, such as forces, in any stage."""

from contextlib import contextmanager
from typing import Any, Iterator, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torchmetrics import Metric

from padlight.batching.schema.trees import graphs_in, map_leaves


def field_names(input_grads: object, owner: str) -> Tuple[str, ...]:
    if not isinstance(input_grads, (tuple, list)) or not all(isinstance(name, str) for name in input_grads):
        example = (input_grads if isinstance(input_grads, str) else "pos",)
        raise TypeError(f"{owner}.input_grads is {input_grads!r}. Give a tuple of field names, such as {example}.")
    return tuple(input_grads)


@contextmanager
def differentiable(batch: Batch, names: Sequence[str]) -> Iterator[Any]:
    """Turn autograd on, and yield a shallow copy of ``batch`` whose fields ``names`` require a gradient."""
    if not names:
        yield batch
        return
    if not graphs_in(batch):
        raise TypeError(f"input_grads names fields, but the batch is a {type(batch).__name__}. Load PyG batches.")
    with torch.inference_mode(False), torch.enable_grad():
        if not all(store[name].requires_grad for name in names for store in _stores_with(batch, name)):
            batch = map_leaves(_usable_by_autograd, batch)
            for name in names:
                for store in _stores_with(batch, name):
                    if not store[name].requires_grad:
                        store[name] = store[name].detach().requires_grad_()
        yield batch


def without_graph(model: torch.nn.Module, result: Any) -> Any:
    """``result`` detached. Metrics that keep their inputs would hold each step's graph too, so they are detached."""
    for metric in model.modules():
        for state in metric.metric_state.values() if isinstance(metric, Metric) else ():
            if isinstance(state, list):
                state[:] = map(_detached, state)
    return map_leaves(_detached, result)


def _stores_with(batch: Batch, name: str) -> Sequence[Any]:
    every = [store for part in graphs_in(batch) for store in part.stores]
    stores = [store for store in every if name in store]
    if not stores:
        fields = sorted({key for store in every for key, value in store.items() if _is_float(value)})
        raise ValueError(f"input_grads names {name!r}, but the batch's floating-point fields are {fields}.")
    for value in (store[name] for store in stores):
        if not _is_float(value):
            raise TypeError(
                f"input_grads names {name!r}, which is {getattr(value, 'dtype', type(value).__name__)}, but only a "
                "floating-point tensor has a gradient. Convert the field in the dataset, or leave it out."
            )
    return stores


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _usable_by_autograd(leaf: object) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) and leaf.is_inference() else leaf


def _detached(leaf: object) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) and leaf.requires_grad else leaf
