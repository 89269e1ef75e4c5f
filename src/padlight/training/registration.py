"""Making ``"ipu"`` and ``"static"`` known to Lightning."""

from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.strategies import StrategyRegistry

from padlight.training.ipu import IPUAccelerator, IPUStrategy
from padlight.training.lightning_private import set_default_strategy
from padlight.training.static import StaticStrategy


def register() -> None:
    AcceleratorRegistry.register("ipu", IPUAccelerator, description="Graphcore IPU", override=True)
    for strategy in (IPUStrategy, StaticStrategy):
        StrategyRegistry.register(strategy.strategy_name, strategy, description=strategy.__name__, override=True)
    set_default_strategy(IPUAccelerator, IPUStrategy.strategy_name)
