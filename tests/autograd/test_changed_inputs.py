"""A write, between forward and backward, to a tensor that a staged loop or branch has read."""

import pytest
import torch
from support import data, leaf, source
from torch.autograd import grad
from torch.testing import assert_close

from torch_anf._frontends.source import switches


def added(x, state, n):
    for _ in range(n):
        x = (x + state).sin()
    return x


def first_carry(x, state, n):
    h = state
    for _ in range(n):
        h = ((h + x) * (h - x)).sin()  # It is cheaper to save h than both factors.
    return h


def in_a_branch(x, state, n):
    return (state + 0.5) * x.sin() if x.sum() > -100 else x * state


def in_a_recursion(x, state, n):
    return x if n == 0 else in_a_recursion((x * (state + 1)).sin(), state, n - 1)


def with_draws(x, state, n):
    for _ in range(n):
        x = (x + state + torch.rand(3)).sin()
    return x


def chosen_by_a_branch(x, state, n):
    chosen = state if x.sum() > -100 else x.detach()
    return added(x, chosen, n) * (chosen + 1)


def in_a_list(x, state, n):
    items = [state]
    for i in range(n):
        items.append(torch.full_like(state, i))
    for item in items:
        x = (x * (item + 1)).sin() * (item + 2)
    return x


def in_a_closure(x, state, n):
    def scaled_by(held):
        return lambda a: a * (held + 1) * (held + 2)

    f = scaled_by(state) if x[0] > -100 else torch.sin
    for _ in range(n):
        x = f(x).sin()
    return x


def in_a_list_of_draws(x, state, n):
    items = [state]
    for _ in range(n):
        items.append(torch.rand_like(state))
    for item in items:
        x = x.erfc() * (item + 1) * (item + 2)
    return x


PROGRAMS = [added, first_carry, in_a_branch, in_a_recursion, with_draws, chosen_by_a_branch]
PROGRAMS += [in_a_list, in_a_closure, in_a_list_of_draws]


def gradients(f, order, needs_grad, size=3):
    torch.manual_seed(0)
    x, start = leaf(size), leaf(size)
    state, leaves = (start.clone(), [x, start]) if needs_grad else (start.detach(), [x])
    with switches.staging("every"):
        y = f(x, state, 3).sum()
    state.mul_(2)
    for _ in range(order - 1):
        y = torch.stack(grad(y, leaves, create_graph=True)).square().sum()
        state.add_(1)
    return grad(y, leaves, retain_graph=True), grad(y, leaves)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("f", PROGRAMS)
def test_backward_sees_what_forward_read(f, needs_grad):
    compiled = source(f)
    for order in (1, 2):
        assert_close(gradients(compiled, order, needs_grad), gradients(f, order, needs_grad))


@pytest.mark.parametrize("f", [added, first_carry, in_a_recursion, in_a_closure])
def test_a_large_tensor_that_is_read_whole(f):
    assert_close(gradients(source(f), 2, False, 40_000), gradients(f, 2, False, 40_000))


def by_rows(x, state, n):
    for i in range(n):
        x = x + (x[0] + state[i]).tanh()
    return x


def test_a_large_tensor_that_is_read_by_rows_is_not_copied():
    def slope(f, create_graph):
        torch.manual_seed(0)
        x, state = leaf(3), data(20_000, 3)
        with switches.staging("every"):
            y = f(x, state, 3).sum()
        state.mul_(2)
        return grad(y, x, create_graph=create_graph)

    assert_close(slope(source(by_rows), False), slope(by_rows, False))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        slope(source(by_rows), True)


@pytest.mark.parametrize("f", [added, first_carry, in_a_branch])
def test_a_write_that_changes_no_version(f):
    def slope(function):
        torch.manual_seed(0)
        x, state = leaf(3), data(3)
        with switches.staging("every"):
            y = function(x, state, 3).sum()
        state.numpy()[1] = 5
        return grad(y, x)

    assert_close(slope(source(f)), slope(f))


def test_what_eager_saves_raises():
    def f(x, state, n):
        for _ in range(n):
            for _ in range(n):
                x = x * state[None]
        return x

    for function in (f, source(f)):
        with switches.staging("every"):
            y = function(leaf(1, 3), state := data(3), 3).sum()
        state.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()
