"""The intrinsics for Python's builtins and its standard library."""

import ast
import bisect
import builtins
import collections
import contextvars
import dataclasses
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from torch_anf._frontends.source import containers, numbers, objects, operators, staging, text
from torch_anf._frontends.source.registry import Implementation
from torch_anf._frontends.source.registry import intrinsic as intrinsic
from torch_anf._frontends.source.values import MISSING, Address, Intrinsic, Raised, Text

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine

# Attributes and classes

intrinsic(getattr)(
    lambda m, thing, name, *default: objects.attribute(m, thing, m.fixed(name), *default)
)
intrinsic(hasattr)(
    lambda m, thing, name: objects.attribute(m, thing, m.fixed(name), MISSING) is not MISSING
)
intrinsic(setattr)(
    lambda m, thing, name, value: objects.set_attribute(m, thing, m.fixed(name), value)
)
intrinsic(object.__setattr__)(objects.set_plain_attribute)
intrinsic(delattr)(lambda m, thing, name: objects.delete_attribute(m, thing, m.fixed(name)))
intrinsic(object.__delattr__)(objects.delete_plain_attribute)
intrinsic(id)(lambda m, thing: m.identities.address(thing))
intrinsic(vars)(objects.fields)
intrinsic(super)(lambda m, after, instance: objects.Super(after, instance))
intrinsic(type)(lambda m, thing, *rest: MISSING if rest else objects.class_of(m, thing))
intrinsic(callable)(lambda m, thing: callable(thing))
intrinsic("typing.cast")(lambda m, kind, value: value)


@intrinsic(object.__getattribute__)
def _getattribute(m: "Machine", thing: Any, name: str) -> Any:
    if (found := objects.plain_attribute(m, thing, name)) is MISSING:
        raise objects.no_attribute(m, thing, name)
    return found


@intrinsic(isinstance)
def _isinstance(m: "Machine", thing: Any, classes: Any) -> Any:
    if isinstance(thing, Tensor) and classes is Tensor:
        return True
    if isinstance(thing, Tensor) and classes is nn.Buffer:  # Any tensor that carries this mark.
        return bool(objects.attribute(m, thing, "_is_buffer", False))
    if isinstance(thing, Tensor | Address) or numbers.is_dynamic(thing) or m.is_stand_in(thing):
        return m.run_python(issubclass, objects.class_of(m, thing), m.fixed(classes))
    return m.run_python(isinstance, thing, m.fixed(classes))


# Numbers


def _of_numbers(function: Any) -> Implementation:
    def implementation(m: "Machine", *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and (method := objects.special(m, args[0], f"__{function.__name__}__")):
            return m.call(method)
        if function in (abs, round) and isinstance(args[0], Tensor):
            return m.run_torch(function, *args)
        args = tuple(numbers.item(m, x) if isinstance(x, Tensor) else x for x in args)
        if numbers.can_apply(function, args):
            return numbers.apply(m, function, *args)
        return m.run_python(function, *m.fixed(args), **m.fixed(kwargs))

    return implementation


_function: Any
for _function in (int, float, abs, round):
    intrinsic(_function)(_of_numbers(_function))
for _op, _name in operators.NAMES.items():
    _is_unary = issubclass(_op, ast.unaryop)
    _apply: Any = operators.unary if _is_unary else operators.binary
    intrinsic(getattr(operator, f"__{_name}__"))(
        lambda m, *x, op=_op, apply=_apply: apply(m, op, *x)
    )
    if issubclass(_op, ast.operator):
        intrinsic(getattr(operator, f"__i{_name}__"))(
            lambda m, a, b, op=_op: operators.in_place(m, op, a, b)
        )

intrinsic(bool, operator.truth)(lambda m, value=False: operators.truth(m, value))
intrinsic(operator.not_)(
    lambda m, value: numbers.apply(m, operator.not_, operators.truth(m, value))
)
intrinsic(operator.is_)(lambda m, a, b: operators.compare(m, ast.Is, a, b))
intrinsic(operator.index)(
    lambda m, x: m.call(int, x) if isinstance(x, Tensor) or numbers.kind_of(x) is int else MISSING
)
intrinsic(operator.getitem)(operators.item)
intrinsic(operator.setitem)(operators.set_item)
intrinsic(pow)(lambda m, a, b: operators.binary(m, ast.Pow, a, b))
intrinsic(math.pow)(
    lambda m, a, b: operators.binary(m, ast.Pow, m.call(float, a), m.call(float, b))
)
intrinsic(math.fabs)(lambda m, x: m.call(abs, m.call(float, x)))
intrinsic(divmod)(
    lambda m, *x: tuple(operators.binary(m, op, *x) for op in (ast.FloorDiv, ast.Mod))
)


def _on_numbers(formula: Callable[..., Any]) -> Implementation:
    """For a function that Python can run itself on numbers that are known."""

    def implementation(m: "Machine", *args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(map(numbers.kind_of, args)) or not any(map(numbers.is_dynamic, args)):
            return MISSING
        return formula(functools.partial(numbers.apply, m), *args)

    return implementation


intrinsic(math.isnan, "numpy.isnan")(_on_numbers(lambda do, x: do(operator.ne, x, x)))
intrinsic(math.isinf, "numpy.isinf")(
    _on_numbers(lambda do, x: do(operator.eq, do(abs, x), math.inf))
)
intrinsic(math.isfinite, "numpy.isfinite")(
    _on_numbers(lambda do, x: do(operator.lt, do(abs, x), math.inf))
)
intrinsic("numpy.clip")(_on_numbers(lambda do, x, low, high: do(min, do(max, x, low), high)))
intrinsic("numpy.absolute")(_on_numbers(lambda do, x: do(abs, x)))


def _extreme(function: Any, is_better: type) -> Implementation:
    def implementation(m: "Machine", *args: Any, key: Any = None, default: Any = MISSING) -> Any:
        items = list(m.iterate(args[0])) if len(args) == 1 else args
        if not items:
            return m.run_python(function, ()) if default is MISSING else default
        if key is None and all(map(numbers.kind_of, items)):
            return functools.reduce(functools.partial(numbers.apply, m, function), items)
        return m.call(
            polyfill_extreme,
            items,
            key,
            Intrinsic(lambda a, b: operators.binary(m, is_better, a, b)),
        )

    return implementation


def polyfill_extreme(items: Any, key: Any, is_better: Any) -> Any:
    best = items[0]
    score = key(best) if key else best
    for item in items[1:]:
        other = key(item) if key else item
        if is_better(other, score):
            best, score = item, other
    return best


def polyfill_sum(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def polyfill_any(items: Any, wanted: bool) -> bool:
    for item in items:  # noqa: SIM110
        if bool(item) == wanted:
            return True
    return False


intrinsic(min)(_extreme(min, ast.Lt))
intrinsic(max)(_extreme(max, ast.Gt))
intrinsic(sum)(lambda m, *args, **kwargs: m.call(polyfill_sum, *args, **kwargs))
intrinsic(any)(lambda m, items: m.call(polyfill_any, items, True))
intrinsic(all)(lambda m, items: numbers.apply(m, operator.not_, m.call(polyfill_any, items, False)))
intrinsic(math.prod)(lambda m, items, start=1: m.call(functools.reduce, operator.mul, items, start))

# Containers and iterators

intrinsic(len)(operators.length)
intrinsic(range)(objects.make_range)
intrinsic(slice)(lambda m, *parts: slice(*parts))
intrinsic(iter)(lambda m, thing: m.heap.born(m.iterate(thing)))
intrinsic("functools.wraps")(lambda m, *args, **kwargs: Intrinsic(lambda wrapper: wrapper))
intrinsic(set)(lambda m, items=(): m.run_python(set, map(m.key, m.iterate(items))))
intrinsic(sorted)(
    lambda m, items, **how: m.run_python(
        sorted, m.iterate(items), **containers.sort_options(m, **how)
    )
)
intrinsic(collections.defaultdict)(
    lambda m, make=None: m.run_python(collections.defaultdict, m.callable(make))
)


def _of_iterables(
    function: Any, first: int, end: int | None, keeps: bool = False
) -> Implementation:
    """Its arguments from `first` to `end` are iterables. Those before are functions."""

    def implementation(m: "Machine", *args: Any, **kwargs: Any) -> Any:
        rest = args[len(args) if end is None else end :]
        given = [*map(m.callable, args[:first]), *map(m.iterate, args[first:end])]
        return m.run_python(
            function, *given, *(rest if keeps else m.fixed(rest)), **m.fixed(kwargs)
        )

    return implementation


for _function in (zip, itertools.chain, itertools.product, itertools.zip_longest):
    intrinsic(_function)(_of_iterables(_function, 0, None))
for _function in (
    tuple,
    enumerate,
    collections.deque,
    itertools.islice,
    itertools.pairwise,
    itertools.count,
    itertools.combinations,
    itertools.permutations,
    itertools.cycle,
):
    intrinsic(_function)(_of_iterables(_function, 0, 0 if _function is itertools.count else 1))
intrinsic(map)(_of_iterables(map, 1, None))
intrinsic(functools.reduce)(_of_iterables(functools.reduce, 1, 2, keeps=True))
intrinsic(itertools.repeat)(
    lambda m, item, *times: m.run_python(itertools.repeat, item, *m.fixed(times))
)


@intrinsic(list)
def _list(m: "Machine", items: Any = ()) -> Any:
    return m.run_python(
        list, m.outside.contents(items) if type(items) is list else m.iterate(items)
    )


@intrinsic(dict)
def _dict(m: "Machine", /, *args: Any, **kwargs: Any) -> Any:
    m.call(dict.update, made := m.heap.born({}), *args, **kwargs)
    return made


@intrinsic(filter)
def _filter(m: "Machine", keep: Any, items: Any) -> Any:
    def is_kept(item: Any) -> Any:
        return m.static(operators.truth(m, m.call(keep, item) if keep else item))

    return m.run_python(filter, is_kept, m.iterate(items))


@intrinsic(reversed)
def _reversed(m: "Machine", items: Any) -> Any:
    if method := objects.special(m, items, "__reversed__"):
        return m.call(method)
    return m.run_python(reversed, list(m.iterate(items)))


@intrinsic(next)
def _next(m: "Machine", iterator: Any, *default: Any) -> Any:
    if method := objects.special(m, iterator, "__next__"):
        return m.call(method)
    return m.run_python(next, m.iterate(iterator), *default)


def _bisection(goes_right_of_equals: bool) -> Implementation:
    def implementation(
        m: "Machine", a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None
    ) -> Any:
        site = m.recorder.location, "bisect"

        def search(low: int, high: int) -> Any:
            if low >= high:
                return low
            item = operators.item(m, a, middle := (low + high) // 2)
            item = item if key is None else m.call(key, item)
            left, right = (lambda: search(low, middle)), (lambda: search(middle + 1, high))
            compared, sides = (x, item), (left, right)
            if not goes_right_of_equals:
                compared, sides = (item, x), (right, left)
            is_less = operators.truth(m, operators.binary(m, ast.Lt, *compared))
            return staging.choose(m, site, is_less, *sides)

        if m.fixed(lo) < 0:
            raise Raised(ValueError("lo must be non-negative"))
        return search(m.fixed(lo), m.fixed(operators.length(m, a) if hi is None else hi))

    return implementation


def _insertion(find: Any) -> Implementation:
    def implementation(m: "Machine", a: Any, x: Any, *args: Any, **kwargs: Any) -> None:
        key = kwargs.get("key")
        position = m.call(find, a, x if key is None else m.call(key, x), *args, **kwargs)
        m.call(m.attribute(a, "insert"), position, x)

    return implementation


intrinsic(bisect.bisect_left)(_bisection(goes_right_of_equals=False))
intrinsic(bisect.bisect_right)(_bisection(goes_right_of_equals=True))
intrinsic(bisect.insort_left)(_insertion(bisect.bisect_left))
intrinsic(bisect.insort_right)(_insertion(bisect.bisect_right))

intrinsic("collections.namedtuple.<locals>._replace")(
    lambda m, x, /, **k: m.run_python(x._replace, **k)
)
intrinsic("collections.namedtuple.<locals>._asdict")(lambda m, x: m.run_python(x._asdict))
intrinsic("dataclasses.fields")(
    lambda m, x: dataclasses.fields(x if isinstance(x, type) else type(x))
)


@intrinsic("dataclasses.replace")
def _replace(m: "Machine", record: Any, /, **changes: Any) -> Any:
    fields = [x.name for x in type(record).__dataclass_fields__.values() if x.init]
    return m.call(type(record), **{name: m.attribute(record, name) for name in fields} | changes)


# Text


def _as_text(conversion: str) -> Implementation:
    def implementation(m: "Machine", *args: Any, **kwargs: Any) -> Any:
        is_late = len(args) == 1 and not kwargs and text.is_late(m, args[0])
        return Text([(args[0], ord(conversion), "")]) if is_late else MISSING

    return implementation


intrinsic(str.format)(text.from_template)
intrinsic(str)(_as_text("s"))
intrinsic(repr)(_as_text("r"))

# Effects


def _later(m: "Machine", function: Any, *args: Any, **kwargs: Any) -> None:
    """Runs after the compiled code, on the values that its arguments had here."""
    if m.regions:
        raise m.lessons.unstage(m.regions[-1])
    given = m.convert(
        (args, kwargs),
        lambda x: m.run_torch(Tensor.clone, x) if isinstance(x, Tensor) else x,
        keeps_text=True,
    )
    m.effects.append((_apply_later, function, *given))


def _apply_later(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)


for _function in (builtins.print, warnings.warn):
    intrinsic(_function)(lambda m, *a, function=_function, **k: _later(m, function, *a, **k))


@intrinsic(contextvars.ContextVar.get)
def _get_variable(m: "Machine", variable: Any, *default: Any) -> Any:
    m.outside.pin(variable)
    found = m.context.get(variable, MISSING)
    if found is MISSING and (found := m.outside.result_of(_value_of, variable)) is MISSING:
        if not default:
            raise Raised(LookupError(variable))
        return default[0]
    return found


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


@intrinsic(contextvars.ContextVar.set)
def _set_variable(m: "Machine", variable: Any, value: Any) -> Any:
    m.outside.pin(variable)
    token = (m.context.get(variable, MISSING),)
    m.heap.touch(m.context)[variable] = value
    return token


@intrinsic(contextvars.ContextVar.reset)
def _reset_variable(m: "Machine", variable: Any, token: Any) -> None:
    m.heap.touch(m.context)[variable] = token[0]
    if token[0] is MISSING:
        del m.context[variable]
