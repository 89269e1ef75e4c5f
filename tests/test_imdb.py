import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "imdb.py"


@pytest.mark.slow
def test_the_example_is_far_above_chance(public_data, capsys, monkeypatch):
    pytest.importorskip("scipy")
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the example's own values are undone.
    runpy.run_path(str(EXAMPLE))["main"]([str(Path(public_data("IMDB"), "IMDB"))])
    assert float(re.search(r"movies: (\S+) %", capsys.readouterr().out).group(1)) > 50
