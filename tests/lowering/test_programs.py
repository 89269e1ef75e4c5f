"""Random programs from the families of rules, compared with stock torch at several counts and with NaN as padding."""

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch_geometric import utils
from torch_geometric.nn import global_max_pool, global_mean_pool

from lowering_support import assert_lowers_exactly, poisoned


def assigned(h, key, value):
    h = h.clone()
    h[key] = value
    return h


def through_a_view(h):
    h = h * 1
    h.t()[1:3].mul_(2)
    return h


def densely(h, batch):
    dense, mask = utils.to_dense_batch(h, batch)
    return (dense + dense.mean(1, keepdim=True))[mask]


# Each takes rows of width 4, an index below 3 for each row, and weights. It returns rows of width 4, of any number.
FAMILIES = {
    "pointwise": [
        lambda h, i, w: (h * w[0] + w[1]).tanh(),
        lambda h, i, w: (h.square() + 1).log() / w[2].exp(),
        lambda h, i, w: torch.where(h > 0, h, w[3]),
        lambda h, i, w: h / h.norm(dim=1, keepdim=True),
    ],
    "reductions": [
        lambda h, i, w: h - h.mean(0),
        lambda h, i, w: h / (1 + h.var(0, unbiased=False)),
        lambda h, i, w: h.softmax(0) + h.logsumexp(0),
        lambda h, i, w: h + h.amax(0) * h.min(),
        lambda h, i, w: F.batch_norm(h, None, None, w[0], w[1], training=True),
        lambda h, i, w: h * F.cross_entropy(h, i) + F.mse_loss(h[:, 0], h[:, 1]),
    ],
    "contractions": [
        lambda h, i, w: F.linear(h, w, w[0]),
        lambda h, i, w: (h @ h.t()).softmax(1) @ h,
        lambda h, i, w: torch.einsum("ni,nj->ij", h, h.cos()),
        lambda h, i, w: F.scaled_dot_product_attention(h[None], h[None] @ w, h[None])[0],
    ],
    "gathers and scatters": [
        lambda h, i, w: h + w[i],
        lambda h, i, w: h + utils.scatter(h, i, 0, 3, "max")[i],
        lambda h, i, w: h.new_zeros(3, 4).index_add(0, i, h),
        lambda h, i, w: h * utils.softmax(h, i, num_nodes=3),
        lambda h, i, w: assigned(h, (torch.arange(len(h)), i), w[0, 0]),
    ],
    "selections": [
        lambda h, i, w: h[h[:, 0] > 0],
        lambda h, i, w: h[i != 1],
        lambda h, i, w: h[h[:, 1].argsort(descending=True)],
        lambda h, i, w: assigned(h, i == 0, h[i == 0].cumsum(0)),
        lambda h, i, w: h + i.unique(return_inverse=True)[1][:, None],
    ],
    "rearrangements": [
        lambda h, i, w: torch.cat([h, w, h.sin()]),
        lambda h, i, w: h[1:] - h[:-1],
        lambda h, i, w: h.flip(0) + h[-1] + h.roll(1, 0),
        lambda h, i, w: h.t().reshape(-1, 4),
        lambda h, i, w: h.repeat(2, 1)[::3],
        lambda h, i, w: through_a_view(h),
    ],
    "sizes as values": [
        lambda h, i, w: h / len(h) + h.numel(),
        lambda h, i, w: h * torch.arange(h.size(0))[:, None],
        lambda h, i, w: h[: h.size(0) // 2 + 1] * h.size(0) ** 0.5,
    ],
}
STARTS = [
    lambda h, b: h,
    lambda h, b: h[b.edge_index[0]] * b.edge_value[:, None],
    lambda h, b: h[utils.remove_self_loops(b.edge_index)[0][1]],
    lambda h, b: global_mean_pool(h, b.batch) + global_max_pool(h, b.batch) * b.y,
    lambda h, b: h[b.ptr[:-1]] / b.num_nodes,
    lambda h, b: densely(h, b.batch),
]
steps = st.sampled_from(list(FAMILIES.values())).flatmap(st.sampled_from)


@settings(max_examples=25)
@given(st.sampled_from(STARTS), st.lists(st.tuples(steps, st.booleans()), min_size=2, max_size=4))
def test_a_random_program_lowers_exactly(start, body):
    def program(h, batch, weights):
        h = start(h, batch)
        for step, is_poisoned in body:
            h = step(h, (h[:, 2].detach().abs() * 7).long() % 3, weights)
            h = poisoned(h) if is_poisoned else h  # Otherwise the next rule may know that the padding is zero.
        return h

    assume(assert_lowers_exactly(program)[1])
