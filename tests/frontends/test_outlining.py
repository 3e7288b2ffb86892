"""A statement that cannot be compiled is run by Python, and the code round it stays compiled.

In these programs, `work` stands for what must be compiled: PyTorch never differentiates its `sin`.
"""

import contextlib
import functools
import gc
import logging
import random
import time
import traceback
import weakref

import numpy as np
import parity
import pytest
import torch
from support import compilations, data, fallbacks, leaf, may_fall_back
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_anf
from torch_anf._frontends.source.outlining.runs import MAX_VARIANTS

pytestmark = may_fall_back

SEEN = []


def work(x):
    return x.sin() * 1.5 + 0.25 * x


def noise():
    SEEN.append(value := random.random())
    return value


def check(function, *arguments, is_compiled=True):
    """Compares with eager to second order, and the effects too, on each tuple of arguments."""
    compiled = torch_anf.compile(function)
    for seed, rest in enumerate(arguments or [(), ()]):
        outcomes = []
        for f in (function, compiled):
            random.seed(seed)
            torch.manual_seed(seed)
            SEEN.clear()
            seen, native = parity.observe(f, (leaf(3), *rest))
            outcomes.append((seen, list(SEEN)))
        assert_close(outcomes[1], outcomes[0])
        assert ("SinBackward0" not in native) == is_compiled
    return compiled


def several(x):
    a = work(x)
    first = noise()
    b = work(a) * first
    second = float(np.median(b.detach().numpy()))
    c = work(b + a) * second
    SEEN.append(int(time.time() > 0))
    return work(c), a


def inner(x):
    x = work(x)
    x = x * noise()
    return work(x)


def deep(x):
    return work(middle(work(x), scale=2.0))


def middle(x, *, scale=1.0, shift=0.5):
    y = work(x) * scale
    return inner(y) + shift


def jumps(x):
    for i in range(12):
        x = work(x)
        if i == 1:
            continue
        r = noise()
        x = work(x) * r
        if i % 3 == 0:
            continue
        if x.sum() > 2.5:
            break
        if x.sum() < -2.5:
            return work(x)
    else:
        x = work(x) + 1
    return work(x) * i


def nested_loops(x):
    trips = 0
    while noise() < 0.8 and trips < 5:
        trips += 1
        for j in range(3):
            x = work(x)
            if j == trips:
                break
            noise()
        else:
            x = work(-x)
            continue
        x = work(x)
    return work(x)


def without_grad(x):
    y = work(x)
    with torch.no_grad():
        z = work(y)
        z = z * noise()
        z = work(z)
    return work(y * z), z


def switches_grad_mode(x):
    y = work(x)
    torch.set_grad_enabled(False)
    z = work(y) * noise()
    torch.set_grad_enabled(True)
    return work(y * z)


def shares_cells(x):
    count = 0

    def bump(y):
        nonlocal count, x
        count += 1
        x = work(x + y)
        return x

    a = work(bump(x))
    count += int(10 * noise())
    b = work(bump(a))
    read = lambda: x * count  # noqa: E731
    noise()
    x = work(b)
    return read()


def lambdas_and_comprehensions(x):
    step = lambda y, k=2: work(y) * noise() * k  # noqa: E731
    ys = [inner(step(x * i)) for i in range(3)]
    table = {i: work(y) for i, y in enumerate(ys) if noise() < 2}
    return work(sum(inner(y) for y in table.values()))


def may_be_unbound(x):
    for _ in range(int(3 * noise())):
        y = work(x)
    x = work(x)
    noise()
    del x
    x = work(torch.ones(3, requires_grad=True))
    try:
        return y
    except UnboundLocalError:
        return x.detach()


def holds_an_iterator(x):
    items = iter([work(x), work(2 * x)])
    y = work(x)
    noise()
    return work(next(items)) + y, next(items)


def matches(x):
    match [work(x), noise() < 0.5]:
        case [y, True]:
            y = work(y) + 1
            y = y * noise()
        case [y, _]:
            y = work(y)
    return work(y)


def recurses(x, depth=4):
    if depth == 0:
        return work(x)
    x = work(x)
    return recurses(x * noise(), depth - 1)


def differentiates_across(x):
    y = work(x)
    r = noise()
    z = work(y) * r
    noise()
    (slope,) = torch.autograd.grad(z.sum(), y, create_graph=True)
    return work(slope)


def writes_in_place(x):
    y = work(x)
    view = y[1:]
    view.mul_(noise())
    y += work(x)
    view[0] = noise()
    return work(y), view, y


def draws(x):
    a = work(x) * torch.rand(3)
    b = torch.rand(3) * noise()
    return work(a + b) * torch.rand(3)


def sets_a_global(x):
    global LAST
    LAST = work(x)
    noise()
    return work(LAST)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def through_decorators(x):
    f = functools.partial(torch.enable_grad()(decorated(middle)), scale=3.0)
    return f(x)


def defines_a_class(x):
    y = work(x)

    class Scale:
        factor = 2.0

        def __call__(self, z):
            z = work(z) * self.factor
            return z * noise()

    SEEN.append(len(Scale.__qualname__))
    return work(Scale()(y))


def may_redefine(x):
    f = work
    if noise() < 2:
        x = work(x)
    if x.dim() > 5:

        def f(y):
            return y

    x = work(x)
    return work(f(x * noise()).detach() + x)


def refused_when_planned(x):
    y = work(x)
    z = y.detach().clone()
    z[1:].as_strided((1,), (1,)).add_(1)
    return work(y * z)


PROGRAMS = [
    *(several, deep, jumps, nested_loops, without_grad, switches_grad_mode, shares_cells),
    *(lambdas_and_comprehensions, may_be_unbound, holds_an_iterator, matches, recurses),
    *(differentiates_across, writes_in_place, draws, sets_a_global, through_decorators),
    *(defines_a_class, may_redefine, refused_when_planned),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)
def test_the_rest_stays_compiled(program):
    check(program, (), (), ())


class Base(nn.Module):
    def forward(self, x):
        return work(x)


class Logged(Base):
    def __init__(self):
        super().__init__()
        self.__scale = nn.Parameter(data(3))

    def __note(self, x):
        __size = work(x).norm()
        logging.getLogger("outlining").warning("size %s", float(__size.detach()))
        return __size

    def forward(self, x):
        y = super().forward(x) * self.__scale
        y = y / self.__note(y)
        y = super().forward(y * noise())
        return work(super().forward(y)) * self.__scale


def test_nested_modules_with_super_and_private_names(caplog):
    model = nn.Sequential(Base(), nn.Sequential(Logged(), Base()), Logged())
    check(model)
    assert len([x for x in caplog.messages if x.startswith("size")]) == 8


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


class Noisy(nn.Module):
    def forward(self, x):
        return x * noise()


def test_small_layers_of_a_sequential_are_compiled_together():
    check(nn.Sequential(Sine(), nn.Tanh(), Sine(), Noisy(), Sine(), nn.Tanh(), Sine()))


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward"])
def test_hooks_run_once_round_a_split_module(kind):
    model = nn.Sequential(Base(), Logged())
    getattr(model[1], f"register_{kind}_hook")(lambda *_: SEEN.append(1.0))
    check(model)


def in_a_try(x):
    try:
        x = inner(x)
    finally:
        pass
    return x


def in_a_generator(x):
    def steps():
        y = work(x)
        noise()
        yield y

    return sum(steps())


def reads_its_frame(x):
    y = work(x)
    noise()
    return locals()["y"] + y


UNSPLIT = {
    "try": in_a_try,
    "generator": in_a_generator,
    "locals": reads_its_frame,
    "vmap": lambda x: torch.func.vmap(inner)(x),
}


@pytest.mark.parametrize("name", UNSPLIT)
def test_what_is_not_split(name):
    check(UNSPLIT[name], is_compiled=False)


@pytest.mark.parametrize("grad", [torch.func.grad, torch_anf.grad])
def test_a_function_under_grad_warns_once(grad):
    def f(x):
        return work(grad(lambda y: inner(y).sum())(work(x)))

    random.seed(0)
    want = f(x := leaf(3))
    random.seed(0)
    assert len(fallbacks(lambda: assert_close(torch_anf.compile(f)(x), want))) == 1


def test_dual_tensors_keep_their_tangents():
    def f(x):
        y = work(x)
        with forward_ad.dual_level():
            dual = work(forward_ad.make_dual(y, x))
            noise()
            dual = work(dual)
            tangent, z = forward_ad.unpack_dual(dual).tangent, work(y)
        return work(tangent * z)

    check(f, is_compiled=False)


def test_dynamos_graph_is_split_too():
    def f(x):
        return work(torch.func.vmap(torch.tanh_)(work(x).clone()))

    compiled, x = torch.compile(f, backend="anf"), leaf(3)
    (want, _), (got, native) = parity.observe(f, (x,)), parity.observe(compiled, (x,))
    assert_close(got, want)
    assert native == {"TanhBackward0"}


def test_small_runs_are_left_to_python():
    def f(x):
        for _ in range(50):
            x = torch.sin(x)
            time.monotonic()
            x = x + 1
        return x

    check(f, is_compiled=False)


def test_later_calls_compile_nothing(caplog):
    compiled = check(several, (), (), ())
    with caplog.at_level(logging.INFO, "torch_anf"):
        for _ in range(5):
            compiled(leaf(3))
    assert not compilations(caplog)


def test_a_value_that_keeps_changing_costs_only_its_statement(caplog):
    def f(x):
        name = str(random.random())
        x = work(x)
        x = x * len(name)
        return work(x)

    compiled = check(f, *[()] * 14)
    with caplog.at_level(logging.INFO, "torch_anf"):
        assert "Anf" in compiled(leaf(3)).grad_fn.name()
    assert not compilations(caplog)


def test_a_line_that_keeps_changing_is_found_once_for_all_its_callers(caplog):
    names = []

    def reads(x):
        x = work(x)
        x = x * len(names[-1])
        return work(x)

    def f(x):
        names.append(str(random.random()))
        return work((lambda y: work(reads(work(y))))(work(x)))

    compiled = torch_anf.compile(f)
    with caplog.at_level(logging.INFO, "torch_anf"):
        for _ in range(40):
            names.clear()
            compiled(leaf(3))
    assert len(compilations(caplog)) < 2 * MAX_VARIANTS


def fails(x, index, message):
    x = work(x)
    noise()
    SEEN.append("before")
    x = work(x)[index]
    if message:
        raise ValueError(message)
    return x * float(str(random.random()) * int(x.numel()))


def calls_fails(*args):
    return fails(*args) + 1


@pytest.mark.parametrize(
    "index, message", [([7], ""), ([1], "stop"), ([1, 2], "")], ids=["operator", "raise", "python"]
)
def test_errors_and_tracebacks_are_eagers(index, message):
    compiled = torch_anf.compile(calls_fails)
    compiled(leaf(3), torch.tensor([0]), "")
    outcomes = []
    for f in (calls_fails, compiled, compiled):
        random.seed(0)
        SEEN.clear()
        with pytest.raises((IndexError, ValueError)) as caught:
            assert not fallbacks(lambda f=f: f(leaf(3), torch.tensor(index), message))
        frames = traceback.extract_tb(caught.tb)[-2:]
        places = [(x.filename, x.name, x.lineno, x.colno, x.end_colno) for x in frames]
        outcomes.append((repr(caught.value), places, list(SEEN)))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_a_with_statement_may_swallow_an_error():
    def f(x, index):
        y = x
        with contextlib.suppress(IndexError):
            noise()
            y = work(x)
            y = work(y)[index]
        return y

    compiled, x = torch_anf.compile(f), leaf(3)
    for index in map(torch.tensor, ([0], [9], [1])):
        assert_close(compiled(x, index), f(x, index))


def test_a_call_keeps_nothing_alive():
    compiled, x = torch_anf.compile(deep), leaf(3)
    compiled(leaf(3))
    compiled(leaf(3))
    gc.disable()
    try:
        compiled(x)
        watched = weakref.ref(x)
        del x
        assert watched() is None
    finally:
        gc.enable()
