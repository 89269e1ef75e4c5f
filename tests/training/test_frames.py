"""A ``TensorFrame`` as the features of a node type. These tests need PyTorch Frame."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.nn import SAGEConv

import padlight
from padlight import PaddedNodeDataModule
from padlight.batching.padding.real_rows import real_rows

from sampling_support import BOUGHT, shop, slow
from support import Module, close, count_traces, sgd, trainer

frame = pytest.importorskip("torch_frame")
Stat = frame.data.StatType


def table(rows, with_lists=False):
    numbers = torch.randn(rows, 2, dtype=torch.float64)
    numbers[::4, 0] = torch.nan
    parts = {
        frame.numerical: numbers,
        frame.categorical: torch.randint(-1, 3, (rows, 1)),
        frame.embedding: frame.data.MultiEmbeddingTensor.from_tensor_list([torch.randn(rows, 3).double()]),
    }
    if with_lists:
        lists = [[torch.arange(row % 3)] for row in range(rows)]
        parts[frame.multicategorical] = frame.data.MultiNestedTensor.from_tensor_mat(lists)
    return frame.TensorFrame(
        parts, {kind: [f"{kind} {n}" for n in range(part.size(1))] for kind, part in parts.items()}
    )


def tables(with_lists=False):
    data = shop()
    del data["item"].x
    data["item"].tf, data["user"].y = table(11, with_lists), torch.randn(14, dtype=torch.float64)
    return data


@pytest.mark.parametrize("options", [{"num_neighbors": [2]}, {"num_neighbors": [0]}, {"loader": "full"}], ids=str)
def test_a_batch_has_the_frames_rows(options):
    data = tables(with_lists=True)
    loader = PaddedNodeDataModule(data, "user", batch_size=5, **options).train_dataloader()
    for batch in loader:  # An edit reaches no later pass.
        batch["item"].tf.feat_dict[frame.categorical].add_(1)
    for batch in loader:
        assert len(batch["item"].tf) == batch["item"].num_nodes
        for real in (real_rows(batch), *padlight.unpad(batch)):
            found, ids = real["item"].tf, real["item"].n_id
            assert found == data["item"].tf[ids] if len(ids) else len(found) == 0


class Tabular(nn.Module):
    def __init__(self, tf):
        super().__init__()
        stats = {Stat.MEAN: 0.1, Stat.STD: 1.0, Stat.COUNT: ([0, 1, 2], [1, 1, 1]), Stat.EMB_DIM: 3}
        stats[Stat.MULTI_COUNT] = stats[Stat.COUNT]
        encoders = {
            frame.numerical: frame.nn.LinearEncoder(na_strategy=frame.NAStrategy.MEAN),
            frame.categorical: frame.nn.EmbeddingEncoder(),
            frame.embedding: frame.nn.LinearEmbeddingEncoder(),
            frame.multicategorical: frame.nn.MultiCategoricalEmbeddingEncoder(),
        }
        names = {name: stats for names in tf.col_names_dict.values() for name in names}
        self.rows = frame.nn.ResNet(4, 4, 1, names, tf.col_names_dict, {k: encoders[k] for k in tf.stypes}, None, 0.0)
        self.conv = SAGEConv(4, 1)

    def forward(self, batch):
        return self.conv((self.rows(batch.tf_dict["item"]), batch["user"].x), batch[BOUGHT].edge_index)[:, 0]


@pytest.mark.parametrize("runtime, with_lists", [("eager", True), slow("static", False), slow("emulator", False)])
def test_its_encoders_train_as_on_the_whole_graph(runtime, with_lists, monkeypatch):
    data, traces = tables(with_lists), count_traces(monkeypatch)
    module = Module(Tabular(data["item"].tf), padlight.Target("y", "node", nn.MSELoss(), store="user"))
    stock = copy.deepcopy(module.net)
    served = PaddedNodeDataModule(data, "user", num_neighbors=[-1], batch_size=5, shuffle=False)
    trainer(runtime).fit(module, served)
    optimizer = sgd(stock.parameters())
    for seeds in 2 * [batch["user"].n_id[batch["user"].seed_mask] for batch in served.train_dataloader()]:
        optimizer.zero_grad()
        nn.functional.mse_loss(stock(data)[seeds], data["user"].y[seeds]).backward()
        optimizer.step()
    close(module.net.state_dict(), stock.state_dict())
    assert len(traces) <= 1
