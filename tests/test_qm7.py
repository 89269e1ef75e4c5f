import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "qm7.py"


@pytest.fixture
def example(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that the example's own values are undone.
    return runpy.run_path(str(EXAMPLE))


def errors(example, capsys, *args):
    example["main"]([str(arg) for arg in args])
    printed = capsys.readouterr().out
    return [float(re.search(rf"{name}: +(\S+)", printed).group(1)) for name in ("atom counts", "SchNet")]


@pytest.mark.slow
def test_the_example_runs_on_a_file_of_that_form(example, capsys, tmp_path):
    rng = np.random.default_rng(0)
    ptr = np.concatenate([[0], rng.integers(2, 6, 40).cumsum()])
    z = rng.choice([1, 6], ptr[-1])
    energy = np.add.reduceat(-10.0 * z, ptr[:-1])
    np.savez(tmp_path / "made_up.npz", ptr=ptr, z=z, pos=rng.normal(size=(ptr[-1], 3)), energy_pbe0=energy)
    # These energies are a sum over atoms, which both must find.
    assert max(errors(example, capsys, tmp_path / "made_up.npz", "--epochs", 1)) < 0.01


@pytest.mark.slow
@pytest.mark.rotated
def test_the_example_beats_a_fit_to_atom_counts_and_equals_its_eager_run(example, capsys):
    if not os.environ.get("PADLIGHT_DATA"):
        pytest.skip("PADLIGHT_DATA is not set")
    args = Path(os.environ["PADLIGHT_DATA"], "QM7", "qm7.npz"), "--epochs", 3
    baseline, model = errors(example, capsys, *args)
    assert baseline == pytest.approx(15.1, abs=1.5)
    assert model < baseline / 3
    assert errors(example, capsys, *args, "--eager")[1] == pytest.approx(model, rel=0.02)
