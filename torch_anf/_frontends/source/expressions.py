"""Evaluates expressions."""

import ast
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from torch_anf._capture.fallback import Location, Unsupported
from torch_anf._frontends.source import (
    blame,
    numbers,
    objects,
    operators,
    scopes,
    staging,
    tensors,
    text,
)
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.scopes import Closure, Scope
from torch_anf._frontends.source.syntax import (
    Comprehension,
    FunctionNode,
    as_loops,
    define,
    reads_type_parameter,
)
from torch_anf._frontends.source.values import Number, Raised, Site


class Evaluator:
    def __init__(self, m: Machine, scope: Scope) -> None:
        self.m = m
        self.scope = scope
        self._file = None if scope.is_library else scope.function.__code__.co_filename

    def inner(self, scope: Scope) -> Generator[Any, Any, None]:
        """Runs the statements of a comprehension."""
        raise NotImplementedError

    def locate(self, node: ast.stmt | ast.expr) -> None:
        if self._file:
            self.m.recorder.location = Location(self._file, node.lineno)

    def value(self, node: ast.expr) -> Any:
        evaluate = getattr(self, f"_{type(node).__name__}", None)
        if evaluate is None:
            raise Unsupported(f"a {type(node).__name__.lower()} expression in this place")
        return evaluate(node)

    # Conditions

    def can_stage(self, site: Site) -> bool:
        return not self.scope.definition.is_generator and site not in self.m.hints.unstaged

    def condition(self, site: Site, truth: Any) -> bool | Number:
        return staging.condition(self.m, site, truth, self.can_stage(site))

    def choose(
        self, site: Site, truth: Any, then: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any:
        return staging.choose(self.m, site, truth, then, otherwise, self.can_stage(site))

    def test(self, node: ast.expr) -> Any:
        """An expression's truth, which can be joined where its value could not."""
        if isinstance(node, ast.Name) and (truth := scopes.truth_of(self.scope, node.id)):
            return truth
        if not isinstance(node, ast.BoolOp):
            return operators.truth(self.m, self.value(node))
        return self._short_circuit(node, 0, self.test)

    def _short_circuit(
        self, node: ast.BoolOp, position: int, evaluate: Callable[[Any], Any]
    ) -> Any:
        left = evaluate(node.values[position])
        if position + 1 == len(node.values):
            return left
        choices = [lambda: self._short_circuit(node, position + 1, evaluate), lambda: left]
        then, otherwise = choices if isinstance(node.op, ast.And) else choices[::-1]
        return self.choose((node, position), operators.truth(self.m, left), then, otherwise)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, 0, self.value)

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(
            node,
            self.test(node.test),
            lambda: self.value(node.body),
            lambda: self.value(node.orelse),
        )

    def _Compare(self, node: ast.Compare) -> Any:
        def compare(left: Any, position: int) -> Any:
            right = self.value(node.comparators[position])
            result = operators.compare(self.m, type(node.ops[position]), left, right)
            if position + 1 == len(node.ops):
                return result
            truth = operators.truth(self.m, result)
            return self.choose(
                (node, position), truth, lambda: compare(right, position + 1), lambda: result
            )

        return compare(self.value(node.left), 0)

    # Operators

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return numbers.apply(self.m, operator.not_, self.test(node.operand))
        return operators.unary(self.m, type(node.op), self.value(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.value(node.left), self.value(node.right)
        self.locate(node)
        return operators.binary(self.m, type(node.op), left, right)

    def _Attribute(self, node: ast.Attribute) -> Any:
        return objects.attribute(self.m, self.value(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        if not isinstance(node.value, ast.Attribute):
            return operators.item(self.m, self.value(node.value), self.value(node.slice))
        owner = self.value(node.value.value)
        if node.value.attr == "shape" and self.m.outside.input_for(owner):
            return tensors.size(self.m, owner, self.value(node.slice))  # One size, not all of them.
        return operators.item(
            self.m, self.m.attribute(owner, node.value.attr), self.value(node.slice)
        )

    # Names and displays

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return scopes.load(self.m, self.scope, node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        scopes.store(self.m, self.scope, node.target.id, value := self.value(node.value))
        return value

    def _spread(self, nodes: Iterable[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += (
                self.m.iterate(self.value(node.value))
                if isinstance(node, ast.Starred)
                else [self.value(node)]
            )
        return items

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._spread(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.m.heap.born(self._spread(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return self.m.run_python(set, map(self.m.key, self._spread(node.elts)))

    def _Dict(self, node: ast.Dict) -> Any:
        pairs: list[Any] = []
        for key, value in zip(node.keys, node.values):
            if key is None:
                pairs += objects.pairs(self.m, self.value(value))
            else:
                pairs.append((self.m.key(self.value(key)), self.value(value)))
        return self.m.run_python(dict, pairs)

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return text.joined([self.value(part) for part in node.values])

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.value(node.value)
        spec = self.m.fixed(self.value(node.format_spec)) if node.format_spec else ""
        return text.field(self.m, value, node.conversion, spec)

    def _comprehension(self, node: Comprehension) -> Any:
        scope = scopes.new_scope(self.m, as_loops(node), self.scope, self.scope.function)
        items = scope.variables["$items"] = self.value(node.generators[0].iter)
        if isinstance(node, ast.GeneratorExp):
            if not isinstance(items, Iterator):  # Python takes the iterator at once.
                scope.variables["$items"] = objects.iterator_of(self.m, items)
            return self.m.iterators.generator(scope.variables, self.inner(scope))
        kind = {ast.ListComp: list, ast.SetComp: set, ast.DictComp: dict}[type(node)]
        made = scope.variables["$made"] = self.m.heap.born(kind())
        for _ in self.inner(scope):
            raise Unsupported("a yield in a comprehension")
        return made

    _ListComp = _SetComp = _DictComp = _GeneratorExp = _comprehension

    # Functions

    def closure(self, node: FunctionNode) -> Closure:
        if reads_type_parameter(node):
            raise Unsupported("an inner function that reads its own type parameter")
        given, born = node.args, self.m.heap.born
        defaults = tuple(map(self.value, given.defaults))
        named = {a.arg: self.value(x) for a, x in zip(given.kwonlyargs, given.kw_defaults) if x}
        made: Closure = born(Closure(define(node), self.scope, defaults, born(named), born({})))
        return made

    _Lambda = closure

    def keywords(self, node: ast.Call) -> dict[str, Any]:
        pairs: list[Any] = []
        for keyword in node.keywords:
            value = self.value(keyword.value)
            pairs += [(keyword.arg, value)] if keyword.arg else objects.pairs(self.m, value)
        if len(named := dict(pairs)) < len(pairs):
            raise Raised(TypeError("got multiple values for a keyword argument"))
        return named

    def call(self, node: ast.Call, function: Any) -> Any:
        args, kwargs = self._spread(node.args), self.keywords(node)
        if function is super and not args:
            scope = self.scope
            while not (
                names := scope.definition.arguments.posonlyargs + scope.definition.arguments.args
            ):
                scope = scope.parent  # type: ignore[assignment]
            args = [scopes.load(self.m, scope, name) for name in ("__class__", names[0].arg)]
        self.locate(node)
        try:
            result = self.m.call(function, *args, **kwargs)
        except Exception as error:
            blame.note(error, self.scope.function, node)
            raise
        self.locate(node)
        return result

    def _Call(self, node: ast.Call) -> Any:
        return self.call(node, self.value(node.func))
