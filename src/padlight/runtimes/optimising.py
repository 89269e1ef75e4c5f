"""How the static runtimes trace a step: which passes rewrite it, and in which order."""

import functools

from torch.fx import GraphModule

from padlight.passes.declining import decline_writes_that_autograd_sees
from padlight.passes.products import move_products
from padlight.passes.rows import Capacities
from padlight.passes.sharing import share_results
from padlight.passes.trimming import trim_rows
from padlight.passes.writes import remove_writes
from padlight.runtimes.rewrites.writes import writes_shared_memory
from padlight.tracing.trace import TraceSettings
from padlight.tracing.trees import TraceError

LEAST_ROWS = 256  # In smaller batches, no pass gains what it costs to trace the forward graph by itself.


def optimising(differentiate: bool, capacities: Capacities, least_saving: float = 0.0) -> TraceSettings:
    """The last two arguments are as in ``trim_rows``."""
    trimming = functools.partial(trim_rows, capacities, least_saving)
    passes = _remove_writes_or_decline, share_results, trimming, move_products, decline_if_unchanged
    return TraceSettings(
        differentiate,
        guards_strides=True,
        passes=passes,
        least_rows=LEAST_ROWS,
        learned=capacities.of_rules,
        guards_values=True,
    )


def _remove_writes_or_decline(module: GraphModule) -> None:
    if writes_shared_memory(module, module.meta["examples"]):
        raise TraceError("The step changes a tensor that shares memory with another, so no write may be moved.")
    decline_writes_that_autograd_sees(module)
    try:
        remove_writes(module)
    except (RuntimeError, TypeError, AttributeError) as error:  # Some operators have no form that makes a new tensor.
        raise TraceError("The step makes a write that cannot be removed.") from error


def decline_if_unchanged(module: GraphModule) -> None:
    """Autograd's own record of the step then gives the backward pass."""
    if not module.meta.get("is_faster"):
        raise TraceError("No pass has made the step faster.")
