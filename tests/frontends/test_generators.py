"""Draws from a torch.Generator."""

import pytest
import torch
from support import leaf
from torch.utils.checkpoint import checkpoint
from twins import assert_same, lenient, recordings

DRAWS = {
    "randn": lambda g: torch.randn(5, generator=g),
    "rand": lambda g: torch.rand(2, 3, generator=g, dtype=torch.float64),
    "randint": lambda g: torch.randint(2, 9, (4,), generator=g),
    "randperm": lambda g: torch.randperm(6, generator=g),
    "multinomial": lambda g: torch.multinomial(torch.ones(5), 3, generator=g),
    "bernoulli": lambda g: torch.bernoulli(torch.full((9,), 0.5), generator=g),
    "normal": lambda g: torch.normal(torch.ones(3), 2.0, generator=g),
    "uniform_": lambda g: torch.empty(4).uniform_(-1, 2, generator=g),
    "column": lambda g: torch.zeros(20, 3)[:, 0].normal_(generator=g),
    "init": lambda g: torch.nn.init.xavier_uniform_(torch.empty(3, 3), generator=g),
}


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_eagers_and_advance_only_their_generator(name):
    def scenario(build):
        f, generator = build(DRAWS[name]), seeded()
        yield from (f(generator), f(generator), f(seeded(2)), generator.get_state(), torch.rand(1))

    assert_same(scenario)


def test_noise_in_a_loop_is_the_same_at_second_order(caplog):
    def scenario(build):
        generator = seeded()

        @build
        def f(y, n):
            for _ in range(n):
                y = y + 0.1 * y.sin() * torch.randn(3, generator=generator)
            return y

        for n in (10, 13, 0):
            y = f(x := leaf(3), n)
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            yield from (y, *torch.autograd.grad(slope.sum(), x), generator.get_state())

    assert recordings(caplog, lambda: assert_same(scenario)) == 1


def test_a_wrong_assumption_draws_once():
    def scenario(build):
        generator = seeded()

        @build
        def f(x):
            noise = torch.randn(2, generator=generator)
            return {"y": noise} if x.sum() > 0 else [noise]

        yield from (f(torch.ones(1))["y"], f(-torch.ones(1))[0], f(torch.ones(1))["y"])
        yield generator.get_state()

    assert_same(scenario)


def test_a_draw_on_one_path_only():
    def scenario(build):
        generator = seeded()
        f = build(lambda x: x * torch.rand(1, generator=generator) if x.sum() > 0 else x + 1)
        for sign in (1, -1, 1):
            yield from (f(sign * torch.ones(1)), generator.get_state())

    assert_same(scenario)


def test_generator_made_and_seeded_inside(caplog):
    def scenario(build):
        @build
        def f(seed):
            generator = torch.Generator()
            unseeded = torch.rand(2, generator=generator)
            state = generator.manual_seed(seed).get_state()
            first = torch.rand(2, generator=generator)
            generator.set_state(state)
            return unseeded + first * torch.rand(2, generator=generator)

        yield from map(f, range(5))

    assert recordings(caplog, lambda: assert_same(scenario)) == 2


def test_two_arguments_may_be_one_generator_or_the_default():
    def scenario(build):
        f = build(
            lambda a, b: torch.rand(2, generator=a) - torch.rand(2, generator=b) + torch.rand(2)
        )
        a, b = seeded(), seeded()
        yield from (f(a, b), f(a, a), f(a, torch.default_generator), f(b, a))

    assert_same(scenario)


def test_checkpoint_draws_again_as_in_eager():
    def scenario(build):
        generator = seeded()

        def noisy(x):
            return x * torch.rand(3, generator=generator)

        y = build(lambda x: checkpoint(noisy, x, use_reentrant=False))(x := leaf(3))
        yield from (y, *torch.autograd.grad(y.sum(), x))

    assert_same(scenario, lenient)
