"""id(), and tensors as the keys of dicts and sets."""

import pytest
import torch
from support import source
from twins import assert_same, lenient, recordings


def distinct_sum(*tensors):
    return sum({id(x): x for x in tensors}.values())


def test_id_tells_whether_two_arguments_are_one(caplog):
    def scenario(build):
        f, a, b = build(distinct_sum), torch.ones(2), torch.full((2,), 5.0)
        for pair in [(a, b), (a, a), (b, a), (b, b), (a + 1, b + 1)]:
            yield f(*pair)

    assert recordings(caplog, lambda: assert_same(scenario)) == 2


def test_id_of_objects_made_inside():
    def scenario(build):
        def f(x):
            y, items = x * 2, []
            return distinct_sum(y, y, x, y + 0) * (id(items) == id(items) != id([]))

        yield build(f)(torch.ones(2))

    assert_same(scenario)


def test_id_after_a_branch_on_data():
    def scenario(build):
        def f(x):
            y = x * 2
            return distinct_sum(y, y if x.sum() > 0 else x * 3)

        compiled = build(f)
        yield from (compiled(torch.ones(2)), compiled(-torch.ones(2)))

    assert_same(scenario)


@pytest.mark.parametrize("make", [set, list, frozenset, dict.fromkeys])
def test_id_against_those_kept_outside(make):
    def scenario(build):
        a, b = torch.ones(2), torch.ones(2)
        frozen = make([id(b)])
        f = build(lambda x: x * (0 if id(x) in frozen else 1))
        yield from (f(a), f(b), f(a))

    assert_same(scenario)


def test_id_that_is_stored_is_the_real_one():
    def scenario(build):
        seen, (a, b) = {}, torch.ones(2, 2)

        @build
        def f(x):
            seen[id(x)] = seen.get(id(x), 0) + 1
            return x * seen[id(x)]

        yield from (f(a), f(b), f(a), seen == {id(a): 2, id(b): 1})

    assert_same(scenario)


def test_id_of_a_result_is_the_real_one():
    y, address = lenient(lambda x: (y := x * 2, id(y)))(torch.ones(2))
    assert address == id(y)


def test_dict_from_outside_keyed_by_tensors():
    def scenario(build):
        a, b, rates = torch.ones(2), torch.ones(2), {}
        f = build(lambda x: x * rates.get(x, 1.0))
        yield f(a)
        rates[a] = 3.0
        yield from (f(a), f(b))
        rates[b] = 4.0
        yield from (f(b), f(a))

    assert_same(scenario)


def test_many_objects_from_outside_stay_apart():
    tensors = [torch.ones(()) for _ in range(70)]
    f = source(lambda: distinct_sum(*tensors))
    assert f() == 70
    tensors[69] = tensors[68]
    assert f() == 69
