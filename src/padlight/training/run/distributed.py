"""Counting each sample once when processes share the data out."""

import functools
import itertools
from operator import attrgetter
from typing import Any, Iterable, List

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from padlight import compat
from padlight.batching.loading.micro_batches import planned
from padlight.batching.loading.padded_loader import PaddedLoader
from padlight.batching.loading.planned_loader import Ranks
from padlight.batching.schema.digest import same_contents
from padlight.training.lightning_private import counted_and_due, running_loaders


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def gather_on_host(own: Any, processes: int) -> List[Any]:
    """The small value of each process. All of them must call this, and none waits for its GPU."""
    everyone = [own] * processes
    if processes > 1:
        torch.distributed.all_gather_object(everyone, own, _host_group(torch.distributed.group.WORLD))
    return everyone


@functools.lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    """NCCL sends Python's objects through the GPUs, and so waits for all that those have yet to do."""
    needs_another = torch.distributed.get_backend(world) == "nccl" and torch.distributed.is_gloo_available()
    return torch.distributed.new_group(backend="gloo") if needs_another else world


def allow_for_empty_processes(metric: Any) -> None:
    """torchmetrics' own gathering needs one dtype and rank, which a process that had no entries cannot know."""
    for part in metric.modules() if Ranks.of_process_group().size > 1 else ():
        if isinstance(part, Metric) and part.dist_sync_fn is None:
            part.dist_sync_fn = _gather_state
            compat.sync_empty_lists(part)


def _gather_state(state: Tensor, group: Any = None) -> List[Tensor]:
    states: List[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(states, state.cpu(), group)
    return [each.to(state.device) for each in states if each.numel()] or [state]


def _as_list(loaders: Any) -> List[Any]:
    """What the Trainer holds as one stage's loaders."""
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, (list, tuple)) and any(map(planned, loaders)) else [loaders]


def require_one_plan(trainer: Trainer, loaders: Any) -> None:
    """Processes share no sample and miss none only if all cut their parts from the same plan."""
    ranks = ranks_of(trainer)
    several = running_loaders(trainer) if trainer.training else []
    for loader in map(planned, several if len(several) > 1 else _as_list(loaders)):
        if loader is None:
            continue
        if len(several) > 1 and ranks.size > 1 and loader.num_steps() % ranks.size:
            raise NotImplementedError(
                f"One of several training loaders has {loader.num_steps()} steps, which {ranks.size} processes cannot "
                "share evenly, so a step would lack one of its batches. Choose a batch_size that gives a multiple."
            )
        if loader.sharing() != ranks:
            raise ValueError(
                f"A padded loader shares its steps among {loader.sharing().size} processes, but the Trainer has "
                f"{ranks.size}. Use a padded datamodule, or create_dataloader(..., distributed={ranks.size > 1})."
            )
        if ranks.size > 1:
            own = {"data": loader.digest(), "budget": loader.budget, "seed": loader.plan_seed(), "length": len(loader)}
            own["sampler's draws"] = loader.opening
            contents = loader.contents()
            others = ranks.gather((own, contents))
            differing = {name for other, _ in others for name in own if other[name] != own[name]}
            if not all(same_contents(contents, other) for _, other in others):
                differing.add("data")
            if differing:
                raise ValueError(
                    f"The processes' loaders differ in their {' and '.join(sorted(differing))}. Give every process the "
                    "same whole data, split and seed: a padded loader shares the samples out by itself."
                )


def require_sound_pass(trainer: Trainer, number: int) -> None:
    """At the first batch of loader ``number``, whose data may have changed since the last pass."""
    for place, served in enumerate(running_loaders(trainer)):
        loader = planned(served)
        if not isinstance(loader, PaddedLoader) or not (trainer.training or place == number):
            continue
        loader.set_scored(not trainer.predicting)
        require_one_plan(trainer, served)
        if loader.has_new_length and not trainer.sanity_checking:
            counted, due = counted_and_due(trainer, place)
            if counted != due:
                raise ValueError(
                    f"{loader.source.table.name} has changed, and now makes {due} batches where the Trainer has "
                    f"counted {counted}, so epochs would end in the wrong place. Pass "
                    "Trainer(reload_dataloaders_every_n_epochs=1), and change the data before it reloads: in "
                    "on_train_epoch_end, not at an epoch's start."
                )


def gather_predictions(trainer: Trainer) -> None:
    """Give each process the predictions of all, in the order that one process would have made them in."""
    ranks, loaders = ranks_of(trainer), _as_list(trainer.predict_dataloaders)
    if ranks.size > 1 and trainer.predict_loop.return_predictions:
        lists: Any = trainer.predict_loop.predictions
        for loader, own in zip(map(planned, loaders), lists if len(loaders) > 1 else [lists]):
            if loader is not None:
                own[:] = list(itertools.chain(*zip(*ranks.gather(own))))[: loader.num_steps()]


@torch.no_grad()
def take_from_first_process(tensors: Iterable[Tensor]) -> None:
    """One call for each dtype, since a call costs more than a small tensor."""
    for _, group in itertools.groupby(sorted(tensors, key=lambda t: str(t.dtype)), attrgetter("dtype")):
        parts = list(group)
        flat = torch.cat([part.flatten() for part in parts])
        torch.distributed.broadcast(flat, 0)
        values = flat.split([part.numel() for part in parts])
        compat.copy_all(parts, [each.view(part.shape) for part, each in zip(parts, values)])
