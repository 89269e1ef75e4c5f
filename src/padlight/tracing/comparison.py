"""Comparing a traced graph with the stock step on real rows: a second line of defence, against a wrong trace."""

import copy
import dataclasses
import warnings
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from padlight.batching.schema.trees import map_batch, named_leaves
from padlight.lowering.state import Restart
from padlight.masking.batch_weights import BatchWeights
from padlight.tracing.effects import Effect, InTraceOnly, Pending
from padlight.tracing.float64 import Float64OnCpu, widen, widened
from padlight.tracing.fx_queries import inputs_of, written_in
from padlight.tracing.host_templates import Filler
from padlight.tracing.inputs import Inputs, cloned
from padlight.tracing.python_state.slots import find_slots, standing_in
from padlight.tracing.python_state.stand_ins import Copies, add_to
from padlight.tracing.recording import Record, StepSpec, record_eagerly
from padlight.tracing.repeatable import Repeatable
from padlight.tracing.source_locations import Finding, definition_of
from padlight.tracing.trace import Trace, Values, broken, run_eagerly
from padlight.utils.closeness import first_mismatch, largest

Results = Dict[str, Tensor]  # All that a run has computed, by a description.
Retrace = Callable[[StepSpec, Inputs], Trace]


class _Tolerance(NamedTuple):
    relative: float  # Of the largest entry of the tensor.
    absolute: float  # Of the largest entry of any gradient, or of any other result: terms may have cancelled.
    outliers: float = 0.0  # The share of a tensor's entries that may differ by more.


# Far above float64 rounding, even after normalising a near-constant feature, and far below any fault.
_IN_FLOAT64 = _Tolerance(1e-6, 1e-9)
_IN_FLOAT32 = _Tolerance(1e-5, 1e-7)
_LARGE = 2**24  # A step that has a tensor of more bytes may not fit into memory in float64.
_GRADIENT = "the gradient of "
_ASSIGNED = "what is assigned to "
_MODES = ("error", "warn", "off")
_REMEDY = (
    "Either the step's Python tells a traced size from a plain one, as `type(n) is int` does, or one of padlight's "
    "rules is wrong, which is worth a report. Leave the strategy unset, to run eagerly on a CPU or GPU."
)


class InexactError(RuntimeError):
    """The traced step gives other results than the eager one, so the run stops before its first update with that trace.

    The cause is a wrong lowering rule, or Python that behaves differently while it is traced. Set ``check = "warn"`` on
    the module to go on regardless.

    Examples:
        >>> import torch, padlight
        >>> from torch_geometric.data import Data
        >>> graphs = [Data(x=torch.randn(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
        >>> from lightning.pytorch import Trainer
        >>> center = padlight.register_rowwise(lambda x: x - x.mean(0))  # This is wrong: it mixes rows.
        >>> class Centered(torch.nn.Linear):
        ...     def forward(self, x, edge_index):
        ...         return super().forward(center(x))
        >>> target = padlight.Target("x", "node", torch.nn.MSELoss())
        >>> quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        >>> trainer = Trainer(accelerator="cpu", strategy="static", **quiet)
        >>> data = padlight.PaddedDataModule(test_dataset=graphs, budget=padlight.Budget(9, 4, 3))
        >>> try:
        ...     trainer.test(padlight.GraphTask(Centered(4, 4), target), data)
        ... except padlight.InexactError as error:
        ...     print(str(error)[:15])
        Tracing changes
    """


class Verdict(NamedTuple):
    """The outcome of a comparison: the difference that was found, or why none could be made. Neither means equal.

    ``stock_fails`` says that the eager step has raised for a reason that the trace does not report.
    """

    wrong: Optional[Finding] = None
    unverifiable: Optional[str] = None
    stock_fails: bool = False


def check_mode(model: torch.nn.Module) -> str:
    """Return what the module's ``check`` attribute asks for. Without the mixin, that name may have another use."""
    mode = getattr(model, "check", "error")
    if isinstance(mode, str) and mode in _MODES:
        return mode
    if hasattr(model, "input_grads"):
        raise ValueError(f"{type(model).__name__}.check is {mode!r}. Use one of {_MODES}.")
    return "error"


def require_agreement(
    trace: Trace, spec: StepSpec, inputs: Inputs, batch_weights: Optional[BatchWeights], retrace: Retrace
) -> None:
    """Do as ``compare`` does, and raise or warn as the module's ``check`` asks."""
    mode, custom_rules = check_mode(spec.model), trace.hints.custom_rules
    verdict = Verdict() if mode == "off" else compare(trace, spec, inputs, batch_weights, retrace)
    if verdict.stock_fails and mode == "error" and not custom_rules:
        run_eagerly(spec, inputs, trace.settings)  # It raises what stock raises.
    fault = str(verdict.wrong) if verdict.wrong else None
    if verdict.unverifiable and custom_rules:  # Unlike padlight's own rules, these have no other test.
        fault = (
            f"The rule of {', '.join(sorted(custom_rules))} cannot be compared with the eager step, as "
            f"{verdict.unverifiable}. Let the step run eagerly on this batch."
        )
    if fault and mode == "error":
        raise InexactError(f"{fault} To go on regardless, set check = 'warn' on the module.")
    if fault:
        warnings.warn(fault, stacklevel=2)


def compare(
    trace: Trace, spec: StepSpec, inputs: Inputs, batch_weights: Optional[BatchWeights], retrace: Retrace
) -> Verdict:
    """Compare results, gradients, buffers, and all that is logged, scored or kept.

    The graph runs as it is, on its own device. If rounding leaves the outcome in doubt, ``retrace`` makes it anew in
    float64 on the CPU, and that decides.
    """
    weights = batch_weights and BatchWeights(torch.ones_like(batch_weights.vector))
    tensors = [
        value for node in trace.graph.graph.nodes for value in [node.meta.get("val")] if isinstance(value, Tensor)
    ]
    epsilon = max((torch.finfo(x.dtype).eps for x in tensors if x.is_floating_point()), default=0.0)
    near = _IN_FLOAT64 if epsilon < 1e-10 else _IN_FLOAT32
    # With millions of entries, rounding puts a few on the other side of a kink or a tie.
    rough = near if epsilon < 1e-10 else _Tolerance(3 * epsilon**0.5, 100 * epsilon, outliers=1e-3)
    is_large = any(x.numel() * x.element_size() > _LARGE for x in tensors)

    def wide_step(*args: object) -> object:
        with Float64OnCpu():
            return spec.step(*args)

    with torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The step itself has given them.
        own = _verdicts(trace, spec, inputs, weights, _disturbed, [rough if is_large else near, rough])
        if own[0] == Verdict():
            return own[0]
        state_usage = copy.copy(spec.state_usage)
        vars(state_usage).update({name: copy.copy(value) for name, value in vars(state_usage).items()})
        wide_spec = dataclasses.replace(spec, step=wide_step, state_usage=state_usage)
        wide_inputs = inputs.with_tensors(list(map(widen, inputs.tensors)))._replace(
            batch=map_batch(widen, inputs.batch)
        )
        with widened(spec.model, _disturbed):
            try:
                wide_trace = retrace(wide_spec, wide_inputs)
            except Exception:  # The step need not work in float64.
                return own[1]
            (wide,) = _verdicts(
                wide_trace, wide_spec, wide_inputs, weights and weights.to("cpu"), _copied, [_IN_FLOAT64]
            )
    return own[1] if wide.unverifiable else wide


def _verdicts(
    trace: Trace,
    spec: StepSpec,
    inputs: Inputs,
    batch_weights: Optional[BatchWeights],
    copied: Callable[[Tensor], Tensor],
    tolerances: Sequence[_Tolerance],
) -> List[Verdict]:
    runs = _Runs(trace, spec, inputs, batch_weights, copied)
    try:
        expected = runs.eager()
    except (Exception, Restart) as error:
        reason = f"the step fails on real rows ({type(error).__name__}: {error})"
        return [Verdict(None, reason, stock_fails=not runs.reports_failure())] * len(tolerances)
    found = runs.traced()
    if found is None:
        return [Verdict(unverifiable="the step takes another branch with other weights or draws")] * len(tolerances)
    findings = [_finding(trace, expected, found, tolerance, {}) for tolerance in tolerances]
    if findings[0] and tolerances[0] is _IN_FLOAT64:
        # Normalising constant features twice makes terms so large that their rounding shows in a sum that is zero.
        other = _Runs(trace, spec, inputs, batch_weights, lambda tensor: _rounded_otherwise(copied(tensor))).eager()
        alike = (name for name, x in other.items() if x.is_floating_point() and x.shape == expected.get(name, x).shape)
        noise = {name: largest(other[name] - expected.get(name, other[name])) for name in alike}
        findings = [_finding(trace, expected, found, tolerance, noise) for tolerance in tolerances]
    return list(map(Verdict, findings))


def _rounded_otherwise(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float64 and tensor.requires_grad:
        tensor.data.mul_(1 + 2**-50)
    return tensor


def _copied(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _disturbed(tensor: Tensor) -> Tensor:
    """Weights that start at zero hide a fault behind them, and put ReLU on its kink, where rounding picks the side."""
    result = _copied(tensor)
    if tensor.is_floating_point() and isinstance(tensor, torch.nn.Parameter):
        generator = torch.Generator(tensor.device).manual_seed(tensor.numel())
        result.data.add_(torch.empty_like(result).uniform_(0, 0.01, generator=generator))
    return result


class _Runs:
    """The eager and the traced run of a step. Each has copies of its own of all tensors, and changes nothing."""

    def __init__(
        self,
        trace: Trace,
        spec: StepSpec,
        inputs: Inputs,
        batch_weights: Optional[BatchWeights],
        copied: Callable[[Tensor], Tensor],
    ) -> None:
        self.trace = trace
        self.spec = spec
        self.inputs = inputs
        self.batch_weights = batch_weights
        self.copied = copied
        self.slots = find_slots(spec.model)
        # `type` can tell a list from the stand-in that defers its appends, so then the eager step gets the list.
        self.defers_appends = "type" not in trace.guards.names
        if not self.defers_appends:
            self.spec = dataclasses.replace(spec, state_usage=dataclasses.replace(spec.state_usage, unread={}))
        self.originals = {id(slot.get()): slot.get() for slot in (*(group[0] for group in self.slots), *trace.slots)}
        self.names = {id(slot.get()): slot.key for slot in (*trace.slots, *(group[0] for group in self.slots))}
        self.names.update({id(x): name for name, x in (*spec.model.named_parameters(), *spec.model.named_buffers())})
        changed = written_in(trace.graph)
        self.written = {id(x) for x, node in zip(trace.state(), inputs_of(trace.graph)) if node in changed}

    def eager(self) -> Results:
        copies = self._copies()
        settings, state = self.trace.settings, [copies(group[0].get()) for group in self.slots]
        trained = [key for key, x in self.originals.items() if x.requires_grad and settings.differentiate]
        wanted = [copies.made[key][1] for key in trained]
        batch = cloned(self.inputs.batch)
        with standing_in(self.slots, state), torch.set_grad_enabled(settings.differentiate or settings.grad_enabled):
            with Repeatable():
                record = record_eagerly(self.spec, batch, self.batch_weights, wanted, copies)
            record.store()
        gradients = {trained[position]: gradient for position, gradient in record.gradients.items()}
        return self._results(record, record.outputs, dict(self.inputs.leaves), gradients, copies)

    def replayed(self, copies: Copies) -> Tuple[Sequence[Tensor], Values]:
        trace = self.trace
        values = trace.values(self.inputs, self.spec.arguments)
        arguments = [x.detach().clone() for x in trace.arguments(self.inputs, values, self.batch_weights)]
        with torch.no_grad(), Repeatable():
            return trace.graph.forward(*map(copies, trace.state()), *arguments), values

    def reports_failure(self) -> bool:
        """Whether the replay will raise by itself, which names the value and the line."""
        try:
            self.trace.raise_failure(self.trace.report(self.replayed(self._copies())[0]))
        except Exception as error:
            return type(error) in {each.error for each in self.trace.record.requirements}
        return False

    def traced(self) -> Optional[Results]:
        """None if the trace does not hold for this run."""
        trace, copies = self.trace, self._copies()
        outputs, values = self.replayed(copies)
        trace.read(outputs, values)
        if broken(trace.checks, values):
            return None
        gradients = {id(x): gradient for x, gradient in trace.with_parameters(outputs[len(trace.record.outputs) :])}
        return self._results(trace.record, outputs, values, gradients, copies)

    def _copies(self) -> Copies:
        copies = Copies(self.copied)
        for tensor in self.originals.values():
            copies(tensor)
        return copies

    def _results(
        self, record: Record, outputs: Sequence[Tensor], values: Values, gradients: Dict[int, Tensor], copies: Copies
    ) -> Results:
        fill = _Converting(outputs, values, record.effects)
        parts: List[Tuple[str, object]] = [("the result", fill(record.result))]
        parts.append(("the batch", {key: value for _, key, value in fill(record.edits)}))
        effects = [each for each in record.effects if self.defers_appends or each.call is not add_to]
        for number, effect in enumerate(each for each in effects if not isinstance(each.call, InTraceOnly)):
            args, kwargs = fill(effect[1:])
            label = next((repr(arg) for arg in args[2:3] if type(arg) is str), f"call {number}")
            parts.append((f"what is logged, scored or kept ({label})", (args, kwargs)))
        parts += [(f"{_ASSIGNED}{label}", fill(value)) for label, _, value in record.assignments]
        results = {f"{_GRADIENT}{self.names[key]!r}": gradient.to_dense() for key, gradient in gradients.items()}
        for part, tree in parts:
            for path, leaf in named_leaves(tree, part):
                if isinstance(leaf, (int, float)) or (
                    isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biuf"
                ):
                    results[path] = torch.as_tensor(leaf, dtype=torch.float64)
                elif isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                    results[path] = leaf.detach()
        for key in self.originals:
            # Of a tensor that the graph leaves alone, the sum shows whether the eager step does too.
            tensor = copies.made[key][1].detach()
            if tensor.layout == torch.strided:
                results[f"the tensor {self.names[key]!r}"] = tensor if key in self.written else (tensor + 0).abs().sum()
        return results


class _Converting(Filler):
    """Makes those of a trace's calls that an eager step makes by itself, as far as their results are needed."""

    def __init__(self, outputs: Sequence[Tensor], values: Values, effects: List[Effect]) -> None:
        super().__init__(outputs, values)
        self.effects = effects

    def leaf(self, leaf: object) -> object:
        if not isinstance(leaf, Pending) or not leaf._is_in_trace_only:
            return super().leaf(leaf)
        call, *arguments = self.effects[leaf._index]
        args, kwargs = self(arguments)
        return call(*args, **kwargs)


def _finding(
    trace: Trace, expected: Results, found: Results, tolerance: _Tolerance, noise: Mapping[str, float]
) -> Optional[Finding]:
    sizes = {name: largest(tensor) for name, tensor in expected.items() if not name.startswith("the tensor ")}
    gradients = [size for name, size in sizes.items() if name.startswith(_GRADIENT)]
    scales = max(sizes.values(), default=0.0), max(gradients, default=0.0)
    for name in {**expected, **found}:
        scale = scales[name.startswith(_GRADIENT) and tolerance is not _IN_FLOAT64]
        absolute = max(tolerance.absolute * scale, min(8 * noise.get(name, 0.0), tolerance.relative * scale))
        difference = _difference(expected.get(name), found.get(name), tolerance, absolute)
        # A replaced layer keeps other notes on itself than the stock one.
        if difference and ((name in expected and name in found) or not name.startswith(_ASSIGNED)):
            model = trace.model
            line = definition_of(model.forward) if type(model) is not torch.nn.Module else None
            suspects = ", ".join(sorted(trace.hints.custom_rules))
            remedy = f"Look first at the rule that is registered for {suspects}." if suspects else _REMEDY
            return Finding(f"Tracing changes {name}: {difference},", type(model).__name__, line, remedy)
    return None


def _difference(
    expected: Optional[Tensor], found: Optional[Tensor], tolerance: _Tolerance, absolute: float
) -> Optional[str]:
    if expected is None or found is None:
        return "it exists in one of the two runs only"
    if expected.shape != found.shape:
        return f"it has shape {list(found.shape)} instead of {list(expected.shape)}"
    allowed = tolerance.relative * largest(expected) + absolute
    mismatch = first_mismatch(found, expected, allowed, tolerance.outliers)
    return mismatch and f"{mismatch[0]:.8g} instead of {mismatch[1]:.8g}"
