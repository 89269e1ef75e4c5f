"""The private interfaces of torchmetrics that padlight uses."""

from typing import Any, Container, Dict, Mapping

from torchmetrics import Metric


def load_metric_state(metric: Metric, state: Dict[str, Any]) -> None:
    """Load a ``metric_state``.

    ``load_state_dict`` would take persistent states only, and leave the metric to warn that it had no update.
    """
    vars(metric).update(state, _update_count=1)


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
