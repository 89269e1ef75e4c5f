"""The rewrites before compiling change no result."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from padlight import compat
from padlight.runtimes.compile import rewrite_for_speed
from padlight.runtimes.rewrites import activations, loops, products, segments, spare_slots
from padlight.runtimes.rewrites.indexing import rewrite_indexing
from padlight.runtimes.rewrites.spare_masks import drop_spare_masks


def scatter(source, index):
    spread = index.view(-1, *[1] * (source.dim() - 1)).expand_as(source)
    return source.new_zeros(6, *source.shape[1:]).scatter_add(0, spread, source)


def layers(x, edge_index):
    for _ in range(2):
        row, col = edge_index.clamp(min=0)
        x = scatter(x[row], col) + x.index_add(0, row, x[col])
    return [x, scatter(x[row][:, 0], col)]


def with_an_index_that_changes(x, edge_index):
    index = edge_index[0].clone()
    first = scatter(x[edge_index[1]], index)
    return [first, scatter(x[edge_index[1]], index.add_(1).remainder_(6))]


def by_entry(x, edge_index):
    index = edge_index.t()[:6, :, None].expand(6, 2, 2)
    return [x.scatter_add(0, index, x), x.scatter_add(0, index, 2 * x)]


def masked(x, edge_index):
    real = edge_index[0] > 0
    rows = (x[edge_index[0]] / edge_index[0].view(-1, 1, 1)).view(-1, 4)  # Infinite where they are masked.
    return [scatter(torch.where(real.view(-1, 1), rows * n, n // 3).view(-1, 2, 2), edge_index[1]) for n in (1, 2, 3)]


def extremes(x, edge_index):
    index = edge_index[1].view(-1, 1, 1).expand(-1, 2, 2)
    return [x.scatter_reduce(0, index, x[edge_index[0]], kind, include_self=False) for kind in ("amax", "amin")]


def messages(x, edge_index):
    row, col = edge_index
    rows, spread = x.index_select(0, row), row.view(-1, 1, 1).expand(-1, 2, 2)
    weights = rows.sum(2, keepdim=True)
    return [scatter(each, col) for each in (rows, weights * rows, x.gather(0, spread) * weights, rows * rows, rows * 2)]


def masked_messages(x, edge_index):
    """As in the gradient of attention. Each sum masks and checks the index anew, and the last has another mask."""
    row, col = edge_index
    real, other = (row > 0).view(-1, 1, 1), (row > 1).view(-1, 1, 1)
    weights = x.index_select(0, col).sum(2, keepdim=True) / row.view(-1, 1, 1)  # Infinite where they are masked.
    indices = col, torch.where(real, col.view(-1, 1, 1), 0).clamp(0, 5), col.clamp(0, 5)
    terms = [weights * torch.where(mask, x.index_select(0, row), 0) for mask in (real, real, other)]
    return [scatter(torch.where(real, each, 0), index) for each, index in zip(terms, indices)]


def by_indices_that_only_seem_equal(x, edge_index):
    row, col = edge_index
    indices = col, col.clamp(0, 2), torch.where(row > 1, col, 0)
    return [scatter(torch.where((row > 0).view(-1, 1, 1), x[row] * n, 0), index) for n in (1, 2) for index in indices]


@pytest.mark.parametrize(("step", "passes"), [(messages, 3), (masked_messages, 2)])
def test_gathered_and_weighted_rows_are_summed_in_one_pass(step, passes):
    graph = make_fx(step, tracing_mode="fake")(*inputs())
    rewrite_indexing(graph)
    assert sum(getattr(node.target, "__name__", "") == "_add_messages" for node in graph.graph.nodes) == passes


@pytest.mark.parametrize("table", [torch.ones(6, 4), torch.ones(4, 6).t()], ids=["fast kernel", "slow kernel"])
def test_masked_entries_reach_no_row_in_either_of_the_kernels(table):
    order, offsets = segments._segments(torch.tensor([1, 0, 1, 1, 0, 1]), 2, torch.arange(6) < 3)
    assert segments._sum_bags(order, table, offsets).tolist() == [[1] * 4, [2] * 4]


def inputs():
    return torch.randn(6, 2, 2), torch.randint(5, (2, 20))


@pytest.mark.parametrize(
    ("step", "sorts"),
    [
        (layers, 2),
        (with_an_index_that_changes, 0),
        (by_entry, 0),
        (masked, 1),
        (extremes, 0),
        (messages, 1),
        (masked_messages, 1),
        (by_indices_that_only_seem_equal, 3),
    ],
)
def test_sums_by_one_index_share_one_sort(step, sorts):
    graph = make_fx(step, tracing_mode="fake")(*inputs())
    rewrite_indexing(graph)
    given = inputs()
    torch.testing.assert_close(graph(*given), step(*given))
    assert sum(getattr(node.target, "__name__", "") == "_segments" for node in graph.graph.nodes) == sorts


@pytest.mark.parametrize("row", [-1, 6])
def test_a_row_out_of_range_is_still_an_error(row):
    graph = make_fx(lambda x, i: [scatter(x, i), scatter(-x, i)])(torch.randn(2, 3), torch.tensor([0, 1]))
    rewrite_indexing(graph)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        graph(torch.randn(2, 3), torch.tensor([0, row]))


@pytest.mark.parametrize(("between", "masks"), [(torch.tanh, 1), (lambda x: x + x.sum(0), 2)])
def test_a_mask_is_dropped_only_if_no_padding_row_gets_past_the_next(between, masks):
    def step(x, real):
        return [torch.where(real.view(-1, 1), between(torch.where(real.view(-1, 1), x, 0)), 0).sum(0)]

    given = torch.tensor([[1.0, 2.0], [3.0, 4.0], [torch.nan, torch.inf]]), torch.tensor([True, True, False])
    graph = make_fx(step)(*given)
    drop_spare_masks(graph)
    graph.recompile()
    assert graph.code.count("aten.where") == masks
    torch.testing.assert_close(graph(*given), step(*given))


def with_forces(activation):
    def step(x):
        y = activation(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return [y, slope, *torch.autograd.grad((y + slope).sum(), x)]

    return step


@pytest.mark.parametrize(
    ("activation", "is_shared"),
    [
        (F.softplus, True),
        (lambda x: F.softplus(x, 0.5, 30), True),
        (F.silu, True),
        (lambda x: F.softplus(x, threshold=2), False),
        (lambda x: F.softplus(x, -1), False),
    ],
)
def test_an_activation_and_its_derivatives_share_one_exponential_and_keep_their_digits(activation, is_shared):
    x = torch.cat([torch.linspace(-80, 80, 8001), torch.tensor([1e-30, -1e-30, 1e30, -1e30, torch.nan])])
    step = with_forces(activation)
    graph = make_fx(step, tracing_mode="fake")(x.requires_grad_())
    activations.share_sigmoids(graph)
    graph.recompile()
    assert graph.code.count("_exponentials(") == is_shared and not (is_shared and "aten.sigmoid.default" in graph.code)
    with torch.no_grad():
        found = graph(x)
    exact = step(x.double())
    torch.testing.assert_close(found[0].double(), exact[0], rtol=5e-7, atol=0, equal_nan=True)
    for own, wanted in zip(found[1:], exact[1:]):
        torch.testing.assert_close(own.double(), wanted, rtol=2e-6, atol=2e-6, equal_nan=True)


def test_a_sigmoid_of_a_product_that_changes_is_not_shared():
    def step(x):
        z = x * 2
        z[:9] = -30
        return [F.softplus(x, 2), z.sigmoid()]

    given = torch.randn(5000)
    graph = make_fx(step, tracing_mode="fake")(given)
    activations.share_sigmoids(graph)
    graph.recompile()
    torch.testing.assert_close(graph(given), step(given))


def test_an_activation_of_a_tensor_that_changes_is_left_alone():
    def step(x):
        y = x.clone()
        part, first, second = y[:9], F.softplus(y), F.softplus(y.add_(1))
        part.mul_(2)
        return [first, second, F.softplus(y)]

    given = torch.randn(5000)
    graph = make_fx(step, tracing_mode="fake")(given)
    activations.share_sigmoids(graph)
    graph.recompile()
    torch.testing.assert_close(graph(given), step(given))


def dense_layers(x, first, second, bias):
    """Forward and backward, with a few inputs, a norm over rows that no block divides, and a square layer."""
    hidden = torch.addmm(bias, x, first.t())
    normed = hidden * (hidden.square().sum(0, keepdim=True) / len(x)).rsqrt()
    output = torch.addmm(bias, normed, second.t())
    inner = output.mm(second)
    return [output, output.t().mm(normed), inner.t().mm(x), inner.view(-1, 4, 32).sum(0)]


def dense_inputs(dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) / 8 for shape in [(1610, 3), (128, 3), (128, 128), (128,)]]


needs_cut = pytest.mark.skipif(torch.__version__ < "2.11", reason="only a compiled step is cut, which needs torch 2.11")


@needs_cut
def test_a_factor_for_each_row_is_stored_although_its_tail_is_cut(monkeypatch):
    def step(x, lengths, real):
        mask, factor = real[:, None], lengths.cos()
        return [torch.where(mask, x * factor[:, None], 0).sum(0), factor.mean()]

    monkeypatch.setattr(spare_slots, "LEAST_ENTRIES", 1)
    given = torch.randn(512, 16), torch.randn(512), torch.arange(512) < 100
    graph = make_fx(step, tracing_mode="fake")(*given)
    assert spare_slots.skip_spare_slots(graph, [512])
    loops.store_broadcast_operands(graph)
    graph.recompile()
    (cosine,) = (node for node in graph.graph.nodes if node.target is torch.ops.aten.cos.default)
    assert torch.ops.aten.as_strided.default in [user.target for user in cosine.users]
    torch.testing.assert_close(graph(*given), step(*given))


@needs_cut
@pytest.mark.parametrize("options", [([0],), ([0], True), ([0, -1],), ([1, 0, 2], True)])
def test_a_sum_over_rows_that_are_cut_is_made_in_blocks(monkeypatch, options):
    def step(x, real):
        return [torch.where(real[:, None, None], x.exp(), 0).sum(*options)]

    monkeypatch.setattr(spare_slots, "LEAST_ENTRIES", 1)
    given = torch.randn(512, 3, 4), torch.arange(512) < 100
    graph = make_fx(step, tracing_mode="fake")(*given)
    assert spare_slots.skip_spare_slots(graph, [512]) and "_sum_in_blocks(" in graph.code
    torch.testing.assert_close(graph(*given), step(*given), check_stride=True)


def rewritten(graph, on_cpu):
    rewrite_for_speed(graph, on_cpu)
    return graph


def ways_of(graph):
    made = [node.args[:2] for node in graph.graph.nodes if node.target is products._product]
    return ["split" if way == "plain" and parts > 1 else way for way, parts in made]


needs_onednn = pytest.mark.skipif(
    torch.__version__ < "2.11" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN and custom operators"
)


@pytest.mark.parametrize(
    ("onednn", "threads", "ways"),
    [
        (None, 1, ["plain", "plain", "transposed"]),
        (None, 2, ["plain", "plain", "split", "transposed"]),
        (None, 3, ["plain", "plain", "split", "transposed"]),
        pytest.param("avx512_f", 1, ["plain", *["onednn"] * 3, "transposed"], marks=needs_onednn),
        pytest.param("avx512_f", 65, ["plain", *["onednn"] * 2, "filter_gradient", "transposed"], marks=needs_onednn),
        pytest.param("avx2", 65, ["plain", "convolution", "convolution", "transposed"], marks=needs_onednn),
    ],
)
def test_products_keep_their_values_and_layout(monkeypatch, onednn, threads, ways):
    monkeypatch.setattr(products, "prefers_onednn", lambda: bool(onednn))
    monkeypatch.setattr(products, "_ONEDNN_WORK", 1 << 20)
    monkeypatch.setattr(products, "_CACHED_ENTRIES", 1 << 17)
    monkeypatch.setattr(compat, "processor", lambda: {onednn: True})
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    graph, given = rewritten(make_fx(dense_layers, tracing_mode="fake")(*dense_inputs()), on_cpu=True), dense_inputs()
    assert ways_of(graph) == ways and "as_strided" in graph.code
    torch.testing.assert_close(graph(*given), dense_layers(*given), rtol=1e-4, atol=1e-3, check_stride=True)


def test_products_in_half_precision_and_graphs_of_a_gpu_keep_their_form():
    for dtype, on_cpu in [(torch.bfloat16, True), (torch.float32, False)]:
        assert not ways_of(rewritten(make_fx(dense_layers, tracing_mode="fake")(*dense_inputs(dtype)), on_cpu))


@needs_onednn
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize(("name", "expected"), [("AMD EPYC", True), ("Intel", False)])
def test_onednn_is_chosen_by_the_kind_of_processor(monkeypatch, name, expected):
    monkeypatch.setattr(compat, "processor", lambda: {"cpu_name": name})
    assert products.prefers_onednn() == expected
