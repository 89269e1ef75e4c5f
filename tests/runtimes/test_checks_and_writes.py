"""Compiled code raises where torch does, and changes its inputs as the trace does, on later batches too."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data

from padlight import PaddedDataModule, compat
from padlight.runtimes.compile import rewrite_and_compile
from padlight.runtimes.rewrites.checks import keep_checks

from support import Module, close, graphs, trainer

needs_compiler = pytest.mark.skipif(torch.__version__ < "2.11", reason="compiling needs torch 2.11")
ROWS = 7


@pytest.fixture(params=["stand-in", pytest.param("Inductor", marks=pytest.mark.slow)])
def compiler(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr("padlight.runtimes.compile.compile_library", lambda graph, *_: graph.forward)


def spread(index, x):
    return index.view(-1, 1).expand(-1, x.size(1))


LOOKUPS = {
    "embedding": lambda x, index: F.embedding(index, x),
    "index_select": lambda x, index: x.index_select(0, index),
    "index_add": lambda x, index: x.index_add(0, index, x[:1].expand(len(index), -1)),
    "gather": lambda x, index: x.gather(0, spread(index, x)),
    "scatter_add": lambda x, index: x.scatter_add(0, spread(index, x), x[:1].expand(len(index), -1)),
    "nll_loss": lambda x, index: F.nll_loss(x[:, 0].expand(len(index), -1), index, reduction="none", ignore_index=3),
    "index": lambda x, index: x[index],
}


def looking_up(x, chances, labels, *indices):
    found = [look_up(x, index) for look_up, index in zip(LOOKUPS.values(), indices)]
    return [*found, F.binary_cross_entropy(chances, labels)]


def inputs(count):
    indices = [torch.randint(ROWS, (count,)) for _ in LOOKUPS]
    return [torch.randn(ROWS, 32), torch.rand(count), torch.rand(count), *indices]


@needs_compiler
@pytest.mark.parametrize("count", [20, 9000])
def test_a_value_out_of_range_raises_as_in_torch_on_any_number_of_threads(compiler, count):
    given, before = inputs(count), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        run = rewrite_and_compile(compat.trace_with_fake_tensors(looking_up, given), given)
        close(run(*given), looking_up(*given), 1e-3)
        bad = [*itertools.product((1, 2), (-0.1, 1.1, torch.nan)), *itertools.product(range(3, 10), (-1, -8, ROWS))]
        for place, value in bad:
            given = inputs(count)
            given[place][-2] = value
            if (place, value) == (9, -1):  # Only brackets count from the end.
                close(run(*given), looking_up(*given), 1e-3)
                continue
            for step in (looking_up, run):
                with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)|between 0 and 1"):
                    step(*given)
    finally:
        torch.set_num_threads(before)


@needs_compiler
def test_for_a_gpu_a_negative_index_is_sent_past_the_end_and_a_probability_is_asserted():
    graph = compat.trace_with_fake_tensors(looking_up, inputs(20))
    assert keep_checks(graph, on_cpu=False) == []
    graph.recompile()
    given = inputs(20)
    close(graph(*given), looking_up(*given))
    with pytest.raises(RuntimeError, match="got a prediction or a target that is not between 0 and 1"):
        graph(given[0], given[1] + 1, *given[2:])
    given[5][0] = -1
    with pytest.raises((IndexError, RuntimeError), match=f"index {ROWS} is out of bounds|out of range"):
        graph(*given)


@pytest.mark.parametrize("label", [-1, 4])
@pytest.mark.parametrize("runtime", ["static", pytest.param("compiled", marks=pytest.mark.slow)])
def test_one_hot_refuses_a_label_that_is_no_class_in_a_later_batch(runtime, label):
    class Encoding(Module):
        def training_step(self, batch):
            return self.net(F.one_hot(batch.z, 4).double()).square().mean()

    data = [Data(x=torch.ones(3, 1), z=torch.tensor([0, 3, last]), y=torch.ones(1, 1)) for last in [1] * 9 + [label]]
    run = trainer(runtime)
    with pytest.raises(IndexError, match=r"out of (bounds|range)"):
        run.fit(Encoding(torch.nn.Linear(4, 1)), PaddedDataModule(data, batch_size=2, shuffle=False))
    assert run.global_step == 4


@needs_compiler
def test_inputs_that_are_copied_to_each_other_get_the_earlier_values(compiler):
    def step(x, *state):
        seen = []
        for new, old in (state[:2], state[2:4][::-1], (state[4], state[5]), (state[4][:3], state[6])):
            seen.append(new.clone())
            old.copy_(new)
            new += x[: len(new)].to(new.dtype)
        kept = state[7].clone()
        state[7].copy_(state[8])
        state[8].copy_(kept)
        return seen

    def given():
        torch.manual_seed(0)
        sizes = [3, 3, 3, 3, 9, 9, 3, 3, 3]
        return [torch.arange(1.0, 10), *(torch.randint(99, (n,)) * (1.0 if i else 1) for i, n in enumerate(sizes))]

    found, expected = given(), given()
    run = rewrite_and_compile(compat.trace_with_fake_tensors(step, given()), given())
    for _ in range(2):
        close([*run(*found), *found], [*step(*expected), *expected])


@needs_compiler
@pytest.mark.parametrize("is_view", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.rotated
def test_a_buffer_that_keeps_the_last_value_of_another_trains_as_in_eager_mode(is_view):
    class Remembering(Module):
        def training_step(self, batch):
            self.last.copy_(self.total)
            self.total.add_(batch.y.sum() * self.global_step)
            return (self.net(batch.x) - (self.total - self.last) - self.first).square().mean()

    def fitted(runtime):
        torch.manual_seed(0)
        module = Remembering(torch.nn.Linear(graphs(1)[0].num_features, 3))
        for name in ("total", "last"):
            module.register_buffer(name, torch.zeros(3, dtype=torch.float64))
        module.first = module.total[:1] if is_view else 0
        trainer(runtime).fit(module, PaddedDataModule(graphs(10), batch_size=4))
        return module.state_dict()

    with pytest.warns(UserWarning, match="shares memory") if is_view else nullcontext():
        close(fitted("compiled"), fitted("eager"))
