"""Time and memory of neighbour sampling on a power-law graph, then with ten times the edges, then the nodes too.

    python benchmarks/sampling.py [--nodes 1000000] [--edges 10000000] [--time] [--kinds]

--time gives the edges and the seeds times. --kinds takes the sampled workloads of kinds.py in place of these graphs.
With pyg-lib or torch-sparse installed, PyG's NeighborLoader is timed too. Memory is read from /proc, so on Linux only.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, List

import kinds
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

import padlight
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.padding.steps import gathered

SEEDS, FAN_OUTS, ROUNDS, STEPS = 512, [10, 5], 15, 16  # A loader draws the last 16 steps of an epoch at once.
REAL, PADDED, PEER = "real rows", "padded batch", "PyG's NeighborLoader"


def power_law_graph(nodes: int, edges: int, features: int) -> Data:
    """A node's share of the edge ends falls with its number."""
    torch.manual_seed(0)
    edge_index = torch.empty(2, edges, dtype=torch.long)
    for part in edge_index.view(-1).split(1 << 20):
        part.copy_(torch.rand(len(part), dtype=torch.float64) ** 2 * nodes)
    return Data(x=torch.randn(nodes, features), edge_index=edge_index)


def milliseconds(contenders: Dict[str, Iterable[Any]]) -> Dict[str, List[float]]:
    """The processor time of a step in each round. The contenders take turns, so that other load hits them alike."""
    running = {name: iter(steps) for name, steps in contenders.items()}
    times: Dict[str, List[float]] = {name: [] for name in running}
    for _ in range(1 + ROUNDS):
        for name, steps in running.items():
            start = time.process_time()
            for _ in range(STEPS):
                next(steps)
            times[name].append(1000 * (time.process_time() - start) / STEPS)
    return {name: rounds[1:] for name, rounds in times.items()}  # The first round starts the epoch.


def endless(epoch: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    while True:
        yield from epoch()


def resident(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def measure(nodes: int, edges: int, features: int, has_time: bool) -> None:
    torch.set_num_threads(1)
    before = resident("VmRSS")
    data = power_law_graph(nodes, edges, features)
    by_time = {}
    if has_time:  # A seed sees between half of the edges and all.
        data.time = torch.randint(10**6, (edges,))
        by_time = {"time_attr": "time", "input_train_time": torch.randint(10**6 // 2, 10**6, (nodes,))}
    own = sum(tensor.numel() * tensor.element_size() for _, tensor in data.items())
    start = time.process_time()
    module = padlight.PaddedNodeDataModule(data, num_neighbors=FAN_OUTS, batch_size=SEEDS, **by_time)
    module.setup()
    print(f"{nodes:,} nodes, {edges:,} edges, {own / 2**20:,.0f} MiB; set-up takes {time.process_time() - start:.0f} s")
    # Read before PyG makes its own index.
    print(f"  peak memory, graph included: {(resident('VmHWM') - before) / own:.2f} times the graph's")
    compare(module)


def measure_kinds() -> None:
    torch.set_num_threads(1)
    for name, make, sizes in (
        ("three-hops", kinds.three_hops, (128, 512)),
        ("heterogeneous", kinds.heterogeneous, (256, 1024)),
    ):
        for batch_size in sizes:
            print(f"{name}, {batch_size:,} seeds")
            compare(make(batch_size, None)[0])


def compare(module: padlight.PaddedNodeDataModule) -> None:
    loader = module.train_dataloader()
    batches = itertools.islice(loader, 4 * STEPS)
    rows = statistics.mean(sum(int(store.edge_mask.sum()) for store in batch.edge_stores) for batch in batches)
    fill = ", ".join(f"{share:.0%} of {level} slots" for level, share in module.fill.items())
    print(f"  {rows:,.0f} real edges in a batch; real rows fill {fill}")
    # Each has an epoch of its own, or it would find in the cache what the other has just read.
    epochs = itertools.count(1000)
    contenders = {
        "sampling alone": endless(lambda: loader.steps(next(epochs))),
        REAL: endless(lambda: (gathered(real_rows(step)) for step in loader.batches(next(epochs), 0, 1, 0))),
        PADDED: endless(lambda: loader),
    }
    if WITH_PYG_LIB or WITH_TORCH_SPARSE:
        seeds = {"input_nodes": module.input_train_nodes, "input_time": module.input_train_time}
        options = {"time_attr": module.time_attr, "batch_size": module.batch_size, "shuffle": True}
        stock = NeighborLoader(module.data, module.num_neighbors, **seeds, **options)
        contenders[PEER] = endless(lambda: stock)
    times = milliseconds(contenders)
    for name, rounds in times.items():
        median = statistics.median(rounds)
        print(f"  {name + ':':22}{median:5.1f} ms a step, {1e6 * median / rows:.0f} ns an edge")
    for name in (REAL, PADDED) if PEER in times else ():
        low, median, high = statistics.quantiles(ours / peer for ours, peer in zip(times[name], times[PEER]))
        print(f"  {name} over PyG's: {median:.2f}, with quartiles {low:.2f} and {high:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--features", type=int, default=32)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--kinds", action="store_true")
    options = parser.parse_args()
    if options.kinds:
        measure_kinds()
        raise SystemExit
    # More edges on the same nodes also make a batch larger, until the fan-outs are reached. With more nodes, it stays.
    for more_nodes, more_edges in ((1, 1), (1, 10), (10, 10)):
        # A process of its own, so that the peak is this graph's.
        arguments = more_nodes * options.nodes, more_edges * options.edges, options.features, options.time
        process = torch.multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"The run on {arguments[1]:,} edges ended with code {process.exitcode}.")
