"""Finds the syntax tree that a code object was compiled from."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import matching

FunctionNode = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True, eq=False)
class Definition:
    """A function's body, and what it does with names."""

    name: str
    arguments: ast.arguments
    body: list[ast.stmt]
    local_names: frozenset[str]
    global_names: frozenset[str]
    is_generator: bool


def definition_of(code: CodeType, module_file: str | None) -> Definition:
    file = code.co_filename
    if file.startswith("<frozen") and module_file:
        file = module_file
    linecache.checkcache(file)
    found = _find(code, "".join(linecache.getlines(file)))
    if found is None:
        raise Unsupported(f"{code.co_name}, whose source is missing or has been edited")
    return define(found)


@functools.lru_cache(maxsize=4096)
def _find(code: CodeType, text: str) -> FunctionNode | None:
    try:
        tree, codes = _parse(text)
    except SyntaxError:
        return None
    line = code.co_firstlineno
    statements = [s for s in tree.body if _first_line(s) <= line <= (s.end_lineno or 0)]
    # A notebook compiles each statement alone, and pytest rewrites `assert`.
    is_rewritten = any(name.startswith("@py") for c in _codes(code) for name in c.co_varnames)
    if not (code in codes or is_rewritten or code in _compile(ast.Module(statements, []))):
        return None
    candidates = [
        (node, owner)
        for statement in statements
        for node, owner in _functions(statement, "")
        if _first_line(node) == line and _holds(node, code)
    ]
    if not candidates:
        return None
    node, owner = candidates[-1]  # The innermost.
    matching.as_branches(node)
    _mangle(node, owner)
    return node


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> tuple[ast.Module, set[CodeType]]:
    with warnings.catch_warnings(action="ignore"):  # Importing it has already given them.
        tree = ast.parse(text)
        return tree, _compile(tree)


def _compile(tree: ast.Module) -> set[CodeType]:
    return set(_codes(compile(tree, "", "exec", dont_inherit=True)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return int(min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))))


def _functions(node: ast.AST, owner: str) -> Iterator[tuple[FunctionNode, str]]:
    """Each function, outermost first, with the name of the class that it is written in."""
    if isinstance(node, FunctionNode):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _holds(node: FunctionNode, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c or d]
    inside = [start <= first and last <= end for first, last in spans]
    return code.co_name == "<lambda>" and all(inside[:-1] or inside)


def _mangle(function: FunctionNode, owner: str) -> None:
    for node in ast.walk(function) if owner.strip("_") else ():
        field = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}.get(type(node))
        name = getattr(node, field) if field else ""
        if field and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner.lstrip('_')}{name}")


def _own_nodes(roots: list[ast.stmt]) -> Iterator[ast.AST]:
    """Leaves out the insides of nested functions, and the targets of comprehensions."""
    todo: list[ast.AST] = list(roots)
    while todo:
        yield (node := todo.pop())
        if isinstance(node, ast.comprehension):
            todo += [node.iter, *node.ifs]
        elif not isinstance(node, FunctionNode | ast.ClassDef):
            todo += ast.iter_child_nodes(node)


@functools.lru_cache(maxsize=4096)
def define(function: FunctionNode) -> Definition:
    if isinstance(function, ast.Lambda):
        name, body = "<lambda>", [_at(function.body, ast.Return(function.body))]
    else:
        name, body = function.name, [*function.body, _at(function, ast.Return(None))]
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    outer: dict[type, set[str]] = {ast.Global: set(), ast.Nonlocal: set()}
    is_generator = False
    for node in _own_nodes(body):
        match node:
            case ast.Name(id=bound, ctx=ast.Store() | ast.Del()) | ast.FunctionDef(name=bound):
                names.add(bound)
            case ast.ExceptHandler(name=str(bound)):
                names.add(bound)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Global() | ast.Nonlocal():
                outer[type(node)].update(node.names)
            case ast.Yield() | ast.YieldFrom():
                is_generator = True
    own = frozenset(names - outer[ast.Global] - outer[ast.Nonlocal])
    return Definition(name, function.args, body, own, frozenset(outer[ast.Global]), is_generator)


def _at(place: ast.AST, statement: ast.stmt) -> ast.stmt:
    return ast.fix_missing_locations(ast.copy_location(statement, place))


@functools.lru_cache(maxsize=4096)
def as_loops(node: Comprehension) -> Definition:
    """A comprehension as statements, which read `$items` and add to `$made`."""
    made = ast.Name("$made", ast.Load())
    inner: ast.stmt
    if isinstance(node, ast.GeneratorExp):
        inner = ast.Expr(ast.Yield(node.elt))
    elif isinstance(node, ast.DictComp):
        inner = ast.Assign([ast.Subscript(made, node.key, ast.Store())], node.value)
    else:
        method = "append" if isinstance(node, ast.ListComp) else "add"
        inner = ast.Expr(ast.Call(ast.Attribute(made, method, ast.Load()), [node.elt], []))
    names = {"$made", "$items"}
    for clause in reversed(node.generators):
        for condition in reversed(clause.ifs):
            inner = ast.If(condition, [inner], [])
        items = ast.Name("$items", ast.Load()) if clause is node.generators[0] else clause.iter
        inner = ast.For(clause.target, items, [inner], [])
        names |= {n.id for n in ast.walk(clause.target) if isinstance(n, ast.Name)}
    nothing = ast.arguments([], [], None, [], [], None, [])
    is_lazy = isinstance(node, ast.GeneratorExp)
    return Definition("", nothing, [_at(node, inner)], frozenset(names), frozenset(), is_lazy)
