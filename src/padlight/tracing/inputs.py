"""A batch as the flat, padded tensors that a graph takes, and as what the traced step sees."""

import dataclasses
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.metadata import known_padding, padding_of, set_padding
from padlight.batching.padding.repadding import PaddedField, Repadder
from padlight.batching.schema.field_names import base_name, fields_of, store_of
from padlight.lowering.batch import field_of
from padlight.lowering.tensor import Padded
from padlight.tracing.trees import (
    HostValue,
    LeafSpec,
    forget_host_notes,
    is_constant,
    map_leaves,
    named_leaves,
    specs_of,
)


class Inputs(NamedTuple):
    """One batch, taken apart into what a traced graph takes.

    Attributes:
        batch: The batch of real rows, as hooks have left it.
        leaves: Its values by path, in the order of ``map_leaves``.
        fields: By path, those that have padding, or are a count.
        counts: The real number of rows of each axis.
        capacities: The number of slots of each axis.
        tensors: The padded tensors, in the order of ``leaves``.
        leaf_specs: The name, shape and dtype of each leaf, on which a trace depends.
    """

    batch: Any
    leaves: List[Tuple[str, Any]]
    fields: Dict[str, PaddedField]
    counts: Dict[str, int]
    capacities: Dict[str, int]
    tensors: List[Tensor]
    leaf_specs: List[LeafSpec]

    @property
    def names(self) -> List[str]:
        """The path of each of ``tensors``."""
        return [name for name, leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def bounds(self) -> List[Any]:
        """The capacities, and the bounds on indices, that a trace may rely on. Other bounds need another trace."""
        return [self.capacities, *(field[1:] for field in self.fields.values())]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Inputs":
        return self._replace(tensors=list(tensors))


def _cut_batch(tree: Any) -> Tuple[str, Any]:
    """The batch of real rows that ``tree`` is, or has among a function's arguments, with its path."""
    parts = [(f"batch[{number}]", part) for number, part in enumerate(tree)] if type(tree) is tuple else []
    found = (pair for pair in parts if getattr(padding_of(pair[1]), "source", None) is not None)
    return next(found, ("batch", tree))


def inputs_from(batch: Any, repadder: Optional[Repadder] = None) -> Inputs:
    """Take a batch of real rows apart, and find the padded tensor behind each of its fields."""
    root, cut = _cut_batch(batch)
    found, leaves = (repadder or Repadder())(cut), named_leaves(batch, "batch")
    fields = {
        f"{root}.{key}" if store_of(key) is None else f"{root}[{store_of(key)!r}].{base_name(key)}": field
        for key, field in found.fields.items()
    }
    padded = [(name, fields[name].value if name in fields else leaf) for name, leaf in leaves]
    tensors = [leaf.contiguous() for _, leaf in padded if isinstance(leaf, Tensor)]
    return Inputs(batch, leaves, fields, found.counts, found.capacities, tensors, specs_of(padded))


def symbolic_batch(inputs: Inputs, counts: Dict[str, Any]) -> Any:
    """Return the batch as the traced step sees it. ``counts`` has the symbolic size of each axis."""
    tensors, names = inputs.tensors[::-1], [name for name, _ in reversed(inputs.leaves)]

    def symbolic(leaf: Any) -> Any:
        name, slots = names.pop(), tensors.pop() if isinstance(leaf, Tensor) else None
        if name in inputs.fields:
            return field_of(inputs.fields[name], slots, counts)
        if slots is not None:
            return Padded(slots, slots.shape)
        return leaf if is_constant(leaf) else HostValue(name)

    batch = map_leaves(symbolic, inputs.batch)
    cut = _cut_batch(batch)[1]
    for part in batch if type(batch) is tuple else [batch]:
        forget_host_notes(part)
    if counts:
        padding = known_padding(cut)
        compat.set_num_graphs(cut, counts["graph"])
        set_padding(cut, dataclasses.replace(padding, sizes={axis: counts[axis] for axis in padding.sizes}))
    return batch


class Edits:
    """What a step does to the fields of its batch, which hooks see afterwards."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.before = self._fields(batch)

    @staticmethod
    def _fields(batch: Any) -> Dict[str, Tuple[Any, Any]]:
        items = fields_of(batch).items() if isinstance(batch, BaseData) else named_leaves(batch, "batch")
        return {key: (value, _writes(value)) for key, value in items}

    def __iter__(self) -> Iterator[Tuple[Callable[..., None], str, Any]]:
        """Calls that take the real batch, a key and a value."""
        now = self._fields(self.batch)
        for key, (value, writes) in self.before.items():
            if _writes(value) != writes:
                yield _overwrite, key, value
            if key not in now and isinstance(self.batch, BaseData):
                yield _set, key, None
        for key, (value, _) in now.items() if isinstance(self.batch, BaseData) else ():
            if key not in self.before or value is not self.before[key][0]:
                yield _set, key, value


def _writes(value: Any) -> Optional[int]:
    return value.refresh().writes if isinstance(value, Padded) else compat.version_of(value)


def _overwrite(batch: Any, key: str, value: Tensor) -> None:
    fields = fields_of(batch) if isinstance(batch, BaseData) else dict(named_leaves(batch, "batch"))
    fields[key].detach().copy_(value)


def _set(batch: Any, key: str, value: Any) -> None:
    if value is None:
        del fields_of(batch)[key]
    else:
        fields_of(batch)[key] = value
