"""What installed libraries do in a step, on their own loaders, against stock Lightning."""

import functools
import time
import warnings
from typing import Dict, List, Optional

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn
from torch_geometric.loader import DataLoader
from torch_geometric.utils import negative_sampling

from padlight import TraceError
from padlight.lowering.replacements import negatives

from own_loader_support import Losses, Own, as_loader, assert_as_stock
from support import count_traces, graphs, trainer

pytestmark = pytest.mark.filterwarnings("error:[^~]*eagerly, which is slower")


def batches():
    return DataLoader(graphs(22), batch_size=6)


@torch.jit.script
def scripted_sum(rows: Tensor, owner: Tensor, count: int, dim: int = 0, scale: Optional[float] = None):
    shape = list(rows.shape)
    shape[dim] = count
    total = torch.zeros(shape, dtype=rows.dtype, device=rows.device).index_add(dim, owner, rows)
    if rows.dtype != torch.float64:
        raise ValueError("Only float64")
    return total if scale is None else total * scale


@torch.jit.script
def scripted_mix(fields: Dict[str, Tensor]):
    x, parts = fields["x"], torch.jit.annotate(List[Tensor], [])
    for power in range(1, x.size(-1), 2):
        parts.append(x[:, 1:].pow(power).sum(-1))
    first, second = torch.stack(parts, dim=-1).chunk(2, 1)
    with torch.no_grad():
        scale = x.abs().max()
    x = x.clone() / scale
    x[fields["owner"] > 1] = 0.0
    x[:, 0] += 1
    products = torch.einsum("ni,nj->ij", [x, x[..., :2]]).reshape(-1).to(torch.float32).to(x.dtype)
    return (first * second).mean() / len(x) + products[-1] * 0 + x.softmax(0).max(), int(fields["owner"].max()) + 1


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.factor, self.offsets = (
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.SiLU()),
            2.0,
            [1, 2],
        )

    def forward(self, x):
        return self.inner(x) * self.factor + self.offsets[0]


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, result = ctx.saved_tensors
        return gradient * (result + x.exp()) / 2


class Squared(torchmetrics.MeanSquaredError):
    def compute(self):
        return self.sum_squared_error / self.total


class WithParts(Own):
    def __init__(self, loss):
        super().__init__(loss)
        self.scripted = torch.jit.script(Scaling().double())
        self.traced = torch.jit.trace(nn.Sequential(nn.Linear(4, 2), nn.Tanh()).double(), torch.ones(3, 4).double())
        self.error, self.accuracy = Squared().set_dtype(torch.float64), torchmetrics.AUROC("multiclass", num_classes=4)
        self.fit = torchmetrics.R2Score().set_dtype(torch.float64)
        self.register_buffer("seen", torch.zeros(()))

    def on_train_epoch_end(self):
        self.scripted.factor, self.scripted.offsets = 3.0, [2, 1]


@functools.lru_cache(maxsize=None)
def halves(shape):
    return shape[0], 2, shape[1] // 2


def with_cache(module, batch):
    h = module.linear(batch.x)
    try:
        shape = halves(tuple(h.shape))
    except TypeError:
        shape = halves.__wrapped__(tuple(h.shape))
    return h.reshape(shape).prod(1).mean()


def with_scripts(module, batch):
    h = scripted_sum(module.linear(batch.x), batch.batch, batch.num_graphs, scale=0.5)
    mixed, count = scripted_mix({"x": module.linear(batch.x), "owner": batch.batch})
    return h.square().mean() + mixed / count


def with_metric(module, batch):
    h = module.linear(batch.x)
    module.accuracy(h, batch.node_class)
    loss = torch.stack([module.error(h[:, 0], batch.x[:, 1]), 2 * module.error(h[:, 1], batch.x[:, 0])]).sum()
    module.log("error", module.error, on_step=True, on_epoch=True, batch_size=1)
    return loss - module.fit(h[:, 2], batch.x[:, 3])


def with_forces(module, batch):
    x = batch.x.clone().requires_grad_()
    (forces,) = torch.autograd.grad(Exponential.apply(module.linear(x)).sum(), x, create_graph=True)
    return 0.01 * forces.square().mean()


def with_counter(module, batch):
    if module.seen < 3:
        module.seen += 1
    return module.linear(batch.x).square().mean() / module.seen


def with_branch(module, batch):
    h = module.norm(module.linear(batch.x))
    return h[0].sum() if h[0, 0] > 0 else h[-1].square().sum()


def with_distributions(module, batch):
    mean, spread = module.linear(batch.x).chunk(2, 1)
    normal, prior = torch.distributions.Normal(mean, spread.exp()), torch.distributions.Normal(0.0, 1.0)
    likelihood = F.gaussian_nll_loss(mean, batch.x[:, :2], spread.exp()) - normal.log_prob(batch.x[:, 2:]).mean()
    return 0.1 * (likelihood + torch.distributions.kl_divergence(normal, prior).mean())


def with_spectra(module, batch):
    h = module.linear(batch.x)
    waves = torch.fft.rfft(h) * torch.view_as_complex(h.view(-1, 2, 2))[:, :1].conj()
    turn = 1j if torch.__version__ >= "2.1" else 1  # Before, torch cannot trace a complex number's gradient.
    factor = (h.view(-1, 2, 2).tril() + 3 * torch.eye(2)).abs()
    normal = torch.distributions.MultivariateNormal(h[:, :2], factor @ factor.mT)
    return 0.1 * (torch.fft.irfft(waves).mean() + (turn * waves).imag.mean() - normal.log_prob(batch.x[:, :2]).mean())


IDIOMS = {
    "spectra and solvers": with_spectra,
    "scripted functions": with_scripts,
    "scripted modules": lambda module, batch: module.traced(module.scripted(batch.x)).square().mean(),
    "a metric as the loss": with_metric,
    "forces through a Function": with_forces,
    "a cache of shapes": with_cache,
    "a branch on a buffer": with_counter,
    "a branch on weights": with_branch,
    "distributions": with_distributions,
    "Python's sum": lambda module, batch: sum(module.linear(batch.x)).square().sum() / sum(batch.x[:, 0] > -9) ** 2,
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_trains_as_in_stock(idiom):
    kind = WithParts if "modules" in idiom or "metric" in idiom or "buffer" in idiom else Own
    assert_as_stock(IDIOMS[idiom], batches(), kind=kind, max_epochs=1 + ("modules" in idiom))


@pytest.mark.slow
@pytest.mark.rotated(shares=8)
@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_compiles(idiom):
    assert_as_stock(IDIOMS[idiom], batches(), kind=WithParts, runtime="compiled", max_epochs=1)


def test_a_check_that_only_warns_costs_no_further_trace(monkeypatch):
    def checking(module, batch):
        h = module.linear(batch.x)
        if h.isnan().any():
            warnings.warn("NaN", stacklevel=1)
        return h.square().mean()

    made = count_traces(monkeypatch)
    assert_as_stock(checking, as_loader([next(iter(batches()))] * 4))
    assert len(made) == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"force_undirected": True}, {"num_neg_samples": 10_000}, {"num_nodes": (12, 13), "num_neg_samples": 0.5}],
)
def test_negative_edges_are_distinct_no_edges_and_as_many_as_pygs(options):
    def loss(module, batch):
        batch.drawn = negative_sampling(batch.edge_index, **{"num_nodes": batch.num_nodes, **options})
        return module.linear(batch.x).mean() * batch.drawn.double().mean()

    if "num_nodes" in options and not hasattr(torch, "compiler"):
        pytest.skip("this PyG takes no share of the edges")
    losses, data = Losses(lambda batch: batch), [each for each in graphs(12, largest=6) if each.num_edges]
    trainer("static", callbacks=losses, max_epochs=1).fit(Own(loss), DataLoader(data, batch_size=2))
    for _, batch in losses.found:
        given = {"num_nodes": batch.num_nodes, **options}
        drawn, stock = batch.drawn.t().tolist(), negative_sampling(batch.edge_index, **given)
        free = negative_sampling(batch.edge_index, **{**given, "num_neg_samples": 10_000}).t().tolist()
        assert len(set(map(tuple, drawn))) == len(drawn) and all(pair in free for pair in drawn)
        assert len(drawn) == stock.size(1) if "num_nodes" not in options else len(drawn) == batch.num_edges // 2


def test_each_negative_edge_is_as_likely():
    edges = torch.tensor([[0, 0, 3], [1, 19, 2]])
    drawn = torch.cat([negatives.negative_sampling(edges, 20, 40) for _ in range(300)], 1)
    counts = torch.bincount(drawn[0] * 20 + drawn[1], minlength=400).double()
    counts = counts[counts > 0]
    assert len(counts) == 20 * 19 - 3 and 0.75 < counts.var() / counts.mean() < 1.1


def test_a_step_may_return_one_timestamp_but_measure_no_time():
    def stamped(module, batch):
        return {"loss": module.linear(batch.x).mean(), "time": time.time()}

    class Times(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            times.append(outputs["time"])

    times = [time.time()]
    trainer("static", callbacks=Times(), max_epochs=1).fit(Own(stamped), batches())
    assert len(times) == 5 and times == sorted(set(times))
    with pytest.raises(TraceError, match="clock twice"):
        trainer("static").fit(Own(lambda *args: {"start": time.time(), **stamped(*args)}), batches())


def test_a_branch_on_chance_is_refused():
    def skipping(module, batch):
        h = module.linear(batch.x)
        h[:, :2].mul_(torch.rand(2))
        return h.mean() if h.sum() > 0 else -h.mean()

    with pytest.raises(TraceError, match=r"(?s)depends on chance.*if h.sum\(\) > 0"):
        trainer("static").fit(Own(skipping), batches())


def test_a_distribution_rejects_what_it_rejects_in_stock():
    data = graphs(12)
    data[-1].x[0, 0] = float("nan")
    module = Own(lambda m, batch: -torch.distributions.Normal(m.linear(batch.x), 1.0).log_prob(batch.x).mean())
    with pytest.raises(ValueError, match=r"(?s)distribution.*Normal"):
        trainer("static").fit(module, DataLoader(data, batch_size=6))
    assert module.linear.weight.isfinite().all()


def test_a_refusal_inside_a_script_names_its_line():
    @torch.jit.script
    def spectrum(x: Tensor):
        return torch.fft.fft(x, dim=0).abs()

    with pytest.raises(TraceError, match=r"in TorchScript, File .*test_library_idioms.py\", line \d+"):
        trainer("static").fit(Own(lambda m, batch: spectrum(m.linear(batch.x)).mean()), batches())
