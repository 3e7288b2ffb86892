"""Calls: which are compiled from their source, which are recorded, and which Python just runs."""

import ast
import dataclasses
import enum
import functools
import operator
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_anf import _compat
from torch_anf._capture import user_rules
from torch_anf._capture.fallback import Split, Unsupported
from torch_anf._capture.operators import type_of
from torch_anf._frontends.script import graphs
from torch_anf._frontends.source import (
    containers,
    dispatch,
    exceptions,
    modules,
    numbers,
    objects,
    purity,
    registry,
    scopes,
    settings,
    staging,
    tensors,
)
from torch_anf._frontends.source.heap import CONTAINERS
from torch_anf._frontends.source.joiner import Joiner
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.patterns import Same
from torch_anf._frontends.source.scopes import Closure
from torch_anf._frontends.source.state import Activation
from torch_anf._frontends.source.statements import Executor, drain
from torch_anf._frontends.source.syntax import Definition, definition_of
from torch_anf._frontends.source.values import (
    MISSING,
    Conflict,
    Intrinsic,
    Lost,
    Maybe,
    Number,
    Raised,
    StagedFunction,
    builtin_base,
    items_of,
)

MAX_DEPTH = 200  # Of calls that are inlined.
SHALLOW_RECURSION = 8  # Up to this depth, a recursion that no run-time value steers is inlined.

# Their functions end in C code that is not pure, and the user knows them by the outer name.
_NOT_FROM_SOURCE = ("numpy", "importlib", "random")


def _run_pure(m: Machine, function: Any, args: Any, kwargs: Any) -> Any:
    m.outside.pin(function)
    try:
        given = m.fixed(args), m.fixed(kwargs)
    except purity.NotPlain as refusal:
        raise Unsupported(f"a call of {purity.name_of(function)} on a {refusal.kind}") from None
    if purity.package_of(function) == "inspect" and args:
        _pin_signature(m, getattr(args[0], "__func__", args[0]))
    result = m.arrays.compute(function, *given)
    _note_births(m, result)
    return result


def _pin_signature(m: Machine, function: Any) -> None:
    if isinstance(function, types.FunctionType) and m.outside.owns(function):
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            m.outside.pin_attribute(function, name)


def _note_births(m: Machine, made: Any) -> None:
    if type(made) in (list, tuple):
        if type(made) is list:
            m.heap.born(made)
        for item in made:
            _note_births(m, item)


def call(m: Machine, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    function = _compat.as_method(function)
    while isinstance(function, types.MethodType):
        function, args = function.__func__, (function.__self__, *args)
    if isinstance(function, Closure):
        return _interpret(m, function, function.definition, args, kwargs)
    if isinstance(function, StagedFunction):
        return dispatch.call(m, function, args, kwargs)
    if isinstance(function, Intrinsic):
        return function.function(*args, **kwargs)
    intrinsic = registry.find(function)
    if intrinsic and (result := intrinsic(m, *args, **kwargs)) is not MISSING:
        return result
    if isinstance(function, types.BuiltinFunctionType) and numbers.can_apply(function, args):
        return numbers.apply(m, function, *args)
    if isinstance(function, torch.ScriptFunction | torch.ScriptMethod):
        return graphs.call(m, function, args, kwargs)
    if isinstance(function, nn.Module) and not purity.is_users(
        objects.inherited(m, type(function), "__call__")
    ):
        return modules.call_module(m, function, args, kwargs)
    if isinstance(function, types.FunctionType):
        return _call_function(m, function, args, kwargs)
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return _call_descriptor(m, function, args, kwargs)
    if isinstance(function, _compat.OpOverload | _compat.OpOverloadPacket):
        rule = (
            m.outside.entry(m.outside.adopt(user_rules.REGISTERED), _compat.only_overload(function))
            if _compat.is_custom(function)
            else MISSING
        )
        if rule is not MISSING:
            plain = Intrinsic(functools.partial(m.run_torch, function, **kwargs))
            return call(m, user_rules.with_rule, (plain, rule, *args), {})
        return m.run_torch(function, *args, **kwargs)
    if isinstance(function, enum.EnumType):
        return _run_pure(m, function, args, kwargs)
    if method := objects.special(m, function, "__call__"):
        return call(m, method, args, kwargs)
    if isinstance(function, type):
        return _construct(m, function, args, kwargs)
    if isinstance(function, functools.partial):
        return call(m, functools.partial.__call__, (function, *args), kwargs)
    if type(function) is weakref.ref and m.outside.owns(function):
        return m.outside.result_of(operator.call, function)
    if hasattr(type(function), "cache_info"):
        return settings.call_cached(m, function, args, kwargs)
    if not callable(function):
        raise Raised(
            TypeError(f"{objects.class_of(m, function).__name__!r} object is not callable")
        )
    return _call_builtin(m, function, args, kwargs)


def _call_builtin(m: Machine, function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__new__":
        return _allocate(m, args[0], args[1:], kwargs)
    if _compat.is_setting_reader(function) and not _compat.has_tensors((args, kwargs)):
        return settings.read(m, function, args, kwargs)
    if _compat.is_recordable(function):
        return m.run_torch(function, *args, **kwargs)
    if isinstance(getattr(function, "__self__", None), type) and name == "fromkeys":
        return m.run_python(function, map(m.key, m.iterate(args[0])), *args[1:])
    if not purity.is_pure(function):
        raise Unsupported(f"a call of {purity.name_of(function)}")
    if purity.package_of(function) == "math" and any(isinstance(x, Tensor) for x in args):
        args = [numbers.item(m, x) if isinstance(x, Tensor) else x for x in args]
        return call(m, function, args, kwargs)
    return _run_pure(m, function, args, kwargs)


def _call_descriptor(m: Machine, method: Any, args: Any, kwargs: Any) -> Any:
    owner, receiver, name = method.__objclass__, args[0], method.__name__
    if isinstance(receiver, Tensor):
        return tensors.call_method(m, method, receiver, args[1:], kwargs)
    if issubclass(owner, (*CONTAINERS, tuple)) and not isinstance(receiver, torch.Size):
        return containers.call_method(m, method, receiver, args[1:], kwargs)
    if name == "__init__" and not m.outside.owns(receiver):
        return m.run_python(method, *args, **kwargs)
    if owner is type and name == "__call__":
        return _construct(m, receiver, args[1:], kwargs)
    if isinstance(receiver, Iterator) and name in ("__iter__", "__next__"):
        return call(m, iter if name == "__iter__" else next, args, kwargs)
    if owner is types.GeneratorType:
        return _resume(m, name, m.iterate(receiver), *args[1:])
    if owner is torch.Size:
        return m.run_python(method, *m.fixed(args, is_compared=True))
    if purity.is_pure(method):
        return _run_pure(m, method, args, kwargs)
    raise Unsupported(f"a call of {method.__qualname__}")


def _resume(m: Machine, how: str, generator: Any, *args: Any) -> Any:
    if how == "close":
        return m.iterators.close(generator)
    if how == "send":
        return m.attempt(generator.send, *args)
    error = args[1] if len(args) > 1 and args[1] is not None else args[0]
    return m.attempt(generator.throw, exceptions.raised(m, error))


def _call_function(m: Machine, function: types.FunctionType, args: Any, kwargs: Any) -> Any:
    home = function.__globals__.get("__name__") or ""
    if _compat.is_recordable(function):
        m.outside.pin(function)
        if (
            args
            and isinstance(args[0], Tensor)
            and getattr(Tensor, function.__name__, None) is function
        ):
            return tensors.call_method(m, function, args[0], args[1:], kwargs)
        return m.run_torch(function, *args, **kwargs)
    if purity.is_pure(function):
        return _run_pure(m, function, args, kwargs)
    if _compat.coordinates_ranks(function):
        raise Split(f"a call of {purity.name_of(function)}")
    if home.partition(".")[0] in _NOT_FROM_SOURCE:
        raise Unsupported(f"a call of {purity.name_of(function)}")
    if "_tuple_new" in function.__globals__:  # A named tuple's __new__, which has no source.
        made = m.run_python(function, *args, **kwargs)
        return m.new_instance(type(made), items_of(made))
    is_generated = function.__code__.co_filename == "<string>"
    if is_generated and function.__name__ == "__init__" and dataclasses.is_dataclass(args[0]):
        return containers.initialize_dataclass(m, function, args, kwargs)
    if is_generated and function.__name__ == "__eq__" and dataclasses.is_dataclass(args[0]):
        return containers.compare_dataclasses(m, function, *args)
    if args and isinstance(args[0], fx.GraphModule) and function is type(args[0]).forward:
        return modules.run_graph(m, args[0], args[1:], kwargs)
    if home == "torch_anf._frontends.source.function":
        # Another compiled function becomes part of this one.
        return call(m, m.attribute(function, "__wrapped__"), args, kwargs)
    if m.outside.owns(function):
        m.outside.pin(m.outside.attribute(function, "__code__"))
        if (position := _compat.cell_of_hidden_function(function)) is not None:
            cell = m.outside.attribute(function, "__closure__")[position]
            return call(m, m.outside.variable(cell, function.__name__), args, kwargs)
    definition = definition_of(function.__code__, function.__globals__)
    return _interpret(m, function, definition, args, kwargs)


def _construct(m: Machine, kind: Any, args: Any, kwargs: Any) -> Any:
    if _compat.is_recordable(kind):
        return m.run_torch(kind, *args, **kwargs)
    if purity.is_pure(kind):
        return _run_pure(m, kind, args, kwargs)
    if hasattr(kind, "__del__"):
        raise Unsupported(f"making a {kind.__name__}, which has a __del__")
    if issubclass(kind, Tensor):
        raise Unsupported(f"making a {kind.__name__}")
    if isinstance(new := objects.inherited(m, kind, "__new__"), staticmethod):
        made = call(m, m.outside.attribute(new, "__func__"), (kind, *args), kwargs)
    else:
        made = _allocate(m, kind, args, kwargs)
    if isinstance(made, kind) and kind.__init__ is not object.__init__:
        call(m, objects.inherited(m, kind, "__init__"), (made, *args), kwargs)
    return made


def _allocate(m: Machine, kind: Any, args: Any, kwargs: Any) -> Any:
    """The `__new__` of the class's builtin base."""
    base = builtin_base(kind)
    if base is tuple:
        return m.new_instance(kind, *map(m.iterate, args))
    if base is functools.partial:
        if args and m.outside.owns(args[0]) and isinstance(args[0], functools.partial):
            # Python would merge the two, and so copy what the inner one holds with no guard.
            args = Intrinsic(functools.partial(m.call, args[0])), *args[1:]
        made = m.new_instance(kind, *args, **kwargs)
        m.heap.born(made.keywords)
        return made
    if base in (int, float, str, bytes, frozenset):
        return m.new_instance(kind, *m.fixed(args), **m.fixed(kwargs))
    if issubclass(base, BaseException):
        return m.new_instance(kind, *args)
    if base is object or issubclass(base, (*CONTAINERS, types.SimpleNamespace, property)):
        return m.new_instance(kind)
    raise Unsupported(f"making a {kind.__name__}")


# Python functions


def _defaults(m: Machine, function: Any, name: str) -> Any:
    if isinstance(function, Closure):
        return function.defaults if name == "__defaults__" else function.keyword_defaults
    if m.outside.owns(function):
        return m.outside.attribute(function, name)
    return getattr(function, name)


def bind(m: Machine, function: Any, given: ast.arguments, args: Any, kwargs: Any) -> dict[str, Any]:
    positional = [a.arg for a in given.posonlyargs + given.args]
    named = [a.arg for a in given.args + given.kwonlyargs]
    bound = dict(zip(positional, args))
    extra: dict[str, Any] = {}

    def refuse(problem: str) -> Raised:
        return Raised(TypeError(f"{function.__name__}() {problem}"))

    if len(args) > len(positional) and not given.vararg:
        raise refuse(f"takes {len(positional)} positional arguments but {len(args)} were given")
    for name, value in kwargs.items():
        if name in named and name in bound:
            raise refuse(f"got multiple values for argument {name!r}")
        if name not in named and not given.kwarg:
            raise refuse(f"got an unexpected keyword argument {name!r}")
        (bound if name in named else extra)[name] = value
    for position, name in enumerate(positional + [a.arg for a in given.kwonlyargs]):
        if name in bound:
            continue
        if (from_end := len(positional) - position) > 0:
            defaults = _defaults(m, function, "__defaults__") or ()
            bound[name] = defaults[-from_end] if from_end <= len(defaults) else MISSING
        else:
            bound[name] = objects.entry(m, _defaults(m, function, "__kwdefaults__") or {}, name)
        if bound[name] is MISSING:
            raise refuse(f"missing a required argument: {name!r}")
    if given.vararg:
        bound[given.vararg.arg] = tuple(args[len(positional) :])
    if given.kwarg:
        bound[given.kwarg.arg] = m.heap.born(extra)
    return dict(sorted(bound.items()))


def _interpret(m: Machine, function: Any, definition: Definition, args: Any, kwargs: Any) -> Any:
    bound = bind(m, function, definition.arguments, args, kwargs)
    arguments = list(bound.values())
    if not m.activations:
        m.outside.name_arguments(bound)

    def run(recursion: staging.Recursion | None, values: list[Any]) -> Any:
        parent = function.scope if isinstance(function, Closure) else None
        scope = scopes.new_scope(m, definition, parent, parent.function if parent else function)
        scope.variables.update(zip(bound, values))
        if definition.is_generator:
            return m.iterators.generator(scope.variables, Executor(m, scope).block(definition.body))
        if len(m.activations) >= MAX_DEPTH:
            raise Unsupported(f"calls that cannot be staged, nested over {MAX_DEPTH} deep")
        m.activations.append(Activation(function, values, len(m.regions), recursion))
        try:
            drain(Executor(m, scope).block(definition.body))
        finally:
            m.activations.pop()
        result = scope.variables["$result"]
        if isinstance(result, Lost):
            raise m.hints.recover(result)
        return result.value if isinstance(result, Maybe) else result

    outer = [x for x in m.activations if x.function is function]
    if definition in m.hints.unstaged and _unrolls_for_ever(m, outer, arguments):
        raise m.hints.unstage(m.regions[-1])
    if definition in m.hints.unstaged or definition.is_generator:
        return run(None, arguments)
    if outer and outer[-1].recursion:
        return outer[-1].recursion.invoke(m, arguments)
    if definition in m.hints.recursive:
        return staging.recursion(m, definition, definition.name, arguments, run)
    if outer and _is_worth_staging(m, outer, arguments):
        raise m.hints.learn(m.hints.recursive, definition, definition)
    return run(None, arguments)


def _unrolls_for_ever(m: Machine, outer: list[Activation], arguments: list[Any]) -> bool:
    """Whether only a staged branch, both sides of which are recorded, could end a recursion."""

    def is_alike(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return type_of(old) == type_of(new)
        return new is old or isinstance(new, Number)

    is_steered = len(outer) >= SHALLOW_RECURSION and len(m.regions) > outer[-1].regions
    return is_steered and all(map(is_alike, outer[-1].arguments, arguments))


def _is_worth_staging(m: Machine, outer: list[Activation], arguments: list[Any]) -> bool:
    """Whether a function calls itself on arguments of one form, and to no set depth."""
    is_steered = len(m.regions) > outer[-1].regions or any(
        isinstance(new, Number) and new is not old
        for old, new in zip(outer[-1].arguments, arguments)
    )
    if not is_steered and len(outer) < SHALLOW_RECURSION:
        return False
    try:
        for old, new in zip(outer[-1].arguments, arguments):
            Joiner(m, None).widen(Same(old), new)
    except Conflict:
        return False
    return True
