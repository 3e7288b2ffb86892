"""The calls that a recording has collected, and their handover to the C++ IR.

They wait here because what comes later can still change them: a hook reroutes the earlier uses of
its tensor, a rule learns what it captures only at its end, and a decomposition may be abandoned.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_anf import _C
from torch_anf._fallback import Location


@dataclass(eq=False, slots=True)
class Value:
    """A call of `op`, or a parameter of that name. Operands are values, traces and constants."""

    op: str
    args: Sequence[Any] = ()
    type: "_C.TypeSpec" = None
    location: Location | None = None
    recompute: bool = False


@dataclass(eq=False)
class Trace:
    name: str
    parameters: list[Value] = field(default_factory=list)
    calls: list[Value] = field(default_factory=list)
    results: Sequence[Any] = ()

    def parameter(self, name: str) -> Value:
        self.parameters.append(Value(name))
        return self.parameters[-1]

    def free_values(self) -> list[Value]:
        """What the trace reads from enclosing traces, in the order of first use."""
        own = {*self.parameters, *self.calls}
        used = values_in([*(call.args for call in self.calls), self.results])
        return [value for value in dict.fromkeys(used) if value not in own]

    def build(self, program: _C.Program) -> _C.Graph:
        graph = program.graph(self.name)
        nodes = {value: graph.parameter(value.op) for value in self.parameters}

        def operand(item: Any) -> Any:
            if isinstance(item, Value):
                return nodes[item]
            return item.build(program) if isinstance(item, Trace) else item

        for call in self.calls:
            if call.location:
                graph.locate(*call.location)
            graph.recompute = call.recompute
            nodes[call] = graph.call(call.op, map_operands(operand, call.args), call.type)
        graph.recompute = False
        graph.finish(map_operands(operand, self.results))
        return graph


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
