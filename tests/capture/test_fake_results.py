"""The results that the recorder works out for itself, against real tensors'."""

import itertools

import pytest
import torch

from torch_anf import _compat
from torch_anf._capture.fake_results import plain_result
from torch_anf._capture.known_results import result_of
from torch_anf._capture.operators import operator_named, tensors_in, type_of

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


CALLS = {
    "select.int": lambda x: (x, 0, 1),
    "split.Tensor": lambda x: (x, 1),
    "t": lambda x: (x,),
    "expand": lambda x: (x, [4, *x.shape]),
    "clone": lambda x: (x,),
    "gt.Scalar": lambda x: (x, 0),
    "floor_divide": lambda x: (x, x),
    "remainder.Tensor": lambda x: (x, x),  # Its real kernel refuses zeros that are ints.
    "sum.dim_IntList": lambda x: (x, [0], True),
    "cat": lambda x: ([x, x],),
}


def layout_of(result, given):
    shares = [_compat.storage_id(x) == _compat.storage_id(given) for x in tensors_in(result)]
    return type_of(result), shares, [x.storage_offset() for x in tensors_in(result)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("operand", ["matrix", "transposed", "integer"])
def test_a_result_has_eagers_layout_and_memory_each_time(name, operand):
    op, real = operator_named(name), OPERANDS[operand]()
    want = layout_of(op(*CALLS[name](real)), real)
    for _ in range(2):
        with _compat.faking(_compat.OwnShapes()):
            fake = OPERANDS[operand]()
            assert layout_of(result_of(op, CALLS[name](fake)), fake) == want
