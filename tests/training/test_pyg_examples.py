"""Modules written as PyG's examples are, with only the mixin added, against stock Lightning on unpadded batches."""

import pytest
import torch

import padlight

from example_table import CASES, Unpadded, assert_trains_as_stock, build, fit, graph_value, small_graphs, with_mixin
from support import RUNTIMES

QUICK_ON_THE_EMULATOR = {"sage", "gin", "adversarial"}
SLOW_TO_TRACE = {"hetero", "nn_conv", "mem_pool", "topk_pool", "max_pool", *list(CASES)[1::3]}


def runs():
    for name in CASES:
        for runtime in RUNTIMES:
            is_slow = runtime == "emulator" and name not in QUICK_ON_THE_EMULATOR
            is_slow |= runtime == "static" and name in SLOW_TO_TRACE
            yield pytest.param(name, runtime, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("name, runtime", list(runs()))
def test_an_example_trains_as_in_stock_or_is_refused(name, runtime):
    case = CASES[name]
    if case.static or runtime == "eager":
        run = assert_trains_as_stock(case.module, case.data, runtime)
        # Agreeing with a run that does not learn would show nothing.
        before, after = (torch.cat([p.flatten() for p in m.parameters()]) for m in (build(case.module), run.module))
        assert run.logs and after.isfinite().all() and (after - before).abs().max() > 1e-3
    else:
        with pytest.raises((padlight.TraceError, NotImplementedError)):
            fit(with_mixin(case.module), case.data(), runtime)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pna", "gps"])
def test_an_example_trains_on_the_emulator_although_its_last_batches_have_one_graph(name):
    def data():
        graphs = small_graphs(graph_value)
        budget = padlight.Budget(200, 400, 5)
        return padlight.PaddedDataModule(graphs[:9], graphs[9:14], budget=budget, batch_size=4, shuffle=False)

    assert [len(batch) for batch in Unpadded(data()).train_dataloader()] == [4, 4, 1]
    assert_trains_as_stock(CASES[name].module, data, "emulator")


@pytest.mark.parametrize("name", CASES)
def test_the_stock_run_sees_no_padding(name):
    data = Unpadded(CASES[name].data())
    for batch in (*data.train_dataloader(), *data.val_dataloader()):
        assert not {"node_mask", "edge_mask", "graph_mask", "seed_mask", "link_mask"} & set(batch.keys())
