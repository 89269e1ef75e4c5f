"""Every use of a private interface of Lightning, and every difference between its supported versions."""

import functools
from typing import Any, Optional

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities.rank_zero import rank_zero_module


def set_default_strategy(accelerator_class: type, strategy_name: str) -> None:
    """Lightning has no public way to do this, and gives an accelerator that it does not know the CPU's strategy."""
    stock = _AcceleratorConnector._choose_strategy

    @functools.wraps(stock)
    def choose_strategy(connector: _AcceleratorConnector) -> Any:
        return strategy_name if isinstance(connector.accelerator, accelerator_class) else stock(connector)

    _AcceleratorConnector._choose_strategy = choose_strategy  # type: ignore[method-assign, assignment]


def import_pytorch_lightning() -> Any:
    """Its import redirects ``lightning``'s messages to its own logger and warning class, past users' filters."""
    kept = {name: getattr(rank_zero_module, name) for name in ("log", "rank_zero_deprecation_category")}
    import pytorch_lightning

    vars(rank_zero_module).update(kept)
    return pytorch_lightning


def attached_trainer(module: LightningModule) -> Optional[Trainer]:
    """The public property raises if there is none."""
    return module._trainer


def evaluate_under_no_grad(trainer: Trainer) -> None:
    """As ``Trainer(inference_mode=False)``, which has no public setter."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


class _Unsearchable(str):
    def __contains__(self, part: object) -> bool:
        return False


def loggable(name: str) -> str:
    """Lightning 2.3 refuses a name that has its loader's index, which is the only way to log one at an epoch's end."""
    return _Unsearchable(name) if "/dataloader_idx_" in name and lightning.__version__ < "2.6" else name


def detects_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly
