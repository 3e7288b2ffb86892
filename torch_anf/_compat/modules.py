"""The inside of nn.Module."""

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


def mark_as_parameter(fake: Any) -> Any:
    """As nn.Parameter does to a tensor whose class it cannot change."""
    fake._is_param = True
    return fake


def is_new_parameter(fake: torch.Tensor) -> bool:
    return "_is_param" in vars(fake)
