"""Seconds that the check takes: for each new trace in a Trainer, and as ``padlight.check``, which also traces.

python benchmarks/checking.py
"""

import functools
import statistics
import time

import torch
from torch_geometric.nn import GAT, GCN, GIN, GINConv, GPSConv, Sequential, global_add_pool

import padlight
from padlight.batching.padding.real_rows import real_rows
from padlight.datasets import ChEMBLActivity
from padlight.tracing.comparison import compare
from padlight.tracing.inputs import inputs_from
from padlight.tracing.recording import StepSpec
from padlight.tracing.trace import TraceSettings, trace_step

WIDTH, DEPTH, ROUNDS = 128, 4, 5


def gps():
    layers = [GPSConv(WIDTH, GINConv(torch.nn.Linear(WIDTH, WIDTH)), heads=4) for _ in range(DEPTH)]
    steps = [(layer, "x, edge_index, batch -> x") for layer in layers]
    return Sequential("x, edge_index, batch", [(torch.nn.Linear(20, WIDTH), "x -> x"), *steps])


MODELS = {
    "GCN": lambda: GCN(20, WIDTH, DEPTH),
    "GIN with BatchNorm": lambda: GIN(20, WIDTH, DEPTH, norm="batch_norm"),
    "GAT": lambda: GAT(20, WIDTH, DEPTH, heads=4, dropout=0.2),
    "GPS": gps,
}


def call(model, batch):
    return global_add_pool(model(batch.x, batch.edge_index, batch=batch.batch), batch.batch)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(model, molecules, batch):
    def step(batch):
        return call(model, batch).square().sum()

    spec, inputs = StepSpec(model, step), inputs_from(batch)
    retrace = functools.partial(trace_step, settings=TraceSettings(differentiate=True))
    trace = retrace(spec, inputs)

    def comparison():
        verdict = compare(trace, spec, inputs, None, retrace)
        assert not verdict.wrong, verdict.wrong

    actions = [
        lambda: step(batch).backward(),
        comparison,
        lambda: padlight.check(model, molecules, call),
    ]
    return [[seconds(action) for _ in range(ROUNDS)] for action in actions]


def main():
    molecules = ChEMBLActivity()
    batch = real_rows(next(iter(padlight.create_dataloader(molecules, batch_size=32))))
    print("model: in a Trainer (as eager steps), padlight.check (first call)")
    for name, make in MODELS.items():
        times = measure(make(), molecules, batch)
        step, before, public = map(statistics.median, times)
        print(f"{name}: {before:.2f} s ({before / step:.0f} steps), {public:.2f} s ({times[2][0]:.2f} s)")


if __name__ == "__main__":
    main()
