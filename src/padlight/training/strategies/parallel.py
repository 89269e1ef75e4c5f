"""Training in several processes: a strategy base that launches them if needed, and its collectives."""

from operator import attrgetter
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, SingleDeviceStrategy, Strategy

from padlight.training.lightning_private import configure_launcher, handle_sigterm
from padlight.training.packages import as_for, is_instance
from padlight.training.run.termination import Termination


def _of_peer(name: str) -> Any:
    return property(attrgetter(f"peer.{name}"))


class OneOrMoreProcesses(ParallelStrategy):
    """Leaves processes and collectives to a stock strategy, as Lightning builds this one before it counts devices."""

    def __init__(self) -> None:
        self.peer: Any = SingleDeviceStrategy()
        self.num_nodes = 1
        super().__init__()

    root_device, launcher, is_global_zero = map(_of_peer, ("root_device", "launcher", "is_global_zero"))
    global_rank, local_rank, world_size = map(_of_peer, ("global_rank", "local_rank", "world_size"))
    barrier, broadcast, all_gather = map(_of_peer, ("barrier", "broadcast", "all_gather"))
    reduce, reduce_boolean_decision = map(_of_peer, ("reduce", "reduce_boolean_decision"))

    @property
    def is_distributed(self) -> bool:
        return is_instance(self.peer, DDPStrategy)

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        """Lightning calls this once it has filled in the devices."""
        devices = self.parallel_devices or [torch.device("cpu")]
        if len(devices) * self.num_nodes == 1:
            self.peer = as_for(self, SingleDeviceStrategy)(devices[0])
            return
        self.peer = as_for(self, DDPStrategy)(self.accelerator, devices, self.cluster_environment)
        self.peer.num_nodes = self.num_nodes
        self.peer.set_world_ranks()
        configure_launcher(self.peer)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.is_distributed:
            self.peer.setup_distributed()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self.is_distributed:
            termination = Termination(trainer)
            handle_sigterm(trainer, termination.note_signal, termination.is_agreed)

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def teardown(self) -> None:
        as_for(self, ParallelStrategy if self.is_distributed else Strategy).teardown(self)
