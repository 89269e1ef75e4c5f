import ast
import re
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

import padlight

from api_table import PINNED, public_api

SOURCE = Path(padlight.__file__).parent
STAGES = ["utils", "compat", "batching", "sampling", "masking", "geometry", "lowering", "tracing"]
STAGES += ["passes", "runtimes", "exporting", "datasets", "training"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, whose direction these tests would miss."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINNED.read_text("utf-8").splitlines(), "If that is meant, run `python tests/api_table.py`."
    exposed = {name for name, value in vars(padlight).items() if callable(value) and not name.startswith("_")}
    assert exposed == set(padlight.__all__)


def is_standard(name):
    if hasattr(sys, "stdlib_module_names"):
        return name in sys.stdlib_module_names
    origin = getattr(find_spec(name), "origin", None) or ""
    return name in sys.builtin_module_names or (
        origin.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in origin
    )


def test_the_source_imports_what_is_declared():
    toml = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]

    def modules(requirements):
        names = {re.match(r"[\w-]+", each)[0].lower().replace("-", "_") for each in requirements}
        return {{"pyyaml": "yaml"}.get(name, name) for name in names}

    extras = project["optional-dependencies"]
    optional = modules(each for name in extras.keys() - {"dev", "docs", "test"} for each in extras[name])
    imported = {name.partition(".")[0] for path in SOURCE.rglob("*.py") for name in imports_of(path)}
    needed = {name for name in imported if not is_standard(name)} - optional - {"padlight"}
    assert needed == modules(project["dependencies"])


@pytest.mark.parametrize("stage", STAGES)
def test_imports_point_to_earlier_stages_only(stage):
    later = [f"padlight.{name}" for name in STAGES[STAGES.index(stage) + 1 :]]
    # A name from the top of the package would bring every stage with it.
    top = [f"padlight.{name}." for name in padlight.__all__]
    lightning = ["lightning.", "pytorch_lightning."] if stage != "training" else []
    forbidden = ("padlight.cli", *later, *top, *lightning)
    imported = [name for path in (SOURCE / stage).rglob("*.py") for name in imports_of(path)]
    assert imported
    assert [name for name in imported if name == "padlight" or f"{name}.".startswith(forbidden)] == []


def test_each_folder_has_its_place_in_the_order():
    folders = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert folders - {"cli", "configs"} == set(STAGES)


def test_import_leaves_layers_stock_and_lightnings_messages_in_place_and_loads_no_optional_package():
    script = """
import logging, sys, warnings, torch, torch_geometric.nn.conv.gat_conv as gat
from lightning.pytorch.utilities import rank_zero
before, loaded = (torch.nn.BatchNorm1d.forward, gat.remove_self_loops), set(sys.modules)  # PyG may load pandas.
import padlight
assert before == (torch.nn.BatchNorm1d.forward, gat.remove_self_loops)
optional = {"pandas", "rdkit", "jsonargparse", "poptorch", "onnx", "onnxscript", "onnxruntime"}
assert not optional & (set(sys.modules) - loaded)

seen = []
handler = logging.Handler()
handler.emit = seen.append
logging.getLogger("lightning.pytorch").addHandler(handler)
rank_zero.rank_zero_info("news")
assert [record.msg for record in seen] == ["news"]
with warnings.catch_warnings(record=True) as caught:
    rank_zero.rank_zero_deprecation("old")
assert [warning.category for warning in caught] == [rank_zero.LightningDeprecationWarning]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    paths = {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    paths = {name.replace(".__init__", ""): path for name, path in paths.items()}
    waiting = {
        name: {each if each in paths else each.rpartition(".")[0] for each in imports_of(path)} & paths.keys()
        for name, path in paths.items()
    }
    assert "padlight.batching.budget" in waiting["padlight"]
    while True:
        free = [name for name, imported in waiting.items() if not imported & waiting.keys()]
        if not free:
            break
        waiting = {name: imported for name, imported in waiting.items() if name not in free}
    assert sorted(waiting) == []
