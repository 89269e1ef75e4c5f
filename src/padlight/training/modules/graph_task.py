"""A ready module around a stock PyG model."""

import inspect
from typing import Any, Callable, Dict, Iterable, List, Literal, Mapping, Optional, Sequence, Union

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import Aggregation
from torch_geometric.nn.resolver import aggregation_resolver

from padlight.checkpoints import CheckpointFile, MapLocation, add_to_entry, entry_of, read_checkpoint
from padlight.configs.conflicts import require_same_model
from padlight.datasets.table import TableDataset, tables_of
from padlight.masking.target import Target
from padlight.training.datamodules.base import PaddedDataBase
from padlight.training.lightning_private import attached_trainer
from padlight.training.modules.input_grads import field_names
from padlight.training.modules.mixin import MaskedStepMixin
from padlight.training.modules.scaling import Scaling, scalings_for, stored_scalings
from padlight.training.sampled import SampledDataModule

OptimizerFactory = Callable[[Iterable], Optimizer]
SchedulerFactory = Callable[[Optimizer], Union[LRScheduler, ReduceLROnPlateau]]
_PAIRINGS: Dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dot": lambda source, target: (source * target).sum(-1, keepdim=True),
    "product": torch.mul,
    "concat": lambda source, target: torch.cat([source, target], -1),
}


class GraphTask(MaskedStepMixin, LightningModule):
    """Computes ``head(pool(model(*inputs)))`` and scores it.

    Args:
        model: Any module that takes fields of a batch, such as ``torch_geometric.nn.GIN``.
        targets: What to score.
        inputs: The fields to pass to ``model``, in order. ``"name=field"`` passes one by keyword. An integer ``x`` or
            ``edge_attr`` is passed as floats, unless the model has an embedding layer. Of a heterogeneous batch,
            each is a dict by type.
        pool: Turns node rows into graph rows: an aggregation, or the name of one, such as ``"sum"`` or ``"mean"``.
            For heterogeneous graphs, a dict of them by node type, whose results are concatenated in its order.
        head: Applied last, to each type's rows if ``model`` returns them by type.
        optimizer: Makes the optimizer from the parameters. Adam by default.
        lr_scheduler: Makes a scheduler, stepped after each epoch. ``ReduceLROnPlateau`` follows ``val_loss``.
        input_grads: Fields that require a gradient, for a ``model`` that differentiates by them, as for forces.
        pair: Instead of ``pool``, turns node rows into link rows: the ``"dot"`` product of each link's two ends,
            their elementwise ``"product"``, or ``"concat"``.
        standardize: Whether the features of a ``GraphCSV`` are standardised before ``model`` gets them, unless that
            has an embedding layer.

    Attributes:
        features: The columns of a CSV file that make up ``x``.
        scaling: By field, the ``mean`` and ``std`` for that. The first fit or a checkpoint sets them.
        lr: If set, as by Lightning's ``lr_find``, it replaces the optimizer's own learning rate.

    Examples:
        >>> import lightning as L, padlight, torch
        >>> from torch_geometric.data import Data
        >>> edges = torch.tensor([[0, 1], [1, 0]])
        >>> graphs = [Data(x=torch.ones(n, 3), edge_index=edges, y=torch.ones(1, 1)) for n in (2, 3, 4)]
        >>> from torch_geometric.nn import GCN
        >>> target = padlight.Target("y", "graph", torch.nn.MSELoss())
        >>> task = padlight.GraphTask(GCN(3, 8, 1, out_channels=1), target, pool="mean")
        >>> task(next(iter(padlight.create_dataloader(graphs)))).shape
        torch.Size([3, 1])
    """

    def __init__(
        self,
        model: torch.nn.Module,
        targets: Union[Target, Dict[str, Target]],
        inputs: Sequence[str] = ("x", "edge_index"),
        pool: Union[Aggregation, str, Dict[str, Union[Aggregation, str]], None] = None,
        head: Optional[torch.nn.Module] = None,
        optimizer: Optional[OptimizerFactory] = None,
        lr_scheduler: Optional[SchedulerFactory] = None,
        input_grads: Sequence[str] = (),
        pair: Optional[Literal["dot", "product", "concat"]] = None,
        standardize: bool = True,
    ) -> None:
        super().__init__()
        if pair not in (None, *_PAIRINGS) or (pair is not None and pool is not None):
            raise ValueError(f"GraphTask got pair={pair!r} and pool={pool!r}. Pass a pool, or one of {[*_PAIRINGS]}.")
        self.model = model
        self.head = head
        self.pair = pair
        self.pooled_types = tuple(pool) if isinstance(pool, Mapping) else ()
        if isinstance(pool, Mapping):
            self.pool: Any = torch.nn.ModuleList(map(aggregation_resolver, pool.values()))
        else:
            self.pool = None if pool is None else aggregation_resolver(pool)
        self.targets = targets
        self.inputs = tuple(inputs)
        # With Adam in the signature, a config's AdamW would inherit Adam's defaults, and so have no weight decay.
        self.make_optimizer = optimizer or torch.optim.Adam
        self.make_scheduler = lr_scheduler
        self.input_grads = field_names(input_grads, type(self).__name__) or self.input_grads
        self.lr: Optional[float] = None
        self.takes_integers = any(isinstance(part, torch.nn.Embedding) for part in model.modules())
        self.standardize = standardize
        self.scaling: Optional[torch.nn.ModuleDict] = None
        self.features: Optional[List[str]] = None
        self._table_version: Optional[int] = None  # That of the CSV datasets, once there is a fit or a checkpoint.

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: CheckpointFile,
        map_location: MapLocation = None,
        hparams_file: Optional[str] = None,
        strict: Optional[bool] = None,
        **kwargs: Any,
    ) -> "GraphTask":
        """Build the task and load its weights, with the arguments of ``LightningModule.load_from_checkpoint``.

        A checkpoint of ``padlight fit`` supplies the task's own arguments, as far as ``kwargs`` leaves them out.
        """
        own = next(base for base in cls.__mro__ if "__init__" in vars(base))
        if not own.__module__.startswith("padlight."):
            return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, **kwargs)
        map_location = map_location or (None if torch.cuda.is_available() else "cpu")
        checkpoint = read_checkpoint(checkpoint_path, map_location, kwargs.pop("weights_only", None) is not False)
        config = entry_of(checkpoint).get("config", {}).get("model")
        if config is not None and config["class_path"].rpartition(".")[2] not in (c.__name__ for c in cls.__mro__):
            raise TypeError(
                f"{checkpoint_path} is of a {config['class_path']}. Call that class's load_from_checkpoint."
            )
        if config is not None:
            from padlight.configs.building import stored_arguments  # Its parser is optional.

            kwargs.update(stored_arguments(own, config, kwargs))
        if not {"model", "targets"} & inspect.signature(own).parameters.keys() <= kwargs.keys():
            raise TypeError(
                f"{checkpoint_path} holds no config, as it is not from this version's `padlight fit`. Pass model "
                f"and the other arguments that the {own.__name__} had."
            )
        task = cls(**kwargs)
        task.on_load_checkpoint(checkpoint)
        task.load_state_dict(checkpoint["state_dict"], strict is not False)
        return task.to(next(iter(checkpoint["state_dict"].values()), task).device)

    def adapt_to(self, datamodule: PaddedDataBase, anew: bool = False) -> None:
        """Take the statistics of the features from ``datamodule``, unless they are set. A fit does this when it starts.

        Args:
            datamodule: One of padlight's.
            anew: Whether trained weights are to be fine-tuned on this data. They keep their scaling.
        """
        tables = tables_of(datamodule)
        if tables and anew:
            self._fine_tune_on(datamodule, tables[0])
        elif tables and self._table_version is None:
            self._table_version, self.features = tables[0].version, list(tables[0].features)
            is_wanted = self.standardize and not self.takes_integers and self._table_version > 1
            if is_wanted and isinstance(datamodule, SampledDataModule) and self.scaling is None:
                self._scale_by(scalings_for(datamodule))

    def _fine_tune_on(self, datamodule: PaddedDataBase, table: TableDataset) -> None:
        datamodule._prepare()
        if isinstance(datamodule, SampledDataModule):
            width = len(self.scaling["x"].mean) if self.scaling and "x" in self.scaling else None  # type: ignore[arg-type]
            width = 1 if self._table_version == 1 and not table.features else width
            if width not in (None, datamodule._graph.data.num_node_features):
                raise ValueError(
                    f"{table.sheet.path} gives {datamodule._graph.data.num_node_features} features for a node, but the "
                    f"model takes {width}. Give its dataset the model's features, and structure as it had that."
                )
        self._table_version = table.version

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.adapt_to(self.trainer.datamodule)  # type: ignore[attr-defined]
        self._require_its_data()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load the weights, and the scaling of the features if they have one and the task has none yet."""
        if self.scaling is None:
            self._scale_by(stored_scalings(state_dict))
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: Dict[str, Any]) -> None:
        add_to_entry(checkpoint, task=self._settings(), features=self.features, table_version=self._table_version)

    def on_load_checkpoint(self, checkpoint: Dict[str, Any]) -> None:
        entry = entry_of(checkpoint)
        require_same_model(entry.get("task", {}), self._settings())
        self._table_version, self.features = entry.get("table_version"), entry.get("features")
        self._scale_by(stored_scalings(checkpoint["state_dict"]))
        self._require_its_data()

    def _scale_by(self, scalings: Dict[str, Scaling]) -> None:
        """Set ``scaling``, unless it has these shapes: a traced step or another process may hold its buffers."""
        if _shapes(self.scaling or {}) != _shapes(scalings):
            scaling = torch.nn.ModuleDict(scalings).to(self.device, self.dtype)  # type: ignore[arg-type]
            self.scaling = scaling.train(self.training) if scalings else None

    def _require_its_data(self) -> None:
        for dataset in tables_of(getattr(attached_trainer(self), "datamodule", None)):
            if self._table_version not in (None, dataset.version) and dataset.depends_on_version:
                raise ValueError(
                    f"The model was trained on files that were read with version={self._table_version}, whose "
                    f"features and splits differ. Give the dataset of {dataset.sheet.path} that argument."
                )
            if self.features not in (None, list(dataset.features)):
                raise ValueError(
                    f"{dataset.sheet.path} has the features {dataset.features}, but the model has {self.features}. "
                    "Give its dataset the model's, as features."
                )

    def _settings(self) -> Dict[str, Any]:
        """The settings that change the output without changing the shape of any weight."""
        pools = [type(pool).__name__ for pool in (self.pool if self.pooled_types else [self.pool])]
        pool = [list(pair) for pair in zip(self.pooled_types, pools)] or (None if self.pool is None else pools[0])
        return {"inputs": list(self.inputs), "pool": pool, "pair": self.pair}

    def forward(self, batch: Batch) -> Any:
        if isinstance(batch, (list, tuple, dict)):
            raise TypeError(
                "GraphTask takes single graphs, but the items are tuples or dicts of them. Write a module with "
                "MaskedStepMixin, whose forward gets all parts."
            )
        specs = [spec.rpartition("=") for spec in self.inputs]
        args = [self._input(batch, key) for name, _, key in specs if not name]
        output = self.model(*args, **{name: self._input(batch, key) for name, _, key in specs if name})
        if self.pool is not None:
            output = self._pooled(batch, output)
        elif self.pair is not None:
            output = _PAIRINGS[self.pair](*_ends_of_links(batch, output))
        elif isinstance(batch, HeteroData) and isinstance(output, dict) and self.head is not None:
            return {kind: self.head(rows) for kind, rows in output.items() if rows is not None}
        return output if self.head is None else self.head(output)

    def configure_targets(self) -> Union[Target, Dict[str, Target]]:
        return self.targets

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer(self.parameters())
        for group in optimizer.param_groups if self.lr is not None else ():
            group["lr"] = self.lr
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer), "monitor": "val_loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _pooled(self, batch: Batch, output: Any) -> Tensor:
        if not isinstance(batch, HeteroData) and not self.pooled_types:
            return self.pool(output, batch.batch, dim_size=batch.num_graphs)
        kinds = [kind for kind, rows in output.items() if rows is not None] if isinstance(output, dict) else []
        if not self.pooled_types:
            raise ValueError(
                "GraphTask cannot tell how to pool several node types. Pass pool as a dict by type, such as "
                f"{dict.fromkeys(kinds or batch.node_types, 'mean')}."
            )
        if not set(self.pooled_types) <= set(kinds):
            raise ValueError(f"pool names the node types {[*self.pooled_types]}, but the model returns {kinds}.")
        pools = zip(self.pooled_types, self.pool)
        return torch.cat([pool(output[kind], batch[kind].batch, dim_size=batch.num_graphs) for kind, pool in pools], -1)

    def _input(self, batch: Batch, key: str) -> Any:
        if key not in batch:
            raise ValueError(f"inputs names {key!r}, but the batch has the fields {sorted(batch.keys())}.")
        is_feature = key in ("x", "edge_attr") and not self.takes_integers

        def converted(value: Tensor) -> Tensor:
            value = value.to(self.dtype) if is_feature and not value.is_floating_point() else value
            return self.scaling[key](value) if self.scaling and key in self.scaling else value

        by_type = batch.collect(key, allow_empty=True) if isinstance(batch, HeteroData) else {}
        return {kind: converted(value) for kind, value in by_type.items()} or converted(batch[key])


def _shapes(scalings: Any) -> Dict[str, torch.Size]:
    return {key: each.mean.shape for key, each in scalings.items()}


def _ends_of_links(batch: Batch, output: Any) -> Sequence[Tensor]:
    is_typed = isinstance(batch, HeteroData)
    stores: Dict[Any, Any] = dict(batch.edge_items()) if is_typed else {None: batch}
    kinds = [kind for kind, store in stores.items() if "edge_label_index" in store]
    if len(kinds) != 1:
        raise ValueError(
            f"pair needs one edge_label_index in the batch, which has {len(kinds)}. Use PaddedLinkDataModule, and "
            "leave those of other edge types out with exclude_keys."
        )
    rows = [output[kind] for kind in kinds[0][::2]] if is_typed else [output, output]
    return [part.index_select(0, ids) for part, ids in zip(rows, stores[kinds[0]].edge_label_index)]
