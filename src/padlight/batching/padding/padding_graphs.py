"""The structure of the padding graphs: which spare rows each one gets, and where their indices point."""

from typing import Dict, Mapping, Sequence

import numpy as np

from padlight.batching.padding.spare_rows import Entry, PaddingNeeds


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
