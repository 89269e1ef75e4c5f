"""The sizes that every batch is padded to."""

import numbers
from dataclasses import dataclass
from typing import Any, Dict, Iterator, Mapping, Optional, Sequence

LEVELS = ("node", "edge", "graph")


def positive_int(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)


class _FrozenSizes(Mapping[str, int]):
    """Read-only like ``MappingProxyType``, but it can be hashed and sent to a worker."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = dict(sizes)

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __iter__(self) -> Iterator[str]:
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
        num_nodes: Rows of a node-level field. A batch holds at most ``num_nodes - 1`` real nodes.
        num_edges: Columns of ``edge_index``.
        num_graphs: Rows of a graph-level field.
        extra: Sizes of further axes by name, such as ``{"face": 512}``.
    """

    num_nodes: int
    num_edges: int
    num_graphs: int
    extra: Optional[Mapping[str, int]] = None

    def __post_init__(self) -> None:
        for name, least in (("num_nodes", 1), ("num_edges", 1), ("num_graphs", 2)):
            label = f"Budget.{name}, which counts one slot kept for padding,"
            object.__setattr__(self, name, positive_int(label, getattr(self, name), least))
        extra = {axis: positive_int(f"Budget.extra[{axis!r}]", size) for axis, size in (self.extra or {}).items()}
        for level in LEVELS:
            if level in extra:
                raise ValueError(f"Budget.extra names the {level!r} axis. Give its size as num_{level}s.")
        object.__setattr__(self, "extra", _FrozenSizes(extra) if extra else None)

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        batch_size: int,
        *,
        levels: Optional[Mapping[str, str]] = None,
        follow_batch: Optional[Sequence[str]] = None,
        exclude_keys: Optional[Sequence[str]] = None,
    ) -> "Budget":
        """A tight budget for a mean of ``batch_size`` real graphs a step, which holds the largest graph too."""
        from padlight.batching.sizing import choose_budget
        from padlight.batching.sources import open_sources

        (source,) = open_sources({"the dataset": dataset}, levels, follow_batch, exclude_keys)
        return choose_budget([source], batch_size)

    @classmethod
    def from_sizes(cls, sizes: Mapping[str, int]) -> "Budget":
        extra = {axis: size for axis, size in sizes.items() if axis not in LEVELS}
        return cls(sizes["node"], sizes["edge"], sizes["graph"], extra)

    @property
    def sizes(self) -> Dict[str, int]:
        """The size of each axis, by the axis's name."""
        return {"node": self.num_nodes, "edge": self.num_edges, "graph": self.num_graphs, **(self.extra or {})}


def overflow_error(what: str, axis: str, needed: int, size: int, advice: str = "") -> ValueError:
    setting = f"num_{axis}s" if axis in LEVELS else f"extra[{axis!r}]"
    rows = f"{axis}s" if axis in LEVELS else f"{axis!r} rows"
    return ValueError(
        f"{what} has {needed} {rows}, but {setting}={size} holds at most {size - 1} (one slot is kept for padding). "
        f"Raise {setting} to {needed + 1} or more{advice}."
    )
