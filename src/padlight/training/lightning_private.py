"""Every use of a private interface of Lightning."""

import functools
from typing import Any, Optional

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector


def set_default_strategy(accelerator_class: type, strategy_name: str) -> None:
    """Lightning has no public way to do this, and gives an accelerator that it does not know the CPU's strategy."""
    stock = _AcceleratorConnector._choose_strategy

    @functools.wraps(stock)
    def choose_strategy(connector: _AcceleratorConnector) -> Any:
        return strategy_name if isinstance(connector.accelerator, accelerator_class) else stock(connector)

    _AcceleratorConnector._choose_strategy = choose_strategy  # type: ignore[method-assign, assignment]


def attached_trainer(module: LightningModule) -> Optional[Trainer]:
    """The public property raises if there is none."""
    return module._trainer


def detects_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly
