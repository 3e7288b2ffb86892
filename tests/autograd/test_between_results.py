"""The gradient of one result with respect to another, where a list or a write goes round it."""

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


def test_a_backward_reads_a_view_of_its_own_result():
    """Backward's backward gives `b` a gradient, and its diagonal a view of the same one."""

    def f(x, y, n):
        b, total = x.tanh(), y
        for _ in range(n):
            total, x = total + b.sin(), y.flip(0).sin()
        diagonal = b.diagonal()
        y = (x + diagonal * y).sin()
        return (x + diagonal * y).sin() + b, total * y

    def third_gradient(f):
        torch.manual_seed(0)
        leaves = leaf(3, 3), leaf(3, 3)
        found = f(*leaves, 10)
        for _ in range(3):
            found = grad(torch.stack(found).sin().sum(), leaves, create_graph=True)
        return found

    assert_close(third_gradient(source(f)), third_gradient(f))


def write_to_base(base, outer, inner, n):
    base.mul_(2)


def write_to_outer(base, outer, inner, n):
    outer[0] += 1


def write_to_inner(base, outer, inner, n):
    inner.sin_()


def write_through_data(base, outer, inner, n):
    base.data.mul_(2)


def write_through_detach(base, outer, inner, n):
    base.detach().mul_(2)


def write_in_loop(base, outer, inner, n):
    for _ in range(n):
        base.mul_(2)


def write_in_branch(base, outer, inner, n):
    if (base.detach().abs() * n).sum() > 0:
        base.mul_(2)


@pytest.mark.parametrize(
    "ending", ["views", "reader", "early reader", "inner gradient", "later view"]
)
@pytest.mark.parametrize(
    "write",
    [
        write_to_base,
        write_to_outer,
        write_to_inner,
        pytest.param(write_through_data, marks=may_fall_back),
        write_through_detach,
        write_in_loop,
        write_in_branch,
    ],
)
def test_a_write_cuts_the_edge_between_two_views(write, ending):
    """Unless it leaves the version alone, or on this path is not made."""

    def f(x, n):
        base = x + 1
        outer = base[1:]
        inner = outer.t()
        early = inner * 2
        write(base, outer, inner, n)
        if ending == "early reader":
            return early, outer
        if ending == "inner gradient":
            return grad(inner.sin().sum() + outer.sum(), outer, create_graph=True)[0], outer
        if ending == "later view":
            inner = outer.t()
        return inner.sin() if ending == "reader" else inner, outer

    def observe(f, n):
        torch.manual_seed(0)
        first, outer = f(x := leaf(3, 3), n)
        loss = first.square().sum() + outer.sum()
        return grad(loss, [outer, x])

    compiled = torch_anf.compile(f)
    for n in 10, 0, 11:
        assert_close(observe(compiled, n), observe(f, n))
