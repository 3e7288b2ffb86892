"""autograd.grad whose path runs through work that was done before the call."""

import functools
import gc
import weakref

import pytest
import torch
from support import assert_parity, compilations, data, fallbacks, leaf, source
from torch.autograd import grad
from torch.testing import assert_close

import torch_anf


def slope(y, x, **options):
    return grad(y, x, torch.ones_like(y), **{"create_graph": True, **options})[0]


def related(rows=3):
    x, w = leaf(rows, 2), leaf(2, 2)
    return x, (x @ w).tanh(), w


def unrelated():
    return leaf(3, 2), leaf(3, 2), leaf(2, 2)


def first_order(x, u, w):
    return slope(u, x)


def both_paths(x, u, w):
    return slope((u * x).sin() @ w, x) * u


def third_order(x, u, w):
    u_x = slope(u[:, :1], x)[:, :1]
    u_xx = slope(u_x.sin(), x)
    return u_x, slope(u_xx * x, x) + u_xx


def without_a_graph(x, u, w):
    return slope(u * x, x, create_graph=False, retain_graph=True) * w.sum()


def for_a_weight_behind_a_gradient(x, u, w):
    return grad(slope(u, x).square().sum(), w, create_graph=True)


def for_the_middle_too(x, u, w):
    h = u.exp()
    return grad((h * x * u).sum(), [x, u, h], create_graph=True)


def weighted(x, u, w):
    return grad(u, x, x.cos() @ w, create_graph=True)


def under_no_grad(x, u, w):
    with torch.no_grad():
        found = slope(u, x)
    return found


def views_and_writes(x, u, w):
    h = u * 2
    row = h[0]
    found = slope(u, x)
    h.add_(found)
    return row * 3, h, row


def looks_at_requires_grad(x, u, w):
    found = slope(u, x)
    return found * 2 if found.requires_grad else found


def in_a_loop(x, u, w):
    g = x.detach()
    for _ in range(12):
        g = 0.3 * grad(u * x, x, g, retain_graph=True)[0] + u
    return g


def in_a_loop_with_history(x, u, w):
    g = x
    for _ in range(9):
        g = 0.3 * grad(u, x, g, create_graph=True)[0] + u
    return g


def after_a_loop(x, u, w):
    for _ in range(12):
        u = (u @ w).sin()
    return slope(u, x)


@pytest.mark.parametrize(
    "f",
    [
        first_order,
        both_paths,
        third_order,
        without_a_graph,
        for_a_weight_behind_a_gradient,
        for_the_middle_too,
        weighted,
        under_no_grad,
        views_and_writes,
        looks_at_requires_grad,
        in_a_loop,
        in_a_loop_with_history,
        after_a_loop,
    ],
)
def test_gradient_goes_on_through_the_callers_graph(f):
    assert_parity(f, related, related, lambda: related(5), build=source)


@pytest.mark.parametrize("makers", [(related, unrelated), (unrelated, related)])
def test_each_call_is_checked_for_a_path_outside(makers, caplog):
    def f(x, u, w):
        return slope((u * x).sin(), x)

    with caplog.at_level("INFO", "torch_anf"):
        assert_parity(f, *makers, *makers, build=source)
    assert len(compilations(caplog)) == 2


def test_none_follows_the_callers_graph():
    def f(x, u, w):
        found = grad((u * u).sum(), [x, w], create_graph=True, allow_unused=True)
        return [torch.tensor(g is None) for g in found], [g for g in found if g is not None]

    def from_x_alone():
        x = leaf(3, 2)
        return x, x.sin(), leaf(2, 2)

    def from_neither():
        return leaf(3, 2), leaf(3, 2).sin(), leaf(2, 2)

    assert_parity(f, related, from_x_alone, from_neither, related, build=source)


def test_a_sibling_of_the_target_is_no_path():
    def make():
        a, b = leaf(2, 3).unbind()
        return a, b.sin()

    def f(a, u):
        return torch.tensor(grad(u.sum(), a, allow_unused=True, retain_graph=True)[0] is None)

    assert_parity(f, make, build=source)


def test_hooks_in_the_callers_graph_run_once():
    seen = []
    x = leaf(3)
    x.register_hook(lambda g: seen.append("x") or g * 2)
    h = x.sin()
    h.register_hook(lambda g: seen.append("h") or g * 3)
    found = source(lambda x, u: slope(u * x, x))(x, h.exp())
    assert seen == ["h", "x"]
    assert_close(found, slope(h.exp() * x, x))


@pytest.mark.parametrize("trips", [2, 12])
def test_a_gradient_that_is_repeated_or_unused_still_runs_the_hooks(trips):
    def f(x, u, dout):
        for _ in range(trips):
            grad(u, x, dout, retain_graph=True)

    seen = []
    x = leaf(3)
    h = x.sin()
    h.register_hook(seen.append)
    source(f)(x, h.exp(), data(3))
    assert len(seen) == trips


def test_a_constant_gradient_has_no_history():
    def linear():
        x = leaf(3, 2)
        return x, 3 * x, None

    assert_parity(first_order, linear, build=source)
    (message,) = fallbacks(
        lambda: assert_parity(looks_at_requires_grad, linear, build=torch_anf.compile)
    )
    assert "requires_grad" in message


def test_errors_are_those_of_eager():
    x = leaf(3)
    with pytest.raises(RuntimeError, match="does not require grad"):
        source(lambda x, u: slope(slope(u, x), x))(x, 3 * x)


def test_a_call_that_is_given_up_has_written_nothing():
    class Blocks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: None)

    def f(x, u, count):
        count += 1
        noise = torch.rand(())
        return noise, torch.tensor(slope(u, x, allow_unused=True) is None)

    def make():
        x = leaf(3)
        return x, Blocks.apply(x), data(2)

    assert len(fallbacks(lambda: assert_parity(f, make, build=torch_anf.compile))) == 1


def test_a_loop_is_given_up_if_the_engine_gives_none():
    class Blocks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: None)

    def f(x, u):
        total = torch.rand_like(x)
        for _ in range(12):
            found = grad(u, x, total, retain_graph=True, allow_unused=True)[0]
            total = total + 1 if found is None else found
        return total

    def make(function):
        return lambda: (x := leaf(3), function(x))

    assert_parity(f, make(torch.sin), build=source)
    check = functools.partial(assert_parity, f, make(Blocks.apply), build=torch_anf.compile)
    assert len(fallbacks(check)) == 1


def test_an_assumption_does_not_run_the_callers_hooks_again():
    def f(x, u):
        found = slope(u, x)
        return {"found": found} if found.sum() > 0 else None

    seen = []
    x = leaf(3)
    h = x.exp()
    h.register_hook(seen.append)
    fallbacks(functools.partial(torch_anf.compile(f), x, h * 2))
    assert len(seen) == 1


@pytest.mark.parametrize("f", [both_paths, in_a_loop])
def test_the_callers_tensors_are_not_kept(f):
    compiled = source(f)
    held = []
    for _ in range(2):
        arguments = related()
        compiled(*arguments).sum().backward()
        held += map(weakref.ref, arguments)
    del arguments
    gc.collect()
    assert [tensor() for tensor in held] == [None] * 6


def test_explain_covers_every_piece():
    report = torch_anf.explain(both_paths, *related())
    assert not report.fallbacks
    assert "sin" in report.stages["bytecode"] and report.stages["bytecode"].count("code 0") > 1
