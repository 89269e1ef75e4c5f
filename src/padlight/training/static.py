"""``strategy="static"``."""

import torch

from padlight.runtimes.base import Runtime
from padlight.runtimes.cuda import CudaGraphs, CudaRuntime
from padlight.training.strategy import TracedStrategy


class StaticStrategy(TracedStrategy):
    """Traces each stage's step once and replays it: on CUDA as one graph, with the update where possible.

    Args:
        compile: Whether Inductor compiles the trace. Without a compiler the trace runs as it is, with a warning.
        device_iterations: Steps in each call to the device. Must be 1.
    """

    strategy_name = "static"

    def __init__(self, compile: bool = True, device_iterations: int = 1) -> None:
        super().__init__(device_iterations)
        self.compile = compile

    @property
    def root_device(self) -> torch.device:
        return self.devices[0] if self.devices else super().root_device

    def make_runtime(self) -> Runtime:
        if self.root_device.type == "cuda":
            return CudaRuntime(self.compile, CudaGraphs(self.root_device))
        if self.root_device.type != "cpu":
            raise ValueError(f"strategy='static' runs on CPU or CUDA, not {self.root_device}. Pass accelerator='cpu'.")
        return Runtime(self.compile)
