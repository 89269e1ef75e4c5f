"""Stand-ins for parts of torch and PyG, by the root cause that they mend. Importing a module registers its own."""

from padlight.masking.layers import (
    aggregation,
    attention,
    batch_norm,
    dense,
    means,
    norms,
    pooling,
    self_loops,
    splits,
)

__all__ = ["aggregation", "attention", "batch_norm", "dense", "means", "norms", "pooling", "self_loops", "splits"]
