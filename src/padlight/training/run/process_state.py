"""The part of a fit's state that each process has for itself, and that Lightning does not save."""

import copy
from copy import deepcopy
from typing import Any, Callable, Dict, Iterator, Tuple, Union

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from padlight import compat
from padlight.batching.schema.trees import map_leaves
from padlight.passes.rows import Capacities
from padlight.training.lightning_private import epoch_logs, load_epoch_logs
from padlight.utils.randomness import generator_states, set_generator_states


def generators(trainer: Trainer) -> Dict[str, Any]:
    device, runtime = trainer.strategy.root_device, getattr(trainer.strategy, "runtime_in_use", None)
    return {
        "generators": generator_states(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "ipu": {} if runtime is None else runtime.generators(),
        "capacities": {}
        if runtime is None
        else {key: deepcopy(vars(each)) for key, each in runtime.capacities.items()},
    }


def load_generators(trainer: Trainer, own: Dict[str, Any]) -> None:
    device, runtime = trainer.strategy.root_device, getattr(trainer.strategy, "runtime_in_use", None)
    set_generator_states(own["generators"])
    if own["cuda"] is not None and device.type == "cuda":
        torch.cuda.set_rng_state(own["cuda"], device)
    if runtime is not None:
        runtime.load_generators(own["ipu"])
        for key, saved in own.get("capacities", {}).items():
            vars(runtime.capacities.setdefault(key, Capacities())).update(deepcopy(saved))


def gradients(trainer: Trainer) -> Dict[str, Tensor]:
    """The accumulated gradients, scaled as they will be added to those of the other processes."""
    named = trainer.lightning_module.named_parameters()
    return {name: p.grad.cpu() / _averaged_over(trainer) for name, p in named if p.grad is not None}


def load_gradients(trainer: Trainer, saved: Dict[str, Tensor]) -> None:
    for name, parameter in trainer.lightning_module.named_parameters():
        if name in saved:
            parameter.grad = saved[name].to(parameter) * _averaged_over(trainer)


def tallies(trainer: Trainer) -> Dict[str, Any]:
    """What hand-written steps have logged and fed to the module's metrics in this epoch."""
    metrics = {name: metric.metric_state for name, metric in _metrics(trainer) if metric.update_count}
    return _moved({"logs": epoch_logs(trainer), "metrics": metrics}, "cpu")


def load_tallies(trainer: Trainer, saved: Dict[str, Any]) -> None:
    saved = _moved(saved, trainer.strategy.root_device)
    for name, metric in _metrics(trainer):
        if name in saved["metrics"]:
            compat.load_metric_state(metric, saved["metrics"][name])
    load_epoch_logs(trainer, saved["logs"])


def restorer(trainer: Trainer) -> Callable[[], None]:
    """A function that puts the weights, the optimizers' settings and the schedulers back as they are now."""
    module = trainer.lightning_module
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [copy.deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
    owners: Any = [module, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    states = [copy.deepcopy(owner.state_dict()) for owner in owners]

    def restore() -> None:
        for owner, state in zip(owners, states):
            owner.load_state_dict(state)
        for group, setting in zip(groups, settings):
            group.update(setting)

    return restore


def _averaged_over(trainer: Trainer) -> int:
    return trainer.world_size if isinstance(trainer.strategy.model, DistributedDataParallel) else 1


def _metrics(trainer: Trainer) -> Iterator[Tuple[str, Metric]]:
    return ((name, part) for name, part in trainer.lightning_module.named_modules() if isinstance(part, Metric))


def _moved(tree: Dict[str, Any], device: Union[torch.device, str]) -> Dict[str, Any]:
    return map_leaves(lambda leaf: leaf.detach().to(device, copy=True) if isinstance(leaf, Tensor) else leaf, tree)
