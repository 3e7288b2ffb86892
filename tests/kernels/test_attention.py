"""Attention's own kernel, against PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from support import bytecode, data, leaf, source


def attend(q, k, v, is_causal, scale=None):
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)


def assert_like_eager(q, k, v, *options):
    seen = []
    dout = data(*q.shape, dtype=q.dtype)
    for function in (source(attend), attend):
        out = function(q, k, v, *options)
        seen.append([out, *torch.autograd.grad(out, (q, k, v), dout)])
    tolerance = 2e-5 if q.dtype == torch.float32 else 1e-12
    torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert seen[0][0].squeeze().stride() == seen[1][0].squeeze().stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(64, 64, 32), (70, 19, 5), (3, 125, 20), (1, 1, 2)]
)
def test_values_and_gradients(queries, keys, width, is_causal, dtype):
    q = leaf(2, queries, 3, width, dtype=dtype).transpose(1, 2)
    k, v = leaf(2, 3, keys, width, dtype=dtype), leaf(1, 3, keys, width, dtype=dtype)
    arguments = q, k, v.expand(2, -1, -1, -1), is_causal, 0.3 if is_causal else None
    has_kernel = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert ("aten _scaled" not in bytecode(attend, *arguments)) == has_kernel
    assert_like_eager(*arguments)


@pytest.mark.parametrize("extreme", [1e4, float("nan")])
def test_an_extreme_query_affects_only_its_own_row(extreme):
    q, k, v = (data(1, 1, 40, 8) for _ in range(3))
    q[0, 0, 7] *= extreme
    got = source(attend)(q, k, v, False)
    torch.testing.assert_close(got, (q @ k.mT / 8**0.5).softmax(-1) @ v, equal_nan=True)


def test_long_sequences_are_left_to_aten():
    assert "aten _scaled" in bytecode(attend, *(leaf(1, 1, 600, 4) for _ in range(3)), True)
