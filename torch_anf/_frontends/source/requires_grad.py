"""Whether a result needs a gradient, where that depends on the path that a run takes.

After `h = zeros(3); for x in xs: h = cell(h, x)`, h needs one unless the loop made no trip. The
compiled function gives it a history in either case, so it is detached afterwards if need be. A
branch or loop that leaves this in doubt gains a bool result, which follows the tensor's own path.
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_anf._capture.trace import CONTROL, Trace, Value
from torch_anf._frontends.source.identity import Edge, Phi, edge_of
from torch_anf._frontends.source.state import State


def of_result(m: State, tensor: Tensor) -> Any:
    """A run-time bool, or None if the fake is right on every path."""
    recorder = m.recorder
    # Detaching would drop a tangent too, and a sample's path says nothing of its batch's.
    if recorder.is_transformed or recorder.has_sample_paths:
        return None
    if recorder.trace is not recorder.root or not recorder.joins or not tensor.requires_grad:
        return None
    flag = _Flags(m).of(tensor, _Place(recorder.root, (sys.maxsize,)))
    return None if isinstance(flag, bool) else flag


class _Place(NamedTuple):
    """Just before a call, or at the end of a trace."""

    trace: Trace
    path: tuple[int, ...]  # From the root: a call's position, that of its body, and so on.
    call: Value | None = None

    def sees(self, path: tuple[int, ...]) -> bool:
        return self.path[: len(path) - 1] == path[:-1] and path < self.path[: len(path)]

    def add(self, op: str, operands: Sequence[Any], is_after: bool = False) -> Value:
        calls, value = self.trace.calls, Value(op, operands, bool)
        if self.call is None:
            calls.append(value)
        else:
            value.time = self.call.time
            calls.insert(calls.index(self.call) + is_after, value)
        return value

    def any_of(self, flags: Sequence[Any]) -> Any:
        if any(flag is True for flag in flags):
            return True
        flags = [flag for flag in flags if flag is not False]
        return functools.reduce(lambda a, b: self.add("num.or", [a, b]), flags) if flags else False

    def ends_of_bodies(self) -> list["_Place"]:
        assert self.call
        bodies = [x for x in self.call.args if isinstance(x, Trace)]
        return [_Place(body, (*self.path, i, sys.maxsize)) for i, body in enumerate(bodies)]


def _places_in(trace: Trace, path: tuple[int, ...]) -> Iterator[_Place]:
    """Of its branches and loops, at any depth."""
    for position, call in enumerate(trace.calls):
        if call.op in CONTROL and call.op != "invoke":
            yield (place := _Place(trace, (*path, position), call))
            for end in place.ends_of_bodies():
                yield from _places_in(end.trace, end.path[:-1])


_Output = tuple[Phi, int]


class _Flags:
    def __init__(self, m: State) -> None:
        self._recorder = m.recorder
        self._places = {place.call: place for place in _places_in(m.recorder.root, ())}
        self._certain: dict[_Output, bool] = {}
        self._flags: dict[_Output, Any] = {}
        self._carries: dict[_Output, int] = {}  # Where a loop gives the flag for each parameter.

    def of(self, tensor: Tensor | None, place: _Place) -> Any:
        """Whether a leaf lies behind it."""
        if self._always_needs(tensor, place):
            return True
        return place.any_of([*map(self._of_output, self._outputs_behind(tensor, place) or ())])

    def _outputs_behind(self, tensor: Tensor | None, place: _Place) -> list[_Output] | None:
        """The nearest on each path. None if one of the paths may lead to a leaf without any."""
        if tensor is None:
            return None
        todo: list[Edge] = [edge_of(tensor)] * tensor.requires_grad
        seen, outputs = set(todo), []
        for edge in todo:
            join = self._recorder.joins.get(edge[0])
            if join and (join.call or join.is_carry):
                # A write can put a join in the history of a tensor that is outside it, or older.
                if (its := self._places.get(join.call)) is None:
                    return None
                if not place.sees((*its.path, 0, -1) if join.is_carry else its.path):
                    return None
                outputs.append((join, join.index_of(edge)))
            elif isinstance(edge[0], int) or (join and not any(join.paths)):
                return None  # The second is the result of a recursion, or of the engine.
            else:
                todo += (parents := set(self._recorder.parents(edge)) - seen)
                seen |= parents
        return outputs

    def _sources(self, output: _Output) -> list[tuple[Tensor | None, _Place]]:
        """What it is on each path, and where that is handed over."""
        join, index = output
        place = self._places[join.call]
        places = [place] * (join.is_carry or join.may_skip) + place.ends_of_bodies()
        return [(path[index], end) for path, end in zip(join.paths, places, strict=True)]

    def _always_needs(self, tensor: Tensor | None, place: _Place) -> bool:
        outputs = self._outputs_behind(tensor, place)
        return outputs is None or any(map(self._is_certain, outputs))

    def _is_certain(self, output: _Output) -> bool:
        if output not in self._certain:
            count = len(self._certain)
            self._certain[output] = True  # By induction, if it comes round a loop.
            if not all(self._always_needs(*source) for source in self._sources(output)):
                for later in [x for x in list(self._certain)[count:] if self._certain[x]]:
                    del self._certain[later]  # It may rest on that assumption.
                self._certain[output] = False
        return self._certain[output]

    def _of_output(self, output: _Output) -> Any:
        if output not in self._flags:
            join = output[0]
            add = self._carry if join.is_carry else self._of_loop if join.entry else self._of_branch
            self._flags[output] = add(output, self._places[join.call])
        return self._flags[output]

    def _of_branch(self, output: _Output, place: _Place) -> Value:
        for source, end in self._sources(output):
            flag = self.of(source, end)
            end.trace.results = [*end.trace.results, flag]
        return place.add("getitem", [place.call, len(end.trace.results) - 1], is_after=True)

    def _of_loop(self, output: _Output, place: _Place) -> Any:
        join, index = output
        assert join.entry and place.call
        *first, last = self._sources(output)
        if self._always_needs(*last):  # Then it is enough that there is a trip.
            return place.any_of([place.call.args[1], self.of(*first[0])])
        self._of_output(carry := (join.entry, index))
        return place.add("getitem", [place.call, self._carries[carry]], is_after=True)

    def _carry(self, output: _Output, place: _Place) -> Value:
        first, last = self._sources(output)
        call, body = place.call, last[1].trace
        assert call
        initial = self.of(*first)
        position = self._carries[output] = len(body.results)
        self._flags[output] = parameter = body.parameter("needs_grad")
        call.args, body.results = [*call.args, initial], [*body.results, None]
        flag = self.of(*last)  # This may add other carries.
        body.results = [*body.results[:position], flag, *body.results[position + 1 :]]
        return parameter
