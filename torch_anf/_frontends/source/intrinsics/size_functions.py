"""Torch functions that would make a constant of a run-time size, written so that they do not.

PyTorch's own forms take plain ints, so each new size would be another recording.
"""

import ast
import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._frontends.source import numbers, operators
from torch_anf._frontends.source.registry import Implementation, intrinsic
from torch_anf._frontends.source.values import MISSING

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine


def _varies(m: "Machine", number: Any) -> bool:
    return numbers.is_dynamic(number) and not m.can_pin(number)


intrinsic(torch.Size.numel)(lambda m, sizes: math.prod(sizes))


@intrinsic(Tensor.fill_diagonal_)
def _fill_diagonal(m: "Machine", tensor: Tensor, fill_value: Any, wrap: Any = False) -> Any:
    if tensor.dim() != 2 or m.fixed(wrap) or isinstance(fill_value, Tensor):
        return MISSING
    m.run_torch(Tensor.fill_, m.run_torch(Tensor.diagonal, tensor), fill_value)
    return tensor


def _triangle_indices(keep: Any) -> Implementation:
    def implementation(m: "Machine", row: Any, col: Any, offset: Any = 0, **where: Any) -> Any:
        if not any([_varies(m, row), _varies(m, col)]) or where.keys() - {"dtype", "device"}:
            return MISSING
        full = m.run_torch(torch.ones, (row, col), dtype=torch.bool, device=where.get("device"))
        pairs = m.run_torch(Tensor.nonzero, m.run_torch(keep, full, m.fixed(offset)))
        dtype = where.get("dtype") or torch.int64
        return m.run_torch(lambda: pairs.T.to(dtype).clone(memory_format=torch.contiguous_format))

    return implementation


intrinsic(torch.tril_indices)(_triangle_indices(Tensor.tril))
intrinsic(torch.triu_indices)(_triangle_indices(Tensor.triu))


@intrinsic(torch.arange)
def _arange(m: "Machine", *bounds: Any, **options: Any) -> Any:
    """Up to a float that only a run gives, in whole steps."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1, None, None)[:3]
    dtype = options.get("dtype") or torch.get_default_dtype()
    is_whole = type(start) is int and type(step) is int and step > 0 and dtype.is_floating_point
    if (
        not is_whole
        or "step" in options
        or numbers.kind_of(end) is not float
        or not _varies(m, end)
    ):
        return MISSING
    is_ordered = numbers.apply(m, operator.le, start, end)
    m.require(is_ordered, RuntimeError("upper bound and lower bound inconsistent with step sign"))
    span = operators.binary(m, ast.Div, operators.binary(m, ast.Sub, end, start), step)
    count = numbers.symbol(m, numbers.apply(m, math.ceil, span))
    _compat.assume(count >= 0)
    return m.run_torch(
        torch.arange, start, start + count * step, step, **options | {"dtype": dtype}
    )


@intrinsic(torch.einsum)
def _einsum(m: "Machine", equation: Any, *operands: Any) -> Any:
    """The order of the products is chosen for this call's sizes, and is right for any."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(m.iterate(operands[0]))
    if not isinstance(equation, str) or len(operands) < 3:
        return MISSING
    if not all(isinstance(x, Tensor) for x in operands):
        return MISSING
    shapes = [tuple(map(_likely, x.shape)) for x in operands]
    path = m.run_python(_compat.contraction_path, equation, shapes)
    return m.run_torch(_compat.einsum_along, equation, operands, path=path)


def _likely(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    return int(size.node.hint) if size.node.has_hint() else 1  # This one goes with any other.
