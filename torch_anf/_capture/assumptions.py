"""Checks what fake tensors assume of a size that depends on data.

Such a size has no value while a program is recorded. Fake tensors then take it to be at least 2,
and take two that meet to be equal, and tell nobody. Here each assumption that could change a result
is decided first, or is checked when the program runs.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._capture.operators import Operator, tensors_in


def depends_on_data(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.has_hint() and not _is_number(size)


def _is_number(value: Any) -> bool:
    return bool(value.node.expr.is_number)


def squeezed_dims(op: Operator, args: Sequence[Any]) -> list[int]:
    """The dimensions that this call drops if they have size 1."""
    if op.name not in ("squeeze", "squeeze.dim", "squeeze.dims") or not args[0].dim():
        return []
    named = range(args[0].dim()) if len(args) == 1 else args[1]
    return [named] if isinstance(named, int) else list(named)


class Assumptions:
    """As they stand, for a front end that has one graph and no way to leave it."""

    def __init__(self) -> None:
        # Gives a condition's value in this call, and has later calls check that theirs is the same.
        self.decide: Callable[[torch.SymBool], bool] | None = None
        # Has every call check that a sympy relation holds.
        self.require: Callable[[Any], None] | None = None
        self.can_decide: Callable[[], bool] = lambda: False
        self._checked: set[Any] = set()

    def before(self, op: Operator, args: Sequence[Any]) -> bool:
        """Says whether the call squeezes a dimension whose size depends on data."""
        squeezed = [args[0].size(d) for d in squeezed_dims(op, args)]
        for size in (squeezed := list(filter(depends_on_data, squeezed))):
            self._holds(size == 1)
        if op.is_pointwise and self.can_decide():
            for sizes in itertools.zip_longest(*(x.shape[::-1] for x in tensors_in(args))):
                if any(map(depends_on_data, sizes)):
                    self._broadcast([size for size in sizes if size is not None])
        return bool(squeezed)

    def after(self, shapes: _compat.ShapeEnv) -> None:
        for equality in _compat.assumed_equalities(shapes) if self.require else ():
            if self.require and equality not in self._checked:
                self._checked.add(equality)
                self.require(equality)

    def run_unrecorded(self, work: Callable[[], Any], shapes: _compat.ShapeEnv | None) -> Any:
        """Does work on fakes that no run repeats, such as PyTorch's own backward.

        What it asks about a recorded size is decided. The sizes that it makes up need no check.
        """
        if shapes is None:
            return work()
        count = _compat.count_unknowns(shapes)
        while True:
            try:
                return work()
            except RuntimeError as error:
                question = _compat.open_question(shapes, error)
                if question is None or question.node.expr in self._checked:
                    raise
                if not self.can_decide() or not _compat.is_older(question, count):
                    raise
                self._checked.add(question.node.expr)
            finally:
                equalities = _compat.assumed_equalities(shapes)
                self._checked.update(x for x in equalities if not _compat.is_older(x, count))
            self._holds(question)

    def _broadcast(self, sizes: list[Any]) -> None:
        sizes = [size for size in sizes if _compat.known_truth(size == 1) is not True]
        for a, b in itertools.combinations(sizes, 2):
            if (depends_on_data(a) or depends_on_data(b)) and not self._holds(a == b):
                _ = self._holds(a == 1) or self._holds(b == 1)

    def _holds(self, condition: Any) -> bool:
        if (known := _compat.known_truth(condition)) is not None:
            return known
        if self.decide is None:
            raise Unsupported("squeeze of a dimension whose size depends on data")
        holds = self.decide(condition)
        self._checked.add(condition.node.expr)
        _compat.assume(condition if holds else torch.sym_not(condition))
        return holds
