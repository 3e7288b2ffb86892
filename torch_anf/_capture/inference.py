"""The result type of an ATen call that C++ made up or met at new sizes, from fake tensors.

What is unknown becomes a symbol. Probing with numbers could agree by chance, as the size of
x[:2] does for any two probes above 1.
"""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_anf import _compat
from torch_anf._capture.operators import Operator, type_of

if TYPE_CHECKING:
    from torch_anf._C import TypeSpec


def infer(op: Operator, args: Sequence[Any]) -> "TypeSpec":
    shapes = _compat.OwnShapes()
    is_symbolic = has_unknown_strides = has_unknown_number = False

    def symbol(is_size: bool) -> torch.SymInt:
        nonlocal is_symbolic
        is_symbolic = True
        return _compat.unknown_int(shapes, is_size)

    def stand_in(arg: Any, declared: str) -> Any:
        nonlocal has_unknown_strides, has_unknown_number
        if isinstance(arg, list):
            return [stand_in(item, declared) for item in arg]
        if isinstance(arg, tuple):
            dtype, device, sizes, strides = arg
            sizes = [symbol(is_size=True) if size < 0 else size for size in sizes]
            if strides is not None:
                return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
            has_unknown_strides = True
            return torch.empty(sizes, dtype=dtype, device=device)
        if not isinstance(arg, type):
            return arg
        if declared == "SymIntType":
            return symbol(is_size=False)
        if declared not in ("TensorType", "NumberType", "FloatType"):
            raise TypeError(f"the type of {op.name} may depend on a run-time {arg.__name__}")
        has_unknown_number = True
        return arg(1)

    with _compat.faking(shapes), _compat.no_autocast(), torch.no_grad():
        fakes = [stand_in(arg, _element_kind(a.real_type)) for arg, a in zip(args, op.arguments)]
        if has_unknown_number and op.name.partition(".")[0] in ("arange", "range"):
            # Only in these does a Scalar decide a size.
            bounds = sum(not a.kwarg_only for a in op.arguments)
            result = op(*(type(bound)(1) for bound in fakes[:bounds]), *fakes[bounds:])
            return result.dtype, result.device, (-1,), None
        with _compat.symbolic_dispatch() if is_symbolic else contextlib.nullcontext():
            found = type_of(op(*fakes))
    return _without_strides(found) if has_unknown_strides else found


def _element_kind(declared: Any) -> str:
    while declared.kind() in ("OptionalType", "ListType"):
        declared = declared.getElementType()
    return str(declared.kind())


def _without_strides(found: "TypeSpec") -> "TypeSpec":
    if isinstance(found, list):
        return [_without_strides(item) for item in found]
    return (*found[:3], None) if isinstance(found, tuple) else found
