"""``padlight.check``, as people call it."""

import copy
import random
import runpy

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric.utils import batched_negative_sampling, degree, dropout_edge, to_dense_batch

from padlight import Budget, PaddedDataModule, check, pad

from support import Module, Net, close, graphs

DATA = [part.apply(lambda x: x.float() if x.is_floating_point() else x) for part in graphs(20)]


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.middle, self.after = gnn.GCNConv(4, 4), middle, gnn.SAGEConv(4, 4)

    def forward(self, x, edge_index, batch):
        return gnn.global_add_pool(self.after(self.middle(self.conv(x, edge_index)), edge_index), batch)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "given", [DATA, DATA[0], Batch.from_data_list(DATA), pad(DATA[:5], Budget(80, 160, 8)), DataLoader(DATA, 8)]
)
def test_an_exact_model_passes_on_any_form_of_graphs(given):
    report = check(gnn.GIN(4, 8, 2, norm="batch_norm", dropout=0.5), given, levels={"y": "graph"})
    assert (report.verdict, report.static, report.findings, report.module) == ("exact", True, (), None)
    assert report and str(report).splitlines()[0] == "Exact under padding; static."


def counting_plain_sizes(x):
    return x / len(x) if type(len(x)) is int else x


def test_a_step_that_tracing_changes_is_wrong():
    report = check(Model(Apply(lambda _, x: counting_plain_sizes(x))), DATA)
    assert (report.verdict, report.static) == ("wrong", True) and "type(n) is int" in report.remedy
    assert not report and all(part in str(report) for part in (report.module, report.line, report.remedy))


CONTESTS = {
    "max": lambda h, b: h / h.abs().max(),
    "max of each column": lambda h, b: h - h.max(0)[0],
    "min": lambda h, b: h - torch.amin(h, dim=0),
    "top-k": lambda h, b: h * h[:, 0].topk(2)[0].sum(),
    "largest graph": lambda h, b: h / b.ptr.diff().max(),
    "highest degree": lambda h, b: h / degree(b.edge_index[0], len(h)).max(),
    "sort without an index": lambda h, b: gnn.aggr.SortAggregation(2)(h),
    "max over dense slots": lambda h, b: to_dense_batch(h, b.batch)[0].max(1)[0],
    "filled": lambda h, b: h - h.masked_fill(~b.node_mask[:, None], -torch.inf).amax(0),
    "zeroed": lambda h, b: h / (h.abs() * b.node_mask[:, None]).max(),
    "stabilised softmax": lambda h, b: (h - h.max().detach()).softmax(1),
    "over features": lambda h, b: h.max(1)[0] + torch.max(h, -h)[:, 0],
    "dense after ReLU": lambda h, b: to_dense_batch(h.relu(), b.batch)[0].max(1)[0],
}


@pytest.mark.parametrize("name", CONTESTS)
def test_padding_wins_no_maximum(name):
    report = check(gnn.GCNConv(4, 4), DATA, lambda conv, b: CONTESTS[name](conv(b.x, b.edge_index), b))
    assert report, report


def test_noise_does_not_excuse_a_difference():
    assert check(Model(Apply(lambda _, x: counting_plain_sizes(x + torch.randn_like(x)))), DATA).verdict == "wrong"


def test_ties_in_a_ranking_fall_as_in_stock():
    def call(model, batch):
        x, edge_index, _, vector, *_ = model[0](batch.x, batch.edge_index, batch=batch.batch, attn=batch.x.sign())
        return gnn.global_add_pool(model[1](x, edge_index), vector)

    assert check(nn.ModuleList([gnn.TopKPooling(4), gnn.GraphConv(4, 4)]).double(), graphs(24, largest=40), call)


def test_a_norm_over_the_slots_of_a_dense_batch_is_exact():
    def call(norm, batch):
        x, mask = to_dense_batch(batch.x, batch.batch)
        return (norm[0](x.flatten(0, 1)).view_as(x) * mask[..., None]).sum(1)

    assert check(nn.Sequential(nn.BatchNorm1d(4)), DATA, call)


def test_optional_arguments_that_the_graphs_have_are_passed():
    class Optional(nn.Module):
        def forward(self, x, edge_attr=None):
            return x if edge_attr is None else counting_plain_sizes(x)

    assert check(Optional(), DATA).verdict == "wrong"


def test_forces_are_checked_in_both_modes():
    def call(model, batch):
        energy = gnn.global_add_pool(model(batch.x.requires_grad_()).tanh(), batch.batch)
        return energy, torch.autograd.grad(energy.sum(), batch.x, create_graph=model.training)[0]

    assert check(nn.Linear(4, 1), DATA, call)


def test_a_difference_in_evaluation_only_is_found():
    assert check(Model(Apply(lambda self, x: x if self.training else counting_plain_sizes(x))), DATA).verdict == "wrong"


def test_a_difference_in_a_buffer_only_is_found():
    counter = Apply(lambda self, x: (self.seen.add_(counting_plain_sizes(x).detach().sum()), x)[1])
    counter.register_buffer("seen", torch.zeros(()))
    report = check(Model(counter), DATA)
    assert report.verdict == "wrong" and "'middle.seen'" in str(report)


def test_an_infinite_slope_on_padding_rows_does_not_reach_the_gradients():
    assert check(nn.Linear(4, 4, bias=False), DATA, lambda model, batch: model(batch.x).square().sum(1).sqrt())


def test_a_value_that_is_read_is_traced_to_its_module_and_line():
    report = check(Model(Apply(lambda self, x: x if torch.rand_like(x)[0, 0].item() < 99 else -x)), DATA)
    assert (report.verdict, report.static, report.module) == ("exact", False, "'middle' (Apply)")
    assert ".item()" in report.line and "torch.where" in report.remedy and not report


def test_a_helper_that_is_not_static_gets_its_own_remedy():
    report = check(
        gnn.SAGEConv(4, 4), DATA, lambda conv, b: conv(b.x, batched_negative_sampling(b.edge_index, b.batch))
    )
    assert (report.verdict, report.static) == ("exact", False)
    assert "negative_sampling" in report.line and "Draw negative edges" in report.remedy


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)

    def forward(self, batch):
        x, mask = to_dense_batch(batch.x, batch.batch)
        return F.scaled_dot_product_attention(*[self.layer(x, src_key_padding_mask=~mask)[:, :1]] * 3, dropout_p=0.5)


class DroppingEdges(gnn.SAGEConv):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, edge_index):
        return super().forward(x, dropout_edge(edge_index, training=self.training)[0])


NO_WOLF = {
    "attention dropout": lambda: gnn.GAT(4, 4, 2, heads=2, dropout=0.5),
    "transformer dropout": Attending,
    "recurrent dropout": lambda: Model(
        nn.Sequential(Apply(lambda _, x: x[None]), nn.GRU(4, 4, 2, dropout=0.5), Apply(lambda _, x: x[0][0]))
    ),
    "RReLU": lambda: Model(nn.RReLU()),
    "noise": lambda: Model(Apply(lambda _, x: x + torch.randn_like(x) * torch.rand(len(x), 1))),
    "dropped rows": lambda: Model(Apply(lambda _, x: x * x.new_empty(len(x), 1).bernoulli_(0.5))),
    "dropped edges": DroppingEdges,
    "lazy parameters": lambda: nn.ModuleDict({"gnn": gnn.GraphSAGE(-1, 8, 2), "norm": nn.LazyBatchNorm1d()}),
    "frozen parameters": lambda: Model(nn.Identity()).requires_grad_(False),
    "bfloat16": lambda: Model(gnn.LayerNorm(4)).bfloat16(),
}


@pytest.mark.parametrize("name", NO_WOLF)
@pytest.mark.slow
def test_an_exact_model_is_not_doubted(name):
    model = NO_WOLF[name]()
    call = (lambda m, b: m["norm"](m["gnn"](b.x, b.edge_index))) if "lazy" in name else None
    report = check(model, DATA, call)
    assert report, report
    assert any(map(nn.parameter.is_lazy, model.parameters())) == ("lazy" in name)


def test_attention_weights_of_edges_with_loops_are_exact():
    assert check(gnn.GATConv(4, 4), DATA, lambda conv, b: conv(b.x, b.edge_index, return_attention_weights=True))


def test_a_model_that_fails_anyway_is_unverifiable_with_its_error():
    report = check(gnn.GCNConv(5, 4), DATA)
    assert (report.verdict, report.static) == ("unverifiable", False) and "cannot be multiplied" in str(report)


class Scored(Module):
    def __init__(self, masked):
        super().__init__(Net(), dtype=torch.float32)
        self.masked, self.mae, self.generator = masked, torchmetrics.MeanAbsoluteError(), torch.Generator()

    def training_step(self, batch, batch_idx):
        output = self(batch)
        self.update_metric(self.mae, output["y"], batch.y)
        self.log("noise", torch.rand(()) if self.masked else torch.rand((), generator=self.generator) + random.random())
        return self.masked_loss(batch, output) if self.masked else F.mse_loss(output["y"], batch.y)


@pytest.mark.parametrize("masked", [True, False])
def test_a_lightning_module_has_its_training_step_checked_and_nothing_changes(masked):
    module, data = Scored(masked).eval(), copy.deepcopy(DATA)

    def state():
        generators = [torch.get_rng_state(), module.generator.get_state(), np.random.get_state()[1].tolist()]
        flags = [part.training for part in module.modules()] + [p.grad is None for p in module.parameters()]
        values = [module.state_dict(), module.mae.metric_state, [part.x for part in data]]
        return copy.deepcopy([*generators, random.getstate()[1], flags, *values])

    before = state()
    report = check(module, data)
    assert (report.verdict, report.static) == ("exact", masked)
    assert masked or "random.random()" in report.line
    close(state(), before, tolerance=0)


def test_bad_arguments_say_what_to_pass():
    with pytest.raises(TypeError, match=r"\['x_0'\].*call=lambda"):
        check(gnn.GCN2Conv(4, 0.1), DATA)
    with pytest.raises(TypeError, match="list as the model"):
        check(DATA, Net())
    with pytest.raises(TypeError, match="PaddedDataModule as the graphs"):
        check(Net(), PaddedDataModule(DATA))
    with pytest.raises(ValueError, match="the graphs to check"):
        check(Net(), [])


def blocked(model, batch):
    h = torch.fft.rfft(model(batch.x), dim=0).abs().sum(0) + model(batch.x)
    h = h * random.random()
    h = torch.stack([row.sin() for row in h]).sum(0) + model(batch.x)
    h = torch.gradient(h, dim=0)[0]
    h = h + torch.histc(h.detach(), 4)
    h = h * np.median(h.detach().numpy())
    h = h.relu() - h.mean(0)
    return h if model.training else torch.combinations(h[:, 0])


def test_all_blockers_are_listed_at_once():
    model, state = nn.Linear(4, 4), random.getstate()
    report = check(model, DATA, blocked)
    words = ["rfft", "random()", "for row", "gradient", "histc", "median", "combinations"]
    assert len(report.findings) == len(words) and not report.static, report
    assert all(word in each.line and each.line in str(report) for word, each in zip(words, report.findings)), report
    assert model.training and model.weight.grad is None and random.getstate() == state


def test_a_loop_over_values_that_indexes_by_them_is_a_blocker_and_no_crash():
    def greedy(model, batch):
        return model(sum(batch.x[:, place].sum() for place in batch.x[0].argsort().tolist()) * batch.x)

    report = check(nn.Linear(4, 4), DATA, greedy)
    assert not report.static and "for place in" in report.line


def test_a_line_of_a_library_gets_a_remedy_that_needs_no_edit(tmp_path):
    file = tmp_path / "site-packages" / "theirs.py"
    file.parent.mkdir()
    file.write_text("def spectrum(x):\n    return x.histc(4)\n")
    spectrum = runpy.run_path(str(file))["spectrum"]
    report = check(nn.Linear(4, 4), DATA, lambda model, batch: model(spectrum(batch.x)))
    assert f"{file}:2" in report.line and "If you cannot edit it" in report.remedy
