"""Runs statements. Each is a generator, so that the user's own generators can be suspended.

A scope's `$jump` says whether it has met continue, break or return. After a staged branch that may
be a run-time number, and what follows is then staged on it.
"""

import ast
import functools
import importlib
import importlib.util
import itertools
import operator
import types
from collections.abc import Callable, Generator, Sequence
from typing import Any

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import (
    blame,
    exceptions,
    numbers,
    objects,
    operators,
    rotation,
    scopes,
    staging,
    switches,
)
from torch_anf._frontends.source.expressions import Evaluator
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.scopes import Scope
from torch_anf._frontends.source.values import MISSING, Indexed, Number, Raised, Site, has_run

Steps = Generator[Any, Any, None]

NONE, CONTINUE, BREAK, RETURN = range(4)

MAX_UNROLLED = 2_000  # Trips of a loop that cannot be staged.

_JUMPS = {ast.Continue: CONTINUE, ast.Break: BREAK, ast.Return: RETURN}


def drain(steps: Steps) -> None:
    for _ in steps:
        raise Unsupported("a yield in this place")


@functools.lru_cache(maxsize=4096)
def _jumps_in(loop: ast.stmt) -> set[int]:
    return {_JUMPS[type(node)] for node in ast.walk(loop) if type(node) in _JUMPS}  # type: ignore[index]


def _always_leaves(block: list[ast.stmt]) -> bool:
    if block and isinstance(last := block[-1], ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return bool(block) and isinstance(block[-1], ast.Return | ast.Break | ast.Continue)


class Executor(Evaluator):
    def __init__(self, m: Machine, scope: Scope) -> None:
        super().__init__(m, scope)
        self._variables = scope.variables

    def inner(self, scope: Scope) -> Steps:
        return Executor(self.m, scope).block(scope.definition.body)

    def _set(self, name: str, value: Any) -> None:
        self.m.heap.touch(self._variables)[name] = value

    def _has_not_jumped(self) -> Any:
        return numbers.apply(self.m, operator.eq, self._variables["$jump"], NONE)

    def _unless_jumped(self, site: Site, steps: Callable[[], Steps]) -> Steps:
        def go_on() -> Steps:
            self._set("$jump", NONE)
            return steps()

        if (jump := self._variables["$jump"]) is not NONE and isinstance(jump, int):
            return
        condition = self.condition(site, self._has_not_jumped())
        if isinstance(condition, Number):
            staging.branch(self.m, site, condition, lambda: drain(go_on()), lambda: None)
        elif condition:
            yield from go_on()

    def block(self, statements: Sequence[ast.stmt]) -> Steps:
        for position, statement in enumerate(statements):
            self.locate(statement)
            rest = statements[position + 1 :]
            try:
                if (yield from self._statement(statement, rest)):
                    return
            except Exception as error:
                blame.note(error, self.scope.function, statement)
                if not self.m.passes_over(error, self.scope.function, statement):
                    raise
            if self._variables["$jump"] is not NONE:
                if rest:
                    yield from self._unless_jumped(
                        (statement, "rest"), functools.partial(self.block, rest)
                    )
                return

    def _statement(self, node: ast.stmt, rest: Sequence[ast.stmt]) -> Generator[Any, Any, bool]:
        """Says whether it has run the rest of its block too."""
        if isinstance(node, ast.If):
            return (yield from self._if(node, rest))
        if not (run := getattr(self, f"_run_{type(node).__name__}", None)):
            raise Unsupported(f"a statement that starts with `{ast.unparse(node).split()[0]}`")
        yield from run(node) or ()
        return False

    # Branches and loops

    def _if(self, node: ast.If, rest: Sequence[ast.stmt]) -> Generator[Any, Any, bool]:
        """Says whether it has run the rest of its block too."""
        condition = self.condition(node, self.test(node.test))
        if not isinstance(condition, Number):
            yield from self.block(node.body if condition else node.orelse)
            return False
        takes_rest = _always_leaves(node.body) or _always_leaves(node.orelse)
        then, otherwise = (
            [*side, *rest] if takes_rest else side for side in (node.body, node.orelse)
        )
        staging.branch(
            self.m,
            node,
            condition,
            lambda: drain(self.block(then)),
            lambda: drain(self.block(otherwise)),
        )
        return takes_rest

    def _clear(self, node: ast.stmt, *jumps: int) -> None:
        """These jumps have reached their target."""
        jump = self._variables["$jump"]
        if _jumps_in(node) <= {CONTINUE, *jumps}:
            jump = NONE
        for done in jumps if jump is not NONE else ():
            is_other = numbers.apply(self.m, operator.ne, jump, done)
            jump = numbers.apply(self.m, operator.mul, jump, is_other)
        if jump is not self._variables["$jump"]:
            self._set("$jump", jump)

    def _trip(self, node: ast.For | ast.While, item: Callable[[], Any] | None = None) -> Steps:
        if isinstance(node, ast.For) and item:
            self.locate(node)
            self.assign(node.target, item())
        yield from self.block(node.body)
        self._clear(node, CONTINUE)

    def _end_loop(self, node: ast.For | ast.While) -> Steps:
        if node.orelse:
            # A break in the `else` clause belongs to a loop further out.
            has_broken = numbers.apply(self.m, operator.eq, self._variables["$jump"], BREAK)
            yield from self._unless_jumped((node, "else"), lambda: self.block(node.orelse))
            stays = numbers.apply(self.m, operator.not_, has_broken)
            self._set("$jump", numbers.apply(self.m, operator.mul, self._variables["$jump"], stays))
        else:
            self._clear(node, BREAK)

    def _goes_on(self, node: ast.stmt, test: Callable[[], Any]) -> Any:
        site = node, "next"
        condition = self.condition(site, self._has_not_jumped())
        if isinstance(condition, Number):
            return staging.branch(self.m, site, condition, test, lambda: False)
        return condition and test()

    def _can_roll(self, node: ast.stmt) -> bool:
        return self.can_stage(node) and switches.stages_loops()

    def _roll(
        self,
        node: ast.stmt,
        go: Any,
        first: int,
        trip: Callable[[Number], Steps],
        test: Callable[[Number], Any],
    ) -> None:
        def step(counter: Number) -> Any:
            self._set("$jump", NONE)
            drain(trip(counter))
            return self._goes_on(node, lambda: test(counter))

        staging.loop(self.m, node, go, first, step)

    def _run_While(self, node: ast.While) -> Steps:
        m = self.m
        for statement in node.body:
            is_unstaged = isinstance(statement, ast.If) and statement in m.hints.unstaged
            if is_unstaged and (block := rotation.rotated(node, statement)):
                return (yield from self.block(block))

        def test(*_: Any) -> Any:
            self.locate(node)
            return self.test(node.test)

        for trips in range(MAX_UNROLLED):
            go = numbers.as_number(m, self._goes_on(node, test))
            if go is False:
                break
            is_due = isinstance(go, Number) or not switches.is_short(trips + 1)
            if is_due and self._can_roll(node) and trips >= (node in m.hints.first_peeled):
                self._roll(node, go, 0, lambda _: self._trip(node), test)
                break
            if not m.static(go, lightly=True):
                break
            self._set("$jump", NONE)
            yield from self._trip(node)
        else:
            raise Unsupported(f"a loop that cannot be staged, of over {MAX_UNROLLED} trips")
        yield from self._end_loop(node)

    def _run_For(self, node: ast.For) -> Steps:
        m, start = self.m, next(self.m.heap.clock)
        items = self._iterable(node.iter)
        if isinstance(items, Indexed):
            yield from self._walk(node, items)
        elif self._holds_alone(node.iter, items, start):
            try:
                yield from self._unroll(node, items)
            except Raised:
                m.iterators.close(items)
                raise
            m.iterators.close(items)
        else:
            yield from self._unroll(node, items)
        yield from self._end_loop(node)

    def _walk(self, node: ast.For, items: Indexed) -> Steps:
        is_short = isinstance(items.length, int) and switches.is_short(items.length)
        walk = self._count if self._can_roll(node) and not is_short else self._unroll
        if not items.lists or (items.known is not None and walk == self._unroll):
            return (yield from walk(node, items))
        with self.m.heap.watching() as changed:
            yield from walk(node, items)
        for walked in items.lists:  # The loop has gone through each as it was at the start.
            if not self.m.outside.is_unchanged(walked, changed):
                raise self.m.hints.unstage(walked[0].site if has_run(walked) else node)

    def _holds_alone(self, node: ast.expr, items: Any, start: int) -> bool:
        """Whether this is a generator that Python closes as the loop ends."""
        is_new = isinstance(items, types.GeneratorType) and self.m.heap.birth(items) > start
        return is_new and isinstance(node, ast.Call) and self.m.iterators.is_made_here(items)

    def _unroll(self, node: ast.For, items: Any) -> Steps:
        m, site = self.m, (node, "trip")
        iterator = m.iterate(items)
        for _ in range(MAX_UNROLLED + 1):
            goes_on = self.condition(site, self._has_not_jumped())
            if isinstance(goes_on, Number):
                item = m.iterators.read_ahead(iterator, site)
            elif goes_on:
                self._set("$jump", NONE)
                item = m.attempt(next, iterator, MISSING)
            if not goes_on or item is MISSING:
                return
            trip = functools.partial(self._trip, node, lambda item=item: item)  # type: ignore[misc]
            yield from self._unless_jumped(site, trip)
        if isinstance(goes_on, Number):
            raise m.hints.unstage(site)  # Only the break can end it.
        raise Unsupported(f"a loop that cannot be staged, of over {MAX_UNROLLED} trips")

    def _count(self, node: ast.For, items: Indexed) -> Steps:
        m, first, end = self.m, 0, numbers.as_number(self.m, items.length)
        apply = functools.partial(numbers.apply, m)

        def trip(index: Any) -> Steps:
            if isinstance(index, Number) and index.loop is node:
                index.made_from = range, (first, end)
            return self._trip(node, lambda: items.item(index))

        if node in m.hints.first_peeled:
            if not m.static(apply(operator.lt, 0, end), lightly=True):
                return
            yield from trip(0)
            first = 1
        peels_last = node in m.hints.last_peeled
        if peels_last:
            if not m.static(apply(operator.lt, first, end), lightly=True):
                return
            end = apply(operator.sub, end, 1)
        go = self._goes_on(node, lambda: apply(operator.lt, first, end))
        if go is not False:
            self._roll(
                node, go, first, trip, lambda i: apply(operator.lt, apply(operator.add, i, 1), end)
            )
        if peels_last:
            yield from self._unless_jumped((node, "trip"), lambda: trip(end))

    def _iterable(self, node: ast.expr) -> Any:
        """What a loop walks. What can be counted still can after zip, enumerate or reversed."""
        if not isinstance(node, ast.Call) or any(isinstance(x, ast.Starred) for x in node.args):
            return objects.indexed(self.m, self.value(node))
        function = self.value(node.func)
        if function is itertools.count and not node.args and not node.keywords:
            return objects.indexed(self.m, range(2**63 - 1))
        if not any(function is builtin for builtin in (zip, enumerate, reversed)):
            return objects.indexed(self.m, self.call(node, function))
        count = len(node.args) if function is zip else 1
        given = [self._iterable(x) for x in node.args[:count]]
        rest = [self.value(x) for x in node.args[count:]]
        return objects.combined(self.m, function, given, rest, self.keywords(node))

    # Jumps and exceptions

    def _run_Return(self, node: ast.Return) -> None:
        self._set("$result", self.value(node.value) if node.value else None)
        self._set("$jump", RETURN)

    def _run_Break(self, node: ast.Break) -> None:
        self._set("$jump", BREAK)

    def _run_Continue(self, node: ast.Continue) -> None:
        self._set("$jump", CONTINUE)

    def _run_Raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            raise exceptions.again(self.m)
        with exceptions.writing_message(self.m):
            parts = [self.value(part) for part in (node.exc, node.cause) if part]
        self.locate(node)
        raise exceptions.raised(self.m, *parts)

    def _run_Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            with exceptions.writing_message(self.m):
                error = AssertionError(*[self.value(node.msg)] if node.msg else [])
            raise exceptions.raised(self.m, error)

        if __debug__:
            self.choose(node, self.test(node.test), lambda: None, fail)

    def _with_cleanup(
        self, body: Steps, cleanup: Callable[[BaseException | None], Any], can_catch: bool
    ) -> Steps:
        """The cleanup runs whatever the body did, and may swallow its exception."""
        m, failure = self.m, None
        try:
            with m.iterators.block(), exceptions.trying(m, can_catch):
                yield from body
        except Raised as raised:
            failure = raised
        error = failure.error if failure else None
        jump = self._variables["$jump"]
        self._set("$jump", NONE)
        with exceptions.handling(m, error):
            is_swallowed = cleanup(error)
        if self._variables["$jump"] is not NONE:
            raise Unsupported("a jump out of a finally clause")
        if failure and not is_swallowed:
            raise failure
        self._set("$jump", jump)

    def _run_Try(self, node: ast.Try) -> Steps:
        body = self._catch(node) if node.handlers else self.block(node.body)
        if not node.finalbody:
            return body
        can_jump = any(_jumps_in(statement) for statement in node.finalbody)
        return self._with_cleanup(body, lambda _: drain(self.block(node.finalbody)), can_jump)

    def _catch(self, node: ast.Try) -> Steps:
        def handler_for(error: BaseException) -> ast.ExceptHandler | None:
            for handler in node.handlers:
                if handler.type is None or exceptions.matches(error, self.value(handler.type)):
                    return handler
            return None

        m = self.m
        try:
            with (
                m.iterators.block(lambda: bool(handler_for(GeneratorExit()))),
                exceptions.trying(m),
            ):
                yield from self.block(node.body)
        except Raised as raised:
            failure = raised
        else:
            return (yield from self._unless_jumped((node, "else"), lambda: self.block(node.orelse)))
        if (handler := handler_for(failure.error)) is None:
            raise failure
        yield from self._handle(handler, failure.error)

    def _handle(self, handler: ast.ExceptHandler, error: BaseException) -> Steps:
        def forget(_: Any) -> None:
            if handler.name:
                scopes.store(self.m, self.scope, handler.name, None)
                scopes.delete(self.m, self.scope, handler.name)

        if handler.name:
            scopes.store(self.m, self.scope, handler.name, error)
        with exceptions.handling(self.m, error):
            yield from self._with_cleanup(self.block(handler.body), forget, can_catch=False)

    def _run_With(self, node: ast.With, position: int = 0) -> Steps:
        if position == len(node.items):
            return self.block(node.body)
        m, item = self.m, node.items[position]
        manager = self.value(item.context_expr)
        enter, leave = (objects.of_class(m, manager, name) for name in ("__enter__", "__exit__"))
        entered = m.call(enter)

        def body() -> Steps:
            if item.optional_vars:
                self.assign(item.optional_vars, entered)
            yield from self._run_With(node, position + 1)

        def cleanup(error: BaseException | None) -> Any:
            answer = m.call(leave, None if error is None else type(error), error, None)
            return error is not None and m.static(operators.truth(m, answer))

        return self._with_cleanup(body(), cleanup, exceptions.may_swallow(manager))

    # Simple statements

    def _yielded(self, node: ast.expr) -> Generator[Any, Any, Any]:
        """A yield is taken only as a whole statement, or as all of an assignment's right side."""
        if isinstance(node, ast.Yield):
            return (yield self.value(node.value) if node.value else None)
        if isinstance(node, ast.YieldFrom):
            return (yield from self.m.iterate(self.value(node.value)))
        return self.value(node)

    def _run_Expr(self, node: ast.Expr) -> Steps:
        yield from self._yielded(node.value)

    def _run_Assign(self, node: ast.Assign) -> Steps:
        value = yield from self._yielded(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        read, write = self._place(node.target)
        write(operators.in_place(self.m, type(node.op), read(), self.value(node.value)))

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [self.value(decorator) for decorator in node.decorator_list]
        function = self.closure(node)
        for decorator in reversed(decorators):
            function = self.m.call(decorator, function)
        scopes.store(self.m, self.scope, node.name, function)

    def _run_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                owner = self.value(target.value)
                self.m.call(self.m.attribute(owner, "__delitem__"), self.value(target.slice))
            elif isinstance(target, ast.Name):
                scopes.delete(self.m, self.scope, target.id)
            elif isinstance(target, ast.Attribute):
                objects.delete_attribute(self.m, self.value(target.value), target.attr)
            else:
                raise Unsupported("this del statement")

    def _import(self, name: str) -> Any:
        package = self.scope.function.__globals__.get("__package__")
        return self.m.run_outside(importlib.import_module, name, package)

    def _run_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top, module = alias.name.partition(".")[0], self._import(alias.name)
            scopes.store(
                self.m,
                self.scope,
                alias.asname or top,
                module if alias.asname else self._import(top),
            )

    def _run_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = self._import("." * node.level + (node.module or ""))
        for alias in node.names:
            value = objects.attribute(self.m, module, alias.name, MISSING)
            if value is MISSING:
                value = self._import(f"{module.__name__}.{alias.name}")
            scopes.store(self.m, self.scope, alias.asname or alias.name, value)

    def _run_Pass(self, node: ast.stmt) -> None:
        pass

    _run_Global = _run_Nonlocal = _run_Pass

    # Targets

    def _place(self, target: ast.expr) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        """How to read and write a target, whose own parts are evaluated once."""
        m, partial = self.m, functools.partial
        if isinstance(target, ast.Name):
            where: Any = m, self.scope, target.id
            return partial(scopes.load, *where), partial(scopes.store, *where)
        if isinstance(target, ast.Attribute):
            where = m, self.value(target.value), target.attr
            return partial(objects.attribute, *where), partial(objects.set_attribute, *where)
        assert isinstance(target, ast.Subscript)
        where = m, self.value(target.value), self.value(target.slice)
        return partial(operators.item, *where), partial(operators.set_item, *where)

    def assign(self, target: ast.expr, value: Any) -> None:
        if not isinstance(target, ast.Tuple | ast.List):
            return self._place(target)[1](value)
        targets = target.elts
        # Python takes one item more than it needs, to see that there is none.
        most = None if any(isinstance(x, ast.Starred) for x in targets) else len(targets) + 1
        items = self.m.attempt(list, itertools.islice(self.m.iterate(value), most))
        for position, element in enumerate(targets):
            if isinstance(element, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - position - 1)
                items[position:end] = [self.m.heap.born(items[position:end])]
        if len(items) != len(targets):
            problem = "too many" if len(items) > len(targets) else "not enough"
            raise Raised(ValueError(f"{problem} values to unpack (expected {len(targets)})"))
        for element, item in zip(targets, items):
            self.assign(element.value if isinstance(element, ast.Starred) else element, item)
