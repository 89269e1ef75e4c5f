"""What a file can take and return, under which names, and how other libraries' errors about that are reported."""

import inspect
import keyword
import re
from typing import Any, Callable, Dict, Iterable, List, Mapping, Sequence, Tuple

import torch
from torch import Tensor
from torch_geometric.data import Batch

from padlight.batching.schema.field_names import base_name, fields_of, store_of
from padlight.batching.schema.trees import column_name, keyed_leaves
from padlight.tracing.source_locations import Finding, finding_of

Tensors = Dict[str, Tensor]


class Flat(torch.nn.Module):
    """Runs ``function`` on a dict of tensors, which it takes as arguments with these ``names``.

    It holds the ``model`` so that torch finds the weights.
    """

    def __init__(self, model: torch.nn.Module, function: Callable[[Tensors], Tensors], names: Iterable[str]) -> None:
        super().__init__()
        self.model = model
        signature = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])

        def forward(*args: Tensor, **kwargs: Tensor) -> Tensors:
            return function(dict(signature.bind(*args, **kwargs).arguments))

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward


def plain_name(key: str) -> str:
    """Spell the name of a field or an axis as an identifier, such as ``paper__x``."""
    store = store_of(key) or ()
    name = re.sub(r"\W|^(?=\d)", "_", "__".join([*([store] if isinstance(store, str) else store), base_name(key)]))
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def keep_plain_fields(batch: Batch) -> Tensors:
    """Delete the fields that no file can take, such as text and sparse matrices. Return the tensors that remain."""
    fields = fields_of(batch)
    for key, value in list(fields.items()):
        if not isinstance(value, int) and not (isinstance(value, Tensor) and value.layout == torch.strided):
            del fields[key]
    return {key: value for key, value in fields.items() if isinstance(value, Tensor)}


def without_objects(module: torch.nn.Module, error: BaseException) -> Finding:
    """Describe an ``error`` that the module raises only once its batch has lost all fields but dense tensors."""
    problem = f"The module cannot be exported: on a batch of tensors alone it raises {brief(error)},"
    remedy = "A file takes no text, dicts or sparse matrices. Keep what the module needs in dense tensors."
    return finding_of(module, error, problem, remedy)


def brief(error: BaseException) -> str:
    """The kind of an error and its first line. Those of torch's exporters run to pages."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({line[:300]})"


def input_names(keys: Iterable[str]) -> Dict[str, str]:
    """By the name of each input, its field."""
    return _distinct([(plain_name(key), key) for key in keys], "fields")


def named_outputs(result: object) -> Tensors:
    """Take what the module returns apart, and name each tensor as ``padlight predict`` names its columns."""
    leaves = keyed_leaves(result, lambda item: not isinstance(item, (dict, tuple, list)))
    outputs = _distinct([(column_name("output", keys), leaf) for keys, leaf in leaves if leaf is not None], "outputs")
    for name, value in outputs.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"The module's {name} is a {type(value).__name__}, but a file returns only tensors. Return a tensor, "
                "or a dict or tuple of them, or pick them out with call=lambda module, batch: ..."
            )
    if not outputs:
        raise TypeError(f"The module returns {result!r}, which has no tensor to export.")
    return outputs


def symbolic_sizes(program: "torch.export.ExportedProgram", axes: Mapping[str, Mapping[int, str]]) -> Dict[str, Any]:
    """The symbols of a program by name. ``axes`` names the dimensions that vary in each of its inputs."""
    inputs = _stand_ins(program, program.graph_signature.user_inputs)
    sizes = {name: x.shape[dim] for x, each in zip(inputs, axes.values()) for dim, name in each.items()}
    return {**sizes, **({"num_graphs": sizes["num_graphs + 1"] - 1} if "num_graphs + 1" in sizes else {})}


def shapes_of(
    program: "torch.export.ExportedProgram", axes: Mapping[str, Mapping[int, str]], outputs: Sequence[str]
) -> List[Dict[str, str]]:
    """Describe the inputs and the ``outputs`` of a program."""
    names = {str(size): name for name, size in symbolic_sizes(program, axes).items()}
    sides = (axes, program.graph_signature.user_inputs), (outputs, program.graph_signature.user_outputs)
    return [{name: describe(x, names) for name, x in zip(side, _stand_ins(program, nodes))} for side, nodes in sides]


def _stand_ins(program: "torch.export.ExportedProgram", nodes: Sequence[str]) -> List[Tensor]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [values[node] for node in nodes]


def describe(tensor: Tensor, names: Mapping[str, str]) -> str:
    """The dtype and the shape. A symbolic size is called by its entry in ``names``, or else by a star."""
    shape = (size if size.isdigit() else names.get(size, "*") for size in map(str, tensor.shape))
    return f"{str(tensor.dtype).rpartition('.')[2]}[{', '.join(shape)}]"


def _distinct(pairs: List[Tuple[str, Any]], what: str) -> Dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two {what} would both be called {name!r} in the file. Rename one of them.")
    return dict(pairs)
