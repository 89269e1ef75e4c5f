"""``accelerator="ipu"``."""

import importlib.util
import warnings
from typing import Any, Dict, List

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator

from padlight.batching.budget import positive_int
from padlight.runtimes.base import Runtime
from padlight.runtimes.ipu.emulator import Emulator
from padlight.training.strategy import TracedStrategy

_RUNTIMES = ("auto", "emulator", "poptorch")


class IPUAccelerator(Accelerator):
    """The host side of an IPU run. It is always available, since the emulator needs no hardware."""

    def setup(self, trainer: Trainer) -> None:
        if not isinstance(trainer.strategy, IPUStrategy):
            raise ValueError(
                f"accelerator='ipu' with {type(trainer.strategy).__name__} would run on the CPU. Leave the strategy "
                "unset, or pass a padlight.IPUStrategy."
            )

    def setup_device(self, device: torch.device) -> None:
        """The runtime takes the device when it is made."""

    def teardown(self) -> None:
        """The strategy releases the runtime."""

    def get_device_stats(self, device: Any) -> Dict[str, Any]:
        return {}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return positive_int("devices", int(devices) if isinstance(devices, str) and devices.isdigit() else devices)

    @staticmethod
    def get_parallel_devices(devices: int) -> List[torch.device]:
        # Batches and weights stay host tensors as far as Lightning can see.
        return [torch.device("cpu")] * devices

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "ipu"


class IPUStrategy(TracedStrategy):
    """The strategy that ``accelerator="ipu"`` selects.

    Args:
        runtime: ``"emulator"`` follows the IPU's execution model on the CPU. ``"auto"`` picks it, with a warning,
            only where PopTorch is not installed. ``"poptorch"`` is refused, as padlight cannot drive PopTorch.
        device_iterations: Steps in each call to the device. Must be 1.
    """

    strategy_name = "ipu"

    def __init__(self, runtime: str = "auto", device_iterations: int = 1) -> None:
        super().__init__(device_iterations)
        if runtime not in _RUNTIMES:
            raise ValueError(f"IPUStrategy got runtime={runtime!r}. The runtimes are {_RUNTIMES}.")
        self.runtime = runtime

    def setup_environment(self) -> None:
        if not isinstance(self.accelerator, IPUAccelerator):
            raise ValueError(f"IPUStrategy cannot use {type(self.accelerator).__name__}. Pass accelerator='ipu'.")
        if self.precision_plugin.precision not in ("32-true", "64-true"):
            raise NotImplementedError(
                f"IPUStrategy does not support precision={self.precision_plugin.precision!r}. Use '32-true'."
            )
        super().setup_environment()

    def make_runtime(self) -> Runtime:
        if self.runtime == "poptorch" or (self.runtime == "auto" and importlib.util.find_spec("poptorch")):
            raise NotImplementedError(
                "This version of padlight cannot run through PopTorch, and will not use the CPU in its place unasked. "
                "Pass strategy=padlight.IPUStrategy(runtime='emulator') to emulate the run."
            )
        if self.runtime == "auto":
            warnings.warn(
                "PopTorch is not installed, so accelerator='ipu' runs on padlight's emulator: on the CPU, not on an "
                "IPU. Pass strategy=padlight.IPUStrategy(runtime='emulator') to choose that without this warning.",
                stacklevel=2,
            )
        return Emulator()
