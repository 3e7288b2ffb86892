"""PyTorch's symbolic sizes as the IR's, which csrc/ir/size.h describes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_anf import _C, _compat

UNKNOWN = -1
_USUAL_SIZE = 256  # The hint of a size that depends on data.

# By the name of the sympy class. More than two arguments fold from the left.
_ARITHMETIC = {
    "Add": _C.Size.add,
    "Mul": _C.Size.multiply,
    "FloorDiv": _C.Size.floor_divide,
    "CleanDiv": _C.Size.floor_divide,
    "Min": _C.Size.minimum,
    "Max": _C.Size.maximum,
}


def to_size(size: int | torch.SymInt, symbols: Mapping[Any, _C.Size]) -> _C.Size | int:
    """`symbols` has what each sympy symbol stands for. With any other, the size is UNKNOWN."""

    def convert(expr: Any) -> _C.Size:
        if expr.is_Integer:
            return _C.Size(int(expr))
        if expr.is_Symbol:
            return symbols[expr]
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(_C.Size.multiply, [convert(expr.base)] * int(expr.exp))
        return functools.reduce(_ARITHMETIC[type(expr).__name__], map(convert, expr.args))

    if not isinstance(size, torch.SymInt):
        return size
    if size.node.expr.is_Integer:
        return int(size.node.expr)
    try:
        return convert(size.node.expr).maximum(_C.Size(0))
    except KeyError:
        return UNKNOWN


def name_symbols(sizes: Sequence[Any]) -> dict[Any, _C.Size]:
    """A symbol of the IR for each of PyTorch's that stands alone among these sizes."""
    symbols: dict[Any, _C.Size] = {}
    for size in sizes:
        if isinstance(size, torch.SymInt) and (expr := size.node.expr).is_Symbol:
            hint = size.node.hint if size.node.has_hint() else _USUAL_SIZE
            least = _compat.least_value(size)
            symbols.setdefault(expr, _C.Size.symbol(len(symbols), least, hint))
    return symbols


def free_symbols(sizes: Sequence[Any]) -> set[Any]:
    return {x for n in sizes if isinstance(n, torch.SymInt) for x in n.node.expr.free_symbols}
