"""jacrev, jacfwd and hessian: a vmap of a pullback or of a jvp, over the rows of an identity."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._frontends.source.autograd import eager
from torch_anf._frontends.source.intrinsics.forward_mode import push_forward
from torch_anf._frontends.source.intrinsics.vmap import flatten, map_samples, unflatten
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import closure_intrinsic, compiled_as, intrinsic
from torch_anf._frontends.source.values import Intrinsic


def _real_leaves(m: Machine, tree: Any) -> tuple[list[Tensor], Any]:
    leaves, layout = flatten(m, tree)
    if not leaves or not all(isinstance(x, Tensor) and x.is_floating_point() for x in leaves):
        raise RuntimeError("a Jacobian is for real floating-point tensors")
    return leaves, layout


def _chosen(m: Machine, func: Any, argnums: Any, args: Any) -> tuple[Callable[..., Any], Any]:
    """The function of the chosen arguments alone, and those arguments."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    positions = [range(len(args))[number] for number in numbers]
    is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in flatten(m, args)[0])
    if is_complex or len(set(positions)) < len(positions):
        raise RuntimeError("a Jacobian's arguments are complex or repeated")

    def of_chosen(*chosen: Any) -> Any:
        given = dict(enumerate(args)) | dict(zip(positions, chosen))
        return m.call(func, *given.values())

    return of_chosen, tuple(args[i] for i in positions)


def _spans(tensors: Sequence[Tensor]) -> list[tuple[Any, Any]]:
    """Where each one's elements start among those of all, and how many they are."""
    counts = [x.numel() for x in tensors]
    return list(zip(itertools.accumulate(counts, initial=0), counts))


def _over_basis(
    m: Machine, function: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor], **options: Any
) -> Any:
    """Maps a function over the lists like `tensors` in which one element is 1, and the rest 0."""
    total = sum(x.numel() for x in tensors)

    def rows(x: Tensor, start: Any, count: Any) -> Tensor:
        identity = torch.eye(total, dtype=x.dtype, device=x.device)
        return identity.narrow(1, start, count).reshape(total, *x.shape)

    basis = [m.record(rows, (x, *span), {}) for x, span in zip(tensors, _spans(tensors))]
    return map_samples(m, function, (basis,), **options)


def _blocks(m: Machine, blocks: list[list[Tensor]], outputs: Any, inputs: Any, argnums: Any) -> Any:
    """From a row of blocks for each output to a tree of outputs, which holds trees of inputs."""
    rows = [unflatten(m, row, inputs) for row in blocks]
    return unflatten(m, [row if isinstance(argnums, tuple) else row[0] for row in rows], outputs)


def _by_rows(func: Any, argnums: Any, has_aux: Any, chunk_size: Any, args: Any) -> Any:
    return torch.func.jacrev(func, argnums, has_aux=has_aux, chunk_size=chunk_size)(*args)


@intrinsic(_by_rows)
def _record_by_rows(m: Machine, func: Any, *given: Any) -> Any:
    argnums, has_aux, chunk_size = m.fixed(given[:3])
    function, primals = _chosen(m, func, argnums, given[3])
    _, inputs = _real_leaves(m, primals)
    result, pullback = m.call(eager.pull_back, Intrinsic(function), primals, has_aux)
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("jacrev's function gave no aux")
    ys, outputs = _real_leaves(m, result[0] if has_aux else result)

    def row(douts: list[Tensor]) -> list[Any]:
        return flatten(m, m.call(pullback, douts)[0])[0]

    def block(rows: Tensor, y: Tensor, span: tuple[Any, Any]) -> Tensor:
        return rows.narrow(0, *span).reshape((*y.shape, *rows.shape[1:]))

    if len(ys) == 1 and not ys[0].dim():
        blocks = [row([m.run_torch(torch.ones_like, ys[0])])]
    else:
        stacked = _over_basis(m, row, ys, chunk_size=chunk_size)
        blocks = [[m.record(block, (x, *at), {}) for x in stacked] for at in zip(ys, _spans(ys))]
    jacobian = _blocks(m, blocks, outputs, inputs, argnums)
    return (jacobian, result[1]) if has_aux else jacobian


def _by_columns(func: Any, argnums: Any, has_aux: Any, randomness: Any, args: Any) -> Any:
    return torch.func.jacfwd(func, argnums, has_aux, randomness=randomness)(*args)


@intrinsic(_by_columns)
def _record_by_columns(m: Machine, func: Any, *given: Any) -> Any:
    argnums, has_aux, randomness = m.fixed(given[:3])
    function, primals = _chosen(m, func, argnums, given[3])
    xs, inputs = _real_leaves(m, primals)

    def column(tangents: list[Tensor]) -> Any:
        direction = unflatten(m, tangents, inputs)
        return push_forward(m, function, primals, direction, has_aux=bool(has_aux))[1:]

    def block(columns: Tensor, x: Tensor, span: tuple[Any, Any]) -> Tensor:
        return columns.narrow(0, *span).movedim(0, -1).reshape((*columns.shape[1:], *x.shape))

    stacked, *aux = _over_basis(m, column, xs, randomness=randomness)
    ys, outputs = flatten(m, stacked)
    if any(y.is_complex() for y in ys):
        raise RuntimeError("a Jacobian is for real tensors")
    blocks = [[m.record(block, (y, *at), {}) for at in zip(xs, _spans(xs))] for y in ys]
    jacobian = _blocks(m, blocks, outputs, inputs, argnums)
    if not has_aux:
        return jacobian
    extra, layout = flatten(m, aux[0])
    return jacobian, unflatten(m, [m.run_torch(Tensor.select, x, 0, 0) for x in extra], layout)


def _jacrev(func: Any, argnums: Any = 0, *, has_aux: Any = False, chunk_size: Any = None) -> Any:
    return lambda *args: _by_rows(func, argnums, has_aux, chunk_size, args)


def _jacfwd(func: Any, argnums: Any = 0, has_aux: Any = False, *, randomness: Any = "error") -> Any:
    return lambda *args: _by_columns(func, argnums, has_aux, randomness, args)


def _made_outside(record: Any, names: Sequence[str], m: Machine, closure: Any, *args: Any) -> Any:
    cells = dict(zip(closure.__code__.co_freevars, m.outside.attribute(closure, "__closure__")))
    return record(m, *(m.outside.variable(cells[name], name) for name in names), args)


intrinsic(torch.func.jacrev)(compiled_as(_jacrev))
intrinsic(torch.func.jacfwd)(compiled_as(_jacfwd))
closure_intrinsic(_compat.JACREV_CLOSURE)(
    functools.partial(_made_outside, _record_by_rows, _compat.JACREV_VARIABLES)
)
closure_intrinsic(_compat.JACFWD_CLOSURE)(
    functools.partial(_made_outside, _record_by_columns, _compat.JACFWD_VARIABLES)
)
