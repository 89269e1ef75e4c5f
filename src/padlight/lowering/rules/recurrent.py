"""Recurrent layers. Over a padded number of steps they are unrolled, and the state rests during the padding."""

from typing import Any, List, Sequence, Tuple, Union

import torch
from torch import Tensor

from padlight.lowering.counts import Number, tensor_of
from padlight.lowering.masks import agreed, filled, fitted, positions, sealed
from padlight.lowering.rules.registry import no_rule, rule
from padlight.lowering.rules.views import permuted
from padlight.lowering.state import lowering
from padlight.lowering.tensor import Padded, Stock


@rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(
    func: Stock, input: Padded, hx: Union[Padded, List[Padded]], params: Sequence[Padded], *settings: Any
) -> Tuple[Padded, ...]:
    if len(settings) != 6:
        no_rule("A recurrent layer on packed sequences")
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    x = permuted(input, (1, 0, 2)) if batch_first else input
    states = list(hx) if isinstance(hx, (list, tuple)) else [hx]
    steps, rows, weights = x.dims[0], agreed(x.dims[1], states[0].dims[1]), [each.slots for each in params]
    slots = filled(fitted(x, (steps, rows, agreed(x.dims[2], params[0].dims[1]))))
    first = [filled(fitted(state, (state.dims[0], rows, state.dims[2]))) for state in states]
    lowering().draws += bool(dropout and train)
    if not isinstance(steps, Number):
        out, *last = func(slots, first if len(first) > 1 else first[0], weights, *settings[:-1], False)
    else:
        directions, each = 1 + bidirectional, len(weights) // len(first[0])
        if each != 2 + 2 * has_biases:
            no_rule("An LSTM with projections")
        cell, is_real = getattr(torch, f"{func.__name__}_cell"), positions(steps) < tensor_of(steps)
        out, ends = slots, []
        for layer in range(layers):
            out, runs = torch.dropout(out, dropout, train) if layer and dropout else out, []
            for n in range(layer * directions, (layer + 1) * directions):
                own, state = weights[n * each : (n + 1) * each], [part[n] for part in first]
                run, end = _unrolled(cell, out, state, own, is_real, backwards=bool(n % directions))
                runs.append(run)
                ends.append(end)
            out = torch.cat(runs, -1)
        last = [torch.stack(parts) for parts in zip(*ends)]
    result = sealed(out, (steps, rows, out.size(2)))
    finals = (sealed(part, (part.size(0), rows, part.size(2))) for part in last)
    return (permuted(result, (1, 0, 2)) if batch_first else result, *finals)


def _unrolled(
    cell: Stock, x: Tensor, state: List[Tensor], weights: Sequence[Tensor], is_real: Tensor, backwards: bool
) -> Tuple[Tensor, List[Tensor]]:
    outputs = []
    for step in range(len(x))[:: -1 if backwards else 1]:
        new = cell(x[step], state if len(state) > 1 else state[0], *weights)
        state = [torch.where(is_real[step], *pair) for pair in zip(new if len(state) > 1 else [new], state)]
        outputs.append(state[0])
    return torch.stack(outputs[:: -1 if backwards else 1]), state
