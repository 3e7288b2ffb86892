"""Loops that save little: checkpoints in and around them, and `loop_memory`."""

import copy
import logging
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from support import leaf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_anf


def counted(x, w, n):
    for _ in range(n):
        x = x + 0.1 * torch.sin(x * w)
    return x


def until_large(x, w, n):
    time = x.new_zeros([])
    while time < n:
        time = time + 1 + 0.1 * x[0].sin()
        x = x + 0.1 * torch.cos(x * w)
    return x * time


def noisy(x, w, n):
    for _ in range(n):
        x = x + 0.1 * torch.sin(x * w) * torch.randn_like(x) + 0.1 * F.dropout(x.cos(), 0.5)
        x = x + 0.01 * torch.poisson(torch.ones_like(x)) * w
    return x * torch.rand(x.shape, dtype=x.dtype)


def nested(x, w, n):
    for i in range(n):
        x = counted(x, w, i % 7) if x[0] > 0 else x.cos() * w
    return x


def with_trajectory(x, w, n):
    states, written = [], x.new_zeros(64, 3)
    for i in range(n):
        x = x + 0.1 * torch.sin(x * w)
        states.append(x[:2] * w[0])
        written[i] = x.cos()
    return torch.stack(states).cumsum(0).sin().sum() * written.sum(0)


def with_delay(x, w, n):
    states = [x, x * w]
    for _ in range(n):
        states.append(states[-1] + 0.1 * torch.sin(states[-2] * w))
    return states[-1]


def with_forces(x, w, n):
    for _ in range(n):
        (force,) = torch.autograd.grad((x * w).cos().sum(), x, create_graph=True)
        x = x - 0.1 * force
    return x


def with_inner_gradient(x, w, n):
    return torch.autograd.grad(noisy(x, w, n).square().sum(), w, create_graph=True)[0]


def in_blocks(x, w, n):
    for _ in range(n // 4):
        x = checkpoint(noisy, x, w, n % 5 + 2, use_reentrant=False)
    return x


def whole(x, w, n):
    return torch_anf.recompute(in_blocks)(x.sin(), w, n).cos()


def each_trip(x, w, n):
    for _ in range(n):
        x = torch_anf.recompute(lambda x: x.cos() * w if x[0] > 0.5 else (x * w).sin() + 1)(x)
    return x


def recursive(x, w, n):
    if n <= 20:
        return x
    return checkpoint(recursive, x + 0.1 * torch.sin(x * w), w, n - 1, use_reentrant=False).cos()


PROGRAMS = [
    counted,
    until_large,
    noisy,
    nested,
    with_trajectory,
    with_delay,
    with_forces,
    with_inner_gradient,
    in_blocks,
    whole,
    each_trip,
    recursive,
]


def derivatives(f, n, order):
    """The result, its gradients up to this order, and the generator's next number."""
    torch.manual_seed(n)
    inputs = [torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    found = [f(*inputs, n)]
    for left in reversed(range(order)):
        found += torch.autograd.grad(found[-1].sin().sum(), inputs, create_graph=left > 0)
    return found, torch.rand([])


@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.parametrize("budget", [1, 6000])
def test_gradients_are_the_same_within_a_budget(f, budget):
    compiled = torch_anf.compile(f, strict=True, loop_memory=budget)
    for n, order in (23, 1), (41, 1), (30, 2):
        assert_close(derivatives(compiled, n, order), derivatives(f, n, order))


@pytest.mark.parametrize("f", [counted, in_blocks])
def test_third_derivatives_are_the_same_within_a_budget(f):
    compiled = torch_anf.compile(f, strict=True, loop_memory=1000)
    assert_close(derivatives(compiled, 38, 3), derivatives(f, 38, 3))


def test_a_plan_changes_once_and_only_past_the_budget(caplog):
    compiled = torch_anf.compile(counted, strict=True, loop_memory=20_000)
    with caplog.at_level(logging.INFO, "torch_anf"):
        for n in 20, 30, 40:
            assert_close(derivatives(compiled, n, 1), derivatives(counted, n, 1))
        assert "more than loop_memory" not in caplog.text
        for n in 3000, 1, 2000:
            assert_close(derivatives(compiled, n, 1), derivatives(counted, n, 1))
    assert caplog.text.count("more than loop_memory") == 1


def test_a_call_that_starts_again_writes_once():
    def f(x, w, count, n):
        count += 1
        return counted(x, w, n)

    count = torch.zeros([])
    torch_anf.compile(f, strict=True, loop_memory=1)(leaf(3), leaf(3), count, 20)
    assert count == 1


def test_another_thread_may_draw_meanwhile():
    def walk(x, n):
        for _ in range(n):
            x = x * (1 + 0.01 * torch.randn_like(x))
        return x

    def draw():
        while not done.is_set():
            torch.randn(3)

    compiled, x = torch_anf.compile(walk, strict=True, loop_memory=1 << 18), leaf(1000)
    compiled(x, 100)
    done, thread = threading.Event(), threading.Thread(target=draw)
    thread.start()
    try:
        y = compiled(x, 2000)
        (slope,) = torch.autograd.grad(y.sum(), x)
    finally:
        done.set()
        thread.join()
    assert_close(slope * x, y)


@pytest.mark.parametrize("budget", [0, -1, 1e9, True, None, "1"])
def test_a_budget_must_be_a_positive_int(budget):
    with pytest.raises(ValueError, match="loop_memory"):
        torch_anf.compile(loop_memory=budget)
    with pytest.raises(Exception, match="loop_memory must"):
        torch.compile(lambda x: x.sin(), backend="anf", options={"loop_memory": budget})(leaf(3))


class Stepper(nn.Linear):
    def forward(self, x, n):
        return counted(x, self.bias, n)


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_the_budget(twin, caplog):
    model = Stepper(3, 3)
    for obj in model, model.forward:
        caplog.clear()
        with caplog.at_level(logging.INFO, "torch_anf"):
            twin(torch_anf.compile(obj, loop_memory=1))(torch.ones(3), 20)
        assert "more than loop_memory" in caplog.text


LONG_LOOP = """
import re, torch, torch_anf
from torch.utils.checkpoint import checkpoint

def advance(u, rate):
    for _ in range({inner}):
        u = u + 1e-3 * rate * torch.sin(u.roll(1) * u)
    return u

def simulate(u, rate, steps):
    for _ in range(steps // {inner}):
        u = {call}
    return u.square().sum()

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

def slope(f, steps, size):
    u, rate = torch.linspace(0, 1, 64).repeat(size // 64), torch.tensor(0.5, requires_grad=True)
    return torch.autograd.grad(f(u, rate, steps), rate)[0] / size

compiled = torch_anf.compile(simulate, strict=True{options})
slope(compiled, 200, 65536)
before = peak()
got = slope(compiled, 10_000, 65536)  # The states alone are 2.6 GB.
grown = peak() - before
assert grown < 300, f"{{grown}} MB"
torch.testing.assert_close(got, slope(simulate, 10_000, 64), rtol=1e-2, atol=0)
"""


@pytest.mark.parametrize(
    "inner, call, options",
    [
        (100, "checkpoint(advance, u, rate, use_reentrant=False)", ""),
        (1, "advance(u, rate)", ", loop_memory=128 << 20"),
    ],
    ids=["checkpoint", "budget"],
)
def test_long_loop_stays_small(tmp_path, inner, call, options):
    (tmp_path / "main.py").write_text(LONG_LOOP.format(inner=inner, call=call, options=options))
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


NOISY_LOOP = """
import re, torch, torch_anf

def simulate(u, rate, end):
    time = u.new_zeros([])
    while time < end:
        u = u + 1e-3 * rate * torch.sin(u) * torch.randn_like(u)
        time = time + 1
    return u.square().sum()

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

def curvature(steps):
    rate = torch.tensor(0.5, requires_grad=True)
    loss = compiled(torch.ones(32768), rate, torch.tensor(steps))
    torch.autograd.grad(torch.autograd.grad(loss, rate, create_graph=True), rate)

compiled = torch_anf.compile(simulate, strict=True, loop_memory=16 << 20)
curvature(100)
before = peak()
curvature(2000)  # The draws alone are 260 MB.
assert peak() - before < 200, f"{peak() - before} MB"
"""


def test_second_derivative_of_a_noisy_while_loop_stays_small(tmp_path):
    (tmp_path / "main.py").write_text(NOISY_LOOP)
    done = subprocess.run([sys.executable, tmp_path / "main.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
