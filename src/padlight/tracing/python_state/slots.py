"""Where a module holds its tensors, and running it on stand-ins for them."""

from contextlib import contextmanager
from typing import Any, Dict, Iterator, List, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from padlight import compat

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
Identity = Tuple[int, Any]  # The id of a slot's holder, and its key.


class Attributes:
    """An object's attributes by item, for one that has no dictionary to write to: a class, a cell, one with slots."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> object:
        if isinstance(self.owner, type):
            return vars(self.owner)[name]
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # The second is an empty cell's.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class Slot(NamedTuple):
    """One place where Python holds a value: in a dictionary, a list or ``Attributes``."""

    holder: Any
    key: Any

    @property
    def identity(self) -> Identity:
        return id(self.holder.owner if isinstance(self.holder, Attributes) else self.holder), self.key

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, ABSENT)
        try:
            return self.holder[self.key]
        except LookupError:
            return ABSENT

    def set(self, value: object) -> None:
        if value is not ABSENT:
            self.holder[self.key] = value
        elif self.get() is not ABSENT:
            del self.holder[self.key]


class Read(NamedTuple):
    slot: Slot
    value: Any  # From before the step.
    label: str


class Write(NamedTuple):
    """``slot`` has another value, or else the container in ``whole`` has other contents."""

    slot: Any
    value: Any
    label: str
    whole: Any = None


def layers(model: torch.nn.Module) -> List[torch.nn.Module]:
    """The model's modules without its metrics, which live on the host."""
    metrics = (module for module in model.modules() if isinstance(module, (Metric, MetricCollection)))
    skipped = {id(part) for metric in metrics for part in metric.modules()}
    return [module for module in model.modules() if id(module) not in skipped]


def find_slots(model: torch.nn.Module) -> List[List[Slot]]:
    """Parameters, buffers and tensor attributes. Each inner list holds the slots that share one tensor."""
    groups: Dict[int, List[Slot]] = {}
    for module in layers(model):
        for holder in compat.tensor_slots(module):
            for key, value in holder.items():
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    groups.setdefault(id(value), []).append(Slot(holder, key))
    return list(groups.values())


def take_attributes(stand_in: Tensor, original: Tensor) -> Tensor:
    """Give a stand-in what Python has noted on a tensor, and let it pass for a parameter if that is one."""
    for name, value in vars(original).items():
        vars(stand_in).setdefault(name, value)
    if isinstance(original, torch.nn.Parameter) and not isinstance(stand_in, torch.nn.Parameter):
        compat.mark_as_parameter(stand_in)
    return stand_in


@contextmanager
def standing_in(slots: Sequence[List[Slot]], stand_ins: Sequence[Tensor]) -> Iterator[None]:
    originals = [(slot, slot.get()) for group in slots for slot in group]
    try:
        for group, stand_in in zip(slots, stand_ins):
            take_attributes(stand_in, group[0].get())
            for slot in group:
                slot.set(stand_in)
        yield
    finally:
        for slot, original in originals:
            slot.set(original)
