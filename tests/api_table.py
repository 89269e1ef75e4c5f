"""The public names and signatures. Running this file pins them in public_api.txt."""

import functools
import inspect
from pathlib import Path

import padlight
import padlight.datasets

PINNED = Path(__file__).with_name("public_api.txt")
# Other modules of the package use these. The manual does not name them, so users may not.
PRIVATE = ("Budget.from_sizes", "Budget.sizes", "Target.axis", "Target.predictions", "Target.score", "Target.to")


class _Text(str):
    __repr__ = str.__str__


def _signature(function):
    """Without annotations and module paths, which are printed differently by each version of Python and torch."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        is_named = each.default is not each.empty and hasattr(each.default, "__name__")
        default = _Text(each.default.__name__) if is_named else each.default
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def _members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("padlight.")]
    # Lightning fixes the signatures of its hooks, and the methods of a strategy are for Lightning only.
    foreign = {key for base in kind.__mro__ if base not in own for key in vars(base)}
    is_plugin = kind.__name__.endswith(("Strategy", "Accelerator"))
    yield f"class {name}"
    for signature in (_signature(base.__init__) for base in own if "__init__" in vars(base)):
        yield f"{name}.__init__{signature}"
        if "**kwargs" not in signature:  # Otherwise it takes the arguments of its base too.
            break
    keys = {key for base in own for key in vars(base) if not key.startswith("_")} - foreign
    for key in sorted(() if is_plugin else keys):
        value = getattr(kind, key)
        if isinstance(value, (property, functools.cached_property)):
            yield f"{name}.{key}"
        elif inspect.isroutine(value):
            yield f"{name}.{key}{_signature(value)}"
        else:
            yield f"{name}.{key} = {value!r}"


def public_api():
    names = {name: getattr(padlight, name) for name in sorted(padlight.__all__)}
    names.update({f"datasets.{name}": getattr(padlight.datasets, name) for name in padlight.datasets.__all__})
    lines = []
    for name, value in names.items():
        lines += _members(name, value) if inspect.isclass(value) else [f"{name}{_signature(value)}"]
    return [line for line in lines if line.split("(")[0] not in PRIVATE]


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
