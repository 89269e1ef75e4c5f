"""A ready module around a stock PyG model."""

from typing import Any, Callable, Dict, Iterable, Optional, Sequence, Union

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch_geometric.data import HeteroData
from torch_geometric.nn import Aggregation
from torch_geometric.nn.resolver import aggregation_resolver

from padlight.masking.target import Target
from padlight.training.input_grads import field_names
from padlight.training.mixin import MaskedStepMixin

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], Union[LRScheduler, ReduceLROnPlateau]]


class GraphTask(MaskedStepMixin, LightningModule):
    """Computes ``head(pool(model(*inputs)))`` and scores it.

    Args:
        model: Any module that takes fields of a batch, such as ``torch_geometric.nn.GIN``.
        targets: What to score.
        inputs: The fields to pass to ``model``, in order. ``"name=field"`` passes one by keyword. An integer ``x`` or
            ``edge_attr`` is passed as floats, unless the model has an embedding layer. Of a heterogeneous batch,
            each is a dict by type.
        pool: Turns node rows into graph rows: an aggregation, or the name of one, such as ``"sum"`` or ``"mean"``.
        head: Applied last, to each type's rows if ``model`` returns them by type.
        optimizer: Makes the optimizer from the parameters.
        lr_scheduler: Makes a scheduler, stepped after each epoch. ``ReduceLROnPlateau`` follows ``val_loss``.
        input_grads: Fields that require a gradient, for a ``model`` that differentiates by them, as for forces.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        targets: Union[Target, Dict[str, Target]],
        inputs: Sequence[str] = ("x", "edge_index"),
        pool: Union[Aggregation, str, None] = None,
        head: Optional[torch.nn.Module] = None,
        optimizer: OptimizerFactory = torch.optim.Adam,
        lr_scheduler: Optional[SchedulerFactory] = None,
        input_grads: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.model, self.head = model, head
        self.pool = None if pool is None else aggregation_resolver(pool)
        self.targets, self.inputs = targets, tuple(inputs)
        self.make_optimizer, self.make_scheduler = optimizer, lr_scheduler
        self.input_grads = field_names(input_grads, type(self).__name__) or self.input_grads
        self.takes_integers = any(isinstance(part, torch.nn.Embedding) for part in model.modules())

    def forward(self, batch: Any) -> Any:
        specs = [spec.rpartition("=") for spec in self.inputs]
        args = [self._input(batch, key) for name, _, key in specs if not name]
        output = self.model(*args, **{name: self._input(batch, key) for name, _, key in specs if name})
        if isinstance(batch, HeteroData):
            if self.pool is not None:
                raise ValueError(
                    "GraphTask cannot tell how to pool several node types. Leave pool out, add 'batch' to inputs, "
                    "and pool in the model."
                )
            if isinstance(output, dict) and self.head is not None:
                return {kind: self.head(rows) for kind, rows in output.items() if rows is not None}
        if self.pool is not None:
            output = self.pool(output, batch.batch, dim_size=batch.num_graphs)
        return output if self.head is None else self.head(output)

    def configure_targets(self) -> Union[Target, Dict[str, Target]]:
        return self.targets

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer), "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _input(self, batch: Any, key: str) -> Any:
        if key not in batch:
            raise ValueError(f"inputs names {key!r}, but the batch has the fields {sorted(batch.keys())}.")
        is_feature = key in ("x", "edge_attr") and not self.takes_integers

        def converted(value: Tensor) -> Tensor:
            return value.to(self.dtype) if is_feature and not value.is_floating_point() else value

        by_type = batch.collect(key, allow_empty=True) if isinstance(batch, HeteroData) else {}
        return {kind: converted(value) for kind, value in by_type.items()} or converted(batch[key])
