"""The torch functions that are no mere operators."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._frontends.source import lists, numbers, operators, tensors
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import compiled_as, intrinsic
from torch_anf._frontends.source.values import MISSING, has_run


@intrinsic(torch.tensor)
def _tensor(m: Machine, data: Any, *args: Any, **options: Any) -> Any:
    if not m.arrays.is_from_outside(data):
        return tensors.from_data(m, torch.tensor, data, *args, **options)
    requires_grad = options.pop("requires_grad", False)
    made = m.run_torch(Tensor.clone, m.arrays.as_tensor(data, torch.tensor, *args, **options))
    return m.run_torch(Tensor.requires_grad_, made, requires_grad)


@intrinsic(torch.as_tensor)
def _as_tensor(m: Machine, data: Any, *args: Any, **options: Any) -> Any:
    if m.arrays.is_array(data):
        return m.arrays.as_tensor(data, torch.as_tensor, *args, **options)
    return tensors.from_data(m, torch.as_tensor, data, *args, **options)


@intrinsic(torch.asarray)
def _asarray(m: Machine, obj: Any, **options: Any) -> Any:
    if not isinstance(obj, Tensor | list | tuple) and not numbers.kind_of(obj):
        return MISSING
    return m.run_torch(torch.asarray, obj, **options)


intrinsic(torch.from_numpy)(lambda m, array: m.arrays.as_tensor(array, torch.from_numpy))
intrinsic(torch.is_tensor)(lambda m, obj: isinstance(obj, Tensor))
intrinsic(torch.Size)(lambda m, sizes=(): m.run_python(torch.Size, m.sizes(m.iterate(sizes))))
intrinsic(torch.sym_float)(compiled_as(float))
intrinsic(torch.sym_int)(compiled_as(int))
intrinsic(torch.sym_not)(compiled_as(operator.not_))
intrinsic(torch.sym_min)(compiled_as(min))
intrinsic(torch.sym_max)(compiled_as(max))


@intrinsic(torch.select, Tensor.select, _compat.aten.select.int)
def _select(m: Machine, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not numbers.is_dynamic(args[2]):
        return MISSING
    dim = m.fixed(args[1]) % args[0].dim()
    return tensors.item(m, args[0], (*[slice(None)] * dim, args[2]))


@intrinsic(*_compat.CHECKS)
def _check(m: Machine, condition: Any, message: Any = None) -> None:
    text = message if isinstance(message, str) else "a check has failed"
    m.require(operators.truth(m, condition), RuntimeError(text))


def _joining(join: Callable[..., Any]) -> Callable[..., Any]:
    def implementation(m: Machine, tensors: Any, dim: Any = 0, **rest: Any) -> Any:
        items = m.outside.contents(tensors) if type(tensors) is list else None
        return join(m, items, m.fixed(dim)) if has_run(items) and not rest else MISSING

    return implementation


intrinsic(torch.stack, _compat.aten.stack.default)(_joining(lists.stack))
intrinsic(torch.cat, torch.concat, _compat.aten.cat.default)(_joining(lists.cat))
