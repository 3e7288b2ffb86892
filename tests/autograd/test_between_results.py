"""The gradient of one result with respect to another, where a loop's list goes round the second."""

import pytest
import torch
from support import leaf, may_fall_back, source
from torch.autograd import grad
from torch.testing import assert_close

import torch_anf


def inner_gradient(x, y, n):
    for _ in range(n):
        y = (y * x).tanh()
    return grad(y.square().sum(), x, create_graph=True)[0].sin(), y


def second_gradient(x, y, n):
    slope, y = inner_gradient(x, y, n)
    return grad((slope * y).sum(), x, create_graph=True)[0], y, slope


def decoder(x, y, n, noise=0):
    states = []
    for _ in range(n):
        y = (y * x + (noise and torch.rand(3))).tanh()
        states.append(y + 1)
    z = context = y.sin()
    for state in states:
        z = (z * state).sin()
    return z, context


def observe(f, *args):
    torch.manual_seed(0)
    leaves = leaf(3), leaf(3)
    last, *others = f(*leaves, 10, *args)
    between = grad(last.sum(), others, retain_graph=True)
    slopes = grad(last.sum() + others[0].sum(), leaves, create_graph=True)
    return between, slopes, grad(torch.stack(slopes).square().sum(), leaves)


@pytest.mark.parametrize("f", [inner_gradient, second_gradient, decoder])
def test_the_reader_gets_a_list_of_its_own(f):
    assert_close(observe(source(f)), observe(f))


@may_fall_back
def test_a_loop_that_draws_is_not_run_twice():
    assert_close(observe(torch_anf.compile(decoder), 1), observe(decoder, 1))


def test_a_backward_whose_results_feed_each_other():
    def f(x, y, n):
        for _ in range(n):
            x = (x + torch.rand(3)).sin()
        x = x + y
        for _ in range(n):
            x = x.sin()
        return (x := x * 2), x

    assert_close(observe(source(f)), observe(f))
