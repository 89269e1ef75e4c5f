"""Taking batches and step results apart into tensors, and putting them together again."""

import copy
import dataclasses
from typing import Any, Callable, Iterator, List, NamedTuple, NoReturn, Optional, Tuple

from torch import Tensor
from torch_geometric.data import Batch, HeteroData
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.metadata import padding_of, set_padding
from padlight.batching.schema.nesting import members_of
from padlight.lowering.state import doubt, refuse


class TraceError(RuntimeError):
    """The step does something that a traced step cannot repeat correctly, such as branching on a tensor's value.

    It is raised before any wrong update is made. The message names the module, the line and a remedy.

    Examples:
        >>> import torch, padlight
        >>> try:
        ...     padlight.backward_graph(lambda x: x if x.sum() > 0 else -x, torch.ones(3, requires_grad=True))
        ... except padlight.TraceError as error:
        ...     print(str(error).partition(":")[0])
        The step is not static
    """


def map_leaves(fn: Callable[[Any], Any], tree: Any, is_leaf: Optional[Callable[[Any], bool]] = None) -> Any:
    """A copy of nested dicts, lists, tuples, dataclasses and PyG objects with ``fn`` applied to all else."""
    if isinstance(tree, Tensor) or (is_leaf is not None and is_leaf(tree)):
        return fn(tree)
    if isinstance(tree, BaseData):
        result = copy.copy(tree)
        for store in result.stores:
            for key, value in list(store.items()):
                store[key] = map_leaves(fn, value, lambda x: _is_whole(x) or bool(is_leaf and is_leaf(x)))
        return result
    if isinstance(tree, dict):
        return {key: map_leaves(fn, value, is_leaf) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(fn, item, is_leaf) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)
        vars(result).update(map_leaves(fn, vars(tree), is_leaf))
        return result
    return fn(tree)


def named_leaves(tree: Any, name: str, is_leaf: Optional[Callable[[Any], bool]] = None) -> List[Tuple[str, Any]]:
    """The leaves in the order of ``map_leaves``, each with its path."""
    if isinstance(tree, BaseData):
        types = [None, *tree.node_types, *tree.edge_types] if isinstance(tree, HeteroData) else [None]
        leaves = []
        for kind, store in zip(types, tree.stores):
            for key, value in store.items():
                path = f"{name}.{key}" if kind is None else f"{name}[{kind!r}].{key}"
                leaves += _leaves_of_field(value, path)
        return leaves
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = vars(tree)
    if isinstance(tree, (dict, list, tuple)) and not (is_leaf is not None and is_leaf(tree)):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [leaf for key, item in items for leaf in named_leaves(item, f"{name}[{key!r}]", is_leaf)]
    return [(name, tree)]


def tensors_in(tree: Any) -> List[Tensor]:
    """Return the tensors among the leaves of ``tree``, in the order of ``map_leaves``."""
    return [leaf for _, leaf in named_leaves(tree, "") if isinstance(leaf, Tensor)]


def _leaves_of_field(value: Any, path: str) -> List[Tuple[str, Any]]:
    if _is_whole(value):
        return [(path, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in items for leaf in _leaves_of_field(item, f"{path}[{key!r}]")]


def _is_whole(field: Any) -> bool:
    return not _holds_tensors(field)


def _holds_tensors(field: Any) -> bool:
    """Return whether a field is a container of tensors. Any other container, such as a list of names, is one leaf."""
    if not isinstance(field, (dict, list, tuple)):
        return False
    items = field.values() if isinstance(field, dict) else field
    return any(isinstance(item, Tensor) or _holds_tensors(item) for item in items)


def is_constant(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, (int, float))


class LeafSpec(NamedTuple):
    """What a trace depends on in one input: the shape and dtype of a tensor, or in ``shape`` a constant's value."""

    name: str
    shape: Any
    dtype: Any = None


def specs_of(leaves: List[Tuple[str, Any]]) -> List[LeafSpec]:
    return [
        LeafSpec(name, leaf.shape, leaf.dtype)
        if isinstance(leaf, Tensor)
        else LeafSpec(name, leaf if is_constant(leaf) else "")
        for name, leaf in leaves
    ]


class HostValue:
    """Stands in a traced step for an input that is no tensor. It can be passed on and returned, but not read."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def refuse(self, *args: Any) -> NoReturn:
        refuse(*self._refusal())

    def __len__(self) -> int:
        """A list that is only extended by it needs no values, which the next run will know."""
        doubt(*self._refusal())
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter([self] * len(self))

    def _refusal(self) -> Tuple[str, str]:
        problem = f"it reads {self.name}, which is no tensor and changes from batch to batch"
        return problem, "Use it in a hook such as on_train_batch_end, or keep what the step needs in a tensor"


_BINARY = "add sub mul truediv floordiv mod pow and or"
_OTHERS = "bool int float index str format getitem contains eq ne lt le gt ge neg hash"
for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(HostValue, f"__{_name}__", HostValue.refuse)


def forget_host_notes(batch: Any) -> None:
    """Remove what is true of this one batch only, so that a trace cannot keep it."""
    padding = padding_of(batch)
    if padding is not None:
        set_padding(batch, dataclasses.replace(padding, ids=None, counts=None, copy_of=None, source=None, cuts={}))
    if isinstance(batch, Batch):
        compat.set_graph_boundaries(batch, None, None)


def restore_host_notes(batch: Any, result: Any) -> None:
    """Give a batch that the step returned the notes of the ``batch`` that went in."""
    if isinstance(result, BaseData) and not isinstance(batch, BaseData):
        part = getattr(padding_of(result), "path", None)
        if part:
            restore_host_notes(dict(members_of(batch))[part], result)
    elif isinstance(result, BaseData) and type(result) is type(batch):
        compat.copy_graph_boundaries(batch, result)
        padding = padding_of(batch)
        if padding is not None:
            set_padding(result, padding)
    elif isinstance(result, (dict, list, tuple)):
        for item in result.values() if isinstance(result, dict) else result:
            restore_host_notes(batch, item)
