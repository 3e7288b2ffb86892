"""What solvers and potentials are written with: tables, searches, messages, arrays and sizes."""

import bisect

import numpy as np
import pytest
import torch
from support import assert_parity, leaf, source
from twins import assert_same, lenient, recordings

KNOTS = [-1.0, 0.0, 0.0, 0.5, 2.0]


@pytest.mark.parametrize("find", [bisect.bisect_left, bisect.bisect_right])
def test_bisect_on_a_tensors_value_is_staged(find, caplog):
    def scenario(build):
        f = build(
            lambda t: t + find(KNOTS, t) + 10 * find(KNOTS, t.item(), 1, 4, key=lambda k: 2 * k)
        )
        yield from (f(torch.tensor(t)) for t in (-2.0, -1.0, 0.0, 0.7, 2.0, 3.0, float("nan")))

    assert recordings(caplog, lambda: assert_same(scenario)) == 1


def test_insort_writes_to_the_list_once():
    def scenario(build):
        knots = [0.0, 2.0]

        @build
        def f(x, t):
            bisect.insort(knots, t)
            return x * knots[1]

        for t in (1.0, 0.5, 3.0):
            yield from (f(torch.ones(1), t), list(knots))

    assert_same(scenario)


def stepper(table):
    def f(x, n):
        for _ in range(n):
            for weight in table:
                kind = "last" if weight == 1 else "inner"  # These could not be joined.
                x = x.sin() * weight if kind == "last" else x + weight
        return x

    return f


def test_condition_on_a_held_table_lets_a_long_loop_be_staged():
    assert_parity(stepper(torch.tensor([0.5, 1.0])), lambda: (leaf(3), 3000), build=source)


def test_held_table_that_changes_is_seen():
    def scenario(build):
        f = build(stepper(table := torch.tensor([0.5, 1.0])))
        for first in (0.5, 1.0, 0.25, 1.0):
            table.data[0] = first
            yield f(torch.ones(2), 10)

    assert_same(scenario)


@pytest.mark.parametrize("is_held", [False, True])
def test_flag_that_a_later_trip_sets_is_no_constant(is_held):
    def scenario(build):
        held = torch.tensor([False])

        @build
        def f(x, n):
            flag = held if is_held else torch.tensor([False])
            for _ in range(n):
                x = x * 2 if flag[0] else x + 1
                flag.logical_not_()
            return x

        yield from (f(torch.ones(1), 11), f(torch.ones(1), 12))

    assert_same(scenario)


def test_flag_that_is_a_tensor_or_a_bool_is_staged(caplog):
    def f(x):
        for row in x:
            accepts = row.sum() > 0
            if row[0] > 1:
                accepts = False
            if row[1] > 1:
                accepts = True
            if accepts:
                x = x.sin()
        return x

    makers = [lambda: leaf(40, 2)] * 3
    assert recordings(caplog, lambda: assert_parity(f, *makers, build=source)) == 1


def test_such_a_flag_keeps_its_type_where_that_is_read():
    def scenario(build):
        @build
        def f(x):
            accepts = x.sum() > 0
            if x[0] > 1:
                accepts = False
            return x * isinstance(accepts, bool)

        yield from (f(torch.tensor([2.0])), f(torch.tensor([0.5])))

    assert_same(scenario)


def test_message_is_formatted_only_if_it_is_raised():
    @source
    def f(x, n):
        for i in range(n):
            assert x.sum() < 20, f"step {i} of {n}: {x.sum().item():.1f}, " + str(x)
            x = x + 1
        return x

    assert f(torch.zeros(1), 10) == 10
    with pytest.raises(AssertionError, match=r"step 20 of 30: 20\.0, tensor\(\[20\.\]\)"):
        f(torch.zeros(1), 30)


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.from_numpy, torch.tensor])
def test_array_that_becomes_a_tensor_is_an_input(convert, caplog):
    def scenario(build):
        @build
        def f(points):
            x = convert(points).requires_grad_()
            return torch.autograd.grad(x.sin().sum(), x)[0]

        yield from (f(np.arange(n) / 2 + n) for n in (3, 3, 4, 5, 6))

    assert recordings(caplog, lambda: assert_same(scenario)) == 2


@pytest.mark.parametrize(
    "read",
    [
        len,
        bool,
        float,
        lambda a: a.sum(),
        lambda a: a[0],
        lambda a: next(iter(a)),
        lambda a: a.T * 2,
    ],
)
def test_array_that_numpy_reads_is_read_afresh(read):
    def scenario(build):
        box = [np.zeros(1)]
        f = build(lambda x: x * torch.as_tensor(read(box[0] if read is not float else box[0][0])))
        yield f(torch.ones(1))
        box[0][0] = 3
        yield f(torch.ones(1))

    assert_same(scenario)


def test_write_through_a_tensor_is_seen_by_numpy():
    def scenario(build):
        total = np.zeros(2)

        @build
        def f(x):
            torch.from_numpy(total).add_(x)
            return x * total.sum()

        yield from (f(torch.ones(2)), f(torch.ones(2)), total.tolist())

    assert_same(scenario, lenient)


def test_sizes_stay_symbols(caplog):
    def f(x, index):
        near = (x @ x.T > 0).fill_diagonal_(False)
        size = x.size()[:0] + (int(index.max()) + 1,) + x.size()[1:]
        return x.new_zeros(size).index_add(0, index, near.double() @ x) * int(x.numel() - 1)

    makers = [lambda n=n: (leaf(n, 2), torch.arange(n) // 2) for n in range(3, 8)]
    assert recordings(caplog, lambda: assert_parity(f, *makers, build=source)) == 2


def test_no_grad_inside_a_loop_leaves_it_staged():
    @torch.no_grad()
    def scale(x):
        return x.abs().max()

    def f(x, n):
        for _ in range(n):
            x = (x / scale(x)).sin()
        return x

    assert_parity(f, lambda: (leaf(3), 3000), build=source)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_input_that_requires_a_gradient_only_for_a_while(requires_grad):
    def scenario(build):
        w = leaf(3)

        def forces(x):
            (slope,) = torch.autograd.grad(
                (x.requires_grad_() * w).sin().sum(), x, create_graph=True
            )
            x.requires_grad_(False)
            return slope

        f = build(lambda x: (forces(x) * x + forces(x), x * 2, x))
        for _ in range(2):
            y, constant, same = f(x := leaf(3).detach().requires_grad_(requires_grad))
            y.sum().backward()
            yield from (
                y,
                w.grad,
                constant.requires_grad,
                x.requires_grad,
                same is x,
                x.grad is None,
            )

    assert_same(scenario)


def test_shapes_are_compared_without_becoming_constants(caplog):
    def f(x, y):
        rows = x[x[:, 0] > 0]
        assert rows.shape == (rows.shape[0], 2) and list(x.shape) != [x.shape.numel()]
        pairs = torch.triu_indices(len(x), len(x), 1), torch.tril_indices(len(rows), len(rows), -1)
        near = x[pairs[0]].prod(0).sum() + rows[pairs[1][0]].sum()
        return near * torch.einsum("ni,nj,ij", x, x, y) * (2 if x.shape == y.shape else 3)

    makers = [lambda n=n: (leaf(n, 2), leaf(2, 2)) for n in range(3, 9)]
    assert recordings(caplog, lambda: assert_parity(f, *makers, build=source)) == 2


def test_grid_up_to_a_run_time_float(caplog):
    def scenario(build):
        f = build(lambda end: torch.arange(1, end.item(), 2))
        yield from (f(torch.tensor(end)) for end in (4.5, 5.0, 1.0, 20.1))
        with pytest.raises(RuntimeError, match="step sign"):
            f(torch.tensor(0.5))

    assert recordings(caplog, lambda: assert_same(scenario)) == 1


def finishes_inside(x):
    facts = {"steps": 0}
    while True:
        x = x.sin() * 0.9
        facts["steps"] += 1
        if x.abs().max() > 1e-3:
            continue
        facts["last"] = x * 1e3
        return facts["last"] * facts["steps"]


def breaks_out(x):
    facts = {}
    while True:
        x = x.sin()
        if x.abs().max() < 1e-3:
            facts["last"] = x * 1e3
            break
        x = x * 0.9
    return facts["last"]


@pytest.mark.parametrize("f", [finishes_inside, breaks_out])
def test_loop_whose_last_trip_is_unlike_the_others_is_staged(f, caplog):
    makers = [lambda: leaf(3), lambda: 0.01 * leaf(3), lambda: 1e-5 * leaf(3)]
    assert recordings(caplog, lambda: assert_parity(f, *makers, build=source)) == 2
