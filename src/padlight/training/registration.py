"""Making ``"ipu"`` and ``"static"`` known to Lightning."""

from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.strategies import StrategyRegistry

from padlight.training.accelerator import IPUAccelerator, refuse_pytorch_lightning
from padlight.training.lightning_private import (
    import_pytorch_lightning,
    return_from_spawned_processes,
    set_default_strategy,
)
from padlight.training.strategies.ipu import IPUStrategy
from padlight.training.strategies.static import StaticStrategy


def register() -> None:
    """Register padlight's accelerator and strategies, and make the patches of Lightning that last from import on."""
    AcceleratorRegistry.register("ipu", IPUAccelerator, description="Graphcore IPU", override=True)
    for strategy in (IPUStrategy, StaticStrategy):
        # A command line gives a class path without arguments as a string, which Lightning looks up in lower case.
        for name in (strategy.strategy_name, f"padlight.{strategy.__name__}".lower()):
            StrategyRegistry.register(name, strategy, description=strategy.__name__, override=True)
    return_from_spawned_processes(["_metric_results", "_trained_split"])
    set_default_strategy(IPUAccelerator, IPUStrategy.strategy_name)
    _register_refusals()


def _register_refusals() -> None:
    """Lightning installs a second copy of itself, which would call these names invalid and leave it at that."""
    pytorch_lightning = import_pytorch_lightning()
    accelerators, strategies = pytorch_lightning.accelerators, pytorch_lightning.strategies
    accelerators.AcceleratorRegistry.register("ipu", refuse_pytorch_lightning, override=True)
    accelerators.Accelerator.register(IPUAccelerator)  # An instance then gets as far as its own set-up.
    for strategy in (IPUStrategy, StaticStrategy):
        strategies.Strategy.register(strategy)
        strategies.StrategyRegistry.register(strategy.strategy_name, refuse_pytorch_lightning, override=True)
