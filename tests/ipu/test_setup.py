"""Where PopTorch or IPUs are missing, the error gives the remedy and nothing trains on the CPU instead."""

import copy
import sys

import pytest

from padlight import IPUStrategy, PaddedDataModule

from ipu_support import Ipu
from support import Module, close, graphs, trainer

IPU = Ipu("double")


def assert_refused(run, error, message):
    module = IPU.module()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(error, match=message):
        run.fit(module, PaddedDataModule(IPU.graphs(10)))
    close(module.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("failure", ["raise ImportError('libpoplar.so')", "assert False, 'only works with torch==2'"])
def test_an_installed_poptorch_that_does_not_import(failure, tmp_path, monkeypatch):
    (tmp_path / "poptorch.py").write_text(failure)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "poptorch", raising=False)
    assert_refused(trainer("emulator", strategy="auto"), ImportError, r"(libpoplar|torch==2).*source <poplar-sdk>")


@pytest.mark.parametrize("arguments", [{"runtime": "poptorch"}, {"ipu_model": True}])
def test_poptorch_is_asked_for_and_not_installed(arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    assert_refused(trainer("emulator", strategy=IPUStrategy(**arguments)), ImportError, "not installed.*Poplar SDK")


@pytest.mark.parametrize("present, message", [(0, "finds no IPU.*ipu_model=True"), (2, "needs 4 IPUs.*Lower devices")])
def test_too_few_devices(double, monkeypatch, present, message):
    monkeypatch.setattr(double, "hardware", present)
    for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"):
        monkeypatch.delenv(name, raising=False)
    assert_refused(trainer("emulator", strategy="auto", devices=4), RuntimeError, message)


@pytest.mark.parametrize("chosen_by", ["argument", "options", "POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"])
def test_the_simulator_needs_no_hardware(double, monkeypatch, chosen_by):
    monkeypatch.setattr(double, "hardware", 0)
    options = double.Options().useIpuModel(True)
    arguments = {"argument": {"ipu_model": True}, "options": {"training_options": options}}.get(chosen_by)
    if arguments is None:
        monkeypatch.setenv(chosen_by, "1")
    IPU.trainer(arguments, max_epochs=1).fit(IPU.module(), PaddedDataModule(IPU.graphs(10)))
    assert double.calls["call"] == 1 and double.executors[0].options.exists("use_model") == (arguments is not None)


def test_a_conflicting_strategy_or_several_machines():
    assert_refused(trainer("emulator", strategy="single_device"), ValueError, "would run on the CPU")
    assert_refused(trainer("emulator", strategy="static"), ValueError, "would run on the CPU")
    assert_refused(trainer("emulator", num_nodes=2), NotImplementedError, "num_nodes=1")


def test_float64_is_refused_by_poptorch_and_named_by_the_emulator(double):
    with pytest.raises(NotImplementedError, match=r"torch\.float64.*float\(\)"):
        IPU.trainer().fit(Module(), PaddedDataModule(graphs(10)))
    with pytest.warns(UserWarning, match="float64.*PopTorch refuses it"):
        trainer("emulator", max_steps=1).fit(Module(), PaddedDataModule(graphs(10)))
