"""The global random generators of Python, NumPy and torch, as plain values that a checkpoint can hold."""

import random
from contextlib import contextmanager
from typing import Any, Dict, Iterator, Mapping

import numpy as np
import torch


def host_generator_states() -> Dict[str, Any]:
    """Python's and NumPy's. Equal states compare equal."""
    state: Any = np.random.get_state()
    return {"python": random.getstate(), "numpy": (state[0], state[1].tolist(), *state[2:])}


def generator_states() -> Dict[str, Any]:
    """Those, and torch's for the CPU."""
    return {**host_generator_states(), "torch": torch.get_rng_state()}


def set_generator_states(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Draws inside leave no trace outside."""
    before = generator_states()
    try:
        yield
    finally:
        set_generator_states(before)


@contextmanager
def seeded(*numbers: int) -> Iterator[None]:
    """Likewise, and they depend on ``numbers`` alone."""
    seeds = np.random.SeedSequence(numbers).generate_state(3).tolist()
    with keeping_generators():
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        torch.default_generator.manual_seed(seeds[2])
        yield
