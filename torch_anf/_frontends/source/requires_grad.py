"""Whether a result needs a gradient, where that depends on the path that a run takes.

After `h = zeros(3); for x in xs: h = cell(h, x)`, h needs one unless the loop made no trip. The
compiled function gives it a history in either case, so it is detached afterwards if need be. Only
the outermost branches and loops report which path they took. Inner ones count as if all had run.
"""

import functools
from typing import Any

from torch import Tensor

from torch_anf._frontends.source.identity import Edge, Phi, edge_of
from torch_anf._frontends.source.state import State


def of_result(m: State, tensor: Tensor) -> Any:
    """A run-time bool, or None if the fake is right on every path."""
    if m.regions or not m.recorder.joins or not tensor.requires_grad:
        return None
    flag = _Flags(m).of(edge_of(tensor))
    return None if isinstance(flag, bool) else flag


class _Flags:
    def __init__(self, m: State) -> None:
        self._recorder = m.recorder
        self._of_joins: dict[Edge, Any] = {}

    def _any(self, flags: list[Any]) -> Any:
        if any(flag is True for flag in flags):
            return True
        flags = [flag for flag in flags if flag is not False]
        either = lambda a, b: self._recorder.emit("num.or", [a, b], bool)  # noqa: E731
        return functools.reduce(either, flags) if flags else False

    def of(self, start: Edge) -> Any:
        """Whether a leaf lies behind it."""
        todo, seen, choices = [start], {start}, []
        for edge in todo:
            if isinstance(edge[0], int):
                return True
            join = self._recorder.joins.get(edge[0])
            if join and join.choice is not None:
                choices.append((join, edge))
            elif join and not any(join.paths):  # The result of a recursion, or of the engine.
                return True
            else:
                todo += (parents := set(self._recorder.parents(edge)) - seen)
                seen |= parents
        return self._any([self._of_join(join, edge) for join, edge in choices])

    def _of_join(self, join: Phi, edge: Edge) -> Any:
        if edge not in self._of_joins:
            sources = [path[join.index_of(edge)] for path in join.paths]
            flags = [x is None or (x.requires_grad and self.of(edge_of(x))) for x in sources]
            is_certain = all(flag is True for flag in flags)
            self._of_joins[edge] = is_certain or self._any(
                [self._if_taken(join, path, flag) for path, flag in enumerate(flags)]
            )
        return self._of_joins[edge]

    def _if_taken(self, join: Phi, path: int, flag: Any) -> Any:
        assert join.choice is not None
        value, answers = join.choice
        is_taken = flag and self._recorder.emit("num.eq", [value, answers[path]], bool)
        if isinstance(flag, bool):
            return is_taken
        return self._recorder.emit("num.and", [is_taken, flag], bool)
