"""The LightningDataModule that pads."""

import copy
import functools
from dataclasses import replace
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple, Type, Union

import numpy as np
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import Dataset, IterableDataset, Sampler
from torch_geometric.data import Data, HeteroData

from padlight.batching.budget import DEFAULT_BATCH_SIZE, Budget, as_budget, choose_budget
from padlight.batching.loading.dataset_cache import DatasetCache, ServedGraphs
from padlight.batching.loading.options import check_loader_options
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.pad import axis_sizes
from padlight.batching.planning.dataset_split import DatasetSplit, kept_parts, recorded_parts
from padlight.batching.planning.drawing import Drawing
from padlight.batching.planning.oversized import Oversized, exceeding
from padlight.batching.planning.sizing import GraphSubset, check_batches_fit, check_every_graph_fits
from padlight.batching.planning.sources import ReadOptions, Source
from padlight.batching.planning.split_rule import NONE_KEPT, PARTS, SplitRule
from padlight.checkpoints import Record, TrainedSplit
from padlight.datasets.splitting import deal_graphs, follows_masks, identities_of, split_columns_in
from padlight.datasets.table import DATASET_ARGUMENTS, TableDataset, tables_in
from padlight.masking.maskers import Masker
from padlight.training.accelerator import IPUAccelerator
from padlight.training.datamodules.base import SPLITS, PaddedDataBase
from padlight.training.datamodules.fill import budget_line, fill_of, is_estimated, shows_progress
from padlight.training.datamodules.overlap import NO_ROWS
from padlight.utils.arguments import positive_int

Graphs = Union[Dataset, Sequence[Data], Sequence[HeteroData], None]
_USED_BY = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("pred",)}
# By an argument such as `val_dataset`, a dataset and the indices of its graphs that are meant. None stands for all.
_GraphsByArgument = Dict[str, Tuple[Source, Optional[np.ndarray]]]


class PaddedDataModule(PaddedDataBase):
    """Serves datasets of graphs in batches of one size, shared by all stages.

    Each batch is as from ``pad``: its fields have the sizes of ``budget``, real rows come first, and the boolean
    vectors ``node_mask``, ``edge_mask`` and ``graph_mask`` are True on them.

    Args:
        train_dataset: The training graphs: a PyG or torch dataset, or a list. Each dataset is optional.
        val_dataset: The validation graphs.
        test_dataset: The test graphs.
        pred_dataset: The graphs to predict. With ``dataset``, all of that by default.
        dataset: One dataset to split, by default at random, instead of the first three.
        split: The shares of training, validation and test graphs in ``dataset``.
        split_column: A field of the graphs, or a column of their CSV file, that says ``train``, ``val`` or ``test``.
        split_group: A field or column whose equal values stay in one part. A ``MoleculeCSV`` also has ``"scaffold"``.
        folds: Instead of ``split``, the number of equal folds to deal the graphs or groups to.
        fold: The fold to test on, from 0 on. The next one is for validation, and the others are for training.
        seed: Seeds the split and the shuffle. If None, the split uses 0 and the shuffle ``seed_everything``'s seed.
        batch_size: The mean number of real graphs in a step, by default 32.
        budget: The padded sizes. Overrides ``batch_size``, and is otherwise chosen in ``setup``. For tuples or dicts
            of graphs, it may be a tuple or dict of budgets.
        shuffle: Whether training graphs are dealt anew in each epoch.
        sampler: Draws each epoch's training graphs in place of ``shuffle``, as in torch's ``DataLoader``. With
            ``dataset``, pass a function or class that makes the sampler from the training graphs.
        drop_last: Whether training leaves out the graphs of an incomplete last batch.
        oversized: ``"skip"`` or ``"trim"`` lets training leave out or cut down graphs that exceed the budget, which
            is then chosen without the training set's outliers. Other stages always raise.
        masker: The masker that modules get as ``self.masker``.
        levels: A field's level, where sizes do not settle it. See ``pad``.
        follow_batch: Fields that get a batch vector of their own, as in PyG.
        exclude_keys: Fields to leave out.
        require_mixin: False lets a module without ``MaskedStepMixin`` run, which must then mask for itself.
        num_workers: Processes that read a lazy or transformed dataset. Data in memory needs none.
        **loader_options: ``pin_memory``, ``persistent_workers``, ``prefetch_factor``, ``timeout``,
            ``worker_init_fn`` and ``multiprocessing_context``, as in torch's ``DataLoader``.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import PaddedDataModule
        >>> graphs = [Data(x=torch.ones(n, 4), edge_index=torch.tensor([[0], [1]])) for n in (2, 3, 4, 5)]
        >>> datamodule = PaddedDataModule(graphs, batch_size=2)
        >>> batches = list(datamodule.train_dataloader())
        >>> all(len(batch.x) == datamodule.budget.num_nodes for batch in batches)
        True
        >>> sum(int(batch.graph_mask.sum()) for batch in batches)
        4
    """

    def __init__(
        self,
        train_dataset: Graphs = None,
        val_dataset: Graphs = None,
        test_dataset: Graphs = None,
        pred_dataset: Graphs = None,
        *,
        dataset: Graphs = None,
        split: Sequence[float] = (0.8, 0.1, 0.1),
        split_column: Optional[str] = None,
        split_group: Optional[str] = None,
        folds: Optional[int] = None,
        fold: int = 0,
        seed: Optional[int] = None,
        batch_size: Optional[int] = None,
        budget: Optional[Budget] = None,
        shuffle: bool = True,
        sampler: Union[Type[Sampler], Any] = None,
        drop_last: bool = False,
        oversized: str = "error",
        masker: Optional[Masker] = None,
        levels: Optional[Dict[Any, str]] = None,
        follow_batch: Optional[List[Any]] = None,
        exclude_keys: Optional[List[Any]] = None,
        require_mixin: bool = True,
        num_workers: int = 0,
        **loader_options: Any,
    ) -> None:
        super().__init__(seed, masker, require_mixin)
        if dataset is not None and any(part is not None for part in (train_dataset, val_dataset, test_dataset)):
            raise ValueError(
                "Got dataset as well as train_dataset, val_dataset or test_dataset. Pass one or the other."
            )
        self._rule = SplitRule(split, split_column, split_group, folds, fold)
        if dataset is None and not self._rule.is_random:
            raise ValueError("split_column, split_group and folds apply to dataset. Pass that, or leave them out.")
        self.train_dataset = train_dataset
        self.val_dataset = val_dataset
        self.test_dataset = test_dataset
        self.pred_dataset = pred_dataset
        self.dataset = dataset
        self.split = tuple(split)
        self.shuffle = shuffle
        # The command hands this class's defaults on to any other datamodule, which would take 32 for a given size.
        self.batch_size = positive_int("batch_size", DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
        self.budget = as_budget(budget)
        self._drawing = Drawing(sampler, drop_last)
        self._made: Tuple[Any, Drawing] = None, self._drawing  # The training graphs, and the sampler that is for them.
        if dataset is not None and sampler is not None and not self._drawing.is_factory and split[0] < 1:
            raise ValueError(
                "Got a sampler with dataset, whose indices would also pick validation and test graphs. Pass "
                "train_dataset, or what makes a sampler from the training graphs, as in sampler=ImbalancedSampler."
            )
        self._oversized = Oversized(oversized)
        self.levels = levels
        self.follow_batch = follow_batch
        self.exclude_keys = exclude_keys
        self.loader_options = check_loader_options({"num_workers": num_workers, **loader_options})
        self._cache = DatasetCache()
        # The latest split of `dataset` that holds. Its source is not the current one if graphs have moved since.
        self._split: Optional[DatasetSplit] = None
        self._splits: _GraphsByArgument = {}
        self._fit_budget: Optional[Budget] = None  # The one that the running fit began with.

    @property
    def num_oversized(self) -> int:
        """The graphs that a training epoch skips or trims, as counted by the latest training loader."""
        return self._oversized.count

    def setup(self, stage: Optional[str] = None) -> None:
        """Read and check the data, and choose the budget. Done again for what is lazy or has changed."""
        used = map(self._argument_of, _USED_BY.get(stage or "", SPLITS))
        self._cache = self._cache.without_lazy(["dataset", *used])
        super().setup(stage)
        self._fit_budget = self.budget if stage == "fit" else None

    def teardown(self, stage: Optional[str] = None) -> None:
        self._fit_budget = None
        super().teardown(stage)

    def _has(self, split: str) -> bool:
        return self._argument_of(split) in self._splits

    def _argument_of(self, split: str) -> str:
        return f"{split}_dataset"

    def _prepare(self) -> None:
        datasets = {name: getattr(self, name) for name in DATASET_ARGUMENTS if getattr(self, name) is not None}
        if not datasets:
            raise ValueError(f"PaddedDataModule has no data. Pass any of {', '.join(DATASET_ARGUMENTS)}.")
        self._read(datasets)
        subsets = self._subsets()
        without_outliers = self._oversized.allowed and self._has("train")
        self._cache, self.budget = self._cache.settle_budget(self.budget, subsets, self.batch_size, without_outliers)
        for source, ids, trains, _ in subsets:
            sizes = axis_sizes(self.budget, source.layout)
            check_batches_fit(source, sizes)
            if not (trains and self._oversized.allowed):
                check_every_graph_fits(source.table, source.counts, sizes, ids, trains)

    def _subsets(self) -> List[GraphSubset]:
        """The graphs that the budget is for. Predicting all of ``dataset`` must not bring back training outliers."""
        subsets = [
            GraphSubset(source, source.table.ids if ids is None else ids, name == "train_dataset")
            for name, (source, ids) in self._splits.items()
            if name != "pred_dataset" or self.pred_dataset is not None
        ]
        subsets.sort(key=lambda subset: not subset.trains)
        if subsets[0].trains:
            if self._made[0] is not self._splits["train_dataset"]:
                self._made = self._splits["train_dataset"], self._drawing.over(*subsets[0][:2])
            subsets[0] = subsets[0]._replace(drawing=self._made[1])
        return subsets

    def _read(self, datasets: Dict[str, Graphs]) -> None:
        """Read the datasets that have changed, and split ``dataset``."""
        if isinstance(self.dataset, IterableDataset):
            raise TypeError("An IterableDataset cannot be split. Pass train_dataset and val_dataset instead.")
        workers = self.loader_options["num_workers"]
        options = ReadOptions(self.levels, self.follow_batch, self.exclude_keys, workers, shows_progress(self.trainer))
        cache = self._cache.read(datasets, self.budget, options)
        if cache is self._cache:
            return
        splits: _GraphsByArgument = {}
        if "dataset" in cache.sources:
            whole = cache.sources["dataset"]
            splits = _graphs_by_argument(self._deal(whole))
            splits["pred_dataset"] = whole, None
        splits.update({name: (source, None) for name, source in cache.sources.items() if name != "dataset"})
        self._cache = cache
        self._splits = splits

    def _deal(self, source: Source) -> DatasetSplit:
        """Split ``dataset``. Graphs that have been split before stay where they are."""
        rule, kept = replace(self._rule, shares=self.split), kept_parts(source, self._split)
        # If graphs have moved, the dataset can still be predicted. A new split then serves to choose the budget.
        first = NONE_KEPT if kept is None else kept
        split = DatasetSplit(source, deal_graphs(source, rule, self.seed or 0, first))
        is_masked = isinstance(source.dataset, TableDataset) and follows_masks(source.dataset, rule)
        for number, (name, share) in enumerate(zip(map(self._argument_of, PARTS), self.split)):
            if rule.is_random and not is_masked and share > 0 and number not in split.parts:
                raise ValueError(
                    f"split={self.split} of {len(split.parts)} graphs leaves {name} empty. Raise its share, or set 0."
                )
        identities = identities_of(source.dataset)
        for number in (1, 2) if identities is not None and not (rule.column or is_masked) else ():
            ids = np.flatnonzero(split.parts == number)
            split.parts[ids[self._overlap.left_out(PARTS[number], identities[ids])]] = 0  # type: ignore[index]
        for table in tables_in(source.dataset) if rule.is_default and not is_masked else ():
            for name in split_columns_in(table.sheet):
                self._overlap.say(f"The split is drawn at random. To follow the column {name!r}, pass split_column.")
        self._split = self._split if kept is None else split
        return split

    def _split_state(self) -> Record:
        return {} if self.dataset is None or self._split is None else self._split.record()

    def _rows(self, split: str) -> np.ndarray:
        source, ids = self._splits.get(self._argument_of(split), (None, None))
        identities = identities_of(source and source.dataset)
        return NO_ROWS if identities is None else identities[slice(None) if ids is None else ids]

    def _tables(self, split: str) -> List[TableDataset]:
        return tables_in(self._splits[self._argument_of(split)][0].dataset) if self._has(split) else []

    def _split_again(self) -> None:
        if self.dataset is not None:
            self._split, self._cache = None, DatasetCache()
            self._prepare()

    def _keep_to(self, trained: TrainedSplit, split: str, is_fitting: bool) -> None:
        assert self.trainer is not None
        # Without reloading, a resumed fit refuses any other training graphs.
        reloads = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        is_at_risk = reloads if is_fitting else split in ("val", "test")
        if not is_at_risk or self.dataset is None:
            return
        record = trained.record(self._train_digests(), self._split_state)
        parts = recorded_parts(record, self._cache.sources["dataset"]) if "parts" in record else None
        if parts is not None:
            self._take_over(parts, is_fitting)
        elif trained.is_from_checkpoint and self._has("train") and self.split[0] < 1:
            raise ValueError(
                "dataset is not the dataset that the checkpoint was trained on, or is split otherwise, so graphs that "
                "were trained on could be scored. Use the fit's data and split, or pass train_dataset, val_dataset or "
                "test_dataset instead."
            )

    def _take_over(self, parts: np.ndarray, is_fitting: bool) -> None:
        """Split the first graphs of ``dataset`` into these ``parts``. Only a fit deals out any that follow them."""
        if self._split and np.array_equal(parts, self._split.parts[: len(parts)]):
            return
        rank_zero_info("The dataset is split as it was when the model was trained.")
        source = self._cache.sources["dataset"]
        self._split = DatasetSplit(source, parts)
        split = self._deal(source) if is_fitting else self._split
        self._splits = {**_graphs_by_argument(split), "pred_dataset": self._splits["pred_dataset"]}
        self._cache = replace(self._cache, is_choice_current=False)
        self._prepare()

    def _train_digests(self) -> Iterator[str]:
        if self._has("train"):
            serve = functools.partial(self._served_graphs, "train")
            yield PaddedLoader(serve, False, 0, copy.copy(self._oversized), is_scored=False).digest()

    def _served_graphs(self, split: str, earlier: Optional[Budget]) -> ServedGraphs:
        if earlier is not None:  # A loader has found its data changed.
            self._prepare()
        source, ids = self._splits[self._argument_of(split)]
        if ids is not None and self._split is not None and self._split.source is not source:
            raise ValueError(
                f"Graphs of dataset have been removed or have changed places since it was split (it had "
                f"{len(self._split.parts):,}, and has {len(source.table):,}), so graphs that were trained on could be "
                "scored. Only append to it or edit graphs where they are, or pass train_dataset, val_dataset and "
                "test_dataset. For a new model, make a new datamodule."
            )
        assert self.budget is not None
        budget = self.budget
        is_ipu = isinstance(getattr(self.trainer, "accelerator", None), IPUAccelerator)
        if is_ipu and self.trainer and self.trainer.global_step and self._fit_budget not in (None, budget):
            raise ValueError(
                f"The data or the settings have changed, and now need {budget}, but the IPU's step is compiled for "
                f"{self._fit_budget}. Pass a budget that suits the whole fit: Budget.from_dataset(all_graphs, "
                "batch_size)."
            )
        served = self._cache.serve(source, ids, budget)
        # A budget that was chosen may leave out the outliers among the training graphs, which are predicted too.
        may_be_too_small = served.is_budget_chosen and split == "pred"
        if may_be_too_small and exceeding(source.counts, axis_sizes(budget, source.layout)).any():
            larger = choose_budget([GraphSubset(source, source.table.ids, False)], self.batch_size)
            return served._replace(budget=larger)
        return served._replace(drawing=self._made[1]) if split == "train" else served

    def _loader(self, split: str, random_seed: int) -> PaddedLoader:
        shuffle = self.shuffle and split == "train" and not getattr(self.trainer, "overfit_batches", 0)
        serve = functools.partial(self._served_graphs, split)
        oversized = self._oversized if split == "train" else None
        loader = PaddedLoader(serve, shuffle, random_seed, oversized, is_scored=split != "pred", **self.loader_options)
        if split == "train" and self.trainer is not None:
            self._announce(budget_line(loader.budget, fill_of(loader), is_estimated(loader)))
        return loader


def _graphs_by_argument(split: DatasetSplit) -> _GraphsByArgument:
    ids = {f"{part}_dataset": np.flatnonzero(split.parts == number) for number, part in enumerate(PARTS)}
    return {name: (split.source, part) for name, part in ids.items() if len(part)}
