"""Checks of arguments that many classes take."""

import numbers


def positive_int(name: str, value: object, least: int = 1) -> int:
    """Return ``value`` as an int, or raise an error that names the argument unless it is at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)
