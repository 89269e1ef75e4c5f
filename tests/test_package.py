import ast
import subprocess
import sys
from pathlib import Path

import pytest

import padlight

SOURCE = Path(padlight.__file__).parent
STAGES = ["batching", "sampling", "masking", "tracing", "runtimes", "training"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("stage", STAGES)
def test_imports_point_to_earlier_stages_only(stage):
    later = [f"padlight.{name}" for name in STAGES[STAGES.index(stage) + 1 :]]
    forbidden = ("padlight.cli", *later, *(["lightning."] if stage != "training" else []))
    imported = [name for path in (SOURCE / stage).rglob("*.py") for name in imports_of(path)]
    assert imported
    assert [name for name in imported if f"{name}.".startswith(forbidden)] == []


def test_import_leaves_layers_stock_and_loads_no_optional_package():
    script = """
import sys, torch, torch_geometric.nn.conv.gat_conv as gat
before = torch.nn.BatchNorm1d.forward, gat.remove_self_loops
import padlight
assert before == (torch.nn.BatchNorm1d.forward, gat.remove_self_loops)
assert not {"rdkit", "jsonargparse", "poptorch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_import_leaves_lightnings_messages_where_users_filter_them():
    script = """
import logging, warnings
from lightning.pytorch.utilities import rank_zero
import padlight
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
