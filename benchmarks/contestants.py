"""One setting of the benchmark. It runs in a process of its own, and works only when it is given the turn."""

import logging
import os
import resource
import time
import warnings

import lightning as L
import torch
from kinds import KINDS, Learner
from switches import switch_off
from torch.utils.data import DataLoader
from torch_geometric.data import Batch
from workloads import Padded, Sampled, Stock, large_graph, molecules

import padlight

BARE, EAGER, STATIC, ITERATED = "bare replay loop", "padlight eager", "static", "static, device_iterations=16"
UNCOMPILED, BASELINE, WITHOUT = "static, compile=False", ", baseline", "static, without "
PLAIN, COMPILED, TUNED = "stock eager", "stock compiled", "stock tuned by hand"
JAX = "jitted JAX"
STRATEGIES = {
    EAGER: lambda: "auto",
    UNCOMPILED: lambda: padlight.StaticStrategy(compile=False),
    STATIC: lambda: padlight.StaticStrategy(compile=True),
    ITERATED: lambda: padlight.StaticStrategy(compile=True, device_iterations=16),
}


def names(model, workers, with_jax=False):
    """Stock PyG samples with compiled extras only, so sampling is compared with padlight's eager strategy."""
    if model in KINDS:  # `torch.compile` has no second derivatives.
        return [PLAIN, *[COMPILED] * (model != "forces"), *[TUNED] * bool(KINDS[model].tuned), STATIC]
    counts = sorted({0, workers}) if model != "sage" else ()
    stock = [f"stock {how}, {count} workers" for how in ("eager", "compiled") for count in counts]
    return [*stock, *STRATEGIES, BARE, *[JAX] * (with_jax and model == "gine")]


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(L.Callback):
    """Times from the end of one epoch to the end of the next, so that nothing between them is left out."""

    def __init__(self, pass_turn):
        self.pass_turn, self.start, self.predicted = pass_turn, now(), 0
        self.found = {"train": [], "val": []}

    def on_train_batch_end(self, *args):
        if "first step" not in self.found:
            self.found["first step"] = now() - self.start

    def on_validation_start(self, *args):
        self.validating = now()

    def on_validation_end(self, *args):
        self.found["val"].append(now() - self.validating)

    def on_train_epoch_end(self, *args):
        self.found["train"].append(now() - self.start - self.found["val"][-1])
        self.pass_turn()
        self.start = now()

    def on_predict_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:  # The first traces or compiles, and the second captures.
            self.start = now()
        elif batch_idx > 1:
            self.predicted += len(getattr(outputs, "output", outputs))

    def on_predict_epoch_end(self, *args):
        self.found["predict"] = self.predicted / (now() - self.start)


def workload(name, model, batch_size, args):
    """The module, the datamodule, and the samples in a training and a validation epoch."""
    if model in KINDS:
        kind = KINDS[model]
        net = (kind.tuned if name == TUNED else kind.plain)()
        return Learner(torch.compile(net, dynamic=True) if name == COMPILED else net), *kind.data(
            batch_size, args.graphs
        )
    if model == "sage":
        graph, seeds = large_graph()
        train, val = seeds[len(seeds) // 5 :], seeds[: len(seeds) // 5]
        options = {"input_val_nodes": val, "input_pred_nodes": seeds, "num_neighbors": [10, 10]}
        graph = graph.to("cuda" if args.accelerator == "gpu" else "cpu")
        return Sampled(), padlight.PaddedNodeDataModule(graph, train, batch_size=batch_size, **options), train, val
    graphs = molecules(args.graphs, model)[: args.limit]
    train, val = graphs[len(graphs) // 5 :], graphs[: len(graphs) // 5]
    if not name.startswith("stock"):
        return Padded(model), padlight.PaddedDataModule(train, val, None, graphs, batch_size=batch_size), train, val
    workers = int(name.split()[2])
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": args.accelerator == "gpu"}

    def loader(part):
        return DataLoader(
            part, batch_size=batch_size, shuffle=part is train, collate_fn=Batch.from_data_list, **options
        )

    data = L.LightningDataModule()
    data.train_dataloader, data.val_dataloader = lambda: loader(train), lambda: loader(val)
    data.predict_dataloader = lambda: loader(graphs)
    return Stock(model, "compiled" in name), data, train, val


def train_and_predict(name, module, data, args, pass_turn):
    watch = Stopwatch(pass_turn)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(
        accelerator=args.accelerator,
        devices=1,
        strategy=STRATEGIES.get(
            STATIC if name.startswith(WITHOUT) else name.replace(BASELINE, ""), STRATEGIES[EAGER]
        )(),
        max_epochs=args.warm_up + args.epochs,
        num_sanity_val_steps=0,
        callbacks=[watch],
        **quiet,
    )
    trainer.fit(module, data)
    on_gpu = args.accelerator == "gpu"
    peak = torch.cuda.max_memory_reserved() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    watch.found.update(score=float(trainer.callback_metrics["val_score"]), memory=peak)
    watch.found["train score"] = float(trainer.callback_metrics["train_score"])
    if not args.brief and not isinstance(module, Learner):
        trainer.predict(module, data)
    return watch.found


def replay_one_batch(module, data, args, pass_turn):
    """The compiled step and its update, with no loader, Trainer or metric."""
    # Here, as a baseline may not have them.
    from padlight.batching.padding.real_rows import real_rows
    from padlight.runtimes.base import Update
    from padlight.runtimes.captures import CudaGraphs
    from padlight.runtimes.cuda import CudaRuntime
    from padlight.runtimes.replay import Call, ReplayRuntime
    from padlight.runtimes.step_inputs import Stacked
    from padlight.tracing.recording import StepSpec

    class KeptGraph(CudaGraphs):
        def capture(self, work):
            self.replay, outputs = super().capture(work)
            return self.replay, outputs

    device = torch.device("cuda", 0) if args.accelerator == "gpu" else torch.device("cpu")
    runtime = CudaRuntime(True, KeptGraph(device)) if device.type == "cuda" else ReplayRuntime(True)
    data.setup("fit")
    loader, optimizer = data.train_dataloader(), module.to(device).configure_optimizers()
    batch = real_rows(next(iter(loader)).to(device))
    module._targets()
    runtime.take_over_update(Update(optimizer))
    for _ in range(2):
        runtime.run("train", StepSpec(module, module.training_step), batch, True)
    stage = runtime.stages["train"]
    (trace,), ((execute, read, *_),), inputs = stage.traces.known, stage.prepared.values(), stage.traces.inputs(batch)
    state, tensors = trace.state(), trace.arguments(inputs, trace.values(inputs, {}))
    call = Call(Stacked([tensors[place][None] for place in (*read, -1)]), None, [])
    parameters = [slot.get() for slot in trace.trained]

    @torch.no_grad()
    def on_cpu():
        for parameter, gradient in zip(parameters, execute(state, call)[1]):
            parameter.grad = gradient
        optimizer.step()

    step, seconds = runtime.graphs.replay if device.type == "cuda" else on_cpu, []
    for _ in range(args.warm_up + args.epochs):
        start = now()
        for _ in range(len(loader)):
            step()
        seconds.append(now() - start)
        pass_turn()
    return {"train": seconds}


def compete(name, model, batch_size, args, cache, pipe):
    def pass_turn():
        pipe.send(None)
        pipe.recv()

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.multiprocessing.set_start_method("fork", force=True)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "padlight could not|(?s:.*)eagerly, which is slower")
    if name.startswith(WITHOUT):
        switch_off(name[len(WITHOUT) :])
    torch.manual_seed(0)
    module, data, train, val = workload(name, model, batch_size, args)
    if name == BARE:
        found = replay_one_batch(module, data, args, pass_turn)
    elif name == JAX:
        from jax_peer import train_with_jax

        found = train_with_jax(module.net, train, batch_size, args, pass_turn)
    else:
        found = train_and_predict(name, module, data, args, pass_turn)
    for stage, samples in (("train", train), ("val", val)):
        found[stage] = [len(samples) / seconds for seconds in found.get(stage, [])[args.warm_up :]]
    pipe.send(found)
