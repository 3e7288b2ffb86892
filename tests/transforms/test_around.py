"""torch.func's transforms, and dual tensors, applied to a compiled function."""

import pytest
import torch
from support import compilations, data, fallbacks, leaf, source
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import torch_anf


def decay(x):
    for _ in range(20):
        x = x - 0.1 * torch.sin(x) * x.sum()
    with torch.no_grad():
        scale = x.cos()
    return (x.square() * scale + x.detach() * x).sum()


def along(f):
    return lambda x: jvp(f, (x,), (x.cos(),))[1]


def with_duals(f):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    return tangent


TRANSFORMS = {
    "grad": grad,
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jvp_jvp": lambda f: along(along(f)),
    "grad_jvp": lambda f: grad(along(f)),
    "vmap_grad": lambda f: vmap(grad(f), in_dims=1),
    "vmap_vmap": lambda f: vmap(vmap(f)),
    "duals": with_duals,
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_matches_eager(name, is_warm):
    compiled, x = source(decay), torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    if is_warm:
        compiled(x)
    got, want = TRANSFORMS[name](compiled)(x), TRANSFORMS[name](decay)(x)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (got, want)))


def test_gradients_of_a_modules_weights_for_each_sample(caplog):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    weights, compiled = dict(net.named_parameters()), source(net)

    def for_each_sample(module, xs):
        loss = grad(lambda weights, x: functional_call(module, weights, x).square().sum())
        return vmap(loss, (None, 0))(weights, xs)

    with caplog.at_level("INFO", "torch_anf"):
        for xs in (data(5, 3), data(5, 3), data(7, 3)):
            assert_close(for_each_sample(compiled, xs), for_each_sample(net, xs))
    assert len(compilations(caplog)) == 1


def test_results_of_several_kinds():
    def f(x, n):
        return {"y": x.sin() * n, "at": x.argmax(), "n": n + 1}

    def parts(f):
        return lambda x: (found := f(x, 2))["y"] * found["n"] + found["at"]

    x = leaf(4, 3)
    assert_close(vmap(jacfwd(parts(source(f))))(x), vmap(jacfwd(parts(f)))(x))


def test_each_sample_takes_its_own_path():
    def f(x):
        return x.sqrt() if x > 0 else x * x

    x = torch.tensor([4.0, -3.0])
    assert_close(vmap(grad(source(f)))(x), torch.tensor([0.25, -6.0]))


@pytest.mark.parametrize("f", [lambda x: x * torch.rand_like(x), lambda x: x[:2]])
def test_what_cannot_run_again_falls_back(f):
    def gradient(f):
        torch.manual_seed(0)
        return grad(lambda x: f(x).square().sum())(torch.ones(3))

    assert len(fallbacks(lambda: assert_close(gradient(torch_anf.compile(f)), gradient(f)))) == 1
