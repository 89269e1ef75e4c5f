"""`backward_graph` against eager autograd in float64, always on other values than it was traced with."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch
from torch_geometric.nn import GATConv

import padlight
from padlight import Budget, PaddedDataModule, TraceError, backward_graph, compat

from support import Module, Net, Steps, assert_stock_agrees, close, graphs, trainer


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def names(connections, kind=None):
    return [connection.name for connection in connections if kind in (None, connection.kind)]


def operators(graph):
    return Counter(node.target.__name__.split(".")[0] for node in graph.graph.nodes if node.op == "call_function")


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def through_a_view(x, y):
    h = x * y
    h[:, 0].mul_(2)
    h.t()[1] += y[:, 2]
    return h.relu_() * x


def changes_an_input(x, y):
    x.mul_(3)
    return (x * y).sin()


def reshapes_in_place(x, y):
    h = (x * y).unsqueeze_(0)
    return h.detach().squeeze_(0).sum() * h.exp() * (x[0] @ y.t()).sum()


def forces(x, y):
    return torch.autograd.grad((x * y).sin().sum(), x.requires_grad_(), create_graph=True)[0]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 5 * gradient * ctx.saved_tensors[0]


FUNCTIONS = {
    "through a view": through_a_view,
    "changes an input": changes_an_input,
    "reshapes in place": reshapes_in_place,
    "forces": forces,
    "dropout": lambda x, y: F.dropout(x, 0.5) * F.dropout(y + 1, 0.3, inplace=True),
    "a dead draw": lambda x, y: [torch.rand_like(x), F.dropout(x * y)][1],
    "rrelu": lambda x, y: F.rrelu(x * y, training=True),
    "several results": lambda x, y: x.max(1).values * y.sort(0).values.split(1, 1)[1].view(-1),
    "a literal": lambda x, y: x * y * torch.tensor([1.0, 2.0, 3.0]),
    "a custom function": lambda x, y: Cube.apply(x * y),
    "checkpoint": lambda x, y: checkpoint(lambda h: h.sin().exp(), x * y, use_reentrant=False),
    "a sum": lambda x, y: x + y,
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=list(FUNCTIONS))
def test_results_gradients_and_writes_equal_eager(fn):
    examples = normal(5, 3), normal(5, 3)
    untouched = copy.deepcopy(examples)
    traced = backward_graph(fn, examples)
    close(examples, untouched)

    leaves = normal(5, 3).requires_grad_(), normal(5, 3).requires_grad_()
    eager_inputs, inputs = [leaf.clone() for leaf in leaves], [leaf.detach().clone() for leaf in leaves]
    torch.manual_seed(1)
    expected = fn(*eager_inputs)
    torch.manual_seed(1)
    result, kept = traced.forward(*inputs)
    seed = normal(*reversed(expected.shape)).permute(*reversed(range(expected.dim())))
    close((result, inputs), (expected, eager_inputs))
    close(traced.graph(*kept, seed), torch.autograd.grad(expected, leaves, seed))
    assert isinstance(traced.graph, torch.fx.GraphModule) and not result.requires_grad


def test_a_module_gives_gradients_in_the_requested_order():
    model, x, seed = mlp(), normal(5, 3).requires_grad_(), normal(5, 2)
    traced = backward_graph(model, normal(5, 3), grads_required=["2.bias", 0, model[0].weight])
    assert traced.outputs == (
        ("gradient", "parameter", "2.bias"),
        ("gradient", "input", "inputs[0]"),
        ("gradient", "parameter", "0.weight"),
    )
    model[2].weight.data.mul_(2)
    _, kept = traced.forward(x)
    close(traced.graph(*kept, seed), torch.autograd.grad(model(x), [model[2].bias, x, model[0].weight], seed))


def test_by_default_all_that_can_have_a_gradient_gets_one():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = mlp(), mlp()
            self.used[0].requires_grad_(False)

        def forward(self, x, ignored, classes, weight):
            return F.cross_entropy(self.used(x), classes, weight)

    model, inputs = Classifier(), (normal(5, 3), normal(1), torch.randint(2, (5,)), normal(2).abs())
    assert names(backward_graph(model, inputs).outputs) == ["inputs[0]", "used.2.weight", "used.2.bias"]
    reasons = {
        "inputs[1]": "depends on it",
        "inputs[2]": "it is torch.int64",
        "inputs[3]": "not differentiable",
        "unused.0.bias": "depends on it",
        "used.0.bias": "it is frozen",
    }
    for name, reason in reasons.items():
        with pytest.raises(ValueError, match=reason) as error:
            backward_graph(model, inputs, grads_required=[0, name])
        assert str(error.value).startswith(f"The gradient of {name} is required")


def test_the_connections_are_enough_to_feed_the_graph():
    layer, x, seed = nn.Linear(3, 2).double(), normal(5, 3).requires_grad_(), normal(5, 2)
    model = nn.Sequential(layer, nn.Sigmoid())
    traced = backward_graph(model, [normal(5, 3)])
    values = {
        ("forward", "parameter", "0.weight"): layer.weight,
        ("forward", "input", "inputs[0]"): x,
        ("forward", "output", "output"): model(x),
        ("gradient", "output", "output"): seed,
    }
    assert set(traced.inputs) == set(values)
    close(traced.graph(*map(values.get, traced.inputs)), torch.autograd.grad(model(x), [x, *model.parameters()], seed))


def test_only_what_is_in_use_is_kept_and_computed():
    def fn(x, y):
        (x * 2).cos_()
        return (x * y).sum(), y.erf()

    traced = backward_graph(fn, (normal(3), normal(3)), grads_required=[0])
    assert traced.inputs == (("forward", "input", "inputs[1]"), ("gradient", "output", "output[0]"))
    assert operators(traced.graph) == {"expand": 1, "mul": 1}
    assert operators(traced.forward_graph) == {"mul": 1, "sum": 1, "erf": 1}
    last_bias = backward_graph(mlp(), normal(5, 3), grads_required=["2.bias"])
    assert names(last_bias.inputs, "forward") == [] and "mm" not in operators(last_bias.graph)


def test_provided_gradients_keep_their_order_and_unused_ones_warn_once():
    def fn(x, y):
        return {"a": x.sin(), "b": y.exp(), "c": x * y, "index": x.argmax()}

    x, y, seeds = normal(3).requires_grad_(), normal(3), [normal(3), normal(3), torch.tensor(0), normal(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert names(backward_graph(fn, (x, y), None, [0]).inputs, "gradient") == ["output['a']", "output['c']"]
        traced = backward_graph(fn, (x, y), ["c", "b", "index", "a"], [0])
    (warning,) = [str(w.message) for w in caught if "is provided" in str(w.message)]
    assert "output['b'], output['index']" in warning
    assert names(traced.inputs, "gradient") == ["output['c']", "output['b']", "output['index']", "output['a']"]
    output = fn(x, y)
    expected = torch.autograd.grad([output["c"], output["a"]], x, [seeds[0], seeds[3]])
    close(traced.graph(*traced.forward(x, y)[1], *seeds), expected)
    with pytest.raises(ValueError, match=r"inputs\[0\] is required, but none of the provided outputs"):
        backward_graph(fn, (x, y), ["b"], [0])


def test_buffers_move_once_for_each_forward_pass_and_passes_can_overlap():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.unread = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
            self.register_buffer("calls", torch.zeros(2))

        def forward(self, x):
            self.calls[1:] += 1
            self.unread(x)
            return self.norm(x) * self.calls[1]

    model = Counting().double()
    stock, traced = copy.deepcopy(model), backward_graph(model, normal(5, 3), grads_required=[0])
    inputs, seed = [normal(5, 3).requires_grad_() for _ in range(2)], normal(5, 3)
    expected = [torch.autograd.grad(stock(x), x, seed) for x in inputs]
    kept = [traced.forward(x)[1] for x in inputs]
    close([traced.graph(*tensors, seed) for tensors in kept], expected)
    close(model.state_dict(), stock.state_dict())


def test_a_padded_batch_gives_the_gradients_of_the_unpadded_one():
    data, net, budget = graphs(8), Net().double(), Budget(61, 127, 7)
    stock, example = copy.deepcopy(net), padlight.pad(data[:3], budget)
    with padlight.padded(net, example):
        traced = backward_graph(net, example, ["y"], ["conv.lin.weight", "inputs[0].x"])
    batch, plain = padlight.pad(data[3:], budget), Batch.from_data_list(data[3:])
    plain.x.requires_grad_()
    weight, x = traced.graph(*traced.forward(batch)[1], batch.graph_mask.double().view(-1, 1))
    close((weight, x[batch.node_mask]), torch.autograd.grad(stock(plain)["y"].sum(), [stock.conv.lin.weight, plain.x]))


def test_lazy_layers_and_methods_work():
    conv, x, edges = GATConv(-1, 2, add_self_loops=False).double(), normal(5, 3), torch.randint(5, (2, 9))
    traced = backward_graph(conv.forward, (normal(5, 3), torch.randint(5, (2, 9))))
    assert names(traced.outputs) == ["inputs[0]", *dict(conv.named_parameters())]
    expected = torch.autograd.grad(conv(x, edges).square().sum(), list(conv.parameters()))
    result, kept = traced.forward(x, edges)
    close(traced.graph(*kept, 2 * result)[1:], expected)


def test_what_the_graphs_were_not_traced_for_is_refused():
    traced = backward_graph(lambda x, name: getattr(x, name)(), (normal(3), "mean"))
    with pytest.raises(ValueError, match=r"inputs\[0\] as \[3\] torch.float64, but got \[4\]"):
        traced.forward(normal(4), "mean")
    with pytest.raises(ValueError, match=r"'mean'.*'sum'"):
        traced.forward(normal(3), "sum")
    with pytest.raises(ValueError, match=r"the gradient of output as \[\]"):
        traced.graph(normal(3))
    with pytest.raises(TypeError, match="got 0 inputs"):
        traced.graph()
    model = nn.Dropout()
    traced = backward_graph(model, normal(3))
    model.eval()
    with pytest.raises(TraceError, match=r"training changed"):
        traced.forward(normal(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"grads_required": ["3.bias"]}, ValueError, "'3.bias', which is not exactly one of .*'2.bias'"),
        ({"grads_required": [torch.ones(1)]}, ValueError, r"a tensor of shape \[1\]"),
        ({"grads_required": [0, "inputs[0]"]}, ValueError, "twice"),
        ({"grads_required": "0.bias"}, TypeError, "Put it in a list"),
        ({"grads_provided": [True]}, TypeError, "not one flag"),
        ({"grads_provided": [1]}, ValueError, r"not exactly one of \['output'\]"),
    ],
)
def test_bad_choices_are_named(options, error, message):
    with pytest.raises(error, match=message):
        backward_graph(mlp(), normal(5, 3), **options)


def test_functions_that_a_graph_cannot_repeat_are_refused():
    model, total = mlp(), normal(3)
    refusals = {
        "not static": lambda x: x if x.sum() > 0 else -x,
        "pass that module as fn": lambda x: model(x),
        "neither an input nor a buffer": lambda x: x * total.add_(x.detach()),
        "draws random numbers": lambda x: checkpoint(lambda h: F.dropout(h) * h, x, use_reentrant=False),
    }
    for message, fn in refusals.items():
        with pytest.raises(TraceError, match=message):
            backward_graph(fn, normal(3))


def test_the_static_strategy_refuses_dropout_that_checkpointing_would_draw_again():
    class Checkpointed(nn.Sequential):
        def forward(self, batch):
            return checkpoint(super().forward, batch.y, use_reentrant=False)

    module = Module(Checkpointed(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1)))
    with pytest.raises(TraceError, match="Move dropout out"):
        trainer("static").fit(module, PaddedDataModule(graphs(6), batch_size=3))


class Products(Steps, compat.OperatorMode):
    """Also counts the matrix products of the last step, by which time the static strategy only replays."""

    def __init__(self):
        Steps.__init__(self), compat.OperatorMode.__init__(self)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return func(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer, *args):
        super().on_train_batch_start(trainer)
        self.count = 0
        if trainer.global_step:
            self.__enter__()

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step > 1:
            self.__exit__(None, None, None)
        super().on_train_batch_end(trainer, *args)


def test_in_the_static_step_frozen_parameters_cost_nothing_and_unused_ones_do_not_decay():
    data, counts = graphs(10), {}
    for frozen in (False, True):
        module, steps = Module(), Products()
        module.net.conv.requires_grad_(not frozen), module.net.node_norm.requires_grad_(not frozen)
        stock, before = copy.deepcopy(module.net), copy.deepcopy(module.net.state_dict())
        trainer("static", callbacks=[steps]).fit(module, PaddedDataModule(data, batch_size=5))
        assert_stock_agrees(steps.steps, stock, data)
        counts[frozen] = steps.count
        for name in ("unused.weight", "node_head.weight", *["conv.lin.weight"] * frozen):
            parameter = module.net.get_parameter(name)
            assert parameter.grad is None and torch.equal(parameter, before[name])
    # Forward: the convolution, the graph head, and the edge head as far as its BatchNorm, which has buffers to move.
    # Backward: the head's weight and input, and the convolution's weight unless it is frozen.
    assert counts == {False: 3 + 3, True: 3 + 2}


def test_kept_tensors_outlast_changes_to_parameters_inputs_and_the_result():
    net, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), torch.randn(5, 3, requires_grad=True)
    expected = torch.autograd.grad(net(x).sum(), [x, net[0].weight])
    backward = backward_graph(net, (x,), grads_required=[0, "0.weight"])
    output, kept = backward.forward(x)
    for tensor in (x, net[0].weight, output):
        tensor.data.zero_()
    torch.testing.assert_close(backward.graph(*kept, torch.ones_like(output)), expected)
