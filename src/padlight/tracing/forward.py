"""The forward pass as a graph of its own, which passes can rewrite before it is differentiated.

In such a graph a gradient flows along every edge, and stops only at ``detach``. So a pass need not know of grad modes.
It returns the step's tensors and then, if it is to be differentiated, the objective.
"""

import inspect
import traceback
from contextlib import contextmanager
from typing import Callable, Dict, Iterator, List, NamedTuple, NoReturn, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from padlight import compat
from padlight.lowering.rules.autograd import SECOND_RUNS, SecondRun, autograd_nodes
from padlight.lowering.tensor import flat_arguments, map_arguments
from padlight.tracing.fx_queries import evaluate, inputs_of, name_of, outputs_of, reads_shape_only
from padlight.tracing.gradients import gradients_of
from padlight.tracing.source_locations import definition_of, user_location
from padlight.tracing.trees import TraceError
from padlight.utils.patching import assigned

Pass = Callable[[GraphModule], None]

_DETACH = torch.ops.aten.detach.default
_USE_DETACH = "Write it with torch's operators, using detach() to shape the gradient."


class Origin(NamedTuple):
    """What the step called for a node, and where. It is the node's ``meta["origin"]``.

    Attributes:
        stack: The file, line and function of each frame, from the outside in.
        modules: The names of the submodules that were running, from the outside in.
    """

    operator: str = ""
    stack: Sequence[Tuple[str, int, str]] = ()
    modules: Sequence[str] = ()

    @property
    def line(self) -> str:
        return user_location([traceback.FrameSummary(*frame) for frame in self.stack])


def origin_of(node: Node) -> Origin:
    return node.meta.get("origin", Origin())


def refuse(node: Node, problem: str, remedy: str) -> NoReturn:
    raise TraceError(f"The step {problem}, at\n{origin_of(node).line}\n{remedy}")


class ForwardRecorder(compat.OperatorMode):
    """Gives each node of a trace its origin, and writes out as ``detach`` wherever autograd stops a gradient.

    ``weights`` are the inputs that get a gradient. With ``insists``, a step is refused if its backward pass does not
    follow from the graph.

    Attributes:
        objective: What to differentiate later. None if there is nothing, or if it could not wait.
        has_gradients: Whether the backward pass could not wait, and so is part of the trace.
        cut: As in ``Collector``. A device that ``insists`` has one program, and so learns no capacities.
    """

    def __init__(self, model: torch.nn.Module, weights: Sequence[Tensor], insists: bool) -> None:
        super().__init__()
        self.names = {id(module): name for name, module in model.named_modules() if name}
        self.weights = set(map(id, weights))
        self.insists = insists
        self.graph = compat.graph_being_traced()
        self.second_runs: List[SecondRun] = []
        self.hooks = _TensorHooks()
        self.earlier_hooks = compat.hooks_registered()
        # Both are by id. They hold the tensors, so that the ids stay theirs.
        self.connected = {id(weight): weight for weight in weights}  # To a weight, by the edges of the graph.
        self.detached: Dict[int, Tuple[Tensor, Tensor]] = {}  # Each with its source.
        self.objective: Optional[Tensor] = None
        self.has_gradients = False
        self.cut: Optional[List[int]] = None if insists else []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with assigned(SECOND_RUNS, self.second_runs if self.insists else None), self.hooks, self:
            yield

    def defers(self, objective: Tensor) -> bool:
        """Whether the backward pass can wait. It cannot if it runs the user's Python, which has to be lowered."""
        python = next(self._python_in_backward(objective), None)
        if python and self.insists:
            raise TraceError(f"The step {python}\n{_USE_DETACH}")
        self.has_gradients = python is not None
        if not python and objective.requires_grad:
            self.objective = objective.clone()  # Its node marks the place of the backward pass.
            # Only their side effects count, such as a second update of BatchNorm's statistics.
            visited = set(autograd_nodes(objective))
            for second_run in self.second_runs[::-1]:
                if visited.intersection(second_run.nodes):
                    second_run.call()
        return not python

    def _python_in_backward(self, objective: Tensor) -> Iterator[str]:
        for line in self.hooks.lines:
            yield f"calls register_hook(), but the device builds the backward pass without torch's autograd, at\n{line}"
        has_new_hooks = compat.hooks_registered() != self.earlier_hooks
        for node in autograd_nodes(objective):
            function = compat.custom_function_of(node)
            if function is not None:
                function = getattr(function, "stands_for", function)
                line = definition_of(function.backward)  # type: ignore[union-attr]
                yield f"uses the autograd.Function {function.__name__}, whose backward() the device ignores, at\n{line}"
            elif has_new_hooks and compat.has_node_hook(node):
                yield f"puts a hook on autograd's {node.name()}, which the device ignores."

    def __torch_dispatch__(
        self,
        func: compat.Operator,
        types: object,
        args: Sequence[object] = (),
        kwargs: Optional[Dict[str, object]] = None,
    ) -> object:
        name, kwargs = name_of(func), kwargs or {}
        if not self.weights or func.namespace == "prim" or reads_shape_only(name):
            result = func(*args, **kwargs)
        elif func is _DETACH:
            result = func(*args)
            self.detached[id(result)] = result, *args  # type: ignore[assignment]
        else:
            result = self._with_autograds_edges(func, tuple(args), kwargs)
        origin = None
        for node in reversed(self.graph.nodes):
            if "origin" in node.meta or node.op == "placeholder":
                break
            origin = node.meta["origin"] = origin or self._origin(name)
        return result

    def _with_autograds_edges(
        self, func: compat.Operator, args: Tuple[object, ...], kwargs: Dict[str, object]
    ) -> object:
        stand_ins: Dict[int, Tensor] = {}
        changed = args[0] if compat.writes_in_place(func) else None
        is_connected = False

        def edge(x: object) -> object:
            nonlocal is_connected
            if not isinstance(x, Tensor) or not (x.requires_grad or id(x) in self.connected):
                return x
            if torch.is_grad_enabled() and (x is changed or x.grad_fn or (x.requires_grad and id(x) in self.weights)):
                is_connected = True
                return x if x is changed else self._before_saving(x)
            cut = _DETACH(x)
            stand_ins[id(cut)] = x
            return cut

        args, kwargs = map_arguments(edge, (args, kwargs))
        result = func(*args, **kwargs)
        if is_connected:
            made = (
                x for x in flat_arguments(result) if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
            )
            self.connected.update({id(x): x for x in made})
        return stand_ins.get(id(result), result)

    def _before_saving(self, x: Tensor) -> Tensor:
        """Autograd detaches a result that it saves, and connects it again, unseen, for an inner gradient."""
        found = source = x
        while id(source) in self.detached:
            source = self.detached[id(source)][1]
            if x.grad_fn is not None and source.grad_fn is x.grad_fn:
                found = source
        return found

    def _origin(self, operator: str) -> Origin:
        stack, modules = [], []
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            stack.append((frame.f_code.co_filename, line, frame.f_code.co_name))
            modules.append(self.names.get(id(compat.module_called_in(frame))))
            if frame.f_code.co_name == "record_step":
                break
        return Origin(operator, stack[::-1], [name for name in reversed(modules) if name])


class _TensorHooks(TorchFunctionMode):
    """Notes each line that gives a tensor a hook."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: List[str] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Optional[Dict[str, object]] = None,
    ) -> object:
        if func is Tensor.register_hook:
            self.lines.append(user_location())
        return func(*args, **(kwargs or {}))


def differentiate(forward: GraphModule) -> Tuple[GraphModule, List[int]]:
    """Return a graph that has gradients in place of the objective, and the positions of the inputs that get one."""
    *results, objective = outputs_of(forward)
    places = [place for place, node in enumerate(inputs_of(forward)) if node.meta.get("is_trained")]
    gradients: Dict[int, Tensor] = {}

    def joint(*tensors: Tensor) -> List[Tensor]:
        values = dict(zip(inputs_of(forward), tensors))
        with torch.enable_grad():
            for node in forward.graph.nodes:
                if node.op not in ("placeholder", "output"):
                    values[node] = evaluate(forward, node, values.__getitem__)
                if node is objective:  # Later nodes may overwrite what autograd has saved.
                    gradients.update(gradients_of([(values[node], None)], [tensors[place] for place in places]))
                    torch.set_grad_enabled(False)
        return [*map(values.__getitem__, results), *gradients.values()]

    given = [
        node.meta["val"].detach().requires_grad_(node.meta.get("is_trained", False)) for node in inputs_of(forward)
    ]
    graph = compat.trace_with_fake_tensors(joint, given)
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    graph.recompile()
    return graph, [places[position] for position in gradients]
