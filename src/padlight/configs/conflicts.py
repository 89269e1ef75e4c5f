"""Settings under which a checkpoint's weights would run in another model than the one that they were trained in."""

from typing import Any, Dict, Iterator, Optional

# These say how weights are trained or scored, not what they compute.
_FREE = ("optimizer", "lr_scheduler", "lr", "learning_rate", "weight_decay", "input_grads")
_FREE_IN_TARGETS = ("loss", "metrics", "weight", "mask", "activation")


def require_same_model(stored: Dict[str, Any], given: Dict[str, Any]) -> None:
    """Refuse two configs of a model, with or without ``class_path``, that differ in a setting that both have."""
    conflicts = list(_conflicts("model", stored, given))
    if conflicts:
        raise ValueError(
            f"The checkpoint's weights belong to another model: {'; '.join(conflicts)}. Use the checkpoint's settings, "
            "or to evaluate it, give the checkpoint alone, without a config."
        )


def _conflicts(name: str, stored: object, given: object) -> Iterator[str]:
    if _class_of(stored) != _class_of(given):
        yield f"{name} is {_class_of(given) or given!r} here and {_class_of(stored) or stored!r} there"
    elif isinstance(stored, dict) and isinstance(given, dict):
        has_arguments = name == "model" or _class_of(stored) is not None
        free = _FREE if name == "model" else _FREE_IN_TARGETS if _class_of(stored) == "Target" else ()
        extras = [each.get("dict_kwargs") or {} if has_arguments else {} for each in (stored, given)]
        for key in sorted(
            (extras[0].keys() - _arguments(given).keys()) | (extras[1].keys() - _arguments(stored).keys())
        ):
            yield f"{name}.{key} is set {'there' if key in extras[0] else 'here'} only"
        if has_arguments:  # Another version of the class may have more or fewer.
            stored, given = _arguments(stored), _arguments(given)
        elif list(stored) != list(given) and name != "model.targets":
            yield f"{name} has {list(given)} here and {list(stored)} there"
        for key in stored:
            if key in given and key not in free:
                yield from _conflicts(f"{name}.{key}", stored[key], given[key])
    elif isinstance(stored, (list, tuple)) and isinstance(given, (list, tuple)) and len(stored) == len(given):
        for number, pair in enumerate(zip(stored, given)):
            yield from _conflicts(f"{name}[{number}]", *pair)
    elif stored != given:
        yield f"{name} is {given!r} here and {stored!r} there"


def _class_of(config: object) -> Optional[str]:
    """Return the name of the class that ``config`` builds, without its module, which may have moved."""
    return config["class_path"].rpartition(".")[2] if isinstance(config, dict) and "class_path" in config else None


def _arguments(config: Dict[str, Any]) -> Dict[str, Any]:
    return {**config.get("init_args", {}), **config.get("dict_kwargs", {})} if "class_path" in config else config
