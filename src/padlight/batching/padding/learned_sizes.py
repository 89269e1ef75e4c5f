"""Fixed-size tensors from the batches of any loader. Which sizes vary, and how far, is learned as they arrive."""

import math
from dataclasses import dataclass, field, replace
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Set, Tuple, Union

import numpy as np
import torch
from torch import Tensor

from padlight.batching.padding.fixed_size import FixedSize, Indices, PaddedField, filled_up, rounded_up
from padlight.batching.schema.layout import Extent

Leaves = Sequence[Tuple[str, object]]

_FIRST_DEVIATIONS, _LATER_DEVIATIONS = 3.5, 2.0  # The headroom above a first batch, and above the largest so far.
_LEAST_DEVIATION, _MOST_DEVIATION = 0.02, 0.15
_GROWTH = 1.2
_END, _REPEATS = "end", "repeats"
_FITS_PER_OVERFLOW = 8  # If fewer batches fit for each that does not, larger capacities for all are faster.


class Place(NamedTuple):
    """Where a batch has a number: in a dimension of a tensor, in its largest entry plus one, or in a leaf itself."""

    leaf: str
    dim: Union[int, str, None]

    def __str__(self) -> str:
        suffix = {None: "", _END: ".max() + 1"}.get(self.dim, f".size({self.dim})")  # type: ignore[arg-type]
        return self.leaf + suffix


class _Entries(NamedTuple):
    """What a tensor of indices holds. ``runs`` counts each value of a sorted vector, and is None for any other."""

    end: int
    runs: Optional[np.ndarray]


class LearnedSizes:
    """Pads one stage's batches, most to the usual capacities, and the rare ones that exceed those to larger ones.

    All that it learns stays, so the traces for earlier capacities are of no further use.

    Attributes:
        patience: How many overflows more than that share leave the usual capacities as they are.
        guesses: Whether sizes are taken to vary before they have, so that the last batch of an epoch needs no trace.
        bounds_all: Whether all indices get a bound. Otherwise only batch vectors do, as a broken one costs a trace.
    """

    def __init__(self, patience: int = 3) -> None:
        self.patience = patience
        self.guesses = True
        self.bounds_all = False
        self._by_structure: Dict[Tuple[object, ...], _Structure] = {}

    def __call__(self, leaves: Leaves, cat_dims: Mapping[str, int]) -> FixedSize:
        """``cat_dims`` has the dimension along which a tensor was joined, where that is known."""
        structure = tuple((name, leaf.dim() if isinstance(leaf, Tensor) else type(leaf)) for name, leaf in leaves)
        known = self._by_structure.setdefault(structure, _Structure())
        return known.padded(leaves, cat_dims, self.guesses, self.bounds_all, self.patience)

    def settle(self) -> None:
        """After a pass over all batches, have the capacities chosen anew, from the largest sizes."""
        self.guesses = False
        self._by_structure = {
            key: replace(own, slots={}, usual={}, overflows=0) for key, own in self._by_structure.items()
        }

    def relax(self, needs_bounds: bool) -> bool:
        """After a step was refused, choose another way to present its batches. False if none is left."""
        before = self.guesses, self.bounds_all
        if needs_bounds and not self.bounds_all:
            self.bounds_all = True
        else:
            self.guesses = False
        self._by_structure = {key: known.restarted() for key, known in self._by_structure.items()}
        return before != (self.guesses, self.bounds_all)


@dataclass
class _Structure:
    """What is known of the batches that have the same leaves.

    Attributes:
        classes: Equal for the places that have had equal numbers in every batch. They share one symbol.
        peaks: How many batches have had the highest number so far.
        slots: A capacity for each size that varies, and for how often a sorted vector repeats a value.
        usual: What ``slots`` was when it last had to serve all batches.
        strain: Rises with each batch that exceeds ``usual``, and falls with each other.
        unbounded: The numbers that have exceeded every size of their batch, and so are no sizes or indices.
        unsorted: The tensors that have not always been sorted.
        deviation: How far a size tends to lie from its mean, as a share of that.
        samples: The graphs in the first batch, if it has a batch vector.
    """

    classes: Dict[Place, int] = field(default_factory=dict)
    lowest: Dict[Place, float] = field(default_factory=dict)
    highest: Dict[Place, float] = field(default_factory=dict)
    peaks: Dict[Place, int] = field(default_factory=dict)
    slots: Dict[Place, int] = field(default_factory=dict)
    usual: Dict[Place, int] = field(default_factory=dict)
    strain: int = 0
    unbounded: Set[Place] = field(default_factory=set)
    unsorted: Set[str] = field(default_factory=set)
    deviation: float = 0.0
    samples: float = 0.0
    overflows: int = 0

    def restarted(self) -> "_Structure":
        """Without the choices that were made, but with how far each number has varied."""
        return _Structure(lowest=self.lowest, highest=self.highest, unsorted=self.unsorted)

    def padded(
        self, leaves: Leaves, cat_dims: Mapping[str, int], guesses: bool, bounds_all: bool, patience: int
    ) -> FixedSize:
        numbers, entries = self._read(leaves, bounds_all)
        is_first = not self.classes
        self._note(numbers)
        if is_first:
            self._estimate_deviation(numbers, entries)
        if not bounds_all:
            self._keep_batch_vectors(numbers, entries)
        dims = [place for place in numbers if type(place.dim) is int]
        varying = {place for place in dims if self._has_varied(place)}
        if guesses and (varying or self.deviation):
            tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
            varying.update(Place(name, _joined_dim(name, leaf, cat_dims)) for name, leaf in tensors)
        self._fit([place for place in dims if place in varying], numbers, is_first)

        axes = self._axes(numbers, dims, self.slots)
        is_rare = self._is_rare({**numbers, **self._fit_repeats(entries)}, patience)
        chosen = self.slots if is_rare else self.usual
        axes = axes if chosen == self.slots else self._axes(numbers, dims, chosen)

        result = FixedSize({}, {}, {}, is_rare)
        for place, (axis, slots) in axes.items():
            result.counts[axis] = numbers[place]  # type: ignore[assignment]
            result.capacities.update({} if slots is None else {axis: slots})
        for name, leaf in leaves:
            if isinstance(leaf, Tensor):
                extents = [Extent(axes[at][0], dim) for dim in range(leaf.dim()) if (at := Place(name, dim)) in axes]
                value = leaf.detach()
                for extent in extents:
                    value = filled_up(value, extent.dim or 0, result.capacities[extent.axis])
                indices = None
                if (at := Place(name, _END)) in axes:
                    most = None if entries[name].runs is None else chosen[Place(name, _REPEATS)]
                    indices = _indices(*axes[at], most)
                result.fields.update({name: PaddedField(value, tuple(extents), indices)} if extents or indices else {})
            elif Place(name, None) in axes:
                result.fields[name] = PaddedField(None, (Extent(axes[Place(name, None)][0], None),))
        return result

    def _read(self, leaves: Leaves, bounds_all: bool) -> Tuple[Dict[Place, float], Dict[str, _Entries]]:
        numbers: Dict[Place, float] = {}
        entries: Dict[str, _Entries] = {}
        for name, leaf in leaves:
            if type(leaf) in (int, float):
                numbers[Place(name, None)] = leaf  # type: ignore[assignment]
            elif isinstance(leaf, Tensor):
                numbers.update({Place(name, dim): size for dim, size in enumerate(leaf.shape)})
                is_index = leaf.dtype in (torch.int64, torch.int32) and (leaf.dim() == 1 or bounds_all)
                if is_index and Place(name, _END) not in self.unbounded:
                    found = _entries_of(leaf.numpy(force=True), name not in self.unsorted)
                    entries.update({name: found} if found else {})
                    self.unbounded.update(() if found else [Place(name, _END)])
        self.unsorted.update(name for name, found in entries.items() if found.runs is None)
        return {**numbers, **{Place(name, _END): found.end for name, found in entries.items()}}, entries

    def _note(self, numbers: Mapping[Place, float]) -> None:
        names: Dict[object, int] = {}
        for place, number in numbers.items():
            # That an edge reaches the last node is chance, so such an end stays by itself.
            is_alone = type(number) is float or (place.dim == _END and place.leaf in self.unsorted)
            key = place if is_alone else (self.classes.get(place), number)
            self.classes[place] = names.setdefault(key, len(names))
            highest = self.highest.get(place, -math.inf)
            self.peaks[place] = 1 if number > highest else self.peaks.get(place, 0) + (number == highest)
            self.lowest[place] = min(number, self.lowest.get(place, number))
            self.highest[place] = max(number, highest)

    def _has_varied(self, place: Place) -> bool:
        return self.lowest[place] != self.highest[place]

    def _batch_vectors(self, numbers: Mapping[Place, float], entries: Mapping[str, _Entries]) -> List[str]:
        """The sorted vectors that number the rows of something else."""
        counted = {self.classes[place] for place in numbers if place.dim != _END}
        return [name for name in entries if self.classes[Place(name, _END)] in counted]

    def _estimate_deviation(self, numbers: Mapping[Place, float], entries: Mapping[str, _Entries]) -> None:
        """The sizes of a batch's graphs tell how far the next batch may differ."""
        runs = [entries[name].runs for name in self._batch_vectors(numbers, entries)]
        sizes = [each for each in runs if each is not None and len(each) > 1]
        self.samples = min(map(len, sizes), default=0)
        spreads = (each.std() / each.mean() for each in sizes if len(each) == self.samples)
        self.deviation = float(max(spreads, default=0.0)) / math.sqrt(self.samples or 1)

    def _keep_batch_vectors(self, numbers: Dict[Place, float], entries: Mapping[str, _Entries]) -> None:
        for name in entries.keys() - self._batch_vectors(numbers, entries):
            self.unbounded.add(Place(name, _END))
            del numbers[Place(name, _END)]

    def _fit(self, varying: Sequence[Place], numbers: Mapping[Place, float], is_first: bool) -> None:
        """If one size needs more slots, all get their headroom anew, since that takes a new trace in any case."""
        if all(numbers[place] <= self.slots.get(place, -1) for place in varying):
            return
        growth = _GROWTH ** (self.overflows * (self.overflows - 1) / 2)
        self.overflows += not is_first
        for place in varying:
            low, high = self.lowest[place], max(self.highest[place], 1)
            deviation = max(self.deviation or min((high - low) / high / 2, _MOST_DEVIATION), _LEAST_DEVIATION)
            margin = 1 + (_FIRST_DEVIATIONS * self.deviation if is_first else _LATER_DEVIATIONS * deviation)
            # A batch size is not exceeded. Nor is a size that was steady until the short batch at an epoch's end.
            is_reached = high <= self.samples + 1 or self.peaks[place] > 1
            wanted = int(high) if is_reached else rounded_up(high * margin * growth)
            self.slots[place] = max(self.slots.get(place, 0), wanted)

    def _fit_repeats(self, entries: Mapping[str, _Entries]) -> Dict[Place, int]:
        runs = {name: each.runs for name, each in entries.items() if Place(name, _END) not in self.unbounded}
        found = {Place(name, _REPEATS): int(each.max(initial=0)) for name, each in runs.items() if each is not None}
        for place, count in found.items():
            most = self.highest[place] = max(count, int(self.highest.get(place, 0)))
            if most > self.slots.get(place, -1):
                self.slots[place] = rounded_up(1.5 * most + 1) if self.slots.get(Place(place.leaf, 0)) else most
        return found

    def _is_rare(self, numbers: Mapping[Place, float], patience: int) -> bool:
        """Whether a batch exceeds the usual capacities, and those stay."""
        bounded = (place for place in self.usual if place not in self.unbounded)
        exceeds = any(numbers.get(place, 0) > self.usual[place] for place in bounded)
        self.strain = self.strain + _FITS_PER_OVERFLOW if exceeds else max(self.strain - 1, 0)
        if self.strain <= _FITS_PER_OVERFLOW * patience and self.usual.keys() == self.slots.keys():
            return exceeds
        self.usual, self.strain = dict(self.slots), 0
        return False

    def _axes(
        self, numbers: Mapping[Place, float], dims: Sequence[Place], slots: Dict[Place, int]
    ) -> Dict[Place, Tuple[str, Optional[int]]]:
        """The name and the capacity of each number that gets a symbol."""
        by_class: Dict[int, List[Place]] = {}
        for place in (place for place in dims if place in slots):
            by_class.setdefault(self.classes[place], []).append(place)
        shared = {key: (str(own[0]), max(map(slots.__getitem__, own))) for key, own in by_class.items()}
        axes: Dict[Place, Tuple[str, Optional[int]]] = {
            place: shared[key] for key, own in by_class.items() for place in own
        }
        rooms = sorted((axes.get(place, (0, numbers[place]))[1] or 0, numbers[place]) for place in dims)
        for place in (place for place in numbers if type(place.dim) is not int):
            number = numbers[place]
            if self.classes[place] in shared:
                axes[place] = shared[self.classes[place]]
            elif place.dim == _END or self._has_varied(place):
                # It counts or indexes the rows of some tensor, if any has so many.
                if number > slots.get(place, -1):
                    slots[place] = int(next((room for room, size in rooms if size >= number), -1))
                if not 0 <= number <= slots[place] or type(number) is float:
                    self.unbounded.add(place)
                if place not in self.unbounded or place.dim is None:
                    axes[place] = str(place), None if place in self.unbounded else max(slots[place], 1)
        return axes


def _indices(axis: str, slots: Optional[int], repeats: Optional[int]) -> Indices:
    assert slots is not None
    return Indices(slots - 1, repeats, axis, into=(axis,), is_sorted=repeats is not None)


def _entries_of(values: np.ndarray, may_be_sorted: bool) -> Optional[_Entries]:
    """None unless they can be indices."""
    if values.min(initial=0) < 0:
        return None
    end = int(values.max(initial=-1)) + 1
    if not may_be_sorted or values.ndim != 1 or (values[1:] < values[:-1]).any():
        return _Entries(end, None)
    return _Entries(end, np.diff(np.flatnonzero(np.diff(values, prepend=-1, append=end))))


def _joined_dim(name: str, leaf: Tensor, cat_dims: Mapping[str, int]) -> int:
    holds_pairs = leaf.dim() == 2 and len(leaf) == 2 and not leaf.is_floating_point() and leaf.size(1) > 2
    return cat_dims.get(name, int(holds_pairs)) % leaf.dim()
