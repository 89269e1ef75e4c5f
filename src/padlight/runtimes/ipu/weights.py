"""The module's tensors and their copies for the device, kept in step without a download after each call."""

import copy
from typing import Callable, Dict, Iterable, List, Optional, Sequence, SupportsIndex, Tuple, Union

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.dispatch import name_of_function
from padlight.lowering.strides import span_of
from padlight.tracing.python_state.slots import Slot

# What Lightning, optimizers and guards ask of a weight in every step. None of it depends on the values.
_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "is_cuda", "is_sparse", "grad")
_METADATA = {*_PROPERTIES, "size", "dim", "numel", "is_floating_point", "is_complex", "__len__", "__hash__"}


class Weight:
    """A parameter, buffer or other tensor that a step reads. Executors upload from ``copy`` and download into it."""

    def __init__(self, slot: Slot, name: str, convert: Callable[[Tensor, str], Tensor]) -> None:
        self.slot = slot
        self.name = name
        self.convert = convert
        self.host = slot.get()
        self.seen = _values(self.host).clone()
        self.copy = convert(self.seen, name).clone(memory_format=torch.contiguous_format)
        self.own_class: Optional[type] = None  # Set while the device has newer values.

    def is_edited(self) -> bool:
        # Values are compared, since a write through `.data` leaves no other sign.
        return self.slot.get() is not self.host or not same_values(_values(self.host), self.seen)

    def overlaps(self, other: "Weight") -> bool:
        (start, end), (other_start, other_end) = (
            (x.data_ptr(), x.data_ptr() + span_of(x) * x.element_size()) for x in map(_values, (self.host, other.host))
        )
        return max(start, other_start) < min(end, other_end)

    def take_edit(self) -> None:
        self.host = self.slot.get()
        self.seen = _values(self.host).clone()
        self.copy.copy_(self.convert(self.seen, self.name))


class Weights:
    """A tensor that the device has changed gets a subclass, which downloads when someone first needs a value.

    PopTorch does the same to the tensors that it is given, but for any attribute, so Lightning would set it off in
    every step. It is given the copies instead, and the user's tensors never have a class of PopTorch's.
    """

    def __init__(self, convert: Callable[[Tensor, str], Tensor]) -> None:
        self.convert = convert
        self.known: Dict[Tuple[int, str], Weight] = {}
        self.outdated: List[Weight] = []
        self.is_viewed = False  # Whether an outdated weight can be read without its subclass noticing.
        self.download: Callable[[], None] = lambda: None
        self.classes: Dict[type, type] = {}

    def of(self, model: torch.nn.Module, slots: Sequence[Slot]) -> List[Weight]:
        """Names that follow the module's own let PopTorch match saved optimizer state to parameters."""
        names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        keys = [slot.identity for slot in slots]
        for key, slot in zip(keys, slots):
            if key not in self.known:
                name = names.get(id(slot.get()), f"{slot.key}.{len(self.known)}")
                self.known[key] = Weight(slot, name, self.convert)
        return [self.known[key] for key in keys]

    def move(self, weight: Weight, slot: Slot) -> None:
        self.known[slot.identity] = self.known.pop(weight.slot.identity)
        weight.slot = slot

    def outdate(self, changed: Iterable[Weight], download: Callable[[], None]) -> None:
        """``download`` brings the device's values of ``changed`` into their copies."""
        self.download = download
        for weight in changed:
            if weight.own_class is None:
                self.is_viewed = self.is_viewed or compat.has_views(weight.host)
                weight.own_class = type(weight.host)
                weight.host.__class__ = self._fetching(weight.own_class)
                self.outdated.append(weight)

    def fetch_for_views(self) -> None:
        """A view that someone has kept, as in a ``state_dict()``, must not show old values."""
        if self.is_viewed:
            self.fetch()

    def fetch(self) -> None:
        """Bring the user's tensors up to date."""
        outdated = self.discard()
        if not outdated:
            return
        self.download()
        with torch.inference_mode(False):
            for weight in outdated:
                weight.host.data.copy_(weight.copy)
                weight.seen = _values(weight.host).clone()

    def discard(self) -> List[Weight]:
        """Leave the user's tensors as they are. Returns the weights of which the device has newer values."""
        outdated = self.outdated
        self.outdated = []
        self.is_viewed = False
        for weight in outdated:
            weight.host.__class__, weight.own_class = weight.own_class, None  # type: ignore[assignment]
        return outdated

    def take_edits(self) -> bool:
        """Bring the copies up to date with what was changed on the host. True if they then need uploading."""
        edited = [weight for weight in self.known.values() if weight.is_edited()]
        if edited:
            self.fetch()
        for weight in edited:
            weight.take_edit()
        return bool(edited)

    def _fetching(self, own_class: type) -> type:
        if own_class not in self.classes:
            self.classes[own_class] = _subclass_that_calls(self.fetch, own_class)
        return self.classes[own_class]


def _subclass_that_calls(fetch: Callable[[], None], own_class: type) -> type:
    class OnDevice(own_class):
        @classmethod
        def __torch_function__(
            cls,
            func: Callable[..., object],
            types: object,
            args: Sequence[object] = (),
            kwargs: Optional[Dict[str, object]] = None,
        ) -> object:
            if name_of_function(func) not in _METADATA:
                fetch()
            return compat.call_as_plain_tensors(func, args, kwargs or {})

        # These two read the class before any value, and would pass it on.
        def __deepcopy__(self, memo: Dict[int, object]) -> object:
            fetch()
            return copy.deepcopy(self, memo)

        def __reduce_ex__(self, protocol: SupportsIndex) -> Union[str, Tuple[object, ...]]:
            fetch()
            return self.__reduce_ex__(protocol)

    return OnDevice


def _values(tensor: Tensor) -> Tensor:
    return compat.call_as_plain_tensors(Tensor.detach, [tensor], {})


def same_values(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or (
        one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
    )
