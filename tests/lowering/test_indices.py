"""Each operator that takes an index or a label raises in a replay exactly where stock torch does."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import degree, scatter, segment, softmax, to_dense_adj, to_dense_batch

import padlight
from padlight.batching.padding.real_rows import real_rows
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.recording import StepSpec

from support import close

ROWS, COLUMNS, BUDGET = 5, 3, padlight.Budget(9, 2, 2)
EDGES = [value for size in (ROWS, COLUMNS, BUDGET.num_nodes) for value in (-size - 1, -size, size - 1, size)]
VALUES = [*EDGES, -2, -1, 0, -100, 2**40]


def rows(x):
    return torch.arange(len(x))


def wide(index, x):
    return index[:, None].expand_as(x)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


# `x` has a padded and a fixed dimension, `w` has two fixed ones, and `i` has an entry for each row of `x`.
QUICK = {
    "rows": lambda x, w, i: x[i],
    "a column of each row": lambda x, w, i: x[rows(x), i],
    "assigned rows": lambda x, w, i: assigned(x, i, 2.0),
    "index_add": lambda x, w, i: x.index_add(0, i, x),
    "index_fill": lambda x, w, i: x.index_fill(0, i, 2),
    "gather along columns": lambda x, w, i: x.gather(1, i[:, None]),
    "take_along_dim": lambda x, w, i: x.take_along_dim(i[:, None], 0),
    "embedding": lambda x, w, i: F.embedding(i, w),
    "cross_entropy": lambda x, w, i: F.cross_entropy(x, i),
    "PyG's scatter": lambda x, w, i: scatter(x, i, dim_size=len(x), reduce="max"),
}
OTHERS = {
    "int32 rows": lambda x, w, i: x[i.clamp(max=99).int()],
    "fixed rows": lambda x, w, i: w[i],
    "columns": lambda x, w, i: x[:, i],
    "a row of each column": lambda x, w, i: x.t()[torch.zeros_like(i), i],
    "broadcast indices": lambda x, w, i: x[i[:, None], torch.arange(COLUMNS)],
    "a mask and an index": lambda x, w, i: x[i == i, i],
    "selected rows": lambda x, w, i: x[rows(x) != 1][i],
    "a slice": lambda x, w, i: x[1:][i],
    "the last entry": lambda x, w, i: x[i[-1]],
    "an unused result": lambda x, w, i: (x[i], x)[1],
    "assigned entries": lambda x, w, i: assigned(x, (rows(x), i), x[:, 0]),
    "index_put": lambda x, w, i: x.index_put((i,), x, accumulate=True),
    "index_select": lambda x, w, i: x.index_select(0, i),
    "index_select of columns": lambda x, w, i: x.index_select(1, i),
    "index_add of fixed rows": lambda x, w, i: w.index_add(0, i, x),
    "index_copy": lambda x, w, i: x.index_copy(0, i[-1:], x[:1]),
    "index_reduce": lambda x, w, i: x.index_reduce(0, i, x, "mean"),
    "gather": lambda x, w, i: x.gather(0, wide(i, x)),
    "take": lambda x, w, i: x[:, 0].take(i),
    "take_along_dim of all": lambda x, w, i: x[:, 0].take_along_dim(i),
    "put": lambda x, w, i: x[:, 0].put(i, x[:, 1], accumulate=True),
    "scatter": lambda x, w, i: x.scatter(1, i[:, None], 2.0),
    "scatter_add": lambda x, w, i: x.clone().scatter_add_(0, wide(i, x), x),
    "scatter_reduce": lambda x, w, i: w.scatter_reduce(0, wide(i, x), x, "amax"),
    "embedding of padded rows": lambda x, w, i: F.embedding(i, x),
    "embedding_bag": lambda x, w, i: F.embedding_bag(wide(i, x), w, mode="sum", per_sample_weights=x),
    "one_hot": lambda x, w, i: F.one_hot(i, COLUMNS) * x,
    "bincount": lambda x, w, i: i.clamp(-5, 5).bincount(),
    "weighted nll_loss": lambda x, w, i: F.nll_loss(x, i, w[0].detach().abs(), ignore_index=-1),
    "classes that are rows": lambda x, w, i: F.cross_entropy(x @ x.t(), i),
    "multi_margin_loss": lambda x, w, i: F.multi_margin_loss(x, i),
    "multilabel_margin_loss": lambda x, w, i: F.multilabel_margin_loss(x, F.pad(i[:, None], (0, 2), value=-1)),
    "predictions": lambda x, w, i: F.binary_cross_entropy(i.double() / 3, x[:, 0].detach().sigmoid()),
    "targets": lambda x, w, i: F.binary_cross_entropy(x[:, 0].sigmoid(), i.double() / 3),
    "degree": lambda x, w, i: degree(i, len(x)),
    "softmax": lambda x, w, i: softmax(x, i, num_nodes=len(x)),
    "sources": lambda x, w, i: gnn.SimpleConv()(x, torch.stack([i, rows(x)])),
    "targets of edges": lambda x, w, i: gnn.SimpleConv()(x, torch.stack([rows(x), i])),
}
LOOKUPS = {**QUICK, **OTHERS}
CASES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]


class Lookup(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.randn(COLUMNS, COLUMNS).double())

    def forward(self, batch):
        return self.function(batch.x @ self.weight, self.weight, batch.i).sin().sum() + self.weight.sum()


def graph_with(value):
    return Data(x=torch.randn(ROWS, COLUMNS).double(), i=torch.tensor([0, 1, 2, 1, value]))


def replayed(runtime, model, data):
    batch = padlight.pad([data], BUDGET, levels={"i": "node"})
    batch.i[data.num_nodes :] = 9999  # Padding may hold anything.
    return runtime.run("step", StepSpec(model, model), real_rows(batch), True)


def assert_raises_as_stock(model, data, runtime):
    """Returns the error, if there is one."""
    try:
        expected = model(Batch.from_data_list([copy.deepcopy(data)]))
    except (IndexError, RuntimeError, ValueError) as stock:
        with pytest.raises(type(stock)) as caught:
            replayed(runtime, model, data)
        return caught.value
    loss, pairs = replayed(runtime, model, data)
    close(
        [loss, *(gradient for _, gradient in pairs)], [expected, *torch.autograd.grad(expected, [w for w, _ in pairs])]
    )
    return None


@pytest.mark.parametrize("name", CASES)
def test_a_replay_raises_where_stock_does_and_only_there(name):
    torch.manual_seed(0)
    model, runtime = Lookup(LOOKUPS[name]), ReplayRuntime(compile=False)
    assert assert_raises_as_stock(model, graph_with(0), runtime) is None
    for value in VALUES:
        error = assert_raises_as_stock(model, graph_with(value), runtime)
        if error is not None and name != "the last entry":  # Python reads that one, so the step is run as stock.
            assert ("x[key] = value" if "assigned" in name else f'"{name}": lambda') in str(error)
            assert f"{__file__}:" in str(error)
            assert f" {value} is out of bounds" in str(error) or abs(value) > 5 or name in ("predictions", "targets")
    assert not runtime.stages["step"].has_warned
    assert len(runtime.stages["step"].traces.known) == 1 or name == "the last entry"


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("rows", -6, "Index -6 is out of bounds for a dimension of size 5, at"),
        ("cross_entropy", -(2**63), f"Label {-(2**63)} is out of bounds for 3 classes, at"),
        ("predictions", 4, "binary_cross_entropy got the prediction 1.3333333, which is not between 0 and 1, at"),
    ],
)
def test_the_error_names_the_value_and_the_real_size_on_the_first_batch_too(name, value, text):
    error = assert_raises_as_stock(Lookup(LOOKUPS[name]), graph_with(value), ReplayRuntime(compile=False))
    assert str(error).startswith(text)


def test_an_index_that_is_a_buffer_is_checked_although_no_batch_takes_part():
    model, runtime = Lookup(lambda x, w, i: x * F.embedding(model.chosen, w)), ReplayRuntime(compile=False)
    model.register_buffer("chosen", torch.tensor([2]))
    assert assert_raises_as_stock(model, graph_with(0), runtime) is None
    model.chosen += 1
    assert "Index 3 is out of bounds for a dimension of size 3" in str(
        assert_raises_as_stock(model, graph_with(0), runtime)
    )


def test_a_way_that_is_not_taken_requires_nothing():
    model, runtime = Lookup(lambda x, w, i: x if i.max() >= len(x) else x[i]), ReplayRuntime(compile=False)
    for value in (0, ROWS, 0):
        assert assert_raises_as_stock(model, graph_with(value), runtime) is None
    assert "Index -6 is" in str(assert_raises_as_stock(model, graph_with(-6), runtime))


def test_nothing_is_required_of_no_rows():
    def function(x, w, i):
        kept, none = i > 2, slice(len(x) - ROWS)
        return x[kept][i[kept] - 3].sum() + to_dense_batch(x[none], i[none], max_num_nodes=2, batch_size=1)[0].sum()

    model, runtime = Lookup(function), ReplayRuntime(compile=False)
    found = [assert_raises_as_stock(model, graph_with(value), runtime) for value in (3, 0, 4)]
    assert found[:2] == [None, None] and "Index 1 is out of bounds for a dimension of size 1" in str(found[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "call", "value"),
    [
        (gnn.HeteroLinear(3, 2, 3), lambda layer, x, i: layer(x, i.flip(0)), 3),
        (gnn.RGCNConv(3, 2, 1), lambda layer, x, i: layer(x, torch.stack([rows(x), i]), i * 0), -1),
        (gnn.RGCNConv(3, 2, 2), lambda layer, x, i: layer(i, torch.stack([rows(x)] * 2), i * 0), 3),
    ],
)
def test_a_replaced_layer_checks_what_it_folds_into_one_index(layer, call, value):
    model, runtime = Lookup(lambda x, w, i: call(model.layer, x, i)), ReplayRuntime(compile=False)
    model.layer = layer.double()
    assert assert_raises_as_stock(model, graph_with(0), runtime) is None
    assert f"Index {value} is out of bounds" in str(assert_raises_as_stock(model, graph_with(value), runtime))


def test_an_index_of_floats_raises_as_in_stock():
    model = Lookup(lambda x, w, i: x[rows(x), i.double()])
    assert isinstance(assert_raises_as_stock(model, graph_with(0), ReplayRuntime(compile=False)), IndexError)


def test_offsets_may_leave_rows_out_but_not_reach_past_them():
    model = Lookup(lambda x, w, i: segment(x, torch.cat([i[1:3], i[-1:]]), "mean"))
    runtime = ReplayRuntime(compile=False)
    for value in (3, ROWS):
        assert assert_raises_as_stock(model, graph_with(value), runtime) is None
    with pytest.raises(IndexError, match="Index 6 is out of bounds"):  # Torch would read beyond the tensor.
        replayed(runtime, model, graph_with(ROWS + 1))


def test_a_negative_edge_is_refused_where_pyg_would_misplace_it():
    model = Lookup(lambda x, w, i: to_dense_adj(torch.stack([rows(x), i]), i * 0, batch_size=1)[0].double() @ x)
    runtime = ReplayRuntime(compile=False)
    assert assert_raises_as_stock(model, graph_with(0), runtime) is None
    with pytest.raises(IndexError, match="Index -1 is out of bounds"):
        replayed(runtime, model, graph_with(-1))
