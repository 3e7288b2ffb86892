"""The rules of operators that only CUDA runs.

Each operator gets a stand-in kernel for the CPU, with the real one's arguments and results. Eager
then differentiates it by PyTorch's own formula, which our rule must match.
"""

import functools

import pytest
import torch
from support import assert_parity, backend, data, leaf, source
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

aten = torch.ops.aten
both_routes = pytest.mark.parametrize("build", [source, backend], ids=["source", "backend"])


def attend(causal, q, k, v, bias, dropout, is_causal, seed, scale):
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.size(3) ** -0.5) + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(~causal(q.size(2), k.size(2))._materialize(), -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed.sum())))
    return (scores.softmax(3) * (draws >= dropout) / (1 - dropout)) @ v, scores.logsumexp(3).float()


def attend_backward(causal, dout, out, q, k, v, bias, *options):
    inputs = (q, k, v) if bias is None else (q, k, v, bias)
    # A kernel runs below autograd, which would leave torch.autograd.grad nothing to follow.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in inputs]
            again = attend(causal, *[*inputs, None][:4], *options)[0]
        torch.testing.assert_close(again, out)
        return torch.autograd.grad(again, inputs, dout)


def new_seed(dropout, *shape):
    return torch.randint(1000, shape) if dropout else torch.zeros(shape, dtype=torch.int64)


def flash(q, k, v, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    seed = new_seed(dropout, 2)
    out, sums = attend(causal_lower_right, q, k, v, None, dropout, is_causal, seed, scale)
    seeds = seed.to(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, sums, None, None, q.size(2), k.size(2), *seeds, q.new_empty(0)


def flash_backward(dout, q, k, v, out, sums, *rest, scale=None):
    *lengths, dropout, is_causal, seed, _ = rest
    assert lengths == [None, None, q.size(2), k.size(2)] and sums.shape == q.shape[:3]
    options = dropout, is_causal, seed.long(), scale
    return attend_backward(causal_lower_right, dout, out, q, k, v, None, *options)


def efficient(q, k, v, bias, keeps_sums, dropout=0.0, is_causal=False, *, scale=None):
    seed = new_seed(dropout)
    out, sums = attend(causal_upper_left, q, k, v, bias, dropout, is_causal, seed, scale)
    return out, sums, seed, torch.full((), -1)


def efficient_backward(dout, q, k, v, bias, out, sums, seed, offset, *rest, scale=None):
    dropout, wanted, is_causal = (*rest, False)[:3]
    assert offset == -1 and sums.shape == q.shape[:3]
    options = dropout, is_causal, seed, scale
    found = attend_backward(causal_upper_left, dout, out, q, k, v, bias, *options)
    return tuple(x if want else None for x, want in zip((*found, None), wanted))


def cudnn(q, k, v, bias, keeps_sums, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    out, sums, *seeds = efficient(q, k, v, bias, keeps_sums, dropout, is_causal, scale=scale)
    return out, sums[..., None], None, None, q.size(2), k.size(2), *seeds, None


def cudnn_backward(dout, q, k, v, out, sums, seed, offset, bias, *rest, scale=None):
    *lengths, dropout, is_causal = rest
    assert lengths == [None, None, q.size(2), k.size(2)]
    rest = sums[..., 0], seed, offset, dropout, [True] * 3, is_causal
    return efficient_backward(dout, q, k, v, bias, out, *rest, scale=scale)


def convolve(x, weight, padding, stride, dilation, groups, *flags):
    return torch.conv2d(x, weight, None, stride, padding, dilation, groups)


def convolve_transposed(x, weight, padding, extra, stride, dilation, groups, *flags):
    return torch.conv_transpose2d(x, weight, None, stride, padding, extra, groups, dilation)


def rms_norm(x, shape, weight, eps):
    rstd = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * rstd * (1 if weight is None else weight), rstd


@pytest.fixture(scope="module", autouse=True)
def stand_in_kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (flash, efficient, cudnn):
            name = f"_scaled_dot_product_{kernel.__name__}_attention"
            library.impl(name, kernel, "CPU")
            library.impl(f"{name}_backward", globals()[f"{kernel.__name__}_backward"], "CPU")
        library.impl("cudnn_convolution", convolve, "CPU")
        library.impl("cudnn_convolution_transpose", convolve_transposed, "CPU")
        library.impl("_fused_rms_norm", rms_norm, "CPU")
        yield


def by_flash(q, k, v, bias, **options):
    return aten._scaled_dot_product_flash_attention(q, k, v, **options)[0]


def by_efficient(q, k, v, bias, **options):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, **options)[0]


def by_cudnn(q, k, v, bias, **options):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, **options)[0]


def heads(make_bias=lambda *shape: None, key_heads=2):
    keys = leaf(1, key_heads, 3, 2), leaf(1, key_heads, 3, 2)
    return leaf(1, 2, 2, 2), *keys, make_bias(1, 2, 2, 3)


ATTENTION = {
    "flash": (by_flash, heads),
    "flash with shared keys": (by_flash, functools.partial(heads, key_heads=1)),
    "efficient": (by_efficient, heads),
    "efficient with a mask": (by_efficient, functools.partial(heads, data)),
    "efficient with a learned bias": (by_efficient, functools.partial(heads, leaf)),
    "cudnn": (by_cudnn, heads),
    "cudnn with a mask": (by_cudnn, functools.partial(heads, data)),
}


@both_routes
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_backward_repeats_the_dropout(build, name):
    kernel, make = ATTENTION[name]

    def gradients(f):
        torch.manual_seed(0)
        args = make()
        wrt = [x for x in args if x is not None and x.requires_grad]
        return torch.autograd.grad(f(*args).sum(), wrt), torch.rand(1)

    def f(*args):
        return kernel(*args, dropout_p=0.3, is_causal=True, scale=0.4).sin()

    torch.testing.assert_close(gradients(build(f)), gradients(f))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_has_a_second_derivative(name, is_causal):
    kernel, make = ATTENTION[name]
    compiled = source(lambda *args: kernel(*args, is_causal=is_causal))
    assert gradcheck(compiled, make()) and gradgradcheck(compiled, make())


def test_second_derivative_through_dropout_is_refused():
    q, *rest = heads()
    out = source(lambda *args: by_flash(*args, dropout_p=0.5))(q, *rest)
    (slope,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="_scaled_dot_product_flash_attention_backward"):
        slope.sum().backward()


@both_routes
def test_cudnn_convolutions(build):
    def f(x, weight):
        shared = [2, 1], [1, 1], 2, False, True, False
        y = aten.cudnn_convolution(x, weight, [1, 0], *shared)
        return aten.cudnn_convolution_transpose(y.sin(), weight, [1, 0], [1, 0], *shared)

    assert_parity(f, lambda: (leaf(2, 4, 5, 4), leaf(6, 2, 3, 2)), build=build)


@pytest.mark.parametrize("make_weight", [leaf, lambda *shape: None], ids=["weight", "none"])
def test_fused_rms_norm(make_weight):
    compiled = source(lambda x, weight: aten._fused_rms_norm(x, [2, 3], weight, 0.1))
    args = leaf(2, 2, 3), make_weight(2, 3)
    assert gradcheck(compiled, args) and gradgradcheck(compiled, args)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_fused_cell_matches_the_cpu_module(kind, has_bias):
    cell, x, h, c = kind(3, 4, has_bias).double(), leaf(2, 3), leaf(2, 4), leaf(2, 4)

    def fused(x, h, c):
        gates, biases = (x @ cell.weight_ih.T, h @ cell.weight_hh.T), (cell.bias_ih, cell.bias_hh)
        if kind is torch.nn.GRUCell:
            return aten._thnn_fused_gru_cell(*gates, h, *biases)[0]
        return torch.cat(aten._thnn_fused_lstm_cell(*gates, c, *biases)[:2])

    want = cell(x, h) if kind is torch.nn.GRUCell else torch.cat(cell(x, (h, c)))
    got, wrt = source(fused)(x, h, c), [x, h, c, *cell.parameters()]
    grads = [torch.autograd.grad(y.sin().sum(), wrt, allow_unused=True) for y in (got, want)]
    torch.testing.assert_close((got, grads[0]), (want, grads[1]))
