"""The operators of torch_scatter and torch_cluster, called directly. Where those are missing, doubles stand in."""

import functools
import importlib.util
import itertools

import pytest
import torch

import search_double
from lowering_support import SIZES, assert_lowers_exactly
from replay_support import REFUSED, Call, faults_of, outcomes

SCATTER, CLUSTER = torch.ops.torch_scatter, torch.ops.torch_cluster


def scatter(kind, src, index, dim, out, size):
    """Entry by entry, as the kernel for the CPU goes."""
    rows, index = src.movedim(dim, 0), index.tolist()
    size = out.size(dim) if out is not None else max(index, default=-1) + 1 if size is None else size
    if len(index) != len(rows) or not all(0 <= i < size for i in index):
        raise IndexError
    if kind in ("sum", "mean"):
        sums = rows.new_zeros(size, *rows.shape[1:]).index_add(0, torch.tensor(index, dtype=torch.long), rows)
        counts = torch.tensor([max(index.count(i), 1) if kind == "mean" else 1 for i in range(size)])
        return sums / counts[:, None]
    sign = 1 if kind == "max" else -1
    best = (
        rows.new_full((size, rows.size(1)), torch.finfo(src.dtype).min) if out is None else sign * out.movedim(dim, 0)
    )
    first = torch.full(best.shape, len(rows))
    for (row, group), column in itertools.product(enumerate(index), range(rows.size(1))):
        if sign * rows[row, column] > best[group, column]:
            best[group, column], first[group, column] = sign * rows[row, column].detach(), row
    values = torch.cat([rows, rows.new_zeros(1, rows.size(1))]).gather(0, first)
    values, first = values.movedim(0, dim).contiguous(), first.movedim(0, dim).contiguous()
    return values if out is None else out.copy_(torch.where(first < len(rows), values, out.clone())), first


def segment_csr(kind, src, ptr, out):
    return scatter(kind, src, torch.repeat_interleave(ptr.diff()), 0, out, len(ptr) - 1)


@pytest.fixture(scope="module", autouse=True)
def _extensions():
    def define(library, schema, function):
        library.define(schema)
        library.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")

    libraries = {}
    for name in ("torch_scatter", "torch_cluster"):
        if importlib.util.find_spec(name):
            importlib.import_module(name)
        else:
            libraries[name] = torch.library.Library(name, "DEF")
    search_double.KEPT.extend(libraries.values())
    for kind in ("sum", "mean", "min", "max") if "torch_scatter" in libraries else ():
        add = functools.partial(define, libraries["torch_scatter"])
        start, end = "(Tensor src, Tensor index", " -> (Tensor, Tensor)" if kind in ("min", "max") else " -> Tensor"
        add(f"scatter_{kind}{start}, int dim, Tensor? out, int? size){end}", functools.partial(scatter, kind))
        add(f"segment_{kind}_csr{start}, Tensor? out){end}", functools.partial(segment_csr, kind))
        add(
            f"segment_{kind}_coo{start}, Tensor? out, int? size){end}",
            lambda x, i, *rest, kind=kind: scatter(kind, x, i, 0, *rest),
        )
    if "torch_cluster" in libraries:
        add = functools.partial(define, libraries["torch_cluster"])
        shared = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
        add(f"knn({shared}, int k, bool cosine, int workers) -> Tensor", search_double.knn)
        add(f"radius({shared}, float r, int most, int workers) -> Tensor", search_double.radius)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: SCATTER.scatter_max(x, index, 0, None, 7),
        lambda x, index: SCATTER.scatter_min(x.t(), index, -1, None, 7),
        lambda x, index: SCATTER.scatter_max(x, index, 0, x.new_full((7, 2), 0.5), None),
    ],
    ids=["max", "min of columns", "out"],
)
def test_a_scatter_treats_ties_empty_groups_and_nan_as_the_kernel_does(function):
    def of_valid_indices(x, index):  # The kernel does not check them.
        return function(x, index.clamp(0, 6))

    x, index = torch.randn(6, 2, dtype=torch.float64, requires_grad=True), torch.tensor([3, 0, 3, 3, 5, 0])
    assert faults_of(of_valid_indices, x, index, places=((0, 0), (1, 0))) == {}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: SCATTER.scatter_max(x, index, 0, x * 2, None),
        lambda x, index: torch.autograd.grad(SCATTER.segment_sum_coo(x, index, None, 2).sum(), x, create_graph=True),
    ],
    ids=["of out", "second"],
)
def test_a_derivative_that_torch_scatter_gets_wrong_is_refused(function):
    x, index = torch.randn(3, 2, requires_grad=True), torch.tensor([0, 1, 1])
    call = Call(function, [x, index], ((0, 0), (1, 0)))
    assert list(outcomes([("", call)], 5)) == [("", REFUSED)]


def pooled(h, batch, weights):
    return (
        *SCATTER.scatter_max(h, batch.batch, 0, None, None),
        *SCATTER.scatter_min(weights, torch.tensor([2, 0, 2, 0]), 0, None, 4),
        *SCATTER.segment_min_coo(h, batch.batch, None, batch.num_graphs + 1),
        SCATTER.segment_mean_coo(h, batch.batch, None, None),
        *SCATTER.segment_max_csr(h, batch.ptr, None),
        SCATTER.segment_sum_csr(h, batch.ptr, None),
    )


def searched(h, batch, weights):
    """The pointers are made as torch_cluster's Python makes them."""
    ptr = torch.bucketize(torch.arange(batch.num_graphs + 1), batch.batch)
    x = h.detach()
    near, close = CLUSTER.knn(x, x, ptr, ptr, 2, False, 1), CLUSTER.radius(x, x, ptr, ptr, 2.0, 2, 1)
    return near, close, h[near[0]] * h[near[1]], h[close[1]]


@pytest.mark.parametrize("function", [pooled, searched])
def test_a_step_that_calls_them_is_traced_once(function):
    assert assert_lowers_exactly(function) == (1, len(SIZES))


def test_torchscript_may_call_them():
    @torch.jit.script
    def top(x, index):
        return torch.ops.torch_scatter.scatter_max(x, index, 0, None, None)[0]

    assert assert_lowers_exactly(lambda h, batch, weights: top(h, batch.batch), SIZES[:2]) == (1, 2)
