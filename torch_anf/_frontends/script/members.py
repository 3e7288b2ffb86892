"""The attributes of scripted modules. They are held in C++, so each call asks for them again."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from torch_anf import _compat
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import MISSING


class _Place:
    """One attribute, in the form in which the front end defers a write to any other object."""

    def __init__(self, holder: Any, name: str) -> None:
        self._holder, self._name = holder, name

    @property
    def value(self) -> Any:
        return self._holder.getattr(self._name)

    @value.setter
    def value(self, new: Any) -> None:
        self._holder.setattr(self._name, new)


# Each read of a submodule gives a new Python object. Its hash is the address of the C++ one.
_places: weakref.WeakValueDictionary[tuple[int, str], _Place] = weakref.WeakValueDictionary()


@functools.cache
def _placer(name: str) -> Callable[[Any], _Place]:
    return lambda holder: _places.setdefault((hash(holder), name), _Place(holder, name))


def _written(m: Machine, holder: Any, name: str) -> Any:
    place = _places.get((hash(holder), name))
    return m.outside.attribute(place, "value") if place and m.outside.owns(place) else MISSING


def write(m: Machine, holder: Any, name: str, value: Any) -> None:
    m.outside.write("attribute", m.outside.result_of(_placer(name), holder), "value", value)


def _unnamed(value: Any) -> Any:
    """TorchScript makes a new class for each named tuple that it gives, which no guard accepts."""
    if isinstance(value, dict):
        return {key: _unnamed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unnamed, value))
    return value


@functools.cache
def _getter(name: str, is_container: bool) -> Callable[[Any], Any]:
    get = operator.methodcaller("getattr", name)
    return (lambda holder: _unnamed(get(holder))) if is_container else get


def read(m: Machine, holder: Any, name: str) -> Any:
    """As a graph reads it."""
    if (found := _written(m, holder, name)) is not MISSING:
        return found
    is_container = isinstance(holder.getattr(name), list | tuple | dict)
    return m.outside.result_of(_getter(name, is_container), holder)


@functools.cache
def _wrapper_getter(name: str) -> Callable[[Any], Any]:
    return lambda module: getattr(module, name, MISSING)


def of_wrapper(m: Machine, module: torch.jit.ScriptModule, name: str) -> Any:
    """As Python reads it."""
    holder = getattr(module, _compat.SCRIPTED_STATE)
    if (found := _written(m, holder, name)) is not MISSING:
        return found
    found = m.outside.result_of(_wrapper_getter(name), module)
    is_copy = type(found) in (list, dict) and holder.hasattr(name)
    return m.call(type(found), found) if is_copy else found
