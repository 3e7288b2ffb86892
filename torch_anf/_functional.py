"""Gradient transforms and users' rules. Inside compiled code they are compiled with it."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_anf import _compat
from torch_anf._capture.fallback import Reporter, describe
from torch_anf._capture.user_rules import REGISTERED, with_rule
from torch_anf._frontends.source.autograd.eager import map_tensors, pull_back, recomputed
from torch_anf._frontends.source.function import Variants
from torch_anf._frontends.source.registry import compiled_as, intrinsic

Function = Callable[..., Any]


def value_and_grad(
    f: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Function:
    """A function that gives `(value, grads)`, or `((value, aux), grads)` with `has_aux`."""

    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        return run_compiled(f, _value_and_grad, f, argnums, has_aux, args, kwargs)

    return with_gradient


def _value_and_grad(f: Function, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    positions = argnums if isinstance(argnums, tuple) else (argnums,)

    def of_chosen(*chosen: Any) -> Any:
        given = list(args)
        for position, value in zip(positions, chosen):
            given[position] = value
        return f(*given, **kwargs)

    result, pullback = pull_back(of_chosen, tuple(args[i] for i in positions), has_aux)
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor) or value.dim() > 0:
        raise RuntimeError("grad needs a function whose result is a scalar tensor. Use vjp instead")
    grads = pullback(torch.ones_like(value))[0]
    return result, grads if isinstance(argnums, tuple) else grads[0]


def grad(f: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Function:
    """A function that gives f's gradient, as torch.func.grad does."""

    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, grads = value_and_grad(f, argnums, has_aux)(*args, **kwargs)
        return (grads, result[1]) if has_aux else grads

    return gradient


def grad_and_value(
    f: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Function:
    return lambda *args, **kwargs: value_and_grad(f, argnums, has_aux)(*args, **kwargs)[::-1]


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`(out, pullback)` or `(out, pullback, aux)`, as torch.func.vjp gives."""
    result, pullback = pull_back(_compiled(f), primals, has_aux)

    def inputs_pullback(dout: Any) -> Any:
        return pullback(dout)[0]

    return (result[0], inputs_pullback, result[1]) if has_aux else (result, inputs_pullback)


def _compiled(f: Function) -> Function:
    return lambda *args: run_compiled(f, f, *args)


class GradOperation:
    """Makes gradient functions: of the first input, of all inputs, of weights, or of both."""

    def __init__(
        self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False
    ) -> None:
        self.get_all = get_all
        self.get_by_list = get_by_list
        self.sens_param = sens_param

    def __call__(self, f: Function, weights: Sequence[Tensor] | None = None) -> Function:
        if self.get_by_list and weights is None:
            raise TypeError("GradOperation(get_by_list=True) needs the weights")
        listed = list(weights or ()) if self.get_by_list else []
        return lambda *args: run_compiled(f, self._gradients, f, listed, args)

    def _gradients(self, f: Function, weights: Sequence[Tensor], args: Any) -> Any:
        inputs = args[:-1] if self.sens_param else args
        count = len(inputs) if self.get_all else 0 if self.get_by_list else 1
        out, pullback = pull_back(lambda *x: f(*x, *inputs[count:]), inputs[:count], False, weights)
        dinputs, dweights = pullback(
            args[-1] if self.sens_param else map_tensors(torch.ones_like, out)
        )
        if self.get_by_list:
            return (dinputs, dweights) if self.get_all else dweights
        return dinputs if self.get_all else dinputs[0]


def stop_gradient(tree: Any) -> Any:
    """The tree with each tensor detached."""
    return map_tensors(Tensor.detach, tree)


def recompute(f: Function) -> Function:
    """f, with its intermediate values computed again in backward and not saved."""
    return lambda *args, **kwargs: run_compiled(
        f, recomputed, functools.partial(f, **kwargs), *args
    )


def with_bprop(f: Function, rule: Function) -> Function:
    """f, with the gradients that `rule(*inputs, out, dout)` gives."""
    return lambda *args: run_compiled(rule, with_rule, f, rule, *args)


def register_bprop(op: Any) -> Callable[[Function], Function]:
    """Makes `rule(*inputs, out, dout)` the gradient of a custom operator, compiled or on a tape."""
    if not _compat.is_custom(op):
        raise TypeError(
            f"register_bprop takes an operator from torch.ops that is not ATen's, not {op!r}"
        )

    def register(rule: Function) -> Function:
        REGISTERED[_compat.only_overload(op)] = rule
        return rule

    return register


# Outside compiled code

_MAX_KINDRED = 256  # Caches for the closures of one piece of code.

_variants: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run_compiled(key: Function, function: Function, *args: Any) -> Any:
    """Compiles function(*args). Keys made of the same code share what has been compiled."""
    first, *rest = _code_behind(key)
    table = _variants.setdefault(first, {})
    # Ids keep nothing alive. One that is used again only makes two programs share a cache.
    kind = id(getattr(function, "__code__", None)), *map(id, rest)
    if (variants := table.get(kind)) is None:
        if len(table) >= _MAX_KINDRED:
            table.pop(next(iter(table)), None)
        variants = table[kind] = Variants(*describe(key), Reporter(strict=False))
    return variants.call(function, args, {})


def _code_behind(key: Function) -> list[Any]:
    """A callable's code, and that of each callable that it holds, as `grad(f)` holds `f`."""
    found: dict[int, Any] = {}
    todo = [key]
    for item in todo:
        if isinstance(item, functools.partial):
            todo += [item.func, *filter(callable, (*item.args, *item.keywords.values()))]
        elif isinstance(item, types.MethodType):
            todo.append(item.__func__)
        elif not isinstance(item, types.FunctionType):
            is_itself = isinstance(item, types.BuiltinFunctionType) or (
                item is key and isinstance(item, nn.Module)
            )
            found[id(item)] = item if is_itself else type(item)
        elif id(item) not in found:
            found[id(item)] = item.__code__
            todo += filter(callable, map(_contents, item.__closure__ or ()))
    return list(found.values())


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is empty.
        return None


# Inside compiled code

intrinsic(run_compiled)(lambda m, key, function, *args: m.call(function, *args))
intrinsic(torch.func.grad)(compiled_as(grad))
intrinsic(_compat.GRAD_CALL)(
    lambda m, f, argnums, has_aux, args, kwargs: m.call(
        _value_and_grad, f, argnums, has_aux, args, kwargs
    )[::-1]
)
intrinsic(torch.func.vjp)(compiled_as(vjp))
intrinsic(torch.func.grad_and_value)(compiled_as(grad_and_value))
