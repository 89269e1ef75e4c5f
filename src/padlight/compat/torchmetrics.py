"""The private interfaces of torchmetrics that padlight uses."""

from typing import Any, Container, Dict, Mapping

from torchmetrics import Metric
from torchmetrics.utilities.data import _squeeze_if_scalar


def load_metric_state(metric: Metric, state: Dict[str, Any]) -> None:
    """Load a ``metric_state``.

    ``load_state_dict`` would take persistent states only, and leave the metric to warn that it had no update.
    """
    vars(metric).update(state, _update_count=1)


def batch_value(metric: Metric, /, *args: object, **kwargs: object) -> object:
    """What ``metric.forward`` returns, without a change to its states."""
    fresh = {name: [] if isinstance(x, list) else x.clone().to(metric.device) for name, x in metric._defaults.items()}
    kept = {name: vars(metric)[name] for name in fresh}
    vars(metric).update(fresh)
    try:
        type(metric).update(metric, *args, **kwargs)
        return _squeeze_if_scalar(type(metric).compute(metric))
    finally:
        vars(metric).update(kept)


def state_names(attributes: Mapping[str, Container[str]]) -> Container[str]:
    """Return the names of a metric's states, from its ``vars``."""
    return attributes.get("_defaults", ())


def forget_step_value(metric: Metric) -> None:
    """Drop the value of the metric's latest ``forward``, which Lightning would log again."""
    metric._forward_cache = None


def sync_empty_lists(metric: Metric) -> None:
    """Make a process take part in gathering a list state even if its own list is empty."""
    if hasattr(metric, "_TORCH_GREATER_EQUAL_2_1"):
        vars(metric)["_TORCH_GREATER_EQUAL_2_1"] = True
