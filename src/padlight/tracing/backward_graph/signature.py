"""What the inputs and outputs of a backward graph stand for, and how a caller names them."""

from typing import Dict, Iterable, List, Mapping, NamedTuple, Union

import torch
from torch import Tensor

from padlight.batching.schema.trees import named_leaves

Choice = Union[int, str, Tensor]


class Connection(NamedTuple):
    """One input or output of a backward graph.

    Attributes:
        kind: ``"forward"`` for a tensor of the forward pass, or ``"gradient"`` for the gradient of one.
        role: What that tensor is to the function: ``"input"``, ``"parameter"``, ``"buffer"``, ``"constant"``,
            ``"intermediate"`` or ``"output"``.
        name: Its path, such as ``"inputs[0].pos"``, ``"lin.weight"`` or ``"output['energy']"``. For an intermediate
            or a constant, the name of its node in the forward graph.
    """

    kind: str
    role: str
    name: str


def named_tensors(tree: object, root: str) -> Dict[str, Tensor]:
    return {name: leaf for name, leaf in named_leaves(tree, root) if isinstance(leaf, Tensor)}


def can_have_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def required_names(choices: Iterable[Choice], inputs: Mapping[str, Tensor], model: torch.nn.Module) -> List[str]:
    parameters = dict(model.named_parameters())
    first_names = {id(parameter): name for name, parameter in parameters.items()}
    tied = {name: first_names[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    choices = [tied.get(c, c) if isinstance(c, str) else c for c in listed("grads_required", choices)]
    names = chosen_names("grads_required", choices, {**inputs, **parameters}, "inputs")
    for name in names:
        if name in inputs and not can_have_gradient(inputs[name]):
            raise unobtainable([name], f"it is {inputs[name].dtype}", "Pass it as floats")
        if name in parameters and not parameters[name].requires_grad:
            raise unobtainable([name], "it is frozen", "Call requires_grad_() on it")
    return names


def chosen_names(argument: str, choices: Iterable[Choice], tensors: Mapping[str, Tensor], root: str) -> List[str]:
    """The name in ``tensors`` of each choice: a name, a position or key under ``root``, or the tensor itself."""
    names: List[str] = []
    for choice in choices:
        if isinstance(choice, Tensor):
            found = [name for name, tensor in tensors.items() if tensor is choice]
        else:
            spellings = [choice, f"{root}[{choice!r}]", f"{root}.{choice}", root if choice == 0 else None]
            found = [name for name in spellings if isinstance(name, str) and name in tensors][:1]
        if len(found) != 1:
            shown = f"a tensor of shape {list(choice.shape)}" if isinstance(choice, Tensor) else repr(choice)
            raise ValueError(f"{argument} has {shown}, which is not exactly one of {list(tensors)}. Use such a name.")
        if found[0] in names:
            raise ValueError(f"{argument} has {found[0]} twice. List it once.")
        names += found
    return names


def unobtainable(names: Iterable[str], reason: str, remedy: str) -> ValueError:
    return ValueError(
        f"The gradient of {', '.join(names)} is required, but {reason}. {remedy}, or leave it out of grads_required."
    )


def listed(argument: str, choices: Iterable[Choice]) -> List[Choice]:
    if isinstance(choices, (str, Tensor)) or not isinstance(choices, Iterable):
        raise TypeError(f"{argument} is a single {type(choices).__name__}. Put it in a list.")
    items = list(choices)
    if any(isinstance(choice, bool) for choice in items):
        raise TypeError(f"{argument} is {items}. List names or positions, not one flag for each tensor.")
    return items
