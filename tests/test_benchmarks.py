import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


@pytest.mark.slow
@pytest.mark.rotated
def test_a_setting_that_fails_is_reported_and_the_others_go_on(tmp_path):
    record = {"x": torch.ones(2, 9), "edge_index": torch.tensor([[0], [1]]), "y": torch.ones(1, 1)}
    torch.save([record] * 40, tmp_path / "few.pt")
    small = [
        "--models=small-gat",
        "--batch-sizes=16",
        "--graphs=few.pt",
        "--workers=0",
        "--warm-up=1",
        "--epochs=1",
        "--brief",
    ]
    command = [sys.executable, FOLDER / "epochs.py", *small, "--settings", "stock eager, 0 workers", "static"]
    without_compiler = {**os.environ, "CXX": str(tmp_path / "absent")}
    done = subprocess.run(command, cwd=tmp_path, env=without_compiler, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "'static' has failed" in done.stdout and "| SMALL-GAT | 16 |" in done.stdout


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs Inductor")
def test_the_rewrites_save_a_gpu_a_quarter_of_its_kernels(tmp_path):
    ring = torch.stack([torch.arange(32) % 16, torch.arange(1, 33) % 16])
    record = {"x": torch.ones(16, 9), "edge_index": ring, "edge_attr": torch.ones(32, 3), "y": torch.ones(1, 1)}
    torch.save([record] * 256, tmp_path / "rings.pt")
    command = [sys.executable, FOLDER / "kernels.py", "--graphs=rings.pt"]
    table = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    before, after = (int(row.split("|")[-2]) for row in table.splitlines()[-2:])
    assert after < 0.75 * before
