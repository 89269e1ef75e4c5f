"""Whether compiling a step saves more time than it takes. A rule, unlike a timing, gives each run the same rounding."""

from typing import NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from padlight.tracing.fx_queries import is_view


class Costs(NamedTuple):
    """In seconds: what compiling takes, and what it saves for each operator and for each entry that one writes."""

    compiling: float
    operator: float
    entry: float


ON_CPU = Costs(10, 5e-6, 5e-10)  # Compiling takes longer, but a later run finds its result on disk.
ON_CUDA = Costs(40, 1e-6, 3e-12)  # Estimates: a CUDA graph saves most of the time of a launch already.


def repays(graph: GraphModule, steps: float, costs: Costs) -> bool:
    made = [node.meta.get("val") for node in graph.graph.nodes if node.op == "call_function" and not is_view(node)]
    entries = sum(value.numel() for value in made if isinstance(value, Tensor))
    return steps * (len(made) * costs.operator + entries * costs.entry) >= costs.compiling
