"""The gradient rules that users give, and what they mean outside compiled code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

REGISTERED: dict[Any, Function] = {}  # From an operator to its rule.


class BadRule(TypeError):
    """Falling back would only put this off until backward."""


def checked_gradients(name: str, gradients: Any, inputs: Sequence[Any]) -> Any:
    if not isinstance(gradients, tuple | list) or len(gradients) != len(inputs):
        raise BadRule(f"the rule {name} must give a tuple of {len(inputs)} gradients")
    for position, (gradient, x) in enumerate(zip(gradients, inputs)):
        if gradient is None or not isinstance(x, Tensor) or not x.requires_grad:
            continue
        if not isinstance(gradient, Tensor) or (gradient.shape, gradient.dtype) != (
            x.shape,
            x.dtype,
        ):
            raise BadRule(
                f"the rule {name} must give input {position} a {x.dtype} of shape {tuple(x.shape)}"
            )
    return gradients


class Ruled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, f: Function, rule: Function, *args: Any) -> Any:
        out = f(*args)
        ctx.rule, ctx.is_tuple, ctx.count = rule, isinstance(out, tuple), len(args)
        values = [*args, *(out if ctx.is_tuple else [out])]
        ctx.others = [None if isinstance(x, Tensor) else x for x in values]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in values))
        return out

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> Any:
        values = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others)]
        args, outs = values[: ctx.count], tuple(values[ctx.count :])
        found = ctx.rule(*args, *((outs, douts) if ctx.is_tuple else (outs[0], douts[0])))
        name = getattr(ctx.rule, "__name__", type(ctx.rule).__name__)
        return None, None, *checked_gradients(name, found, args)


def with_rule(f: Function, rule: Function, *args: Any) -> Any:
    return Ruled.apply(f, rule, *args)
