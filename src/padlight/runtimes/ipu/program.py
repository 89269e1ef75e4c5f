"""One stage's step, rehearsed on tensors without values, so that both IPU runtimes know what it reads and writes."""

import dataclasses
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Set

import torch
from torch import Tensor
from torch.fx import Node

from padlight.lowering.tensor import slots_of
from padlight.masking.batch_weights import BatchWeights
from padlight.runtimes.ipu.aliases import Aliases
from padlight.runtimes.ipu.narrowing import check_fits
from padlight.runtimes.ipu.screen import FunctionScreen, OperatorScreen, refuse_custom_gradients
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weight, Weights
from padlight.tracing import trace as tracing
from padlight.tracing.fx_queries import copied_input, inputs_of, is_read, outputs_of, statistics_tracked_by, written_in
from padlight.tracing.host_templates import Filler, is_known_ahead
from padlight.tracing.inputs import Inputs
from padlight.tracing.partial_graph import PartialGraph
from padlight.tracing.python_state.slots import find_slots, layers
from padlight.tracing.recording import StepSpec, loss_of
from padlight.tracing.trace import Trace, Values, broken
from padlight.tracing.trace_cache import TraceCache, describe
from padlight.tracing.trees import TraceError, named_leaves, tensors_in


class Fitted(NamedTuple):
    """A batch with the trace that it fits, its numbers, and the graph's inputs that come from it."""

    trace: Trace
    inputs: Inputs
    values: Values
    tensors: List[Tensor]


class Rehearsals:
    """The traces of one stage. They may differ in what the host does, but the device has one program."""

    def __init__(
        self,
        spec: StepSpec,
        training: bool,
        settings: IPUSettings,
        weights: Weights,
        narrowed: Mapping[torch.dtype, torch.dtype],
        emulated: bool,
    ) -> None:
        self.spec = spec
        self.training = training
        self.settings = settings
        self.weights = weights
        self.narrowed = narrowed
        self.emulated = emulated
        self.dtype = torch.float32 if torch.float64 in narrowed else torch.float64
        self.first_uses: Dict[str, str] = {}
        screened = dataclasses.replace(spec, screen=self._screened)
        self.traces = TraceCache(screened, tracing.TraceSettings(training and emulated, training, emulated, self.dtype))
        self.program: Optional[Program] = None
        self.revisions = 0

    def fit(self, batch: Any, batch_weights: BatchWeights, may_trace: bool = True) -> Optional[Fitted]:
        """Raises if the batch needs another program, unless that is because something has turned out to vary."""
        inputs, program = self.traces.inputs(batch), self.program
        if (
            program is not None
            and inputs.leaf_specs != program.trace.leaf_specs
            and self.traces.revisions == self.revisions
        ):
            changed = [leaf.name for leaf in program.trace.leaf_specs if leaf not in inputs.leaf_specs]
            self.traces.first_use = self._first_use(next((name for name in changed if name in self.first_uses), ""))
        for trace, values in self.traces.fitting(inputs, batch_weights, may_trace=may_trace):
            if program is None or (not program.takes(trace) and self.traces.revisions > self.revisions):
                self.weights.fetch()
                self.program = program = Program(self, trace, inputs, batch_weights)
            if not program.takes(trace):
                break
            self.revisions = self.traces.revisions
            tensors = [x.detach() for x in trace.arguments(inputs, values)]
            if program.passes(trace, tensors, values, batch_weights, raises=may_trace):
                names = [*inputs.names, "A number of the step"]
                for index in program.sent:
                    check_fits(
                        tensors[index],
                        self.narrowed.get(tensors[index].dtype),
                        names[index],
                        self._first_use(names[index]),
                    )
                return Fitted(trace, inputs, values, tensors)
        if not may_trace:
            return None
        raise TraceError(
            f"{self.traces.miss}. That needs another graph, and an IPU compiles a step once. Compute with what changes "
            "instead of branching on it, as with torch.where. To freeze or alter layers, start another fit."
        )

    def _first_use(self, name: str) -> str:
        return f" The step first reads it at\n{self.first_uses[name]}" if name in self.first_uses else ""

    def _screened(self, batch: Any, *arguments: Any) -> Any:
        fields = {id(slots_of(leaf)): name for name, leaf in named_leaves(batch, "batch") if isinstance(leaf, Tensor)}
        model, pipeline = self.spec.model, self.settings.pipeline
        aliases = Aliases([group[0].get() for group in find_slots(model)])
        functions = FunctionScreen(self.emulated, self.training)
        operators = OperatorScreen(self.emulated, self.narrowed, fields, self.first_uses, aliases)
        order = [0]
        with stage_starts(model, pipeline, order.append), functions, operators:
            result = self.spec.step(batch, *arguments)
        buffers = [tensor for tensor in aliases.state if not tensor.requires_grad]
        aliases.check([*buffers, *map(slots_of, tensors_in(result))])
        if order != sorted(order) or set(order) != set(range(len(pipeline) + 1)):
            called = [pipeline[number - 1] for number in order[1:]]
            raise TraceError(
                f"The pipeline is {list(pipeline)}, but the step calls {called}. "
                "Name submodules that each step calls, in the order of their calls."
            )
        loss = loss_of(result)
        if self.training and (loss is None or not loss.requires_grad):
            raise TraceError(
                "training_step returned no loss that has a gradient, but each call to an IPU makes an update. Return "
                "the loss, or a dict with it under 'loss'."
            )
        refuse_custom_gradients(loss if self.training else None)
        return result


class Program:
    """One program, with what the rehearsal has shown of it.

    Attributes:
        sent: The positions of the batch's tensors that the device needs.
        returned: The positions of the step's outputs that the device computes.
        passed: For each output that is a tensor of the batch, that tensor's position. It stays on the host, intact.
        written: The weights that the step changes in place.
        report: The position of the report on the requirements, if there are any. It is among ``returned`` only if one
            of them depends on weights or on chance, so that the host cannot test it before the call.
    """

    def __init__(self, rehearsals: Rehearsals, trace: Trace, given: Inputs, batch_weights: BatchWeights) -> None:
        self.spec = rehearsals.spec
        self.training = rehearsals.training
        self.settings = rehearsals.settings
        self.model = trace.model
        self.trace = trace
        self.inputs = given
        self.batch_weights = batch_weights
        self.call_shape = self.settings.call_shape(self.training)
        self.weights = rehearsals.weights.of(self.model, trace.slots)
        self.report = len(trace.record.outputs) - 1 if trace.record.requirements else None
        ahead = list(trace.record.leaves.values()) if trace.checks else []
        ahead += [] if self.report is None else [self.report]
        self.partial_graph = PartialGraph(trace, ahead) if ahead else None

        inputs, graph = inputs_of(trace.graph), trace.graph.graph
        state, fields = inputs[: len(self.weights)], inputs[len(self.weights) : -1]
        outputs = outputs_of(trace.graph)
        self.outputs = [node.meta["val"] for node in outputs[: len(outputs) - len(trace.trained)]]
        changed = written_in(trace.graph)
        sources = enumerate(copied_input(node, changed) for node in outputs[: len(self.outputs)])
        self.passed = {index: fields.index(source) for index, source in sources if source in fields}
        self.returned = [i for i, value in enumerate(self.outputs) if i not in self.passed and value.numel()]
        if self.report is not None and self.partial_graph is not None and self.partial_graph.reports_all:
            self.returned.remove(self.report)
        self.sent = [index for index, node in enumerate(fields) if is_read(node) and node.meta["val"].numel()]
        self.written = [weight for weight, node in zip(self.weights, state) if node in changed]
        self._check_writes(state, {target for node in graph.nodes for target in statistics_tracked_by(node)})

    @property
    def changes_state(self) -> bool:
        return self.training or bool(self.written)

    @property
    def has_fillers(self) -> bool:
        """Whether some slots of a call may have no real micro-batch."""
        return (self.call_shape.per_update if self.training else self.call_shape.per_call) > 1

    def takes(self, trace: Trace) -> bool:
        """Whether the program is that of ``trace``. A plain tensor that has moved to another slot is followed."""
        pairs = [(w, slot) for w, slot in zip(self.weights, trace.slots) if w.slot.identity != slot.identity]
        if trace.identity != self.trace.identity or any(w.host.requires_grad or w in self.written for w, _ in pairs):
            return False
        for weight, slot in pairs:
            weight.slot = slot
        return True

    def passes(
        self, trace: Trace, tensors: List[Tensor], values: Values, batch_weights: BatchWeights, raises: bool
    ) -> bool:
        """Whether those checks and requirements hold that depend on the batch alone, and so can be tested ahead.

        With ``raises``, a requirement that fails is an error.
        """
        if self.partial_graph is None:
            return True
        outputs = self.partial_graph([*trace.state(), *tensors, batch_weights.vector])
        if broken(self.partial_graph.read(trace, outputs, values), values):
            return False
        report = None if self.report is None else outputs[self.report]
        if raises:
            trace.raise_failure(report)
        return report is None or not report.any()

    def raise_failure(self, returned: Sequence[Tensor]) -> None:
        """Raise for a requirement that the device has found to fail, given the ``returned`` outputs of one slot."""
        if self.report in self.returned:
            self.trace.raise_failure(returned[-1])

    @contextmanager
    def editing_optimizer(self, fitted: Fitted) -> Iterator[None]:
        """The call makes the update, so it needs beforehand a learning rate that ``finish`` would set too late."""
        record, edited = fitted.trace.record, fitted.trace.optimizer_edits
        slots = {write.label: write.slot for write in record.writes if write.slot is not None}
        templates = {label: template for label, _, template in record.assignments}
        with ExitStack() as stack:
            for label in edited:
                if self.call_shape.per_call > 1 or label not in slots or not is_known_ahead(templates[label]):
                    raise TraceError(
                        f"The step changes {label}, but the call to an IPU that runs it also makes the update. Set "
                        "learning rates with a scheduler, or in on_train_batch_start."
                    )
                stack.callback(slots[label].set, slots[label].get())
                slots[label].set(Filler([], fitted.values)(templates[label]))
            yield

    def finish(self, fitted: Fitted, returned: Sequence[Tensor]) -> Any:
        """Make the step's host calls with the ``returned`` outputs, and give its result."""
        # Metrics cannot sum in half precision.
        computed = {i: t.float() if t.dtype == torch.float16 else t for i, t in zip(self.returned, returned)}
        computed.update({index: fitted.tensors[source].clone() for index, source in self.passed.items()})
        outputs = [
            computed[index] if index in computed else torch.empty(value.shape, dtype=value.dtype)
            for index, value in enumerate(self.outputs)
        ]
        # An earlier micro-batch of the call may have moved a counter on.
        trace, values = fitted.trace, {**fitted.values, **fitted.trace.values(fitted.inputs, {})}
        trace.read(outputs, values)
        guard = broken(trace.checks, values)
        if guard is not None:
            raise TraceError(
                f"{describe(guard)}. An IPU cannot run it in another way. Keep all rows, with torch.where."
            )
        self.raise_failure(returned)
        return trace.finish(fitted.inputs.batch, outputs, values)

    def _check_writes(self, state: List[Node], tracked_by_stock: Set[Node]) -> None:
        norms = [layer for layer in layers(self.model) if isinstance(layer, torch.nn.BatchNorm1d)]
        statistics = {id(buffer) for layer in norms for buffer in layer.buffers()}
        for weight, node in zip(self.weights, state):
            problem: Optional[str] = None
            if node in tracked_by_stock and self.has_fillers:
                problem = (
                    "holds the statistics of a BatchNorm over rows that are not padded, and would count the "
                    "micro-batches that fill up a call. Use one device and no accumulation, or another norm."
                )
            elif weight in self.written and weight.host.requires_grad:
                problem = "is a parameter that the step changes in place. Change it in a hook instead."
            elif weight in self.written and self.call_shape.replicas > 1 and id(weight.host) not in statistics:
                problem = (
                    "is changed by the step, but each replica would change its own copy, and only the first one's "
                    "comes back. Return the value and add it up in a hook, or pass devices=1."
                )
            if problem:
                raise TraceError(f"{weight.name!r} {problem}")
        for label in self.trace.fed_back() if self.training and self.call_shape.per_call > 1 else ():
            raise TraceError(
                f"The step changes {label} and also computes with it or branches on it, but all micro-batches of a "
                "call start from the same Python state. Keep it in a buffer, or use one micro-batch for each call."
            )

    def trained(self, optimizer: torch.optim.Optimizer) -> List[Weight]:
        """Of the optimizer's parameters, those that the step uses and that are not frozen."""
        given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [w for w in self.weights if id(w.host) in given and w.host.requires_grad and w.copy.numel()]


@contextmanager
def stage_starts(model: torch.nn.Module, pipeline: Sequence[str], start: Callable[[int], Any]) -> Iterator[None]:
    """Call ``start`` with the number of each further pipeline stage, before its submodule runs."""
    with ExitStack() as stack:
        for number, name in enumerate(pipeline, 1):

            def hook(module: torch.nn.Module, args: Any, number: int = number) -> None:
                start(number)

            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(hook))
        yield
