"""Stand-ins for parts of torch and PyG, by the root cause that they mend. Importing a module registers its own."""

from padlight.masking.layers import (  # noqa: F401
    aggregation,
    attention,
    batch_norm,
    dense,
    means,
    norms,
    one_graph,
    pooling,
    seeds,
    self_loops,
    splits,
)
