"""What optimisers call that has no source. The optimisers themselves compile from theirs.

A `foreach` or `fused` function becomes the operators that it stands for, tensor by tensor, since
those fuse with each other and with the end of backward.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.profiler import record_function

from torch_anf import _compat
from torch_anf._capture.fallback import Split
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import Implementation, intrinsic
from torch_anf._frontends.source.values import MISSING, Raised, Restart

# The profiler sees a compiled call as a whole.
intrinsic(record_function.__enter__)(lambda m, label: label)
intrinsic(record_function.__exit__)(lambda m, label, *error: None)


@intrinsic(_compat.check_graph_capture)
def _check_graph_capture(m: Machine, optimizer: Any) -> None:
    if torch.accelerator.is_available() and m.outside.owns(optimizer):
        m.outside.result_of(_compat.check_graph_capture, optimizer)


@intrinsic(_compat.wrap_step)
def _wrap_step(m: Machine, optimizer: Any) -> Any:
    """A program cannot change a class. This change is made only once, so it is made now."""
    if _compat.has_wrapped_step(optimizer):
        return MISSING
    _compat.wrap_step(object.__new__(type(optimizer)))
    raise Restart


@intrinsic(_compat.LBFGS_STEP)
def _search(m: Machine, *args: Any, **kwargs: Any) -> None:
    """Its history grows with every step, so no program for one would serve the next.

    Python runs the search, and the closure is compiled by itself. See outlining/outliner.py.
    """
    raise Split("a step of L-BFGS")


@intrinsic(_compat.group_by_device_and_dtype)
def _group(m: Machine, columns: Any, with_indices: Any = False) -> Any:
    lists = [list(m.iterate(column)) for column in m.iterate(columns)]
    with m.recorder.paused():
        groups = m.run_python(_compat.group_by_device_and_dtype, lists, m.fixed(with_indices))
    for members, indices in groups.values():
        for made in (members, *members, indices):
            m.heap.born(made)
    return groups


# foreach


def _scaled_by_value(method: Any) -> Any:
    return lambda x, a, b, value=1: method(x, a, b, value=value)


def _norm(x: Tensor, ord: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)  # type: ignore[no-any-return]


# Where an item's operator is not the tensor's method of the same name.
_OF_ONE_ITEM: dict[str, Any] = {
    **{
        name: _scaled_by_value(getattr(Tensor, name))
        for name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_")
    },
    "maximum": Tensor.clamp_min,
    "maximum_": Tensor.clamp_min_,
    "minimum": Tensor.clamp_max,
    "minimum_": Tensor.clamp_max_,
    "norm": _norm,
    "pow": torch.pow,
}


def _mapped(name: str, of_one_item: Any) -> Implementation:
    def implementation(m: Machine, *args: Any, **kwargs: Any) -> Any:
        is_list = [isinstance(x, list | tuple) for x in args]
        # A tensor of factors has one for each item, where any other tensor is one for them all.
        has_factors = name.startswith("addc") and len(args) > 3 and isinstance(args[3], Tensor)
        if has_factors or not any(is_list) or not kwargs.keys() <= {"alpha", "value", "ord"}:
            return MISSING
        lists = {i: list(m.iterate(x)) for i, x in enumerate(args) if is_list[i]}
        if len(lengths := set(map(len, lists.values()))) > 1 or 0 in lengths:
            raise Raised(RuntimeError("lists of tensors must be of one length, and not empty"))
        rows = zip(*(lists.get(i) or itertools.repeat(x) for i, x in enumerate(args)))
        results = tuple(m.run_torch(of_one_item, *row, **kwargs) for row in rows)
        return args[0] if name.endswith("_") else results

    return implementation


for _function, _name in _compat.FOREACH.items():
    if _of_one_item := _OF_ONE_ITEM.get(_name) or getattr(Tensor, _name, None):
        intrinsic(_function)(_mapped(_name, _of_one_item))


# fused. These are compiled, as the user's own update would be.


def _adam(
    params: Any,
    grads: Any,
    means: Any,
    squares: Any,
    largest_squares: Any,
    steps: Any,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    is_decoupled: bool,
) -> None:
    rate = float(lr)
    for i, param in enumerate(params):
        grad, step = -grads[i] if maximize else grads[i], steps[i].item()
        if weight_decay != 0 and is_decoupled:
            param.mul_(1 - rate * weight_decay)
        elif weight_decay != 0:
            grad = grad + weight_decay * param
        means[i].lerp_(grad, 1 - beta1)
        square = squares[i].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if amsgrad:
            square = largest_squares[i].clamp_min_(square)
        scale = square.sqrt() / (1 - beta2**step) ** 0.5 + eps
        param.addcdiv_(means[i], scale, value=-rate / (1 - beta1**step))


def _adagrad(
    params: Any,
    grads: Any,
    sums: Any,
    steps: Any,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    for param, grad, total, step in zip(params, grads, sums, steps):
        grad = -grad if maximize else grad
        if weight_decay != 0:
            grad = grad + weight_decay * param
        rate = float(lr) / (1 + (step.item() - 1) * lr_decay)
        param.addcdiv_(grad, total.addcmul_(grad, grad).sqrt() + eps, value=-rate)


def _sgd(
    params: Any,
    grads: Any,
    velocities: Any,
    *,
    lr: Any,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
) -> None:
    for i, param in enumerate(params):
        grad = -grads[i] if maximize else grads[i]
        if weight_decay != 0:
            grad = grad + weight_decay * param
        if velocities:
            kept = grad if is_first_step else momentum * velocities[i] + (1 - dampening) * grad
            velocities[i].copy_(kept)
            grad = grad + momentum * kept if nesterov else kept
        param.sub_(grad, alpha=float(lr))


def _fused(
    update: Any,
    m: Machine,
    *lists: Any,
    grad_scale: Any = None,
    found_inf: Any = None,
    **options: Any,
) -> Any:
    """PyTorch's own kernel keeps a loss scale, dtypes that it widens, and a GPU's step counts."""
    floats = torch.float32, torch.float64
    is_plain = all(x.is_cpu and x.dtype in floats for x in m.iterate(lists[0]))
    if grad_scale is not None or found_inf is not None or not is_plain:
        return MISSING
    with torch.no_grad():
        return m.call(update, *lists, **options)


intrinsic(_compat.fused_adam)(functools.partial(_fused, _adam, is_decoupled=False))
intrinsic(_compat.fused_adamw)(functools.partial(_fused, _adam, is_decoupled=True))
intrinsic(_compat.fused_adagrad)(functools.partial(_fused, _adagrad))
intrinsic(_compat.fused_sgd)(functools.partial(_fused, _sgd))
