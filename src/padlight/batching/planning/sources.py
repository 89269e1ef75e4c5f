"""Reading datasets once at set-up: whole if they are in memory, otherwise for their sizes alone."""

import hashlib
import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import (
    Any,
    ContextManager,
    Dict,
    Iterable,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Union,
)

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.spare_rows import PaddingNeeds
from padlight.batching.planning.snapshot import Snapshot, in_place_error, undoing_writes
from padlight.batching.schema.collated import collated_table
from padlight.batching.schema.field_names import base_name
from padlight.batching.schema.fingerprint import Fingerprint
from padlight.batching.schema.layout import Layout, count_rows
from padlight.batching.schema.levels import settle_layout
from padlight.batching.schema.missing_types import EmptyStores
from padlight.batching.schema.stored_graphs import fingerprint_of, is_in_memory, outline_of, selections_of
from padlight.batching.schema.table import Table, join_measurements
from padlight.batching.schema.tabulate import tabulate
from padlight.utils.progress import progress_bar
from padlight.utils.randomness import seeded

Graphs = Union[torch.utils.data.Dataset, Sequence[Data], Sequence[HeteroData]]
_CHUNK = 256
_STREAM_SAMPLE = 4 * _CHUNK
_DRAWS = 32  # A graph that a random transform leaves empty this many times is taken to be empty.


@dataclass
class Source:
    """What set-up has learned of one dataset. ``counts`` has each graph's number of rows on each axis."""

    dataset: Any
    table: Table  # With values only if the dataset is in memory.
    layout: Layout
    counts: Dict[str, np.ndarray]
    exclude_keys: Tuple[str, ...]
    in_memory: bool
    outline: Fingerprint
    fingerprint: Fingerprint
    sizes_known: bool = True  # False for a stream, and for a transform that draws new sizes on every read.
    drawn: Tuple[str, ...] = ()  # The fields that differ between two reads of a graph.
    writes_add_up: bool = False  # Whether each read changes the stored graph further, as `data.x -= 1` does.

    @cached_property
    def hashes(self) -> Dict[str, np.ndarray]:
        """A hash of each graph, for each field that is read alike every time. A stream has none."""
        return {} if self.is_stream else {k: found for k, found in self.table.hashes().items() if k not in self.drawn}

    def contents(self, count: Optional[int] = None) -> Dict[str, str]:
        """A digest of every value of each field that repeats, as it was at set-up, in the first ``count`` graphs."""
        return {
            str(key): hashlib.sha256(found[:count].tobytes()).hexdigest()[:16] for key, found in self.hashes.items()
        }

    @cached_property
    def digest(self) -> str:
        return self.table.digest()

    def has_same_outline(self) -> bool:
        """Whether the dataset has the length, parts and transforms that it had. This looks at no graph."""
        return outline_of(self.dataset) == self.outline

    def is_current(self) -> bool:
        """Whether the dataset is as it was read. The values of a lazy one do not count, as each pass reads them."""
        return self.has_same_outline() and self.fingerprint_at(None) == self.fingerprint

    def fingerprint_at(self, ids: Optional[np.ndarray]) -> Fingerprint:
        """Return the fingerprint that the graphs at ``ids`` have now. None stands for all."""
        return fingerprint_of(self.dataset, ids, self.exclude_keys)

    def undoing_writes(self) -> ContextManager[Snapshot]:
        """Any read of the dataset that does not serve a batch belongs inside this."""
        return undoing_writes({self.table.name: self.dataset}, self.writes_add_up)

    def require_free_reads(self, reason: str) -> None:
        """Call before reads that stock might not make, such as those ahead in a pass that ends early."""
        if self.writes_add_up:
            raise in_place_error(self.table.name, f"extra reads {reason} would change some too often")

    def read_again(self, ids: Sequence[int], draw: int = 0) -> List[BaseData]:
        with seeded(0, 1 + draw):
            return [self.dataset[index] for index in ids]

    def changed_fields(self, again: Table) -> Tuple[str, ...]:
        """Return the fields in which the graphs that were read ``again`` differ from those at set-up."""
        found = again.hashes()
        return tuple(key for key, held in self.hashes.items() if not np.array_equal(held[again.ids], found[key]))

    def lacks_nodes(self, counts: Mapping[str, np.ndarray]) -> np.ndarray:
        """For each graph, whether it is empty. A second node set counts, and so does any type."""
        return (np.sum([rows for axis, rows in counts.items() if axis != "graph"], 0) == 0) & self._has_node_set

    @cached_property
    def _has_node_set(self) -> bool:
        levels = {base_name(field.level) for field in self.layout.fields.values()}
        return self.table.has_nodes and bool(self.table.num_nodes.any() or levels & {"node", "edge"})

    @cached_property
    def empty(self) -> List[int]:
        """The graphs without nodes, but not those that an augmentation happened to empty."""
        found: List[int] = np.flatnonzero(self.lacks_nodes(self.counts)).tolist()
        if found and not self.sizes_known and not self.is_stream:
            with self.undoing_writes():
                for draw in range(_DRAWS):
                    found = [index for index, graph in zip(found, self.read_again(found, draw)) if not graph.num_nodes]
        return found

    def tabulate(self, graphs: Sequence[BaseData], ids: Sequence[int]) -> Table:
        """Make a table of newly read ``graphs``, which must have the fields and types that set-up found."""
        table = tabulate(graphs, self.table.name, ids, self.exclude_keys, self.table.specs, self.table.empty_stores)
        for store in (table.empty_stores or {}).keys() - set(self.layout.stores):
            raise ValueError(
                f"{table.name} now has the type {store!r}, which it did not show at set-up. Give it to the first "
                "graph too, with no rows."
            )
        # Whether a store states its `num_nodes` must not change from batch to batch.
        return replace(table, empty_stores=self.table.empty_stores)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def goes_on(self) -> bool:
        """Whether it is a stream with more graphs than the table shows."""
        return self.is_stream and len(self.table) == _STREAM_SAMPLE

    def axes(self) -> List[str]:
        """Return the axes in the order that plans use, which has the graphs first."""
        return sorted(self.counts, key=lambda axis: axis != "graph")

    def needs(self) -> PaddingNeeds:
        return PaddingNeeds(self.layout, self.table.has_nodes)

    def counts_at(self, positions: Optional[np.ndarray]) -> Dict[str, np.ndarray]:
        return self.counts if positions is None else {axis: rows[positions] for axis, rows in self.counts.items()}


class ReadOptions(NamedTuple):
    """How datasets are read. The first three are the arguments of ``pad`` with those names."""

    levels: Optional[Mapping[Any, str]] = None
    follow_batch: Optional[Sequence[Any]] = None
    exclude_keys: Optional[Sequence[Any]] = None
    num_workers: int = 0
    shows_progress: bool = False


def open_sources(
    datasets: Mapping[str, Any],
    options: ReadOptions,
    empty_stores: Optional[EmptyStores] = None,
    current: Optional[Mapping[str, Source]] = None,
) -> List[Source]:
    """Read and check the named datasets, and settle one layout for them all. Each gets the types of all.

    Those that have a ``current`` source are not read again.
    """
    with undoing_writes(datasets) as snapshot:
        sources = _open(datasets, options, empty_stores, current or {})
        has_written = snapshot.is_altered()
        sources = [source if source.in_memory else _with_what_repeats(source, has_written) for source in sources]
        if any(source.writes_add_up for source in sources):
            snapshot.restore()
    for source in sources:
        is_new = not source.in_memory and source.table.name not in (current or {})
        if is_new and (has_written or source.writes_add_up):
            _require_undone(source, options.num_workers)
    return sources


def _require_undone(source: Source, num_workers: int) -> None:
    """Refuse a dataset that remembers the reads of set-up out of a snapshot's sight, as in an ``lru_cache``."""
    table = source.table
    with source.undoing_writes() as snapshot:
        parts = _read(source.dataset, table.name, source.exclude_keys, num_workers, False, table.empty_stores)
        if snapshot.is_altered():  # It writes again to what has been put back.
            return
    before, again = table.hashes(), join_measurements(parts).hashes()
    keys = before if source.writes_add_up else source.hashes
    if not all(np.array_equal(before[key], again[key]) for key in keys):
        raise in_place_error(table.name)


def _open(
    datasets: Mapping[str, Graphs],
    options: ReadOptions,
    empty_stores: Optional[EmptyStores],
    current: Mapping[str, Source],
) -> List[Source]:
    levels, follow_batch, exclude_keys, num_workers, progress = options
    for argument, keys in (("follow_batch", follow_batch), ("exclude_keys", exclude_keys)):
        if isinstance(keys, str):
            raise TypeError(f"{argument} takes a list of field names. Pass [{keys!r}].")
    excluded = tuple(exclude_keys or ())
    current = {name: source for name, source in current.items() if source.exclude_keys == excluded}
    parts = [
        [current[name].table] if name in current else _read(dataset, name, excluded, num_workers, progress)
        for name, dataset in datasets.items()
    ]
    if len({part.empty_stores is None for chunks in parts for part in chunks}) > 1:
        raise TypeError(f"There are both Data and HeteroData in {' and '.join(datasets)}. Use one of the two.")
    types = {**(empty_stores or {}), **_types_in(itertools.chain(*parts))}
    tables = []
    for (name, dataset), chunks in zip(datasets.items(), parts):
        if any(part.empty_stores is not None and part.empty_stores.keys() != types.keys() for part in chunks):
            chunks = _read(dataset, name, excluded, num_workers, progress, {**types, **_types_in(chunks)})
        tables.append(chunks[0] if is_in_memory(dataset) else join_measurements(chunks))
    shared = settle_layout(tables, levels or {}, follow_batch or ())
    sources = []
    for (name, dataset), table in zip(datasets.items(), tables):
        layout = shared.restricted_to(table)
        known, in_memory = current.get(name), is_in_memory(dataset)
        fingerprint = known.fingerprint if known else fingerprint_of(dataset, None, excluded)
        counts = count_rows(table, layout)
        sources.append(Source(dataset, table, layout, counts, excluded, in_memory, outline_of(dataset), fingerprint))
    return sources


def _types_in(tables: Iterable[Table]) -> EmptyStores:
    return {store: fields for table in tables for store, fields in (table.empty_stores or {}).items()}


def _read(
    dataset: Any,
    name: str,
    exclude_keys: Tuple[str, ...],
    num_workers: int,
    progress: bool,
    empty_stores: Optional[EmptyStores] = None,
) -> List[Table]:
    """Consecutive parts of the dataset, which may differ in their types."""

    def scanning(total: Optional[int], **options: Any) -> Any:
        return progress_bar(f"Scanning {name}", total, progress, unit=" graphs", **options)

    if isinstance(dataset, IterableDataset):
        held = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, Iterator)]
        items = iter(dataset)
        graphs = list(scanning(None, iterable=itertools.islice(items, _STREAM_SAMPLE)))
        table = tabulate(graphs, name, None, exclude_keys, None, empty_stores)
        is_held = any(items is value for value in getattr(dataset, "__dict__", {}).values())
        if is_held or (held and _reads_on(dataset, held, table, exclude_keys)):
            raise TypeError(
                f"The __iter__ of {name} goes on with an iterator that it holds, so training would miss the graphs "
                "that set-up reads. Let __iter__ start from the first graph each time."
            )
        return [table]
    if isinstance(dataset, (BaseData, str, Mapping)) or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"Got a {type(dataset).__name__} as {name}. Pass a PyG or torch dataset, or a list of Data objects."
        )
    collated = collated_table(dataset, name, exclude_keys) if is_in_memory(dataset) else None
    if collated is not None:
        return [collated]
    if is_in_memory(dataset) or len(dataset) == 0:
        graphs = list(scanning(len(dataset), iterable=_stored_graphs(dataset)))
        return [tabulate(graphs, name, None, exclude_keys, None, empty_stores)]
    with scanning(len(dataset)) as bar:
        graphs = []
        with seeded(0):
            for index in range(min(len(dataset), _CHUNK)):
                graphs.append(dataset[index])
                bar.update()
        tables = [tabulate(graphs, name, None, exclude_keys, None, empty_stores).measurements()]
        rest: Iterable[Table] = DataLoader(
            _Measure(dataset, tables[0], exclude_keys),  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(_CHUNK, len(dataset), _CHUNK),
            num_workers=num_workers if len(dataset) > _CHUNK else 0,
            generator=torch.Generator(),
        )
        for table in rest:
            tables.append(table)
            bar.update(len(table))
    return tables


def _stored_graphs(dataset: Graphs) -> Iterator[BaseData]:
    (stored, indices), *others = selections_of(dataset)
    if isinstance(stored, InMemoryDataset) and indices is not None and not others:
        return map(compat.with_own_cache(stored).get, indices.tolist())
    return map(dataset.__getitem__, range(len(dataset)))  # type: ignore[arg-type]


@dataclass
class _Measure:
    dataset: Any
    first: Table
    exclude_keys: Tuple[str, ...]

    def __getitem__(self, start: int) -> Table:
        ids = range(start, min(start + _CHUNK, len(self.dataset)))
        with seeded(start):  # So that a rare augmentation hits the same graphs at every set-up.
            graphs = [self.dataset[index] for index in ids]
        return tabulate(
            graphs, self.first.name, ids, self.exclude_keys, self.first.specs, self.first.empty_stores
        ).measurements()


def _reads_on(stream: Any, held: List[Any], start: Table, exclude_keys: Tuple[str, ...]) -> bool:
    """Whether a stream keeps one of the iterators that it ``held``, and begins with another graph the second time."""
    first = list(itertools.islice(stream, 1))
    if not any(value is each for value in vars(stream).values() for each in held):
        return False
    if not first:
        return True
    before, again = (
        start.hashes(),
        tabulate(first, start.name, None, exclude_keys, start.specs, start.empty_stores).hashes(),
    )
    return any(before[key][0] != again[key][0] for key in before)


def _spread(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(_CHUNK, 4 * count)).astype(int)


def _read_some(source: Source) -> List[BaseData]:
    """Read some graphs, with the same random draws each time."""
    if not source.is_stream:
        return source.read_again(_spread(len(source.table)).tolist())
    with seeded(0):
        return list(itertools.islice(source.dataset, _CHUNK))


def _writes_again(source: Source, graphs: Sequence[BaseData]) -> bool:
    """Whether ``_read_some``, which has just given these ``graphs``, changes what is stored once more."""
    stored = Snapshot([source.dataset, tuple(graphs)], copies=False)
    _read_some(source)
    return stored.is_altered()


def _with_what_repeats(source: Source, has_written: bool) -> Source:
    """Read some graphs a second time, to learn which sizes and fields a transform changes.

    That only chooses how batches are made. Each one is checked as it is read, whatever this has missed.
    """
    if source.is_stream:
        adds_up = has_written and _writes_again(source, _read_some(source))
        return replace(source, sizes_known=False, writes_add_up=adds_up)
    table, ids = source.table, _spread(len(source.table)).tolist()
    try:
        graphs = _read_some(source)
        again = tabulate(graphs, table.name, ids, source.exclude_keys, table.specs, table.empty_stores)
    except Exception as error:
        if has_written:
            raise in_place_error(table.name, "a second read of a graph fails") from error
        raise
    known = all(np.array_equal(column.rows, table.columns[key].rows[ids]) for key, column in again.columns.items())
    drawn = source.changed_fields(again)
    return replace(source, sizes_known=known, drawn=drawn, writes_add_up=bool(drawn) and _writes_again(source, graphs))
