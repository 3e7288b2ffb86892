"""An effect happens once, and a replay draws nothing."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, fallbacks, leaf, may_fall_back, source
from torch.testing import assert_close

import torch_anf

CALLS = []


@torch.library.custom_op("test_once::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    CALLS.append(x.sum().item())


@torch.library.custom_op("test_once::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.sum().item())
    return x.clone()


note.register_fake(lambda x: None)
noted.register_fake(torch.empty_like)
noted.register_effect(torch.library.EffectType.ORDERED)


def assumed_branch(x):
    note(x.detach())
    return {"y": 2 * x}["y"] if x.sum() > 0 else x.sum()


def assumed_size(x):
    note(x.detach())
    return x[x > 0].squeeze() * 2


def in_a_loop(x):
    for _ in range(12):
        note(x.detach())
        x = x.sin()
    return x


def declared_effect(x):
    noted(x.detach()), noted(x.detach())
    return x * 2


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dout):
        note(dout.detach())
        return dout * 2


def in_a_backward(x):
    return Noting.apply(x).sin()


@may_fall_back
@pytest.mark.parametrize(
    "f", [assumed_branch, assumed_size, in_a_loop, declared_effect, in_a_backward]
)
def test_an_operators_effect_happens_as_often_as_in_eager(f):
    def calls(function):
        CALLS.clear()
        for values in ([1.0, 2.0], [-3.0, 1.0], [2.0, 2.0], [-4.0, 2.0]):
            x = torch.tensor(values, requires_grad=True)
            y = function(x).square().sum()
            torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()
        return list(CALLS)

    assert calls(torch_anf.compile(f)) == pytest.approx(calls(f), rel=1e-4)


def test_the_warning_names_the_operator():
    (message,) = fallbacks(lambda: torch_anf.compile(assumed_branch)(torch.ones(2)))
    assert "test_once::note" in message


def noisy(x, n):
    for _ in range(n):
        x = F.dropout(x, 0.1).sin() + 0.1 * torch.randn_like(x) * x
    x = x * torch.rand(3, dtype=x.dtype)
    for _ in range(n):
        if x.sum() > torch.randn(()):
            x = x * torch.rand_like(x)
        x = x.cos()
    return x


def derivatives(y, x, between):
    found = [y]
    for _ in range(3):
        between()
        found += torch.autograd.grad(found[-1].square().sum(), x, create_graph=True)
    return found


def test_replays_of_every_order_leave_the_generator_alone():
    x, found = leaf(3), []
    for f in (noisy, source(noisy)):
        torch.manual_seed(1)
        found.append([derivatives(f(x, 10), x, lambda: torch.rand(1)), torch.rand(2)])
    assert_close(*found)


def test_another_thread_may_draw_at_any_time():
    def f(x, n):
        for _ in range(n):
            x = F.dropout(x, 0.01).sin()
        return x

    compiled, x, done = source(f), torch.ones(5000, requires_grad=True), threading.Event()
    compiled(x, 30)

    def draw():
        while not done.wait(0.0001):
            torch.rand(1)

    (thread := threading.Thread(target=draw)).start()
    try:
        for _ in range(5):
            y = compiled(x, 30).sum()
            plain = torch.autograd.grad(y, x, retain_graph=True)
            assert_close(torch.autograd.grad(y, x, create_graph=True), plain)
    finally:
        done.set()
        thread.join()


def test_a_write_to_a_drawn_result_does_not_reach_the_replay():
    def f(x, n):
        noise = torch.zeros_like(x)
        for _ in range(n):
            noise = torch.randn_like(x)
            x = (x + noise).sin()
        return x, noise

    x, found = leaf(3), []
    for function in (f, source(f)):
        torch.manual_seed(1)
        y, noise = function(x, 10)
        noise.zero_()
        found.append(derivatives(y, x, lambda: None))
    assert_close(*found)


VIEWS = {
    "column": lambda y: y[:, 0],
    "rows": lambda y: y[2:],
    "block": lambda y: y[1:, :2],
    "transposed": lambda y: y.t(),
    "transposed step": lambda y: y.t()[:, ::2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("build", [source, backend], ids=["source", "backend"])
def test_a_draw_into_a_view_gives_eagers_numbers(view, build):
    def f(x):
        parts = [x.new_zeros(20, 3) for _ in range(4)]
        view(parts[0]).normal_()
        view(parts[1]).uniform_()
        view(parts[2]).bernoulli_(0.3)
        view(parts[3]).exponential_()
        return torch.stack(parts) * x, torch.randn_like(view(parts[0] * 2))

    assert_parity(f, lambda: leaf(3), build=build)
