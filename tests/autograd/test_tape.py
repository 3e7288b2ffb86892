"""The eager tape, against native autograd."""

import gc
import re
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import data, fallbacks, leaf, may_fall_back
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_anf
from torch_anf._tape import caches


def taped(fn, *args):
    with torch_anf.Tape(*args) as tape:
        out = fn(*args)
    return tape.pullback(out, grad_weights=False)()


def native(fn, *args):
    out = fn(*args)
    ones = torch.ones_like(out)
    return torch.autograd.grad(out, args, ones, create_graph=True, materialize_grads=True)


def assert_matches(fn, *args, order=3):
    """The gradient, and the gradients of penalties on it."""
    seen = []
    for differentiate in (taped, native):
        torch.manual_seed(0)
        found = [differentiate(fn, *args)]
        for _ in range(order - 1):
            penalty = sum(g.sin().sum() for g in found[-1]) + 0 * args[0].sum()
            found.append(native(lambda *_, penalty=penalty: penalty, *args))
        seen.append(found)
    assert_close(*seen)


def writes(x, y):
    h = x * y
    h.mul_(h.clone()).add_(y, alpha=0.3).sigmoid_()
    z = torch.zeros_like(x).copy_(h)
    return z.mul_(x).masked_fill_(x > 1, 2.5).relu_()


def stops(x, y):
    with torch.no_grad():
        scale = x.exp()
    return scale * x * y.detach() + y.data * x


def inner_gradient(x, y):
    (slope,) = torch.autograd.grad((x * y).tanh().sum(), x, create_graph=True)
    return slope * y


def hooked(x, y):
    h = x * y
    h.register_hook(lambda g: g * 3)
    return h.sin() * h


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3, x.sum()

    @staticmethod
    def backward(ctx, dcube, dsum):
        return 7 * ctx.saved_tensors[0] ** 2 * dcube + dsum  # Not the derivative, so that it shows.


PROGRAMS = {
    "views": lambda x, y: x.t()[1:, None].expand(2, 2, 2).reshape(4, 2) @ y.sin(),
    "lists": lambda x, y: torch.cat([x.chunk(3, 1)[1], y, x.detach()], 1).unbind()[0].exp(),
    "indices": lambda x, y: x[torch.tensor([1, 1, 0]), torch.tensor([0, 2, 2])] * y.max(0).values,
    "numbers": lambda x, y: (7.5 - x) * 11 / 0.3 + x.abs() ** 6.5 + y.norm(7.0),
    "types": lambda x, y: torch.complex(x, y).exp().abs().sum(0, dtype=torch.float64),
    "norm and loss": lambda x, y: F.cross_entropy(F.gelu(x, approximate="tanh"), y.softmax(1)),
    "dropout": lambda x, y: F.dropout(x * y, 0.5) * x,
    "identity": lambda x, y: x,
    "writes": writes,
    "stops": stops,
    "inner gradient": inner_gradient,
    "hook": hooked,
    "function": lambda x, y: Cube.apply(x * y)[0].sin() * x,
    "checkpoint": lambda x, y: checkpoint(torch.mul, x.sin(), y, use_reentrant=False).sin(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_autograd(name):
    assert_matches(PROGRAMS[name], leaf(2, 3), leaf(2, 3))


def test_compiled_graph_joins_the_tape():
    graph = make_fx(lambda x, y: (x * y).tanh())(leaf(3), leaf(3))
    compiled = torch_anf.compile(graph, strict=True)
    assert_matches(lambda x, y: compiled(x.sinh(), y) * x, leaf(3), leaf(3))


def test_network_with_buffers_and_autocast():
    net = nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(27, 2)
    )
    x, weights = torch.randn(4, 2, 4, 4), list(net.parameters())
    for enabled, tolerance in ((False, 1e-5), (True, 3e-2)):
        with torch_anf.Tape(weights=weights) as tape, torch.autocast("cpu", enabled=enabled):
            loss = net(x).square().mean()
        got = tape.pullback(loss, grad_inputs=False)()
        assert_close(got, torch.autograd.grad(loss, weights), rtol=tolerance, atol=tolerance)
    assert all(weight.grad is None for weight in weights)


def test_formulas_are_ours():
    x = leaf(3)
    with torch_anf.Tape(x) as tape:
        out = x.sin().exp().sum()
    want = torch.autograd.grad(out, x)  # This frees what PyTorch's nodes would need.
    assert_close(tape.pullback(out, grad_weights=False)(), want)


def test_write_through_a_view_warns_once_of_each_formula():
    def step():
        x = leaf(2, 2)
        with torch_anf.Tape(x) as tape:
            out = x.clone()[0].mul_(2)
        assert_close(tape.pullback(out)()[0][0], x.new_tensor([[2, 2], [0, 0]]))

    view, write = fallbacks(lambda: (step(), step()))
    assert "AsStrided" in view and "CopySlices" in write
    assert "test_tape.py" in write and "no record" in write


@may_fall_back
def test_views_see_writes():
    def fn(x, y):
        rows = x.clone()
        first = rows[0]
        rows[:, 1:].mul_(y[:, :2])
        rows[1] = first.clone().sin()
        return rows * first

    assert_matches(fn, leaf(2, 3), leaf(2, 3))


@may_fall_back
def test_operators_without_rules_are_cuts():
    index = torch.tensor([0, 0, 1])
    assert_matches(lambda x, y: x.scatter_reduce(0, index, y.sin(), "prod") * x, leaf(3), leaf(3))
    table = leaf(4, 2)
    (dense,) = taped(lambda t: F.embedding(index, t * 2, sparse=True).sum() + t.sum(), table)
    assert_close(dense[:, 0], table.new_tensor([5, 3, 1, 1]))


@may_fall_back
def test_overwritten_value_raises():
    x, w = leaf(3), leaf(3)
    with torch_anf.Tape(x) as tape:
        out = x * w
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tape.pullback(out)()


def test_sources_need_not_require_gradients():
    x, unused, labels = data(3), data(2), torch.arange(3)
    with torch.no_grad():
        with torch_anf.Tape(x, unused, labels) as tape:
            out = Cube.apply(x)[0] * labels
        got = tape.pullback(out, grad_weights=False)()
        assert not torch.is_grad_enabled()
    assert_close(got, (7 * x**2 * labels, torch.zeros_like(unused), torch.zeros_like(labels)))
    assert not any(tensor.requires_grad for tensor in (x, *got))


def test_gradients_stop_at_sources_and_follow_earlier_history():
    w = leaf(3)
    x, earlier = w.exp(), w * 2
    with torch_anf.Tape(x, weights=[w]) as tape:
        out = x * earlier
    with pytest.warns(torch_anf.FallbackWarning, match="MulBackward0"):
        assert_close(tape.pullback(out)(), ((earlier,), (2 * x,)))


def test_nested_sources_and_outputs():
    a, b = leaf(2), leaf(2)
    with torch_anf.Tape({"a": a}, weights=[(b, b)]) as tape:
        out = [a * b, {"sum": a.sum()}]
    pullback = tape.pullback(out)
    assert_close(pullback([a, {"sum": torch.tensor(3.0)}]), (({"a": a * b + 3},), ((a * a,) * 2,)))
    with pytest.raises(TypeError, match="nested"):
        pullback(a)
    with pytest.raises(ValueError, match="shape"):
        pullback([a, {"sum": a}])


def test_tapes_nest():
    x = leaf(3)
    assert_close(
        taped(lambda x: taped(lambda x: x.sin() * x, x)[0], x), (2 * x.cos() - x * x.sin(),)
    )


def test_one_structure_compiles_once():
    def step(scale):
        assert_matches(lambda x: (x * scale).erf() - scale, leaf(5), order=1)

    step(0.11)
    before = caches.compilations
    for scale in (0.12, 0.13, 7.0):
        step(scale)
    assert caches.compilations == before


def test_values_that_no_rule_reads_are_not_kept():
    x = leaf(3)
    with torch_anf.Tape(x) as tape:
        unread = x + 1
        read = (unread * 2).exp()
        out = read.sum()
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (unread, read)]
    del unread, read
    gc.collect()
    assert [ref() is None for ref in memory] == [True, False]
    del tape, out
    assert memory[1]() is None


def test_long_chain_and_threads():
    def chain(x):
        for _ in range(3000):
            x = x.sin()
        return x

    xs, found = [leaf(2) for _ in range(2)], {}
    threads = [threading.Thread(target=lambda x=x: found.update({x: taped(chain, x)})) for x in xs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([found[x] for x in xs], [native(chain, x) for x in xs])


def test_misuse_is_refused():
    x = leaf(3)
    with pytest.raises(TypeError, match="must be tensors"):
        torch_anf.Tape(x, 2.0)
    with pytest.raises(RuntimeError, match="recorded nothing"):
        torch_anf.Tape(x).pullback(x)
    with pytest.raises(NotImplementedError, match="reentrant"):
        taped(lambda x: checkpoint(torch.sin, x, use_reentrant=True), x)
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference"):
        taped(torch.sin, x)
    with pytest.raises(ZeroDivisionError), torch_anf.Tape(x) as tape:
        x.sin() * (1 // 0)
    with pytest.raises(RuntimeError, match="only once"), tape:
        pass


def test_manual_example():
    page = (Path(__file__).parents[2] / "docs/tape.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    want = torch.autograd.grad(names["out"].sum(), list(names["model"].parameters()))
    assert_close(names["dweights"], want)


def halve_until_small(x, limit):
    while x.norm() > limit:
        x = x * 0.5 + 0.01 * x.sin()
    return x


def test_compiled_function_joins_the_tape():
    compiled, x = torch_anf.compile(halve_until_small, strict=True), leaf(4) * 9
    with torch_anf.Tape(x, weights=[]) as tape:
        out = compiled(x.sinh(), 2) * x
    want = torch.autograd.grad((halve_until_small(x.sinh(), 2) * x).sum(), x)
    assert_close(tape.pullback(out, grad_inputs=True, grad_weights=False)(), want)


def test_custom_bprop_joins_the_tape():
    doubled = torch_anf.with_bprop(torch.sin, lambda x, out, dout: (2 * dout * out,))
    x = leaf(3)
    assert_close(taped(lambda x: doubled(x * 3) + x, x), (6 * (3 * x).sin() + 1,))


def test_registered_bprop_joins_the_tape():
    @torch.library.custom_op("tape_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    triple.register_fake(torch.empty_like)
    torch_anf.register_bprop(torch.ops.tape_test.triple.default)(lambda x, out, dout: (dout * out,))
    x = leaf(3)
    assert_close(taped(lambda x: triple(x.sin()), x), (3 * x.sin() * x.cos(),))
    compiled = torch_anf.compile(lambda x: torch.ops.tape_test.triple(x), strict=True)
    assert_close(taped(compiled, x), (3 * x,))
