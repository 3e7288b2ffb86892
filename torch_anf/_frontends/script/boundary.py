"""Values that pass between Python and TorchScript.

They are converted to the type that is declared, and lists and dicts are copied. So a scripted
function cannot change its caller's list, and an int that is given for a float becomes one.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import numbers
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import Raised, Run, has_run

_NUMBERS = {"IntType": int, "FloatType": float, "BoolType": bool}
# The class that stands for each kind of type, inside a graph.
_CLASSES: dict[str, Any] = {
    **_NUMBERS,
    **{"TensorType": Tensor, "StringType": str, "NoneType": type(None), "ComplexType": complex},
    **{"ListType": list, "TupleType": tuple, "DictType": dict},
    **{"DeviceObjType": torch.device, "EnumType": enum.Enum},
}
_AS_THEY_ARE = {
    **{k: x for k, x in _CLASSES.items() if x not in (list, tuple, dict)},
    **{"ClassType": _compat.ScriptObject, "AnyType": Tensor | str | None},
}


def arguments(m: Machine, schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """One for each parameter."""
    parameters, unused = schema.arguments, dict(kwargs)
    given = list(args)
    for parameter in parameters[len(args) :]:
        if parameter.name in unused:
            given.append(unused.pop(parameter.name))
        elif parameter.has_default_value():
            given.append(m.outside.adopt(parameter.default_value))
    if unused or len(given) != len(parameters) or len(args) > _positional(parameters):
        raise Raised(RuntimeError(f"these arguments do not fit {schema}"))
    return [to_script(m, x, parameter.type) for x, parameter in zip(given, parameters)]


def _positional(parameters: Sequence[Any]) -> int:
    return sum(not parameter.kwarg_only for parameter in parameters)


def member_for(m: Machine, value: Any, choices: Sequence[Any]) -> Any:
    """The one of these types that a value has, or None."""
    kind = m.call(type, value)
    if unknown := [x for x in choices if x.kind() not in _CLASSES]:
        raise Unsupported(f"a test for TorchScript's type {unknown[0]}")
    found = [x for x in choices if issubclass(kind, _CLASSES[x.kind()])]
    found = [x for x in found if kind is not bool or x.kind() == "BoolType"]
    if len(found) > 1:
        raise Unsupported(f"a choice between TorchScript's types {found[0]} and {found[1]}")
    return found[0] if found else None


def to_script(m: Machine, value: Any, declared: Any) -> Any:
    kind, is_number = declared.kind(), bool(numbers.kind_of(value))
    if kind == "OptionalType":
        return None if value is None else to_script(m, value, declared.getElementType())
    if kind == "UnionType" and (member := member_for(m, value, declared.containedTypes())):
        return to_script(m, value, member)
    if kind == "IntType" and isinstance(value, torch.dtype):
        return _compat.dtype_code(value)
    if kind in _NUMBERS and (is_number or isinstance(value, Tensor)):
        if kind != "IntType" or numbers.kind_of(value) is not float:
            return m.call(_NUMBERS[kind], value)
    elif kind == "NumberType" and is_number:
        return value
    elif kind == "ListType" and type(value) in (list, tuple, range, torch.Size):
        inner = declared.getElementType()
        return m.heap.born([_item_to_script(m, x, inner) for x in _items(m, value)])
    elif kind == "TupleType" and isinstance(value, tuple | list):
        if len(items := list(m.iterate(value))) == len(declared.elements()):
            return tuple(map(functools.partial(to_script, m), items, declared.elements()))
    elif kind == "DictType" and isinstance(value, dict):
        key_type, value_type = declared.containedTypes()
        pairs = m.outside.contents(value).items()
        return m.heap.born(
            {m.key(to_script(m, k, key_type)): to_script(m, x, value_type) for k, x in pairs}
        )
    elif kind == "DeviceObjType" and isinstance(value, str):
        return m.call(torch.device, value)
    elif kind == "ClassType" and isinstance(value, torch.jit.ScriptModule):
        return m.attribute(value, _compat.SCRIPTED_STATE)
    elif isinstance(value, _AS_THEY_ARE.get(kind, ())) or (kind == "AnyType" and is_number):
        return value
    raise Unsupported(f"passing a {m.call(type, value).__name__} to TorchScript as {declared}")


def _items(m: Machine, sequence: Any) -> list[Any]:
    """Those that a staged loop has made stay together."""
    return list(sequence if has_run(sequence) else m.iterate(sequence))


def _item_to_script(m: Machine, item: Any, declared: Any) -> Any:
    if not isinstance(item, Run):
        return to_script(m, item, declared)
    kind = Tensor if isinstance(item.sample, Tensor) else item.sample
    if kind is not _CLASSES.get(declared.kind()):
        raise m.hints.unstage(item.site)
    return item


def to_python(m: Machine, value: Any, declared: Any) -> Any:
    kind = declared.kind()
    if value is None or isinstance(value, Run):
        return value
    if kind == "OptionalType":
        return to_python(m, value, declared.getElementType())
    if kind == "UnionType":
        return to_python(m, value, member_for(m, value, declared.containedTypes()))
    if kind == "ListType":
        return m.heap.born([to_python(m, x, declared.getElementType()) for x in _items(m, value)])
    if kind == "DictType":
        pairs, inner = m.outside.contents(value).items(), declared.containedTypes()[1]
        return m.heap.born({key: to_python(m, x, inner) for key, x in pairs})
    if kind == "TupleType":
        items = list(map(functools.partial(to_python, m), value, declared.elements()))
        named = _compat.named_tuple_class(declared)
        return m.new_instance(named, items) if named else tuple(items)
    if kind in _CLASSES or numbers.kind_of(value) or isinstance(value, Tensor | str):
        return value
    raise Unsupported(f"passing TorchScript's {declared} to Python")
