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


# Each takes two [rows, 4, 3] tensors, a [4, 4] weight and an index for each row.
TINY_STEPS = (
    lambda a, b, w, i: a @ (b.mT @ a) / 4,
    lambda a, b, w, i: torch.einsum("zui,uv->zvi", a, w),
    lambda a, b, w, i: a * (a * b).sum(2, keepdim=True) + b[:, :1],
    lambda a, b, w, i: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b, w, i: torch.stack([a[..., 2], b[..., 0] * a[..., 1], b[..., 1]], 2),
    lambda a, b, w, i: (a.reshape(-1, 4) @ w).view_as(a),
    lambda a, b, w, i: (a.view(-1, 3, 1) @ b.view(-1, 1, 3)).sum(1).view_as(a),
    lambda a, b, w, i: torch.where(a[..., :1] > 0, a, b),
    lambda a, b, w, i: a * (b * w[:, :1]).mean(0),
    lambda a, b, w, i: a[i[0]] - b[i[1] - len(b)],
    lambda a, b, w, i: a.index_select(0, i[1]) * b,
    lambda a, b, w, i: a.index_add(0, i.t().contiguous()[:, 0], b),
    lambda a, b, w, i: torch.zeros_like(a).scatter_add(0, i[1, :, None, None].expand_as(a), a * b),
    lambda a, b, w, i: a + b.permute(2, 1, 0).contiguous().permute(2, 1, 0),
)


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_of_tiny_matrices_match_eager_at_any_count_of_rows(seed):
    choose = random.Random(seed)
    steps = [(choose.choice(TINY_STEPS), choose.randrange(i + 1)) for i in range(6)]
    dtype = choose.choice([torch.float32, torch.float64])

    def chain(x, w, index):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other], w, index).sin().contiguous())
        return values[-1].square().sum() + (values[3] * x).sum()

    compiled = source(chain)
    threads = torch.get_num_threads()
    torch.set_num_threads(1 + seed % 3)
    try:
        for rows in (300, 257, 33, 2, 1500):
            x, w = leaf(rows, 4, 3).to(dtype), leaf(4, 4).to(dtype) / 2
            index = torch.randint(rows, (2, rows))
            results = []
            for f in (compiled, chain):
                loss = f(x, w, index)
                slope = torch.autograd.grad(loss, x, create_graph=True)[0]
                again = torch.autograd.grad(slope.square().mean(), (x, w), materialize_grads=True)
                results.append((loss, slope, *again))
            for got, want in zip(*results):
                error = (1e-3 if dtype == torch.float32 else 1e-10) * want.abs().max().item()
                torch.testing.assert_close(got, want, rtol=0, atol=error)
    finally:
        torch.set_num_threads(threads)


def messages(nodes, turns, source, target):
    turned = (turns @ nodes[source].unsqueeze(2)).squeeze(2)
    return torch.zeros_like(nodes).index_add(0, target, turned.tanh())


def test_message_passing_is_one_kernel():
    index = torch.randint(50, (400,))
    code = bytecode(messages, leaf(50, 3), leaf(400, 3, 3), index, index.flip(0))
    assert "fused {index; bmm; tanh; index_add}" in code


@pytest.mark.parametrize(("which", "index"), [(0, 50), (0, -51), (1, 50), (1, -1)])
def test_a_bad_index_raises_eagers_error_with_its_line(which, index):
    args = leaf(50, 3), leaf(400, 3, 3), torch.randint(50, (400,)), torch.randint(50, (400,))
    compiled = source(messages)
    good, args[2 + which][399] = args[2 + which][399].item(), index
    with pytest.raises((IndexError, RuntimeError)) as expected:
        messages(*args)
    line = messages.__code__.co_firstlineno + 1 + which
    with pytest.raises(expected.type, match=f"(?s)out of.*test_row_blocks.py:{line}"):
        compiled(*args)
    args[2 + which][399] = good
    torch.testing.assert_close(compiled(*args), messages(*args))
