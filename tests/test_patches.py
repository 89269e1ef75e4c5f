"""Every patch of another library is listed, goes through the registry, and is undone."""

import ast
import gc
import logging
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import padlight
from padlight.compat import patches, registry
from padlight.compat.registry import Patch
from padlight.lowering import replacements
from padlight.lowering.replacements.batch_norm import allowing_single_rows
from padlight.lowering.shadows import shadowed
from padlight.tracing.effects import recording
from padlight.utils.patching import replaced

from patch_table import PAGE, PATCHES, page
from support import Module, graphs, trainer

SOURCE = Path(padlight.__file__).parent
LIBRARIES = ("torch", "torch_geometric", "torchmetrics", "lightning", "logging", "builtins", "io")


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == page(), "Run `python tests/patch_table.py`."


def root_of(node):
    while isinstance(node, (ast.Attribute, ast.Subscript)) or ast.dump(node).startswith("Call(func=Name(id='vars'"):
        node = node.args[0] if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)


def stray_patches(source):
    """The lines that change something imported, use `mock` or `Patch`, or call setattr on what may be foreign."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))]
    imported = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
    own = {"self", "cls", *(node.name for node in nodes if isinstance(node, ast.ClassDef))}
    for node in nodes:
        called = getattr(node.func, "id", None) if isinstance(node, ast.Call) else None
        is_write = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if (
            (node in imports and "mock" in ast.dump(node))
            or (is_write and root_of(node) in imported)
            or (called in ("setattr", "delattr") and root_of(node.args[0]) not in own)
            or (called == "replaced" and root_of(node.args[0]) in imported)
            or called == "Patch"
        ):
            yield node.lineno


def test_nothing_is_patched_outside_the_registry():
    bad = "import torch\ntorch.nn.x = 1\nsetattr(kind, 'x', 1)\nreplaced(torch, 'x', 1)\nfrom unittest import mock"
    assert sorted(stray_patches(bad)) == [2, 3, 4, 5]
    allowed = [SOURCE / "compat" / "registry.py", SOURCE / "compat" / "patches.py", SOURCE / "utils" / "patching.py"]
    sources = {path: path.read_text("utf-8") for path in SOURCE.rglob("*.py") if path not in allowed}
    assert [f"{path}:{line}" for path, source in sources.items() for line in stray_patches(source)] == []
    with pytest.raises(AssertionError, match="Declare the patch"), replaced(torch.nn.Linear, "forward", None):
        pass

    text = "".join(sources.values())
    applied = [name for name, patch in vars(patches).items() if patch in PATCHES and patch.scope != patches.ON_INSTANCE]
    assert [name for name in applied if f"patches.{name}" not in text] == []


def our_code_in_libraries():
    """The names under which a library's module, or a class in one, holds a function or an object of padlight's."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in LIBRARIES and m]
    classes = {id(v): v for m in modules for v in list(vars(m).values()) if issubclass(type(v), type)}
    found = set()
    for owner in (*modules, *classes.values(), Module):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is classmethod else value
            is_ours = type(function) is types.FunctionType and function.__code__.co_filename.startswith(str(SOURCE))
            if is_ours or type(value).__module__ == "padlight.lowering.shadows":
                found.add((owner.__name__, name))
    return found


def test_all_is_stock_again_after_a_run_but_what_is_listed_as_patched_at_import():
    def settings():
        return torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled, torch.get_default_dtype(), gc.isenabled()

    before, stock_settings = our_code_in_libraries(), settings()
    trainer("static", max_epochs=1).fit(Module(), padlight.PaddedDataModule(graphs(4), batch_size=3))
    assert our_code_in_libraries() == before and settings() == stock_settings
    permanent = {patch for patch in PATCHES if patch.scope == patches.AT_IMPORT}
    assert {patch for place in registry._PLACES.values() for patch, _ in place.users} == permanent
    listed = " ".join(patch.targets for patch in permanent)
    foreign = [name for owner, name in before if owner != "Module"]
    searches = {"knn", "knn_graph", "radius"}  # Which of these are patched depends on PyG's version and extras.
    assert len([name for name in foreign if name not in searches]) == 3
    assert all(name in listed for name in foreign)


def test_blocks_that_overlap_keep_each_patch_until_its_last_user_leaves():
    class Base:
        value = "stock"

    class Owner(Base):
        pass

    first, second = (Patch("value", "", "", "") for _ in range(2))
    blocks = [ExitStack() for _ in range(3)]
    for block, patch, mark in zip(blocks, (first, second, first), "121"):
        block.enter_context(patch.attribute(Owner, "value", lambda stock, mark=mark: stock + mark))
    seen = []
    for block in blocks:
        seen.append(sorted(Owner.value[5:]))
        block.close()
    assert seen == [["1", "2"], ["1", "2"], ["1"]] and "value" not in vars(Owner)


def test_a_shadow_outlives_the_block_that_made_it_while_another_needs_it():
    scope = {"max": "the file's own"}
    with ExitStack() as later:
        with shadowed(scope, {"len"}):
            later.enter_context(shadowed(scope, {"len"}))
        assert "len" in scope and scope["max"] == "the file's own"
    assert scope == {"max": "the file's own"}


def test_threads_that_come_and_go_see_their_own_behaviour_and_leave_stock():
    stock, norm = torch.nn.BatchNorm1d.forward, torch.nn.BatchNorm1d(2)

    def work(number):
        if number % 3 == 0:
            with allowing_single_rows():
                return norm(torch.ones(1, 2))
        with replacements.installed() if number % 3 == 1 else ExitStack(), pytest.raises(ValueError, match="1 value"):
            torch.nn.BatchNorm1d(2)(torch.ones(1, 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(150)))
        with allowing_single_rows():
            pool.submit(work, 2).result()
    assert torch.nn.BatchNorm1d.forward is stock


def test_another_thread_logs_at_once_and_from_its_own_line(monkeypatch):
    records, logger = [], logging.Logger("mine")
    monkeypatch.setattr(logger, "handle", records.append)

    def say():
        logger.warning("now")

    with ThreadPoolExecutor(1) as pool, recording(torch.nn.Module()) as effects:
        pool.submit(say).result()
    assert not effects and [(record.msg, record.funcName) for record in records] == [("now", "say")]
