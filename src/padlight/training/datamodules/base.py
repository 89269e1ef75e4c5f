"""What all padded datamodules share."""

from typing import Any, List, Optional

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info

from padlight.batching.loading.planned_loader import PlannedLoader, Ranks, shared_random_seed
from padlight.checkpoints import Record, TrainedSplit
from padlight.datasets.table import TableDataset, require_classes
from padlight.masking.maskers import Masker, PaddingMasker
from padlight.sampling.splits import SCORED_SPLITS
from padlight.training.datamodules.overlap import NO_ROWS, Overlap
from padlight.training.lightning_private import tell_writers_the_indices
from padlight.training.modules.mixin import MaskedStepMixin
from padlight.utils.arguments import positive_int

SPLITS = ("train", "val", "test", "pred")


class PaddedDataBase(LightningDataModule):
    """The base of the padded datamodules, which gives Lightning a loader for each of ``SPLITS``.

    A subclass reads its data in ``_prepare`` and makes loaders in ``_loader``. With ``_split_state`` and ``_keep_to``,
    it makes sure that a model is not scored on what it was trained on.
    """

    _ROW = "a molecule"  # What `_rows` goes by, for messages.

    def __init__(self, seed: Optional[int], masker: Optional[Masker], require_mixin: bool) -> None:
        super().__init__()
        self.seed = None if seed is None else positive_int("seed", seed, least=0)
        self.masker = PaddingMasker() if masker is None else masker
        self.require_mixin = require_mixin
        self._announced: Optional[str] = None
        self._overlap = Overlap()

    def setup(self, stage: Optional[str] = None) -> None:
        """Read and check the data, and choose the budget. Done again only for what has been replaced since."""
        self._refuse_without_mixin()
        self._prepare()
        if self.trainer is not None:
            tell_writers_the_indices(self.trainer)
        vars(self).pop("val_dataloader", None)
        is_stock = type(self).val_dataloader is PaddedDataBase.val_dataloader
        if stage == "fit" and is_stock and not self._has("val"):
            vars(self)["val_dataloader"] = None  # Lightning then skips validation.

    def teardown(self, stage: Optional[str] = None) -> None:
        vars(self).pop("val_dataloader", None)

    def train_dataloader(self) -> Any:
        return self._served("train")

    def val_dataloader(self) -> Any:
        return self._served("val")

    def test_dataloader(self) -> Any:
        return self._served("test")

    def predict_dataloader(self) -> Any:
        return self._served("pred")

    def _prepare(self) -> None:
        """Read the data and settle the budget, unless nothing has changed since the last call."""
        raise NotImplementedError

    def _has(self, split: str) -> bool:
        """Return whether there is data for ``split``."""
        raise NotImplementedError

    def _argument_of(self, split: str) -> str:
        """Return the name of the argument that gives ``split``, for messages."""
        raise NotImplementedError

    def _loader(self, split: str, random_seed: int) -> PlannedLoader:
        """Make the loader of ``split`` from the prepared data."""
        raise NotImplementedError

    def _served(self, split: str) -> Any:
        """Return the loader of ``split`` for the running stage, after all checks."""
        self._refuse_without_mixin()
        self._prepare()
        module = self.trainer.lightning_module if self.trainer is not None else None
        is_fitting = module is not None and self.trainer.state.fn == "fit"  # type: ignore[union-attr]
        trained = getattr(module, "_trained_split", None)
        if trained is not None and (trained.is_from_checkpoint or not is_fitting):
            if self._overlap.set_pretrained(trained.state.get("pretrained")):
                self._split_again()
            self._keep_to(trained, split, is_fitting)
            classes = trained.state.get("classes", {})
            for table in self._tables(split) if split in SCORED_SPLITS else ():
                require_classes(table, {name: classes.get(name, own) for name, own in table.classes.items()})
        if not self._has(split):
            raise ValueError(f"This stage needs {self._argument_of(split)}, which {type(self).__name__} was not given.")
        if split == "train" or (split in SCORED_SPLITS and (trained or self._has("train"))):
            record = trained.state if trained and split != "train" and "rows" in trained.state else self._table_record()
            if is_fitting and split == "train" and isinstance(module, MaskedStepMixin):
                module._trained_split = TrainedSplit({**self._split_state(), **record})
            for scored in SCORED_SPLITS if split == "train" else [split]:
                self._overlap.report(scored, self._rows(scored), record, self._ROW)
        return self._attach(self._loader(split, shared_random_seed() if self.seed is None else self.seed))

    def _rows(self, split: str) -> np.ndarray:
        """A hash for each row of ``split``, if it comes from a CSV file."""
        return NO_ROWS

    def _tables(self, split: str) -> List[TableDataset]:
        """The CSV datasets behind ``split``."""
        return []

    def _split_again(self) -> None:
        """Draw the split anew, since other rows count as pretrained."""

    def _start_fit(self, earlier: Optional[TrainedSplit]) -> None:
        """Keep what an ``earlier`` fit has trained the weights on from being scored."""
        self._prepare()
        tables, state = self._tables("train"), earlier.state if earlier else {}
        # What was known of other targets is no leak.
        if not tables or (state.get("classes") and state["classes"].keys().isdisjoint(tables[0].classes)):
            earlier, state = None, {}
        goes_on = "rows" in state and np.array_equal(state["rows"].cpu(), self._table_record().get("rows", ()))
        if self._overlap.set_pretrained(state.get("pretrained" if goes_on else "rows")):
            self._split_again()
        if earlier and "rows" not in state:
            self._overlap.say("Nothing records what the first weights were trained on, so such rows may be scored.")

    def _table_record(self) -> Record:
        tables = self._tables("train")
        return {**self._overlap.record(self._rows("train")), "classes": tables[0].classes} if tables else {}

    def _split_state(self) -> Record:
        """Record the present split for ``_keep_to``. Checkpoints store this, so its keys must stay as they are."""
        raise NotImplementedError

    def _keep_to(self, trained: TrainedSplit, split: str, is_fitting: bool) -> None:
        """Take over the split that the weights were trained on, or refuse to serve ``split`` if it could leak."""
        raise NotImplementedError

    def _announce(self, line: str) -> None:
        """Log ``line`` unless it was the last one, as Lightning may ask for a loader in every epoch."""
        if line != self._announced:
            self._announced = line
            rank_zero_info(line)

    def _attach(self, loader: PlannedLoader) -> PlannedLoader:
        loader.masker = self.masker
        loader.ranks = None if self.trainer is None else Ranks(self.trainer.global_rank, self.trainer.world_size)
        return loader

    def _refuse_without_mixin(self) -> None:
        module = self.trainer.lightning_module if self.trainer is not None else None
        if self.require_mixin and module is not None and not isinstance(module, MaskedStepMixin):
            name = type(module).__name__
            raise TypeError(
                f"{name} would train and score on padding. Declare it as `class {name}(padlight.MaskedStepMixin, "
                "LightningModule)`, or pass require_mixin=False if it masks for itself."
            )
