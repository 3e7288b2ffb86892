"""Runs a TorchScript graph.

Its branches and loops are written out as Python, so that they are staged just as Python's are. For

    %y = prim::If(%c) block0(): %z = aten::sin(%x) -> (%z)  block1(): -> (%x)

the text is `if c: step(0)`, `else: step(1)`. A step carries out the nodes that lie between two
such places, on variables that have the names of the graph's values.
"""

import ast
import dataclasses
import functools
import re
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._capture.fallback import Location, Unsupported, user_location
from torch_anf._frontends.script import boundary, nodes
from torch_anf._frontends.source import blame, scopes
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.scopes import Closure, Scope
from torch_anf._frontends.source.syntax import define
from torch_anf._frontends.source.values import MISSING, Intrinsic

Action = Callable[[Machine, Scope], None]

_PLACE = re.compile(r'File ".+", line \d+')
# The function that the text is taken to be written in. It reads no global.
_HOME = types.FunctionType((lambda: None).__code__, {"__name__": __name__})


def _name(value: Any) -> str:
    return f"v{value.unique()}"


def _names(values: Iterable[Any]) -> list[str]:
    return [_name(value) for value in values]


def _location(node: Any) -> Location | None:
    found = _PLACE.search(node.sourceRange())
    return found and user_location(f"{found[0]}, in script")


def _run_node(node: Any, m: Machine, scope: Scope) -> None:
    m.recorder.location = _location(node) or m.recorder.location
    operands = [scopes.load(m, scope, name) for name in _names(node.inputs())]
    for name, result in zip(_names(node.outputs()), nodes.run(m, node, operands), strict=True):
        scopes.store(m, scope, name, result)


def _move(targets: Sequence[str], sources: Sequence[str], m: Machine, scope: Scope) -> None:
    """A source may be unbound: after `return` or `break`, a path has no value for the rest."""
    values = [scope.variables.get(name, MISSING) for name in sources]
    _forget(targets, m, scope)
    scope.variables.update((k, x) for k, x in zip(targets, values) if x is not MISSING)


def _forget(names: Sequence[str], m: Machine, scope: Scope) -> None:
    variables = m.heap.touch(scope.variables)
    for name in names:
        variables.pop(name, None)


class _Program:
    def __init__(self, scripted: Any) -> None:
        self.graph = graph = scripted.inlined_graph
        self.steps: list[list[Action]] = []
        self._lines = ["def scripted():", " pass"]
        self._is_in_step = False
        self._variables = {"step", "result", *_names(graph.inputs())}
        self._block(graph, " ", ["result"])
        tree: Any = ast.parse("\n".join(self._lines)).body[0]
        self.body = define(tree)
        self.around = dataclasses.replace(self.body, local_names=frozenset(self._variables))

    def _write(self, line: str) -> None:
        self._lines.append(line)
        self._is_in_step = False

    def _do(self, indent: str, action: Callable[..., None], *args: Any) -> None:
        if not self._is_in_step:
            self._write(f"{indent}step({len(self.steps)})")
            self.steps.append([])
            self._is_in_step = True
        self.steps[-1].append(functools.partial(action, *args))

    def _block(self, block: Any, indent: str, targets: Sequence[str]) -> None:
        own: list[str] = []
        for node in block.nodes():
            own += _names(node.outputs())
            if node.kind() == "prim::If":
                self._branch(node, indent)
            elif node.kind() == "prim::Loop":
                self._loop(node, indent)
            elif node.kind() != "prim::Uninitialized":
                self._do(indent, _run_node, node)
        self._variables.update(own)
        self._do(indent, _move, targets, _names(block.outputs()))
        self._do(indent, _forget, own)
        self._is_in_step = False

    def _branch(self, node: Any, indent: str) -> None:
        for header, block in zip((f"if {_name(node.input())}:", "else:"), node.blocks()):
            self._write(indent + header)
            self._block(block, indent + " ", _names(node.outputs()))

    def _loop(self, node: Any, indent: str) -> None:
        (body,), (trips, first, *initial) = node.blocks(), node.inputs()
        counter, *carried = _names(body.inputs())
        go, count = f"go_{counter}", f"count_{counter}"
        self._variables.update([go, counter, *carried])
        self._do(indent, _move, [go, *carried], _names([first, *initial]))
        always = first.toIValue() is True and next(body.outputs()).toIValue() is True
        is_bounded = not _compat.is_endless(trips)
        if always and is_bounded:
            self._write(f"{indent}for {count} in range({_name(trips)}):")
        else:
            self._write(f"{indent}{count} = -1")
            bound = f" & ({count} + 1 < {_name(trips)})" if is_bounded else ""
            self._write(f"{indent}while {go}{bound}:")
            self._write(f"{indent} {count} += 1")
        self._write(f"{indent} nonlocal {counter}; {counter} = {count}")
        self._block(body, indent + " ", [go, *carried])
        self._do(indent, _move, _names(node.outputs()), carried)
        self._do(indent, _forget, [go, counter, *carried])


# A recording that restarts must meet the same syntax nodes again.
_programs: weakref.WeakKeyDictionary[Any, _Program] = weakref.WeakKeyDictionary()


def _owner(method: Any) -> Any:
    return method.owner


def call(m: Machine, scripted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Of a scripted function or method."""
    m.outside.pin(scripted)
    if scripted not in _programs:
        _programs[scripted] = _Program(scripted)
    program, location = _programs[scripted], m.recorder.location
    if isinstance(scripted, torch.ScriptMethod):
        args = m.outside.result_of(_owner, scripted), *args
    scope = scopes.new_scope(m, program.around, None, _HOME)

    def step(number: int) -> None:
        for action in program.steps[number]:
            action(m, scope)

    scope.variables["step"] = Intrinsic(step)
    given = boundary.arguments(m, scripted.schema, args, kwargs)
    scope.variables.update(zip(_names(program.graph.inputs()), given, strict=True))
    try:
        m.call(Closure(program.body, scope))
    except Unsupported as refusal:
        blame.forget(refusal)  # The text is ours, and the graph has the user's own lines.
        raise
    m.recorder.location = location
    result = scopes.load(m, scope, "result")
    return boundary.to_python(m, result, next(program.graph.outputs()).type())
