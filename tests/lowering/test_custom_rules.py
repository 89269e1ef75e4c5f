"""Rules that users register, on hostile padding and against the operators themselves on real rows."""

import numpy as np
import pytest
import torch
from torch import nn

import padlight
from padlight import InexactError, TraceError, register_rowwise, register_rule
from padlight.lowering.custom_rules import CUSTOM_RULES

from lowering_support import SIZES, assert_lowers_exactly
from support import graphs

LIBRARY = torch.library.Library("padlight_tests", "DEF")
LIBRARY.define("softmax(Tensor x) -> Tensor")  # It shares its name with an operator of torch's.
LIBRARY.impl("softmax", lambda x: torch.from_numpy(np.cumsum(x.numpy(), 1)), "CPU")
LIBRARY.impl("softmax", torch.empty_like, "Meta")
LIBRARY.define("fill(Tensor(a!) x) -> ()")
SOME = [SIZES[0], SIZES[1], SIZES[2]]  # The last has no edges.


@pytest.fixture(autouse=True)
def _forgetting_rules():
    before = dict(CUSTOM_RULES)
    yield
    CUSTOM_RULES.clear()
    CUSTOM_RULES.update(before)


class Center(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - torch.from_numpy(x.detach().numpy().mean(0))

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


def centered(mask_of, x):
    return x - x.sum(0) / mask_of(x).sum()


def test_a_rowwise_library_operator_runs_outside_torch_in_each_replay():
    op = register_rowwise(torch.ops.padlight_tests.softmax)
    assert assert_lowers_exactly(lambda h, b, w: h * op(b.x) + op.default(b.x), SOME) == (1, 3)


def test_padding_gives_no_gradient_to_the_weights_of_a_rowwise_function_that_fails_on_zeros():
    unit = register_rowwise(lambda x, *, axis: (x / x.square().sum(1, keepdim=True).sqrt() @ axis, x.exp()))
    assert assert_lowers_exactly(lambda h, b, w: unit(h[b.edge_index[0]], axis=w), SOME) == (1, 3)


def test_a_masked_rule_stands_in_for_an_autograd_function():
    register_rule(Center.apply, centered)
    assert assert_lowers_exactly(lambda h, b, w: Center.apply(h), SOME) == (1, 3)


def test_results_may_have_the_rows_of_a_count_or_none():
    def pool(x, index, size):
        return x.new_zeros(size, 4).index_add(0, index, x.exp())

    def pool_rule(mask_of, x, index, size):
        return x.new_zeros(size, 4).index_add(0, index, torch.where(mask_of(x)[:, None], x.exp(), 0))

    pool = register_rule(pool, pool_rule, rows_like=2)
    mean = register_rule(lambda x: x.mean(1), lambda mask_of, x: x.sum(1) / mask_of(x, 1).sum(), rows_like=None)
    assert assert_lowers_exactly(lambda h, b, w: (pool(h, b.batch, b.num_graphs), mean(h.t())), SOME) == (1, 3)


def test_python_state_that_only_a_rule_reads_is_followed():
    scale = [1.0]
    op = register_rule(lambda x: x * 1.0, lambda mask_of, x: x * scale[0])
    layer = nn.Linear(4, 4).double()
    batch = padlight.pad(graphs(2), padlight.Budget(40, 90, 4))
    traced = padlight.backward_graph(lambda b: op(b.x), batch)
    scale[0] = 2.0
    with pytest.raises(TraceError, match=r"scale\[0\] changed"):
        traced.forward(batch)
    assert padlight.check(layer, graphs(2), lambda model, b: op(model(b.x))).verdict == "wrong"


@pytest.mark.parametrize(
    ("op", "rule", "reason"),
    [
        (lambda x: x - x.mean(0), None, "Tracing changes.*registered for <lambda>"),
        (Center, lambda mask_of, x: x - x.mean(0), "Tracing changes.*registered for Center"),
        (Center, lambda mask_of, x: x - x.detach().sum(0) / mask_of(x).sum(), "Tracing changes the gradient"),
        (lambda x: x + torch.from_numpy(np.float64("no kernel")), lambda mask_of, x: x, "cannot be compared"),
    ],
)
def test_a_wrong_or_unverifiable_rule_stops_the_run(op, rule, reason, monkeypatch):
    monkeypatch.setattr("padlight.tracing.comparison.check_mode", lambda model: "error")
    monkeypatch.setattr("lowering_support.stock_result", lambda program, data: ())
    op = register_rowwise(op) if rule is None else register_rule(op, rule)
    with pytest.raises(InexactError, match=f"(?s){reason}"):
        assert_lowers_exactly(lambda h, b, w: getattr(op, "apply", op)(h), SOME)


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (lambda x: torch.from_numpy(np.exp(x.detach().numpy())), "torch.library operator"),
        (lambda x: x.mul_(2), "in place"),
        (lambda x: x.sum(0), "rows are expected"),
        (lambda x: x[x[:, 0] > 0], "fixed size"),
    ],
)
def test_an_operator_that_breaks_the_contract_is_refused_with_its_line(op, reason):
    op = register_rowwise(op)
    report = padlight.check(nn.Linear(4, 4).double(), graphs(2), lambda model, b: op(model(b.x)))
    assert not report.static and reason in str(report) and "test_custom_rules.py" in report.line


def test_the_refusal_points_to_the_way_out_which_serves_torchs_functions_too():
    def call(model, batch):
        return torch.pixel_shuffle(batch.x.view(-1, 4, 1, 1), 2).flatten(1) * model(batch.x)

    def check():
        return padlight.check(nn.Linear(4, 4).double(), graphs(2), call)

    assert "padlight.register_rowwise or padlight.register_rule" in check().remedy
    register_rowwise(torch.pixel_shuffle)
    assert check()


def test_what_cannot_have_a_rule_is_refused_at_once():
    with pytest.raises(ValueError, match="in place"):
        register_rowwise(torch.ops.padlight_tests.fill)
    with pytest.raises(TypeError, match="cannot be registered"):
        register_rowwise(nn.ReLU())
    with pytest.raises(ValueError, match="rows_like"):
        register_rule(Center, centered, rows_like="x")
