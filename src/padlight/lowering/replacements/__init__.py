"""Stand-ins, while a step is lowered, for the few parts of torch and PyG whose Python fixes a size or leaves torch."""

from padlight.lowering.replacements import (  # noqa: F401
    aggregations,
    attention,
    batch_norm,
    branches,
    dense,
    extensions,
    layers,
    sparse,
    torch_calls,
)
from padlight.lowering.replacements.registry import installed

__all__ = ["installed"]
