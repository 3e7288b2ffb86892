"""Finds which of a function's variables may still be read, before and after each statement.

An outlined run takes only the variables that are live at its start, and gives back only those that
are live at its end. The rest stay inside the compiled program, where they can be fused away.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch_anf._frontends.source.syntax import mangled

Names = frozenset[str]

_NONE: Names = frozenset()
_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef | ast.GeneratorExp


@dataclass(frozen=True)
class Exits:
    """What is live at each place that a statement can go on to."""

    next: Names = _NONE
    broken: Names = _NONE
    continued: Names = _NONE
    raised: Names = _NONE  # A `with` statement may swallow an exception, and carry on.


class Liveness:
    def __init__(self, body: Sequence[ast.stmt], owner: str, receiver: str | None) -> None:
        """`receiver` is the first parameter, which `super()` reads."""
        self._owner = owner
        self._receiver = receiver
        self._reads: dict[ast.AST, Names] = {}
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Exits] = {}
        self._block(body, Exits())
        # What nested functions mention, they may read or write at any time.
        scopes = [x for statement in body for x in ast.walk(statement) if isinstance(x, _SCOPES)]
        self.captured = _NONE.union(*map(self.mentioned, scopes))

    def mentioned(self, node: ast.AST) -> Names:
        """The names that it may read or bind."""
        names: list[str] = []
        for part in ast.walk(node):
            match part:
                case ast.Name(id=name) | ast.MatchMapping(rest=str(name)):
                    names.append(name)
                case ast.Nonlocal():
                    names += part.names
                case ast.alias():
                    names.append(part.asname or part.name.partition(".")[0])
                case _ if bound := getattr(part, "name", None):
                    names.append(bound)  # By a definition, a handler or a pattern.
        return self._spelt(names) | self._read(node)

    def _spelt(self, names: Sequence[str]) -> Names:
        return frozenset(mangled(name, self._owner) for name in names)

    def _read(self, *nodes: ast.AST | None) -> Names:
        for node in nodes:
            if node and node not in self._reads:
                self._reads[node] = self._spelt([*self._names_read(node)])
        return _NONE.union(*(self._reads[node] for node in nodes if node))

    def _names_read(self, root: ast.AST) -> Iterator[str]:
        for node in ast.walk(root):
            match node:
                case ast.Name(id="super") if self._receiver:
                    yield from ("super", self._receiver)
                case ast.Name(id=name, ctx=ast.Load() | ast.Del()):
                    yield name
                case ast.AugAssign(target=ast.Name(id=name)):
                    yield name
                case ast.Call(args=[ast.Constant(value=str(text)), *_]):
                    # Some libraries look in their caller's frame for the names in a formula.
                    yield from re.findall(r"\w+", text)

    def _bound(self, *targets: ast.expr | None) -> Names:
        """The variables that an assignment to these is sure to bind."""
        names = _NONE
        for target in targets:
            if isinstance(target, ast.Name):
                names |= self._spelt([target.id])
            elif isinstance(target, ast.Tuple | ast.List):
                names |= self._bound(*target.elts)
            elif isinstance(target, ast.Starred):
                names |= self._bound(target.value)
        return names

    def _block(self, block: Sequence[ast.stmt], exits: Exits) -> Names:
        live = exits.next
        for statement in reversed(block):
            self.after[statement] = after = replace(exits, next=live)
            self.before[statement] = live = self._statement(statement, after) | exits.raised
        return live

    def _statement(self, node: ast.stmt, exits: Exits) -> Names:
        match node:
            case ast.Assign(targets=targets):
                return exits.next - self._bound(*targets) | self._read(node)
            case ast.AnnAssign(target=target, value=ast.expr()):
                return exits.next - self._bound(target) | self._read(node)
            case ast.Return() | ast.Raise():
                return self._read(node)
            case ast.Break():
                return exits.broken
            case ast.Continue():
                return exits.continued
            case ast.If(test, body, orelse):
                return self._read(test) | self._block(body, exits) | self._block(orelse, exits)
            case ast.For() | ast.While():
                return self._loop(node, exits)
            case ast.With(items, body):
                inside = replace(exits, raised=exits.raised | exits.next)
                return self._read(*items) | self._block(body, inside)
            case ast.Match(subject, cases):
                tests = self._read(subject, *(x for c in cases for x in (c.pattern, c.guard)))
                return tests.union(exits.next, *(self._block(c.body, exits) for c in cases))
            case ast.Try() | ast.TryStar():
                return self._read(node) | exits.next | exits.broken | exits.continued
        return self._read(node) | exits.next

    def _loop(self, node: ast.For | ast.While, exits: Exits) -> Names:
        is_for = isinstance(node, ast.For)
        each_trip = node.target if isinstance(node, ast.For) else node.test
        head = self._block(node.orelse, exits) | self._read(each_trip) | exits.raised
        while True:
            trip = self._block(node.body, Exits(head, exits.next, head, exits.raised))
            if is_for:
                trip -= self._bound(each_trip)
            if trip <= head:
                return head | self._read(node.iter if isinstance(node, ast.For) else None)
            head |= trip
