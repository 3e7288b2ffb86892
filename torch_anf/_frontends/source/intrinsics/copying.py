"""copy.copy and copy.deepcopy, which follow the protocol of pickle."""

import copy
import copyreg
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source import numbers, objects
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import (
    MISSING,
    Intrinsic,
    Raised,
    builtin_base,
    items_of,
    with_items,
)

# A copy of one of these is the value itself, or cannot be told from it.
_IMMUTABLE = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, bool, int, float, complex),
    *(str, bytes, range, types.FunctionType, types.BuiltinFunctionType, property, frozenset),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_PROTOCOL = 4
_STORAGES = "storages"  # In the memo: those of the tensors that have been copied.


def _is_immutable(m: Machine, thing: Any) -> bool:
    kind = objects.class_of(m, thing)
    is_numpy_scalar = kind.__module__ == "numpy" and numbers.kind_of(thing) is float
    return kind in _IMMUTABLE or isinstance(thing, type) or is_numpy_scalar


@intrinsic(copy.copy)
def _copy(m: Machine, thing: Any) -> Any:
    if _is_immutable(m, thing) or type(thing) is tuple:
        return thing
    if type(thing) in (list, dict, set):
        return m.call(type(thing).copy, thing)
    if (custom := m.attribute(objects.class_of(m, thing), "__copy__", None)) is not None:
        return m.call(custom, thing)
    return _rebuild(m, thing, lambda part: part, lambda made: None)


@intrinsic(copy.deepcopy)
def _deepcopy(m: Machine, thing: Any, memo: Any = None) -> Any:
    if _is_immutable(m, thing):
        return thing
    memo = m.heap.born({}) if memo is None else memo

    def deep(part: Any) -> Any:
        return _deepcopy(m, part, memo)

    if type(thing) is tuple:
        return tuple(map(deep, thing))
    if isinstance(thing, types.MethodType):
        return types.MethodType(thing.__func__, deep(thing.__self__))
    # Tuples from outside are stand-ins, and have no identity to remember.
    address = MISSING if isinstance(thing, tuple) else m.call(id, thing)
    if address is not MISSING and (known := objects.entry(m, memo, address)) is not MISSING:
        return known

    def remember(made: Any) -> Any:
        if address is not MISSING:
            objects.set_entry(m, memo, address, made)
        return made

    if isinstance(thing, Tensor):
        return remember(_tensor_copy(m, thing, memo))
    if m.arrays.is_array(thing):
        return remember(m.fixed(thing).copy(order="K"))
    if (custom := m.attribute(thing, "__deepcopy__", None)) is not None:
        return remember(m.call(custom, memo))
    return remember(_rebuild(m, thing, deep, remember))


def _extras(tensor: Tensor) -> bool:
    """Whether a copy would get more than the values."""
    return bool(vars(tensor)) or (tensor.is_leaf and tensor.grad is not None)


def _tensor_copy(m: Machine, tensor: Tensor, memo: Any) -> Any:
    if not m.attribute(tensor, "is_leaf"):
        raise Raised(RuntimeError("only a tensor that is a leaf of the graph supports deepcopy"))
    values = m.run_torch(Tensor.clone, m.run_torch(Tensor.detach, tensor))
    if objects.class_of(m, tensor) is nn.Parameter:
        return m.call(nn.Parameter, values, tensor.requires_grad)
    # PyTorch copies the whole storage, once for all the tensors that share it.
    given = m.outside.input_for(tensor)
    storages = {_compat.storage_id(x) for x in (tensor, m.outside.real_of(tensor))}
    seen = m.call(dict.get, memo, _STORAGES, frozenset())
    objects.set_entry(m, memo, _STORAGES, seen | storages)
    has_extras = given and m.outside.result_of_slot(_extras, given.slot)
    if has_extras or seen & storages or values.stride() != tensor.stride():
        raise Unsupported("deepcopy of a tensor that shares memory, or has attributes or a grad")
    return m.run_torch(Tensor.requires_grad_, values, tensor.requires_grad)


def _rebuild(
    m: Machine, thing: Any, part: Callable[[Any], Any], remember: Callable[[Any], Any]
) -> Any:
    """A new object from the old one's recipe. `part` gives the new object's share of each piece."""
    if isinstance(thing, Tensor) or type(thing) in copyreg.dispatch_table:
        raise Unsupported(f"this copy of a {objects.class_of(m, thing).__name__}")
    recipe = m.call(m.attribute(thing, "__reduce_ex__"), _PROTOCOL)
    if isinstance(recipe, str):
        return thing
    make, args, state, items, pairs = [*recipe, None, None, None][:5]
    remember(made := m.call(make, *map(part, m.iterate(args))))
    if state is not None:
        state = part(state)
        if (restore := m.attribute(made, "__setstate__", None)) is not None:
            m.call(restore, state)
        elif isinstance(state, dict):
            m.call(dict.update, objects.fields(m, made), state)
        else:
            raise Unsupported(f"copying the slots of a {type(made).__name__}")
    for item in () if items is None else m.iterate(items):
        m.call(m.attribute(made, "append"), part(item))
    for pair in () if pairs is None else m.iterate(pairs):
        m.call(m.attribute(made, "__setitem__"), *map(part, m.iterate(pair)))
    return made


@intrinsic(object.__getstate__)
def _state(m: Machine, thing: Any) -> Any:
    if any(set(vars(c).get("__slots__", ())) - {"__weakref__"} for c in type(thing).__mro__):
        raise Unsupported(f"copying the slots of a {type(thing).__name__}")
    return m.heap.born(dict(objects.pairs(m, objects.fields(m, thing)))) or None


@intrinsic(object.__reduce_ex__)
def _recipe(m: Machine, thing: Any, protocol: Any) -> Any:
    """What to call, its arguments, the state, a list's items and a dict's."""
    if custom := objects.special(m, thing, "__reduce__"):
        return m.call(custom)
    kind, base = type(thing), builtin_base(type(thing))
    state = m.call(m.attribute(thing, "__getstate__"))
    items = list(m.iterate(thing)) if isinstance(thing, list | deque) else None
    pairs = objects.pairs(m, thing) if isinstance(thing, dict) else None
    if base is functools.partial:
        parts = [m.attribute(thing, name) for name in ("func", "args", "keywords")]
        remake = Intrinsic(lambda f, args, named: m.call(kind.__new__, kind, f, *args, **named))
        if state is None:
            return remake, (*parts[:2], m.heap.born(dict(objects.pairs(m, parts[2]))))
    if base is tuple and not objects.special(m, thing, "__getnewargs__"):
        return m.attribute(kind, "__new__"), (kind, tuple(items_of(thing))), state
    if base is tuple and hasattr(kind, "_fields") and state is None:
        return Intrinsic(lambda *parts: with_items(thing, list(parts))), tuple(items_of(thing))
    has_own_arguments = hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__")
    if base in (object, list, dict) and not has_own_arguments:
        return m.attribute(kind, "__new__"), (kind,), state, items, pairs
    if base in (OrderedDict, types.SimpleNamespace):
        return kind, (), state, items, pairs
    if base is set:
        return kind, (m.heap.born(list(m.iterate(thing))),), state
    if kind is defaultdict and m.outside.owns(thing):
        return kind, (m.attribute(thing, "default_factory"),), None, None, pairs
    if kind is deque:
        return kind, ((), m.attribute(thing, "maxlen")), None, items
    raise Unsupported(f"copying a {kind.__name__}")
