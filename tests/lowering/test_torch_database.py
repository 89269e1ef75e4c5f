"""Torch's own OpInfo and ModuleInfo entries, each traced with a padded size and replayed on other counts and values."""

import collections

import pytest
import torch

from replay_support import ALLOWED, EQUAL, REFUSED
from torch_database_support import entries, outcomes_of

FEWEST_EXACT = 700  # So that refusing is no way to pass.
# One or two for each family of rules.
SHARE = [
    *("div.floor_rounding", "amax", "logsumexp", "median", "topk", "cat", "reshape", "narrow", "index_fill"),
    *("nonzero", "addmm", "linalg.solve", "arange", "nn.functional.nll_loss", "nn.Linear"),
    *("kron", "linalg.lu_solve"),
]


def judged(name, samples):
    """Whether an entry is exact, refused or has no sample that can be padded, and the replays that went wrong."""
    found = list(outcomes_of(name, samples))
    faults = [f"{name}, {call}, {change}: {outcome}" for call, change, outcome in found if outcome not in ALLOWED]
    kinds = {outcome for _, _, outcome in found}
    return "faulty" if faults else "exact" if EQUAL in kinds else "refused" if REFUSED in kinds else "unused", faults


@pytest.mark.parametrize("name", SHARE)
def test_an_entry_is_exact(name):
    assert judged(name, 2) == ("exact", [])


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="the faults of torch's own kernels are listed from 2.11 on")
def test_each_entry_is_exact_or_refused_and_most_are_exact():
    verdicts = [judged(name, 4) for name in entries()]
    counts = collections.Counter(verdict for verdict, _ in verdicts)
    print(dict(counts))
    assert not counts["faulty"], "\n".join(fault for _, faults in verdicts for fault in faults[:3])
    assert counts["exact"] >= FEWEST_EXACT
