"""The methods of lists, dicts, sets and tuples, and the generated methods of dataclasses."""

import ast
import dataclasses
import functools
import inspect
from collections import OrderedDict, deque
from typing import Any

from torch import Tensor

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import objects, operators
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING, Raised, has_run, items_of

_READS = {
    *("copy", "keys", "values", "items", "__iter__", "__reversed__", "__len__", "__getitem__"),
    *("union", "intersection", "difference", "symmetric_difference"),
    *("issubset", "issuperset", "isdisjoint"),
}
_ON_VALUES = {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "repr")}
_TAKE_ITEMS = {"extend", "extendleft", "__iadd__"}
_GIVE_ITEMS = {"pop", "popleft", "setdefault"}


def call_method(m: Machine, method: Any, receiver: Any, args: Any, kwargs: Any) -> Any:
    name = method.__name__
    if isinstance(receiver, dict):
        if name == "get":
            found = objects.entry(m, receiver, m.key(args[0]))
            return (*args, None)[1] if found is MISSING else found
        if name == "__getitem__":
            return operators.dict_item(m, receiver, *args)
        if name == "__contains__":
            return objects.entry(m, receiver, m.key(args[0])) is not MISSING
        if name == "__setitem__" and m.outside.owns(receiver):
            return m.outside.write("item", receiver, m.key(args[0]), args[1])
        if name in ("__init__", "update", "__ior__"):
            return _update(m, method.__objclass__, receiver, args, kwargs)
    if name in ("index", "count", "remove", "__contains__") and isinstance(
        receiver, list | tuple | deque
    ):
        items = items_of(receiver) if isinstance(receiver, tuple) else list(m.iterate(receiver))
        return _search(m, name, receiver, items, *args)
    if name in _ON_VALUES:
        return m.run_python(method, *m.fixed((receiver, *args), is_compared=name != "__repr__"))
    if name == "__add__" and isinstance(receiver, tuple):
        return m.run_python(method, receiver, *args)
    if name == "append" and m.outside.is_unread(receiver):
        return m.outside.append(receiver, *args)

    target = m.outside.contents(receiver)
    if has_run(target) and name not in ("append", "copy", *_TAKE_ITEMS):
        raise m.hints.unstage(target[0].site)
    if name in _TAKE_ITEMS or (name == "__init__" and args):
        args = [list(m.iterate(args[0])), *m.fixed(args[1:])]
    elif isinstance(target, set):
        takes_item = name in ("add", "remove", "discard", "__contains__")
        args = [m.key(x) if takes_item else set(map(m.key, m.iterate(x))) for x in args]
    elif name == "sort":
        args, kwargs = (), sort_options(m, **kwargs)
    elif name == "__setitem__" and isinstance(args[0], slice):
        args = m.fixed(args[0]), list(m.iterate(args[1]))
    elif args and name not in ("append", "appendleft"):
        is_position = isinstance(args[0], Tensor) and not isinstance(target, dict)
        args = m.key(objects.as_index(m, args[0]) if is_position else args[0]), *args[1:]
    if name not in _READS and not isinstance(target, tuple):
        m.heap.touch(target)
    if isinstance(target, dict) and not isinstance(target, method.__objclass__):
        method = getattr(dict, name)
    run = m.attempt if name in _GIVE_ITEMS else m.run_python
    return run(method, target, *args, **kwargs)


def _are_equal(m: Machine, first: Any, second: Any) -> Any:
    """As containers compare their items."""
    return first is second or m.static(
        operators.truth(m, operators.binary(m, ast.Eq, first, second))
    )


def _search(m: Machine, name: str, receiver: Any, items: list[Any], wanted: Any) -> Any:
    matches = functools.partial(_are_equal, m, second=wanted)
    if name in ("count", "__contains__"):
        return (sum if name == "count" else any)(map(matches, items))
    position = next((i for i, item in enumerate(items) if matches(item)), None)
    if position is None:
        raise Raised(ValueError(f"the item is not in the {type(receiver).__name__}"))
    if name == "index":
        return position
    del m.heap.touch(m.outside.contents(receiver))[position]
    return None


def sort_options(m: Machine, key: Any = None, reverse: Any = False) -> dict[str, Any]:
    return {
        "key": lambda x: m.fixed(x if key is None else m.call(key, x)),
        "reverse": m.fixed(reverse),
    }


def _update(m: Machine, base: type, table: Any, args: Any, kwargs: Any) -> None:
    found: list[Any] = []
    for source in args:
        is_mapping = hasattr(type(source), "keys")
        found += (
            objects.pairs(m, source)
            if is_mapping
            else [tuple(m.iterate(x)) for x in m.iterate(source)]
        )
    for key, value in [*found, *kwargs.items()]:
        # An OrderedDict goes through a subclass's own __setitem__, and a dict does not.
        setter = m.attribute(table, "__setitem__") if base is OrderedDict else None
        m.call(setter, key, value) if setter else m.call(dict.__setitem__, table, key, value)


def initialize_dataclass(m: Machine, function: Any, args: Any, kwargs: Any) -> None:
    """Its __init__ is generated, and has no source."""
    made = args[0]
    owners = (
        c for c in type(made).__mro__ if inspect.unwrap(vars(c).get("__init__", c)) is function
    )
    kind: Any = next(owners, type(made))
    given = m.run_python(inspect.signature(function).bind, *args, **kwargs).arguments
    fields = dataclasses.fields(kind)
    if len(fields) != sum(
        "ClassVar" not in str(x.type) for x in kind.__dataclass_fields__.values()
    ):
        raise Unsupported("a dataclass with an InitVar")
    is_frozen = kind.__dataclass_params__.frozen
    for field in fields:
        if field.name in given:
            value = given[field.name]
        elif field.default_factory is not dataclasses.MISSING:
            value = m.call(m.outside.adopt(field.default_factory))
        elif field.default is not dataclasses.MISSING:
            value = m.outside.adopt(field.default)
        else:
            continue
        (objects.set_plain_attribute if is_frozen else objects.set_attribute)(
            m, made, field.name, value
        )
    if hasattr(kind, "__post_init__"):
        m.call(m.attribute(made, "__post_init__"))


def compare_dataclasses(m: Machine, function: Any, first: Any, second: Any) -> Any:
    """Their generated __eq__."""
    if objects.class_of(m, second) is not type(first):
        return NotImplemented
    kind = next(c for c in type(first).__mro__ if vars(c).get("__eq__") is function)
    names = [field.name for field in dataclasses.fields(kind) if field.compare]
    pairs = [(m.attribute(first, name), m.attribute(second, name)) for name in names]
    return all(_are_equal(m, a, b) for a, b in pairs)
