"""The thin module that PopTorch traces. It runs a program's graph, and none of the user's Python."""

import itertools
from contextlib import ExitStack
from types import ModuleType
from typing import Dict, List, Sequence, Tuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from padlight import compat
from padlight.runtimes.ipu.base import MicroBatch
from padlight.runtimes.ipu.handlers import CONSTANTS
from padlight.runtimes.ipu.merging import is_among, stage_of
from padlight.runtimes.ipu.narrowing import can_wrap, wraps
from padlight.runtimes.ipu.program import Program
from padlight.runtimes.ipu.weights import Weight
from padlight.tracing.forward import origin_of
from padlight.tracing.fx_queries import evaluate, name_of


def stacked(program: Program, slots: Sequence[MicroBatch]) -> List[Tensor]:
    """The arguments of a call. PopTorch cuts each along dimension 0, so one is added for that."""
    controls = [
        [slot.is_real, program.branches.index(slot.branch), *slot.batch_weights.vector.tolist()] for slot in slots
    ]
    fields = (torch.stack([slot.tensors[index] for slot in slots]) for index in program.sent)
    return [torch.tensor(controls, dtype=torch.float32), *fields]


class Wrapper(torch.nn.Module):
    """Holds aliases of the weights' copies. Only the ``trained`` are parameters, as PopTorch updates every one.

    It returns the graph's results, then a flag for each of the ``watched`` nodes, and in training the loss.
    """

    def __init__(self, poptorch: ModuleType, program: Program, trained: Sequence[Weight]) -> None:
        super().__init__()
        self.poptorch = poptorch
        self.program = program
        self.watched = list(filter(can_wrap, program.graph.nodes))
        self.names = {w: "model__" + w.name.replace(".", "__") for w in program.graph.weights if w.copy.numel()}
        for weight, name in self.names.items():
            if weight in trained:
                self.register_parameter(name, torch.nn.Parameter(weight.copy))
            else:
                self.register_buffer(name, weight.copy.detach())

    def forward(self, controls: Tensor, *sent: Tensor) -> Tuple[Tensor, ...]:
        program, graph, settings = self.program, self.program.graph, self.program.settings
        if settings.pipeline:
            self.poptorch.Block.start("0", ipu_id=0)
        held = {graph.weights[weight]: getattr(self, name) for weight, name in self.names.items()}
        values = _Values(program, held, controls, sent)
        watched, flags, stage = set(self.watched), [], 0
        with ExitStack() as stack:
            scopes: List[str] = []
            stack.callback(self._enter_scopes, scopes, ())
            for node in graph.nodes:
                if stage_of(node) > stage:
                    stage = stage_of(node)
                    self.poptorch.Block.start(str(stage), ipu_id=stage)
                self._enter_scopes(scopes, origin_of(node).modules if settings.report_dir else ())
                values.compute(node)
                if node in watched:
                    flags.append(wraps(node, values.__getitem__))
                    if node in graph.branches:
                        flags[-1] = flags[-1] & is_among(values[graph.branch], graph.branches[node])
        # The last flag is never set. It keeps this an output, which an executor needs one of.
        outputs = [*map(values.__getitem__, graph.results), torch.stack([*flags, controls[0, 0] < 0])]
        loss = (
            [] if graph.objective is None else [self.poptorch.identity_loss(values[graph.objective], reduction="sum")]
        )
        return (*(output.unsqueeze(0) for output in outputs), *loss)

    def _enter_scopes(self, scopes: List[str], modules: Sequence[str]) -> None:
        """Leave and enter name scopes until they are ``modules``. PopVision groups operators by them."""
        while scopes != list(modules[: len(scopes)]):
            self.poptorch.NameScope(scopes.pop().rpartition(".")[2]).__exit__(None, None, None)
        for name in itertools.islice(modules, len(scopes), None):
            scopes.append(name)
            self.poptorch.NameScope(name.rpartition(".")[2]).__enter__()


class _Values(Dict[Node, Tensor]):
    """The device's tensor for each node. A weight is taken at its first use, so in the stage that needs it."""

    def __init__(self, program: Program, held: Dict[Node, Tensor], controls: Tensor, sent: Sequence[Tensor]) -> None:
        graph = program.graph
        super().__init__({graph.fields[index]: tensor[0] for index, tensor in zip(program.sent, sent)})
        self.update({graph.batch_weights: controls[0, 2:], graph.branch: controls[0, 1]})
        self.graph = graph
        self.held = held
        self.device = controls.device
        self.is_real = controls[0, 0] > 0 if program.has_fillers else None
        self.writes = {target: value for target, value in graph.writes.items() if target in held}

    def __missing__(self, node: Node) -> Tensor:
        example = node.meta["val"]
        if node not in self.held:  # PopTorch takes no input without entries.
            self[node] = torch.zeros(example.shape, dtype=example.dtype, device="cpu").to(self.device)
        elif not example.is_floating_point():
            self[node] = self.held[node].to(example.dtype)
        else:
            self[node] = self.held[node].clone() if node in self.writes else self.held[node]
        return self[node]

    def compute(self, node: Node) -> None:
        if name_of(node.target) == "lift_fresh_copy":
            self[node] = self[node.all_input_nodes[0]]
        elif isinstance(node.target, str) or name_of(node.target) in CONSTANTS:
            self[node] = evaluate(self.graph.module, node, self.__getitem__).to(self.device)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), self.__getitem__)
            if "device" in compat.named_arguments(node.target, (), {}):
                kwargs = {**kwargs, "device": self.device}
            self[node] = node.target(*args, **kwargs)
        # A buffer has to be written on the IPU that holds it, and so cannot wait for the last stage.
        for target in (target for target, value in self.writes.items() if value is node):
            held, old, new = self.held[target], self[target], self[node].detach()
            held.copy_((new if self.is_real is None else torch.where(self.is_real, new, old)).to(held.dtype))
