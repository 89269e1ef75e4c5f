"""The kernels of a training step on an H100, as Inductor's scheduler plans them. It needs no GPU, and times nothing.

python benchmarks/kernels.py
python benchmarks/kernels.py --models gine gat --each

A product counts once, although cuBLAS may split it. The update and the copies around the step are not counted.
"""

import argparse
from collections import Counter
from copy import deepcopy
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from host import QUIET, IdleGraphs, quieten
from torch._guards import detect_fake_mode
from torch._inductor import config, scheduler
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from workloads import MODELS, Padded, molecules, save_molecules

import padlight
from padlight import compat
from padlight.runtimes import compile as compiling
from padlight.runtimes.cuda import CudaRuntime
from padlight.runtimes.rewrites import kernels as rewrites

CPU, META, GPU = torch.device("cpu"), torch.device("meta"), torch.device("cuda", 0)
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
KINDS = ("Library calls", "Reductions", "Others")


class Found(BaseException):
    """Ends the work early with a result. No fallback catches it."""


def stop(*result):
    raise Found(*result)


def result_of(work, *args):
    try:
        work(*args)
    except Found as found:
        return found.args
    raise RuntimeError("The step was not compiled.")


class Compiling(padlight.StaticStrategy):
    def make_runtime(self):
        return CudaRuntime(True, IdleGraphs())


def traced(module, data):
    """The graph of a training step and its inputs, as the CUDA runtime would compile them."""
    trainer = L.Trainer(accelerator="cpu", strategy=Compiling(compile=True), max_epochs=1, **QUIET)
    with mock.patch("padlight.runtimes.replay.compile_graph", stop):
        return result_of(trainer.fit, module, data)[:2]


def moved(graph, inputs, device):
    """Copies of both whose tensors claim to be on ``device``, and have no values."""
    graph = GraphModule(graph, deepcopy(graph.graph))
    mode = detect_fake_mode(inputs) or FakeTensorMode()
    for node in graph.graph.nodes:
        node.meta.pop("val", None)
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    graph.recompile()
    with mode:
        fakes = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=device) for each in inputs]
    FakeTensorProp(graph, mode).propagate_dont_convert_inputs(*fakes)
    return graph, fakes


def schedule(graph, examples, options):
    """Torch cannot decompose operators on a GPU that it lacks, but Inductor can lower them for one."""

    def lower(decomposed, fakes, **settings):
        return compile_fx_inner(*moved(decomposed, fakes, GPU), **settings)

    with config.patch({**options, "force_disable_caches": True}):
        compile_fx(*moved(graph, examples, CPU), lower)


def kind_of(node):
    return KINDS[0 if node.is_extern() else 1 if node.is_reduction() else 2]


def stop_at_kernels(plan):
    stop(*(kind_of(node) for node in plan.nodes if not isinstance(node, scheduler.NopKernelSchedulerNode)))


@mock.patch.object(compat, "compile_with_inductor", schedule)
@mock.patch.object(DeviceProperties, "create", lambda device: H100)
@mock.patch.object(scheduler, "has_triton", lambda: True)
@mock.patch.object(scheduler.Scheduler, "codegen", stop_at_kernels)
@torch.no_grad()
def count_kernels(graph, inputs):
    return Counter(result_of(compiling.rewrite_and_compile, *moved(graph, inputs, META)))


def print_kernels(path, models, batch_size, each):
    print(f"| Model | Rewrites | {' | '.join(KINDS)} | Kernels |", "|---" * 6 + "|", sep="\n")
    settings = {"none": (), "all": rewrites.REWRITES}
    for rewrite in rewrites.REWRITES if each else ():
        settings[f"all but `{rewrite.__name__}`"] = [other for other in rewrites.REWRITES if other is not rewrite]
    for model in models:
        step = traced(Padded(model), padlight.PaddedDataModule(molecules(path, model), batch_size=batch_size))
        for name, chosen in settings.items():
            with mock.patch.object(rewrites, "REWRITES", chosen):
                counts = count_kernels(*step)
            cells = model, name, *(counts[kind] for kind in KINDS), sum(counts.values())
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gine"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--each", action="store_true", help="also leave out one rewrite at a time")
    parser.add_argument("--graphs", type=Path, default=Path("runs/molecules.pt"), help="the featurised molecules")
    args = parser.parse_args()
    quieten()
    save_molecules(args.graphs)
    print_kernels(args.graphs, args.models, args.batch_size, args.each)
