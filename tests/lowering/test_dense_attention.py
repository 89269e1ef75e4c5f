"""Attention on a dense batch, which a static step on the CPU computes on the pairs of real rows."""

import pytest
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_batch

import padlight
from padlight.lowering.replacements import attention

from optimiser_support import Learner, fitted, share_of_eager_arithmetic
from support import count_traces

pytestmark = pytest.mark.filterwarnings("error:(?s).*(runs|run) eagerly, which is slower")


def data(sizes=(90, *[3, 5, 1, 8] * 10), nodes=200):
    generator = torch.Generator().manual_seed(0)
    graphs = [Data(x=torch.randn(size, 4, generator=generator, dtype=torch.float64)) for size in sizes]
    return padlight.PaddedDataModule(graphs, budget=padlight.Budget(nodes, 2, 22), shuffle=False)


@pytest.fixture
def listed(monkeypatch):
    """Gains an entry whenever attention is lowered on pairs."""
    calls, stock = [], attention._within_graphs
    monkeypatch.setattr(attention, "_within_graphs", lambda *args: calls.append(None) or stock(*args))
    return calls


def learner(read, fill=0.0, hide=torch.logical_not, **options):
    def loss(net, batch):
        h, mask = to_dense_batch(net[0](batch.x), batch.batch, fill)
        return read(net[1](h, h, h, key_padding_mask=hide(mask), need_weights=False)[0], mask).sin().mean()

    return Learner(nn.ModuleList([nn.Linear(4, 8), nn.MultiheadAttention(8, 2, batch_first=True, **options)]), loss)


def real_rows(h, mask):
    return h[mask]


def all_entries(h, mask):
    return h


@pytest.mark.parametrize(("read", "options"), [(real_rows, {"bias": False}), (all_entries, {"fill": 0.3})])
def test_it_equals_the_dense_form(listed, read, options):
    share_of_eager_arithmetic(learner(read, **options), data)
    assert listed


@pytest.mark.slow
def test_its_dropout_passes_the_comparison_with_the_eager_step(listed):
    assert fitted("static", learner(all_entries, dropout=0.4), data, max_epochs=1).steps and listed


def halving_its_gradient(h, mask):
    h.register_hook(lambda gradient: gradient / 2)
    return h[mask]


@pytest.mark.slow
def test_a_hook_on_a_dense_tensor_runs():
    share_of_eager_arithmetic(learner(halving_its_gradient), data)


@pytest.mark.slow
def test_another_mask_keeps_the_dense_form(listed):
    def hiding_the_second(mask):
        return ~mask | (torch.arange(mask.size(1)) == 1)

    share_of_eager_arithmetic(learner(real_rows, hide=hiding_the_second), data)
    assert not listed


@pytest.mark.slow
def test_more_pairs_get_a_larger_trace(monkeypatch, listed):
    traces = count_traces(monkeypatch)
    share_of_eager_arithmetic(learner(real_rows), lambda: data([1] * 61 + [90, 90], 400))
    assert len(traces) > 1 and listed
