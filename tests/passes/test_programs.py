"""Random programs of operators on rows, traced with a pass and without it, and replayed with NaN as padding."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric.nn import global_mean_pool
from torch_geometric.utils import scatter, softmax

import padlight
from padlight.batching.padding.real_rows import real_rows
from padlight.passes import rows
from padlight.passes.products import move_products
from padlight.passes.sharing import share_results
from padlight.passes.trimming import trim_rows
from padlight.passes.writes import remove_writes
from padlight.runtimes.compile import rewrite_for_speed
from padlight.runtimes.rewrites import spare_slots
from padlight.runtimes.rewrites.checks import keep_checks, raising
from padlight.tracing.inputs import inputs_from
from padlight.tracing.recording import StepSpec
from padlight.tracing.repeatable import Repeatable
from padlight.tracing.trace import TraceSettings, broken, trace_step

from optimiser_support import force_passes
from support import close, graph

WIDTH = 4


def to_nodes(batch, messages, reduce="sum"):
    return scatter(messages, batch.edge_index[1], 0, batch.num_nodes, reduce)


def ends(h, batch):
    return h[batch.edge_index[0]], h[batch.edge_index[1]]


def lengths(batch):
    """They are NaN in the padding."""
    return batch.edge_value.abs()[:, None] + 0.5


def attention(h, batch, one, *_):
    source, target = ends(one(h), batch)
    return to_nodes(
        batch, softmax((source * target).sum(1), batch.edge_index[1], num_nodes=h.size(0))[:, None] * source
    )


def edge_conv(h, batch, _, two, __):
    source, target = ends(h, batch)
    return to_nodes(batch, two(torch.cat([target, source - target], 1)).tanh(), "max")


# Each takes the nodes' features, the batch, and layers with one, two and three times as many inputs as outputs.
LAYERS = {
    "mean, then product": lambda h, b, one, *_: one(to_nodes(b, ends(h, b)[0], "mean")) + h,
    "product, then weighted sum": lambda h, b, one, *_: to_nodes(b, ends(one(h), b)[0] * lengths(b)),
    "divided sum, then product": lambda h, b, one, *_: one(to_nodes(b, ends(h, b)[0] / lengths(b))),
    "product on edges": lambda h, b, one, *_: to_nodes(b, one(ends(h, b)[0].sin())),
    "concatenation": lambda h, b, _, __, three: to_nodes(
        b, three(torch.cat([*ends(h, b), lengths(b).expand(-1, WIDTH)], 1)).tanh()
    ),
    "difference": edge_conv,
    "attention": attention,
    "stacked": lambda h, b, one, *_: torch.stack([h, one(h), to_nodes(b, ends(h, b)[0])]).mean(0),
    "layer norm": lambda h, b, one, *_: F.layer_norm(h, [WIDTH], one.weight[0], one.bias),
    "root and quotient": lambda h, b, one, *_: one.bias / (h.square() + b.x.square()).sqrt(),
    "mean of all rows": lambda h, b, *_: h - h.mean(0),
    "own graph": lambda h, b, *_: h * global_mean_pool(h, b.batch)[b.batch],
    "chosen column": lambda h, b, one, *_: h * one(h).gather(1, b.x.argmax(1, keepdim=True)).cos(),
    "two draws": lambda h, b, *_: F.dropout(h, 0.3) * F.dropout(h, 0.6),
    "in place": lambda h, b, one, *_: one(h).relu_().add_(h),
}
ENDINGS = {
    "first rows": lambda h, b: h[:2].sin().sum(),
    "chosen rows": lambda h, b: F.cross_entropy(h[b.chosen], b.node_class[b.chosen]),
    "links": lambda h, b: torch.mul(*h[b.edge_index[:, :2]]).sum(),
    "all rows": lambda h, b: h.sin().mean(),
}


class Program(nn.Module):
    def __init__(self, layers, ending):
        super().__init__()
        self.layers, self.ending = [LAYERS[name] for name in layers], ENDINGS[ending]
        self.weights = nn.ModuleList(nn.ModuleList(nn.Linear(n * WIDTH, WIDTH) for n in (1, 2, 3)) for _ in layers)
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, batch):
        h = batch.x if len(self.layers) % 2 else batch.x * self.scale
        for layer, weights in zip(self.layers, self.weights):
            h = layer(h, batch, *weights)
        return {"loss": self.ending(h, batch) + self.scale.sum(), "first": h[:1]}


def batch_of(seed, edges, slots=(200, 401)):
    graphs = [graph(nodes, edges, index, seed) for index, nodes in enumerate((30 + seed, 25))]
    for each in graphs:
        each.chosen = torch.arange(each.num_nodes) % 20 == 17
    return real_rows(padlight.pad(graphs, padlight.Budget(*slots, 4), levels={"edge_value": "edge"}))


def replayed(trace, batch):
    """The results and the gradients, or None if the batch has outgrown the trace."""
    inputs = inputs_from(batch)
    values = trace.values(inputs, {})
    with torch.no_grad(), Repeatable():
        outputs = trace.graph(*trace.state(), *trace.arguments(inputs, values))
    trace.read(outputs, values)
    gradients = {id(x): gradient for x, gradient in trace.with_parameters(outputs[len(trace.record.outputs) :])}
    return None if broken(trace.checks, values) else (trace.finish(batch, outputs, values), gradients)


@pytest.mark.parametrize("names", ["trimming", "products", "trimming products"])
@pytest.mark.slow
def test_a_pass_keeps_results_and_gradients(monkeypatch, names):
    force_passes(monkeypatch)
    changes = []

    @settings(max_examples=30 if " " in names else 12)
    @given(
        st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
        st.sampled_from(list(ENDINGS)),
        st.sampled_from([20, 150]),
    )
    def compare(layers, ending, edges):
        changes.append(assert_kept(layers, ending, edges, names))

    compare()
    assert sum(changes) >= len(changes) / 4


def assert_kept(layers, ending, edges, names):
    """Returns whether the passes have changed the graph."""
    torch.manual_seed(0)
    program, batches = Program(layers, ending).double(), [batch_of(seed, edges) for seed in range(3)]
    known = {"trimming": functools.partial(trim_rows, rows.Capacities(), 0), "products": move_products}
    codes = []
    note = lambda module: codes.append(str(module.graph))  # noqa: E731
    passes = remove_writes, share_results, note, *map(known.get, names.split()), note
    plain, rewritten = (
        trace_step(StepSpec(program, program), inputs_from(batches[0]), TraceSettings(True, passes=each))
        for each in ((), passes)
    )
    for batch in batches:
        expected, found = replayed(plain, batch), replayed(rewritten, batch)
        assert found is not None or batch is not batches[0]
        close(found or expected, expected)
    return codes[0].count("\n") < codes[1].count("\n")


@pytest.mark.parametrize(
    "layer", [pytest.param(name, marks=[pytest.mark.slow] * (n > 6)) for n, name in enumerate(LAYERS)]
)
def test_each_layer_is_trimmed_and_has_its_products_moved(monkeypatch, layer):
    force_passes(monkeypatch)
    assert assert_kept([layer, layer], "chosen rows", 150, "trimming products")


def assert_kept_without_spare_slots(layers, ending, slots):
    """The batches fill few of the slots, most of them and, if there are 320, all that edges can."""
    torch.manual_seed(0)
    program = Program(layers, ending).double()
    batches = [batch_of(seed, edges, slots) for seed, edges in [(1, 40), (0, 1), (70, 130), (2, 159)]]
    plain, cut = (
        trace_step(StepSpec(program, program), inputs_from(batches[0]), TraceSettings(True)) for _ in range(2)
    )
    is_cut = spare_slots.skip_spare_slots(cut.graph, slots)
    for is_rewritten in (False, True):
        if is_rewritten:
            failures = keep_checks(cut.graph, on_cpu=True)
            rewrite_for_speed(cut.graph, on_cpu=True)
            cut.graph = raising(cut.graph.forward, failures)
        for batch in batches:
            close(replayed(cut, batch), replayed(plain, batch))
    return is_cut


@pytest.mark.slow
def test_rows_after_the_last_in_use_make_no_difference(monkeypatch):
    monkeypatch.setattr(spare_slots, "LEAST_ENTRIES", 1)
    cuts = []

    @settings(max_examples=25)
    @given(
        st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
        st.sampled_from(list(ENDINGS)),
        st.sampled_from([(192, 448), (320, 320)]),
    )
    def compare(layers, ending, slots):
        cuts.append(assert_kept_without_spare_slots(layers, ending, slots))

    compare()
    assert sum(cuts) > len(cuts) / 2


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only a compiled step is cut, which needs torch 2.11")
def test_a_graph_is_cut_to_the_rows_in_use(monkeypatch):
    monkeypatch.setattr(spare_slots, "LEAST_ENTRIES", 1)
    assert assert_kept_without_spare_slots(["concatenation"], "all rows", (192, 448))
