"""Kernels over many narrow rows run a row block at a time. Users must see no sign of that."""

import random

import pytest
import torch
from support import assert_parity, bytecode, leaf, source

STEPS = (
    lambda a, b, w, v: (a @ w + v).tanh(),
    lambda a, b, w, v: (a @ w.t()).sin() * b,
    lambda a, b, w, v: a * b - b,
    lambda a, b, w, v: a * (b * v).sum(1, keepdim=True) / 8,
    lambda a, b, w, v: (a @ v)[:, None].cos() * b,
    lambda a, b, w, v: a[:, 1:2] * b[:, -1:] + a,
    lambda a, b, w, v: torch.where(a > 0.1, a, -b),
    lambda a, b, w, v: a @ (w + b.t() @ a / len(a)) / 4,
    # Each of these reads rows other than its own.
    lambda a, b, w, v: a - b.mean(0),
    lambda a, b, w, v: a * b[0] + b[-1],
    lambda a, b, w, v: a + b.t().reshape(b.shape),
    lambda a, b, w, v: a + (b[1:] * a[:-1]).mean(),
)


def network(x, w, v):
    return ((x @ w + v).tanh() @ w.t()).square().mean()


def test_a_network_is_one_kernel_each_way():
    code = bytecode(network, leaf(2048, 32), leaf(32, 32), leaf(32))
    assert "fused {mm add; tanh; mm; pow.Tensor_Scalar mean}" in code
    assert sum(";" in line for line in code.splitlines()) == 2


@pytest.mark.parametrize(("rows", "width"), [(64, 32), (2048, 256)], ids=["short", "wide"])
def test_row_blocks_are_kept_for_what_they_speed_up(rows, width):
    assert "mm;" not in bytecode(network, leaf(rows, width), leaf(width, width), leaf(width))


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_match_eager(seed):
    choose = random.Random(seed)
    steps = [(choose.choice(STEPS), choose.randrange(i + 1)) for i in range(7)]
    rows, width = choose.choice([1024, 1537, 2001]), choose.choice([7, 24, 32])

    def chain(x, w, v):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other], w / 4, v).sin())
        return values[-1].mean(0), values[3] / rows

    threads = torch.get_num_threads()
    torch.set_num_threads(1 + seed % 3)
    try:
        assert_parity(
            chain, lambda: (leaf(rows, width), leaf(width, width), leaf(width)), build=source
        )
    finally:
        torch.set_num_threads(threads)


def test_a_long_float32_sum_stays_accurate():
    def total(x, v):
        return ((x * v).sum(1, keepdim=True) * x).sum(0)

    x, v = torch.full((1_000_000, 4), 0.1), torch.ones(4)
    assert ";" in bytecode(total, x, v)
    want = total(x.double(), v.double()).float()
    torch.testing.assert_close(source(total)(x, v), want, rtol=1e-6, atol=0)
