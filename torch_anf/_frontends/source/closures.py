"""What it takes to make a real function of one that the program defines as it runs."""

import dataclasses
import itertools
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.heap import Variables
from torch_anf._frontends.source.scopes import Closure, Scope
from torch_anf._frontends.source.syntax import Definition, codes_in, definition_of
from torch_anf._frontends.source.values import MISSING, Lost, Maybe

if TYPE_CHECKING:
    from torch_anf._frontends.source.machine import Machine

_OWN_FIELDS = {field.name for field in dataclasses.fields(Closure)}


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


def final_value(m: "Machine", variables: Variables, name: str) -> Any:
    """MISSING if the variable is unbound."""
    value = variables.get(name, MISSING)
    if isinstance(value, Lost):
        raise m.lessons.recover(value)
    if isinstance(value, Maybe):
        return value.value if m.static(value.is_bound) else MISSING
    return value


def attributes_of(closure: Closure) -> dict[str, Any]:
    found = {name: value for name, value in vars(closure).items() if name not in _OWN_FIELDS}
    return found | (
        {"__kwdefaults__": closure.keyword_defaults} if closure.keyword_defaults else {}
    )
