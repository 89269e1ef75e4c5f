"""Standardising the features of a ``GraphCSV`` inside a module, so that checkpoints and exports hold the statistics."""

from typing import Dict, Mapping

import torch
from torch import Tensor, nn

from padlight.sampling.seeds import NodeSeeds
from padlight.training.sampled import SampledDataModule

_MOST_FILLED = 0.5  # A column with no more entries than this share counts as sparse.


class Scaling(nn.Module):
    """Computes ``(rows - mean) / std``."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std


def scalings_for(datamodule: SampledDataModule) -> Dict[str, Scaling]:
    """Fit a scaling of ``x`` to the training nodes, or for links to all, and of ``edge_attr`` to the message edges."""
    datamodule._prepare()
    graph, seeds, found = datamodule._graph, datamodule._seeds.get("train"), {}
    if _is_matrix(graph.data.x):
        found["x"] = _fitted(graph.data.x[seeds.ids] if isinstance(seeds, NodeSeeds) else graph.data.x, shifts=True)
    if _is_matrix(graph.data.edge_attr):  # They may serve as weights, which must keep their sign.
        found["edge_attr"] = _fitted(graph.data.edge_attr[next(iter(graph.kept.values()), slice(None))], shifts=False)
    return found


def stored_scalings(state_dict: Mapping[str, Tensor]) -> Dict[str, Scaling]:
    """Return the scalings whose statistics a ``state_dict`` holds, by field."""
    keys = [key for key in ("x", "edge_attr") if f"scaling.{key}.mean" in state_dict]
    return {key: Scaling(*(state_dict[f"scaling.{key}.{name}"].clone() for name in ("mean", "std"))) for key in keys}


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.is_floating_point()


def _fitted(rows: Tensor, shifts: bool) -> Scaling:
    """Standardise each column. A sparse one is only divided by the size of its entries, or rare ones would be huge."""
    wide, filled = rows.double(), (rows != 0).sum(0)
    size = (wide.square().sum(0) / filled.clamp(min=1)).sqrt()
    size = torch.where(size > 0, size, 1.0)
    is_dense = (filled > _MOST_FILLED * len(rows)) & shifts
    deviation = wide.std(0, unbiased=False)
    std = torch.where(is_dense & (deviation > size * torch.finfo(rows.dtype).eps), deviation, size)
    return Scaling(torch.where(is_dense, wide.mean(0), 0.0).to(rows.dtype), std.to(rows.dtype))
