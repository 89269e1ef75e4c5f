"""What a trace makes of the leaves of a batch that are no tensors, and the error of a step that it cannot repeat."""

import dataclasses
import sys
import traceback
from enum import Enum
from typing import Any, Iterator, List, NamedTuple, NoReturn, Tuple

from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.padding.metadata import padding_of, set_padding
from padlight.batching.schema.trees import members_of
from padlight.lowering.frames import is_called_by_user
from padlight.lowering.state import refuse, refuse_later


class TraceError(RuntimeError):
    """The step does something that a traced step cannot repeat correctly, such as branching on a tensor's value.

    It is raised before any wrong update is made. The message names the module, the line and a remedy.

    Examples:
        >>> import torch, padlight
        >>> try:
        ...     padlight.backward_graph(lambda x: x if x.sum() > 0 else -x, torch.ones(3, requires_grad=True))
        ... except padlight.TraceError as error:
        ...     print(str(error).partition(":")[0])
        The step is not static
    """


def is_constant(leaf: object) -> bool:
    """A graph gets its numbers as float64, which holds no larger integers."""
    return leaf is None or isinstance(leaf, (float, Enum)) or (isinstance(leaf, int) and abs(leaf) <= 2**53)


class LeafSpec(NamedTuple):
    """What a trace depends on in one input: the shape and dtype of a tensor, or in ``shape`` a constant's value."""

    name: str
    shape: Any
    dtype: Any = None


def specs_of(leaves: List[Tuple[str, Any]]) -> List[LeafSpec]:
    return [
        LeafSpec(name, leaf.shape, leaf.dtype)
        if isinstance(leaf, Tensor)
        else LeafSpec(name, leaf if is_constant(leaf) else "")
        for name, leaf in leaves
    ]


class HostValue:
    """Stands in a traced step for an input that is no tensor. It can be passed on and returned, but not read."""

    def __init__(self, name: str, what: str = "is no tensor") -> None:
        self.name = name
        self.what = what

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def refuse(self, *args: Any) -> NoReturn:
        refuse(*self._refusal())

    def __getattr__(self, name: str) -> NoReturn:
        """The user's ``getattr`` must not get its default. Libraries look for methods such as ``to``."""
        frames = (each for each in traceback.walk_stack(sys._getframe(1)) if each[0].f_code.co_name != "by_name")
        if not name.startswith("__") and is_called_by_user(frames):
            self.refuse()
        raise AttributeError(name)

    def __len__(self) -> int:
        """A list that is only extended by it needs no values, which the next run will know."""
        refuse_later(*self._refusal())
        return 1

    def __iter__(self) -> Iterator[Any]:
        return iter([self] * len(self))

    def _refusal(self) -> Tuple[str, str]:
        problem = f"it reads {self.name}, which {self.what} and changes from batch to batch"
        return problem, "Use it in a hook such as on_train_batch_end, or keep what the step needs in a tensor field"


_BINARY = "add sub mul truediv floordiv mod pow and or"
_OTHERS = "bool int float index str format getitem contains eq ne lt le gt ge neg hash"
for _name in (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split()):
    setattr(HostValue, f"__{_name}__", HostValue.refuse)


def forget_host_notes(batch: Batch) -> None:
    """Remove what is true of this one batch only, so that a trace cannot keep it."""
    padding = padding_of(batch)
    if padding is not None:
        set_padding(batch, dataclasses.replace(padding, ids=None, counts=None, copy_of=None, versions={}))
    if isinstance(batch, Batch):
        compat.set_graph_boundaries(batch, None, None)


def restore_host_notes(batch: Batch, result: Any) -> None:
    """Give a batch that the step returned the notes of the ``batch`` that went in."""
    if isinstance(result, BaseData) and not isinstance(batch, BaseData):
        part = getattr(padding_of(result), "path", None)
        if part:
            restore_host_notes(dict(members_of(batch))[part], result)
    elif isinstance(result, BaseData) and type(result) is type(batch):
        compat.copy_graph_boundaries(batch, result)
        padding = padding_of(batch)
        if padding is not None:
            set_padding(result, padding)
    elif isinstance(result, (dict, list, tuple)):
        for item in result.values() if isinstance(result, dict) else result:
            restore_host_notes(batch, item)
