"""What the datamodules of one large graph share."""

from contextlib import contextmanager
from functools import partial
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple, Union, cast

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
from padlight.sampling.fields import Fields
from padlight.sampling.graph import LargeGraph, only_graph
from padlight.sampling.loader import EvaluationLoader, SampledLoader, TrainingLoader, Watched
from padlight.sampling.neighbors import NeighborSampler
from padlight.sampling.samplers import Custom, Neighbors, Sampler, WholeGraph
from padlight.sampling.seeds import LinkSeeds, NodeSeeds, Seeds
from padlight.sampling.sizing import plan_epoch
from padlight.sampling.splits import SCORED_SPLITS, Splits
from padlight.sampling.steps import SeedPacker, derive_seed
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
# If one of these attributes is replaced or edited, the graph is read and indexed again.
_WATCHED_ARGUMENTS = (
    *("data", "levels", "exclude_keys", "graph_sampler", "weight_attr", "sample_direction", "shuffle", "split_seed"),
    *("neg_sampling_ratio", "partitions", "num_parts", "link_split", "eval_loader_kwargs", *_EVALUATION_OPTIONS),
)
# Beside those that start with `input_`, these arguments may name a field of the graph.
_FIELD_ARGUMENTS = ("weight_attr", "partitions")
# Arguments of PyG's loaders that are taken with these values only, which ask for what padlight does anyway.
_SUPPORTED_VALUES = {"subgraph_type": "directional", "directed": True, "disjoint": False, "drop_last": False}


class SampledDataModule(PaddedDataBase):
    """Serves one large graph in batches of one size: the base of ``PaddedNodeDataModule`` and ``PaddedLinkDataModule``.

    The seeds are the nodes or links that a step scores. They have nothing to do with ``seed``, which is a random seed.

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
        self.data = data
        self.loader = loader
        self.num_neighbors = num_neighbors
        self.replace = replace
        self.weight_attr = weight_attr
        self.sample_direction = sample_direction
        self.batch_size = positive_int("batch_size", batch_size)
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
                return kind != seeds.kind or not torch.isin(seeds.ids, ids.cpu()).any()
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

    def _input_fields(self) -> List[Any]:
        """The arguments that may be fields of the graph, or their names."""
        given = [
            value for name, value in self._arguments().items() if name.startswith("input_") or name in _FIELD_ARGUMENTS
        ]
        return [value[1] if isinstance(value, (tuple, list)) and len(value) == 2 else value for value in given]

    def _has(self, split: str) -> bool:
        return split in self._splits

    def _check_options(self) -> None:
        for name, value in self.loader_options.items():
            is_usual = name in _SUPPORTED_VALUES and getattr(value, "value", value) == _SUPPORTED_VALUES[name]
            if not is_usual and name not in (*LOADER_OPTIONS, "is_sorted") and value is not None:
                raise TypeError(
                    f"{type(self).__name__} does not support {name}={value!r}. It samples directional subgraphs "
                    "without regard to time, and scores every seed once. For other samples, pass one of PyG's "
                    "samplers; to change batches, use on_after_batch_transfer."
                )
        for name in self.eval_loader_kwargs.keys() - {*_EVALUATION_OPTIONS, *LOADER_OPTIONS}:
            raise TypeError(f"eval_loader_kwargs has {name!r}. It can set {', '.join(_EVALUATION_OPTIONS)}.")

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
            graph, found, self._refusals = self._read_splits(LargeGraph(data))
            for split in found.keys() & SCORED_SPLITS if self.split_is_drawn and self._tables("train") else ():
                is_left_out = self._overlap.left_out(split, self._hashes(found[split]))
                if is_left_out.any():
                    found[split] = found[split].keeping(torch.from_numpy(np.flatnonzero(~is_left_out)))
            self._seeds: Dict[str, Seeds] = found
            fields = Fields(graph, self.levels, self.exclude_keys or (), self._input_fields())
            self._make_batchers(fields, {split: found[split] for split in SPLITS if split in found})
        is_whole = any(isinstance(batcher.sampler, WholeGraph) for batcher in self._batchers.values())
        is_padded_once = is_whole and any(isinstance(seeds, NodeSeeds) for seeds in found.values())
        copied = {id(field.values) for field in fields.fields if is_padded_once}
        uncopied = [values for values in fields.uncopied if id(values) not in copied]
        self._watched: Watched = Watched([data, *self._arguments().values()], uncopied)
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
        self._eval_size = positive_int("batch_size", eval_options.get("batch_size", self.batch_size))
        given = None if self.budget is self._chosen else self.budget
        self._batchers: Dict[str, Batcher] = {}
        # With eval_loader_kwargs, the splits other than training have a budget of their own.
        apart = [split for split in splits if split != "train" and eval_options]
        together = [split for split in splits if split not in apart]
        if together:
            seeds = [self._splits[split] for split in together]
            shuffle = self.shuffle and "train" in together
            batcher = make_batcher(fields, sampler, seeds, given, self.batch_size, shuffle)
            self._batchers.update(dict.fromkeys(together, batcher))
        if apart:
            seeds = [self._splits[split] for split in apart]
            budget = eval_options.get("budget", given if eval_sampler is sampler else None)
            batcher = make_batcher(fields, eval_sampler, seeds, budget, self._eval_size, shuffle=False)
            self._batchers.update(dict.fromkeys(apart, batcher))
        if "train" in splits:
            packer = SeedPacker(sampler, self._splits["train"], self._batchers["train"].capacity)
            self._shares = plan_epoch(packer, self.batch_size, self.shuffle, is_learned=given is None)
        budgets = [batcher.budget for batcher in self._batchers.values()]
        self.budget = budgets[0]
        self.eval_budget = budgets[-1]
        self._chosen = self.budget if given is None else None

    def _sampler(self, graph: LargeGraph) -> Sampler:
        if self.graph_sampler is None and self.loader in _NEIGHBOR_LOADERS:
            options = self.replace, self.weight_attr, self.sample_direction
            return Neighbors(NeighborSampler(graph, self.num_neighbors, *options))
        if self.graph_sampler is None and self.loader == "full":
            return WholeGraph(graph)
        if self.graph_sampler is None or self.loader not in (*_NEIGHBOR_LOADERS, "custom"):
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
        return Neighbors(NeighborSampler(sampler.graph, *options, self.weight_attr, self.sample_direction))

    def _make_loader(self, split: str, random_seed: int) -> SampledLoader:
        batcher, seeds = self._batchers[split], self._splits[split]
        if split == "train":
            return TrainingLoader(batcher, seeds, random_seed, self._shares, self.shuffle)
        if (split, random_seed) not in self._evaluation:
            size = seeds.given if isinstance(batcher.sampler, WholeGraph) else self._eval_size
            self._evaluation[split, random_seed] = EvaluationLoader(
                batcher, seeds, derive_seed(random_seed, SPLITS.index(split)), size
            )
        return self._evaluation[split, random_seed]

    def _loader(self, split: str, random_seed: int) -> SampledLoader:
        if split in self._refusals:
            raise ValueError(self._refusals[split])
        loader = self._make_loader(split, random_seed)
        loader.watched = self._watched
        loader.renew = partial(self._served, split)
        loader.device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        pinned = bool(self.loader_options.get("pin_memory")) and not isinstance(loader.batcher.sampler, WholeGraph)
        loader.pin_memory = pinned and torch.cuda.is_available()
        return loader


def _digest_of_seeds(seeds: Seeds) -> str:
    return digest_of([seeds.kind, seeds.ids if isinstance(seeds, NodeSeeds) else seeds.pairs])
