"""A step for the CPU is built once, and found again only where it computes the same."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import global_add_pool

from padlight import compat, create_dataloader
from padlight.runtimes import library
from padlight.runtimes.compile import compile_graph, rewrite_and_compile, runs_serially
from padlight.runtimes.rewrites import products

from support import Module, close, trainer

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="compiling needs torch 2.11")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "cache_folder", lambda: str(tmp_path))
    return tmp_path / "padlight"


@pytest.fixture
def built(folder, monkeypatch):
    """The graphs that a stand-in for the compiler has built."""
    graphs = []

    def build(graph, examples, options, scratch):
        scratch.mkdir()
        path = scratch / "any.so"
        path.write_text(str(len(graphs)))
        graphs.append(graph)
        return [path]

    monkeypatch.setattr(compat, "build_library", build)
    monkeypatch.setattr(compat, "load_library", lambda path: lambda inputs: graphs[int(path.read_text())](*inputs))
    monkeypatch.setattr(compat, "compile_with_inductor", lambda graph, *_: "in Python")
    return graphs


def compiled(step, *inputs):
    return rewrite_and_compile(compat.trace_with_fake_tensors(step, list(inputs)), list(inputs))


def weighted(last=1.0, x=None):
    return compiled(lambda x: [x @ torch.tensor([1.0] * 11 + [last])], torch.ones(3, 12) if x is None else x)


def test_a_library_is_built_again_for_other_constants_layouts_and_settings(built, monkeypatch):
    assert [weighted(last)(torch.ones(3, 12))[0][0] for last in (1.0, 1.0, 2.0)] == [12, 12, 13] and len(built) == 2
    weighted(x=torch.ones(12, 3).t())
    with torch._inductor.config.patch(fallback_random=True):
        weighted()
    with torch.compiler.config.patch(force_disable_caches=True):
        weighted(), weighted()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    weighted()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"}, raising=False)
    weighted()
    assert len(built) == 8


@pytest.mark.parametrize(("rows", "threads", "is_serial"), [(100, 2, True), (9000, 2, False), (9000, 1, True)])
def test_only_a_large_step_on_several_threads_sorts_for_its_sums(built, monkeypatch, rows, threads, is_serial):
    def step(x, index):
        spread = index.view(-1, 1).expand_as(x)
        return [x.scatter_add(0, spread, x), x.scatter_add(0, spread, -x)]

    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    compiled(step, torch.ones(rows, 32), torch.arange(rows))
    assert ("_segments" not in built[0].code) == is_serial


def test_a_users_operator_and_a_failed_build_are_left_to_inductors_python(built, folder, monkeypatch):
    double = torch.library.custom_op("tests::double", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    double.register_fake(torch.empty_like)
    assert compiled(lambda x: [double(x)], torch.ones(3)) == "in Python" and not built
    monkeypatch.setattr(compat, "build_library", lambda *_: 1 / 0)
    assert weighted() == "in Python" and not list(folder.iterdir())


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
@pytest.mark.parametrize("name", ["step.so", "checksum"])
def test_a_library_whose_file_has_gone_or_is_cut_short_is_built_again(built, folder, name, damage):
    weighted()
    damage(next(folder.iterdir()) / name)
    assert weighted()(torch.ones(3, 12))[0][0] == 12 and len(built) == 2


def test_of_two_processes_that_build_at_once_the_first_wins(built, folder, monkeypatch):
    build = compat.build_library

    def overtaken(*args):
        monkeypatch.setattr(compat, "build_library", build)
        weighted()
        return build(*args)

    monkeypatch.setattr(compat, "build_library", overtaken)
    assert weighted()(torch.ones(3, 12))[0][0] == 12
    assert [(each / library._FILE).read_text() for each in folder.iterdir()] == ["0"]


def use_onednn(monkeypatch, vectors):
    monkeypatch.setattr(products, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(products, "_ONEDNN_WORK", 1 << 16)
    monkeypatch.setattr(compat, "processor", lambda: {vectors: True})


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_library_calls_onednn_itself_on_operands_of_any_layout(folder, monkeypatch, capfd):
    def step(x, weight):
        own, doubled = weight[:, 48:], x * 2
        joined = torch.cat([x, doubled], 1)
        return [x.mm(own), x.mm(own.t()), joined.mm(weight.t()), x.t().mm(doubled), joined[:, :32].t().mm(x), joined]

    use_onednn(monkeypatch, "avx512_f")
    given = [torch.randn(301, 48), torch.randn(48, 96)]
    run = rewrite_and_compile(compat.trace_with_fake_tensors(step, given), given)
    assert [len(list(folder.glob(f"*/step.{kind}"))) for kind in ("so", "json")] == [1, 0]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        close(run(*given), step(*given), 1e-3)
    calls = [line for line in capfd.readouterr().out.splitlines() if ",exec,cpu,inner_product," in line]
    assert len(calls) == 5 and not any(",ref:" in line for line in calls)  # That kernel is the one for gaps.


def test_a_real_library_writes_its_inputs_and_never_misreads_their_layout(folder, monkeypatch):
    def step(x, weight, total):
        total += x.sum(0)
        return [x.mm(weight) * torch.tensor([2.0, -1.0] * 64)]

    use_onednn(monkeypatch, "avx2")
    x, weight, total = torch.randn(1100, 128), torch.randn(128, 128), torch.zeros(256)[::2]
    graph = compat.trace_with_fake_tensors(step, [x, weight, total])
    for node in list(graph.graph.nodes)[3:-1]:  # Each pass makes its values in a mode of its own.
        with compat.without_values():
            node.meta["val"] = torch.empty_strided(node.meta["val"].shape, node.meta["val"].stride())
    run = rewrite_and_compile(graph, [x, weight, total])
    assert len(list(folder.glob("*/step.so"))) == 1
    assert len(list(folder.glob("*/step.json"))) == torch.backends.mkldnn.is_available()  # It names our operator.
    close(run(x, weight, total), step(x, weight, total.clone()), 1e-3)
    for given in [(x, weight.t(), total), (x, weight, torch.zeros(128))]:
        with pytest.warns(UserWarning, match="other strides"):
            close(run(*given), step(*given[:2], total.clone()), 1e-3)
    close([total, given[2]], [2 * x.sum(0), x.sum(0)], 1e-3)


@pytest.mark.slow
@pytest.mark.rotated
def test_tensors_that_are_not_dense_get_a_library_of_their_own(folder):
    def step(x):
        return [x.sum(1)]

    for x in (torch.ones(1, 4).expand(6, 4), torch.ones(6, 8)[:, 2:6], torch.ones(6, 4)):
        run = compile_graph(compat.trace_with_fake_tensors(step, [x]), [x], 0, False, False)
        other = torch.randn(48).as_strided(x.shape, x.stride())
        close(run(other), step(other), 1e-5)
    assert len(list(folder.iterdir())) == 3


def test_a_sum_in_half_precision_is_left_to_torch():
    def pooled(x, index):
        return [x.new_zeros(2, 16).scatter_add(0, index.view(-1, 1).expand_as(x), x)]

    for dtype, is_serial in [(torch.float32, True), (torch.bfloat16, False), (torch.float16, False)]:
        inputs = [torch.ones(9, 16, dtype=dtype), torch.zeros(9, dtype=torch.int64)]
        assert runs_serially(compat.trace_with_fake_tensors(pooled, inputs)) == is_serial


@pytest.mark.parametrize(
    ("capability", "row", "bits"),
    [("AVX512", (4, 8), 256), ("AVX512", (4, 16), None), ("AVX512", (), None), ("SVE256", (4, 8), None)],
)
def test_narrow_messages_get_narrow_vectors_where_the_processor_has_both(monkeypatch, capability, row, bits):
    def summed(messages, weights, index):
        return [each.new_zeros(2, *each.shape[1:]).index_add(0, index, each) for each in (weights, messages)]

    found = {}
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr("padlight.runtimes.compile.compile_library", lambda *args: found.update(args[2]))
    inputs = [torch.ones(9, *row), torch.ones(9, *row[:1]), torch.zeros(9, dtype=torch.int64)]
    rewrite_and_compile(compat.trace_with_fake_tensors(summed, inputs), inputs)
    assert found and found.get("cpp.simdlen") == bits


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_graph_after_small_ones_is_pooled_in_bfloat16_as_in_stock(threads):
    class Pooling(Module):
        def validation_step(self, batch):
            self.log("most", global_add_pool(self.net(batch.x).sigmoid(), batch.batch).float().max(), reduce_fx="max")

    module, before = Pooling(torch.nn.Linear(4, 16), dtype=torch.float32), torch.get_num_threads()
    data = [Data(x=torch.rand(nodes, 4), y=torch.ones(1, 1)) for nodes in [20] * 4 + [1500] + [20] * 3]
    loader = create_dataloader(data, batch_size=4)
    torch.set_num_threads(threads)
    try:
        runs = (trainer(runtime, precision="bf16-mixed") for runtime in ("compiled", "eager"))
        found, expected = (run.validate(module, loader, verbose=False)[0]["most"] for run in runs)
    finally:
        torch.set_num_threads(before)
    assert expected > 512 and found == pytest.approx(expected, rel=0.01)


FIT = """
import sys, torch, padlight, support
torch.manual_seed(0)
module = support.Module()
support.trainer("compiled").fit(module, padlight.PaddedDataModule(support.graphs(10), support.graphs(10), batch_size=5))
print("torch._inductor.compile_fx" in sys.modules, module.net.conv.lin.weight.sum().item())
"""


@pytest.mark.slow
@pytest.mark.rotated
def test_a_second_run_gives_the_same_weights_without_importing_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    command, tests = [sys.executable, "-c", FIT], Path(__file__).parents[1]
    first, second = (subprocess.check_output(command, cwd=tests, text=True).split()[-2:] for _ in range(2))
    assert (first[0], second[0], first[1]) == ("True", "False", second[1])
