"""Each library, as it is installed, trains statically on its own loader with stock's results."""

import pytest
import torch

import padlight

from library_table import LIBRARIES
from support import close, count_traces

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("error:[^~]*eagerly, which is slower")]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def _default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", LIBRARIES)
def test_only_the_strategy_changes(name, monkeypatch):
    found, made = [], count_traces(monkeypatch)
    for strategy in ("auto", padlight.StaticStrategy(compile=False)):
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float32 if name == "chemprop" else torch.float64)  # Its loader casts to float32.
        package, module, loaders = LIBRARIES[name](35, 8, 8)
        trainer = package.Trainer(accelerator="cpu", strategy=strategy, max_epochs=1, inference_mode=False, **QUIET)
        torch.manual_seed(0)  # NequIP seeds when it is first used.
        trainer.fit(module, *loaders)
        found.append((module.state_dict(), trainer.callback_metrics))
    close(*found, 1e-4 if name == "chemprop" else 1e-7)
    assert {settings.differentiate for settings in made} == {True, False}
