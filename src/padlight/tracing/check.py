"""Comparing a step on padded and unpadded copies of the same graphs, before it is trusted."""

from typing import Any, Dict, List, NamedTuple, Optional, Tuple

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight.batching.gather import Padding, padding_of
from padlight.masking.axes import learning_axes
from padlight.masking.isolation import find_slots
from padlight.masking.metrics import Labelled
from padlight.masking.probe import probe_batches, probing
from padlight.masking.running import Rows, describe
from padlight.tracing.effects import recording
from padlight.tracing.trace import Step, loss_of
from padlight.tracing.trees import map_leaves

# Far above float64 rounding, even after normalising a near-constant feature, and far below any leak.
_RELATIVE, _ABSOLUTE = 1e-6, 1e-9


class InexactError(RuntimeError):
    """Padding changes the step's results."""


class Verdict(NamedTuple):
    wrong: Optional[str] = None
    unverifiable: Optional[str] = None


class _Outcome(NamedTuple):
    values: Dict[str, Tensor]
    layer_outputs: List[Tuple[torch.nn.Module, Tensor]]
    drew_random_numbers: bool


def check_step(model: torch.nn.Module, step: Step, batch: Any, differentiate: bool) -> Verdict:
    """Compare loss, gradients, buffers, logged values and metric inputs. This also settles BatchNorm's axes."""
    plain, heavy = probe_batches(batch)
    try:
        expected = _run(model, step, plain, differentiate)
    except Exception as error:
        # The step may be broken anyway, in which case the caller is about to see the real error.
        return Verdict(unverifiable=f"the step fails on an unpadded float64 batch ({type(error).__name__}: {error})")
    with learning_axes():
        found = _run(model, step, heavy, differentiate)

    scale = max((_magnitude(value) for value in expected.values.values()), default=0.0)
    for name in {**expected.values, **found.values}:
        difference = _difference(expected.values.get(name), found.values.get(name), scale)
        if difference and expected.drew_random_numbers:
            return Verdict(unverifiable="the step draws random numbers, other than for dropout")
        if difference:
            cause = _cause(model, expected, found, _padding(heavy).sizes)
            return Verdict(wrong=f"Padding changes {name}: {difference}. {cause}")
    return Verdict()


def _run(model: torch.nn.Module, step: Step, batch: Any, differentiate: bool) -> _Outcome:
    owners = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    names = [owners.get(id(group[0].get()), group[0].key) for group in find_slots(model)]
    outputs: List[Tuple[torch.nn.Module, Tensor]] = []

    def keep(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs.append((module, output.detach().clone()))

    with probing(model) as state, recording(model) as effects, torch.set_grad_enabled(differentiate):
        generator = torch.get_rng_state()
        with torch.nn.modules.module.register_module_forward_hook(keep):
            result = step(batch.clone())
        values = {}
        loss = loss_of(result)
        if differentiate and loss is not None and loss.requires_grad:
            values["the loss"] = loss.detach()
            loss.backward()
        for name, tensor in zip(names, state):
            if tensor.grad is not None:
                values[f"the gradient of {name!r}"] = tensor.grad
            elif not tensor.requires_grad:
                values[f"the buffer {name!r}"] = tensor
        for number, effect in enumerate(effects):
            label = effect.args[0] if effect.args and isinstance(effect.args[0], str) else number
            kwargs = dict(effect.kwargs)
            if isinstance(kwargs.get("batch_size"), int):
                kwargs["batch_size"] = _padding(batch).real_count(kwargs["batch_size"])
            for part, tensor in enumerate(_real_values((*effect.args, *kwargs.values()))):
                values[f"what is logged, scored or predicted ({label!r}, value {part})"] = tensor
        return _Outcome(values, outputs, not torch.equal(generator, torch.get_rng_state()))


def _padding(batch: Any) -> Padding:
    padding = padding_of(batch)
    assert padding is not None
    return padding


def _real_values(tree: Any) -> List[Tensor]:
    """The tensors and counts in a host call's arguments, less the rows that the call will leave out."""
    values: List[Tensor] = []

    def add(leaf: Any) -> None:
        if isinstance(leaf, Labelled):
            values.append(leaf.compact().preds)
        elif isinstance(leaf, Rows):
            values.append(leaf.values[leaf.mask])
        elif isinstance(leaf, (Tensor, int)):
            values.append(torch.as_tensor(leaf))

    map_leaves(add, tree, lambda item: isinstance(item, (Labelled, Rows, BaseData)))
    return values


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.is_floating_point() and tensor.numel() else 0.0


def _difference(expected: Optional[Tensor], found: Optional[Tensor], scale: float) -> Optional[str]:
    if expected is None or found is None:
        return "it exists on one of the two batches only"
    if expected.shape != found.shape:
        return f"it has shape {list(found.shape)} instead of {list(expected.shape)}"
    expected, found = expected.double(), found.double()
    tolerance = _RELATIVE * _magnitude(expected) + _ABSOLUTE * scale
    off = ~torch.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
    return f"{found[off][0]:.6g} instead of {expected[off][0]:.6g}" if off.any() else None


def _cause(model: torch.nn.Module, expected: _Outcome, found: _Outcome, sizes: Dict[str, int]) -> str:
    for (module, plain), (twin, heavy) in zip(expected.layer_outputs, found.layer_outputs):
        # Real rows come first on the batch's own axes only, not among rows that a layer made, such as self-loops.
        comparable = type(module) is type(twin) and plain.dim() and plain.shape[1:] == heavy.shape[1:]
        if comparable and len(heavy) in sizes.values() and _difference(plain, heavy[: len(plain)], 1.0):
            return (
                f"The first module whose real rows differ is {describe(model, module)}. If it reduces over nodes, "
                "pass it the batch vector, or leave padding out with batch.node_mask; otherwise look at the code "
                "just before it."
            )
    return (
        "The layers agree on real rows, so look at the step: score with self.masked_loss and self.update_metric, "
        "count with batch.graph_mask.sum(), and keep padding rows from dividing by zero."
    )
