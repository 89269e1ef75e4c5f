"""padlight as users get it: built, and installed outside the checkout. Its dependencies are this environment's."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **variables):
    environment = {**{key: value for key, value in os.environ.items() if key != "PYTHONPATH"}, **variables}
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the working tree, so that uncommitted work is tested and no build output is left here."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """The sdist, and the wheel that pip makes from it."""
    folder = tmp_path_factory.mktemp("dist")
    backend = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", backend, cwd=repository)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return sdist, wheel


def test_the_sdist_and_the_wheel_hold_the_whole_source(repository, built):
    tracked = {name for name in run("git", "ls-files", cwd=repository).splitlines() if not name.startswith(".")}
    with tarfile.open(built[0]) as sdist, zipfile.ZipFile(built[1]) as wheel:
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
        in_wheel = {f"src/{name}" for name in wheel.namelist() if ".dist-info/" not in name}
    assert tracked - in_sdist == set()
    assert in_wheel == {name for name in tracked if name.startswith("src/")}
    assert "src/padlight/py.typed" in in_wheel


@pytest.mark.rotated
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_the_quick_start(origin, repository, built, tmp_path):
    pytest.importorskip("rdkit")
    source, target = built[1] if origin == "wheel" else f"git+{repository.as_uri()}", tmp_path / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", target, source, cwd=tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), flags=re.DOTALL)
    blocks = [block.replace('strategy="static"', "strategy=padlight.StaticStrategy(compile=True)") for block in blocks]
    (tmp_path / "start.py").write_text("\n".join([*blocks, "print('\\n', padlight.__file__)"]), encoding="utf-8")
    printed = run(sys.executable, "-W", "error:padlight could not", "start.py", cwd=tmp_path, PYTHONPATH=str(target))
    # An editable install must not have stood in.
    assert printed.splitlines()[-1].strip() == str(target / "padlight" / "__init__.py")
    assert "fit" in run(target / "bin" / "padlight", "--help", cwd=tmp_path, PYTHONPATH=str(target))
