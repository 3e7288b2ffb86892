"""TorchScript's operators on numbers, strings and lists of them.

They are not Python's: `1 / 0` is inf, `sqrt(-1)` is NaN, `2 ** 3` is 8.0, and `1.0 // 0.1` is 10.0.
So TorchScript itself computes with constants, and only run-time numbers need formulas here.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._frontends.source import numbers
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING

# These mean what Python's do, once an int that meets a float has become one.
_AS_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "neg")},
    **{x: getattr(operator, x) for x in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{x: getattr(math, x) for x in ["floor", "ceil", "fabs", "isnan", "isinf", "isfinite"]},
    **{"__and__": operator.and_, "__or__": operator.or_, "__not__": operator.not_},
    **{"abs": abs, "Int": int, "Float": float, "Bool": bool},
}
_INTEGER_DIVISIONS = {"floordiv": operator.floordiv, "remainder": operator.mod, "divmod": divmod}
_ON_INT_LISTS: dict[tuple[str, int], Callable[..., Any]] = {
    **{(x, 2): getattr(operator, x) for x in ("eq", "ne")},
    **{(x.__name__, 1): x for x in (min, max, sum)},
}
_UNARY = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
_UNARY += " atanh erf erfc lgamma round"
# These never raise, and neither do the operators on tensors of doubles, which take their place.
_ON_DOUBLES: dict[tuple[str, int], Callable[..., Any]] = {
    **{(x, 1): getattr(torch, x) for x in _UNARY.split()},
    **{(x, 2): getattr(torch, x) for x in ["div", "pow", "atan2", "fmod", "copysign"]},
    ("floordiv", 2): lambda a, b: (a / b).floor(),
    ("remainder", 2): lambda a, b: (b + a.fmod(b)).fmod(b),
}

_functions: dict[tuple[str, ...], Callable[..., Any]] = {}


def function_of(kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., Any]:
    """As `_compat.interpreted`, made once."""
    key = kind, *map(str, inputs), "->", *map(str, outputs)
    if key not in _functions:
        _functions[key] = _compat.interpreted(kind, inputs, outputs)
    return _functions[key]


def compute(m: Machine, node: Any, operands: Sequence[Any]) -> Any:
    name, kinds = node.kind().partition("::")[2], set(map(numbers.kind_of, operands))
    inputs, outputs = [x.type() for x in node.inputs()], [x.type() for x in node.outputs()]
    if name in _INTEGER_DIVISIONS and kinds == {int}:  # TorchScript's `% 0` kills the process.
        m.require(m.call(bool, operands[1]), RuntimeError("division by 0"))
        return m.call(_INTEGER_DIVISIONS[name], *operands)
    is_late = None not in kinds and any(map(numbers.is_dynamic, operands))
    if is_late and (result := _staged(m, name, operands, outputs[0])) is not MISSING:
        return result
    if (name, len(operands)) in _ON_INT_LISTS and set(map(str, inputs)) == {"List[int]"}:
        return m.call(_ON_INT_LISTS[name, len(operands)], *operands)
    return m.run_outside(function_of(node.kind(), inputs, outputs), *m.fixed(tuple(operands)))


def _staged(m: Machine, name: str, operands: Sequence[Any], result: Any) -> Any:
    if float in map(numbers.kind_of, operands) or name == "div":
        operands = [m.call(float, x) for x in operands]
    if name in _AS_IN_PYTHON:
        return m.call(_AS_IN_PYTHON[name], *operands)
    if name in ("min", "max"):  # With a NaN, Python gives the first, and TorchScript the second.
        return m.call(min if name == "min" else max, *operands[::-1])
    if name == "__derive_index":
        index, start, step = operands
        return m.call(operator.add, start, m.call(operator.mul, index, step))
    if name == "__range_length":
        return m.call(len, m.call(range, *operands))
    if name == "div" and not numbers.is_dynamic(operands[1]) and operands[1] != 0:
        return m.call(operator.truediv, *operands)
    formula = _ON_DOUBLES.get((name, len(operands)))
    can_be_fixed = all([m.can_pin(x) for x in operands if numbers.is_dynamic(x)])
    if formula is None or can_be_fixed or result.kind() == "IntType":
        return MISSING
    if name == "pow":
        is_pole = m.call(
            operator.and_, m.call(operator.eq, operands[0], 0), m.call(operator.lt, operands[1], 0)
        )
        m.require(m.call(operator.not_, is_pole), RuntimeError("0.0 has no negative power"))
    doubles = [as_tensor(m, m.call(float, x)) for x in operands]
    return numbers.item(m, m.run_torch(formula, *doubles))


def as_tensor(m: Machine, number: Any) -> Any:
    """With no rounding."""
    dtypes: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
    dtype = dtypes.get(numbers.kind_of(number), torch.complex128)
    return m.call(torch.tensor, number, dtype=dtype, device="cpu")
