"""Tracing a function of one weight with passes, and comparing the trace with eager autograd."""

import copy

import torch
from torch import nn

from padlight.tracing.inputs import inputs_from
from padlight.tracing.recording import StepSpec
from padlight.tracing.trace import TraceSettings, trace_step

from support import close

BATCH = (torch.ones((), dtype=torch.float64),)


class Computing(nn.Module):
    """A loss to which each entry of ``function(x)`` matters, where ``x`` follows from the weight."""

    def __init__(self, function, values=((0.5, -1.0, 2.0), (1.5, 0.3, -0.7))):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.tensor(values, dtype=torch.float64))

    def forward(self, batch):
        result = self.function(self.weight.clone()).flatten()
        return {"loss": (result * torch.arange(len(result), dtype=result.dtype).cos()).sum() * batch[0], "all": result}


def traced(model, *passes, **settings):
    settings = TraceSettings(differentiate=True, passes=passes, **settings)
    return trace_step(StepSpec(model, model), inputs_from(BATCH), settings)


def replayed(trace):
    """The step's result, and its gradients by name."""
    inputs, names = inputs_from(BATCH), {id(x): name for name, x in trace.model.named_parameters()}
    values = trace.values(inputs, {})
    with torch.no_grad():
        outputs = trace.graph(*trace.state(), *trace.arguments(inputs, values))
    gradients = trace.with_parameters(outputs[len(trace.record.outputs) :])
    return trace.finish(BATCH, outputs, values), {names[id(x)]: gradient for x, gradient in gradients}


def assert_equals_eager(trace, model):
    """``model`` is the traced one, or one that computes what the passes should have made of that."""
    stock = copy.deepcopy(model)
    torch.manual_seed(0)
    expected = stock(BATCH)
    expected["loss"].backward()
    torch.manual_seed(0)
    result, gradients = replayed(trace)
    close(result, expected)
    close(gradients, {name: x.grad for name, x in stock.named_parameters() if x.grad is not None})
    close(dict(trace.model.named_buffers()), dict(stock.named_buffers()))
    close(trace.model.weight, stock.weight)
