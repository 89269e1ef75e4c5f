"""Large dropout masks from a hash of each entry's position. On a CPU, torch draws them one by one, on one thread."""

import math
from typing import List

import torch
from torch import Tensor
from torch.fx import GraphModule

from padlight.passes.editing import aten
from padlight.tracing.prune import is_alias

_LARGE = 1 << 16
_MULTIPLIERS = (-2048144789, -1028477387)  # Those of MurmurHash3's finaliser, as signed integers.


def hash_draws(module: GraphModule) -> None:
    """The masks keep their distribution, and follow from two keys that torch's generator draws in their place."""
    for node in list(module.graph.nodes):
        if node.target is aten.bernoulli_.float and not any(node.kwargs.values()):
            blank, value = node.all_input_nodes[0], node.meta["val"]
            while is_alias(blank) and len(blank.users) == 1:
                blank = blank.all_input_nodes[0]
            is_fresh = len(blank.users) == 1 and blank.target in (aten.full.default, aten.empty_like.default)
            if is_fresh and value.is_contiguous() and _LARGE <= value.numel() < 2**31:
                with module.graph.inserting_before(node):
                    options = {"dtype": torch.int32, "device": value.device}
                    keys = module.graph.call_function(aten.randint.low, (-(2**31), 2**31, [2]), options)
                keys.meta["val"] = value.new_empty(2, dtype=torch.int32)
                node.target, node.args = bernoulli, (keys, list(value.shape), (*node.args, 0.5)[1], value.dtype)
                node.kwargs = {}
    module.recompile()


def bernoulli(keys: Tensor, shape: List[int], p: float, dtype: torch.dtype) -> Tensor:
    positions = torch.arange(math.prod(shape), dtype=torch.int32, device="cpu").view(shape)
    bits = _mixed(_mixed(positions ^ keys[0]) ^ keys[1]) & (2**31 - 1)
    kept = (bits <= round(p * 2**31) - 1).to(dtype)
    return kept.as_strided(shape, kept.stride())  # So that Inductor stores it, and hashes once.


def _mixed(bits: Tensor) -> Tensor:
    for shift, multiplier in zip((16, 13), _MULTIPLIERS):
        bits = (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * multiplier
    return bits ^ ((bits >> 16) & 0xFFFF)
