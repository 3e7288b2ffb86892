"""nn.LSTM, nn.GRU and nn.RNN as loops, so that a new length needs no new recording.

ATen would unroll them. Instead the front end reads `_layers` and the cells below, just as it reads
a user's code, and stages the loop over time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_anf._frontends.source.registry import Implementation, intrinsic
from torch_anf._frontends.source.values import MISSING

State = tuple[Tensor, ...]  # (h,), or an LSTM's (h, c).
# Takes the input's share of the gates, the state, and the weight, bias and projection for h.
Cell = Callable[[Tensor, State, Tensor, Tensor | None, Tensor | None], State]


def _lstm(gates: Tensor, state: State, weight: Tensor, _: Any, projection: Tensor | None) -> State:
    h, c = state
    entry, forget, candidate, exit = (gates + F.linear(h, weight)).chunk(4, 1)
    c = forget.sigmoid() * c + entry.sigmoid() * candidate.tanh()
    h = exit.sigmoid() * c.tanh()
    return h if projection is None else F.linear(h, projection), c


def _gru(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None, _: Any) -> State:
    reset, keep, new = gates.chunk(3, 1)
    hidden = F.linear(state[0], weight, bias).chunk(3, 1)
    new = (new + (reset + hidden[0]).sigmoid() * hidden[2]).tanh()
    return (new + (keep + hidden[1]).sigmoid() * (state[0] - new),)


def _rnn_tanh(gates: Tensor, state: State, weight: Tensor, *_: Any) -> State:
    return ((gates + F.linear(state[0], weight)).tanh(),)


def _rnn_relu(gates: Tensor, state: State, weight: Tensor, *_: Any) -> State:
    return ((gates + F.linear(state[0], weight)).relu(),)


def _direction(
    cell: Cell, xs: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, State]:
    input_bias, bias = (weights[2], weights[3]) if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    if has_biases and cell is not _gru:  # Only a GRU scales the hidden bias before it is added.
        input_bias, bias = weights[2] + weights[3], None
    outputs = []
    for gates in F.linear(xs, weights[0], input_bias):
        state = cell(gates, state, weights[1], bias, projection)
        outputs.append(state[0])
    return torch.stack(outputs), state


def _layers(
    cell: Cell,
    xs: Tensor,
    initial: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    directions = 2 if is_bidirectional else 1
    count = len(weights) // (layers * directions)
    xs = xs.transpose(0, 1) if is_batch_first else xs
    finals: list[State] = []
    for layer in list(range(layers)):  # A list is never staged, and each layer has its own sizes.
        if layer and dropout and is_training:
            xs = torch.dropout(xs, dropout, True)
        outputs = []
        for is_reversed in (False, True)[:directions]:
            i = len(finals)
            ys, state = _direction(
                cell,
                xs.flip(0) if is_reversed else xs,
                tuple([part[i] for part in initial]),
                weights[i * count : (i + 1) * count],
                has_biases,
            )
            outputs.append(ys.flip(0) if is_reversed else ys)
            finals.append(state)
        xs = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    stacked = [torch.stack(parts) for parts in zip(*finals)]
    return xs.transpose(0, 1) if is_batch_first else xs, *stacked


def _as_loops(cell: Cell) -> Implementation:
    def implementation(m: Any, *args: Any, **named: Any) -> Any:
        # A packed sequence has its batch sizes second, and its weights where a flag is here.
        if named or len(args) != 9 or isinstance(args[3], list | tuple):
            return MISSING
        xs, initial, weights = args[:3]
        # cuDNN and autocast have kernels of their own, which draw and round in their own ways.
        if not isinstance(xs, Tensor) or not xs.is_cpu or torch.is_autocast_enabled("cpu"):
            return MISSING
        initial = tuple(m.iterate(initial)) if cell is _lstm else (initial,)
        weights, options = tuple(m.iterate(weights)), m.fixed(args[3:])
        has_biases, layers, _, _, is_bidirectional, _ = options
        cells = layers * (2 if is_bidirectional else 1)
        has_projection = cell is _lstm and initial[0].size(-1) != initial[-1].size(-1)
        is_well_formed = (
            len(weights) == cells * (2 + 2 * bool(has_biases) + bool(has_projection))
            and len(initial) == 1 + (cell is _lstm)
            and all(x.dim() == 3 for x in (xs, *initial))
            and all(x.size(0) == cells for x in initial)
        )
        # ATen has the right words for what is wrong.
        return m.call(_layers, cell, xs, initial, weights, *options) if is_well_formed else MISSING

    return implementation


intrinsic(torch.lstm)(_as_loops(_lstm))
intrinsic(torch.gru)(_as_loops(_gru))
intrinsic(torch.rnn_tanh)(_as_loops(_rnn_tanh))
intrinsic(torch.rnn_relu)(_as_loops(_rnn_relu))
