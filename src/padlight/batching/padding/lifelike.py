"""Padding that looks like data, for those who run a model on a padded batch themselves. No Trainer needs it."""

import math
from typing import Dict, Mapping, Sequence

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.gather import Gatherer, Rows
from padlight.batching.padding.metadata import Padding
from padlight.batching.padding.positions import place_on_ellipsoid, position_keys
from padlight.batching.padding.spare_rows import Entry, PaddingNeeds
from padlight.batching.schema.field_names import base_name, fields_of, store_in, store_of, typed_name
from padlight.batching.schema.nesting import flat_fields


class LifelikeGatherer(Gatherer):
    """Padding rows repeat real ones and form graphs of their own, so they are valid input to any layer."""

    def fill(self, batch: Batch, number: int, sizes: Mapping[str, int]) -> None:
        super().fill(batch, number, sizes)
        for axis in filter(self.checked.table.states_count, self.layout.axes_of("node")):
            compat.set_node_counts(store_in(batch, store_of(axis)), self.lengths[axis][number].tolist())
        for turn, key in enumerate(position_keys(self.layout)):
            fields, field = flat_fields(batch), self.layout.fields[key]
            joining = (
                fields[name][:, : self._real(edges.level, number)]
                for name, edges in self.layout.fields.items()
                if base_name(name) == "edge_index" and set(edges.points) == {field.level}
            )
            lengths = self.lengths[field.level][number, len(self.steps[number]) :]
            numbers = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
            values = fields[key].movedim(field.spec.dim or 0, 0)
            place_on_ellipsoid(values, numbers, next(joining, None), turn / math.pi)

    def _real(self, axis: str, number: int) -> int:
        return int(self.lengths[axis][number, : len(self.steps[number])].sum())

    def _share_out(self, spare: Mapping[str, np.ndarray]) -> None:
        for number, step in enumerate(self.steps):
            own = {axis: int(rows[number]) for axis, rows in spare.items()}
            for axis, rows in share_out(self.checked.needs, own).items():
                self.lengths[axis][number, len(step) :] = rows

    def _find_sources(self, rows: Rows) -> Tensor:
        sources = super()._find_sources(rows)
        for index, ptr, step in zip(sources.numpy().reshape(len(self.steps), -1), self.ptr[rows], self.steps):
            index[ptr[len(step)] :] = copies(index[: ptr[len(step)]], np.diff(ptr[len(step) :]))
        return sources

    def _read(self, key: str, rows: Rows) -> Tensor:
        values, field = super()._read(key, rows), self.layout.fields[key]
        if field.points and values.numel():
            shares = {axis: lengths[~self.is_real] for axis, lengths in self.lengths.items()}
            owner = np.arange(len(shares["graph"])).repeat(shares[field.level] * field.rows)
            entries = values.numpy().reshape(len(values), -1)
            indices = np.zeros((len(owner), entries.shape[1]), entries.dtype)
            connect_padding_rows(self.checked.needs, shares, field.level, owner, self.checked.entries[key], indices)
            entries[np.flatnonzero(~self._for_each_row("is real", rows).numpy())] = indices
        return values


def unmark_seeds(batch: Batch, padding: Padding) -> None:
    """No padding row is a seed, though it may be the copy of one."""
    if padding.seeds is not None:
        fields, axis = fields_of(batch), padding.seeds.axis
        padding.add_numbers(batch)
        fields[typed_name(store_of(axis), "input_id")][padding.real(axis) :] = -1
        if base_name(axis) == "node":
            fields[typed_name(store_of(axis), "seed_mask")][padding.real(axis) :] = False


def share_out(needs: PaddingNeeds, spare: Mapping[str, int]) -> Dict[str, np.ndarray]:
    """Each padding graph's rows on each axis: even shares, as edges piled on few nodes overflow half precision.

    If rows are short, the last graphs are proper ones, and those before them get a lone node while any are left.
    """
    slots = proper = spare["graph"]
    for axis, least in needs.least.items():
        if least:
            affordable = spare[axis] // least if axis in needs.links else (spare[axis] - slots) // (least - 1)
            proper = max(min(proper, affordable), 1)
    shares = {"graph": np.ones(slots, np.int64)}
    for axis, least in needs.least.items():
        lone = 0 if axis in needs.links or not least else max(min(slots - proper, spare[axis] - proper * least), 0)
        each, more = divmod(spare[axis] - lone, proper)
        empty = slots - proper - lone
        shares[axis] = np.array([0] * empty + [1] * lone + [each] * (proper - more) + [each + 1] * more)
    return shares


def copies(source: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The ``source`` rows in turn. Given three, no two neighbours in a padding graph's ring get the same one."""
    turns = np.arange(shares.sum())
    if not len(source):
        return np.zeros_like(turns)
    if len(turns) > len(source):
        meets_itself = (shares > 1) & ((shares - 1) % len(source) == 0)
        turns[shares.cumsum()[meets_itself] - 1] += 1
    return source[turns % len(source)]


def connect_padding_rows(
    needs: PaddingNeeds,
    shares: Mapping[str, np.ndarray],
    level: str,
    owner: np.ndarray,
    entries: Sequence[Entry],
    out: np.ndarray,
) -> None:
    """Add to ``out`` the indices, within its graph, of each padding row of ``level``. ``owner`` gives that graph.

    Edges run round a ring, in the order of their first entry. They are laid from the end, so that however few there
    are, they touch the last node.
    """
    rows = np.bincount(owner) if level == "graph" else shares[level]
    from_end, total = (rows.cumsum() - 1)[owner] - np.arange(len(owner)), rows[owner]
    for target in {entry.target for entry in entries if entry.target in shares and entry.target is not None}:
        count = np.maximum(shares[target], 1)
        distinct = count
        for axis in needs.links.get(target, ()):
            distinct = np.maximum(np.minimum(distinct, shares[axis]), 1)
        count, distinct = count[owner], distinct[owner]
        first = from_end * np.minimum(distinct, total) // total
        for column, (pointed, place, among) in enumerate(entries):
            if pointed != target:
                continue
            if target == level:
                picked = (from_end + 1 + place % np.maximum(count - 1, 1)) % count
            elif target in needs.links:
                # Links repeat if there are more of them than nodes, so step from one distinct link to another.
                step = np.where(distinct >= 2 * among, 2, 1)
                picked = -(-((first - place * step) % distinct) * count // distinct)
            else:
                picked = (first - place) % count if place else first
            out[:, column] += count - 1 - picked
