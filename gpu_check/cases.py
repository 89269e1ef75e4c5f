"""What a GPU has to confirm of the CUDA runtime. Without one, the same cases run on the doubles of tests/.

The oracle is stock PyG, on the same device and the same graphs in the same order. pytest.ini makes a fallback an error.
"""

import copy
import itertools
from importlib import import_module
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch_geometric
import torch_geometric.nn as gnn
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj, to_dense_batch

import padlight
from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import step_of
from padlight.lowering.tensor import Padded
from padlight.runtimes.captures import CudaGraphs
from padlight.runtimes.cuda import CudaRuntime

from cuda_double import RecordedGraphs, Traffic, host_work_on_meta

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH = 16
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
on_both_paths = pytest.mark.parametrize("path", ["planned", "built"])


class CountedGraphs(CudaGraphs):
    replays = 0

    def capture(self, work):
        replay, outputs = super().capture(work)

        def counted():
            self.replays += 1
            replay()

        return counted, outputs


class Captured(padlight.StaticStrategy):
    def make_runtime(self):
        self.graphs = CountedGraphs(self.root_device) if ON_GPU else RecordedGraphs()
        return CudaRuntime(self.compile and ON_GPU, self.graphs)


def graphs(count, missing=False):
    generator, made = torch.Generator().manual_seed(0), []
    for number, size in enumerate(torch.randint(3, 12, (count,), generator=generator).tolist()):
        x, edges = torch.randn(size, 4, generator=generator), torch.randint(size, (2, 2 * size), generator=generator)
        y = x[:, :1].mean(0, keepdim=True) + 1
        made.append(Data(x=x, edge_index=edges, y=y * torch.nan if missing and number % 5 == 0 else y))
    return made


class Net(nn.Module):
    """``call(layer, h, batch)`` gives a row for each graph."""

    def __init__(self, layer, call):
        super().__init__()
        self.first, self.layer, self.call, self.head = nn.Linear(4, WIDTH), layer, call, nn.Linear(WIDTH, 1)

    def forward(self, batch):
        return self.head(self.call(self.layer, self.first(batch.x).tanh(), batch))


def pooled(h, batch):
    return gnn.global_mean_pool(h.tanh(), batch.batch)


def convolved(layer, h, batch):
    return pooled(layer(h, batch.edge_index), batch)


def gcn(after=None):
    # A bias before BatchNorm has a gradient of pure rounding, which Adam would blow up.
    layers = nn.ModuleList([gnn.GCNConv(WIDTH, WIDTH, bias=False), after or nn.BatchNorm1d(WIDTH)])
    return Net(layers, lambda both, h, batch: pooled(both[1](both[0](h, batch.edge_index)), batch))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.001, eps=1e-4)


class Module(padlight.MaskedStepMixin, L.LightningModule):
    def __init__(self, net, optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = net, optimizer

    def forward(self, batch):
        return self.net(batch)

    def configure_targets(self):
        return padlight.Target("y", "graph", nn.MSELoss(), metrics={"mae": torchmetrics.MeanAbsoluteError()})

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Steps(L.Callback):
    """Keeps each step's graphs and loss. Looking into a batch is what has it built."""

    def __init__(self):
        self.ids, self.losses, self.built = [], [], 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        batches = batch if isinstance(batch, list) else [batch]
        self.built += sum(step_of(each) is None for each in batches)
        self.ids += [padding_of(each).ids.tolist() for each in batches]
        self.losses += [
            each["loss"] if isinstance(each, dict) else each for each in outputs.get("micro_batches", [outputs])
        ]


class Looking(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        assert all(each.x.device.type == DEVICE for each in (batch if isinstance(batch, list) else [batch]))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def fit(module, data, path="planned", iterations=1, compile=False, callbacks=(), ckpt_path=None, **options):
    """Train in batches of four, and require that the steps took ``path``."""
    steps, strategy = Steps(), Captured(compile, iterations)
    callbacks = [steps, *callbacks, *[Looking()] * (path == "built")]
    options = {"max_epochs": 1, "num_sanity_val_steps": 0, **QUIET, **options}
    trainer = L.Trainer(accelerator=DEVICE, devices=1, strategy=strategy, callbacks=callbacks, **options)
    trainer.fit(module, padlight.PaddedDataModule(data, graphs(16), batch_size=4), ckpt_path=ckpt_path)
    assert {"planned": steps.built <= iterations + 1, "built": steps.built == len(steps.ids), "any": True}[path]
    return trainer, steps


def flat(net):
    return torch.cat([each.detach().flatten().double().cpu() for each in net.parameters()])


def assert_stock_agrees(module, start, data, updates, tolerance=1e-3, dtype=None):
    """Train ``start`` on the graphs of each update. The tolerance is a share of the way that the weights have come."""

    stock = copy.deepcopy(start).to(DEVICE)
    optimizer, losses = module.make_optimizer(stock.parameters()), []
    scaler = torch.amp.GradScaler(DEVICE, init_scale=256, enabled=dtype == torch.float16)
    for ids in updates:
        batch = Batch.from_data_list([data[number] for number in ids]).to(DEVICE)
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            losses.append(nn.functional.mse_loss(stock(batch)[~batch.y.isnan()], batch.y[~batch.y.isnan()]))
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (flat(module.net) - flat(stock)).norm() < tolerance * (flat(stock) - flat(start)).norm()
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(dict(module.net.named_buffers()), dict(stock.named_buffers()), **close)
    return stock, torch.stack(losses).detach()


def assert_trains_as_stock(net, count=48, optimizer=sgd, tolerance=1e-3, dtype=None, is_captured=True, **options):
    module, data = Module(copy.deepcopy(net), optimizer), graphs(count)
    trainer, steps = fit(module, data, **options)
    stock, losses = assert_stock_agrees(module, net, data, steps.ids, tolerance, dtype)
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(torch.stack(steps.losses), losses, **close)
    held_out = Batch.from_data_list(graphs(16)).to(DEVICE)
    error = (stock.eval()(held_out) - held_out.y).abs().mean()
    torch.testing.assert_close(trainer.callback_metrics["val_mae"], error.detach(), **close)
    # A call of each length, on each path, has one step of warm-up.
    assert trainer.strategy.graphs.replays >= trainer.global_step - 3 if is_captured else True
    return steps


@pytest.mark.parametrize(
    ("path", "iterations", "compile"),
    [("planned", 1, True), ("planned", 16, True), ("built", 1, True), ("planned", 1, False), ("built", 4, False)],
)
def test_150_captured_steps_equal_stock(path, iterations, compile):
    steps = assert_trains_as_stock(gcn(), 208, path=path, iterations=iterations, compile=compile, max_epochs=3)
    assert len(steps.ids) >= 150


def test_a_dataset_that_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(CudaGraphs if ON_GPU else RecordedGraphs, "free_bytes", lambda self: 0)
    assert_trains_as_stock(gcn(), optimizer=adam, iterations=4, max_epochs=4)


class Steady(L.Callback):
    """From step 50 to step 60, the host must not wait for the device."""

    def __init__(self):
        self.traffic, self.has_watched = None, False

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 10 and not ON_GPU:
            self.traffic = Traffic(trainer.strategy.graphs, module).start()
        if batch_idx == 50:  # The logger has read the values of the step before.
            torch.cuda.set_sync_debug_mode("error") if ON_GPU else self.traffic.reads.clear()
        if batch_idx == 60:
            self.on_exception()
            assert ON_GPU or not self.traffic.reads, f"synchronizing: {self.traffic.reads}"
            self.has_watched = True

    def on_exception(self, *args):
        torch.cuda.set_sync_debug_mode("default") if ON_GPU else self.traffic and self.traffic.stop()


@pytest.mark.parametrize(("path", "iterations"), [("planned", 1), ("planned", 4), ("built", 1)])
def test_steps_50_to_60_do_not_wait_with_a_progress_bar(path, iterations, tmp_path, monkeypatch):
    monkeypatch.setattr("padlight.batching.padding.steps._MOST_STEPS", 8)  # So that some of them gather.
    steady, options = Steady(), {"enable_progress_bar": True, "logger": CSVLogger(tmp_path), "limit_val_batches": 0}
    trainer, _ = fit(Module(gcn(), adam), graphs(252 * iterations), path, iterations, callbacks=[steady], **options)
    assert steady.has_watched and trainer.progress_bar_metrics["train_loss_step"] > 0


def test_a_step_that_waits_is_noticed():
    reading = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda t, m, outputs, *_: outputs["loss"].item())
    with pytest.raises((RuntimeError, AssertionError), match="synchronizing"):
        fit(Module(gcn()), graphs(252), callbacks=[Steady(), reading])


@pytest.mark.parametrize(("path", "iterations", "compile"), [("planned", 4, True), ("built", 1, False)])
def test_dropout_differs_between_replays(path, iterations, compile):
    module = Module(gcn(nn.Dropout(0.5)), lambda parameters: torch.optim.SGD(parameters, lr=0.0))
    trainer, steps = fit(module, graphs(1) * 96, path, iterations, compile)
    losses = torch.stack(steps.losses).sort().values
    # With one graph and fixed weights, only the draws tell two steps apart by more than rounding.
    assert trainer.strategy.graphs.replays >= 4 and (losses.diff() > 1e-5).sum() >= len(losses) - 3


@on_both_paths
def test_a_resumed_run_equals_stock(path, tmp_path):
    start, data = gcn(), graphs(48)
    trainer, before = fit(Module(copy.deepcopy(start), adam), data, path, max_epochs=2, max_steps=17)
    trainer.save_checkpoint(tmp_path / "17.ckpt")
    resumed = Module(gcn(), adam)
    trainer, after = fit(resumed, data, path, max_epochs=3, ckpt_path=tmp_path / "17.ckpt")
    assert sorted(itertools.chain(*before.ids, *after.ids)) == sorted([*range(48)] * 3)
    assert trainer.strategy.graphs.replays >= len(after.ids) - 2
    assert_stock_agrees(resumed, start, data, before.ids + after.ids)


@pytest.mark.parametrize(
    ("name", "path"), [("fp16", "planned"), ("bf16", "planned"), ("bf16", "built"), ("tf32", "planned")]
)
def test_lower_precision(name, path):
    options = {"tolerance": 0.02}
    if name == "fp16":
        plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=256))
        options.update(dtype=torch.float16, plugins=[plugin])
    elif name == "bf16":
        options.update(dtype=torch.bfloat16, precision="bf16-mixed", tolerance=0.05)
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    try:
        assert_trains_as_stock(gcn(), path=path, compile=path == "planned", **options)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_max_min_and_mul_with_torch_scatter_installed(monkeypatch):
    """If it is not, a stand-in takes its place, which a trace cannot follow either."""
    calls = []

    def scatter(src, index, dim, dim_size, reduce):
        calls.append(src.detach().cpu().numpy().sum().item())
        blank = src.new_full((dim_size, src.size(1)), float(reduce == "mul"))
        kind = {"mul": "prod", "max": "amax", "min": "amin"}[reduce]
        return blank.scatter_reduce(dim, index[:, None].expand_as(src), src, kind, include_self=reduce == "mul")

    if not (ON_GPU and torch_geometric.typing.WITH_TORCH_SCATTER):
        monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", True)
        monkeypatch.setattr(
            import_module("torch_geometric.utils._scatter"), "torch_scatter", SimpleNamespace(scatter=scatter)
        )
        monkeypatch.setattr(Padded, "is_cuda", True)

    def call(layers, h, batch):
        h = sum(layer(h, batch.edge_index) for layer in layers)
        return gnn.global_max_pool(h, batch.batch)

    layers = [gnn.EdgeConv(nn.Linear(2 * WIDTH, WIDTH)), gnn.SimpleConv("min"), gnn.SimpleConv("mul")]
    assert_trains_as_stock(Net(nn.ModuleList(layers), call))


def test_grouped_products_with_pyg_lib_installed(monkeypatch):
    def grouped_matmul(inputs, weights, biases):
        assert not any(isinstance(each, Padded) for each in inputs), "an extension cannot take padded tensors"
        return [x @ weight + bias for x, weight, bias in zip(inputs, weights, biases)]

    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", True)
    if not torch_geometric.typing.WITH_GMM:
        monkeypatch.setattr(torch_geometric.typing, "WITH_GMM", True)
        library = SimpleNamespace(ops=SimpleNamespace(grouped_matmul=grouped_matmul))
        monkeypatch.setattr(import_module("torch_geometric.nn.dense.linear"), "pyg_lib", library)
    layer = gnn.HeteroDictLinear({"a": WIDTH, "b": WIDTH}, WIDTH)
    assert_trains_as_stock(Net(layer, lambda f, h, batch: pooled(sum(f({"a": h, "b": h * h}).values()), batch)))


CONSTANTS = {"scale": torch.linspace(1, 2, WIDTH)}


def first_batch():
    return next(iter(padlight.create_dataloader(graphs(8), batch_size=4)))


def test_a_cpu_tensor_in_a_global_is_named_and_the_step_runs_without_a_capture():
    net = Net(None, lambda _, h, batch: pooled(h * CONSTANTS["scale"].to(h.device), batch))
    assert "_to_copy" in host_work_on_meta(net, first_batch())
    if ON_GPU:
        with pytest.warns(UserWarning, match="_to_copy.* works on a CPU tensor"):
            assert_trains_as_stock(net, is_captured=False)


@pytest.mark.parametrize("is_noticed", [True, False], ids=["noticed", "unnoticed"])
def test_a_step_that_waits_runs_without_a_capture_and_the_next_capture_works(is_noticed, monkeypatch):
    kind = CudaGraphs if ON_GPU else RecordedGraphs
    if not is_noticed:  # So that the capture fails.
        monkeypatch.setattr(kind, "warm_up", lambda self, work, stock=kind.warm_up: (stock(self, work)[0], False))

    def call(layer, h, batch):
        return pooled(h @ torch.linalg.inv(layer.weight / 4 + torch.eye(WIDTH, device=h.device)), batch)

    with pytest.warns(UserWarning, match="could not capture.*waits for the GPU"):
        assert_trains_as_stock(Net(nn.Linear(WIDTH, WIDTH, bias=False), call), is_captured=False)
    test_dropout_differs_between_replays("planned", 1, False)


@pytest.mark.parametrize("compile", [True])
@pytest.mark.parametrize("name", ["GatedGraphConv", "Set2Set"])
def test_recurrent_layers(name, compile):
    """Without cuDNN, CUDA has fused cells that a CPU never meets."""
    gated = name == "GatedGraphConv"
    net = Net(gnn.GatedGraphConv(WIDTH, 2), convolved) if gated else Net(gnn.aggr.Set2Set(WIDTH, 2), aggregated)
    assert_trains_as_stock(net, compile=compile)


def by_forces(layer, h, batch):
    with torch.enable_grad():
        pos, (row, col) = batch.x.detach().requires_grad_(), batch.edge_index
        energy = layer((pos[row] - pos[col]).square()).tanh().sum()
        (forces,) = torch.autograd.grad(energy, pos, create_graph=True)
    return pooled(h * forces.square().sum(1, keepdim=True).tanh(), batch)


@pytest.mark.parametrize("compile", [True])
def test_forces(compile):
    assert_trains_as_stock(Net(nn.Linear(4, 3), by_forces), compile=compile, inference_mode=False)


@pytest.mark.parametrize("compile", [True])
def test_a_sampled_graph(compile):
    class Sampled(Module):
        def forward(self, batch):
            return self.net(batch.x, batch.edge_index)

        def configure_targets(self):
            return padlight.Target("y", "node", nn.MSELoss())

    graph = Data(x=torch.randn(400, 4), edge_index=torch.randint(400, (2, 2000)), y=torch.randn(400, 1))
    start, served = gnn.GraphSAGE(4, WIDTH, 2, 1), {"num_neighbors": [4, 3], "batch_size": 16}
    module, strategy = Sampled(copy.deepcopy(start)), Captured(compile)
    trainer = L.Trainer(accelerator=DEVICE, devices=1, strategy=strategy, max_epochs=1, **QUIET)
    trainer.fit(module, padlight.PaddedNodeDataModule(graph, torch.arange(320), **served))
    loader = trainer.train_dataloader
    loader.sampler.set_epoch(0)
    stock = copy.deepcopy(start).to(DEVICE)
    optimizer = sgd(stock.parameters())
    for batch in (real_rows(each).to(DEVICE) for each in loader):
        optimizer.zero_grad()
        nn.functional.mse_loss(stock(batch.x, batch.edge_index)[batch.seed_mask], batch.y[batch.seed_mask]).backward()
        optimizer.step()
    assert (flat(module.net) - flat(stock)).norm() < 1e-3 * (flat(stock) - flat(start)).norm()
    assert strategy.graphs.replays >= len(loader) - 3


def test_clipping_a_changing_momentum_and_a_hook_on_data_keep_the_capture():
    class Cycling(Module):
        def configure_optimizers(self):
            optimizer = adam(self.parameters())
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 24)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

        def on_train_batch_end(self, *args):
            self.net.head.weight.data = self.net.head.weight.data.clamp(-0.2, 0.2)

    start, data = gcn(), graphs(96)
    module, stock = Cycling(copy.deepcopy(start)), Cycling(copy.deepcopy(start)).to(DEVICE)
    trainer, steps = fit(module, data, gradient_clip_val=0.1)
    (optimizer,), (schedule,) = stock.configure_optimizers()
    for batch in (Batch.from_data_list([data[number] for number in ids]).to(DEVICE) for ids in steps.ids):
        optimizer.zero_grad()
        nn.functional.mse_loss(stock.net(batch), batch.y).backward()
        nn.utils.clip_grad_norm_(stock.parameters(), 0.1)
        optimizer.step()
        schedule["scheduler"].step()
        stock.on_train_batch_end()
    assert (flat(module) - flat(stock)).norm() < 1e-3 * (flat(stock) - flat(start)).norm()
    assert trainer.strategy.graphs.replays >= 20


def test_a_fit_leaves_no_memory_behind():
    kept = [fit(Module(gcn(), adam), graphs(48))]
    before = torch.cuda.memory_allocated() if ON_GPU else 0
    kept.append(fit(Module(gcn(), adam), graphs(4800), limit_train_batches=12))
    graphs_in_use = kept[1][0].strategy.graphs
    assert not (graphs_in_use.sharing if ON_GPU else graphs_in_use.alive)
    assert not ON_GPU or torch.cuda.memory_allocated() - before < 200_000  # The dataset has five times that.


def densely(layer, h, batch):
    x, mask = to_dense_batch(h, batch.batch)
    return layer(x, to_dense_adj(batch.edge_index, batch.batch), mask).sum(1) / 8


def typed(layer, h, batch):
    return pooled(layer({"a": h}, {("a", "to", "a"): batch.edge_index})["a"], batch)


def aggregated(layer, h, batch):
    return layer(h, batch.batch)[:, :WIDTH]


def with_host_tensors(_, h, batch):
    weights, columns = torch.linspace(1, 2, WIDTH).to(h.device), torch.arange(WIDTH).flip(0)
    return pooled(h[:, columns] * weights + torch.ones(h.size(0), 1).cumsum(1).to(h.device), batch)


LAYERS = {
    "HGTConv": lambda: Net(gnn.HGTConv(WIDTH, WIDTH, (["a"], [("a", "to", "a")]), heads=2), typed),
    "DenseGCNConv": lambda: Net(gnn.DenseGCNConv(WIDTH, WIDTH), densely),
    "DenseGATConv": lambda: Net(gnn.DenseGATConv(WIDTH, WIDTH), densely),
    "HypergraphConv": lambda: Net(gnn.HypergraphConv(WIDTH, WIDTH), convolved),
    "SortAggregation": lambda: Net(gnn.aggr.SortAggregation(2), aggregated),
    "SetTransformerAggregation": lambda: Net(gnn.aggr.SetTransformerAggregation(WIDTH, heads=2), aggregated),
    "ChebConv": lambda: Net(gnn.ChebConv(WIDTH, WIDTH, 2), convolved),
    "constants": lambda: Net(None, with_host_tensors),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_makes_host_tensors_keeps_its_graph(name):
    assert host_work_on_meta(LAYERS[name](), first_batch()) is None
    assert_trains_as_stock(LAYERS[name](), path="any")


@pytest.mark.parametrize("path", ["planned", "lazy", "built"])
def test_accumulation_equals_stock_and_waits_only_if_a_hook_sees_the_batch(path):
    class Lazy(torch.utils.data.Dataset):
        def __len__(self):
            return len(data)

        def __getitem__(self, index):
            return data[index]

    start, data, steady = gcn(nn.Identity()), graphs(264, missing=True), Steady()
    module, watching = Module(copy.deepcopy(start)), [steady] * (path != "built")
    given = (Lazy(), "any") if path == "lazy" else (data, path)
    trainer, steps = fit(module, *given, callbacks=watching, accumulate_grad_batches=3)
    updates = [list(itertools.chain(*steps.ids[first : first + 3])) for first in range(0, len(steps.ids), 3)]
    assert_stock_agrees(module, start, data, updates)
    assert steady.has_watched == bool(watching) and trainer.strategy.graphs.replays >= 60
