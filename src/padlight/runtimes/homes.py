"""Places of their own for the tensors that keep moving between steps, since a CUDA graph holds addresses."""

from collections import Counter
from contextlib import contextmanager
from typing import Collection, Dict, Iterator, List, Sequence

import torch
from torch import Tensor

from padlight import compat

_MOVES = 2  # One may be a checkpoint that is loaded.


class Homes:
    """Follows a step's state, of which a hook may replace some in each step, as ``p.data = p.data.clamp(-1, 1)`` does.

    What the step itself writes gets no home. The ``written`` are its positions.
    """

    def __init__(self, device: torch.device, written: Collection[int]) -> None:
        self.device = device
        self.written = written
        self.addresses: List[int] = []
        self.moves: Counter[int] = Counter()
        self.homes: Dict[int, Tensor] = {}

    @contextmanager
    def staying(self, state: List[Tensor], updated: Sequence[Tensor]) -> Iterator[List[Tensor]]:
        """``state``, with those that have moved at home. The ``updated`` parameters take their new values back."""
        self._note_moves(state)
        storages = Counter(each.untyped_storage().data_ptr() for each in state) if self.homes else {}
        homes = {p: home for p, home in self.homes.items() if storages[state[p].untyped_storage().data_ptr()] == 1}
        compat.copy_all(list(homes.values()), [state[place] for place in homes])
        ids = set(map(id, updated if homes else ()))
        trained = [(state[place], state[place].data, home) for place, home in homes.items() if id(state[place]) in ids]
        for weight, _, home in trained:
            weight.data = home
        try:
            yield [homes.get(place, each) for place, each in enumerate(state)] if homes else state
        finally:
            for weight, own, _ in trained:
                weight.data = own
            compat.copy_all([own for _, own, _ in trained], [home for _, _, home in trained])

    def _note_moves(self, state: List[Tensor]) -> None:
        before, self.addresses = self.addresses, list(map(Tensor.data_ptr, state))
        if before == self.addresses:
            return
        self.moves.update(place for place, (old, new) in enumerate(zip(before, self.addresses)) if old != new)
        for place, moves in self.moves.items():
            suits = place not in self.written and state[place].device == self.device and state[place].is_contiguous()
            if moves >= _MOVES and suits and place not in self.homes:
                self.homes[place] = torch.empty_like(state[place], requires_grad=False)
