"""The worst padding that a loader's batches can have, for a probe that is to fail now if they would later."""

from typing import Dict, List, Mapping

import numpy as np
from torch import Tensor

from padlight.batching.room import Needs, Room
from padlight.batching.wiring import share_out

_SAMPLE = 256


def share_out_worst(needs: Needs, spare: Mapping[str, int], room: Room) -> Dict[str, np.ndarray]:
    """Like ``share_out``, but it starts with each kind of awkward graph that a batch with that ``room`` can have."""
    awkward = _awkward_graphs(needs, room)
    rest = share_out(needs, {axis: rows - sum(graph[axis] for graph in awkward) for axis, rows in spare.items()})
    return {axis: np.concatenate([[graph[axis] for graph in awkward], rows]) for axis, rows in rest.items()}


def _awkward_graphs(needs: Needs, room: Room) -> List[Dict[str, int]]:
    def graph(of_least: int, points: int, links: int) -> Dict[str, int]:
        added = {axis: links if axis in needs.links else points for axis in needs.least}
        return {"graph": 1, **{axis: rows and of_least * rows + added[axis] for axis, rows in needs.least.items()}}

    smallest, with_isolated_node = graph(1, 0, 0), graph(1, 2, 0)
    empty, lone_node, loop = graph(0, 0, 0), graph(0, 1, 0), graph(0, 1, 1)
    kinds = [smallest, with_isolated_node]
    if room < Room.EVERY_GRAPH:
        kinds += [empty, lone_node]
    return [*kinds, loop] if room is Room.NONE else kinds


def repeat_if_possible(padding_rows: Tensor, real_rows: Tensor) -> None:
    """Make the rows of one padding graph equal, if the data repeats itself so that copies of it could be."""
    sample = real_rows[:_SAMPLE]
    if sample.numel() and len(sample.unique(dim=0)) < len(sample):
        padding_rows[1:] = padding_rows[0]
