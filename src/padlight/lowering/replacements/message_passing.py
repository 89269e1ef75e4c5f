"""Making a layer inside the step, as in ``SimpleConv()(x, edge_index)``."""

from torch_geometric.nn import MessagePassing

from padlight.compat import patches
from padlight.lowering.replacements.registry import replacing
from padlight.lowering.tensor import Stock


@replacing(patches.PROPAGATE_TEMPLATES, MessagePassing, "_set_jittable_templates")
def _without_templates(stock: Stock, layer: MessagePassing, raise_on_error: bool = False) -> None:
    """The generic ``propagate`` stays."""
