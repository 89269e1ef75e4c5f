"""What a step read from Python while it was traced, so that a later change is noticed."""

import itertools
import numbers
import operator
from typing import Any, Collection, Iterator, List, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from padlight.tracing.python_state.slots import ABSENT, Slot
from padlight.tracing.python_state.watcher import WHOLES, Watcher, contents_of, is_unchanged, same_contents

_tensor_spec = operator.attrgetter("shape", "dtype", "requires_grad", "is_cuda")


class Change(NamedTuple):
    text: str
    number: Optional[Slot] = None  # Where a number has changed, which could be an input of the graph instead.


def is_liftable(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, (np.integer, np.floating))


def _kind(value: Any) -> Any:
    if is_liftable(value):
        return isinstance(value, numbers.Integral)
    return Tensor if isinstance(value, Tensor) else type(value)


class Guards:
    """The present values of what was read. They are compared before every replay.

    Of the slots in ``loose`` only the kind of value matters. So it is with tensors, which each replay fetches anew, but
    of those in the slots that are ``used`` the shape and dtype matter too, and ``with_strides`` the layout.
    """

    def __init__(self, watcher: Watcher, loose: Collection[Any], used: Collection[Any], with_strides: bool) -> None:
        # Those in dictionaries come first, as they can be fetched without running any Python.
        self.reads = sorted(watcher.reads.values(), key=lambda read: not isinstance(read.slot.holder, dict))
        plain = [read.slot for read in self.reads if isinstance(read.slot.holder, dict)]
        self.holders = [slot.holder for slot in plain]
        self.keys = [slot.key for slot in plain]
        self.others = [read.slot for read in self.reads[len(plain) :]]
        self.loose = loose
        self.values = self._values()
        is_used = [isinstance(v, Tensor) and r.slot.identity in used for r, v in zip(self.reads, self.values)]
        self.tensors = list(itertools.compress(range(len(is_used)), is_used))
        self.tensor_specs = [_tensor_spec(self.values[index]) for index in self.tensors]
        self.strided = [index for index in self.tensors if with_strides and self.values[index].layout == torch.strided]
        self.strides = self._strides()
        # The graph has one input for a tensor that several slots hold.
        first = {id(self.values[index]): index for index in reversed(self.tensors)}
        self.twins = [(index, first[id(self.values[index])]) for index in self.tensors]
        self.twins = [pair for pair in self.twins if pair[0] != pair[1]]

        named = {id(read.slot.holder) for read in self.reads}
        found = [
            (c, label) for key, (c, _, label) in watcher.containers.items() if key in named or key in watcher.known
        ]
        self.whole = [(c, contents_of(c), label) for c, label in found if isinstance(c, WHOLES)]
        self.sized = [c for c, _ in found if not isinstance(c, np.ndarray)]
        self.labels = [label for c, label in found if not isinstance(c, np.ndarray)]
        self.lengths = list(map(len, self.sized))
        self.sought = watcher.absent_attributes()

    def hold(self) -> bool:
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Change]:
        values = self._values()
        for index in itertools.compress(itertools.count(), map(operator.is_not, self.values, values)):
            (slot, _, label), before, now = self.reads[index], self.values[index], values[index]
            is_free = isinstance(before, Tensor) or slot.identity in self.loose
            if _kind(before) is _kind(now) if is_free else is_unchanged(before, now):
                self.values[index] = now
                continue
            shown = f" from {before!r} to {now!r}" if isinstance(before, (int, float, str)) else ""
            yield Change(f"{label} changed{shown}", slot if is_liftable(before) and is_liftable(now) else None)
        tensors = list(map(self.values.__getitem__, self.tensors))
        if list(map(_tensor_spec, tensors)) != self.tensor_specs:
            index = next(i for i, x, spec in zip(self.tensors, tensors, self.tensor_specs) if _tensor_spec(x) != spec)
            yield Change(f"{self.reads[index].label} changed its shape, dtype or requires_grad")
        if self._strides() != self.strides:
            index = next(i for i, now, then in zip(self.strided, self._strides(), self.strides) if now != then)
            yield Change(f"{self.reads[index].label} changed its strides")
        for index, first in self.twins:
            if values[index] is not values[first]:
                yield Change(f"{self.reads[index].label} is no longer the same tensor as {self.reads[first].label}")
        if list(map(len, self.sized)) != self.lengths:
            for index, container in enumerate(self.sized):
                if len(container) != self.lengths[index] and self._has_news(container):
                    yield Change(f"{self.labels[index]} got or lost an entry")
                else:
                    self.lengths[index] = len(container)
        yield from (Change(f"{label} changed") for c, before, label in self.whole if not same_contents(c, before))

    def _has_news(self, container: Any) -> bool:
        """An object's new attribute matters only if the step has looked for it."""
        sought = self.sought.get(id(container))
        return sought is None or not sought.isdisjoint(container)

    def _strides(self) -> List[Any]:
        return list(map(Tensor.stride, map(self.values.__getitem__, self.strided)))

    def _values(self) -> List[Any]:
        return [*map(dict.get, self.holders, self.keys, itertools.repeat(ABSENT)), *map(Slot.get, self.others)]
