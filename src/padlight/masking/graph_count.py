"""Pooling without a size: ``int(batch.max()) + 1`` is a constant of a padded batch, and need not be read."""

from typing import Any, Callable, Dict, Optional, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from padlight.batching.gather import Padding

_MAXIMA = (Tensor.max, torch.max)
_GATHERS = (Tensor.__getitem__, Tensor.index_select, torch.index_select)
_COPIES = (Tensor.clone, Tensor.detach, Tensor.long, Tensor.to)


class StaticGraphCount(TorchFunctionMode):
    """Answers ``max()`` of a batch vector, or of one gathered from it such as ``batch[row]``, with the last slot."""

    def __init__(self, batch: Any, padding: Padding) -> None:
        super().__init__()
        self.last_graph = padding.sizes["graph"] - 1
        keys = ["batch", *(f"{key}_batch" for key in padding.layout.follow_batch)]
        # The tensors are held so that their ids stay theirs.
        self.vectors: Dict[int, Tensor] = {id(batch[key]): batch[key] for key in keys if key in batch}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        if not args or id(args[0]) not in self.vectors:
            return func(*args, **(kwargs or {}))
        if func in _MAXIMA and len(args) == 1 and not kwargs:
            # PopTorch would put a `torch.tensor` on the IPU, where it cannot be read.
            return torch.as_tensor(self.last_graph)
        result = func(*args, **(kwargs or {}))
        index = args[-1]
        gathers = func in _GATHERS and isinstance(index, Tensor) and index.dim() == 1 and index.dtype != torch.bool
        if gathers or func in _COPIES:
            self.vectors[id(result)] = result
        return result
