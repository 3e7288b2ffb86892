"""An input that is written, and that a branch or loop may then hand back."""

import pytest
import torch
from support import data, leaf, source
from torch.testing import assert_close


def viewed_by_a_loop(x, state, n):
    for _ in range(n):
        state = state.reshape(-1).view(3, 3)
    return state


def left_by_no_trips(x, state, n):
    for _ in range(n):
        state = (state * x).sin()
    return state


def left_by_two_loops(x, state, n):
    return left_by_no_trips(x, viewed_by_a_loop(x, state, n), n)


def chosen_by_a_branch(x, state, n):
    return state if x.square().sum() * n > 0 else x * 2


def row_of_a_choice(x, state, n):
    return chosen_by_a_branch(x, state, n)[0]


@pytest.mark.parametrize("make", [leaf, data])
@pytest.mark.parametrize(
    "rest",
    [viewed_by_a_loop, left_by_no_trips, left_by_two_loops, chosen_by_a_branch, row_of_a_choice],
)
def test_a_result_shares_the_memory_of_a_written_input(rest, make):
    def f(x, state, n):
        state[0] = x[0]
        return rest(x, state, n)

    def observe(f, n):
        torch.manual_seed(0)
        state = (x := make(3, 3)) * 2
        result = f(x, state, n)
        state.add_(1)
        return result, result is state

    compiled = source(f)
    for n in 10, 0, 11:
        assert_close(observe(compiled, n), observe(f, n))
