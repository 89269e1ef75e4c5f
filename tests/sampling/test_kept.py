"""Evaluation keeps its samples, as they are the same in every pass."""

import copy

import pytest
import torch

from padlight import PaddedLinkDataModule, PaddedNodeDataModule
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import gathered
from padlight.sampling.arrays import bytes_in
from padlight.sampling.steps import SeedPacker

from sampling_support import large_graph
from support import close


@pytest.fixture
def draws(monkeypatch):
    found, fit = [], SeedPacker.fit
    monkeypatch.setattr(SeedPacker, "fit", lambda *args: found.append(1) or fit(*args))
    return found


def nodes(data, **options):
    return PaddedNodeDataModule(data, num_neighbors=[2, 2], batch_size=16, **options).val_dataloader()


def links(data, **options):
    pairs = data.edge_index[:, :20].clone()
    return PaddedLinkDataModule(
        data, input_val_edges=pairs, num_neighbors=[2], batch_size=16, **options
    ).val_dataloader()


def fields(loader):
    return [batch.to_dict() for batch in loader]


@pytest.mark.parametrize("view", [real_rows, lambda batch: batch], ids=["real", "padded"])
@pytest.mark.parametrize(
    "serve, options", [(nodes, {}), (nodes, {"disjoint": True}), (links, {}), (links, {"neg_sampling": "triplet"})]
)
def test_a_third_pass_draws_nothing_and_no_edit_of_a_batch_reaches_it(serve, options, view, draws):
    loader, passes = serve(large_graph(), **options), []
    loader.yields_steps = True
    for _ in range(4):
        draws.clear()
        batches = [gathered(view(batch)).to_dict() for batch in loader]
        passes.append(copy.deepcopy(batches))
        for value in (value for batch in batches for value in batch.values() if isinstance(value, torch.Tensor)):
            value.zero_()
    assert not draws
    close(passes, passes[:1] * 4, 0)


def test_kept_samples_follow_edits_of_the_graph():
    data = large_graph()
    loader = nodes(data)
    for edit in (data.x.neg_, lambda: data.edge_index.copy_(data.edge_index.flip(0))):
        fields(loader), fields(loader), edit()
        close(fields(loader), fields(nodes(data.clone())), 0)


def test_samples_are_kept_as_far_as_there_is_room_and_never_with_a_transform(draws):
    tight, transformed = nodes(large_graph()), nodes(large_graph(), transform=lambda sample: sample)
    first = next(tight.steps(0))
    tight.repeated.room = bytes_in([first.sample, first.rows])
    for loader, kept in ((tight, 1), (transformed, 0)):
        fields(loader), fields(loader), draws.clear(), fields(loader)
        assert len(draws) == len(loader) - kept > 0
