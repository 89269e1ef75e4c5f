"""The datamodule whose seeds are nodes."""

from typing import Any, Optional

from padlight.sampling.clusters import Clusters
from padlight.sampling.graph import LargeGraph
from padlight.sampling.node_splits import node_splits
from padlight.sampling.samplers import Sampler
from padlight.sampling.splits import Splits
from padlight.sampling.times import GivenTimes
from padlight.training.datamodules.base import SPLITS
from padlight.training.sampled import OneGraph, SampledDataModule


class PaddedNodeDataModule(SampledDataModule):
    """Serves the nodes of one large graph.

    A batch is the padded subgraph around some seed nodes, and only those are scored and predicted. ``seed_mask`` marks
    them, and ``n_id`` has each node's id in the whole graph. Both have the shape ``[budget.num_nodes]``.

    Args:
        data: A ``Data``, a ``HeteroData``, or a dataset that holds one.
        input_train_nodes: Node ids, a boolean mask, or the name of a field with either; for ``HeteroData``,
            ``(node_type, seeds)`` or a node type. By default the field ``train_mask``, ``train_idx`` or
            ``train_index`` without the validation and test nodes that are given, else all nodes that are neither.
        input_val_nodes: The nodes to validate on, given like ``input_train_nodes``. Without it and a field such as
            ``val_mask``, there is no validation. An overlap with the training nodes is refused, unless the very same
            nodes are given for both.
        input_test_nodes: The nodes to test on, given like ``input_val_nodes``.
        input_pred_nodes: The nodes to predict. Without it and a field such as ``pred_mask``, those are all nodes.
        input_train_time: With ``time_attr``, the time up to which each training node sees, or a field's name. A node
            may then come several times. By default it is the node's own time.
        input_val_time: The times of the validation nodes.
        input_test_time: The times of the test nodes.
        input_pred_time: The times of the nodes to predict.
        node_sampler: One of PyG's ``BaseSampler``s, instead of the built-in one.
        partitions: For ``loader="cluster"``, each node's part, or such a field's name. ``batch_size`` counts parts.
        num_parts: Instead, how many parts METIS is to make. That needs ``pyg-lib`` or ``torch-sparse``.
        **kwargs: ``loader``, ``num_neighbors``, ``batch_size`` and the other arguments of ``SampledDataModule``.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import PaddedNodeDataModule
        >>> ring = Data(x=torch.ones(8, 4), edge_index=torch.stack([torch.arange(8), torch.arange(8).roll(1)]))
        >>> datamodule = PaddedNodeDataModule(ring, [0, 2, 4, 6], num_neighbors=[1], batch_size=2, shuffle=False)
        >>> [batch.n_id[batch.seed_mask].tolist() for batch in datamodule.train_dataloader()]
        [[0, 2], [4, 6]]
    """

    _ROW = "the id of a node"

    def __init__(
        self,
        data: OneGraph,
        input_train_nodes: Any = None,
        *,
        input_val_nodes: Any = None,
        input_test_nodes: Any = None,
        input_pred_nodes: Any = None,
        input_train_time: GivenTimes = None,
        input_val_time: GivenTimes = None,
        input_test_time: GivenTimes = None,
        input_pred_time: GivenTimes = None,
        node_sampler: Any = None,
        partitions: Any = None,
        num_parts: Optional[int] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.input_train_nodes = input_train_nodes
        self.input_val_nodes = input_val_nodes
        self.input_test_nodes = input_test_nodes
        self.input_pred_nodes = input_pred_nodes
        self.input_train_time = input_train_time
        self.input_val_time = input_val_time
        self.input_test_time = input_test_time
        self.input_pred_time = input_pred_time
        self.graph_sampler = node_sampler
        self.partitions = partitions
        self.num_parts = num_parts

    def _sampler(self, graph: LargeGraph) -> Sampler:
        if self.loader == "cluster" and self.graph_sampler is None:
            return Clusters(graph, self.partitions, self.num_parts)
        if self.partitions is not None or self.num_parts is not None:
            raise ValueError("partitions and num_parts need loader='cluster', and no node_sampler.")
        return super()._sampler(graph)

    def _argument_of(self, split: str) -> str:
        return f"input_{split}_nodes"

    def _read_splits(self, graph: LargeGraph) -> Splits:
        inputs = {split: getattr(self, self._argument_of(split)) for split in SPLITS}
        return node_splits(graph, inputs, self._given_times(), self._times)
