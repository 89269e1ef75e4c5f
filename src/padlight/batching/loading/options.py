"""The options of torch's ``DataLoader`` that padded loaders take."""

from typing import Any, Dict, Mapping

LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
)


def check_loader_options(options: Mapping[str, Any]) -> Dict[str, Any]:
    """Return the options to pass on to torch. Raise ``TypeError`` for one that would change the batches."""
    for name, value in options.items():
        if name not in LOADER_OPTIONS and not (name in ("drop_last", "sampler") and not value):
            raise TypeError(
                f"{name}={value!r} is not an option of a padded loader, which plans its own batches. "
                f"The loader options are {', '.join(LOADER_OPTIONS)}."
            )
    return {name: value for name, value in options.items() if name in LOADER_OPTIONS}
