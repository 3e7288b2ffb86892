"""Whether a result needs a gradient, where inner branches and loops decide."""

import itertools

import pytest
import torch
from support import assert_parity, data, leaf, source
from torch.testing import assert_close

import torch_anf


def nested_branches(w, h, a, b):
    if a > 0:
        h = h * w if b > 0 else h + 1
    return h


def branch_in_a_loop(w, h, a, b):
    for i in range(a):
        if i == b:
            h = h * w
    return h.sin()


def handed_on(w, h, a, b):
    g = k = h
    for _ in range(a):
        h, g, k = g * 2, k * 2, k * w
    return h


def lost_again(w, h, a, b):
    h = h * w
    for i in range(a):
        h = h.detach() if i == b else h.sin()
    return h * 2


def nested_loops(w, h, a, b):
    for _ in range(a):
        for _ in range(b):
            h = h * w
    return h


def written(w, h, a, b):
    buffer = torch.zeros_like(h)
    for i in range(a):
        buffer[i] = w[i] if i == b else h[i]
    return buffer


def view_of_what_is_written(w, h, a, b):
    buffer = h.clone()
    if a > b:
        buffer += w
    return buffer[1:]


def stacked(w, h, a, b):
    states = [h]
    for _ in range(a):
        states.append(states[-1] * w)
    return torch.stack(states)


def recursive(w, h, a, b):
    return h + 1 if a <= b else recursive(w, h * w, a - 1, b)


def in_a_closure(w, h, a, b):
    def scaled_by(factor):
        return lambda x: x * factor

    f = scaled_by(w * 2) if a > b else torch.sin
    return f(h)


def inner_gradient(w, h, a, b):
    y = w * h
    for _ in range(a):
        y = y * w
    return torch.autograd.grad(y.sum(), w, create_graph=True)[0]


PROGRAMS = [nested_branches, branch_in_a_loop, handed_on, lost_again, nested_loops, written]
PROGRAMS += [view_of_what_is_written, stacked, recursive, in_a_closure, inner_gradient]


@pytest.mark.parametrize("f", PROGRAMS)
def test_it_follows_the_path_taken(f):
    def with_counts(w, h, counts):
        return f(w, h, int(counts[0]), int(counts[1]))

    compiled, w, h = source(with_counts), leaf(3), data(3)
    for counts in map(torch.tensor, itertools.product((3, 0, 1, 2), (0, 2))):
        got, want = compiled(w, h, counts), with_counts(w, h, counts)
        assert got.requires_grad == want.requires_grad, counts
        if want.requires_grad:
            assert_close(*(torch.autograd.grad(y.sum(), w) for y in (got, want)))


@pytest.mark.parametrize("flag", [True, False])
def test_a_new_leaf_in_a_loop_decides(flag):
    def f(w, h, n):
        for _ in range(int(n)):
            w, h = w.detach().requires_grad_(flag) * 2, h.sin()
        return w, h

    compiled, w, h = source(f), leaf(3), data(3)
    for n in map(torch.tensor, (3, 0, 1)):
        assert compiled(w, h, n)[0].requires_grad == f(w, h, n)[0].requires_grad


@pytest.mark.parametrize("f", [written, view_of_what_is_written, stacked])
def test_the_program_may_ask(f):
    def asks(w, h, counts):
        result = f(w, h, int(counts[0]), int(counts[1]))
        return result.requires_grad, result.is_leaf

    compiled, w, h = source(asks), leaf(3), data(3)
    for counts in map(torch.tensor, [(3, 2), (0, 2), (1, 2)]):
        assert compiled(w, h, counts) == asks(w, h, counts)


def test_asking_costs_nothing_where_every_path_agrees():
    def f(w, h, n):
        return (written(w, h, int(n), 1) * w).requires_grad, written(w, h * w, int(n), 1)

    assert "loop(" in torch_anf.explain(f, leaf(3), data(3), torch.tensor(3)).stages["imported"]


def test_an_argument_gains_a_history_only_if_it_is_written():
    def f(w, state, n):
        for i in range(int(n)):
            state[i] = w[i]

    compiled = source(f)
    for n in (2, 0):
        compiled(leaf(3), state := data(3), torch.tensor(n))
        assert state.requires_grad == (n > 0)


def test_the_other_results_keep_their_gradients():
    def f(w, h, n):
        y = w * 2
        for _ in range(int(n)):
            h, y = h * y, y * h
        return h, y.sin()

    makers = [lambda n=n: (leaf(3), data(3), torch.tensor(n)) for n in (2, 0)]
    assert_parity(f, *makers, build=source)


def test_a_buffer_brings_it_to_a_later_trip():
    def f(w, h, n):
        buffer, z = torch.zeros_like(h), h
        for _ in range(int(n)):
            z = buffer + 1
            buffer[0] = h[0]
            h = h * w
        return z

    w, h, n = leaf(3), data(3), torch.tensor(4)
    assert_close(*(torch.autograd.grad(g(w, h, n).sum(), w) for g in (source(f), f)))


def test_a_loop_that_always_gives_it_carries_no_flag():
    def stages(f):
        return torch_anf.explain(f, leaf(3), data(3), 20, 30).stages["optimized"]

    assert "needs_grad" in stages(handed_on)
    assert "needs_grad" not in stages(lambda w, h, a, b: nested_loops(w, h * w, a, b))
