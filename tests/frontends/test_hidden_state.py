"""State that is easy to overlook: settings, caches, saved tensors, and when objects are closed."""

import functools
import gc

import numpy as np
import pytest
import torch
from support import assert_parity, backend, fallbacks, leaf, may_fall_back, source
from torch.testing import assert_close

import torch_anf


def test_autocasts_cache_setting():
    def f():
        with torch.autocast("cpu", cache_enabled=False):
            inside = torch.is_autocast_cache_enabled()
        return inside, torch.is_autocast_cache_enabled()

    compiled = source(f)
    assert compiled() == (False, True)
    with torch.autocast("cpu", enabled=False, cache_enabled=False):
        assert compiled() == (False, False)
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("show", [lambda a: str(a), lambda a: f"{a}", lambda a: repr([a])])
def test_print_options(show):
    def f():
        return show(np.array([1 / 3]))

    compiled = source(f)
    for precision in (8, 2):
        with np.printoptions(precision=precision):
            assert compiled() == f()


def test_a_backward_that_asks_no_grad_for_the_mode():
    class Asks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin())

        @staticmethod
        def backward(ctx, g):
            with (mode := torch.no_grad()):
                pass
            return g * (2 if mode.prev else 3)

    y = source(lambda x: Asks.apply(x).sum())(x := leaf())
    for create_graph, want in (False, 3), (True, 2):
        assert torch.autograd.grad(y, x, None, True, create_graph)[0] == want


def test_a_cached_function_runs_only_on_a_path_that_calls_it():
    log = []

    @functools.cache
    def scale(n):
        log.append(n)
        return n * 2.0

    def f(x, n):
        for _ in range(int(n)):
            x = x * scale(1)
        return x * scale(2) if x.sum() > 0 else x

    compiled, x = source(f), torch.ones(2)
    for sign, trips, want in (-1, 0, []), (-1, 3, [1]), (1, 3, [1, 2]):
        got = compiled(sign * x, torch.tensor(trips))
        assert log == want
        assert_close(got, f(sign * x, trips))


def test_a_write_through_data_to_a_saved_tensor():
    def f(x):
        y = (x * 3).sin().sigmoid()
        y.data.mul_(0.5)
        return (y * y).sum()

    def compare():
        x = leaf(3)
        assert_close(*(torch.autograd.grad(g(x), x) for g in (torch_anf.compile(f), f)))

    assert ["`.data`" in message for message in fallbacks(compare)] == [True]


@pytest.mark.parametrize(
    ("column", "is_refused"), [(lambda i: 0, False), (lambda i: 1, True), (lambda i: i % 3, True)]
)
def test_a_write_through_data_beside_a_saved_view(column, is_refused):
    def f(x):
        for i in range(12):
            table = x * 2
            y = table[:, 1:].sin()
            table.data[:, column(i)] = 0.5
            x = x + y.sum(1, keepdim=True) / 8
        return x.sum()

    def compare():
        x = leaf(4, 3)
        assert_close(*(torch.autograd.grad(g(x), x) for g in (torch_anf.compile(f), f)))

    assert bool(fallbacks(compare)) == is_refused


def test_a_write_through_data_that_backward_never_sees():
    def f(x):
        y = x + 1
        y.data.round_()
        return y * y

    assert_parity(f, lambda: leaf(3), build=source)


@pytest.mark.parametrize("build", [source, backend])
def test_a_write_through_data_keeps_the_version(build):
    def masked(x, w, mask):
        w.data.mul_(mask)
        return (x * w).sin()

    def twice(f):
        torch.manual_seed(0)
        x, w, mask = leaf(3), leaf(3), torch.tensor([1.0, 0.0, 1.0])
        return torch.autograd.grad(f(f(x, w, mask), w, mask).sum(), (x, w)), w._version

    assert_close(twice(build(masked)), twice(masked))


def counted(log):
    try:
        yield from (1, 2)
    finally:
        log.append("closed")


def closed_on_return(x, log):
    items = counted(log)
    return (x * next(items)).sin().cos().exp()


def closed_by_rebinding(x, log):
    items = counted(log)
    y = (x * next(items)).sin().cos().exp()
    items = 3
    log.append("after")
    return y.sin().cos().exp() * items


@may_fall_back
@pytest.mark.parametrize("f", [closed_on_return, closed_by_rebinding])
def test_a_held_generator_closes_when_eagers_does(f):
    compiled, logs = torch_anf.compile(f), ([], [], [])
    gc.disable()
    try:
        for function, log in zip((f, compiled, compiled), logs):
            function(leaf(3), log)
            log.append("returned")
    finally:
        gc.enable()
    assert logs[0] == logs[1] == logs[2]
