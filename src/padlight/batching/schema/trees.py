"""Walking nested dicts, lists, tuples, dataclasses and PyG objects.

Torch's pytrees do not serve here: before torch 2.2 they give no paths, and cannot be told where to stop.
"""

import copy
import dataclasses
from typing import Any, Callable, List, Optional, Tuple, TypeVar

from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight.batching.schema.field_names import base_name, fields_of, store_of
from padlight.batching.schema.frames import frame_tensors, is_frame, with_tensors

Tree = TypeVar("Tree")
IsLeaf = Optional[Callable[[Any], bool]]
Entries = List[Tuple[Any, Any]]  # The keys and the items of one container.


class _Field(tuple):
    """The key of a PyG object's field: its store and its name."""


def entries_of(tree: object) -> Optional[Entries]:
    """Those of a dict, a list or a tuple. None for anything else, such as the micro-batches of a call."""
    is_named_tuple = isinstance(tree, tuple) and hasattr(tree, "_make")
    is_plain = type(tree) in (list, tuple) or isinstance(tree, dict) or is_named_tuple
    return _entries(tree) if is_plain else None


def rebuilt(tree: Any, items: List[Any]) -> Any:
    """A container like ``tree`` that holds other ``items``."""
    if isinstance(tree, dict):
        return dict(zip(tree, items))
    if isinstance(tree, (list, tuple)):
        return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    if is_frame(tree):
        return with_tensors(tree, items)
    result = copy.copy(tree)
    holder = fields_of(result) if isinstance(result, BaseData) else vars(result)
    for (key, _), item in zip(list(holder.items()), items):
        holder[key] = item
    return result


def map_leaves(fn: Callable[[Any], object], tree: Tree, is_leaf: IsLeaf = None) -> Any:
    """A copy of ``tree`` with ``fn`` applied to all that is no container, or that ``is_leaf``."""
    entries = None if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)) else _entries(tree)
    if entries is None:
        return fn(tree)
    inside = _inside(tree, is_leaf)
    return rebuilt(tree, [map_leaves(fn, item, inside) for _, item in entries])


def keyed_leaves(tree: object, is_leaf: IsLeaf = None) -> List[Tuple[tuple, Any]]:
    """The leaves in the order of ``map_leaves``, each with the keys that lead to it."""
    entries = None if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)) else _entries(tree)
    if entries is None:
        return [((), tree)]
    inside = _inside(tree, is_leaf)
    return [((key, *keys), leaf) for key, item in entries for keys, leaf in keyed_leaves(item, inside)]


def named_leaves(tree: object, name: str, is_leaf: IsLeaf = None) -> List[Tuple[str, Any]]:
    """The same, each with its path after ``name``, such as ``batch[0].x``."""
    return [(name + "".join(map(_in_path, keys)), leaf) for keys, leaf in keyed_leaves(tree, is_leaf)]


def column_name(name: str, keys: tuple) -> str:
    """What a file calls a leaf, such as ``output_paper``."""
    return "_".join([name, *("__".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in keys)])


def tensors_in(tree: object) -> List[Tensor]:
    return [leaf for _, leaf in keyed_leaves(tree) if isinstance(leaf, Tensor)]


def members_of(tree: object) -> List[Tuple[str, Any]]:
    """What a loader's tuples and dicts hold, such as graphs and labels, each with a path such as ``[0]['anchor']``."""
    return named_leaves(tree, "", _is_member)


def map_members(fn: Callable[[Any], object], tree: Tree) -> Tree:
    return map_leaves(fn, tree, _is_member)


def graphs_in(tree: object) -> List[BaseData]:
    """The graphs or batches among those, or ``tree`` itself if it is one."""
    return [member for _, member in keyed_leaves(tree, _is_member) if isinstance(member, BaseData)]


def map_graphs(fn: Callable[[BaseData], object], tree: Tree) -> Tree:
    return map_members(lambda member: fn(member) if isinstance(member, BaseData) else member, tree)


def _entries(tree: object) -> Optional[Entries]:
    if isinstance(tree, dict):
        return list(tree.items())
    if isinstance(tree, (list, tuple)):
        return list(enumerate(tree))
    if isinstance(tree, BaseData):
        return [(_Field((store_of(key), base_name(key))), value) for key, value in fields_of(tree).items()]
    if is_frame(tree):
        return list(frame_tensors(tree).items())
    return list(vars(tree).items()) if dataclasses.is_dataclass(tree) and not isinstance(tree, type) else None


def _in_path(key: object) -> str:
    if not isinstance(key, _Field):
        return f"[{key!r}]"
    return f".{key[1]}" if key[0] is None else f"[{key[0]!r}].{key[1]}"


def _inside(tree: object, is_leaf: IsLeaf) -> IsLeaf:
    """In a PyG object, a container without tensors, such as a list of names, is one leaf."""
    if not isinstance(tree, BaseData):
        return is_leaf
    return lambda field: not (_holds_tensors(field) or is_frame(field)) or bool(is_leaf and is_leaf(field))


def _holds_tensors(field: object) -> bool:
    items = field.values() if isinstance(field, dict) else field if isinstance(field, (list, tuple)) else ()
    return set(map(type, items)) != {str} and any(isinstance(item, Tensor) or _holds_tensors(item) for item in items)


def _is_member(tree: object) -> bool:
    return entries_of(tree) is None
