"""Rules for two operators of your own, so that a model that calls them can be traced.

    python examples/custom_rule.py

Without the two ``register`` lines, ``strategy="static"`` refuses the model. The molecules are from ChEMBL, and ship
with RDKit, the ``demo`` extra.
"""

from typing import Callable, Sequence

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import padlight
from padlight.datasets import ChEMBLActivity


# 1. An operator that treats each row by itself. This one computes in NumPy, and could as well call a C++ kernel.
@torch.library.custom_op("example::softsign", mutates_args=())
def softsign(x: Tensor) -> Tensor:
    values = x.detach().cpu().numpy()
    return torch.from_numpy(values / (1 + np.abs(values))).to(x.device)


softsign.register_fake(lambda x: torch.empty_like(x))
softsign.register_autograd(
    lambda ctx, grad: grad / (1 + ctx.saved_tensors[0].abs()) ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

padlight.register_rowwise(softsign)


# 2. An operator that mixes rows: it subtracts the mean over all nodes. Padding rows would change that mean.
class Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        values = x.detach().cpu().numpy()
        return torch.from_numpy(values - values.mean(0)).to(x.device)

    @staticmethod
    def backward(ctx, grad: Tensor) -> Tensor:
        return grad - grad.mean(0)


def center_rule(mask_of: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``x`` is ``[node slots, channels]`` with zeros as padding, and ``mask_of(x)`` is True for its real rows."""
    return x - x.sum(0) / mask_of(x).sum()


padlight.register_rule(Center, center_rule)


class Network(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.gcn = GCN(in_channels, 32, 2)
        self.head = nn.Linear(32, 1)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.head(softsign(Center.apply(self.gcn(x, edge_index))))


def main(graphs: Sequence[Data], epochs: int = 10, compile: bool = True) -> padlight.Report:
    model = Network(graphs[0].num_features)
    report = padlight.check(model, graphs)  # Compares values and gradients with those of the eager model.
    print(report)
    task = padlight.GraphTask(model, padlight.Target("y", "graph", nn.MSELoss()), pool="mean")
    strategy = padlight.StaticStrategy(compile=compile)
    trainer = L.Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=epochs, logger=False, enable_checkpointing=False
    )
    trainer.fit(task, padlight.PaddedDataModule(dataset=graphs))
    return report


if __name__ == "__main__":
    L.seed_everything(0)
    main(ChEMBLActivity())
