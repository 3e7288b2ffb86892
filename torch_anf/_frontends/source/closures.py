"""Functions that the program defines as it runs: their attributes, and making real ones of them."""

import ast
import functools
import itertools
from types import CodeType, FunctionType
from typing import Any

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.heap import Variables
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.scopes import Closure, Scope
from torch_anf._frontends.source.syntax import Definition, codes_in, definition_of
from torch_anf._frontends.source.values import MISSING, Lost, Maybe

WRAPS = "$wraps"  # Among a closure's attributes: the function that functools.wraps was given.
_NAMES = ("__name__", "__qualname__", "__doc__", "__module__")


def code_of(closure: Closure) -> CodeType:
    """Python has compiled it along with the function that it is written in."""
    outer, wanted = closure.scope.function, closure.definition
    for code in itertools.islice(codes_in(outer.__code__), 1, None):
        is_namesake = code.co_name == wanted.name
        if is_namesake and _place(definition_of(code, outer.__globals__)) == _place(wanted):
            return code
    raise Unsupported(f"the function {wanted.name}, which outlives the call")


def _place(definition: Definition) -> tuple[int, int]:
    return definition.body[0].lineno, definition.body[0].col_offset


def variables_with(closure: Closure, name: str) -> Variables | None:
    """Those of the call that a free variable belongs to. None if that was before the program."""
    scope: Scope | None = closure.scope
    while scope and name not in scope.definition.local_names:
        scope = scope.parent
    return scope.variables if scope else None


def final_value(m: Machine, variables: Variables, name: str) -> Any:
    """MISSING if the variable is unbound."""
    value = variables.get(name, MISSING)
    if isinstance(value, Lost):
        raise m.hints.recover(value)
    if isinstance(value, Maybe):
        return value.value if m.static(value.is_bound) else MISSING
    return value


def attributes_of(closure: Closure) -> dict[str, Any]:
    defaults = closure.keyword_defaults
    return closure.attributes | ({"__kwdefaults__": defaults} if defaults else {})


def set_attributes(function: FunctionType, attributes: dict[str, Any]) -> None:
    """Gives a real function what `attributes_of` found."""
    for name, value in attributes.items():
        if name == WRAPS:
            functools.update_wrapper(function, value)
        else:
            setattr(function, name, value)


def attribute(m: Machine, closure: Closure, name: str) -> Any:
    """MISSING if there is none."""
    own, wrapped = closure.attributes, closure.attributes.get(WRAPS, MISSING)
    if name in own:
        return own[name]
    if wrapped is not MISSING and (name in _NAMES or not name.startswith("__")):
        found = m.attribute(wrapped, name, MISSING)
        if found is not MISSING:
            return found
    match name:
        case "__wrapped__":
            return wrapped
        case "__name__":
            return closure.definition.name
        case "__qualname__":
            return code_of(closure).co_qualname
        case "__module__":
            return closure.scope.function.__globals__.get("__name__")
        case "__doc__":
            match closure.definition.body[0]:
                case ast.Expr(ast.Constant(str())):  # From Python 3.13 the compiler dedents it.
                    return code_of(closure).co_consts[0]
            return None
        case "__defaults__":
            return closure.defaults or None
        case "__call__":
            return closure
        case "__class__":
            return FunctionType
    if hasattr(FunctionType, name):
        raise Unsupported(f"the {name} of a function that the program defines")
    return MISSING


def wrap(m: Machine, closure: Closure, wrapped: Any) -> None:
    """functools.update_wrapper."""
    own = m.heap.touch(closure.attributes)
    for name in (*_NAMES, "__wrapped__"):
        own.pop(name, None)
    own[WRAPS] = wrapped


def set_attribute(m: Machine, closure: Closure, name: str, value: Any) -> None:
    if name not in _NAMES and hasattr(FunctionType, name):
        raise Unsupported(f"setting the {name} of a function that the program defines")
    m.heap.touch(closure.attributes)[name] = value
