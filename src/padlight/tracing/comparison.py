"""Comparing a lowered step with the stock one on real rows: a second line of defence, against a wrong rule."""

import contextlib
import dataclasses
import warnings
from typing import Any, Callable, Collection, Dict, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor

from padlight.lowering.state import Lowering
from padlight.tracing.float64 import Float64OnCpu, widen, widened
from padlight.tracing.host_templates import Collector, Filler
from padlight.tracing.inputs import Inputs
from padlight.tracing.python_state.slots import find_slots
from padlight.tracing.python_state.stand_ins import Habits
from padlight.tracing.recording import Copies, Record, StepSpec, record_eagerly, record_step
from padlight.tracing.source_locations import Finding, definition_of
from padlight.tracing.trace import hints_for, until_settled
from padlight.tracing.trees import map_leaves, named_leaves

# Far above float64 rounding, even after normalising a near-constant feature, and far below any fault.
_RELATIVE, _ABSOLUTE = 1e-6, 1e-9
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
    """The outcome of a comparison: the difference that was found, or why none could be made. Neither means equal."""

    wrong: Optional[Finding] = None
    unverifiable: Optional[str] = None


def check_mode(model: torch.nn.Module) -> str:
    """Return what the module's ``check`` attribute asks for. A module without the mixin is not compared."""
    mode = getattr(model, "check", "error") if hasattr(model, "input_grads") else "off"
    if mode not in _MODES:
        raise ValueError(f"{type(model).__name__}.check is {mode!r}. Use one of {_MODES}.")
    return mode


def require_agreement(spec: StepSpec, inputs: Inputs, differentiate: bool, custom_rules: Collection[str] = ()) -> None:
    """Compare the lowered step with the eager one, and raise or warn as the module's ``check`` asks.

    ``custom_rules`` names the operators that the trace lowered by a rule of the user's.
    """
    mode = check_mode(spec.model)
    verdict = Verdict() if mode == "off" else compare(spec, inputs, differentiate)
    fault = str(verdict.wrong) if verdict.wrong else None
    if verdict.unverifiable and custom_rules:  # Unlike padlight's own rules, these have no other test.
        fault = (
            f"The rule of {', '.join(sorted(custom_rules))} cannot be compared with the eager step, as "
            f"{verdict.unverifiable}. Let the step run in float64 on the CPU."
        )
    if fault and mode == "error":
        raise InexactError(f"{fault} To go on regardless, set check = 'warn' on the module.")
    if fault:
        warnings.warn(fault, stacklevel=2)


def compare(spec: StepSpec, inputs: Inputs, differentiate: bool, grad_enabled: bool = False) -> Verdict:
    """Compare results, gradients, buffers, and all that is logged, scored or kept. Both runs are in float64."""

    def wide_step(*args: Any) -> Any:
        with Float64OnCpu():
            return spec.step(*args)

    wide = dataclasses.replace(
        spec, step=wide_step, screen=None, habits=Habits(defers_metrics=spec.habits.defers_metrics)
    )
    hints = hints_for(inputs)

    def eagerly(wanted: Sequence[Tensor], copies: Copies) -> Record:
        return record_eagerly(wide, map_leaves(_copied, inputs.batch), wanted, copies)

    def lowered(wanted: Sequence[Tensor], copies: Copies) -> Record:
        state = Lowering(hints, torch.device("cpu"), has_values=True)
        state.stock_draws = True
        state.defer = lambda *args, **kwargs: _at_once(state, *args, **kwargs)
        return record_step(
            wide, inputs.with_tensors(list(map(_copied, inputs.tensors))), state, None, None, wanted, copies
        )

    with torch.inference_mode(False), torch.set_grad_enabled(differentiate or grad_enabled), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The step itself has given them.
        try:
            with contextlib.redirect_stdout(None):
                expected = _values(spec.model, eagerly, differentiate, dict(inputs.leaves))
        except Exception as error:
            return Verdict(unverifiable=f"the step fails on real rows in float64 ({type(error).__name__}: {error})")
        hints.values.update(inputs.leaves)
        found = until_settled(lambda: _values(spec.model, lowered, differentiate, hints.values))
    scale = max(map(_magnitude, expected.values()), default=0.0)
    for name in {**expected, **found}:
        difference = _difference(expected.get(name), found.get(name), scale)
        # A replaced layer keeps other notes on itself than the stock one.
        if difference and ((name in expected and name in found) or not name.startswith(_ASSIGNED)):
            line = definition_of(spec.model.forward) if type(spec.model) is not torch.nn.Module else None
            suspects = ", ".join(sorted(hints.custom_rules))
            remedy = f"Look first at the rule that is registered for {suspects}." if suspects else _REMEDY
            return Verdict(Finding(f"Tracing changes {name}: {difference},", type(spec.model).__name__, line, remedy))
    return Verdict()


def _copied(leaf: Any) -> Any:
    return widen(leaf.detach()).clone() if isinstance(leaf, Tensor) else leaf


def _at_once(state: Lowering, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if call is print:
        return None
    collect = Collector(state, ())
    template = collect(args)
    return call(*Filler(collect.outputs, state.hints.values)(template), **kwargs)


def _values(
    model: torch.nn.Module, run: Callable[..., Record], differentiate: bool, known: Dict[Any, Any]
) -> Dict[str, Tensor]:
    owners = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    originals = [(group[0].get(), group[0].key) for group in find_slots(model)]
    names = [owners.get(id(tensor), key) for tensor, key in originals]
    with widened(model) as state:
        trained = [(name, tensor) for name, tensor in zip(names, state) if tensor.requires_grad and differentiate]
        copies = Copies(_copied, zip((tensor for tensor, _ in originals), state))
        record = run([tensor for _, tensor in trained], copies)
        record.store()
    fill = Filler(record.outputs, known)
    parts = [("the result", fill(record.result)), ("the batch", {key: value for _, key, value in fill(record.edits)})]
    for number, effect in enumerate(record.effects):
        label = next((repr(arg) for arg in effect.args[2:3] if type(arg) is str), f"call {number}")
        parts.append((f"what is logged, scored or kept ({label})", fill(effect[1:])))
    parts += [(f"{_ASSIGNED}{label}", fill(value)) for label, _, value in record.assignments]
    values = {
        f"the gradient of {trained[position][0]!r}": value.to_dense() for position, value in record.gradients.items()
    }
    for part, tree in parts:
        for path, leaf in named_leaves(tree, part):
            if isinstance(leaf, (Tensor, int, float)) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
                values[path] = torch.as_tensor(leaf, dtype=torch.float64)
    return {**values, **{f"the tensor {name!r}": tensor.detach() for name, tensor in zip(names, state)}}


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.is_floating_point() and tensor.numel() else 0.0


def _difference(expected: Optional[Tensor], found: Optional[Tensor], scale: float) -> Optional[str]:
    if expected is None or found is None:
        return "it exists in one of the two runs only"
    if expected.shape != found.shape:
        return f"it has shape {list(found.shape)} instead of {list(expected.shape)}"
    expected, found = expected.double(), found.double()
    tolerance = _RELATIVE * _magnitude(expected) + _ABSOLUTE * scale
    off = ~torch.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
    return f"{found[off][0]:.8g} instead of {expected[off][0]:.8g}" if off.any() else None
