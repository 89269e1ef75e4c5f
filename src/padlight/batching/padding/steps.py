"""What a loader yields: steps, which say which graphs share a batch, and are gathered only in the form that is needed.

Lightning hands on whatever a loader yields, so a step travels as a ``Batch`` whose stores are filled at the first look.
"""

import copy
from abc import ABC, abstractmethod
from typing import Callable, Dict, Hashable, Iterator, List, Mapping, Optional, Sequence, Tuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, HeteroData

from padlight import compat
from padlight.batching.padding.gather import CheckedTable, DeviceTable, Gatherer
from padlight.batching.padding.lifelike import LifelikeGatherer
from padlight.batching.padding.metadata import Padding, set_padding
from padlight.batching.schema.bounds import Bounds
from padlight.batching.schema.field_names import BESIDE, fields_of, of_part, store_in, store_of
from padlight.batching.schema.layout import overflow_error
from padlight.batching.schema.matrices import is_matrix
from padlight.batching.schema.table import Table
from padlight.batching.schema.trees import entries_of, map_members, rebuilt

Item = TypeVar("Item")  # A batch, or a tuple or dict of them.

_MOST_STEPS, _MOST_ENTRIES = 64, 1 << 21  # Of the fixed-size tensors that are gathered at once.
_MOST_BATCHES, _ENTRIES_IN_CACHE = 16, 1 << 19  # Of the batches. More would fall out of the processor's cache.


class Steps(ABC):
    """Consecutive steps of an epoch.

    Attributes:
        blank: A batch of their class without fields.
        paddings: What is known of each step's padded batch.
        form: Equal for all steps whose batches have the same fields, capacities and bounds.
        kept_table: Their table, if it serves every epoch, and so is worth keeping on a device.
        gathered: What runtimes keep of these steps.
    """

    kept_table: Optional[Table] = None

    def __init__(self, blank: Batch, keys: Sequence[str], paddings: List[Padding]) -> None:
        self.blank = blank
        self.paddings = paddings
        first = paddings[0]
        seeds = first.seeds and first.seeds._replace(count=0)
        self.form = type(blank), keys, first.layout, first.capacities, first.bounds, seeds
        self.gathered: Dict[Hashable, object] = {}
        self._has_state = bool(compat.attributes_beside_fields(blank))  # From the `__init__` of a subclass.
        stated = (first.layout.extents[key] for key in keys if key in first.layout.extents and not first.seeds)
        self._stated_axes = [extent.axis for extent in stated if extent.dim is None]

    def empty_batch(self, padding: Padding) -> Batch:
        """A batch with this ``padding``, and with the notes that PyG keeps beside the fields."""
        batch = like(self.blank, padding)
        for holder, key in compat.attributes_beside_fields(batch) if self._has_state else ():
            holder[key] = copy.deepcopy(holder[key])
        for axis in () if padding.is_padded else self._stated_axes:
            compat.set_node_counts(store_in(batch, store_of(axis)), padding.rows_per_graph(axis).tolist())
        return batch

    @abstractmethod
    def batch(self, number: int, padding: Padding) -> Batch:
        """The padded batch or the real rows of a step, as ``padding`` says."""

    @abstractmethod
    def fixed_size(self, keys: Sequence[str], on_device: Optional[DeviceTable] = None) -> List[Tensor]:
        """These fields of all steps, each as ``[steps, *]``, with arbitrary padding. They must not be changed."""


class TableSteps(Steps):
    """Steps whose graphs are at the given ``positions`` of a table."""

    def __init__(self, checked: CheckedTable, positions: Sequence[np.ndarray], paddings: List[Padding]) -> None:
        super().__init__(checked.blank, list(checked.keys), paddings)
        self.checked = checked
        self.positions = positions
        self._at_once = _fitting(checked, paddings[0].capacities, _ENTRIES_IN_CACHE, _MOST_BATCHES)
        self._gatherers: Dict[Tuple[int, bool], Gatherer] = {}

    def batch(self, number: int, padding: Padding) -> Batch:
        """Whoever looks into one batch looks into the next too, and the calls cost more than the copying."""
        group, place = divmod(number, self._at_once)
        gatherer = self._gatherers.get((group, padding.is_padded))
        if gatherer is None:
            kind, sizes = (LifelikeGatherer, padding.sizes) if padding.is_padded else (Gatherer, None)
            positions = self.positions[number - place :][: self._at_once]
            gatherer = kind(self.checked, positions, sizes, list(self.checked.keys))
            if len(positions) > 1:  # The one before stays, for a reader that is ahead of the hooks.
                self._gatherers = dict([*list(self._gatherers.items())[-1:], ((group, padding.is_padded), gatherer)])
        batch = self.empty_batch(padding)
        gatherer.fill(batch, place, padding.sizes)
        if not padding.is_padded:
            padding.complete_real_rows(batch)
        return batch

    def fixed_size(self, keys: Sequence[str], on_device: Optional[DeviceTable] = None) -> List[Tensor]:
        gatherer = Gatherer(self.checked, self.positions, self.paddings[0].capacities, keys, on_device)
        return list(map(gatherer.stacked, keys))


class Step:
    """Step ``number`` of ``steps``, on its way from the loader to the module.

    Attributes:
        padding: That of its batch, which is either padded or has the real rows.
        on_gathering: What is done to that batch once it is gathered, such as a transfer to the device.
    """

    def __init__(
        self, steps: Steps, number: int, padding: Padding, on_gathering: Optional[Callable[[Batch], Batch]] = None
    ) -> None:
        self.steps = steps
        self.number = number
        self.padding = padding
        self.on_gathering = on_gathering
        self.gathered: Optional[Batch] = None

    def gather(self) -> Batch:
        if self.gathered is None:
            # Its tensors have to count their changes, and a traced step may be the first to look into a kept batch.
            with torch.inference_mode(False), compat.outside_of_traces():
                batch = self.steps.batch(self.number, self.padding)
                self.gathered = batch if self.on_gathering is None else self.on_gathering(batch)
            self.padding.note_versions(self.gathered)
            # In inference mode, torch cannot transpose a sparse matrix that was made outside it.
            fields = fields_of(self.gathered)
            for key in self.padding.layout.matrices if torch.is_inference_mode_enabled() else ():
                if is_matrix(fields.get(key)):
                    fields[key] = fields[key].clone()
        return self.gathered

    def as_batch(self) -> Batch:
        """A batch that is gathered when something first looks into it."""
        return compat.filled_on_demand(self.steps.empty_batch(self.padding), self)

    def real_rows(self) -> "Step":
        return Step(self.steps, self.number, self.padding.of_real_rows(), self.on_gathering)


def step_of(batch: object) -> Optional[Step]:
    """The step that ``batch`` stands for, if nothing has looked into it yet."""
    step = compat.source_of(batch)
    return step if isinstance(step, Step) and step.gathered is None else None


def gathered(item: Item) -> Item:
    """A batch, or a tuple or dict of batches, with no step left to gather."""
    return map_members(lambda part: part if (step := step_of(part)) is None else step.gather(), item)


def like(batch: Batch, padding: Padding) -> Batch:
    """A shallow copy of ``batch`` with this ``padding``, and the class and the number of graphs that go with it."""
    # A `Batch` answers `batch_size` with its number of graphs, where a sampled graph's is its number of seeds.
    is_sample = padding.seeds is not None and not padding.is_padded and not isinstance(batch, HeteroData)
    result = compat.as_single_graph(batch) if is_sample else copy.copy(batch)
    if padding.layout.stores or not padding.is_padded:
        compat.set_num_graphs(result, padding.sizes["graph"])
    set_padding(result, padding)
    return result


def batches_of(
    checked: CheckedTable,
    plan: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    bounds: Optional[Bounds] = None,
    per_call: int = 1,
    is_kept: bool = False,
) -> Iterator[Batch]:
    """The padded batch of each step in ``plan``, not yet gathered.

    Args:
        checked: The graphs.
        plan: The positions among them of each step's.
        sizes: The capacities, by axis.
        bounds: What holds for all of the caller's batches. By default, what follows from ``sizes``.
        per_call: So many steps make one call to a device, and are gathered together.
        is_kept: Whether the graphs serve every epoch.
    """
    count = per_call * max(_fitting(checked, sizes, _MOST_ENTRIES, _MOST_STEPS) // per_call, 1)
    for positions in (plan[first : first + count] for first in range(0, len(plan), count)):
        ids = [checked.table.ids[step] for step in positions]
        if checked.parts:
            yield from _items(checked, positions, ids, sizes, bounds)
            continue
        steps = _steps(checked, positions, ids, sizes, bounds)
        steps.kept_table = checked.table if is_kept else None
        yield from (Step(steps, *each).as_batch() for each in enumerate(steps.paddings))


def padded_batch(
    checked: CheckedTable, positions: np.ndarray, sizes: Mapping[str, int], bounds: Optional[Bounds] = None
) -> Batch:
    """The graphs at ``positions``, padded to ``sizes``."""
    return gathered(next(batches_of(checked, [positions], sizes, bounds)))


def _fitting(checked: CheckedTable, sizes: Mapping[str, int], entries: int, most: int) -> int:
    return min(max(entries // max(checked.layout.num_entries(sizes), 1), 1), most)


def _steps(
    checked: CheckedTable,
    positions: Sequence[np.ndarray],
    ids: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    bounds: Optional[Bounds],
    depth: int = 0,
) -> TableSteps:
    sizes, bounds, paddings = dict(sizes), bounds or Bounds.of_sizes(sizes), []
    for step, own in zip(positions, ids):
        counts = {axis: rows[step] for axis, rows in checked.counts.items()}
        paddings.append(Padding(checked.layout, sizes, sizes, bounds, own, counts, True, depth=depth))
        for axis, needed in paddings[-1].real_sizes.items():
            if needed >= sizes[axis]:
                raise overflow_error("The batch", axis, needed, sizes[axis], ", or pass fewer graphs")
    return TableSteps(checked, positions, paddings)


def _items(
    checked: CheckedTable,
    positions: Sequence[np.ndarray],
    ids: Sequence[np.ndarray],
    sizes: Mapping[str, int],
    bounds: Optional[Bounds],
) -> Iterator[Batch]:
    """The structure that PyG's loader gives tuples and dicts. Each part has its own rows, and all share the graphs."""
    parts = {}
    for path, part in checked.parts.items():
        own = {"node": 1, "edge": 1, "graph": sizes["graph"]} if path == BESIDE else of_part(sizes, path)
        within = None if bounds is None else Bounds(of_part(bounds.widths, path), bounds.max_degree)
        parts[path] = _steps(part, positions, ids, own, within, depth=_depth_of(path, checked.table.structure))
    for number in range(len(positions)):
        batches = {path: Step(steps, number, steps.paddings[number]).as_batch() for path, steps in parts.items()}
        yield _filled(checked.table.structure, batches)


def _depth_of(wanted: str, structure: object, path: str = "") -> int:
    inside = (_depth_of(wanted, item, f"{path}[{key!r}]") for key, item in entries_of(structure) or ())
    return max((depth + 1 for depth in inside if depth >= 0), default=0 if path == wanted else -1)


def _filled(structure: object, parts: Mapping[str, Batch], path: str = "") -> Batch:
    entries = entries_of(structure)
    if entries is None:
        return parts[path] if path in parts else fields_of(parts[BESIDE])[path]
    items = [_filled(item, parts, f"{path}[{key!r}]") for key, item in entries]
    return items if type(structure) is tuple else rebuilt(structure, items)
