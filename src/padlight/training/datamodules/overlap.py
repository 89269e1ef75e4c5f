"""Rows of CSV files that are scored although the weights were trained on them, perhaps from another file."""

from typing import Optional, Set

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info

from padlight.checkpoints import Record

NO_ROWS = np.zeros(0, np.int64)


class Overlap:
    """Finds scored rows that were trained on, by a hash of their molecule, their node's id or their link's two ids.

    Attributes:
        pretrained: The rows that the weights knew before they were fine-tuned.
    """

    def __init__(self) -> None:
        self.pretrained = NO_ROWS
        self._said: Set[str] = set()

    def record(self, trained: np.ndarray) -> Record:
        """Return the part of a split's record that lists the ``trained`` rows and the pretrained ones."""
        rows = {"rows": np.union1d(trained, self.pretrained), "pretrained": self.pretrained}
        return {key: torch.from_numpy(each) for key, each in rows.items() if len(each)}

    def set_pretrained(self, rows: Optional[torch.Tensor]) -> bool:
        """Make these ``rows`` of a record the pretrained ones, and return whether that is a change."""
        earlier, self.pretrained = self.pretrained, NO_ROWS if rows is None else rows.cpu().numpy()
        return not np.array_equal(earlier, self.pretrained)

    def left_out(self, split: str, rows: np.ndarray) -> np.ndarray:
        """Which ``rows`` of a drawn split are not to be scored. If that were all, none are, and ``report`` says so."""
        is_known = np.isin(rows, self.pretrained)
        if is_known.all() or not is_known.any():
            return np.zeros(len(rows), bool)
        self.say(
            f"{is_known.sum():,} rows are left out of the {split} split, as the first weights were trained on them."
        )
        return is_known

    def report(self, split: str, rows: np.ndarray, record: Record, kind: str) -> None:
        """Say how many ``rows`` of a scored split the ``record`` lists as trained on. They are served all the same."""
        count = int(np.isin(rows, record["rows"].cpu()).sum()) if "rows" in record else None
        if count is None and len(rows):
            self.say(f"Nothing records what the model was trained on, so the {split} rows may be among that.")
        elif count:
            self.say(f"{count:,} of the {len(rows):,} {split} rows have {kind} that is trained on. Scores may flatter.")

    def say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            rank_zero_info(line)
