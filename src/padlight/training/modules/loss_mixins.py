"""Mixins that give any module a ``training_loss`` on real rows, and a traced closure of it. They need no Trainer."""

import collections.abc
import functools
import inspect
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Callable, Iterator, Optional, Sequence

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.data.data import BaseData

from padlight.batching.padding.metadata import padding_of
from padlight.batching.padding.real_rows import real_rows
from padlight.batching.schema.trees import named_leaves
from padlight.masking.running import current
from padlight.tracing.comparison import check_mode
from padlight.tracing.padded import on_real_rows
from padlight.training.modules.input_grads import differentiable, field_names
from padlight.training.modules.loss_closure import LossClosure
from padlight.utils.patching import replaced

if TYPE_CHECKING:
    _Base = torch.nn.Module
else:
    _Base = object


class _TrainingLossMixin(_Base):
    check = "error"
    input_grads: Sequence[str] = ()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if not isinstance(cls.input_grads, property):
            field_names(cls.input_grads, cls.__name__)

    @contextmanager
    def _training_on(self, batch: Batch) -> Iterator[Any]:
        """Yields the batch that ``training_loss`` is to work on."""
        fields = field_names(self.input_grads, type(self).__name__)
        with differentiable(real_rows(batch), fields) as batch, ExitStack() as stack:
            state = current()
            if state is None or state.batch is not batch or state.model is not self:
                stack.enter_context(on_real_rows(self, batch))
            yield batch

    def _before_tracing(self) -> None:
        """Prepare what the loss needs from the module, since a traced step may not build it."""

    def _closure(self, loss: Any, next_batch: Callable[[], Any], compile: bool, any_shape: bool) -> LossClosure:
        if not isinstance(self, torch.nn.Module):
            raise TypeError(f"{type(self).__name__} is no torch.nn.Module. Add that to its bases.")
        check_mode(self)
        return LossClosure(self, loss, next_batch, compile, any_shape)


class ExternalDataTrainingLossMixin(_TrainingLossMixin):
    """For a module that is given its batches. Implement ``training_loss(batch)``; it sees real rows only.

    Attributes:
        check: What a closure does if its trace differs from the eager loss: ``"error"``, ``"warn"`` or ``"off"``.
        input_grads: Fields of the batch, such as ``("pos",)``, that require a gradient in ``training_loss``.

    Examples:
        >>> import padlight, torch
        >>> from torch_geometric.data import Data
        >>> class Model(padlight.ExternalDataTrainingLossMixin, torch.nn.Module):
        ...     def training_loss(self, batch):
        ...         return batch.x.mean()
        >>> batch = padlight.pad([Data(x=torch.tensor([[1.0], [3.0]]))], padlight.Budget(8, 4, 2))
        >>> Model().training_loss(batch)
        tensor(2.)
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        _wrap_training_loss(cls, _on_given_batch, ("self", "batch"))

    def training_loss(self, data: Any) -> Tensor:
        """The loss on ``data``, computed eagerly. ``data`` is one batch, or an iterator that advances on each call."""
        raise NotImplementedError(f"{type(self).__name__} has no loss. Define training_loss(self, batch).")

    def training_loss_closure(self, data: Any, *, compile: bool = True) -> Callable[[], Tensor]:
        """A function of no arguments that returns ``training_loss(data)``, differentiable. It is traced once.

        Args:
            data: One batch, or an iterator over batches of one shape, which advances on each call.
            compile: Whether Inductor compiles the trace.
        """
        if not isinstance(data, collections.abc.Iterator):
            _next_batch(data)
        return self._closure(self.training_loss, functools.partial(_next_batch, data), compile, any_shape=False)

    def _step_to_check(self) -> Optional[Callable[[Any], Any]]:
        """What ``padlight.check`` runs in place of ``forward``."""
        return self.training_loss


class InternalDataTrainingLossMixin(_TrainingLossMixin):
    """For a module that holds its graph in an attribute. Implement ``training_loss()``; it sees real rows only.

    If several attributes hold a PyG object, the graph is ``self.data``. ``check`` and ``input_grads`` are as in
    ``ExternalDataTrainingLossMixin``.

    Examples:
        >>> import padlight, torch
        >>> from torch_geometric.data import Data
        >>> class Model(padlight.InternalDataTrainingLossMixin, torch.nn.Linear):
        ...     def training_loss(self):
        ...         return self(self.data.x).square().mean()
        >>> model = Model(3, 1)
        >>> model.data = Data(x=torch.ones(5, 3))
        >>> model.training_loss_closure(compile=False)().backward()
        >>> model.weight.grad.shape
        torch.Size([1, 3])
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        _wrap_training_loss(cls, _on_own_graph, ("self",))

    def training_loss(self) -> Tensor:
        """The loss on the module's own graph, computed eagerly."""
        raise NotImplementedError(f"{type(self).__name__} has no loss. Define training_loss(self).")

    def training_loss_closure(self, *, compile: bool = True) -> Callable[[], Tensor]:
        """``training_loss``, traced once, and with ``compile`` compiled by Inductor. Its result is differentiable."""
        # As an input of the trace, the graph's fields are read anew in each call.
        return self._closure(self._loss_on, functools.partial(_own_graph, self), compile, any_shape=True)

    def _loss_on(self, graph: Any) -> Tensor:
        with _holding(self, graph):
            return self.training_loss()

    def _step_to_check(self) -> Optional[Callable[[Any], Any]]:
        return self._loss_on


def _wrap_training_loss(cls: Any, wrap: Callable[[Any], Any], parameters: Sequence[str]) -> None:
    if issubclass(cls, ExternalDataTrainingLossMixin) and issubclass(cls, InternalDataTrainingLossMixin):
        raise TypeError(f"{cls.__name__} has both loss mixins. Keep one; MaskedStepMixin includes the external one.")
    # A mixin's own method must not hide one that a later base class wrote.
    methods = [vars(base)["training_loss"] for base in cls.__mro__ if "training_loss" in vars(base)]
    method: Any = next((m for m in methods if not getattr(m, "__module__", "").startswith("padlight.")), methods[0])
    if not hasattr(method, "sees_real_rows"):
        try:
            inspect.signature(method).bind(*parameters)
        except TypeError as error:
            raise TypeError(
                f"{cls.__name__}.training_loss must be a method that takes ({', '.join(parameters)}), as the mixin "
                "calls it so. Change it, or give it another name."
            ) from error
        method = functools.wraps(method)(wrap(method))
        method.sees_real_rows = True
    if cls.training_loss is not method:
        cls.training_loss = method


def _on_given_batch(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def training_loss(self: ExternalDataTrainingLossMixin, data: Any, *args: object, **kwargs: object) -> Tensor:
        with self._training_on(_next_batch(data)) as batch:
            loss = method(self, batch, *args, **kwargs)
        return _as_grad_mode_says(loss)

    return training_loss


def _on_own_graph(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def training_loss(self: InternalDataTrainingLossMixin, *args: object, **kwargs: object) -> Tensor:
        with self._training_on(_own_graph(self)) as graph, _holding(self, graph):
            loss = method(self, *args, **kwargs)
        return _as_grad_mode_says(loss)

    return training_loss


def _as_grad_mode_says(loss: Any) -> Any:
    """``input_grads`` turns autograd on even under ``no_grad``."""
    return loss.detach() if isinstance(loss, Tensor) and not torch.is_grad_enabled() else loss


def _next_batch(data: Any) -> Any:
    if isinstance(data, collections.abc.Iterator):
        try:
            data = next(data)
        except StopIteration:
            # As it is, it would silently end a loop that the caller is in.
            raise RuntimeError(
                "The iterator has no batch left. Pass one that goes on, such as "
                "(batch for _ in itertools.count() for batch in loader)."
            ) from None
    if isinstance(data, (BaseData, Tensor)):
        return data
    if not isinstance(data, (dict, list, tuple)) and isinstance(data, collections.abc.Iterable):
        raise TypeError(f"data is a {type(data).__name__}. Pass one batch, or an iterator such as iter(loader).")
    if holds_masks(data) and current() is None and not getattr(padding_of(data), "depth", 0):
        raise TypeError(
            f"data has padded batches inside a {type(data).__name__}, but a loss can mask only one batch. Pass one, "
            "or an iterator such as iter(batches)."
        )
    return data


def holds_masks(tree: object) -> bool:
    return any(name.endswith(".graph_mask") for name, _ in named_leaves(tree, ""))


def _graph_attribute(module: torch.nn.Module) -> Optional[str]:
    names = [name for name, value in vars(module).items() if isinstance(value, BaseData)]
    if len(names) > 1 and "data" not in names:
        raise ValueError(f"{type(module).__name__} holds graphs in {names}. Keep the one to train on in self.data.")
    return "data" if "data" in names else next(iter(names), None)


def _own_graph(module: torch.nn.Module) -> Any:
    name = _graph_attribute(module)
    return None if name is None else vars(module)[name]


@contextmanager
def _holding(module: torch.nn.Module, graph: Any) -> Iterator[None]:
    name = _graph_attribute(module)
    with ExitStack() as stack:
        if name is not None and vars(module)[name] is not graph:
            stack.enter_context(replaced(module, name, graph))
        yield
