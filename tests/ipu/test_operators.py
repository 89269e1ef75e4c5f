"""padlight's own rules and losses use only operators that PopTorch 3.4 has a handler for."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

from padlight import PaddedDataModule, Target
from padlight.runtimes.ipu.screen import OperatorScreen
from padlight.tracing.graphs import name_of

from support import Module, Net, graphs, trainer

# Checked against the `registerHandler` calls in PopTorch's popart_canonicalization, under the names it gives them.
HANDLED = """
    __and__ abs add addmm all amax any arange binary_cross_entropy_with_logits bitwise_and bitwise_not cat clamp clone
    copy cumsum detach div eq exp expand gather ge gt index index_put index_select isnan le leaky_relu log_softmax lt
    masked_fill max mean mm mse_loss mul ne neg new_ones new_zeros nll_loss_forward ones ones_like permute pow
    reciprocal repeat rsqrt rsub scatter scatter_add scatter_reduce select slice smooth_l1_loss squeeze sub sum t tanh
    unbind unsqueeze view where zeros
"""
# The dispatcher turns these into constants, copies and casts before any handler is needed.
BUILT_IN = "alias empty fill full lift_fresh lift_fresh_copy new_empty new_full scalar_tensor to_copy unsafe_view"
# Of types, and of the number of graphs. Neither involves a tensor on the device.
ON_THE_HOST = "promote_types local_scalar_dense"


class Attending(Net):
    def __init__(self):
        super().__init__()
        self.gat, self.weighted = GATConv(4, 4, edge_dim=3), GCNConv(4, 4)
        self.cumulative, self.labels = nn.BatchNorm1d(4, momentum=None), nn.Linear(4, 2)

    def forward(self, batch):
        h = self.gat(batch.x, batch.edge_index, batch.edge_attr)
        h = self.cumulative(self.weighted(h, batch.edge_index, batch.edge_value.abs()))
        return {**super().forward(batch), "tasks": self.labels(global_mean_pool(h, batch.batch))}


def test_our_step_uses_handled_operators_only(monkeypatch):
    seen, dispatch = set(), OperatorScreen.__torch_dispatch__

    def noting(self, func, *args, **kwargs):
        if func.namespace == "aten":
            seen.add(name_of(func) if name_of(func).endswith("__") else name_of(func).lstrip("_"))
        return dispatch(self, func, *args, **kwargs)

    monkeypatch.setattr(OperatorScreen, "__torch_dispatch__", noting)
    train = graphs(12)
    for part in train:
        part.tasks, part.train_mask = torch.tensor([[1, float("nan")]], dtype=torch.float64), torch.tensor([0] * 3)
    weights = torch.tensor([1.0, 2.0, 3.0])
    targets = {
        "mse": Target("y", "graph", nn.MSELoss()),
        "huber": Target("edge_value", "edge", nn.HuberLoss()),
        "tasks": Target("tasks", "graph", nn.BCEWithLogitsLoss()),
        "plain": Target("node_class", "node", F.cross_entropy, mask="train_mask"),
        "weighted": Target("node_class", "node", nn.CrossEntropyLoss(weights, label_smoothing=0.1)),
    }
    data = PaddedDataModule(train, batch_size=4, levels={"train_mask": "node_index"})
    trainer("emulator", max_steps=1, accumulate_grad_batches=2).fit(Module(Attending(), targets), data)
    assert {"where", "rsqrt", "smooth_l1_loss", "scatter_reduce"} < seen
    assert seen - {*HANDLED.split(), *BUILT_IN.split(), *ON_THE_HOST.split()} == set()
