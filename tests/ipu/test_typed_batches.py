import copy

from torch import nn
from torch_geometric.data import Batch
from torch_geometric.nn import SAGEConv

import padlight
from padlight import PaddedDataModule, Target

from hetero_support import WIDTHS, WRITES, graphs
from ipu_support import Calls, in_dtype


class Papers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv((WIDTHS["author"], WIDTHS["paper"]), 3)

    def forward(self, batch):
        return self.conv((batch["author"].x, batch["paper"].x), batch[WRITES].edge_index)


def test_micro_batches_of_a_heterogeneous_update_are_weighted_by_their_labels(ipu):
    data, complete = (in_dtype(graphs(14, full), ipu.dtype) for full in (False, True))
    module, calls = ipu.module(Papers(), Target("y", "node", nn.CrossEntropyLoss(), store="paper")), Calls()
    stock, datamodule = copy.deepcopy(module.net), PaddedDataModule(data, pred_dataset=data, batch_size=3)
    run = ipu.trainer({"device_iterations": 2}, accumulate_grad_batches=2, callbacks=[calls], max_epochs=1)
    run.fit(module, datamodule)
    assert sorted(calls.seen()) == list(range(14))
    ipu.assert_stock_agrees(
        calls, module, stock, complete, lambda out, b: nn.functional.cross_entropy(out, b["paper"].y)
    )
    ipu.close(padlight.collect(run.predict(module, datamodule)).output, stock(Batch.from_data_list(complete)))
