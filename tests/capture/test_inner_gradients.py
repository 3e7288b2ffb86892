"""torch.autograd.grad and torch.func inside a graph."""

import pytest
import torch
from support import assert_parity, backend, data, fallbacks, leaf, lenient
from torch.autograd import grad
from torch.testing import assert_close


@pytest.fixture
def traced_autograd():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        yield


def penalty(x, w):
    (slope,) = grad(torch.tanh(x @ w).sum(), x, create_graph=True)
    return slope.view(-1).square()


def twice(x, w):
    (first,) = grad((x @ w).sin().sum(), x, create_graph=True)
    return grad(first, x, first.cos(), create_graph=True)


def without_a_graph(x, w):
    (slope,) = grad((x @ w).sin().sum(), x)
    return slope * w, slope


def of_an_intermediate(x, w):
    h = x.exp()
    return grad((h * w * x).sum(), [h, x], create_graph=True)


def of_a_new_leaf(x, w):
    z = x.detach().requires_grad_()
    (slope,) = grad((z * z * w).sum(), z)
    return slope.detach()


def unused(x, w):
    h = w * 2
    found = grad(x.sin().sum(), [x, h], allow_unused=True, create_graph=True)
    return found[0], torch.tensor(found[1] is None)


def materialized(x, w):
    return grad(x.sin().sum(), [x, w], materialize_grads=True)


def constant_slope(x, w):
    (slope,) = grad((x * 3).sum(), x, create_graph=True)
    return slope, slope.view(-1) * w.view(-1)


def through_a_hook(x, w):
    h = x * w
    h.register_hook(lambda g: g * 3)
    return grad(h.sin().sum(), x)


AUTOGRAD = [
    penalty,
    twice,
    without_a_graph,
    of_an_intermediate,
    of_a_new_leaf,
    unused,
    materialized,
    constant_slope,
    through_a_hook,
]


def square_leaves():
    return leaf(3, 3), leaf(3, 3)


@pytest.mark.parametrize("f", AUTOGRAD)
def test_autograd_grad_in_the_graph(f, traced_autograd):
    assert_parity(f, square_leaves)


@pytest.mark.parametrize("f", AUTOGRAD[:-1])
def test_autograd_grad_at_a_graph_break(f):
    assert_parity(f, square_leaves, build=lenient)


def test_backward_in_the_graph(traced_autograd):
    def step(x, w):
        (x @ w).sin().sum().backward()

    found = []
    for f in (step, backend(step)):
        torch.manual_seed(0)
        x, w = square_leaves()
        f(x, w), f(x, w)
        found.append((x.grad, w.grad))
    assert_close(*found)


def test_history_outside_the_graph_is_never_missed(traced_autograd):
    def f(x, w):
        return grad((x * w).sin().sum(), x, create_graph=True)[0]

    compiled, x = lenient(f), leaf(3)
    compiled(x, leaf(3))
    results = []
    fallbacks(lambda: results.append(compiled(x, x.exp())))
    x.register_hook(lambda g: g * 2)
    w = leaf(3)
    fallbacks(lambda: results.append(compiled(x, w)))
    assert_close(results, [f(y := x.detach().requires_grad_(), y.exp()), f(x, w)])


def energy(x, w):
    return (x * w).sin().sum()


def under_no_grad(x, w):
    with torch.no_grad():
        slope = torch.func.grad(lambda v: energy(v, w))(x)
    return slope * x


def with_a_frozen_factor(x, w):
    def f(v):
        with torch.no_grad():
            k = v * w
        return (k * v * v).sum()

    return torch.func.grad(f)(x)


def pulled_twice(x, w):
    out, pullback = torch.func.vjp(lambda v: (v * w).exp(), x)
    return out, pullback(w)[0] + pullback(out)[0]


TRANSFORMS = {
    "grad": lambda x, w: torch.func.grad(energy)(x, w),
    "same tensor twice": lambda x, w: torch.func.grad(energy)(x, x),
    "captured too": lambda x, w: torch.func.grad(lambda v: energy(v, x))(x),
    "value": lambda x, w: torch.func.grad_and_value(energy, (0, 1))(x, w),
    "unused": lambda x, w: torch.func.grad(lambda a, b: a.exp().sum(), 1)(x, w),
    "nested": lambda x, w: torch.func.grad(lambda v: torch.func.grad(energy)(v, v * w).sum())(x),
    "no_grad outside": under_no_grad,
    "no_grad inside": with_a_frozen_factor,
    "vjp": pulled_twice,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    makers = [lambda a=a, b=b: (a(3), b(3)) for a in (leaf, data) for b in (leaf, data)]
    assert_parity(TRANSFORMS[name], *makers, build=backend)
