"""A small batch that exposes padding, and a way to run a model on it that leaves no trace."""

import itertools
import random
from contextlib import contextmanager
from typing import Any, Callable, Collection, Dict, Iterator, List, Optional, Sequence, Set, Tuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Batch

from padlight.batching.gather import padding_of
from padlight.batching.padding import regather
from padlight.masking.isolation import find_slots, isolated

_MAX_GRAPHS, _MAX_NODES = 16, 2000
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
# Functions with dropout inside, and the position of its probability among their arguments.
_DROPOUT_ARGUMENT = {F.multi_head_attention_forward: 10, F.scaled_dot_product_attention: 4}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_NORMAL = (torch.randn, torch.randn_like, Tensor.normal_)
_DRAWS = ("rand", "randn", "randint", "randperm", "bernoulli", "normal", "uniform", "exponential", "multinomial")


def probe_batches(batch: Batch, avoid: Collection[int] = ()) -> Tuple[Batch, Batch]:
    """A few of the batch's graphs in float64 on the CPU: unpadded with all-True masks, and more than half padding.

    The padded sizes are distinct primes, so no row count can be mistaken for another or for a multiple of one.
    Neither they nor nodes plus edges are in ``avoid``. The widths are two more than the unpadded batch's.
    The padding graphs include the most awkward ones that the batch's room allows, so that a NaN shows now.
    """
    gather = regather(batch, _widen)
    table = gather.table
    affordable = int(np.cumsum(table.num_nodes).searchsorted(_MAX_NODES))
    count = min(max(min(affordable, _MAX_GRAPHS, 2 * len(table) // 3), 3), len(table))
    chosen, others = np.arange(count), np.arange(count, len(table))
    sizes: Dict[str, int] = {}
    for axis in sorted(gather.counts, key=lambda axis: axis != "graph"):
        real = int(gather.counts[axis][chosen].sum())
        reserved = gather.needs.reserved(axis, sizes.get("graph", count) - count)
        candidates = itertools.count(real + max(real, reserved) + 5)
        # Nodes plus edges is even, and so no axis's size.
        added = (0, sizes["node"]) if axis == "edge" else (0,)
        primes = (n for n in candidates if _is_prime(n) and n not in sizes.values())
        sizes[axis] = next(n for n in primes if all(n + more not in avoid for more in added))
    # Copies of the same graphs would leave a mean or a maximum over the batch as it is, and hide the leak.
    filler = others if len(others) else None
    padding = padding_of(batch)
    assert padding is not None
    sizes = {axis: sizes[axis] for axis in gather.counts}
    return gather(chosen, None), gather(chosen, sizes, gather.bounds(chosen, 2), padding.room, filler, worst=True)


def widths_of(model: torch.nn.Module, batch: Batch) -> Set[int]:
    """The sizes that a probe's axes should avoid, as features or prototypes have them."""
    padding: Any = padding_of(batch)
    tensors = (group[0].get() for group in find_slots(model))
    shapes = [tensor.shape for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)]
    return {size for shape in shapes + [f.form.shape for f in padding.layout.fields.values()] for size in shape}


def with_other_padding(batch: Batch) -> Batch:
    """The same real rows, sizes and indices, with other values in the padding rows."""
    padding, other = padding_of(batch), batch.clone()
    assert padding is not None
    for key, field in padding.layout.fields.items():
        if isinstance(other[key], Tensor) and not field.points:
            rows = other[key].movedim(field.form.dim or 0, 0)[padding.real(field.level) * field.rows :]
            rows.copy_(rows * 0.9 if rows.is_floating_point() else rows.roll(1, 0))
    return other


@contextmanager
def probing(model: torch.nn.Module) -> Iterator[List[Tensor]]:
    """Run ``model`` in float64 on the CPU with dropout off, the same way each time. Yields the stand-in state."""
    with widened(model) as state, Float64OnCpu():
        yield state


@contextmanager
def widened(model: torch.nn.Module) -> Iterator[List[Tensor]]:
    """Give ``model`` float64 copies of its tensors on the CPU. On exit it and the random generators are as before."""
    slots = find_slots(model)
    generator = torch.Generator().manual_seed(0)
    default_dtype, python_state, numpy_state = torch.get_default_dtype(), random.getstate(), np.random.get_state()
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        state = [_stand_in(group[0].get(), generator) for group in slots]
        try:
            torch.set_default_dtype(torch.float64)
            with isolated(model, slots, state):
                yield state
        finally:
            torch.set_default_dtype(default_dtype)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _stand_in(tensor: Tensor, generator: torch.Generator) -> Tensor:
    copy = _widen(tensor.detach()).clone()
    if isinstance(tensor, torch.nn.Parameter) and copy.is_floating_point():
        # Weights that start at zero hide a leak behind them, and put ReLU on its kink, where rounding picks the side.
        copy += 0.01 * torch.rand(copy.shape, generator=generator, dtype=copy.dtype)
    return copy.requires_grad_(tensor.requires_grad)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", torch.float64 if value.is_floating_point() else value.dtype)
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, int(number**0.5) + 1))


class Float64OnCpu(TorchFunctionMode):
    """Overrules the model's own casts and devices, such as ``batch.x.float()``, and skips dropout.

    With ``match_draws``, other draws start alike whatever their size, so that padding leaves those of real rows.
    """

    def __init__(self, match_draws: bool = True) -> None:
        super().__init__()
        self.match_draws, self.seeds = match_draws, itertools.count()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> Any:
        args, kwargs = list(map(_widen, args)), {key: _widen(value) for key, value in (kwargs or {}).items()}
        if func in DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func in _DROPOUT_ARGUMENT or func in _RECURRENT:
            position = _DROPOUT_ARGUMENT.get(func, 6 if len(args) > 1 and _is_integral(args[1]) else 5)
            args[position : position + 1] = [0.0] * (len(args) > position)
            kwargs.update({"dropout_p": 0.0} if "dropout_p" in kwargs else {})
        if func is F.rrelu:
            kwargs["training"] = False
        if self.match_draws and getattr(func, "__name__", "").split("_")[0] in _DRAWS:
            return self._draw(func, args, kwargs)
        return (Tensor.double if func in _CASTS else func)(*args, **kwargs)

    def _draw(self, func: Callable[..., Any], args: List[Any], kwargs: Dict[str, Any]) -> Tensor:
        kwargs.pop("generator", None)  # The user's own must stay where it is.
        torch.default_generator.manual_seed(next(self.seeds))
        if func not in _NORMAL or (func is Tensor.normal_ and (len(args) > 1 or kwargs)):
            return func(*args, **kwargs)
        # Torch draws normal numbers in blocks, so the last few depend on the size.
        result = func(*args, **kwargs)
        uniform = torch.rand(result.shape, generator=torch.Generator().manual_seed(next(self.seeds)))
        result.detach().copy_(torch.special.ndtri(uniform))
        return result


def _is_integral(value: Any) -> bool:
    """Of a recurrent function's second argument: whether it is the lengths of packed sequences."""
    return isinstance(value, Tensor) and not value.is_floating_point()
