"""What PopTorch refuses, or would get wrong, is refused with the user's line."""

import copy
import inspect
import re

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric import nn as gnn
from torch_geometric.data import Batch

from padlight import IPUStrategy, PaddedDataModule, TraceError, create_dataloader

from ipu_support import Calls, Ipu, Plain, hand_written, in_dtype, slow_on
from support import Module, graph_loss, graphs


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class WithTerm(Module):
    """Adds ``term(h, batch)`` to the loss, where ``h`` has three scores for each node."""

    check = "off"

    def __init__(self, term):
        super().__init__(Plain(), dtype=torch.float32)
        self.term = term

    def training_step(self, batch):
        output = self(batch)
        return self.masked_loss(batch, output) + 0 * self.term(output["node_class"], batch).sum()


def data(**fields):
    parts = in_dtype(graphs(10), torch.float32)
    for key, value in fields.items():
        for part in parts:
            part[key] = value
    return PaddedDataModule(parts, batch_size=5)


def line_of(function):
    return re.escape(f"test_refusals.py:{function.__code__.co_firstlineno}:")


ONES, FIRST = torch.ones(3), torch.tensor([0])
# Rules rewrite some of these on a batch's tensors. Here `w` is computed from a weight alone, so none applies.
ON_BOTH = {
    "only after the step": lambda h, w: torch.tensor(h.tolist()),
    "register_hook": lambda h, w: h.register_hook(torch.neg) and h,
    "order 0": lambda h, w: w.norm(0),
    "divisor_override": lambda h, w: F.avg_pool2d(w.view(1, 1, 3), 1, divisor_override=2),
    "mul gives a 64-bit value.*int32": lambda h, w: (w.abs() + 3).long() * 2**30,
    "linalg_": lambda h, w: torch.linalg.eigh(h.T @ h)[0],
    "operator lgamma": lambda h, w: h.lgamma(),
    "operator sinc": lambda h, w: h.sinc(),  # Torch decomposes it, but with a gradient of NaN at 0.
    "scale_grad_by_freq": lambda h, w: F.embedding(FIRST, w[:, None], scale_grad_by_freq=True),
    "option sparse": lambda h, w: F.embedding(FIRST, w[:, None], sparse=True),
    "constant size": lambda h, w: F.embedding_bag(FIRST, w[:, None], FIRST),
    "through detach": lambda h, w: (w.detach().mul_(2), w)[1],
    "tensor under no_grad": lambda h, w: torch.no_grad()(lambda: torch.neg(w.detach(), out=w))(),
    "a tensor under no_grad": lambda h, w: torch.no_grad()(lambda: F.relu(w, inplace=True))(),
    "under no_grad": lambda h, w: torch.no_grad()(lambda: w.clamp_(0, 1))(),
}
ON_THE_EMULATOR = {
    "mul gives a 64-bit value.*int32": lambda h, b: b.edge_index[0] * 2**30,
    "pow gives a 64-bit value.*float32": lambda h, b: (b.x.double() * 1e20) ** 2,
}


@pytest.mark.parametrize("message", ON_BOTH)
@slow_on("double")
def test_every_runtime_refuses(ipu, message):
    module = WithTerm(lambda h, batch: ON_BOTH[message](h, 2 * module.net.node_head.bias))
    with pytest.raises(TraceError, match=f"(?s){message}.*{line_of(ON_BOTH[message])}"):
        ipu.trainer().fit(module, data())


@pytest.mark.parametrize("message", ON_THE_EMULATOR)
def test_the_emulator_refuses(emulator, message):
    with pytest.raises(TraceError, match=f"(?s){message}.*{line_of(ON_THE_EMULATOR[message])}"):
        emulator.trainer().fit(WithTerm(ON_THE_EMULATOR[message]), data())


# PopTorch lacks each of these or gets it wrong, unless a rule rewrites it.
REWRITTEN = [
    lambda h, b: h * torch.ones(3).index_add(0, FIRST, ONES[:1]).index_put((FIRST,), ONES[:1], accumulate=True),
    lambda h, b: h * h.mean().item(),
    lambda h, b: h[b.node_class > 0],
    lambda h, b: h.masked_select(h > 0),
    lambda h, b: h.cpu() + h.to("cpu") + h.to(b.x.device),
    lambda h, b: h.index_put((b.batch,), h, accumulate=True),
    lambda h, b: h.index_add(0, b.batch, h),
    lambda h, b: h.repeat_interleave(torch.ones_like(b.batch), 0, output_size=len(h)),
    lambda h, b: h[b.batch.unique()],
    lambda h, b: h[torch.full((len(h),), 0, device=h.device)] + h[torch.full((1,), 0)] + h[b.batch.clamp(0, len(h))],
    lambda h, b: (h.view(-1).mul_(2), h)[1],
    lambda h, b: (h[:2], h.add_(1))[0],
    lambda h, b: torch.no_grad()(lambda: h.clamp_(0, 1))() * 2,
    lambda h, b: F.cross_entropy(h, b.node_class, torch.arange(1, 4).to(h.dtype), label_smoothing=0.1),
    lambda h, b: h.norm(dim=1) + (h * F.one_hot(b.node_class, 3)).sum(1),
]


def test_what_a_rule_rewrites_equals_stock(ipu):
    def loss(output, batch):
        terms = [term(output["node_class"].clone(), batch).sin().sum() for term in REWRITTEN]
        return graph_loss(output, batch) + 0.01 * sum(terms)

    train, calls = ipu.graphs(10), Calls()
    module = ipu.module(kind=hand_written(lambda module, output, batch: loss(output, batch)))
    stock = copy.deepcopy(module.net)
    ipu.trainer(callbacks=[calls]).fit(module, PaddedDataModule(train, batch_size=5))
    ipu.assert_stock_agrees(calls, module, stock, train, loss)


def test_dropout_outside_training_stays_on(ipu):
    class Sampling(Module):
        def predict_step(self, batch):
            return F.dropout(torch.ones_like(batch.x))

    data = PaddedDataModule(pred_dataset=ipu.graphs(5))
    (result,) = ipu.trainer().predict(ipu.module(kind=Sampling), data)
    assert set(result.unique().tolist()) == {0, 2}


@pytest.mark.poptorch
def test_a_block_of_the_users_is_refused():
    poptorch, module = pytest.importorskip("poptorch"), WithTerm(lambda h, batch: h)
    poptorch.BeginBlock(module.net.head, ipu_id=1)
    with pytest.raises(TraceError, match=r"(?s)block of its own.*pipeline="):
        Ipu("poptorch").trainer().fit(module, data())


LAYERS = {
    "EdgePooling": lambda f, b: f(b.x, b.edge_index, b.batch)[0],
    "ASAPooling": lambda f, b: f(b.x, b.edge_index, batch=b.batch)[0],
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_an_ipu_cannot_run_is_refused_with_its_line(emulator, name):
    module = WithTerm(lambda h, batch: LAYERS[name](module.layer, batch))
    module.layer = getattr(gnn, name)(4)
    with pytest.raises(TraceError, match=f"(?s){line_of(LAYERS[name])}.*torch_geometric"):
        emulator.trainer().fit(module, data())


def test_a_hook_on_a_node_of_autograd_is_refused(emulator):
    def term(h, batch):
        scale = module.net.node_head.bias.exp()
        scale.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
        return scale

    module = WithTerm(term)
    with pytest.raises(TraceError, match="hook on autograd's ExpBackward"):
        emulator.trainer().fit(module, data())


@slow_on("double")
def test_a_custom_backward_is_refused(ipu):
    line = inspect.getsourcelines(Reversed.backward)[1]
    with pytest.raises(TraceError, match=rf"(?s)Reversed, whose backward.*test_refusals\.py:{line}"):
        ipu.trainer().fit(WithTerm(lambda h, batch: Reversed.apply(h)), data())


@pytest.mark.parametrize("value", [torch.tensor([2**31]), torch.tensor([-1e39], dtype=torch.float64)])
@slow_on("double")
def test_an_input_beyond_32_bits_is_refused(ipu, value):
    def term(h, batch):
        return batch.stamp.float()

    line = term.__code__.co_firstlineno + 1
    with pytest.raises(TraceError, match=rf"(?s)batch\.stamp holds {re.escape(str(value.item()))}.*\.py:{line}"):
        ipu.trainer().fit(WithTerm(term), data(stamp=value))


def test_a_buffer_beyond_the_ipus_range_is_refused(ipu):
    module = WithTerm(lambda h, batch: module.stamp.float())
    module.register_buffer("stamp", torch.tensor([2**31]))
    with pytest.raises((TraceError, ValueError), match="'stamp' holds"):
        ipu.trainer().fit(module, data())


def test_a_field_that_changes_its_dtype_is_refused(ipu):
    class Dense(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x.to(self.weight.dtype))[:1]

    batches = [Batch.from_data_list([graph]) for graph in ipu.graphs(2)]
    batches[1].x = batches[1].x.long()
    with pytest.raises(TraceError, match=r"(?s)traced for batch\.x .*int64.*compiles a step once"):
        ipu.trainer().fit(ipu.module(Dense(4, 1)), DataLoader(batches, None, collate_fn=lambda batch: batch))


@slow_on("double")
def test_a_branch_that_changes_is_refused(ipu):
    module = WithTerm(lambda h, batch: h.sin() if module.curved else h)
    module.curved = False
    run = ipu.trainer(callbacks=[LambdaCallback(on_train_epoch_end=lambda *_: setattr(module, "curved", True))])
    with pytest.raises(TraceError, match=r"curved changed from False to True.*an IPU compiles a step once"):
        run.fit(module, data())


def test_a_step_that_changes_a_parameter_or_has_no_loss_is_refused(emulator):
    class Lossless(Module):
        def training_step(self, batch):
            return None

    module = WithTerm(lambda h, batch: module.net.unused.bias.detach().clamp_(-1, 1))
    for each, message in ((module, r"'net\.unused\.bias' is a parameter"), (Lossless(), "returned no loss")):
        with pytest.raises(TraceError, match=message):
            emulator.trainer().fit(each, data())


class Dense(L.LightningModule):
    """No graphs and no mixin, so its BatchNorm is torch's own."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def training_step(self, batch):
        return self.norm(batch)[0].pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_stock_batch_norm_does_not_count_the_fillers_of_a_call(ipu):
    module, stock, loader = Dense(), nn.BatchNorm1d(4), DataLoader(torch.randn(9, 4), batch_size=3)
    ipu.trainer(max_epochs=1, accumulate_grad_batches=2).fit(module, loader)
    for rows in loader:
        stock(rows)
    torch.testing.assert_close(dict(module.norm.named_buffers()), dict(stock.named_buffers()))


def with_method(name, body=lambda *args, **kwargs: None):
    return type("Hooked", (Module,), {name: body})()


def only_closure(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer_closure()


@pytest.mark.parametrize(
    "module, options, message",
    [
        (with_method("on_after_backward"), {}, "Hooked.on_after_backward would run after the update"),
        (with_method("configure_gradient_clipping"), {}, "configure_gradient_clipping"),
        (Module(), {"callbacks": [LambdaCallback(on_before_optimizer_step=lambda *_: 0)]}, "on_before_optimizer_step"),
        (with_method("optimizer_step", only_closure), {}, "outside optimizer.step"),
        (with_method("on_before_batch_transfer"), {"devices": 2}, "Move its code to on_after_batch_transfer"),
        (Module(), {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "clips by norm only"),
        (Module(), {"precision": "bf16-true"}, "no bfloat16"),
        (Module(), {"devices": 3}, "powers of two"),
        (Module(), {"strategy": {"pipeline": ["net.tail"]}}, r"'net\.tail', which is no submodule.*'net\.conv'"),
        (Module(), {"strategy": {"pipeline": ["net.graph_head"]}}, "accumulate_grad_batches=3"),
        (Module(), {"strategy": {"pipeline": ["net.unused"]}, "accumulate_grad_batches": 3}, r"step calls \[\]"),
    ],
)
def test_a_setting_that_the_device_would_ignore_is_refused(emulator, module, options, message):
    with pytest.raises((NotImplementedError, ValueError, TraceError), match=message):
        emulator.trainer(**options).fit(module, PaddedDataModule(graphs(10)))


def test_loaders_that_cannot_be_grouped_are_refused(emulator, double):
    combined = create_dataloader(graphs(10), options=double.Options().deviceIterations(2))
    with pytest.raises(ValueError, match="IPUStrategy does itself"):
        emulator.trainer().fit(Module(), combined)
    with pytest.raises(NotImplementedError, match="one training loader"):
        emulator.trainer(devices=2).fit(Dense(), [DataLoader(torch.ones(4, 4), 2)] * 2)


@pytest.mark.parametrize(
    "arguments",
    [{"runtime": "ipu"}, {"device_iterations": 0}, {"loss_scaling": 0}, {"loss_scaling": "8"}, {"pipeline": "net"}],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        IPUStrategy(**arguments)
