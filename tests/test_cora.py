import runpy
from pathlib import Path

import pytest

from support import RUNTIMES

EXAMPLE = Path(__file__).parents[1] / "examples" / "cora.py"


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("task, seeds, least", [("gcn", 5, 0.805), ("sage", 1, 0.77), ("links", 1, 0.88)])
def test_the_example_reaches_its_score(task, seeds, least, runtime, public_data, monkeypatch):
    pytest.importorskip("scipy")
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the example's own values are undone.
    arguments = [task, public_data("Cora"), "--seeds", str(seeds), "--runtime", runtime]
    assert runpy.run_path(str(EXAMPLE))["main"](arguments) > least
