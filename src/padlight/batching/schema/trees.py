"""Walking nested dicts, lists, tuples, dataclasses and PyG objects.

Torch's pytrees do not serve here: before torch 2.2 they give no paths, and cannot be told where to stop.
"""

import copy
import dataclasses
from types import MemberDescriptorType, ModuleType
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple, TypeVar

from torch import Tensor
from torch.nn import Module
from torch_geometric.data.data import BaseData

from padlight.batching.schema.field_names import Fields, base_name, fields_of, store_of
from padlight.batching.schema.frames import frame_tensors, is_frame, with_tensors

Tree = TypeVar("Tree")
IsLeaf = Optional[Callable[[Any], bool]]
Entries = List[Tuple[Any, Any]]  # The keys and the items of one container.

_DEEPEST = 6  # How far an object is searched for tensors.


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
    return _copy_with(tree, items)


def _copy_with(tree: Tree, items: List[object]) -> Tree:
    if is_frame(tree):
        return with_tensors(tree, items)
    result = copy.copy(tree)
    holder = fields_of(result) if isinstance(result, BaseData) else result if isinstance(result, dict) else None
    for (key, _), item in zip(list((attributes_of(result) if holder is None else holder).items()), items):
        set_entry(result if holder is None else holder, key, item)
    return result


def attributes_of(value: object) -> Dict[str, object]:
    """Those in an object's dictionary and in its ``__slots__``."""
    members = (pair for kind in type(value).__mro__ if "__slots__" in vars(kind) for pair in vars(kind).items())
    slots = [name for name, each in members if isinstance(each, MemberDescriptorType) and hasattr(value, name)]
    return {**{name: getattr(value, name) for name in slots}, **getattr(value, "__dict__", {})}


def set_entry(container: Any, key: Any, item: object) -> None:
    """Set an item or an attribute, even of a frozen object. An ellipsis deletes it."""
    if isinstance(container, list):
        container[key : None if item is ... else key + 1] = [] if item is ... else [item]
    elif not isinstance(container, (dict, BaseData, Fields)):
        object.__delattr__(container, key) if item is ... else object.__setattr__(container, key, item)
    elif item is ...:
        del container[key]
    else:
        container[key] = item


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


def map_batch(fn: Callable[[Any], object], batch: Tree, outer: Tuple[object, ...] = ()) -> Any:
    """As ``map_leaves``, for what any loader yields. It goes into objects too, and each container keeps its class."""
    entries = _entries_in_batch(batch, outer)
    if entries is None:
        return fn(batch)
    items = [map_batch(fn, item, (*outer, batch)) for _, item in entries]
    if not isinstance(batch, (dict, list, tuple)):
        return _copy_with(batch, items)
    count = len(batch)
    result = _copy_with(batch, items[:count]) if isinstance(batch, dict) else rebuilt(batch, items[:count])
    if type(batch).__dictoffset__ and vars(batch) is batch:
        result.__dict__ = result
    for ((_, name), _), item in zip(entries[count:], items[count:]):
        object.__setattr__(result, name, item)
    return result


class Contents(NamedTuple):
    """The leaves of a batch in the order of ``map_batch``, and its containers from the inside out, all by path."""

    leaves: List[Tuple[str, Any]]
    containers: List[Tuple[str, Any]]


def contents_of(batch: object, path: str = "", outer: Tuple[object, ...] = ()) -> Contents:
    entries, found = _entries_in_batch(batch, outer), Contents([], [])
    for key, item in entries or ():
        for own, inner in zip(found, contents_of(item, path + _in_path(key), (*outer, batch))):
            own += inner
    (found.leaves if entries is None else found.containers).append((path, batch))
    return found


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
    return list(attributes_of(tree).items()) if dataclasses.is_dataclass(tree) and not isinstance(tree, type) else None


def _entries_in_batch(tree: object, outer: Tuple[object, ...]) -> Optional[Entries]:
    """As ``_entries``, and those of any object that holds tensors. ``outer`` has what lies around it."""
    if isinstance(tree, (Tensor, str, int, float, type, ModuleType, Module)) or any(tree is each for each in outer):
        return None
    if any(isinstance(each, BaseData) for each in outer) and not (_holds_tensors(tree) or is_frame(tree)):
        return None
    own = _entries(tree)
    is_plain = own is not None and all(isinstance(each, (dict, list, tuple)) for each in outer)
    entries = list(attributes_of(tree).items()) if own is None else own
    if isinstance(tree, (dict, list, tuple)) and type(tree).__dictoffset__ and vars(tree) is not tree:
        entries += [(_Field((None, name)), value) for name, value in vars(tree).items()]
    if is_plain and not (isinstance(tree, list) and entries):
        return entries
    # Names and the like are as many as the samples, and so must be one leaf.
    kinds = (Tensor, int, float) if is_plain else (Tensor,)
    is_near = len(outer) < _DEEPEST
    inside = (isinstance(x, kinds) or (is_near and _entries_in_batch(x, (*outer, tree))) for _, x in entries)
    return entries if any(inside) else None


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
