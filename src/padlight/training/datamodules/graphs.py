"""The LightningDataModule that pads."""

import copy
import functools
from typing import Any, Dict, List, Optional, Sequence, Set, Tuple, Union

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import Dataset, IterableDataset
from torch_geometric.data import Data, HeteroData

from padlight.batching.budget import Budget, choose_budget, types_of
from padlight.batching.loading.padded_loader import PaddedLoader, Serving, check_loader_options
from padlight.batching.pad import axis_sizes
from padlight.batching.planning.oversized import Oversized, exceeding
from padlight.batching.planning.random_split import Split, random_split
from padlight.batching.planning.sizing import Part, check_batches_fit, check_every_graph_fits
from padlight.batching.planning.sources import Source, open_sources
from padlight.checkpoints import differing
from padlight.masking.dataloader import DEFAULT_BATCH_SIZE
from padlight.masking.maskers import Masker
from padlight.training.accelerator import IPUAccelerator
from padlight.training.datamodules.base import PaddedDataBase
from padlight.training.datamodules.fill import budget_line, fill_of, is_estimated, shows_progress
from padlight.training.run.trained_split import TrainedSplit
from padlight.utils.arguments import positive_int

Graphs = Union[Dataset, Sequence[Data], Sequence[HeteroData], None]
_SPLITS = ("train_dataset", "val_dataset", "test_dataset", "pred_dataset")


class PaddedDataModule(PaddedDataBase):
    """Serves datasets of graphs in batches of one size, shared by all stages.

    Args:
        train_dataset: The training graphs: a PyG or torch dataset, or a list. Each dataset is optional.
        val_dataset: The validation graphs.
        test_dataset: The test graphs.
        pred_dataset: The graphs to predict. With ``dataset``, all of that by default.
        dataset: One dataset to split at random, instead of the first three.
        split: The shares of training, validation and test graphs in ``dataset``.
        seed: Seeds the split and the shuffle. If None, the split uses 0 and the shuffle ``seed_everything``'s seed.
        batch_size: The mean number of real graphs in a step.
        budget: The padded sizes. Overrides ``batch_size``, and is otherwise chosen in ``setup``.
        shuffle: Whether training graphs are dealt anew in each epoch.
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
        seed: Optional[int] = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        budget: Optional[Budget] = None,
        shuffle: bool = True,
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
        if not 1 <= len(split) <= 3 or min(split) < 0 or abs(sum(split) - 1) > 1e-6:
            raise ValueError(f"split={split!r} must be the training, validation and test shares, adding up to 1.")
        self.train_dataset, self.val_dataset = train_dataset, val_dataset
        self.test_dataset, self.pred_dataset = test_dataset, pred_dataset
        self.dataset, self.split, self.shuffle = dataset, tuple(split), shuffle
        self.batch_size = positive_int("batch_size", batch_size)
        self.budget, self._oversized = budget, Oversized(oversized)
        self.levels, self.follow_batch, self.exclude_keys = levels, follow_batch, exclude_keys
        self.loader_options = check_loader_options({"num_workers": num_workers, **loader_options})
        self._sources: Dict[str, Source] = {}
        self._read_names: Set[str] = set()
        self._split: Optional[Split] = None  # The latest that holds. Its source is not the current one if graphs moved.
        self._splits: Dict[str, Tuple[Source, Optional[np.ndarray]]] = {}
        self._chosen: Optional[Budget] = None
        self._chosen_for: Optional[int] = None
        self._fit_budget: Optional[Budget] = None  # The one that the running fit began with.
        self._is_sized = False  # Whether the budget has been chosen since the data was read.

    @property
    def num_oversized(self) -> int:
        """The graphs that a training epoch skips or trims, as counted by the latest training loader."""
        return self._oversized.count

    def setup(self, stage: Optional[str] = None) -> None:
        """Read and check the data, and choose the budget. Done again only for what has changed since."""
        self._sources = {name: source for name, source in self._sources.items() if source.is_current(thorough=True)}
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
        datasets = {name: getattr(self, name) for name in ("dataset", *_SPLITS) if getattr(self, name) is not None}
        if not datasets:
            raise ValueError(f"PaddedDataModule has no data. Pass dataset, or any of {', '.join(_SPLITS)}.")
        current = {n: s for n, s in self._sources.items() if s.dataset is datasets.get(n) and s.is_current()}
        if not current.keys() == datasets.keys() == self._read_names:
            self._read(datasets, current)
        parts, is_same_size = self._parts(), self._chosen_for == self.batch_size
        if self.budget is None or (self.budget is self._chosen and not (self._is_sized and is_same_size)):
            lenient = self._oversized.allowed and self._has("train")
            earlier = self.budget if is_same_size else None
            self.budget = self._chosen = choose_budget(parts, self.batch_size, None, lenient, earlier)
            self._chosen_for, self._is_sized = self.batch_size, True
        for source, ids, trains in parts:
            sizes = axis_sizes(self.budget, source.layout)
            check_batches_fit(source, sizes)
            if not (trains and self._oversized.allowed):
                check_every_graph_fits(source.table, source.counts, sizes, ids, trains)

    def _parts(self) -> List[Part]:
        """What the budget is for. Predicting all of ``dataset`` must not bring the training outliers back."""
        return [
            Part(source, source.table.ids if ids is None else ids, name == "train_dataset")
            for name, (source, ids) in self._splits.items()
            if name != "pred_dataset" or self.pred_dataset is not None
        ]

    def _read(self, datasets: Dict[str, Any], current: Dict[str, Source]) -> None:
        if isinstance(self.dataset, IterableDataset):
            raise TypeError("An IterableDataset cannot be split. Pass train_dataset and val_dataset instead.")
        workers = self.loader_options["num_workers"]
        types = {} if self.budget is self._chosen else types_of(self.budget)
        progress = shows_progress(self.trainer)
        fields = self.levels, self.follow_batch, self.exclude_keys
        sources = dict(zip(datasets, open_sources(datasets, *fields, workers, types, progress, current)))
        splits: Dict[str, Tuple[Source, Optional[np.ndarray]]] = {}
        if "dataset" in sources:
            whole = sources["dataset"]
            splits = self._splits_of(self._deal(whole))
            splits["pred_dataset"] = whole, None
        splits.update({name: (source, None) for name, source in sources.items() if name != "dataset"})
        self._sources, self._read_names, self._splits, self._is_sized = sources, set(sources), splits, False

    def _deal(self, source: Source) -> Split:
        kept = random_split(source, self.split, self.seed or 0, self._split)
        # Without its split, the dataset can still be predicted. A new one then serves to choose the budget.
        split = kept or random_split(source, self.split, self.seed or 0, None)
        assert split is not None
        for number, (name, share) in enumerate(zip(_SPLITS, self.split)):
            if share > 0 and number not in split.parts:
                raise ValueError(
                    f"split={self.split} of {len(split.parts)} graphs leaves {name} empty. Raise its share, or set 0."
                )
        self._split = kept or self._split
        return split

    def _split_state(self) -> Dict[str, Any]:
        if self.dataset is None or self._split is None:
            return {}
        return {"parts": torch.tensor(self._split.parts, dtype=torch.uint8), "contents": self._split.source.contents()}

    def _keep_to(self, trained: TrainedSplit, split: str, is_fitting: bool) -> None:
        # Without reloading, a resumed fit refuses any other training graphs.
        is_at_risk = self.trainer.reload_dataloaders_every_n_epochs if is_fitting else split in ("val", "test")  # type: ignore[union-attr]
        if not is_at_risk or self.dataset is None:
            return
        state, source = trained.state, self._sources["dataset"]
        if "parts" in state:
            parts = state["parts"].cpu().long().numpy()
            is_same = len(parts) <= len(source.table) and not differing(state["contents"], source.contents(len(parts)))
            if is_same and not (self._split and np.array_equal(parts, self._split.parts[: len(parts)])):
                rank_zero_info("The dataset is split as it was when the model was trained.")
                self._split = Split(source, parts)
                split_now = self._deal(source) if is_fitting else self._split  # Graphs may have been appended.
                self._splits = {**self._splits_of(split_now), "pred_dataset": self._splits["pred_dataset"]}
                self._is_sized = False
                self._prepare()
        else:
            is_same = "digest" not in state or not self._has("train") or self._train_digest() == state["digest"]
        if not is_same and trained.is_from_checkpoint and self._has("train") and self.split[0] < 1:
            raise ValueError(
                "dataset is not the dataset that the checkpoint was trained on, or is split otherwise, so graphs that "
                "were trained on could be scored. Use the fit's data and split, or pass train_dataset, val_dataset or "
                "test_dataset instead."
            )

    def _train_digest(self) -> str:
        serve = functools.partial(self._serving, "train")
        return PaddedLoader(serve, False, 0, copy.copy(self._oversized), is_scored=False).digest()

    @staticmethod
    def _splits_of(split: Split) -> Dict[str, Tuple[Source, Optional[np.ndarray]]]:
        ids = {name: np.flatnonzero(split.parts == number) for number, name in enumerate(_SPLITS[:3])}
        return {name: (split.source, part) for name, part in ids.items() if len(part)}

    def _serving(self, split: str, earlier: Optional[Budget]) -> Serving:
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
        budget, chosen = self.budget, self.budget is self._chosen
        is_ipu = isinstance(getattr(self.trainer, "accelerator", None), IPUAccelerator)
        if is_ipu and self.trainer and self.trainer.global_step and self._fit_budget not in (None, budget):
            raise ValueError(
                f"The data or the settings have changed, and now need {budget}, but the IPU's step is compiled for "
                f"{self._fit_budget}. Pass a budget that suits the whole fit: Budget.from_dataset(all_graphs, "
                "batch_size)."
            )
        if chosen and split == "pred" and exceeding(source.counts, axis_sizes(budget, source.layout)).any():
            budget = choose_budget([Part(source, source.table.ids, False)], self.batch_size)
        return Serving(source, ids, budget, self.batch_size if chosen else None, chosen)

    def _loader(self, split: str, seed: int) -> PaddedLoader:
        shuffle = self.shuffle and split == "train" and not getattr(self.trainer, "overfit_batches", 0)
        serve, oversized = functools.partial(self._serving, split), self._oversized if split == "train" else None
        loader = PaddedLoader(serve, shuffle, seed, oversized, is_scored=split != "pred", **self.loader_options)
        if split == "train" and self.trainer is not None:
            self._announce(budget_line(loader.budget, fill_of(loader), is_estimated(loader)))
        return loader
