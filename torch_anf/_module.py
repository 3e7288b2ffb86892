"""torch_anf.compile for modules."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from torch_anf import _compat
from torch_anf._capture.fallback import LOOP_MEMORY, Reporter, describe
from torch_anf._frontends.source.function import Variants, make_wrapper
from torch_anf._frontends.source.lasting import is_library
from torch_anf._frontends.source.outlining.outliner import forward_of
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING


def part_to_compile(module: nn.Module) -> Callable[..., Any]:
    """Its `forward`, round which PyTorch runs the hooks, unless its class has a call of its own."""
    is_usual = all(is_library(method.__module__) for method in _compat.call_methods(module))
    return functools.partial(forward_of, module) if is_usual else module


def _is_parametrized(kind: type) -> bool:
    return kind.__module__ == nn.utils.parametrize.__name__


class _Forward:
    """The module's `forward` as it is now, so that this may be wrapped and put in its place."""

    def __get__(self, compiled: "CompiledModule | None", kind: type | None = None) -> Any:
        if compiled is None:  # Libraries read the signature from the class.
            return forward_of
        if torch.compiler.is_dynamo_compiling() and compiled._anf_runs_hooks:
            return compiled._anf_call
        forward, known = compiled._anf_module.forward, compiled._anf_forward
        if known is None or known.__wrapped__ != forward:
            vars(compiled)["_anf_forward"] = make_wrapper(forward, compiled._anf_variants)
        return compiled._anf_forward


class CompiledModule(nn.Module):
    """Stands for the user's module, which has all the state and runs every method but the call.

    The two are equal, since PyTorch keeps tables by `modules()`, which gives the user's, and looks
    things up in them by `children()`, which gives this one.
    """

    # Any other name is read from and written to the user's module.
    _anf_module: nn.Module
    _anf_variants: Variants
    _anf_call: Callable[..., Any]
    _anf_forward: Any
    _anf_runs_hooks: bool

    forward = _Forward()

    def __init__(self, module: nn.Module, strict: bool, loop_memory: int = LOOP_MEMORY) -> None:
        variants = Variants(*describe(module), Reporter(strict, loop_memory))
        part = part_to_compile(module)
        vars(self).update(_anf_module=module, _anf_variants=variants, _anf_forward=None)
        vars(self).update(
            _anf_call=make_wrapper(part, variants), _anf_runs_hooks=part is not module
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, call = self._anf_module, self._anf_call
        if torch.compiler.is_exporting():
            if _compat.is_exporting_python():
                return self._anf_variants.call(module, args, kwargs)
            return module(*args, **kwargs)  # Or strict export would take the call to be opaque.
        if not self._anf_runs_hooks or _compat.call_is_forward(module):
            return call(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() and _compat.has_only_forward_hooks(module):
            return _compat.call_with_hooks(module, args, kwargs, call)
        return _compat.call_with_forward(module, call)(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        is_extended = type(self) is not CompiledModule  # Then this is the object with the methods.
        for name, module in self._anf_module.named_modules(*args, **kwargs):
            yield name, self if is_extended and module is self._anf_module else module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._anf_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "__class__" or not issubclass(value, CompiledModule):
            setattr(self._anf_module, name, value)
        elif _is_parametrized(value):
            _compat.give_parametrized_class(self._anf_module)
        else:  # As fully_shard does, to add its methods to this wrapper.
            vars(object)["__class__"].__set__(self, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`parametrize` adds properties to this class, for the user's module to read."""
        return kind if _is_parametrized(kind := type(self._anf_module)) else type(self)

    def __prepare_scriptable__(self) -> Any:
        """`torch.jit.script` compiles what this gives."""
        return getattr(self._anf_module, "__prepare_scriptable__", lambda: self._anf_module)()

    def __delattr__(self, name: str) -> None:
        delattr(self._anf_module, name)

    def __dir__(self) -> list[str]:
        return dir(self._anf_module)

    def __repr__(self) -> str:
        return f"CompiledModule({self._anf_module!r})"

    def __eq__(self, other: object) -> Any:
        return self._anf_module == other

    def __hash__(self) -> int:
        return hash(self._anf_module)

    def __bool__(self) -> bool:
        return bool(self._anf_module)

    def __len__(self) -> int:
        return len(self._anf_module)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self._anf_module[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._anf_module[key] = value  # type: ignore[operator]

    def __delitem__(self, key: Any) -> None:
        del self._anf_module[key]  # type: ignore[operator]

    def _anf_options(self) -> tuple[bool, int]:
        return self._anf_variants.reporter.strict, self._anf_variants.reporter.loop_memory

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._anf_module, *self._anf_options())

    def __copy__(self) -> "CompiledModule":
        return CompiledModule(copy.copy(self._anf_module), *self._anf_options())

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        module = copy.deepcopy(self._anf_module, memo)
        twin = CompiledModule(module, *self._anf_options())
        twin._anf_variants.location = self._anf_variants.location
        return twin


def _passed_on(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(nn.Module, name))
    def method(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._anf_module, name)(*args, **kwargs)
        return self if result is self._anf_module else result

    return method


for _name, _member in vars(nn.Module).items():
    _is_ours = _name in vars(CompiledModule) or _name.startswith("__") or _name == "modules"
    if inspect.isfunction(_member) and not _is_ours:
        setattr(CompiledModule, _name, _passed_on(_name))


# Inside other compiled code, the user's module is simply compiled with it.


@intrinsic(CompiledModule.__call__)
def _call(m: Any, module: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.attribute(module, "_anf_module"), *args, **kwargs)


@intrinsic(_Forward.__get__)
def _forward(m: Any, _: _Forward, module: CompiledModule | None, kind: type) -> Any:
    return MISSING if module is None else m.attribute(m.attribute(module, "_anf_module"), "forward")
