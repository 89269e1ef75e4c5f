"""What a step hands to the host, with a place for each value that a replay computes."""

import copy
import functools
import operator
from typing import Any, Callable, Container, Dict, List, Mapping, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor
from torch_geometric.data.data import BaseData

from padlight.batching.schema.matrices import layout_name, matrix_of
from padlight.batching.schema.trees import attributes_of, map_leaves, named_leaves, set_entry
from padlight.lowering.counts import Number
from padlight.lowering.masks import masked
from padlight.lowering.sparse import SparseMatrix
from padlight.lowering.state import Lowering
from padlight.lowering.tensor import Padded
from padlight.tracing.effects import Pending
from padlight.tracing.trees import HostValue


class Output:
    """The place in a template for the real entries of one of the graph's outputs."""

    def __init__(self, index: int, sizes: Sequence[Tuple[int, Number]], on_cpu: bool) -> None:
        self.index = index
        self.sizes = sizes
        self.on_cpu = on_cpu

    def __repr__(self) -> str:
        return f"<output {self.index}>"


class _Text:
    def __init__(self, text: str, parts: Mapping[str, Tuple[Any, Callable[[Any], str]]]) -> None:
        self.text = text
        self.parts = parts

    def __repr__(self) -> str:
        return repr(self.text)


class _Object:
    """The template of an object that the step has made, which each replay copies and fills in."""

    def __init__(self, value: object, attributes: Dict[str, Any]) -> None:
        self.value = value
        self.attributes = attributes

    def __repr__(self) -> str:
        return f"{type(self.value).__name__}({self.attributes})"


class Collector:
    """Turns what a step hands to the host into templates. Objects whose id is in ``older`` stay themselves.

    Attributes:
        outputs: The tensors that the graph has to return.
        leaves: For each computed number that the host needs, its position among those.
        cut: If given, it gets the positions of the outputs with padding rows, which are masked for a pass to see.
        texts: The stand-ins in strings that have turned up.
    """

    def __init__(self, state: Optional[Lowering], older: Container[int], cut: Optional[List[int]] = None) -> None:
        self.cut = cut
        self.state = state
        self.older = older
        self.outputs: List[Tensor] = []
        self.leaves: Dict[Any, int] = {}
        self.texts: Set[str] = set()
        self.seen: Dict[int, Any] = {}

    def __call__(self, tree: object) -> Any:
        return map_leaves(self._leaf, tree, lambda item: id(item) in self.older and not isinstance(item, tuple))

    def need(self, number: Number) -> Number:
        """Have the graph return what the host needs to compute ``number``."""
        for leaf in sorted(number.expression.leaves, key=lambda leaf: leaf.serial):
            if not leaf.on_host and leaf.name not in self.leaves:
                assert self.state is not None  # An eager step has no symbolic numbers.
                self.leaves[leaf.name] = len(self.outputs)
                self.outputs.append(self.state.leaves[leaf.name]())
        return number

    def _leaf(self, leaf: object) -> object:
        if id(leaf) in self.older:
            return _Same(leaf) if isinstance(leaf, (dict, list)) or hasattr(leaf, "__dict__") else leaf
        if isinstance(leaf, Number):
            return self.need(leaf)
        if isinstance(leaf, Padded):
            sizes = [(axis, self.need(leaf.dims[axis])) for axis in leaf.padded_axes]  # type: ignore[arg-type]
            slots = leaf.slots.detach()
            if self.cut is not None and 0 in leaf.padded_axes:
                self.cut.append(len(self.outputs))
                slots = masked(slots, leaf.dims, axes=[0])
            self.outputs.append(slots)
            return Output(len(self.outputs) - 1, sizes, leaf.wants_cpu)
        if isinstance(leaf, SparseMatrix):
            return _Matrix(self([leaf.index, leaf.value, list(leaf.sizes)]), layout_name(leaf))
        if isinstance(leaf, Tensor):
            self.outputs.append(leaf.detach())
            return Output(len(self.outputs) - 1, (), False)
        if isinstance(leaf, str):
            used = {text: found for text, found in (self.state.texts if self.state else {}).items() if text in leaf}
            self.texts.update(used)
            return _Text(leaf, {key: (self(text.value), text.render) for key, text in used.items()}) if used else leaf
        if (
            (callable(leaf) and not isinstance(leaf, torch.nn.Module))
            or isinstance(leaf, (Pending, HostValue))
            or not attributes_of(leaf)
        ):
            return leaf
        if id(leaf) not in self.seen:
            self.seen[id(leaf)] = leaf  # Until it is done, in case it refers to itself.
            self.seen[id(leaf)] = _Object(leaf, self(attributes_of(leaf)))
        return self.seen[id(leaf)]


class _Matrix:
    def __init__(self, parts: Sequence[object], layout: str) -> None:
        self.parts = parts
        self.layout = layout


class _Same:
    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__}>"


class Filler:
    """Fills templates in. ``values`` has the numbers and the ``HostValue``s by name."""

    def __init__(self, outputs: Sequence[Tensor], values: Mapping[Any, Any]) -> None:
        self.outputs = outputs
        self.values = values
        self.returned: List[Any] = []  # By each effect so far.

    def __call__(self, template: object) -> Any:
        return map_leaves(self.leaf, template)

    def leaf(self, leaf: Any) -> Any:
        kind = type(leaf)
        if kind is Output:
            tensor = self.outputs[leaf.index]
            for axis, size in leaf.sizes:
                tensor = tensor.narrow(axis, 0, size.expression.value(self.values))
            tensor = tensor.cpu() if leaf.on_cpu else tensor
            return tensor.contiguous() if tensor.layout == torch.strided else tensor
        if kind is _Matrix:
            return matrix_of(*self(leaf.parts), leaf.layout)  # type: ignore[call-arg]
        if kind is _Same:
            return leaf.value
        if kind is Pending:
            return self.returned[leaf._index] if leaf._index < len(self.returned) else leaf
        if kind is HostValue:
            return self.values[leaf.name]
        if kind is _Text:
            text = leaf.text
            for stand_in, (value, render) in leaf.parts.items():
                text = text.replace(stand_in, render(self(value)))
            return text
        if kind is _Object:
            made = copy.copy(leaf.value)
            for name, value in self(leaf.attributes).items():
                set_entry(made, name, value)
            return made
        return leaf.expression.value(self.values) if isinstance(leaf, Number) else leaf


def filling(template: Any) -> Callable[[Filler], Any]:
    """A function that fills ``template`` in. Its plain containers are taken apart once, not after every replay."""
    kind = type(template)
    if kind is dict:
        items = [(key, filling(part)) for key, part in template.items()]
        return lambda fill: {key: part(fill) for key, part in items}
    if kind in (list, tuple) or (isinstance(template, tuple) and hasattr(kind, "_fields")):
        parts = list(map(filling, template))
        make: Any = kind if kind in (list, tuple) else functools.partial(tuple.__new__, kind)
        return lambda fill: make([part(fill) for part in parts])
    if template is None or kind in (str, int, float, bool):
        return lambda fill: template
    return operator.methodcaller("leaf" if kind is Output else "__call__", template)


def is_known_ahead(template: object) -> bool:
    """Whether ``template`` consists of numbers that the host has before a replay."""
    return all(
        leaf.expression.on_host if isinstance(leaf, Number) else isinstance(leaf, (int, float))
        for _, leaf in named_leaves(template, "")
    )


def refers_to_batch(template: object) -> bool:
    """Whether ``template`` holds a PyG object, or a value of the batch that is no tensor."""
    found = []

    def look(leaf: object) -> None:
        inner = leaf.attributes if type(leaf) is _Object else leaf.parts if type(leaf) is _Text else None
        found.append(isinstance(leaf, (HostValue, BaseData)) or (inner is not None and refers_to_batch(inner)))

    map_leaves(look, template, lambda item: isinstance(item, BaseData))
    return any(found)
