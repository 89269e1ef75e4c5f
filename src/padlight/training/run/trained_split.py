"""The split that a module's weights were trained on, which validation and testing then keep to."""

from typing import Any, Dict, NamedTuple, Optional


class TrainedSplit(NamedTuple):
    """``state`` is the datamodule's own record, in plain values and tensors."""

    state: Dict[str, Any]
    is_from_checkpoint: bool = False

    @classmethod
    def of_entry(cls, entry: Dict[str, Any]) -> Optional["TrainedSplit"]:
        if entry.get("format") == 1:  # It has only the digest of the training loader.
            return cls({"digest": entry["data"]}, True)
        return cls(entry["split"], True) if "split" in entry else None
