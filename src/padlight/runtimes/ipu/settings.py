"""What an IPU run is asked to do, and whether that can be laid out on IPUs."""

from dataclasses import dataclass
from typing import Any, Optional, Sequence

import torch

from padlight.batching.loading.micro_batches import CallShape
from padlight.runtimes.ipu.sdk import Options

_MAX_IPUS = 64


@dataclass(frozen=True)
class IPUSettings:
    """The arguments of ``IPUStrategy``, together with what the Trainer adds to them."""

    training: CallShape
    inference: CallShape
    dtype: torch.dtype
    loss_scaling: Optional[float]
    pipeline: Sequence[str]
    training_options: Any
    inference_options: Any
    cache_dir: Optional[str]
    report_dir: Optional[str]
    ipu_model: bool

    def call_shape(self, training: bool) -> CallShape:
        return self.training if training else self.inference

    def options(self, training: bool) -> Any:
        return self.training_options if training else self.inference_options

    def ipus(self, training: bool) -> int:
        return self.call_shape(training).replicas * (len(self.pipeline) + 1)

    def check(self, model: torch.nn.Module, training: bool) -> None:
        modules = dict(model.named_modules())
        for name in self.pipeline:
            if not name or name not in modules:
                children = ", ".join(repr(known) for known in modules if known and known.count(".") <= name.count("."))
                raise ValueError(f"The pipeline names {name!r}, which is no submodule. Choose from {children}.")
        stages, call_shape, ipus = len(self.pipeline) + 1, self.call_shape(training), self.ipus(training)
        if training and stages > 1 and call_shape.accumulation < 2 * stages - 1:
            raise ValueError(
                f"A pipeline of {stages} stages needs accumulate_grad_batches={2 * stages - 1} or more to fill, but "
                f"the Trainer has {call_shape.accumulation}. Raise that, and lower batch_size to keep the update's "
                "size."
            )
        rounds_up = getattr(self.options(training), "auto_round_num_ipus", False)
        if ipus > _MAX_IPUS or (ipus & (ipus - 1) and not rounds_up):
            raise ValueError(
                f"devices={call_shape.replicas} with {stages} pipeline stage(s) needs {ipus} IPUs, but they come in "
                f"powers of two up to {_MAX_IPUS}. Change devices or pipeline."
            )


def agree(wanted: CallShape, options: Optional[Options], name: str) -> CallShape:
    """Each count may be set on the Trainer and strategy, or in the ``poptorch.Options``, or the same in both."""
    if options is None:
        return wanted
    found = CallShape.of_options(options)
    for argument, ours, theirs in zip(("device_iterations", "accumulate_grad_batches", "devices"), wanted, found):
        if 1 not in (ours, theirs) and ours != theirs:
            raise ValueError(f"{argument} is {ours}, but {name} sets it to {theirs}. Set it in one place.")
    return CallShape(*map(max, wanted, found))
