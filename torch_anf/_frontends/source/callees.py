"""Closure conversion, for functions that are chosen, built or passed on at run time.

Where a branch, loop or recursion may leave any of several functions in one place, each is split in
two. What is known now becomes a numbered `Code`, and the rest become the captures of the IR's
`closure(number, captures...)`. dispatch.py records a call of one: it has a body for each code that
may arrive, so every call gets code for its own arguments' types.
"""

import ast
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf._frontends.source import closures, numbers
from torch_anf._frontends.source.heap import Variables
from torch_anf._frontends.source.scopes import Closure, Scope
from torch_anf._frontends.source.syntax import Definition, bound_names
from torch_anf._frontends.source.values import (
    MISSING,
    Conflict,
    Intrinsic,
    Lost,
    Maybe,
    StagedFunction,
    items_of,
    with_items,
)

# Makes a value again, taking the captures that it needs in turn.
Rebuild = Callable[[Iterator[Any]], Any]

_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


@dataclass(frozen=True)
class CapturedTensor:
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Any, ...]  # None where only a run can tell.
    requires_grad: bool


@dataclass(eq=False)
class Code:
    number: int
    rebuild: Rebuild
    captures: list[Any]  # For each: a CapturedTensor, a kind of number, or StagedFunction.
    birth: int  # Of the youngest object that it holds as it is.

    @property
    def captures_functions(self) -> bool:
        return any(capture is StagedFunction for capture in self.captures)

    @property
    def requires_grad(self) -> bool:
        return any(getattr(capture, "requires_grad", False) for capture in self.captures)


@dataclass
class Conversion:
    """One function's code and captures. A capture may be another conversion."""

    code: Code
    captured: list[Any]

    def codes(self) -> frozenset[Code]:
        """Its own, and those of every function inside it."""
        inner = [x.codes() for x in self.captured if isinstance(x, Conversion)]
        inner += [x.codes for x in self.captured if isinstance(x, StagedFunction)]
        return frozenset([self.code]).union(*inner)


def is_function(m: Any, value: Any) -> bool:
    """Whether a join may keep this as a closure. An instance that the program made is data."""
    is_data = isinstance(value, Tensor | type | Intrinsic) or m.is_instance(value)
    return isinstance(value, StagedFunction) or (callable(value) and not is_data)


def convert(m: Any, function: Any, since: int, enclosing: tuple[Any, ...] = ()) -> Conversion:
    """Objects born before `since` are held as they are. Younger ones must be taken apart."""
    if any(function is outer for outer in enclosing):
        raise Conflict  # It captures itself.
    splitter = _Splitter(m, since, (*enclosing, function))
    key, rebuild = splitter.function(function)
    codes = m.callees.codes
    if key not in codes:
        codes[key] = Code(len(codes), rebuild, splitter.captures, splitter.birth)
    return Conversion(codes[key], splitter.captured)


class _Splitter:
    """Each method gives a key that tells codes apart, and a way to make the value again."""

    def __init__(self, m: Any, since: int, enclosing: tuple[Any, ...]) -> None:
        self._m = m
        self._since = since
        self._enclosing = enclosing
        self.captures: list[Any] = []
        self.captured: list[Any] = []
        self.birth = 0

    def function(self, value: Any) -> tuple[Hashable, Rebuild]:
        if isinstance(value, Closure) and not self._is_old(value):
            return self._closure(value)
        if isinstance(value, types.MethodType):
            key, parts = self._all([value.__func__, value.__self__])
            return ("method", key), lambda captures: types.MethodType(*parts(captures))
        return self._as_it_is(value, value)

    def _is_old(self, thing: Any) -> bool:
        return bool(self._m.heap.birth(thing) < self._since)

    def _as_it_is(self, value: Any, state: Any) -> tuple[Hashable, Rebuild]:
        """`state` is the container whose birth is the value's."""
        is_known = self._m.heap.birth(state) > 0 or self._m.outside.owns(value)
        is_lasting = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)
        is_lasting |= isinstance(value, types.ModuleType | types.MethodDescriptorType)
        if not self._is_old(state) or not (is_known or is_lasting):
            raise Conflict
        self.birth = max(self.birth, self._m.heap.birth(state))
        return id(value), lambda _: value

    def _capture(self, key: Hashable, capture: Any, value: Any) -> tuple[Hashable, Rebuild]:
        self.captures.append(capture)
        self.captured.append(value)
        return key, next

    def _value(self, value: Any) -> tuple[Hashable, Rebuild]:
        m = self._m
        if isinstance(value, Tensor):
            m.outside.pin_sizes(value)
            sizes = tuple(size if m.is_outer_size(size) else None for size in value.shape)
            facts = value.dtype, value.device, sizes, value.requires_grad
            return self._capture(repr(facts), CapturedTensor(*facts), value)
        if numbers.is_dynamic(value) and not (
            numbers.may_be_int(value) or numbers.numpy_flag(value)
        ):
            return self._capture(numbers.kind_of(value), numbers.kind_of(value), value)
        if isinstance(value, Closure) and not self._is_old(value):
            value = convert(m, value, self._since, self._enclosing)
        if isinstance(value, Conversion | StagedFunction):
            return self._capture(StagedFunction, StagedFunction, value)
        if type(value) in _CONSTANTS:
            return repr(value), lambda _: value
        if isinstance(value, tuple) and not getattr(value, "__dict__", None):
            key, parts = self._all(items_of(value))
            return (type(value), key), lambda captures: with_items(value, parts(captures))
        return self.function(value)

    def _all(self, values: list[Any]) -> tuple[Hashable, Rebuild]:
        split = [self._value(value) for value in values]
        keys = tuple(key for key, _ in split)
        return keys, lambda captures: [rebuild(captures) for _, rebuild in split]

    def _closure(self, closure: Closure) -> tuple[Hashable, Rebuild]:
        if closures.attributes_of(closure).keys() - {"__kwdefaults__", "__doc__"}:
            raise Conflict
        names = list(closure.keyword_defaults)
        key, defaults = self._all([closure.defaults, tuple(closure.keyword_defaults.values())])
        scope_key, scope = self._scope(closure.scope, _names_read(closure.definition))

        def rebuild(captures: Iterator[Any]) -> Any:
            positional, named = defaults(captures)
            made = Closure(closure.definition, scope(captures), positional, dict(zip(names, named)))
            return self._m.heap.born(made)

        return (closure.definition, key, scope_key), rebuild

    def _scope(self, scope: Scope | None, names: frozenset[str]) -> tuple[Hashable, Rebuild]:
        """An old scope is shared. A young one is copied, if what is read of it never changes."""
        if scope is None:
            return None, lambda _: None
        if self._is_old(scope.variables):
            return self._as_it_is(scope, scope.variables)
        own = sorted(names & scope.definition.local_names)
        values = [scope.variables.get(name, MISSING) for name in own]
        for name, value in zip(own, values):
            if isinstance(value, Lost):
                raise self._m.hints.recover(value)
            if (
                value is MISSING
                or isinstance(value, Maybe)
                or not _is_final(scope.definition, name)
            ):
                raise Conflict
        key, variables = self._all(values)
        outer_key, outer = self._scope(scope.parent, names.difference(own))

        def rebuild(captures: Iterator[Any]) -> Scope:
            copy = self._m.heap.born(Variables(zip(own, variables(captures))))
            return Scope(scope.definition, outer(captures), scope.function, copy)

        return (id(scope.function), key, outer_key), rebuild


@functools.lru_cache(maxsize=1024)
def _names_read(definition: Definition) -> frozenset[str]:
    """Those that it may take from an enclosing function."""
    nodes = (node for statement in definition.body for node in ast.walk(statement))
    names = frozenset(node.id for node in nodes if isinstance(node, ast.Name))
    return names - definition.local_names - definition.global_names


@functools.lru_cache(maxsize=1024)
def _is_final(definition: Definition, name: str) -> bool:
    """Whether a variable that has a value keeps it for the rest of its call."""
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Nonlocal) and name in node.names for node in nodes):
        return False
    binders = [statement for statement in definition.body if name in bound_names([statement])]
    if any(isinstance(x, ast.arg) and x.arg == name for x in ast.walk(definition.arguments)):
        return not binders
    is_simple = all(isinstance(x, ast.Assign | ast.AnnAssign | ast.FunctionDef) for x in binders)
    return len(binders) == 1 and is_simple
