"""An IPU makes its updates within a call, so a bad index is found before the call, or else the call is dropped."""

import copy

import pytest
import torch

import padlight

from ipu_support import Calls, hand_written, slow_on


def with_a_bad_label(ipu):
    data = ipu.graphs(8)
    data[5].node_class[0] = 3
    return padlight.PaddedDataModule(data, batch_size=1, shuffle=False), data


def chosen(output, labels):
    return output["node_class"].gather(1, labels[:, None]).mean()


@slow_on("emulator")
def test_a_bad_label_stops_the_fit_before_the_call_that_holds_it(ipu):
    module = ipu.module(kind=hand_written(lambda _, output, batch: chosen(output, batch.node_class)))
    (loaded, data), net, calls = with_a_bad_label(ipu), copy.deepcopy(module.net), Calls()
    with pytest.raises(IndexError, match=r"Index 3 is out of bounds for a dimension of size 3, at\n.*gather"):
        ipu.trainer({"device_iterations": 2}, callbacks=[calls]).fit(module, loaded)
    assert calls.seen() == [0, 1, 2, 3]
    ipu.assert_stock_agrees(calls, module, net, data, lambda output, batch: chosen(output, batch.node_class))


def test_an_update_with_a_bad_index_that_depends_on_the_weights_never_reaches_the_module(through_poptorch):
    def loss(module, output, batch):
        return chosen(output, batch.node_class * (output["node_class"].argmax(1) >= 0))

    ipu = through_poptorch
    module = ipu.module(kind=hand_written(loss))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(IndexError, match=r"Index 3 is out of bounds(?s:.*)its state is dropped"):
        ipu.trainer().fit(module, with_a_bad_label(ipu)[0])
    assert all(map(torch.equal, module.state_dict().values(), before.values()))
