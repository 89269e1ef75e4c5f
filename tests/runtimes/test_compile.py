"""Compiled code is trusted only if it gives the trace's numbers. A stand-in plays the compiler."""

import copy

import pytest
import torch

from padlight import PaddedDataModule, compat

from support import Module, Steps, assert_stock_agrees, graphs, trainer


def test_code_that_gives_other_numbers_is_not_used(monkeypatch):
    def faulty(graph, examples):
        def run(*inputs):
            *outputs, gradient = graph(*inputs)
            return [*outputs, gradient * 1.001]

        return run

    monkeypatch.setattr(compat, "compile_with_inductor", faulty)
    data, module, steps = graphs(10), Module(), Steps()
    stock = copy.deepcopy(module.net)
    with pytest.warns(UserWarning, match="could not compile the step.*other numbers"):
        trainer("compiled", callbacks=[steps]).fit(module, PaddedDataModule(data, batch_size=5))
    assert_stock_agrees(steps.steps, stock, data)


def test_code_that_only_rounds_differently_is_used(monkeypatch):
    calls = []

    def rounding(graph, examples):
        def run(*inputs):
            calls.append(None)
            return graph(*(t * (1 + 2**-22) if t.is_floating_point() and t.dim() == 2 else t for t in inputs))

        return run

    monkeypatch.setattr(compat, "compile_with_inductor", rounding)
    data = [
        part.apply(lambda t: t.float() if t.is_floating_point() else t, "x", "y", "edge_attr") for part in graphs(10)
    ]
    runner = trainer("compiled")
    runner.fit(Module(dtype=torch.float32), PaddedDataModule(data, batch_size=5))
    assert len(calls) == 1 + runner.global_step
