"""Python's protocols for attributes, iteration and formatting, with every outside read guarded."""

import enum
import functools
import operator
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.script import members
from torch_anf._frontends.source import (
    closures,
    dispatch,
    exceptions,
    leaves,
    lists,
    numbers,
    switches,
    tensors,
)
from torch_anf._frontends.source.heap import CONTAINERS, snapshot
from torch_anf._frontends.source.lasting import is_library
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.values import (
    MISSING,
    Address,
    Indexed,
    Intrinsic,
    Number,
    Raised,
    StagedFunction,
    Text,
    has_run,
)

_GRAD_MODES = torch.no_grad, torch.enable_grad, torch.set_grad_enabled
_REQUIRED: Any = object()
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, Closure)
_NATIVE = (types.MethodDescriptorType, types.WrapperDescriptorType, types.NoneType, type(MISSING))
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


@dataclass(eq=False)
class Super:
    after: type
    instance: Any


@dataclass(eq=False)
class Range(Indexed):
    bounds: tuple[Any, ...] = ()


def class_of(m: Machine, thing: Any) -> Any:
    """What `type` would say in eager."""
    if isinstance(thing, StagedFunction):
        return dispatch.apply(m, thing, functools.partial(class_of, m))
    if isinstance(thing, Tensor):
        if given := m.outside.input_for(thing):
            return m.outside.result_of_slot(type, given.slot)
        if (join := m.recorder.memory(thing).join) and any(
            _compat.is_new_parameter(x) or isinstance(m.outside.real_of(x), torch.nn.Parameter)
            for x in m.recorder.objects_behind(thing)[1:]
        ):
            raise m.hints.peel_first(join[0].site)
        return torch.nn.Parameter if _compat.is_new_parameter(thing) else Tensor
    stand_ins = {
        Closure: types.FunctionType,
        Intrinsic: types.FunctionType,
        Text: str,
        Range: range,
        Address: int,
    }
    return (
        numbers.class_of(m, thing)
        if numbers.is_dynamic(thing)
        else stand_ins.get(type(thing), type(thing))
    )


def _find(classes: tuple[type, ...], name: str) -> tuple[type, Any]:
    return next(((c, vars(c)[name]) for c in classes if name in vars(c)), (object, MISSING))


def inherited(m: Machine, kind: type, name: str) -> Any:
    """What a class or its bases define, before any binding."""
    read = m.outside.library_member if is_library(kind.__module__ or "") else m.outside.inherited
    return read(kind, name, _find(kind.__mro__, name)[1])


def special(m: Machine, thing: Any, name: str) -> Any:
    """A special method that is not written in C, bound, or None."""
    if isinstance(thing, StagedFunction):
        raise m.hints.unstage(thing.site)
    if isinstance(thing, _compat.Symbolic | Address | Number):  # A plain number has none.
        return None
    if isinstance(_find(type(thing).__mro__, name)[1], _NATIVE):
        if not is_library(type(thing).__module__):
            inherited(m, type(thing), name)  # The class may gain one later.
        return None
    return bound(m, inherited(m, type(thing), name), thing, type(thing))


def of_class(m: Machine, thing: Any, name: str) -> Any:
    """A special method that must be there. Python never looks for one in the instance."""
    if (found := inherited(m, type(thing), name)) is MISSING:
        raise Raised(TypeError(f"{class_of(m, thing).__name__!r} object has no {name}"))
    return bound(m, found, thing, type(thing))


def as_index(m: Machine, thing: Any) -> Any:
    """operator.index."""
    if isinstance(thing, Tensor) and not thing.is_floating_point():
        thing = numbers.item(m, thing)
    if numbers.kind_of(thing) in (int, bool):
        return numbers.converted(m, thing, int)
    method = None if isinstance(thing, Tensor) else special(m, thing, "__index__")
    return m.call(method) if method else m.attempt(operator.index, m.fixed(thing))


def bound(m: Machine, found: Any, thing: Any, kind: type) -> Any:
    """Applies the descriptor protocol. `thing` is MISSING for an attribute of the class itself."""
    if isinstance(found, staticmethod | classmethod):
        function = m.outside.attribute(found, "__func__")
        return function if isinstance(found, staticmethod) else types.MethodType(function, kind)
    if isinstance(found, types.ClassMethodDescriptorType):
        return found.__get__(None, kind)
    if isinstance(found, _METHODS) or hasattr(type(found), "cache_info"):
        return found if thing is MISSING else types.MethodType(found, thing)
    if not hasattr(type(found), "__get__") or isinstance(found, types.MethodType):
        return found
    if getter := special(m, found, "__get__"):
        return m.call(getter, None if thing is MISSING else thing, kind)
    if thing is MISSING:
        return found
    if isinstance(found, property):
        return m.call(m.outside.attribute(found, "fget"), thing)
    if isinstance(found, _FIELDS) and m.outside.owns(thing):
        return m.outside.attribute(thing, found.__name__)
    return m.run_python(found.__get__, thing, kind)


def fields(m: Machine, thing: Any) -> Any:
    if type(thing).__dictoffset__ == 0:
        return {}
    if isinstance(thing, types.FunctionType) and not m.outside.owns(thing):
        return m.outside.adopt(vars(thing))  # A library's, which a recording must not change.
    if isinstance(thing, enum.Enum | int | float | str) and not m.heap.birth(thing):
        return m.outside.adopt(vars(thing))
    if isinstance(thing, Tensor) or m.is_stand_in(thing):
        raise Unsupported(f"the __dict__ of a {class_of(m, thing).__name__}")
    return m.outside.attribute(thing, "__dict__") if m.outside.owns(thing) else vars(thing)


def entry(m: Machine, table: Any, key: Any) -> Any:
    if m.outside.owns(table):
        return m.outside.entry(table, key)
    return m.run_python(dict.get, table, key, MISSING)


def set_entry(m: Machine, table: Any, key: Any, value: Any) -> None:
    if m.outside.owns(table):
        m.outside.write("item", table, key, value)
    else:
        m.heap.touch(table)[key] = value


def plain_attribute(m: Machine, thing: Any, name: str) -> Any:
    """object.__getattribute__, with MISSING for no such attribute."""
    if name == "__class__":
        return class_of(m, thing)
    found = inherited(m, type(thing), name)
    is_data = hasattr(type(found), "__set__")
    if not is_data and (own := entry(m, fields(m, thing), name)) is not MISSING:
        return own
    return bound(m, found, thing, type(thing))


@functools.cache
def _getter(name: str) -> Any:
    return lambda thing: getattr(thing, name, MISSING)


def _module_attribute(m: Machine, module: Any, name: str) -> Any:
    names = vars(module)
    if is_library(module.__name__) and name in names:
        return m.outside.library_global(names, name)
    if name in names:
        return m.outside.entry(m.outside.adopt(names), name)
    # Its class or its __getattr__ may give another value each time, as torch.backends.cudnn does.
    with _compat.without_modes():
        slot = m.attempt(m.outside.slot_for_result, _getter(name), m.outside.slot_of(module))
    return m.outside.read(slot)


def _class_attribute(m: Machine, kind: type, name: str) -> Any:
    meta = type(kind)
    of_meta = _find(meta.__mro__, name)[1]
    if not hasattr(type(of_meta), "__set__") and (found := inherited(m, kind, name)) is not MISSING:
        return bound(m, found, MISSING, kind)
    if isinstance(of_meta, _FIELDS):
        return m.outside.adopt(getattr(kind, name, MISSING))
    if of_meta is not MISSING:
        return bound(m, inherited(m, meta, name), kind, meta)
    last_resort = special(m, kind, "__getattr__")
    return m.call(last_resort, name) if last_resort else MISSING


def _look_up(m: Machine, thing: Any, name: str) -> Any:
    if isinstance(thing, StagedFunction):
        return dispatch.apply(m, thing, lambda real: _look_up(m, real, name))
    if isinstance(thing, Tensor):
        found = leaves.attribute(m, thing, name)
        return tensors.attribute(m, thing, name) if found is MISSING else found
    if isinstance(thing, types.ModuleType):
        return _module_attribute(m, thing, name)
    if isinstance(thing, torch.jit.ScriptModule):
        return members.of_wrapper(m, thing, name)
    if isinstance(thing, type):
        return _class_attribute(m, thing, name)
    if isinstance(thing, Super):
        is_class = isinstance(thing.instance, type) and thing.after in thing.instance.__mro__
        kind = thing.instance if is_class else type(thing.instance)
        owner = _find(kind.__mro__[kind.__mro__.index(thing.after) + 1 :], name)[0]
        instance = MISSING if thing.instance is kind else thing.instance
        return bound(m, inherited(m, owner, name), instance, kind)
    if isinstance(thing, Closure):
        return closures.attribute(m, thing, name)
    if isinstance(thing, types.MethodType) and not hasattr(types.MethodType, name):
        return attribute(m, thing.__func__, name, MISSING)
    if isinstance(thing, _compat.OpOverloadPacket | _compat.OpOverload | types.MethodType):
        return getattr(thing, name, MISSING)
    if isinstance(thing, types.GeneratorType) and name.startswith("gi_"):
        raise Unsupported(f"a generator's {name}")
    is_array = m.arrays.is_from_outside(thing) and name not in ("shape", "ndim", "size", "dtype")
    if is_array or numbers.is_dynamic(thing) or isinstance(thing, Text | Range | Address):
        if not hasattr(class_of(m, thing), name):
            return MISSING
        thing = m.fixed(thing)
    try:
        custom = special(m, thing, "__getattribute__")
        found = m.call(custom, name) if custom else plain_attribute(m, thing, name)
    except Raised as raised:
        if not isinstance(raised.error, AttributeError):
            raise
        found = MISSING
    if found is MISSING and (last_resort := special(m, thing, "__getattr__")):
        return m.call(last_resort, name)
    return found


def attribute(m: Machine, thing: Any, name: str, default: Any = _REQUIRED) -> Any:
    if m.recorder.rule and isinstance(thing, _GRAD_MODES) and name == "prev":
        asker = getattr(m.activations[-1].function, "__module__", None)
        if asker != torch.no_grad.__module__:  # It would learn whether backward makes a graph.
            raise m.hints.unstage(m.recorder.rule[0])
    try:
        if default is _REQUIRED:
            found = _look_up(m, thing, name)
        else:
            with exceptions.trying(m, can_catch=not isinstance(thing, Tensor)):
                found = _look_up(m, thing, name)
    except Raised as raised:
        if default is _REQUIRED or not isinstance(raised.error, AttributeError):
            raise
        found = MISSING
    if found is not MISSING:
        return found
    if default is _REQUIRED:
        raise no_attribute(m, thing, name)
    if m.outside.owns(thing):
        m.outside.pin_absence(type(thing), name)
    return default


def no_attribute(m: Machine, thing: Any, name: str) -> Raised:
    return Raised(
        AttributeError(f"{class_of(m, thing).__name__!r} object has no attribute {name!r}")
    )


def set_plain_attribute(m: Machine, thing: Any, name: str, value: Any) -> None:
    found = inherited(m, type(thing), name)
    if setter := special(m, found, "__set__"):
        m.call(setter, thing, value)
    elif isinstance(found, property):
        if (setter := m.outside.attribute(found, "fset")) is None:
            raise Raised(AttributeError(f"the property {name!r} has no setter"))
        m.call(setter, thing, value)
    elif not hasattr(type(found), "__set__") and type(thing).__dictoffset__ != 0:
        set_entry(m, fields(m, thing), name, value)
    elif m.outside.owns(thing) and isinstance(found, types.MemberDescriptorType):
        m.outside.write("attribute", thing, name, value)
    elif m.outside.owns(thing) or (m.heap.is_from_outer_region(thing) and name != "__traceback__"):
        raise Unsupported(f"setting the attribute {name} of a {type(thing).__name__}")
    else:
        m.run_python(object.__setattr__, thing, name, value)


def set_attribute(m: Machine, thing: Any, name: str, value: Any) -> None:
    if isinstance(thing, Tensor) and name == "requires_grad":
        m.call(Tensor.requires_grad_, thing, value)
    elif isinstance(thing, Tensor) and name == "data":
        leaves.set_data(m, thing, value)
    elif isinstance(thing, Tensor) and name == "grad":
        m.grads.set(thing, value)
    elif isinstance(thing, Closure):
        closures.set_attribute(m, thing, name, value)
    elif isinstance(thing, Tensor | type | types.ModuleType | torch.jit.ScriptModule):
        raise Unsupported(f"setting the attribute {name} of a {class_of(m, thing).__name__}")
    elif custom := special(m, thing, "__setattr__"):
        m.call(custom, name, value)
    else:
        set_plain_attribute(m, thing, name, value)


def delete_plain_attribute(m: Machine, thing: Any, name: str) -> None:
    found = inherited(m, type(thing), name)
    if hasattr(type(found), "__delete__"):
        raise Unsupported(f"deleting the attribute {name} of a {type(thing).__name__}")
    if entry(m, table := fields(m, thing), name) is MISSING:
        raise no_attribute(m, thing, name)
    m.call(dict.__delitem__, table, name)


def delete_attribute(m: Machine, thing: Any, name: str) -> None:
    if isinstance(thing, Tensor | type | types.ModuleType | torch.jit.ScriptModule):
        raise Unsupported(f"deleting the attribute {name} of a {class_of(m, thing).__name__}")
    if custom := special(m, thing, "__delattr__"):
        m.call(custom, name)
    else:
        delete_plain_attribute(m, thing, name)


# Iteration


def make_range(m: Machine, *bounds: Any) -> Any:
    bounds = tuple(as_index(m, numbers.of_one_kind(m, x)) for x in bounds)
    if not any(map(numbers.is_dynamic, bounds)) or any(map(numbers.is_too_large, bounds)):
        return m.run_python(range, *m.fixed(bounds))
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return _counted(m, start, stop, m.run_python(range, 0, 0, m.static(step)).step)


def _counted(m: Machine, start: Any, stop: Any, step: int) -> Range:
    apply = functools.partial(numbers.apply, m)
    start, length = numbers.as_number(m, start), numbers.as_number(m, stop)
    is_plain = isinstance(start, int) and start == 0
    if not is_plain:
        length = apply(operator.sub, length, start)
    if step != 1:
        length = apply(operator.neg, apply(operator.floordiv, apply(operator.neg, length), step))
    for given, dim in (x for x in getattr(length, "sources", ()) if isinstance(x, tuple)):
        given.walked.add(dim)

    def item(index: Any) -> Any:
        offset = index if step == 1 else apply(operator.mul, index, step)
        return offset if is_plain else apply(operator.add, offset, start)

    return Range(length, item, (start, stop, step))


def fixed_range(m: Machine, items: Indexed) -> Any:
    return range(*m.fixed(items.bounds)) if isinstance(items, Range) else list(iterate(m, items))


def indexed(m: Machine, thing: Any) -> Any:
    """The thing in a form that a loop can count through, if it has one."""
    if isinstance(thing, range):
        return _counted(m, thing.start, thing.stop, thing.step)
    if isinstance(thing, Tensor) and thing.dim():
        if given := m.outside.input_for(thing):
            given.walked.add(0)
        return Indexed(tensors.size(m, thing, 0), lambda i: tensors.item(m, thing, i), tensor=thing)
    is_long = type(thing) is list and not switches.is_short(len(thing))
    if is_long and (run := m.outside.as_data(thing)):
        return _items_of_run(m, [run], thing, known=thing)
    if type(thing) is list and has_run(items := m.outside.contents(thing)):
        return _items_of_run(m, list(items), items)
    return thing


def _items_of_run(m: Machine, items: list[Any], source: list[Any], known: Any = None) -> Indexed:
    length = lists.length(m, items)
    return Indexed(length, lambda i: lists.item(m, items, i), known=known, lists=(source,))


def combined(m: Machine, function: Any, given: list[Any], rest: list[Any], named: Any) -> Any:
    """zip, enumerate or reversed."""
    if not given or not all(isinstance(x, Indexed) for x in given) or named.get("strict"):
        return m.call(function, *given, *rest, **named)
    apply, first = functools.partial(numbers.apply, m), given[0]
    read = tuple(items for x in given for items in x.lists)
    if function is zip:
        length = functools.reduce(functools.partial(apply, min), [x.length for x in given])
        return Indexed(length, lambda i: tuple(x.item(i) for x in given), lists=read)
    if function is reversed:
        if first.tensor is not None:  # Eager walks a flipped copy.
            since, walked = m.recorder.write_count, m.recorder.operand(first.tensor)
            m.recorder.freeze(walked, since, "a write to a tensor after reversed() of it")
        last = apply(operator.sub, first.length, 1)
        return Indexed(first.length, lambda i: first.item(apply(operator.sub, last, i)), lists=read)
    start = as_index(m, [*rest, *named.values(), 0][0])
    return Indexed(
        first.length, lambda i: (apply(operator.add, i, start), first.item(i)), lists=read
    )


def iterate(m: Machine, thing: Any) -> Iterator[Any]:
    if isinstance(thing, Indexed):
        if thing.known is not None:
            return iterate(m, thing.known)
        return map(thing.item, range(m.static(thing.length)))
    if isinstance(thing, Tensor):
        return iter(list(m.run_torch(Tensor.unbind, thing)))
    if method := special(m, thing, "__iter__"):
        made = m.call(method)
        step = special(m, made, "__next__")
        return each(m, step, StopIteration) if step else iterate(m, made)
    if not hasattr(type(thing), "__iter__") and (method := special(m, thing, "__getitem__")):
        counter = iter(range(2**62))
        return each(m, Intrinsic(lambda: m.call(method, next(counter))), IndexError)
    if isinstance(thing, list):
        if has_run(items := m.outside.contents(thing)):
            raise m.hints.unstage(items[0].site)
        return m.iterators.of_list(items)
    if isinstance(thing, CONTAINERS):
        thing = m.outside.contents(thing)
    elif m.arrays.is_array(thing) or isinstance(thing, Text | Number):
        thing = m.fixed(thing)
    elif m.outside.owns(thing):
        raise Unsupported(f"iterating over a {type(thing).__name__} from outside")
    elif isinstance(thing, Iterator):
        m.iterators.note_reader(thing)
    found: Iterator[Any] = m.run_python(iter, thing)
    return found


def iterator_of(m: Machine, thing: Any) -> Any:
    """iter(), which may give an object of the user's."""
    method = None if isinstance(thing, Tensor) else special(m, thing, "__iter__")
    return m.call(method) if method else m.heap.born(iterate(m, thing))


def each(m: Machine, fetch: Any, end: type[Exception]) -> Iterator[Any]:
    """What `fetch` gives, until it raises `end`."""
    while True:
        try:
            with exceptions.trying(m):
                item = m.call(fetch)
        except Raised as raised:
            if isinstance(raised.error, end):
                return
            raise
        yield item


def pairs(m: Machine, mapping: Any) -> list[tuple[Any, Any]]:
    if isinstance(mapping, dict):
        return list(snapshot(m.outside.contents(mapping)).items())
    keys = iterate(m, m.call(attribute(m, mapping, "keys")))
    return [(key, m.call(attribute(m, mapping, "__getitem__"), key)) for key in keys]
