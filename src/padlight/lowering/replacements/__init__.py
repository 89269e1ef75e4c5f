"""Stand-ins, while a step is lowered, for the few parts of torch and PyG whose Python fixes a size or leaves torch."""

from padlight.lowering.replacements import aggregations, batch_norm, dense, relations, torch_calls  # noqa: F401
from padlight.lowering.replacements.registry import installed

__all__ = ["installed"]
