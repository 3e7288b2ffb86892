"""torch.func.jvp and dual tensors. Misuse raises a plain error, so that PyTorch makes the call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_anf import _compat
from torch_anf._capture.compiler import RecordingError
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.intrinsics.vmap import flatten, unflatten
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import Raised


def push_forward(
    m: Machine,
    function: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    has_aux: bool,
    strict: bool = False,
) -> tuple[Any, ...]:
    """jvp, for a function that Python itself can call."""
    xs, layout = flatten(m, primals)
    ts, other = flatten(m, tangents)
    if not isinstance(primals, tuple) or layout != other or not xs:
        raise RuntimeError("jvp's tangents do not fit its primals")
    record = functools.partial(m.record, kwargs={}, is_step=False)
    forward, unwrap = m.runner.tangents, m.runner.gradients.unwrap
    level = forward.enter_jvp()
    try:
        duals = [record(forward.make_dual, pair) for pair in zip(xs, ts)]
        result = function(*unflatten(m, duals, layout))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError("jvp's function gave no aux")
        ys, shape = flatten(m, result[0] if has_aux else result)
        extra, aux_shape = flatten(m, result[1] if has_aux else ())
        if not ys or not all(isinstance(y, Tensor) for y in (*ys, *extra)):
            raise RuntimeError("jvp's function gave what is no tensor")
        found = record(forward.of, (ys, strict))
        if any(tangent is None for tangent in found):
            raise RuntimeError("jvp's function ignores its inputs")
        trees = [(ys, shape), (found, shape), (extra, aux_shape)][: 2 + has_aux]
        results = [
            unflatten(m, [unwrap(y, level, False) for y in flat], form) for flat, form in trees
        ]
    except Raised as raised:
        raise RecordingError(f"code that raises {type(raised.error).__name__}") from None
    forward.exit_jvp()
    return tuple(results)


@intrinsic(torch.func.jvp)
def _jvp(
    m: Machine, func: Any, primals: Any, tangents: Any, *, strict: Any = False, has_aux: Any = False
) -> Any:
    options = {"has_aux": bool(m.fixed(has_aux)), "strict": bool(m.fixed(strict))}
    return push_forward(m, functools.partial(m.call, func), primals, tangents, **options)


@intrinsic(forward_ad.enter_dual_level)
def _enter_dual_level(m: Machine) -> int:
    if "jvp" in m.recorder.open_transforms:
        raise RuntimeError("a dual level inside another")
    return m.runner.tangents.enter_dual_level()


def _check_level(m: Machine, level: Any) -> None:
    """A tangent of the caller's level would neither enter nor leave the program."""
    if not m.runner.tangents.is_in_dual_level or m.fixed(level) not in (None, 0):
        raise Unsupported("a dual tensor")


@intrinsic(forward_ad.exit_dual_level)
def _exit_dual_level(m: Machine, *, level: Any = None) -> None:
    _check_level(m, level)
    m.runner.tangents.exit_dual_level()


@intrinsic(forward_ad.make_dual)
def _make_dual(m: Machine, tensor: Any, tangent: Any, *, level: Any = None) -> Any:
    _check_level(m, level)
    return m.record(m.runner.tangents.make_dual, flatten(m, (tensor, tangent))[0], {}, False)


@intrinsic(forward_ad.unpack_dual)
def _unpack_dual(m: Machine, tensor: Any, *, level: Any = None) -> Any:
    _check_level(m, level)
    m.outside.pin_sizes(tensor)
    pair = m.record(m.runner.tangents.unpack_dual, (tensor,), {"shows_none": True}, False)
    return m.new_instance(type(pair), pair)


@intrinsic(*_compat.DUAL_OPERATORS)
def _dual_operator(m: Machine, *args: Any, **kwargs: Any) -> Any:
    raise Unsupported("a dual tensor")
