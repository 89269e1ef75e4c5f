"""A module without the mixin, on a loader that is not padlight's, gives stock Lightning's results step for step."""

import collections
import copy
import dataclasses
import enum
import io
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torch_geometric import EdgeIndex, loader
from torch_geometric.data import Batch, HeteroData, TemporalData
from torch_geometric.nn import global_mean_pool
from torch_geometric.utils import scatter, softmax, to_dense_batch

from padlight import InexactError, IPUStrategy, TraceError
from padlight.runtimes import replay

from own_loader_support import Own, as_loader, assert_as_stock
from support import close, count_traces, graphs, trainer

pytestmark = pytest.mark.filterwarnings("error:[^~]*eagerly, which is slower")


def collated(make, data=None, **options):
    """Batches of molecule-like graphs, as ``make`` arranges PyG's."""
    options = {"batch_size": 8, "shuffle": True, **options}
    return DataLoader(data or graphs(43), collate_fn=lambda items: make(Batch.from_data_list(items)), **options)


def pooled(module, x, edges, owner, y):
    """No size is given, so each is read from the indices."""
    h = module.norm(module.linear(x))
    h = h + torch.zeros_like(h).index_add(0, edges[1], h[edges[0]].tanh())
    sums = h.new_zeros(int(owner.max()) + 1, 4).index_add(0, owner, h)
    return F.mse_loss(sums.mean(1, keepdim=True), y)


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor
    y: torch.Tensor


class Slotted:
    __slots__ = ("__size", "edges", "owner", "x", "y")

    def __init__(self, x, edges, owner, y):
        self.x, self.edges, self.owner, self.y, self.__size = x, edges, owner, y, len(y)

    def __len__(self):
        return self.__size


class Plain:
    def __init__(self, *fields):
        self.inner, self.itself, self.names = Slotted(*fields), self, [f"graph {n}" for n in range(len(fields[3]))]


Named = collections.namedtuple("Named", "x edges owner y")


def fields(batch):
    return batch.x, batch.edge_index, batch.batch, batch.y


def by_name(module, batch):
    return pooled(module, batch.x, batch.edges, batch.owner, batch.y)


NESTS = {
    "tuple": (fields, lambda module, batch: pooled(module, *batch)),
    "dict": (lambda b: {"graph": Named(*fields(b))._asdict(), "names": b.name}, lambda m, b: pooled(m, **b["graph"])),
    "named tuple": (lambda b: Named(*fields(b)), by_name),
    "dataclass": (lambda b: Fields(*fields(b)), by_name),
    "slots": (lambda b: Slotted(*fields(b)), lambda m, b: by_name(m, b) / len(b)),
    "object": (lambda b: Plain(*fields(b)), lambda m, b: by_name(m, b.inner)),
    "user dict": (lambda b: collections.UserDict(Named(*fields(b))._asdict()), lambda m, b: pooled(m, **b)),
    "batch in a dataclass": (lambda b: Fields(b, None, None, None), lambda m, b: pooled(m, *fields(b.x)) / len(b.x)),
    "numbers": (
        lambda b: (fields(b), b.num_nodes, -b.num_edges, float(b.y.mean())),
        lambda m, b: pooled(m, *b[0]) * b[2] / b[1] * b[3],
    ),
}
QUICK = ("dict", "slots", "numbers")


@pytest.mark.parametrize("nest", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in NESTS])
def test_any_nest_of_tensors_is_a_batch(nest):
    make, loss = NESTS[nest]
    assert_as_stock(loss, collated(make), max_epochs=1)


@pytest.mark.parametrize("runtime", ["static", pytest.param("compiled", marks=pytest.mark.slow)])
def test_pygs_loader_takes_few_traces(runtime, monkeypatch):
    def loss(module, batch):
        return F.mse_loss(module.net(batch)["y"], batch.y) / batch.num_graphs

    made, data = count_traces(monkeypatch), graphs(90)
    train = loader.DataLoader(data, batch_size=16, shuffle=True)
    assert_as_stock(loss, train, runtime=runtime, max_epochs=3)
    assert len(made) == 1


class Counting(torch.utils.data.Sampler):
    """Its order follows from state of its own."""

    def __init__(self, count):
        self.count, self.generator = count, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(self.count).tolist())

    def __len__(self):
        return self.count


@pytest.mark.parametrize("surveyed", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_ipu_finds_the_sizes_in_one_pass_or_else_grows(surveyed, monkeypatch):
    def loss(module, batch):
        return F.mse_loss(global_mean_pool(module.conv(batch.x, batch.edge_index), batch.batch)[:, :1], batch.y)

    made, data, found = count_traces(monkeypatch), graphs(18) + graphs(4, largest=60), []
    for runtime in ("eager", "emulator"):
        module, train = Own(loss), loader.DataLoader(data, batch_size=4, sampler=Counting(len(data)))
        val = loader.DataLoader(data, batch_size=8)
        run = trainer(runtime, accumulate_grad_batches=4, num_sanity_val_steps=0)
        run.fit(module, *(each if surveyed else iter_of(each) for each in (train, val)))
        found.append((module.state_dict(), run.callback_metrics, torch.rand(1)))
    close(*found)
    assert len(made) == 2 if surveyed else len(made) > 2


class Rows(torch.utils.data.Dataset):
    """It draws from a generator of its own, and reads from an open file if it has one."""

    def __init__(self, file):
        self.file, self.generator, self.reads = file, np.random.default_rng(0), 0

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.reads += 1
        mean = self.reads / 9 + (self.file.read(1)[0] if self.file else 0)
        return torch.from_numpy(self.generator.normal(mean, size=4))


class Reloading(Own):
    def train_dataloader(self):
        return DataLoader(self.rows, 2, shuffle=True)


@pytest.mark.parametrize("has_file", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ipus_pass_ahead_leaves_the_data_and_their_order_alone(has_file):
    found = []
    for runtime in ("eager", "emulator"):
        module = Reloading(lambda m, x: m.linear(x).tanh().square().mean())
        module.rows = Rows(io.BytesIO(bytes([0, 1, 2] * 20)) if has_file else None)
        options = {"accumulate_grad_batches": 2, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
        ipu = {"strategy": IPUStrategy("emulator", device_iterations=2)} if runtime == "emulator" else {}
        trainer(runtime, **options, **ipu).fit(module)
        found.append(module.state_dict())
    close(*found)


def iter_of(batches):
    return type("Other", (), {"__iter__": lambda _: iter(batches), "__len__": lambda _: len(batches)})()


@pytest.mark.slow
def test_accumulation_and_validation_are_lightnings():
    def loss(module, batch):
        return F.mse_loss(global_mean_pool(module.conv(batch.x, batch.edge_index), batch.batch)[:, :1], batch.y)

    train, val = (loader.DataLoader(graphs(count, count), batch_size=4) for count in (22, 9))
    assert_as_stock(loss, train, val, accumulate_grad_batches=4, gradient_clip_val=0.1)


@pytest.mark.slow
def test_batches_that_keep_growing_get_few_traces(monkeypatch):
    made = count_traces(monkeypatch)
    batches = [torch.randn(rows, 4, dtype=torch.float64) for rows in (*range(3, 300, 4), 2)]
    assert_as_stock(lambda m, x: m.norm(m.linear(x)).square().sum(1).max(), batches, max_epochs=1)
    assert len(made) <= 8  # For sizes that grow a hundredfold.


@pytest.mark.parametrize(("later", "compiled"), [([90, *[30] * 9] * 4, 1), ([90, 30] * 5, 2)])
def test_larger_capacities_are_compiled_only_if_they_are_often_needed(monkeypatch, later, compiled):
    made = []
    monkeypatch.setattr(replay, "compile_graph", lambda graph, *_: made.append(graph) or graph.forward)
    owners = [torch.arange(rows).pow(2) * 4 // rows**2 for rows in (31, 30, *later)]
    batches = [(torch.randn(len(owner), 4).double(), owner) for owner in owners]

    def loss(module, batch):
        return global_mean_pool(module.linear(batch[0]), batch[1]).square().mean()

    assert_as_stock(loss, batches, runtime="compiled", max_epochs=1)
    assert len(made) == compiled


@pytest.mark.slow
def test_sizes_that_were_equal_by_chance_come_apart():
    sizes = [(5, 5, 4), (6, 6, 4), (4, 7, 4), (7, 3, 6), (0, 4, 4)]
    batches = [{"a": torch.randn(a, 4).double(), "b": torch.randn(2, b, c).double()} for a, b, c in sizes]
    assert_as_stock(lambda m, batch: m.linear(batch["a"]).sum() * batch["b"].mean() / batch["b"].size(1), batches)


@pytest.mark.slow
def test_labels_that_look_like_a_batch_vector_at_first():
    labels = [[0, 0, 1, 2, 3], [0, 1, 1, 1, 3, 3], [3, 0, 1], [1, 1]]
    batches = [(torch.randn(len(y), 4).double(), torch.tensor(y)) for y in labels]
    assert_as_stock(lambda m, batch: F.cross_entropy(m.linear(batch[0]), batch[1]) * (batch[1].max() + 1), batches)


@pytest.mark.slow
def test_sizes_come_from_unsorted_indices_and_dense_batches_follow_the_largest_graph():
    def loss(module, batch):
        source, target = batch.edge_index
        h = module.linear(batch.x)
        weighted = scatter(softmax(h[source].sum(1), target)[:, None] * h[source], target)
        dense, mask = to_dense_batch(h, batch.batch)
        return weighted.square().mean() + dense.mean(1).sum() * mask.size(1)

    data = sorted(graphs(24, largest=40), key=lambda graph: graph.num_nodes)[3:]
    assert_as_stock(loss, loader.DataLoader(data, batch_size=5), max_epochs=1)


@pytest.mark.slow
def test_heterogeneous_and_temporal_batches():
    def typed(graph):
        edges = {"edge_index": EdgeIndex(graph.edge_index, sparse_size=(graph.num_nodes,) * 2)}
        return HeteroData({"a": {"x": graph.x}, "b": {"num_nodes": graph.num_nodes}, ("a", "to", "b"): edges})

    def across(module, batch):
        source, target = batch["a", "b"].edge_index
        sums = scatter(module.linear(batch["a"].x)[source], target, dim_size=batch["b"].num_nodes)
        return global_mean_pool(sums, batch["b"].batch, batch.num_graphs).square().mean()

    assert_as_stock(across, loader.DataLoader(list(map(typed, graphs(20))), batch_size=6), max_epochs=1)
    ends, times = torch.randint(30, (2, 50)), torch.arange(50) * 1000
    events = TemporalData(src=ends[0], dst=ends[1], t=times, msg=torch.randn(50, 4).double())
    batches = loader.TemporalDataLoader(events, batch_size=8)
    assert_as_stock(lambda m, b: (m.linear(b.msg).sum(1) * b.t).mean() / 1e5 / b.n_id.size(0), batches, max_epochs=1)


def test_hooks_see_what_the_step_did_to_its_batch():
    def loss(module, batch):
        batch["h"] = module.linear(batch.pop("x"))
        batch["y"] *= 2
        batch["inner"].owner = batch["inner"].owner + 1
        batch["inner"].x.mul_(3)
        return batch["h"].mean() * batch["y"].mean()

    def look(batch):
        return {**batch, "inner": (batch["inner"].owner, batch["inner"].x)}

    train = collated(lambda b: {"x": b.x.clone(), "y": b.y, "inner": Slotted(*fields(b))}, graphs(16))
    assert_as_stock(loss, train, look=look, max_epochs=1)


@pytest.mark.slow
def test_positions_may_require_a_gradient_from_the_loader():
    def loss(module, batch):
        (forces,) = torch.autograd.grad(module.linear(batch.x).tanh().sum(), batch.x, create_graph=True)
        return forces.square().mean()

    assert_as_stock(loss, collated(lambda batch: batch.requires_grad_("x"), graphs(16)), max_epochs=1)


def test_a_gradient_through_the_batch_into_a_weight_is_refused():
    class Encoding(Own):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.linear(batch)

    with pytest.raises(TraceError, match="batch is computed from parameters"):
        trainer("static").fit(Encoding(lambda m, x: m.norm(x).sum()), as_loader([torch.randn(3, 4).double()]))


@pytest.mark.slow
def test_a_step_that_needs_fixed_sizes_runs_until_they_vary():
    def looping(module, batch):
        return sum(module.linear(batch.x[row]).square().sum() for row in range(batch.num_nodes))

    first, second = (Batch.from_data_list(graphs(count, largest=4)) for count in (3, 4))
    assert_as_stock(looping, [first, first])
    with pytest.raises(TraceError, match=r"(?s)changes from batch to batch.*for row in range"):
        trainer("static").fit(Own(looping), as_loader([first, second]))


def test_a_module_without_the_mixin_is_compared_with_its_eager_step():
    module = Own(lambda m, batch: m.linear(batch.x).mean() + (type(batch.num_nodes) is int))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(InexactError):
        trainer("static").fit(module, loader.DataLoader(graphs(12), batch_size=6))
    close(module.state_dict(), before)


class Attributes(dict):
    def __init__(self, *args, **fields):
        super().__init__(*args, **fields)
        self.__dict__ = self


class Noted(dict):
    def __init__(self, x, scale):
        super().__init__(x=x)
        self.scale = scale

    def to(self, device):
        return self


Kind = enum.Enum("Kind", "first second")


def rows(number):
    return torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(number))


def same_twice(x, is_same):
    return {"x": x, "y": x if is_same else x.clone()}


# Each makes batch `n`, and gives the factor of its loss. What differs does so from the third batch on.
LATER = {
    "items as attributes": (lambda n: Attributes(x=rows(n)), lambda b: b.x.sum()),
    "attributes beside items": (lambda n: Noted(rows(n), 1.0 + n // 2), lambda b: b.scale),
    "a class": (lambda n: (dict, collections.OrderedDict)[n // 2](x=rows(n)), lambda b: 1 + (type(b) is dict)),
    "an empty container": (lambda n: {"x": rows(n), **({"more": {}} if n > 1 else {})}, lambda b: len(b)),
    "an enum": (lambda n: {"x": rows(n), "kind": Kind(1 + n // 2)}, lambda b: 1 + (b["kind"] is Kind.second)),
    "a flag for a number": (lambda n: {"x": rows(n), "n": True if n > 1 else 1}, lambda b: 1 + (b["n"] is True)),
    "NaN in max": (lambda n: {"x": rows(n), "n": np.float64([2, 3, "nan", 4][n])}, lambda b: max(1.0, b["n"])),
    "one tensor twice": (lambda n: same_twice(rows(n), n > 1), lambda b: b["x"].mul_(0.5).sum() + b["y"].sum()),
}


@pytest.mark.parametrize("change", LATER)
def test_what_differs_in_a_later_batch_is_followed(change):
    make, factor = LATER[change]
    batches = DataLoader(range(4), batch_size=None, collate_fn=make)
    assert_as_stock(lambda m, batch: 0.1 * factor(batch) * m.linear(batch["x"]).mean(), batches, max_epochs=1)


def with_note(x, number):
    vars(x).update({"scale": 2.0} if number > 1 else {})
    return {"x": x}


def overlapping(x, number):
    return {"x": x[:3], "y": x[1:] if number > 1 else x[1:].clone()}


@pytest.mark.parametrize(
    ("make", "factor", "message"),
    [
        (overlapping, lambda b: b["x"].mul_(2).sum() + b["y"].sum(), "shares memory with batch"),
        (lambda x, n: {"x": x.t() if n > 1 else x}, lambda b: b["x"].reshape(-1).mul_(2).sum(), "is not contiguous"),
        (with_note, lambda b: getattr(b["x"], "scale", 1.0), "has attributes"),
        (lambda x, n: {"x": x, "n": 2**60 + n}, lambda b: b["n"] % 7, "changes from batch to batch"),
        (lambda x, n: {"x": x, "n": SimpleNamespace(a=n)}, lambda b: getattr(b["n"], "a", 1), "is no tensor"),
    ],
)
def test_what_cannot_be_followed_is_refused(make, factor, message):
    batches = DataLoader(range(4), batch_size=None, collate_fn=lambda number: make(rows(number), number))
    with pytest.raises(TraceError, match=message):
        trainer("static").fit(Own(lambda m, batch: factor(batch) * m.linear(batch["x"]).mean()), batches)


def test_a_kernel_that_raises_on_the_wrong_way_leaves_the_batch_to_the_eager_step():
    def loss(module, x):
        h = module.linear(x)
        return torch.linalg.svdvals(h).sum() if h.isfinite().all() else module.linear.bias.sum()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_as_stock(loss, [rows(0), rows(1), rows(2) * float("nan"), rows(3)], max_epochs=1)
    assert any("before its branches could be checked" in str(each.message) for each in caught)
