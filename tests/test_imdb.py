import runpy
from pathlib import Path

import pytest

from support import RUNTIMES

EXAMPLE = Path(__file__).parents[1] / "examples" / "imdb.py"


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_example_is_far_above_chance(runtime, public_data, monkeypatch):
    pytest.importorskip("scipy")
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the example's own values are undone.
    assert runpy.run_path(str(EXAMPLE))["main"]([str(Path(public_data("IMDB"), "IMDB")), "--runtime", runtime]) > 0.5
