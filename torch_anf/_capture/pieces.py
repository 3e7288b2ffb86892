"""Runs a trace as compiled pieces, with steps of Python between them.

A compiled call's intermediates have no place in autograd's graph. Some things need one: a new leaf
that the caller will hold, a gradient that goes on through work from before the call, a backward
that is compiled only when it runs. The trace is cut there. Whatever crosses a cut is a result of
one piece and an argument of another, so it has a real history, and each piece differentiates to any
order, so the whole does.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _C
from torch_anf._capture.operators import operator_named
from torch_anf._capture.trace import CONTROL, Trace, Value, is_own, values_in

# Compiles a trace, and says which of its free values the function takes.
Compile = Callable[[Trace], tuple[_C.Function, list[Value]]]


class BadStep(Exception):
    """A step gave what the pieces after it were not recorded for. The message says what."""


@dataclass
class _Stage:
    function: Callable[..., Sequence[Any]]
    operands: Sequence[Any]
    results: list[tuple[Value, int]]  # Each with its place in what the function returns.
    untyped: Sequence[Value] = ()  # Operands of a piece that may turn out to be absent.


def _filled(operands: Sequence[Any], known: dict[Value, Any]) -> list[Any]:
    return [
        known[x] if type(x) is Value else _filled(x, known) if type(x) is list else x
        for x in operands
    ]


def _runs(calls: Sequence[Value]) -> list[list[Value]]:
    """The calls before the first step, then each step, alone, and the calls after it."""
    runs: list[list[Value]] = [[]]
    for call in calls:
        if call.step:
            runs += [[call], []]
        elif not (call.op == "getitem" and call.args[0].step):
            runs[-1].append(call)
    return runs


class Pieces:
    """Called as the `_C.Function` of the whole trace would be."""

    def __init__(self, root: Trace, compile: Compile, constants: dict[Value, Any]) -> None:
        """`constants` has the values that are no parameters, but are known."""
        self._parameters, self._results = root.parameters, root.results
        self._constants = constants
        self._stages: list[_Stage] = []
        needed = set(values_in(root.results))
        for calls in reversed(_runs(root.calls)):
            if calls and (step := calls[0].step):
                reads = [x for x in root.calls if x.op == "getitem" and x.args[0] is calls[0]]
                results = [(read, read.args[1]) for read in reads]
                stage = _Stage(step, calls[0].args, results)
            elif calls:
                made = [call for call in calls if call in needed]
                function, taken = compile(Trace(root.name, calls=calls, results=made))
                untyped = [x for x in taken if x.type is None and x not in root.parameters]
                places = [(value, i) for i, value in enumerate(made)]
                stage = _Stage(function, taken, places, untyped)
            else:
                continue
            needed.update(values_in(stage.operands))
            self._stages.insert(0, stage)

    def __call__(self, *args: Any) -> Sequence[Any]:
        known = self._constants | dict(zip(self._parameters, args))
        for stage in self._stages:
            self._run(stage, known)
        return _filled(self._results, known)

    def _run(self, stage: _Stage, known: dict[Value, Any]) -> None:
        if not all(isinstance(known[x], Tensor | int | float) for x in stage.untyped):
            raise BadStep("a variable that only some paths bind, held while autograd runs")
        with torch.enable_grad():  # The trace has its own grad modes written into it.
            results = stage.function(*_filled(stage.operands, known))
        for value, place in stage.results:
            known[value] = results[place]

    def explain(self, *args: Any) -> dict[str, Any]:
        """Each piece's account, joined. All but the last piece run, to give it its arguments."""
        known = self._constants | dict(zip(self._parameters, args))
        accounts = []
        for stage in self._stages:
            if isinstance(stage.function, _C.Function):
                with torch.enable_grad():
                    accounts.append(stage.function.explain(*_filled(stage.operands, known)))
            if stage is not self._stages[-1]:
                self._run(stage, known)
        joined: dict[str, Any] = {
            "counts": sum((Counter(x["counts"]) for x in accounts), Counter())
        }
        for sort in ("texts", "drawings"):
            stages = accounts[0][sort]
            joined[sort] = {name: "\n".join(x[sort][name] for x in accounts) for name in stages}
        return joined


def passes_a_list(root: Trace) -> bool:
    """Whether a list of run-time length goes from one piece to another. Autograd knows none."""
    pieces = [Trace("", calls=calls) for calls in _runs(root.calls)]
    passed = (value for piece in pieces[1:] for value in piece.free_values())
    return any(_is_list(value, set()) for value in passed)


def _is_list(value: Any, seen: set[Value]) -> bool:
    if not isinstance(value, Value) or value in seen or not value.args:
        return False
    seen.add(value)
    if value.op != "getitem" or (call := value.args[0]).op not in CONTROL:
        return value.op in ("list_add", "list_unbind", "closure")
    bodies = [x for x in call.args if isinstance(x, Trace)]
    return any(_is_list(body.results[value.args[1]], seen) for body in bodies)


def _base(value: Value, calls: set[Value]) -> Value:
    """The value whose memory this one is a view of."""
    while value in calls:
        source = value.args[0] if value.op == "getitem" else value
        if source.op in ("step", "with_rule"):
            value = source.args[0 if source.op == "step" else 1][value.args[1]]
        elif source in calls and not is_own(source.op) and operator_named(source.op).is_view:
            value = source.args[0]
        else:
            break
    return value


def written_by(root: Trace, part: Sequence[Value]) -> set[Value]:
    """The tensors whose memory some of a trace's calls write to."""
    calls = {call for trace in root.all_traces() for call in trace.calls}
    inside = (call for trace in Trace("", calls=list(part)).all_traces() for call in trace.calls)
    return {
        _base(target, calls)
        for call in inside
        if not is_own(call.op)
        for target in values_in([call.args[i : i + 1] for i in operator_named(call.op).written])
    }
