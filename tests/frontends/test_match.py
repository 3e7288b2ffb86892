"""The match statement."""

import enum
from collections import defaultdict, deque
from dataclasses import dataclass

import pytest
import torch
from support import assert_parity, leaf, source
from twins import recordings

import torch_anf


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclass
class Point:
    a: float
    b: float = 0.0


def classify(x, subject):
    first = 100
    match subject:
        case torch.Tensor(shape=[_, n]) as matrix:
            return x * matrix.sum() * n
        case torch.Tensor() | None | True:
            return x
        case "relu" | Mode.FAST:
            return x * 2
        case 1:
            return x * 3
        case [first, 0]:
            return x * 4 * first
        case [(a, b), *rest, last] if a < b:
            return x * 5 * (len(rest) + last)
        case {"scale": float(scale), **rest}:
            return x * 6 * scale + len(rest)
        case Point(0, b=b) | Point(b, 1):
            return x * 7 * b
        case str():
            return x * 8
    return x * first


SUBJECTS = [
    *(None, True, 1, 1.0, 2, "relu", "ab", Mode.FAST, Mode.SLOW, [3, 0], (3, 1), deque([2, 0])),
    *([(1, 2), 3, 4, 5], [(2, 1), 3], {"scale": 2.0, "k": 1}, {"scale": 2}, defaultdict(float)),
    *(Point(0, 3), Point(4, 1), Point(4, 2), torch.ones(2, 3), torch.ones(2)),
]


def test_every_kind_of_pattern():
    compiled, x = source(classify), torch.ones(1)
    assert [compiled(x, s).item() for s in SUBJECTS] == [classify(x, s).item() for s in SUBJECTS]


def test_a_run_time_subject_is_staged(caplog):
    def f(x):
        for row in x:
            match int(row.argmax()):
                case 0:
                    x = x.sin()
                case 1 | 2 if row.sum() > 0:
                    continue
                case other:
                    x = x * other
        return x

    makers = [lambda: leaf(12, 4)] * 3
    assert recordings(caplog, lambda: assert_parity(f, *makers, build=source)) == 1


def test_the_subject_is_evaluated_once():
    log = []

    def subject():
        log.append(1)
        return 3

    @source
    def f(x):
        match subject():
            case 1 | 2:
                return x
            case _:
                return -x

    assert f(torch.ones(())) == -1 and log == [1]


def test_too_many_sub_patterns_raise():
    def f(x):
        match Point(1):
            case Point(_, _, _):
                return x

    with pytest.raises(TypeError, match="sub-patterns"):
        torch_anf.compile(f)(torch.ones(1))
