"""Counting a step's arithmetic line by line, in its eager run and in the graph that the static strategy replays."""

import math
from dataclasses import dataclass, replace
from typing import Any, Counter, Dict, Optional, Sequence

from torch import Tensor
from torch.fx.node import map_arg

from padlight import compat
from padlight.lowering.frames import on_each_call
from padlight.lowering.tensor import flat_arguments
from padlight.passes.rows import Capacities
from padlight.runtimes.optimising import decline_if_unchanged, optimising
from padlight.tracing.forward import origin_of
from padlight.tracing.fx_queries import name_of
from padlight.tracing.inputs import Inputs
from padlight.tracing.recording import StepSpec
from padlight.tracing.source_locations import user_location
from padlight.tracing.trace import TraceSettings, run_eagerly, trace_step

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
# Masks, constants and copies, which a compiler mostly folds into the loops around them.
_FOLDED = ("where", "masked_fill", "full", "zeros", "ones", "empty", "clone", "_unsafe_view", "constant_pad_nd", "copy")
_WORTH_NAMING = 0.1  # Of the real arithmetic.


@dataclass(frozen=True)
class Arithmetic:
    """The operations in one forward pass: two for each term of a matrix product, and one for each other result.

    Attributes:
        real: Those of the eager step.
        padded: Those of the static step on a CPU, with its padding and after it has been optimised.
        line: The line on which the static step does most beyond the eager one, unless that is little.
    """

    real: int
    padded: int
    line: Optional[str] = None

    @property
    def ratio(self) -> float:
        """``padded`` divided by ``real``."""
        return max(self.padded, 1) / max(self.real, 1)

    def __str__(self) -> str:
        text = f"The static step does {self.ratio:.2f} times the eager step's arithmetic."
        return f"{text} It wastes most at\n{self.line}" if self.line else text


def count_arithmetic(spec: StepSpec, inputs: Inputs) -> Optional[Arithmetic]:
    """None if the eager step fails on this batch."""
    settings = optimising(True, Capacities())
    passes = [each for each in settings.passes if each is not decline_if_unchanged]
    settings = replace(settings, grad_enabled=True, passes=passes)
    if settings.is_too_small(inputs):
        settings = _with_lines_only(settings)
    graph = trace_step(spec, inputs, settings).forward or trace_step(spec, inputs, _with_lines_only(settings)).forward
    assert graph is not None
    padded, real = Counter[str](), _Counting()
    for node in graph.graph.nodes:
        count = _operations(node.target, map_arg(node.args, lambda each: each.meta.get("val")), node.meta.get("val"))
        if count:
            padded[origin_of(node).line] += count

    def counted(*args: object) -> object:
        with real:
            return spec.step(*args)

    try:
        run_eagerly(replace(spec, step=counted), inputs, TraceSettings(grad_enabled=True))
    except RuntimeError:
        return None
    totals = sum(real.by_line.values()), sum(padded.values())
    line, excess = max((padded - real.by_line).items(), key=lambda item: item[1], default=(None, 0))
    return Arithmetic(*totals, line if min(excess, totals[1] - totals[0]) > _WORTH_NAMING * totals[0] else None)


def _with_lines_only(settings: TraceSettings) -> TraceSettings:
    """For a step that gets no pass. Only a graph that is traced for passes knows its lines."""
    return replace(settings, differentiate=False, passes=[lambda _: None], least_rows=0)


def _operations(operator: object, args: Sequence[Any], result: object) -> int:
    name = name_of(operator).replace("new_", "").replace("_like", "")
    is_computed = getattr(operator, "namespace", "prim") != "prim" and not getattr(operator, "is_view", False)
    made = next((x for x in flat_arguments(result) if isinstance(x, Tensor)), None)
    if not is_computed or name in _FOLDED or made is None or not made.is_floating_point():
        return 0
    if "scaled_dot_product" in name and "backward" not in name:
        return 2 * math.prod(args[0].shape[:-1]) * args[1].size(-2) * (args[0].size(-1) + args[2].size(-1))
    return made.numel() * (2 * args[-2].size(-1) if name in _PRODUCTS else 1)


class _Counting(compat.OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_line = Counter[str]()

    def __torch_dispatch__(
        self, func: compat.Operator, types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        with on_each_call(None):  # Finding the line reads files, which is no part of the step.
            count = _operations(func, args, result)
            if count:
                self.by_line[user_location()] += count
        return result
