"""A program for batches of any size, traced on torch's symbolic sizes."""

import copy
import re
from contextlib import ExitStack
from types import FrameType
from typing import Any, Callable, Dict, List, Optional, Sequence, Set, Sized, Tuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Batch, HeteroData

from padlight import compat
from padlight.batching.padding.metadata import set_padding
from padlight.batching.schema.field_names import base_name, fields_of, store_of, typed_name
from padlight.batching.schema.trees import tensors_in
from padlight.compat import patches
from padlight.exporting.examples import Examples
from padlight.exporting.signature import (
    Flat,
    Tensors,
    brief,
    input_names,
    keep_plain_fields,
    plain_name,
    symbolic_sizes,
    without_objects,
)
from padlight.lowering.frames import is_library, on_each_call
from padlight.lowering.shadows import Conversion
from padlight.tracing.source_locations import Finding, finding_of
from padlight.tracing.trees import TraceError

Run = Callable[[Batch], Tensors]
_START = "The module cannot be exported for any batch size:"
_REMEDY = "Write that without Python's `if` and loops on sizes or values, or export it for a fixed budget."


class AnySize:
    """Exports ``run`` over the fields that it reads.

    Attributes:
        keys: By the name of each input, its field.
        program: The ``torch.export`` program.
        axes: For each input, the dimension that varies and its name.
    """

    def __init__(self, module: torch.nn.Module, run: Run, examples: Examples) -> None:
        self.examples, self.extents = examples, examples.layout.extents
        batch = examples.batch(examples.traced)
        given = keep_plain_fields(batch)
        self.blank = _blank(batch, given)
        self.masks = [key for key in examples.layout.bookkeeping_keys if base_name(key).endswith("mask")]
        try:
            read, scopes = _watched(lambda: run(self._rebuilt(given)), given)
        except Exception as error:
            raise TraceError(without_objects(module, error)) from error
        self.masks = [key for key in self.masks if key in read]
        self.keys = input_names(self._needed(given, read))
        inputs = self.inputs(examples.traced)
        sizes = self._sizes(inputs)
        self.axes = {name: {dim: size.__name__ for dim, size in each.items()} for name, each in sizes.items()}

        def flat(tensors: Tensors) -> Tensors:
            return run(self._rebuilt({self.keys[name]: tensor for name, tensor in tensors.items()}))

        with ExitStack() as stack:
            for scope in scopes:
                for name in _SHADOWS.keys() - scope.keys():
                    stack.enter_context(patches.EXPORT_SHADOWS.global_name(scope, name, _SHADOWS[name]))
            try:
                self.program = torch.export.export(
                    Flat(module, flat, inputs), (), inputs, dynamic_shapes=sizes, strict=False
                )
            except Exception as error:
                raise TraceError(_refusal(module, error)) from error
        _require_no_conditions(self.program, self.axes)

    def inputs(self, positions: Sequence[int]) -> Tensors:
        """What the file takes for the graphs at ``positions``."""
        fields = fields_of(self.examples.batch(positions))
        return {name: fields[key] for name, key in self.keys.items()}

    def fitting(self, positions: Sequence[int]) -> List[int]:
        return list(positions)

    def real_part(self, found: Tensor, expected: Tensor) -> Tensor:
        return found

    def _needed(self, given: Tensors, read: Set[str]) -> List[str]:
        """Return the fields that the file takes: those ``read``, but for each mask one that tells its length."""
        needed = [key for key in given if key in read and key not in self.masks]
        for axis in (self.extents[mask].axis for mask in self.masks):
            if not any(self.extents[key].axis == axis for key in needed):
                along = [key for key in given if self.extents[key].axis == axis and key not in self.masks]
                needed.append(min(along, key=lambda key: base_name(key) not in ("batch", "ptr", "edge_index")))
        return needed

    def _sizes(self, inputs: Tensors) -> Dict[str, Dict[int, Any]]:
        symbols: Dict[str, Any] = {}
        sizes = {}
        for name, key in self.keys.items():
            axis, dim, factor, extra = self.extents[key]
            assert dim is not None
            if not inputs[name].size(dim):
                raise ValueError(f"None of the graphs to export with has rows in {key!r}. Add one that has some.")
            symbol = symbols.setdefault(axis, torch.export.Dim(plain_name(typed_name(store_of(axis), _count(axis)))))
            symbol = symbol if factor == 1 else factor * symbol
            sizes[name] = {dim: symbol + extra if extra else symbol}
        return sizes

    def _rebuilt(self, tensors: Tensors) -> Batch:
        """A batch with these fields, and the counts and masks that follow from their sizes."""
        batch = copy.copy(self.blank)
        fields = fields_of(batch)
        for key, tensor in tensors.items():
            fields[key] = tensor

        def rows(axis: str) -> Any:
            keys = [key for key in tensors if self.extents[key].axis == axis and key not in self.masks]
            key = min(keys, key=lambda key: base_name(key) not in ("batch", "ptr"))
            _, dim, factor, extra = self.extents[key]
            return (tensors[key].size(dim or 0) - extra) // factor

        for key, extent in self.extents.items():
            if extent.dim is None and key in fields:
                fields[key] = rows(extent.axis)
            elif key in self.masks and key not in tensors:
                fields[key] = torch.ones(rows(extent.axis), dtype=torch.bool)
        if isinstance(batch, HeteroData):  # Any other batch asks its `ptr`.
            compat.set_num_graphs(batch, rows("graph"))
        return batch


def _count(axis: str) -> str:
    return f"num_{base_name(axis)}s"


def _blank(batch: Batch, tensors: Tensors) -> Batch:
    """A copy without any values that a trace could keep. A tensor that is never read may still be looked for."""
    blank = copy.copy(batch)
    fields = fields_of(blank)
    for key, value in tensors.items():
        fields[key] = value.to("meta")
    compat.set_graph_boundaries(blank, None, None)
    compat.set_num_graphs(blank, None)
    set_padding(blank, None)  # type: ignore[arg-type]
    return blank


class _Reads(TorchFunctionMode):
    """Notes each tensor that a torch function is given, if only for its shape."""

    def __init__(self) -> None:
        self.ids: Set[int] = set()

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: Optional[dict] = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        self.ids.update(map(id, tensors_in((args, kwargs))))
        return result


def _watched(run: Callable[[], Tensors], fields: Tensors) -> Tuple[Set[str], List[Dict[str, Any]]]:
    """The ``fields`` that ``run`` reads or returns, and the globals of PyG's and the user's files that it runs."""
    scopes = {}

    def notice(frame: FrameType) -> None:
        scopes[id(frame.f_globals)] = frame.f_globals

    with _Reads() as reads, on_each_call(notice):
        reads.ids.update(map(id, run().values()))
    names = ((scope.get("__name__") or "", scope) for scope in scopes.values())
    shadowed = [scope for name, scope in names if name.startswith("torch_geometric") or not is_library(name)]
    return {key for key, value in fields.items() if id(value) in reads.ids}, shadowed


class _KeepingSymbols(Conversion):
    """Passes for ``int``, but leaves one of torch's symbolic numbers as it is."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if len(args) == 1 else None
        value = value.item() if isinstance(value, Tensor) else value
        return torch.sym_int(value) if isinstance(value, (torch.SymInt, torch.SymFloat)) else int(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, (int, torch.SymInt))


def _len(value: Sized) -> int:
    return value.__len__() if isinstance(value, (Tensor, Batch)) else len(value)


# The builtins would fix a size, such as PyG's `int(batch.max()) + 1` in pooling without one.
_SHADOWS = {"int": _KeepingSymbols("int", (int,), {}), "len": _len}


def _require_no_conditions(program: "torch.export.ExportedProgram", axes: Dict[str, Dict[int, str]]) -> None:
    """Refuse a condition that relates two sizes, which torch accepts, but an ONNX file would not test."""
    sizes = symbolic_sizes(program, axes)
    names = {str(size): name for name, size in sizes.items()}
    for condition in (each for size in list(sizes.values())[:1] for each in compat.conditions_on(size)):
        spelled = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), condition)
        raise TraceError(f"{_START} its Python depends on a size, and the trace holds only if {spelled}. {_REMEDY}")


def _refusal(module: torch.nn.Module, error: Exception) -> Finding:
    if "Constraints violated" in str(error):
        reasons = [line for line in str(error).splitlines() if line.startswith("  - ")]
        return Finding(f"{_START} its Python depends on a size", None, None, "\n".join([_REMEDY, *reasons[:3]]))
    if "data-dependent" in str(error):
        return finding_of(module, error, f"{_START} its Python depends on the values of a tensor,", _REMEDY)
    return finding_of(module, error, f"{_START} on symbolic sizes it raises {brief(error)},", _REMEDY)
