"""A batch as the flat, padded tensors that a graph takes, and as what the traced step sees."""

import dataclasses
from os.path import commonprefix
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.fixed_size import FieldPadder, PaddedField, filled_up
from padlight.batching.padding.metadata import known_padding, set_padding
from padlight.batching.padding.real_rows import has_real_rows, with_entries
from padlight.batching.schema.field_names import base_name, fields_of, store_of
from padlight.batching.schema.layout import Extent
from padlight.batching.schema.matrices import is_matrix
from padlight.batching.schema.nesting import assign, flat_fields
from padlight.batching.schema.trees import graphs_in, map_leaves, map_members, members_of, named_leaves
from padlight.lowering.batch import field_of
from padlight.lowering.sparse import SparseMatrix
from padlight.lowering.tensor import Padded
from padlight.tracing.trees import HostValue, LeafSpec, TraceError, forget_host_notes, is_constant, specs_of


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
        dense: The batch as ``leaves`` describes it, with each sparse matrix as a dict of its entries.
        axes: By the path of each batch of real rows, the names that its axes have among ``counts``.
        matrices: By that path and a field's name, the layout of each sparse matrix and whether it is coalesced.
    """

    batch: Batch
    leaves: List[Tuple[str, Any]]
    fields: Dict[str, PaddedField]
    counts: Dict[str, int]
    capacities: Dict[str, int]
    tensors: List[Tensor]
    leaf_specs: List[LeafSpec]
    dense: Any
    axes: Dict[str, Dict[str, str]]
    matrices: Dict[Tuple[str, str], Tuple[torch.layout, bool]]

    @property
    def names(self) -> List[str]:
        """The path of each of ``tensors``."""
        return [leaf.name for leaf in self.leaf_specs if leaf.dtype is not None]

    @property
    def bounds(self) -> List[Any]:
        """The capacities, and the bounds on indices, that a trace may rely on. Other bounds need another trace."""
        return [self.capacities, self.matrices, *(field[1:] for field in self.fields.values())]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Inputs":
        return self._replace(tensors=list(tensors))


def inputs_from(batch: Batch, padder: Optional[FieldPadder] = None, is_unseen: bool = False) -> Inputs:
    """Take a batch of real rows apart, or a tuple or dict of those, and pad each field."""
    dense, padder = _dense(batch), padder or FieldPadder()
    found = Inputs(batch, named_leaves(dense, "batch", _are_names), {}, {}, {}, [], [], dense, {}, {})
    samples: Dict[int, str] = {}  # The parts of an item have the same `ids`, and share the axis of the graphs.
    originals = dict(members_of(batch)) if dense is not batch else {}
    for path, part in members_of(dense):
        if not has_real_rows(part):
            continue
        padding, is_first = known_padding(part), not found.axes
        own = (padder if is_first else padder.for_part(path))(part, is_unseen)
        axes = found.axes[path] = {axis: axis if is_first else f"{axis} of batch{path}" for axis in own.counts}
        axes["graph"] = samples.setdefault(id(padding.ids) if padding.depth else len(found.axes), axes["graph"])
        found.counts.update({axes[axis]: count for axis, count in own.counts.items()})
        found.capacities.update({axes[axis]: slots for axis, slots in own.capacities.items()})
        for key, field in own.fields.items():
            name = f".{key}" if store_of(key) is None else f"[{store_of(key)!r}].{base_name(key)}"
            found.fields[f"batch{path}{name}"] = field if is_first else _renamed(field, axes)
        if padding.layout.matrices:
            found.matrices.update({(path, key): kind for key, kind in _matrices(originals[path]).items()})
    if len(found.axes) > 1 or "" not in found.axes:
        _pad_beside_graphs(found)
    padded = [(name, found.fields[name].value if name in found.fields else leaf) for name, leaf in found.leaves]
    for name, leaf in padded:
        if isinstance(leaf, Tensor) and leaf.layout != torch.strided:
            raise TraceError(f"{name} is a sparse tensor that the loader did not make. Make it in a transform.")
    tensors = [leaf.contiguous() for _, leaf in padded if isinstance(leaf, Tensor)]
    beside = [(name, holder[key]) for name, holder, key in _beside_fields(batch)]
    specs = specs_of(padded) + [LeafSpec(name, [value] if _is_plain(value) else "") for name, value in beside]
    return found._replace(leaves=found.leaves + beside, tensors=tensors, leaf_specs=specs)


def _beside_fields(batch: Batch) -> List[Tuple[str, dict, str]]:
    """The path, the holder and the name of each attribute that PyG keeps out of the fields, such as ``_scale``."""
    parts = [(path, part) for path, part in members_of(batch) if isinstance(part, BaseData)]
    found = [(path, *each) for path, part in parts for each in compat.attributes_beside_fields(part)]
    return [(f"batch{path}.{key}", holder, key) for path, holder, key in found]


def _is_plain(value: object) -> bool:
    return is_constant(value) or isinstance(value, str)


def _are_names(tree: object) -> bool:
    """Strings beside the graphs are as many as those, and so must be one leaf."""
    return type(tree) is list and bool(tree) and all(isinstance(item, str) for item in tree)


def _dense(batch: Batch) -> Any:
    if not any(has_real_rows(part) and known_padding(part).layout.matrices for part in graphs_in(batch)):
        return batch
    return map_members(lambda part: with_entries(part) if has_real_rows(part) else part, batch)


def _matrices(batch: Batch) -> Dict[str, Tuple[torch.layout, bool]]:
    padding, found = known_padding(batch), {}
    for key, matrix in fields_of(batch).items():
        if key in padding.layout.matrices and is_matrix(matrix):
            if list(matrix.shape[:2]) != padding.matrix_sizes(key, padding.sizes):
                raise TraceError(f"A hook has changed the shape of the sparse field {key!r}. Do that in a transform.")
            found[key] = matrix.layout, matrix.layout != torch.sparse_coo or matrix.is_coalesced()
    return found


def _renamed(field: PaddedField, axes: Dict[str, str]) -> PaddedField:
    known = field.indices
    indices = known and known._replace(end=known.end and axes[known.end], into=tuple(axes[each] for each in known.into))
    return PaddedField(field.value, tuple(each._replace(axis=axes[each.axis]) for each in field.extents), indices)


def _pad_beside_graphs(inputs: Inputs) -> None:
    """Put each tensor that lies beside the graphs of an item, such as a label, on the axis of those graphs."""
    members = dict(members_of(inputs.dense))
    parts = [path for path in inputs.axes if known_padding(members[path]).depth]
    for path, value in members.items():
        if parts and isinstance(value, Tensor) and value.dim():
            axis = inputs.axes[max(parts, key=lambda part: len(commonprefix([part, path])))]["graph"]  # noqa: RUF071
            if len(value) == inputs.counts[axis]:
                padded = filled_up(value.detach(), 0, inputs.capacities[axis])
                inputs.fields[f"batch{path}"] = PaddedField(padded, (Extent(axis, 0),))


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

    batch = map_leaves(symbolic, inputs.dense, _are_names)
    for name, holder, key in _beside_fields(batch):
        holder[key] = holder[key] if _is_plain(holder[key]) else HostValue(name, "is no field")
    parts = {path: part for path, part in members_of(batch) if isinstance(part, BaseData)}
    for part in parts.values():
        forget_host_notes(part)
    for path, axes in inputs.axes.items():
        padding = known_padding(parts[path])
        sizes = {axis: counts[axes[axis]] for axis in padding.sizes}
        compat.set_num_graphs(parts[path], sizes["graph"])
        set_padding(parts[path], dataclasses.replace(padding, sizes=sizes, path=path))
    for (path, key), kind in inputs.matrices.items():
        fields, padding = fields_of(parts[path]), known_padding(parts[path])
        index, value = fields[key]["index"], fields[key]["value"]
        fields[key] = SparseMatrix(index, value, padding.matrix_sizes(key, padding.sizes), *kind)
    return batch


class Edits:
    """What a step does to the fields of its batch, which hooks see afterwards."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.before = self._fields(batch)

    @staticmethod
    def _fields(batch: Batch) -> Dict[Tuple[Optional[str], str], Tuple[Any, Any]]:
        """By the path of their batch and their name. What lies outside PyG objects has only a path."""
        found: Dict[Tuple[Optional[str], str], Any] = {}
        for path, part in members_of(batch):
            if isinstance(part, BaseData):
                found.update({(path, key): value for key, value in flat_fields(part).items()})
            else:
                found.update({(None, name): value for name, value in named_leaves(part, f"batch{path}")})
        return {key: (value, _writes(value)) for key, value in found.items()}

    def __iter__(self) -> Iterator[Tuple[Callable[..., None], str, Any]]:
        """Calls that take the real batch, a key and a value."""
        now = self._fields(self.batch)
        for (path, key), (value, writes) in self.before.items():
            if _writes(value) != writes:
                yield _editor(path, in_place=True), key, value
            if (path, key) not in now and path is not None:
                yield _editor(path), key, None
        for (path, key), (value, _) in now.items():
            if path is not None and ((path, key) not in self.before or value is not self.before[path, key][0]):
                yield _editor(path), key, value


def _writes(value: object) -> Optional[int]:
    if isinstance(value, SparseMatrix):
        return None
    return value.refresh().writes if isinstance(value, Padded) else compat.version_of(value)


def _editor(path: Optional[str], in_place: bool = False) -> Callable[..., None]:
    def edit(batch: Batch, key: str, value: Any) -> None:
        part = None if path is None else dict(members_of(batch))[path]
        if in_place:
            (dict(named_leaves(batch, "batch")) if part is None else flat_fields(part))[key].detach().copy_(value)
        elif value is None and key in fields_of(part):
            del fields_of(part)[key]
        elif value is not None:
            assign(fields_of(part), key, value)

    return edit
