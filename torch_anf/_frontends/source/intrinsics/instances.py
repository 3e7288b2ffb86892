"""The standard library's helpers for objects: partial functions and cached properties."""

import functools
from typing import Any

from torch_anf._frontends.source import objects
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING


@intrinsic(functools.partial.__call__)
def _call_partial(m: Machine, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, named = (
        objects.bound(m, vars(functools.partial)[name], partial, type(partial))
        for name in ("func", "args", "keywords")
    )
    return m.call(function, *first, *args, **dict(objects.pairs(m, named)) | kwargs)


@intrinsic(functools.cached_property.__get__)
def _cached(m: Machine, descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """Python's own form takes a lock."""
    if instance is None or type(instance).__dictoffset__ == 0:
        return MISSING
    fields, name = objects.fields(m, instance), m.attribute(descriptor, "attrname")
    if (found := objects.entry(m, fields, name)) is MISSING:
        found = m.call(m.attribute(descriptor, "func"), instance)
        objects.set_entry(m, fields, name, found)
    return found
