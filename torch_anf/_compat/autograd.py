"""Autograd's graph and its switches."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

set_grad_enabled = torch._C._set_grad_enabled


def is_under_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def nodes_behind(start: Sequence[Any]) -> Iterator[Any]:
    """The autograd nodes that these lead to, themselves included."""
    seen, todo = set(), list(start)
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [child for child, _ in node.next_functions]
            yield node


def leaves_behind(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of the leaves that these tensors' gradients would reach."""
    nodes = nodes_behind([tensor.grad_fn for tensor in tensors])
    found = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return found | {id(tensor) for tensor in tensors if tensor.requires_grad and tensor.is_leaf}


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_user_function(grad_fn: Any) -> bool:
    """Whether a node is an autograd.Function's, other than those that torch.library generates."""
    python = isinstance(grad_fn, torch.autograd.function.BackwardCFunction)
    return python and not type(grad_fn).__name__.startswith("GeneratedBackwardFor")
