"""The rules of neural-network operators, linear algebra and Fourier transforms, to third order.

The first derivative is compared with eager's, and each later one with a finite difference of the
one before, since PyTorch's own are missing or wrong for attention and the norms.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_anf

aten = torch.ops.aten
ROWS, IMAGE, VOLUME, SQUARE = (3, 4), (2, 4, 5, 4), (1, 2, 3, 4, 3), (2, 3, 3)
TALL, WIDE = (2, 4, 3), (3, 4)
LABELS = torch.tensor([2, -100, 0])
PIXEL_LABELS = torch.arange(40).reshape(2, 5, 4) % 4
CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 1.5], dtype=torch.float64)
# Its second row hides every key.
MASK = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 1]], dtype=torch.bool)


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def reductions(loss, **options):
    return each(*(partial(loss, reduction=r, **options) for r in ("none", "mean", "sum")))


def resize(mode, **options):
    return partial(F.interpolate, scale_factor=1.5, mode=mode, **options)


def batch_norm(training):
    def norm(x, weight, bias):
        statistics = CLASS_WEIGHTS.clone(), CLASS_WEIGHTS.clone()
        return F.batch_norm(x, *statistics, weight, bias, training, eps=0.1)

    return norm


def attention(**options):
    return partial(F.scaled_dot_product_attention, **options)


def sample(mode, padding_mode, align_corners):
    return partial(F.grid_sample, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


def positive(a):
    return a @ a.mH + torch.eye(a.shape[-1])


def dominant(a):
    return a + 4 * torch.eye(a.shape[-1])


def eigh(a):
    values, vectors = linalg.eigh(a + a.mH)
    return values, vectors * vectors.conj()


def eig(a):
    values, vectors = linalg.eig(a)
    return values, vectors * vectors.conj()


def svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, u @ vh, u * u.conj()


# Each is a function, then the shapes of its arguments.
NETWORK = {
    "piecewise": (each(F.relu, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.softshrink), ROWS),
    "smooth": (each(F.silu, F.mish, F.hardswish, F.logsigmoid, F.glu), ROWS),
    "gelu": (each(F.gelu, partial(F.gelu, approximate="tanh")), ROWS),
    "exponential": (each(F.selu, partial(F.celu, alpha=0.5), lambda x: F.softplus(x, 2, 1)), ROWS),
    "prelu": (F.prelu, ROWS, (4,)),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(-1)), ROWS),
    "running_log_sum": (lambda x: x.logcumsumexp(1), ROWS),
    "dropout": (lambda x: aten.native_dropout(x, 0.3, True)[0], ROWS),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (5, 4), w, b, 0.1), IMAGE, (5, 4), (5, 4)),
    "plain_norms": (lambda x: (F.layer_norm(x, (4,)), F.instance_norm(x)), IMAGE),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b, 0.1).mT, IMAGE, (4,), (4,)),
    "group_norm_channels_last": (lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), IMAGE),
    "group_statistics": (lambda x: aten.native_group_norm(x, None, None, 2, 4, 20, 2, 0.1), IMAGE),
    "batch_norm": (each(batch_norm(True), batch_norm(False)), IMAGE, (4,), (4,)),
    "weight_norm": (torch._weight_norm, ROWS, (3, 1)),
    "convolution": (partial(F.conv2d, stride=2, padding=1, groups=2), IMAGE, (6, 2, 3, 2), (6,)),
    "transposed_convolution": (
        partial(F.conv_transpose1d, stride=2, output_padding=1, dilation=2),
        *((2, 3, 4), (3, 2, 2), (2,)),
    ),
    "patches": (lambda x: F.fold(F.unfold(x, 2).sin(), (5, 4), 2), IMAGE),
    "pooling": (lambda x: (F.max_pool2d(x, 2, 1), F.avg_pool2d(x, 3, 2, 1)), IMAGE),
    "adaptive": (lambda x: (F.adaptive_max_pool3d(x, 2), F.adaptive_avg_pool3d(x, 2)), VOLUME),
    "padding": (lambda x: [F.pad(x, (1, 2, 2, 0), m) for m in ("reflect", "replicate")], IMAGE),
    "upsampling": (each(resize("nearest"), resize("bicubic", antialias=True)), IMAGE),
    "sample_linear": (sample("bilinear", "zeros", False), IMAGE, (2, 3, 2, 2)),
    "sample_cubic": (sample("bicubic", "reflection", True), IMAGE, (2, 3, 2, 2)),
    "sample_volume": (sample("bilinear", "reflection", False), VOLUME, (1, 2, 3, 2, 3)),
    "attention_causal": (attention(is_causal=True), (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)),
    "attention_masked_and_grouped": (
        attention(attn_mask=MASK, scale=0.7, enable_gqa=True),
        *((2, 4, 3, 2), (2, 2, 4, 2), (2, 2, 4, 2)),
    ),
    "mse": (reductions(F.mse_loss), ROWS, ROWS),
    "robust_losses": (each(F.huber_loss, partial(F.smooth_l1_loss, beta=0.7)), ROWS, ROWS),
    "nll": (reductions(F.nll_loss, target=LABELS, weight=CLASS_WEIGHTS), ROWS),
    "nll_2d": (partial(F.cross_entropy, target=PIXEL_LABELS), IMAGE),
    "bce": (lambda x, t: F.binary_cross_entropy(x.sigmoid(), t.sigmoid()), ROWS, ROWS),
    "bce_with_logits": (
        partial(F.binary_cross_entropy_with_logits, weight=CLASS_WEIGHTS, pos_weight=CLASS_WEIGHTS),
        *(ROWS, ROWS),
    ),
    "real_fft": (lambda x: (torch.fft.rfft2(x), torch.fft.rfft(x, dim=0)), ROWS),
    "lstsq": (lambda a, b: linalg.lstsq(a, b, driver="gels")[:2], TALL, (2, 4, 2)),
    "lstsq_of_a_vector": (lambda a, b: linalg.lstsq(a, b, driver="gelsd")[0], WIDE, (3,)),
}

REAL_OR_COMPLEX = {
    "determinants": (each(linalg.det, linalg.slogdet), SQUARE),
    "inverses": (lambda a: (linalg.inv(dominant(a)), linalg.pinv(dominant(a)[:, :2])), SQUARE),
    "solve": (lambda a, b: linalg.solve(dominant(a), b), SQUARE, (3,)),
    "solve_triangular": (
        lambda a, b: linalg.solve_triangular(dominant(a), b, upper=True, left=False),
        *(SQUARE, (2, 3)),
    ),
    "lu_solve": (lambda a, b: linalg.lu_solve(*linalg.lu_factor(dominant(a)), b), SQUARE, (3, 2)),
    "cholesky": (lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive(a))), SQUARE, WIDE),
    "lu": (lambda a, b: (linalg.lu(a)[1:], linalg.lu(b)[1:]), TALL, WIDE),
    "qr": (lambda a, b: (linalg.qr(a), linalg.qr(b)), TALL, WIDE),
    "householder": (lambda a, tau: linalg.householder_product(a / 2, tau / 2), TALL, (2, 2)),
    "eigh": (eigh, SQUARE),
    "eig": (eig, (3, 3)),
    "svd": (lambda a, b: (svd(a), svd(b)), TALL, WIDE),
    "spectra": (lambda a: (linalg.svdvals(a), linalg.eigvalsh(a + a.mH)), SQUARE),
    "matrix_exp": (lambda a: linalg.matrix_exp(a / 2), SQUARE),
    "cross": (linalg.cross, (2, 3), (1, 3)),
    "fft": (lambda x: (torch.fft.ifft2(x), torch.fft.irfft(x), torch.fft.irfft(x, 7)), ROWS),
}


def compiled(function, args):
    graph = make_fx(lambda *xs: tree_leaves(function(*xs)))(*args)
    return torch_anf.compile(graph, strict=True)


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def dot(xs, ys):
    return sum((as_real(x) * as_real(y)).sum() for x, y in zip(xs, ys))


def derivatives(function, args, directions):
    """A loss and its gradient, then the same for the slope of that loss along each direction."""
    args = [x.detach().requires_grad_() for x in args]
    torch.manual_seed(0)
    results = [as_real(y).flatten() for y in tree_leaves(function(*args))]
    value = sum((y + torch.arange(len(y))).sin().sum() for y in results)
    found = []
    for direction in [*directions, None]:
        gradient = torch.autograd.grad(
            value, args, create_graph=direction is not None, materialize_grads=True
        )
        found.append((value, gradient))
        value = direction and dot(gradient, direction)
    return found


def check_to_third_order(function, shapes, dtype):
    torch.manual_seed(0)
    args, step, *directions = ([torch.randn(s, dtype=dtype) for s in shapes] for _ in range(4))
    ours = compiled(function, [x.clone().requires_grad_() for x in args])
    here = derivatives(ours, args, directions)
    assert_close(here[0], derivatives(function, args, [])[0])

    size = 1e-6
    ahead, behind = (
        derivatives(ours, [x + signed * dx for x, dx in zip(args, step)], directions)
        for signed in (size, -size)
    )
    for order in (1, 2):
        difference = (ahead[order][0] - behind[order][0]) / (2 * size)
        assert_close(dot(here[order][1], step), difference, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", NETWORK)
def test_network_operator(name):
    function, *shapes = NETWORK[name]
    check_to_third_order(function, shapes, torch.float64)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=["real", "complex"])
@pytest.mark.parametrize("name", REAL_OR_COMPLEX)
def test_matrix_operator(name, dtype):
    function, *shapes = REAL_OR_COMPLEX[name]
    check_to_third_order(function, shapes, dtype)


def test_gradient_of_a_singular_determinant_is_the_cofactor_matrix():
    a = torch.tensor([[1.0, 2.0], [2.0, 4.0]], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(linalg.det, [a])(a), a)
    assert_close(gradient, a.new_tensor([[4.0, -2.0], [-2.0, 1.0]]))


def test_evaluation_gradient_uses_the_statistics_that_forward_used():
    def evaluate_then_train(x, mean, variance):
        evaluated = F.batch_norm(x, mean, variance, eps=1e-12)
        return evaluated, F.batch_norm(x, mean, variance, training=True, momentum=1.0)

    def arguments():
        return torch.randn(5, 2, requires_grad=True), torch.zeros(2), torch.full((2,), 4.0)

    args = arguments()
    evaluated, _ = compiled(evaluate_then_train, arguments())(*args)
    assert_close(torch.autograd.grad(evaluated.sum(), args[0])[0], torch.full((5, 2), 0.5))
