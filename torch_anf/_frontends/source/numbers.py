"""Python's arithmetic on numbers that are known only at run time."""

import contextlib
import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import Number, Raised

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
_NEVER_RAISE = {"add", "sub", "mul", "lt", "le", "eq", "ne", "and", "or", "neg", "not", "abs"}
_NEVER_RAISE |= {"min", "max", "float"}


def is_dynamic(value: Any) -> bool:
    return isinstance(value, Number | _compat.Symbolic)


def kind_of(value: Any) -> type | None:
    """bool, int or float. None for anything that is not such a number."""
    if isinstance(value, Number):
        return value.kind
    if isinstance(value, _compat.Symbolic):
        kind: type = value.node.pytype
        return kind
    if isinstance(value, float) and type(value).__module__ == "numpy":
        return float
    return type(value) if type(value) in (bool, int, float) else None


def operand(m: Machine, number: Any) -> Any:
    if isinstance(number, Number):
        return number.value
    return float(number) if isinstance(number, float) else m.recorder.operand(number)


def as_number(m: Machine, number: Any) -> Any:
    """A symbol of PyTorch's as one of our numbers, or as a constant if it has become one."""
    if not isinstance(number, _compat.Symbolic):
        return number
    value = m.recorder.operand(number)
    if isinstance(value, int | float):
        return value
    return Number(value, number.node.pytype, made_from=(operator.pos, (number,)))


def converted(m: Machine, number: Any, kind: type) -> Any:
    return as_float(number) if kind_of(number) is kind else apply(m, kind, number)


def is_too_large(number: Any) -> bool:
    """Whether it is an int that the VM cannot hold."""
    return type(number) is int and not -(2**63) <= number < 2**63


# NumPy's scalars. They compute as Python's numbers do, but torch.tensor takes their dtype.


def numpy_flag(number: Any) -> Any:
    return number.numpy if isinstance(number, Number) else type(number).__module__ == "numpy"


def with_numpy_flag(number: Any, flag: Any) -> Any:
    if not isinstance(number, Number):
        return numpy_class(type(number))(number) if flag and not numpy_flag(number) else number
    return number if number.numpy == flag else dataclasses.replace(number, numpy=flag)


def numpy_class(kind: type) -> Any:
    return sys.modules["numpy"].dtype(kind).type


def class_of(m: Machine, number: Any) -> Any:
    """What `type` would say in eager."""
    kind, flag = kind_of(of_one_kind(m, number)), numpy_flag(number)
    if not isinstance(flag, bool):
        raise m.hints.peel_first(flag)
    return numpy_class(kind) if flag and kind else kind


def exact(m: Machine, number: Any) -> Any:
    """`m.static`, and of eager's class."""
    value = m.static(number)
    return (
        numpy_class(type(value))(value)
        if isinstance(number, Number) and number.numpy is True
        else value
    )


# An int on some paths, and a float on others


def may_be_int(number: Any) -> bool:
    return isinstance(number, Number) and number.is_int is not None


def int_flag(number: Any) -> Any:
    """Whether it is an int: a bool, or a run-time one."""
    return number.is_int if may_be_int(number) else kind_of(number) is not float


def as_float(number: Any) -> Any:
    """For a use in which an int does what the equal float does."""
    return dataclasses.replace(number, is_int=None) if may_be_int(number) else number


def of_one_kind(m: Machine, number: Any) -> Any:
    """For a use that tells an int from a float. The program then assumes which it is."""
    if not may_be_int(number):
        return number
    flag = number.is_int
    if flag.hint is None and flag.loop in m.regions:
        raise m.hints.peel_first(flag.loop)  # As after `t = 0`.
    return apply(m, int, as_float(number)) if m.static(flag, lightly=True) else as_float(number)


def _both(m: Machine, a: Any, b: Any) -> Any:
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else apply(m, operator.and_, a, b)


def _flagged(result: Any, is_int: Any) -> Any:
    return result if is_int is False else dataclasses.replace(result, is_int=is_int)


def _mixed_extreme(m: Machine, function: Any, a: Any, b: Any) -> Any:
    """min and max give one of their operands, whose kinds differ here."""
    takes_second = as_number(m, apply(m, operator.lt, *((b, a) if function is min else (a, b))))
    is_exact = not any(kind_of(x) is bool or (type(x) is int and abs(x) > 2**53) for x in (a, b))
    if not isinstance(takes_second, Number) or not is_exact:
        return b if m.static(takes_second) else a
    takes_first = apply(m, operator.not_, takes_second)
    flags = _both(m, takes_first, int_flag(a)), _both(m, takes_second, int_flag(b))
    result = apply(m, function, converted(m, a, float), converted(m, b, float))
    return _flagged(result, apply(m, operator.or_, *flags))


# Arithmetic


def can_apply(function: Any, operands: tuple[Any, ...]) -> bool:
    name = PRIMITIVES.get(_MIRRORED.get(function, function), ("",))[0]
    if not name or len(operands) != (2 if name in _BINARY else 1):
        return False
    return all(map(kind_of, operands)) and any(map(is_dynamic, operands))


def apply(m: Machine, function: Callable[..., Any], *operands: Any) -> Any:
    """One of PRIMITIVES, or `>` or `>=`, on any mix of numbers."""
    if not any(map(is_dynamic, operands)):
        return m.run_python(function, *operands)
    if function in _MIRRORED:
        function, operands = _MIRRORED[function], operands[::-1]
    if any(flags := [numpy_flag(x) for x in operands]):
        return _apply_to_numpy(m, function, operands, flags)
    name, kind = PRIMITIVES[function]
    if any(map(is_too_large, operands)):
        return m.run_python(function, *map(m.static, operands))
    kinds, is_mixed = set(map(kind_of, operands)), any(map(may_be_int, operands))
    if name in ("min", "max") and (is_mixed or len(kinds) > 1):
        return _mixed_extreme(m, function, *operands)
    if is_mixed:
        return _apply_to_mixed(m, function, operands)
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
    if kind is None:
        keeps_bool = kinds == {bool} and name in ("and", "or", "min", "max")
        kind = float if float in kinds else bool if keeps_bool else int
    operands = tuple(as_number(m, x) for x in operands)
    numbers = [x for x in operands if isinstance(x, Number)]
    if not numbers:
        return m.run_python(function, *operands)
    hint, sources = None, frozenset[Any]()
    if all(x.hint is not None for x in numbers):
        hints = (x.hint if isinstance(x, Number) else x for x in operands)
        sources = sources.union(*(x.sources for x in numbers))
        try:
            hint = m.run_python(function, *hints)
        except Raised:
            m.outside.pins |= sources  # Other values may not raise.
            raise
        if isinstance(hint, complex) or is_too_large(hint):
            m.outside.pins |= sources
            return hint
    value = m.recorder.emit(f"num.{name}", [operand(m, x) for x in operands], kind)
    result = Number(value, kind, hint, sources, next((x.loop for x in numbers if x.loop), None))
    result.made_from = function, operands
    if m.open_handlers and name not in _NEVER_RAISE:
        _keep(m, result)
    return result


def _apply_to_numpy(m: Machine, function: Any, operands: Sequence[Any], flags: list[Any]) -> Any:
    name, kind = PRIMITIVES[function]
    plain = [
        with_numpy_flag(x, False) if is_dynamic(x) else x.item() if numpy_flag(x) else x
        for x in operands
    ]
    if name not in _BINARY and name not in ("neg", "abs"):  # These give Python's own numbers.
        return apply(m, function, *plain)
    flag = True if True in flags else next(filter(None, flags))
    if name in ("min", "max") and flags[0] != flags[1]:
        flag = m.recorder.location, name
        if flag in m.hints.unstaged:
            takes_second = apply(m, operator.lt, *(plain[::-1] if function is min else plain))
            return operands[bool(m.static(takes_second))]
    m.has_numpy_floats = True
    # Its bools add as `or` does, and it gives inf or nan where Python raises.
    if kind is not None or name in ("and", "or") or {*map(kind_of, plain)} != {bool}:
        with contextlib.suppress(Raised):
            if not isinstance(result := apply(m, function, *plain), complex):
                return with_numpy_flag(result, flag)
    return m.run_python(function, *[exact(m, x) for x in operands])


def _apply_to_mixed(m: Machine, function: Any, operands: tuple[Any, ...]) -> Any:
    name, kind = PRIMITIVES[function]
    is_int: Any = kind is None
    for number in operands:
        is_int = _both(m, is_int, int_flag(number))
    has_plain_exponent = type(operands[-1]) is int and operands[-1] >= 0
    if name in ("and", "or") or (name == "pow" and is_int and not has_plain_exponent):
        return apply(m, function, *[of_one_kind(m, x) for x in operands])
    return _flagged(apply(m, function, *map(as_float, operands)), is_int)


def _keep(m: Machine, number: Number) -> None:
    """A handler waits for this number's error, so it is computed even if nothing reads it."""
    tests = [m.recorder.emit(op, [number.value] * 2, bool) for op in ("num.eq", "num.ne")]
    m.exit_unless(m.recorder.emit("num.or", tests, bool), AssertionError("this always holds"))


def item(m: Machine, tensor: Tensor) -> Number:
    if tensor.is_complex():
        raise Unsupported("item() of a complex tensor")
    kind = bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int
    scalar = m.run_torch(Tensor.view, tensor, ()) if tensor.dim() else tensor
    return Number(m.recorder.emit("_local_scalar_dense", [m.recorder.detached(scalar)], kind), kind)


def symbol(m: Machine, number: Number) -> Any:
    """What a torch function can take in a number's place."""
    if number.kind is bool or m.can_pin(number):
        return m.static(number)
    if not isinstance(number := of_one_kind(m, number), Number):
        return number
    if number.symbol is None:
        number.symbol = _compat.unknown_number(m.shapes, number.kind)
        m.recorder.symbols.define_number(number.symbol, number.value)
    return number.symbol
