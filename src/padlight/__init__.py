"""Train PyTorch Geometric models in Lightning on fixed-size batches, with the results of unpadded training."""

from padlight.batching.budget import Budget
from padlight.batching.notes import PaddingError
from padlight.batching.padding import pad, unpad
from padlight.masking.dataloader import create_dataloader
from padlight.masking.maskers import LayerMasker, Masker, NoMasker, PaddingMasker, PreLayerMasker
from padlight.masking.target import Target
from padlight.runtimes.ipu.parser import register_poptorch_parser
from padlight.tracing.backward import backward_graph
from padlight.tracing.comparison import InexactError
from padlight.tracing.padded import padded
from padlight.tracing.report import Report, check
from padlight.tracing.trees import TraceError
from padlight.training.accelerator import IPUAccelerator
from padlight.training.datamodule import PaddedDataModule
from padlight.training.ipu import IPUStrategy
from padlight.training.link_data import PaddedLinkDataModule
from padlight.training.loss_mixins import ExternalDataTrainingLossMixin, InternalDataTrainingLossMixin
from padlight.training.mixin import MaskedStepMixin
from padlight.training.node_data import PaddedNodeDataModule
from padlight.training.predictions import collect
from padlight.training.registration import register as _register
from padlight.training.static import StaticStrategy
from padlight.training.task import GraphTask

__all__ = [
    "Budget",
    "ExternalDataTrainingLossMixin",
    "GraphTask",
    "IPUAccelerator",
    "IPUStrategy",
    "InexactError",
    "InternalDataTrainingLossMixin",
    "LayerMasker",
    "MaskedStepMixin",
    "Masker",
    "NoMasker",
    "PaddedDataModule",
    "PaddedLinkDataModule",
    "PaddedNodeDataModule",
    "PaddingError",
    "PaddingMasker",
    "PreLayerMasker",
    "Report",
    "StaticStrategy",
    "Target",
    "TraceError",
    "backward_graph",
    "check",
    "collect",
    "create_dataloader",
    "pad",
    "padded",
    "register_poptorch_parser",
    "unpad",
]

_register()
