"""A staged loop or branch means what it would mean unrolled, and so does a size of 0 or 1."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_parity, leaf, may_fall_back, source

import torch_anf
from torch_anf._frontends.source import switches

PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


@program
def list_holds_a_tensor_that_is_written(x, n):
    y, history = x.clone(), [x * 2]
    for _ in range(n):
        y += 0.1
        history.append(y)
    return torch.stack(history)


@program
def returned_states_depend_on_each_other(x, n):
    states = []
    for _ in range(n):
        states.append(x := x.sin())
    return x.sum(), states


@program
def returned_list_holds_one_tensor_twice(x, n):
    y, states = x.detach() + 1, []
    for i in range(n):
        if i % 2:
            y = y.cos()
        states.append(y)
    return states


@program
def result_of_no_trips_is_the_input(x, n):
    y = x
    for _ in range(n):
        y = y.sin()
    return (x * y).sum(), y


@program
def result_of_one_trip_is_the_input(x, n):
    last, y = x * 2, x
    for _ in range(n):
        last, y = y, y.sin()
    return (x * x).sum(), last


@program
def result_is_written_on_some_paths(x, n):
    state = x * 2
    before = state.sum()
    for i in range(n):
        if i > 1:
            state += 1
    return before, state


@program
def result_is_read_in_the_trip_that_writes_it(x, n):
    state, total = x * 2, x.sum()
    for _ in range(n):
        state += x
        total = total + state.sum()
    return total, state


@program
def results_need_a_gradient_on_some_paths(x, n):
    h = torch.zeros_like(x)
    for _ in range(n):
        h = (h + x).sin()
    return h.cos(), h.detach() + 1 if x.sum() * 0 + n > 2 else h * 2


@program
def inner_gradient_for_a_buffer_that_is_written(x, n):
    state = x * 1
    total = state.sum() * 3
    for _ in range(n):
        state += x
        total = total + state.square().sum()
    return torch.autograd.grad(total, state, create_graph=True)[0]


@program
def inner_gradient_passes_earlier_trips_through_a_buffer(x, n):
    state, total = torch.zeros_like(x), x * 0
    for _ in range(n):
        total = total + torch.autograd.grad((state * x).sum(), x, create_graph=True)[0]
        state += x.sin()
    return total


@program
def chosen_tensor_is_transposed_in_place(x, n):
    first = x * 1
    (first if x.sum() * 0 + n > 1 else x * 2).t_()
    return first * 1


@program
def result_is_a_view_of_the_input(x, n):
    for _ in range(n):
        x = x.t()
    return x


@program
def view_needs_eagers_strides(x, n):
    x = x.t()
    for _ in range(n):
        x = x.sin()
    return x.t().view(-1) * 2


@program
def lazy_conjugates(x, n):
    z = torch.complex(x, x)
    for _ in range(n):
        z = z.conj()
    return z.imag * 1


WEIGHT = torch.nn.Parameter(torch.ones(3))


@program
def class_of_a_loops_result(x, n):
    y = WEIGHT
    for _ in range(n):
        y = y * 2
    return x * isinstance(y, torch.nn.Parameter)


@program
def contiguous_copies_after_a_transpose(x, n):
    h = x * 1
    for _ in range(n):
        h = h.t() + 1
    h.contiguous().add_(1)
    return h * 1


@program
def draws_follow_the_layout(x, n):
    for _ in range(n):
        x = F.dropout(x.t().sin(), 0.5) + torch.rand_like(x)
    return x


@program
def layout_is_read_after_a_branch(x, n):
    y = (x if x.sum() * 0 + n > 1 else x.t()).sin()
    return y * y.stride(0) * (1 + y.is_contiguous())


@program
def scatters_give_contiguous_results(x, n):
    added = x.t().sin().index_add(0, torch.arange(3), x)
    return F.dropout(added, 0.5), F.dropout(2 ** x.t(), 0.5)


@program
def contiguous_of_few_rows(x, n):
    picked = (x * 1)[torch.arange(3) < n].t()
    picked.contiguous().add_(1)
    picked.reshape(-1).mul_(2)
    return picked * 1


@program
def reductions_of_few_rows(x, n):
    picked = x[torch.arange(3) < n]
    return picked.prod(0), picked.logsumexp(1), picked.squeeze() * 2


@program
def gradient_through_earlier_trips_for_what_is_written_later(x, n):
    state, h = x * 1, x.cos()
    for _ in range(n):
        h = (h * (state + 0.5)).tanh()
        h = h + torch.autograd.grad(h.sum(), state, create_graph=True)[0]
    state[0] = 1
    return h + state


@program
def gradient_for_a_chosen_tensor_that_is_written_later(x, n):
    a = x * 2
    chosen = a if x.sum() > -100 else x * 3
    (slope,) = torch.autograd.grad((chosen + 1).sin().sum() + (a + 1).cos().sum(), chosen)
    a.add_(x)
    return slope + a


@program
def largest_elements_in_turn(x, n):
    z = x.flatten().clone()
    for _ in range(n):
        z[z.argmax()] = -9.0
        z[z.argmax()] -= x[0, 0].abs()
    return z


@program
def bounds_read_from_what_is_written(x, n):
    z = x.flatten().clone()
    z[z.argmax()] = -9.0
    z[z.argmax()] = -8.0
    z[int(z.argmin()) :] += 1
    return z * n


@program
def index_that_is_written_after_its_use(x, n):
    z, position = x * 1, torch.zeros((), dtype=torch.int64)
    for _ in range(n):
        row = z[position]
        position += 1
        row += x[0]
    return z


@program
def equal_starts_stay_apart(x, n):
    a, b = x.detach() + 1, x.detach() + 1
    for _ in range(int(x.sum() * 0) + n):
        a, b = a.sin(), b.cos()
    return a, b


@program
def best_so_far_is_a_copy(x, n):
    current, best = x.detach() + 1, x.detach() - 1
    for _ in range(int(x.sum() * 0) + n):
        current = current / 2
        if current.sum() < 100:
            best = current.clone()
    return current, best


@program
def equal_results_of_one_branch(x, n):
    a, b = (x.sin(), x.sin()) if x.sum() > -100 else (x * n, x + n)
    return a, b


@program
def range_up_to_an_int_or_a_float(x, n):
    end = 2
    for _ in range(int(x.sum() * 0) + n):
        end = end * 1.5
    return torch.arange(end)


@pytest.mark.parametrize("f", PROGRAMS)
def test_staged_as_unrolled(f):
    with switches.staging("every"):
        assert_parity(f, *[lambda n=n: (leaf(3, 3), n) for n in (3, 0, 1, 2)], build=source)


def independent_items(x, n):
    return [(x * i).sin() for i in range(n)]


def transposed_start(x, n):
    h = x.t()
    for _ in range(n):
        h = F.dropout(h.contiguous() @ x, 0.5) + F.dropout(h, 0.5).sum()
    return h


@pytest.mark.parametrize("f", [independent_items, transposed_start])
def test_stays_staged_where_nothing_can_tell(f):
    assert_parity(f, lambda: (leaf(3, 3), 12), build=source)
    assert "loop(" in torch_anf.explain(f, leaf(3, 3), 12).stages["imported"]


def passed_on_by_a_loop(x, y, n):
    for _ in range(int(n)):
        y = x.tanh()
    return y


def passed_on_by_a_branch(x, y, n):
    return x.tanh() if n > 0 else y


def viewed_by_a_branch(x, y, n):
    return y.view_as(y) if n > 0 else y


def viewed_by_a_loop(x, y, n):
    for _ in range(int(n)):
        y = x.view_as(x)
    return y


@pytest.mark.parametrize("is_contiguous", [True, False])
@pytest.mark.parametrize(
    "f", [passed_on_by_a_loop, passed_on_by_a_branch, viewed_by_a_branch, viewed_by_a_loop]
)
def test_a_gradient_for_an_input_that_is_passed_on_comes_from_its_other_uses(f, is_contiguous):
    compiled, y = source(f), leaf(3, 3) if is_contiguous else leaf(3, 3).t()
    for n in map(torch.tensor, (2, 0)):
        result = compiled(x := y.sin(), y, n)
        assert (result is y) == (n == 0)
    torch.testing.assert_close(torch.autograd.grad(x.sum(), result)[0], y.cos())


def test_a_view_of_an_input_is_not_taken_for_it():
    y = leaf(3)
    assert source(viewed_by_a_branch)(y, y, torch.tensor(1)) is not y


def test_a_result_that_may_be_an_input_or_its_twin_is_the_right_one():
    def either(x, y, n):
        return x if n > 0 else y

    compiled, x, y = torch_anf.compile(either), leaf(3), leaf(3)
    assert compiled(x, y, torch.tensor(1)) is x
    with pytest.warns(torch_anf.FallbackWarning, match="either of two inputs"):
        assert compiled(twin := y.view_as(y), y, torch.tensor(1)) is twin
    assert compiled(twin, y, torch.tensor(0)) is y
    mapped = torch.vmap(compiled, (0, 0, None))(rows := leaf(2, 3), leaf(2, 3), torch.tensor(1))
    assert torch.equal(mapped, rows)


@may_fall_back
def test_a_handler_sees_that_one_path_allows_no_view():
    def f(x):
        z = x * 1 if x[0, 0] > 0 else x.t() * 1
        try:
            return z.view(-1)
        except RuntimeError:
            return z[0]

    signs = [lambda sign=sign: (sign * leaf(3, 3).abs(),) for sign in (1, -1)]
    assert_parity(f, *signs, build=torch_anf.compile)
