"""PyG objects as arguments and results of an executor, for people who call PopTorch themselves."""

from collections import deque
from typing import Deque, Dict, Iterator, Mapping

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.data import BaseData

from padlight import compat
from padlight.batching.schema.trees import map_leaves, named_leaves
from padlight.runtimes.ipu.sdk import load_poptorch
from padlight.tracing.trees import HostValue, forget_host_notes, restore_host_notes

_MAX_ARGUMENTS = 8


def register_poptorch_parser() -> None:
    """Let every PopTorch executor take and return ``Data``, ``HeteroData`` and their batches.

    They come back as the same type, with every input key and those that the model added. This holds for the whole
    process, and replaces the parser of ``poptorch_geometric``. ``IPUStrategy`` does not need it.

    Raises:
        ImportError: If PopTorch is not installed.

    Examples:
        >>> import importlib.util, padlight
        >>> if importlib.util.find_spec("poptorch"):
        ...     padlight.register_poptorch_parser()
    """
    poptorch = load_poptorch()
    parser = type("GraphParser", (_GraphParser, poptorch.ICustomArgParser), {})()
    for data_class in (Data, HeteroData, Batch, type(compat.empty_batch(Data)), type(compat.empty_batch(HeteroData))):
        poptorch.registerCustomArgParser(data_class, parser)


class _GraphParser:
    """PopTorch rebuilds each argument on the host in every call, once on the IPU to trace, and then each result."""

    def __init__(self) -> None:
        self.arguments: Deque[BaseData] = deque(maxlen=_MAX_ARGUMENTS)  # The latest first.

    def yieldTensors(self, graphs: BaseData) -> Iterator[Tensor]:
        yield from _tensors(graphs).values()

    def reconstruct(self, graphs: BaseData, values: Iterator[Tensor]) -> BaseData:
        tensors = _tensors(graphs)
        on_ipu = [name for name, tensor in tensors.items() if tensor.device.type != "cpu"]
        # Of a result, PopTorch hands over only what was on the IPU.
        new = {name: next(values) for name in on_ipu or tensors}
        if on_ipu:
            return self._result(graphs, new)
        if any(tensor.device.type != "cpu" for tensor in new.values()):
            return self._traced(graphs, new)
        self.arguments.appendleft(_with(graphs, new))
        return self.arguments[0]

    def _traced(self, graphs: BaseData, tensors: Dict[str, Tensor]) -> BaseData:
        """Names and numbers differ from call to call, so the trace gets none, other than sizes."""
        position = next((index for index, known in enumerate(self.arguments) if known is graphs), None)
        if position is None:
            raise ValueError(f"A call has more than {_MAX_ARGUMENTS} PyG objects. Batch them, or pass tensors.")
        names = [name for name, _ in named_leaves(graphs, "batch") if not name.endswith(".num_nodes")]
        traced = _with(graphs, {**{name: HostValue(name) for name in names}, **tensors})
        forget_host_notes(traced)
        traced._argument = position
        return traced

    def _result(self, traced: BaseData, tensors: Dict[str, Tensor]) -> BaseData:
        if not hasattr(traced, "_argument"):
            return _with(traced, tensors)
        argument = self.arguments[traced._argument]
        given = dict(named_leaves(argument, "batch"))
        for name, tensor in tensors.items():
            # PyG indexes with int64 only.
            if tensor.dtype == torch.int32 and getattr(given.get(name), "dtype", None) == torch.int64:
                tensors[name] = tensor.long()
        result = map_leaves(lambda leaf: given[leaf.name] if isinstance(leaf, HostValue) else leaf, traced)
        result = _with(result, tensors)
        del result._argument
        restore_host_notes(argument, result)
        return result


def _tensors(graphs: BaseData) -> Dict[str, Tensor]:
    """Return the tensors of a PyG object in the order of their names, since PopTorch matches them by position."""
    leaves = dict(named_leaves(graphs, "batch"))
    return {name: leaves[name] for name in sorted(leaves) if isinstance(leaves[name], Tensor)}


def _with(graphs: BaseData, replacements: Mapping[str, object]) -> BaseData:
    leaves = iter([replacements.get(name, leaf) for name, leaf in named_leaves(graphs, "batch")])
    return map_leaves(lambda _: next(leaves), graphs)
