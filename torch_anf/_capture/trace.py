"""The calls that a recording has collected, and their handover to the C++ IR.

They wait here because what comes later can still change them: a hook reroutes the earlier uses of
its tensor, a rule learns what it captures only at its end, and a decomposition may be abandoned.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_anf import _C, _compat
from torch_anf._capture.fallback import Location
from torch_anf._capture.operators import operator_named

ZERO = ...  # As an operand: an absent tensor, or the empty list.
CONTROL = ("invoke", "branch", "switch_layer", "loop")
_OWN = (
    "size",
    "getitem",
    "grad",
    "jvp",
    "no_grad",
    "sample_of",
    "batch_of",
    "after",
    "with_rule",
    "stop",
    "attach",
    "present",
    "step",
    "closure",
    "env_get",
    *CONTROL,
)


@dataclass(eq=False, slots=True)
class Value:
    """A call of `op`, or a parameter of that name. Operands are values, traces and constants."""

    op: str
    args: Sequence[Any] = ()
    type: "_C.TypeSpec" = None
    location: Location | None = None
    recompute: int = 0  # How many checkpoints it is inside.
    # What Python does in this call's place, between two compiled pieces. See pieces.py.
    step: Callable[..., Sequence[Any]] | None = None
    time: int = field(default_factory=_compat.autograd_time)
    label: str | None = None  # The IR's name for it, where that says more: "data" or "leaf".


@dataclass(eq=False)
class Trace:
    name: str
    parameters: list[Value] = field(default_factory=list)
    calls: list[Value] = field(default_factory=list)
    results: Sequence[Any] = ()
    is_body: bool = False  # Of a control call. It may read the values of enclosing traces.

    def parameter(self, name: str) -> Value:
        self.parameters.append(Value(name))
        return self.parameters[-1]

    def free_values(self) -> list[Value]:
        """What the trace and its bodies read from enclosing traces, in the order of first use."""
        traces = self.all_traces()
        own = {value for trace in traces for value in (*trace.parameters, *trace.calls)}
        used = values_in([[*(call.args for call in t.calls), t.results] for t in traces])
        return [value for value in dict.fromkeys(used) if value not in own]

    def all_traces(self) -> list["Trace"]:
        """This one, and the bodies that it can reach."""
        traces = [self]
        for trace in traces:
            bodies = [x for call in trace.calls if call.op in CONTROL for x in call.args]
            traces += {x: 0 for x in bodies if isinstance(x, Trace) and x not in traces}
        return traces

    def build(self, program: _C.Program, known: dict[Value, Any] | None = None) -> _C.Graph:
        """`known` has constants to put in the place of values."""
        return _Builder(program, dict(known or {})).graph(self, has_token=False)


class _Builder:
    def __init__(self, program: _C.Program, nodes: dict[Value, Any]) -> None:
        self._program = program
        self._nodes = nodes
        self._graphs: dict[Trace, _C.Graph] = {}

    def graph(self, trace: Trace, has_token: bool, replayed: int = 0) -> _C.Graph:
        """`replayed` counts the checkpoints that an enclosing call honours, by running again."""
        if trace in self._graphs:
            return self._graphs[trace]
        graph = self._graphs[trace] = self._program.graph(trace.name)
        self._nodes.update((value, graph.parameter(value.op)) for value in trace.parameters)
        if has_token:
            graph.token = graph.parameter("token")
        for call in trace.calls:
            if call.location:
                graph.locate(*call.location)
            graph.recompute = call.recompute > replayed
            self._nodes[call] = self._call(graph, call, replayed)
        graph.recompute = False
        results = map_operands(self._operand, trace.results)
        graph.finish([*results, graph.token] if has_token else results, trace.is_body)
        return graph

    def _operand(self, item: Any) -> Any:
        if isinstance(item, Value):
            return self._nodes[item]
        return item.build(self._program) if isinstance(item, Trace) else item

    def _call(self, graph: _C.Graph, call: Value, replayed: int) -> _C.Node:
        if call.op == "step":  # It changes only the histories of its first operands.
            return graph.call("tuple", map_operands(self._operand, call.args[0]))
        if call.op not in CONTROL:
            op = call.label or call.op
            return graph.call(op, map_operands(self._operand, call.args), call.type)
        bodies = [item for item in call.args if isinstance(item, Trace)]
        inside = (c for body in bodies for trace in body.all_traces() for c in trace.calls)
        has_token = any(is_ordered(inner.op) for inner in inside)
        if call.op in ("loop", "invoke"):
            replayed = call.recompute
        operands = [
            self.graph(x, has_token, replayed) if isinstance(x, Trace) else self._operand(x)
            for x in call.args
        ]
        node = graph.call(call.op, [*operands, graph.token] if has_token else operands)
        if has_token:
            graph.token = graph.call("getitem", [node, len(bodies[0].results)])
        return node


def is_own(op: str) -> bool:
    """Whether this names one of the IR's own primitives, and not an operator."""
    return op == "exit" or op in _OWN or op.startswith(("list_", "num."))


def is_ordered(op: str) -> bool:
    """Whether the token passes through a call of this."""
    if is_own(op):
        return op == "exit"
    operator = operator_named(op)
    return operator.is_random or bool(operator.written) or not operator.has_results


def views_above(value: Value) -> Iterator[Value]:
    """If it is a view: itself, and in turn each view that it is taken of."""
    while value.args:
        call = value.args[0] if value.op == "getitem" else value
        if not call.args or is_own(call.op) or not operator_named(call.op).is_view:
            return
        yield call
        value = call.args[0]


def values_in(operands: Sequence[Any]) -> Iterator[Value]:
    for item in operands:
        if isinstance(item, list | tuple):
            yield from values_in(item)
        elif isinstance(item, Value):
            yield item


def map_operands(function: Callable[[Any], Any], operands: Sequence[Any]) -> list[Any]:
    return [
        map_operands(function, item) if isinstance(item, list | tuple) else function(item)
        for item in operands
    ]
