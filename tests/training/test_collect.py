"""Joining what a hand-written predict_step returns."""

import lightning as L
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, TopKPooling

from padlight import MaskedStepMixin, PaddedDataModule, collect, knn_graph

from support import RUNTIMES, close, graph, graphs, trainer


class Predicting(MaskedStepMixin, L.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.step, self.conv = step, GATConv(4, 3, heads=2).double()

    def predict_step(self, batch, batch_idx):
        return self.step(self.conv, batch)


def collected(step, data, runtime="eager", batch_size=2):
    served = PaddedDataModule(pred_dataset=data, batch_size=batch_size)
    return collect(trainer(runtime).predict(Predicting(step), served)).output


def attention(conv, batch):
    return conv(batch.x, batch.edge_index, return_attention_weights=True)


def by_edge(edge_index, alpha):
    return torch.sparse_coo_tensor(edge_index, alpha).to_dense()


@pytest.mark.parametrize(
    "runtime", ["eager", "stock loader", *(pytest.param(r, marks=pytest.mark.slow) for r in RUNTIMES[1:])]
)
@pytest.mark.parametrize("data", [graphs(7), [graph(4, 6)] * 4], ids=["ragged", "alike"])
def test_attention_is_that_of_one_batch_of_all_graphs(runtime, data):
    module = Predicting(attention)
    served = (
        DataLoader(data, batch_size=2)
        if runtime == "stock loader"
        else PaddedDataModule(pred_dataset=data, batch_size=2)
    )
    h, weights = collect(trainer("eager" if runtime == "stock loader" else runtime).predict(module, served)).output
    with torch.no_grad():
        expected_h, expected = attention(module.conv, Batch.from_data_list(data))
    close((h, by_edge(*weights)), (expected_h, by_edge(*expected)))


def test_edges_that_the_step_builds_are_joined_in_a_list_of_layers():
    data = graphs(7)
    found = collected(lambda conv, batch: [{"near": knn_graph(batch.x, 2, batch.batch)}] * 2, data)
    whole = Batch.from_data_list(data)
    close(found, ({"near": knn_graph(whole.x, 2, whole.batch)},) * 2)


def test_each_end_of_an_edge_type_is_numbered_by_its_own_nodes():
    def typed(n):
        data = HeteroData(a={"x": torch.ones(n, 1)}, b={"x": torch.ones(2 * n, 1)})
        data["a", "to", "b"].edge_index = torch.stack([torch.arange(n), torch.arange(n) + 1])
        data["b", "to", "a"].edge_index = data["a", "to", "b"].edge_index.flip(0)
        return data

    data = [typed(n) for n in range(2, 7)]
    close(collected(lambda conv, batch: batch.edge_index_dict, data), Batch.from_data_list(data).edge_index_dict)


def test_integer_rows_of_two_graphs_stay_rows():
    data = [graph(5, 0, index).update({"classes": torch.tensor([[0, 1, 4]])}) for index in range(4)]
    assert collected(lambda conv, batch: batch.classes, data).tolist() == [[0, 1, 4]] * 4


def test_flags_of_two_graphs_stay_rows_though_they_name_edges():
    path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    flags = [[0, 1, 1], [1, 0, 1]] * 2
    data = [Data(x=torch.ones(3, 1), edge_index=path, flags=torch.tensor([each])) for each in flags]
    assert collected(lambda conv, batch: batch.flags, data).tolist() == flags


def test_some_of_the_edges_are_joined_too():
    data = graphs(7)
    found = collected(lambda conv, batch: batch.edge_index[:, batch.edge_value > 0], data)
    whole = Batch.from_data_list(data)
    close(found, whole.edge_index[:, whole.edge_value > 0])


def pooled(conv, batch):
    return {"edge_index": TopKPooling(4).double()(batch.x, batch.edge_index, batch=batch.batch)[1]}


@pytest.mark.parametrize(
    "step, message",
    [
        (pooled, r"output\['edge_index'\], which has the shapes"),
        (lambda conv, batch: (batch.y, {"t": batch.x.t()}), r"output\[1\]\['t'\], which has the shapes \[\[4, "),
        (lambda conv, batch: {"rows": list(batch.x)}, r"output\['rows'\], which has the length"),
        (lambda conv, batch: {batch.name[0]: batch.y}, "output, which has the keys"),
    ],
)
def test_an_entry_that_cannot_be_joined_is_named(step, message):
    with pytest.raises(ValueError, match=message):
        collected(step, graphs(7)[3:], batch_size=1)
