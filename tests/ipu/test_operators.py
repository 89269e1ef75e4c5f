"""Operators mean on an IPU what they do in torch, and padlight's own are among those that PopTorch 3.4 handles."""

import math
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from padlight import PaddedDataModule
from padlight.passes.writes import remove_writes
from padlight.runtimes.ipu.decompositions import DECOMPOSITIONS, KEEP_GRADIENTS
from padlight.runtimes.ipu.handlers import ALLOWED, HANDLED, use_handled_operators
from padlight.tracing.fx_queries import name_of

from ipu_support import Ipu, Plain, slow_on
from pass_support import Computing, assert_equals_eager, traced
from support import Module, trainer

IPU = Ipu("double")


@pytest.mark.skipif("POPTORCH_SOURCE" not in os.environ, reason="POPTORCH_SOURCE names no clone of PopTorch")
def test_each_listed_operator_has_a_handler_in_poptorchs_source():
    files = Path(os.environ["POPTORCH_SOURCE"], "poptorch/source/popart_canonicalization").glob("*.cpp")
    found = re.findall(r"registerHandler\(c10::aten::(\w+)", "".join(file.read_text() for file in files))
    assert HANDLED - {*found, *(name.rstrip("_") for name in found)} == set()


def slope(function):
    """The inner gradient of ``function``, as for forces."""
    return lambda x: torch.autograd.grad((function(x) * x.detach().cos()).sum(), x, create_graph=True)[0]


def with_gaps(x):
    return x + torch.tensor([math.nan, math.inf, -math.inf, 0], dtype=x.dtype)


INDEX, LABELS = torch.tensor([2, 0, 2]), torch.tensor([1, -100, 3])
WEIGHTS = torch.arange(1.0, 5.0, dtype=torch.float64)
# Of a matrix of three rows and four columns, which has zeros, ties and large entries.
DECOMPOSED = {
    "nan_to_num": lambda x: with_gaps(x).nan_to_num(1, 2, 3),
    "xlogy": lambda x: torch.xlogy(x, x.flip(0).abs() + 1) + torch.xlogy(x * 0, x.detach()) + torch.xlogy(2, x * x + 1),
    "lerp": lambda x: torch.lerp(x, x.flip(0), 0.3) + torch.lerp(x, x.flip(1), x.sigmoid()),
    "pairs": lambda x: sum(f(x, x.flip(1)) for f in (torch.fmax, torch.fmin, torch.logaddexp)) + x.hypot(x + 1),
    "activations": lambda x: F.celu(x, 2) + F.logsigmoid(x) + (x / 1000).exp2() + (x.tanh() / 4 + 0.5).logit(),
    "flags": lambda x: x * torch.logical_xor(x > 0, x > 1) + with_gaps(x).isinf() + x.detach().sinc(),
    "sums": lambda x: x.tanh().repeat(30, 1).cumsum(0)[::29] + (x > 0).cumsum(1)[:1],
    "diagonals": lambda x: x.diagonal() + x.diagonal(1, 0, 1) + x.diagonal(-1).sum() + x[:, :3].trace(),
    "searchsorted": lambda x: x * torch.searchsorted(WEIGHTS, x.detach(), side="right"),
    "index_add": lambda x: x.index_add(1, INDEX, x[:, :3], alpha=2) + x.index_copy(0, INDEX[:2], x[1:]),
    "index_put": lambda x: x.index_put((x > 0,), x[0, 1], True) + x.index_put((INDEX, INDEX - 3), x[:, 0], True),
    "scatters": lambda x: x.slice_scatter(x[:, :2], 1, 1, None, 2) + x.select_scatter(x[0], 0, -1),
    "bilinear": lambda x: F.bilinear(x[:, :2], x[:, 1:], x.view(2, 2, 3)),
    "distances": lambda x: torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist"),
    "pooling": lambda x: F.adaptive_avg_pool2d(x[None], (3, 2)),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.tanh()[None, None]] * 3, is_causal=True),
    "errors": lambda x: sum(f(x, x.flip(0)) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
    "margins": lambda x: F.soft_margin_loss(x.tanh(), x.detach().sign()),
    "classes": lambda x: F.cross_entropy(x, LABELS, WEIGHTS) + F.nll_loss(x, LABELS, reduction="none"),
    "logits": lambda x: F.binary_cross_entropy_with_logits(x, x.flip(0).sigmoid(), WEIGHTS, pos_weight=WEIGHTS),
    "probabilities": lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs(), WEIGHTS),
    "equal entries": lambda x: x[:, :1].expand(3, 4).std(1) + x.std(1),
    **{
        f"slope of {function.__name__}": slope(function)
        for function in (torch.tanh, torch.sigmoid, torch.abs, F.relu, F.leaky_relu, F.silu, F.gelu, F.softplus, F.elu)
    },
    "slope of hardtanh": slope(F.hardtanh),
    "slope of logsigmoid": slope(F.logsigmoid),
    "slope of glu": slope(lambda x: F.glu(x).sum()),
    "a quotient that is rounded": lambda x: x.div(0.3, rounding_mode="floor"),
    "slope of softmax": slope(lambda x: x.softmax(0) * x.log_softmax(1) + F.mse_loss(x, x.flip(0))),
    "slope of parts": slope(lambda x: x[INDEX].sin() * x.index_select(0, INDEX) * x[1] * x[:, 1:2]),
    "slope of embedding": slope(lambda x: F.embedding(INDEX, x).sin()),
    "slope of a norm": slope(lambda x: (x + 1).norm(dim=1, keepdim=True)),
    "slope of layer_norm": slope(lambda x: F.layer_norm(x, [4], x[0], x[1]).sin()),
    "slope of a frozen batch_norm": slope(lambda x: F.batch_norm(x, WEIGHTS, WEIGHTS, x[0], x[1]).sin()),
}


@pytest.mark.parametrize("function", DECOMPOSED.values(), ids=list(DECOMPOSED))
def test_a_decomposed_operator_keeps_its_values_and_gradients(function):
    model = Computing(function, [[0.0, 0.7, -1.3, 0.0], [800.0, 0.2, 0.2, -800.0], [0.0, -0.4, 2.5, 1.0]])
    trace = traced(model, remove_writes, use_handled_operators)
    assert_equals_eager(trace, model)
    names = {name_of(node.target) for node in trace.forward.graph.nodes if node.op == "call_function"}
    decomposed_in_part = {"cumsum", "native_batch_norm", "scatter"}
    assert names - {"getitem"} <= ALLOWED - {*DECOMPOSITIONS, *KEEP_GRADIENTS} | decomposed_in_part


def test_a_selection_has_no_cumsum(double):
    class Selecting(Module):
        def predict_step(self, batch):
            return batch.x[batch.x[:, 0] > 0]

    module, data = Selecting(nn.Identity(), dtype=torch.float32), PaddedDataModule(pred_dataset=IPU.graphs(20))
    IPU.close(IPU.trainer().predict(module, data), trainer().predict(module, data))
    names = {name_of(step[0]) for step in double.executors[0].tape.steps}
    assert "scatter" in names and "cumsum" not in names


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
    class Meaning(Module):
        def predict_step(self, batch):
            given = {"padded": batch.x * 3, "fixed": self.net.hidden.weight[:, :4] * 9}
            return {
                f"{name}, {kind}": meaning(x, (x * 3).long()).to(x.dtype).clamp(-1e3, 1e3)
                for name, meaning in MEANINGS.items()
                for kind, x in given.items()
                if (name, kind) != ("counts", "fixed")
            }

    module, data = ipu.module(Plain(), kind=Meaning), PaddedDataModule(pred_dataset=ipu.graphs(3), batch_size=3)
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
