import json
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
@pytest.mark.rotated
def test_every_setting_runs_and_the_static_ones_learn_alike(tmp_path):
    pytest.importorskip("rdkit")
    small = ["--models=gat", "--batch-sizes=16", "--limit=80", "--workers=0", "--warm-up=1", "--epochs=1"]
    subprocess.run([sys.executable, FOLDER / "epochs.py", *small], cwd=tmp_path, check=True)
    results = json.loads((tmp_path / "runs" / "epochs.jsonl").read_text())["results"]
    assert len(results) == 7 and all(len(found["train"]) == 1 for found in results.values())
    scores = [found["score"] for name, found in results.items() if name.startswith(("padlight", "static"))]
    assert scores == pytest.approx(scores[:1] * 4, rel=1e-2)
