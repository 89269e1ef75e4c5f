"""Replaying a step, and where possible its update, as one CUDA graph."""

import warnings
from collections import defaultdict, deque
from typing import Any, Callable, Deque, List, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from padlight import compat
from padlight.runtimes.base import Gradients
from padlight.runtimes.captured_update import CapturedUpdate
from padlight.runtimes.replay import Executable, ReplayRuntime
from padlight.tracing.trace import Trace
from padlight.tracing.trees import TraceError, named_leaves

Work = Callable[[], Sequence[Tensor]]
_MAX_UPLOADS = 12  # Those of three or four batches.


class CudaGraphs:
    """The calls that need a GPU. All else in this file is host logic."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.uploads: Deque[torch.cuda.Event] = deque()

    def upload(self, parts: List[Tensor]) -> Tensor:
        """Host vectors of one dtype, joined on the device. From memory that is not pinned, the host would wait."""
        # A host that ran far ahead of the device would pin a batch for each step in between.
        if len(self.uploads) == _MAX_UPLOADS:
            self.uploads.popleft().synchronize()
        pinned = torch.empty(sum(map(len, parts)), dtype=parts[0].dtype, device="cpu", pin_memory=True)
        joined = torch.cat(parts, out=pinned).to(self.device, non_blocking=True)
        self.uploads.append(torch.cuda.current_stream(self.device).record_event())
        return joined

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
        # Each graph needs a cuBLAS workspace in its own pool. A shared one would be freed with the first to go.
        compat.drop_cublas_workspaces()
        try:
            # A loader's thread may be pinning memory meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                outputs = work()
        finally:
            compat.drop_cublas_workspaces()
        return graph.replay, outputs


def host_operator(graph: GraphModule, device: torch.device) -> Optional[str]:
    """The first operator whose work on the host a capture would do once only, or fail on."""

    def tensors(nodes: Sequence[Node], on_host: bool) -> List[Tensor]:
        values = (leaf for node in nodes for _, leaf in named_leaves(node.meta.get("val"), ""))
        return [value for value in values if isinstance(value, Tensor) and (value.device != device) == on_host]

    for node in graph.graph.nodes:
        writes = compat.writes_in_place(node.target)
        if node.op != "call_function" or not (node.users or writes):
            continue
        inputs = node.all_input_nodes
        if tensors([node], on_host=True):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            needs_host = writes or is_random or bool(tensors(inputs, on_host=False))
        else:
            # A kernel takes a single host number as an argument. Anything else is copied.
            copies = "copy" in str(node.target) or "index_put" in str(node.target)
            needs_host = any(value.dim() or copies for value in tensors(inputs, on_host=True))
        if needs_host:
            return str(node.target)
    return None


class CudaRuntime(ReplayRuntime):
    def __init__(self, compile: bool, graphs: CudaGraphs) -> None:
        super().__init__(compile)
        self.graphs = graphs
        self.update: Optional[CapturedUpdate] = None
        self.gave_up_update = False

    def prepare(self, trace: Trace, graph: Callable[..., Sequence[Tensor]]) -> Executable:
        operator = host_operator(trace.graph, self.graphs.device)
        if operator:
            warnings.warn(
                f"padlight could not capture the step as a CUDA graph, so it runs slower: {operator} works on a CPU "
                "tensor. Make tensors with device=batch.x.device, and keep constants in buffers.",
                stacklevel=2,
            )
        return _Replay(self, trace, graph, can_capture=operator is None)

    def transfer(self, batches: List[Any]) -> List[Any]:
        """One copy for each dtype, as starting one costs more than a small tensor does. Changes the batches."""
        by_dtype = defaultdict(list)
        for store in (store for batch in batches for store in batch.stores):
            for key, value in list(store.items()):
                if isinstance(value, Tensor) and value.is_cpu:
                    by_dtype[value.dtype].append((store, key, value))
                elif not (isinstance(value, list) and value and isinstance(value[0], str)):
                    store.to(self.graphs.device, key)
        for fields in by_dtype.values():
            parts = [value.reshape(-1) for _, _, value in fields]
            for (store, key, value), part in zip(fields, self.graphs.upload(parts).split(list(map(len, parts)))):
                store[key] = part.view(value.shape)
        return batches

    def take_over_update(self, optimizer: Optional[torch.optim.Optimizer]) -> bool:
        if self.update is not None and not (self.update.optimizer is optimizer and self.update.is_current()):
            # A setting that changed once, like OneCycleLR's momentum, tends to change in every step.
            self._drop_update()
            self.gave_up_update = True
        if self.update is None and optimizer and not self.gave_up_update and CapturedUpdate.supports(optimizer):
            self.update = CapturedUpdate(optimizer, self.graphs.device)
        return self.update is not None

    def update_by_hand(self, gradients: Gradients) -> None:
        if self.update is not None:
            self.update.move_counters(for_capture=False)
            self.update.step([weight for weight, _ in gradients], [gradient for _, gradient in gradients])

    def release(self) -> None:
        self._drop_update()
        super().release()

    def _drop_update(self) -> None:
        if self.update is not None:
            self.update.move_counters(for_capture=False)
        self.update = None


class _Replay:
    """The first call is a real step that doubles as warm-up, and the second captures. No step is run twice."""

    def __init__(
        self, runtime: CudaRuntime, trace: Trace, graph: Callable[..., Sequence[Tensor]], can_capture: bool
    ) -> None:
        self.runtime = runtime
        self.trace = trace
        self.graph = graph
        self.can_capture = can_capture
        self.memory: Any = None
        self.replay: Optional[Callable[[], None]] = None
        self.inputs: List[Tensor] = []
        self.outputs: Sequence[Tensor] = ()

    def __call__(self, state: List[Tensor], tensors: List[Tensor]) -> Sequence[Tensor]:
        # Buffers made in inference mode, the generator's among them, could not be written by a training step.
        with torch.inference_mode(False), torch.no_grad():
            # The update waits for checks on what the step computes.
            return self._run(
                state, tensors, self.runtime.update if self.trace.trained and not self.trace.checks else None
            )

    def _run(self, state: List[Tensor], tensors: List[Tensor], update: Optional[CapturedUpdate]) -> Sequence[Tensor]:
        def work(capturing: bool) -> Sequence[Tensor]:
            outputs = self.graph(*state, *self.inputs)
            if update is not None:
                parameters = [slot.get() for slot in self.trace.trained]
                (update.fused_step if capturing else update.step)(parameters, outputs[-len(parameters) :])
            return outputs

        if not self.can_capture:
            self.inputs = tensors
            outputs = work(capturing=False)
        elif not (self.runtime.skip_guard_check and self.replay) and self._memory(state, update) != self.memory:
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
                self.replay, self.outputs = self._capture(lambda: work(capturing=True))
            self.replay()
            outputs = self.outputs
        # The next call overwrites the outputs. Gradients that were applied already need not outlive it.
        kept = len(outputs) - (len(self.trace.trained) if update is not None else 0)
        return [*(output.clone() for output in outputs[:kept]), *outputs[kept:]]

    def _capture(self, work: Work) -> Tuple[Callable[[], None], Sequence[Tensor]]:
        try:
            return self.runtime.graphs.capture(work)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise TraceError(
                "The step ran once, but cannot be captured as a CUDA graph. The usual cause is an operator that waits "
                "for the GPU, as many in torch.linalg do. Replace it, or leave the strategy unset to run eagerly."
            ) from error

    def _memory(self, state: List[Tensor], update: Optional[CapturedUpdate]) -> Any:
        """What a capture fixes: the address of each tensor on the device, and the value of each one on the host."""
        on_cuda = self.runtime.graphs.device.type == "cuda"
        fixed = [tensor.data_ptr() if tensor.is_cuda == on_cuda else tensor.tolist() for tensor in state]
        return fixed, update, update and [tensor.data_ptr() for tensor in update.state()]
