"""The tensor that a traced step sees: real sizes outside, fixed capacities inside."""

import functools
import math
from typing import Any, Callable, List, NamedTuple, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from padlight import compat
from padlight.batching.planning.memory import machine_memory
from padlight.lowering.counts import Number, Scalar, Size, apply, capacity, converted, identical, product
from padlight.lowering.expressions import ANY, Span
from padlight.lowering.state import ADD_A_RULE, LOWERING, Lowering, lowering, refuse
from padlight.lowering.strides import Dims, dense_strides
from padlight.lowering.texts import stand_in

Stock = Callable[..., Any]  # The function of torch or PyG that a rule or a replacement stands in for.


class Facts(NamedTuple):
    """What is known of a tensor's real entries without reading them. Capacities of computed sizes come from this."""

    span: Span = ANY
    repeats: float = math.inf  # How often one value can occur in a row of the last dimension.
    largest: Any = None  # The largest entry, as a symbolic number, if that is known. It is -1 for no entries.
    is_sorted: bool = False
    below: Dims = ()  # Real sizes into which the entries are valid indices, so that they need no check.

    def of_a_part(self) -> "Facts":
        """Return the facts that hold of some of the rows, or of some entries of each row."""
        return Facts(self.span, self.repeats, below=self.below)

    def of_entries(self, repeats: float = math.inf) -> "Facts":
        """Return the facts that hold of any tensor that is made of these entries."""
        return Facts(self.span, repeats, below=self.below)

    def in_dtype(self, dtype: torch.dtype) -> "Facts":
        """What still holds once the values have been stored in ``dtype``, which may round them or wrap them around."""
        low, high = self.span
        if dtype.is_floating_point or dtype.is_complex:
            return Facts(self.span)
        if dtype == torch.bool:
            is_kept = (low, high) in ((0, 0), (0, 1), (1, 1))
            return self if is_kept else Facts((int(low >= 1), 1))
        if not all(math.isinf(end) or end == int(end) for end in self.span):
            return Facts((low // 1, -(-high // 1)) if math.isfinite(low + high) else ANY).in_dtype(dtype)
        if dtype != torch.int64 and not torch.iinfo(dtype).min <= low <= high <= torch.iinfo(dtype).max:
            return Facts()
        return self if self.largest is None else self._replace(largest=apply("trunc", self.largest))


class Shape(Tuple[Any, ...]):
    """Stands in for ``torch.Size``, which cannot hold or multiply symbolic sizes."""

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return shape_of(item) if isinstance(key, slice) else item

    def __add__(self, other: Any) -> Any:
        return shape_of((*self, *other))

    def numel(self) -> Size:
        return product(self)

    def __repr__(self) -> str:
        return stand_in(lambda: list(self), lambda sizes: repr(torch.Size(sizes)), f"torch.Size({list(self)})")


def shape_of(dims: Sequence[Size]) -> Any:
    return Shape(dims) if any(isinstance(size, Number) for size in dims) else torch.Size(dims)  # type: ignore[arg-type]


class View(NamedTuple):
    """How a view is taken from its base, so that it can be taken again after a write to the base.

    ``is_shared`` is for a result that torch makes a view at some counts and a copy at others. It adds guards, so it is
    asked only when one of the two tensors is read after a write to the other.
    """

    base: "Padded"
    derive: Callable[["Padded"], "Padded"]
    is_shared: Optional[Callable[[], bool]] = None


def _of_slots(name: str) -> Any:
    return property(lambda self: getattr(self.slots, name))


class Padded(Tensor):
    """A tensor that reports its real, symbolic sizes to the step, and keeps its data in ``slots`` of fixed size.

    Along each dimension the real entries come first. Padding may hold anything, in values and in gradients. So a rule
    fills the padding that it would read, and seals a result whose gradient it would sum. ``slots`` is never changed in
    place: a write binds another tensor, and views follow it.

    Attributes:
        dims: The real sizes.
        is_learned: Whether it depends on weights or on chance, so that Python must not branch on it.
        zeroed: Whether all padding is known to be zero.
        token: Equal for tensors that are computed alike, so that one mask gives one count.
        origin: The plain tensor that this one stands for, such as a buffer, which gets its writes.
        narrow_slots: For an expanded tensor, the slots from before, which are cheaper to fill.
        strides: Those that the real entries have in stock torch. The slots may lie otherwise.
        pending: For a tensor that is no view, the writes to what may be its views, each with that view.
        wants_cpu: Whether the host is to get it on the CPU. The step goes on where it is.
    """

    dims: Dims
    owner: Lowering
    is_learned = wants_cpu = False
    pending: Tuple[Tuple["Padded", Callable[[], None]], ...] = ()
    origin: Optional[Tensor] = None
    view_of: Optional[View] = None
    writes = seen_writes = 0

    @staticmethod
    def __new__(cls, slots: Tensor, dims: Sequence[Size], facts: Facts = Facts(), zeroed: bool = False) -> "Padded":  # noqa: B008
        self = compat.tensor_without_storage(cls, slots)
        self.dims = tuple(dims)
        self.owner = lowering()
        assert tuple(slots.shape) == tuple(map(capacity, dims)), f"{list(slots.shape)} slots for the sizes {dims}"
        self.bind(slots, facts, zeroed)
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Do nothing: ``Tensor.__init__`` would reject the arguments of ``__new__``."""

    def bind(self, slots: Tensor, facts: Facts, zeroed: bool) -> None:
        """Give this tensor new slots, as a write in place does."""
        self._slots = slots
        self._facts = facts.in_dtype(slots.dtype)
        self._zeroed = zeroed
        self._token = next(self.owner.serials)
        self.narrow_slots: Optional[Tensor] = None
        self.with_zeros: Optional[Tensor] = None

    def refresh(self) -> "Padded":
        """Follow any writes to a tensor whose memory this one shares. Returns the tensor itself."""
        line = self.with_bases()
        root = line[-1]
        while any(all(view is not own for own in line) for view, _ in root.pending):
            waiting, root.pending = root.pending, ()
            for _, complete in waiting:
                complete()
        for view in reversed(line[:-1]):
            assert view.view_of is not None
            base, derive, is_shared = view.view_of
            if view.seen_writes != base.writes and (is_shared is None or is_shared()):
                fresh = derive(base)
                view.bind(fresh.slots, fresh.facts, fresh.zeroed)
                view.writes += 1
                view.is_learned |= base.is_learned
            view.seen_writes = base.writes
        return self

    def with_bases(self) -> List["Padded"]:
        """This tensor, the one that it is a view of, and so on."""
        return [self] if self.view_of is None else [self, *self.view_of.base.with_bases()]

    @functools.cached_property
    def strides(self) -> Dims:
        return dense_strides(self.dims)

    slots = property(lambda self: self.refresh()._slots)
    facts = property(lambda self: self.refresh()._facts)
    token = property(lambda self: self.refresh()._token)
    zeroed = property(lambda self: self.refresh()._zeroed or not self.padded_axes)
    shape = property(lambda self: shape_of(self.dims))  # type: ignore[assignment]
    ndim = property(lambda self: len(self.dims))  # type: ignore[assignment]
    dtype, device, layout, is_cuda, is_cpu = map(_of_slots, ("dtype", "device", "layout", "is_cuda", "is_cpu"))
    is_leaf = _of_slots("is_leaf")

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        self.owner.needs_gradient_at(self.token)
        return self.slots.grad_fn

    @property
    def padded_axes(self) -> Tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.dims) if isinstance(size, Number))

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self.slots.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted != self.requires_grad:
            self.bind(self.slots.detach().requires_grad_(wanted), self.facts, False)
            self.view_of = None

    def size(self, dim: Optional[int] = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.dims[dim]

    def dim(self) -> int:
        return len(self.dims)

    def numel(self) -> Size:
        return product(self.dims)

    ndimension, nelement = dim, numel

    def __len__(self) -> int:
        if not self.dims:
            raise TypeError("len() of a 0-d tensor")
        return converted(self.dims[0], "len") if isinstance(self.dims[0], Number) else self.dims[0]

    def __iter__(self) -> Any:
        return iter(self.unbind(0))

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return stand_in(self.snapshot, repr, self._outline())

    def __format__(self, spec: str) -> str:
        return stand_in(self.snapshot, lambda value: format(value, spec), self._outline())

    def snapshot(self) -> "Padded":
        """Return a detached copy for the host, which later writes leave as it is."""
        result = like(self, self.slots.detach().clone())
        result.wants_cpu = self.wants_cpu
        return result

    def _outline(self) -> str:
        return f"tensor(..., size={list(self.dims)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __copy__(self) -> Tensor:
        return self.view_as(self)

    @classmethod
    def __torch_function__(cls, func: Stock, types: object, args: Any = (), kwargs: Any = None) -> object:
        """Run a torch call that comes after the lowering on plain tensors. Inside one, the mode takes all calls."""
        if LOWERING.get() is not None:
            refuse(f"{func.__name__} is called out of the trace's sight", "Call it from the step's own code")

        def plain(value: object) -> object:
            return value.outside() if isinstance(value, Padded) else value

        return func(*map_arguments(plain, args), **map_arguments(plain, kwargs or {}))

    def outside(self) -> Tensor:
        """Return the slots with zeros as padding, for a result of ``padlight.padded`` in someone else's trace."""
        if self.owner.is_guarded:
            lowering()
        return self.owner.mode.finished(self)

    @classmethod
    def __torch_dispatch__(cls, func: Stock, types: object, args: object = (), kwargs: object = None) -> object:  # type: ignore[override]
        refuse(
            f"{func} is reached by compiled code, such as TorchScript or an extension, that cannot be followed",
            f"Use the plain Python version, or {ADD_A_RULE}",
        )


Operand = Union[Padded, Scalar]
SizeLike = Union[Padded, Size]  # Torch takes a tensor of one element for a size.


def map_arguments(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``fn`` to all that is nested in the arguments or results of a torch call, and keep the nesting."""
    kind = type(value)
    if kind is slice:
        return slice(fn(value.start), fn(value.stop), fn(value.step))
    if kind is dict:
        return {key: map_arguments(fn, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_arguments(fn, item) for item in value]
        return tuple(items) if kind in (Shape, torch.Size) else kind(*items) if hasattr(kind, "_make") else kind(items)
    return fn(value)


def flat_arguments(value: object) -> List[Any]:
    """Return all that is nested in the arguments or results of a torch call, in order."""
    found: List[Any] = []
    map_arguments(found.append, value)
    return found


def wrapped(value: object) -> Any:
    """Present a plain tensor as a ``Padded`` without padding. Anything else is returned as it is."""
    if not isinstance(value, Tensor) or isinstance(value, Padded):
        return value
    if value.layout != torch.strided:
        refuse("it computes with a sparse tensor, whose entries cannot be padded", "Use an edge_index and weights")
    result = Padded(value, value.shape)
    result.origin, result.strides = value, tuple(value.stride())
    result.is_learned = True
    return result


def slots_of(value: object) -> Any:
    return value.slots if isinstance(value, Padded) else value


def like(x: Padded, slots: Tensor, zeroed: bool = False, facts: Facts = Facts()) -> Padded:  # noqa: B008
    """Wrap ``slots`` in a ``Padded`` that has the real sizes of ``x``."""
    return Padded(slots, x.dims, facts, zeroed)


def copied(x: Padded, slots: Tensor) -> Padded:
    """Wrap a copy of the slots of ``x``. That of an expanded index is still known to name whole rows."""
    result = like(x, slots, x.zeroed, x.facts)
    if x.narrow_slots is not None and x.dtype in (torch.int64, torch.int32):
        result.narrow_slots = x.narrow_slots.clone()
    return result


def with_strides(x: Padded, strides: Sequence[Size]) -> Padded:
    """Note the strides of ``x``, which a rule has just made."""
    x.strides = tuple(strides)
    return x


def same_dims(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(identical, first, second))


def capacities(dims: Sequence[Size], itemsize: int = 4) -> Tuple[int, ...]:
    """Return the number of slots of each dimension, or refuse a tensor that would not fit into memory."""
    sizes = tuple(map(capacity, dims))
    if math.prod(sizes) * itemsize > lowering().memo("memory", machine_memory):
        refuse(
            f"a tensor of sizes {list(dims)} needs {list(sizes)} slots, which is more than the machine's memory",
            "Give a smaller bound, such as max_num_nodes, or work with an edge_index instead of all pairs",
        )
    return sizes
