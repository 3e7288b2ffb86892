"""Nested gradients in Taylor mode: where it is chosen, and that it gives what eager gives."""

import math
import re

import fuzz
import pytest
import random_gradients
import torch
import torch.nn.functional as F
from support import assert_parity, backend, data, leaf, may_fall_back, source, taylor_mode
from torch.func import grad, hessian, jacfwd, jacrev, vmap

import torch_anf


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def laplacian(u, x):
    first = slope(u, x).flatten(1)
    return sum(slope(first[:, i], x).flatten(1)[:, i] for i in range(first.size(1)))


def net(x, w, v, b):
    return (torch.tanh(torch.tanh(x @ w + b) @ v) + b).sum(1)


def arguments(columns, rows=5, width=3):
    return lambda: (leaf(rows, columns), leaf(columns, width), leaf(width, width), leaf(width))


def modes(function, *args):
    return re.findall(r": (Taylor|reverse) mode", str(torch_anf.explain(function, *args)))


def products(function, *args):
    """How many matrix products over all the rows forward has."""
    forward = torch_anf.explain(function, *args).stages["optimized"].partition("\n}")[0]
    return len(re.findall(rf"\[{len(args[0])}, \d+\] = mm\(", forward))


def assert_taylor_parity(function, *makers, build=source):
    with taylor_mode("ALWAYS"):
        assert set(modes(function, *makers[0]())) == {"Taylor"}
        assert_parity(function, *makers, build=build)


def poisson(x, *weights):
    return laplacian(net(x, *weights), x)


def burgers(x, *weights):
    u = net(x, *weights)
    u_t, u_x = slope(u, x).unbind(1)
    return u_t + u * u_x - 0.01 * slope(u_x, x)[:, 1]


def biharmonic(x, *weights):
    return laplacian(poisson(x, *weights), x)


def stream_function(points, *weights):
    x, y, t = (points[:, i : i + 1].detach().requires_grad_() for i in range(3))
    stream = net(torch.cat([x, y, t], 1), *weights)
    u, v = slope(stream, y), -slope(stream, x)
    loss = 0
    for w in (u, v):
        w_x, w_y = slope(w, x), slope(w, y)
        friction = slope(w_x, x) + slope(w_y, y)
        loss = loss + (slope(w, t) + u * w_x + v * w_y - 0.01 * friction).square()
    return loss


def heat_with_drift(x, *weights):
    first = slope(net(x, *weights), x)
    spread = sum((i + 1) * slope(first[:, i], x)[:, i] for i in range(1, x.size(1)))
    return first[:, 0] - spread / 2 + (first * x).sum(1)


def variable_coefficient(x, *weights):
    flux = (1 + x.square().sum(1, keepdim=True)) * slope(net(x, *weights), x) * x[0].detach()
    return sum(slope(flux[:, i], x)[:, i] for i in range(x.size(1)))


def slope_of_a_squared_gradient(x, *weights):
    return slope(slope(net(x, *weights), x).norm(dim=1), x)


def trace_of_a_hessian(x, *weights):
    first = slope(net(x, *weights), x)
    hessian = torch.stack([slope(first[:, i], x) for i in range(x.size(1))], 1)
    return hessian.diagonal(dim1=1, dim2=2).sum(1) + hessian[:, 0, 1]


def terms_that_cancel(x, *weights):
    first = slope(net(x, *weights), x)
    return slope(first[:, 0], x)[:, 1] - slope(first[:, 1], x)[:, 0]


def weighted_outputs(x, w, v, b):
    y = torch.sin(x @ w) @ v
    (first,) = torch.autograd.grad(y, x, b.expand_as(y), create_graph=True)
    return torch.autograd.grad(-first[:, 0].mean(), x, create_graph=True)[0]


def everything_is_returned(x, w, v, b):
    hidden = torch.tanh(x @ w)
    u = torch.exp(hidden @ b / 4)
    first = slope(u, x)
    second = slope(first[:, 0], x)
    part = second[:, 0] + slope(first[:, 1], x)[:, 1]
    return part + first[:, 1] * first[:, 0] + second[:, 1], part, second, first, u, hidden


def part_is_detached(x, *weights):
    u = net(x, *weights) * x.detach().mean(0)[0] + net(x.detach(), *weights) * x[:, 0] ** 2
    return laplacian(u, x) + slope(u, x).detach()[:, 0]


def without_a_graph(x, *weights):
    u = net(x, *weights)
    first = slope(u, x)
    for i, column in enumerate(first.T):
        u = u + torch.autograd.grad(column.sum(), x, retain_graph=True)[0][:, i]
    return u + slope(first[:, 0], x)[:, 0]


def picked_by_douts(x, *weights):
    first, basis = slope(net(x, *weights), x), torch.eye(x.size(1), dtype=x.dtype)
    douts = basis[0].expand_as(x), basis[1].repeat(len(x), 1), basis[2, :, None].expand(3, 3)
    rows = [torch.autograd.grad(first, x, dout, create_graph=True)[0] for dout in douts]
    return sum(row[:, i] for i, row in enumerate(rows))


def summed_in_a_loop(x, *weights):
    total = net(x, *weights)
    first = slope(total, x)
    for i in range(x.size(1)):
        total = total + slope(first[:, i], x)[:, i]
    return total


def gathered_in_a_loop(x, *weights):
    first = slope(net(x, *weights), x)
    terms, diagonal, column = [], torch.zeros_like(x), x.new_zeros(len(x), 1)
    for i in range(x.size(1)):
        part = first[:, i : i + 1]
        (second,) = torch.autograd.grad(part, x, torch.ones_like(part), create_graph=True)
        terms.append(second[:, i])
        diagonal[:, i] = second[:, i]
        column += second[:, i : i + 1]
    stacked = torch.stack(terms).sum(0), torch.stack(terms, 1).mean(1)
    return *stacked, sum(terms), diagonal.sum(1), column


OPERATORS = [
    (poisson, 1),
    (poisson, 2),
    (poisson, 6),
    (burgers, 2),
    (biharmonic, 2),
    (biharmonic, 4),
    (stream_function, 3),
    (heat_with_drift, 5),
    (variable_coefficient, 4),
    (slope_of_a_squared_gradient, 4),
    (trace_of_a_hessian, 4),
    (terms_that_cancel, 2),
    (weighted_outputs, 4),
    (everything_is_returned, 2),
    (part_is_detached, 3),
    (without_a_graph, 4),
    (summed_in_a_loop, 10),
    (gathered_in_a_loop, 10),
]


@pytest.mark.parametrize(("function", "columns"), OPERATORS)
def test_operator_matches_eager(function, columns):
    assert_taylor_parity(function, arguments(columns))


def test_columns_picked_by_rows_of_an_identity():
    assert_taylor_parity(picked_by_douts, arguments(3, rows=3))


@pytest.mark.parametrize("columns", [2, 5])
def test_any_count_of_rows(columns):
    assert_taylor_parity(poisson, *(arguments(columns, rows) for rows in (4, 7, 9, 1)))


def test_through_dynamo():
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_taylor_parity(burgers, arguments(2), build=backend)


def pair_distances(h):
    points = h.view(-1, 3, 2)
    i, j = torch.triu_indices(3, 3, 1)
    return (points[:, i] - points[:, j]).norm(dim=-1)


LAYERS = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "softplus": F.softplus,
    "elu": F.elu,
    "powers": lambda h: h**2 + h**3 + (1 + h * h) ** -0.5 + 2**h,
    "quotient": lambda h: h.sin() / (2 + h.flip(1).cos()),
    "atan2": lambda h: torch.atan2(h, h.roll(1, 1)),
    "where": lambda h: torch.where(h > 0, h.exp(), h * h).clamp(max=2),
    "softmax": lambda h: h.softmax(1) * h.log_softmax(1) + h.logsumexp(1, keepdim=True),
    "prod": lambda h: h.prod(1, keepdim=True),
    "pieces": lambda h: torch.cat([a * a.cumsum(1) for a in h.split(2, 1)][::-1], 1),
    "einsum": lambda h: torch.einsum("bi,ji->bj", h, h.detach()).tanh(),
    "transposed einsum": lambda h: torch.einsum("ji,bi->bj", h.detach()[:3], h),
    "transposed product": lambda h: (h.detach() @ h.T).T,
    "spread": lambda h: h.var(1) * h.std(-1, correction=0),
    "gates": lambda h: F.glu(F.logsigmoid(h)),
    "cross": lambda h: torch.cross(h[:, :3], h[:, 3:].exp(), dim=1),
    "padding": lambda h: F.pad(h, (1, -1)) * h[:, :2].repeat(1, 3),
    "pairs": pair_distances,
    "particles": lambda h: F.linear(h.view(-1, 3, 2), h.detach()[:4, :2], h.detach()[0, :4]),
    "batched product": lambda h: h.view(-1, 3, 2) @ h.view(-1, 3, 2).transpose(1, 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_eager(name):
    layer = LAYERS[name]

    def function(x, w):
        u = layer(x @ w / 2).sin()
        return laplacian(u, x) + slope(slope(slope(u, x)[:, 0], x)[:, 1], x)[:, 0]

    def stacked(x, w):
        return laplacian(layer(x @ w / 2).sin(), x)

    assert_taylor_parity(function, lambda: (leaf(5, 2), leaf(2, 6)))
    assert_taylor_parity(stacked, lambda: (leaf(5, 4), leaf(4, 6)))


@pytest.mark.parametrize("columns", [2, 5])
def test_determinants_match_eager(columns):
    def function(x, w):
        matrices = torch.tanh(x @ w).view(-1, 2, 3, 3) + 2 * torch.eye(3)
        sign, size = torch.linalg.slogdet(matrices)
        u = matrices[:, 1].det() + (sign * size.exp()).sum(1).square().log()
        return laplacian(u, x) + 3 * slope(slope(u, x)[:, 0], x)[:, 0], slope(u, x)

    assert_taylor_parity(function, lambda: (leaf(5, columns), leaf(columns, 18)))


def test_a_piece_that_is_not_read_keeps_its_gradient_of_zeros():
    def velocity(x, w, v, other):
        first = slope(torch.tanh(x @ w), x)
        second = slope(torch.tanh(x @ v), x) if other else first
        return slope(torch.stack([first[:, 1], -second[:, 0]], 1)[:, 0], x)

    def make(other):
        return lambda: (leaf(4, 2), leaf(2, 3), leaf(2, 3), other)

    assert_taylor_parity(velocity, make(False))
    with taylor_mode("ALWAYS"):
        assert_parity(velocity, make(True), build=source)


def test_layer_norm_matches_its_formula():
    """Eager's own third derivative of layer_norm is wrong."""

    def function(x, w, scale, normalize):
        return laplacian(normalize(x @ w, scale).sin(), x)

    def by_hand(h, scale):
        centred = h - h.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt() * scale

    args = leaf(5, 4), leaf(4, 6), leaf(6)
    built_in = *args, lambda h, scale: F.layer_norm(h, (6,), scale)
    with taylor_mode("ALWAYS"):
        assert modes(function, *built_in) == ["Taylor"]
        got, want = source(function)(*built_in), function(*args, by_hand)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), args) for y in (got, want)))


COUPLINGS = {
    "mean": lambda h: h - h.mean(0),
    "product": lambda h: h.T.detach() @ h,
    "gram": lambda h: h @ h.T,
    "transpose": lambda h: h + h.T,
    "broadcast": lambda h: h * h[:, 0],
    "first row": lambda h: h * h[:1],
    "roll": lambda h: h * h.roll(1),
    "flip": lambda h: h * h.flip(-2),
    "softmax": lambda h: h.softmax(0),
    "triangle": lambda h: h.cumsum(0).tril(),
    "half rows": lambda h: h.view(2, 8).cumsum(1).view(4, 4),
    "index": lambda h: h * h[torch.tensor([1, 0, 3, 2])],
    "variance": lambda h: h / h.std(0),
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_coupled_rows_stay_in_reverse_mode(name):
    coupling = COUPLINGS[name]

    def function(x, w):
        return laplacian(coupling(x @ w).sin(), x)

    with taylor_mode("ALWAYS"):
        assert set(modes(function, leaf(4, 4), leaf(4, 4))) == {"reverse"}
        assert_parity(function, lambda: (leaf(4, 4), leaf(4, 4)), build=source)


def test_a_source_made_from_another_stays_in_reverse_mode():
    def function(x, w):
        h = x.sin()
        return slope(slope((h @ w).tanh() * x, h)[:, 0], x)

    with taylor_mode("ALWAYS"):
        assert modes(function, leaf(4, 2), leaf(2, 2)) == ["reverse"]
        assert_parity(function, lambda: (leaf(4, 2), leaf(2, 2)), build=source)


def test_relu_keeps_eagers_nones():
    def function(x, w, v, b):
        return laplacian(torch.relu(torch.relu(x @ w) @ v) @ b, x)

    with taylor_mode("ALWAYS"):
        assert_parity(function, arguments(2), build=source)


SINGULAR = {
    "root at zero": lambda x: x.sqrt().sum(1),
    "unused branch": lambda x: torch.where(x > 0, (x - 0.5).sqrt(), x).sum(1).sin(),
    "unused column": lambda x: (x * x).sqrt()[:, 1].sin(),
    "norm at the origin": lambda x: x[:, :1].norm(dim=1).exp() * x[:, 1],
}


@pytest.mark.parametrize("name", SINGULAR)
def test_infinities_are_eagers(name):
    field = SINGULAR[name]

    def function(x):
        return laplacian(field(x), x).detach(), slope(field(x), x)[:, 1].detach()

    def points(first):
        return lambda: (torch.tensor([[first, 2.0], [1.0, 3.0]]).double().requires_grad_(),)

    assert_taylor_parity(function, points(1.0), points(0.0), points(math.inf), points(2.0))


def test_an_infinity_that_only_backward_meets():
    def function(x):
        return laplacian((x**2.5).sum(1).sin(), x)

    def slopes(f):
        x = torch.tensor([[0.0, 2.0], [1.0, 3.0]]).double().requires_grad_()
        return slope(f(x), x).nan_to_num(math.inf, math.inf, math.inf)

    with taylor_mode("ALWAYS"):
        torch.testing.assert_close(slopes(source(function)), slopes(function))


def test_a_second_run_repeats_no_draw_and_no_write():
    def function(scale, count):
        count[0] += 1
        x = (torch.rand(4, 2, dtype=scale.dtype) * scale).requires_grad_()
        curvature = laplacian(x.sqrt().sum(1).sin(), x).detach()
        return curvature, x.detach(), torch.rand(3)

    scales = [torch.tensor(x).double() for x in ([1, 1], [0, 1])]
    assert_taylor_parity(function, *(lambda x=x: (x, data(3)) for x in scales))


def test_a_whole_training_step_updates_once():
    def step(optimizer, points, *weights):
        optimizer.zero_grad()
        x = points.detach().requires_grad_()
        loss = laplacian(net(x.square().sqrt(), *weights), x).nan_to_num().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    seen = []
    for function in (step, source(step)):
        torch.manual_seed(0)
        points, *weights = arguments(2)()
        optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
        with taylor_mode("ALWAYS"):
            losses = [function(optimizer, points, *weights) for _ in range(3)]
            assert "Taylor" in modes(step, optimizer, points, *weights)
            trained = [x.detach().clone() for x in weights]
            seen.append((losses, trained, function(optimizer, points.relu(), *weights), weights))
    torch.testing.assert_close(*seen, equal_nan=True)


def test_random_programs_match_eager(tmp_path):
    programs = [fuzz.load(random_gradients.program(seed), tmp_path) for seed in range(16)]
    outcomes = set(map(random_gradients.check, programs))
    assert outcomes - {("reverse mode", "")} == {("Taylor mode", "")}


def undifferentiated(x, *weights):
    first, total = slope(net(x, *weights), x), 0
    for i in range(x.size(1)):
        total = total + torch.autograd.grad(first[:, i].sum(), x, retain_graph=True)[0][:, i]
    return total


def one_sample(x, w, v, b):
    return torch.tanh(torch.tanh(x @ w + b) @ v) @ b


def trace_outside(x, *weights):
    each = vmap(hessian(one_sample), in_dims=(0, None, None, None))(x, *weights)
    return each.diagonal(dim1=1, dim2=2).sum(1)


def trace_of(outer, inner):
    return lambda x, *weights: vmap(lambda x: outer(inner(one_sample))(x, *weights).trace())(x)


TRACES = [trace_outside, trace_of(jacrev, grad), trace_of(jacfwd, jacfwd), trace_of(jacfwd, jacrev)]


@pytest.mark.parametrize("function", TRACES)
def test_trace_of_each_samples_hessian(function):
    assert modes(function, *wide(8)) == ["Taylor"]
    assert_taylor_parity(function, arguments(2), arguments(2, rows=7), arguments(5))


def test_hessians_that_are_no_plain_second_derivatives():
    def captured(x, *weights):
        def each(x):
            return jacfwd(lambda y: grad(lambda z: one_sample(z * y, *weights))(y))(x).trace()

        return vmap(each)(x)

    def frozen(x, *weights):
        def field(x):
            with torch.no_grad():
                scale = x.sin()
            return one_sample(x * scale, *weights)

        return vmap(hessian(field))(x).diagonal(dim1=1, dim2=2).sum(1).detach()

    def columns(x, w, v, b):
        return vmap(jacfwd(lambda x: torch.tanh(x @ w)))(x), vmap(jacrev(lambda x: x.sin() @ w))(x)

    with taylor_mode("ALWAYS"):
        for function in (captured, frozen, columns):
            assert_parity(function, arguments(2), build=source)


def wide(columns):
    return arguments(columns, rows=256, width=32)()


@pytest.mark.parametrize(
    ("function", "columns", "count"),
    [(burgers, 2, 3), (biharmonic, 2, 9), (stream_function, 3, 9), (poisson, 3, 5)],
)
def test_each_partial_and_each_sum_takes_one_product(function, columns, count):
    assert modes(function, *wide(columns)) == ["Taylor"]
    assert products(function, *wide(columns)) == count + 1  # The first layer's is the value's.


@pytest.mark.parametrize(
    "function", [poisson, summed_in_a_loop, gathered_in_a_loop, undifferentiated]
)
def test_the_program_does_not_grow_with_the_dimensions(function):
    reports = [torch_anf.explain(function, *wide(columns)) for columns in (12, 40)]
    assert len({report.stages["optimized"].count("\n") for report in reports}) == 1
    assert "= loop(" not in reports[0].stages["optimized"]


@pytest.mark.parametrize("function", [poisson, summed_in_a_loop])
def test_a_width_that_varies_gets_a_plan_in_taylor_mode(function):
    compiled = source(function)
    for columns in (12, 14, 16):
        args = wide(columns)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, s=saved: s.append(x), lambda x: x):
            got = compiled(*args)
        torch.testing.assert_close(got, function(*args))
        assert 256 * columns * 32 in [x.numel() for x in saved]  # The stacked first derivatives.


@pytest.mark.parametrize("columns", [12, 70])
def test_stacks_run_in_row_blocks_and_one_is_saved_for_each_layer(columns):
    make = arguments(columns, rows=131, width=32)
    report = torch_anf.explain(summed_in_a_loop, *make())
    saved = int(re.search(r"saving (\S+) bytes", str(report))[1].replace(",", ""))
    assert saved < 1.7 * 131 * columns * 32 * 8
    forward = report.stages["bytecode"].partition("_backward")[0]
    assert max(len(re.findall(r"\bmm\b", line)) for line in forward.splitlines()) >= 4
    assert_parity(summed_in_a_loop, make, build=source)


def test_recording_runs_autograd_once_for_all_columns(monkeypatch):
    engine, runs = torch.autograd._engine_run_backward, []
    monkeypatch.setattr(
        torch.autograd, "_engine_run_backward", lambda *x, **y: runs.append(1) or engine(*x, **y)
    )
    assert modes(poisson, *wide(7)) == ["Taylor"]
    assert len(runs) == 2


@may_fall_back
def test_a_write_between_two_columns_is_still_an_error():
    def function(x, w):
        hidden = torch.tanh(x @ w)
        first = slope(hidden, x)
        total = slope(first[:, 0], x)
        hidden.mul_(2)
        return total + slope(first[:, 1], x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch_anf.compile(function)(leaf(3, 2), leaf(2, 2))


def test_reverse_mode_is_kept_where_it_is_less_work():
    def penalty(x, *weights):
        return slope(slope(net(x, *weights), x).square(), x)

    assert modes(penalty, *wide(16)) == ["reverse"]
    assert "(it is less work)" in str(torch_anf.explain(penalty, *wide(16)))
    with taylor_mode("NEVER"):
        assert modes(poisson, *wide(16)) == []


def test_source_that_is_computed_from_an_earlier_gradient():
    def descend(y, w):
        total = 0
        for _ in range(2):
            y = y.detach().requires_grad_()
            first = slope((y * w).cosh(), y)
            total, y = total + slope(first, y), y - 0.1 * first
        return total

    with taylor_mode("ALWAYS"):
        assert "Taylor" in modes(descend, data(3), leaf(3))
        assert_parity(descend, lambda: (data(3), leaf(3)), build=source)
