"""Whole loops as machine code. Users must see no sign of that but speed."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import random_loops
import torch
import torch.nn.functional as F
from support import assert_parity, bytecode, data, leaf, source

import torch_anf
from torch_anf._capture import llvm

pytestmark = pytest.mark.skipif(llvm.vector_bytes() == 0, reason="this processor has no FMA")


def recurrence(x, rate, trips):
    for _ in range(trips):
        x = rate.sin() * x * (1 - x) if x > 0.3 else x + 0.2 * (rate * x).cos()
    return x


def gravity(q, mass, trips):
    v = torch.zeros_like(q)
    for _ in range(trips):
        d = q[None] - q[:, None]
        v = v + 0.01 * (mass[:, None] * d / (d.square().sum(-1, keepdim=True) + 1) ** 1.5).sum(1)
        q = q + 0.1 * v
    return q


def waves(now, speed, trips):
    before, traces = now * 0.9, []
    for t in range(trips):
        p = F.pad(now, (1, 1, 1, 1))
        curvature = p[2:, 1:-1] + p[:-2, 1:-1] + now.roll(1, 1) + now.roll(-1, 1) - 4 * now
        now, before = 2 * now - before + 0.1 * speed.sigmoid() * curvature, now
        now[2, 3] += 0.1 * t
        traces.append(now[1])
    return torch.stack(traces)


def filtering(root, ys, trips):
    cov, total = root @ root.T + torch.eye(3), 0
    for t in range(trips):
        factor = torch.linalg.cholesky(cov + torch.eye(3))
        gain = torch.cholesky_solve(cov, factor)
        white = torch.linalg.solve_triangular(factor, ys[t][:, None], upper=False)
        total = total + white.square().sum() + factor.diagonal().log().sum()
        cov = cov - 0.25 * (cov @ gain + gain.T @ cov) + root @ root.T
    return total


def pivoting(a, x, trips):
    for _ in range(trips):
        x = torch.linalg.solve(a + x.diag(), x).tanh() + 0.1 * torch.linalg.inv(a)[0].sin()
        x = x + 0.01 * torch.linalg.slogdet(a * x).logabsdet.sin()
    return x


def rotating(frames, axis, trips):
    for _ in range(trips):
        turn = torch.linalg.cross(frames, axis.expand_as(frames))
        frames = (frames + 0.1 * turn @ frames).tanh()
    return frames


def wide_cell(h, w, trips):
    for _ in range(trips):
        keep, new, _ = (h @ w / 8).chunk(3, 1)
        h = keep.sigmoid() * h + new.tanh()
    return h


def substeps(state, rates, trips):
    loss = 0
    for t in range(trips):
        for _ in range(trips + t):
            prey, hunters = state
            state = state + 0.01 * rates.sin() * torch.stack([prey - hunters, prey * hunters.cos()])
        loss = loss + state[0].square()
    return loss


def implicit(u, rate, trips):
    for _ in range(trips):
        guess, change = u, u.new_ones([])
        while change > 1e-3:
            better = u + 0.2 * (rate * guess.roll(1)).sin() / (1 + rate.square())
            guess, change = better, (better - guess).abs().max()
        u = 0.9 * guess
    return u


def snapshots(u, rate, trips):
    kept = [u]
    for t in range(4 * trips):
        u = u + 0.1 * rate.sin() * (u.roll(1) - u)
        if t % 3 == 0:
            kept.append(u)
            if t % 2 == 0:
                kept.append(u * u)
    return torch.stack(kept)


SIMULATORS = {
    snapshots: [(40,), (40,)],
    substeps: [(2,), (2,)],
    implicit: [(70,), (70,)],
    recurrence: [(), ()],
    gravity: [(19, 3), (19,)],
    waves: [(7, 21), (7, 21)],
    filtering: [(3, 3), (12, 3)],
    pivoting: [(4, 4), (4,)],
    rotating: [(10, 3, 3), (3,)],
    wide_cell: [(9, 40), (40, 120)],
}


@pytest.mark.parametrize("function", SIMULATORS)
def test_simulator_matches_eager_as_machine_code(function):
    makers = [lambda n=n: (*(leaf(*x) for x in SIMULATORS[function]), n) for n in (10, 1, 12)]
    assert_parity(function, *makers, build=source, tolerance=1e-6)
    text = bytecode(function, *makers[0]())
    assert "# runs as machine code" in text and "no machine code" not in text, text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_in_registers_may_end_in_any_part_of_a_vector(dtype):
    def swing(u):
        x = torch.ones_like(u)
        for _ in range(12):
            x = x + 0.1 * (x * u).sin()
        return x

    lanes = llvm.vector_bytes() // dtype.itemsize
    for size in range(lanes + 1, 2 * lanes):
        u = leaf(size).to(dtype)
        slopes = [torch.autograd.grad(f(u).square().sum(), u) for f in (source(swing), swing)]
        torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-5)


def padded(mode, widths):
    def step(x, w):
        y = F.pad(x, widths, mode=mode)
        return y[..., :5, :9] * y[..., -5:, -9:].cos()

    return step


def with_diagonal(x, w):
    y = x[0].clone()
    y[0].diagonal().copy_(w[0, 0, 0, :1].expand(5))
    return x * y


def with_mask(x, w):
    y = x * 2
    y[y > 0.5] = 0.25
    return y


def interpolated(x, w):
    table, place = w.flatten(), 40 * x.sigmoid() - 3
    low = place.floor().long().clamp(0, 34)
    return torch.lerp(table[low], table[low + 1], (place - low).tanh())


def cells(x, n):
    return (x * 7).long() % n


def put(accumulate):
    def step(x, w):
        rows = (cells(x[0, 0, 0, 0], 5) + torch.arange(3)) % 5
        return x.index_put((rows % 3, rows // 3, -1 - rows), w[0, 0, 0, :, None], accumulate)

    return step


def put_in_a_part(x, w):
    y = x * 2
    y[1].index_add_(1, cells(x[0, 0, 0, :2], 5), x[2, :, 3:].cos())
    return y


STEPS = {
    "gather": lambda x, w: x.gather(3, cells(x, 9)) + x.gather(0, cells(x[:1, :1], 3)),
    "scatter": lambda x, w: x.scatter(2, cells(x[:2, :, :1], 5), x[1:, :, 3:4].cos()),
    "scatter add": lambda x, w: x.scatter_add(-1, cells(x[..., :4], 9), x[..., 5:].cos()),
    "two indices": lambda x, w: x[:, cells(x[0, :, :1, 0], 2), -cells(x[0, 0, :, 0], 5)],
    "embedding": lambda x, w: x + F.embedding(cells(x[0, 0, :2, 0], 30), x.view(30, 9)).sum(0),
    "put in a part": put_in_a_part,
    "put": put(False),
    "put and add": put(True),
    "interpolation": interpolated,
    "ints": lambda x, w: x * torch.where(cells(x, 4) > 1, 2 - cells(x, 3) * 2, -(x > 0).long()),
    "ranges": lambda x, w: x * torch.arange(4, -14, -2) / 9 + torch.arange(9, dtype=x.dtype),
    "int of a float": lambda x, w: x * (int(x.sum() * 3) % 3) / 3,
    "max": lambda x, w: x.max(2, keepdim=True).values * x.min(0)[0] + x.min(-1)[1][..., None] / 9,
    "argmax": lambda x, w: x * x.argmax(1, keepdim=True) + x.transpose(0, 3).argmin() / 99,
    "prod": lambda x, w: x * x.prod(1, keepdim=True) + x[0, 0, :, 0].prod(),
    "cumprod": lambda x, w: x.detach().cumprod(2) * x,
    "variance": lambda x, w: x * x.var(0, correction=0) + x.std() * x.std(-1, keepdim=True),
    "log_prob": lambda x, w: torch.distributions.Normal(x, 1 + x * x).log_prob(x.sin()),
    "mask": with_mask,
    "conv1d": lambda x, w: F.conv1d(x[0], w[0, 0, :, None].expand(3, 5, 3)[:1], padding=1) + x,
    "conv2d": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], padding=1),
    "depthwise": lambda x, w: F.conv2d(x, w[:, :1], padding=2, dilation=2, groups=2),
    "wide padding": lambda x, w: F.conv2d(x, w[..., :2], padding=(3, 2))[..., 1:6, 2:11],
    "circular": padded("circular", (1, 2, 2, 1)),
    "reflect": padded("reflect", (3, 1, 0, 4)),
    "replicate": padded("replicate", (3, 1, 2, 0)),
    "flip": lambda x, w: x.flip(-1) * x.flip(1, 2).cos(),
    "repeat": lambda x, w: x[0].repeat(3, 1, 2, 2)[:, :, 2:7, 4:13] * x.cos(),
    "cumsum": lambda x, w: x.cumsum(-1) / 3 + x.cumsum(2) / 3,
    "layer norm": lambda x, w: F.layer_norm(x, (9,), w[0, 0].flatten(), w[1, 1].flatten()),
    "plain layer norm": lambda x, w: F.layer_norm(x, (9,)) * x.cos(),
    "diagonal": with_diagonal,
    "distances": lambda x, w: x + torch.cdist(x[0, 0], x[1, 1])[:, :1] + w[0, 0].trace(),
    "log sigmoid": lambda x, w: F.logsigmoid(3 * x),
    "tests": lambda x, w: x.cos() if (x > 0.99).any() or (x > -2).all() else x,
}


@pytest.mark.parametrize("name", STEPS)
def test_operator_has_machine_code(name):
    step = STEPS[name]

    def repeated(x, w):
        for _ in range(10):
            x = 0.5 * x + (step(x, w) / 3).sin()
        return x

    def arguments():
        return leaf(3, 2, 5, 9), leaf(2, 2, 3, 3)

    assert_parity(repeated, arguments, build=source, tolerance=1e-6)
    assert "no machine code" not in bytecode(repeated, *arguments())


# Seed 5 writes to tensors that its branches swap, and so is not staged.
@pytest.mark.parametrize("seed", [*range(5), *range(6, 13)])
def test_random_loop(seed, tmp_path):
    random_loops.check(seed, tmp_path)


def test_with_avx2_forced():
    if llvm.vector_bytes() != 64:
        pytest.skip("the other tests have used this processor's only instruction set")
    paths = os.pathsep.join(map(str, sys.path))
    subprocess.run(
        [sys.executable, Path(random_loops.__file__), "12", "18"],
        env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "PYTHONPATH": paths},
        check=True,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "rsqrt", "sign"]
)
def test_elementary_function(name, dtype):
    function = getattr(torch, name)

    def each_row(rows):
        results = []
        for row in rows:
            results.append(function(row))
        return torch.stack(results)

    rows = data(12, 37, dtype=dtype) * torch.logspace(-8, 3, 12, dtype=dtype)[:, None]
    rows[0, :6] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-40])
    # An angle too large to reduce makes the code give up, so the second call has none.
    for x in (rows, rows.nan_to_num(0, 0, 0), rows * 1e20):
        limits = torch.finfo(dtype)
        got, want = source(each_row)(x), function(x)
        torch.testing.assert_close(got, want, rtol=6 * limits.eps, atol=limits.tiny, equal_nan=True)
    assert "# runs as machine code" in bytecode(each_row, rows)


def test_sums_and_saved_carries_take_no_pass_of_their_own():
    def decay(x, rates):
        for _ in range(10):
            x = (x * rates[0] + rates[1]) * x + rates[2] * x.abs()
        return x.sum()

    x, rates = leaf(512) / 9, leaf(3) / 9
    assert_parity(decay, lambda: (leaf(512) / 9, leaf(3) / 9), build=source)
    text = torch_anf.explain(decay, x, rates).stages["kernels"]
    forward, backward = text.split("{ %0")[1:]
    assert forward.count(" for ") == 1
    assert backward.count(" for ") <= 2  # A long sum is made of short ones.


def test_a_long_loop_outgrows_its_lists():
    for trips in (10, 40_000, 11):
        x, rate = leaf(), leaf()
        results = [f(x, rate, trips) for f in (source(recurrence), recurrence)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y, rate) for y in results))


def test_inner_loops_outgrow_their_lists():
    def nested(x, rate, counts):
        for count in counts:
            for _ in range(count.item()):
                for _ in range(count.item() % 7):
                    x = x + 0.001 * (rate * x).cos()
                x = x * 0.999
        return x

    compiled = source(nested)
    for counts in ([1] * 10, [0, 3, 2000, 0, 0, 7, 1, 1, 300, 0], [0] * 10):
        x, rate = leaf(3), leaf(3)
        results = [f(x, rate, torch.tensor(counts)).sum() for f in (compiled, nested)]
        torch.testing.assert_close(*results)
        slopes = (torch.autograd.grad(y, (x, rate), materialize_grads=True) for y in results)
        torch.testing.assert_close(*slopes)


def test_a_signal_stops_an_endless_inner_loop():
    def spinning(x, limits):
        for limit in limits:
            while x < limit:
                x = (x + 1).clamp(max=20)
        return x

    def stop(*_):
        raise KeyboardInterrupt

    compiled, x, limits = source(spinning), torch.zeros(()), torch.arange(12.0)
    assert compiled(x, limits) == 11
    assert "no machine code" not in bytecode(spinning, x, limits)
    before = signal.signal(signal.SIGALRM, stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            compiled(x, limits * 10)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert compiled(x, limits) == 11


def test_a_new_size_makes_no_new_code(caplog):
    compiled = source(gravity)
    with caplog.at_level(logging.DEBUG, "torch_anf"):
        for count in (9, 10, 33, 64, 3):
            if count == 33:
                caplog.clear()
            q, mass = leaf(count, 3), leaf(count)
            results = [f(q, mass, 10).sum() for f in (compiled, gravity)]
            torch.testing.assert_close(*(torch.autograd.grad(y, (q, mass)) for y in results))
    assert not caplog.messages


@pytest.mark.parametrize("wrong", [4, -5, 2**40])
def test_an_index_out_of_range_raises_as_in_eager(wrong):
    def walk(x, picks):
        for _ in range(10):
            x = x[picks].sin()
        return x

    compiled, x = source(walk), data(4, 3)
    with pytest.raises(IndexError, match=r"(?s)out of bounds.*test_machine_code.py"):
        compiled(x, torch.tensor([0, 1, wrong, 2]))
    picks = torch.tensor([3, -4, 1, 1])
    torch.testing.assert_close(compiled(x, picks), walk(x, picks))


@pytest.mark.parametrize("wrong", [4, -1, 2**40])
def test_a_gather_out_of_range_raises_as_in_eager(wrong):
    def walk(x, picks):
        for _ in range(10):
            x = x.gather(0, picks).sin()
        return x

    with pytest.raises(RuntimeError, match=r"(?s)out of bounds.*test_machine_code.py"):
        source(walk)(data(4), torch.tensor([0, 1, wrong, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scans_and_casts_of_special_values(dtype):
    def scanned(xs):
        found = []
        for x in xs:
            parts = *x.max(0), *x.min(0), x.argmax(), x.var(), x.prod(), x[0].long()
            found.append(torch.stack([part.double() for part in parts]))
        return torch.stack(found)

    inf, nan = float("inf"), float("nan")
    rows = [[0.1, 0.1, 0.1], [-2.5, 3, 3], [1, nan, nan], [2, inf, -inf], [100, 101, 102]]
    compiled = source(scanned)
    assert "no machine code" not in bytecode(scanned, torch.tensor(rows * 3, dtype=dtype))
    for more in [], [[1e17, 0, 1]], [[nan, 0, 1]]:  # The last two are left to the VM.
        xs = torch.tensor(rows * 3 + more, dtype=dtype)
        torch.testing.assert_close(compiled(xs), scanned(xs), rtol=1e-6, atol=1e-9, equal_nan=True)


def test_a_matrix_that_stops_being_positive_definite_raises_as_in_eager():
    def shrink(a, trips):
        for _ in range(trips):
            a = a - 0.05 * torch.eye(2) + 0 * torch.linalg.cholesky(a)
        return a

    compiled = source(shrink)
    with pytest.raises(torch.linalg.LinAlgError, match=r"(?s)positive-definite.*test_machine_code"):
        compiled(torch.eye(2), 30)
    torch.testing.assert_close(compiled(torch.eye(2), 10), shrink(torch.eye(2), 10))


def swapped(a, b, trips):
    for _ in range(trips):
        a, b = b, a
    return a, b


def lagging(a, b, trips):
    for _ in range(trips):
        a, b = (a + b).sin(), a
    return a, b


def seldom_changed(a, b, trips):
    for _ in range(trips):
        b = b.cos()
        if b.sum() > 100:
            a = a * b
    return a, b


def same_twice(a, b, trips):
    for _ in range(trips):
        a = b = (a + b).sin()
    return a, b


def last_row(a, b, trips):
    row = b[0]
    for t in range(trips):
        row = a[t % 3]
    return row


@pytest.mark.parametrize("function", [swapped, lagging, seldom_changed, same_twice, last_row])
@pytest.mark.parametrize("make", [leaf, data])
def test_results_share_memory_as_in_eager(function, make):
    makers = [lambda n=n: (make(3, 2), make(3, 2), n) for n in (10, 11, 1)]
    assert_parity(function, *makers, build=source)


def test_a_loop_that_has_no_machine_code_says_why():
    def sorting(x):
        for _ in range(10):
            x = x.sort().values.sin()
        return x

    assert "# no machine code for sort" in bytecode(sorting, data(4))


def test_without_llvm_the_vm_runs_the_loop_after_one_warning(monkeypatch):
    def forget():
        llvm._binding.cache_clear()
        llvm.compile_module.cache_clear()

    monkeypatch.setitem(sys.modules, "llvmlite", None)
    forget()
    try:
        with pytest.warns(RuntimeWarning, match="without machine code") as caught:
            assert_parity(lagging, lambda: (leaf(5), leaf(5), 10), build=source)
    finally:
        forget()
    assert len(caught) == 1


def test_an_inner_loop_passes_from_the_vm_to_machine_code():
    def filling(x, kicks, ends):
        table, row = kicks * 2, 0
        for end in ends:
            while row < end.item():
                x = (x + kicks[row]).sin()
                table[row] = x * x
                row += 1
            x = x.sort().values / 2
        return x, table

    ends = torch.tensor([0, 1, 3, 6, 10, 10, 15, 30, 31, 39])
    assert "runs as machine code" in bytecode(filling, leaf(4), leaf(40, 4), ends)
    assert_parity(filling, lambda: (leaf(4), leaf(40, 4), ends), build=source)
