"""What an IPU compiles for one stage, and which of the step's traces each batch takes."""

import functools
import itertools
from contextlib import ExitStack, contextmanager
from typing import Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.batching.padding.learned_sizes import LearnedSizes
from padlight.masking.batch_weights import BatchWeights
from padlight.passes.products import move_products
from padlight.passes.sharing import share_results
from padlight.passes.writes import remove_writes
from padlight.runtimes.ipu.handlers import use_handled_operators
from padlight.runtimes.ipu.merging import Part, merge
from padlight.runtimes.ipu.narrowing import check_fits
from padlight.runtimes.ipu.settings import IPUSettings
from padlight.runtimes.ipu.weights import Weight, Weights
from padlight.tracing.forward import Pass, origin_of
from padlight.tracing.fx_queries import copied_input, inputs_of, outputs_of, written_in
from padlight.tracing.host_templates import Filler, is_known_ahead
from padlight.tracing.inputs import Inputs
from padlight.tracing.partial_graph import PartialGraph
from padlight.tracing.python_state.slots import Slot, layers
from padlight.tracing.recording import StepSpec
from padlight.tracing.trace import Trace, TraceSettings, Values, broken
from padlight.tracing.trace_cache import TraceCache, describe
from padlight.tracing.trees import TraceError


class Fitted(NamedTuple):
    """A batch with the trace that it fits, its numbers, and the graph's inputs that come from it."""

    trace: Trace
    inputs: Inputs
    values: Values
    tensors: List[Tensor]


class Branch:
    """One way through the step, with what the host does before and after the device has computed it.

    Attributes:
        returned: The positions of the step's outputs that the device computes.
        passed: For each output that is a tensor of the batch, that tensor's position. It stays on the host, intact.
        report: The position of the report on the requirements, if there are any. It is among ``returned`` only if one
            of them depends on weights or on chance, so that the host cannot test it before the call.
    """

    def __init__(self, trace: Trace, weights: Weights) -> None:
        assert trace.forward is not None
        self.trace = trace
        self.latest = trace  # Of those that have the same graph.
        self.weights = weights.of(trace.model, trace.slots)
        self.forward = trace.forward
        self.report = len(trace.record.outputs) - 1 if trace.record.requirements else None
        ahead = list(trace.record.leaves.values()) if trace.checks else []
        ahead += [] if self.report is None else [self.report]
        self.partial_graph = PartialGraph(trace, ahead) if ahead else None

        fields, changed = inputs_of(self.forward)[len(trace.slots) : -1], written_in(self.forward)
        outputs = outputs_of(self.forward)[: len(trace.record.outputs)]
        self.outputs = [node.meta["val"] for node in outputs]
        sources = enumerate(copied_input(node, changed) for node in outputs)
        self.passed = {index: fields.index(source) for index, source in sources if source in fields}
        self.returned = [i for i, value in enumerate(self.outputs) if i not in self.passed and value.numel()]
        if self.report is not None and self.partial_graph is not None and self.partial_graph.reports_all:
            self.returned.remove(self.report)

    def moves_for(self, trace: Trace) -> List[Tuple[Weight, Slot]]:
        """The weights that ``trace``, which has the same graph, finds in other slots."""
        return [(w, slot) for w, slot in zip(self.weights, trace.slots) if w.slot.identity != slot.identity]

    def passes(self, fitted: Fitted, batch_weights: BatchWeights, raises: bool) -> bool:
        """Whether those checks and requirements hold that depend on the batch alone, and so can be tested ahead.

        With ``raises``, a requirement that fails is an error.
        """
        if self.partial_graph is None:
            return True
        trace, _, values, tensors = fitted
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

    def finish(self, fitted: Fitted, returned: Sequence[Tensor]) -> object:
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


class Program:
    """The graph that a device runs for the ``branches`` of a step.

    Attributes:
        sent: The positions of the batch's tensors that the device needs.
        trained: The weights that get a gradient.
        written: The weights that the step changes in place.
    """

    def __init__(self, branches: List[Branch], training: bool, settings: IPUSettings, weights: Weights) -> None:
        self.branches = branches
        self.weights = weights
        self.training = training
        self.settings = settings
        self.trace = trace = branches[0].trace
        self.call_shape = settings.call_shape(training)
        if training and not trace.trained:
            raise TraceError(
                "training_step returned no loss that has a gradient, but each call to an IPU makes an update. Return "
                "the loss, or a dict with it under 'loss'."
            )
        self.graph = merge([Part(each.forward, each.weights, each.returned) for each in branches], training)
        self.trained = [weight for weight in weights.of(trace.model, trace.trained) if weight.copy.numel()]
        self.written = [weight for weight, node in self.graph.weights.items() if node in self.graph.writes]
        self.sent = [index for index, node in enumerate(self.graph.fields) if node.users and node.meta["val"].numel()]
        self._check_writes()

    @property
    def changes_state(self) -> bool:
        return self.training or bool(self.written)

    @property
    def has_fillers(self) -> bool:
        """Whether some slots of a call may have no real micro-batch."""
        return (self.call_shape.per_update if self.training else self.call_shape.per_call) > 1

    def branch_of(self, trace: Trace) -> Optional[Branch]:
        """The branch that computes ``trace``, if any. A plain tensor that has moved to another slot is followed."""
        alike = {each: each.moves_for(trace) for each in self.branches if each.trace.identity == trace.identity}
        for branch, moves in sorted(alike.items(), key=lambda pair: len(pair[1])):
            if not moves or self._may_follow(branch, trace, moves):
                for weight, slot in moves:
                    self.weights.move(weight, slot)
                branch.latest = trace if branch.latest is trace or trace.guards.hold() else branch.latest
                return branch
        return None

    def _may_follow(self, branch: Branch, trace: Trace, moves: List[Tuple[Weight, Slot]]) -> bool:
        """Not while other batches still need the old slots, and not to a tensor that has a copy on the device."""
        is_replaced = trace.guards.hold() and (branch.latest is trace or not branch.latest.guards.hold())
        is_taken = any(slot.identity in self.weights.known for _, slot in moves)
        return is_replaced and not is_taken and not any(w.host.requires_grad or w in self.written for w, _ in moves)

    def results_of(self, branch: Branch, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those of the graph's ``results`` that belong to ``branch``."""
        start = sum(len(each.returned) for each in self.branches[: self.branches.index(branch)])
        return results[start : start + len(branch.returned)]

    def first_use(self, field: int) -> str:
        """A sentence that names the first line to read one of the batch's tensors."""
        users = self.graph.fields[field].users
        first = next((node for node in self.graph.nodes if node in users), None)
        return "" if first is None else f" The step first reads it at\n{origin_of(first).line}"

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

    def _check_writes(self) -> None:
        norms = [layer for layer in layers(self.trace.model) if isinstance(layer, torch.nn.BatchNorm1d)]
        statistics = {id(buffer) for layer in norms for buffer in layer.buffers()}
        for weight in self.written:
            if weight.host.requires_grad:
                raise TraceError(
                    f"{weight.name!r} is a parameter that the step changes in place. Change it in a hook instead."
                )
            if self.call_shape.replicas > 1 and id(weight.host) not in statistics:
                raise TraceError(
                    f"{weight.name!r} is changed by the step, but each replica would change its own copy, and only the "
                    "first one's comes back. Return the value and add it up in a hook, or pass devices=1."
                )
        for weight, other in itertools.product((*self.written, *self.trained), self.graph.weights):
            is_stale = weight in self.written or other in self.trained or self.call_shape.iterations > 1
            if is_stale and other is not weight and weight.overlaps(other):
                raise TraceError(
                    f"{other.name!r} shares memory with {weight.name!r}, which changes on the IPU, but each would have "
                    "a copy of its own there. Take the view inside the step."
                )
        for label in self.branches[-1].trace.fed_back() if self.training and self.call_shape.per_call > 1 else ():
            raise TraceError(
                f"The step changes {label} and also computes with it or branches on it, but all micro-batches of a "
                "call start from the same Python state. Keep it in a buffer, or use one micro-batch for each call."
            )


class Stage:
    """The traces of one step, and the one program that the device has for them."""

    def __init__(
        self,
        spec: StepSpec,
        training: bool,
        settings: IPUSettings,
        weights: Weights,
        narrowed: Mapping[torch.dtype, torch.dtype],
        sizes: LearnedSizes,
    ) -> None:
        _refuse_blocks(spec.model)
        self.training = training
        self.settings = settings
        self.weights = weights
        self.narrowed = narrowed
        self.dtype = torch.float32 if torch.float64 in narrowed else torch.float64
        # A moved product could leave its stage of a pipeline.
        faster: Sequence[Pass] = () if settings.pipeline else (share_results, move_products)
        staging: Pass = functools.partial(_assign_stages, settings.pipeline)
        passes: Sequence[Pass] = [staging, remove_writes, *faster, use_handled_operators]
        tracing = TraceSettings(training, stock_ties=False, dtype=self.dtype, passes=passes, needs_forward=True)
        self.traces = TraceCache(spec, tracing, sizes=sizes)
        self.program: Optional[Program] = None
        self.revisions = 0

    def fit(self, batch: object, batch_weights: BatchWeights, may_trace: bool = True) -> Optional[Fitted]:
        """Find the trace for ``batch``, and make a program that has it. Without ``may_trace``, None if none has."""
        return self.traces.attempt(batch, functools.partial(self._fit, batch_weights, may_trace))

    def _fit(self, batch_weights: BatchWeights, may_trace: bool, inputs: Inputs) -> Optional[Fitted]:
        for trace, values in self.traces.fitting(inputs, batch_weights, may_trace=may_trace):
            program = self._program_for(trace, inputs) if may_trace else self.program
            branch = None if program is None else program.branch_of(trace)
            if program is None or branch is None:
                break
            self.program, self.revisions = program, self.traces.revisions
            fitted = Fitted(trace, inputs, values, [x.detach() for x in trace.arguments(inputs, values)])
            if branch.passes(fitted, batch_weights, raises=may_trace):
                names = [*inputs.names, "A number of the step"]
                for index in program.sent:
                    tensor, where = fitted.tensors[index], functools.partial(program.first_use, index)
                    check_fits(tensor, self.narrowed.get(tensor.dtype), names[index], where)
                return fitted
        if not may_trace:
            return None
        raise TraceError(
            f"{self.traces.miss}. That needs another graph, and an IPU compiles a step once. Compute with what changes "
            "instead of branching on it, as with torch.where. To freeze or alter layers, start another fit."
        )

    def _program_for(self, trace: Trace, inputs: Inputs) -> Optional[Program]:
        program = self.program
        if program is not None and program.branch_of(trace):
            return program
        self.weights.fetch()
        if program is None or self.traces.revisions > self.revisions:  # Something has turned out to vary.
            branches = [Branch(trace, self.weights)]
        elif any(program.branch_of(known) and self._are_branches(known, trace, inputs) for known in self.traces.known):
            branches = [*program.branches, Branch(trace, self.weights)]
        else:
            return None
        return Program(branches, self.training, self.settings, self.weights)

    def _are_branches(self, known: Trace, new: Trace, inputs: Inputs) -> bool:
        """Whether the batch alone keeps ``known`` from serving, and both traces train the same weights."""
        first, second = ((t.leaf_specs, t.bounds, {slot.identity for slot in t.trained}) for t in (known, new))
        if first != second or not known.guards.hold():
            return False
        of_python = [
            g for g in known.conditions if not any(x.name in inputs.counts for x in g.number.expression.leaves)
        ]
        return not broken(of_python, known.values(inputs, self.traces.spec.arguments))


def _assign_stages(pipeline: Sequence[str], module: GraphModule) -> None:
    """A pass that gives each node the number of its stage in the pipeline."""
    called: List[str] = []
    running: Sequence[str] = ()
    for node in module.graph.nodes:
        before, running = running, origin_of(node).modules
        called += [name for name in running if name in pipeline and name not in (*before, *called[-1:])]
        node.meta["stage"] = len(called)
    if called != list(pipeline):
        raise TraceError(
            f"The pipeline is {list(pipeline)}, but the step calls {called}. "
            "Name submodules that compute something in each step, in the order of their calls."
        )


def _refuse_blocks(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if any(type(hook).__module__.startswith("poptorch.") for hook in compat.forward_pre_hooks(module)):
            raise TraceError(
                f"{name!r} starts a PopTorch block of its own. Call poptorch.removeBlocks(module), and name the stages "
                "with IPUStrategy(pipeline=[...])."
            )
