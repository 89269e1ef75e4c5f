"""Writes that PopTorch would lose. To it a view is a copy, and only assigning to a slice reaches the base."""

from typing import Any, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence

from torch import Tensor

from padlight import compat
from padlight.tracing.fx_queries import name_of, reads_shape_only
from padlight.tracing.source_locations import user_location
from padlight.tracing.trees import TraceError, tensors_in

_ASSIGNMENTS = ("copy", "fill", "zero", "index_put")
_SLICES = ("select", "slice", "alias")


class _View(NamedTuple):
    base: Tensor
    kind: str


class _Missed(NamedTuple):
    written: Tensor
    where: str


class Aliases:
    """Follows a step's operators, and refuses a read of a tensor that changed through another view of its memory."""

    def __init__(self, state: Sequence[Tensor]) -> None:
        self.state = state
        self.views: Dict[int, _View] = {}
        self.families: Dict[int, List[Tensor]] = {}  # By the id of the root. Holding them keeps their ids theirs.
        self.missed: Dict[int, _Missed] = {}

    def follow(self, func: Any, arguments: Mapping[str, Any], result: Any) -> None:
        tensors = tensors_in(arguments)
        name = name_of(func)
        if func.is_view:
            root = self._chain(tensors[0])[-1]
            for view in result if isinstance(result, (list, tuple)) else [result]:
                if view is not tensors[0]:
                    self.views[id(view)] = _View(tensors[0], name)
                    self.families.setdefault(id(root), [root]).append(view)
                    if id(tensors[0]) in self.missed:
                        self.missed[id(view)] = self.missed[id(tensors[0])]
        elif compat.writes_in_place(func):
            written = compat.written_arguments(func)
            sources = tensors_in([value for key, value in arguments.items() if key not in written])
            for target in tensors_in([arguments[key] for key in written]):
                self._write(name, target, sources)
        elif not reads_shape_only(name):
            self.check(tensors)

    def check(self, tensors: Iterable[Any]) -> None:
        for missed in filter(None, (self.missed.get(id(tensor)) for tensor in tensors)):
            raise TraceError(
                f"The step changes a tensor in place, at\n{missed.where}\nand then uses another view of it, which on "
                "an IPU would keep its old values. Compute a new tensor, or assign to a slice, as in x[:2] = x[:2] * 2."
            )

    def _write(self, name: str, target: Tensor, sources: List[Tensor]) -> None:
        missed: Optional[_Missed] = self.missed.get(id(target))
        # `x[:2] *= 2` changes a slice, and then assigns it to the same place.
        makes_up = missed is not None and name == "copy" and sources[0] is missed.written
        self.check(sources if makes_up else [target, *sources])
        chain = self._chain(target)
        is_buffer = not chain[-1].requires_grad and any(chain[-1] is tensor for tensor in self.state)
        reached = [target]
        for view, base in zip(chain, chain[1:]):
            kind = self.views[id(view)].kind
            if not ((is_buffer and kind == "detach") or (name in _ASSIGNMENTS and kind in _SLICES)):
                break
            reached.append(base)
        others = [view for view in self.families.get(id(chain[-1]), ()) if not any(view is t for t in reached)]
        if others:
            self.missed.update(dict.fromkeys(map(id, others), _Missed(target, user_location())))
        for tensor in reached:
            self.missed.pop(id(tensor), None)

    def _chain(self, tensor: Tensor) -> List[Tensor]:
        return [tensor, *self._chain(self.views[id(tensor)].base)] if id(tensor) in self.views else [tensor]
