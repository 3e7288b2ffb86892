"""Finds the syntax tree that a code object was compiled from."""

import __future__

import ast
import copy
import functools
import importlib.util
import linecache
import warnings
import zipimport
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import matching

FunctionNode = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

FUTURE_FLAGS = __future__.annotations.compiler_flag

_NAME_FIELDS = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.ExceptHandler: "name"}


@dataclass(frozen=True, eq=False)
class Definition:
    """A function's body, and what it does with names."""

    name: str
    arguments: ast.arguments
    body: list[ast.stmt]
    local_names: frozenset[str]
    global_names: frozenset[str]
    is_generator: bool


@dataclass(frozen=True, eq=False)
class Source:
    """A function as it was written. Its tree is shared, and must not be changed."""

    node: FunctionNode
    owner: str  # The name of the class that it is written in, if there is one.


def definition_of(code: CodeType, module_globals: dict[str, Any]) -> Definition:
    return prepare(source_of(code, module_globals))


def source_of(code: CodeType, module_globals: dict[str, Any]) -> Source:
    found = _find(code, _text_of(code.co_filename, module_globals))
    if found is None:
        raise Unsupported(f"{code.co_name}, whose source is missing or has been edited")
    return found


def _text_of(file: str, module_globals: dict[str, Any]) -> str:
    if file.startswith("<frozen"):
        file = module_globals.get("__file__") or file
    loader = module_globals.get("__loader__")
    if isinstance(loader, zipimport.zipimporter) and file.startswith(loader.archive):
        return _zipped_text(loader, file)
    linecache.checkcache(file)
    return "".join(linecache.getlines(file, module_globals))  # A notebook puts its cells there.


@functools.lru_cache(maxsize=64)
def _zipped_text(loader: zipimport.zipimporter, file: str) -> str:
    """Through linecache, a byte order mark would be kept, and a form feed would end a line."""
    try:
        return importlib.util.decode_source(loader.get_data(file))
    except OSError:  # The archive has only the bytecode.
        return ""


@functools.lru_cache(maxsize=4096)
def _find(code: CodeType, text: str) -> Source | None:
    # A notebook's cell inherits the `from __future__` imports of earlier cells.
    flags = code.co_flags & FUTURE_FLAGS
    try:
        tree = _parse(text)
    except (SyntaxError, ValueError):
        return None
    line = code.co_firstlineno
    statements = [s for s in tree.body if _first_line(s) <= line <= (s.end_lineno or 0)]
    # pytest rewrites `assert`.
    is_rewritten = any(name.startswith("@py") for c in codes_in(code) for name in c.co_varnames)
    if not is_rewritten and not _gives(tree, statements, code, flags):
        return None
    candidates = [
        Source(node, owner)
        for statement in statements
        for node, owner in _functions(statement, "")
        if _first_line(node) == line and _holds(node, code)
    ]
    return candidates[-1] if candidates else None  # The innermost.


def _gives(tree: ast.Module, statements: list[ast.stmt], code: CodeType, flags: int) -> bool:
    """Whether compiling these statements of a file gives this code."""
    # Calls on an imported name are compiled in their own way. Most imports are at the top level,
    # which spares compiling the whole file. A notebook compiles each statement alone.
    imports = [s for s in tree.body if isinstance(s, ast.Import | ast.ImportFrom)]
    bodies = imports + statements, tree.body, statements
    return any(code in _compile(tuple(body), flags) for body in bodies)


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Importing it has already given them.
        return ast.parse(text)


@functools.lru_cache(maxsize=256)
def _compile(body: tuple[ast.stmt, ...], flags: int) -> set[CodeType]:
    tree = ast.Module(list(body), [])
    try:
        return set(codes_in(compile_quietly(tree, "", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)))
    except (SyntaxError, ValueError):
        return set()


def compile_quietly(tree: ast.Module, file: str, flags: int) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(tree, file, "exec", flags, dont_inherit=True)
    return code


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """This one, and all that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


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


def mangled(name: str, owner: str) -> str:
    """What a name means inside a class: `__x` is `_Owner__x`."""
    is_private = name.startswith("__") and not name.endswith("__") and owner.strip("_")
    return f"_{owner.lstrip('_')}{name}" if is_private else name


@functools.lru_cache(maxsize=4096)
def prepare(source: Source) -> Definition:
    """The form that the interpreter takes: with no `match`, and with private names spelt out."""
    node, owner = source.node, source.owner

    def private_field(part: ast.AST) -> str | None:
        field = _NAME_FIELDS.get(type(part))
        name = (field and getattr(part, field)) or ""
        return field if mangled(name, owner) != name else None

    if any(isinstance(part, ast.Match) or private_field(part) for part in ast.walk(node)):
        matching.as_branches(node := copy.deepcopy(node))
        for part in ast.walk(node):
            if isinstance(part, ast.Global | ast.Nonlocal):
                part.names = [mangled(name, owner) for name in part.names]
            elif field := private_field(part):
                setattr(part, field, mangled(getattr(part, field), owner))
    return define(node)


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
        if isinstance(node, ast.Global | ast.Nonlocal):
            outer[type(node)].update(node.names)
        is_generator |= isinstance(node, ast.Yield | ast.YieldFrom)
    own = (bound_names(body) | names) - outer[ast.Global] - outer[ast.Nonlocal]
    return Definition(name, function.args, body, own, frozenset(outer[ast.Global]), is_generator)


def bound_names(body: list[ast.stmt]) -> frozenset[str]:
    """The variables that these statements may bind or delete."""
    names = set()
    for node in _own_nodes(body):
        match node:
            case (
                ast.Name(id=bound, ctx=ast.Store() | ast.Del()) | ast.ExceptHandler(name=str(bound))
            ):
                names.add(bound)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return frozenset(names)


def reads_type_parameter(function: FunctionNode) -> bool:
    """From Python 3.12, `def f[T]()` binds `T` in a scope of its own round the function."""
    if not (names := {parameter.name for parameter in getattr(function, "type_params", ())}):
        return False
    nodes = (node for statement in define(function).body for node in ast.walk(statement))
    return any(isinstance(node, ast.Name) and node.id in names for node in nodes)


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
        store = ast.Attribute(made, "__setitem__", ast.Load())
        inner = ast.Expr(ast.Call(store, [node.key, node.value], []))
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
