"""Measuring what a step's loss divides by, without building its batch."""

from typing import Optional, Tuple

from torch_geometric.data import Batch

from padlight.batching.padding.steps import Step, step_of
from padlight.batching.schema.trees import named_leaves
from padlight.lowering.counts import Number
from padlight.runtimes.ahead import Ahead
from padlight.runtimes.step_inputs import StepInputs
from padlight.tracing.host_templates import Filler, Output
from padlight.tracing.recording import StepSpec
from padlight.tracing.trace import Trace, broken
from padlight.tracing.weighting.divisors import DivisorProbe, Divisors, weighs_by_labels


class StepProbe(DivisorProbe):
    """Also measures the steps of a table in memory, many at once, by the trace that fitted the latest batch."""

    def __init__(self, spec: StepSpec) -> None:
        super().__init__(spec)
        self.inputs: Optional[StepInputs] = None
        self.form: object = None
        self.ahead: Optional[Tuple[Trace, Ahead]] = None

    @property
    def latest(self) -> Optional[Trace]:
        return self.traces.known[0] if self.traces is not None and self.traces.known else None

    def learn_from(self, step: Optional[Step]) -> None:
        """Take the form of later steps from this one."""
        traces = self.traces
        if step is None or step.steps.kept_table is None or traces is None:
            return
        if self.form != (step.steps.form, traces.revisions):
            padding = step.padding.of_real_rows() if step.padding.is_padded else step.padding
            inputs = traces.inputs(Step(step.steps, step.number, padding).as_batch())
            self.inputs = StepInputs(step.steps, inputs, traces.revisions) if StepInputs.suits(inputs) else None
            self.form = step.steps.form, traces.revisions

    def depends_on_batch_alone(self) -> bool:
        """Whether the latest trace holds whatever Python's changing numbers are, such as ``global_step``."""
        if self.latest is None or self.inputs is None or not weighs_by_labels(self.spec.model):
            return False
        numbers = [guard.number for guard in (*self.latest.conditions, *self.latest.checks)]
        numbers += [leaf for _, leaf in named_leaves(self.latest.record.result, "") if isinstance(leaf, Number)]
        leaves = (leaf for number in numbers for leaf in number.expression.leaves)
        return all(leaf.name in self.inputs.inputs.counts for leaf in leaves if leaf.on_host)

    def measure_step(self, batch: Batch, skip_guard_check: bool) -> Optional[Divisors]:
        """None unless ``batch`` is such a step, and has a loss. ``skip_guard_check`` is as in ``TraceCache``."""
        step, trace, inputs = step_of(batch), self.latest, self.inputs
        if step is None or trace is None or inputs is None or self.traces is None or step.steps.form != inputs.form:
            return None
        given, steps = inputs(batch, step), step.steps
        has_same_inputs = trace.leaf_specs == given.leaf_specs and trace.bounds == given.bounds
        if not (has_same_inputs and weighs_by_labels(self.spec.model) and (skip_guard_check or trace.guards.hold())):
            return None
        if self.ahead is None or self.ahead[0] is not trace:
            counts = [leaf.index for _, leaf in named_leaves(trace.record.result, "") if isinstance(leaf, Output)]
            self.ahead = trace, Ahead(trace, [*counts, *trace.record.leaves.values()])
        outputs, values = self.ahead[1].of_steps(trace, inputs, steps), trace.values(given, self.spec.arguments)
        if outputs is None or broken(trace.conditions, values):
            return None
        if broken(self.ahead[1].read(trace, outputs[step.number], values), values):
            return None
        self.traces.note_replay(trace)
        found = Filler(outputs[step.number], values)(trace.record.result)  # type: ignore[arg-type]
        return Divisors(*([float(count) for count in counts] for counts in found)) if found else None
