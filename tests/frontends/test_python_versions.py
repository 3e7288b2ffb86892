"""Programs whose meaning, syntax or code objects differ from one release of Python to another."""

import random
import runpy
import sys

import pytest
import torch
from support import source
from twins import assert_same, lenient

item = 3.0


def on_a_tensor(function):
    def scenario(build):
        x = torch.tensor([1e16, 1.0, -1e16, 0.1], dtype=torch.float64, requires_grad=True)
        for scale in (1, 2):
            yield (y := build(function)(x * scale))
            yield torch.autograd.grad(y.sum(), x)[0]

    return scenario


def sums_constants(x):
    return x[1] * sum([1e16, 1.0, -1e16]) + x[1] * 2 * sum([1e16, 1.0, -1e16], True)


def sums_run_time_numbers(x):
    return x[1] * sum(x.tolist())


def sums_numbers_and_then_a_tensor(x):
    return sum([1e16, 1.0, -1e16, x[1]])


def reads_docstrings(x):
    def told():
        """One line,
        and another."""

    def untold():
        "text".upper()

    return x * len(told.__doc__) * (2 if untold.__doc__ is None else 3)


@pytest.mark.parametrize(
    "f", [sums_constants, sums_run_time_numbers, sums_numbers_and_then_a_tensor, reads_docstrings]
)
def test_meaning_is_this_pythons(f):
    assert_same(on_a_tensor(f))


# From Python 3.12 a comprehension has no frame, and its variables are listed with the function's.
def hides_a_global(x):
    x = sum([x.sin() * item for item in (1, 2)]).cos()
    random.getstate()
    return (x * item).sin().cos()


def hides_a_variable(x):
    k = x.sin().cos().sin()
    parts = [x * k for k in (1, 2) if random.getstate()]
    return (parts[1].sin() * k).cos()


def captures_its_variable(x):
    k = x.sin().cos().sin()
    readers = [lambda: k for k in (1, 2)]  # noqa: B023
    random.getstate()
    return (readers[0]() * k).sin().cos()


@pytest.mark.parametrize("f", [hides_a_global, hides_a_variable, captures_its_variable])
def test_comprehension_in_a_function_that_is_split(f):
    assert_same(on_a_tensor(f), lenient)


NEW_SYNTAX = """
T = 2.0

def generic[T](x: T) -> T:
    def inner[U](y: U) -> U:
        return y.sin()
    return inner(x) * len(f"{"quoted":>{9}}")

def reads_its_parameter[T](x):
    return (x.sin() * isinstance(T, float)).cos()

def inner_reads_its_parameter(x):
    def inner[T](y):
        return y * isinstance(T, float)
    return inner(x.sin()).cos()

def names_a_type(x):
    type T = float
    return (x.sin() * isinstance(T, float)).cos()
"""


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is from Python 3.12")
@pytest.mark.parametrize(
    "name, build",
    [
        ("generic", source),
        ("reads_its_parameter", lenient),
        ("inner_reads_its_parameter", lenient),
        ("names_a_type", lenient),
    ],
)
def test_type_parameters(name, build, tmp_path):
    (tmp_path / "new_syntax.py").write_text(NEW_SYNTAX)
    assert_same(on_a_tensor(runpy.run_path(str(tmp_path / "new_syntax.py"))[name]), build)
