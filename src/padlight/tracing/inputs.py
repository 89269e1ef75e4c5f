"""A batch as the flat, padded tensors that a graph takes, and as what the traced step sees."""

import dataclasses
import functools
from os.path import commonprefix
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, HeteroData
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.fixed_size import FieldPadder, PaddedField, filled_up
from padlight.batching.padding.learned_sizes import LearnedSizes
from padlight.batching.padding.metadata import known_padding, set_padding
from padlight.batching.padding.real_rows import has_real_rows, with_entries
from padlight.batching.schema.field_names import base_name, fields_of, store_of, stores_of
from padlight.batching.schema.layout import Extent
from padlight.batching.schema.matrices import is_matrix
from padlight.batching.schema.nesting import assign, flat_fields
from padlight.batching.schema.trees import (
    attributes_of,
    contents_of,
    graphs_in,
    map_batch,
    map_members,
    members_of,
    set_entry,
)
from padlight.lowering.batch import field_of
from padlight.lowering.sparse import SparseMatrix
from padlight.lowering.strides import may_overlap
from padlight.lowering.tensor import Padded
from padlight.tracing.python_state.stand_ins import Copies
from padlight.tracing.trees import HostValue, LeafSpec, TraceError, forget_host_notes, is_constant, specs_of

_SAME = "the tensor that is "
Leaves = List[Tuple[str, object]]
Graphs = List[Tuple[str, BaseData]]  # The PyG objects in a batch, by path.


class Inputs(NamedTuple):
    """One batch, taken apart into what a traced graph takes.

    Attributes:
        batch: The batch of real rows, as hooks have left it.
        leaves: Its values by path, in the order of ``map_batch``.
        fields: By path, those that have padding, or are a count.
        counts: The real number of rows of each axis.
        capacities: The number of slots of each axis.
        tensors: The padded tensors, in the order of ``leaves``.
        leaf_specs: The name, shape and dtype of each leaf, on which a trace depends.
        dense: The batch as ``leaves`` describes it, with each sparse matrix as a dict of its entries.
        axes: By the path of each batch of real rows, the names that its axes have among ``counts``.
        matrices: By that path and a field's name, the layout of each sparse matrix and whether it is coalesced.
        is_rare: As in ``FixedSize``.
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
    is_rare: bool = False

    @property
    def names(self) -> List[str]:
        """The path of each of ``tensors``."""
        return [leaf.name for leaf in self.leaf_specs if leaf.dtype is not None]

    @property
    def bounds(self) -> List[Any]:
        """The capacities, and the bounds on indices, that a trace may rely on. Other bounds need another trace."""
        return [self.capacities, self.matrices, *(field[1:] for field in self.fields.values())]

    @property
    def has_learned_sizes(self) -> bool:
        """Whether another loader has made the batch, and some dimension of its tensors varies."""
        return not self.axes and any(each.value is not None and each.extents for each in self.fields.values())

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Inputs":
        return self._replace(tensors=list(tensors))


def inputs_from(
    batch: Batch, padder: Optional[FieldPadder] = None, is_unseen: bool = False, sizes: Optional[LearnedSizes] = None
) -> Inputs:
    """Take a batch of real rows apart, or a tuple or dict of those, and pad each field.

    The batch of another loader is padded as ``sizes`` has learned, or without that not at all.
    """
    is_replayed, dense, padder = padder is not None, _dense(batch), padder or FieldPadder()
    leaves, containers = contents_of(dense, "batch")
    leaves = [(name, _plain(leaf)) for name, leaf in leaves]
    graphs = [(path, part) for path, part in containers if isinstance(part, BaseData)]
    found = Inputs(batch, leaves, {}, {}, {}, [], [], dense, {}, {})
    for name, leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.layout != torch.strided:
            raise TraceError(f"{name} is a sparse tensor that the loader did not make. Make it in a transform.")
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
            found.fields[f"batch{path}{_in_graph(key)}"] = field if is_first else _renamed(field, axes)
        if padding.layout.matrices:
            found.matrices.update({(path, key): kind for key, kind in _matrices(originals[path]).items()})
    if len(found.axes) > 1 or "" not in found.axes:
        _pad_beside_graphs(found)
    numbers = [] if found.axes else _numbers_of_graphs(graphs)
    if sizes is not None and not found.axes:
        found = found._replace(
            **sizes([each for each in leaves + numbers if _is_input(each[1])], _cat_dims(graphs))._asdict()
        )
    padded = [(name, found.fields[name].value if name in found.fields else leaf) for name, leaf in leaves + numbers]
    tensors = [leaf.contiguous() for _, leaf in padded if isinstance(leaf, Tensor)]
    beside = [(name, holder[key]) for name, holder, key in _beside_fields(graphs)]
    specs = specs_of(padded) + [LeafSpec(name, [value] if _is_plain(value) else "") for name, value in beside]
    specs += [_with_gradient(name) for name, leaf in leaves if sizes and getattr(leaf, "requires_grad", None) is True]
    specs += _structure(leaves, containers, is_unseen) if is_replayed else []
    return found._replace(leaves=leaves + beside, tensors=tensors, leaf_specs=specs)


def learn_sizes(sizes: LearnedSizes, batches: Iterable[object]) -> None:
    """Have ``sizes`` give all ``batches`` of another loader the same capacities."""
    for batch in batches:
        inputs_from(batch, sizes=sizes)
    sizes.settle()


def _plain(leaf: object) -> object:
    if type(leaf) in (np.float64, np.int64, np.bool_):
        return leaf.item()  # type: ignore[attr-defined]
    return compat.plain_tensor(leaf) if isinstance(leaf, Tensor) else leaf


def _is_input(leaf: object) -> bool:
    return isinstance(leaf, Tensor) or is_constant(leaf)


def _structure(leaves: Leaves, containers: Leaves, is_unseen: bool) -> List[LeafSpec]:
    """What else Python can tell of a batch: its classes, and which of its tensors are one and the same."""
    found, first = [], {id(leaf): name for name, leaf in reversed(leaves)}
    for name, value in (*containers, *leaves):
        if not isinstance(value, Tensor):
            stores = list(stores_of(value)) if isinstance(value, HeteroData) else []
            found.append(LeafSpec(f"the class of {name}", [type(value).__module__, type(value).__qualname__, *stores]))
        elif first[id(value)] != name and not is_unseen:
            found.append(LeafSpec(_SAME + name, first[id(value)]))
        elif vars(value):
            found.append(LeafSpec(f"the attributes of {name}", list(vars(value))))
    return found


def require_plain_writes(inputs: Inputs, edits: Sequence[Sequence[object]]) -> None:
    """A trace has each tensor in dense memory of its own, so its writes would reach other entries than stock's."""
    tensors = {name: x for name, x in (inputs.leaves if edits else ()) if isinstance(x, Tensor) and x.numel()}
    for name in tensors.keys() & {f"batch{key}" for edit, key, _ in edits if edit is _write}:
        x = tensors[name]
        shared = [f"shares memory with {other}" for other, y in tensors.items() if y is not x and may_overlap(x, y)]
        for problem in shared if x.is_contiguous() else ["is not contiguous"]:
            raise TraceError(
                f"The step changes {name} in place, which {problem}. Let the step or the loader clone it, or leave the "
                "strategy unset, to run eagerly on a CPU or GPU."
            )


def _with_gradient(name: str) -> LeafSpec:
    return LeafSpec(f"{name}.requires_grad", True)


def cloned(batch: Batch) -> Batch:
    """A copy for a run that must leave the batch as it is."""
    copies = Copies(lambda x: x.detach().clone().requires_grad_(x.requires_grad))

    def copy_of(leaf: object) -> object:
        return leaf if not isinstance(leaf, Tensor) else copies(leaf) if leaf.layout == torch.strided else leaf.clone()

    with torch.inference_mode(False):
        return map_batch(copy_of, batch)


def _numbers_of_graphs(graphs: Graphs) -> List[Tuple[str, object]]:
    counts = [(f"{path}.num_graphs", compat.stored_num_graphs(part)) for path, part in graphs]
    return [(name, count) for name, count in counts if count is not None]


def _cat_dims(graphs: Graphs) -> Dict[str, int]:
    found = {}
    for path, part in graphs:
        for key, value in fields_of(part).items():
            if isinstance(value, Tensor):
                store = part if store_of(key) is None else part[store_of(key)]
                found[path + _in_graph(key)] = part.__cat_dim__(base_name(key), value, store) or 0
    return found


def _in_graph(key: str) -> str:
    return f".{key}" if store_of(key) is None else f"[{store_of(key)!r}].{base_name(key)}"


def _beside_fields(graphs: Graphs) -> List[Tuple[str, dict, str]]:
    """The path, the holder and the name of each attribute that PyG keeps out of the fields, such as ``_scale``."""
    found = [(path, *each) for path, part in graphs for each in compat.attributes_beside_fields(part)]
    return [(f"{path}.{key}", holder, key) for path, holder, key in found]


def _is_plain(value: object) -> bool:
    return is_constant(value) or isinstance(value, str)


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
    tensors, leaves, made = inputs.tensors[::-1], inputs.leaves[::-1], {}
    shapes = {spec.name: spec.shape for spec in inputs.leaf_specs}

    def symbolic(_: object) -> object:
        name, leaf = leaves.pop()
        if not isinstance(leaf, Tensor):
            plain = leaf if is_constant(leaf) else HostValue(name)
            return field_of(inputs.fields[name], None, counts) if name in inputs.fields else plain
        slots = tensors.pop().detach().requires_grad_() if _with_gradient(name).name in shapes else tensors.pop()
        made[name] = (
            field_of(inputs.fields[name], slots, counts) if name in inputs.fields else Padded(slots, slots.shape)
        )
        for key in shapes.get(f"the attributes of {name}", ()):
            vars(made[name]).setdefault(key, HostValue(name, "has attributes"))
        return made[shapes.get(_SAME + name, name)]

    batch = map_batch(symbolic, inputs.dense)
    graphs = [(path, part) for path, part in contents_of(batch, "batch").containers if isinstance(part, BaseData)]
    for name, holder, key in _beside_fields(graphs):
        holder[key] = holder[key] if _is_plain(holder[key]) else HostValue(name, "is no field")
    for path, part in graphs:
        forget_host_notes(part)
        if f"{path}.num_graphs" in inputs.fields and not inputs.axes:
            compat.set_num_graphs(part, field_of(inputs.fields[f"{path}.num_graphs"], None, counts))
    parts = dict(members_of(batch))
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
    """What a step does to its batch, which hooks see afterwards."""

    def __init__(self, batch: Batch) -> None:
        leaves, containers = contents_of(batch)
        self.tensors = [(path, leaf, _writes(leaf)) for path, leaf in leaves if isinstance(leaf, Tensor)]
        self.containers = [
            (path, each, _entries(each)) for path, each in containers if not _is_in_graph(path, containers)
        ]

    def __iter__(self) -> Iterator[Tuple[Callable[..., None], object, object]]:
        """Calls that take the real batch, a key and a value. Inner ones come first, while their paths still hold."""
        yield from ((_write, path, leaf) for path, leaf, writes in self.tensors if _writes(leaf) != writes)
        for path, container, before in self.containers:
            edit, now = functools.partial(_assign, path), _entries(container)
            yield from ((edit, key, ...) for key in before if key not in now)
            yield from ((edit, key, value) for key, value in now.items() if value is not before.get(key, ...))


def _is_in_graph(path: str, containers: List[Tuple[str, object]]) -> bool:
    outer = (each for each, part in containers if isinstance(part, BaseData))
    return any(path.startswith((f"{each}.", f"{each}[")) for each in outer)


def _entries(container: object) -> Dict[Any, object]:
    if isinstance(container, BaseData):
        return dict(flat_fields(container))
    if isinstance(container, (list, tuple)):
        return dict(enumerate(container))
    return dict(container) if isinstance(container, dict) else attributes_of(container)


def _writes(value: Tensor) -> Optional[int]:
    if isinstance(value, SparseMatrix):
        return None
    return value.refresh().writes if isinstance(value, Padded) else compat.version_of(value)


def _write(batch: Batch, path: str, value: Tensor) -> None:
    dict(contents_of(batch).leaves)[path].detach().copy_(value)


def _assign(path: str, batch: Batch, key: str, value: object) -> None:
    container = dict(contents_of(batch).containers)[path] if path else batch
    if not isinstance(container, BaseData):
        set_entry(container, key, value)
    elif value is not ...:
        assign(fields_of(container), key, value)
    elif key in fields_of(container):
        del fields_of(container)[key]
