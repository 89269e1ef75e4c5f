"""Each private interface that padlight relies on.

Those of Lightning's loops, logs and launcher show in whole fits only: see `test_resuming`, `test_processes`,
`test_features` and `test_strategies`.
"""

import functools
import platform
import threading

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torchmetrics import SumMetric

from padlight import Budget, PaddedDataModule, compat, pad
from padlight.batching.padding.real_rows import real_rows
from padlight.compat import patches
from padlight.training import lightning_private

from support import Module, graphs, trainer


@pytest.mark.parametrize(
    "step", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x * x.tolist()[0], lambda x: x.numpy()]
)
def test_tracing_refuses_to_read_values(step):
    with pytest.raises(RuntimeError) as refusal:
        compat.trace_with_fake_tensors(lambda x: [step(x)], [torch.ones(3)])
    assert compat.needs_values(refusal.value) and not compat.needs_values(RuntimeError("another"))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="only export asks")
def test_torch_tells_which_operators_it_computes_by_others():
    assert compat.is_composite(torch.ops.aten.linear.default) and not compat.is_composite(torch.ops.aten.mm.default)


def test_a_module_reads_its_tensors_and_children_from_where_we_look():
    norm = nn.BatchNorm1d(2)
    parameters, buffers, attributes = compat.tensor_slots(norm)
    parameters["weight"], buffers["running_mean"], attributes["eps"] = 1, 2, 3
    assert (norm.weight, norm.running_mean, norm.eps) == (1, 2, 3)
    stack = nn.Sequential(norm)
    assert compat.children_of(stack) == {"0": norm}
    compat.children_of(stack)["0"] = 4
    assert stack[0] == 4


def test_a_heterogeneous_batch_can_be_told_its_number_of_graphs():
    batch = compat.empty_batch(HeteroData)
    compat.set_num_graphs(batch, 3)
    assert batch.clone().num_graphs == 3


def test_a_metric_names_its_states():
    metric = torchmetrics.MeanAbsoluteError()
    assert set(compat.state_names(vars(metric))) == set(metric.metric_state) != set()


def test_hooks_are_noticed():
    parameter = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([parameter], lr=1)
    before = compat.hooks_registered()
    assert not compat.has_gradient_hook(parameter) and not compat.has_step_hooks(optimizer)
    parameter.register_hook(torch.neg), optimizer.register_step_post_hook(print)
    assert compat.has_gradient_hook(parameter) and compat.has_step_hooks(optimizer)
    assert compat.hooks_registered() == before + 2


@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_the_node_that_accumulates_a_gradient_is_noticed(register):
    parameter = nn.Parameter(torch.ones(1))
    node = parameter.expand_as(parameter).grad_fn.next_functions[0][0]
    assert not compat.has_accumulator_hook(parameter)
    before = compat.hooks_registered()
    with getattr(node, register)(print):
        assert compat.hooks_registered() > before and compat.has_accumulator_hook(parameter)
    assert not compat.has_accumulator_hook(parameter)


def test_a_recurrent_layer_caches_its_weights_under_these_names():
    assert set(compat.SCRATCH_ATTRIBUTES) <= set(vars(nn.GRU(1, 1)))


def test_pyg_cuts_graphs_out_by_our_boundaries():
    batch = compat.empty_batch(Data)
    batch.x = torch.arange(5)
    compat.set_graph_boundaries(batch, {"x": torch.tensor([0, 2, 5])}, {"x": torch.tensor([0, 2])})
    assert isinstance(batch, Batch) and batch.get_example(1).x.tolist() == [0, 1, 2]


def test_a_batch_can_take_over_the_boundaries_of_another():
    stock, batch = Batch.from_data_list([Data(x=torch.ones(2)), Data(x=torch.zeros(1))]), compat.empty_batch(Data)
    batch.x = stock.x
    compat.copy_graph_boundaries(stock, batch)
    assert batch.get_example(1).x.tolist() == [0] and batch.num_graphs == 2


@pytest.mark.parametrize("kind", [Data, HeteroData])
def test_a_batch_can_become_another(kind):
    def batch_of(count):
        fields = {"x": torch.ones(2, 1)}
        return Batch.from_data_list([Data(**fields) if kind is Data else HeteroData(paper=fields)] * count)

    batch = batch_of(3)
    batch.old = 1
    compat.become(batch, batch_of(2))
    assert (batch.num_graphs, batch.num_nodes, batch.get_example(1).num_nodes) == (2, 4, 2) and "old" not in batch
    assert all(store._parent() is batch for store in batch.stores)


def test_a_batch_can_pass_for_one_graph():
    class Own(Data):
        pass

    batch = Batch.from_data_list([Own(x=torch.ones(2))] * 3)
    graph = compat.as_single_graph(batch)
    graph.batch_size = 5
    assert type(graph) is Own and graph.x is batch.x and (graph.batch_size, batch.batch_size) == (5, 3)
    compat.become(batch, graph)
    assert type(batch) is Own and batch.batch_size == 5


def test_a_metric_keeps_its_step_value_where_we_erase_it():
    metric = torchmetrics.MeanMetric()
    value = metric(torch.tensor(3.0))
    assert any(held is value for held in vars(metric).values())
    compat.forget_step_value(metric)
    assert not any(held is value for held in vars(metric).values()) and metric.compute() == 3


def test_autocast_shows_its_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert compat.autocast_dtypes() == {"cpu": torch.bfloat16}
    assert compat.autocast_dtypes() == {}


def test_vmap_can_be_kept_quiet(capfd, recwarn):
    with compat.batching_quietly():
        torch.vmap(torch.ops.aten.histc.default)(torch.ones(2, 3))
    assert not capfd.readouterr().err and not recwarn


@pytest.mark.skipif(torch.__version__ < "2.11", reason="CUDA graphs need torch 2.11")
def test_torch_can_be_told_that_a_capture_is_over():
    assert "_cuda_endAllocateToPool" in vars(torch._C)


def test_many_tensors_are_copied_in_one_call():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.long)]
    compat.copy_all(targets, [torch.ones(2), torch.tensor([2])])
    assert [target.tolist() for target in targets] == [[1, 1], [2]]


def test_lightning_keeps_these_where_we_look():
    module, run = L.LightningModule(), L.Trainer(detect_anomaly=True, logger=False)
    assert lightning_private.attached_trainer(module) is None
    module.trainer = run
    assert lightning_private.attached_trainer(module) is run and lightning_private.detects_anomalies(run)


def test_a_repeated_log_finds_lightnings_tally_and_leaves_it_as_it_was():
    skipped = []

    class Logging(BoringModel):
        def log(self, *args, **options):
            skipped.append(["to" in vars(tally) for tally in self.trainer._results.values()])
            super().log(*args, **options)

        def on_train_epoch_end(self):
            value = torch.tensor(self.current_epoch + 0.5)
            with lightning_private.leaving_tally_in_place(self, "epoch", value):
                self.log("epoch", value)
            skipped.append(["to" in vars(tally) for tally in self.trainer._results.values()])

    run = trainer(limit_train_batches=1, limit_val_batches=0)
    run.fit(Logging())
    assert skipped == [[], [False], [True], [False]] and run.callback_metrics["epoch"] == 1.5


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_each_loop_lets_us_cut_a_batch_before_the_first_hook(owner):
    def note(batch, dataloader_idx):
        seen.append(batch.num_graphs)
        return batch

    def loader():
        return torch.utils.data.DataLoader([graphs(3)], batch_size=None, collate_fn=lambda x: pad(x, Budget(50, 90, 8)))

    class Cutting(lightning_private.ReceivingBatches, L.LightningModule):
        _receive = staticmethod(real_rows)
        training_step = validation_step = test_step = predict_step = lambda self, batch: None

        def configure_optimizers(self):
            return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)

    class Loaders(L.LightningDataModule):
        train_dataloader = val_dataloader = test_dataloader = predict_dataloader = lambda self: loader()

    seen, run = [], trainer(max_epochs=1, num_sanity_val_steps=0)
    (Cutting if owner == "module" else Loaders).on_before_batch_transfer = lambda self, *args: note(*args)
    for stage in (run.fit, run.test, run.predict):
        stage(Cutting(), datamodule=Loaders())
    assert seen == [3] * 4


def test_a_trainer_can_be_taken_out_of_inference_mode():
    class Noting(L.LightningModule):
        def predict_step(self, batch):
            return torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    run = trainer()
    assert run.predict(Noting(), torch.utils.data.DataLoader([0])) == [(True, False)]
    lightning_private.evaluate_under_no_grad(run)
    assert run.predict(Noting(), torch.utils.data.DataLoader([0])) == [(False, False)]


def test_a_metric_computes_from_a_loaded_state_without_a_warning(recwarn):
    fed, fresh = SumMetric(), SumMetric()
    fed.update(3)
    compat.load_metric_state(fresh, fed.metric_state)
    assert fresh.compute() == 3 and not recwarn


def test_an_operator_mode_sees_operators():
    seen = []

    class Noting(compat.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Noting():
        x.neg()
    assert seen == [torch.ops.aten.neg.default]


def test_an_operators_arguments_get_their_names_and_defaults():
    named = compat.named_arguments(torch.ops.aten.mse_loss.default, ["a"], {"target": "b"})
    assert named == {"self": "a", "target": "b", "reduction": 1}


def test_an_operator_declares_what_it_writes():
    aten = torch.ops.aten
    operators = aten.add.Tensor, aten.t.default, aten.add_.Tensor, aten.sort.values
    assert [compat.writes_in_place(op) for op in operators] == [False, False, True, True]
    assert [compat.written_arguments(op) for op in operators] == [[], [], ["self"], ["values", "indices"]]
    assert [compat.results_written(op) for op in operators] == [[False], [False], [True], [True, True]]


def test_a_subclass_can_be_called_as_a_plain_tensor():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError

    assert compat.call_as_plain_tensors(torch.sum, [torch.ones(2).as_subclass(Refusing)], {}) == 2


def test_a_function_mode_can_be_shown_indexing():
    class Answering(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args, **kwargs):
            return "seen"

    weight, index, other = nn.Parameter(torch.ones(2)), torch.tensor([0]), torch.ones(2)
    with compat.indexing_seen_by_modes([weight, index]), Answering():
        found = weight[1], other[index]
    assert found == ("seen", "seen") and (type(weight), type(index)) == (nn.Parameter, torch.Tensor)


def test_a_trace_does_not_make_tensors_pass_for_sequences():
    trainer("static", max_steps=1).fit(Module(), PaddedDataModule(graphs(6)))
    assert torch.tensor([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]


def test_a_custom_function_is_found_behind_its_node():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    x = torch.ones(1, requires_grad=True)
    assert compat.custom_function_of(Same.apply(x).grad_fn) is Same
    assert compat.custom_function_of(x.neg().grad_fn) is None


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 5 * gradient


class WithSetup(Doubling):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


@pytest.mark.parametrize("kind", [Doubling, WithSetup])
def test_a_custom_function_can_be_intercepted_and_then_applied(kind):
    def apply(found, x):
        return found, compat.stock_apply(found, x)

    x, looked_up_early = torch.ones((), requires_grad=True), kind.apply
    with patches.CUSTOM_FUNCTIONS.attribute(compat.OWNER_OF_APPLY, "apply", lambda stock: classmethod(apply)):
        found, y = (looked_up_early if compat.APPLIES_IN_PYTHON else kind.apply)(x)
    assert found is kind and y == 2 and torch.autograd.grad(y, x) == (5,)
    assert compat.has_setup_context(kind) == (kind is WithSetup)


def test_batch_norms_share_a_forward_and_check_their_own_input():
    with patches.BATCH_NORM.attribute(compat.BATCH_NORM, "forward", lambda stock: lambda layer, x: "ours"):
        assert {kind(2)(None) for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)} == {"ours"}
    compat.check_input_of_batch_norm(nn.BatchNorm1d(2), torch.ones(1, 2))
    with pytest.raises(ValueError, match="expected 4D input"):
        compat.check_input_of_batch_norm(nn.BatchNorm2d(2), torch.ones(1, 2))


def test_a_tensor_counts_its_writes():
    x = torch.ones(3)
    before = compat.version_of(x)
    assert x.sum() == 3 and compat.version_of(x) == before
    x[:1].zero_()
    assert compat.version_of(x) != before
    with torch.inference_mode():
        assert compat.version_of(torch.ones(3)) is None and compat.version_of(3) is None


def test_a_subclass_can_do_without_storage():
    class Hollow(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise LookupError(func)

    x = compat.tensor_without_storage(Hollow, torch.ones((), dtype=torch.int8).expand(2**30, 2**20))
    assert (type(x), x.shape, x.dtype) == (Hollow, (2**30, 2**20), torch.int8)
    with pytest.raises(LookupError, match="neg"):
        x.neg()


def test_only_an_early_torch_lets_slicing_pass_function_modes_by():
    class Answering(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, *args, **kwargs):
            seen.append(func.__name__)
            return x

    x, seen = torch.ones(2), []
    with Answering():
        x[:1]
    assert ("__getitem__" not in seen) == compat.HAS_EARLY_SYMBOLS


@pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")
def test_compiled_code_reads_a_scatter_after_it_is_made():
    def step(rows, index, labels, mask):
        zeros = torch.zeros(33, 3)
        total = zeros.index_put([index[0]], rows, True) + zeros.index_put([index[1]], -rows, True)
        labelled = mask[:, None] & ~labels.isnan()
        return [total, labelled, torch.where(mask[:, None], labels, 0), torch.where(labelled, total - labels, 0)]

    inputs = [torch.randn(71, 3), torch.randint(33, (2, 71)), torch.randn(33, 3), torch.rand(33) > 0.3]
    compiled = compat.compile_with_inductor(compat.trace_with_fake_tensors(step, inputs), inputs)
    torch.testing.assert_close(list(compiled(*inputs)), step(*inputs))


@pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")
def test_compiled_code_is_cached_but_not_across_constants():
    from torch._dynamo.utils import counters

    def compiled(last):
        graph = compat.trace_with_fake_tensors(lambda x: [x @ torch.tensor([1.0] * 11 + [last])], [torch.ones(3, 12)])
        return compat.compile_with_inductor(graph, [torch.ones(3, 12)])(torch.ones(3, 12))[0].tolist()

    assert compiled(1.0) == [12] * 3
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    assert compiled(1.0) == [12] * 3 and counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    assert compiled(2.0) == [13] * 3


@pytest.mark.skipif(torch.__version__ < "2.1", reason="needs Inductor")
def test_code_is_compiled_for_fixed_sizes(monkeypatch):
    from torch._inductor import compile_fx

    def compile_inner(graph, inputs, **options):
        sizes.extend(size for each in inputs for size in getattr(each, "shape", [each]))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    sizes, inputs = [], [torch.ones(5, 7)]
    monkeypatch.setattr(compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=compile_inner))
    graph = compat.trace_with_fake_tensors(lambda x: [x.sin()], inputs)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        compat.compile_with_inductor(graph, inputs)
    assert list(map(type, sizes)) == [int, int]


def test_pyg_keeps_fields_and_stores_where_changes_are_looked_for():
    data, dataset = Data(x=torch.ones(1)), InMemoryDataset()
    assert data.stores[0]._mapping == {"x": data.x} and any(data.stores[0] is held for held in vars(data).values())
    assert {"transform", "_indices", "_data", "slices", "_data_list"} <= vars(dataset).keys()
    dataset.data, dataset.slices = dataset.collate([HeteroData(a={"num_nodes": n, "y": torch.ones(n)}) for n in (2, 3)])
    _, (store, slices) = compat.stores_with_slices(*compat.collated_storage_of(dataset))
    assert compat.stores_of([data]) == data.stores
    assert compat.collated_node_counts(store) == [2, 3] and slices["y"].tolist() == [0, 2, 5]
    assert compat.with_own_cache(dataset)[1].num_nodes == 3 and not compat.cached_graphs_of(dataset)


def test_lightning_counts_batches_and_finds_a_writers_indices_where_we_look():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *args):
            (loader,) = lightning_private.running_loaders(trainer)
            seen.append((batch_indices, len(loader), lightning_private.counted_and_due(trainer, 0)))

    seen, data = [], PaddedDataModule(pred_dataset=graphs(3), budget=Budget(50, 99, 2))
    trainer(callbacks=[Writer()], limit_predict_batches=2).predict(Module(), data)
    assert seen == [([0], 3, (2, 2)), ([1], 3, (2, 2))]


@pytest.mark.parametrize(
    "norm",
    [
        lambda w: w.norm(dim=-1),
        lambda w: torch.linalg.vector_norm(w[None], 3, (-3, -1)),
        lambda w: torch.ops.aten.norm(w, 2, [-1]),
        lambda w: torch.pairwise_distance(w, w.flip(0)),
    ],
)
def test_a_traced_norm_drops_a_last_dimension_of_size_one(norm):
    def step(w, b):
        return [norm(w), *torch.autograd.grad((norm(w) * b).square().sum(), [w, b])]

    given = [torch.randn(3, 1, requires_grad=True), torch.randn(3, requires_grad=True)]
    torch.testing.assert_close(compat.trace_with_fake_tensors(step, given)(*given), step(*given))


def test_a_traced_tensor_has_the_dtype_of_the_number_that_fills_it():
    def step(x):
        seen.extend(torch.full((), value).dtype for value in (1, True, 1.0))
        return [x + 1]

    seen = []
    compat.trace_with_fake_tensors(step, [torch.ones(2)])
    assert seen == [torch.long, torch.bool, torch.float32]


def test_a_block_outside_of_traces_has_real_tensors_and_leaves_no_node():
    def step(x):
        with compat.outside_of_traces():
            seen.append(torch.arange(4).sum().item())
        return [x + 1]

    seen = []
    graph = compat.trace_with_fake_tensors(step, [torch.ones(2)]).graph
    assert seen == [6]
    assert [node.op for node in graph.nodes] == ["placeholder", "call_function", "output"]


def test_operator_modes_can_be_suspended():
    class Refusing(compat.OperatorMode):
        def __torch_dispatch__(self, *args, **kwargs):
            raise AssertionError

    with Refusing(), compat.without_operator_modes():
        found = torch.ones(2).tolist()
    assert found == [1, 1]


@pytest.mark.slow
@pytest.mark.skipif(not compat.CAN_COMPILE or platform.machine() != "x86_64", reason="needs Inductor's vector loops")
def test_inductor_leaves_loops_over_indices_scalar_and_compiles_its_files_side_by_side(tmp_path, monkeypatch):
    from torch._inductor import cpp_builder, cpu_vec_isa

    def probe():
        probing.append(threading.current_thread() is threading.main_thread())
        return valid()

    def run(command, **options):
        in_main_thread[threading.current_thread() is threading.main_thread()].append(command)
        stock(command, **options)

    in_main_thread, stock = {True: [], False: []}, cpp_builder.run_compile_cmd
    monkeypatch.setattr(cpp_builder, "run_compile_cmd", run)
    probing, valid = [], cpu_vec_isa.valid_vec_isa_list
    monkeypatch.setattr(cpu_vec_isa, "valid_vec_isa_list", probe)

    def step(x, index):
        return [index.clamp(0, 63) + 1, x.relu()]

    inputs = [torch.randn(64, 32), torch.arange(640)]
    graph = compat.trace_with_fake_tensors(step, inputs)
    compat.build_library(graph, inputs, compat.inductor_options(False, True, False), tmp_path)
    code = "".join(path.read_text() for path in tmp_path.glob("*.cpp"))
    assert "Vectorized<float>::loadu" in code and "VectorizedN<int64_t" not in code
    aside = [command for command in in_main_thread[False] if str(tmp_path) in command]  # The probes' lie elsewhere.
    assert len(aside) == 1 and "wrapper.cpp" in aside[0]
    assert probing == [False]


@pytest.mark.skipif(not compat.CAN_COMPILE, reason="older versions always get a no")
def test_the_quick_test_of_layouts_accepts_only_tensors_that_are_alike():
    first, second = torch.ones(2, 3), torch.ones(4)
    are_alike = compat.laid_out_like([first, second])

    assert are_alike(first, second) and are_alike(first + 1, second)
    others = [torch.ones(3, 2), torch.ones(3, 2).t(), first.double(), first.to("meta"), first.to_sparse_csr(), None]
    for other in (*others, first.clone().requires_grad_(), torch.nn.Parameter(first, requires_grad=False)):
        assert not are_alike(other, second)
    first.data = torch.ones(5)
    assert not are_alike(first, second)
    assert not compat.laid_out_like([others[4]])(others[4])
