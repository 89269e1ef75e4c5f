"""Neighbour searches. A list has a slot for each neighbour that a point can have, so it cannot overflow."""

import functools
import math
from contextvars import ContextVar
from typing import Any, Callable, Optional, Tuple

import torch
from torch import Tensor

from padlight.geometry import extras
from padlight.geometry.neighbor_lists import UNSORTED, sorted_batch
from padlight.geometry.search import feature_by_feature, find_pairs, neighbor_pairs, neighbor_table, suits_cells
from padlight.lowering.counts import capacity, decide, hint, new_leaf, tensor_of
from padlight.lowering.indices import is_sorted
from padlight.lowering.masks import agreed, filled, fitted, positions, resized, static, true_entries
from padlight.lowering.rules.registry import MAKES_SIZES, composite, constant, rule
from padlight.lowering.rules.selections import coordinates
from padlight.lowering.rules.sorting import LIBRARY
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Facts, Padded, SizeLike, Stock, capacities, slots_of
from padlight.utils.patching import assigned

_FEW_POINTS = 256  # Among so few, comparing all pairs costs less than checking a size after each replay.
_LARGE_CLOUD = 2048  # From here on, the eager search by cells is faster than compiled loops over all pairs.
_MANY_FEATURES = 8
_CALLED_EXTRA = ContextVar("padlight_called_extra", default="")  # The namespace of its operators.

# An extra's CPU kernel takes the neighbours in the order of its k-d tree, so it gets the real points itself. So do
# cell lists, whose sizes depend on the points, and for which `extra` is empty.
LIBRARY.define(
    "stock_pairs(Tensor x, Tensor y, Tensor ptr_x, Tensor ptr_y, int most, Tensor? r, bool cosine, bool skips_own, "
    "str extra, int slots) -> (Tensor, Tensor)"
)


def _stock_pairs(
    x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, most: int, r: Optional[Tensor], *rest: Any
) -> Tuple[Tensor, Tensor]:
    cosine, skips_own, extra, slots = rest
    x, y, ptr_x, ptr_y = (each.contiguous() for each in (x, y, ptr_x, ptr_y))
    if extra:
        pairs = extras.installed_pairs(extra, x, y, ptr_x, ptr_y, most, r if r is None else float(r), cosine, skips_own)
    else:
        pairs = find_pairs(x[: ptr_x[-1]], y[: ptr_y[-1] - ptr_y[0]], ptr_x, ptr_y, most, r, cosine, skips_own)
    return resized(pairs, 1, slots).contiguous(), torch.tensor(min(pairs.size(1), slots))


LIBRARY.impl("stock_pairs", _stock_pairs, "CPU")
LIBRARY.impl("stock_pairs", lambda x, y, ptr, *rest: (ptr.new_empty(2, rest[-1]), ptr.new_empty(())), "Meta")

# As one node, a compiler can be given the loop over many features in another form.
LIBRARY.define("squared_distances(Tensor points, Tensor y, Tensor graph) -> Tensor")
LIBRARY.impl("squared_distances", feature_by_feature, "CPU")
LIBRARY.impl("squared_distances", lambda points, y, graph: y.new_empty(len(y), points.size(1)), "Meta")


def in_place_of_extra(extra: str, ours: Callable[..., Tensor], _: Stock, *args: object, **kwargs: object) -> Tensor:
    """Call ``ours`` for the function of an installed extra, whose results it must give."""
    with assigned(_CALLED_EXTRA, extra):
        return ours(*args, **kwargs)


for _extra in ("pyg", "torch_cluster"):
    for _name, _ours in ((f"{_extra}::knn", extras.knn_operator), (f"{_extra}::radius", extras.radius_operator)):
        rule(_name)(composite(functools.partial(in_place_of_extra, _extra, _ours)))
        MAKES_SIZES[_name] = lambda *_: True

MAKES_SIZES.update(dict.fromkeys((neighbor_pairs.__name__, sorted_batch.__name__), lambda *_: True))


@rule(sorted_batch)
@composite
def _sorted_batch(func: Stock, batch: Padded) -> Padded:
    if not is_sorted(batch):
        raise ValueError(UNSORTED)
    return batch


@composite
def _graph_of_each(points: Padded, ptr: Padded) -> Any:
    """The batch vector that ``ptr`` was made from, which knows how large a graph can be, or else an equal one."""
    batch = lowering().memos.get(("index of", ptr.token))
    graph = torch.repeat_interleave(ptr.diff(), output_size=points.dims[0]) if batch is None else sorted_batch(batch)
    return graph.long()


def _graphs(points: Padded, ptr: Optional[Padded]) -> Tuple[Padded, Padded]:
    """The boundaries of the graphs, and the graph of each point."""
    size = points.dims[0]
    if ptr is None:
        return Padded(positions(2) * tensor_of(size), [2]), Padded(positions(size) * 0, [size])
    graph = _graph_of_each(points, ptr)
    agreed(graph.dims[0], size)
    return ptr, fitted(graph, [size])


def _boundaries(ptr: Padded, slots: int, points: Padded) -> Tensor:
    """``ptr`` with empty graphs up to ``slots`` entries. A replay whose guards fail must stay among the points."""
    entries = positions(slots).clamp(max=tensor_of(ptr.dims[0] - 1))
    return ptr.slots.long().index_select(0, entries).clamp(max=len(points.slots))


def _width(graph: Padded, boundaries: Tensor) -> int:
    """The most points of one graph. Where the batch does not say, it is learned, and checked after each replay."""
    slots = len(graph.slots)
    known = int(min(slots, graph.facts.repeats))
    if known < slots - 1 or slots <= _FEW_POINTS or len(boundaries) <= 3 or not lowering().is_guarded:
        return max(known, 1)
    largest = new_leaf((boundaries[1:] - boundaries[:-1]).max(), (0, slots), name="points of the largest graph, search")
    width = min(2 ** math.ceil(math.log2(1.5 * hint(largest) + 1)), slots)
    decide("le", largest, width)
    return width


@rule(neighbor_pairs)
def _neighbor_pairs(
    func: Stock,
    x: Padded,
    y: Padded,
    ptr_x: Optional[Padded],
    ptr_y: Optional[Padded],
    most: SizeLike,
    r: Any,
    cosine: bool,
    skips_own: bool,
) -> Padded:
    static(x.dims[1], "A distance")
    is_learned = any(getattr(each, "is_learned", False) for each in (x, y, ptr_x, ptr_y, r))
    (ptr_x, graph_x), (ptr_y, graph_y) = _graphs(x, ptr_x), _graphs(y, ptr_y)
    of_x, of_y = (_boundaries(ptr, len(ptr_y.slots), points) for ptr, points in ((ptr_x, x), (ptr_y, y)))
    width, r = _width(graph_x, of_x), slots_of(tensor_of(r))
    most = min(constant(most), width - (skips_own and x.token == y.token and ptr_x.token == ptr_y.token))
    if not (most and len(x.slots) and len(y.slots) and len(of_y) > 1):
        return Padded(of_x.new_zeros(2, 0), [2, 0])
    facts = Facts((0, max(len(x.slots), len(y.slots)) - 1), max(most, graph_y.facts.repeats))

    extra = _CALLED_EXTRA.get() if lowering().stock_ties and x.is_cpu else ""
    if extra or (lowering().learned is not None and width >= _LARGE_CLOUD and suits_cells(x.slots, r, cosine)):
        slots = capacity(y.dims[0] * most)
        r = r if r is None else torch.as_tensor(r, dtype=getattr(r, "dtype", torch.float64)).detach()
        given = x.slots.detach(), y.slots.detach(), of_x, of_y, most, r, cosine, skips_own
        pairs, count = torch.ops.padlight.stock_pairs(*given, extra, slots)
        return Padded(pairs, [2, new_leaf(count, (0, slots), is_learned)], facts, zeroed=True)

    capacities([y.dims[0], width], itemsize=16)
    is_one_call = lowering().learned is not None and x.dims[1] >= _MANY_FEATURES
    squared = torch.ops.padlight.squared_distances if is_one_call else feature_by_feature
    own = positions(y.dims[0]) if skips_own else None
    bounds = of_x[:-1], of_x[1:]
    neighbors, found = neighbor_table(x.slots, y.slots, bounds, filled(graph_y), width, most, r, cosine, own, squared)
    mask = Padded(found, [y.dims[0], most])
    mask.is_learned = is_learned
    places = true_entries(mask)
    pairs = torch.stack(
        [coordinates(places, mask.dims)[0].slots, neighbors.reshape(-1).index_select(0, filled(places))]
    )
    return Padded(pairs, [2, *places.dims], facts)
