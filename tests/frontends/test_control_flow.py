"""Branches, loops and recursion from Python source: right to second order, and compiled once."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, compilations, data, leaf, source
from torch import nn
from torch.testing import assert_close

import torch_anf
from torch_anf._capture.recorder import Recorder


def check(fn, *makers):
    assert_parity(fn, *makers, build=source)


def trips(*counts):
    return [lambda n=n: (leaf(3), leaf(3), n) for n in counts]


def loops_in(fn, *args):
    return torch_anf.explain(fn, *args).stages["imported"].count("loop(")


def recurrent(xs, w):
    h, outputs = xs.new_zeros(xs.size(1)), []
    for t in range(xs.size(0)):
        h = torch.tanh(xs[t] + w @ h)
        outputs.append(h)
    return torch.stack(outputs)


def walk(node, left, right, leaves):
    if node < 0:
        return leaves[-node - 1]
    return (walk(left[node], left, right, leaves) * walk(right[node], left, right, leaves)).sin()


def decay(x, w, n):
    for _ in range(n):
        x = x * w.tanh()
    return x


ONE_COMPILATION = {
    "trips": (decay, trips(3, 0, 1, 40)),
    "length": (recurrent, [lambda n=n: (leaf(n, 3), leaf(3, 3)) for n in (5, 9, 1, 2)]),
    "tree": (
        walk,
        [
            lambda: (1, [-1, 0], [-2, -3], leaf(3, 2)),
            lambda: (2, [-4, -2, 1], [-1, 0, -3], leaf(4, 2)),
            lambda: (-1, [-1], [-2], leaf(2, 2)),
        ],
    ),
}


@pytest.mark.parametrize("name", ONE_COMPILATION)
def test_new_trip_count_length_or_tree_does_not_recompile(name, caplog):
    fn, makers = ONE_COMPILATION[name]
    caplog.set_level(logging.INFO, logger="torch_anf")
    check(fn, *makers)
    assert len(compilations(caplog)) == 1


def test_nested_loops_with_break_and_continue():
    def f(x, w, n):
        for i in range(n):
            for j in range(i, 0, -2):
                if j == 3:
                    continue
                x = (x * w + j).sin()
                if x.sum() > 2:
                    break
            else:
                x = x * 0.5
        return x

    check(f, *trips(0, 2, 7, 9))
    assert loops_in(f, *trips(3)[0]()) == 2


def test_return_from_inside_two_loops():
    def f(x, w, n):
        while x.abs().sum() < 50:
            for i in range(n):
                x = x * (1.5 + w.abs())
                if x.abs().max() > 9:
                    return x * i
        return -x

    check(f, *trips(1, 2, 5))


def test_writes_in_a_loop_to_an_intermediate_and_an_argument():
    def f(x, counts, n):
        rows, total = torch.zeros(n + 1, 3, dtype=x.dtype), torch.zeros_like(x)
        for t in range(n):
            total += x * t
            rows[t] = (total * 2).sin()
            if total.sum() > 0:
                counts[0] += 1
        return rows * counts[0]

    check(f, *[lambda n=n: (leaf(3), torch.ones(2).double(), n) for n in (4, 4, 6)])


def test_write_after_a_branch_reaches_the_tensor_that_was_chosen():
    def f(x, w):
        a, b = x * 1, w * 1
        chosen = a if x.sum() > 0 else b
        chosen.mul_(3)
        return a + 2 * b

    check(f, lambda: (leaf(3).abs(), leaf(3)), lambda: (-leaf(3).abs(), leaf(3)))


def test_write_to_what_a_loop_carried_from_an_earlier_trip():
    def f(x, w, n):
        buffer = previous = x * 1
        for _ in range(n):
            buffer += w
            x = x + (previous * 2).sin()
            previous = buffer if x.sum() > 0 else x
        return x

    check(f, *trips(1, 3, 4))


def test_write_to_a_loops_result_keeps_it_rolled():
    def f(x, w, n):
        total = x.sum() * 0
        for _ in range(n):
            total = total + (x := x * w).sum()
        total /= 2
        return total

    check(f, *trips(0, 3))
    assert loops_in(f, *trips(3)[0]()) == 1


def test_changing_a_result_leaves_the_tape_alone():
    def f(x, w, n):
        for _ in range(n):
            x = (x * w).tanh()
        return x

    x, w = leaf(3), leaf(3)
    want = torch.autograd.grad((f(x, w, 3) * 2).sum(), (x, w))
    assert_close(torch.autograd.grad(source(f)(x, w, 3).mul_(2).sum(), (x, w)), want)


def test_changing_a_loops_input_or_a_second_backward_raises():
    x, compiled = data(3), source(decay)
    y = compiled(x, leaf(3), 3).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    (y := compiled(x, leaf(3), 3).sum()).backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_draws_in_a_loop_are_replayed_and_leave_the_generator_alone():
    def f(x, w, n):
        for _ in range(n):
            x = F.dropout(x * w, 0.3).sin() + torch.rand_like(x)
        return x

    check(f, *trips(4, 2))
    after = []
    for function in (f, source(f)):
        torch.manual_seed(1)
        y = function(x := leaf(3), leaf(3), 3).sum()
        torch.rand(2)
        torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()
        after.append(torch.rand(2))
    assert_close(*after)


def test_last_state_keeps_its_edge_to_the_stacked_states():
    def f(xs, w):
        h, outputs = torch.zeros_like(xs[0]), []
        for x in xs:
            h = (x + h * w).tanh()
            outputs.append(h)
        return torch.stack(outputs, dim=1), h

    check(f, *[lambda n=n: (leaf(n, 3), leaf(3)) for n in (4, 1, 2, 6)])
    assert loops_in(f, leaf(4, 3), leaf(3)) == 1


def test_gradient_between_two_results_of_a_loop():
    def f(x, w, n):
        energy = x.sum()
        for _ in range(n):
            x = (x * w).sin()
            energy = (x * x).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    check(f, *trips(1, 3))


def test_gradient_in_a_loop_for_a_tensor_from_outside_it():
    def f(x, w, n):
        for _ in range(n):
            (slope,) = torch.autograd.grad((x * w).sin().sum(), w, create_graph=True)
            x = x + 0.1 * slope
        return x

    check(f, *trips(1, 3))


def test_forces_in_a_loop_stay_rolled():
    def f(x, w, n):
        for _ in range(n):
            x = x.clone()
            x = x - 0.1 * torch.autograd.grad((x * x * w).cos().sum(), x, create_graph=True)[0]
        return x

    check(f, *trips(0, 3))


def test_list_that_is_read_as_it_grows_and_returned():
    def f(x, w, n):
        states, norms = [x, w], []
        for i in range(n):
            states.append((states[-1] * states[i]).sin())
            norms.append(states[-1].norm().item())
        return torch.cat(states) * (1 + len(states)), torch.tensor(sum(norms))

    check(f, *trips(0, 1, 5))


def test_a_recursion_that_cannot_be_staged_is_not_unrolled_to_the_limit(monkeypatch):
    def program(x, n):
        seen = torch.zeros_like(x)

        def descend(h, left):
            if left <= 0:
                return h
            seen.add_(h)
            return descend(h.sin(), left - 1)

        return descend(x, n) + seen

    calls, emit = [], Recorder.emit
    monkeypatch.setattr(Recorder, "emit", lambda *args: calls.append(args[1]) or emit(*args))
    assert_parity(program, lambda: (leaf(3), 3), build=source)
    assert 3 <= calls.count("sin") < 30


def test_mutual_recursion():
    def even(x, w, n):
        return x if n == 0 else odd(x * w, w, n - 1).sin()

    def odd(x, w, n):
        return x.exp() if n == 0 else even(x + w, w, n - 1) * w

    check(even, *trips(5, 4, 0, 1))


def test_weight_of_a_branch_that_is_never_taken_gets_none():
    def f(x, w, n):
        for _ in range(n):
            x = x * w if x.sum() > 100 else x.sqrt()
        return x

    check(f, lambda: (leaf(3).abs(), leaf(3), 3))


def test_absent_gradient_of_a_carry_makes_no_nan():
    def f(x, w, n):
        y = x
        for _ in range(n):
            x, y = y * 2, (x * w).sqrt()
        return x

    check(f, lambda: (leaf(3), torch.zeros(3).double().requires_grad_(), 1))


def test_numbers_at_run_time():
    def f(x, w, n):
        step = 1
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            step = min(step * 0.9, math.exp(-(x[n % 3].item() ** 2)))
            x = x + step * w[-1 - n % 2]
        return x * round(step * 10)

    check(f, *trips(1, 6, 7))


def test_raise_names_run_time_values_and_the_line():
    @source
    def f(x):
        for i in range(len(x)):
            if x[i] > 1:
                raise ValueError(f"{x[i].item():.1f} at {i}")
        return x

    with pytest.raises(ValueError, match=r"2\.5 at 1") as error:
        f(torch.tensor([0.0, 2.5, 3.0]))
    assert __file__ in error.value.__notes__[0]
    assert_close(f(torch.zeros(3)), torch.zeros(3))


def test_variable_that_no_trip_has_bound():
    @source
    def f(x, n):
        for _ in range(n):
            y = x * 2
        return y

    assert_close(f(x := data(3), 2), x * 2)
    with pytest.raises(UnboundLocalError):
        f(x, 0)


def test_structure_that_depends_on_the_data_keeps_eagers_draws():
    def f(x):
        noisy = x + torch.rand_like(x)
        return {"up": noisy} if x.sum() > 0 else [noisy, noisy * torch.rand_like(x)]

    check(f, lambda: leaf(3).abs(), lambda: -leaf(3).abs(), lambda: leaf(3).abs())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_pytorchs_recurrent_modules(kind, dtype):
    net = kind(3, 2).to(dtype)

    def f(x, params):
        return net(x)[0]

    def make():
        return leaf(4, 2, 3, dtype=dtype), list(net.parameters())

    assert_parity(f, make, build=source, tolerance=1e-4)


def test_map_under_the_backend():
    from torch._higher_order_ops import map as mapped

    def f(xs, w):
        return mapped(lambda x, w: (x * w).sin(), xs, w)

    compiled = torch.compile(f, backend="anf", fullgraph=True, options={"strict": True})
    assert torch.autograd.gradgradcheck(compiled, (leaf(12, 2), leaf(2)))


def test_second_derivative_through_a_flat_gradient_after_nested_branches():
    def bent(a, b):
        return (a * 2 if a <= 0 else max(a, b).sin()).abs()

    assert_parity(bent, *[lambda: (leaf(), leaf())] * 4, build=source)


def test_an_input_that_is_indexed_and_then_carried_keeps_its_length():
    def relax(v, trips):
        for t in range(trips):
            v = v * 0.5 + v[t % 4] / len(v)
        return v

    assert_parity(relax, *(lambda n=n: (leaf(n), 12) for n in (4, 6, 9)), build=source)
