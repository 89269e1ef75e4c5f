"""``accelerator="ipu"``."""

from typing import Any, Dict, List

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator

from padlight.utils.arguments import positive_int


class IPUAccelerator(Accelerator):
    """The host side of an IPU run. It is always available, since the emulator needs no hardware.

    Examples:
        >>> import lightning as L, padlight
        >>> isinstance(L.Trainer(accelerator="ipu", logger=False).accelerator, padlight.IPUAccelerator)
        True
    """

    def setup(self, trainer: Trainer) -> None:
        if getattr(trainer.strategy, "strategy_name", None) != self.name():
            raise ValueError(
                f"accelerator='ipu' with {type(trainer.strategy).__name__} would run on the CPU. Leave the strategy "
                "unset, or pass strategy='ipu' or a padlight.IPUStrategy."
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
