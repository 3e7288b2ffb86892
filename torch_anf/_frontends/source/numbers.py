"""Python's arithmetic on numbers that are known only at run time."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.values import Number, Raised

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine

_MATH = "sqrt exp log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf"

# The primitive for each function, and the kind of its result if that is always the same.
PRIMITIVES: dict[Any, tuple[str, type | None]] = {
    **{getattr(operator, name): (name, None) for name in ("add", "sub", "mul", "floordiv", "mod")},
    **{getattr(operator, name): (name, bool) for name in ("lt", "le", "eq", "ne")},
    **{getattr(math, name): (name, float) for name in _MATH.split()},
    operator.truediv: ("div", float),
    operator.pow: ("pow", None),
    operator.and_: ("and", None),
    operator.or_: ("or", None),
    operator.neg: ("neg", None),
    operator.not_: ("not", bool),
    abs: ("abs", None),
    min: ("min", None),
    max: ("max", None),
    int: ("int", int),
    float: ("float", float),
    round: ("round", int),
    math.floor: ("floor", int),
    math.ceil: ("ceil", int),
    math.trunc: ("int", int),
}
_MIRRORED = {operator.gt: operator.lt, operator.ge: operator.le}
_BINARY = {"add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "div", "pow"}
_BINARY |= {"and", "or", "min", "max"}
_ON_SIZES = {"add", "sub", "mul", "floordiv", "mod", "lt", "le", "eq", "ne", "neg"}


def is_dynamic(value: Any) -> bool:
    return isinstance(value, Number | _compat.Symbolic)


def kind_of(value: Any) -> type | None:
    """bool, int or float. None for anything that is not such a number."""
    if isinstance(value, Number):
        return value.kind
    if isinstance(value, _compat.Symbolic):
        kind: type = value.node.pytype
        return kind
    if isinstance(value, float):  # NumPy's float64 too.
        return float
    return type(value) if type(value) in (bool, int) else None


def operand(m: "Machine", number: Any) -> Any:
    if isinstance(number, Number):
        return number.value
    return float(number) if isinstance(number, float) else m.recorder.operand(number)


def as_number(m: "Machine", number: Any) -> Any:
    """A symbol of PyTorch's as one of our numbers, or as a constant if it has become one."""
    if not isinstance(number, _compat.Symbolic):
        return number
    value = m.recorder.operand(number)
    if isinstance(value, int | float):
        return value
    return Number(value, number.node.pytype, made_from=(operator.pos, (number,)))


def converted(m: "Machine", number: Any, kind: type) -> Any:
    return number if kind_of(number) is kind else apply(m, kind, number)


def can_apply(function: Any, operands: tuple[Any, ...]) -> bool:
    name = PRIMITIVES.get(_MIRRORED.get(function, function), ("",))[0]
    if not name or len(operands) != (2 if name in _BINARY else 1):
        return False
    return all(map(kind_of, operands)) and any(map(is_dynamic, operands))


def apply(m: "Machine", function: Callable[..., Any], *operands: Any) -> Any:
    """One of PRIMITIVES, or `>` or `>=`, on any mix of numbers."""
    if not any(map(is_dynamic, operands)):
        return m.run_python(function, *operands)
    if function in _MIRRORED:
        function, operands = _MIRRORED[function], operands[::-1]
    name, kind = PRIMITIVES[function]
    kinds = set(map(kind_of, operands))
    if kinds == {function}:
        return operands[0]
    if name in _ON_SIZES and kinds == {int} and any(isinstance(x, torch.SymInt) for x in operands):
        # PyTorch must see how sizes are related. It may also know the answer.
        sizes = [m.static(x) if m.can_pin(x) else x for x in operands]
        if not any(isinstance(x, Number) for x in sizes):
            return function(*sizes)
    if name == "pow" and float not in kinds:
        operands = operands[0], m.static(operands[1])  # Its sign decides the result's kind.
        kind = float if operands[1] < 0 else int
    if name in ("min", "max") and len(kinds) > 1:
        operands = tuple(converted(m, x, float if float in kinds else int) for x in operands)
    if kind is None:
        keeps_bool = kinds == {bool} and name in ("and", "or", "min", "max")
        kind = float if float in kinds else bool if keeps_bool else int
    operands = tuple(as_number(m, x) for x in operands)
    numbers = [x for x in operands if isinstance(x, Number)]
    if not numbers:
        return m.run_python(function, *operands)
    result = Number(m.recorder.emit(f"num.{name}", [operand(m, x) for x in operands], kind), kind)
    result.made_from = function, operands
    result.loop = next((x.loop for x in numbers if x.loop), None)
    if all(x.hint is not None for x in numbers):
        hints = (x.hint if isinstance(x, Number) else x for x in operands)
        result.sources = frozenset().union(*(x.sources for x in numbers))
        try:
            result.hint = m.run_python(function, *hints)
        except Raised:
            m.outside.pins |= result.sources  # Other values may not raise.
            raise
        if type(result.hint) is complex:
            raise Unsupported("a fractional power of a negative number")
    return result


def item(m: "Machine", tensor: Tensor) -> Number:
    if tensor.is_complex():
        raise Unsupported("item() of a complex tensor")
    kind = bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int
    scalar = m.run_torch(Tensor.view, tensor, ()) if tensor.dim() else tensor
    return Number(m.recorder.emit("_local_scalar_dense", [m.recorder.detached(scalar)], kind), kind)


def symbol(m: "Machine", number: Number) -> Any:
    """What a torch function can take in a number's place."""
    if number.kind is bool or m.can_pin(number):
        return m.static(number)
    if number.symbol is None:
        number.symbol = _compat.unknown_number(m.shapes, number.kind)
        m.recorder.symbols.define_number(number.symbol, number.value)
    return number.symbol
