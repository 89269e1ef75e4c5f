"""The steps of Adam, AdamW and SGD with a momentum that is a tensor, which torch's own would read on the host."""

from typing import List, Mapping

import torch
from torch import Tensor

from padlight.compat import Group, foreach


@torch.no_grad()
def step_with_momentum(optimizer: torch.optim.Optimizer, group: Group, rate: Tensor, momentum: Tensor) -> None:
    """Update one parameter group, whose state must exist. ``momentum`` is SGD's, or Adam's first beta, in float64."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    if not weights:
        return
    gradients, states = [weight.grad for weight in weights], [optimizer.state.get(weight, {}) for weight in weights]
    if group["maximize"]:
        gradients = foreach("neg")(gradients)
    decay = float(group["weight_decay"])
    if decay and group.get("decoupled_weight_decay"):
        foreach("mul_")(weights, 1 - rate * decay)
    elif decay:
        gradients = foreach("add")(gradients, weights, alpha=decay)
    state = {key: [each[key] for each in states] for key in states[0]}
    direction = (_adam if "betas" in group else _sgd)(group, state, gradients, momentum)
    foreach("sub_")(weights, foreach("mul")(direction, rate))


def _sgd(group: Group, state: Mapping[str, List[Tensor]], gradients: List[Tensor], momentum: Tensor) -> List[Tensor]:
    if not group["momentum"]:
        return gradients
    velocities, momentum = state["momentum_buffer"], momentum.float()
    foreach("mul_")(velocities, momentum)
    foreach("add_")(velocities, gradients, alpha=1 - group["dampening"])
    return foreach("add")(gradients, foreach("mul")(velocities, momentum)) if group["nesterov"] else velocities


def _adam(group: Group, state: Mapping[str, List[Tensor]], gradients: List[Tensor], beta: Tensor) -> List[Tensor]:
    means, squares, second = state["exp_avg"], state["exp_avg_sq"], float(group["betas"][1])
    foreach("add_")(state["step"], 1)
    foreach("add_")(means, foreach("mul")(foreach("sub")(gradients, means), (1 - beta).float()))
    foreach("mul_")(squares, second)
    foreach("addcmul_")(squares, gradients, gradients, 1 - second)
    if group["amsgrad"]:
        foreach("maximum_")(state["max_exp_avg_sq"], squares)
        squares = state["max_exp_avg_sq"]
    # Each weight has its own count of steps. Both corrections of the bias go into the denominator.
    steps = torch.stack(state["step"]).double()
    of_means, of_roots = 1 - beta**steps, (1 - second**steps).sqrt()
    denominators = foreach("sqrt")(squares)
    foreach("mul_")(denominators, (of_means / of_roots).float().unbind())
    foreach("add_")(denominators, (of_means * group["eps"]).float().unbind())
    return foreach("div")(means, denominators)
