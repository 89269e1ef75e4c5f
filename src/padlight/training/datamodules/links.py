"""The datamodule whose seeds are links."""

import copy
from typing import Any, Dict, List, Optional, Tuple

import torch
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import coalesce

from padlight.datasets.graph import GraphCSV
from padlight.sampling.fields import OF_LINKS
from padlight.sampling.graph import LargeGraph, axis_name
from padlight.sampling.link_splits import link_splits
from padlight.sampling.negatives import negative_ratio
from padlight.sampling.splits import Splits
from padlight.sampling.times import GivenTimes
from padlight.training.datamodules.base import SPLITS
from padlight.training.sampled import OneGraph, SampledDataModule


class PaddedLinkDataModule(SampledDataModule):
    """Serves pairs of nodes of one large graph, for link prediction.

    A batch is the padded subgraph around some links. It has them as ``edge_label_index`` of shape ``[2, slots]``, with
    ``edge_label`` of shape ``[slots, *]``, and a ``link_mask`` of shape ``[slots]`` that is True for real links.

    Validation and test links, and their reverses, are left out of the training links and of the edges that messages
    pass over.

    Args:
        data: A ``Data``, a ``HeteroData``, or a dataset that holds one.
        input_train_edges: ``[2, num_links]``, or the name of such a field; for ``HeteroData``, ``(edge_type, pairs)``
            or an edge type. By default all edges of a ``Data``.
        input_train_labels: A row for each link, or the name of such a field.
        input_val_edges: The links to validate on, given like ``input_train_edges``. There are none by default.
        input_val_labels: The labels of ``input_val_edges``.
        input_test_edges: The links to test on, given like ``input_train_edges``. There are none by default.
        input_test_labels: The labels of ``input_test_edges``.
        input_pred_edges: The links to predict, given like ``input_train_edges``. There are none by default.
        input_pred_labels: The labels of ``input_pred_edges``.
        input_train_time: With ``time_attr``, the time up to which each training link sees, or a field's name. It
            never sees itself.
        input_val_time: The times of the validation links.
        input_test_time: The times of the test links.
        input_pred_time: The times of the links to predict.
        link_split: Draws the training, validation and test links from ``data``, instead of those arguments. It is
            seeded by ``seed``, or 0. Every stage passes messages over the edges that it leaves for training, and
            the test links are predicted unless ``input_pred_edges`` is given.
        neg_sampling_ratio: Negatives for each link, with label 0. They are new in each training epoch, fixed in
            validation and testing, and absent from prediction.
        neg_sampling: PyG's ``NegativeSampling``, its mode, or a dict of its arguments. With ``"triplet"``, a batch has
            ``src_index``, ``dst_pos_index`` and ``dst_neg_index``, with a row for each link.
        link_sampler: One of PyG's ``BaseSampler``s, instead of the built-in one.
        **kwargs: ``loader``, ``num_neighbors``, ``batch_size`` and the other arguments of ``SampledDataModule``.

    Examples:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from padlight import PaddedLinkDataModule
        >>> ring = Data(x=torch.ones(8, 4), edge_index=torch.stack([torch.arange(8), torch.arange(8).roll(1)]))
        >>> datamodule = PaddedLinkDataModule(ring, loader="full", neg_sampling_ratio=0.5)
        >>> (batch,) = datamodule.train_dataloader()
        >>> batch.edge_label[batch.link_mask].int().tolist()
        [1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0]
    """

    _ROW = "the ids of a link"

    def __init__(
        self,
        data: OneGraph,
        input_train_edges: Any = None,
        input_train_labels: Any = None,
        *,
        input_val_edges: Any = None,
        input_val_labels: Any = None,
        input_test_edges: Any = None,
        input_test_labels: Any = None,
        input_pred_edges: Any = None,
        input_pred_labels: Any = None,
        input_train_time: GivenTimes = None,
        input_val_time: GivenTimes = None,
        input_test_time: GivenTimes = None,
        input_pred_time: GivenTimes = None,
        link_split: Optional[RandomLinkSplit] = None,
        neg_sampling_ratio: Optional[float] = None,
        neg_sampling: Any = None,
        link_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.input_train_edges = input_train_edges
        self.input_train_labels = input_train_labels
        self.input_val_edges = input_val_edges
        self.input_val_labels = input_val_labels
        self.input_test_edges = input_test_edges
        self.input_test_labels = input_test_labels
        self.input_pred_edges = input_pred_edges
        self.input_pred_labels = input_pred_labels
        self.input_train_time = input_train_time
        self.input_val_time = input_val_time
        self.input_test_time = input_test_time
        self.input_pred_time = input_pred_time
        self.neg_sampling = NegativeSampling.cast(neg_sampling)
        self.neg_sampling_ratio = negative_ratio(self.neg_sampling, neg_sampling_ratio)
        self.graph_sampler = link_sampler
        self.link_split = link_split

    def _argument_of(self, split: str) -> str:
        return f"input_{split}_edges"

    def _inputs(self) -> Dict[str, Tuple[Any, Any]]:
        return {s: (getattr(self, f"input_{s}_edges"), getattr(self, f"input_{s}_labels")) for s in SPLITS}

    def _input_fields(self, graph: LargeGraph) -> List[Any]:
        """The labels of another type's edges are a feature, unless links have been set aside there too."""
        scored = {seeds.kind for seeds in self._seeds.values()}
        kinds = [kind for kind, store in graph.edge_stores.items() if kind in scored or "edge_label_index" in store]
        labels = [axis_name(graph, "edge_label", kind) for kind in kinds]
        return [*super()._input_fields(graph), *labels, *(key for key in OF_LINKS if key != "edge_label")]

    def _read_splits(self, graph: LargeGraph) -> Splits:
        options, times = NegativeSampling.cast(self.neg_sampling or "binary"), self._given_times()
        if self.link_split is not None and self._times is not None:
            raise ValueError(
                "link_split draws links without regard to time. Pass each split's edges and times instead."
            )
        if self.graph_sampler is not None and self.neg_sampling_ratio and any(t is not None for t in times.values()):
            raise ValueError(
                "Negatives cannot follow the times that link_sampler holds. Use time_attr and num_neighbors."
            )
        graph, drawn = self._draw_links(graph, options.is_triplet())
        splits = link_splits(graph, {**self._inputs(), **drawn}, times, self._times, self.neg_sampling_ratio, options)
        if splits.graph.kept and self.graph_sampler is not None:
            raise ValueError(
                "Some validation or test links, or their reverses, are edges of data, and link_sampler would pass "
                "messages over them. Remove them from data and from the sampler's graph, or use num_neighbors instead."
            )
        if isinstance(self.data, GraphCSV) and "x" in graph.data:
            (edge_index,), data = splits.graph.edge_index.values(), copy.copy(graph.data)
            data.x = self.data.x_over(data.x, edge_index)
            splits = splits._replace(graph=LargeGraph(data).keeping(splits.graph.kept))
        return splits

    def _draw_links(self, graph: LargeGraph, for_triplets: bool) -> Tuple[LargeGraph, Dict[str, Tuple[Any, Any]]]:
        """The graph that ``link_split`` leaves, and the links and labels of each split."""
        drawn: Dict[str, Tuple[Any, Any]] = {}
        is_given = any(part is not None for split in SPLITS[:3] for part in self._inputs()[split])
        masked = self.data.masked_links() if isinstance(self.data, GraphCSV) and not is_given else {}
        if masked:
            self._overlap.say("The links are split as the masks in the file of edges say.")
            predicted = {"pred": masked["test"]} if self.input_pred_edges is None and "test" in masked else {}
            return graph, {split: (pairs, None) for split, pairs in {**masked, **predicted}.items()}
        if self.link_split is None:
            return graph, drawn
        if is_given:
            raise ValueError("Got link_split as well as links to train, validate or test on. Pass one or the other.")
        kind, key = _split_type(self.link_split, graph), self.link_split.key
        with self._drawing():
            parts = self.link_split(graph.data)
        for split, part in zip(SPLITS, parts):
            store = part if kind is None else part[kind]
            pairs, labels = store.pop(f"{key}_index"), store.pop(key)
            if for_triplets:  # They bring their own negatives.
                pairs, labels = pairs[:, labels.reshape(len(labels), -1).ne(0).any(1)] if len(labels) else pairs, None
            if pairs.numel():
                drawn[split] = pairs if kind is None else (kind, pairs), labels
        if self.input_pred_edges is None and "test" in drawn:
            drawn["pred"] = drawn["test"]
        return LargeGraph(parts[0]), drawn


def _split_type(link_split: RandomLinkSplit, graph: LargeGraph) -> Any:
    """The edge type that is split, if the graph has types. Refuses a split that would show the model its answers."""
    kinds = link_split.edge_types if isinstance(link_split.edge_types, list) else [link_split.edge_types]
    if link_split.split_labels or len(kinds) != 1:
        raise ValueError("link_split must split one edge type, with split_labels=False.")
    kind = graph.edge_type(kinds[0], "link_split") if graph.is_hetero else None
    (store,) = graph.edge_stores.values() if kind is None else [graph.edge_stores[kind]]
    has_reverse = link_split.rev_edge_types not in (None, [None]) and kind is not None
    if not link_split.is_undirected and not has_reverse and not store.is_bipartite() and store.is_undirected():
        raise ValueError(
            "The graph has each edge in both directions, so link_split would leave the reverse of a test link among "
            "the edges that messages pass over. Give it is_undirected=True."
        )
    for other, edges in graph.edge_stores.items() if not has_reverse else ():
        is_opposite = kind and other and other != kind and (other[0], other[-1]) == (kind[-1], kind[0])
        if is_opposite and torch.equal(coalesce(edges.edge_index.flip(0)), coalesce(store.edge_index)):
            raise ValueError(
                f"The edges of {other} are those of {kind} reversed, and would show the model its test links. Give "
                f"link_split rev_edge_types={other}."
            )
    return kind
