import sys

import pytest

from padlight.runtimes.ipu import sdk

import poptorch_double
from ipu_support import REAL, Ipu


@pytest.fixture
def double(monkeypatch):
    poptorch_double.reset()
    monkeypatch.setitem(sys.modules, "poptorch", poptorch_double)
    return poptorch_double


def _runtime(request):
    if request.param == "double":
        request.getfixturevalue("double")
    elif request.param == "poptorch" and not sdk.is_installed():
        pytest.skip("needs PopTorch")
    return Ipu(request.param)


@pytest.fixture(params=["emulator", "double", REAL])
def ipu(request):
    """Each runtime of the conformance suite."""
    return _runtime(request)


@pytest.fixture(params=["double", REAL])
def through_poptorch(request):
    return _runtime(request)


@pytest.fixture
def emulator():
    return Ipu("emulator")
