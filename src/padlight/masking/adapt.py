"""``padded``: the one place where stock layers are replaced, and only while it is open."""

import inspect
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Dict, Iterator, List, MutableMapping, Tuple
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import MessagePassing

from padlight import compat
from padlight.batching.gather import padding_of
from padlight.batching.names import fields_of
from padlight.masking.axes import Axes, adapting_to, learning_axes
from padlight.masking.indices import Following
from padlight.masking.isolation import replaced
from padlight.masking.layers.registry import IMPORTABLE, REPLACEMENTS, Stock, needs_probe, reduces_rows, replacing
from padlight.masking.probe import probe_batches, widths_of
from padlight.masking.running import running
from padlight.masking.widening import probing

_imports: MutableMapping[type, List[Tuple[Dict[str, Any], str]]] = WeakKeyDictionary()


def _imported_names(kind: type) -> List[Tuple[Dict[str, Any], str]]:
    """Where the files that define a class's methods hold a replaceable function under a name of their own."""
    if kind not in _imports:
        methods = (value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value))
        scopes = {id(scope): scope for scope in (getattr(inspect.unwrap(m), "__globals__", {}) for m in methods)}
        ours = set(map(id, IMPORTABLE.values()))
        _imports[kind] = [
            (scope, name)
            for scope in scopes.values()
            for name, value in scope.items()
            if id(value) in IMPORTABLE or id(value) in ours
        ]
    return _imports[kind]


class _Replacements:
    """Installed while any ``padded`` is open. Each one defers to stock where no padded batch is running."""

    def __init__(self) -> None:
        self.lock, self.users, self.undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def installed(self, modules: List[torch.nn.Module]) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                for replacement in REPLACEMENTS:
                    self.undo.enter_context(replaced(*replacement))
            for kind in set(map(type, modules)):
                for scope, name in _imported_names(kind):
                    if id(scope.get(name)) in IMPORTABLE:
                        self.undo.callback(scope.__setitem__, name, scope[name])
                        scope[name] = IMPORTABLE[id(scope[name])]
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.undo.close()


_replacements = _Replacements()


@contextmanager
def padded(model: torch.nn.Module, batch: Any) -> Iterator[None]:
    """Make the stock layers of ``model`` exact and static on ``batch``, and let maskers find its masks.

    The backward pass may run outside. An unpadded batch leaves the layers stock. Nothing here notices code that
    lets padding in: that is what ``check`` is for.
    """
    masks = ("graph_mask", "node_mask") if isinstance(batch, HeteroData) else ("graph_mask", "node_mask", "edge_mask")
    if padding_of(batch) is None and all(any(hasattr(s, m) for s in getattr(batch, "stores", [batch])) for m in masks):
        raise ValueError(
            "This batch has padding masks, but is not the object that padlight made. Change a padded batch in place, "
            "or change a batch.clone(), instead of building a new one from its fields."
        )
    with ExitStack() as stack:
        padding = stack.enter_context(running(model, batch)).padding
        if padding is None:
            stack.enter_context(adapting_to(None))
        else:
            axes = Axes(model, batch, padding)
            stack.enter_context(_adapted(axes))
            if len(set(axes.sizes.values())) < len(axes.sizes) and padding.ids is not None and needs_probe(model):
                _probe_on_first_call(model, batch, stack)
        yield


@contextmanager
def _adapted(axes: Axes) -> Iterator[None]:
    def enter(module: MessagePassing, inputs: Any) -> None:
        axes.messages.append(inputs[0])

    def leave(module: MessagePassing, inputs: Any, output: Any) -> None:
        axes.messages.pop()

    modules = list(axes.model.modules())
    with ExitStack() as stack:
        for context in (_replacements.installed(modules), adapting_to(axes), Following(axes.indices)):
            stack.enter_context(context)
        # A norm inside a message function has to see which edges its rows stand for.
        for conv in modules:
            if isinstance(conv, MessagePassing) and any(map(reduces_rows, conv.modules())):
                stack.enter_context(conv.register_propagate_forward_pre_hook(enter))
                stack.enter_context(conv.register_propagate_forward_hook(leave))
        yield


@replacing(torch.utils.checkpoint, "checkpoint", importable=True)
def _checkpoint(axes: Axes, stock: Stock, function: Stock, *given: Any, **options: Any) -> Any:
    """The backward pass runs ``function`` again, when ``padded`` may have closed, on copies of its arguments."""

    def again(*args: Any, **kwargs: Any) -> Any:
        for original, copy in zip(given, args):
            facts = axes.indices.index(original) or axes.indices.dense(original)
            if facts is not None and copy is not original:
                axes.indices.add(copy, facts, original)
        with running(axes.model, axes.batch), _adapted(axes):
            return function(*args, **kwargs)

    is_differentiated = any(isinstance(value, Tensor) and value.requires_grad for value in given)
    if axes.padding.ids is None and options.get("use_reentrant", True) and is_differentiated:
        # The reentrant kind cannot be traced. Like it, the other kind then has to repeat the whole function.
        with compat.whole_checkpoints():
            return stock(again, *given, **{**options, "use_reentrant": False})
    return stock(again, *given, **options)


def _probe_on_first_call(model: torch.nn.Module, batch: Any, stack: ExitStack) -> None:
    """Settle each layer's axes by repeating the model's call on a batch whose sizes differ."""

    def probe(_: torch.nn.Module, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
        handle.remove()
        _, distinct = probe_batches(batch, widths_of(model, batch))
        given, fields = fields_of(batch), fields_of(distinct)
        for key, value in fields.items():
            if isinstance(value, Tensor) and given[key].requires_grad:
                fields[key] = value.detach().requires_grad_()
        twins = {id(batch): distinct, **{id(given[key]): value for key, value in fields.items()}}
        strangers = []

        def twin(value: Any) -> Any:
            if isinstance(value, dict):  # Such as `x_dict`.
                return {key: twin(item) for key, item in value.items()}
            if isinstance(value, Tensor) and id(value) not in twins:
                strangers.append(value)
            return twins.get(id(value), value)

        args, kwargs = tuple(map(twin, args)), twin(kwargs)
        if not strangers:
            with probing(model), learning_axes(), padded(model, distinct):
                model(*args, **kwargs)

    handle = stack.enter_context(model.register_forward_pre_hook(probe, with_kwargs=True))
