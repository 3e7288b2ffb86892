"""vmap inside compiled code: its options, its misuse, and paths that differ between samples."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, bytecode, data, leaf, may_fall_back, source
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import torch_anf


def looped(f):
    """The reference where PyTorch's vmap refuses: it maps the first argument alone."""
    return lambda xs, *rest: torch.stack([f(x, *rest) for x in xs])


def assert_same_as_a_loop(f, *makers):
    compiled = source(lambda xs, *rest: vmap(lambda x: f(x, *rest))(xs))
    assert_parity(looped(f), *makers, build=lambda _: compiled)


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("build", [source, backend])
def test_trees_of_dimensions(build):
    def f(pair, table, scale):
        return {"sum": pair[0] * scale + pair[1].sum(), "row": (table["w"] @ pair[0], scale + 1)}

    mapped = vmap(f, in_dims=((1, 0), {"w": None}, None), out_dims={"sum": 1, "row": (0, None)})
    assert_parity(
        lambda *args: mapped(*args),
        lambda: ((leaf(3, 4), leaf(4, 2)), {"w": leaf(5, 3)}, leaf()),
        build=build,
    )


def test_batch_sizes_that_vary_share_a_program():
    def f(xs, w):
        return vmap(lambda x: torch.tanh(w @ x).sum())(xs)

    assert_parity(f, *[lambda n=n: (leaf(n, 3), leaf(2, 3)) for n in (4, 5, 6, 1)], build=source)


def test_a_shared_weight_makes_one_product():
    code = bytecode(source(vmap(lambda x, w: torch.tanh(x @ w), (0, None))), data(8, 3), data(3, 4))
    assert code.count("mm") == 1 and "bmm" not in code and "loop" not in code


@pytest.mark.parametrize("chunk_size", [1, 2, 9])
def test_chunks(chunk_size):
    def f(x):
        return vmap(torch.sin, 1, 1, chunk_size=chunk_size)(x), jacrev(torch.cos, chunk_size=4)(x)

    assert_parity(f, lambda: leaf(2, 3), build=source)


def test_a_sample_without_dimensions_has_no_say_in_promotion():
    def f(scalar, vector, count):
        return (
            scalar * vector,
            vector > scalar,
            count * scalar.float(),
            scalar.float() + count.double(),
        )

    args = data(4), data(3, dtype=torch.float32), torch.tensor(3)
    mapped = vmap(f, (0, None, None))
    want = [torch.stack(ys) for ys in zip(*(f(x, *args[1:]) for x in args[0]))]
    assert_close(list(source(mapped)(*args)), want)


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
def test_each_sample_has_its_own_indices(in_dims):
    def f(x, i):
        written = x.index_put((i,), x[:2] * 2, accumulate=True)
        return x[i], x[:, i, i], x[i, :, i], x.index_select(1, i), written, F.embedding(i, x[0])

    def make():
        x, i = leaf(4, 3, 3, 3), torch.randint(3, (4, 2))
        return x if in_dims[0] == 0 else leaf(3, 3, 3), i if in_dims[1] == 0 else i[0]

    assert_parity(vmap(f, in_dims), make, build=source)


def test_a_row_past_one_table_is_not_read_from_the_next():
    with pytest.raises(IndexError):
        source(vmap(F.embedding))(torch.tensor([[3], [0]]), data(2, 3, 4))


def test_writes_to_intermediates():
    def f(x):
        y = x.clone()
        y[0] = x[1] * 3
        y.masked_fill_(y < 0, 0.5)
        return y.mul_(x)

    assert_parity(vmap(f), lambda: leaf(4, 3), build=source)


def test_a_result_that_is_a_view_of_the_argument():
    assert_parity(vmap(lambda x: x[1:]), lambda: leaf(4, 3), build=source)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Flatten()],
        lambda: [nn.ConvTranspose2d(2, 2, 2, groups=2), nn.AvgPool2d(2), nn.SiLU(), nn.Flatten()],
        lambda: [nn.Flatten(2), nn.RMSNorm(25), nn.Linear(25, 4), nn.Softmax(1), nn.Flatten()],
    ],
)
@pytest.mark.parametrize("shares_weights", [True, False])
def test_gradients_of_each_sample_can_be_differentiated(layers, shares_weights):
    model = nn.Sequential(*layers()).double()
    names = [name for name, _ in model.named_parameters()]

    def loss(weights, x, label):
        return F.cross_entropy(functional_call(model, dict(zip(names, weights)), x), label)

    def by_loop(weights, xs, labels):
        own = [weights if shares_weights else [w[i] for w in weights] for i in range(3)]
        return [torch.stack(x) for x in zip(*map(grad(loss), own, xs, labels))]

    def make():
        weights = [leaf(*[3] * (not shares_weights), *w.shape) for w in model.parameters()]
        return weights, leaf(3, 2, 2, 5, 5), torch.randint(4, (3, 2))

    compiled = source(vmap(grad(loss), (None if shares_weights else 0, 0, 0)))
    assert_parity(by_loop, make, build=lambda _: compiled)


def test_the_gradient_of_a_layer_norms_weight_depends_on_its_statistics():
    """Eager's own vmap takes them for constants, so finite differences are the reference."""

    def loss(w, b, x):
        return F.layer_norm(x, (3,), w, b).sin().sum()

    compiled = source(vmap(grad(loss, (0, 1, 2)), (None, None, 0)))
    assert torch.autograd.gradgradcheck(compiled, (leaf(3), leaf(3), leaf(2, 2, 3)), fast_mode=True)
    assert torch.autograd.gradcheck(compiled, (leaf(3), leaf(3), leaf(2, 2, 3)))


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return x**3 * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, dout):
        x, w = ctx.saved_tensors
        return dout * x * w, dout * x.cos()  # No true gradient, so that its use shows.


def test_a_function_keeps_its_backward():
    assert_parity(vmap(Cube.apply, (0, None)), lambda: (leaf(4, 3), leaf(3)), build=source)


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(3, dtype=x.dtype),
        lambda x: torch.randint(2, 9, (3,)),
        lambda x: torch.randn_like(x),
        lambda x: torch.empty_like(x).uniform_(),
        lambda x: x.new_zeros(3).normal_(),
        lambda x: F.dropout(x, 0.5),
        lambda x: vmap(lambda y: y + torch.rand(()), randomness="different")(x),
    ],
)
def test_draws(draw, randomness):
    f = vmap(lambda x: x * draw(x) + draw(x), randomness=randomness)
    assert_parity(f, lambda: leaf(4, 3), build=source)


def into_shared(x):
    return torch.zeros(3, dtype=x.dtype).add_(x)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: vmap(torch.add)(x, x[1:]),
        lambda x: vmap(torch.sin, in_dims=2)(x),
        lambda x: vmap(torch.sin, in_dims=(0, 0))(x),
        lambda x: vmap(torch.sin, in_dims=None)(x),
        lambda x: vmap(torch.sin, out_dims=None)(x),
        lambda x: vmap(torch.sin, out_dims=3)(x),
        lambda x: vmap(torch.sin, randomness="other")(x),
        lambda x: vmap(lambda x: 1.0)(x),
        lambda x: vmap(torch.rand_like)(x),
        lambda x: vmap(into_shared)(x),
        lambda x: jacrev(torch.sin, argnums=1)(x),
        lambda x: jacfwd(torch.sin)(x.long()),
        lambda x: jvp(torch.sin, (x,), (x[0],)),
        lambda x: jvp(torch.sin, x, x),
        lambda x: jvp(torch.ones_like, (x,), (x,), strict=True),
    ],
)
def test_misuse_raises_what_pytorch_raises(misuse):
    with pytest.raises(Exception) as eager:
        misuse(data(4, 3))
    with pytest.raises(eager.type) as compiled:
        source(misuse)(data(4, 3))
    assert str(compiled.value) == str(eager.value)


@may_fall_back
def test_a_write_to_a_sample_reaches_the_batch():
    assert_parity(vmap(lambda x: x.mul_(2).sin()), lambda: data(4, 3), build=torch_anf.compile)


def test_a_sample_that_escapes_is_refused():
    def f(xs):
        kept = []
        vmap(lambda x: kept.append(x.sin()) or x)(xs)
        return kept[0]

    with pytest.raises(torch_anf.UnsupportedError, match="escaped"):
        source(f)(data(4, 3))


# Control flow


def rollout(h, w):
    for i in range(12):
        h = torch.tanh(w @ h + i / 10) if w.sum() > 0 else h.sin() * w[0]
    return h


@pytest.mark.parametrize(
    "transform", [lambda f: f, jacrev, jacfwd, lambda f: hessian(lambda *x: f(*x).sum())]
)
def test_paths_that_all_samples_share(transform):
    f = vmap(transform(rollout), (0, None))
    assert_parity(
        f, lambda: (leaf(4, 2), leaf(2, 2)), lambda: (leaf(4, 2), leaf(2, 2)), build=source
    )


def root(a, w):
    if a < 0:
        return -a.square() * w
    x, trips = a.sqrt() + w * w, 0
    while (x * x - a).abs() > 1e-3:
        x, trips = (x + a / x) / 2, trips + 1
    return x * trips


@pytest.mark.parametrize(
    "f", [root, grad(root), jacfwd(root), grad(grad(lambda *x: root(*x).sin()))]
)
def test_each_sample_takes_its_own_path(f):
    """The root of an idle sample would be NaN, and its loop would never end."""
    assert_same_as_a_loop(
        f,
        lambda: (values(2, -3, 900, 1), values(2)[0].detach().requires_grad_()),
        lambda: (values(-2, -3, -1, -1), leaf()),
    )


def test_paths_that_differ_are_masked():
    code = bytecode(source(vmap(root, (0, None))), data(5), data())
    assert "each_sample" not in code and "where" in code


def test_an_idle_sample_reads_no_index_of_its_own():
    def walk(x, table):
        i, total = (x[0] * 0).long() + x[1].long(), x[0]
        while i < 4:
            total, i = total * table[i], i + 1
        return total

    batch = lambda: values([0.5, 0], [1.5, 3], [2.5, 7])  # noqa: E731
    assert_same_as_a_loop(walk, lambda: (batch(), leaf(4)))


def halve(x, w):
    return x * w if x.abs().sum() < 1 else halve(x / 2, w).sin() + x


def test_each_sample_recurses_to_its_own_depth():
    assert_same_as_a_loop(halve, lambda: (values([0.1, 0.2], [3, 4], [-9, 1]), leaf(2)))


def test_nested_paths():
    def f(xs, w):
        return vmap(root, (0, None))(xs, w)

    compiled = source(vmap(f, (0, None)))
    make = lambda: (values([2, -3], [-1, -2], [50, 4]), leaf())  # noqa: E731
    assert_parity(looped(looped(root)), make, build=lambda _: compiled)


def test_each_sample_builds_its_own_list():
    def f(x):
        steps = [x]
        while x.sum() < 5:
            x = x * 2
            steps.append(x)
        return steps[-1] * len(steps)

    assert_same_as_a_loop(f, lambda: values([1, 2], [0.1, 0.2], [7, 1]))


def test_any_sample_may_raise():
    def checked(x):
        if x < 0:
            raise ValueError("negative")
        return x.sqrt()

    compiled = source(vmap(checked))
    assert_close(compiled(torch.tensor([1.0, 4.0])), torch.tensor([1.0, 2.0]))
    with pytest.raises(ValueError, match="negative"):
        compiled(torch.tensor([1.0, -4.0]))


def test_vmap_inside_a_loop():
    def f(xs, w):
        for _ in range(12):
            xs = xs - 0.1 * vmap(grad(lambda x: torch.tanh(w @ x).sum()))(xs)
        return xs

    assert_parity(f, lambda: (leaf(4, 3), leaf(2, 3)), build=source)
