"""Writes a function's driver: a copy in which compiled code may take the place of any statements.

For `def f(x): y = g(x); return y` it is:

    def f(x):
        $frame = lambda: [$result, x, y]
        $at = 0
        if $at <= 0 and ($runs[0] is None or ($at := $runs[0]($frame)) <= 0):
            y = $callees[0](g)(x)
        if $at <= 1 and ($runs[1] is None or ($at := $runs[1]($frame)) <= 1):
            return y
        if $at == RETURNED:
            return $result

`$frame` is never called. It makes each variable a cell, and holds the cells for the runs. A run
gives the number of the statement to go on from, or 0 if it has done nothing. The driver has the
function's name, file and lines, so tracebacks and debuggers see the user's own code.
"""

import ast
import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from torch_anf._frontends.source import syntax
from torch_anf._frontends.source.outlining.liveness import Liveness
from torch_anf._frontends.source.syntax import Source

# Greater than any statement's number, these say how a run has jumped out of its block.
CONTINUED, BROKEN, RETURNED = range(2**29, 2**29 + 3)
RESULT = "$result"

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_LEFT_WHOLE = ast.Try | ast.TryStar | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def blocks_in(statement: ast.stmt) -> list[list[ast.stmt]]:
    """Those that may be split. The parts of a `try` statement are not."""
    if isinstance(statement, ast.If | ast.For | ast.While):
        return [statement.body, statement.orelse]
    if isinstance(statement, ast.Match):
        return [case.body for case in statement.cases]
    return [statement.body] if isinstance(statement, ast.With) else []


def _statements_in(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for inner in blocks_in(statement):
            yield from _statements_in(inner)


def _reads_its_frame(node: ast.AST) -> bool:
    """It would see the driver's own variables, and miss those that stay inside a run."""
    match node:
        case ast.Name(id="locals" | "eval" | "exec" | "breakpoint" | "currentframe"):
            return True
        case ast.Attribute(attr="currentframe" | "_getframe" | "set_trace" | "f_locals"):
            return True
        case ast.Call(func=ast.Name(id="vars" | "dir"), args=[]):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def driver_for(source: Source, code: CodeType, file: str) -> "Driver | None":
    """None if the function is not split. Codes from two files can be equal, hence `file`."""
    if code.co_flags & _SUSPENDS or any(map(_reads_its_frame, ast.walk(source.node))):
        return None
    return Driver(source, code)


class Driver:
    """Its code's free variables are `$callees`, `$runs`, and then the function's own."""

    def __init__(self, source: Source, original: CodeType) -> None:
        node = source.node
        self.source = source
        self.original = original
        self.body: list[ast.stmt] = (
            [ast.copy_location(ast.Return(node.body), node.body)]
            if isinstance(node, ast.Lambda)
            else node.body
        )
        self.numbers = {statement: i for i, statement in enumerate(_statements_in(self.body))}
        receiver = original.co_varnames[0] if original.co_argcount else None
        self.liveness = Liveness(self.body, source.owner, receiver)
        self.code = _disguised(self._compile(), original)

    def _compile(self) -> CodeType:
        node, owner, original = self.source.node, self.source.owner, self.original
        first = self.body[0]
        (frame,) = _template("frame = lambda: [result]", first)
        variables = {*original.co_varnames, *original.co_cellvars, *original.co_freevars}
        frame.value.body.elts += [ast.Name(x, ast.Load()) for x in variables if x.isidentifier()]
        (function,) = _template("def driver(): pass", node)
        function.args = _without_defaults(node.args)
        # Even a driver that makes no call must have `$callees` as a free variable.
        start = _template("result = None\nif False: callees", first)
        function.body = [frame, *start, *self._block(self.body, is_in_loop=False)]
        if owner:  # A class gives private names their meaning. Leading underscores do not count.
            (holder,) = _template("class Owner: pass", node)
            holder.name, holder.body = f"__{owner}", [function]
            function = holder
        (outer,) = _template("def outer(callees, runs): pass", node)
        outer.args.args += [ast.arg(name) for name in original.co_freevars]
        outer.body = [function]
        tree = ast.fix_missing_locations(ast.Module([outer], []))
        flags = original.co_flags & syntax.FUTURE_FLAGS
        made = syntax.compile_quietly(tree, original.co_filename, flags)
        return next(code for code in syntax.codes_in(made) if code.co_name == "$driver")

    def _block(self, block: Sequence[ast.stmt], is_in_loop: bool) -> list[ast.stmt]:
        if not block:
            return []
        made = _template("at = 0", block[0])
        for statement in block:
            n = self.numbers[statement]
            offer = f"runs[{n}] is None or (at := runs[{n}](frame)) <= {n}"
            made += _template(f"if at <= {n} and ({offer}): pass", statement)
            made[-1].body = [self._statement(statement, is_in_loop)]
        jumps = [f"if at == {RETURNED}: return result"]
        if is_in_loop:
            jumps += [
                f"if at == {BROKEN}: at = 0; break",
                f"if at == {CONTINUED}: at = 0; continue",
            ]
        return made + _template("\n".join(jumps), block[-1])

    def _statement(self, statement: ast.stmt, is_in_loop: bool) -> Any:
        if isinstance(statement, _LEFT_WHOLE):
            return statement
        (callee,) = _template(f"callees[{self.numbers[statement]}]", statement)
        made = _calling_through(callee.value, statement)
        if isinstance(statement, ast.Match):
            for case in made.cases:
                case.body = self._block(case.body, is_in_loop)
        elif blocks := blocks_in(statement):
            is_loop = isinstance(statement, ast.For | ast.While)
            made.body = self._block(blocks[0], is_in_loop or is_loop)
            if len(blocks) > 1:
                made.orelse = self._block(blocks[1], is_in_loop)
        return made


def _template(text: str, place: ast.stmt | ast.expr) -> list[Any]:
    """Statements on the first line of `place`. Their names get a `$`, which no user's has."""
    statements = ast.parse(text).body
    for node in (x for statement in statements for x in ast.walk(statement)):
        if field := {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}.get(type(node)):
            setattr(node, field, f"${getattr(node, field)}")
        if isinstance(node, ast.stmt | ast.expr | ast.arg):
            node.lineno = node.end_lineno = place.lineno
            node.col_offset = node.end_col_offset = place.col_offset
    return statements


def _without_defaults(given: ast.arguments) -> ast.arguments:
    """Defaults and annotations belong to the function object, and have been evaluated already."""
    made = copy.deepcopy(given)
    made.defaults, made.kw_defaults = [], [None] * len(given.kwonlyargs)
    for node in ast.walk(made):
        if isinstance(node, ast.arg):
            node.annotation = None
    return made


def _calling_through(callee: ast.expr, node: ast.AST) -> Any:
    """A copy in which each call `f(x)` is `callee(f)(x)`, except in inner blocks and lambdas."""

    def rewritten(part: Any) -> Any:
        if isinstance(part, list):
            return [*map(rewritten, part)]
        is_kept = not isinstance(part, ast.AST) or isinstance(part, ast.Lambda | ast.stmt)
        return part if is_kept else _calling_through(callee, part)

    made = copy.copy(node)
    for field, value in ast.iter_fields(node):
        setattr(made, field, rewritten(value))
    if isinstance(made, ast.Call):
        function = made.func
        if isinstance(function, ast.Attribute) and function.end_lineno != made.lineno:
            # In a chain of calls over several lines, each is on the line of its method's name.
            made.lineno = function.end_lineno or made.lineno
            made.col_offset = max((function.end_col_offset or 0) - len(function.attr), 0)
        made.func = ast.copy_location(ast.Call(callee, [function], []), function)
    return made


def _definitions_in(code: CodeType) -> dict[tuple[Any, ...], list[CodeType]]:
    """The functions and classes that it makes, by name, line and free variables."""
    found = defaultdict(list)
    todo = [code]
    for outer in todo:
        for inner in (x for x in outer.co_consts if isinstance(x, CodeType)):
            if inner.co_name in _COMPREHENSIONS:
                todo.append(inner)
            else:
                found[inner.co_name, inner.co_firstlineno, inner.co_freevars].append(inner)
    return found


def _disguised(driver: CodeType, original: CodeType) -> CodeType:
    """The driver under the function's name, making its inner functions from their own code.

    Those can then be compiled in turn, since their code is that of the user's source.
    """
    theirs = _definitions_in(original)
    originals = {
        id(made): real
        for key, codes in _definitions_in(driver).items()
        if len(codes) == len(theirs[key])
        for made, real in zip(codes, theirs[key])
    }

    def renamed(code: CodeType, name: str, qualified_name: str) -> CodeType:
        constants = tuple(inner(x) if isinstance(x, CodeType) else x for x in code.co_consts)
        return code.replace(co_name=name, co_qualname=qualified_name, co_consts=constants)

    def inner(code: CodeType) -> CodeType:
        if RESULT in code.co_freevars:  # A run looks in `$frame` for the code of what it defines.
            return code.replace(co_consts=(*code.co_consts, original))
        name = code.co_name
        return originals.get(id(code)) or renamed(
            code, name, f"{original.co_qualname}.<locals>.{name}"
        )

    return renamed(driver, original.co_name, original.co_qualname)
