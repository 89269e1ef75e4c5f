"""Making ``"ipu"`` and ``"static"`` known to both packages of Lightning."""

import functools
from contextlib import ExitStack
from typing import Callable

import lightning.pytorch

from padlight.compat import patches
from padlight.training.accelerator import IPUAccelerator
from padlight.training.datamodules.base import PaddedDataBase
from padlight.training.lightning_private import (
    import_pytorch_lightning,
    return_from_spawned_processes,
    set_default_strategy,
)
from padlight.training.modules.mixin import MaskedStepMixin
from padlight.training.packages import as_for, twin
from padlight.training.strategies.ipu import IPUStrategy
from padlight.training.strategies.static import StaticStrategy


def register() -> None:
    """Register padlight's accelerator and strategies, and make the patches of Lightning that last from import on."""
    pytorch_lightning = import_pytorch_lightning()
    for package in (lightning.pytorch, pytorch_lightning):
        own = functools.partial(as_for, package.Trainer)
        package.accelerators.AcceleratorRegistry.register("ipu", own(IPUAccelerator), "Graphcore IPU", override=True)
        for strategy in (IPUStrategy, StaticStrategy):
            # A command line gives a class path without arguments as a string, which Lightning looks up in lower case.
            for name in (strategy.strategy_name, f"padlight.{strategy.__name__}".lower()):
                package.strategies.StrategyRegistry.register(name, own(strategy), strategy.__name__, override=True)
        return_from_spawned_processes(package.Trainer, ["_metric_results", "_trained_split"])
        set_default_strategy(package.Trainer, IPUAccelerator, IPUStrategy.strategy_name)
    patches.TWINS.for_good(pytorch_lightning.Trainer, "__init__", _adopting)
    for name in ("fit", "validate", "test", "predict"):
        patches.TWINS.for_good(pytorch_lightning.Trainer, name, _borrowing)


def _adopting(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def build(trainer: object, *args: object, **options: object) -> None:
        for given in options.values():
            if isinstance(given, (StaticStrategy, IPUStrategy, IPUAccelerator)):
                given.__class__ = twin(type(given))
        stock(trainer, *args, **options)

    return build


def _borrowing(stock: Callable[..., object]) -> Callable[..., object]:
    """A datamodule or a ready task gets its class back, as it may go on to a Trainer of the other package."""

    @functools.wraps(stock)
    def run(trainer: lightning.pytorch.Trainer, *args: object, **kwargs: object) -> object:
        with ExitStack() as restoring:
            for given in (*args, *kwargs.values(), trainer.lightning_module, getattr(trainer, "datamodule", None)):
                if isinstance(given, (PaddedDataBase, MaskedStepMixin)):
                    restoring.callback(setattr, given, "__class__", type(given))
                    given.__class__ = twin(type(given))
            return stock(trainer, *args, **kwargs)

    return run
