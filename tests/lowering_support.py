"""A function of a batch, traced once and replayed on hostile padding, beside its stock result on real rows."""

import copy

import torch
from torch import nn
from torch_geometric.data import Batch

import padlight
from padlight.batching.padding.real_rows import real_rows
from padlight.lowering.masks import masked
from padlight.lowering.tensor import Padded, like
from padlight.runtimes.replay import ReplayRuntime
from padlight.tracing.recording import StepSpec

from support import graph

BUDGET = padlight.Budget(13, 19, 5)
LEVELS = {"x": "node", "node_class": "node", "edge_attr": "edge", "edge_value": "edge", "y": "graph"}
# Nodes and edges of each graph. The first batch is traced, and the others have counts of 0, 1 and as many as fit.
SIZES = ([(3, 5), (2, 1), (4, 5)], [(5, 8), (1, 2), (3, 4), (3, 4)], [(1, 0)], [(1, 1)], [(4, 0), (2, 0)], [(6, 7)])


def graphs_of(sizes):
    data = [graph(nodes, edges, index) for index, (nodes, edges) in enumerate(sizes)]
    for part in data:
        del part.name
    return data


def batch_of(data):
    """Real rows, whose padding the fixture `_hostile_padding` makes."""
    return real_rows(padlight.pad(data, BUDGET, levels=LEVELS))


def poisoned(x):
    """The same real entries, with NaN as the padding of both the values and their gradient."""
    if not isinstance(x, Padded) or not x.is_floating_point():
        return x
    return x * like(x, masked(torch.ones_like(x.slots), x.dims, float("nan")))


class Program(nn.Module):
    """``function(h, batch, weights)``, where ``h`` has a row for each node, as a loss to which each entry matters."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first = function, nn.Linear(4, 4).double()
        self.weights = nn.Parameter(torch.randn(4, 4, dtype=torch.float64) / 2)

    def forward(self, batch):
        result = self.function(poisoned(self.first(batch.x)), batch, self.weights)
        outputs = list(result) if isinstance(result, (tuple, list)) else [result]
        flat = [poisoned(x).reshape(-1) for x in (*outputs, self.weights) if x.requires_grad]
        loss = sum((x.sin() * torch.arange(x.size(0), dtype=x.dtype).cos()).sum() for x in flat)
        return {"loss": loss, "outputs": outputs}


def stock_result(program, data):
    """None where stock code fails, or gives NaN as the mean of nothing."""
    try:
        result = program(Batch.from_data_list(copy.deepcopy(data)))
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return None
    gradients = torch.autograd.grad(result["loss"], list(program.parameters()), allow_unused=True)
    is_finite = all(x is None or x.isfinite().all() for x in (result["loss"], *gradients))
    return (result, gradients) if is_finite else None


def assert_lowers_exactly(function, sizes=SIZES):
    """Returns the number of traces, and of batches that were compared."""
    torch.manual_seed(0)
    program, runtime, compared = Program(function), ReplayRuntime(compile=False), 0
    for data in map(graphs_of, sizes):
        expected = stock_result(program, data)
        if expected is None:
            continue
        result, pairs = runtime.run("step", StepSpec(program, program), batch_of(data), True)
        assert not runtime.stages["step"].has_warned, "it ran eagerly"
        found = {id(weight): gradient for weight, gradient in pairs}
        for weight, gradient in zip(program.parameters(), expected[1]):
            zeros = torch.zeros_like(weight)
            torch.testing.assert_close(
                found.get(id(weight), zeros), zeros if gradient is None else gradient, rtol=1e-8, atol=1e-8
            )
        torch.testing.assert_close(result, expected[0], rtol=1e-9, atol=1e-9, equal_nan=True)
        compared += 1
    return len(runtime.stages["step"].traces.known) if compared else 0, compared
