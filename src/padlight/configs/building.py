"""Objects from a config, with jsonargparse."""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, Optional

import torch

import padlight.datasets  # noqa: F401  A stored config can name only what has been imported.
from padlight.configs.read_only import read_only
from padlight.configs.trust import require_trusted

try:
    from jsonargparse import ArgumentParser
    from jsonargparse.typing import register_type
except ImportError as error:
    raise ImportError("Reading a config needs jsonargparse. Install padlight with its 'cli' extra.") from error


def _tensor(values: object) -> torch.Tensor:
    if not isinstance(values, list):
        raise ValueError(f"Got {values!r} for a tensor. Write a list of numbers, such as [1, 3].")
    return torch.tensor(values, dtype=torch.get_default_dtype())


register_type(torch.Tensor, serializer=torch.Tensor.tolist, deserializer=_tensor, fail_already_registered=False)


class _Escaping(BaseException):
    """Carries a constructor's error past the parser, which takes any ``Exception`` for a mismatch of types."""


@contextmanager
def building(
    parser: ArgumentParser, remedy_if_stored: Callable[[type, Dict[str, Any]], Optional[str]]
) -> Iterator[None]:
    """While ``parser`` builds objects, let their errors through as raised, and build a checkpoint's own read-only."""
    is_over = False  # An optimizer is built later.

    def instantiate(kind: type, /, *args: object, **kwargs: object) -> object:
        remedy = None if is_over else remedy_if_stored(kind, kwargs)
        try:
            if remedy is None:
                return kind(*args, **kwargs)
            with read_only(kind.__name__, remedy):
                return kind(*args, **kwargs)
        except Exception as error:
            if is_over or error.__traceback__.tb_next is None:  # type: ignore[union-attr]
                raise  # The arguments do not fit, as when a dict of pools is tried as those of one.
            raise _Escaping(error) from None

    parser.add_instantiator(instantiate, object)
    try:
        yield
    except _Escaping as escaping:
        raise escaping.args[0] from escaping.args[0].__cause__
    finally:
        is_over = True


def stored_arguments(module_class: type, config: Dict[str, Any], given: Dict[str, Any]) -> Dict[str, Any]:
    """The arguments of a module, built from a checkpoint's ``config`` of it, except those that are ``given``."""
    remedy = "Pass that argument to load_from_checkpoint yourself."
    wanted = {name: value for name, value in config["init_args"].items() if name not in given}
    require_trusted("model", wanted, remedy)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(module_class, skip=set(given), fail_untyped=False, sub_configs=False)
    with building(parser, lambda kind, arguments: remedy):
        built = parser.instantiate_classes(parser.parse_object(wanted))
    return {name: built[name] for name in wanted}
