"""The rewrites that save a GPU kernels change no result. They run here on a CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric.nn import GINConv, global_add_pool

from padlight import Budget, PaddedDataModule
from padlight.runtimes import replay
from padlight.runtimes.rewrites.kernels import save_kernels
from padlight.runtimes.rewrites.moments import take_moments_in_one_pass
from padlight.runtimes.rewrites.scatter_bases import fold_into_scatters
from padlight.runtimes.rewrites.thin_products import expand_thin_products
from padlight.runtimes.rewrites.weight_gradients import batch_weight_gradients
from padlight.tracing.fx_queries import name_of

from support import Module, Steps, assert_stock_agrees, graphs, trainer

ROWS = 301  # No number of blocks or parts divides it.


def rewritten(rewrite, step, *inputs):
    graph = make_fx(step, tracing_mode="fake")(*inputs)
    rewrite(graph)
    graph.recompile()
    return graph


def operators_after(rewrite, step, *inputs):
    """Of the rewritten graph, whose results must be those of ``step``."""
    graph = rewritten(rewrite, step, *inputs)
    found, expected = (run(*copy.deepcopy(inputs)) for run in (graph, step))
    torch.testing.assert_close(found, expected, check_stride=True, equal_nan=True)
    return [name_of(node.target) for node in graph.graph.nodes]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def zeroed(rows, real):
    return torch.where(real.view(-1, 1), rows, 0)


def moments(x, real):
    rows, count = zeroed(x, real), real.sum()
    centred = zeroed(rows - rows.detach().sum([0]) / count, real)
    return [centred.sum([0], keepdim=True), (centred * centred).sum([0]), centred]


@pytest.mark.parametrize("real", [slice(0), slice(1), slice(70), slice(ROWS), slice(130, None, 3)])
def test_moments_in_one_pass_leave_out_any_padding(real):
    flags = torch.zeros(ROWS, dtype=torch.bool)
    flags[real] = True
    x = torch.where(flags[:, None], randn(ROWS, 3) + torch.arange(ROWS)[:, None], torch.nan)
    assert "pow" in operators_after(take_moments_in_one_pass, moments, x, flags)


def test_a_variance_in_one_pass_keeps_its_digits_far_from_zero():
    x, real = torch.randn(ROWS, 8) + 1e5, torch.arange(ROWS) < 290
    x[0] += 50
    sums, squares, _ = rewritten(take_moments_in_one_pass, moments, x, real)(x, real)
    expected = x[real].double().var(0, unbiased=False).float()
    torch.testing.assert_close(squares / 290 - (sums[0] / 290) ** 2, expected)


def by_scatter(source, index):
    return source.new_zeros(6, 3).scatter_add(0, index.view(-1, 1).expand(-1, 3), source)


def by_index(source, index):
    return source.new_zeros(6, 3).index_add(0, index, source)


def overwritten(source, index, x, real):
    total = by_index(source, index)
    source.zero_()
    return total + x


@pytest.mark.parametrize(
    ("step", "additions"),
    [
        (lambda source, index, x, real: zeroed(by_scatter(source, index) + x, real).mm(x[:3]), 0),
        (lambda source, index, x, real: zeroed(x + by_index(source, index), real).mm(x[:3]), 0),
        (lambda source, index, x, real: by_scatter(source, index) + by_index(source, index) + x[0], 1),
        (lambda source, index, x, real: by_scatter(source, index) + x[0].float(), 0),
        (lambda source, index, x, real: by_scatter(source, index) + x.repeat(2, 1, 1), 1),
        (lambda source, index, x, real: by_scatter(source, index).add(x, alpha=2), 1),
        (lambda source, index, x, real: x.index_add(0, index, source) + x, 1),
        (lambda source, index, x, real: by_index(source.bfloat16(), index) + x.bfloat16(), 1),
        (overwritten, 1),
    ],
)
def test_a_sum_by_index_starts_from_its_addend(step, additions):
    source, index, x, real = randn(12, 3), torch.arange(12) % 6, randn(6, 3), torch.arange(6) < 4
    source[index == 4], x[5] = torch.nan, torch.inf
    assert operators_after(fold_into_scatters, step, source, index, x, real).count("add") == additions


def test_the_mask_before_a_weights_gradient_joins_the_sum_by_index():
    def step(source, index, x, real):
        return zeroed(by_scatter(source, index) + x, real).t().mm(x)

    source, index, x, real = randn(12, 3), torch.arange(12) % 6, randn(6, 3), torch.arange(6) < 4
    source[index == 4] = torch.nan
    names = operators_after(fold_into_scatters, step, source, index, x, real)
    assert "where" not in names[names.index("scatter_add") :]


def gradients(*operands):
    pairs = list(zip(operands[::2], operands[1::2]))
    return [left.t().mm(right).t() for left, right in pairs] + [left.sum([0]) for left, _ in pairs[1:]]


@pytest.mark.parametrize(
    ("layers", "inputs", "batched", "single"),
    [(2, 20, 0, 2), (3, 20, 2, 0), (9, 20, 2, 0), (2, 3, 0, 2)],
)
def test_gradients_of_weights_share_products_but_no_memory(layers, inputs, batched, single):
    operands = [randn(ROWS, width) for width in (5, inputs) * layers]
    operands[2][0, 0] = torch.inf  # It must stay in its own layer's results.
    names = operators_after(batch_weight_gradients, gradients, *operands)
    assert (names.count("bmm"), names.count("mm")) == (batched, single) and ("sum" not in names) == (inputs == 3)
    results = rewritten(batch_weight_gradients, gradients, *operands)(*operands)
    assert len({each.untyped_storage().data_ptr() for each in results}) == len(results)


def test_thin_layers_and_batches_of_several_shapes_each_get_their_own_gradients():
    shapes = [(ROWS, 5, 20), (ROWS, 4, 3), (40, 20, 5), (900, 2, 17)] * 3
    operands = [randn(rows, width) for rows, *widths in shapes for width in widths]
    names = operators_after(batch_weight_gradients, gradients, *operands)
    assert (names.count("bmm"), names.count("mm"), names.count("_foreach_mul")) == (6, 3, 2)


def test_a_product_is_not_put_off_if_it_is_needed_or_its_operand_changes():
    def step(left, right):
        first, second = left.t().mm(right), left.t().mm(right * 2)
        changing = right * 3
        third = left.t().mm(changing)
        return [first, second, third, left.t().mm(changing.zero_()), left.t().mm(right * 4).tanh()]

    assert "bmm" not in operators_after(batch_weight_gradients, step, randn(ROWS, 5), randn(ROWS, 20))


@pytest.mark.parametrize(("inner", "columns", "products"), [(1, 20, 0), (9, 20, 0), (20, 1, 0), (20, 20, 2), (0, 3, 2)])
def test_thin_products_become_loops(inner, columns, products):
    def step(x, weight, bias):
        return [torch.addmm(bias, x, weight.t()), x.t().contiguous().t().mm(weight.t())]

    names = operators_after(expand_thin_products, step, randn(7, inner), randn(columns, inner), randn(columns))
    assert names.count("mm") + names.count("addmm") == products


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 20), nn.Linear(20, 1)
        self.convs = nn.ModuleList(GINConv(nn.Sequential(nn.Linear(20, 20), nn.BatchNorm1d(20))) for _ in range(3))

    def forward(self, batch):
        h = self.first(batch.x)
        for conv in self.convs:
            h = conv(h, batch.edge_index).tanh()
        return {"y": self.head(global_add_pool(h, batch.batch))}


def test_a_traced_step_offers_each_rewrite_its_pattern_and_trains_as_stock(monkeypatch):
    def compile_graph(graph, *how):
        faster = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        save_kernels(faster)
        faster.recompile()
        names.extend(name_of(node.target) for node in faster.graph.nodes)
        first = next(node for node in faster.graph.nodes if name_of(node.target) == "scatter_add")
        assert name_of(first.args[0].target) == "where"
        return faster.forward

    monkeypatch.setattr(replay, "compile_graph", compile_graph)
    monkeypatch.setattr(replay.ReplayRuntime, "compile", property(lambda self: True, lambda *_: None), raising=False)
    monkeypatch.setattr(replay, "repays", lambda *_: True)
    data, module, steps, names = graphs(30), Module(Net()), Steps(), []
    stock = copy.deepcopy(module.net)
    trainer("static", callbacks=steps).fit(module, PaddedDataModule(data, budget=Budget(150, 400, 20)))
    assert_stock_agrees(steps.steps, stock, data)
    assert (names.count("bmm"), names.count("addmm"), names.count("remainder") >= 9) == (2, 3, True)
