import itertools

import pytest
import torch
from torch_geometric import transforms as T
from torch_geometric.data import Data

from padlight import Budget, PaddedLinkDataModule, PaddedNodeDataModule
from padlight.batching.padding.real_rows import real_rows

from sampling_support import BOUGHT, BUYS, large_graph, shop, slow, timed_graph

OPTIONS = {"num_neighbors": [-1, -1], "batch_size": 10, "shuffle": False}


def plain_graph():
    data = large_graph(40, 90)
    return Data(x=data.x, edge_index=data.edge_index, y=data.y, names=[str(n) for n in range(40)])


def with_degrees(sample):
    sample.degree, sample.label = sample.edge_index[1].bincount(minlength=sample.num_nodes), 2 * sample.input_id
    sample.mean, sample.hubs = sample.x.mean(0), (sample.degree > 1).nonzero()[:, 0]
    return sample


@pytest.mark.parametrize(
    "transform, budget",
    [
        (T.AddSelfLoops(), None),
        (with_degrees, Budget(60, 200, 2)),
        slow(T.ToUndirected(), None),
        slow(T.Compose([T.RemoveSelfLoops(), T.GCNNorm()]), Budget(60, 200, 2)),
        slow(T.ToSparseTensor(layout=torch.sparse_csr), None),
    ],
    ids=["loops", "fields", "undirected", "norm", "sparse"],
)
def test_a_batch_is_what_the_transform_makes_of_the_sample(transform, budget):
    data = plain_graph()
    module = PaddedNodeDataModule(data, transform=transform, budget=budget, **OPTIONS)
    shapes = set()
    for padded, plain in zip(module.predict_dataloader(), PaddedNodeDataModule(data, **OPTIONS).predict_dataloader()):
        shapes.add(tuple(value.shape for _, value in padded.items() if torch.is_tensor(value)))
        found, plain = real_rows(padded), real_rows(plain)
        sample = Data(**{key: plain[key] for key in (*data.keys(), "n_id", "e_id")})
        expected = transform(sample.update({"input_id": plain.input_id[: plain.batch_size]}))
        for key, value in expected.items():
            if torch.is_tensor(value) and key != "input_id":
                assert torch.equal(found[key].to_dense(), value.to_dense()), key
        assert found.names == plain.names and found.batch_size == 10 and torch.equal(found.input_id, plain.input_id)
    assert len(shapes) == 1


def test_a_transform_may_add_types_to_a_sample_of_links():
    data = shop()
    del data[BOUGHT], data[BUYS].time
    module = PaddedLinkDataModule(data, BUYS, neg_sampling="triplet", transform=T.ToUndirected(), **OPTIONS)
    for batch in map(real_rows, itertools.islice(module.train_dataloader(), 2)):
        assert torch.equal(batch[BOUGHT].edge_index, batch[BUYS].edge_index.flip(0))
        assert torch.equal(batch["user"].n_id[batch["user"].src_index], data[BUYS].edge_index[0, batch[BUYS].input_id])


def test_a_random_transform_depends_on_the_seed_and_the_epoch_alone():
    def noisy(sample):
        return sample.update({"x": torch.randn_like(sample.x)})

    loader = PaddedNodeDataModule(plain_graph(), transform=noisy, **OPTIONS).train_dataloader()
    state, found = torch.get_rng_state(), []
    for epoch in (0, 1, 0):
        loader.sampler.set_epoch(epoch)
        found.append(next(iter(loader)).x.tolist())
    assert found[0] == found[2] != found[1] and torch.equal(state, torch.get_rng_state())


def pointing_outside(sample):
    return sample.update({"edge_index": sample.edge_index + sample.num_nodes})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"transform": lambda sample: None}, "must return the Data"),
        ({"transform": lambda sample: sample.update({"n_id": sample.n_id.flip(0)})}, "moved the seeds"),
        ({"transform": pointing_outside}, "has the index"),
        ({"transform": lambda sample: sample.update({"odd": 1} if sample.batch_size % 2 else {})}, "some samples only"),
        ({"transform": {"valid": T.AddSelfLoops()}}, "The splits are"),
        ({"transform": "loops"}, "Pass a function"),
        ({"transform": T.AddSelfLoops(), "loader": "full"}, "apply it to data"),
    ],
)
def test_a_bad_transform_is_refused_in_setup(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PaddedNodeDataModule(timed_graph(), **OPTIONS, **options).setup("fit")
