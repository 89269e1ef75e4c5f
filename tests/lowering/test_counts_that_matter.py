"""Calls that torch treats otherwise at some count, and what the lowering may know of a result without reading it."""

import math

import pytest
import torch
from torch.nn import functional as F

from lowering_support import assert_lowers_exactly
from replay_support import ALLOWED, EQUAL, RAISES, Call, faults_of, outcomes


def outcomes_at(function, x, counts, capacity=9):
    call = Call(function, [x])
    return [outcome for _, outcome in outcomes([(count, call.at(count)) for count in counts], capacity)]


def rows(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def test_cdist_chooses_its_method_by_the_real_rows():
    """Its matrix product, from 26 rows on, leaves equal points at a small distance."""

    def coincide(points):
        return torch.cdist(points, points) == 0

    assert outcomes_at(coincide, torch.randn(40, 3) * 3 + 10, [12, 25, 26, 40], capacity=40) == [EQUAL] * 4


def test_solve_takes_a_matrix_for_vectors_where_it_has_as_many_rows_as_the_batch():
    def solved(h, batch, weights):
        return torch.linalg.solve(h[:, :, None] * h[:, None] + 4 * torch.eye(4), weights)

    assert assert_lowers_exactly(solved, [[(6, 7)], [(4, 3)], [(2, 1)]]) == (2, 3)


RESHAPES = {
    "reshape": lambda h: h[:, :2].reshape(-1),
    "contiguous": lambda h: h[:, :2].contiguous(),
    "flatten": lambda h: h.t().flatten(),
}


@pytest.mark.parametrize("name", RESHAPES)
@pytest.mark.parametrize("writes_to_base", [False, True])
def test_a_copy_of_several_rows_is_a_view_of_one(name, writes_to_base):
    def written(h, batch, weights):
        part = RESHAPES[name](h)
        (h if writes_to_base else part).mul_(2)
        return h, part

    assert assert_lowers_exactly(written, [[(5, 2)], [(1, 1)], [(3, 0)]]) == (2, 3)


def test_such_a_copy_needs_no_second_trace_unless_a_write_can_be_seen():
    assert assert_lowers_exactly(lambda h, b, w: h[:, :2].reshape(-1).mul_(2), [[(5, 2)], [(1, 1)]]) == (1, 2)


@pytest.mark.parametrize(
    "indices",
    [
        lambda x: x.topk(2, dim=1).indices[:, 0],
        lambda x: x.argsort(1).select(1, -1),
        lambda x: x.argsort(1).unbind(1)[1],
        lambda x: x.argsort(1).sort(0).values[-1],
    ],
)
def test_indices_that_are_distinct_in_each_row_may_repeat_in_a_column(indices):
    assert faults_of(lambda x: torch.bincount(indices(x)), rows(6, 3)) == {}


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x.view(x.size(0), -1), 0),
        (lambda x: x.sum() * (1 / x.size(0)), 0),
        (lambda x: x.kthvalue(2, 0), 1),
        (lambda x: x.t().view(-1), 4),
        (lambda x: torch.arange(2, x.size(0)), 1),
        (lambda x: F.conv1d(x.t(), x.new_ones(1, 3, 3)), 2),
    ],
)
def test_a_count_on_which_torch_raises_gives_no_numbers(function, count):
    assert outcomes_at(function, rows(5, 3), [1 if count == 4 else 5, count]) == [EQUAL, RAISES]


def test_a_count_of_zero_may_divide_no_rows():
    assert outcomes_at(lambda x: (x % x.size(0), x // x.sum()), torch.arange(1, 6), [5, 0]) == [EQUAL, EQUAL]


def test_a_write_that_autograd_does_not_see_keeps_an_infinity_or_says_that_it_cannot():
    def floored(x):
        y = x.clone()
        with torch.no_grad():
            y.clamp_(min=0.1)
        return y

    calls = [
        (value, Call(floored, [rows(4).detach().fill_(value).requires_grad_()])) for value in (math.inf, -math.inf)
    ]
    found = dict(outcomes(calls, 6))
    assert found[math.inf] == EQUAL
    assert "cannot overwrite the value -inf" in found[-math.inf]


@pytest.mark.parametrize(
    "wrong",
    [lambda x: x.sum() + isinstance(x.size(0), torch.SymInt), lambda x: x * 2 - x.detach() * (type(x) is torch.Tensor)],
)
def test_the_replays_notice_a_trace_that_differs(wrong):
    assert set(outcomes_at(wrong, rows(5, 3), [5, 2])).isdisjoint(ALLOWED)
