"""The traces of one step: which one a batch may use, and when another is made."""

from typing import Callable, Dict, Iterator, List, Optional, Tuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight import compat
from padlight.batching.padding.fixed_size import FieldPadder
from padlight.batching.padding.learned_sizes import LearnedSizes
from padlight.batching.padding.steps import step_of
from padlight.lowering.rules.autograd import autograd_nodes
from padlight.lowering.state import Guard
from padlight.masking.batch_weights import BatchWeights
from padlight.tracing.comparison import require_agreement
from padlight.tracing.inputs import Inputs, inputs_from, require_plain_writes
from padlight.tracing.padded import cut_in_place
from padlight.tracing.recording import StepSpec
from padlight.tracing.source_locations import user_location
from padlight.tracing.trace import (
    Trace,
    TraceSettings,
    UnboundedError,
    Values,
    broken,
    device_of,
    materialize,
    trace_step,
)
from padlight.tracing.trees import LeafSpec, TraceError

MAX_TRACES = 8
Result = TypeVar("Result")


class TraceCache:
    """Holds the traces of one step, picks one for each batch, and traces again when none fits.

    ``rewrite`` brings each new graph into the form that will run. With ``is_compared``, that is first compared
    with the eager step. ``on_overflow`` is called when a batch exceeds a capacity that a pass has learned.
    ``sizes`` pads the batches of other loaders.

    Attributes:
        known: The traces, with the one that was used last in front.
        miss: Why the latest batch could not use the first trace, as a sentence without its full stop.
        revisions: How often something turned out to vary that had been taken for fixed.
    """

    def __init__(
        self,
        spec: StepSpec,
        settings: TraceSettings,
        is_compared: bool = True,
        rewrite: Callable[[Trace], None] = lambda trace: None,
        on_overflow: Callable[[], None] = lambda: None,
        sizes: Optional[LearnedSizes] = None,
    ) -> None:
        self.sizes = sizes
        self.on_overflow = on_overflow
        self.rewrite = rewrite
        self.spec = spec
        self.settings = settings
        self.is_compared = is_compared
        self.padder = FieldPadder()
        self.known: List[Trace] = []
        self.codes: Dict[str, bool] = {}  # By identity, whether a graph counts towards the limit.
        self.miss = ""
        self.misses_in_a_row = 0
        self.own_revisions = 0

    @property
    def revisions(self) -> int:
        return self.own_revisions + sum(each.revisions for each in (self.padder, *self.padder.others.values()))

    def inputs(self, batch: Batch) -> Inputs:
        """Pad the real rows of ``batch`` as they are now. A padded batch loses its padding in place."""
        is_unseen = step_of(batch) is not None
        cut_in_place(batch)  # A module without the mixin has not done that.
        if not self.known:
            materialize(self.spec, batch)
        inputs = inputs_from(batch, self.padder, is_unseen, self.sizes)
        if self.settings.differentiate:
            _refuse_gradients_into_batch(inputs)
        if self.sizes is not None and not inputs.axes:
            self._follow_sizes(inputs)
        return inputs

    def _follow_sizes(self, inputs: Inputs) -> None:
        """What has been learned of another loader's sizes is never unlearned, so earlier traces are of no use."""
        for trace in list(self.known):
            if trace.bounds == inputs.bounds:
                trace.is_rare &= inputs.is_rare
            elif trace.is_rare == inputs.is_rare and _names(trace.leaf_specs) == _names(inputs.leaf_specs):
                self._drop(trace)
                self.own_revisions += 1

    def attempt(self, batch: Batch, use: Callable[[Inputs], Result]) -> Result:
        """Call ``use`` with the inputs of ``batch``. If a trace is refused, other symbols for its sizes are tried."""
        refusals: List[TraceError] = []
        while True:
            inputs = self.inputs(batch)
            try:
                return use(inputs)
            except TraceError as error:
                is_unbounded = isinstance(error, UnboundedError)
                refusals += [] if is_unbounded else [error]
                if self.sizes is None or inputs.axes or not self.sizes.relax(is_unbounded):
                    raise next(iter(refusals), error) from error.__cause__

    def fitting(
        self,
        inputs: Inputs,
        batch_weights: Optional[BatchWeights] = None,
        skip_guard_check: bool = False,
        may_trace: bool = True,
    ) -> Iterator[Tuple[Trace, Values]]:
        """The traces whose guards hold as far as the host can tell, and then a new one if that is worth making.

        The caller takes the first whose ``checks`` hold too. If there is none, the step has to run eagerly.
        ``skip_guard_check`` says that no Python of the user's has run since the last replay.
        """
        bounds = inputs.bounds
        failed: Optional[Guard] = None
        is_stale = False
        for position, trace in enumerate(list(self.known)):
            is_trusted = skip_guard_check and position == 0 and not trace.record.writes
            has_same_inputs = trace.leaf_specs == inputs.leaf_specs and trace.bounds == bounds
            if not has_same_inputs or not (is_trusted or trace.guards.hold()):
                is_stale |= position == 0 and has_same_inputs
                continue
            values = trace.values(inputs, self.spec.arguments)
            guard = broken(trace.conditions, values)
            if guard is None:
                self.known.insert(0, self.known.pop(self.known.index(trace) if position else 0))
                misses = self.misses_in_a_row
                self.misses_in_a_row = 0
                require_plain_writes(inputs, trace.record.edits)
                yield trace, values
                guard = broken(trace.checks, values)
                self.misses_in_a_row = misses
                guard = None if self._is_outgrown(trace, guard) else guard
            failed = failed or guard
        may_trace = may_trace and self._may_trace(inputs, failed, is_stale)
        while may_trace:
            # A profiler's mode is to see the replay, and to see it once.
            with compat.without_operator_modes(), compat.returning_large_blocks():
                trace = self._new(inputs, batch_weights)
            values = trace.values(inputs, self.spec.arguments)
            yield trace, values
            guard = broken(trace.checks, values)
            self.miss, may_trace = describe(guard), self._is_outgrown(trace, guard)

    def _is_outgrown(self, trace: Trace, failed: Optional[Guard]) -> bool:
        """If so, it is dropped. The larger one that takes its place does not count as a further trace."""
        if failed is None or failed.capacity is None:
            return False
        self._drop(trace)
        self.on_overflow()
        return True

    def _drop(self, trace: Trace) -> None:
        self.known.remove(trace)
        self.codes.pop(trace.identity, None)

    def note_replay(self, trace: Trace) -> bool:
        """Whether ``trace`` may be replayed without ``fitting``, as it is the latest."""
        self.misses_in_a_row *= self.known[0] is not trace
        return self.known[0] is trace

    def _may_trace(self, inputs: Inputs, failed: Optional[Guard], is_stale: bool) -> bool:
        self.misses_in_a_row += 1
        has_room = sum(self.codes.values()) < MAX_TRACES and self.misses_in_a_row <= MAX_TRACES
        if failed is not None:
            self.miss = describe(failed)
            is_of_the_batch = any(
                leaf.name in inputs.counts or not leaf.on_host for leaf in failed.number.expression.leaves
            )
            return has_room and not (failed.is_pin and is_of_the_batch)
        if is_stale:
            changes = list(self.known[0].guards.changes())
            self.miss = changes[0].text
            self.own_revisions += sum(self.spec.state_usage.lift(change.number) for change in changes if change.number)
        elif self.known:
            self.miss = _shape_change(self.known[0].leaf_specs, inputs.leaf_specs)
        if not has_room:
            raise TraceError(
                f"{self.miss}, and the step has been traced {MAX_TRACES} times already. Keep what changes often in a "
                "number or a tensor, and compute with it instead of branching on it."
            )
        return True

    def _new(self, inputs: Inputs, batch_weights: Optional[BatchWeights]) -> Trace:
        trace = trace_step(self.spec, inputs, self.settings, batch_weights)
        identity = trace.identity  # From before it is rewritten.
        self.rewrite(trace)

        def retrace(spec: StepSpec, inputs: Inputs) -> Trace:
            weights = batch_weights and batch_weights.to(device_of(spec.model, inputs))
            again = trace_step(spec, inputs, trace.settings, weights)  # Without passes, if those have declined.
            self.rewrite(again)
            return again

        require_plain_writes(inputs, trace.record.edits)
        if identity not in self.codes and self.is_compared:
            require_agreement(trace, self.spec, inputs, batch_weights, retrace)
        self.codes[identity] = self.codes.get(identity, False) or not inputs.is_rare
        self.known = [trace, *self.known[: MAX_TRACES - 1]]
        return trace


def _names(leaves: List[LeafSpec]) -> List[str]:
    return [leaf.name for leaf in leaves]


def _refuse_gradients_into_batch(inputs: Inputs) -> None:
    for name, leaf in inputs.leaves:
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            sources = [leaf, *(getattr(node, "variable", None) for node in autograd_nodes(leaf))]
            if any(isinstance(each, torch.nn.Parameter) for each in sources):
                raise TraceError(
                    f"{name} is computed from parameters, as by a hook, but a traced step's gradients end at its "
                    "batch. Compute it in the step, or leave the strategy unset, to run eagerly on a CPU or GPU."
                )


def _shape_change(traced: List[LeafSpec], found: List[LeafSpec]) -> str:
    """Describe the first input in which a batch differs from the one that was traced."""

    def show(leaves: List[LeafSpec], others: List[LeafSpec]) -> str:
        leaf = next((leaf for leaf in leaves if leaf not in others), None)
        if leaf is None:
            return "the fields " + ", ".join(leaf.name for leaf in leaves)
        if leaf.dtype is None:
            return f"{leaf.name} = {leaf.shape!r}"
        return f"{leaf.name} {list(leaf.shape)} {leaf.dtype}"

    if traced == found:
        return "This batch may have larger graphs or degrees than the step was traced for"
    return f"The step was traced for {show(traced, found)}, but this batch has {show(found, traced)}"


def describe(guard: Optional[Guard]) -> str:
    """Say which assumption of a trace a batch breaks, and on which line the step made it."""
    assert guard is not None
    taken = f"{guard.number!r} to be {guard.expected!r}"
    return (
        f"The step was traced taking {taken}, at\n{user_location(guard.stack)}\nand that does not hold for this batch"
    )
