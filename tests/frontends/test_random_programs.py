"""A quick slice of what tests/fuzz.py runs at length."""

import fuzz
import pytest
from random_programs import HEADER
from random_python import program
from support import slow_except


@pytest.mark.parametrize("seed", slow_except(range(60, 76), range(63, 67)))
def test_random_program_matches_eager(seed, tmp_path):
    outcome, reason = fuzz.check(program(seed), tmp_path, seed)
    assert outcome in ("passed", "fell back"), reason


@pytest.mark.parametrize("seed", range(24))
def test_small_random_program_matches_eager(seed, tmp_path):
    outcome, reason = fuzz.check(program(seed, bodies=seed % 4), tmp_path, seed)
    assert outcome in ("passed", "fell back"), reason


# What random programs have found, as the bodies of `program(x, y, state, n, rows, log)`.
FOUND = {
    "planning ends when a call reads two lists": """
    outer = [torch.where(y > 0.023, y, y).flip(1).sin() for i in range(n + 1)]
    if n % 2 == 0:
        v = ((x @ x).sum(0, keepdim=True) * (x.detach() * x)).sin()
        def f(a):
            inner = [(v.mean() + x).reshape(-1).view(SIZE, SIZE).tanh() for i in range(n + 1)]
            for e in inner:
                a = (a + e * e).sin()
            return (inner[-1] @ inner[0]).sigmoid().tanh()
        y = f(f(y))
        x = f(torch.where(x > -0.777, x, torch.stack(outer).mean(0))).tanh()
    k = 0
    while k < 3 and x.sum() < 2.033:
        k += 1
        x, y = y, x
    return x + y + outer[-1]
""",
    "a body is lifted though its gradient is never read": """
    def f(unread, left):
        if left <= 0:
            return x
        return f(slope(x, y).tanh(), left - 1).sin()
    return f(y, n)
""",
    "and so is one inside a loop": """
    for i in range(n):
        def f(unread, left):
            if left <= 0:
                return x
            return f(slope(y + state, unread).sin(), left - 1).sin()
        x = f(y, n)
    return x
""",
    "a backward returns a view of a gradient that is absent": """
    v = (x.t() + state).sin()
    for _ in x:
        y, x = x, y
    y = v if n > 1 and bool(x.sum() < 0.673) else y
    y = torch.cat(y.split(2, 1)[::-1], 1).tanh()
    x = x * x
    return [x, x, y]
""",
    "a loop of no trips gives back what Python has read": """
    def f():
        class Local:
            gain = 0.5
        return y.sin()
    x = f().sin()
    for i in range(n):
        y = x.tanh()
    return [x, y]
""",
    "an argument that a loop writes depends on the loop's result": """
    for i in range(n):
        x = x.sin()
        state.index_add_(0, torch.arange(SIZE), x)
    class Local:
        gain = 0.513
    return [state, x]
""",
}


@pytest.mark.parametrize("name", FOUND)
def test_what_was_found(name, tmp_path):
    assert fuzz.check(HEADER.format(", log") + FOUND[name], tmp_path, 2) == ("passed", "")


def test_a_write_under_no_grad_does_not_hide_a_loops(tmp_path):
    body = """
    for i in range(n):
        state[:, 1] += x[1]
        x = (state + 0.5).sin()
    with torch.no_grad():
        state[1].add_(x[2])
    return [x, state]
"""
    outcome, reason = fuzz.check(HEADER.format(", log") + body, tmp_path, 2)
    assert outcome == "fell back" and "a write under no_grad" in reason


def test_rounding_is_excused_only_where_the_program_magnifies_it(tmp_path, monkeypatch):
    def with_error(size):
        return lambda function: lambda x, *rest: function(x * (1 + size), *rest)

    text = HEADER.format(", log") + "    return (x * 1e10).sin()\n"
    for size, outcome in (2.0**-52, "ill-conditioned"), (1e-12, "failed"):
        monkeypatch.setattr(fuzz.torch_anf, "compile", with_error(size))
        assert fuzz.check(text, tmp_path)[0] == outcome


def test_a_wrong_gradient_is_caught_and_cut_down(tmp_path, monkeypatch):
    def with_wrong_sign(function):
        return lambda x, *rest: function(2 * x.detach() - x, *rest)

    monkeypatch.setattr(fuzz.torch_anf, "compile", with_wrong_sign)
    outcome, reason = fuzz.check(source := program(2), tmp_path)
    assert outcome == "failed" and "gradient" in reason
    reduced = fuzz.reduce(source, tmp_path, 20)
    assert len(reduced.partition("def program")[2]) < len(source.partition("def program")[2]) / 2
