"""The result type of an ATen call that has no shape function in C++, from fake tensors.

What is not constant becomes a symbol with no hint, so the answer holds for all its values. Probing
with numbers could agree by chance, as the size of x[:2] does for any two probes above 1.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf import _C, _compat
from torch_anf._capture import interrupts
from torch_anf._capture.operators import Operator, type_of
from torch_anf._capture.sizes import UNKNOWN, to_size

if TYPE_CHECKING:
    from torch_anf._C import TypeSpec


class _StandIns:
    """Fakes for the types of one call's operands."""

    def __init__(self, op: Operator) -> None:
        self._op = op
        self.shapes = _compat.OwnShapes()
        self.symbols: dict[Any, _C.Size] = {}
        self._numbers: dict[_C.Size, torch.SymInt] = {}
        self.is_symbolic = self.has_unknown_strides = self.has_unknown_number = False
        self.may_broadcast = False  # Some size may be 1.

    def operand(self, arg: Any, declared: str) -> Any:
        if isinstance(arg, list):
            return [self.operand(item, declared) for item in arg]
        if isinstance(arg, tuple):
            return self._tensor(*arg)
        if not isinstance(arg, type | _C.Size):
            return arg
        if declared == "SymIntType":
            return self._number(arg) if isinstance(arg, _C.Size) else self._unknown(least=None)
        kind = int if isinstance(arg, _C.Size) else arg
        if declared not in ("TensorType", "NumberType", "FloatType"):
            raise TypeError(f"the type of {self._op.name} may depend on a run-time {kind.__name__}")
        self.has_unknown_number = True
        return kind(1)

    def _unknown(self, least: int | None) -> torch.SymInt:
        self.is_symbolic = True
        self.may_broadcast |= least != 2
        number = _compat.unknown_int(self.shapes, is_size=least is not None)
        if least:
            _compat.assume(number >= least)
        return number

    def _number(self, size: _C.Size | int) -> torch.SymInt | int:
        if isinstance(size, int):
            return self._unknown(least=0) if size == UNKNOWN else size
        if size not in self._numbers:
            number = self._unknown(next((n for n in (2, 1, 0) if size.is_at_least(n)), None))
            self._numbers[size], self.symbols[number.node.expr] = number, size
        return self._numbers[size]

    def _tensor(self, dtype: Any, device: Any, sizes: Sequence[Any], strides: Any) -> Tensor:
        numbers = [self._number(size) for size in sizes]
        if strides is not None and (found := _strides(sizes, strides, numbers)) is not None:
            return torch.empty_strided(numbers, found, dtype=dtype, device=device)
        self.has_unknown_strides = True
        return torch.empty(numbers, dtype=dtype, device=device)


def _strides(sizes: Sequence[Any], strides: Sequence[Any], numbers: list[Any]) -> list[Any] | None:
    """In terms of the sizes' stand-ins, if each is a constant or continues another dimension."""

    def exact(n: Any) -> _C.Size:
        return n if isinstance(n, _C.Size) else _C.Size(n)

    known = {exact(stride): stride for stride in strides if isinstance(stride, int)}
    for _ in sizes:
        for size, stride, number in zip(sizes, map(exact, strides), numbers):
            if stride in known and (past := stride.multiply(exact(size))) not in known:
                known[past] = known[stride] * number
    found = [known.get(exact(stride)) for stride in strides]
    return None if any(stride is None for stride in found) else found


def infer(op: Operator, args: Sequence[Any]) -> "TypeSpec":
    stand_ins = _StandIns(op)
    with (
        interrupts.held(),
        _compat.faking(stand_ins.shapes),
        _compat.no_autocast(),
        torch.no_grad(),
    ):
        kinds = (_element_kind(argument.real_type) for argument in op.arguments)
        fakes = list(map(stand_ins.operand, args, kinds))
        if stand_ins.has_unknown_number and op.name.partition(".")[0] in ("arange", "range"):
            # Only in these does a Scalar decide a size.
            bounds = sum(not a.kwarg_only for a in op.arguments)
            result = op(*(type(bound)(1) for bound in fakes[:bounds]), *fakes[bounds:])
            return result.dtype, result.device, (UNKNOWN,), None
        with _compat.symbolic_dispatch() if stand_ins.is_symbolic else contextlib.nullcontext():
            result = op(*fakes)
        symbols = stand_ins.symbols
        if stand_ins.may_broadcast and (assumed := _compat.assumed_equalities(stand_ins.shapes)):
            # Sizes that were taken to be equal may broadcast, and then the result has the other.
            if any(len(equality.free_symbols) < 2 for equality in assumed):
                raise TypeError(f"the type of {op.name} depends on whether a size is 1")
            symbols = {}
        found = type_of(result, lambda size: to_size(size, symbols))
    return _without_strides(found) if stand_ins.has_unknown_strides else found


def _element_kind(declared: Any) -> str:
    while declared.kind() in ("OptionalType", "ListType"):
        declared = declared.getElementType()
    return str(declared.kind())


def _without_strides(found: "TypeSpec") -> "TypeSpec":
    if isinstance(found, list):
        return [_without_strides(item) for item in found]
    return (*found[:3], None) if isinstance(found, tuple) else found
