"""Reading and writing part of a tensor costs the part, and means what it does in eager."""

import logging

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, bytecode, compilations, data, leaf, source
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close


def stepped(xs, w):
    h = xs[:, 0]
    for t in range(xs.size(1)):
        h = torch.tanh(h @ w + xs[:, t : t + 1].squeeze(1))
    return h


def sliding(x, count, width):
    total = 0
    for t in range(count):
        total = total + x[2 * t + 1 : 2 * t + 1 + width].sin().mean(0) * x[t]
    return total


def test_a_slice_by_the_counter_stays_in_a_fused_loop():
    assert_parity(
        stepped, *(lambda n=n: (leaf(2, n, 3), leaf(3, 3)) for n in (12, 9, 20)), build=source
    )
    code = bytecode(stepped, leaf(2, 300, 3), leaf(3, 3))
    bodies = "".join(body for body in code.split("\ncode ") if "yield" in body)
    assert " = aten " not in bodies and bodies.count("tanh") == 1


def test_a_window_that_reaches_the_edge_is_cut_short(caplog):
    caplog.set_level(logging.INFO, logger="torch_anf")
    counts = (10, 12, 14, 15, 10, 15)
    assert_parity(sliding, *(lambda n=n: (leaf(30, 2), n, 3) for n in counts), build=source)
    assert len(compilations(caplog)) == 2


def bank(x, table, rows):
    table[rows] = x.tanh().detach()
    return (x * table[:2]).square()


def dynamic_programme(x, start, steps):
    t = start.clone()
    for i in range(1, steps):
        t[i, 1:] = (t[i - 1, 1:] + t[i - 1, :-1] + x).sin()
    return t[steps - 1].sin()


def filled(x, buffer, steps):
    for t in range(steps):
        buffer[t * 2 : t * 2 + 2] = x.detach() * t
    return x * buffer[3]


def preallocated(x, w, steps):
    out = x.new_zeros(steps, *x.shape)
    for t in range(steps):
        x = torch.tanh(x @ w)
        out[t] = x
    return out.square()


def reads_its_own_rows(x, steps):
    out = x.new_zeros(steps, 3)
    out[0] = x
    for t in range(1, steps):
        out[t] = (out[t - 1].clone() * x).sin()
        out[t, 1:].mul_(0.5)
    return out


def looked_up(table, tokens, w):
    h = w.new_zeros(tokens.size(1), w.size(0))
    for row in tokens:
        h = torch.tanh(h @ w + F.embedding(row, table, padding_idx=0) + table[row])
    return h


# Each takes the length of its large tensor.
PROGRAMS = {
    bank: lambda n: (leaf(2, 4), data(n, 4), torch.tensor([1, 5])),
    dynamic_programme: lambda n: (leaf(3), data(n, 4), 12),
    filled: lambda n: (leaf(2, 4), data(n, 4), 12),
    preallocated: lambda n: (leaf(2, 4), leaf(4, 4), n),
    reads_its_own_rows: lambda n: (leaf(3), n),
    looked_up: lambda n: (leaf(n, 4), torch.randint(8, (12, 3)), leaf(4, 4)),
}


@pytest.mark.parametrize("f", PROGRAMS)
def test_matches_eager(f):
    assert_parity(f, *(lambda n=n: PROGRAMS[f](n) for n in (30, 30, 41)), build=source)


@pytest.mark.parametrize("f", [bank, dynamic_programme, filled, looked_up])
def test_the_whole_is_not_copied_for_each_write(f):
    compiled, args = source(f), PROGRAMS[f](1_500_000)

    def step():
        torch.autograd.grad(compiled(*args).sum(), args[0])

    step()
    with profile(profile_memory=True) as seen:
        step()
    whole = 1_500_000 * 4 * 8
    copies = sum(event.self_cpu_memory_usage >= whole for event in seen.events())
    assert copies <= {bank: 0, filled: 0}.get(f, 3)  # A loop writes 11 times or more.


@pytest.mark.parametrize("row", [3, 99])
def test_a_call_that_raises_writes_what_eager_writes(row):
    def f(table, rows, row):
        table[rows] = 1.0
        table[0, 1:] += 2.0
        if table[row].sum() != 0:
            raise ValueError("not blank")
        return table[0] * 2

    tables = [table := data(50, 4), table.clone()]
    for function, table in zip((f, source(f)), tables):
        with pytest.raises(ValueError if row == 3 else IndexError):
            function(table, torch.tensor([7, 9]), torch.tensor(row))
    assert_close(*tables, rtol=0, atol=0)


def test_an_assumption_that_fails_after_a_write_writes_once():
    def f(table, x):
        table[2] += 1.0
        return {"y": table[2] * x} if x > 0 else None

    compiled, table = source(f), torch.zeros(40, 2)
    for sign in (1.0, -1.0, 1.0, -1.0):
        compiled(table, torch.tensor(sign))
    assert table[2].tolist() == [4, 4] and table.sum() == 8


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, dropout=0.5),
    "projected lstm": lambda: nn.LSTM(3, 4, proj_size=2, bias=False, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, num_layers=2, batch_first=True, dropout=0.5),
    "rnn": lambda: nn.RNN(3, 4, bidirectional=True),
    "relu rnn": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_stays_a_loop(name, caplog):
    caplog.set_level(logging.INFO, logger="torch_anf")
    layer = LAYERS[name]().double()
    shapes = [(n, 2, 3) for n in (10, 11, 14, 3, 30)]
    if layer.batch_first:
        shapes = [(batch, n, width) for n, batch, width in shapes]
    assert_parity(lambda xs: layer(xs), *(lambda s=s: leaf(*s) for s in shapes), build=source)
    assert len(compilations(caplog)) == 2
