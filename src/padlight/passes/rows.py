"""Some of a tensor's rows, kept in fewer slots, and learning how many slots that takes."""

import math
from typing import Callable, Dict, Optional, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight.batching.padding.fixed_size import rounded_up
from padlight.passes.editing import insert
from padlight.tracing.fx_queries import evaluate, inputs_of

_PREFIX_SHARE, _SUBSET_SHARE = 0.8, 0.5  # Of the slots. A subset has to be gathered, and so must save more.
_GROWTH = 1.2

Choice = Tuple[bool, int]  # Whether the rows are a prefix, and their capacity.


class Capacities:
    """What the traces of one step have learned of the rows that they need. A capacity only ever grows.

    Attributes:
        known: By a name that is the same in every trace, each choice and how many ``overflows`` came before it.
        overflows: How many traces have been outgrown. Each widens the margin, so that few more are.
        of_rules: Those that were learned while the step was lowered.
    """

    def __init__(self) -> None:
        self.known: Dict[str, Tuple[bool, int, int]] = {}
        self.overflows = 0
        self.of_rules: Dict[str, int] = {}

    def note_overflow(self) -> None:
        self.overflows += 1

    def choose(self, name: str, flags: Tensor, samples: int) -> Optional[Choice]:
        """How to keep the rows that have one of the ``flags``. None if that saves too little.

        The fewer ``samples`` a batch has, the more do its sizes vary.
        """
        slots, count = len(flags), int(flags.sum())
        end = int(flags.nonzero().max()) + 1 if count else 0
        is_prefix, capacity, overflows = self.known.get(name, (True, 0, -1))
        if overflows < self.overflows:
            margin = (1.03 + 1 / math.sqrt(samples)) * _GROWTH ** (self.overflows * (self.overflows - 1) / 2)
            prefix, subset = (rounded_up(margin * rows + 3 * math.sqrt(rows) + 2) for rows in (end, count))
            is_prefix = is_prefix and subset > _SUBSET_SHARE * min(prefix, slots)
            capacity = max(capacity, prefix if is_prefix else subset)
            self.known[name] = is_prefix, capacity, self.overflows
        return (is_prefix, capacity) if capacity <= (_PREFIX_SHARE if is_prefix else _SUBSET_SHARE) * slots else None


class Rows:
    """The rows that have one of the ``flags``, in ``capacity`` slots. Rows past the last flag are not among them.

    Its nodes are inserted ``before`` one that is given. If more rows have a flag than there are slots, every index
    still stays in range, and ``count`` shows it.

    Attributes:
        needed: For each slot, whether it holds such a row. The others may hold anything.
        count: The slots that would have been enough.
    """

    def __init__(self, before: Node, flags: Node, choice: Choice) -> None:
        self.is_prefix, self.capacity = choice
        self.flags = flags
        parts = insert(before, self._prefix if self.is_prefix else self._subset, flags)
        self.needed, self.count, self.positions, self.places = parts

    def _prefix(self, flags: Tensor) -> Tuple[Tensor, Tensor, None, None]:
        ends = torch.arange(1, len(flags) + 1, device=flags.device)
        return flags[: self.capacity], torch.where(flags, ends, 0).max(), None, None

    def _subset(self, flags: Tensor) -> Tuple[Tensor, ...]:
        ranks, rows = flags.long().cumsum(0), torch.arange(len(flags), device=flags.device)
        slots = torch.where(flags, ranks - 1, self.capacity).clamp(max=self.capacity)
        positions = ranks.new_zeros(self.capacity + 1).scatter(0, slots, rows)[:-1]
        return rows[: self.capacity] < ranks[-1], ranks[-1], positions, slots.clamp(0, self.capacity - 1)

    def locate(self, before: Node, index: Node) -> Node:
        """The slot of each row in ``index``. For one that is not needed, it is any slot."""
        if self.is_prefix:
            return insert(before, Tensor.clamp, index, 0, self.capacity - 1)
        return insert(
            before, lambda places, at: places.index_select(0, at.clamp(0, len(places) - 1)), self.places, index
        )


def converted(before: Node, tensor: Node, old: Optional[Rows], new: Optional[Rows], slots: int) -> Node:
    """A ``tensor`` that holds the ``old`` rows, made to hold the ``new`` ones. None stands for all ``slots``."""
    size = slots if new is None else new.capacity
    if old is new:
        return tensor
    if all(rows is None or rows.is_prefix for rows in (old, new)):
        return insert(before, resized, tensor, size)
    index = new and new.positions
    index = index or insert(before, lambda like: torch.arange(size, device=like.device), tensor)
    return insert(before, torch.index_select, tensor, 0, index if old is None else old.locate(before, index))


def resized(tensor: Tensor, rows: int) -> Tensor:
    """Cut to ``rows`` rows, or filled up with zeros."""
    if rows > len(tensor):
        return torch.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 1) + [0, rows - len(tensor)])
    return tensor[:rows] if rows < len(tensor) else tensor


def example_values(module: GraphModule) -> Callable[[Node], Tensor]:
    """A function that gives a node's value on the example inputs, and computes only what that takes."""
    values = dict(zip(inputs_of(module), module.meta["examples"]))

    def value_of(wanted: Node) -> Tensor:
        waiting = [wanted]
        while waiting:
            missing = [each for each in waiting[-1].all_input_nodes if each not in values]
            if missing:
                waiting += missing
            elif (node := waiting.pop()) not in values:
                values[node] = evaluate(module, node, values.__getitem__)
        return values[wanted]

    return value_of
