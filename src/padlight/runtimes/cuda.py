"""Replaying a step, and where possible its update, as one CUDA graph."""

from collections import defaultdict
from typing import List, MutableMapping, Optional, Sequence, Tuple, Union
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.gather import DeviceTable
from padlight.batching.padding.steps import Steps
from padlight.runtimes.base import Gradients, Update
from padlight.runtimes.captured_update import CapturedUpdate
from padlight.runtimes.captures import Captures, CudaGraphs, Fixed
from padlight.runtimes.failures import DeviceAssertions, Step, checking
from padlight.runtimes.gradient_sums import GradientSums
from padlight.runtimes.homes import Homes
from padlight.runtimes.host_operators import host_operator
from padlight.runtimes.packing import OutputLayout, as_byte_rows, cloned
from padlight.runtimes.repaying import ON_CUDA
from padlight.runtimes.replay import Call, Executable, ReplayRuntime
from padlight.runtimes.step_inputs import Stacked
from padlight.tracing.trace import Trace

Ending = Union[CapturedUpdate, GradientSums]  # What a training step's graph does with its gradients.
_RESIDENT_SHARE = 0.25  # Of the free memory. A larger dataset stays on the host.
_MOST_UPDATES = 3  # That are taken over in turn. A setting that has changed so often tends to change in every step.
_STATE = "a tensor of the module"


class CudaRuntime(ReplayRuntime):
    """Captures each prepared step, and ends it with the update or with a sum of gradients if it has taken that over.

    Attributes:
        update_alone: The update that follows such a sum, once accumulation and a collective have completed it.
        exposed: The parameters whose gradients lie in the graphs' pool, where any other replay may overwrite them.
    """

    least_saving = 2e10  # Here the host has to wait for the counts, which keeps the update out of the CUDA graph.
    costs = ON_CUDA
    computes_ahead = True

    def __init__(self, compile: bool, graphs: CudaGraphs) -> None:
        super().__init__(compile)
        self.graphs = graphs
        self.assertions = DeviceAssertions(graphs.device)
        self.update: Optional[CapturedUpdate] = None
        self.updates = 0
        self.update_alone = Captures(graphs)
        self.homes: MutableMapping[GradientSums, Homes] = WeakKeyDictionary()
        self.tables: MutableMapping[int, DeviceTable] = WeakValueDictionary()  # Each stage keeps its latest.
        self.captures = WeakSet([self.update_alone])
        self.exposed: Sequence[Tensor] = ()

    def enforcing(self, trace: Trace, step: Step, written: Sequence[int]) -> Step:
        return checking(trace, step, self.assertions.check_of(trace))

    def raise_failure(self) -> None:
        self.assertions.raise_failure()

    def prepare(self, trace: Trace, step: Step, written: Sequence[int], delays_update: bool) -> Executable:
        replay = _Replay(self, trace, step, written, delays_update)
        self.captures.add(replay.captures)
        return replay

    def table_on_device(self, steps: Steps) -> Optional[DeviceTable]:
        table = steps.kept_table
        if table is None or id(table) in self.tables:
            return self.tables.get(id(table))
        values = [column.values for column in table.columns.values() if isinstance(column.values, Tensor)]
        if sum(each.numel() * each.element_size() for each in values) >= _RESIDENT_SHARE * self.graphs.free_bytes():
            return None
        found = self.tables[id(table)] = DeviceTable(table, self.graphs.device, self.graphs.upload)
        return found

    def gather_ahead(self, steps: Steps) -> None:
        """Gather training steps as the latest were. Only from the device's copy, as the host's may be in mid-edit."""
        for stage in self.stages.values():
            if stage.gathering and stage.on_device and stage.on_device.table is steps.kept_table:
                (key, inputs, trace, read), stage.gathering = stage.gathering, None
                if trace.settings.differentiate and steps.form == inputs.form:
                    steps.gathered[key] = self._gather(stage, steps, inputs, trace, read)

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
        if self.update is not None and not (self.update.update == update and self.update.is_current()):
            self._drop_update()
        if (
            self.update is None
            and update
            and self.updates < _MOST_UPDATES
            and CapturedUpdate.supports(update.optimizer)
        ):
            self.update = CapturedUpdate(update, self.graphs.device)
            self.updates += 1
        return self.update is not None

    def end_by_hand(self, gradients: Gradients) -> None:
        parts = [weight for weight, _ in gradients], [gradient for _, gradient in gradients]
        if self.sums is not None:
            self.sums(*parts)
        elif self.update is not None:
            self.update.by_hand(*parts)

    def update_from(self, sums: GradientSums) -> None:
        update, weights = self.update, [weight for weight in sums.parameters if weight.grad is not None]
        assert update is not None
        gradients = [sums.sums[id(weight)] for weight in weights]

        def work(_: List[Tensor]) -> Sequence[Tensor]:
            sums.unload_buffers()
            update(weights, gradients)
            return ()

        def fixed() -> Fixed:
            addresses: List[object] = [weight.data_ptr() for weight in sums.parameters]
            return {"a parameter": addresses, **sums.fixed(), **update.fixed()}

        with torch.no_grad():
            if weights and update.is_current() and not update.lacks_state():
                homes = self.homes.setdefault(sums, Homes(self.graphs.device, ()))
                with homes.staying(list(sums.parameters), sums.parameters):
                    self.update_alone((update.prepare(), *map(id, weights)), work, [], fixed)
            else:
                sums.unload_buffers()
                update.by_hand(weights, gradients)

    def protect_gradients(self) -> None:
        """Call before a replay that does not give the parameters new ones."""
        for weight in self.exposed:
            weight.grad = None if weight.grad is None else weight.grad.clone()
        self.exposed = ()

    def release(self) -> None:
        # A trace may outlive the run, through the frames that an error message would need.
        for captures in self.captures:
            captures.clear()
        for table in self.tables.values():
            table.columns.clear()
        self._drop_update()
        super().release()

    def _drop_update(self) -> None:
        if self.update is not None:
            self.update.move_counters(for_capture=False)
        self.update = None


class _Replay:
    """The ``Executable`` of one trace."""

    def __init__(
        self, runtime: CudaRuntime, trace: Trace, graph: Step, written: Sequence[int], delays_update: bool
    ) -> None:
        self.runtime = runtime
        self.trace = trace
        self.graph = graph
        self.has_ending = bool(trace.trained) and not delays_update
        self.homes = Homes(runtime.graphs.device, written)
        self.captures = Captures(runtime.graphs, self._label)
        self.layout: Optional[OutputLayout] = None
        operator = host_operator(trace.graph, runtime.graphs.device, trace.state())
        if operator:
            self.captures.give_up(
                f"{operator} works on a CPU tensor. Make tensors with device=batch.x.device, and keep constants in "
                "buffers."
            )

    def __call__(self, state: List[Tensor], call: Call) -> Tuple[List[Sequence[Tensor]], Sequence[Tensor]]:
        runtime, weights = self.runtime, [slot.get() for slot in self.trace.trained]
        ending = (runtime.sums or runtime.update) if self.has_ending else None
        steps, count, has_numbers = len(call.stacked.tensors[0]), len(call.stacked.tensors), call.numbers is not None
        tensors = [*call.stacked.tensors, *([] if call.numbers is None else [call.numbers]), *call.further]

        def work(given: List[Tensor]) -> Sequence[Tensor]:
            stacked, rest = Stacked(given[:count], call.stacked.layout), given[count:]
            return self._work(state, Call(stacked, rest[0] if has_numbers else None, rest[has_numbers:]), ending)

        def fixed() -> Fixed:
            on_cuda = runtime.graphs.device.type == "cuda"
            own: List[object] = [each.data_ptr() if each.is_cuda == on_cuda else each.tolist() for each in state]
            return {_STATE: own, **({} if ending is None else ending.fixed())}

        # Buffers made in inference mode, the generator's among them, could not be written by a training step.
        with torch.inference_mode(False), torch.no_grad():
            is_update = isinstance(ending, CapturedUpdate)
            if not is_update:
                runtime.protect_gradients()
            form = steps, call.stacked.layout is None, has_numbers, ending and ending.prepare()
            with self.homes.staying(state, weights if is_update else ()) as state:
                outputs = self.captures(form, work, tensors, fixed)
            assert self.layout is not None
            # The next replay overwrites the outputs. Gradients that were used already need not outlive it.
            kept = len(self.layout.groups)
            results, gradients = self.layout.split(cloned(outputs[:kept]), steps), list(outputs[kept:])
            if ending is None:
                gradients = list(map(torch.empty_like, gradients))
                compat.copy_all(gradients, list(outputs[kept:]))
            runtime.exposed = weights if is_update else ()
            return results, gradients

    def _work(self, state: List[Tensor], call: Call, ending: Optional[Ending]) -> Sequence[Tensor]:
        joined = []
        for arguments in call.arguments():
            outputs = self.graph(*state, *arguments)
            kept = len(outputs) - len(self.trace.trained)
            self.layout = self.layout or OutputLayout(outputs[:kept])
            joined.append(self.layout.join(outputs))  # Before the update, as an output may be a view of a weight.
            if ending is not None:
                ending([slot.get() for slot in self.trace.trained], outputs[kept:])
        return [*(torch.stack(each) if len(each) > 1 else each[0][None] for each in zip(*joined)), *outputs[kept:]]

    def _label(self, kind: str, place: int) -> str:
        if kind != _STATE:
            return kind
        slot = self.trace.slots[place]
        return next((read.label for read in self.trace.guards.reads if read.slot.identity == slot.identity), kind)
