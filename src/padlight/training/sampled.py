"""What the datamodules of one large graph share."""

from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple, Union, cast

import numpy as np
import torch
from torch.utils.data import Dataset
from torch_geometric.data import Data, HeteroData

from padlight.batching.budget import DEFAULT_BATCH_SIZE, Budget
from padlight.batching.loading.options import LOADER_OPTIONS
from padlight.batching.schema.digest import digest_of, same_digest
from padlight.checkpoints import Record, TrainedSplit
from padlight.datasets.graph import GraphCSV
from padlight.datasets.table import TableDataset
from padlight.masking.maskers import Masker
from padlight.sampling.batches import Batcher, make_batcher
from padlight.sampling.contents import Reader
from padlight.sampling.fields import Fields
from padlight.sampling.graph import LargeGraph, only_graph
from padlight.sampling.loader import EvaluationLoader, SampledLoader, TrainingLoader, Watched
from padlight.sampling.neighbors import NeighborSampler
from padlight.sampling.node_splits import is_trained_on
from padlight.sampling.samplers import Custom, Neighbors, Sampler, WholeGraph
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds
from padlight.sampling.sizing import plan_epoch
from padlight.sampling.splits import SCORED_SPLITS, Splits
from padlight.sampling.steps import SeedPacker, derive_seed
from padlight.sampling.times import GivenTimes, Times, graph_times
from padlight.sampling.transforms import Transform, Transformed
from padlight.training.datamodules.base import SPLITS, PaddedDataBase
from padlight.training.datamodules.fill import budget_line
from padlight.training.datamodules.overlap import NO_ROWS
from padlight.utils.arguments import positive_int
from padlight.utils.randomness import (
    generator_states,
    host_generator_states,
    keeping_generators,
    seeded,
    set_generator_states,
)

OneGraph = Union[Dataset, Data, HeteroData, Sequence[Any]]
_MIXER = 0x2545F4914F6CDD1D  # Large and odd, so that a pair of hashes makes a hash.
_NEIGHBOR_LOADERS = ("neighbor", "link_neighbor")
_EVALUATION_OPTIONS = ("loader", "batch_size", "budget", "num_neighbors", "replace")
# The arguments of the built-in sampler, with their defaults.
_SAMPLER_OPTIONS = {
    **{"num_neighbors": None, "replace": False, "weight_attr": None, "sample_direction": "forward", "time_attr": None},
    **{"temporal_strategy": "uniform", "disjoint": False, "subgraph_type": "directional"},
}
_RESIDENT_SHARE = 0.25  # Of a GPU's free memory. A larger index stays on the host.
# If one of these attributes is replaced or edited, the graph is read and indexed again.
_WATCHED_ARGUMENTS = (
    *("data", "levels", "exclude_keys", "graph_sampler", "transform", "shuffle", "split_seed", *_SAMPLER_OPTIONS),
    *("neg_sampling_ratio", "neg_sampling", "partitions", "num_parts", "link_split", "eval_loader_kwargs"),
    *_EVALUATION_OPTIONS,
)
# Beside those that start with `input_`, these arguments may name a field of the graph.
_FIELD_ARGUMENTS = ("weight_attr", "time_attr", "partitions")


class _NotGiven(int):
    """The default ``batch_size``, which ``loader="full"`` does not take up."""


class SampledDataModule(PaddedDataBase):
    """Serves one large graph in batches of one size: the base of ``PaddedNodeDataModule`` and ``PaddedLinkDataModule``.

    The seeds are the nodes or links that a step scores. They have nothing to do with ``seed``, which is a random seed.

    Args:
        data: A ``Data``, a ``HeteroData``, a dataset that holds one, or ``(feature_store, graph_store)``.
        loader: ``"neighbor"`` samples around the seeds. ``"full"`` gives every step the whole graph.
        num_neighbors: The edges to draw for each node in each hop, -1 for all; or such a list for each edge type.
        replace: Whether an edge can be drawn several times.
        weight_attr: A field of the edges, in proportion to which they are drawn.
        sample_direction: ``"forward"`` draws the edges that point at a node, ``"backward"`` those that leave it.
        time_attr: A field with the time of each node, or of each edge. Every seed then has a subgraph of its own,
            with nothing later than its time.
        temporal_strategy: ``"uniform"`` draws among the edges up to that time, and ``"last"`` takes the latest.
        disjoint: Whether every seed has a subgraph of its own. The field ``batch`` then has each node's seed.
        subgraph_type: ``"directional"`` keeps the drawn edges, ``"bidirectional"`` adds their reverses, and
            ``"induced"`` takes all edges among the sampled nodes.
        transform: Changes each sample before it is padded. A dict has one for each of ``"train"``, ``"val"``,
            ``"test"`` and ``"pred"`` that needs it.
        batch_size: The seeds in a step, by default 32. A step that overflows leaves some to later ones. With
            ``loader="full"``, a step has all nodes, and all links unless this is given.
        budget: The padded sizes. Otherwise learned in ``setup``.
        eval_loader_kwargs: Another ``loader``, ``num_neighbors``, ``replace``, ``batch_size``, ``budget`` or
            ``transform`` for the stages other than training.
        shuffle: Whether the training seeds are dealt anew in each epoch.
        seed: The random seed of the shuffle, all draws and a random split. If None, the split uses 0 and the others
            ``seed_everything``'s seed.
        masker: The masker that modules get as ``self.masker``.
        levels: ``"node"``, ``"edge"`` or ``"graph"`` for a field whose size does not settle it.
        exclude_keys: Fields to leave out.
        require_mixin: False lets a module without ``MaskedStepMixin`` run, which must then mask for itself.
        **loader_options: As in torch's ``DataLoader``. Only ``pin_memory`` has an effect, as there are no workers.

    Attributes:
        eval_budget: After ``setup``, the sizes outside training. They are ``budget`` without ``eval_loader_kwargs``.
        fill: After ``setup``, the share of real rows in the first batches, by level.
        split_seed: The random seed of a dataset's transform and ``link_split``. It starts as ``seed``, or 0.
        split_is_drawn: After ``setup``, whether either of them, or a ``GraphCSV``, drew random numbers.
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
        time_attr: Optional[str] = None,
        temporal_strategy: str = "uniform",
        disjoint: bool = False,
        subgraph_type: str = "directional",
        transform: Union[Callable, Dict[str, Callable], None] = None,
        batch_size: Optional[int] = None,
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
        self.data = data
        self.loader = loader
        self.num_neighbors = num_neighbors
        self.replace = replace
        self.weight_attr = weight_attr
        self.sample_direction = sample_direction
        self.time_attr = time_attr
        self.temporal_strategy = temporal_strategy
        self.disjoint = disjoint
        is_undirected = any(name == "directed" and value is False for name, value in loader_options.items())
        self.subgraph_type = "induced" if is_undirected else getattr(subgraph_type, "value", subgraph_type)
        self.transform = transform
        self.batch_size = _batch_size(batch_size)
        self.budget = budget
        self.shuffle = shuffle
        self.eval_loader_kwargs = dict(eval_loader_kwargs or {})
        self.levels = levels
        self.exclude_keys = exclude_keys
        self.loader_options = loader_options
        self.eval_budget: Optional[Budget] = None
        self.fill: Dict[str, float] = {}
        self.split_seed: int = self.seed or 0
        self.split_is_drawn = False
        self._drawn_from: Optional[Record] = None  # Generator states that a recorded split has in place of a seed.
        self._ignores_batch_size = False
        self._check_options()
        self._prepared_for: Dict[str, Any] = {}
        self._chosen: Optional[Budget] = None
        self._evaluation: Dict[Tuple[str, int], SampledLoader] = {}

    def _read_data(self) -> Union[Data, HeteroData]:
        """Return the graph. A dataset's transform may draw its split, which must not depend on earlier draws."""
        if self._drawn_from is not None:
            with keeping_generators():
                set_generator_states(self._drawn_from)
                return only_graph(self.data)
        self._found_generators = generator_states()
        with self._drawing():
            return only_graph(self.data)

    def _split_state(self) -> Record:
        train = self._seeds["train"]
        return {
            "seed": self.split_seed,
            "generators": self._drawn_from,
            "is_drawn": self.split_is_drawn,
            "graph": digest_of(self._graph.edge_index.values()),
            "seeds": {split: _digest_of_seeds(seeds) for split, seeds in self._seeds.items()},
            "trained": (train.kind, train.ids) if isinstance(train, NodeSeeds) else None,
            "times": train.times if isinstance(train, NodeSeeds) and self._given_times()["train"] is not None else None,
            "ignores_batch_size": self._ignores_batch_size,
        }

    def _tables(self, split: str) -> List[TableDataset]:
        return [self.data] if isinstance(self.data, GraphCSV) else []

    def _rows(self, split: str) -> np.ndarray:
        if not self._tables(split) or split not in self._seeds:
            return NO_ROWS
        seeds = self._seeds[split]
        if split == "train" and isinstance(seeds, LinkSeeds):  # A link that carries messages is known too.
            edges = (each.cpu() for each in self._graph.edge_index.values())
            seeds = seeds._replace(pairs=torch.cat([seeds.pairs, *edges], 1))
        return self._hashes(seeds)

    def _hashes(self, seeds: Seeds) -> np.ndarray:
        """Hash each seed's ids in the file. A node that a transform has added counts as the last that has an id."""
        table = cast(GraphCSV, self.data)
        if isinstance(seeds, NodeSeeds):
            return table.identities.take(seeds.ids.numpy(), mode="clip")
        ends = table.identities.take(seeds.pairs.numpy(), mode="clip")
        first, second = ends if table.directed else np.sort(ends, 0)
        return first * _MIXER + second

    def _split_again(self) -> None:
        self._prepared_for = {}
        self._prepare()

    def _keep_to(self, trained: TrainedSplit, split: str, is_fitting: bool) -> None:
        record = trained.record(self._train_digests(), self._split_state)
        if "seed" in record and (self.split_is_drawn or self._drawn_from is not None):
            self._redraw(record["seed"], record["generators"])
        # Earlier releases ignored it with the whole graph, and saved the default in their configs.
        self._ignore_batch_size(trained.state.get("ignores_batch_size", True))
        is_scored = not is_fitting and split in SCORED_SPLITS and split in self._seeds
        if is_scored and not self._cannot_leak(record, split, trained.is_from_checkpoint):
            raise ValueError(
                f"The graph or its split is not the one that the model was trained on, so {self._argument_of(split)} "
                "could hold what was trained on. Use the fit's data and split, or pass others that it has not seen."
            )

    def _cannot_leak(self, record: Record, split: str, is_from_checkpoint: bool) -> bool:
        """Whether the seeds of ``split`` are the recorded ones, or else share no node with the training seeds."""
        seeds = self._seeds[split]
        if "graph" in record and same_digest(record["graph"], digest_of(self._graph.edge_index.values())):
            if split in record["seeds"] and same_digest(record["seeds"][split], _digest_of_seeds(seeds)):
                return True
            if isinstance(seeds, NodeSeeds) and record["trained"] is not None:
                kind, ids = record["trained"]
                times = None if record.get("times") is None else record["times"].cpu()
                return kind != seeds.kind or not is_trained_on(seeds, ids.cpu(), times).any()
        # Other data is the user's own choice, unless it comes from a random split that has turned out differently.
        return not (record.get("is_drawn") and self.split_is_drawn and is_from_checkpoint)

    def _train_digests(self) -> Iterator[str]:
        """Yield the training loader's digest as the split is drawn now, and from the generators that set-up found."""
        for generators in (self._drawn_from, self._found_generators) if self.split_is_drawn else ():
            self._redraw(self.split_seed, generators)
            if self._has("train"):
                yield self._make_loader("train", 0).digest()
        self._redraw(self.split_seed, None)

    def _redraw(self, split_seed: int, generators: Optional[Record]) -> None:
        """Read and split the data again, with another random seed or else with these generator states."""
        if split_seed != self.split_seed or generators is not self._drawn_from:
            self.split_seed = split_seed
            self._drawn_from = generators
            self._split_again()

    @property
    def _graph(self) -> LargeGraph:
        """The graph that messages pass over, which all splits share."""
        return next(iter(self._batchers.values())).graph

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """Draws inside depend on ``split_seed`` alone, leave no trace outside, and set ``split_is_drawn``."""
        gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []

        def states() -> object:
            of_torch = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
            return host_generator_states(), [state.tolist() for state in of_torch]

        with torch.random.fork_rng(gpus), seeded(self.split_seed):
            if gpus:
                torch.cuda.manual_seed_all(self.split_seed)
            before = states()
            yield
            self.split_is_drawn |= states() != before

    def _read_splits(self, graph: LargeGraph) -> Splits:
        """Read each split's seed nodes or links from the subclass's arguments."""
        raise NotImplementedError

    def _given_times(self) -> Dict[str, GivenTimes]:
        return {split: getattr(self, f"input_{split}_time", None) for split in SPLITS}

    def _read_times(self, graph: LargeGraph) -> Optional[Times]:
        for split, given in self._given_times().items():
            if given is not None and self.time_attr is None and self.graph_sampler is None:
                raise ValueError(f"Got input_{split}_time without time_attr. Name the field with the graph's times.")
        return None if self.time_attr is None else graph_times(graph, self.time_attr, self.levels or {})

    def _input_fields(self, graph: LargeGraph) -> List[Any]:
        """The arguments that may be fields of the graph, or their names."""
        given = [
            value for name, value in self._arguments().items() if name.startswith("input_") or name in _FIELD_ARGUMENTS
        ]
        return [value[1] if isinstance(value, (tuple, list)) and len(value) == 2 else value for value in given]

    def _has(self, split: str) -> bool:
        return split in self._splits

    def _check_options(self) -> None:
        for name, value in self.loader_options.items():
            is_usual = name == "drop_last" and value is False
            if not is_usual and name not in (*LOADER_OPTIONS, "is_sorted", "directed") and value is not None:
                raise TypeError(
                    f"{type(self).__name__} does not support {name}={value!r}. It scores every seed once. For "
                    "other samples, pass one of PyG's samplers; to change them, pass a transform."
                )
        for name in self.eval_loader_kwargs.keys() - {*_EVALUATION_OPTIONS, "transform", *LOADER_OPTIONS}:
            raise TypeError(f"eval_loader_kwargs has {name!r}. It can set {', '.join(_EVALUATION_OPTIONS)}, transform.")

    def _arguments(self) -> Dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name in _WATCHED_ARGUMENTS or name.startswith("input_")
        }

    def _prepare(self) -> None:
        known = self._prepared_for
        is_same = known and all(known.get(name) is value for name, value in self._arguments().items())
        if is_same and self._watched.is_current():
            return
        self._prepared_for = {}
        self.split_is_drawn = self._drawn_from is not None or getattr(self.data, "_split_is_drawn", False)
        # The sampler writes to its index, which it could not do later if that was made in inference mode.
        with torch.inference_mode(False):
            data = self._read_data()
            graph = LargeGraph(data)
            self._times: Optional[Times] = self._read_times(graph)
            graph, found, self._refusals = self._read_splits(graph)
            for split in found.keys() & SCORED_SPLITS if self.split_is_drawn and self._tables("train") else ():
                is_left_out = self._overlap.left_out(split, self._hashes(found[split]))
                if is_left_out.any():
                    found[split] = found[split].keeping(torch.from_numpy(np.flatnonzero(~is_left_out)))
            self._seeds: Dict[str, Seeds] = found
            fields = Fields(graph, self.levels, self.exclude_keys or (), self._input_fields(graph))
            self._make_batchers(fields, {split: found[split] for split in SPLITS if split in found})
        is_whole = any(isinstance(batcher.sampler, WholeGraph) for batcher in self._batchers.values())
        copied = {id(field.values) for field in fields.fields + fields.carried if is_whole}
        uncopied = [values for values in fields.uncopied if id(values) not in copied]
        arguments = [value for value in self._arguments().values() if value is not data]  # It is long to read.
        self._watched: Watched = Watched([data, *arguments], uncopied)
        self._evaluation = {}
        self._prepared_for = self._arguments()
        self.fill = self._make_loader(next(iter(self._splits)), 0).fill()
        self._announce(budget_line(self.budget, self.fill))

    def _make_batchers(self, fields: Fields, splits: Dict[str, Seeds]) -> None:
        """Set up the samplers, the budgets, and the steps of a training epoch."""
        eval_options = {name: value for name, value in self.eval_loader_kwargs.items() if name in _EVALUATION_OPTIONS}
        sampler = self._sampler(fields.graph)
        eval_sampler = self._eval_sampler(sampler, eval_options)
        self._splits = {s: (sampler if s == "train" else eval_sampler).units(seeds) for s, seeds in splits.items()}
        given = None if self.budget is self._chosen else self.budget
        batch_size = self._step_size(sampler, self.batch_size)
        # The size of a sampled step says nothing about one that has the whole graph.
        inherited = None if isinstance(eval_sampler, WholeGraph) and self.loader != "full" else self.batch_size
        self._eval_size = self._step_size(eval_sampler, _batch_size(eval_options.get("batch_size", inherited)))
        # With eval_loader_kwargs, the splits other than training have a budget of their own.
        apart = [split for split in splits if split != "train" and eval_options]
        together = [split for split in splits if split not in apart]
        self._batchers: Dict[str, Batcher] = {}
        self._add_batcher(fields, sampler, together, given, batch_size)
        budget = eval_options.get("budget", given if eval_sampler is sampler else None)
        self._add_batcher(fields, eval_sampler, apart, budget, self._eval_size)
        if "train" in splits:
            packer = SeedPacker(sampler, self._splits["train"], self._batchers["train"].capacity)
            self._shares = plan_epoch(packer, batch_size, self.shuffle, is_learned=given is None)
        budgets = [batcher.budget for batcher in self._batchers.values()]
        self.budget = budgets[0]
        self.eval_budget = budgets[-1]
        self._chosen = self.budget if given is None else None

    def _add_batcher(
        self, fields: Fields, sampler: Sampler, splits: List[str], budget: Optional[Budget], batch_size: int
    ) -> None:
        """Make the one that these ``splits`` share."""
        if not splits:
            return
        is_sampled = isinstance(sampler, (Neighbors, Custom))
        if not is_sampled and (self.disjoint or self._times is not None):
            raise ValueError(
                "time_attr and disjoint=True give each seed a subgraph of its own, which needs loader='neighbor' in "
                "every stage. For all edges up to a seed's time, pass num_neighbors=[-1, -1]."
            )
        reader, seeds = Reader(fields, sampler.without_ids()), [self._splits[split] for split in splits]
        for own, transform in zip(seeds, map(self._transform_of, splits)):
            if transform is not None and not is_sampled:
                raise ValueError("transform is for sampled neighbourhoods. With this loader, apply it to data instead.")
            if transform is not None:
                sampler.transforms[own.name] = Transformed(transform, reader, sampler, own, batch_size)
        batcher = make_batcher(reader, sampler, seeds, budget, batch_size, self.shuffle and "train" in splits)
        self._batchers.update(dict.fromkeys(splits, batcher))

    def _ignore_batch_size(self, is_ignored: bool) -> None:
        is_whole = "full" in (self.loader, self.eval_loader_kwargs.get("loader"))
        if is_ignored != self._ignores_batch_size and is_whole and self._has_links:
            self._ignores_batch_size = is_ignored
            self._split_again()

    def _start_fit(self, earlier: Optional[TrainedSplit]) -> None:
        super()._start_fit(earlier)
        self._ignore_batch_size(False)

    @property
    def _has_links(self) -> bool:
        return any(isinstance(seeds, LinkSeeds) for seeds in self._seeds.values())

    def _step_size(self, sampler: Sampler, batch_size: int) -> int:
        is_taken_up = self._has_links and not isinstance(batch_size, _NotGiven) and not self._ignores_batch_size
        is_one_step = isinstance(sampler, WholeGraph) and not is_taken_up
        return max(seeds.given for seeds in self._splits.values()) if is_one_step else batch_size

    def _transform_of(self, split: str) -> Optional[Transform]:
        given = self.transform if split == "train" else self.eval_loader_kwargs.get("transform", self.transform)
        if isinstance(given, Mapping) and not given.keys() <= set(SPLITS):
            raise ValueError(f"transform has the keys {list(given)}. The splits are {list(SPLITS)}.")
        return None if split in self._refusals else given.get(split) if isinstance(given, Mapping) else given

    def _neighbors(self, graph: LargeGraph, num_neighbors: object, replace: bool) -> Neighbors:
        options = self._times, self.temporal_strategy, self.disjoint, self.subgraph_type
        return Neighbors(
            NeighborSampler(graph, num_neighbors, replace, self.weight_attr, self.sample_direction, *options)
        )

    def _sampler(self, graph: LargeGraph) -> Sampler:
        if self.graph_sampler is None and self.loader in _NEIGHBOR_LOADERS:
            return self._neighbors(graph, self.num_neighbors, self.replace)
        if self.graph_sampler is None and self.loader == "full":
            return WholeGraph(graph)
        if self.graph_sampler is None or self.loader not in (*_NEIGHBOR_LOADERS, "custom"):
            raise ValueError(
                f"loader is {self.loader!r}. Use 'neighbor', 'full' or, for nodes, 'cluster'; or leave it out and pass "
                "one of PyG's samplers."
            )
        for name, default in _SAMPLER_OPTIONS.items():
            if getattr(self, name) != default:
                raise ValueError(f"{name} has no effect on a sampler that you pass. Give it to that sampler.")
        return Custom(graph, self.graph_sampler)

    def _eval_sampler(self, sampler: Sampler, eval_options: Mapping[str, Any]) -> Sampler:
        if eval_options.get("loader", "neighbor") not in (*_NEIGHBOR_LOADERS, "full"):
            raise ValueError(f"eval_loader_kwargs has loader={eval_options['loader']!r}. Use 'neighbor' or 'full'.")
        if eval_options.get("loader") == "full":
            return WholeGraph(sampler.graph)
        if not {"loader", "num_neighbors", "replace"} & eval_options.keys():
            return sampler
        options = eval_options.get("num_neighbors", self.num_neighbors), eval_options.get("replace", self.replace)
        if sampler.neighbors is not None:
            return Neighbors(sampler.neighbors.with_fan_outs(*options))
        return self._neighbors(sampler.graph, *options)

    def _make_loader(self, split: str, random_seed: int) -> SampledLoader:
        batcher, seeds = self._batchers[split], self._splits[split]
        if split == "train":
            return TrainingLoader(batcher, seeds, random_seed, self._shares, self.shuffle)
        if (split, random_seed) not in self._evaluation:
            self._evaluation[split, random_seed] = EvaluationLoader(
                batcher, seeds, derive_seed(random_seed, SPLITS.index(split)), self._eval_size
            )
        return self._evaluation[split, random_seed]

    def _loader(self, split: str, random_seed: int) -> SampledLoader:
        if split in self._refusals:
            raise ValueError(self._refusals[split])
        loader = self._make_loader(split, random_seed)
        loader.watched = self._watched
        loader.renew = partial(self._served, split)
        loader.device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        neighbors = loader.batcher.sampler.neighbors
        if neighbors is not None and neighbors.device != loader.device and loader.device.type != "cpu":
            with torch.inference_mode(False):
                neighbors.move_to(loader.device, _RESIDENT_SHARE * free_bytes(loader.device))
        is_on_host = loader.batcher.devices(loader.device).batches.type == "cpu"
        loader.pin_memory = bool(self.loader_options.get("pin_memory")) and is_on_host and torch.cuda.is_available()
        return loader


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


def _batch_size(given: Optional[int]) -> int:
    is_default = given is None or isinstance(given, _NotGiven)
    return _NotGiven(DEFAULT_BATCH_SIZE) if is_default else positive_int("batch_size", given)


def _digest_of_seeds(seeds: Seeds) -> str:
    times = [] if seeds.times is None else [seeds.times]
    return digest_of([seeds.kind, seeds.ids if isinstance(seeds, NodeSeeds) else seeds.pairs, *times])
