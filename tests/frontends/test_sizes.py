"""Once a size has varied, one more compilation serves every size, with the same fusion."""

import logging
import random
import re
import warnings

import parity
import pytest
import torch
import torch.nn.functional as F
from support import bytecode, compilations, data, leaf, lenient, plans, source
from torch.testing import assert_close

import torch_anf


@pytest.fixture(autouse=True)
def log_compilations(caplog):
    caplog.set_level(logging.INFO, logger="torch_anf")


def check(compiled, f, make, n):
    """Compares all that a caller can see, to second order."""
    seen = []
    for function in (f, compiled):
        torch.manual_seed(n)
        seen.append(parity.observe(function, make(n))[0])
    for what, want in seen[0].items():
        message = f"size {n}, {what}: {{}}".format
        assert_close(seen[1][what], want, rtol=1e-7, atol=1e-7, equal_nan=True, msg=message)


def network(x, a, b):
    return torch.tanh(F.silu(x @ a + 1) @ b).square().mean(0)


def pairs(x, y):
    both = (x[:, None] * y).reshape(-1, 2)
    return torch.cat([both, x[1:], F.pad(y, (0, 0, 1, 1))]).sin().cumsum(0)[::2].square()


def neighbours(x):
    distances = (x[:, None] - x).square().sum(-1).detach()
    i, j = (distances < 2).fill_diagonal_(False).nonzero().T
    terms = (x[i] - x[j]).square().sum(1).neg().exp()
    a, b = torch.triu_indices(len(x), len(x), 1)
    return x.new_zeros(len(x)).index_add(0, i, terms).tanh() + (x[a] * x[b]).sin().sum()


def pooled(x, group):
    sums = x.new_zeros(int(group.max()) + 1, x.size(1))
    return sums.scatter_add(0, group[:, None].expand_as(x), x).sin()


def attention(x, w):
    q, k, v = (x @ w).view(len(x), -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
    mixed = (q @ k.mT).softmax(-1) @ v
    return F.layer_norm(mixed.transpose(1, 2).flatten(2) + torch.arange(x.size(1))[:, None], (8,))


def recurrence(xs, w):
    h = xs.new_zeros(xs.size(1), 4)
    for x in xs:
        h = torch.tanh(h @ w + x)
    return h


def written(x):
    y = x * 2
    y[1:, 0] = x[:-1, 1].sin()
    return y.mul_(y.sum(0))


def rows(n):
    return (leaf(n, 4),)


PROGRAMS = {
    "network": (network, lambda n: (leaf(n, 4), leaf(4, 5), leaf(5, 3))),
    "row blocks": (network, lambda n: (leaf(73 * n, 16), leaf(16, 32), leaf(32, 16))),
    "sums_and_products": (pairs, lambda n: (leaf(n, 2), leaf(90 - n, 2))),
    "neighbours": (neighbours, lambda n: (leaf(n + 5, 2),)),
    "from_the_data": (pooled, lambda n: (leaf(2 * n, 3), torch.arange(2 * n) % n)),
    "attention": (attention, lambda n: (leaf(2 + n % 3, n, 5), leaf(5, 24))),
    "written": (written, lambda n: rows(n + 1)),
    "masked": (lambda x: (x[x[:, 0] > 0].sin() * x[x[:, 0] > 0]).sum(0), rows),
    "symmetric": (lambda x: (x + x.T).sin().amax(1), lambda n: (leaf(n, n),)),
    "reductions": (lambda x: x.logsumexp(0) + x.norm(dim=0) + x.var(0) + x.mean(), rows),
    "loss": (F.cross_entropy, lambda n: (leaf(n, 4), torch.arange(n) % 4)),
    "differences": (
        lambda x: torch.stack([x[2:] - x[:-2], x[1:-1]], 1).exp(),
        lambda n: rows(n + 2),
    ),
    "column_slice": (lambda x: x.sin().sum(0), lambda n: (leaf(n, 5)[:, :-1],)),
    "transposed": (lambda x: x.sin() * x[0], lambda n: (leaf(n, 5).T,)),
    "varying_gap": (lambda x: x.sin(), lambda n: (leaf(3, n + 2)[:, :2],)),
    "broadcast_input": (lambda x: x.sin().sum(1), lambda n: (leaf(1, 3).expand(n, 3),)),
}
ON_SOURCE = {
    "loop": (recurrence, lambda n: (leaf(9 + n, 2 + n % 5, 4), leaf(4, 4))),
    "int_argument": (lambda x, n: x.repeat(n, 1).view(n, -1).sin(), lambda n: (leaf(2, 3), n)),
}


@pytest.mark.parametrize("name", [*PROGRAMS, *ON_SOURCE])
def test_new_sizes_compile_nothing(name, caplog):
    f, make = (PROGRAMS | ON_SOURCE)[name]
    compiled = source(f)
    for n in (5, 9, 7):
        check(compiled, f, make, n)
    caplog.clear()
    for n in (2, 3, 16, 33, 64, 47):
        check(compiled, f, make, n)
    assert compilations(caplog) + plans(caplog) == []


@pytest.mark.parametrize("name", ["network", "sums_and_products", "written", "column_slice"])
def test_new_sizes_compile_nothing_behind_dynamo(name, caplog):
    f, make = PROGRAMS[name]
    compiled = lenient(f)
    for n in (5, 9, 7):
        check(compiled, f, make, n)
    caplog.clear()
    for n in (3, 16, 47):
        check(compiled, f, make, n)
    assert compilations(caplog) + plans(caplog) == []


@pytest.mark.parametrize("name", ["network", "sums_and_products", "masked", "loss", "transposed"])
def test_inputs_of_size_zero_and_one(name):
    f, make = PROGRAMS[name]
    compiled = source(f)
    for n in (5, 9, 1, 0, 2):
        check(compiled, f, make, n)


def chosen(count):
    return leaf(6, 3), torch.arange(6) < count, torch.arange(6) < 3


def shrinking(x, mask, _):
    """Its gradient copies a slice of the cotangent, and then writes over that slice."""
    out = x.new_zeros(6, 2, 3)
    for t in range(2):
        count = int(mask[t:].sum())
        out[:count, t] = x[:count].sin()
    return out[torch.arange(6).flip(0)].square()


def slope_of_the_chosen(x, mask, _):
    out = x.new_zeros(6, 3)
    out[mask] = x[mask.clone()].sin()
    energy = out.square().sum() + x[mask].prod(1).sum() + x[mask].cumsum(0).sin().sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0] * 2


BY_MASK = {
    "inner_gradient": slope_of_the_chosen,
    "chain": lambda x, mask, _: (x[mask].sin() @ x.T).tanh().sum(0) + x[mask].mean(),
    "returned": lambda x, mask, _: (x[mask].exp().T, torch.cat([x[mask], x]).softmax(0)),
    "normalised": lambda x, mask, _: F.layer_norm(x[mask], (3,), x[0], x[1]).logsumexp(0),
    "product_of_nothing": lambda x, mask, _: torch.addmm(x[0], x[mask].T, x[mask].cos()),
    "squeezed": lambda x, mask, _: x[mask].squeeze() * x[mask].squeeze(0).dim(),
    "sliced": lambda x, mask, _: x[: int(mask.sum())].sin() * 2,
    "sliced_by_tensors": lambda x, mask, other: x[mask.sum() - 1 : other.sum() + 2, 1:].sin(),
    "shrinking": shrinking,
    "narrowed": lambda x, mask, _: x.narrow(0, 0, mask.sum()).sin(),
    "counted": lambda x, mask, _: x.sum() * len(x[mask]) + x.new_ones(int(mask.sum()), 2).sum(),
}


@pytest.mark.parametrize("name", BY_MASK)
def test_data_may_give_a_size_of_zero_or_one(name):
    compiled = source(BY_MASK[name])
    for count in (3, 1, 0, 6, 1):
        check(compiled, BY_MASK[name], chosen, count)


def history_of_the_chosen(x, mask):
    h, states = x[mask], []
    for _ in range(12):
        h = (h + h.sum(0)).sin()
        states.append(h)
    return torch.stack(states)


def sums_of_segments(x, mask):
    ends, sums = (torch.arange(13) * mask.sum()) // 12, []
    for i in range(12):
        sums.append(x[ends[i] : ends[i + 1]].sin().sum(0))
    return torch.stack(sums)


@pytest.mark.parametrize("f", [history_of_the_chosen, sums_of_segments])
def test_a_loop_over_sizes_from_data_stays_a_loop(f, caplog):
    compiled = source(f)
    for count in (3, 5, 2, 6):
        check(compiled, f, lambda count: chosen(count)[:2], count)
    assert len(compilations(caplog)) == 1
    assert "loop(" in torch_anf.explain(compiled, *chosen(3)[:2]).stages["imported"]
    for count in (1, 0):
        check(compiled, f, lambda count: chosen(count)[:2], count)


def test_a_size_from_data_may_broadcast():
    def f(x, mask, other):
        product = x[mask] * x[other].sin()
        return product / len(product), len(x[mask])

    compiled = source(f)
    for count in (3, 1, 3):
        check(compiled, f, chosen, count)
        assert compiled(*chosen(count))[1] == count
    with pytest.raises(RuntimeError, match="must match the size"):
        compiled(*chosen(2))
    check(compiled, f, chosen, 3)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x, mask, _: x[mask][1].sin(), IndexError),
        (lambda x, mask, _: x[mask].amax(0), IndexError),
        (lambda x, mask, _: x.new_zeros(int(mask.sum()) - 1).sin(), RuntimeError),
    ],
)
def test_a_bad_size_raises_as_in_eager(f, error):
    compiled = source(f)
    check(compiled, f, chosen, 3)
    for function in (f, compiled):
        with pytest.raises(error):
            function(*chosen(0))
    check(compiled, f, chosen, 4)


def test_a_rule_that_needs_a_length_gets_a_plan_for_each():
    def f(x):
        return x.cumprod(0)

    compiled = source(f)
    for n in (5, 9, 7):
        check(compiled, f, rows, n)


def test_what_follows_a_mask_is_fused():
    text = bytecode(lambda x, mask, _: (x[mask].sin() * 2 + 1).tanh().sum(), *chosen(3))
    assert "fused {sin mul add tanh sum}" in text


def test_a_new_size_asks_python_nothing(monkeypatch):
    f, make = PROGRAMS["neighbours"]
    compiled = source(f)
    for n in (5, 9):
        check(compiled, f, make, n)
    monkeypatch.delattr("torch_anf._capture.host.infer")
    check(compiled, f, make, 20)


def test_random_views_and_sizes():
    """Shape functions on symbols, against ATen at sizes that they have not seen."""
    steps = [
        lambda x: x.transpose(0, -1),
        lambda x: x[1:],
        lambda x: x[::2],
        lambda x: x[-2:],
        lambda x: x[..., :-1],
        lambda x: x.flatten(),
        lambda x: x[None].expand(2, *x.shape),
        lambda x: x.sum(0, keepdim=True) * x,
        lambda x: torch.cat([x, x.cos()], -1),
        lambda x: x.reshape(-1, x.size(-1)).sin(),
        lambda x: x.flip(0) + x,
        lambda x: x[-1:].tanh() - x,
    ]
    for seed in range(12):
        program = random.Random(seed).choices(steps, k=4)

        def f(x, program=program):
            for step in program:
                x = step(x)
            return x.sin()

        compiled = source(f)
        for n in (9, 12, 7, 8, 33):
            check(compiled, f, lambda n: (leaf(n, 3, 45 - n),), n)


def test_the_log_names_the_line_and_the_value(caplog):
    settings = {"mode": "a"}

    def f(x):
        return x * 2 if settings["mode"] == "a" else x * 3

    compiled = source(f)
    compiled(data(3))
    compiled(data(4))
    settings["mode"] = "b"
    compiled(data(4))
    compiled(data(1))
    first, size, mode, one = compilations(caplog)
    assert "first call" in first
    assert "x changed its size in dimension 0 from 3 to 4" in size
    assert f"{__file__}:{f.__code__.co_firstlineno + 1}: mode changed from 'a' to 'b'" in mode
    assert "x.size(0) is 1" in one
    assert len(plans(caplog)) == 4


def test_the_log_names_the_line_that_looked_at_a_size(caplog):
    def f(x):
        return x.sin() if x.split(4)[0].size(0) > 2 else x

    compiled = source(f)
    for n in (5, 6, 9):
        compiled(data(n))
    line = f.__code__.co_firstlineno + 1
    assert f"{__file__}:{line}: x.size(0) is 9" in compilations(caplog)[-1]


def test_the_log_says_why_a_plan_is_made_again(caplog):
    compiled = source(lambda x, y: x.add_(1) + y)
    x = data(4)
    compiled(x[:2], data(4)[:2])
    compiled(x[:2], x[1:3])
    assert re.search(r"test_sizes.py:\d+: the way that arguments overlap", plans(caplog)[-1])


def test_a_function_that_keeps_compiling_warns_once():
    compiled = torch_anf.compile(lambda x, word: x * len(word))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(24):
            compiled(data(2), f"word {i}")
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert "word changed from 'word 15' to 'word 16'" in str(warning.message)
