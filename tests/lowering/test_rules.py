"""Each rule on hostile padding, against stock torch on real rows."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import utils
from torch_geometric.utils import segment, softmax

from padlight import TraceError, compat
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.recording import StepSpec

from lowering_support import SIZES, Program, assert_lowers_exactly, batch_of, graphs_of


def changed(x, change):
    x = x * 1
    change(x)
    return x


def repeated(column):
    edited = column.repeat(1, 4)
    edited[:, 2] = 0
    return column.repeat(1, 4), column.expand(-1, 4).contiguous(), edited


def seen_through_views(h, b, w):
    x = h * 1
    column, tail = x[:, 1], x[len(x) // 2 :]
    x += 1
    tail *= w[0]
    x.view(-1)[0] = 5
    return x, column * 1, tail * 1


def without_grad(h, b, w):
    x = h * 2
    with torch.no_grad():
        x.clamp_(min=0)
    x.detach()[:, 0] *= 3
    return x


def forces(h, b, w):
    pos = b.x.clone().requires_grad_()
    row, column = b.edge_index
    energy = (F.linear(pos[row] - pos[column] + 1, w).tanh().norm(dim=1) * pos.mean()).sum() + (pos @ w).softmax(0)[
        0
    ].sum()
    return torch.autograd.grad(energy, pos, create_graph=True)[0]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return -(gradient - gradient.mean(0)) * scale, (gradient * x).sum(0)


reverse = Reversed.apply


def hooked(h, b, w):
    x = h * 1
    x.register_hook(lambda gradient: gradient / gradient.abs().max())
    return x


def recurrent(kind, **options):
    layer = kind(4, 3, **options).double().requires_grad_(False)
    return lambda h, b, w: (lambda out, state: (out, state[0]))(*layer(utils.to_dense_batch(h, b.batch)[0]))


def dense(h, b):
    return utils.to_dense_batch(h, b.batch)[0]


def positive(h):
    return h.square() + 0.1


def by_one_flag(h, b, w):
    flag, result = b.x.sum() > 0, h.clone()
    result[flag] = h[flag].sin()
    result[~flag] = 2.0
    return result, h[~flag], h.sum()[flag]


CASES = {
    "one flag as an index": by_one_flag,
    "scalar operands": lambda h, b, w: (2 - h, 2 / positive(h), 2**h, h**2, h % 0.3, h * w[0, 0], -h),
    "integer division": lambda h, b, w: (b.node_class // (b.batch + 1), b.node_class % (b.batch + 2), ~(h > 0)),
    "clamp, lerp, addcmul": lambda h, b, w: (h.clamp(0, len(h)), h.lerp(w[0], 0.3), w[1].addcmul(h, h, value=2)),
    "activations": lambda h, b, w: (F.elu(h * 1, inplace=True), F.gelu(h), F.prelu(h, w[0]), F.glu(h), F.softplus(h)),
    "where and fills": lambda h, b, w: (h.where(h > 0, w[0]), h.masked_fill(h > 0, len(h)), torch.where(h > 0)[1]),
    "counts as values": lambda h, b, w: (h / math.sqrt(len(h)), h * float(b.num_graphs), h + np.log(b.num_nodes)),
    "rounded counts": lambda h, b, w: (h[: int(0.7 * len(h))], h[: math.ceil(len(h) / 3)], h[: max(len(h) - 2, 1)]),
    "counts as tensors": lambda h, b, w: (torch.tensor([len(h), 2]), torch.full((len(b),), h.size(0)), h * len(b)),
    "items": lambda h, b, w: h * h.sum().item() + int((h > 0).sum()) / float(positive(h).mean()),
    "sums": lambda h, b, w: (h.sum(), h.sum(0, keepdim=True), h.prod(0), (h > 0).all(0), (h > 1).any(), h.nansum()),
    "means": lambda h, b, w: (h.mean(), dense(h, b).mean((0, 1)), h.where(h > 0, math.nan).nanmean(), h.mean(1)),
    "spreads": lambda h, b, w: (h.std(), *torch.var_mean(h, 0, unbiased=False), h.var(1), torch.cov(h.t())),
    "extremes": lambda h, b, w: (*h.max(0), h.argmin(), h.t().argmax(), b.node_class.min(), *h.detach().aminmax(dim=0)),
    "medians": lambda h, b, w: (h.median(), h.median(0)[0], h.quantile(0.3, 0), h.kthvalue(1, 0)[0]),
    "norms": lambda h, b, w: (h.norm(), h.norm(1, 0), torch.linalg.norm(h, dim=0), F.normalize(h, dim=0)),
    "softmax": lambda h, b, w: (h.log_softmax(0), F.softmin(h, 0), dense(h, b).softmax(1), h.logsumexp(0)),
    "scans": lambda h, b, w: (h.cumsum(0), h.cumprod(0), h.cummax(0)[0], h.logcumsumexp(0), h.diff(dim=0)),
    "products": lambda h, b, w: (
        h.t() @ h,
        h @ h.t(),
        h[:, 0] @ h,
        torch.outer(h[:, 0], w[0]),
        torch.addmm(w[0], h, w),
    ),
    "batched products": lambda h, b, w: (dense(h, b).mT @ dense(h, b), torch.einsum("...i,ij", dense(h, b), w)),
    "tensordot, bilinear": lambda h, b, w: (torch.tensordot(h, h, ([0], [0])), F.bilinear(h, h, w.expand(2, 4, 4))),
    "distances": lambda h, b, w: (torch.cdist(h, w), F.cosine_similarity(h[:, None], h, -1), F.pdist(h), h.dist(w[0])),
    "matrices": lambda h, b, w: ((h @ h.t()).triu(1), (h @ h.t()).trace(), h[:, 0].diag(), torch.eye(len(h))),
    "small matrices": lambda h, b, w: (torch.linalg.inv(h.view(-1, 2, 2)), h[:, :3].cross(w[:1, :3], -1)),
    "convolution": lambda h, b, w: (
        F.conv1d(h.t()[None], w.view(2, 4, 2), padding=1, stride=2),
        F.max_pool1d(h[:, None], 2),
    ),
    "norm layers": lambda h, b, w: (
        F.layer_norm(h, [4], w[0]),
        F.group_norm(h, 2, w[1], w[2]),
        F.instance_norm(h.t()[None]),
    ),
    "batch norm of a dense batch": lambda h, b, w: F.batch_norm(
        dense(h, b).transpose(1, 2), None, None, w[0], training=True
    ),
    "entry losses": lambda h, b, w: (
        F.l1_loss(h, b.x),
        F.huber_loss(h, b.x, reduction="sum"),
        F.binary_cross_entropy(h.sigmoid(), b.x.sigmoid()),
        F.binary_cross_entropy_with_logits(h, b.x.sigmoid(), pos_weight=w[0].detach().exp()),
        F.kl_div(h.log_softmax(1), b.x.softmax(1), reduction="batchmean"),
    ),
    "class losses": lambda h, b, w: (
        F.cross_entropy(h, b.node_class, w[0].detach().exp(), label_smoothing=0.1),
        F.nll_loss(h, b.node_class, ignore_index=1),
        F.cross_entropy(h, b.x.softmax(1)),
    ),
    "row losses": lambda h, b, w: (
        F.triplet_margin_loss(h, b.x, h.cos()),
        F.cosine_embedding_loss(h, b.x, b.x[:, 0].sign()),
        F.margin_ranking_loss(h, b.x, h.detach().sign()),
        F.gaussian_nll_loss(h, b.x, positive(b.x)),
    ),
    "contrastive loss": lambda h, b, w: F.cross_entropy(h @ b.x.t(), torch.arange(len(h)), label_smoothing=0.1),
    "reshapes": lambda h, b, w: (
        b.edge_index.reshape(-1),
        h.view(2, -1),
        dense(h, b).flatten(1),
        h.unflatten(1, (2, 2)).movedim(0, 2),
    ),
    "repeats": lambda h, b, w: (
        h.repeat(2, 2),
        w.repeat(len(h), 1),
        w[0].expand(len(h), -1),
        h.repeat_interleave(2, 0),
        b.y.repeat_interleave(b.ptr.diff(), 0),
    ),
    "sums by a repeated index": lambda h, b, w: [
        base.scatter_reduce(0, index, h[b.edge_index[0]], "sum", include_self=has_base)
        for index in repeated(b.edge_index[1, :, None])
        for base, has_base in [(torch.zeros_like(h), False), (h, False), (h, True)]
    ],
    "slices": lambda h, b, w: (
        h[1::2],
        h[-2:],
        h[:-1, None, 1:3],
        h[0],
        h[-1, ...],
        h[len(b) :],
        h.narrow(0, 0, len(b)),
        w[: len(b)],
    ),
    "splits": lambda h, b, w: (
        *h.chunk(2, 1),
        *torch.cat([h, b.y * w[0]]).split([len(h), len(b)]),
        *h.tensor_split(2),
        *b.edge_index,
    ),
    "joins": lambda h, b, w: (
        torch.stack([h, b.x]),
        torch.vstack([b.y * w[0], w, h]),
        F.pad(h, (1, 0, 2, 1), value=3),
        h.roll(3),
    ),
    "gathers": lambda h, b, w: (
        h[b.edge_index],
        h[b.node_class * 0 - 1],
        h[:, [3, 0]],
        h.gather(1, b.node_class[:, None]),
        h[b.edge_index[0], b.node_class[b.edge_index[1]]],
        F.embedding(b.node_class, w),
        F.one_hot(b.batch),
    ),
    "scatters": lambda h, b, w: (
        w.index_add(0, b.node_class, h, alpha=2),
        h.scatter(1, b.node_class[:, None], 2.0),
        h.index_fill(0, b.edge_index[0], 1),
        b.batch.bincount(),
        b.node_class.clamp(0, 2).bincount(minlength=3),
        *(utils.scatter(h, b.node_class, 0, 4, how) for how in ("mean", "min", "sum")),
    ),
    "a source that is longer than its index": lambda h, b, w: w[0].scatter_add(
        0, b.node_class[: len(b)], F.linear(h, w).detach()[:, 0]
    ),
    "puts": lambda h, b, w: (
        h.index_put((b.edge_index[0],), h[b.edge_index[1]], accumulate=True),
        changed(h, lambda x: x.__setitem__(x > 0, 0)),
        changed(w, lambda x: x.__setitem__(b.node_class, 1)),
        changed(h, lambda x: x.__setitem__((b.node_class == 1, 2), w[0, 0])),
    ),
    "selections": lambda h, b, w: (
        h[h > 0],
        (h > 0).nonzero(),
        h.masked_select(b.x > 0),
        h.masked_scatter(b.x > 0, b.x),
        w[w > 0],
    ),
    "one mask, one count": lambda h, b, w: h[b.x[:, 0] == b.x[:, 0]] + b.x[b.x[:, 0] == b.x[:, 0]],
    "unique": lambda h, b, w: (
        *b.node_class.unique(return_inverse=True, return_counts=True),
        b.edge_index.unique(dim=1),
        b.node_class.unique_consecutive(),
        torch.isin(b.node_class, b.batch),
    ),
    "sorting": lambda h, b, w: (
        *h.sort(0),
        *b.node_class.sort(descending=True),
        *h.sort(dim=0, descending=True, stable=True),
        *h.topk(min(2, len(h)), 0),
        torch.bucketize(h, w[0].detach().sort()[0]),
        torch.searchsorted(b.ptr, b.edge_index[0], right=True),
    ),
    "factories": lambda h, b, w: (
        torch.linspace(0, 1, len(h), dtype=h.dtype),
        torch.arange(len(h) - 1, -1, -1),
        h.new_ones(len(b), 2),
        torch.zeros(b.batch.max() + 1),
        torch.triu_indices(len(b), len(b), 1),
    ),
    "writes through views": seen_through_views,
    "writes without grad": without_grad,
    "forces": forces,
    "a custom function": lambda h, b, w: Reversed.apply(h, w[0]),
    "a gradient hook": hooked,
    "a checkpoint": lambda h, b, w: checkpoint(lambda x: (x @ w).softmax(0), h, use_reentrant=False),
    "attention": lambda h, b, w: F.scaled_dot_product_attention(
        dense(h, b), dense(h, b) @ w, dense(h, b), is_causal=True
    ),
    "lstm": recurrent(nn.LSTM, batch_first=True, num_layers=2, bidirectional=True),
    "gru over graphs": recurrent(nn.GRU),
    "loops": lambda h, b, w: utils.add_remaining_self_loops(b.edge_index, b.edge_value * w[0, 0]),
    "coalesce": lambda h, b, w: (
        *utils.to_undirected(b.edge_index, b.edge_attr * w[0, 0], b.num_nodes),
        utils.sort_edge_index(b.edge_index),
    ),
    "subgraph": lambda h, b, w: utils.subgraph(
        b.node_class > 0, b.edge_index, b.edge_value * w[0, 0], relabel_nodes=True
    ),
    "dense adjacency": lambda h, b, w: (
        utils.to_dense_adj(b.edge_index, b.batch, b.edge_attr * w[0, 0], 3),
        *utils.dense_to_sparse(utils.to_dense_adj(b.edge_index, max_num_nodes=b.num_nodes)[0]),
    ),
    "groups by ptr": lambda h, b, w: (softmax(h, ptr=b.ptr), *(segment(h, b.ptr, how) for how in ("mean", "max"))),
    "first rows": lambda h, b, w: h[b.ptr[:-1] + 0] + h[b.ptr[1:] - 1],
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "lstm")) for name in CASES])
def test_a_rule_gives_what_stock_gives(name):
    assert assert_lowers_exactly(CASES[name])[1] >= 2


@pytest.mark.parametrize(
    "draw",
    [
        lambda h: torch.randint(2, high=3, size=h.shape),
        lambda h: torch.randint(low=2, high=3, size=h.shape),
        lambda h: torch.randint(high=1, size=h.shape),
        lambda h: torch.randint_like(h, 2, high=3),
    ],
)
def test_random_integers_keep_to_bounds_that_are_given_by_name(draw):
    assert assert_lowers_exactly(lambda h, b, w: h * draw(h))[1] >= 2


def test_a_custom_function_under_another_name_is_lowered_or_refused():
    refusal = pytest.raises(TraceError, match=r"Reversed\.apply by another name")
    with nullcontext() if compat.APPLIES_IN_PYTHON else refusal:
        assert_lowers_exactly(lambda h, b, w: reverse(h, w[0]))


def test_an_ordinary_step_is_traced_once_for_all_counts():
    def step(h, b, w):
        chosen = b.node_class != 1
        return utils.scatter(h[b.edge_index[0]], b.edge_index[1], 0, len(h)).mean(0), h[chosen].sum(0) / len(h)

    assert assert_lowers_exactly(step) == (1, len(SIZES))


def test_a_branch_on_a_count_or_on_the_batch_is_traced_again():
    assert assert_lowers_exactly(lambda h, b, w: h if len(h) > 5 else -h)[0] == 2
    assert assert_lowers_exactly(lambda h, b, w: h if (b.node_class == 2).sum() > 1 else -h)[0] == 2
    assert assert_lowers_exactly(lambda h, b, w: h.squeeze().mean(0))[0] == 2


def test_a_branch_that_the_counts_settle_needs_no_value_from_the_device():
    def step(h, b, w):
        rows = torch.cat([h[b.node_class > 0], h[b.edge_index[0]]])
        return rows if rows.numel() else h

    assert assert_lowers_exactly(step)[1] == len(SIZES)
    program, runtime = Program(step), ReplayRuntime(compile=False)
    runtime.run("step", StepSpec(program, program), batch_of(graphs_of(SIZES[0])), True)
    assert not runtime.stages["step"].traces.known[0].checks


def test_rows_of_equal_graphs_are_viewed_by_graph():
    sizes = [[(3, 2)] * count for count in (2, 4, 1)]
    assert assert_lowers_exactly(lambda h, b, w: h.view(b.num_graphs, -1) @ w.repeat(3, 1), sizes) == (1, 3)


def swallowing(h, b, w):
    try:
        return torch.fft.fft(h, dim=0).real
    except RuntimeError:
        return h


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h, b, w: torch.fft.fft(h, dim=0).real, "fft_fft has no rule"),
        (swallowing, "fft_fft has no rule"),
        (lambda h, b, w: h if torch.rand_like(h).sum() > 0 else -h, "depends on chance"),
        (lambda h, b, w: sum(h[n] for n in range(len(h))), "needs the value of <node>"),
        (lambda h, b, w: F.one_hot(b.node_class), "no known bound"),
        (lambda h, b, w: h if np.mean(h.detach().numpy()) > 0 else -h, "only after the step"),
        (lambda h, b, w: h.new_zeros([len(h)] * 12).sum() if isinstance(len(h), torch.SymInt) else h, "memory"),
    ],
)
def test_what_has_no_rule_is_refused_with_its_line(function, reason):
    with pytest.raises(TraceError, match=f"(?s){reason}.*test_rules.py"):
        assert_lowers_exactly(function)
