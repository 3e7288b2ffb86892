"""The results that the recorder works out for itself, against real tensors'."""

import itertools

import pytest
import torch

from torch_anf import _compat
from torch_anf._capture.fake_results import plain_result
from torch_anf._capture.operators import type_of

OPERANDS = {
    "matrix": lambda: torch.ones(2, 3),
    "row": lambda: torch.ones(3),
    "column": lambda: torch.ones(2, 1),
    "wrong": lambda: torch.ones(4),
    "empty": lambda: torch.ones(0, 3),
    "scalar": lambda: torch.ones(()),
    "transposed": lambda: torch.ones(3, 2).t(),
    "double": lambda: torch.ones(2, 3, dtype=torch.float64),
    "integer": lambda: torch.ones(2, 3, dtype=torch.int64),
    "float": lambda: 0.5,
    "complex": lambda: 2j,
}


def test_a_plain_result_is_right_or_left_to_pytorch():
    answered = set()
    for names in itertools.product(OPERANDS, repeat=2):
        with _compat.faking(_compat.OwnShapes()):
            found = plain_result("mul.Tensor", [OPERANDS[name]() for name in names])
        if found is not None:
            answered.add(names)
            assert type_of(found) == type_of(torch.mul(*(OPERANDS[name]() for name in names)))
    assert {("row", "matrix"), ("matrix", "column"), ("double", "float")} <= answered


@pytest.mark.parametrize("name", ["gt.Tensor", "add_.Tensor"])
def test_other_operators_are_left_to_pytorch(name):
    with _compat.faking(_compat.OwnShapes()):
        assert plain_result(name, [torch.ones(2), torch.ones(2)]) is None
