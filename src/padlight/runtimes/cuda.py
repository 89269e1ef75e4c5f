"""Replaying a step, and where possible its update, as one CUDA graph."""

from typing import Any, Callable, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from padlight import compat
from padlight.runtimes.base import Executable, Runtime
from padlight.runtimes.update import CapturedUpdate
from padlight.tracing.trace import Trace

Work = Callable[[], Sequence[Tensor]]


class CudaGraphs:
    """The calls that need a GPU. All else in this file is host logic."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)

    def warm_up(self, work: Work) -> Sequence[Tensor]:
        """Run ``work`` on the stream of the capture, so that libraries set themselves up for that stream."""
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            outputs = work()
        main.wait_stream(self.stream)
        return outputs

    def capture(self, work: Work) -> Tuple[Callable[[], None], Sequence[Tensor]]:
        """Record ``work`` without running it. Each call of the returned function overwrites the outputs."""
        graph = torch.cuda.CUDAGraph()
        # A loader's thread may be pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            outputs = work()
        return graph.replay, outputs


class CudaRuntime(Runtime):
    def __init__(self, compile: bool, graphs: CudaGraphs) -> None:
        super().__init__(compile)
        self.graphs = graphs
        self.update: Optional[CapturedUpdate] = None
        self.gave_up_update = False

    def prepare(self, trace: Trace, graph: Callable[..., Sequence[Tensor]]) -> Executable:
        return _Replay(self, trace, graph)

    def take_over_update(self, optimizer: Optional[torch.optim.Optimizer]) -> bool:
        if self.update is not None and not (self.update.optimizer is optimizer and self.update.is_current()):
            # A setting that changed once, like OneCycleLR's momentum, tends to change in every step.
            self._drop_update()
            self.gave_up_update = True
        if self.update is None and optimizer and not self.gave_up_update and CapturedUpdate.supports(optimizer):
            self.update = CapturedUpdate(optimizer, self.graphs.device)
        return self.update is not None

    def release(self) -> None:
        self._drop_update()
        super().release()

    def _drop_update(self) -> None:
        if self.update is not None:
            self.update.move_counters(for_capture=False)
        self.update = None


class _Replay:
    """The first call is a real step that doubles as warm-up, and the second captures. No step is run twice."""

    def __init__(self, runtime: CudaRuntime, trace: Trace, graph: Callable[..., Sequence[Tensor]]) -> None:
        self.runtime, self.trace, self.graph = runtime, trace, graph
        self.memory: Any = None
        self.replay: Optional[Callable[[], None]] = None
        self.inputs: List[Tensor] = []
        self.outputs: Sequence[Tensor] = ()

    def __call__(self, state: List[Tensor], tensors: List[Tensor]) -> Sequence[Tensor]:
        # Buffers made in inference mode, the generator's among them, could not be written by a training step.
        with torch.inference_mode(False), torch.no_grad():
            return self._run(state, tensors, self.runtime.update if self.trace.trained else None)

    def _run(self, state: List[Tensor], tensors: List[Tensor], update: Optional[CapturedUpdate]) -> Sequence[Tensor]:
        def work(capturing: bool) -> Sequence[Tensor]:
            outputs = self.graph(*state, *self.inputs)
            if update is not None:
                parameters = [slot.get() for slot in self.trace.trained]
                (update.fused_step if capturing else update.step)(parameters, outputs[-len(parameters) :])
            return outputs

        if self._memory(state, update) != self.memory:
            self.replay, self.inputs = None, [tensor.clone() for tensor in tensors]
            outputs = self.runtime.graphs.warm_up(lambda: work(capturing=False))
            if update is not None:
                update.move_counters(for_capture=True)
            self.memory = self._memory(state, update)
        else:
            compat.copy_all(self.inputs, tensors)
            if update is not None:
                update.write_rates()
            if self.replay is None:
                self.replay, self.outputs = self.runtime.graphs.capture(lambda: work(capturing=True))
            self.replay()
            outputs = self.outputs
        # The next call overwrites the outputs. Gradients that were applied already need not outlive it.
        kept = len(outputs) - (len(self.trace.trained) if update is not None else 0)
        return [*(output.clone() for output in outputs[:kept]), *outputs[kept:]]

    def _memory(self, state: List[Tensor], update: Optional[CapturedUpdate]) -> Any:
        """What a capture fixes: the address of each tensor on the device, and the value of each one on the host."""
        on_cuda = self.runtime.graphs.device.type == "cuda"
        fixed = [tensor.data_ptr() if tensor.is_cuda == on_cuda else tensor.tolist() for tensor in state]
        return fixed, update, update and [tensor.data_ptr() for tensor in update.state()]
