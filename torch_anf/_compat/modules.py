"""The inside of nn.Module."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import torch

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global{table}") for table in FORWARD_HOOKS + BACKWARD_HOOKS
)


def call_with_hooks(module: Any, args: Any, kwargs: Any, forward: Any = None) -> Any:
    """A module's call with its forward hooks, in a form that can be compiled."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = (module.forward if forward is None else forward)(*args, **kwargs)
    for key, hook in module._forward_hooks.items():
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result


_CALL = torch.nn.Module._call_impl


def call_methods(module: Any) -> tuple[Any, Any]:
    """Those by which a class can change what a call does."""
    return type(module).__call__, type(module)._call_impl


def has_only_forward_hooks(module: Any) -> bool:
    """Whether `call_with_hooks` runs all of them."""
    return not (module._backward_hooks or module._backward_pre_hooks or any(GLOBAL_HOOKS))


def call_is_forward(module: Any) -> bool:
    """Whether no hook or tracer comes between the two."""
    if module._forward_hooks or module._forward_pre_hooks or torch._C._get_tracing_state():
        return False
    return has_only_forward_hooks(module)


def call_with_forward(module: Any, forward: Callable[..., Any]) -> Any:
    """A module's call, with all its hooks, in which `forward` takes the place of its own."""
    if type(module)._call_impl is not _CALL or module._compiled_call_impl:
        return module
    return functools.partial(_call_taking_forward(), forward, module)


@functools.cache
def _call_taking_forward() -> Any:
    """PyTorch's own function, compiled again with one more parameter."""
    lines, first = inspect.getsourcelines(_CALL)
    text = "\n" * (first - 1) + textwrap.dedent("".join(lines))
    text = text.replace("(self,", "(forward, /, self,", 1).replace("self.forward", "forward", 1)
    made: dict[str, Any] = {}
    exec(compile(text, _CALL.__code__.co_filename, "exec"), _CALL.__globals__, made)
    return made[_CALL.__name__]


def give_parametrized_class(module: torch.nn.Module) -> None:
    """A subclass of its own, to which `register_parametrization` adds a property."""
    torch.nn.utils.parametrize._inject_new_class(module)


def mark_as_parameter(fake: Any) -> Any:
    """As nn.Parameter does to a tensor whose class it cannot change."""
    fake._is_param = True
    return fake


def is_new_parameter(fake: torch.Tensor) -> bool:
    return "_is_param" in vars(fake)
