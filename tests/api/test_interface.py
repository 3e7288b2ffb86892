"""Every promise of the public interface, checked against eager PyTorch or a closed form."""

import copy
import functools
import io
import itertools
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch._higher_order_ops import scan
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_anf

# conftest.py makes a fallback an error. As a mark here, that would override `may_fall_back`.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
may_fall_back = pytest.mark.filterwarnings("ignore::torch_anf.FallbackWarning")

source = functools.partial(torch_anf.compile, strict=True)
backend = functools.partial(torch.compile, backend="anf", fullgraph=True, options={"strict": True})
both_routes = pytest.mark.parametrize("build", [source, backend], ids=["source", "backend"])
inside_and_outside = pytest.mark.parametrize(
    "build", [source, lambda f: f], ids=["inside", "outside"]
)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def derivatives(f, *args):
    """The value, the gradient, and the gradient of a penalty on that gradient."""
    wrt = [a for a in args if isinstance(a, Tensor) and a.requires_grad]
    out = f(*args)
    first = torch.autograd.grad(out.sin().sum(), wrt, create_graph=True)
    return out, first, torch.autograd.grad(sum(g.square().sum() for g in first), wrt)


def assert_same(got, want, *args):
    assert_close(derivatives(got, *args), derivatives(want, *args))


def python(*args, **env):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env}
    done = subprocess.run([sys.executable, *args], env=env, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    return done.stderr.decode()


def layer(x, w):
    return torch.tanh(x @ w)


def halve_until_small(x: Tensor, steps: int) -> Tensor:
    while x.abs().max() > 1:
        x = x / 2
    for _ in range(steps):
        if x.sum() > 0:
            x = x.sin()
        else:
            x = x * x
    return x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4, bias=False)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()

    def energy(self, x):
        return self.linear(x).square().sum(1)


# Compiling


def test_backend_needs_no_import():
    python(
        "-c",
        "import sys, torch; assert 'torch_anf' not in sys.modules\n"
        "x = torch.ones(3, requires_grad=True)\n"
        "torch.compile(lambda x: (x * x).sum(), backend='anf')(x).backward()\n"
        "assert x.grad.tolist() == [2, 2, 2] and 'torch_anf' in sys.modules",
    )


@pytest.mark.parametrize(
    "build",
    [torch_anf.compile, lambda f: torch_anf.compile(strict=True)(f), backend],
    ids=["bare decorator", "decorator with options", "backend"],
)
def test_function_is_called_as_the_original(build):
    def f(x, *rest, scale=2.0, **named):
        return {"y": x * scale + rest[0] * named["z"], "extra": [None, len(rest)]}

    x, y, z = leaf(3), leaf(3), leaf(3)
    compiled = build(f)
    assert_close(compiled(x, y, z=z), f(x, y, z=z))
    assert_close(compiled(x, y, y, z=z, scale=3.0), f(x, y, y, z=z, scale=3.0))
    with pytest.raises(TypeError):
        compiled()


@both_routes
def test_result_has_an_anf_grad_fn(build):
    assert "Anf" in build(layer)(leaf(2, 3), leaf(3, 3)).grad_fn.name()


@both_routes
def test_writes_aliases_and_unused_inputs(build):
    def f(x, unused, counter):
        counter.add_(1)
        return x * counter, counter[1:], counter > 0

    x, unused, counter = leaf(3), leaf(3), torch.zeros(3)
    y, view, mask = build(f)(x, unused, counter)
    assert_close(torch.autograd.grad(y.sum(), (x, unused), allow_unused=True), (x**0, None))
    assert (mask.dtype, view.requires_grad) == (torch.bool, False)
    view.fill_(7)
    assert counter.tolist() == [1, 7, 7]


def test_bound_and_decorated_methods():
    class Scaler:
        def __init__(self, k):
            self.k = k

        @torch_anf.compile
        def apply(self, x):
            return x * self.k

    net, x = Net().double(), leaf(5, 3)
    assert_same(source(net.energy), net.energy, x)
    assert_close([Scaler(2.0).apply(x), Scaler(3.0).apply(x)], [2 * x, 3 * x])


def reloaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


MODULE_FORMS = {
    "module": lambda net, x: net,
    "fx": lambda net, x: torch.fx.symbolic_trace(net),
    "scripted": lambda net, x: torch.jit.script(net),
    "traced": lambda net, x: torch.jit.trace(net, x),
    "loaded": lambda net, x: reloaded(torch.jit.script(net)),
}


@pytest.mark.parametrize("form", MODULE_FORMS)
def test_each_form_of_module(form):
    net, x = Net().double().eval(), leaf(5, 3)
    obj = MODULE_FORMS[form](copy.deepcopy(net), x)
    compiled = source(obj)
    assert isinstance(compiled, nn.Module)
    assert list(compiled.state_dict()) == list(obj.state_dict())
    assert_same(compiled, net, x)
    compiled(x).sum().backward()
    net(x).sum().backward()
    assert_close([p.grad for p in obj.parameters()], [p.grad for p in net.parameters()])


def test_exported_program_keeps_its_dynamic_batch():
    net = Net().double().eval()
    example, batch = leaf(5, 3).detach(), torch.export.Dim("batch")
    compiled = source(torch.export.export(net, (example,), dynamic_shapes=[{0: batch}]))
    for rows in (5, 9):
        assert_same(compiled, net, leaf(rows, 3))


@pytest.mark.parametrize("form", ["python", "scripted", "loaded"])
def test_branches_and_loops_follow_the_values(form):
    obj = halve_until_small if form == "python" else torch.jit.script(halve_until_small)
    compiled = source(reloaded(obj) if form == "loaded" else obj)
    for scale, steps in [(0.1, 1), (40.0, 3), (-9.0, 2), (-3.0, 0)]:
        assert_same(compiled, halve_until_small, leaf(4).abs() * scale, steps)


def test_traced_function():
    traced = torch.jit.trace(layer, (leaf(2, 3), leaf(3, 3)))
    assert_same(source(traced), layer, leaf(6, 3), leaf(3, 3))


def test_module_shares_state_and_follows_train_and_eval():
    net, x = Net(), torch.randn(5, 3)
    twin, compiled = copy.deepcopy(net), source(net)
    assert list(map(id, compiled.parameters())) == list(map(id, net.parameters()))
    for training in (True, False, True):
        assert_close(compiled.train(training)(x), twin.train(training)(x))
        assert_close(compiled.state_dict(), twin.state_dict())
    other = Net()
    compiled.load_state_dict(other.state_dict())
    assert_close(compiled.eval()(x), other.eval()(x))


def test_module_moves_to_float64_after_running():
    net, x = Net().eval(), leaf(5, 3)
    twin, compiled = copy.deepcopy(net), source(net)
    compiled(x.float())
    assert_same(compiled.to(torch.float64), twin.to(torch.float64), x)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"]
)
def test_copy_of_a_module_is_independent_and_still_compiled(clone):
    compiled, x = source(Net().eval()), torch.randn(5, 3)
    before = compiled(x)
    twin = clone(compiled)
    for p in compiled.parameters():
        nn.init.zeros_(p)
    assert_close((twin(x), compiled(x)), (before, torch.zeros(5, 4)))
    assert twin(x).grad_fn.name() == before.grad_fn.name()


def test_as_function_passes_gradcheck():
    def f(x, w):
        return layer(x, w), halve_until_small(x * 3, 2)

    function, args = torch_anf.as_function(f, strict=True), (leaf(2, 3), leaf(3, 3))
    assert issubclass(function, torch.autograd.Function)
    assert_close(function.apply(*args), f(*args))
    assert torch.autograd.gradcheck(function.apply, args)
    assert torch.autograd.gradgradcheck(function.apply, args)


def test_compiled_function_inside_torch_compile_is_no_graph_break():
    inner = source(halve_until_small)
    outer = backend(lambda x: inner(x * 2, 2).exp())
    for scale in (0.1, 40.0, -9.0):
        assert_same(outer, lambda x: halve_until_small(x * 2, 2).exp(), leaf(4).abs() * scale)


def test_second_derivative_through_cond():
    f = backend(lambda x: torch.cond(x.sum() > 0, lambda v: v**3, lambda v: v.sin(), (x,)))
    assert_same(f, lambda x: x**3, leaf(3).abs())
    assert_same(f, torch.sin, -leaf(3).abs())


def test_second_derivative_through_while_loop():
    @backend
    def f(x, w, n):
        start = (torch.zeros_like(n), x)
        return torch.while_loop(lambda i, v: i < n, lambda i, v: (i + 1, v * v * w), start)[1]

    for n in (2, 3, 1):
        args = leaf(3).tanh(), leaf(3).tanh(), torch.tensor(n)
        assert_same(f, lambda x, w, n: x ** int(2**n) * w ** int(2**n - 1), *args)


def test_second_derivative_through_scan():
    def scanned(h, xs, w):
        last, ys = scan(lambda h, x: (layer(h, w) + x, h * x), h, xs)
        return last + ys.sum(0)

    def looped(h, xs, w):
        total = 0
        for x in xs:
            h, total = layer(h, w) + x, total + h * x
        return h + total

    assert_same(backend(scanned), looped, leaf(3), leaf(4, 3), leaf(3, 3))


# Falling back


def leaves_pytorch(x, calls):
    calls.add_(1)
    order = np.argsort(x.detach().numpy())  # The unsupported line.
    return x[order].sin()


UNSUPPORTED_LINE = leaves_pytorch.__code__.co_firstlineno + 2


def assert_names_the_unsupported_line(text):
    assert Path(__file__).name in text and str(UNSUPPORTED_LINE) in text
    assert "numpy" in text or "argsort" in text


def test_fallback_warns_once_and_gives_the_eager_answer():
    calls = torch.zeros(())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch_anf.compile(leaves_pytorch)
        for _ in range(3):
            assert_same(lambda x: compiled(x, calls), lambda x: x.sort().values.sin(), leaf(5))
    assert calls == 3
    ours = [str(w.message) for w in caught if w.category is torch_anf.FallbackWarning]
    assert len(ours) == 1
    assert_names_the_unsupported_line(ours[0])


@pytest.mark.parametrize(
    "build", [source, lambda f: torch_anf.as_function(f, strict=True).apply], ids=["compile", "fn"]
)
def test_strict_raises_before_any_effect(build):
    calls = torch.zeros(())
    with pytest.raises(torch_anf.UnsupportedError) as error:
        build(leaves_pytorch)(leaf(5), calls)
    assert calls == 0
    assert_names_the_unsupported_line(str(error.value))


# Differentiating


def tree_loss(params, x, unused):
    h = layer(x, params["w"]) * params["rest"][0] + params["rest"][1][0]
    return h.square().sum(), {"h": h}


def tree_arguments():
    return {"w": leaf(3, 3), "rest": [leaf(3), (leaf(),)]}, leaf(2, 3), leaf(2)


@inside_and_outside
@pytest.mark.parametrize("argnums", [0, 1, (0, 2)], ids=str)
def test_grad_and_value_and_grad_match_torch_func(build, argnums):
    def ours(*args):
        return (
            torch_anf.grad(tree_loss, argnums, has_aux=True)(*args),
            torch_anf.value_and_grad(tree_loss, argnums, has_aux=True)(*args),
        )

    args = tree_arguments()
    grads, (value, aux) = torch.func.grad_and_value(tree_loss, argnums, has_aux=True)(*args)
    assert_close(build(ours)(*args), ((grads, aux), ((value, aux), grads)))


def test_grad_rejects_a_result_that_is_no_scalar():
    with pytest.raises(RuntimeError, match="scalar"):
        torch_anf.grad(lambda x: x * x)(leaf(3))


def test_pullback_matches_torch_func_and_can_be_reused():
    args = tree_arguments()
    out, pullback, aux = torch_anf.vjp(tree_loss, *args, has_aux=True)
    want, reference, want_aux = torch.func.vjp(tree_loss, *args, has_aux=True)
    assert_close((out, aux), (want, want_aux))
    for dout in (leaf(), leaf()):
        assert_close(pullback(dout), reference(dout))


@inside_and_outside
def test_transforms_nest_to_fourth_order_through_recursion(build):
    def power(x, n):
        return x if n <= 1 else x * power(x, n - 1)

    def fourth(x, n):
        first = torch_anf.grad(lambda x: power(x, n))

        def second(x):
            return torch_anf.value_and_grad(first)(x)[1]

        def third(x):
            return torch_anf.vjp(second, x)[1](torch.ones_like(x))[0]

        return torch_anf.grad(third)(x)

    x, compiled = leaf(), build(fourth)
    assert_close(compiled(x, torch.tensor(5)), 120 * x)
    assert_close(compiled(x, torch.tensor(6)), 360 * x**2)


@inside_and_outside
def test_nested_gradients_do_not_confuse_their_variables(build):
    def f(x):
        return torch_anf.grad(lambda a: a * torch_anf.grad(lambda b: a + b)(a))(x)

    assert build(f)(leaf()) == 1


INNER_TRANSFORMS = {
    "autograd.grad": lambda x: torch.autograd.grad((x**3).sum(), x, create_graph=True)[0],
    "grad": lambda x: torch.func.grad(lambda v: (v**3).sum())(x),
    "vjp": lambda x: torch.func.vjp(torch.sin, x)[1](x)[0],
}


@pytest.mark.parametrize("name", INNER_TRANSFORMS)
def test_pytorch_transforms_work_inside_compiled_code(name):
    assert_same(source(INNER_TRANSFORMS[name]), INNER_TRANSFORMS[name], leaf(3))


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian", "vmap"])
def test_other_transforms_give_the_eager_answer_inside_and_over_compiled_code(name):
    def f(v):
        return (v * v.sum()).sin()

    transform, x = getattr(torch.func, name), leaf(3)
    assert_same(torch_anf.compile(lambda x: transform(f)(x)), transform(f), x)
    assert_same(transform(torch_anf.compile(f)), transform(f), x)


NORMS = {
    "layer": lambda x: nn.functional.layer_norm(x, (3,)),
    "batch": lambda x: nn.functional.batch_norm(x, None, None, training=True),
    "weight": lambda x: torch._weight_norm(x, x[:, :1].exp(), 0),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_are_right_to_third_order_where_eager_is_not(name):
    norm, mix = source(NORMS[name]), leaf(4, 3).detach()

    def slope(x):
        return torch.autograd.grad((norm(x) * mix).sin().sum(), x, create_graph=True)[0]

    x = leaf(4, 3)
    assert torch.autograd.gradcheck(slope, x) and torch.autograd.gradgradcheck(slope, x)


@inside_and_outside
@pytest.mark.parametrize("get_all,by_list,sens", list(itertools.product([False, True], repeat=3)))
def test_grad_operation_flags(build, get_all, by_list, sens):
    net, x, y = nn.Linear(3, 2).double(), leaf(4, 3), leaf(4, 2)
    weights, dout = list(net.parameters()), leaf(4, 2) if sens else torch.ones_like(y)

    def f(x, y):
        return net(x).tanh() * y

    def run(*args):
        operation = torch_anf.GradOperation(get_all=get_all, get_by_list=by_list, sens_param=sens)
        return operation(f, weights if by_list else None)(*args)

    dx, dy, *dweights = torch.autograd.grad(f(x, y), [x, y, *weights], dout)
    if get_all:
        want = ((dx, dy), dweights) if by_list else (dx, dy)
    else:
        want = dweights if by_list else dx
    assert_close(build(run)(*([x, y, dout] if sens else [x, y])), want)


@inside_and_outside
def test_stop_gradient_takes_a_tree(build):
    def f(x):
        held = torch_anf.stop_gradient({"a": x, "b": [x * x, 2]})
        return x * held["a"] + held["b"][0] * held["b"][1]

    x = leaf(3)
    assert_same(build(f), lambda x: x * x.detach() + 2 * x.detach() ** 2, x)


def saved_bytes(f, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t.detach(), lambda t: t
    ):
        f(*args)
    return sum(sizes)


@pytest.mark.parametrize(
    "wrap",
    [torch_anf.recompute, lambda f: lambda x, w: checkpoint(f, x, w, use_reentrant=False)],
    ids=["recompute", "checkpoint"],
)
def test_recompute_saves_memory_and_replays_random_draws(wrap):
    def block(x, w):
        for _ in range(8):
            x = layer(x, w)
        return x * torch.rand_like(x)

    lean, x, w = wrap(block), leaf(256, 8), leaf(8, 8) / 3
    compiled = source(lambda x, w: lean(x, w))
    torch.manual_seed(1)
    want = derivatives(block, x, w)
    torch.manual_seed(1)
    assert_close(derivatives(compiled, x, w), want)
    assert saved_bytes(compiled, x, w) < saved_bytes(source(block), x, w) / 2


# Rules of your own


def opaque_exp(name):
    """An operator for exp(k * x) that has no derivative yet."""

    @torch.library.custom_op(f"anf_interface::{name}", mutates_args=())
    def op(x: Tensor, k: float) -> Tensor:
        return torch.from_numpy(np.exp(k * x.detach().numpy()))

    op.register_fake(lambda x, k: torch.empty_like(x))
    return op


with_rule, with_formula = opaque_exp("with_rule"), opaque_exp("with_formula")
with_formula.register_autograd(lambda ctx, dout: (dout * 7, None))


@torch_anf.register_bprop(torch.ops.anf_interface.with_rule.default)
def with_rule_bprop(x, k, out, dout):
    return dout * k * out, None


@both_routes
def test_registered_rule_is_differentiated_again(build):
    assert_same(build(lambda x: with_rule(x, 0.5) * x), lambda x: (x / 2).exp() * x, leaf(3))


@inside_and_outside
@pytest.mark.parametrize("obj", [lambda x: x.tanh(), nn.Tanh()], ids=["function", "module"])
def test_with_bprop_replaces_the_derivative_at_every_order(build, obj):
    g, x = torch_anf.with_bprop(obj, lambda x, out, dout: (dout * x**3,)), leaf(3)
    y = build(lambda x: g(x) * 2)(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert_close((y, first, second), (2 * x.tanh(), 2 * x**3, 6 * x**2))


def test_rule_sees_the_output_and_may_give_none():
    g = torch_anf.with_bprop(lambda x, y: x * y, lambda x, y, out, dout: (None, dout * out))
    x, y = leaf(3), leaf(3)
    assert_close(torch.autograd.grad(g(x, y).sum(), (x, y), allow_unused=True), (None, x * y))


def too_many(x, out, dout):
    return dout, dout


def too_short(x, out, dout):
    return (dout[:2],)


def too_coarse(x, out, dout):
    return (dout.float(),)


@pytest.mark.parametrize("rule", [too_many, too_short, too_coarse])
def test_bad_rule_is_named_in_the_error(rule):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=rule.__name__):
        torch_anf.with_bprop(lambda x: x.sin(), rule)(leaf(3)).sum().backward()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dout):
        return -dout


def hooked(x):
    h = x * 2
    h.register_hook(lambda g: g * 5)
    return h + x


@may_fall_back
@pytest.mark.parametrize(
    "build",
    [torch_anf.compile, functools.partial(torch.compile, backend="anf")],
    ids=["source", "backend"],
)
@pytest.mark.parametrize(
    "f,slope",
    [(lambda x: Reverse.apply(x) * 3, -3), (lambda x: with_formula(x, 1.0), 7), (hooked, 11)],
    ids=["Function", "formula", "hook"],
)
def test_pytorch_rules_keep_their_meaning(build, f, slope):
    x = leaf(3)
    build(f)(x).sum().backward()
    assert x.grad.tolist() == [slope] * 3


# Generic functions

scale = torch_anf.MultitypeFuncGraph("scale")


@scale.register(float, Tensor)
def _(k, x):
    return k * x


@scale.register(Tensor, Tensor)
def _(k, x):
    return k.exp() * x


@inside_and_outside
@pytest.mark.parametrize("order", [1, -1], ids=["general first", "specific first"])
def test_most_specific_overload_wins(build, order):
    pick = torch_anf.MultitypeFuncGraph("pick")
    overloads = [(object, lambda k, x: x), (int, lambda k, x: x * 2), (bool, lambda k, x: x * 3)]
    for kind, overload in overloads[::order]:
        pick.register(kind, Tensor)(overload)
    x = leaf(3)
    got = build(lambda x: (pick("a", x), pick(1, x), pick(True, x)))(x)
    assert_close(got, (x, x * 2, x * 3))


@inside_and_outside
def test_hyper_map_keeps_structure_and_gradients(build):
    def f(a, b):
        fixed = torch_anf.HyperMap(scale)([0.5, (a, 2.0)], [a, (b, b)])
        return fixed, torch_anf.HyperMap()(functools.partial(scale, 0.5), {"p": (a, [])})

    a, b = leaf(3), leaf(3)
    fixed, passed = build(f)(a, b)
    assert_close((fixed, passed), ([a / 2, (a.exp() * b, 2 * b)], {"p": (a / 2, [])}))
    assert (type(fixed), type(fixed[1]), type(passed["p"][1])) == (list, tuple, list)
    assert_close(torch.autograd.grad(fixed[1][0].sum(), (a, b)), (a.exp() * b, a.exp()))


@inside_and_outside
def test_type_errors_show_both_sides(build):
    def message(f, *args):
        with pytest.raises(TypeError) as error:
            build(lambda *args: f(*args))(*args)
        return str(error.value)

    x, mapped = leaf(3), torch_anf.HyperMap(scale)
    assert all(word in message(scale, "half", x) for word in ("scale", "str", "float"))
    unequal = [([1.0], [x, x]), ([1.0], [x, x, x]), ([1.0] * 4, [x, x])]
    assert len({message(mapped, *pair) for pair in unequal}) == 3


# The eager tape


def test_tape_flags_and_sensitivity():
    net, x, y, sens = nn.Bilinear(3, 3, 2).double(), leaf(4, 3), leaf(4, 3), leaf(4, 2)
    weights = list(net.parameters())
    with torch_anf.Tape(x, y, weights=weights) as tape:
        out = net(x, y)
        out.exp()  # The result need not be the last call.
    want = torch.autograd.grad(net(x, y), [x, y, *weights], sens)
    assert_close(out, net(x, y))
    both = tape.pullback(out, grad_inputs=True, grad_weights=True)
    assert_close(both(sens), (want[:2], want[2:]))
    assert_close(both(), both(torch.ones_like(out)))
    assert_close(tape.pullback(out, grad_inputs=True, grad_weights=False)(sens), want[:2])
    assert_close(tape.pullback(out, grad_inputs=False, grad_weights=True)(sens), want[2:])


def test_tape_reuses_no_stale_value_and_is_differentiated_again():
    for power, k in [(3, 2.0), (3, 5.0), (4, 5.0), (3, 2.0)]:
        x = leaf(3)
        with torch_anf.Tape(x, weights=[]) as tape:
            out = eval("*".join(["k"] + ["x"] * power))
        (dx,) = tape.pullback(out, grad_inputs=True, grad_weights=False)()
        assert_close(dx, k * power * x ** (power - 1))
        (ddx,) = torch.autograd.grad(dx.sum(), x)
        assert_close(ddx, k * power * (power - 1) * x ** (power - 2))


def test_compiled_function_joins_the_tape():
    compiled, x = source(halve_until_small), leaf(4) * 9
    with torch_anf.Tape(x, weights=[]) as tape:
        out = compiled(x.sinh(), 2) * x
    want = torch.autograd.grad((halve_until_small(x.sinh(), 2) * x).sum(), x)
    assert_close(tape.pullback(out, grad_inputs=True, grad_weights=False)(), want)


# Looking inside


def test_explain_shows_every_stage():
    report = torch_anf.explain(layer, leaf(2, 3), leaf(3, 3))
    assert not report.fallbacks
    assert set(report.stages) == {"imported", "gradient", "optimized", "bytecode"}
    assert "tanh" in report.stages["imported"] and len(set(report.stages.values())) == 4
    assert "digraph" in report.to_dot("optimized") and "tanh" in report.to_dot("imported")
    assert "layer" in str(report)


@may_fall_back
def test_a_notebook_shows_the_summary_of_a_report():
    report = torch_anf.explain(layer, leaf(2, 3), leaf(3, 3))
    assert repr(report) == str(report) and repr(report).startswith("layer: compiled\n")


def test_explain_lists_fallbacks():
    report = torch_anf.explain(leaves_pytorch, leaf(5), torch.zeros(()))
    assert len(report.fallbacks) == 1
    assert_names_the_unsupported_line(str(report.fallbacks[0]))
    assert_names_the_unsupported_line(str(report))


def test_python_loop_stays_a_loop():
    def f(x):
        for _ in range(5000):
            x = x.sin()
        return x

    assert 0 < torch_anf.explain(f, leaf(3)).stages["optimized"].count("\n") < 500


def test_profiler_shows_the_vm():
    compiled, x, w = source(layer), leaf(2, 3), leaf(3, 3)
    compiled(x, w)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x, w)
    assert any("anf" in event.name.lower() for event in profile.events())


SCRIPT = """
import sys, torch, torch_anf

def squared_sine(x):
    return x.sin().square().sum()

compiled = torch_anf.compile(squared_sine)
for _ in range(2):
    compiled(torch.ones(3, requires_grad=True)).backward()
    print("<step>", file=sys.stderr)
for _ in range(2):
    torch_anf.grad(squared_sine)(torch.ones(3))
    print("<step>", file=sys.stderr)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path / "script.py"


def test_log_shows_each_compilation_and_no_cached_call(script):
    log = python(script, TORCH_LOGS="+torch_anf").split("<step>")
    assert ["squared_sine" in part for part in log[:4]] == [True, False, True, False]
