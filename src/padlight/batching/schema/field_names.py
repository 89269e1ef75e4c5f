"""Names for the fields and axes of a heterogeneous graph, so that it can be handled like one with many axes."""

from typing import Any, Dict, Iterable, List, Mapping, Optional, Tuple, Union

from torch_geometric.data import HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.data.storage import BaseStorage

LEVELS = ("node", "edge", "graph")
Store = Union[str, Tuple[str, str, str]]  # A node type or an edge type.


class Typed(str):
    """A field such as ``x``, or an axis such as ``node``, of one node or edge type."""

    store: Store
    base: str

    def __new__(cls, store: Store, base: str) -> "Typed":
        name = super().__new__(cls, f"{base}[{store!r}]")
        name.store = store
        name.base = base
        return name

    def __reduce__(self) -> Any:
        return Typed, (self.store, self.base)

    def __repr__(self) -> str:
        return repr((self.store, self.base))  # As users write it in `levels` and `exclude_keys`.


BESIDE = "beside the graphs"  # Stands for the path of all that an item holds besides its graphs, such as a label.


class InPart(Typed):
    """A field or an axis of one of the graphs in a tuple or dict. ``path`` is that graph's, such as ``[0]``."""

    path: str
    name: str

    def __new__(cls, path: str, name: str) -> "InPart":
        found = str.__new__(cls, f"item{path} {name}")
        found.path, found.name, found.base = path, name, base_name(name)
        found.store = store_of(name)  # type: ignore[assignment]
        return found

    def __reduce__(self) -> Any:
        return InPart, (self.path, self.name)

    __repr__ = str.__repr__


def in_part(path: str, name: str) -> str:
    """``name`` within the part at ``path``. All parts share the axis of the graphs."""
    return name if name == "graph" else InPart(path, name)


def in_parts(parts: Mapping[str, Mapping[str, Any]]) -> Dict[str, Any]:
    """Join the parts' values by axis. What lies beside the graphs has no axes of its own."""
    return {in_part(path, k): v for path, values in parts.items() if path != BESIDE for k, v in values.items()}


def of_part(values: Mapping[str, Any], path: str) -> Dict[str, Any]:
    """Those of ``values`` that belong to the part at ``path``, under the names that they have there."""
    return {getattr(k, "name", k): v for k, v in values.items() if getattr(k, "path", path) == path}


def typed_name(store: Optional[Store], name: str) -> str:
    """``name`` within ``store``. None is a homogeneous graph, or the top level of a heterogeneous one."""
    return name if store is None or isinstance(name, Typed) else Typed(store, name)


def base_name(name: str) -> str:
    """Return the name of a field or an axis without its node or edge type, such as ``"x"`` or ``"node"``."""
    return name.base if isinstance(name, Typed) else name


def store_of(name: Optional[str]) -> Optional[Store]:
    """Return the node or edge type that a name belongs to, or None if it has none."""
    return name.store if isinstance(name, Typed) else None


def suffixed(name: str, suffix: str) -> str:
    """Append a suffix to a name and keep its type, as in going from ``node`` to ``node_mask``."""
    return Typed(name.store, f"{name.base}_{suffix}") if isinstance(name, Typed) else f"{name}_{suffix}"


def axis_in(store: Optional[Store], level: str) -> str:
    """The axis that ``level`` means in ``store``. All stores share that of the graphs."""
    return level if level == "graph" else typed_name(store, level)


def own_axis(store: Store) -> str:
    """Return the axis of a node type's nodes, or of an edge type's edges."""
    return Typed(store, "node" if isinstance(store, str) else "edge")


def end_axes(store: Optional[Store]) -> Tuple[str, str]:
    """The node axes that the edges of ``store`` lead from and to."""
    return (own_axis(store[0]), own_axis(store[-1])) if isinstance(store, tuple) else ("node", "node")


def is_store(value: Any) -> bool:
    is_triple = isinstance(value, tuple) and len(value) == 3 and all(isinstance(part, str) for part in value)
    return is_triple or isinstance(value, str)


def as_name(given: Any) -> str:
    """Turn a user's ``"y"`` or ``("paper", "y")`` into a field's name."""
    if isinstance(given, str):
        return given
    if isinstance(given, tuple) and len(given) == 2 and is_store(given[0]) and isinstance(given[1], str):
        return Typed(*given)
    raise TypeError(f"Got {given!r} as a name. Pass a string, or a type and a string, as in ('paper', 'y').")


def meant_by(given: Any, names: Iterable[str]) -> List[str]:
    """Those of ``names`` that a user's name stands for. Without a type, it stands for the field in every store."""
    wanted = as_name(given)
    return [name for name in names if wanted in (name, base_name(name))]


def store_in(graph: BaseData, store: Optional[Store]) -> Union[BaseData, BaseStorage]:
    """The store of a node or edge type, in a graph of either sort."""
    return graph[store] if isinstance(graph, HeteroData) and store is not None else graph


def stores_of(graph: HeteroData) -> Dict[Optional[Store], Any]:
    return dict(zip([None, *graph.node_types, *graph.edge_types], graph.stores))


def fields_of(graph: Any) -> Any:
    """``graph``, to be read and written by the names above: ``[key]``, ``in``, ``del`` and ``items()``."""
    return Fields(graph) if isinstance(graph, HeteroData) else graph


class Fields:
    def __init__(self, graph: HeteroData) -> None:
        self.stores = stores_of(graph)

    def __contains__(self, key: str) -> bool:
        return base_name(key) in self.stores.get(store_of(key), ())

    def __getitem__(self, key: str) -> Any:
        return self.stores[store_of(key)][base_name(key)]

    def __setitem__(self, key: str, value: Any) -> None:
        self.stores[store_of(key)][base_name(key)] = value

    def __delitem__(self, key: str) -> None:
        del self.stores[store_of(key)][base_name(key)]

    def items(self) -> List[Tuple[str, Any]]:
        return [(typed_name(kind, key), value) for kind, store in self.stores.items() for key, value in store.items()]
