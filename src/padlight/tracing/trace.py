"""One step, forward and backward, as a graph of torch operators over flat tensors."""

import os
import traceback
from dataclasses import dataclass
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch
import torch_geometric
from torch import Tensor
from torch.fx import GraphModule

from padlight import compat
from padlight.masking.isolation import Slot, find_slots, isolated
from padlight.masking.running import running
from padlight.tracing.effects import Effect, Pending, recording
from padlight.tracing.guards import Guards, watching
from padlight.tracing.trees import (
    HostValue,
    TraceError,
    forget_host_notes,
    is_constant,
    map_leaves,
    named_leaves,
    restore_host_notes,
)

Step = Callable[[Any], Any]


class _Output:
    def __init__(self, index: int) -> None:
        self.index = index


@dataclass
class Trace:
    """``graph(*state(), *the batch's tensors)`` returns the step's tensors, then a gradient for each of ``trained``."""

    graph: GraphModule
    slots: List[Slot]
    trained: List[Slot]
    guards: Guards
    effects: List[Effect]
    result: Any

    def state(self) -> List[Tensor]:
        return [slot.get() for slot in self.slots]

    def finish(self, batch: Any, outputs: Sequence[Tensor], host_values: Dict[str, Any]) -> Any:
        """Make the recorded host calls with this replay's ``outputs``, and return the step's result."""
        returned: List[Any] = []

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Output):
                return outputs[leaf.index]
            if isinstance(leaf, Pending):
                return returned[leaf.index]
            return host_values[leaf.name] if isinstance(leaf, HostValue) else leaf

        def filled(template: Any) -> Any:
            tree = map_leaves(fill, template)
            restore_host_notes(batch, tree)
            return tree

        with running(self.guards.model, batch):
            for call, args, kwargs in self.effects:
                returned.append(call(*filled(args), **filled(kwargs)))
        return filled(self.result)


def loss_of(result: Any) -> Optional[Tensor]:
    loss = result.get("loss") if isinstance(result, dict) else result
    return loss if isinstance(loss, Tensor) else None


def trace_step(model: torch.nn.Module, step: Step, batch: Any, differentiate: bool) -> Trace:
    """Trace ``step(batch)``, and with ``differentiate`` the gradient of the loss that it returns."""
    slots = find_slots(model)
    state = [group[0].get() for group in slots]
    leaves = named_leaves(batch, "batch")
    found: Dict[str, Any] = {}

    def flat_step(*tensors: Tensor) -> List[Tensor]:
        stand_ins, fields = tensors[: len(state)], iter(tensors[len(state) :])
        inputs = iter(
            next(fields) if isinstance(leaf, Tensor) else leaf if is_constant(leaf) else HostValue(name)
            for name, leaf in leaves
        )
        traced_batch = map_leaves(lambda _: next(inputs), batch)
        forget_host_notes(traced_batch)
        outputs: List[Tensor] = []

        def collect(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            outputs.append(leaf.detach())
            return _Output(len(outputs) - 1)

        with isolated(model, slots, stand_ins), recording(model) as effects:
            with watching(model) as found["reads"], torch.set_grad_enabled(differentiate):
                result = step(traced_batch)
            _check_result(result)
            gradients = _gradients(loss_of(result), stand_ins) if differentiate else {}
        found["trained"] = list(gradients)
        found["effects"], found["result"] = map_leaves(collect, (effects, result))
        return outputs + list(gradients.values())

    try:
        with torch.inference_mode(False), torch.no_grad():
            examples = state + [leaf.detach() for _, leaf in leaves if isinstance(leaf, Tensor)]
            graph = compat.trace_with_fake_tensors(flat_step, examples)
    except compat.VALUE_NEEDED as error:
        raise TraceError(
            f"The step is not static: {error.func} needs the values of a tensor, at\n{_blame(error)}\n"
            "Replace .item(), `if tensor` and boolean indexing with torch.where, and pass sizes such as dim_size "
            "explicitly; or leave the strategy unset to run eagerly on a CPU or GPU."
        ) from error

    inputs = _tidy(graph, [group[0] for group in slots])
    guards = Guards(model, found["reads"], set(map(id, state)))
    return Trace(graph, inputs, [slots[i][0] for i in found["trained"]], guards, found["effects"], found["result"])


def materialize(model: torch.nn.Module, step: Step, batch: Any) -> None:
    """Give lazy parameters their shapes, by one step in evaluation mode whose results are dropped."""
    if not any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.inference_mode(False), torch.no_grad(), recording(model):
            step(map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch))
    finally:
        for module, mode in modes:
            module.training = mode


def _check_result(result: Any) -> None:
    for name, leaf in named_leaves(result, "result"):
        if not (is_constant(leaf) or isinstance(leaf, (Tensor, str, HostValue, Pending))):
            raise TraceError(
                f"The step returns a {type(leaf).__name__} as {name}, which a replay cannot refresh. Return tensors, "
                "in dicts, lists, tuples, dataclasses or a PyG Data."
            )


def _gradients(loss: Optional[Tensor], state: Sequence[Tensor]) -> Dict[int, Tensor]:
    """By position in ``state``. A parameter that the loss does not use gets none, as in eager mode."""
    if loss is None:
        return {}
    wanted = [index for index, tensor in enumerate(state) if tensor.requires_grad]
    gradients = torch.autograd.grad(loss, [state[index] for index in wanted], allow_unused=True)
    return {index: gradient for index, gradient in zip(wanted, gradients) if gradient is not None}


def _tidy(graph: GraphModule, slots: List[Slot]) -> List[Slot]:
    """Drop unused state from the inputs, and add the tensors that the step reached by another route."""
    placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
    kept = [slot for slot, node in zip(slots, placeholders) if node.users]
    for node in placeholders[: len(slots)]:
        if not node.users:
            graph.graph.erase_node(node)
    # As constants, a compiler could copy their values and miss a later change in place.
    for node in list(graph.graph.nodes):
        value = getattr(graph, node.target, None) if node.op == "get_attr" else None
        if isinstance(value, Tensor) and not all("lift_fresh" in str(user.target) for user in node.users):
            if value.requires_grad:
                raise TraceError(
                    f"The step uses a tensor of shape {list(value.shape)} that requires a gradient, but is no "
                    "parameter of the module. Register it, or its layer, as an attribute or in a ModuleList."
                )
            with graph.graph.inserting_before(next(iter(graph.graph.nodes))):
                node.replace_all_uses_with(graph.graph.placeholder(f"captured_{len(kept)}"))
            graph.graph.erase_node(node)
            kept.insert(0, Slot({"tensor": value}, "tensor"))
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    graph.recompile()
    return kept


def _blame(error: BaseException) -> str:
    """The innermost line of the user's code, and the PyG layer's if the fault lies below it."""

    def innermost(frames: List[traceback.FrameSummary]) -> Tuple[str, ...]:
        return tuple(f"  {frame.filename}:{frame.lineno}: {frame.line}" for frame in frames[-1:])

    ours = os.path.dirname(os.path.dirname(__file__))
    libraries = tuple(path + os.sep for path in (*torch.__path__, *torch_geometric.__path__, ours))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if os.path.exists(frame.filename)]
    layers = os.path.join(torch_geometric.__path__[0], "nn")
    user = [i for i, frame in enumerate(frames) if not frame.filename.startswith(libraries)]
    start = user[-1] if user else 0
    below = [frame for frame in frames[start:] if frame.filename.startswith(layers)]
    return "\n".join(innermost([frames[i] for i in user]) + innermost(below))
