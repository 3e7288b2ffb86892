"""Loops whose lanes never meet run a block of lanes at a time, on several threads."""

import pytest
import torch
from support import assert_parity, bytecode, leaf, source

from torch_anf._capture import llvm

pytestmark = pytest.mark.skipif(llvm.vector_bytes() == 0, reason="this processor has no FMA")

TRIPS = 12


def paths(x, rate, kicks):
    time, cost, seen = rate[0] * 0, x.new_zeros(()), []
    for kick in kicks:
        time = time + rate.sum() / 10
        x = (x + time.sin() * kick).tanh() * rate[1]
        cost = cost + x.square().mean()
        seen.append(x)
    return cost + time, torch.stack(seen)


def particles(x, rate, kicks):
    q = torch.stack([x, x.cos(), -x], 1)
    for kick in kicks:
        force = q / (q.square().sum(1, keepdim=True) + 1)
        q = q - rate * force
        q[:, 1] += kick / 4
    return q


def coupled(step):
    def simulate(x, rate, kicks):
        for kick in kicks:
            x = (step(x, rate) + kick).tanh()
        return x

    return simulate


def first_is_zero(x, rate):
    x = x * rate[0]
    x[0] = 0.0
    return x


def reads_its_sum(x, rate, kicks):
    total = x.new_zeros(())
    for kick in kicks:
        x = (x + kick * rate[0] + total).tanh()
        total = total + x.mean()
    return x, total


PROGRAMS = {
    "paths": paths,
    "particles": particles,
    "reads_its_sum": reads_its_sum,
    "mean_field": coupled(lambda x, rate: x - rate[0] * x.mean()),
    "ring": coupled(lambda x, rate: x.roll(1, 0) * rate[0]),
    "leader": coupled(lambda x, rate: x * x[-1] * rate[0]),
    "largest": coupled(lambda x, rate: rate[0] * x / x.abs().amax()),
    "boundary": coupled(first_is_zero),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(("lanes", "threads"), [(1024, 2), (9001, 1), (9001, 3)])
def test_blocks_of_lanes_give_eagers_answers(name, lanes, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_parity(
            PROGRAMS[name], lambda: (leaf(lanes), leaf(3), leaf(TRIPS, lanes)), build=source
        )
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("program", [paths, particles])
def test_independent_lanes_have_no_limit_of_size(program):
    args = leaf(100_000), leaf(3), torch.randn(TRIPS, 100_000, dtype=leaf(1).dtype)
    assert "no machine code" not in bytecode(program, *args)


def test_any_count_of_lanes():
    compiled = source(paths)
    for lanes in (2000, 3000, 2, 17, 20_000):
        args = leaf(lanes), leaf(3), leaf(TRIPS, lanes)
        got, want = (f(*args)[0] for f in (compiled, paths))
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y, args) for y in (got, want)))


def test_a_padded_size_is_not_taken_for_the_lanes():
    def beside(x, y, kernel):
        for _ in range(10):
            x, y = x.sin(), torch.conv1d(y, kernel, padding=1).tanh()
        return x, y

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_parity(beside, lambda: (leaf(1024), leaf(1, 1, 1022), leaf(1, 1, 3)), build=source)
    finally:
        torch.set_num_threads(threads)
