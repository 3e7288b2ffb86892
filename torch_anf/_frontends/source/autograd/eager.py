"""What the gradient transforms are built on, as Python runs it when a program falls back.

Inside compiled code, intrinsics/transforms.py takes the place of these functions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_anf import _compat
from torch_anf._capture.history import leaves_behind

Function = Callable[..., Any]


def check_primals(primals: Sequence[Any]) -> None:
    for x in primals:
        if not isinstance(x, Tensor) or not (x.is_floating_point() or x.is_complex()):
            kind = x.dtype if isinstance(x, Tensor) else "a value that is no tensor"
            raise RuntimeError(f"gradients are for floating-point tensors, not for {kind}")


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _compat.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


def pull_back(f: Function, primals: Any, has_aux: bool, weights: Sequence[Tensor] = ()) -> Any:
    """f(*primals), and a function from its dout to the gradients of the primals and the weights."""
    flat, layout = _compat.tree_flatten(primals)
    check_primals(flat)
    if _compat.is_under_transform() and not weights:
        out, back, *aux = torch.func.vjp(f, *primals, has_aux=has_aux)
        return (out, *aux) if has_aux else out, lambda dout: (back(dout), ())
    with torch.enable_grad():
        watched = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in flat]
        result = f(*_compat.tree_unflatten(watched, layout))
    ys, own = (
        _compat.tree_leaves(result[0] if has_aux else result),
        [x for x in watched if x.is_leaf],
    )

    def outer(y: Tensor) -> Tensor:
        """A history that leads only to our own leaves is none to the caller."""
        is_kept = torch.is_grad_enabled() and leaves_behind([y]).keys() - set(map(id, own))
        return y if is_kept else y.detach()

    def pullback(dout: Any) -> Any:
        live = [
            (y, d) for y, d in zip(ys, _compat.tree_leaves(dout), strict=True) if y.requires_grad
        ]
        xs = [*watched, *weights]
        found: Sequence[Tensor | None] = [None] * len(xs)
        if live:
            outputs, douts = zip(*live)
            found = torch.autograd.grad(
                outputs, xs, douts, True, torch.is_grad_enabled(), allow_unused=True
            )
        grads = [torch.zeros_like(x) if g is None else outer(g) for g, x in zip(found, xs)]
        return _compat.tree_unflatten(grads[: len(flat)], layout), tuple(grads[len(flat) :])

    return map_tensors(outer, result), pullback


def recomputed(f: Function, *args: Any) -> Any:
    return checkpoint(f, *args, use_reentrant=False)
