"""Weighting the micro-batches of an update, so that it equals that of one batch with all their graphs.

A mean's divisor depends on the batch alone, so it can be measured ahead of the step. Weighting by micro-batch or by
real graphs would be wrong as soon as labels are missing or lie on nodes.
"""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight.batching.schema.trees import map_leaves, named_leaves, tensors_in
from padlight.masking.batch_weights import BatchWeights
from padlight.masking.losses import dividing
from padlight.tracing.host_templates import Filler, Output
from padlight.tracing.inputs import Inputs
from padlight.tracing.partial_graph import PartialGraph
from padlight.tracing.recording import StepSpec, loss_of, undoing_effects
from padlight.tracing.trace import Trace, TraceSettings, Values, broken
from padlight.tracing.trace_cache import TraceCache
from padlight.tracing.trees import TraceError
from padlight.tracing.weighting.means import REMEDY, Means, UnshareableError
from padlight.utils.randomness import keeping_generators


class Divisors(NamedTuple):
    """What the means in one micro-batch's loss divide by."""

    targets: Sequence[float] = ()
    counts: Sequence[float] = ()  # Of hand-written means.


def weighs_by_labels(model: torch.nn.Module) -> bool:
    choice = getattr(model, "weigh_batches_by", "labels")
    if choice not in ("labels", "graphs"):
        raise ValueError(f"{type(model).__name__}.weigh_batches_by is {choice!r}. Use 'labels' or 'graphs'.")
    return choice == "labels"


def weights_of_update(measured: Sequence[Optional[Divisors]], graphs: Sequence[int]) -> List[BatchWeights]:
    """The weights of each micro-batch, from its divisors and its number of real ``graphs`` or seeds.

    A target's divisor is the whole update's times the share, so that the share cancels out for targets. None stands
    for a micro-batch without a loss.
    """
    kinds = {(len(each.targets), len(each.counts)) for each in measured if each is not None} or {(0, 0)}
    if len(kinds) > 1:
        raise UnshareableError(f"The loss has other terms in some micro-batches than in others. {REMEDY}")
    targets, means = kinds.pop()
    rows = [[0.0] * (targets + means) if each is None else [*each.targets, *each.counts] for each in measured]
    labelled, counts = np.split(np.array(rows).reshape(len(rows), targets + means), [targets], axis=1)
    real = np.array([0 if each is None else count for each, count in zip(measured, graphs)])
    proportions = [column / column.sum() for column in counts.T if column.sum() > 0]
    share = proportions[0] if proportions else real / max(real.sum(), 1)
    if not all(np.allclose(other, share, rtol=1e-6, atol=0) for other in proportions) or labelled[share == 0].any():
        raise UnshareableError(f"The loss has hand-written means over different counts. {REMEDY}")
    divisors = share[:, None] * labelled.sum(0)
    return list(map(BatchWeights.of, share.tolist(), np.where(divisors > 0, divisors, 1).tolist()))


class DivisorProbe:
    """Measures a step's divisors: by the part of its trace that computes them, or else by running it."""

    def __init__(self, spec: StepSpec) -> None:
        self.spec = spec
        noting = StepSpec(spec.model, self._noting_divisors, spec.arguments, spec.roots)
        self.traces: Optional[TraceCache] = TraceCache(noting, TraceSettings(grad_enabled=True), is_compared=False)
        self.partial_graphs: Dict[str, PartialGraph] = {}

    def measure_on_host(self, host_batch: Batch, as_in_step: Callable[[], Any]) -> Optional[Divisors]:
        """Do as ``measure(as_in_step())``, but if possible from the same rows on the host, without any device."""
        traces = self.traces
        if traces is not None and traces.known and weighs_by_labels(self.spec.model):
            trace, inputs = traces.known[0], traces.inputs(host_batch)
            has_same_inputs = trace.leaf_specs == inputs.leaf_specs and trace.bounds == inputs.bounds
            if has_same_inputs and self._partial_graph(trace).suits_host and trace.guards.hold():
                values = trace.values(inputs, self.spec.arguments)
                fits = not broken(trace.conditions, values) and traces.note_replay(trace)
                found = self._computed(trace, inputs, values) if fits else None
                if found is not None:
                    return _divisors(found)
        return self.measure(as_in_step())

    def measure(self, batch: Batch) -> Optional[Divisors]:
        """Return the divisors of the step's loss on ``batch``, or None if the step returns no loss."""
        if not weighs_by_labels(self.spec.model):
            return Divisors([], [])
        try:
            found = None if self.traces is None else self._from_trace(self.traces, batch)
        except UnshareableError:
            raise
        except TraceError:
            found = self.traces = None
        if found is None:
            batch = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch)
            same_draws = torch.random.fork_rng({tensor.device for tensor in tensors_in(batch) if tensor.is_cuda})
            with same_draws, keeping_generators(), torch.enable_grad(), undoing_effects(self.spec.model):
                found = self._noting_divisors(batch, *self.spec.arguments.values())
        return _divisors(found)

    def _from_trace(self, traces: TraceCache, batch: Batch) -> Any:
        inputs = traces.inputs(batch)
        for trace, values in traces.fitting(inputs):
            found = self._computed(trace, inputs, values)
            if found is not None:
                return found
        return None

    def _computed(self, trace: Trace, inputs: Inputs, values: Values) -> Any:
        """None if a check fails. On the host wherever the batch is, so that two measurements round alike."""
        partial_graph = self._partial_graph(trace)
        outputs = partial_graph(trace.state() + trace.arguments(inputs, values), partial_graph.suits_host)
        if broken(partial_graph.read(trace, outputs, values), values):
            return None
        return Filler(outputs, values)(trace.record.result)  # type: ignore[arg-type]

    def _partial_graph(self, trace: Trace) -> PartialGraph:
        if trace.identity not in self.partial_graphs:
            counts = [leaf for _, leaf in named_leaves(trace.record.result, "")]
            needed = [count.index for count in counts if isinstance(count, Output)]
            names = {leaf.name for count in counts if hasattr(count, "expression") for leaf in count.expression.leaves}
            needed += [index for name, index in trace.record.leaves.items() if name in names]
            self.partial_graphs[trace.identity] = PartialGraph(trace, [*needed, *trace.record.leaves.values()])
            if not set(needed) <= set(self.partial_graphs[trace.identity].outputs):
                raise UnshareableError(f"The step picks its labels by learned or random values. {REMEDY}")
        return self.partial_graphs[trace.identity]

    def _noting_divisors(self, batch: Batch, *arguments: Any) -> List[List[Any]]:
        means, divisors = Means(tensors_in(batch)), []

        def divide(total: Tensor, divisor: Tensor) -> Tensor:
            divisors.append(divisor)
            return means.divide(total, divisor)

        with dividing(divide), means:
            loss = loss_of(self.spec.step(batch, *arguments))
        return [] if loss is None else [divisors, means.counts(loss)]


def _divisors(found: Sequence[Sequence[Any]]) -> Optional[Divisors]:
    return Divisors(*([float(count) for count in counts] for counts in found)) if found else None
