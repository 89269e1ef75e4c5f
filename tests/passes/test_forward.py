"""The forward graph says all that its backward pass depends on, so a pass can rewrite it first."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from padlight import TraceError, compat
from padlight.passes.editing import replace
from padlight.passes.writes import remove_writes
from padlight.tracing.forward import origin_of
from padlight.tracing.fx_queries import is_random, name_of, targets_of

from pass_support import Computing, assert_equals_eager, replayed, traced


def nodes_named(module, name):
    return [node for node in module.graph.nodes if name_of(node.target) == name]


def sines_to_squares(module):
    for node in nodes_named(module, "sin"):
        replace(node, lambda x: x * x)


def test_a_pass_that_rewrites_the_forward_graph_changes_the_gradients_accordingly():
    trace = traced(Computing(lambda x: x.sin().tanh()), remove_writes, sines_to_squares)
    assert_equals_eager(trace, Computing(lambda x: x.square().tanh()))
    assert nodes_named(trace.graph, "tanh_backward") and not nodes_named(trace.forward, "tanh_backward")


def without_gradient(x):
    with torch.no_grad():
        scale, row = x.exp(), x[0]
    return x * scale + row


def inner_gradient(x, create_graph=True):
    points = x.detach().cos().requires_grad_()
    return (
        x * torch.autograd.grad((points * x).tanh().exp().neg().sigmoid_().sum(), points, create_graph=create_graph)[0]
    )


def through_views(x):
    earlier, parts = x.t()[1:], x.detach().split(1)
    x[:, 1].mul_(3)
    x[1].add_(x[0].clone())
    x.view(-1)[::4] = 2
    return earlier.sum() * x + parts[0] * parts[1]


def into_a_constant(x):
    total = torch.zeros_like(x)
    part = total.detach()
    part += x
    torch.neg(x.detach()[0], out=total[1].detach())
    return total * x


FUNCTIONS = {
    "no_grad": without_gradient,
    "detach": lambda x: x * x.detach() * x.data * (x * 2).detach_() * (x * 3).detach_().requires_grad_(),
    "an inner gradient": inner_gradient,
    "an inner gradient without a graph": lambda x: inner_gradient(x, create_graph=False),
    "writes through views": through_views,
    "writes to a constant": into_a_constant,
    "a change of shape in place": lambda x: x.exp().clone().unsqueeze_(0).transpose_(1, 2).relu_(),
    "dropout": lambda x: F.dropout(x.repeat(5, 1)),
}


@pytest.mark.parametrize("passes", [[lambda module: None], [remove_writes]], ids=["as traced", "without writes"])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=list(FUNCTIONS))
def test_the_forward_graph_has_the_gradients_of_the_step(function, passes):
    model = Computing(function)
    trace = traced(model, *passes)
    assert trace.forward is not None
    assert_equals_eager(trace, model)


class Stateful(Computing):
    def __init__(self):
        super().__init__(None)
        self.norm, self.cell = nn.BatchNorm1d(3).double(), nn.GRUCell(3, 3).double()
        self.register_buffer("scale", torch.ones(3, dtype=torch.float64))
        self.register_buffer("counts", torch.zeros(2, 3, dtype=torch.float64))

    def forward(self, batch):
        self.weight.data.clamp_(-0.9, 0.9)
        self.counts[0].add_(self.weight.detach()[1])
        loss = (self.cell(self.norm(self.weight)) * self.scale + self.counts).square().sum()
        self.scale = self.scale + loss.detach()  # Autograd has saved the old one.
        return {"loss": loss}


def test_writes_to_buffers_arrive_and_are_the_only_ones_left():
    model = Stateful()
    trace = traced(model, remove_writes)
    for _ in range(2):
        assert_equals_eager(trace, model)
    nodes = list(trace.forward.graph.nodes)
    writes = [node for node in nodes if targets_of(node) and not is_random(node.target, node.args, node.kwargs)]
    assert writes == nodes[-7:-1] and all(node.args[0].op == "placeholder" for node in writes)


def test_a_sparse_gradient_stays_sparse():
    class Embedding(Computing):
        def forward(self, batch):
            return {"loss": F.embedding(torch.tensor([1, 1]), self.weight, sparse=True).sin().sum()}

    model = Embedding(None)
    gradient = replayed(traced(model, remove_writes))[1]["weight"]
    model(None)["loss"].backward()
    assert gradient.is_sparse and torch.equal(gradient.to_dense(), model.weight.grad.to_dense())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


PYTHON_IN_BACKWARD = {
    "Function Reversed": lambda x: Reversed.apply(x).sin(),
    "register_hook": lambda x: x.register_hook(torch.neg) and x.sin(),
    "hook on autograd's": lambda x: x.grad_fn.register_prehook(lambda given: (-given[0],)) and x.sin(),
}


@pytest.mark.parametrize("message", PYTHON_IN_BACKWARD)
def test_python_in_the_backward_pass_keeps_passes_away_or_is_refused(message):
    model = Computing(PYTHON_IN_BACKWARD[message])
    trace = traced(model, sines_to_squares)
    assert trace.forward is None
    assert_equals_eager(trace, model)
    with pytest.raises(TraceError, match=message):
        traced(model, sines_to_squares, needs_forward=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_a_plain_call_only_where_the_forward_graph_is_needed(use_reentrant):
    model = Computing(lambda x: checkpoint(lambda h: h.sin().exp(), x, use_reentrant=use_reentrant))
    kept, plain = (traced(model, remove_writes, needs_forward=needed) for needed in (False, True))
    assert [len(nodes_named(trace.graph, "exp")) for trace in (kept, plain)] == [2, 1]
    for trace in (kept, plain):
        assert_equals_eager(trace, model)


def test_a_node_knows_its_line_and_its_modules():
    model = Computing(nn.Sequential(nn.Identity(), nn.Tanh()))
    origin = origin_of(*nodes_named(traced(model, remove_writes).forward, "tanh"))
    assert origin.modules == ["function", "function.1"] and "self.function(self.weight.clone())" in origin.line


def test_torch_still_has_a_table_of_decompositions_and_lists_forward_hooks():
    x, module = torch.tensor([float("nan"), 1.0]), nn.Tanh()
    assert compat.decomposition_of(torch.ops.aten.nan_to_num.default)(x).tolist() == [0, 1]
    module.register_forward_pre_hook(print)
    assert compat.forward_pre_hooks(module) == [print]
