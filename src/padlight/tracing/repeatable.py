"""Making a padded and an unpadded run of a step draw the same random numbers, and break ties alike."""

import math
from typing import Any, Callable, Dict, Optional, Sequence

import torch
from torch import Tensor

from padlight import compat
from padlight.lowering.rules.sorting import stock_order
from padlight.tracing.fx_queries import is_random, name_of

# Each makes a draw from uniform numbers and the operator's arguments. A rule may draw with `rand` where torch uses one
# of these, so both must give the same. Any other operator gives the uniform numbers themselves.
_DRAWS: Dict[str, Callable[[Tensor, Dict[str, Any]], Tensor]] = {
    "bernoulli": lambda u, given: u >= 1 - given.get("p", given["self"]),
    "randint": lambda u, given: (u * (given["high"] - given.get("low", 0))).floor() + given.get("low", 0),
    "randperm": lambda u, given: u.argsort(),
    "random": lambda u, given: u * 0 + (given.get("from") or 0),
    "uniform": lambda u, given: u * (given["to"] - given["from"]) + given["from"],
    "multinomial": lambda u, given: given["self"].float().argmax(-1, keepdim=True).expand(u.shape),
}


def uniform_by_position(shape: Sequence[int], device: torch.device) -> Tensor:
    """Numbers between 0 and 1 that depend on their indices alone. Real entries come first, so padding changes none."""
    total = torch.full((), 0.3, dtype=torch.float64, device=device)
    for axis, size in enumerate(shape):
        step = math.sqrt(2 + axis) * math.pi
        total = total.unsqueeze(-1) + torch.arange(size, dtype=torch.float64, device=device) * step
    return total.frac_().clamp_(1e-3, 1 - 1e-2)


class Repeatable(compat.OperatorMode):
    """Replaces each random draw by a function of the entries' positions, and makes sorting stable."""

    def __torch_dispatch__(
        self, func: compat.Operator, types: object, args: Sequence[Any] = (), kwargs: Optional[Dict[str, Any]] = None
    ) -> object:
        name, kwargs = name_of(func), kwargs or {}
        if name == "stock_order":
            with self:
                return stock_order(*args)
        is_ranking = name in ("sort", "argsort", "topk") and args[0].dim() > 0
        if not is_ranking and not is_random(func, args, kwargs):
            return func(*args, **kwargs)
        given = compat.named_arguments(func, args, kwargs)
        return _ranked(name, given) if is_ranking else _drawn(func, name, given)


def _ranked(name: str, given: Dict[str, Any]) -> object:
    """Torch breaks ties in a way that depends on all other entries, and rounding in float64 makes and unmakes them."""
    x, dim = given["self"], given["dim"]
    keys = x.float() if x.is_floating_point() else x
    order = keys.sort(dim=dim, descending=given.get("descending", given.get("largest")), stable=True)[1]
    order = order.narrow(dim, 0, given["k"]).contiguous() if name == "topk" else order
    return order if name == "argsort" else (x.gather(dim, order), order)


def _drawn(func: compat.Operator, name: str, given: Dict[str, Any]) -> object:
    if name == "native_dropout" and given["train"] is not False:
        x, p = given["input"], given["p"]
        kept = uniform_by_position(x.shape, x.device) >= p
        return x * kept * (1 / (1 - p) if p < 1 else 0), kept
    if "noise" in given:  # RReLU.
        return compat.call_by_name(
            func, {**given, "upper": given["lower"], "generator": torch.Generator(given["self"].device)}
        )
    # What draws inside a larger operator is switched off.
    off = {"dropout_p": 0.0, "dropout": 0.0, "training": False, "train": False}
    given.update({key: value for key, value in {**off, "generator": None}.items() if key in given})
    before = {key: value.clone() if key == "self" else value for key, value in given.items()}
    devices = {value.device for value in given.values() if isinstance(value, Tensor)} | {given.get("device")}
    with torch.random.fork_rng([device for device in devices if getattr(device, "type", None) == "cuda"]):
        result = compat.call_by_name(func, given)
    if not off.keys().isdisjoint(given) or not isinstance(result, Tensor):
        return result
    uniform = uniform_by_position(result.shape, result.device)
    draw = _DRAWS.get(name[:-5] if name.endswith("_like") else name)
    return result.copy_(uniform if draw is None else draw(uniform, before))
