"""What the datamodules of one large graph share."""

from contextlib import contextmanager
from functools import partial
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple, Union

import torch
from torch.utils.data import Dataset
from torch_geometric.data import Data, HeteroData

from padlight.batching.budget import Budget
from padlight.batching.loading.padded_loader import LOADER_OPTIONS
from padlight.batching.schema.digest import digest_of
from padlight.masking.dataloader import DEFAULT_BATCH_SIZE
from padlight.masking.maskers import Masker
from padlight.sampling.batches import Batcher, budget_for, capacity_of, with_link_sizes
from padlight.sampling.fields import Fields
from padlight.sampling.graph import LargeGraph, only_graph
from padlight.sampling.graph_stamp import GraphStamp
from padlight.sampling.loader import EvaluationLoader, SampledLoader, TrainingLoader
from padlight.sampling.neighbors import NeighborSampler
from padlight.sampling.samplers import Custom, Neighbors, Sampler, WholeGraph
from padlight.sampling.seeds import NodeSeeds, Seeds
from padlight.sampling.sizing import check_budget, learn_capacity, link_capacity, plan_epoch
from padlight.sampling.splits import Splits
from padlight.sampling.steps import Dealer, key_of
from padlight.training.datamodules.base import SPLITS, PaddedDataBase
from padlight.training.datamodules.fill import budget_line
from padlight.training.run.trained_split import TrainedSplit
from padlight.utils.arguments import positive_int
from padlight.utils.randomness import (
    generator_states,
    host_generator_states,
    keeping_generators,
    seeded,
    set_generator_states,
)

OneGraph = Union[Dataset, Data, HeteroData, Sequence[Any]]
_NEIGHBOR = ("neighbor", "link_neighbor")
_EVALUATION_OPTIONS = ("loader", "batch_size", "budget", "num_neighbors", "replace")
_SHAPING = (
    *("data", "levels", "exclude_keys", "graph_sampler", "weight_attr", "sample_direction", "shuffle", "split_seed"),
    *("neg_sampling_ratio", "partitions", "num_parts", "link_split", "eval_loader_kwargs", *_EVALUATION_OPTIONS),
)
_NAMING = ("weight_attr", "partitions")
# Arguments of PyG's loaders that are taken with these values only, which ask for what padlight does anyway.
_AS_USUAL = {"subgraph_type": "directional", "directed": True, "disjoint": False, "drop_last": False}


class SampledDataModule(PaddedDataBase):
    """Serves one large graph in batches of one size.

    Args:
        data: A ``Data``, a ``HeteroData``, a dataset that holds one, or ``(feature_store, graph_store)``.
        loader: ``"neighbor"`` samples around the seeds. ``"full"`` makes one batch of the whole graph.
        num_neighbors: The edges to draw for each node in each hop, -1 for all; or such a list for each edge type.
        replace: Whether an edge can be drawn several times.
        weight_attr: A field of the edges, in proportion to which they are drawn.
        sample_direction: ``"forward"`` draws the edges that point at a node, ``"backward"`` those that leave it.
        batch_size: The seeds in a step. A step that overflows leaves some to later ones.
        budget: The padded sizes. Otherwise learned in ``setup``.
        eval_loader_kwargs: Another ``loader``, ``num_neighbors``, ``replace``, ``batch_size`` or ``budget`` for
            the stages other than training.
        shuffle: Whether the training seeds are dealt anew in each epoch.
        seed: Seeds the shuffle, all draws and a random split. If None, the split uses 0 and the others
            ``seed_everything``'s seed.
        masker: The masker that modules get as ``self.masker``.
        levels: ``"node"``, ``"edge"`` or ``"graph"`` for a field whose size does not settle it.
        exclude_keys: Fields to leave out.
        require_mixin: False lets a module without ``MaskedStepMixin`` run, which must then mask for itself.
        **loader_options: As in torch's ``DataLoader``. Only ``pin_memory`` has an effect, as there are no workers.

    Attributes:
        eval_budget: After ``setup``, the sizes outside training. They are ``budget`` without ``eval_loader_kwargs``.
        fill: After ``setup``, the share of real rows in the first batches, by level.
        split_seed: Seeds a dataset's transform and ``link_split``. It starts as ``seed``, or 0.
        split_is_drawn: After ``setup``, whether either of them drew random numbers.
    """

    graph_sampler: Any = None

    def __init__(
        self,
        data: OneGraph,
        *,
        loader: str = "neighbor",
        num_neighbors: Any = None,
        replace: bool = False,
        weight_attr: Optional[str] = None,
        sample_direction: str = "forward",
        batch_size: int = DEFAULT_BATCH_SIZE,
        budget: Optional[Budget] = None,
        eval_loader_kwargs: Optional[Dict[str, Any]] = None,
        shuffle: bool = True,
        seed: Optional[int] = None,
        masker: Optional[Masker] = None,
        levels: Optional[Dict[Any, str]] = None,
        exclude_keys: Optional[List[Any]] = None,
        require_mixin: bool = True,
        **loader_options: Any,
    ) -> None:
        super().__init__(seed, masker, require_mixin)
        self.data, self.loader, self.num_neighbors = data, loader, num_neighbors
        self.replace, self.weight_attr, self.sample_direction = replace, weight_attr, sample_direction
        self.batch_size, self.budget, self.shuffle = positive_int("batch_size", batch_size), budget, shuffle
        self.eval_loader_kwargs = dict(eval_loader_kwargs or {})
        self.levels, self.exclude_keys = levels, exclude_keys
        self.loader_options = loader_options
        self.eval_budget: Optional[Budget] = None
        self.fill: Dict[str, float] = {}
        self.split_seed: int = self.seed or 0
        self.split_is_drawn = False
        self._drawn_from: Optional[Dict[str, Any]] = None  # Instead of the seed, for a run that began in format 1.
        self._check_options()
        self._prepared_for: Dict[str, Any] = {}
        self._chosen: Optional[Budget] = None
        self._evaluation: Dict[Tuple[str, int], SampledLoader] = {}

    def _read_data(self) -> Any:
        """The graph. A dataset's transform may draw its split, which must not depend on what was drawn before."""
        if self._drawn_from is not None:
            with keeping_generators():
                set_generator_states(self._drawn_from)
                return only_graph(self.data)
        self._found_generators = generator_states()
        with self._drawing():
            return only_graph(self.data)

    def _split_state(self) -> Dict[str, Any]:
        seeds = self._seeds["train"]
        return {
            "seed": self.split_seed,
            "generators": self._drawn_from,
            "is_drawn": self.split_is_drawn,
            "graph": self._digest_of_edges(),
            "seeds": {split: _digest_of_seeds(each) for split, each in self._seeds.items()},
            "trained": (seeds.kind, seeds.ids) if isinstance(seeds, NodeSeeds) else None,
        }

    def _keep_to(self, trained: TrainedSplit, split: str, is_fitting: bool) -> None:
        state = trained.state
        if "digest" in state:
            is_same = not self.split_is_drawn or self._find_split_of_format_1(state["digest"])
        elif "seeds" in state:
            if self.split_is_drawn or self._drawn_from is not None:
                self._redraw(state["seed"], state["generators"])
            is_same = split not in self._seeds or self._cannot_leak(state, split, trained.is_from_checkpoint)
        else:
            is_same = True
        if not is_same and not is_fitting and split in ("val", "test"):
            raise ValueError(
                f"The graph or its split is not the one that the model was trained on, so {self._argument_of(split)} "
                "could hold what was trained on. Use the fit's data and split, or pass others that it has not seen."
            )

    def _cannot_leak(self, state: Dict[str, Any], split: str, is_from_checkpoint: bool) -> bool:
        seeds, is_same_graph = self._seeds[split], state["graph"] == self._digest_of_edges()
        if is_same_graph and _digest_of_seeds(seeds) == state["seeds"].get(split):
            return True
        if is_same_graph and isinstance(seeds, NodeSeeds) and state["trained"] is not None:
            kind, ids = state["trained"]
            return kind != seeds.kind or not torch.isin(seeds.ids, ids.cpu()).any()
        return not (state["is_drawn"] and self.split_is_drawn and is_from_checkpoint)

    def _find_split_of_format_1(self, digest: str) -> bool:
        """There, a transform drew from the global generators as set-up found them."""
        for generators in (self._drawn_from, self._found_generators):
            self._redraw(self.split_seed, generators)
            if self._has("train") and self._make_loader("train", 0).digest() == digest:
                return True
        self._redraw(self.split_seed, None)
        return False

    def _redraw(self, seed: int, generators: Optional[Dict[str, Any]]) -> None:
        if seed != self.split_seed or generators is not self._drawn_from:
            self.split_seed, self._drawn_from, self._prepared_for = seed, generators, {}
            self._prepare()

    def _digest_of_edges(self) -> str:
        return digest_of(next(iter(self._batchers.values())).graph.edge_index.values())

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """Draws inside depend on ``split_seed`` alone, leave no trace outside, and set ``split_is_drawn``."""
        gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []

        def states() -> Any:
            of_torch = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
            return host_generator_states(), [state.tolist() for state in of_torch]

        with torch.random.fork_rng(gpus), seeded(self.split_seed):
            if gpus:
                torch.cuda.manual_seed_all(self.split_seed)
            before = states()
            yield
            self.split_is_drawn |= states() != before

    def _read_splits(self, graph: LargeGraph) -> Splits:
        raise NotImplementedError

    def _input_fields(self) -> List[Any]:
        """The arguments that may be fields of the graph, or their names."""
        given = [value for name, value in self._arguments().items() if name.startswith("input_") or name in _NAMING]
        return [value[1] if isinstance(value, (tuple, list)) and len(value) == 2 else value for value in given]

    def _has(self, split: str) -> bool:
        return split in self._splits

    def _check_options(self) -> None:
        for name, value in self.loader_options.items():
            is_usual = name in _AS_USUAL and getattr(value, "value", value) == _AS_USUAL[name]
            if not is_usual and name not in (*LOADER_OPTIONS, "is_sorted") and value is not None:
                raise TypeError(
                    f"{type(self).__name__} does not support {name}={value!r}. It samples directional subgraphs "
                    "without regard to time, and scores every seed once. For other samples, pass one of PyG's "
                    "samplers; to change batches, use on_after_batch_transfer."
                )
        for name in self.eval_loader_kwargs.keys() - {*_EVALUATION_OPTIONS, *LOADER_OPTIONS}:
            raise TypeError(f"eval_loader_kwargs has {name!r}. It can set {', '.join(_EVALUATION_OPTIONS)}.")

    def _arguments(self) -> Dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in _SHAPING or name.startswith("input_")}

    def _prepare(self) -> None:
        known = self._prepared_for
        is_same = known and all(known.get(name) is value for name, value in self._arguments().items())
        if is_same and self._snapshot.is_current():
            return
        self._prepared_for, self.split_is_drawn = {}, self._drawn_from is not None
        # The sampler writes to its index, which it could not do later if that was made in inference mode.
        with torch.inference_mode(False):
            data = self._read_data()
            graph, found, self._refusals = self._read_splits(LargeGraph(data))
            self._seeds: Dict[str, Seeds] = found
            fields = Fields(graph, self.levels, self.exclude_keys or (), self._input_fields())
            self._make_batchers(fields, {split: found[split] for split in SPLITS if split in found})
        is_padded_once = any(isinstance(batcher.sampler, WholeGraph) for batcher in self._batchers.values())
        copied = {id(field.values) for field in fields.fields if is_padded_once}
        uncopied = [values for values in fields.uncopied if id(values) not in copied]
        self._snapshot: GraphStamp = GraphStamp([data, *self._arguments().values()], uncopied)
        self._evaluation, self._prepared_for = {}, self._arguments()
        self.fill = self._make_loader(next(iter(self._splits)), 0).fill()
        self._announce(budget_line(self.budget, self.fill))

    def _make_batchers(self, fields: Fields, splits: Dict[str, Seeds]) -> None:
        other = {name: value for name, value in self.eval_loader_kwargs.items() if name in _EVALUATION_OPTIONS}
        sampler = self._sampler(fields.graph)
        eval_sampler = self._eval_sampler(sampler, other)
        self._splits = {s: (sampler if s == "train" else eval_sampler).units(seeds) for s, seeds in splits.items()}
        self._eval_size = positive_int("batch_size", other.get("batch_size", self.batch_size))
        given = None if self.budget is self._chosen else self.budget
        self._batchers: Dict[str, Batcher] = {}
        apart = [split for split in splits if split != "train" and other]
        for names, used, budget, size in (
            ([split for split in splits if split not in apart], sampler, given, self.batch_size),
            (apart, eval_sampler, other.get("budget", given if eval_sampler is sampler else None), self._eval_size),
        ):
            if names:
                served, shuffle = [self._splits[name] for name in names], self.shuffle and "train" in names
                self._batchers.update(dict.fromkeys(names, _batcher(fields, used, served, budget, size, shuffle)))
        if "train" in splits:
            dealer = Dealer(sampler, self._splits["train"], self._batchers["train"].capacity)
            self._shares = plan_epoch(dealer, self.batch_size, self.shuffle, is_learned=given is None)
        budgets = [batcher.budget for batcher in self._batchers.values()]
        self.budget, self.eval_budget = budgets[0], budgets[-1]
        self._chosen = self.budget if given is None else None

    def _sampler(self, graph: LargeGraph) -> Sampler:
        if self.graph_sampler is None and self.loader in _NEIGHBOR:
            options = self.replace, self.weight_attr, self.sample_direction
            return Neighbors(NeighborSampler(graph, self.num_neighbors, *options))
        if self.graph_sampler is None and self.loader == "full":
            return WholeGraph(graph)
        if self.graph_sampler is None or self.loader not in (*_NEIGHBOR, "custom"):
            raise ValueError(
                f"loader is {self.loader!r}. Use 'neighbor', 'full' or, for nodes, 'cluster'; or leave it out and pass "
                "one of PyG's samplers."
            )
        if self.num_neighbors is not None or self.replace or self.weight_attr or self.sample_direction != "forward":
            raise ValueError(
                "num_neighbors, replace, weight_attr and sample_direction have no effect on a sampler that you pass. "
                "Give them to that sampler."
            )
        return Custom(graph, self.graph_sampler)

    def _eval_sampler(self, sampler: Sampler, other: Mapping[str, Any]) -> Sampler:
        if other.get("loader", "neighbor") not in (*_NEIGHBOR, "full"):
            raise ValueError(f"eval_loader_kwargs has loader={other['loader']!r}. Use 'neighbor' or 'full'.")
        if other.get("loader") == "full":
            return WholeGraph(sampler.graph)
        if not {"loader", "num_neighbors", "replace"} & other.keys():
            return sampler
        options = other.get("num_neighbors", self.num_neighbors), other.get("replace", self.replace)
        if sampler.neighbors is not None:
            return Neighbors(sampler.neighbors.with_fan_outs(*options))
        return Neighbors(NeighborSampler(sampler.graph, *options, self.weight_attr, self.sample_direction))

    def _make_loader(self, split: str, seed: int) -> SampledLoader:
        batcher, seeds = self._batchers[split], self._splits[split]
        if split == "train":
            return TrainingLoader(batcher, seeds, seed, self._shares, self.shuffle)
        if (split, seed) not in self._evaluation:
            size = seeds.given if isinstance(batcher.sampler, WholeGraph) else self._eval_size
            self._evaluation[split, seed] = EvaluationLoader(batcher, seeds, key_of(seed, SPLITS.index(split)), size)
        return self._evaluation[split, seed]

    def _loader(self, split: str, seed: int) -> SampledLoader:
        if split in self._refusals:
            raise ValueError(self._refusals[split])
        loader = self._make_loader(split, seed)
        loader.snapshot, loader.renew = self._snapshot, partial(self._served, split)
        loader.device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        pinned = bool(self.loader_options.get("pin_memory")) and not isinstance(loader.batcher.sampler, WholeGraph)
        loader.pin_memory = pinned and torch.cuda.is_available()
        return loader


def _batcher(
    fields: Fields, sampler: Sampler, splits: List[Seeds], budget: Optional[Budget], batch_size: int, shuffle: bool
) -> Batcher:
    links = link_capacity(sampler, splits, batch_size)
    if budget is None:
        budget = budget_for(fields.graph, learn_capacity(sampler, splits, batch_size, shuffle))
        return Batcher(fields, sampler, budget, capacity_of(sampler, budget, links))
    capacity = capacity_of(sampler, budget, links)
    check_budget(sampler, splits, capacity)
    return Batcher(fields, sampler, with_link_sizes(fields.graph, budget, capacity), capacity)


def _digest_of_seeds(seeds: Seeds) -> str:
    return digest_of([seeds.kind, seeds.ids if isinstance(seeds, NodeSeeds) else seeds.pairs])
