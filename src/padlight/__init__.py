"""Train PyTorch Geometric models in Lightning on fixed-size batches, with the results of unpadded training."""

from padlight.batching.budget import Budget
from padlight.batching.pad import pad, unpad
from padlight.batching.padding.metadata import PaddingError
from padlight.checking import Report, check
from padlight.exporting.export import export
from padlight.geometry.extras import fill_in as _fill_in
from padlight.geometry.neighbor_lists import knn_graph, radius_graph
from padlight.lowering.custom_rules import register_rowwise, register_rule
from padlight.masking.dataloader import create_dataloader
from padlight.masking.maskers import LayerMasker, Masker, NoMasker, PaddingMasker, PreLayerMasker
from padlight.masking.target import Target
from padlight.runtimes.ipu.parser import register_poptorch_parser
from padlight.tracing.backward_graph.graphs import backward_graph
from padlight.tracing.comparison import InexactError
from padlight.tracing.padded import padded
from padlight.tracing.trees import TraceError
from padlight.training.accelerator import IPUAccelerator
from padlight.training.datamodules.graphs import PaddedDataModule
from padlight.training.datamodules.links import PaddedLinkDataModule
from padlight.training.datamodules.nodes import PaddedNodeDataModule
from padlight.training.modules.graph_task import GraphTask
from padlight.training.modules.loss_mixins import ExternalDataTrainingLossMixin, InternalDataTrainingLossMixin
from padlight.training.modules.mixin import MaskedStepMixin
from padlight.training.modules.molecule_gnn import GatedMoleculeGNN, MoleculeGNN
from padlight.training.modules.predictions import collect
from padlight.training.modules.table_task import TableTask
from padlight.training.registration import register as _register
from padlight.training.strategies.ipu import IPUStrategy
from padlight.training.strategies.static import StaticStrategy

__all__ = [
    "Budget",
    "ExternalDataTrainingLossMixin",
    "GatedMoleculeGNN",
    "GraphTask",
    "IPUAccelerator",
    "IPUStrategy",
    "InexactError",
    "InternalDataTrainingLossMixin",
    "LayerMasker",
    "MaskedStepMixin",
    "Masker",
    "MoleculeGNN",
    "NoMasker",
    "PaddedDataModule",
    "PaddedLinkDataModule",
    "PaddedNodeDataModule",
    "PaddingError",
    "PaddingMasker",
    "PreLayerMasker",
    "Report",
    "StaticStrategy",
    "TableTask",
    "Target",
    "TraceError",
    "backward_graph",
    "check",
    "collect",
    "create_dataloader",
    "export",
    "knn_graph",
    "pad",
    "padded",
    "radius_graph",
    "register_poptorch_parser",
    "register_rowwise",
    "register_rule",
    "unpad",
]

_register()
_fill_in()
