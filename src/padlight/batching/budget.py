"""The sizes that every batch is padded to."""

from dataclasses import dataclass
from typing import Any, Dict, Iterator, Mapping, Optional, Sequence, Union

import torch

from padlight.batching.planning.sizing import GraphSubset, choose_sizes, serve_as_well
from padlight.batching.planning.sources import Graphs, ReadOptions, open_sources
from padlight.batching.schema.field_names import (
    LEVELS,
    InPart,
    Store,
    as_name,
    base_name,
    in_parts,
    is_store,
    of_part,
    own_axis,
    store_of,
    typed_name,
)
from padlight.batching.schema.missing_types import EmptyStores
from padlight.batching.schema.trees import entries_of, members_of
from padlight.utils.arguments import positive_int

DEFAULT_BATCH_SIZE = 32
_SIZES = ("num_nodes", "num_edges", "extra")


class _FrozenSizes(Mapping[Any, int]):
    """Read-only like ``MappingProxyType``, but it can be hashed and sent to a worker."""

    def __init__(self, sizes: Mapping[Any, int]) -> None:
        self._sizes = dict(sizes)

    def __getitem__(self, axis: Any) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __hash__(self) -> int:
        return hash(frozenset(self._sizes.items()))

    def __repr__(self) -> str:
        return repr(self._sizes)


@dataclass(frozen=True)
class Budget:
    """Sizes of the padded tensors. One slot of each axis is kept for padding, and is counted here.

    Args:
        num_nodes: Rows of a node-level field. A batch holds at most ``num_nodes - 1`` real nodes. For
            ``HeteroData``, a dict by node type.
        num_edges: Columns of ``edge_index``. For ``HeteroData``, a dict by edge type.
        num_graphs: Rows of a graph-level field.
        extra: Sizes of further axes by name, such as ``{"face": 512}``. A key such as ``("paper", "face")``
            sizes the axis of one type only.

    Examples:
        >>> from padlight import Budget
        >>> budget = Budget(num_nodes=512, num_edges=1024, num_graphs=33)  # For up to 32 real graphs.
        >>> budget.num_nodes
        512
        >>> Budget({"paper": 64}, {("paper", "cites", "paper"): 256}, num_graphs=9).num_nodes
        {'paper': 64}
    """

    num_nodes: Union[int, Mapping[Any, int]]
    num_edges: Union[int, Mapping[Any, int]]
    num_graphs: int
    extra: Optional[Mapping[Any, int]] = None

    def __post_init__(self) -> None:
        if isinstance(self.num_nodes, Mapping) != isinstance(self.num_edges, Mapping):
            raise ValueError(
                f"Budget got num_nodes={self.num_nodes!r} and num_edges={self.num_edges!r}. Pass two integers, or for "
                "HeteroData a dict by node type and a dict by edge type."
            )
        for level, least in zip(LEVELS, (1, 1, 2)):
            sizes = level_sizes(level, getattr(self, f"num_{level}s"), least, "Budget.")
            by_type = _FrozenSizes({store_of(axis): size for axis, size in sizes.items()})
            object.__setattr__(self, f"num_{level}s", sizes.get(level, by_type))
        extra = {
            as_name(axis): positive_int(f"Budget.extra[{axis!r}]", size) for axis, size in (self.extra or {}).items()
        }
        for level in LEVELS:
            if level in map(base_name, extra):
                raise ValueError(f"Budget.extra names the {level!r} axis. Give its size as num_{level}s.")
        object.__setattr__(self, "extra", _FrozenSizes(extra) if extra else None)

    @classmethod
    def from_dataset(
        cls,
        dataset: Graphs,
        batch_size: int,
        *,
        levels: Optional[Mapping[Any, str]] = None,
        follow_batch: Optional[Sequence[Any]] = None,
        exclude_keys: Optional[Sequence[Any]] = None,
    ) -> "Budget":
        """Choose a tight budget for a dataset, which also holds its largest graph.

        Args:
            dataset: A PyG or torch dataset, or a list of graphs. It is read once.
            batch_size: The mean number of real graphs in a step.
            levels: A field's level, where its sizes do not settle it. See ``pad``.
            follow_batch: Fields that get a batch vector of their own, as in PyG.
            exclude_keys: Fields to leave out.

        Examples:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from padlight import Budget
            >>> graphs = [Data(x=torch.ones(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3, 4, 5)]
            >>> Budget.from_dataset(graphs, batch_size=2).num_nodes > 5
            True
        """
        (source,) = open_sources({"the dataset": dataset}, ReadOptions(levels, follow_batch, exclude_keys))
        return choose_budget([GraphSubset(source, source.table.ids)], batch_size)

    @classmethod
    def from_sizes(cls, sizes: Mapping[str, int], empty_stores: Optional[EmptyStores] = None) -> "Budget":
        """Make a budget from the size of each axis, as ``sizes`` returns them.

        With ``empty_stores``, the budget can fill in a type that all graphs of a batch lack.
        """
        paths = list(dict.fromkeys(axis.path for axis in sizes if isinstance(axis, InPart)))
        if paths:
            types: Any = empty_stores or {}
            own = {path: {key[1]: fields for key, fields in types.items() if key[0] == path} for path in paths}
            return PartBudgets({path: Budget.from_sizes(of_part(sizes, path), own[path]) for path in paths})
        extra = {axis: size for axis, size in sizes.items() if base_name(axis) not in LEVELS}
        nodes, edges = (
            {store_of(a): n for a, n in sizes.items() if base_name(a) == level} for level in ("node", "edge")
        )
        budget = cls(sizes.get("node", nodes), sizes.get("edge", edges), sizes["graph"], extra)
        object.__setattr__(budget, "_blanks", empty_stores)
        return budget

    @property
    def sizes(self) -> Dict[str, int]:
        """The size of each axis, by the axis's name."""
        sizes: Dict[str, int] = {}
        for level, given in zip(LEVELS, (self.num_nodes, self.num_edges, self.num_graphs)):
            by_type = given if isinstance(given, Mapping) else {None: given}
            sizes.update({typed_name(store, level): size for store, size in by_type.items()})
        return {**sizes, **(self.extra or {})}


class PartBudgets(Budget):
    """A budget for each graph of a tuple or dict. Index it as an item is, as in ``budget[0].num_nodes``."""

    parts: Mapping[str, Budget]  # By path.

    def __init__(self, parts: Mapping[str, Budget]) -> None:
        if len({part.num_graphs for part in parts.values()}) != 1:
            raise ValueError(f"The budgets {list(parts.values())} differ in num_graphs. Give all parts the same.")
        by_part = {name: {path: getattr(part, name) for path, part in parts.items()} for name in _SIZES}
        vars(self).update({name: _FrozenSizes(sizes) for name, sizes in by_part.items()})
        vars(self).update(parts=dict(parts), num_graphs=next(iter(parts.values())).num_graphs)

    def __getitem__(self, key: Any) -> Budget:
        start = f"[{key!r}]"
        inside = {path[len(start) :]: part for path, part in self.parts.items() if path.startswith(start)}
        if not inside:
            raise IndexError(f"There is no graph at {start}. The parts are {list(self.parts)}.")
        return inside.get("") or PartBudgets(inside)

    def __repr__(self) -> str:
        return " and ".join(f"{part} for {path}" for path, part in self.parts.items())

    @property
    def sizes(self) -> Dict[str, int]:
        return in_parts({path: part.sizes for path, part in self.parts.items()})


def as_budget(given: Any) -> Any:
    """Turn a user's tuple or dict of budgets into one. None may stand where an item has no graph."""
    parts = {path: part for path, part in members_of(given) if part is not None}
    are_budgets = entries_of(given) and parts and all(isinstance(part, Budget) for part in parts.values())
    return PartBudgets(parts) if are_budgets else given


def level_sizes(level: str, given: Any, least: int = 1, owner: str = "") -> Dict[str, int]:
    """The axes and sizes that a user's ``num_<level>s`` stands for."""
    name, note = f"{owner}num_{level}s", ", which counts one slot kept for padding,"
    if level == "graph" or not isinstance(given, Mapping):
        return {level: positive_int(name + note, given, least)}
    if level == "edge":  # YAML has no tuples for keys, so it takes PyG's other spelling.
        given = {tuple(k.split("__")) if isinstance(k, str) and k.count("__") == 2 else k: n for k, n in given.items()}
    for store in given:
        if not is_store(store) or base_name(own_axis(store)) != level:
            example = "'paper'" if level == "node" else "('author', 'writes', 'paper') or 'author__writes__paper'"
            raise ValueError(f"{name} has the key {store!r}. Its keys are {level} types, such as {example}.")
    return {own_axis(store): positive_int(f"{name}[{store!r}]{note}", size, least) for store, size in given.items()}


def types_of(budget: Any) -> EmptyStores:
    """Return the node and edge types that batches of this budget have, whether or not their graphs do."""
    if isinstance(budget, PartBudgets):
        by_path: Any = {(path, k): v for path, part in budget.parts.items() for k, v in types_of(part).items()}
        return by_path
    if not isinstance(budget, Budget) or not isinstance(budget.num_nodes, Mapping):
        return {}
    assert isinstance(budget.num_edges, Mapping)
    empty_stores: Dict[Store, Optional[Dict[str, Any]]] = dict.fromkeys(budget.num_nodes)
    empty_stores.update({store: {"edge_index": torch.empty(2, 0, dtype=torch.long)} for store in budget.num_edges})
    return {**empty_stores, **(getattr(budget, "_blanks", None) or {})}


def choose_budget(
    subsets: Sequence[GraphSubset],
    batch_size: int,
    fixed: Optional[Mapping[str, int]] = None,
    without_outliers: bool = False,
    earlier: Optional[Budget] = None,
) -> Budget:
    """Choose the budget for ``subsets``. The arguments are those of ``choose_sizes``.

    Other sizes would have the step compiled again, so an ``earlier`` budget stays while it serves as well.
    """
    sizes = choose_sizes(subsets, batch_size, fixed, without_outliers)
    if earlier is not None and serve_as_well(earlier.sizes, sizes, subsets, batch_size):
        return earlier
    return Budget.from_sizes(sizes, subsets[0].source.table.empty_stores)
