import pytest
import torch
from torch import nn

from padlight import Budget, LayerMasker, Masker, NoMasker, PaddingMasker, PreLayerMasker, pad, padded

from support import graphs

FIELDS = {"node": "x", "edge": "edge_attr", "graph": "y"}


@pytest.fixture
def batch():
    return pad(graphs(4), Budget(50, 90, 8))


@pytest.mark.parametrize("level", FIELDS)
def test_padding_rows_become_zero_even_if_nan(batch, level):
    mask, method = batch[f"{level}_mask"], getattr(PaddingMasker(), f"{level}_masker")
    values = batch[FIELDS[level]].masked_fill(~mask[:, None], float("nan"))
    expected = values.nan_to_num(0)
    assert torch.equal(method(values, mask), expected)
    floats, flags = method((values, torch.ones_like(mask)), mask)
    assert torch.equal(floats, expected) and torch.equal(flags, mask)
    with padded(nn.Identity(), batch):
        assert torch.equal(method((batch[FIELDS[level]],))[0], values[mask])
    assert getattr(NoMasker(), f"{level}_masker")(values, mask) is values


def test_without_a_mask_it_needs_a_running_step(batch):
    with pytest.raises(RuntimeError, match=r"outside a step.*mask=batch\.node_mask"):
        PaddingMasker().node_masker(batch.x)


def test_rows_of_another_level_are_refused(batch):
    with pytest.raises(ValueError, match=r"\[50, 4\].*8 rows"):
        PaddingMasker().graph_masker(batch.x, batch.graph_mask)


def test_rows_from_before_the_batch_was_cut_are_refused(batch):
    with_padding = batch.y
    with padded(nn.Identity(), batch), pytest.raises(ValueError, match=r"\[8, 1\].*4 rows"):
        PaddingMasker().graph_masker(with_padding)


def test_masker_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        Masker()


@pytest.mark.parametrize("kind", [LayerMasker, PreLayerMasker])
@pytest.mark.parametrize("level", FIELDS)
def test_a_masked_layer_sees_zeros_on_padding(batch, kind, level):
    mask, values = batch[f"{level}_mask"], batch[FIELDS[level]]
    wrap = getattr(kind(PaddingMasker()), f"{level}_masker")
    layer = wrap(lambda a, b: (a - 3 * b).sum())
    torch.testing.assert_close(layer(values, values, mask=mask), -2 * values[mask].sum())
    with padded(nn.Identity(), batch):
        torch.testing.assert_close(layer(*[batch[FIELDS[level]]] * 2), -2 * values[mask].sum())
    assert len(list(wrap(nn.Linear(2, 2)).parameters())) == 2
