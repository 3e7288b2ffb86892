"""Interprets a run of a driver's statements, whose variables are the cells of `$frame`."""

import ast
import bisect
import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._frontends.source import closures, scopes, statements, syntax
from torch_anf._frontends.source.autograd.engine import Engine
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.outlining.driver import RESULT, Driver
from torch_anf._frontends.source.outlining.liveness import Names
from torch_anf._frontends.source.scopes import Scope
from torch_anf._frontends.source.values import MISSING, Number


class Unbound:
    """Among a run's results: a variable that has no value, or none that anything will read."""


def _has_clean_up(cell: types.CellType) -> bool:
    try:
        value = cell.cell_contents
    except ValueError:  # It is empty.
        return False
    if isinstance(value, types.GeneratorType):
        return value.gi_suspended
    return hasattr(type(value), "__del__")


def _bound_after(function: ast.AST, last: ast.stmt) -> Iterator[str]:
    """The variables that the function may bind once this statement has run."""
    end = last.end_lineno or 0, last.end_col_offset or 0
    for node in ast.walk(function):
        if isinstance(node, ast.Nonlocal):
            yield from node.names
        elif isinstance(node, ast.stmt):
            is_loop = isinstance(node, ast.For | ast.While)
            repeats = is_loop and node.lineno <= last.lineno <= (node.end_lineno or 0)
            if repeats or (node.lineno, node.col_offset) >= end:
                yield from syntax.bound_names([node])


class _Executor(statements.Executor):
    """Remembers how far it has got, so that a refusal can be blamed on one statement."""

    def __init__(self, m: Machine, scope: Scope) -> None:
        super().__init__(m, scope)
        # Each statement that it has begun, with the number of guards by then.
        self.reached: list[tuple[ast.stmt, int]] = []

    def locate(self, node: ast.stmt | ast.expr) -> None:
        super().locate(node)
        if isinstance(node, ast.stmt):
            self.reached.append((node, len(self.m.outside.guards.steps)))


class RunProgram:
    """Its result is how the run has jumped, and then a value for each variable in `written`."""

    def __init__(self, driver: Driver, block: Sequence[ast.stmt], cells: Sequence[str]) -> None:
        self._block = block
        self._source = driver.source
        self._ends = [(x.end_lineno or 0, x.end_col_offset or 0) for x in block]
        self._liveness = liveness = driver.liveness
        node = driver.source.node
        function = ast.FunctionDef(driver.original.co_name, node.args, list(block), [])
        made = syntax.prepare(syntax.Source(ast.copy_location(function, node), driver.source.owner))
        self._body = made.body[:-1]  # Without the `return` that ends a function.
        # The others are read and written in their cells, as any closure's variables are.
        captured = liveness.captured.intersection(driver.original.co_cellvars)
        self._own = frozenset(cells) - captured - {*driver.original.co_freevars, RESULT}
        temporaries = {name for name in made.local_names if name.startswith("$")}
        self._definition = dataclasses.replace(made, local_names=self._own | temporaries)
        bound = syntax.bound_names(self._body)
        self._has_private_definition = any(
            syntax.mangled(name, driver.source.owner) != name for name in bound
        )
        live = self._live_after(None)
        self.written = [*sorted(self._own & bound & live), RESULT]
        self.dead = sorted(self._own & bound - live)  # Their cells are emptied.
        self.blamed: int | None = None  # The position of the statement that failed last.
        # For each line, in any function, that has read from outside: the statement that led there.
        self.readers: dict[Location, int | None] = {}

    def __call__(self, m: Machine) -> tuple[Any, ...]:
        (frame,) = m.outside.root()
        scope = scopes.new_scope(m, self._definition, None, frame)
        executor, self.blamed = _Executor(m, scope), None
        try:
            if self._has_private_definition:
                raise Unsupported("a function or an import with a private name, inside a class")
            self._load(m, executor, frame)
            statements.drain(executor.block(self._body))
        except Exception:
            if executor.reached:
                self.blamed = self._position(executor.reached[-1][0])
            raise
        self._check_rules(m, frame)
        places = m.outside.guards.locations
        ends = [*(start for _, start in executor.reached[1:]), len(places)]
        self.readers = {}
        for (statement, start), end in zip(executor.reached, ends):
            for place in places[start:end]:
                self.readers.setdefault(place, self._position(statement))
        return self._results(m, scope)

    def _check_rules(self, m: Machine, frame: types.FunctionType) -> None:
        """An inlined rule has read its variables in forward, so they must stay as they are."""
        inlined = Engine.of(m).rules.inlined
        if not (read := {owner for rule in inlined for owner, _ in rule.reads.outside}):
            return
        bound = _bound_after(self._source.node, self._block[-1])
        names = {syntax.mangled(name, self._source.owner) for name in bound}
        cells = zip(frame.__code__.co_freevars, frame.__closure__ or ())
        if any(name in names and id(cell) in read for name, cell in cells):
            raise Unsupported("a hook or backward that reads a variable which is bound again later")

    def _position(self, inner: ast.stmt) -> int | None:
        return self.position_of(inner.lineno, inner.col_offset)

    def position_of(self, line: int, column: int) -> int | None:
        """Of the statement that holds a place in the source."""
        position = bisect.bisect_right(self._ends, (line, column))
        return position if position < len(self._ends) and line >= self._block[0].lineno else None

    def _load(self, m: Machine, executor: _Executor, frame: types.FunctionType) -> None:
        """Each variable is read at the first statement that mentions it, which gets any blame."""
        cells = dict(zip(frame.__code__.co_freevars, m.outside.attribute(frame, "__closure__")))
        variables = executor.scope.variables
        wanted = self._own & self._liveness.before[self._block[0]]
        for statement in self._block:
            executor.locate(statement)
            for name in sorted(wanted & (mentioned := self._liveness.mentioned(statement))):
                if (value := m.outside.variable(cells[name], name)) is not MISSING:
                    variables[name] = value
            wanted -= mentioned
            if any(
                _has_clean_up(cells[name]) for name in syntax.bound_names([statement]) & {*cells}
            ):
                # A run writes its variables at its end, which would be too late.
                raise Unsupported("rebinding a variable whose object has clean-up to do")

    def _results(self, m: Machine, scope: Scope) -> tuple[Any, ...]:
        variables, jump = scope.variables, scope.variables["$jump"]
        result = closures.final_value(m, variables, RESULT)
        jump = jump if result is MISSING else statements.RETURN
        live = self._live_after(jump)
        values = [
            closures.final_value(m, variables, name) if name in live else MISSING
            for name in self.written[:-1]
        ]
        return jump, *(Unbound if value is MISSING else value for value in (*values, result))

    def _live_after(self, jump: Number | int | None) -> Names:
        """After that jump or, if it is not known, after any."""
        exits = self._liveness.after[self._block[-1]]
        if not isinstance(jump, int):
            return exits.next | exits.broken | exits.continued | exits.raised
        live = {
            statements.NONE: exits.next,
            statements.CONTINUE: exits.continued,
            statements.BREAK: exits.broken,
        }
        return exits.raised.union(live.get(jump, ()))
