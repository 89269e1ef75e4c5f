import copy

import torch
from torch import nn

import padlight

from ipu_support import in_dtype
from sampling_support import Batches, Encoder, large_graph
from support import sgd


def test_sampled_micro_batches_are_weighted_by_their_seeds(ipu):
    (data,), batches = in_dtype([large_graph()], ipu.dtype), Batches()
    module = ipu.module(Encoder(norm=False), padlight.Target("y", "node", nn.CrossEntropyLoss()))
    stock, seeds = copy.deepcopy(module.net), torch.arange(8)
    served = padlight.PaddedNodeDataModule(data, seeds, input_pred_nodes=seeds, num_neighbors=[-1, -1], batch_size=3)
    run = ipu.trainer(accumulate_grad_batches=3, callbacks=[batches], max_epochs=1, limit_val_batches=0)
    run.fit(module, served)
    assert [[int(batch.seed_mask.sum()) for batch in call] for call in batches.calls] == [[3, 3, 2]]
    optimizer = sgd(stock.parameters())
    nn.functional.cross_entropy(stock(data)[:8], data.y[:8]).backward()
    optimizer.step()
    ipu.close(module.net.state_dict(), stock.state_dict())
    ipu.close(padlight.collect(run.predict(module, served)).output, stock(data)[:8])
