"""Slices that move with a loop's counter but keep their length, such as `x[t : t + 4]`.

Python cuts a slice short at the tensor's edge, so in general its length is known only at run time,
and little that reads it can be fused. If no trip of this call reaches the edge, the length is taken
as a constant, and each trip checks that. A call that fails the check is recorded again.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._frontends.source import numbers
from torch_anf._frontends.source.values import Number

# A sum of run-time numbers, each with its factor. The key 1 holds the constant term.
Linear = Counter[Any]


def _scaled(form: Linear, factor: int) -> Linear:
    return Counter({term: factor * x for term, x in form.items()})


def _sum(a: Linear, b: Linear) -> Linear:
    return Counter({term: total for term in (*a, *b) if (total := a[term] + b[term])})


def _linear(m: Any, number: Any) -> Linear:
    if type(number) is int:
        return Counter({1: number})
    if isinstance(number, torch.SymInt):
        return Counter({numbers.as_number(m, number): 1})
    function, operands = number.made_from or (None, [])
    if {*map(numbers.kind_of, operands)} == {int}:
        if function in (operator.add, operator.sub):
            a, b = (_linear(m, x) for x in operands)
            return _sum(a, b if function is operator.add else _scaled(b, -1))
        for factor, other in [operands, operands[::-1]] if function is operator.mul else []:
            if type(factor) is int or m.can_pin(factor):
                return _scaled(_linear(m, other), m.static(factor))
    return Counter({number: 1})


def _extremes(m: Any, number: Any) -> tuple[int, int] | None:
    """The least and the most that a number can be in this call, if that can be told."""
    if isinstance(number, torch.SymInt):
        return (number.node.hint,) * 2 if number.node.has_hint() else None
    least = most = 0
    for term, factor in _linear(m, number).items():
        if (ends := _extremes_of_term(m, term)) is None:
            return None
        least, most = least + min(factor * x for x in ends), most + max(factor * x for x in ends)
    return least, most


def _extremes_of_term(m: Any, term: Any) -> tuple[int, int] | None:
    if not isinstance(term, Number):
        return 1, 1
    if term.hint is not None:
        return term.hint, term.hint
    function, operands = term.made_from or (None, ())
    if None in (ends := [_extremes(m, x) for x in operands]):
        return None
    known: Any = ends
    if function is range:  # A counter.
        return known[0][0], known[1][1] - 1
    if function is None or any(least != most for least, most in known):
        return None
    return (function(*(least for least, _ in known)),) * 2


def length_of(m: Any, part: Any, size: Any) -> int | None:
    """Of a slice along a dimension of this size, if it is a window that stays inside."""
    if type(part) is not slice or part.step is not None or not m.regions:
        return None
    start, stop = part.start, part.stop
    if not all(isinstance(x, Number) and x.kind is int and x.loop for x in (start, stop)):
        return None
    gap = _sum(_linear(m, stop), _scaled(_linear(m, start), -1))
    if not all(m.can_pin(term) for term in gap if isinstance(term, Number)):
        return None
    first, last, edge = _extremes(m, start), _extremes(m, stop), _extremes(m, size)
    if not first or not last or not edge or first[0] < 0 or last[1] > edge[0]:
        return None
    length = sum(m.static(term) * factor for term, factor in gap.items())
    return length if 0 < length <= edge[0] else None


def take(m: Any, tensor: Tensor, dim: int, part: slice, length: int) -> Tensor:
    """The window's type is the same wherever it lies, so it is recorded at the front."""
    m.outside.pin_sizes(tensor)
    is_inside = numbers.apply(
        m,
        operator.and_,
        numbers.apply(m, operator.le, 0, part.start),
        numbers.apply(m, operator.le, part.stop, tensor.shape[dim]),
    )
    m.exit_unless(is_inside.value)
    window: Tensor = m.record(torch.ops.aten.slice.Tensor, (tensor, dim, 0, length), {})
    call = m.recorder.operand(window)
    call.args = [*call.args[:2], part.start.value, part.stop.value, 1]
    m.indexed_storages.add(_compat.storage_id(tensor))
    return window
