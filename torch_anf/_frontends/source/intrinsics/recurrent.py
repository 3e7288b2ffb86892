"""nn.LSTM, nn.GRU and nn.RNN as loops, so that a new length needs no new recording.

ATen would unroll them. Instead the front end reads `_layers` and the cells below, just as it reads
a user's code, and stages the loop over time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_anf._frontends.source.intrinsics import packing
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
    cell: Cell,
    xs: Tensor,
    batch_sizes: Tensor | None,
    state: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    is_reversed: bool,
) -> tuple[Tensor, State]:
    input_bias, bias = (weights[2], weights[3]) if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    if has_biases and cell is not _gru:  # Only a GRU scales the hidden bias before it is added.
        input_bias, bias = weights[2] + weights[3], None
    outputs = []
    if batch_sizes is None:
        for gates in F.linear(xs.flip(0) if is_reversed else xs, weights[0], input_bias):
            state = cell(gates, state, weights[1], bias, projection)
            outputs.append(state[0])
        return torch.stack(outputs).flip(0) if is_reversed else torch.stack(outputs), state

    # Packed sequences all take every step, and keep their state at the steps that they lack.
    times, sequences = packing.places(batch_sizes, xs.size(0))
    if is_reversed:
        times, batch_sizes = batch_sizes.size(0) - 1 - times, batch_sizes.flip(0)
    rows = F.linear(xs, weights[0], input_bias)
    blank = rows.new_zeros(batch_sizes.size(0), state[0].size(0), rows.size(1))
    padded = blank.index_put((times, sequences), rows)
    is_running = torch.arange(state[0].size(0))[:, None] < batch_sizes[:, None, None]
    for t in range(padded.size(0)):
        moved = cell(padded[t], state, weights[1], bias, projection)
        state = tuple([torch.where(is_running[t], new, old) for new, old in zip(moved, state)])
        outputs.append(state[0])
    return torch.stack(outputs)[times, sequences], state


def _layers(
    cell: Cell,
    xs: Tensor,
    batch_sizes: Tensor | None,
    initial: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool = False,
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
                xs,
                batch_sizes,
                tuple([part[i] for part in initial]),
                weights[i * count : (i + 1) * count],
                has_biases,
                is_reversed,
            )
            outputs.append(ys)
            finals.append(state)
        xs = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    stacked = [torch.stack(parts) for parts in zip(*finals)]
    return xs.transpose(0, 1) if is_batch_first else xs, *stacked


def _as_loops(cell: Cell) -> Implementation:
    def implementation(m: Any, *args: Any, **named: Any) -> Any:
        if named or len(args) != 9:
            return MISSING
        # A packed sequence has its batch sizes second, and so its weights fourth.
        if not isinstance(args[3], list | tuple):
            args = args[0], None, *args[1:]
        xs, batch_sizes, initial, weights = args[:4]
        # cuDNN and autocast have kernels of their own, which draw and round in their own ways.
        if not isinstance(xs, Tensor) or not xs.is_cpu or torch.is_autocast_enabled("cpu"):
            return MISSING
        initial = tuple(m.iterate(initial)) if cell is _lstm else (initial,)
        weights, options = tuple(m.iterate(weights)), m.fixed(args[4:])
        has_biases, layers, _, _, is_bidirectional = options[:5]
        cells = layers * (2 if is_bidirectional else 1)
        has_projection = cell is _lstm and initial[0].size(-1) != initial[-1].size(-1)
        is_well_formed = (
            len(weights) == cells * (2 + 2 * bool(has_biases) + bool(has_projection))
            and len(initial) == 1 + (cell is _lstm)
            and xs.dim() == (3 if batch_sizes is None else 2)
            and all(x.dim() == 3 and x.size(0) == cells for x in initial)
            and (batch_sizes is None or packing.is_packed(m, xs, batch_sizes, initial))
        )
        if not is_well_formed:
            return MISSING  # ATen has the right words for what is wrong.
        return m.call(_layers, cell, xs, batch_sizes, initial, weights, *options)

    return implementation


intrinsic(torch.lstm)(_as_loops(_lstm))
intrinsic(torch.gru)(_as_loops(_gru))
intrinsic(torch.rnn_tanh)(_as_loops(_rnn_tanh))
intrinsic(torch.rnn_relu)(_as_loops(_rnn_relu))
