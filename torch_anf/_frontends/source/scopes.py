"""Variables: those of a call, of the functions around it, and of its module."""

import builtins
import types
from dataclasses import dataclass, field
from typing import Any

from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.heap import Variables
from torch_anf._frontends.source.lasting import is_library
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.syntax import Definition
from torch_anf._frontends.source.values import MISSING, Condition, Lost, Maybe, Number, Raised


@dataclass(eq=False)
class Scope:
    definition: Definition
    parent: "Scope | None"
    function: types.FunctionType  # The real one that all of this is written in.
    variables: Variables

    @property
    def is_library(self) -> bool:
        return is_library(self.function.__globals__.get("__name__", ""))


@dataclass(eq=False)
class Closure:
    """A function that the program defines as it runs."""

    definition: Definition
    scope: Scope
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)  # Those that the program has set.

    @property
    def __name__(self) -> str:
        return self.definition.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """So that it may be held where a callable must be, as by functools.partial."""
        raise Unsupported(f"a call of {self.__name__} from code that is not compiled")


def new_scope(
    m: Machine, definition: Definition, parent: Scope | None, function: types.FunctionType
) -> Scope:
    return Scope(definition, parent, function, m.heap.born(Variables({"$jump": 0})))


def _owner(scope: Scope, name: str) -> Scope | None:
    at: Scope | None = scope
    while at and name not in at.definition.global_names:
        if name in at.definition.local_names:
            return at
        at = at.parent
    return None


def _cell(m: Machine, scope: Scope, name: str) -> Any:
    names = scope.function.__code__.co_freevars
    if name not in names or name in scope.definition.global_names:
        return None
    return m.outside.attribute(scope.function, "__closure__")[names.index(name)]


def _builtin(m: Machine, scope: Scope, name: str) -> Any:
    if scope.is_library:
        return getattr(builtins, name, MISSING)
    return m.outside.library_global(vars(builtins), name)


def truth_of(scope: Scope, name: str) -> Number | None:
    """Of a variable that has kept nothing else."""
    value = owner.variables.get(name) if (owner := _owner(scope, name)) else None
    return value.truth if isinstance(value, Condition) else None


def load(m: Machine, scope: Scope, name: str) -> Any:
    function = scope.function
    if owner := _owner(scope, name):
        value = owner.variables.get(name, MISSING)
        is_local = owner is scope
        error = (UnboundLocalError if is_local else NameError)(f"{name!r} has no value yet")
        if isinstance(value, Lost):
            raise m.hints.recover(value)
        if isinstance(value, Maybe):
            m.require(value.is_bound, error)
            return value.value
        if value is MISSING:
            raise Raised(error)
        return value
    if cell := _cell(m, scope, name):
        if (value := m.outside.variable(cell, name)) is MISSING:
            raise Raised(NameError(f"the free variable {name!r} has no value yet"))
    elif scope.is_library:
        value = m.outside.library_global(function.__globals__, name)
    else:
        value = m.outside.entry(m.outside.attribute(function, "__globals__"), name)
    if value is MISSING and (value := _builtin(m, scope, name)) is MISSING:
        raise Raised(NameError(f"name {name!r} is not defined"))
    return value


def store(m: Machine, scope: Scope, name: str, value: Any) -> None:
    if owner := _owner(scope, name):
        m.heap.touch(owner.variables)[name] = value
    elif cell := _cell(m, scope, name):
        m.outside.write("attribute", cell, "cell_contents", value)
    else:
        m.outside.write("item", m.outside.attribute(scope.function, "__globals__"), name, value)


def delete(m: Machine, scope: Scope, name: str) -> None:
    if (owner := _owner(scope, name)) is None:
        raise Unsupported(f"deleting the outer variable {name}")
    value = owner.variables.get(name)
    if not isinstance(value, Lost) or value.is_unbound:
        load(m, scope, name)  # Raises unless it is bound.
    del m.heap.touch(owner.variables)[name]
