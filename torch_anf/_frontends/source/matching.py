"""Writes a `match` statement as the `if` statements that it means, so that it is staged like them.

For example:

    match point:               $0 = point
        case [x, 0] if x > 0:  if ($1 := sequence_items($0, 2, None)) is not None
            ...                    and bind($$x, $1[0]) and $1[1] == 0 and bind(x, $$x) and x > 0:
"""

import ast
import itertools
from typing import Any

# Flags of a class: its instances match a sequence pattern, a mapping pattern, or as a whole.
_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22


class _ABSENT:
    """Marks a key or an attribute that is not there."""


def as_branches(function: ast.AST) -> None:
    """Replaces every `match` in a function."""
    if any(isinstance(node, ast.Match) for node in ast.walk(function)):
        ast.fix_missing_locations(_Rewriter().visit(function))


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _constant(value: Any) -> ast.expr:
    return ast.Constant(value)


def _is_not_none(value: ast.expr) -> ast.expr:
    return ast.Compare(value, [ast.IsNot()], [_constant(None)])


def _bind(name: str, value: ast.expr) -> ast.expr:
    """A test that always passes."""
    return _is_not_none(ast.Tuple([ast.NamedExpr(ast.Name(name, ast.Store()), value)], ast.Load()))


def _all(tests: list[ast.expr]) -> ast.expr:
    return ast.BoolOp(ast.And(), [_constant(True), *tests])


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._temporaries = (f"${n}" for n in itertools.count())
        self._captured: dict[str, None] = {}

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        subject = next(self._temporaries)
        otherwise: list[ast.stmt] = []
        for case in reversed(node.cases):
            self._captured = {}
            tests = [self._test(case.pattern, _load(subject))]
            # Names are bound only once the whole pattern has matched.
            tests += [_bind(name, _load(f"$${name}")) for name in self._captured]
            test = _all([*tests, case.guard] if case.guard else tests)
            otherwise = [ast.copy_location(ast.If(test, case.body, otherwise), case.pattern)]
        start = ast.Assign([ast.Name(subject, ast.Store())], node.subject)
        return [ast.copy_location(start, node), *otherwise]

    def _test(self, pattern: ast.pattern, subject: ast.expr) -> ast.expr:
        match pattern:
            case ast.MatchValue(value):
                return ast.Compare(subject, [ast.Eq()], [value])
            case ast.MatchSingleton(constant):
                return ast.Compare(subject, [ast.Is()], [_constant(constant)])
            case ast.MatchOr(choices):
                return ast.BoolOp(ast.Or(), [self._test(choice, subject) for choice in choices])
            case ast.MatchAs(inner, name):
                tests = [self._test(inner, subject)] if inner else []
                return _all(tests + self._capture(name, subject))
            case ast.MatchStar(name):
                return _all(self._capture(name, subject))
            case ast.MatchSequence(parts):
                star = next((i for i, x in enumerate(parts) if isinstance(x, ast.MatchStar)), None)
                given = [subject, _constant(len(parts)), _constant(star)]
                return self._take_apart(sequence_items, given, parts)
            case ast.MatchMapping(keys, parts, rest):
                given = [subject, ast.List(keys, ast.Load()), _constant(rest is not None)]
                return self._take_apart(mapping_values, given, [*parts, ast.MatchAs(None, rest)])
            case ast.MatchClass(kind, parts, names, named_parts):
                given = [subject, kind, _constant(len(parts)), _constant(tuple(names))]
                return self._take_apart(class_fields, given, parts + named_parts)
        raise AssertionError(f"Python has a new kind of pattern: {pattern}")

    def _capture(self, name: str | None, value: ast.expr) -> list[ast.expr]:
        if name is None:
            return []
        self._captured[name] = None
        return [_bind(f"$${name}", value)]

    def _take_apart(self, split: Any, given: list[ast.expr], parts: list[ast.pattern]) -> ast.expr:
        name = next(self._temporaries)
        found = ast.NamedExpr(ast.Name(name, ast.Store()), ast.Call(_constant(split), given, []))
        tests = [
            self._test(part, ast.Subscript(_load(name), _constant(position), ast.Load()))
            for position, part in enumerate(parts)
        ]
        return _all([_is_not_none(found), *tests])


# These are compiled as the user's code is. Each gives a value for every part of a pattern, or None.


def sequence_items(subject: Any, count: int, star: int | None) -> list[Any] | None:
    if not type(subject).__flags__ & _SEQUENCE:
        return None
    if star is None:
        return list(subject) if len(subject) == count else None
    if len(subject) < count - 1:
        return None
    items = list(subject)
    end = len(items) - (count - 1 - star)
    return [*items[:star], items[star:end], *items[end:]]


def mapping_values(subject: Any, keys: list[Any], wants_rest: bool) -> list[Any] | None:
    if not type(subject).__flags__ & _MAPPING:
        return None
    values = []
    for position, key in enumerate(keys):
        if key in keys[:position]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        if (value := subject.get(key, _ABSENT)) is _ABSENT:
            return None
        values.append(value)
    return [*values, {k: x for k, x in subject.items() if k not in keys} if wants_rest else None]


def class_fields(subject: Any, kind: type, count: int, names: tuple[str, ...]) -> list[Any] | None:
    if not isinstance(kind, type):
        raise TypeError("called match pattern must be a type")
    if not isinstance(subject, kind):
        return None
    positional = getattr(kind, "__match_args__", None)
    is_whole = positional is None and bool(kind.__flags__ & _MATCHES_ITSELF)
    if count > (1 if is_whole else len(positional or ())):
        raise TypeError(f"{kind.__name__}() accepts fewer than {count} positional sub-patterns")
    values = [subject] if is_whole and count else []
    names = (*(positional or ())[:count], *names)
    for position, name in enumerate(names):
        if name in names[:position]:
            raise TypeError(f"{kind.__name__}() got multiple sub-patterns for attribute {name!r}")
        if (value := getattr(subject, name, _ABSENT)) is _ABSENT:
            return None
        values.append(value)
    return values
