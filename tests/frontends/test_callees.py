"""Functions that are chosen, built or passed on at run time are staged, and are right."""

import functools
import logging

import pytest
import torch
from support import assert_parity, bytecode, compilations, leaf, source
from torch import nn
from torch.testing import assert_close

LAYERS = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), f()) for f in (nn.Tanh, nn.SiLU, nn.Softplus))
LAYERS.double()
WEIGHTS = nn.ParameterList(torch.randn(4, dtype=torch.float64) for _ in range(3))


def choices(call):
    return torch.randint(-3, 3, (10 + call,))


def routed(h, choices):
    for choice in choices:
        h = LAYERS[int(choice)](h)
    return h


def routed_to_members(h, choices):
    for choice in choices:
        h = LAYERS[choice].forward(h) * WEIGHTS[choice] + LAYERS[choice].training
    return h


def chosen_a_trip_early(h, choices):
    w = h.cos()
    table = [torch.sin, lambda v: (v * w).tanh(), LAYERS[0].forward]
    f = torch.cos
    for choice in choices:
        h, f = f(h), table[int(choice)]
    return f(h)


def chosen_by_a_branch(h, choices):
    def scaled(by):
        return lambda v, shift=0.5: (v * by + shift).sin()

    for choice in choices:
        f = scaled(h.exp()) if choice > 0 else scaled(2)
        h = f(h) + f(h.flip(0), shift=1)
    return h


def composed(x, choices):
    f = torch.sin
    for _ in choices:
        x = x + 0.1

        def f(v, inner=f, scale=x.cos()):  # noqa: B008
            return inner(v * scale) + v

    return f(x)


def composed_by_a_helper(x, choices):
    def after(first, second):
        return lambda v: second(first(v))

    def turn(angle, i):
        both = angle.sin(), i
        return lambda v: (v * both[0] + both[1] / 10).tanh()

    f = torch.cos
    for i, choice in enumerate(choices):
        f = after(f, turn(x * choice, i))
    return f(x) * f(x.flip(0))


def sees_a_later_value(x, choices):
    f = torch.sin
    for choice in choices:
        if choice > 0:

            def f(v):
                return v * x  # noqa: B023

        x = x.cos()
    return f(x + 1)


def continued(x, choices):
    def descend(x, finish):
        if x.abs().max() < 0.05:
            return finish(x)
        return descend(0.7 * x, lambda y: finish(y.tanh() + x.sin()))

    return descend(x * choices.abs().sum() / 10, lambda y: y * x)


def differentiated_inside(x, choices):
    (slope,) = torch.autograd.grad(composed(x, choices).sum(), x, create_graph=True)
    return slope.sin()


STAGED = [
    routed,
    routed_to_members,
    chosen_a_trip_early,
    chosen_by_a_branch,
    composed,
    composed_by_a_helper,
    sees_a_later_value,
    continued,
    differentiated_inside,
]


@pytest.mark.parametrize("f", STAGED)
def test_new_callees_compile_nothing(f, caplog):
    caplog.set_level(logging.INFO, logger="torch_anf")
    makers = [lambda call=call: (leaf(4), choices(call)) for call in range(6)]
    assert_parity(f, *makers, build=source)
    assert len(compilations(caplog)) <= 2  # The second is for the length of `choices`.
    assert "switch_layer" in bytecode(f, *makers[0]())


def test_a_chosen_layers_weights_get_their_gradients_to_third_order():
    h, picks, seen = leaf(4), torch.tensor([0, 2] * 6), []
    for f in (routed, source(routed)):
        y, weights = f(h, picks).sum(), list(LAYERS.parameters())
        for _ in range(3):
            found = torch.autograd.grad(y, weights, create_graph=True, allow_unused=True)
            y = sum(x.sin().sum() for x in found if x is not None)
            seen.append(found)
    assert seen[0][2] is None
    assert_close(seen[3:], seen[:3])


def test_a_choice_out_of_range_raises_and_the_function_still_works():
    compiled, h = source(routed), leaf(4)
    with pytest.raises(IndexError):
        compiled(h, torch.tensor([0] * 10 + [3]))
    assert_close(compiled(h, picks := choices(0)), routed(h, picks))


def returns_its_choice(h, choices):
    f = torch.sin if choices[0] > 0 else torch.cos
    return h * 2, f(h) if f is torch.sin else h


def changes_what_it_captured(h, choices):
    def make(v):
        def f(u):
            return u * v

        yielded = f
        v = v + 1
        return yielded

    f = torch.sin
    for choice in choices[:3]:
        f = make(h) if choice > 0 else f
    return f(h)


def counts_its_calls(h, choices):
    def counter():
        count = 0

        def f(u):
            nonlocal count
            count += 1
            return u * count

        return f

    f = counter() if choices[0] > 0 else torch.sin
    return f(h) + f(h)


def writes_what_it_captured(h, choices):
    held = h * 2
    f = (lambda u, v=held: u * v.sin()) if choices[0] > 0 else torch.cos
    held.add_(1)
    return f(h)


def held_by_a_partial(h, choices):
    f = functools.partial([torch.add, torch.mul, torch.sub][int(choices[0])], h)
    return f(h.sin())


@pytest.mark.parametrize(
    "f",
    [
        returns_its_choice,
        changes_what_it_captured,
        counts_its_calls,
        writes_what_it_captured,
        held_by_a_partial,
    ],
)
def test_what_a_closure_of_the_ir_cannot_show_is_still_right(f):
    assert_parity(
        f, *(lambda call=call: (leaf(4), choices(call)) for call in range(5)), build=source
    )
