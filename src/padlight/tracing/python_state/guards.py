"""What a step read from Python while it was traced, so that a later change is noticed."""

import itertools
import numbers
import operator
import types
from collections import OrderedDict
from typing import Any, Collection, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.tracing.python_state.objects import (
    SEQUENCES,
    WHOLES,
    contents_of,
    entries_of_cache,
    is_a,
    is_unchanged,
    same_contents,
)
from padlight.tracing.python_state.slots import ABSENT, Attributes, Identity, Slot
from padlight.tracing.python_state.stand_ins import is_liftable
from padlight.tracing.python_state.unseen import Refusing
from padlight.tracing.python_state.watcher import Watcher

_tensor_spec = operator.attrgetter("shape", "dtype", "requires_grad", "is_cuda")
_call = operator.methodcaller("__call__")


class Change(NamedTuple):
    text: str
    number: Optional[Slot] = None  # Where a number has changed, which could be an input of the graph instead.


def _kind(value: object) -> object:
    if is_liftable(value):
        return isinstance(value, numbers.Integral)
    return Tensor if isinstance(value, Tensor) else type(value)


def _place_of(slot: Slot) -> Tuple[int, Any]:
    """Which of ``_FETCHERS`` gets at a slot, and from what."""
    holder = slot.holder
    if is_a(holder, Attributes):
        return (1, vars(holder.owner)) if is_a(holder.owner, type) else (2, holder.owner)
    return (0 if is_a(holder, dict) else 3), holder


# None of them runs any Python.
_FETCHERS: Tuple[Any, ...] = (dict.get, types.MappingProxyType.get, getattr)


class Guards:
    """The present values of what was read. They are compared before every replay.

    Of the slots in ``loose`` only the kind of value matters. So it is with tensors, which each replay fetches anew, but
    of those in the slots that are ``used`` the shape and dtype matter too, and ``with_strides`` the layout.
    """

    def __init__(
        self, watcher: Watcher, loose: Collection[Identity], used: Collection[Identity], with_strides: bool
    ) -> None:
        self.reads = sorted(watcher.reads.values(), key=lambda read: _place_of(read.slot)[0])
        self.indices = list(range(len(self.reads)))
        self.places: List[Tuple[List[Any], List[Any]]] = [([], []) for _ in range(len(_FETCHERS) + 1)]
        for read in self.reads:
            way, holder = _place_of(read.slot)
            self.places[way][0].append(holder)
            self.places[way][1].append(read.slot.key)
        self.loose = set(loose) - watcher.guarded_only
        self.reached = watcher.reached()
        self.values = self._values()
        self.names = watcher.names
        self.found = [index for index, value in enumerate(self.values) if is_a(value, Tensor)]
        self.attributes = self._attributes_of_tensors()
        self.tensors = [index for index in self.found if self.reads[index].slot.identity in used]
        self.tensor_specs = [_tensor_spec(self.values[index]) for index in self.tensors]
        self.strided = [index for index in self.tensors if with_strides and self.values[index].layout == torch.strided]
        self.strides = self._strides()
        self.are_as_before = compat.laid_out_like()
        # The graph has one input for a tensor that several slots hold.
        first = {id(self.values[index]): index for index in reversed(self.tensors)}
        self.aliases = [(index, first[id(self.values[index])]) for index in self.tensors]
        self.aliases = [pair for pair in self.aliases if pair[0] != pair[1]]
        self.distinct = list(first.values())
        self.settings = list(map(_call, compat.SETTINGS.values()))

        tried = watcher.sought()
        # Of an object's or a class's own dictionary, a new entry matters only if the step has looked for it.
        tables = [(c, label, tried.get(key)) for key, (c, _, label) in watcher.containers.items()]
        tables += [(vars(kind), kind.__name__, names) for kind, (_, names) in watcher.classes.items() if names]
        tables += [(r.value, r.label, None) for r in self.reads if is_a(watcher.given.get(r.slot.identity), Refusing)]
        self.whole = [(c, contents_of(c), label) for c, label, _ in tables if is_a(c, WHOLES)]
        self.whole += [(entries_of_cache(f), contents_of(entries_of_cache(f)), label) for f, _, label in watcher.caches]
        distinct = {
            (id(c), names is None): (c, label, None if names is None else names.difference(c))
            for c, label, names in tables[::-1]
            if is_a(c, (*SEQUENCES, types.MappingProxyType)) or (id(c) in watcher.containers and is_a(c, dict))
        }
        # Most are a layer's tables of hooks.
        empty = [key for key, (table, _, _) in distinct.items() if type(table) in (dict, OrderedDict) and not table]
        self.empty_tables = list(map(distinct.pop, empty))
        self.empty = [table for table, _, _ in self.empty_tables]
        self.tables: List[Tuple[Any, str, Optional[Set[str]]]] = list(distinct.values())
        self.sized = [table for table, _, _ in self.tables]
        filled = [each for each in self.tables if is_a(each[0], dict) and each[0]]
        self.owned = [table for table, _, sought in filled if sought is not None]
        self.ordered = [table for table, _, sought in filled if sought is None and len(table) > 1]
        self.tables += [each for each in filled if each[2] is not None]
        self.tables += [each for each in filled if each[2] is None and len(each[0]) > 1]
        self.entries = self._entries()
        self.layers = [known for known in watcher.known.values() if is_a(known.value, torch.nn.Module)]
        self.objects = [known.value for known in self.layers]
        self.classes = [known.kind for known in self.layers]

    def hold(self) -> bool:
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Change]:
        values = self._values()
        for index in itertools.compress(self.indices, map(operator.is_not, self.values, values)):
            (slot, _, label), before, now = self.reads[index], self.values[index], values[index]
            # The step may compare an object with one that it has by another name.
            is_loose = slot.identity in self.loose and (is_liftable(now) or id(now) not in self.reached)
            is_free = isinstance(before, Tensor) or is_loose
            if _kind(before) is _kind(now) if is_free else is_unchanged(before, now):
                self.values[index] = now
                continue
            shown = f" from {before!r} to {now!r}" if isinstance(before, (int, float, str)) else ""
            yield Change(f"{label} changed{shown}", slot if is_liftable(before) and is_liftable(now) else None)
        if not self.are_as_before(*map(self.values.__getitem__, self.distinct)):
            yield from self._changed_tensors()
        attributes = self._attributes_of_tensors()
        for index, name in {**self.attributes, **attributes}:
            if not is_unchanged(*(each.get((index, name), ABSENT) for each in (self.attributes, attributes))):
                yield Change(f"{self.reads[index].label}.{name} changed")
        for index, first in self.aliases:
            if values[index] is not values[first]:
                yield Change(f"{self.reads[index].label} is no longer the same tensor as {self.reads[first].label}")
        for table, label, sought in self.empty_tables if any(self.empty) else ():
            if table and (sought is None or not sought.isdisjoint(table)):
                yield Change(f"{label} got or lost an entry")
        entries = self._entries()
        if entries != self.entries:
            for index, (table, label, sought) in enumerate(self.tables):
                if entries[index] != self.entries[index] and (sought is None or not sought.isdisjoint(table)):
                    yield Change(f"{label} got or lost an entry")
                else:
                    self.entries[index] = entries[index]
        if list(map(type, self.objects)) != self.classes:
            changed = (known for known in self.layers if type(known.value) is not known.kind)
            yield Change(f"{next(changed).label} changed its class")
        for name, before, now in zip(compat.SETTINGS, self.settings, map(_call, compat.SETTINGS.values())):
            if now != before:
                yield Change(f"{name} changed from {before} to {now}")
        for container, before, label in self.whole:
            if not same_contents(container, before):
                yield Change(f"{label} changed")

    def _changed_tensors(self) -> Iterator[Change]:
        tensors = list(map(self.values.__getitem__, self.tensors))
        if list(map(_tensor_spec, tensors)) != self.tensor_specs:
            index = next(i for i, x, spec in zip(self.tensors, tensors, self.tensor_specs) if _tensor_spec(x) != spec)
            yield Change(f"{self.reads[index].label} changed its shape, dtype or requires_grad")
        elif self._strides() != self.strides:
            index = next(i for i, now, then in zip(self.strided, self._strides(), self.strides) if now != then)
            yield Change(f"{self.reads[index].label} changed its strides")
        else:
            self.are_as_before = compat.laid_out_like([self.values[index] for index in self.distinct])

    def _entries(self) -> List[object]:
        """One for each of ``tables``: all lengths, each object's newest attribute, and each dictionary's order."""
        newest = map(next, map(reversed, self.owned), itertools.repeat(None))
        return [*map(len, self.sized), *newest, *map(list, self.ordered)]

    def _attributes_of_tensors(self) -> Dict[Tuple[int, str], object]:
        found = list(map(vars, map(self.values.__getitem__, self.found)))
        pairs = itertools.compress(zip(self.found, found), found)
        return {(index, name): own[name] for index, own in pairs for name in self.names.intersection(own)}

    def _strides(self) -> List[Tuple[int, ...]]:
        return list(map(Tensor.stride, map(self.values.__getitem__, self.strided)))

    def _values(self) -> List[Any]:
        values: List[object] = []
        try:
            for fetch, place in zip(_FETCHERS, self.places):
                values += map(fetch, *place, itertools.repeat(ABSENT))
            values += map(operator.getitem, *self.places[-1])
            return values
        except (LookupError, ValueError):  # A list has become shorter, or a closure's cell is empty.
            return [read.slot.get() for read in self.reads]
