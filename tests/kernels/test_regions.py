"""Regions are interpreted at first, and then run as machine code. Nobody must be able to tell."""

import logging

import pytest
import torch
from support import assert_parity, bytecode, leaf, source

from torch_anf._capture import llvm

pytestmark = pytest.mark.skipif(llvm.vector_bytes() == 0, reason="this processor has no FMA")

SPECIAL = [0.0, -0.0, 1e-40, -1.0, 89.0, -104.0, 3e4, -2e7, 5e12, torch.inf, -torch.inf, torch.nan]


def functions(x, y):
    unary = x.exp(), x.expm1(), x.log(), x.log1p(), x.tanh(), x.sigmoid(), x.erf(), x.rsqrt()
    others = x.sin(), x.cos(), x.floor(), x**y, x**2.5, x.maximum(y), x < y, x.sign() / y
    return *unary, *others, (y * y).sum(0), y.mean(1), (y.t() * 2).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 13), (7, 37), (40, 3)])
def test_machine_code_has_the_interpreters_bits(dtype, shape, caplog):
    x, y = 5 * torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
    x.view(-1)[: len(SPECIAL)] = torch.tensor(SPECIAL)
    compiled = source(functions)
    llvm.compile_module.cache_clear()
    with caplog.at_level(logging.DEBUG, "torch_anf"):
        interpreted = compiled(x, y)
        assert "machine code" not in caplog.text
        again = compiled(x, y)
        assert caplog.text.count("machine code") == 1
    torch.testing.assert_close(again, interpreted, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(again, functions(x, y), equal_nan=True)


RARER = "tan asin acos atan sinh cosh atanh exp2 log2 log10 erfc lgamma round trunc frac isinf"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rarer_functions_fuse_and_keep_eagers_special_values(dtype):
    unary = [getattr(torch, name) for name in RARER.split()]
    binary = [torch.atan2, torch.hypot, torch.fmod, torch.remainder, torch.logaddexp]

    def every(x, y):
        return [f(x) for f in unary] + [f(x, y) for f in binary] + [x % -1.5, x.fmod(2)]

    values = torch.tensor([*SPECIAL, 0.5, 1.5, 2.5, -0.5, 0.3, -0.7, 3.0, 2.0**23 + 1], dtype=dtype)
    x, y = (z.contiguous() for z in torch.meshgrid(values, values, indexing="ij"))
    assert "aten" not in bytecode(every, x, y)
    compiled = source(every)
    for _ in range(2):
        torch.testing.assert_close(compiled(x, y), every(x, y), equal_nan=True)


def test_a_kernel_with_absent_gradients_reads_a_row_of_a_tensor_whose_size_varies():
    def f(a, v):
        for _ in range(10):
            a, v = (a * v).sort(0).values.sin(), v * a[0] + v
        return a

    assert_parity(f, *(lambda n=n: (leaf(n, 5), leaf(5)) for n in (3, 4)), build=source)


def test_an_absent_gradient_meets_no_infinity():
    def switching(x, y, scale, flags):
        for flag in flags:
            fresh = (y * scale).cos().sort().values
            x, y = (x * y + fresh, x) if flag > 0 else (x.sin() * y, x)
        return x

    # No trip uses its root, so the infinite slope of that must not count.
    def roots(x, y, flags):
        for flag in flags:
            x = x.sort().values
            root, x = (y - 1).sqrt(), x * y
            if flag > 0:
                x = x + root
        return x

    flags = torch.tensor([1.0, -1.0, -1.0] * 4)
    assert_parity(switching, lambda: (leaf(5), leaf(5), leaf(5), flags), build=source)
    ones = torch.ones(5, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(source(roots)(ones * 2, ones, -flags.abs()).sum(), ones)
    assert slope.tolist() == [26.0] * 5
