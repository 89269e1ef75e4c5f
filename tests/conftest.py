import gc
import logging
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from padlight.batching.padding import fixed_size
from padlight.compat import inductor
from padlight.runtimes.ipu.base import IPURuntime

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
inductor.PRECOMPILES_HEADERS = True


def pytest_addoption(parser):
    parser.addoption("--share", type=lambda text: int(text, 0), help="which share of the rotated tests to run")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Marks are added before `-m` selects, and the share is taken of what it leaves."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if is_for_torch_2_0(item, params) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.rotated(shares=4))
        if item.get_closest_marker("slow") and compiles(params):
            item.add_marker(pytest.mark.rotated)
    result = yield
    if config.getoption("share") is not None:
        others = set(in_other_shares(items, config.getoption("share")))
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    return result


def in_other_shares(items, number):
    """The rotated tests are dealt out in turn, so each is in exactly one share."""
    dealt = Counter()
    for item in items:
        rotated = item.get_closest_marker("rotated")
        if rotated and item.get_closest_marker("slow"):
            shares = rotated.kwargs.get("shares", 16)
            if (dealt[shares] - number) % shares:
                yield item
            dealt[shares] += 1


def compiles(params):
    names = {value for value in params.values() if isinstance(value, str)}
    return params.get("compile") is True or bool(names & {"compiled", "Inductor"})


def is_for_torch_2_0(item, params):
    """PopTorch exists for torch 2.0 only, so a later torch leaves its double to `make test-py38` and to slow runs.

    So it does with the emulator, where that is one of several runtimes of a test.
    """
    on_double = "double" in (*item.fixturenames, params.get("ipu"), params.get("through_poptorch"))
    on_emulator = any(x == "emulator" for x in params.values() if isinstance(x, str))
    skips_on_torch_2_0 = "half_precision" in item.name or "foreach" in item.name
    return torch.__version__ >= "2.1" and (on_double or on_emulator) and not skips_on_torch_2_0


def pytest_collection_finish():
    # Traces make many objects, and searching them and all imported modules for cycles took a tenth of the run.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_and_quiet(request):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.manual_seed(0)
    # PyG's Sequential draws a name for its forward. From a seed that two tests share, it would get the other's.
    random.seed(request.node.nodeid)


@pytest.fixture(autouse=True)
def _hostile_padding(monkeypatch):
    """Real rows are padded with NaN, with indices far out of range, and with flags that are set."""

    stock = fixed_size.filled_up

    def filled_up(value, dim, slots):
        padded = stock(value, dim, slots)
        wild = float("nan") if value.is_floating_point() else 9999 if value.element_size() > 1 else 1
        padded.narrow(dim, value.size(dim), slots - value.size(dim)).fill_(wild)
        return padded

    def as_in_a_run(*args, start=IPURuntime.__init__):
        """An IPU checks that every row fits 32 bits, which NaN as an integer does not."""
        monkeypatch.setattr(fixed_size, "filled_up", stock)
        start(*args)

    monkeypatch.setattr(fixed_size, "filled_up", filled_up)
    monkeypatch.setattr(IPURuntime, "__init__", as_in_a_run)


@pytest.fixture(scope="session")
def public_data(tmp_path_factory):
    """Copies one of the raw datasets under PADLIGHT_DATA to a writable root, as PyG writes beside it."""
    if not os.environ.get("PADLIGHT_DATA"):
        pytest.skip("PADLIGHT_DATA is not set")
    root = tmp_path_factory.mktemp("data")

    def copy(name):
        (root / name / "raw").mkdir(parents=True, exist_ok=True)
        for file in Path(os.environ["PADLIGHT_DATA"], name, "raw").iterdir():
            shutil.copyfile(file, root / name / "raw" / file.name)
        return str(root)

    return copy
