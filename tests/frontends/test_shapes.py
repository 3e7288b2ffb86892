"""Dynamic sizes and numbers: one recording must serve every value."""

import functools
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, compilations, data, leaf

dynamic = functools.partial(backend, dynamic=True)


@pytest.fixture(autouse=True)
def log_compilations(caplog):
    caplog.set_level(logging.INFO, logger="torch_anf")


SIZE_PROGRAMS = {
    "view": lambda x: x.view(x.shape[0] * 2, -1).sin(),
    "size as a factor": lambda x: x / x.shape[1] * x.numel(),
    "square root": lambda x: x / math.sqrt(x.shape[1]) + x * x.shape[0] ** -0.5,
    "slices": lambda x: x[: x.shape[0] // 2, 1:-1].exp(),
    "last row": lambda x: x[x.shape[0] - 1] * x[-2],
    "remainder": lambda x: F.pad(x, (0, 3 - x.shape[1] % 3)).cos(),
    "factories": lambda x: x * torch.arange(x.shape[1]) + torch.ones(x.shape[0], 1),
    "batched product": lambda x: x[None].expand(2, -1, -1) @ x.t()[None].expand(2, -1, -1),
    "interpolate": lambda x: F.interpolate(x[None, None], scale_factor=2.0),
    "dropout": lambda x: F.dropout(x.t(), 0.3),
    "extremes": lambda x: x * torch.sym_max(x.shape[0], x.shape[1]),
    "returned size": lambda x: (x * 2, torch.full((), x.shape[0] + 1)),
}


@pytest.mark.parametrize("name", SIZE_PROGRAMS)
def test_one_recording_serves_every_size(name, caplog):
    makers = [functools.partial(leaf, *shape) for shape in [(5, 6), (7, 10), (9, 8)]]
    assert_parity(SIZE_PROGRAMS[name], *makers, build=dynamic)
    assert len(compilations(caplog)) == 1


INT_PROGRAMS = {
    "factor": lambda x, n: x * n + n // 2,
    "index": lambda x, n: x[n].sin(),
    "length": lambda x, n: x[:n].sin(),
    "window": lambda x, n: x[n : n + 2].sin(),
    "repeats": lambda x, n: x.repeat(n, 1).sin(),
    "shift": lambda x, n: x.roll(n, 0).sin(),
    "returned": lambda x, n: (x.sin(), torch.arange(n + 1)),
}


@pytest.mark.parametrize("name", INT_PROGRAMS)
def test_int_argument(name):
    makers = [lambda n=n: (leaf(9, 3), n) for n in (2, 3, 5, 4, 3)]
    assert_parity(INT_PROGRAMS[name], *makers)


FLOAT_PROGRAMS = {
    "arithmetic": lambda x, r: x * (1 - r) / (r + 2) + r**2,
    "alpha": lambda x, r: torch.add(x, x.sin(), alpha=r),
    "exponent": lambda x, r: x.abs() ** r,
    "fill": lambda x, r: x * torch.full_like(x, r),
    "math": lambda x, r: x * math.cos(r) * math.sqrt(r),
}


@pytest.mark.parametrize("name", FLOAT_PROGRAMS)
def test_changing_float_compiles_twice_at_most(name, caplog):
    assert_parity(FLOAT_PROGRAMS[name], *[lambda r=r: (leaf(3), r / 7) for r in range(1, 7)])
    assert len(compilations(caplog)) <= 2


def test_tensor_passed_as_a_number():
    assert_parity(lambda x, t: x * torch.full_like(x, t), *[lambda: (leaf(3), data())] * 3)


def test_float_that_an_operator_needs_as_a_constant():
    def f(x, p):
        return F.layer_norm(F.dropout(x, p), (8,), eps=p)

    assert_parity(f, *[lambda p=p: (leaf(4, 8), p) for p in (0.1, 0.3, 0.6, 0.3)])


DATA_PROGRAMS = {
    "mask": lambda x: x[x > 0].exp(),
    "mean of a mask": lambda x: x[x > 0].sum() / (x[x > 0].shape[0] + 1),
    "nonzero": lambda x: x[(x > 0).nonzero()[:, 0]] * 2,
    "item": lambda x: x * x.detach().sum().item(),
    "count": lambda x: x.sum() * torch.ones((x > 0).sum().item()),
}


@pytest.mark.parametrize("name", DATA_PROGRAMS)
def test_sizes_and_numbers_that_depend_on_data(name, caplog):
    makers = [lambda: leaf(8), lambda: leaf(8), lambda: (-leaf(8).abs()).detach().requires_grad_()]
    assert_parity(DATA_PROGRAMS[name], *makers)
    assert len(compilations(caplog)) == 1


def test_arithmetic_on_a_changing_float_is_pythons():
    def f(x, span):
        return x * int(span // 0.1), x + (span + 1e17) * 3 % 64, x * round(span) + span % -1.5

    assert_parity(f, *(lambda span=span: (leaf(3), span) for span in (2.5, 3.5, 1.0)))
