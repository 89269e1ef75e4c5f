"""Dicts and lists inside a graph's fields, whose entries are batched as fields of their own."""

from typing import Any, Dict, Mapping

from torch import Tensor

from padlight.batching.schema.field_names import base_name, fields_of, store_of, typed_name
from padlight.batching.schema.trees import entries_of


class Inner(str):
    """The name of an entry in a field that is a dict or a list of tensors, such as ``meta['charge']``."""

    outer: str
    key: Any
    is_listed: bool

    def __new__(cls, outer: str, key: Any, is_listed: bool = False) -> "Inner":
        name = super().__new__(cls, f"{outer}[{key!r}]")
        name.outer, name.key, name.is_listed = outer, key, is_listed
        return name

    def __reduce__(self) -> Any:
        return Inner, (self.outer, self.key, self.is_listed)


def inner_name(key: str, entry: Any, is_listed: bool = False) -> str:
    return typed_name(store_of(key), Inner(base_name(key), entry, is_listed))


def outer_name(key: str) -> str:
    """The dict or list that holds an entry. A field's is its own name."""
    return typed_name(store_of(key), getattr(base_name(key), "outer", base_name(key)))


def field_name(key: str) -> str:
    """The graph's own field that holds an entry at any depth, which is what ``exclude_keys`` takes."""
    return field_name(outer_name(key)) if isinstance(base_name(key), Inner) else key


def collated_as(key: str) -> str:
    """The name that PyG passes to ``__inc__`` and ``__cat_dim__``, which is the innermost key of a dict."""
    name = base_name(key)
    if not isinstance(name, Inner):
        return name
    return collated_as(name.outer) if name.is_listed else str(name.key)


def flattened(fields: Any) -> Dict[str, Any]:
    """The items of ``fields``, with the entries of dicts and of lists of tensors as fields of their own."""
    found = {}
    for key, value in fields.items():
        if isinstance(value, Tensor):
            found[key] = value
        elif isinstance(value, Mapping) and value:
            found.update(flattened({inner_name(key, entry): item for entry, item in value.items()}))
        elif isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            found.update(flattened({inner_name(key, entry, True): item for entry, item in enumerate(value)}))
        else:
            found[key] = value
    return found


def flat_fields(graph: Any) -> Dict[str, Any]:
    return flattened(fields_of(graph))


def assign(fields: Any, key: str, value: Any) -> None:
    """Set a field by its flattened name. The containers on the way are copied, as shallow copies share them."""
    name = key if type(key) is str else base_name(key)
    if not isinstance(name, Inner):
        fields[key] = value
        return
    held = _look_up(fields, outer_name(key))
    if name.is_listed:
        assign(fields, outer_name(key), [*(held or ())[: name.key], value, *(held or ())[name.key + 1 :]])
    else:
        assign(fields, outer_name(key), {**(held or {}), name.key: value})


def _look_up(fields: Any, key: str) -> Any:
    name = base_name(key)
    if not isinstance(name, Inner):
        return fields[key] if key in fields else None  # noqa: SIM401
    return dict(entries_of(_look_up(fields, outer_name(key))) or ()).get(name.key)
