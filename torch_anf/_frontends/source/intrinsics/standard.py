"""The intrinsics for Python's builtins and its standard library."""

import ast
import bisect
import collections
import contextvars
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import (
    closures,
    containers,
    numbers,
    objects,
    operators,
    purity,
    staging,
    text,
)
from torch_anf._frontends.source.heap import CONTAINERS
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import Implementation
from torch_anf._frontends.source.registry import intrinsic as intrinsic
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.values import MISSING, Address, Intrinsic, Raised, Text, inherits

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
intrinsic(types.MethodType)(lambda m, function, instance: types.MethodType(function, instance))
intrinsic(types.FunctionType.__get__)(
    lambda m, function, instance, kind=None: (
        function if instance is None else types.MethodType(function, instance)
    )
)
intrinsic(BaseException.with_traceback)(lambda m, error, traceback: error)
intrinsic("typing.cast")(lambda m, kind, value: value)


@intrinsic(object.__getattribute__)
def _getattribute(m: Machine, thing: Any, name: str) -> Any:
    if (found := objects.plain_attribute(m, thing, name)) is MISSING:
        raise objects.no_attribute(m, thing, name)
    return found


@intrinsic(dir)
def _dir(m: Machine, thing: Any) -> Any:
    if not inherits(type(thing), "__dir__") or m.is_stand_in(thing):
        return MISSING
    own = objects.pairs(m, objects.fields(m, thing))
    return m.run_python(sorted, {*dir(objects.class_of(m, thing)), *dict(own)})


@intrinsic(isinstance)
def _isinstance(m: Machine, thing: Any, classes: Any) -> Any:
    if isinstance(thing, Tensor) and classes is Tensor:
        return True
    if isinstance(thing, Tensor) and classes is nn.Buffer:  # Any tensor that carries this mark.
        return bool(objects.attribute(m, thing, "_is_buffer", False))
    if numbers.may_be_int(thing) and issubclass(int, classes) == issubclass(float, classes):
        thing = numbers.as_float(thing)
    if isinstance(classes, tuple | types.UnionType):
        choices = classes if isinstance(classes, tuple) else classes.__args__
        return any(m.static(_isinstance(m, thing, kind)) for kind in choices)
    is_protocol = getattr(classes, "_is_protocol", False) and classes.__annotations__
    if is_protocol and classes not in type(thing).__mro__:
        raise Unsupported("isinstance of a protocol that has attributes")
    check = getattr(type(classes), "__instancecheck__", None)
    if isinstance(check, types.FunctionType) and purity.is_users(check):
        is_exact = objects.class_of(m, thing) is classes
        return is_exact or operators.truth(m, m.call(m.outside.adopt(check), classes, thing))
    if isinstance(thing, Tensor | Address) or numbers.is_dynamic(thing) or m.is_stand_in(thing):
        return m.run_python(issubclass, objects.class_of(m, thing), m.fixed(classes))
    return m.run_python(isinstance, thing, m.fixed(classes))


intrinsic(inspect.isclass)(lambda m, thing: _isinstance(m, thing, type))


@intrinsic(inspect.isgeneratorfunction)
def _is_generator_function(m: Machine, thing: Any) -> Any:
    if isinstance(thing, Closure):
        return thing.definition.is_generator
    if isinstance(thing, types.FunctionType):
        m.outside.pin_attribute(thing, "__code__")
        return inspect.isgeneratorfunction(thing)
    if isinstance(thing, types.MethodType | functools.partial):
        name = "__func__" if isinstance(thing, types.MethodType) else "func"
        return _is_generator_function(m, m.attribute(thing, name))
    return MISSING


# Numbers


def _of_numbers(function: Any) -> Implementation:
    def implementation(m: Machine, *args: Any, **kwargs: Any) -> Any:
        method = args and objects.special(m, args[0], f"__{function.__name__}__")
        if method and not kwargs and (len(args) == 1 or function is round):
            return m.call(method, *args[1:])
        if function in (abs, round) and isinstance(args[0], Tensor):
            return m.run_torch(function, *args)
        args = tuple(numbers.item(m, x) if isinstance(x, Tensor) else x for x in args)
        if not kwargs and numbers.can_apply(function, args):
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
intrinsic(operator.is_not)(lambda m, a, b: operators.compare(m, ast.IsNot, a, b))
intrinsic(operator.contains)(operators.contains)
intrinsic(operator.index)(objects.as_index)
intrinsic(operator.getitem)(operators.item)
intrinsic(operator.setitem)(operators.set_item)
intrinsic(pow)(lambda m, a, b, *modulus: MISSING if modulus else operators.binary(m, ast.Pow, a, b))


@intrinsic(divmod)
def _divmod(m: Machine, *args: Any) -> Any:
    if not all(map(numbers.kind_of, args)):
        return MISSING
    return tuple(operators.binary(m, op, *args) for op in (ast.FloorDiv, ast.Mod))


def _on_numbers(formula: Callable[..., Any], is_numpy: bool = False) -> Implementation:
    """For a function that Python can run itself on numbers that are known."""

    def implementation(m: Machine, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(map(numbers.kind_of, args)) or not any(map(numbers.is_dynamic, args)):
            return MISSING
        result = formula(functools.partial(numbers.apply, m), *args)
        return numbers.with_numpy_flag(numbers.as_number(m, result), is_numpy)

    return implementation


def _math_pow(do: Any, base: Any, exponent: Any) -> Any:
    """Where `**` gives a complex number or divides by zero, math.pow raises ValueError."""
    try:
        result = do(operator.pow, do(float, base), do(float, exponent))
    except Raised:
        return MISSING
    return MISSING if isinstance(result, complex) else result


def _numpy_clip(do: Any, *args: Any) -> Any:
    """Unlike min and max, it gives a float if any of the three is one."""
    if float in map(numbers.kind_of, args):
        args = tuple(do(float, x) for x in args)
    return do(min, do(max, args[0], args[1]), args[2])


intrinsic(math.pow)(_on_numbers(_math_pow))
intrinsic(math.fabs)(_on_numbers(lambda do, x: do(abs, do(float, x))))

_TESTS: dict[str, Callable[..., Any]] = {
    "isnan": lambda do, x: do(operator.ne, x, x),
    "isinf": lambda do, x: do(operator.eq, do(abs, x), math.inf),
    "isfinite": lambda do, x: do(operator.lt, do(abs, x), math.inf),
}
for _name, _formula in _TESTS.items():
    intrinsic(getattr(math, _name))(_on_numbers(_formula))
for _name, _formula in {
    **_TESTS,
    "clip": _numpy_clip,
    "absolute": lambda do, x: do(abs, x),
}.items():
    intrinsic(f"numpy.{_name}")(_on_numbers(_formula, is_numpy=True))


def _extreme(function: Any, is_better: type) -> Implementation:
    def implementation(m: Machine, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
        items = m.iterate(args[0] if len(args) == 1 else args)
        # Each key is taken before the next item is.
        pairs = [(item, item if key is None else m.call(key, item)) for item in items]
        if not pairs:
            return m.run_python(function, ()) if default is MISSING else default
        if key is None and all(numbers.kind_of(item) for item, _ in pairs):
            return functools.reduce(
                functools.partial(numbers.apply, m, function), [x for x, _ in pairs]
            )
        compare = Intrinsic(lambda a, b: operators.binary(m, is_better, a, b))
        return m.call(polyfill_extreme, tuple(pairs), compare)

    return implementation


def polyfill_extreme(pairs: Any, is_better: Any) -> Any:
    best, score = pairs[0]
    for item, other in pairs[1:]:
        if is_better(other, score):
            best, score = item, other
    return best


def polyfill_sum(items: Any, start: Any = 0) -> Any:
    for item in items:
        start = start + item
    return start


def polyfill_compensated_sum(items: Any, start: Any = 0) -> Any:
    """From Python 3.12, `sum` keeps what rounding loses, for as long as it meets only numbers."""
    lost, is_plain = 0.0, type(start) in (int, float)
    for item in items:
        if is_plain and type(item) not in (bool, int, float):
            start, is_plain = _with_lost(start, lost), False
        total = start + item
        if is_plain and type(item) is float and type(start) is float:
            is_larger = abs(start) >= abs(item)
            lost += (start - total) + item if is_larger else (item - total) + start
        start = total
    return _with_lost(start, lost) if is_plain else start


def _with_lost(total: Any, lost: float) -> Any:
    return total + lost if lost and math.isfinite(lost) else total


def polyfill_any(items: Any, wanted: bool) -> bool:
    for item in items:  # noqa: SIM110
        if bool(item) == wanted:
            return True
    return False


intrinsic(min)(_extreme(min, ast.Lt))
intrinsic(max)(_extreme(max, ast.Gt))
_SUM = polyfill_compensated_sum if sys.version_info >= (3, 12) else polyfill_sum
intrinsic(sum)(lambda m, *args, **kwargs: m.call(_SUM, *args, **kwargs))
intrinsic(any)(lambda m, items: m.call(polyfill_any, items, True))
intrinsic(all)(lambda m, items: numbers.apply(m, operator.not_, m.call(polyfill_any, items, False)))
intrinsic(math.prod)(lambda m, items, start=1: m.call(functools.reduce, operator.mul, items, start))

# Containers and iterators

intrinsic(len)(operators.length)
intrinsic(range)(objects.make_range)
intrinsic(slice)(lambda m, *parts: slice(*parts))
intrinsic(iter)(objects.iterator_of)
intrinsic(set)(lambda m, items=(): m.run_python(set, map(m.key, m.iterate(items))))
intrinsic(frozenset)(lambda m, items=(): m.attempt(frozenset, map(m.key, m.iterate(items))))
intrinsic(sorted)(
    lambda m, items, **how: m.run_python(
        sorted, m.iterate(items), **containers.sort_options(m, **how)
    )
)
intrinsic(collections.defaultdict)(
    lambda m, make=None: m.run_python(collections.defaultdict, m.callable(make))
)


@intrinsic(functools.update_wrapper)
def _update_wrapper(m: Machine, wrapper: Any, wrapped: Any, *lists: Any, **named: Any) -> Any:
    """The wrapped function's names are read only if the program asks for them."""
    usual = functools.WRAPPER_ASSIGNMENTS, functools.WRAPPER_UPDATES
    if not isinstance(wrapper, Closure) or any(x not in usual for x in (*lists, *named.values())):
        return MISSING
    closures.wrap(m, wrapper, wrapped)
    return wrapper


@intrinsic(hash)
def _hash(m: Machine, thing: Any) -> Any:
    method = objects.special(m, thing, "__hash__")
    return m.call(method) if method and purity.is_users(method.__func__) else MISSING


def _of_iterables(
    function: Any, first: int, end: int | None, keeps: bool = False
) -> Implementation:
    """Its arguments from `first` to `end` are iterables. Those before are functions."""

    def implementation(m: Machine, *args: Any, **kwargs: Any) -> Any:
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
def _list(m: Machine, items: Any = ()) -> Any:
    return m.run_python(
        list, m.outside.contents(items) if type(items) is list else m.iterate(items)
    )


@intrinsic(dict)
def _dict(m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    m.call(dict.update, made := m.heap.born({}), *args, **kwargs)
    return made


@intrinsic(filter)
def _filter(m: Machine, keep: Any, items: Any) -> Any:
    def is_kept(item: Any) -> Any:
        return m.static(operators.truth(m, item if keep is None else m.call(keep, item)))

    return m.run_python(filter, is_kept, m.iterate(items))


@intrinsic(reversed)
def _reversed(m: Machine, items: Any) -> Any:
    if method := objects.special(m, items, "__reversed__"):
        return m.call(method)
    if isinstance(items, CONTAINERS):
        m.iterate(items)  # Refuses a list of unknown length.
        return m.run_python(reversed, m.outside.contents(items))
    if isinstance(items, Iterator):
        raise Raised(TypeError("an iterator is not reversible"))
    return m.run_python(reversed, list(m.iterate(items)))


@intrinsic(next)
def _next(m: Machine, iterator: Any, *default: Any) -> Any:
    if method := objects.special(m, iterator, "__next__"):
        if not default:
            return m.call(method)
        return next(objects.each(m, method, StopIteration), *default)
    if not isinstance(iterator, Iterator):
        raise Raised(TypeError(f"{objects.class_of(m, iterator).__name__!r} is not an iterator"))
    return m.attempt(next, m.iterate(iterator), *default)


def _bisection(goes_right_of_equals: bool) -> Implementation:
    def implementation(
        m: Machine, a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None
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
    def implementation(m: Machine, a: Any, x: Any, *args: Any, **kwargs: Any) -> None:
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
def _replace(m: Machine, record: Any, /, **changes: Any) -> Any:
    fields = [x.name for x in type(record).__dataclass_fields__.values() if x.init]
    return m.call(type(record), **{name: m.attribute(record, name) for name in fields} | changes)


# Text


def _as_text(conversion: int) -> Implementation:
    def implementation(m: Machine, *args: Any, **kwargs: Any) -> Any:
        return text.field(m, args[0], conversion) if len(args) == 1 and not kwargs else MISSING

    return implementation


intrinsic(str.format)(text.from_template)
intrinsic(str)(_as_text(text.STR))
intrinsic(repr)(_as_text(text.REPR))
intrinsic(format)(lambda m, value, spec="": text.field(m, value, text.PLAIN, m.fixed(spec)))


@intrinsic(str.join)
def _join(m: Machine, separator: Any, items: Any) -> Any:
    items = list(m.iterate(items))
    if not all(isinstance(item, str | Text) for item in items):
        return m.attempt(str.join, m.fixed(separator), m.fixed(items))
    return text.joined([piece for item in items for piece in (separator, item)][1:])


# Effects


def _later(m: Machine, function: Any, *args: Any, **kwargs: Any) -> None:
    """Runs after the compiled code."""
    if m.regions:
        raise m.hints.unstage(m.regions[-1])
    m.effects.append((_apply_later, function, args, kwargs))


def _apply_later(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)


@intrinsic(print)
def _print(m: Machine, *args: Any, **options: Any) -> None:
    if options.get("file") is not None and not m.outside.owns(options["file"]):
        raise Unsupported("printing to a file that the program has made")
    _later(m, print, *[text.field(m, x, text.STR) for x in args], **options)


@intrinsic(warnings.warn)
def _warn(m: Machine, *args: Any, **options: Any) -> None:
    if m.open_handlers:  # A filter may make an exception of it.
        raise Unsupported("warnings.warn inside `try`")
    _later(m, warnings.warn, *args, **options)


@intrinsic(contextvars.ContextVar.get)
def _get_variable(m: Machine, variable: Any, *default: Any) -> Any:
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
def _set_variable(m: Machine, variable: Any, value: Any) -> Any:
    m.outside.pin(variable)
    token = (m.context.get(variable, MISSING),)
    m.heap.touch(m.context)[variable] = value
    return token


@intrinsic(contextvars.ContextVar.reset)
def _reset_variable(m: Machine, variable: Any, token: Any) -> None:
    m.heap.touch(m.context)[variable] = token[0]
    if token[0] is MISSING:
        del m.context[variable]
