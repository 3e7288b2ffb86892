"""The public functions."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import nn

from torch_anf._capture.fallback import LOOP_MEMORY, Reporter, describe
from torch_anf._frontends.source.function import Variants, make_wrapper
from torch_anf._module import CompiledModule

Compilable = TypeVar("Compilable", bound=Callable[..., Any])

_ABSENT: Any = object()


class _WithState(functools.partial[Any]):
    """A compiled method or object. A plain function would go on using the original in a copy."""

    def __new__(cls, function: Callable[..., Any], obj: Any, *options: Any) -> "_WithState":
        made = super().__new__(cls, function)
        functools.update_wrapper(made, obj, updated=())
        vars(made)["_recipe"] = compile, (obj, *options)
        return made

    def __reduce__(self) -> Any:
        return vars(self)["_recipe"]


@overload
def compile(obj: Compilable, strict: bool = False, loop_memory: int = ...) -> Compilable: ...
@overload
def compile(
    *, strict: bool = False, loop_memory: int = ...
) -> Callable[[Compilable], Compilable]: ...
def compile(obj: Any = _ABSENT, strict: bool = False, loop_memory: int = LOOP_MEMORY) -> Any:
    """Compiles a function, method, module, FX graph, ExportedProgram or TorchScript object.

    The result is called as `obj` is, and shares its state. What cannot be compiled runs through
    PyTorch with a `FallbackWarning`. With `strict=True` it raises `UnsupportedError` instead.
    Loops that would save more than `loop_memory` bytes for backward compute values again.
    """
    reporter = Reporter(strict, loop_memory)
    if obj is _ABSENT:
        return functools.partial(compile, strict=strict, loop_memory=loop_memory)
    if isinstance(obj, torch.export.ExportedProgram):
        obj = obj.module()
    if isinstance(obj, nn.Module):
        return CompiledModule(obj, strict, loop_memory)
    if not callable(obj):
        raise TypeError(f"torch_anf.compile takes a callable, not a {type(obj).__name__}")
    function = make_wrapper(obj, Variants(*describe(obj), reporter))
    is_instance = isinstance(type(obj).__call__, types.FunctionType)
    if is_instance or isinstance(obj, types.MethodType | functools.partial):
        return _WithState(function, obj, strict, loop_memory)
    return function


def as_function(obj: Any, strict: bool = False) -> type[torch.autograd.Function]:
    """Compiles `obj` as a subclass of torch.autograd.Function, which is called through `apply`."""
    # The compiled call makes its own autograd nodes, which also reach a module's parameters.
    members = {"apply": staticmethod(compile(obj, strict))}
    return type(f"Anf_{describe(obj)[0]}", (torch.autograd.Function,), members)
