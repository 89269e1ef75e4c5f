"""Operators mean on an IPU what they do in torch, and padlight's own are among those that PopTorch 3.4 handles."""

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

from padlight import PaddedDataModule, Target
from padlight.runtimes.ipu.screen import OperatorScreen
from padlight.tracing.fx_queries import name_of

from ipu_support import Plain, slow_on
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


def in_place(whole):
    first, second = whole.clone(), whole.clone()
    first //= 2
    second %= -3
    return torch.stack([first, second, whole.clone().div_(-2, rounding_mode="floor")])


# Of real numbers `x` and integers `n`, both of either sign and with four columns.
MEANINGS = {
    "//": lambda x, n: torch.stack([n // 2, n // -3, 7 // (2 * n + 1), torch.floor_divide(n, 4)]),
    "%": lambda x, n: torch.stack([n % 3, n % -3, 7 % (2 * n + 1), n.fmod(3), torch.remainder(n, other=-2)]),
    "beyond float32": lambda x, n: (n + 2**30) // 3 % 7,
    "modes": lambda x, n: torch.stack([v.div(-2, rounding_mode=m) for v in (x, n) for m in ("floor", "trunc")]),
    "floats": lambda x, n: torch.stack([x // 0.7, x % -0.7, x // 0, n // 0.5, n / 2, n.abs().sqrt()]),
    "in place": lambda x, n: in_place(n),
    "counts": lambda x, n: n[:1] * 0 + (len(n[n > 0]) - 101) // 2,
    "triangles": lambda x, n: torch.stack([x.triu(), torch.tril(x, diagonal=-1), (x * 2).triu_(1), (n > 0).tril()]),
    "whole parts": lambda x, n: torch.stack([(x * 1e12).trunc() / 1e12, x.frac(), x.round(decimals=1)]),
    "activations": lambda x, n: torch.stack([F.gelu(x) * 100, F.logsigmoid(x * 100) / 100]),
    "alpha": lambda x, n: torch.stack([torch.rsub(x, 1, alpha=2), 1 - x]),
    "spreads": lambda x, n: torch.var_mean(x, 1, keepdim=True)[1] + x.std(1, correction=2, keepdim=True),
    "ranges": lambda x, n: (
        x[:, :3] * torch.arange(0, 5, 2, device=x.device) + torch.arange(0, 1.5, 0.5, device=x.device)
    ),
    "orders": lambda x, n: n.argsort(dim=1, stable=True),
    "from the end": lambda x, n: x[:, [0, -1]] + x[..., n[0, :2] % 4 - 4] + x[None, :, n[0, :2] % 4 - 4][0],
    "negative dims": lambda x, n: torch.linalg.cross(x[:, :3], x[:, 1:]).index_fill(-1, n[0, :1] % 3, 2),
    "types": lambda x, n: n.sum(1, dtype=x.dtype) / 3,
}


@slow_on("emulator")
def test_operators_keep_the_meaning_that_they_have_in_torch(ipu):
    class Computing(Module):
        def predict_step(self, batch):
            given = {"padded": batch.x * 3, "fixed": self.net.hidden.weight[:, :4] * 9}
            return {
                f"{name}, {kind}": meaning(x, (x * 3).long()).to(x.dtype).clamp(-1e3, 1e3)
                for name, meaning in MEANINGS.items()
                for kind, x in given.items()
                if (name, kind) != ("counts", "fixed")
            }

    module, data = ipu.module(Plain(), kind=Computing), PaddedDataModule(pred_dataset=ipu.graphs(3), batch_size=3)
    ipu.close(ipu.trainer().predict(module, data), trainer().predict(module, data))


def test_a_draw_that_names_no_device_is_new_in_each_call(through_poptorch):
    class Drawing(Module):
        def predict_step(self, batch):
            draws = [torch.rand(8), torch.randn(8), torch.randint(99, (8,)), torch.normal(0.0, 1.0, (8,))]
            return [*draws, torch.randperm(8), torch.empty(8).uniform_(), torch.rand(())]

    ipu = through_poptorch
    data = PaddedDataModule(pred_dataset=ipu.graphs(4), batch_size=2)
    first, second, *_ = ipu.trainer().predict(ipu.module(kind=Drawing), data)
    assert not any(map(torch.equal, first, second))
