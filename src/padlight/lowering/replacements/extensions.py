"""PyG's choice between torch's operators and those of ``torch_scatter`` or ``pyg-lib``, which have no rules."""

from importlib import import_module
from typing import Callable

from padlight.compat import patches
from padlight.lowering.replacements.registry import REPLACEMENTS
from padlight.lowering.state import LOWERING

_CHOOSING = (
    "utils._scatter",
    "utils._segment",
    "utils._softmax",
    "utils._index_sort",
    "nn.dense.linear",
    "nn.conv.rgcn_conv",
    "nn.to_hetero_module",
)


def _or_lowering(is_compiling: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: LOWERING.get() is not None or is_compiling()


# Not by `replacing`, which would reach every file of PyG, where the answer also switches hooks and checks off.
for _file in (import_module(f"torch_geometric.{name}") for name in _CHOOSING):
    if hasattr(_file, "is_compiling"):
        REPLACEMENTS.append((patches.EXTENSIONS, _file, "is_compiling", _or_lowering))
