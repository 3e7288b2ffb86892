"""The public functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

from torch import nn

from torch_anf._fallback import Location, Reporter, caller_location

Compilable = TypeVar("Compilable", bound=Callable[..., Any])

_ABSENT: Any = object()


@overload
def compile(obj: Compilable, strict: bool = False) -> Compilable: ...
@overload
def compile(*, strict: bool = False) -> Callable[[Compilable], Compilable]: ...
def compile(obj: Any = _ABSENT, strict: bool = False) -> Any:
    """Compiles an `fx.GraphModule`. The result is called as `obj` is, and shares its state.

    What cannot be compiled, as any other kind of callable, runs through PyTorch with a
    `FallbackWarning`. With `strict=True` it raises `UnsupportedError` instead.
    """
    if obj is _ABSENT:
        return functools.partial(compile, strict=strict)
    if isinstance(obj, nn.Module):
        # Imported here since it brings in Dynamo, which takes seconds.
        from torch_anf._module import CompiledModule

        return CompiledModule(obj, strict)
    if not callable(obj):
        raise TypeError(f"torch_anf.compile takes a callable, not a {type(obj).__name__}")
    return _run_eagerly(obj, Reporter(strict))


def _run_eagerly(function: Callable[..., Any], reporter: Reporter) -> Callable[..., Any]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    location = Location(code.co_filename, code.co_firstlineno) if code else caller_location()
    name = getattr(function, "__qualname__", type(function).__name__)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        reporter.report(f"{name}, which is no fx.GraphModule", location)
        return function(*args, **kwargs)

    return call
