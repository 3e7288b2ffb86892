"""Autograd's graph and its switches."""

import types
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

set_grad_enabled = torch._C._set_grad_enabled
# How many autograd nodes this thread has made.
autograd_time = torch._C._autograd._get_sequence_nr
CLASS_OF_CONTEXT = "_forward_cls"  # The attribute of a ctx that has its Function.


def time_of(node: Any) -> int:
    """What `autograd_time` gave just before the node was made."""
    return int(node._sequence_nr())


def saved_by(node: Any) -> list[Tensor]:
    """What a node keeps for backward, without the check of their versions."""
    fields = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [x for field in fields for x in (field if isinstance(field, tuple) else [field])]
    return [x.data for x in saved if isinstance(x.data, Tensor)]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_under_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def has_tangent(args: Sequence[Any]) -> bool:
    """Whether any is a dual tensor."""
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in args
    )


def forward_mode_on() -> AbstractContextManager[None]:
    return forward_ad._set_fwd_grad_enabled(True)


def outside_transforms() -> AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack()


_ONCE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def is_once_differentiable(backward: Any) -> bool:
    """Whether it is the wrapper that the decorator of that name puts round a backward."""
    return getattr(backward, "__code__", None) is _ONCE


# `Function.apply`, before it is bound to a class. From 2.14 on it is written in C.
_APPLY = vars(torch.autograd.Function)["apply"]
apply_function = getattr(_APPLY, "__func__", _APPLY)


def as_method(function: Any) -> Any:
    """A Function's `apply` as a method, whatever it is written in. Anything else as it is."""
    is_in_c = type(function) is types.BuiltinMethodType and apply_function is _APPLY
    if is_in_c and isinstance(function.__self__, torch.autograd.function.FunctionMeta):
        is_apply = function.__name__ == "apply"
        return types.MethodType(apply_function, function.__self__) if is_apply else function
    return function


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_user_function(grad_fn: Any) -> bool:
    """Whether a node is an autograd.Function's, other than those that torch.library generates."""
    python = isinstance(grad_fn, torch.autograd.function.BackwardCFunction)
    return python and not type(grad_fn).__name__.startswith("GeneratedBackwardFor")
