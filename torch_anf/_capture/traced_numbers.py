"""Python's arithmetic on numbers, in forms that torch.export can trace.

A number that comes from sizes is one of PyTorch's symbolic numbers. One that comes from data, or
that a loop carries, stays in a tensor until an operator needs the number itself.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "pow")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "neg", "abs")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
}
_ON_SYMBOLS: dict[str, Callable[..., Any]] = _OPERATORS | {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "int": torch.sym_int,
    "float": torch.sym_float,
    "floor": math.floor,
    "ceil": math.ceil,
}
_ON_TENSORS: dict[str, Callable[..., Any]] = _OPERATORS | {
    "div": lambda a, b: a.double() / b,
    "min": torch.minimum,
    "max": torch.maximum,
    "not": torch.logical_not,
    "where": lambda test, a, b: torch.where(test.bool(), a, b),
    "int": lambda x: x.long(),
    "float": lambda x: x.double(),
    "floor": lambda x: x.floor().long(),
    "ceil": lambda x: x.ceil().long(),
    "round": lambda x: x.round().long(),
}
_KEEP_BOOLS = ("and", "or", "not", "where", "min", "max")


class Boxed:
    """A number in a 0-d tensor on the CPU, whose dtype is as wide as Python's."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @staticmethod
    def of(tensor: Tensor) -> "Boxed":
        """What `tensor.item()` gives."""
        dtype = tensor.dtype if tensor.dtype == torch.bool else torch.int64
        if tensor.is_floating_point() or tensor.is_complex():
            dtype = torch.promote_types(tensor.dtype, torch.float64)
        return Boxed(tensor.detach().reshape(()).to("cpu", dtype))

    @functools.cached_property
    def number(self) -> Any:
        return self.tensor.item()


def box(number: Any) -> Boxed:
    if isinstance(number, Boxed):
        return number
    if isinstance(number, torch.SymBool):
        return Boxed(box(torch.sym_ite(number, 1, 0)).tensor.bool())
    kind = number.node.pytype if isinstance(number, _compat.Symbolic) else type(number)
    dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    return Boxed(torch.scalar_tensor(number, dtype=dtypes[kind], device="cpu"))


def unbox(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(unbox, value)]
    return value.number if isinstance(value, Boxed) else value


def compute(name: str, args: Sequence[Any]) -> Any:
    """`name` is that of one of the IR's `num` functions."""
    if name in _ON_SYMBOLS and not any(isinstance(x, Boxed | torch.SymBool) for x in args):
        return _ON_SYMBOLS[name](*args)
    tensors = [box(x).tensor for x in args]
    if name not in _KEEP_BOOLS:
        tensors = [x.long() if x.dtype == torch.bool else x for x in tensors]
    if name in _ON_TENSORS:
        return Boxed(_ON_TENSORS[name](*tensors))
    return Boxed(getattr(torch, name)(tensors[0].double()))  # Such as sqrt or sin.
