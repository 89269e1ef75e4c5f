"""Time and memory of neighbour sampling on a power-law graph, then on one with ten times the edges.

    python benchmarks/sampling.py [--nodes 1000000] [--edges 10000000]

With pyg-lib or torch-sparse installed, PyG's NeighborLoader is timed too. Memory is read from /proc, so on Linux only.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import Any, Iterable

import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

import padlight

SEEDS, FAN_OUTS, STEPS = 512, [10, 5], 40


def power_law_graph(nodes: int, edges: int, features: int) -> Data:
    """A node's share of the edge ends falls with its number."""
    torch.manual_seed(0)
    edge_index = torch.empty(2, edges, dtype=torch.long)
    for part in edge_index.view(-1).split(1 << 20):
        part.copy_(torch.rand(len(part), dtype=torch.float64) ** 2 * nodes)
    return Data(x=torch.randn(nodes, features), edge_index=edge_index)


def milliseconds(steps: Iterable[Any]) -> float:
    """The median processor time of a step."""
    marks = [time.process_time() for _ in itertools.islice(steps, STEPS)]
    return 1000 * statistics.median(after - before for before, after in zip(marks, marks[1:]))


def resident(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def measure(nodes: int, edges: int, features: int) -> None:
    before = resident("VmRSS")
    data = power_law_graph(nodes, edges, features)
    own = sum(tensor.numel() * tensor.element_size() for tensor in (data.x, data.edge_index))
    module = padlight.PaddedNodeDataModule(data, num_neighbors=FAN_OUTS, batch_size=SEEDS)
    loader = module.train_dataloader()
    print(f"{nodes:,} nodes, {edges:,} edges, {own / 2**20:,.0f} MiB; {module.budget}")
    print("  fill:", ", ".join(f"{share:.1%} of {level} slots" for level, share in module.fill.items()))
    print(f"  sampling alone:        {milliseconds(loader.steps(0)):.1f} ms a step")
    print(f"  with features, padded: {milliseconds(loader):.1f} ms a step")
    print(f"  peak memory, graph included: {(resident('VmHWM') - before) / own:.2f} times the graph's")
    if WITH_PYG_LIB or WITH_TORCH_SPARSE:
        stock = NeighborLoader(data, FAN_OUTS, batch_size=SEEDS, shuffle=True)
        print(f"  PyG's NeighborLoader:  {milliseconds(stock):.1f} ms a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--features", type=int, default=32)
    options = parser.parse_args()
    for factor in (1, 10):
        # A process of its own, so that the peak is this graph's.
        arguments = options.nodes, factor * options.edges, options.features
        process = torch.multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        process.start()
        process.join()
