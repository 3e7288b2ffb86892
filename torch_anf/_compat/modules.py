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


def call_with_hooks(module: Any, args: Any, kwargs: Any) -> Any:
    """A module's call, as the source front end compiles it."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = module.forward(*args, **kwargs)
    for key, hook in module._forward_hooks.items():
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result


_CALL = torch.nn.Module._call_impl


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


def mark_as_parameter(fake: Any) -> Any:
    """As nn.Parameter does to a tensor whose class it cannot change."""
    fake._is_param = True
    return fake


def is_new_parameter(fake: torch.Tensor) -> bool:
    return "_is_param" in vars(fake)
