"""Which fields of the large graph a batch carries, and reading a sample's rows of them."""

from typing import Any, Collection, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric import Index
from torch_geometric.typing import TensorFrame
from torch_geometric.utils import is_sparse

from padlight.batching.padding.gather import take
from padlight.batching.schema.field_names import as_name, fields_of, meant_by, typed_name
from padlight.batching.schema.levels import FIXED_LEVELS
from padlight.sampling.graph import LargeGraph, describe
from padlight.sampling.stores import Stored, whole

_IDS = {"node": "n_id", "edge": "e_id"}
_ADDED = ("seed_mask", "input_id", "node_mask", "edge_mask", "graph_mask", "link_mask", "batch", "ptr")
_WHOLE = "whole"  # The level of a value that a batch holds as it is.
# What RandomLinkSplit sets aside. The labels may be as many as the edges by chance.
OF_LINKS = tuple(f"{sign}edge_label{end}" for sign in ("", "pos_", "neg_") for end in ("", "_index"))
_OF_NODES = tuple(f"{split}_{end}" for split in ("train", "val", "valid", "test", "pred") for end in ("idx", "index"))


class _Field(NamedTuple):
    kind: Any  # The node or edge type.
    key: str
    level: str
    values: Any


class Fields:
    """Every field of the graph, but for those that are excluded, or from which splits are read.

    ``inputs`` are fields, or their names, from which seeds or labels are read.

    Attributes:
        fields: The tensors and arrays with a row for each node or edge, and the other tensors as graph-level.
        carried: What is no tensor in a batch: lists and frames with such rows, and values that stay as they are.
        uncopied: The values of which nothing is made at set-up: those left out, and those that a step reads rows of.
    """

    def __init__(
        self,
        graph: LargeGraph,
        levels: Optional[Mapping[Any, str]],
        exclude_keys: Collection[Any],
        inputs: Sequence[Any],
    ) -> None:
        if isinstance(exclude_keys, str):
            raise TypeError(f"exclude_keys takes a list of field names. Pass [{exclude_keys!r}].")
        self.graph = graph
        self.declared = {as_name(key): level for key, level in (levels or {}).items()}
        excluded, names = set(map(as_name, exclude_keys)), [key for key, _ in fields_of(graph.data).items()]
        for key, level in self.declared.items():
            if not meant_by(key, names) or level not in ("node", "edge", "graph"):
                raise ValueError(
                    f"levels gives {key!r} the level {level!r}. The fields are {names}, and the "
                    "levels 'node', 'edge' and 'graph'."
                )
        self.fields: List[_Field] = []
        self.carried: List[_Field] = []
        self.uncopied: List[Any] = []
        by_level: Any = [("node", graph.node_stores), ("edge", graph.edge_stores)]
        for store in graph.data.stores:
            kinds = {level: kind for level, stores in by_level for kind, held in stores.items() if held is store}
            for key, values in store.items():
                own = next(iter(kinds.values()), None) if graph.is_hetero else None
                declared = self.declared.get(typed_name(own, key), self.declared.get(key))
                known_as = key, typed_name(own, key)
                is_input = any(each in known_as if isinstance(each, str) else _is(each, values) for each in inputs)
                is_excluded = bool(excluded & {key, typed_name(own, key)})
                is_of_split = key in _OF_NODES or (is_input and (is_indices(key) or key in OF_LINKS))
                if key == "edge_label":  # Another type's may be the very same tensor.
                    is_of_split = any(isinstance(each, str) and each == typed_name(own, key) for each in inputs)
                found = None
                if not is_excluded and key not in ("edge_index", "num_nodes") and (declared or not is_of_split):
                    found = self._level(kinds, key, values, declared, is_input)
                if found is not None:
                    is_held = found == "graph" or (found != _WHOLE and _is_array(values))
                    (self.fields if is_held else self.carried).append(_Field(kinds.get(found, own), key, found, values))
                is_read = is_input or is_of_split or key.endswith("_mask") or key == "edge_index"
                if not is_read and found != "graph":
                    self.uncopied.append(values)

    def in_digest(self, field: _Field) -> bool:
        """Whether a loader's digest covers it. More would make the data of released checkpoints look changed."""
        is_declared = field.key in self.declared or typed_name(field.kind, field.key) in self.declared
        return is_declared or not (field.level == "graph" or is_indices(field.key) or field.key in OF_LINKS)

    def _level(
        self, kinds: Mapping[str, Any], key: str, values: Any, declared: Optional[str], is_input: bool
    ) -> Optional[str]:
        if declared == "graph" and key not in _ADDED:
            return declared
        sizes = {"node": self.graph.num_nodes.get(kinds.get("node", ""))}
        sizes["edge"] = self.graph.num_edges[kinds["edge"]] if "edge" in kinds else None
        name = f"{self.graph.name(next(iter(kinds.values()), None))}.{key}"
        fitting = [level for level in kinds if rows_in(values) == sizes[level]]
        # PyG joins such a field along its last dimension, and takes one of an edge type for pairs of nodes.
        has_rows = bool(fitting) and ("edge" not in kinds if self.graph.is_hetero else _is_vector(values))
        if is_indices(key) and not has_rows:
            raise ValueError(
                f"{name} is {describe(values)}. By its name, PyG takes it for node ids, which a sample numbers anew. "
                f"Rename it if it has a row for each node or edge, keep it whole with levels={{{key!r}: 'graph'}}, or "
                f"leave it out with exclude_keys=[{key!r}]."
            )
        named = declared or FIXED_LEVELS.get(key) or next((level for level, ids in _IDS.items() if key == ids), None)
        if named is not None and (declared or named in kinds) and named not in fitting:
            raise ValueError(
                f"{name} is {describe(values)}, but as a field of level {named!r} it needs {sizes[named]} rows. "
                f"Mend it, or leave it out with exclude_keys=[{key!r}]."
            )
        level = next((level for level in (named, key.split("_")[0]) if level in fitting), None)
        if level is None and len(fitting) > 1:
            raise ValueError(
                f"{name} could be node-level or edge-level, as the graph has {len(values)} of each. Say which, as in "
                f"levels={{{key!r}: 'node'}}."
            )
        level = level or next(iter(fitting), None)
        if (
            level
            and key == _IDS[level]
            and _is_array(values)
            and torch.equal(torch.as_tensor(whole(values)).cpu().long(), torch.arange(len(values)))
        ):
            return None
        if level and key in (*_ADDED, *_IDS.values()):
            raise ValueError(
                f"{name} has a name that a sampled batch needs for itself. Rename the field, or leave it out with "
                f"exclude_keys=[{key!r}]."
            )
        if level and isinstance(values, (list, tuple)) and any(isinstance(each, Tensor) for each in values):
            raise TypeError(
                f"{name} is a list with a tensor for each {level}, which cannot be padded. Stack them into one tensor, "
                f"or pass exclude_keys=[{key!r}]."
            )
        if level is None and not is_input and key not in _ADDED:
            level = "graph" if isinstance(values, Tensor) and values.numel() else _WHOLE
        if level and is_sparse(values):
            raise TypeError(f"{name} is sparse, and cannot be padded. Make it dense, or pass exclude_keys=[{key!r}].")
        return level


def is_indices(key: str) -> bool:
    """Whether PyG takes a field of this name for node ids."""
    return "index" in key or key == "face"


def rows_in(values: object) -> Optional[int]:
    """The length of something whose rows can be sampled."""
    if isinstance(values, (Tensor, Stored, np.ndarray)):
        return values.shape[0] if values.shape else None
    return len(values) if isinstance(values, (list, tuple, TensorFrame)) else None


def read_rows(values: Any, ids: Tensor) -> object:
    """``values[ids]``, on the device of the values. Numbers in an array become a tensor."""
    if isinstance(values, Tensor):
        plain = values.as_tensor() if isinstance(values, Index) else values
        return take(plain.detach(), ids.to(values.device))
    if isinstance(values, Stored):
        return values[ids.cpu()].detach()
    if isinstance(values, TensorFrame):
        return values[ids.to(values.device or "cpu")]
    if isinstance(values, (list, tuple)):
        return [values[each] for each in ids.tolist()]
    rows = np.asarray(values[ids.cpu().numpy()])  # Of a memory map, only these rows are read.
    return torch.from_numpy(rows) if _is_array(rows) else rows


def _is(given: object, values: object) -> bool:
    """Whether an argument is a field itself. Python shares its small numbers."""
    return given is values and rows_in(values) is not None


def _is_array(values: object) -> bool:
    return isinstance(values, (Tensor, Stored)) or (isinstance(values, np.ndarray) and values.dtype.kind in "biufc")


def _is_vector(values: object) -> bool:
    return len(getattr(values, "shape", [0])) == 1
