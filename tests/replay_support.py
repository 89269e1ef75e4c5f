"""One torch call, traced once with some of its sizes as a padded count, and replayed on other counts and values."""

import itertools
import math
import warnings
from typing import Any, Callable, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.context import lowered
from padlight.lowering.counts import host_number
from padlight.lowering.masks import masked
from padlight.lowering.requirements import first_failure, report
from padlight.lowering.state import Hints, Lowering, NoRuleError, Restart, resumed
from padlight.lowering.tensor import Facts, Padded, flat_arguments, slots_of
from padlight.runtimes.rewrites.spare_masks import drop_spare_masks
from padlight.tracing.fx_queries import is_random
from padlight.tracing.host_templates import Collector, Filler
from padlight.tracing.prune import prune
from padlight.tracing.trace import broken

EQUAL, RAISES, GUARDED, REFUSED = "equal", "raises as torch does", "fails a guard", "is refused"
SINGLE_ROW = "normalises a single row, as the manual promises"
ALLOWED = EQUAL, RAISES, GUARDED, REFUSED, SINGLE_ROW
_MOST_TRACES = 3


class Call(NamedTuple):
    """``function(*leaves)``. Each of ``places`` is a leaf's number and its padded axis, or None if it is the count."""

    function: Callable[..., Any]
    leaves: List[Any]
    places: Tuple[Tuple[int, Optional[int]], ...] = ((0, 0),)
    has_values: bool = True  # Not so for `empty`.
    left_out: Tuple[str, ...] = ()  # The labels of the variations on which torch itself is at fault.
    spreads_nan: bool = False  # Whether the kernel's order of operations decides how far NaN or an infinity gets.

    @property
    def count(self):
        number, axis = self.places[0]
        return self.leaves[number] if axis is None else self.leaves[number].size(axis)

    def axes(self, number):
        return [axis for leaf, axis in self.places if leaf == number]

    def at(self, count, change=lambda x, count: x):
        """With ``count`` rows, taken in turn from those that it has, and with each tensor changed."""
        leaves = []
        for number, x in enumerate(self.leaves):
            if not isinstance(x, Tensor):
                leaves.append(count if self.axes(number) else x)
                continue
            new = x.detach()
            for axis in self.axes(number) if count != self.count else ():
                new = new.index_select(axis, torch.arange(count) % self.count)
            new = change(new, count).clone(memory_format=torch.contiguous_format)
            leaves.append(new.requires_grad_(x.requires_grad))
        return self._replace(leaves=leaves)

    def eagerly(self):
        """The results and the gradients, or the error that torch raises."""
        leaves = self.at(self.count).leaves
        try:
            results = flat_arguments(self.function(*leaves))
            return results, _gradients(results, leaves)
        except Exception as error:
            return error


def _gradients(results, leaves):
    """Each entry has a weight of its own, which is NaN in the padding."""
    outputs = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
    wanted = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
    seeds = []
    for number, y in enumerate(outputs):
        angles = sum((axis + 1.3) * grid for axis, grid in enumerate(np.indices(slots_of(y).shape))) + number
        seed = torch.tensor(np.cos(angles), dtype=y.dtype)
        seeds.append(masked(seed, y.dims, math.nan) if isinstance(y, Padded) else seed)
    found = [None] * len(wanted)
    if outputs and wanted:
        found = torch.autograd.grad(list(map(slots_of, outputs)), wanted, seeds, allow_unused=True)
    return list(found)


def is_size(x):
    return type(x) is int and 1 < x < 60


def paddings(function, leaves, axis):
    """The fewest and the most places that can change together with ``axis`` of the first tensor, as torch judges."""
    first = next((number for number, x in enumerate(leaves) if isinstance(x, Tensor) and x.dim()), None)
    if first is None:  # A factory, whose sizes are numbers.
        sizes = [number for number, x in enumerate(leaves) if is_size(x)]
        return [Call(function, leaves, ((sizes[axis % len(sizes)], None),))]
    own = first, axis % leaves[first].dim()
    count = leaves[first].size(own[1])
    others = [(number, None) for number, x in enumerate(leaves) if type(x) is int and x == count and count > 3]
    others[:0] = [
        (number, axis)
        for number, x in enumerate(leaves)
        for axis in range(x.dim() if isinstance(x, Tensor) else 0)
        if x.size(axis) == count and (number, axis) != own
    ]
    choices = [each for size in range(len(others[:6]) + 1) for each in itertools.combinations(others[:6], size)]
    calls = [Call(function, leaves, (own, *each)) for each in choices]

    def works(call):
        return not isinstance(call.at(count + 1).eagerly(), Exception)

    fewest = next(filter(works, calls), None)
    if fewest is None:
        return calls[:1]
    most = next(filter(works, reversed(calls)))
    return [fewest] if most is fewest else [fewest, most]


def _every(x, step, start, value):
    return x.masked_fill(torch.arange(x.numel()).view(x.shape) % step == start, value)


def _is_index(x):
    return x.dtype in (torch.int32, torch.int64)


def _distinct(x, count):
    if _is_index(x):
        return x.clamp(-count, max(count - 1, 0))
    if not x.is_floating_point():
        return x
    return x * (1 - torch.arange(x.numel()).view(x.shape).double().sin().square() / 9).to(x.dtype)


def _tied(x, count):
    if x.is_floating_point():
        return (x / 4).round().abs()
    return x.clamp(0, 1) if _is_index(x) else ~x if x.dtype == torch.bool else x


CHANGES = {
    "repeated rows": lambda x, count: x,
    "ties": _tied,
    "infinities": lambda x, count: _every(_every(x, 7, 1, math.inf), 11, 3, -math.inf) if x.is_floating_point() else x,
    "only -inf": lambda x, count: torch.full_like(x, -math.inf) if x.is_floating_point() and x.dim() else x,
    "NaN": lambda x, count: _every(x, 7, 1, math.nan) if x.is_floating_point() else x,
    "an index too high": lambda x, count: _every(x, 3, 0, count) if _is_index(x) else x,
    "a negative index": lambda x, count: _every(x, 3, 0, -1) if _is_index(x) else x,
}


def variations(call, capacity):
    """The call as it is, then on other counts and values. Each comes with a label."""
    yield "as given", call
    for count in dict.fromkeys([capacity, 3, 2, 1, 0]):
        if count <= capacity and f"{count} distinct rows" not in call.left_out:
            yield f"{count} distinct rows", call.at(count, _distinct)
    has_indices = any(isinstance(x, Tensor) and _is_index(x) for x in call.leaves)
    for name, change in CHANGES.items():
        if (has_indices or "index" not in name) and name not in call.left_out:
            yield name, call.at(call.count + (name == "repeated rows"), change)
    yield "repeated rows, 1", call.at(1)


class Recording:
    """The graph of a call, its guards, and what the lowering claims to know of each result."""

    def __init__(self, call, capacity, facts, needs_values=False):
        self.capacity, self.facts = capacity, facts
        self.hints = Hints({"rows": call.count}, needs_values=needs_values)
        while True:
            try:
                if self.hints.needs_values:
                    self._lower(call, True, *self._tensors(call))
                self.graph = compat.trace_with_fake_tensors(
                    lambda *tensors: self._lower(call, False, *tensors), self._tensors(call)
                )
                break
            except Restart:
                continue
        self.draws = any(is_random(node.target, node.args, node.kwargs) for node in self.graph.graph.nodes)
        prune(self.graph.graph)
        drop_spare_masks(self.graph)
        self.graph.recompile()

    def _tensors(self, call):
        """The count, and the tensors padded with NaN, with indices far out of range, and with flags that are set."""
        tensors = [torch.tensor(call.count)]
        for number, x in enumerate(call.leaves):
            if isinstance(x, Tensor):
                shape = [self.capacity if axis in call.axes(number) else size for axis, size in enumerate(x.shape)]
                slots = x.new_full(shape, math.nan if x.is_floating_point() else 9999 if _is_index(x) else 1)
                slots[tuple(map(slice, x.shape))] = x.detach()
                tensors.append(slots.requires_grad_(x.requires_grad))
        return tensors

    def _lower(self, call, has_values, count, *tensors):
        state, waiting, leaves = Lowering(self.hints, torch.device("cpu"), has_values), list(tensors), []
        with lowered(state):
            rows = host_number("rows", (0, self.capacity), True, lambda: count)
            for number, x in enumerate(call.leaves):
                x, axes = waiting.pop(0) if isinstance(x, Tensor) else x, call.axes(number)
                if axes and isinstance(x, Tensor):
                    dims = [rows if axis in axes else size for axis, size in enumerate(x.shape)]
                    x = Padded(x, dims, self.facts(dims) if number == call.places[0][0] else Facts())
                leaves.append(rows if axes == [None] else x)
            with resumed(state):
                results = flat_arguments(call.function(*leaves))
            collect = Collector(state, ())
            self.results = collect(results)
            self.gradients = collect(_gradients(results, tensors))
            self.claims = [_Claims.of(y, collect) if isinstance(y, Padded) else None for y in results]
            self.requirements = [each[0] for each in state.requirements]
            self.report = collect(report()) if self.requirements else None
            self.guards = list(state.guards.values())
            for guard in self.guards:
                collect.need(guard.number)
        self.computed = collect.leaves
        return collect.outputs

    def replay(self, call):
        """The results, the gradients and a false claim if there is one. None if a guard fails."""
        values = {"rows": call.count}
        if broken([guard for guard in self.guards if guard.number.expression.on_host], values):
            return None
        with torch.no_grad():
            outputs = self.graph(*self._tensors(call))
        values.update({name: outputs[index].item() for name, index in self.computed.items()})
        if broken(self.guards, values):
            return None
        fill, wanted = Filler(outputs, values), [x for x in call.leaves if getattr(x, "requires_grad", False)]
        failure = self.requirements and first_failure(self.requirements, fill(self.report).tolist())
        if failure:
            raise failure[0].error(failure[1])
        gradients = [
            slots if slots is None else slots[tuple(map(slice, x.shape))]
            for slots, x in zip(fill(self.gradients), wanted)
        ]
        return fill(self.results), gradients, [each and _Claims(*fill(tuple(each))) for each in self.claims]


class _Claims(NamedTuple):
    facts: Any
    zeroed_slots: Any
    strides: Any

    @staticmethod
    def of(y, collect):
        is_settled = all(each.view_of is None or each.view_of.is_shared is None for each in y.with_bases())
        return _Claims(*collect((tuple(y.facts), y.slots if y.zeroed else None, list(y.strides) * is_settled)))

    def fault(self, real, stock):
        """``real`` has the entries that were replayed, and ``stock`` lies in memory as torch has it."""
        (low, high), repeats, largest, is_sorted, below = self.facts
        if self.zeroed_slots is not None and self.zeroed_slots.count_nonzero() != real.count_nonzero():
            return "its padding is said to be zero"
        if not real.numel() or real.is_complex():
            return None if largest in (None, -1) else f"its largest value is said to be {largest}, but it has none"
        if self.strides and any(a != b and size > 1 for a, b, size in zip(self.strides, stock.stride(), stock.shape)):
            return f"its strides are said to be {self.strides}, and are {stock.stride()}"
        x = real.double()
        rows = x.reshape(-1, x.size(-1) if x.dim() else 1)
        if (x < low).any() or (x > high).any():
            return f"its values are said to lie between {low} and {high}"
        if any(x.max() >= size for size in below):
            return f"its values are said to lie below {below}"
        if repeats < rows.size(1) and (rows[:, None] == rows[:, :, None]).sum(2).max() > repeats:
            return f"its values are said to occur {repeats} times"
        if largest is not None and largest != x.max():
            return f"its largest value is said to be {largest}"
        return "it is said to be sorted" if is_sorted and (rows.diff() < 0).any() else None


def _difference(found, expected, has_values, only_finite, source=None):
    """A gradient that is not finite in torch may be any such number. Nor has torch one for a NaN ``source``."""
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        is_number = not isinstance(found, Tensor) and not isinstance(expected, Tensor)
        is_equal = is_number and (found == expected or (found != found and expected != expected))
        return None if is_equal else f"{found!s:.40} for {expected!s:.40}"
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype} {list(found.shape)} for {expected.dtype} {list(expected.shape)}"
    found, expected = found.to_dense(), expected.detach().to_dense()
    tolerance = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float32: 1e-5}.get(found.dtype, 0)
    off = ~torch.isclose(found, expected, tolerance, tolerance, equal_nan=True)
    if source is not None:
        off &= (found.isfinite() | expected.isfinite()) & ~source.isnan()
    if only_finite:
        off &= found.isfinite() & expected.isfinite()
    return f"{found[off][0]} for {expected[off][0]}" if has_values and off.any() else None


def _judged(call, found, expected, draws=False):
    if isinstance(expected, ValueError) and "more than 1 value per channel" in str(expected):
        return RAISES if isinstance(found, Exception) else SINGLE_ROW
    if isinstance(expected, Exception):
        return RAISES if isinstance(found, Exception) else f"gives numbers where torch raises {expected!r:.150}"
    if isinstance(found, Exception):
        return f"raises {found!r:.200}"
    tensors = [x for x in call.leaves if isinstance(x, Tensor)]
    sources = [x for x in tensors if x.requires_grad]
    only_finite = call.spreads_nan and not all(x.isfinite().all() for x in tensors)
    for kind, ours, stock in zip(("result", "gradient"), found, expected):
        if len(ours) != len(stock):
            return f"has {len(ours)} {kind}s for {len(stock)}"
        for number, (mine, own) in enumerate(zip(ours, stock)):
            source = sources[number] if kind == "gradient" else None
            difference = _difference(mine, own, call.has_values and not draws, only_finite, source)
            if difference:
                return f"has as {kind} {number} {difference}"
    faults = (claims and claims.fault(*pair) for claims, *pair in zip(found[2], found[0], expected[0]))
    return next(filter(None, faults), EQUAL)


def outcomes(calls, capacity, facts=lambda dims: Facts()):
    """For each label and call, what the recordings so far make of it. As in a run, a failed guard leads to another."""
    recordings = []

    def outcome(call):
        expected, found = call.eagerly(), None
        try:
            for recording in recordings:
                found = recording.replay(call)
                if found is not None:
                    break
            else:
                if len(recordings) >= _MOST_TRACES:
                    return GUARDED
                for needs_values in (False, True):
                    recording = Recording(call, capacity, facts, needs_values)
                    recordings.append(recording)
                    found = recording.replay(call)
                    if found is not None:
                        break
        except NoRuleError:
            return REFUSED
        except Exception as error:
            if compat.needs_values(error):
                return REFUSED
            return _judged(call, error, expected)
        return GUARDED if found is None else _judged(call, found, expected, recording.draws)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for label, call in calls:
            found = outcome(call)
            yield label, found
            if not recordings:
                return


def faults_of(function, *leaves, places=((0, 0),), capacity=9):
    """What goes wrong with ``function(*leaves)``, which must be neither refused nor an error as it is given."""
    call = Call(function, list(leaves), places)
    found = dict(outcomes(variations(call, capacity), capacity))
    return {label: each for label, each in found.items() if each not in ((EQUAL,) if label == "as given" else ALLOWED)}
