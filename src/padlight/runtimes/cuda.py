"""Replaying a step, and where possible its update, as one CUDA graph."""

import warnings
from collections import defaultdict, deque
from typing import Callable, Deque, Dict, Hashable, List, MutableMapping, Optional, Sequence, Tuple
from weakref import ReferenceType, WeakValueDictionary, ref

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.gather import DeviceTable
from padlight.batching.padding.steps import Steps
from padlight.runtimes.base import Gradients, Update
from padlight.runtimes.captured_update import CapturedUpdate
from padlight.runtimes.failures import DeviceAssertions, Step, checking
from padlight.runtimes.host_operators import host_operator
from padlight.runtimes.packing import OutputLayout, as_byte_rows, cloned
from padlight.runtimes.replay import Call, Executable, ReplayRuntime
from padlight.runtimes.step_inputs import Stacked
from padlight.tracing.trace import Trace

Work = Callable[[], Sequence[Tensor]]
_RESIDENT_SHARE = 0.25  # Of the free memory. A larger dataset stays on the host.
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

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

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
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        # Each graph needs a cuBLAS workspace in its own pool. A shared one would be freed with the first to go.
        compat.drop_cublas_workspaces()
        try:
            # A loader's thread may be pinning memory meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                outputs = work()
        except RuntimeError:
            # Torch leaves its random generator in the capture's state, which only another capture ends.
            torch.cuda.set_stream(main)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream, capture_error_mode="thread_local"):
                torch.zeros(1, device=self.device)
            raise
        finally:
            compat.drop_cublas_workspaces()
        return graph.replay, outputs


class CudaRuntime(ReplayRuntime):
    least_saving = 2e10  # Here the host has to wait for the counts, which keeps the update out of the CUDA graph.

    def __init__(self, compile: bool, graphs: CudaGraphs) -> None:
        super().__init__(compile)
        self.graphs = graphs
        self.assertions = DeviceAssertions(graphs.device)
        self.update: Optional[CapturedUpdate] = None
        self.gave_up_update = False
        self.tables: MutableMapping[int, DeviceTable] = WeakValueDictionary()  # Each stage keeps its latest.
        self.latest: Optional[ReferenceType] = None  # The replay that ran last, unless an update has been made since.

    def enforcing(self, trace: Trace, step: Step, written: Sequence[int]) -> Step:
        return checking(trace, step, self.assertions.check_of(trace))

    def raise_failure(self) -> None:
        self.assertions.raise_failure()

    def prepare(self, trace: Trace, step: Step) -> Executable:
        operator = host_operator(trace.graph, self.graphs.device, trace.state())
        if operator:
            warnings.warn(
                f"padlight could not capture the step as a CUDA graph, so it runs slower: {operator} works on a CPU "
                "tensor. Make tensors with device=batch.x.device, and keep constants in buffers.",
                stacklevel=2,
            )
        replays: Dict[Hashable, _Replay] = {}

        def execute(state: List[Tensor], call: Call) -> Tuple[List[Sequence[Tensor]], Sequence[Tensor]]:
            key = len(call.stacked.tensors[0]), call.stacked.layout is None, call.numbers is None
            if key not in replays:
                replays[key] = _Replay(self, trace, step, call, can_capture=operator is None)
            numbers = [] if call.numbers is None else [call.numbers]
            return replays[key](state, [*call.stacked.tensors, *numbers, *call.further])

        return execute

    def table_on_device(self, steps: Steps) -> Optional[DeviceTable]:
        table = steps.kept_table
        if table is None or id(table) in self.tables:
            return self.tables.get(id(table))
        values = [column.values for column in table.columns.values() if isinstance(column.values, Tensor)]
        if sum(each.numel() * each.element_size() for each in values) >= _RESIDENT_SHARE * self.graphs.free_bytes():
            return None
        found = self.tables[id(table)] = DeviceTable(table, self.graphs.device, self.graphs.upload)
        return found

    def stack(self, tensors: List[Tensor], numbers: Tensor, is_on_host: bool) -> Stacked:
        """Packed, the inputs of a call are one copy into the capture. A single step on the device needs no packing."""
        tensors = [*tensors, numbers if is_on_host else self.upload(numbers)]
        if len(numbers) == 1 and not is_on_host:
            return Stacked(tensors)
        with torch.inference_mode(False):
            packed = self.upload(as_byte_rows(tensors)) if is_on_host else as_byte_rows(tensors)
        return Stacked([packed], [(each.shape[1:], each.dtype) for each in tensors])

    def upload(self, tensor: Tensor) -> Tensor:
        return self.graphs.upload([tensor.reshape(-1)]).view(tensor.shape)

    def transfer(self, batch: Batch) -> Batch:
        """One copy for each dtype, as starting one costs more than a small tensor does."""
        by_dtype = defaultdict(list)
        for store in batch.stores:
            for key, value in list(store.items()):
                if isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided:
                    by_dtype[value.dtype].append((store, key, value))
                elif not (isinstance(value, list) and value and isinstance(value[0], str)):
                    store.to(self.graphs.device, key)
        for fields in by_dtype.values():
            parts = [value.reshape(-1) for _, _, value in fields]
            for (store, key, value), part in zip(fields, self.graphs.upload(parts).split(list(map(len, parts)))):
                store[key] = part.view(value.shape).data  # Views would all count a write to one of them.
        return batch

    def take_over_update(self, update: Optional[Update]) -> bool:
        optimizer = update.optimizer if update and not update.max_grad_norm else None
        if self.update is not None and not (self.update.optimizer is optimizer and self.update.is_current()):
            # A setting that changed once, like OneCycleLR's momentum, tends to change in every step.
            self._drop_update()
            self.gave_up_update = True
        if self.update is None and optimizer and not self.gave_up_update and CapturedUpdate.supports(optimizer):
            self.update = CapturedUpdate(optimizer, self.graphs.device)
        return self.update is not None

    def update_by_hand(self, gradients: Gradients) -> None:
        if self.update is not None:
            self.latest = None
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
    """The first call is a real one that doubles as warm-up, and the second captures. No step is run twice.

    It serves calls like ``example``, and is given their tensors in a flat list.
    """

    def __init__(self, runtime: CudaRuntime, trace: Trace, graph: Step, example: Call, can_capture: bool) -> None:
        self.runtime = runtime
        self.trace = trace
        self.graph = graph
        self.form = len(example.stacked.tensors), example.stacked.layout, example.numbers is not None
        self.can_capture = can_capture
        self.memory: object = None
        self.replay: Optional[Callable[[], None]] = None
        self.inputs: List[Tensor] = []
        self.outputs: Sequence[Tensor] = ()
        self.layout: Optional[OutputLayout] = None
        self.steps = 0

    def __call__(self, state: List[Tensor], tensors: List[Tensor]) -> Tuple[List[Sequence[Tensor]], Sequence[Tensor]]:
        """Return the outputs of each step, and the gradients of the last."""
        update = self.runtime.update if self.trace.trained and not self.trace.delays_update else None
        # Buffers made in inference mode, the generator's among them, could not be written by a training step.
        with torch.inference_mode(False), torch.no_grad():
            outputs = self._run(state, tensors, update)
            assert self.layout is not None
            # The next call overwrites the outputs. Gradients that were applied already need not outlive it.
            kept = len(self.layout.groups)
            results = self.layout.split(cloned(outputs[:kept]), self.steps)
            gradients = list(outputs[kept:])
            if update is None and gradients:
                gradients = list(map(torch.empty_like, gradients))
                compat.copy_all(gradients, list(outputs[kept:]))
            return results, gradients

    def _work(self, state: List[Tensor], update: Optional[CapturedUpdate], capturing: bool) -> Sequence[Tensor]:
        joined = []
        count, layout, has_numbers = self.form
        stacked, rest = Stacked(self.inputs[:count], layout), self.inputs[count:]
        for arguments in Call(stacked, rest[0] if has_numbers else None, rest[has_numbers:]).arguments():
            outputs = self.graph(*state, *arguments)
            kept = len(outputs) - len(self.trace.trained)
            self.layout = self.layout or OutputLayout(outputs[:kept])
            joined.append(self.layout.join(outputs))  # Before the update, as an output may be a view of a weight.
            if update is not None:
                parameters = [slot.get() for slot in self.trace.trained]
                (update.fused_step if capturing else update.step)(parameters, outputs[kept:])
        self.steps = len(joined)
        return [*(torch.stack(each) if len(each) > 1 else each[0][None] for each in zip(*joined)), *outputs[kept:]]

    def _run(self, state: List[Tensor], tensors: List[Tensor], update: Optional[CapturedUpdate]) -> Sequence[Tensor]:
        # Within a call, another trace or an eager step may have had the turn, and have moved the optimizer's state.
        is_trusted = self.runtime.skip_guard_check and self.replay and self.runtime.latest is ref(self)
        self.runtime.latest = ref(self)
        if not self.can_capture:
            self.inputs = tensors
            return self._uncaptured(state, update)
        if not is_trusted and self._memory(state, update) != self.memory:
            self.replay, self.inputs = None, [tensor.clone() for tensor in tensors]
            outputs = self.runtime.graphs.warm_up(lambda: self._uncaptured(state, update))
            self.memory = self._memory(state, update)
            return outputs
        if len(tensors) == 1:  # The kernel for many tensors is slow on a large one.
            self.inputs[0].copy_(tensors[0])
        else:
            compat.copy_all(self.inputs, tensors)
        if update is not None:
            update.write_rates()
        if self.replay is None:
            try:
                self.replay, self.outputs = self.runtime.graphs.capture(lambda: self._work(state, update, True))
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = next(iter(str(error).strip().splitlines()), "")
                warnings.warn(
                    f"padlight could not capture the step as a CUDA graph, so it runs slower ({cause}). The usual "
                    "cause is an operator that waits for the GPU, as many in torch.linalg do.",
                    stacklevel=2,
                )
                self.can_capture = False
                return self._uncaptured(state, update)
        self.replay()
        return self.outputs

    def _uncaptured(self, state: List[Tensor], update: Optional[CapturedUpdate]) -> Sequence[Tensor]:
        outputs = self._work(state, update, capturing=False)
        if update is not None and self.can_capture:
            update.move_counters(for_capture=True)
        return outputs

    def _memory(self, state: List[Tensor], update: Optional[CapturedUpdate]) -> object:
        """What a capture fixes: the address of each tensor on the device, and the value of each one on the host."""
        on_cuda = self.runtime.graphs.device.type == "cuda"
        fixed = [tensor.data_ptr() if tensor.is_cuda == on_cuda else tensor.tolist() for tensor in state]
        return fixed, update, update and [tensor.data_ptr() for tensor in update.state()]
