"""CI runs every slow test in some rotation, and those that are not rotated in each."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = """
import pytest

def test_default(): pass

@pytest.mark.parametrize("runtime", ["compiled"])
def test_default_compiled(runtime): pass

@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["static", "compiled"])
def test_slow(runtime): pass

@pytest.mark.slow
@pytest.mark.rotated(shares=2)
@pytest.mark.parametrize("number", range(3))
def test_long(number): pass
"""


@pytest.mark.slow
def test_the_shares_hold_each_rotated_test_once(tmp_path):
    for file in (Path(__file__).with_name("conftest.py"), Path(__file__).parents[1] / "pyproject.toml"):
        shutil.copy(file, tmp_path)
    (tmp_path / "test_example.py").write_text(EXAMPLE)

    def selected(share):
        command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "slow", "--share", share, "."]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
        return [line.partition("::test_")[2] for line in printed.splitlines() if "::test_" in line]

    assert selected("0xa0") == ["slow[static]", "slow[compiled]", "long[0]", "long[2]"]
    assert selected("0xa1") == ["slow[static]", "long[1]"]
