"""Compiled code is trusted only if it gives the trace's numbers. A stand-in plays the compiler."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from padlight import PaddedDataModule, compat
from padlight.compat import inductor
from padlight.runtimes import compile
from padlight.runtimes.agreement import agreement_with

from ipu_support import Plain
from support import Module, Net, Steps, assert_stock_agrees, close, graphs, trainer


def in_float32():
    return [part.apply(lambda t: t.float(), "x", "y", "edge_attr") for part in graphs(10)]


def with_dropout():
    torch.manual_seed(0)
    net = Net()
    net.graph_head = nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 6), nn.Dropout(0.3), nn.Linear(6, 1))
    return net


@pytest.mark.skipif(not inductor.CAN_COMPILE, reason="compiling needs torch 2.11")
def test_a_fault_of_a_rewrite_is_not_blamed_on_the_compiler(monkeypatch):
    from torch._inductor import exc

    monkeypatch.setattr(compile, "share_indices", lambda graph: {}["missing"])
    with pytest.warns(UserWarning, match=r"KeyError: 'missing'.*test_compile.py:\d+. That is a fault of padlight"):
        trainer("compiled", max_steps=1).fit(Module(), PaddedDataModule(graphs(10), batch_size=5))
    assert all(hasattr(exc, name) for name in inductor.TOOLCHAIN_ERRORS)


@pytest.mark.slow
@pytest.mark.skipif(not compat.CAN_COMPILE, reason="compiling needs torch 2.11")
def test_a_space_in_the_caches_path_is_named_as_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "my cache"))
    inputs = [torch.ones(37, 7)]
    with pytest.warns(UserWarning, match="could not compile.*my cache'. Set TORCHINDUCTOR_CACHE_DIR"):
        compile.compile_graph(compat.trace_with_fake_tensors(lambda x: [x.sin()], inputs), inputs, 0, False, False)


def test_code_that_gives_other_numbers_is_not_used(monkeypatch):
    def faulty(graph, inputs):
        def run(*inputs):
            *outputs, gradient = graph(*inputs)
            return [*outputs, gradient * 1.001]

        return run

    monkeypatch.setattr(compile, "rewrite_and_compile", faulty)
    data, module, steps = graphs(10), Module(), Steps()
    stock = copy.deepcopy(module.net)
    with pytest.warns(UserWarning, match="could not compile the step.*other numbers"):
        trainer("compiled", callbacks=[steps]).fit(module, PaddedDataModule(data, batch_size=5))
    assert_stock_agrees(steps.steps, stock, data)


def test_code_that_only_rounds_differently_is_used(monkeypatch):
    calls = []

    def rounding(graph, inputs):
        def run(*inputs):
            calls.append(None)
            return graph(*(t * (1 + 2**-22) if t.is_floating_point() and t.dim() == 2 else t for t in inputs))

        return run

    monkeypatch.setattr(compile, "rewrite_and_compile", rounding)
    runner = trainer("compiled")
    runner.fit(Module(dtype=torch.float32), PaddedDataModule(in_float32(), batch_size=5))
    assert len(calls) == 1 + runner.global_step


def test_a_counter_that_is_wrong_is_noticed():
    def step(count, by=1):
        return [count.add_(by) * 0.0]

    inputs = [torch.tensor([3])]
    graph = make_fx(lambda count: step(count))(inputs[0].clone())
    assert agreement_with(graph, inputs, gradients=0, is_scaled=False)(step)
    assert not agreement_with(graph, inputs, gradients=0, is_scaled=False)(lambda count: step(count, 2))


def zeroing_gradients(graph, inputs):
    shapes = {tuple(weight.shape) for weight in with_dropout().parameters()}
    return lambda *inputs: [x * 0 if tuple(x.shape) in shapes else x for x in graph(*inputs)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("net", [Net, with_dropout])
def test_gradients_of_zero_are_noticed(monkeypatch, net, precision):
    monkeypatch.setattr(compile, "rewrite_and_compile", zeroing_gradients)
    runner = trainer("compiled", precision=precision, max_steps=1)
    with pytest.warns(UserWarning, match="could not compile the step.*other numbers"):
        runner.fit(Module(net(), dtype=torch.float32), PaddedDataModule(in_float32(), batch_size=5))


@pytest.mark.filterwarnings("error:padlight could not compile")
def test_the_comparison_leaves_the_draws_of_training_as_they_are(monkeypatch):
    monkeypatch.setattr(compile, "rewrite_and_compile", lambda graph, inputs: graph.forward)
    modules = []
    for runtime in ("compiled", "static"):
        modules.append(Module(with_dropout()))
        trainer(runtime).fit(modules[-1], PaddedDataModule(graphs(10), batch_size=5))
    close(modules[0].state_dict(), modules[1].state_dict())


def test_an_overflow_at_the_first_loss_scale_does_not_count_against_correct_code():
    def step(weight, factors, dtype=torch.float16):
        return [((weight * factors[0]).to(dtype).float() / 8).to(torch.float16)]

    inputs = [nn.Parameter(torch.tensor([0.5, 1.5, 3.0])), torch.tensor([65536.0])]
    graph = make_fx(lambda weight, factors: step(weight, factors))(*inputs)
    with torch.no_grad():
        assert not graph(*inputs)[0].isfinite().all()
        assert agreement_with(graph, inputs, gradients=1, is_scaled=True)(lambda *given: step(*given, torch.float32))
        assert not agreement_with(graph, inputs, gradients=1, is_scaled=True)(lambda *given: [step(*given)[0] * 0])


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.filterwarnings("error:padlight could not compile")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_inductor_draws_what_the_trace_draws(precision):
    losses = []
    for runtime in ("compiled", "static"):
        module, steps = Module(with_dropout(), dtype=torch.float32), Steps()
        runner = trainer(runtime, precision=precision, max_epochs=1, callbacks=[steps])
        runner.fit(module, PaddedDataModule(in_float32(), batch_size=5))
        losses.append(torch.stack([step[1] for step in steps.steps]))
    close(*losses, 1e-4 if precision == "32-true" else 0.05)


@pytest.mark.parametrize(("epochs", "compiled"), [(2, 0), (100_000, 2)])
def test_a_stage_is_compiled_only_if_it_is_long_enough(monkeypatch, epochs, compiled):
    made = []
    monkeypatch.setattr(compile, "rewrite_and_compile", lambda graph, *_: made.append(None) or graph.forward)
    module, data = Module(Plain()), PaddedDataModule(graphs(10), graphs(10), graphs(10), batch_size=5)
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    run = trainer(strategy="static", max_epochs=epochs, callbacks=[stop])
    run.fit(module, data)
    run.test(module, data, verbose=False)
    assert len(made) == compiled


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs a fused optimizer on the CPU")
@pytest.mark.parametrize("runtime", ["static", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_weight_that_gets_another_layout_gets_gradients_in_it(runtime):
    def orthogonalise(run, module):
        module.net.conv.lin.weight.data = torch.linalg.qr(module.net.conv.lin.weight.data).Q
        assert not module.net.conv.lin.weight.is_contiguous()

    def fitted(runtime):
        torch.manual_seed(0)
        module, hook = Module(), LambdaCallback(on_train_epoch_end=orthogonalise)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1, fused=True)
        trainer(runtime, callbacks=[hook]).fit(module, PaddedDataModule(graphs(10), batch_size=5))
        return module.state_dict()

    close(fitted(runtime), fitted("eager"))
