"""Python's operators, on tensors, run-time numbers, containers and the user's classes."""

import ast
import operator
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import (
    constants,
    dispatch,
    lists,
    numbers,
    objects,
    purity,
    tensors,
)
from torch_anf._frontends.source.heap import CONTAINERS
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.objects import special
from torch_anf._frontends.source.values import (
    MISSING,
    Address,
    Indexed,
    Number,
    Raised,
    StagedFunction,
    Text,
    builtin_base,
    has_run,
    inherits,
    items_of,
)

NAMES: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitXor: "xor"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
_MIRRORS = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def _function(name: str) -> Any:
    return getattr(operator, f"__{name}__")


def truth(m: Machine, value: Any) -> Any:
    """A bool, or a run-time one."""
    if value is None or type(value) is bool:
        return bool(value)
    if isinstance(value, Tensor):
        if (known := constants.truth(m, value)) is not None:
            return known
        value = numbers.item(m, value)
    if isinstance(value, _compat.Symbolic) and value.node.has_hint():
        return bool(value)
    if numbers.is_dynamic(value):
        is_bool = numbers.kind_of(value) is bool
        value = numbers.with_numpy_flag(value, False)
        return numbers.as_number(m, value if is_bool else numbers.apply(m, operator.ne, value, 0))
    if method := special(m, value, "__bool__"):
        return truth(m, m.call(method))
    if isinstance(value, (*CONTAINERS, Indexed)) or special(m, value, "__len__"):
        return truth(m, length(m, value))
    has_truth = hasattr(type(value), "__bool__") or hasattr(type(value), "__len__")
    return m.attempt(bool, _as_it_is(m, value) if has_truth or isinstance(value, Text) else True)


def _as_it_is(m: Machine, thing: Any) -> Any:
    """For Python to take the length or the truth of."""
    is_read = m.outside.owns(thing) or m.arrays.is_array(thing) or isinstance(thing, Text | Number)
    return m.fixed(thing) if is_read else thing


def length(m: Machine, thing: Any) -> Any:
    if isinstance(thing, Tensor):
        return tensors.size(m, thing, 0)
    if isinstance(thing, Indexed):
        return numbers.apply(m, max, thing.length, 0)
    if method := special(m, thing, "__len__"):
        return m.call(method)
    if m.outside.is_untouched(thing) or (m.arrays.is_from_outside(thing) and thing.ndim):
        return m.outside.result_of(len, thing)
    items = m.outside.contents(thing) if isinstance(thing, CONTAINERS) else _as_it_is(m, thing)
    return lists.length(m, items) if has_run(items) else m.run_python(len, items)


def unary(m: Machine, op: type, value: Any) -> Any:
    function = _function(NAMES[op])
    if isinstance(value, Tensor):
        return m.run_torch(function, value)
    if numbers.can_apply(function, (value,)):
        return numbers.apply(m, function, value)
    method = special(m, value, f"__{NAMES[op]}__")
    return m.call(method) if method else m.run_python(function, m.fixed(value))


def _is_users(value: Any) -> bool:
    return not isinstance(value, Tensor | Number | _compat.Symbolic)


def _reflected(name: str) -> str:
    return f"__{_MIRRORS.get(name, 'r' + name)}__"


def _order(name: str, left: Any, right: Any) -> list[tuple[Any, str, Any]]:
    """The methods that Python tries, each with its receiver and its argument."""
    tries = [(left, f"__{name}__", right), (right, reflected := _reflected(name), left)]
    if type(left) is type(right):
        return tries if name in _MIRRORS else tries[:1]
    is_overridden = getattr(type(right), reflected, None) is not getattr(
        type(left), reflected, None
    )
    goes_first = isinstance(right, type(left)) and (is_overridden or name in _MIRRORS)
    return tries[::-1] if goes_first else tries


def _takes(builtin: Any, name: str, other: Any) -> bool:
    """Whether a method that is written in C accepts an object of the user's."""
    if isinstance(builtin, Tensor) or numbers.kind_of(builtin):
        is_narrower = numbers.kind_of(builtin) in (int, bool) and not isinstance(other, int)
        return isinstance(other, int | float) and not is_narrower
    is_numpy = type(builtin).__module__ == "numpy" and not hasattr(other, "__array_ufunc__")
    return is_numpy or (name == "mod" and isinstance(builtin, str))


def _by_methods(m: Machine, name: str, left: Any, right: Any) -> Any:
    """What the special methods that are written in Python give, or NotImplemented."""
    has_declined = False
    for owner, method_name, other in _order(name, left, right):
        method = _is_users(owner) and special(m, owner, method_name)
        is_inverse = not method and name == "ne" and inherits(type(owner), "__ne__")
        method = special(m, owner, "__eq__") if is_inverse and _is_users(owner) else method
        if not method and _takes(owner, name, other):
            return NotImplemented
        if method and (result := m.call(method, other)) is not NotImplemented:
            return numbers.apply(m, operator.not_, truth(m, result)) if is_inverse else result
        has_declined |= bool(method)
    # A class with no builtin base has only the methods that have just been tried.
    is_bare = [purity.is_users(type(x)) and builtin_base(type(x)) is object for x in (left, right)]
    if all(is_bare) or (has_declined and any(is_bare)):
        if name not in ("eq", "ne"):
            kinds = " and ".join(repr(objects.class_of(m, x).__name__) for x in (left, right))
            raise Raised(TypeError(f"unsupported operand types for __{name}__: {kinds}"))
        return _identical(m, left, right) == (name == "eq")
    return NotImplemented


def binary(m: Machine, op: type, left: Any, right: Any) -> Any:
    name = NAMES[op]
    function = _function(name)
    if numbers.can_apply(function, (left, right)):
        return numbers.apply(m, function, left, right)
    if name in ("eq", "ne") and isinstance(left, Address) and isinstance(right, Address):
        return function(left, right)
    if (result := _by_methods(m, name, left, right)) is not NotImplemented:
        return result
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        if not isinstance(left, Tensor) and numbers.is_dynamic(left):
            return m.run_torch(getattr(Tensor, _reflected(name)), right, left)
        return m.run_torch(function, left, right)
    if name in ("eq", "ne") and (is_equal := _are_equal_ints(m, left, right)) is not None:
        return is_equal if name == "eq" else numbers.apply(m, operator.not_, is_equal)
    has_size = isinstance(left, torch.Size) or isinstance(right, torch.Size)
    if has_size and name == "add" and isinstance(left, tuple) and isinstance(right, tuple):
        items = [*items_of(left), *items_of(right)]
        if all(numbers.kind_of(x) is int for x in items):
            return torch.Size(m.sizes(items))
    if name in _MIRRORS or has_size:
        has_number = numbers.is_dynamic(left) or numbers.is_dynamic(right)
        if (
            has_number
            and name in ("eq", "ne")
            and any(isinstance(x, str | None) for x in (left, right))
        ):
            return name == "ne"
        return m.run_python(
            function, m.fixed(left, is_compared=True), m.fixed(right, is_compared=True)
        )
    if (
        name == "add"
        and Text in (type(left), type(right))
        and {type(left), type(right)} <= {Text, str}
    ):
        return Text([part for x in (left, right) for part in getattr(x, "parts", [x])])
    if name == "add" and type(left) is type(right) is list and has_run(m.outside.contents(left)):
        return m.heap.born([*m.outside.contents(left), *m.iterate(right)])
    return m.run_python(
        function, _shallow(m, left), _shallow(m, right) if name != "mod" else m.fixed(right)
    )


def _are_equal_ints(m: Machine, left: Any, right: Any) -> Any:
    """Compares two shapes item by item, so that none need be a constant. None for other values."""
    kinds = {type(left), type(right)}
    if not (kinds <= {tuple, torch.Size} or kinds == {list}):
        return None
    left, right = (x if isinstance(x, tuple) else m.outside.contents(x) for x in (left, right))
    if any(numbers.kind_of(x) is not int for x in (*left, *right)):
        return None
    result = len(left) == len(right)
    for pair in zip(left, right):
        if result is not False:
            is_equal = truth(m, numbers.apply(m, operator.eq, *pair))
            is_decided = result is True or is_equal is False
            result = is_equal if is_decided else numbers.apply(m, operator.and_, result, is_equal)
    return result


def _shallow(m: Machine, value: Any) -> Any:
    """A container keeps its stand-ins."""
    if isinstance(value, tuple):
        return value
    if not isinstance(value, CONTAINERS):
        return m.fixed(value)
    m.iterate(value)  # Refuses a list of unknown length.
    return m.outside.contents(value)


def in_place(m: Machine, op: type, left: Any, right: Any) -> Any:
    name = f"__i{NAMES[op]}__"
    if isinstance(left, Tensor):
        return m.run_torch(getattr(operator, name), left, right)
    if hasattr(type(left), name) and not numbers.is_dynamic(left):
        result = m.call(objects.of_class(m, left, name), right)
        if result is not NotImplemented:
            # A container's own method has been run on its mirror.
            return left if isinstance(left, CONTAINERS) and not special(m, left, name) else result
    return binary(m, op, left, right)


def compare(m: Machine, op: type, left: Any, right: Any) -> Any:
    if op in (ast.Is, ast.IsNot):
        return _identical(m, left, right) == (op is ast.Is)
    if op is ast.NotIn:
        return numbers.apply(m, operator.not_, contains(m, right, left))
    return contains(m, right, left) if op is ast.In else binary(m, op, left, right)


def _identical(m: Machine, left: Any, right: Any) -> bool:
    for one, other in ((left, right), (right, left)):
        if isinstance(one, StagedFunction) and callable(other):
            raise m.hints.unstage(one.site)
    if numbers.kind_of(left) is bool and numbers.kind_of(right) is bool:
        return bool(numbers.exact(m, left) is numbers.exact(m, right))
    if left is not right and isinstance(left, Tensor) and isinstance(right, Tensor):
        if site := m.recorder.join_between(left, right):
            raise m.hints.unstage(site)
        m.outside.keep_apart(left, right)
    elif left is not right and m.outside.owns(left) and m.outside.owns(right):
        m.outside.keep_apart(left, right)
    elif left is not right and _may_be_one(m, left, right):
        raise Unsupported("`is` between two numbers, strings or tuples")
    elif left is not right and type(left) is type(right):
        made = [x for x in (left, right) if m.heap.birth(x) and not m.is_stand_in(x)]
        for part in (part for x in made for part in m.parts_of(x)):
            if site := m.heap.copied_at(part):
                raise m.hints.unstage(site)
    return left is right


def _may_be_one(m: Machine, left: Any, right: Any) -> bool:
    """Whether these stand for values whose identity is not kept, and that may be equal."""
    if numbers.is_dynamic(left) or numbers.is_dynamic(right):
        kinds = {numbers.kind_of(left), numbers.kind_of(right)}
        return None not in kinds and bool not in kinds
    if isinstance(left, Text) or isinstance(right, Text):
        return isinstance(left, Text | str) and isinstance(right, Text | str)
    return isinstance(left, tuple) and type(left) is type(right) and len(left) == len(right)


def contains(m: Machine, container: Any, value: Any) -> Any:
    if method := special(m, container, "__contains__") if _is_users(container) else None:
        return truth(m, m.call(method, value))
    if isinstance(container, Tensor):
        return truth(m, m.run_torch(Tensor.any, binary(m, ast.Eq, container, value)))
    if isinstance(container, dict):
        return objects.entry(m, container, m.key(value)) is not MISSING
    if isinstance(container, set):
        return m.attempt(operator.contains, m.outside.contents(container), m.key(value))
    if isinstance(container, type({}.keys())) and not m.outside.owns(container):
        return m.attempt(operator.contains, container, m.key(value))
    if isinstance(container, str | Text | bytes | frozenset | range) or m.arrays.is_array(
        container
    ):
        return m.attempt(operator.contains, m.fixed(container), m.key(value))
    return any(
        x is value or m.static(truth(m, binary(m, ast.Eq, x, value))) for x in m.iterate(container)
    )


def dict_item(m: Machine, table: Any, key: Any) -> Any:
    if (found := objects.entry(m, table, key := m.key(key))) is not MISSING:
        return found
    if hasattr(type(table), "__missing__"):
        return m.call(m.attribute(table, "__missing__"), key)
    raise Raised(KeyError(key))


def item(m: Machine, owner: Any, index: Any) -> Any:
    if isinstance(owner, Tensor):
        return tensors.item(m, owner, index)
    if method := special(m, owner, "__getitem__"):
        return m.call(method, index)
    if isinstance(owner, dict):
        return dict_item(m, owner, index)
    if not isinstance(owner, list | tuple):
        index = numbers.item(m, index) if isinstance(index, Tensor) else index
        owner = m.outside.contents(owner) if isinstance(owner, CONTAINERS) else m.fixed(owner)
        return m.attempt(operator.getitem, owner, m.fixed(index))
    if not isinstance(index, slice):
        index = objects.as_index(m, numbers.of_one_kind(m, index))
    if numbers.is_dynamic(index) and (run := m.outside.as_data(owner)):
        return lists.run_item(m, run, index)
    items = m.outside.contents(owner)
    if has_run(items):
        if isinstance(index, slice):
            raise m.hints.unstage(items[0].site)
        return lists.item(m, items, m.static(index) if m.can_pin(index) else index)
    is_from_data = isinstance(index, Number) and index.hint is None and not index.loop
    if is_from_data and items and (site := (m.recorder.location, "index")) not in m.hints.unstaged:
        position = lists.wrapped(m, index, len(items), IndexError("list index out of range"))
        return dispatch.choose(m, site, position, list(items))
    take = m.run_python if isinstance(index, slice) else m.attempt  # A slice is a new list.
    return take(operator.getitem, items, m.fixed(index))


def set_item(m: Machine, owner: Any, index: Any, value: Any) -> None:
    if isinstance(owner, Tensor):
        tensors.set_item(m, owner, index, value)
    else:
        m.call(m.attribute(owner, "__setitem__"), index, value)
