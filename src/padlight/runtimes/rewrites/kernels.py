"""The rewrites for a GPU, where a kernel on a small batch takes little longer than its start."""

from torch.fx import GraphModule

from padlight.runtimes.rewrites.moments import take_moments_in_one_pass
from padlight.runtimes.rewrites.scatter_bases import fold_into_scatters
from padlight.runtimes.rewrites.thin_products import expand_thin_products
from padlight.runtimes.rewrites.weight_gradients import batch_weight_gradients

REWRITES = (take_moments_in_one_pass, fold_into_scatters, batch_weight_gradients, expand_thin_products)


def save_kernels(module: GraphModule) -> None:
    for rewrite in REWRITES:
        rewrite(module)
