"""A leaf that compiled code makes is a real one wherever the caller can tell."""

import pytest
import torch
from support import assert_parity, data, fallbacks, leaf, source
from torch.autograd import grad
from torch.testing import assert_close

import torch_anf


def returned(x, w):
    z = x.detach().requires_grad_()
    return (z * w).sin(), z


def from_a_factory(x, w):
    strain = torch.zeros(3, dtype=x.dtype, requires_grad=True)
    energy = ((x + x * strain) * w).cos().sum()
    return energy, strain, grad(energy, strain, create_graph=True)[0]


def made_under_no_grad(x, w):
    with torch.no_grad():
        z = x.tanh()
    z.requires_grad_()
    return z.square().sum(), z


def two_leaves_with_work_between(x, w):
    a = (x * 2).detach().requires_grad_()
    h = (a * w).sin()
    b = x.detach().cos().requires_grad_()
    y = (h * b * a).exp()
    first = grad(y.sum(), [a, b, h], create_graph=True)
    return y, a, b, first, grad(first[0].sum(), a, create_graph=True)


def hidden_leaf_before_a_shown_one(x, w):
    hidden = x.detach().clone().requires_grad_()
    h = hidden.sin()
    shown = (h * w).detach().requires_grad_()
    return grad((h * shown * w).sum(), hidden, create_graph=True)[0], shown


def transform_across_a_leaf(x, w):
    made = []

    def f(v):
        return (v.sin() * w).sum()

    y, pullback = torch.func.vjp(f, x)
    made.append(x.detach().exp().requires_grad_())
    return pullback(y * made[0].sum())[0], made[0]


def history_only_from_a_hidden_leaf(x, w):
    z = x.detach().requires_grad_()
    h = z.sin()
    return h * w, h, grad(h.sum(), z, create_graph=True)[0]


def view_of_a_leaf(x, w):
    z = x.detach().clone().requires_grad_()
    return z[1:] * w[1:], z[1:], z


def stepped_in_place(x, w):
    z = x.detach().clone().requires_grad_()
    with torch.no_grad():
        z -= 0.1 * w
    return (z * w).sin(), z


def carried_out_of_a_loop(x, w):
    z = x.detach().requires_grad_()
    for _ in range(12):
        z = (z - 0.1 * grad((z * w).sin().sum(), z)[0]).detach().requires_grad_()
    return z.square() * w, z


def chosen_by_a_branch(x, w):
    z = x.detach().exp().requires_grad_() if x.sum() > 0 else x.detach().cos().requires_grad_()
    return z * w, z


def gradients_in_a_loop(x, w):
    a = x.detach().clone().requires_grad_()
    y = (a * w).sin()
    b = x.detach().cos().requires_grad_()
    total = 0
    for i in range(9):
        total = total + grad(y[i % 3] * b.sum(), a, create_graph=True)[0]
    return total, a, b


def listed_by_a_loop(x, w):
    leaves = []
    for i in range(10):
        leaves.append((x.detach() * i).requires_grad_())
    return torch.stack(leaves).sum(0).sin() * w, leaves


def history_only_from_a_loop(x, w):
    total = torch.zeros((), dtype=x.dtype)
    for i in range(12):
        total = total + (x.detach() * i).requires_grad_().sin().sum()
    return total, total


def beside_a_list(x, w):
    items = []
    for _ in range(10):
        x = (x * w).sin()
        items.append(x)
    z = x.detach().clone().requires_grad_()
    return torch.stack(items) * z, z


def with_an_assumption(x, w, count):
    count += 1
    z = x.detach().clone().requires_grad_()
    y = z * w
    return {"y": y, "z": z} if y.sum() > 0 else [z, y.sin()]


PROGRAMS = [
    returned,
    from_a_factory,
    made_under_no_grad,
    two_leaves_with_work_between,
    hidden_leaf_before_a_shown_one,
    transform_across_a_leaf,
    history_only_from_a_hidden_leaf,
    view_of_a_leaf,
    stepped_in_place,
    carried_out_of_a_loop,
    chosen_by_a_branch,
    gradients_in_a_loop,
    listed_by_a_loop,
]


def after_backward(f, seed):
    torch.manual_seed(seed)
    outputs = torch.utils._pytree.tree_leaves(f(leaf(3), leaf(3)))
    sum(y.sin().sum() for y in outputs).backward()
    return [y.is_leaf for y in outputs], [y.grad for y in outputs if y.is_leaf]


@pytest.mark.parametrize("f", PROGRAMS)
def test_the_caller_sees_a_leaf(f):
    compiled = source(f)
    assert_parity(f, *[lambda: (leaf(3), leaf(3))] * 2, build=lambda _: compiled)
    for seed in range(3):
        assert_close(after_backward(compiled, seed), after_backward(f, seed))


def test_a_wrong_assumption_undoes_the_writes_before_the_leaf():
    makers = [lambda: (leaf(3), leaf(3), data(2))] * 6
    assert_parity(with_an_assumption, *makers, build=source)


def test_a_result_whose_leaves_are_in_a_loop_requires_a_gradient():
    first, second = source(history_only_from_a_loop)(leaf(3), leaf(3))
    assert first is second and first.requires_grad
    first.backward()


@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_parameter_that_the_call_makes_is_a_real_one(requires_grad):
    net = torch.nn.Module()

    @source
    def f(x):
        if not hasattr(net, "gain"):
            net.gain = torch.nn.Parameter(torch.empty_like(x), requires_grad)
            torch.nn.init.constant_(net.gain, 2.0)
        return (x * net.gain).sum()

    x = leaf(3)
    (f(x) + f(x)).backward()
    assert type(net.gain) is torch.nn.Parameter and net.gain.requires_grad == requires_grad
    assert_close([x.grad, net.gain.grad], [torch.full_like(x, 4), 2 * x if requires_grad else None])


def test_enable_grad_inside_the_callers_no_grad():
    def f(x):
        with torch.enable_grad():
            return x.sin(), x

    x = leaf(3)
    with torch.no_grad():
        y, same = source(f)(x)
    assert same is x
    assert_close(grad(y.sum(), x)[0], x.cos())


def test_a_list_across_a_leaf_falls_back():
    def check():
        assert_parity(beside_a_list, lambda: (leaf(3), leaf(3)), build=torch_anf.compile)

    (message,) = fallbacks(check)
    assert "a list" in message


def test_a_stored_leaf_is_new_on_each_call():
    cache = {}

    @source
    def f(points, w):
        cache["x"] = x = points.clone().requires_grad_()
        return (x * w).sin()

    w, points = leaf(3), data(3)
    first, old = f(points, w), cache["x"]
    second = f(points * 2, w)
    (first + second).sum().backward()
    assert_close([old.grad, cache["x"].grad], [w * (points * w).cos(), w * (2 * points * w).cos()])


def test_a_leaf_under_the_callers_no_grad():
    def f(x, w):
        with torch.enable_grad():
            return returned(x, w)

    x, w = leaf(3), leaf(3)
    with torch.no_grad():
        y, z = source(f)(x, w)
    assert_close(grad(y.sum(), [z, w]), grad((x * w).sin().sum(), [x, w]))


def test_writing_a_leaf_before_backward_is_an_error():
    y, z = source(returned)(data(3), leaf(3))
    with torch.no_grad():
        z += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
