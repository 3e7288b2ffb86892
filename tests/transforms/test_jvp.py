"""Forward mode inside compiled code."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, backend, bytecode, data, leaf, may_fall_back, slow_except, source
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp

import torch_anf


def along(f):
    return lambda x, *rest: jvp(lambda x: f(x, *rest), (x,), (x.cos(),))[1]


def branches(x, w):
    for _ in range(12):
        x = (x * w).sin() if x.sum() > 0 else x.cos() + w
    return x


def halve(x, w):
    return x * w if x.abs().sum() < 0.5 else halve(x / 2, w).sin() + x


def closures(x, w):
    f = (lambda y: y * x.exp()) if x.sum() > 0 else (lambda y: y.sin() + x * w)
    for _ in range(10):
        w = f(w).tanh()
    return w


def collects(x, w):
    steps, h = [], torch.zeros_like(x)
    for i in range(12):
        h = torch.tanh(h * w + x * i)
        steps.append(h)
    return torch.stack(steps).sum(0)


def gradient(f):
    return grad(lambda *args: f(*args).square().sum())


@pytest.mark.parametrize("f", [halve, *slow_except([branches, closures, collects], ())])
@pytest.mark.parametrize(
    "transform",
    [along, lambda f: along(along(f)), lambda f: along(gradient(f)), lambda f: gradient(along(f))],
    ids=["jvp", "jvp_jvp", "jvp_grad", "grad_jvp"],
)
def test_control_flow(f, transform):
    assert_parity(transform(f), *[lambda: (leaf(3), leaf(3))] * 3, build=source)


def test_a_loop_runs_once():
    code = bytecode(source(lambda x, w: jvp(branches, (x, w), (w, x))), data(3), data(3))
    assert code.count("loop") == 1


def test_a_draw_in_a_loop_is_made_once():
    def noisy(x):
        for _ in range(12):
            x = x.sin() * torch.rand_like(x)
        return x

    assert_parity(lambda x: jvp(noisy, (x,), (x,)), lambda: leaf(3), build=source)


@pytest.mark.parametrize("build", [source, backend])
@pytest.mark.parametrize("make", [leaf, data])
def test_tangents_pass_no_grad_and_stop_at_detach(build, make):
    def f(x, t):
        def g(x):
            with torch.no_grad():
                y = x[1:].exp().sum()
            return y * x + x.detach() * x + grad(lambda z: z.sin().sum())(x)

        return jvp(g, (x,), (t,))

    assert_parity(f, lambda: (make(3), leaf(3)), build=build)


def test_under_no_grad():
    @torch.no_grad()
    def f(x, w):
        def g(x):
            y = F.linear(x, w)
            y[0] = y[1] * x[0]
            return y.tanh_().sum()

        return jvp(g, (x,), (x,)), hessian(lambda x: F.linear(x, w).tanh().sum())(x)

    assert_parity(f, lambda: (leaf(3), leaf(2, 3)), build=source)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: F.embedding(torch.tensor([0, 1, 1]), a, padding_idx=1) * a,
        lambda a: a.index_put((torch.tensor([1, 1]),), a[:2].sin()),
        lambda a: torch.linalg.cholesky(a * 0.1 + torch.eye(3)),
        lambda a: torch.linalg.eigh(a)[1].square() * torch.linalg.eigvalsh(a),
    ],
    ids=["embedding", "index_put", "cholesky", "eigh"],
)
def test_forward_modes_that_are_no_transpose(f):
    x, t = data(3, 3), data(3, 3)
    torch.testing.assert_close(source(lambda x, t: jvp(f, (x,), (t,)))(x, t), jvp(f, (x,), (t,)))


@pytest.mark.parametrize("build", [source, backend])
def test_dual_tensors(build):
    def f(x, t, w):
        with forward_ad.dual_level():
            y = (forward_ad.make_dual(x, t) * w).sin()
            primal, first = forward_ad.unpack_dual(y)
            second = forward_ad.unpack_dual(y * primal).tangent
            is_absent = forward_ad.unpack_dual(w.exp() + primal).tangent is None
        return first, second + is_absent

    assert_parity(f, lambda: (leaf(3), leaf(3), leaf(3)), build=build)


def field(x, w):
    return torch.tanh(w @ x) * x.sum()


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian])
@pytest.mark.parametrize("argnums", [0, 1, (1, 0)])
def test_transforms_that_were_made_outside(transform, argnums):
    assert_parity(transform(field, argnums), lambda: (leaf(3), leaf(2, 3)), build=source)


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_jacobians_of_trees(transform):
    def g(table, y):
        return {"a": table["x"].sin().sum() * y, "b": (table["w"] @ table["x"],)}

    def f(x, w, y):
        return transform(g, (0, 1))({"x": x, "w": w}, y)

    assert_parity(f, lambda: (leaf(3), leaf(2, 3), leaf()), build=source)


@pytest.mark.parametrize(
    "f",
    [
        lambda g, x: functional.jacobian(g, x, create_graph=True, vectorize=True),
        lambda g, x: functional.jacobian(g, x, vectorize=True, strategy="forward-mode"),
        lambda g, x: functional.hessian(lambda x: g(x).sum(), x, create_graph=True, vectorize=True),
        lambda g, x: functional.hessian(
            lambda x: g(x).sum(), x, vectorize=True, outer_jacobian_strategy="forward-mode"
        ),
    ],
)
def test_autograd_functional(f):
    make = lambda: (leaf(3), leaf(2, 3))  # noqa: E731
    assert_parity(lambda x, w: f(lambda x: field(x, w), x), make, build=source)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, dout):
        with torch.no_grad():
            scale = dout.exp()
        return dout * scale


class Scaled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return (x * w).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(inputs[1], output)

    @staticmethod
    def backward(ctx, dout):
        x, w = ctx.saved_tensors
        return dout * w * x, dout * x

    @staticmethod
    def jvp(ctx, dx, dw):
        w, out = ctx.saved_tensors
        return dx * out + dw * w  # No true tangent, so that its use shows.


@pytest.mark.parametrize("transform", [along, jacfwd])
def test_a_function_gives_its_own_tangents(transform):
    f = transform(lambda x, w: Scaled.apply(x.sin(), w * x).cos())
    assert_parity(f, lambda: (leaf(3), leaf(3)), lambda: (data(3), data(3)), build=source)


def writes_under_no_grad(x):
    y = x + 1
    with torch.no_grad():
        y.mul_(x)
    return y


@may_fall_back
@pytest.mark.parametrize("make", [leaf, data])
@pytest.mark.parametrize(
    "f",
    [grad(lambda x: Scaled.apply(x, x).sum()), writes_under_no_grad, lambda x: x.mul_(2).sin()],
)
def test_what_is_not_modelled_keeps_its_meaning(f, make):
    def tangent(x, t):
        return jvp(f, (x.clone(),), (t.clone(),))

    x, t = make(3), data(3)
    torch.testing.assert_close(torch_anf.compile(tangent)(x, t), tangent(x, t))


def test_a_tangent_passes_no_grad_in_a_backward():
    def f(x, t):
        pullback = vjp(Doubled.apply, x)[1]
        return jvp(pullback, (t,), (t,))[1]

    x, t = leaf(3), data(3)
    torch.testing.assert_close(source(f)(x, t), f(x, t))


def test_a_jacobian_depends_on_its_auxiliary_result_under_dynamo():
    def field(x):
        hidden = x.sin()
        return hidden * hidden.sum(), hidden

    def f(x):
        return torch.func.jacrev(field, has_aux=True)(x)

    x = leaf(3)
    results = torch.compile(f, backend="anf")(x), f(x)
    torch.testing.assert_close(*(torch.autograd.grad(j.sum(), aux) for j, aux in results))
