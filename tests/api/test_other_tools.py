"""PyTorch's other tools, around compiled code."""

import copy
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import backend, data, leaf, may_fall_back, source
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torch_anf
from torch_anf._capture.recorder import Recorder

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


class Net(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y * y.detach().sin()).view(x.size(0), -1)


def exported(model, x, strict=False):
    sizes = ({0: torch.export.Dim("rows")},)
    return torch.export.export(model, (x,), dynamic_shapes=sizes, strict=strict).module()


TRACERS = {
    "export": exported,
    "strict export": lambda model, x: exported(model, x, strict=True),
    "jit": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(nn.Sequential(model)),
}


@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_traced_module_keeps_its_sizes_and_its_gradients(tracer, is_inside):
    plain = Net(3, 2).double()
    compiled = source(copy.deepcopy(plain))
    compiled(data(4, 3))
    traced = tracer(nn.Sequential(compiled) if is_inside else compiled, data(4, 3))
    x = leaf(5, 3)
    got, want = (
        [y := model(x), *torch.autograd.grad(y.sum(), [x, *model.parameters()])]
        for model in (traced, plain)
    )
    assert_close(got, want)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_sees_forward_and_backward(mode):
    def with_slope(f):
        return lambda x: torch.autograd.grad(f(x), x)

    def energy(x):
        return (x.sin() * x.detach()).sum()

    compiled = source(energy)
    compiled(leaf(3))
    graph, x = make_fx(with_slope(compiled), tracing_mode=mode)(leaf(3)), leaf(3)
    assert_close(graph(x), with_slope(energy)(x))


def test_modes_of_torch_compile():
    x = data(3)
    assert_close(torch.compile(lambda x: x.sin(), backend="anf", mode="max-autotune")(x), x.sin())
    with pytest.raises(Exception, match="mode must be one of"):
        torch.compile(lambda x: x.cos(), backend="anf", mode="fastest")(x)


def looped(x, w, n):
    for _ in range(n):
        x = (x * w).sin()
    return x.sum(), x


def test_compiled_autograd_runs_each_calls_own_backward():
    compiled, graphs = source(looped), []

    def count(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="eager")

    for n in (10, 11, 12):
        x, w = leaf(3), leaf(3)
        want = torch.autograd.grad(sum(looped(x.cos(), w, n)).sum(), (x, w))
        loss = sum(compiled(x.cos(), w, n)).sum()
        with torch._dynamo.compiled_autograd._enable(count):
            loss.backward()
        assert_close((x.grad, w.grad), want)
    assert len(graphs) < 3


# Gradients that arrive in a wrapper


def by_vmap(y, x, douts):
    return torch.vmap(lambda v: torch.autograd.grad(y, x, v, create_graph=True)[0])(douts)


def by_two_vmaps(y, x, douts):
    return torch.vmap(lambda rows: by_vmap(y, x, rows), 1)(torch.stack([douts, douts * 2]))


def batched(y, x, douts):
    return torch.autograd.grad(y, x, douts, create_graph=True, is_grads_batched=True)[0]


def by_tangent(y, x, douts):
    with forward_ad.dual_level():
        (slope,) = torch.autograd.grad(y, x, forward_ad.make_dual(*douts[:2]), create_graph=True)
        return torch.stack(forward_ad.unpack_dual(slope))


@pytest.mark.parametrize("pull", [by_vmap, by_two_vmaps, batched, by_tangent])
@pytest.mark.parametrize("build", [source, backend], ids=["source", "backend"])
def test_wrapped_gradients_can_be_differentiated(pull, build):
    def f(x):
        return looped(x, x.tanh().cumsum(0), 9)[1]

    x, douts = leaf(3), data(4, 3)
    got, want = (
        [slopes := pull(g(x), x, douts), torch.autograd.grad(slopes.square().sum(), x)]
        for g in (build(f), f)
    )
    assert_close(got, want)


def test_a_tangent_is_never_dropped_at_a_rule_of_the_users():
    clipped = torch_anf.with_bprop(torch.sin, lambda x, out, dout: (dout.clamp(-1, 1),))
    x = leaf(3)
    with pytest.raises(NotImplementedError, match="tangent"):
        by_tangent(clipped(x), x, data(2, 3))


class Tagged(torch.Tensor):
    pass


def with_dual(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


AROUND = {
    "dual": with_dual,
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x * 2])),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "subclass": lambda f, x: (y := f(x.as_subclass(Tagged)), type(y) is Tagged),
}


@may_fall_back
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_transforms_around_a_warm_module_give_eagers_answer(around):
    plain, x = Net(3, 3).double(), data(3)
    compiled = torch_anf.compile(plain)
    compiled(x)
    assert_close(around(compiled, x), around(plain, x))


# The process


def spin(x, w, n):
    for _ in range(n):
        x = torch.tanh(x @ w)
    return x


def solve_often(x, w):
    for _ in (None,) * 200:
        x = torch.linalg.solve(w, x.tanh())
    return x


@pytest.mark.parametrize("size", [2, 60, 300, "unrolled"])
def test_ctrl_c_is_prompt(size):
    rows = 500 if size == "unrolled" else size
    x, w = torch.randn(rows, rows), torch.randn(rows, rows) / rows + torch.eye(rows)
    if size == "unrolled":
        compiled, args = source(solve_often), (x, w)
        compiled(x[:2, :2].clone(), w[:2, :2].clone())
        compiled(x[:3, :3].clone(), w[:3, :3].clone())
    else:
        compiled, args = source(spin), (x, w, 10**10)
        compiled(x, w, 10), compiled(x, w, 11)
    sent = []

    def interrupt():
        sent.append(time.clock_gettime(clock))
        os.kill(os.getpid(), signal.SIGINT)

    clock = time.pthread_getcpuclockid(threading.get_ident())  # Other processes don't count.
    threading.Timer(0.15, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(*args)
    assert time.clock_gettime(clock) - sent[0] < 0.1


FORK = """
import os, signal, torch, torch_anf
torch.set_num_threads(2)
f = torch_anf.compile(lambda x: ((x * x + 1) / (x + 2)).exp().log().tanh().sin() / (x * x + 3))
x = torch.ones(30_000)
want = f(x)
if os.fork() == 0:
    signal.alarm(20)
    torch.ones(1_000_000).sin()
    os._exit(not torch.equal(f(x), want))
assert os.wait()[1] == 0 and torch.equal(f(x), want)
"""


def test_a_forked_child_can_use_threads(tmp_path):
    (script := tmp_path / "main.py").write_text(FORK)
    assert subprocess.run([sys.executable, script], timeout=120).returncode == 0


def test_ctrl_c_waits_for_a_safe_place_in_a_recording(monkeypatch):
    """An exception from a fake tensor's own code could end the process."""
    compiled, x, calls = source(lambda x: x.sin().cos().exp()), data(3), []
    dispatch, handler = Recorder.__torch_dispatch__, signal.getsignal(signal.SIGINT)

    def interrupted(self, op, *args):
        if op is torch.ops.aten.sin.default:
            signal.raise_signal(signal.SIGINT)
        calls.append(op)
        return dispatch(self, op, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "__torch_dispatch__", interrupted)
        compiled(x)
    assert torch.ops.aten.sin.default in calls and torch.ops.aten.cos.default not in calls
    assert signal.getsignal(signal.SIGINT) is handler
    assert_close(compiled(x), x.sin().cos().exp())
