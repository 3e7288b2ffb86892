"""Backwards and hooks that no rule in the IR can stand for: they are compiled when they run."""

import gc
import weakref

import pytest
import torch
from support import (
    assert_parity,
    backend,
    compilations,
    data,
    fallbacks,
    leaf,
    may_fall_back,
    source,
)
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

import torch_anf


def two_leaves(size=3):
    return leaf(size), leaf(size)


CALLS = [two_leaves, two_leaves, lambda: (data(3), leaf(3)), lambda: two_leaves(5)]


def iterate(step, z):
    for _ in range(500):
        z, before = step(z), z
        if (z - before).abs().max() < 1e-13:
            return z
    raise ArithmeticError("no fixed point")


def layer(z, x, w):
    return 0.4 * torch.tanh(z * w.sin() + x)


class Implicit(Function):
    """Its backward is a loop, with a gradient in each trip. It differentiates again."""

    @staticmethod
    def forward(ctx, x, w):
        z = iterate(lambda z: layer(z, x, w), torch.zeros_like(x))
        ctx.save_for_backward(z, x, w)
        return z

    @staticmethod
    def backward(ctx, g):
        z, x, w = ctx.saved_tensors
        slope = 0.4 * (1 - torch.tanh(z * w.sin() + x) ** 2)
        a = iterate(lambda a: g + a * slope * w.sin(), g)
        return a * slope, a * slope * z * w.cos()


class KeepsAGraph(Function):
    """Its backward goes through a graph that its forward made."""

    @staticmethod
    def forward(ctx, x, w):
        with torch.enable_grad():
            own = x.detach().requires_grad_(), w.detach().requires_grad_()
            y = layer(own[0], *own)
        ctx.save_for_backward(y, *own)
        return y.detach()

    @staticmethod
    def backward(ctx, g):
        y, *own = ctx.saved_tensors
        return grad(y, own, g, retain_graph=True)


class Recomputes(Function):
    """Its backward is straight-line work, with a gradient of its own."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return layer(x, x, w)

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x, w = (saved.clone() for saved in ctx.saved_tensors)
            return grad(layer(x, x, w), (x, w), g, create_graph=True)


class Branches(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.x, ctx.scale, ctx.y = x, scale, x.exp()
        return ctx.y, "label", x > 0

    @staticmethod
    def backward(ctx, g, label, mask):
        assert label is None and not mask.any()
        if g.sum() > 0:
            return ctx.scale(g * ctx.y), None
        return g * ctx.x, None


class WantsNone(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.exp(), x.sin()

    @staticmethod
    def backward(ctx, a, b):
        (x,) = ctx.saved_tensors
        return (x if a is None else a * x.exp()) + (1 if b is None else b * x.cos())


class AsksGradMode(Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: g * (2 if torch.is_grad_enabled() else 3))


class AsksItsDout(Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: g * (2 if g.requires_grad else 3))


class Draws(Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: g + torch.randn_like(g))


class AppliesItself(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return AppliesItself.apply(g, b), AppliesItself.apply(a, g)


class Scales(Function):
    """Writes to its argument, and says so."""

    @staticmethod
    def forward(ctx, x, w):
        before = x.clone()
        x.mul_(w).sin_()
        ctx.mark_dirty(x)
        ctx.save_for_backward(before, w, x)
        return x

    @staticmethod
    def backward(ctx, g):
        before, w, y = ctx.saved_tensors
        return g * w * y, g * before


class ScalesAndBranches(Scales):
    @staticmethod
    def backward(ctx, g):
        return Scales.backward(ctx, g if g.sum() > 0 else 2 * g)


class Averages(Function):
    """Writes to its argument, and does not say so."""

    @staticmethod
    def forward(ctx, x, average):
        average.lerp_(x, 0.5)
        ctx.save_for_backward(average)
        return x - average

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], g


class HasDefaults(Function):
    @staticmethod
    def forward(x, gain=2.0, shift=1.0):
        return x.sin() * gain + shift

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.gain, _ = inputs
        ctx.save_for_backward(x, output)

    @staticmethod
    def vjp(ctx, g):
        x, y = ctx.saved_tensors
        return g * x.cos() * ctx.gain * y, None, None


def with_a_closure(x, w):
    factor = w * 2
    y, _, _ = Branches.apply(x * w, lambda g: g * factor)
    factor = factor.sin()  # The backward sees this one.
    return y


def in_a_loop(x, w):
    for _ in range(9):
        x = AsksGradMode.apply(x) * w
    return x


def dirty_view(x, w):
    h = x * 2
    Scales.apply(h[1:], w[1:])
    return h


def dirty_in_a_loop(x, w):
    h = x.exp()
    for _ in range(10):
        h = Scales.apply(h * 1, w)
    return h


def unmarked_write(x, w):
    average = w.cos()
    return Averages.apply(x, average) * average


def write_after_it_is_read(x, w):
    y, _, _ = Branches.apply(h := x * w, torch.sin)
    with torch.no_grad():
        h += 1
    return y


def penalty(apply):
    def f(x, w):
        y = apply(apply(x * w, w) * x, w)
        (slope,) = grad(y.sin().sum(), w, create_graph=True)
        return slope, grad(slope.square().sum(), w, create_graph=True)[0]

    return f


def looping_rule(x, w, out, dout):
    return iterate(lambda a: dout + 0.3 * a.sin(), dout), dout * out


PROGRAMS = {
    "a loop": lambda x, w: Implicit.apply(x * 2, w).sin() * w,
    "two in a row": lambda x, w: Implicit.apply(Implicit.apply(x, w), w),
    "forward's graph": lambda x, w: KeepsAGraph.apply(x.sin(), w) * x,
    "a branch and a closure": with_a_closure,
    "None for a dout": lambda x, w: WantsNone.apply(x * w),
    "grad mode": lambda x, w: AsksGradMode.apply(x * w).sin(),
    "requires_grad of a dout": lambda x, w: AsksItsDout.apply(x * w).sin(),
    "draws": lambda x, w: Draws.apply(x * w).sin(),
    "itself": lambda x, w: AppliesItself.apply(x, w).sin(),
    "in a loop": in_a_loop,
    "dirty": lambda x, w: (h := x * 2, Scales.apply(h, w), h.sin()),
    "dirty and deferred": lambda x, w: (h := x * 2, ScalesAndBranches.apply(h, w), h.sin()),
    "dirty view": dirty_view,
    "dirty in a loop": dirty_in_a_loop,
    "unmarked write": unmarked_write,
    "a write after it is read": write_after_it_is_read,
    "defaults and keywords": lambda x, w: HasDefaults.apply(x * w) * HasDefaults.apply(w, shift=3),
    "inner gradient": penalty(Implicit.apply),
    "a gradient in backward": lambda x, w: Recomputes.apply(x * 2, w).sin(),
    "inner gradient, and one in backward": penalty(Recomputes.apply),
    "inner gradient, itself": penalty(AppliesItself.apply),
    "inner gradient, None": penalty(lambda x, w: WantsNone.apply(x)[1]),
    "inner gradient, grad mode": penalty(lambda x, w: AsksGradMode.apply(x)),
    "with_bprop": lambda x, w: torch_anf.with_bprop(torch.mul, looping_rule)(x, w).sin(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_function(name):
    calls = CALLS if name in ("a branch and a closure", "dirty") else CALLS[:2]
    assert_parity(PROGRAMS[name], *calls, build=source)


def test_a_deferred_backward_is_right_at_third_order():
    compiled = source(Implicit.apply)
    assert torch.autograd.gradgradcheck(
        lambda x, w: grad(compiled(x, w).sin().sum(), x, create_graph=True), two_leaves(2)
    )


@pytest.mark.parametrize("build", [source, backend])
def test_a_dirty_argument_gets_the_functions_history(build):
    assert_parity(lambda x, w: Scales.apply(x, w), lambda: (leaf(3) * 2, leaf(3)), build=build)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        torch_anf.compile(lambda x, w: Scales.apply(x, w))(*two_leaves())


def test_a_buffer_is_written_once_whatever_is_assumed():
    def f(x, w, average):
        y = Implicit.apply(Averages.apply(x, average), w)
        return {"y": y} if y.sum() > 0 else [y]

    assert_parity(f, *[lambda: (*two_leaves(), data(3))] * 5, build=source)


def test_a_backward_is_compiled_once_for_each_grad_mode(caplog):
    compiled = source(lambda x, w: Implicit.apply(x, w).sum())
    with caplog.at_level("INFO", "torch_anf"):
        for _ in range(4):
            compiled(*two_leaves()).backward()
    assert len(compilations(caplog)) == 2


def test_a_backward_raises_when_it_runs():
    y = source(Implicit.apply)(*two_leaves())
    with pytest.raises(ArithmeticError, match="no fixed point"):
        y.backward(torch.full_like(y, torch.nan))


def test_a_wrong_count_of_gradients_raises_when_backward_runs():
    class Forgets(Function):
        forward = staticmethod(lambda ctx, x, w: x * w)
        backward = staticmethod(lambda ctx, g: g)

    y = source(Forgets.apply)(*two_leaves())
    with pytest.raises(RuntimeError, match="ForgetsBackward returned an incorrect number"):
        y.sum().backward()


def test_saved_tensors_are_checked_and_freed():
    x, w = leaf(3), leaf(3)
    compiled = source(lambda x, w: Implicit.apply(x, w))
    compiled(x, w).sum().backward()
    y = compiled(x, w)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()
    gc.disable()
    try:
        held = weakref.ref(compiled(x, w))
        assert held() is None
    finally:
        gc.enable()
    y = compiled(x, w)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("is_deferred", [False, True])
def test_once_differentiable(is_deferred):
    class Once(Function):
        @staticmethod
        def forward(ctx, x, branches):
            ctx.save_for_backward(x)
            ctx.branches = branches
            return x.sin()

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            if ctx.branches and g.sum() > 1e9:
                return g, None
            return g * ctx.saved_tensors[0].cos(), None

    x = leaf(3)
    y = source(lambda x: Once.apply(x, is_deferred).square().sum())(x)
    (slope,) = grad(y, x, create_graph=True)
    assert_close(slope, 2 * x.sin() * x.cos())
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


# Python's state


class Reversal(Function):
    scale = 1.0
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g * Reversal.scale)


def test_state_is_read_when_backward_runs(monkeypatch):
    x = leaf(3)
    y = source(lambda x: Reversal.apply(x).sum())(x)
    for scale in (2.0, -3.0, 0.5):
        monkeypatch.setattr(Reversal, "scale", scale)
        assert_close(grad(y, x, retain_graph=True)[0], torch.full_like(x, scale))


def test_a_closures_variable_is_read_when_backward_runs():
    scale = 1.0

    def f(x):
        y = x.sin()
        y.register_hook(lambda g: g * scale)
        return y.sum()

    y = source(f)(x := leaf(3))
    scale = 3.0
    assert_close(grad(y, x)[0], 3 * x.cos())


def test_a_loop_stays_staged_and_notices_a_change_of_state(monkeypatch):
    def f(x):
        for _ in range(50):
            x = Reversal.apply(x).sin()
        return x

    assert_parity(f, lambda: leaf(3), build=source)
    assert " loop" in str(torch_anf.explain(f, leaf(3))) and "1 node" in str(
        torch_anf.explain(f, leaf(3))
    )
    y = source(f)(leaf(3))
    monkeypatch.setattr(Reversal, "scale", 2.0)
    with pytest.raises(torch_anf.UnsupportedError, match="'scale', which has changed"):
        y.sum().backward()


class Options:
    halves = False
    scales = {"backward": 1.0}


@pytest.mark.parametrize("kind", ["flag", "item"])
def test_a_switch_is_read_late_even_in_a_long_loop(kind, monkeypatch):
    def by_flag(ctx, g):
        return g / 2 if Options.halves else g

    apply = function_with(
        by_flag if kind == "flag" else lambda ctx, g: g * Options.scales["backward"]
    )

    def f(x):
        for _ in range(20):
            x = apply(x).sin()
        return x.sum()

    x = leaf(3)
    got, want = source(f)(x), f(x)
    monkeypatch.setattr(Options, "halves", True)
    monkeypatch.setitem(Options.scales, "backward", 1.5)
    assert_close(grad(got, x), grad(want, x), rtol=1e-7, atol=0)


def test_state_that_the_call_itself_changes():
    switch = {"scale": 1.0}

    class Switched(Function):
        forward = staticmethod(lambda ctx, x: x.sin())
        backward = staticmethod(lambda ctx, g: g * switch["scale"])

    def f(x):
        y = x
        for _ in range(9):
            y = Switched.apply(y).exp()
        switch["scale"] = 0.5
        (slope,) = grad(y.sum(), x, create_graph=True)
        switch["scale"] = 2.0
        return slope, y

    assert_parity(f, lambda: leaf(3), lambda: leaf(3), build=source)


def test_effects_of_a_backward_happen_once_each_time_it_runs():
    log = []

    class Counts(Function):
        @staticmethod
        def forward(ctx, x, seen):
            ctx.runs, ctx.seen = 0, seen
            return x * 2

        @staticmethod
        def backward(ctx, g):
            ctx.runs += 1
            log.append(ctx.runs)
            ctx.seen.append(g)
            return g, None

    def f(x):
        y = Counts.apply(x, seen := [])
        grad(y.sum(), x, retain_graph=True)
        return y, seen

    y, seen = source(f)(leaf(3))
    assert log == [1] and len(seen) == 1
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert log == [1, 2, 3] and len(seen) == 3


def test_a_backward_that_cannot_be_compiled_falls_back_alone():
    class Leaves(Function):
        forward = staticmethod(lambda ctx, x: x.sin())
        backward = staticmethod(lambda ctx, g: torch.from_numpy(g.numpy() * 2))

    x, results = leaf(3), []
    compiled = torch_anf.compile(lambda x: Leaves.apply(x * 3).sum())
    assert not fallbacks(lambda: results.append(compiled(x)))
    assert len(fallbacks(results[0].backward)) == 1
    assert_close(x.grad, torch.full_like(x, 6))


# Hooks


def equilibrium(x, w):
    with torch.no_grad():
        z = iterate(lambda z: layer(z, x, w), torch.zeros_like(x))
    z = layer(z, x, w)
    anchor = z.detach().requires_grad_()
    image = layer(anchor, x, w)
    z.register_hook(
        lambda g: iterate(lambda a: grad(image, anchor, a, retain_graph=True)[0] + g, g)
    )
    return z.sin()


def late_variable(x, w):
    for scale in (1.0, 2.0, 3.0):
        x = (x * w).sin()
        x.register_hook(lambda g: g * scale)  # noqa: B023
    return x * 2


def two_hooks(x, w):
    h = x * w
    early = h.cos()
    h.register_hook(lambda g: g + 1)
    h.register_hook(lambda g: g * 2)
    return h.sin() + early


def on_a_result(x, w):
    h = x * w
    h.register_hook(lambda g: g * 2)
    return h, h.sin()


def on_an_input(x, w):
    w.register_hook(lambda g: g * 2)
    return x * w


def removed(x, w):
    h = x * w
    with h.register_hook(lambda g: g * 2):
        pass
    return h.sin()


def reads_a_later_write(x, w):
    h, k = x * w, w.detach().clone()
    h.register_hook(lambda g: g * k)
    k.mul_(5)
    return h.sin()


def after_a_gradient(x, w):
    h = x * w
    (slope,) = grad(h.sin().sum(), w, create_graph=True)
    h.register_hook(lambda g: g * 3)
    return slope


def before_a_loop(x, w):
    y = h = x * w
    for _ in range(10):
        y = (y * h).sin()
    h.register_hook(torch.tanh)
    return y


def on_what_a_loop_gives(x, w):
    for _ in range(12):
        x = (x * w).sin()
        other = x.cos()
    x.register_hook(lambda g: g * 2)
    return x * other


LIMITS = [0.2]


def reads_state_under_a_gradient(x, w):
    h = x * w
    h.register_hook(lambda g: g.clamp(-LIMITS[0], LIMITS[0]))
    return grad(h.sin().sum(), w, create_graph=True)


@pytest.mark.parametrize(
    "f",
    [
        equilibrium,
        late_variable,
        two_hooks,
        on_a_result,
        on_an_input,
        removed,
        reads_a_later_write,
        after_a_gradient,
        before_a_loop,
        on_what_a_loop_gives,
        reads_state_under_a_gradient,
    ],
)
def test_hook(f):
    assert_parity(f, *CALLS, build=source)


def test_a_handle_that_escapes_removes_its_hook():
    def f(x):
        h = x * 1
        return h.register_hook(lambda g: g * 5), h.sum()

    x = leaf(3)
    handle, y = source(f)(x)
    assert_close(grad(y, x, retain_graph=True)[0], torch.full_like(x, 5))
    handle.remove()
    assert_close(grad(y, x)[0], torch.ones_like(x))


def test_a_hook_may_remove_itself_and_differentiate_its_own_tensor():
    class Model(torch.nn.Module):
        def forward(self, x, w):
            z = x.detach().requires_grad_()
            image = layer(z, x, w)

            def adjoint(g):
                self.handle.remove()
                return iterate(lambda a: grad(image, z, a, retain_graph=True)[0] + g, g)

            self.handle = image.register_hook(adjoint)
            return image

    compiled = source(Model())
    for _ in range(2):
        x, w = two_leaves()
        assert_close(grad(compiled(x, w).sum(), w), grad(Model()(x, w).sum(), w))


def test_an_inner_gradient_through_a_deferred_hook_falls_back():
    def f(x, w):
        return grad(equilibrium(x, w).sum(), w, retain_graph=True)

    (message,) = fallbacks(lambda: assert_parity(f, two_leaves, build=torch_anf.compile))
    assert "hook" in message


# Objects that outlive the call


def test_a_closure_that_is_returned_shares_its_variables():
    def f(x):
        total = x * 2

        def add(k=1):
            nonlocal total
            total = total + k
            return add

        items = [x.sin()]
        items.append(items)
        return add, lambda: total, items, items

    add, read, items, same = source(f)(x := data(3))
    assert add()(2) is add
    assert_close(read(), x * 2 + 3)
    assert items is same is items[1]


def function_with(backward):
    """The `apply` of a Function that doubles its argument, and saves it."""

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Doubling", (Function,), methods).apply


def test_a_rule_gives_nothing_on_a_path_where_it_gets_nothing():
    shifted = function_with(lambda ctx, dout: dout + 1)

    def f(x, w):
        y, z = shifted(w), w.sin()
        z.register_hook(lambda dout: dout + 1)
        return x * y * z if x.sum() > 0 else x * 2

    makers = [lambda k=k: ((data(3) + k).requires_grad_(), leaf(3)) for k in (9, -9)]
    assert_parity(f, *makers, build=source)


@pytest.mark.parametrize("build", [source, backend], ids=["source", "backend"])
def test_a_function_behind_a_none_is_given_zeros(build):
    shifted, blocked = function_with(lambda ctx, g: g + 1), function_with(lambda ctx, g: None)

    def f(x, w, v):
        return blocked(shifted(w).sin() * v) + x.sin()

    assert_parity(f, lambda: (leaf(3), leaf(3), leaf(3)), build=build)


def test_what_a_backward_computes_requires_a_gradient_only_under_create_graph():
    apply = function_with(lambda ctx, g: g * (2 if ctx.saved_tensors[0].cos().requires_grad else 3))
    assert_parity(lambda x: apply(x).sin(), lambda: leaf(3), build=source)


def test_ctx_has_what_eagers_has():
    plain = function_with(lambda ctx, g: g * getattr(ctx, "scale", len(ctx._forward_cls.__name__)))
    assert_parity(lambda x: plain(x).sin(), lambda: leaf(3), build=source)
    nosy = function_with(lambda ctx, g: g * (2 if hasattr(ctx, "next_functions") else 3))

    def check():
        assert_parity(lambda x: nosy(x).sin(), lambda: leaf(3), build=torch_anf.compile)

    assert fallbacks(check)


def bound_by_the_next_trip(x, y):
    gain = 0
    while gain < 3:
        gain += 1
        v = y.sin()
        v.register_hook(lambda dout: dout * gain)  # noqa: B023
        x = grad((v * x).sum(), y, create_graph=True)[0].sin() + v
    return x


def bound_after_the_gradient(x, y):
    gain = 2
    gc.collect(0)  # Python must run this, which cuts the function into parts.
    v = y.sin()
    v.register_hook(lambda dout: dout * gain)
    x = grad((v * x).sum(), y, create_graph=True)[0].sin() + v
    gc.collect(0)
    gain = 3
    return x


def bound_by_an_inner_function(x, y):
    def bump():
        nonlocal gain
        gain += 1

    gain = 2
    gc.collect(0)
    v = y.sin()
    v.register_hook(lambda dout: dout * gain)
    x = grad((v * x).sum(), y, create_graph=True)[0].sin() + v
    gc.collect(0)
    bump()
    return x


@may_fall_back
@pytest.mark.parametrize(
    "f", [bound_by_the_next_trip, bound_after_the_gradient, bound_by_an_inner_function]
)
def test_a_hook_reads_a_variable_that_a_later_part_binds(f):
    """An inner gradient passes the hook, which would otherwise keep it inlined in its part."""
    assert_parity(f, two_leaves, two_leaves, build=torch_anf.compile)
