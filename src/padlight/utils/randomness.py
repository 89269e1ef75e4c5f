"""The global random generators of Python, NumPy and torch, as plain values that a checkpoint can hold."""

import copy
import random
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, Mapping, Optional

import numpy as np
import torch


def host_generator_states() -> Dict[str, Any]:
    """Return the states of Python's and NumPy's global generators, as values that can be compared with ``==``."""
    state: Any = np.random.get_state()
    return {"python": random.getstate(), "numpy": (state[0], state[1].tolist(), *state[2:])}


def generator_states() -> Dict[str, Any]:
    """Return the states of the global generators of Python, NumPy and torch's CPU."""
    return {**host_generator_states(), "torch": torch.get_rng_state()}


def set_generator_states(states: Mapping[str, Any]) -> None:
    """Restore what ``generator_states`` returned."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])


def rewinding(generator: object) -> Optional[Callable[[], object]]:
    """Return what puts a random generator back into its present state, or None for any other object."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, (np.random.RandomState, torch.Generator)):
        return partial(generator.set_state, generator.get_state())  # type: ignore[arg-type]
    return partial(generator.setstate, generator.getstate()) if type(generator) is random.Random else None


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Save and restore the random generators of Python, NumPy and torch's CPU around a block."""
    before = generator_states()
    try:
        yield
    finally:
        set_generator_states(before)


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch's CPU from ``numbers`` for a block, and then restore them."""
    seeds = np.random.SeedSequence(numbers).generate_state(3).tolist()
    with keeping_generators():
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        torch.default_generator.manual_seed(seeds[2])
        yield


def copy_of(module: torch.nn.Module, memo: Dict[int, object]) -> torch.nn.Module:
    """Return ``deepcopy(module, memo)``, whatever the generators' states, and leave those alone.

    PyG's ``Sequential`` draws a name for its generated ``forward``, and gets another model's if that name is taken.
    """
    with keeping_generators():
        random.seed()
        return copy.deepcopy(module, memo)
