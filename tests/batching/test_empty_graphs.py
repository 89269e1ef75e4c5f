"""Graphs without nodes, as PyG makes of a SMILES that it cannot read."""

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData

from padlight import PaddedDataModule, collect, create_dataloader

from support import Lazy, Module, Stream, close, graphs, trainer


def emptied(data):
    return data.subgraph(torch.zeros(data.num_nodes, dtype=torch.bool))


def with_empty(count=10, places=(3, 6)):
    return [emptied(data) if index in places else data for index, data in enumerate(graphs(count))]


@pytest.mark.parametrize("wrap", [list, Lazy, Stream])
@pytest.mark.parametrize("stage", ["train", "val", "test"])
def test_they_are_not_trained_or_scored_on(wrap, stage):
    module = PaddedDataModule(**{f"{stage}_dataset": wrap(with_empty())})
    with pytest.raises(ValueError, match=f"Graph 3, 6 of {stage}_dataset has no nodes"):
        getattr(module, f"{stage}_dataloader")()


def test_a_split_dataset_is_refused_before_the_fit_wherever_they_fall():
    (tested,) = PaddedDataModule(dataset=graphs(10)).test_dataloader().ids
    with pytest.raises(ValueError, match=f"Graph {tested} of dataset has no nodes"):
        PaddedDataModule(dataset=with_empty(places=[tested])).train_dataloader()


def test_a_loader_of_your_own_is_refused_once_it_is_scored():
    with pytest.raises(ValueError, match="Graph 3, 6 of the dataset has no nodes"):
        create_dataloader(with_empty(), shuffle=True)
    with pytest.warns(UserWarning, match="Graph 3, 6"):
        loader = create_dataloader(with_empty())
    with pytest.raises(ValueError, match="Graph 3, 6 of the dataset has no nodes"):
        trainer().test(Module(), loader)


@pytest.mark.parametrize("wrap", [list, Lazy, Stream])
def test_prediction_reports_them_and_keeps_their_rows(wrap):
    data, module, run = with_empty(), Module().eval(), trainer()
    with pytest.warns(UserWarning, match="Graph 3, 6 of pred_dataset has no nodes"):
        found = collect(run.predict(module, PaddedDataModule(pred_dataset=wrap(data))))
    assert run.predict_dataloaders.empty_graphs == [3, 6]
    close(found.output["y"], module(Batch.from_data_list(data))["y"])


@pytest.mark.parametrize("wrap", [Lazy, Stream])
def test_those_that_come_after_set_up_are_found_too(wrap):
    data = graphs(10)
    module = PaddedDataModule(wrap(data), pred_dataset=wrap(data))
    train, predict = module.train_dataloader(), module.predict_dataloader()
    data[4] = emptied(data[4])
    with pytest.raises(ValueError, match="Graph 4 of train_dataset has no nodes"):
        list(train)
    with pytest.warns(UserWarning, match="Graph 4 of pred_dataset has no nodes"):
        list(predict)
    assert predict.empty_graphs == [4]


class Dropping(Lazy):
    def __getitem__(self, index):
        return emptied(self.data[index]) if torch.rand(()) < 0.3 else self.data[index]


def test_other_graphs_with_few_nodes_are_served():
    no_node_set = [Data(u=torch.ones(1, 3)) for _ in range(4)]
    no_nodes_meant = [Data(u=torch.ones(1, 3), num_nodes=0) for _ in range(4)]
    one_type_each = [HeteroData({kind: {"x": torch.ones(2, 1)}}) for kind in "abab"]
    for data in (no_node_set, no_nodes_meant, one_type_each, Dropping(graphs(4))):
        assert sum(int(batch.graph_mask.sum()) for batch in create_dataloader(data, shuffle=True)) == 4
    with pytest.raises(ValueError, match="Graph 4 of the dataset has no nodes"):
        create_dataloader([*one_type_each, HeteroData(a={"x": torch.ones(0, 1)})], shuffle=True)
