"""The table of intrinsics: the functions that the front end carries out itself.

`@intrinsic(f)` registers `implementation(m, *args, **kwargs)`, which is then called in the place of
`f` with the `Machine` and the program's arguments. It declines a call by giving MISSING.
"""

import types
from collections.abc import Callable
from typing import Any

Implementation = Callable[..., Any]

# By the id of a function that lives as long as the process, or by its module and qualified name.
_TABLE: dict[int | str, Implementation] = {}
_CLOSURES: dict[str, Implementation] = {}


def intrinsic(*functions: Any) -> Callable[[Implementation], Implementation]:
    def register(implementation: Implementation) -> Implementation:
        _TABLE.update({f if isinstance(f, str) else id(f): implementation for f in functions})
        return implementation

    return register


def closure_intrinsic(name: str) -> Callable[[Implementation], Implementation]:
    """For every closure of this name. The implementation is given the closure after `m`."""

    def register(implementation: Implementation) -> Implementation:
        _CLOSURES[name] = implementation
        return implementation

    return register


def compiled_as(function: Callable[..., Any]) -> Implementation:
    """An implementation that compiles this function in the other's place."""
    return lambda m, *args, **kwargs: m.call(function, *args, **kwargs)


def find(function: Any) -> Implementation | None:
    if isinstance(function, types.FunctionType) and id(function) not in _TABLE:
        name = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
        if found := _CLOSURES.get(name):
            return lambda m, /, *args, **kwargs: found(m, function, *args, **kwargs)
        return _TABLE.get(name)
    if id(function) not in _TABLE and type(function).__module__.startswith(("numpy", "torch._h")):
        return _TABLE.get(f"{type(function).__module__.partition('.')[0]}.{function.__name__}")
    return _TABLE.get(id(function))
