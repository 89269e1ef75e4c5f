"""What the first step keeps in memory. Its size is a matter for the benchmark."""

import gc
import platform
import types

import pytest
import torch
from torch import nn

import padlight
from padlight import compat
from padlight.compat import heap
from padlight.tracing import recording, trace

from optimiser_support import Learner, fitted
from support import close, graphs


def by_labels(net, batch):
    loss = net(batch.x).square().mean()
    return loss if batch.x.abs().max() < 99 else -loss


def by_slope(net, batch):
    x = batch.x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sin().sum(), x, create_graph=True)
    return slope.square().mean() * (1 if slope.abs().max() < 99 else -1)


def in_a_hook(net, batch):
    hidden = net(batch.x)
    hidden.register_hook(lambda gradient: 2 * gradient if gradient.abs().max() < 99 else gradient)
    return hidden.square().mean()


def fit(runtime, loss):
    return fitted(runtime, Learner(nn.Linear(4, 2), loss), lambda: padlight.PaddedDataModule(graphs(6), batch_size=3))


@pytest.mark.parametrize(("loss", "differentiates"), [(by_labels, False), (by_slope, True), (in_a_hook, True)])
def test_a_run_that_finds_numbers_has_a_backward_pass_only_if_they_need_one(monkeypatch, loss, differentiates):
    runs, run = [], trace.run_with_values
    monkeypatch.setattr(trace, "run_with_values", lambda *args: runs.append(args[2].differentiate) or run(*args))
    found = []
    for runtime in ("eager", "static"):
        torch.manual_seed(0)
        found.append(fit(runtime, loss).steps)
    close(*found)
    assert runs and any(runs) == differentiates


def test_a_recorded_step_leaves_no_frames_in_cycles_to_hold_its_tensors(monkeypatch):
    left = []

    def record_step(*args):
        gc.collect()
        with recording.without_collecting():
            record = recording.record_step(*args)
            gc.set_debug(gc.DEBUG_SAVEALL)
            gc.collect()
            gc.set_debug(0)
        left.append([each.f_code.co_name for each in gc.garbage if type(each) is types.FrameType])
        gc.garbage.clear()
        return record

    def pooled(net, batch):
        return net(batch.x.new_zeros(batch.x.size(0), 4) + batch.x).square().mean()

    monkeypatch.setattr(trace, "record_step", record_step)
    fit("static", pooled)
    assert left and "pooled" not in left[-1]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_large_blocks_are_mapped_by_themselves_only_for_the_duration():
    def are_mapped():
        """Such a block begins with its page. The last ones find no gap in the heap, and none is touched."""
        blocks = [torch.empty(24 << 20, dtype=torch.uint8) for _ in range(200)]
        return all(block.data_ptr() % 4096 == 64 for block in blocks[-3:])

    with compat.returning_large_blocks():
        with compat.returning_large_blocks():
            assert are_mapped()
        assert are_mapped()
    assert not are_mapped()


@pytest.mark.parametrize("name", ["MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES"])
def test_a_heap_that_the_environment_tunes_is_left_alone(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    sizes = []
    monkeypatch.setattr(heap, "_keep_blocks_below", sizes.append)
    with compat.returning_large_blocks():
        assert not sizes
