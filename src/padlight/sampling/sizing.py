"""Learning a budget from trial batches. The product of the fan-outs can be ten times what a batch needs."""

import math
from typing import Dict, Iterator, List, Mapping, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from padlight.batching.padding.metadata import SEED_ROWS
from padlight.sampling.neighbors import NeighborSampler
from padlight.sampling.samplers import Sampler, WholeGraph
from padlight.sampling.seeds import End, LinkSeeds, Seeds
from padlight.sampling.steps import TAIL, Axis, SeedPacker, derive_seed, draw, load_of, overflow_error

Bounds = Mapping[Axis, Mapping[str, Tensor]]  # As from `_lone_bounds`.
_TRIALS, _TRIAL_EPOCHS, _MOST_LONE_DRAWS, _SUSPECTS = 32, 4, 256, 8
_CAUTION = 0.85  # On a tight budget, the share of what was seen to fit that a step is planned to take.


def _trials(seeds: Seeds, steps: int, shuffle: bool) -> Iterator[Tuple[Tensor, int]]:
    """Steps from all over an epoch, or from several short ones. They do not depend on the user's seed."""
    count = math.ceil(seeds.given / steps)
    for epoch in range(math.ceil(_TRIALS / steps)):
        items = seeds.items(derive_seed(epoch), shuffle)
        for start in np.linspace(0, seeds.given - count, min(steps, _TRIALS)).astype(int).tolist():
            yield items[start : start + count], derive_seed(epoch, start)


def learn_capacity(sampler: Sampler, splits: Sequence[Seeds], batch_size: int, shuffle: bool) -> Dict[Axis, int]:
    """Real rows on each axis: enough for nearly every step of the first split, and for any lone seed of them all."""
    if isinstance(sampler, WholeGraph):
        return {**load_of(sampler.sample), **seed_capacity(splits, batch_size, is_whole=True)}
    capacity: Dict[Axis, int] = {}
    company: Dict[Axis, int] = {}  # What the other seeds of a step bring, in the first split.
    # A split of another type is a different load, while one of the same type can make do with fewer seeds a step.
    for seeds in {(each.kind, sampler.transforms.get(each.name)): each for each in reversed(splits)}.values():
        steps = math.ceil(seeds.given / batch_size)
        loads = [draw(sampler, seeds, items, random_seed).load for items, random_seed in _trials(seeds, steps, shuffle)]
        for axis in loads[0]:
            rows = np.array([load[axis] for load in loads])
            # The margin lets a step take the seeds that an earlier one has left.
            wanted = math.ceil(1.02 * max(rows.max(), rows.mean() + 3 * rows.std()))
            capacity[axis] = max(capacity.get(axis, 1), wanted)
            if seeds is splits[0]:
                company[axis] = int(rows.mean() * (1 - steps / seeds.given))
    for seeds in splits:
        for axis, largest in sampler.largest(seeds).items():
            capacity[axis] = max(capacity[axis], largest + (company[axis] if seeds is splits[0] else 0))
    if sampler.neighbors is not None:
        bounds = _lone_bounds(sampler.neighbors)
        for seeds in splits:
            share = {axis: rows // sum(end.per_seed for end in seeds.ends()) for axis, rows in capacity.items()}
            ends = [_largest(sampler.neighbors, bounds, end, share) for end in seeds.ends()]
            for axis in bounds:
                growth = 2 if axis[0] == "edge" and sampler.adds_edges(seeds) else 1  # Such as by their reverses.
                # A hub that the trials missed must not crowd out a step's other seeds. Evaluation can add a step.
                needed = sum(end[axis] for end in ends) * growth
                capacity[axis] = max(capacity[axis], needed + (company[axis] if seeds is splits[0] else 0))
            for load in _with_hubs(sampler, seeds, bounds, batch_size) if sampler.adds_edges(seeds) else ():
                capacity.update({axis: max(capacity[axis], rows) for axis, rows in load.items()})
        if not (sampler.neighbors.disjoint or sampler.transforms or sampler.neighbors.subgraph_type == "bidirectional"):
            capacity.update({axis: max(min(capacity[axis], _limit(sampler.neighbors, axis)), 1) for axis in bounds})
    return capacity


def seed_capacity(splits: Sequence[Seeds], batch_size: int, is_whole: bool) -> Dict[Axis, int]:
    """The seeds of a step, negatives included. Unless it ``is_whole``, it may have to take over some of another."""
    found: Dict[Axis, int] = {}
    most = batch_size if is_whole else math.ceil(1.02 * batch_size)
    for seeds in splits:
        if isinstance(seeds, LinkSeeds):
            found["link", seeds.kind] = max(found.get(("link", seeds.kind), 0), seeds.rows(min(most, seeds.given)))
        elif not is_whole:
            rows = math.ceil(1.02 * min(batch_size, seeds.given))
            found[SEED_ROWS, seeds.kind] = max(found.get((SEED_ROWS, seeds.kind), 0), rows)
    return found


def plan_epoch(packer: SeedPacker, batch_size: int, shuffle: bool, is_learned: bool) -> List[int]:
    """Each training step's share of the seeds. There are more steps than ``batch_size`` makes if those overflow."""
    seeds, steps = packer.seeds, math.ceil(packer.seeds.given / batch_size)
    if isinstance(packer.sampler, WholeGraph):
        return [1] * steps
    if not shuffle:
        # The large neighbourhoods may lie side by side, and they do so in every epoch.
        return list(map(len, packer.in_order(seeds.items(0, False), math.ceil(seeds.given / steps), 0, _CAUTION)))
    wanted = {} if is_learned else learn_capacity(packer.sampler, [seeds], batch_size, shuffle)
    if all(rows <= packer.capacity[axis] for axis, rows in wanted.items()):
        return [1] * steps
    taken = [len(packer.fit(items, random_seed).items) for items, random_seed in _trials(seeds, steps, shuffle)]
    steps = min(math.ceil(seeds.given / (_CAUTION * float(np.mean(taken)))), seeds.given)

    def fits(random_seed: int) -> bool:
        """Whether the end of an epoch does so with ease."""
        items = seeds.items(random_seed, shuffle)[: math.ceil(seeds.given * min(TAIL / steps, 1))]
        return packer.ahead(items, [1] * min(steps, TAIL), random_seed, shuffle, attempts=2) is not None

    while steps < seeds.given and not all(fits(derive_seed(steps, trial)) for trial in range(_TRIAL_EPOCHS)):
        steps = min(math.ceil(1.1 * steps), seeds.given)
    return [1] * steps


def check_budget(sampler: Sampler, splits: Sequence[Seeds], capacity: Mapping[Axis, int], batch_size: int) -> None:
    """Try the seeds that can have the largest neighbourhoods, so that a budget that is too small shows at set-up."""
    if isinstance(sampler, WholeGraph):
        for axis, rows in learn_capacity(sampler, splits, batch_size, False).items():
            if rows > capacity[axis]:
                raise overflow_error(sampler.graph, "The batch of loader='full'", axis, rows, capacity[axis])
        return
    bounds = {} if sampler.neighbors is None else _lone_bounds(sampler.neighbors)
    for seeds in splits:
        for axis, rows in sampler.largest(seeds).items():
            if rows > capacity[axis]:
                raise overflow_error(sampler.graph, "The largest part", axis, rows, capacity[axis])
        items, packer = seeds.items(0, False), SeedPacker(sampler, seeds, capacity)
        # A transform may not be made for a lone seed.
        for place in (
            [] if seeds.name in sampler.transforms else {0, *_suspects(bounds, seeds, items, capacity, _SUSPECTS)}
        ):
            packer.fit(items[place : place + 1], 0)


def _suspects(bounds: Bounds, seeds: Seeds, items: Tensor, above: Mapping[Axis, int], count: int) -> List[int]:
    """The places of up to ``count`` items for each axis, whose bounds are the highest ``above`` its rows."""
    suspects = set()
    for axis, by_type in bounds.items():
        most = sum(by_type[end.kind][items[:, 1 + side :: 3]].sum(1) for side, end in enumerate(seeds.ends()))
        highest, places = torch.as_tensor(most).topk(min(count, len(items)))
        suspects.update(places[highest > above.get(axis, 0)].tolist())
    return sorted(suspects)


def _with_hubs(sampler: Sampler, seeds: Seeds, bounds: Bounds, batch_size: int) -> Iterator[Dict[Axis, int]]:
    """The rows for steps that each have a hub, where nothing bounds them. Few seeds vary more, and get more margin."""
    items, margin = seeds.items(0, True), 1 + 1 / math.sqrt(batch_size)
    for place in _suspects(bounds, seeds, items, {}, 2):
        start = max(place + 1 - batch_size, 0)
        load = draw(sampler, seeds, items[start : start + batch_size], 0).load
        yield {axis: math.ceil(margin * rows) for axis, rows in load.items() if axis[0] not in ("link", SEED_ROWS)}


def _limit(neighbors: NeighborSampler, axis: Axis) -> int:
    """What no sample exceeds."""
    level, kind = axis
    if level == "node":
        return neighbors.graph.num_nodes[kind]
    return 2**62 if neighbors.replace else neighbors.graph.edge_index[kind].size(1)


def _lone_bounds(neighbors: NeighborSampler) -> Dict[Axis, Dict[str, Tensor]]:
    """For each axis and each node as a lone seed, a bound on the sample's rows."""
    counts = neighbors.graph.num_nodes
    bounds: Dict[Axis, Dict[str, Tensor]] = {}
    for counted in counts:
        own = {kind: torch.tensor(int(kind == counted)).expand(count) for kind, count in counts.items()}
        bounds["node", counted] = own
    for edge_type in neighbors.graph.edge_index:
        most = {kind: rows.clamp(max=2**40).long().cpu() for kind, rows in neighbors.most_edges(edge_type).items()}
        reached = ("node", neighbors.ends(edge_type)[1])
        bounds["edge", edge_type] = most
        bounds[reached] = {kind: rows + most[kind] for kind, rows in bounds[reached].items()}
    return bounds


def _largest(
    neighbors: NeighborSampler,
    bounds: Bounds,
    end: End,
    enough: Mapping[Axis, int],
) -> Dict[Axis, int]:
    """Rows that hold the sample of any one seed at this ``end``. Below ``enough``, they need not be the fewest."""
    kind, ids, count = end
    ids = torch.arange(neighbors.graph.num_nodes[kind]) if ids is None else ids.unique()
    most = {axis: by_type[kind][ids].clamp(max=_limit(neighbors, axis)) for axis, by_type in bounds.items()}
    if not neighbors.is_random:
        # The bounds count walks, and so count a node many times. Where nothing is left to chance, look instead.
        excess = torch.stack([rows / max(enough[axis], 1) for axis, rows in most.items()]).amax(0)
        ratios, places = excess.topk(min(_MOST_LONE_DRAWS, len(ids)))
        places = places[ratios > 1]
        seen = [load_of(neighbors({kind: node[None]}, 0)) for node in ids[places]]
        for axis, rows in most.items():
            rows[places] = rows.new_tensor([load[axis] for load in seen])
    if neighbors.disjoint:  # One node may come several times.
        return {axis: count * int(rows.max()) for axis, rows in most.items()}
    return {axis: int(rows.topk(min(count, len(rows)))[0].sum()) for axis, rows in most.items()}
