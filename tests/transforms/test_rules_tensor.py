"""The rules of tensor operators against eager PyTorch, to third order."""

import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import torch_anf

INF, NAN = math.inf, math.nan


def real(*shape, low=-1.0, high=1.0):
    return lambda: torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def positive(*shape):
    return real(*shape, low=0.5, high=2.0)


def complex_(*shape):
    return lambda: torch.randn(shape, dtype=torch.complex128)


def given(values):
    dtype = torch.promote_types(torch.tensor(values).dtype, torch.float64)
    return lambda: torch.tensor(values, dtype=dtype)


@dataclass
class Case:
    fn: Any
    inputs: tuple
    order: int = 3
    # The same function in other operators, where eager's derivative is missing or wrong.
    reference: Any = None


def case(fn, *inputs, **options):
    return Case(fn, inputs, **options)


def edge(fn, *values):
    """At a tie or a singularity only the first derivative has a convention."""
    return Case(fn, tuple(map(given, values)), order=1)


def each(names, module=torch):
    return lambda *xs: [getattr(module, name)(*xs) for name in names.split()]


def running_product(x):
    products = [x[0]]
    for row in x[1:]:
        products.append(products[-1] * row)
    return torch.stack(products)


def distances(a, b, p):
    return torch.linalg.vector_norm(a[:, None] - b, p, -1)


def replace_strided(x, src):
    copy = x.clone()
    copy.view(-1)[torch.tensor([[1, 3], [2, 4]])] = src
    return copy


def shared_transpose(x, y):
    flipped = x.exp().t()
    return flipped @ y, flipped.sin()


def bags(weight, samples):
    def reduced(rows, reduce):
        return torch.stack([reduce(bag, 0) for bag in rows.split([1, 4])])

    rows = weight[IDS]
    weighted = rows * samples[:, None]
    return reduced(weighted, torch.sum), reduced(rows, torch.mean), reduced(rows, torch.amax)


def embedding_bags(weight, samples):
    offsets = torch.tensor([0, 1])
    ends = torch.tensor([0, 1, 5])
    return (
        F.embedding_bag(IDS, weight, offsets, mode="sum", per_sample_weights=samples),
        F.embedding_bag(IDS, weight, ends, mode="mean", include_last_offset=True),
        F.embedding_bag(IDS, weight, offsets, mode="max"),
    )


ROWS = torch.tensor([2, 0, 2])
CELLS = torch.tensor([[0, 2, 2], [1, 0, 2]])
IDS = torch.tensor([2, 0, 3, 2, 1])
MASK = torch.tensor([True, False, True])
HOLOMORPHIC = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh"
    " tanh asinh atanh sigmoid sinc neg"
)
CHOICES = "maximum minimum fmax fmin clamp_min clamp_max copysign atan2"
TIES = [[1.0, 3.0, 3.0], [0.0, 0.0, -2.0]]
ORDERS = (1, 2, 0.5, 1.5, 3, -1, INF, -INF)

CASES = {
    # Copies
    "copy": case(lambda a, b: (a.clone().copy_(b), a.clone().fill_(b[0])), real(2, 3), real(3)),
    "casts": case(lambda x, z: (x.to(z.dtype) * z, z.real * z.imag), real(3), complex_(3)),
    "draws": case(lambda x: x * x.clone().normal_() + x.sigmoid().bernoulli(), real(4)),
    # Arithmetic
    "arithmetic": case(each("add sub rsub mul div pow"), positive(2, 3), positive(3)),
    "complex arithmetic": case(each("add sub mul div pow"), complex_(2, 3), complex_(3)),
    "mixed arithmetic": case(each("add sub mul div pow"), positive(3), complex_(2, 1)),
    "numbers": case(lambda x: (2 - x, 2 / x, x / 3, 2**x, x**2, x**1, x**0, x**-1.5), positive(3)),
    "complex numbers": case(
        lambda z, x: (z * 2j, z / (1 + 1j), z ** (1 + 2j), x**1j, 2j**z, z.add(x, alpha=1j)),
        complex_(3),
        positive(3),
    ),
    "three operands": case(
        lambda a, b, c: (
            a.addcmul(b, c, value=2j),
            a.addcdiv(b, c, value=3),
            a.lerp(b, c),
            a.lerp(b, 0.5j),
        ),
        complex_(2, 3),
        complex_(3),
        complex_(2, 1),
    ),
    "remainders": case(each("fmod remainder"), real(5, low=-9, high=9), positive(5)),
    "rounded division": case(lambda a, b: a.div(b, rounding_mode="floor"), real(3), positive(3)),
    "rounding": case(each("floor ceil trunc round frac sign sgn angle"), real(3, low=-9, high=9)),
    "ldexp and frexp": case(lambda a, b: (a.ldexp(b), a.frexp()[0]), real(3), real(3)),
    "complex parts": case(each("abs sgn angle conj conj_physical view_as_real"), complex_(3)),
    "complex from parts": case(each("complex polar"), positive(2, 3), real(3)),
    "view_as_complex": case(torch.view_as_complex, real(3, 2)),
    "choices": case(each(CHOICES), real(2, 3), real(3)),
    "masks": case(lambda a, b: (a.where(MASK, b), a.masked_fill(MASK, b)), real(2, 3), real()),
    "power at zero": edge(torch.pow, [0.0, 0.0, 0.0, 0.0, -2.0], [0.0, 1.0, 2.0, -1.0, 2.0]),
    "number power at zero": edge(lambda x: x**0 + x**1 + x**2 + 0**x, [0.0, 2.0]),
    "signs at zero": edge(each("abs sgn angle"), [0j, 1j]),
    "rounding under an infinite slope": edge(lambda x: x.round().sqrt(), [0.1, 2.0]),
    "nan_to_num": edge(torch.nan_to_num, [NAN, INF, -INF, 1.0]),
    "clamp on its bounds": edge(lambda x: x.clamp(0, 1), [-1.0, 0.0, 1.0, 2.0, NAN]),
    "clamp with crossed bounds": edge(
        torch.clamp, [[0.0], [1.0], [2.0], [3.0]], [1.0, 1.0, 2.0], [2.0, 1.0, 1.0]
    ),
    **{
        f"{name} at ties": edge(
            getattr(torch, name), [1.0, NAN, 0.0, NAN, 0.0], [1.0, 0.0, NAN, NAN, 0.0]
        )
        for name in CHOICES.split()
    },
    # Elementary and special functions
    "elementary": case(each(HOLOMORPHIC + " deg2rad rad2deg"), real(3, low=0.1, high=0.9)),
    "complex elementary": case(each(HOLOMORPHIC + " acosh"), complex_(4)),
    "acosh": case(torch.acosh, real(3, low=1.5, high=3)),
    "two arguments": case(each("atan2 hypot logaddexp logaddexp2"), real(2, 3), real(3)),
    "special": case(
        each(
            "erf erfc erfcx erfinv ndtri log_ndtr gammaln digamma i0 i0e i1 i1e entr logit",
            torch.special,
        ),
        real(3, low=0.1, high=0.9),
    ),
    "gamma family": case(
        lambda x: (
            x.polygamma(2),
            (x + 1).mvlgamma(3),
            torch.special.zeta(2.5, x),
            torch.igamma(x.new_full((), 2), x),
        ),
        positive(3),
    ),
    "weighted logarithms": case(each("xlogy xlog1py", torch.special), real(2, 3), positive(3)),
    "xlogy at zero": edge(torch.xlogy, [0.0, 0.0, 0.0, 1.0], [0.0, -1.0, 2.0, 0.0]),
    "removable singularities": edge(each("sinc i0e i1 i1e", torch.special), [0.0, 1.0]),
    "logit out of range": edge(torch.logit, [-1.0, 0.0, 0.5, 1.0, 2.0]),
    "logit clamped": edge(lambda x: x.logit(0.25), [0.0, 0.25, 0.5, 0.75, 2.0]),
    # Reductions
    "whole reductions": case(each("sum mean prod max min median var std nansum"), real(2, 3)),
    "reductions": case(
        lambda x: each("sum mean amax amin logsumexp var std var_mean std_mean")(x, (0, -1)),
        real(2, 3, 2),
    ),
    "kept dimensions": case(
        lambda x: (
            x.sum(1, True),
            x.prod(0, True),
            x.var(1, correction=0, keepdim=True),
            x.aminmax(dim=0, keepdim=True),
        ),
        real(2, 3),
    ),
    "complex reductions": case(
        lambda z: each("mean prod var std cumsum cumprod logsumexp")(z, 1), complex_(2, 3)
    ),
    "reductions of a scalar": case(
        lambda x: each("sum mean amax prod cumsum cumprod logcumsumexp sort max")(x, 0), real()
    ),
    "empty reductions": case(lambda x: each("sum prod cumsum cumprod")(x, 1), real(2, 0)),
    "scans": case(lambda x: each("cumsum cumprod cummax cummin")(x, 0), real(5, 2)),
    "logcumsumexp": case(
        lambda z: z.logcumsumexp(0).exp(), complex_(5, 2), reference=lambda z: z.exp().cumsum(0)
    ),
    "logcumsumexp far apart": edge(lambda x: x.logcumsumexp(0), [-INF, -900.0, 0.0, -INF, 900.0]),
    "products with zeros": case(
        lambda x: (x.cumprod(0), x.prod(0)),
        given([[2.0, 0.0, 0.0], [0.0, 3.0, 0.0], [3.0, 0.0, 0.0], [0.5, 2.0, 4.0]]),
        reference=lambda x: (running_product(x), running_product(x)[-1]),
    ),
    "extrema at ties": edge(lambda x: (x.amax(1), x.max(), x.aminmax(dim=1), x.median()), TIES),
    "max with NaN": edge(torch.max, [1.0, NAN, NAN]),
    "amax with NaN": edge(lambda x: x.amax(1), [[1.0, NAN], [1.0, 2.0]]),
    "nansum with NaN": edge(torch.nansum, [1.0, NAN]),
    "std of a constant": edge(lambda x: x.std(1), [[2.0, 2.0], [1.0, 3.0]]),
    "norms": case(lambda x: [torch.linalg.vector_norm(x, p, 1) for p in ORDERS], real(2, 3)),
    "complex norms": case(lambda z: [torch.linalg.vector_norm(z, p) for p in ORDERS], complex_(3)),
    "norms at zero": edge(
        lambda x: [torch.linalg.vector_norm(x, p, 1) for p in ORDERS if p != -1],
        [[0.0, 0.0, 0.0], [2.0, -2.0, 0.0]],
    ),
    "dist": case(lambda a, b: a.dist(b, 3), real(2, 3), real(3)),
    "cdist": case(
        lambda a, b: (
            torch.cdist(a, b, 1.5),
            torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"),
        ),
        real(2, 3),
        real(4, 3),
        reference=lambda a, b: (distances(a, b, 1.5), distances(a, b, 2)),
    ),
    "pdist": case(
        torch.pdist, real(3, 2), reference=lambda x: (x[[0, 0, 1]] - x[[1, 2, 2]]).norm(dim=1)
    ),
    # Views
    "shapes": case(
        lambda x: (
            x.view(-1),
            x.squeeze(),
            x.unsqueeze(-1),
            x.expand(2, 2, 4, 3),
            x.repeat(2, 1, 3, 2),
        ),
        real(2, 1, 3),
    ),
    "orders": case(
        lambda x: (
            x.permute(1, -1, 0),
            x.mT,
            x.flip(0, 2),
            x.roll((1, -1), (1, 2)),
            x.roll(5),
            x.rot90(),
            x.tril(),
            x.triu(1),
        ),
        real(2, 3, 4),
    ),
    "parts": case(
        lambda x: (
            x[-1],
            x[:, 1::2],
            x[1:, :-1],
            x.diagonal(1),
            x.unfold(1, 3, 1),
            x.trace(),
            x.diag_embed(1),
            F.pad(x, (2, -1)),
        ),
        real(3, 4),
    ),
    "replaced parts": case(
        lambda x, y: (
            x.select_scatter(y, 1, -1),
            x.slice_scatter(y[:, None], 1, 2, 3),
            x.diagonal_scatter(y, 1),
        ),
        real(3, 4),
        real(3),
    ),
    "pieces": case(lambda x: (x.split(2, 1), x.split([1, 2])[1], x.unbind(1)[2]), real(3, 5)),
    "joins": case(
        lambda a, b, none: (torch.cat([a, none, b, a], -1), torch.stack([a, b], -1)),
        real(2, 3),
        complex_(2, 3),
        real(0),
    ),
    "as_strided": case(
        lambda x: (
            x.as_strided((2, 3), (1, 1), 2),
            x[2:5].as_strided((3, 2), (2, 1), 1),
            x[3:].as_strided((2,), (2,)),
            x.expand(2, 8).as_strided((3,), (2,)),
        ),
        real(8),
    ),
    "as_strided_scatter": case(
        lambda x, src: x.as_strided_scatter(src, (2, 2), (1, 2), 1),
        real(3, 3),
        real(2, 2),
        reference=replace_strided,
    ),
    # Indexing
    "reads": case(
        lambda x: (
            x[ROWS],
            x[:, CELLS],
            x.gather(0, CELLS),
            x.index_select(1, ROWS),
            x.take(CELLS),
        ),
        real(3, 3),
    ),
    "writes": case(
        lambda x, y: (
            x.index_put((ROWS[:2],), y[0]),
            x.index_put((ROWS,), y[0], True),
            x.scatter_add(0, CELLS, y),
            x.scatter(0, CELLS[:1], y[:1]),
            x.index_copy(0, ROWS[:2], y),
            x.index_add(0, ROWS[::2], y, alpha=2),
            x.index_fill(1, ROWS, y[0, 0]),
            x.put(CELLS, y, True),
            x.masked_scatter(MASK, y),
        ),
        real(3, 3),
        real(2, 3),
    ),
    "reducing writes": case(
        lambda x, y: [
            (
                x.scatter_reduce(0, CELLS, y, how, include_self=keep),
                x.index_reduce(0, ROWS[::2], y, how, include_self=keep),
            )
            for how in ("mean", "amax")
            for keep in (True, False)
        ],
        real(3, 3),
        real(2, 3),
    ),
    "reducing writes at ties": edge(
        lambda x, y: x.scatter_reduce(0, ROWS, y, "amax"), [1.0, 5.0, 2.0], [2.0, 0.0, 2.0]
    ),
    "embedding": case(lambda w: F.embedding(CELLS, w, padding_idx=1), real(4, 2)),
    "embedding scaled by frequency": case(
        lambda w: F.embedding(ROWS, w, scale_grad_by_freq=True),
        real(3, 2),
        reference=lambda w: (w.detach() + (w - w.detach()) / w.new_tensor([[1], [1], [2]]))[ROWS],
    ),
    "embedding bags": case(embedding_bags, real(4, 2), real(5), reference=bags),
    "sorting": case(
        lambda x: (
            x.sort(0),
            x.topk(2),
            x.kthvalue(2),
            x.mode(),
            x.max(1),
            x.min(0, True),
            x.median(1),
        ),
        real(3, 4),
    ),
    # Products
    "matrices": case(
        lambda a, b, c: (a @ b.T, a.T @ b, c.addmm(a, b.T, beta=2j, alpha=3j)),
        complex_(2, 3),
        complex_(2, 3),
        complex_(2),
    ),
    "batches": case(
        lambda a, b, c: (
            a @ b.mT,
            a.mT @ b,
            c.baddbmm(a, b.mT, alpha=2),
            c.addbmm(a, b.mT, beta=2),
        ),
        complex_(4, 2, 3),
        complex_(4, 2, 3),
        complex_(2),
    ),
    "vectors": case(
        lambda m, u, v: (m @ u, v.addmv(m, u, alpha=2j), m.addr(u, v, beta=2), u @ v, u.vdot(v)),
        complex_(3, 3),
        complex_(3),
        complex_(3),
    ),
    "transpose shared by two results": case(shared_transpose, real(2, 3), real(2, 4)),
    "bilinear": case(F.bilinear, real(2, 3), real(2, 4), real(5, 3, 4)),
    # Losses
    "soft margin": case(
        # Targets other than 1 and -1 tell whether the second derivative squares them.
        lambda x: [
            F.soft_margin_loss(x, x.new_tensor([[1, -1, 0.5], [-2, 0, 1]]), reduction=how)
            for how in ("none", "mean", "sum")
        ],
        real(2, 3),
    ),
}


def derivatives(fn, inputs, order):
    """Each order's dout is a variable of the next, which tests the operators that rules call."""
    variables = [x.clone().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    values = [y for y in tree_leaves(fn(*variables)) if y.is_floating_point() or y.is_complex()]
    found = [values]
    for level in range(1, order + 1):
        douts = [torch.randn(y.shape, dtype=y.dtype, requires_grad=True) for y in values]
        live = [i for i, y in enumerate(values) if y.requires_grad]
        gradients = [None] * len(variables)
        if live:
            gradients = torch.autograd.grad(
                [values[i] for i in live],
                variables,
                [douts[i] for i in live],
                create_graph=level < order,
                allow_unused=True,
            )
        values = [torch.zeros_like(x) if g is None else g for g, x in zip(gradients, variables)]
        # Past the first order, whether a zero is None depends on how a formula is written.
        found.append(list(gradients) if level == 1 else values)
        variables += douts
    return found


def compile_strictly(fn, inputs):
    graph = make_fx(fn)(*(x.detach().requires_grad_() for x in inputs))
    return torch_anf.compile(graph, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_eager(name):
    spec = CASES[name]
    torch.manual_seed(0)
    inputs = [make() for make in spec.inputs]

    def flat(*xs):
        return tree_leaves(spec.fn(*xs))

    got = derivatives(compile_strictly(flat, inputs), inputs, spec.order)
    want = derivatives(spec.reference or spec.fn, inputs, spec.order)
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7, equal_nan=spec.order == 1)


def test_a_linear_layers_weight_gradient_is_contiguous():
    x, weight = torch.randn(4, 3), torch.randn(5, 3, requires_grad=True)
    y = compile_strictly(lambda x, weight: F.linear(x, weight), [x, weight])(x, weight)
    assert torch.autograd.grad(y.sum(), weight)[0].is_contiguous()


def test_a_scattered_product_is_refused():
    def fn(x, y):
        return x.scatter_reduce(0, ROWS, y, "prod")

    inputs = [torch.zeros(3), torch.zeros(3)]
    with pytest.raises(torch_anf.UnsupportedError):
        derivatives(compile_strictly(fn, inputs), inputs, 1)
