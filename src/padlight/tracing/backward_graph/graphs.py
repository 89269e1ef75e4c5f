"""``backward_graph``: the static step's backward pass, for any function."""

import re
import warnings
from dataclasses import replace
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch_geometric.data import Batch

from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.trees import map_leaves, named_leaves
from padlight.lowering.masks import filled
from padlight.lowering.state import refuse
from padlight.lowering.tensor import Padded, like, slots_of
from padlight.masking.running import running
from padlight.tracing.backward_graph.partition import cut_backward, cut_forward, guard_inputs
from padlight.tracing.backward_graph.signature import (
    Choice,
    Connection,
    can_have_gradient,
    chosen_names,
    listed,
    named_tensors,
    required_names,
    unobtainable,
)
from padlight.tracing.fx_queries import inputs_of, outputs_of, written_in
from padlight.tracing.gradients import gradients_of
from padlight.tracing.inputs import inputs_from
from padlight.tracing.prune import drop_aliases, is_alias
from padlight.tracing.recording import StepSpec
from padlight.tracing.trace import Trace, TraceSettings, UnregisteredError, broken, materialize, trace_step
from padlight.tracing.trace_cache import describe
from padlight.tracing.trees import TraceError

# How autograd says that an operator has no derivative for an argument.
_NO_DERIVATIVE = re.compile("not differentiable|derivative for .* not implemented|automatic differentiation")


class BackwardGraph:
    """What ``backward_graph`` returns.

    Attributes:
        graph: The backward pass. It takes the kept forward tensors and then the outputs' gradients, and returns a
            tuple of gradients.
        inputs: What each input of ``graph`` stands for.
        outputs: Whose gradient each output of ``graph`` is.
        forward_graph: The matching forward pass, over flat tensors. It returns the function's, then the kept ones.
        forward_inputs: What each input of ``forward_graph`` stands for.
    """

    def __init__(self, call: "_Call", joint: "_Joint", keep_seeds: bool) -> None:
        self._call = call
        self._trace = joint.trace
        whole, slots = joint.trace.graph, joint.trace.slots
        known = {id(tensor): ("buffer", name) for name, tensor in call.model.named_buffers()}
        known.update({id(tensor): ("parameter", name) for name, tensor in call.model.named_parameters()})
        sources = [known.get(id(slot.get()), ("constant", node.name)) for slot, node in zip(slots, inputs_of(whole))]
        sources += [("input", name) for name in (*call.tensors, *["counts"] * bool(joint.trace.record.numbers))]
        roles = {node: ("output", name) for name, node in reversed(list(joint.outputs.items()))}
        roles.update(zip(inputs_of(whole), sources))

        seeds = {node: Connection("gradient", "output", name) for name, node in joint.seeds.items()}
        gradients = list(joint.gradients.values())
        self.graph, used = cut_backward(whole, joint.boundary, list(seeds), gradients, keep_seeds)
        kept = [node for node in used if node not in seeds]
        self.forward_graph: GraphModule = cut_forward(whole, joint.boundary, joint.results, kept)
        self._results = len(joint.results)

        self.forward_inputs = tuple(Connection("forward", *source) for source in sources)
        self.inputs = tuple(
            seeds.get(node) or Connection("forward", *roles.get(node, ("intermediate", node.name))) for node in used
        )
        self.outputs = tuple(
            Connection("gradient", "input" if name in call.tensors else "parameter", name) for name in joint.gradients
        )
        for graph, inputs in ((self.graph, self.inputs), (self.forward_graph, self.forward_inputs)):
            guard_inputs(graph, [f"the gradient of {c.name}" if c.kind == "gradient" else c.name for c in inputs])

    def forward(self, *inputs: Any) -> Tuple[Any, Tuple[Tensor, ...]]:
        """The function's result on ``inputs``, and the forward tensors that ``graph`` takes first."""
        trace = self._trace
        for change in trace.guards.changes():
            raise TraceError(f"{change.text} after tracing. Call backward_graph again.")
        given = inputs_from(self._call.checked(inputs))
        if given.bounds != trace.bounds:
            raise TraceError("This batch has another budget, or may have larger graphs. Call backward_graph again.")
        values = trace.values(given, {})
        tensors = trace.arguments(given, values)[: len(self.forward_inputs) - len(trace.slots)]
        guard = broken(trace.conditions, values)
        if guard is None:
            outputs = self.forward_graph(*trace.state(), *tensors)
            trace.read(outputs, values)
            guard = broken(trace.checks, values)
        if guard is not None:
            raise TraceError(f"{describe(guard)}. Call backward_graph again.")
        batch = next((arg for arg in given.batch if isinstance(arg, Batch)), None)
        # The caller may change these in place, as an optimizer does, before running the graph.
        shared = {x.untyped_storage().data_ptr() for x in (*trace.state(), *tensors, *outputs[: self._results])}
        kept = tuple(x.clone() if x.untyped_storage().data_ptr() in shared else x for x in outputs[self._results :])
        return trace.finish(batch, outputs, values), kept


def backward_graph(
    fn: Callable[..., Any],
    inputs: Any,
    grads_provided: Optional[Iterable[Choice]] = None,
    grads_required: Optional[Iterable[Choice]] = None,
) -> BackwardGraph:
    """Trace the backward pass of ``fn(*inputs)``, for inputs of these shapes, and prune it.

    Args:
        fn: A function, a module, or a module's method. It returns tensors, which may be nested.
        inputs: Its arguments, as a tuple or list; or its only one. Tensors may be nested, as in a PyG ``Data``.
        grads_provided: The outputs whose gradients the graph takes, in order: positions, keys or names. By default
            all that a required gradient depends on.
        grads_required: The inputs and parameters whose gradients it returns, in order: positions, names or the
            tensors themselves. By default all that can have one, inputs first.

    Returns:
        A ``BackwardGraph``. Its ``forward(*inputs)`` gives the result and the kept tensors. Its ``graph`` takes those,
        then a gradient of each provided output's shape, and returns one of each required tensor's shape.

    Raises:
        ValueError: If a required gradient cannot be had.
        TraceError: If ``fn`` is not static.

    Examples:
        >>> import torch, padlight
        >>> x = torch.tensor([1.0, 2.0, 3.0])
        >>> backward = padlight.backward_graph(lambda x: x * x, x)
        >>> y, kept = backward.forward(x)
        >>> backward.graph(*kept, torch.ones(3))
        (tensor([2., 4., 6.]),)
    """
    call = _Call(fn, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,))
    materialize(StepSpec(call.model, call.run), call.traced)
    provided = None if grads_provided is None else listed("grads_provided", grads_provided)
    if grads_required is None:
        required = [name for name, tensor in call.tensors.items() if can_have_gradient(tensor)]
        required += [name for name, parameter in call.model.named_parameters() if parameter.requires_grad]
    else:
        required = required_names(grads_required, call.tensors, call.model)

    try:
        joint = _trace_both(call, provided, required)
    except RuntimeError as error:
        blocked = _without_derivative(call, provided, required) if _NO_DERIVATIVE.search(str(error)) else []
        if not blocked:
            raise
        if grads_required is not None:
            reason = f"autograd cannot compute it ({str(error).splitlines()[0]})"
            raise unobtainable(blocked, reason, "Use another operator") from error
        joint = _trace_both(call, provided, [name for name in required if name not in blocked])
    missing = [name for name in required if name not in joint.gradients]
    if missing and grads_required is not None:
        reason = f"none of the provided outputs {list(joint.seeds)} depends on it differentiably"
        raise unobtainable(missing, reason, "Provide the gradient of an output that does")

    result = BackwardGraph(call, joint, keep_seeds=provided is not None)
    unused = [connection.name for connection, node in zip(result.inputs, inputs_of(result.graph)) if not node.users]
    if unused:
        warnings.warn(
            f"The gradient of {', '.join(unused)} is provided, but no required gradient depends on it. It stays an "
            "input of the graph. Leave it out of grads_provided to drop it.",
            stacklevel=2,
        )
    return result


class _Call:
    """A function with example arguments. Those without tensors, such as ``reduce="sum"``, are constants."""

    def __init__(self, fn: Callable[..., Any], args: Tuple[Any, ...]) -> None:
        if not callable(fn):
            raise TypeError(f"backward_graph got a {type(fn).__name__} as fn. Pass a function or a module.")
        owner = getattr(fn, "__self__", fn)
        self.fn = fn
        self.model = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        self.tensors = named_tensors(args, "inputs")
        self.constants = {index: arg for index, arg in enumerate(args) if not named_tensors(arg, "")}
        self.traced = tuple(
            real_rows(arg) if padding_of(arg) else map_leaves(_contiguous, arg) for arg in self._without_constants(args)
        )
        self.structure = self._structure(args)

    def run(self, traced: Sequence[Any]) -> Any:
        args = [self.constants.get(index, arg) for index, arg in enumerate(traced)]
        with running(self.model, next((arg for arg in args if padding_of(arg)), None)):
            return self.fn(*args)

    def checked(self, args: Tuple[Any, ...]) -> Tuple[Any, ...]:
        """Return ``args`` as the trace takes them. The graphs check tensors, and this compares all else."""
        structure = self._structure(args)
        if structure != self.structure:
            raise ValueError(
                f"The graph was traced for {self.structure}, but got {structure}. Call backward_graph again."
            )
        for index, constant in self.constants.items():
            if args[index] is not constant and (args[index] == constant) is not True:
                raise ValueError(f"The graph was traced for another inputs[{index}]. Call backward_graph again.")
        return tuple(map(real_rows, self._without_constants(args)))

    def _without_constants(self, args: Tuple[Any, ...]) -> Tuple[Any, ...]:
        return tuple(None if index in self.constants else arg for index, arg in enumerate(args))

    def _structure(self, args: Tuple[Any, ...]) -> List[str]:
        leaves = inputs_from(tuple(map(real_rows, self._without_constants(args)))).leaf_specs
        leaves = [leaf._replace(name=leaf.name.replace("batch", "inputs", 1)) for leaf in leaves]
        shown = {leaf.name: leaf.shape for leaf in leaves if leaf.dtype is None and leaf.shape != ""}
        shown.update({f"inputs[{index}]": arg for index, arg in enumerate(args) if index in self.constants})
        return [f"{leaf.name}={shown[leaf.name]!r}" if leaf.name in shown else leaf.name for leaf in leaves]


class _Joint(NamedTuple):
    """One graph of both passes. The backward pass begins at ``boundary``, with an empty tensor for each seed."""

    trace: Trace
    results: List[Node]  # All that the function returns or logs.
    outputs: Dict[str, Node]
    boundary: Node
    seeds: Dict[str, Node]
    gradients: Dict[str, Node]


def _trace_both(call: _Call, provided: Optional[Iterable[Choice]], required: List[str]) -> _Joint:
    # An input that required a gradient still does, for a function that differentiates by it.
    variables = [name for name, tensor in call.tensors.items() if name in required or tensor.requires_grad]
    seeded: List[str] = []

    def step(traced: Tuple[Any, ...]) -> Any:
        names = iter(name for name, _ in named_leaves(traced, "inputs"))
        wanted: Dict[str, Tensor] = dict(call.model.named_parameters())

        def variable(leaf: Any) -> Any:
            name, leaf = next(names), leaf if isinstance(leaf, Padded) and leaf.padded_axes else slots_of(leaf)
            if name not in variables:
                return leaf
            wanted[name] = leaf.detach().requires_grad_()
            return wanted[name].clone()  # Autograd lets nobody change a leaf in place.

        result = map_leaves(_at_capacity, call.run(map_leaves(variable, traced)))
        outputs = named_tensors(result, "output")
        seeded[:] = outputs if provided is None else chosen_names("grads_provided", provided, outputs, "output")
        boundary = torch.empty(0)
        pairs = [(y, torch.empty(y.shape, dtype=y.dtype, device=y.device)) for y in map(outputs.__getitem__, seeded)]
        found = gradients_of(
            [pair for pair in pairs if pair[0].requires_grad], [slots_of(wanted[name]) for name in required]
        )
        gradients = {required[index]: gradient for index, gradient in found.items()}
        for name in [name for name in gradients if isinstance(wanted[name], Padded)]:
            gradients[name] = _at_capacity(like(wanted[name], gradients[name]))  # type: ignore[arg-type, assignment]
        return result, outputs, gradients, boundary

    try:
        spec = StepSpec(call.model, step, roots=(call.fn, call.constants))
        trace = trace_step(spec, inputs_from(call.traced), TraceSettings(grad_enabled=True, reports=False))
    except UnregisteredError as error:
        raise TraceError(f"{error} For backward_graph, pass that module as fn, or the tensor as an input.") from error
    graph = trace.graph.graph
    if not trace.record.numbers:
        graph.erase_node(inputs_of(trace.graph)[-1])
    for node in [node for node in graph.nodes if node.target is torch.ops.aten.clone.default][: len(variables)]:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    drop_aliases(graph)
    for node, tensor in zip(inputs_of(trace.graph), trace.state()):
        node.meta.setdefault("val", tensor)
    _refuse_writes_outside(trace)

    result, outputs, gradients, marker = trace.record.result
    returned = outputs_of(trace.graph)
    nodes = list(graph.nodes)
    later = nodes[nodes.index(returned[marker.index]) :]

    def source(node: Node) -> Node:
        return source(node.all_input_nodes[0]) if is_alias(node) and node in later else node

    return _Joint(
        replace(trace, record=replace(trace.record, result=result)),
        [source(node) for node in returned[: marker.index - len(outputs) - len(gradients)]],
        {name: source(returned[output.index]) for name, output in outputs.items()},
        later[0],
        dict(zip(seeded, later[1:])),
        {name: returned[gradient.index] for name, gradient in gradients.items()},
    )


def _without_derivative(call: _Call, provided: Optional[Iterable[Choice]], required: List[str]) -> List[str]:
    """Autograd's error does not say for whose gradient it needed the operator, so this halves the list."""

    def search(names: List[str]) -> List[str]:
        try:
            _trace_both(call, provided, names)
        except RuntimeError as error:
            if not names or not _NO_DERIVATIVE.search(str(error)):
                raise
            return names if len(names) == 1 else search(names[: len(names) // 2]) + search(names[len(names) // 2 :])
        return []

    return search([]) + search(required)


def _refuse_writes_outside(trace: Trace) -> None:
    written = written_in(trace.graph)
    for node in inputs_of(trace.graph):
        if node in written and node.name.startswith("captured"):
            raise TraceError(
                f"The function changes a tensor of shape {list(node.meta['val'].shape)} in place that is neither an "
                "input nor a buffer of fn. Pass its module as fn, or the tensor as an input."
            )


def _contiguous(leaf: object) -> object:
    return leaf.detach().contiguous() if isinstance(leaf, Tensor) else leaf


def _at_capacity(leaf: object) -> object:
    """The graphs have fixed sizes, so a padded batch gives padded results, with zeros as their padding."""
    if not isinstance(leaf, Padded):
        return leaf
    if not all(leaf.dims[axis].expression.on_host for axis in leaf.padded_axes):  # type: ignore[union-attr]
        refuse("it returns a tensor whose size depends on values", "Keep all rows, and use torch.where")
    return filled(leaf)
