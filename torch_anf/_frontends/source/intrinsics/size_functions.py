"""Torch functions that would make a constant of a run-time size, written so that they do not.

PyTorch's own forms take plain ints, so each new size would be another recording.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import rewrites
from torch_anf._capture.operators import type_of
from torch_anf._frontends.source import numbers, operators
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.registry import Implementation, intrinsic
from torch_anf._frontends.source.values import MISSING


def _varies(m: Machine, number: Any) -> bool:
    return numbers.is_dynamic(number) and not m.can_pin(number)


def _is_varying_int(m: Machine, number: Any) -> bool:
    return numbers.kind_of(number) is int and _varies(m, number)


def _have_varying_sizes(*tensors: Any) -> bool:
    """False if any is no tensor, since PyTorch has the right words for that."""
    return all(isinstance(x, Tensor) for x in tensors) and any(map(_compat.has_symbols, tensors))


def _require_count(m: Machine, count: Any, message: str, least: int = 0) -> Any:
    """What torch takes for an int, once a run has checked that it is no less than `least`."""
    m.require(numbers.apply(m, operator.le, least, count), RuntimeError(message))
    _compat.assume((symbol := m.for_torch(count)) >= least)
    return symbol


intrinsic(torch.Size.numel)(lambda m, sizes: math.prod(sizes))


@intrinsic(Tensor.fill_diagonal_)
def _fill_diagonal(m: Machine, tensor: Tensor, fill_value: Any, wrap: Any = False) -> Any:
    if tensor.dim() != 2 or m.fixed(wrap) or isinstance(fill_value, Tensor):
        return MISSING
    m.run_torch(Tensor.fill_, m.run_torch(Tensor.diagonal, tensor), fill_value)
    return tensor


def _triangle_indices(keep: Any) -> Implementation:
    def implementation(m: Machine, row: Any, col: Any, offset: Any = 0, **where: Any) -> Any:
        if not any([_varies(m, row), _varies(m, col)]) or where.keys() - {"dtype", "device"}:
            return MISSING
        full = m.run_torch(torch.ones, (row, col), dtype=torch.bool, device=where.get("device"))
        pairs = m.run_torch(Tensor.nonzero, m.run_torch(keep, full, m.fixed(offset)))
        dtype = where.get("dtype") or torch.int64
        return m.run_torch(lambda: pairs.T.to(dtype).clone(memory_format=torch.contiguous_format))

    return implementation


intrinsic(torch.tril_indices)(_triangle_indices(Tensor.tril))
intrinsic(torch.triu_indices)(_triangle_indices(Tensor.triu))


@intrinsic(torch.arange)
def _arange(m: Machine, *bounds: Any, **options: Any) -> Any:
    """Up to a float that only a run gives, in whole steps."""
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1, None, None)[:3]
    dtype = options.get("dtype") or torch.get_default_dtype()
    if not options.get("dtype"):
        end = numbers.of_one_kind(m, end)
    is_whole = type(start) is int and type(step) is int and step > 0 and dtype.is_floating_point
    if (
        not is_whole
        or "step" in options
        or numbers.kind_of(end) is not float
        or not _varies(m, end)
    ):
        return MISSING
    is_ordered = numbers.apply(m, operator.le, start, end)
    m.require(is_ordered, RuntimeError("upper bound and lower bound inconsistent with step sign"))
    span = operators.binary(m, ast.Div, operators.binary(m, ast.Sub, end, start), step)
    count = numbers.symbol(m, numbers.apply(m, math.ceil, span))
    _compat.assume(count >= 0)
    return m.run_torch(
        torch.arange, start, start + count * step, step, **options | {"dtype": dtype}
    )


def _spaced(function: Callable[..., Tensor]) -> Implementation:
    """Records the operator for two steps, and then gives it the real number."""

    def implementation(m: Machine, *args: Any, **options: Any) -> Any:
        given = dict(zip(("start", "end", "steps", "base"), args))
        if len(given) < len(args) or given.keys() & options.keys() or "out" in options:
            return MISSING
        given |= options
        if not _is_varying_int(m, steps := given.pop("steps", None)):
            return MISSING
        steps = _require_count(m, steps, "number of steps must be non-negative")
        requires_grad = m.fixed(given.pop("requires_grad", False))
        sample = m.run_torch(function, steps=2, **given)
        call = m.recorder.operand(sample)
        with m.recorder.paused():
            result = sample.new_empty(steps)
        args = (*call.args[:2], m.recorder.operand(steps), *call.args[3:])
        m.recorder.bind(result, m.recorder.emit(call.op, args, type_of(result)))
        return m.run_torch(Tensor.requires_grad_, result) if requires_grad else result

    return implementation


intrinsic(torch.linspace)(_spaced(torch.linspace))
intrinsic(torch.logspace)(_spaced(torch.logspace))


def _frequencies(is_one_sided: bool) -> Implementation:
    def implementation(m: Machine, n: Any, d: Any = 1.0, **where: Any) -> Any:
        dtype, device = where.get("dtype") or torch.get_default_dtype(), where.get("device")
        if isinstance(d, Tensor) and not d.dim() and not d.requires_grad:
            d = numbers.item(m, d)
        if (
            numbers.kind_of(n) is not int
            or numbers.kind_of(d) not in (int, float)
            or not any([_varies(m, n), _varies(m, d)])
            or where.keys() - {"dtype", "device"}
            or not dtype.is_floating_point
        ):
            return MISSING

        def frequencies(n: int, d: float) -> Tensor:
            cycles = torch.arange(n // 2 + 1 if is_one_sided else n, device=device)
            if not is_one_sided:
                cycles = torch.where(2 * cycles < n, cycles, cycles - n)
            # As a tensor, so that a span of 0 gives inf and raises nothing.
            span = torch.full((), d, dtype=torch.float64) * n
            return cycles.to(dtype) * span.reciprocal()

        return m.run_torch(frequencies, _require_count(m, n, "n must be non-negative"), d)

    return implementation


intrinsic(torch.fft.fftfreq)(_frequencies(is_one_sided=False))
intrinsic(torch.fft.rfftfreq)(_frequencies(is_one_sided=True))


@intrinsic(F.one_hot, _compat.aten.one_hot, _compat.aten.one_hot.default)
def _one_hot(m: Machine, input: Any, num_classes: Any = -1) -> Any:
    if isinstance(num_classes, Tensor) and not num_classes.dim():
        num_classes = numbers.item(m, num_classes)
    is_long = isinstance(input, Tensor) and input.dtype == torch.int64
    if not is_long or numbers.kind_of(num_classes) is not int:
        return MISSING
    # The default asks for as many classes as there are.
    if m.static(numbers.apply(m, operator.eq, num_classes, -1), lightly=_varies(m, num_classes)):
        largest = numbers.item(m, m.run_torch(Tensor.max, input))
        num_classes = numbers.apply(m, operator.add, largest, 1)
    count = _require_count(m, num_classes, "there are no classes to encode", least=1)
    return m.run_torch(rewrites.one_hot, input, count)


@intrinsic(torch.combinations)
def _combinations(m: Machine, input: Any, r: Any = 2, with_replacement: Any = False) -> Any:
    if not _have_varying_sizes(input) or input.dim() != 1 or (r := m.fixed(r)) < 1:
        return MISSING
    precedes = operator.le if m.fixed(with_replacement) else operator.lt

    def are_in_order(x: Tensor) -> Tensor:
        positions = torch.arange(x.size(0), device=x.device)
        mask = torch.ones_like(positions, dtype=torch.bool)
        for _ in range(r - 1):
            mask = mask[..., None] & precedes(positions[:, None], positions)
        return mask

    chosen = m.run_torch(Tensor.nonzero, m.run_torch(are_in_order, input))
    return m.run_torch(lambda: input[chosen].contiguous())


@intrinsic(torch.take_along_dim, Tensor.take_along_dim)
def _take_along_dim(m: Machine, input: Any, indices: Any, dim: Any = None, **out: Any) -> Any:
    if out or not _have_varying_sizes(input, indices) or indices.dtype != torch.int64:
        return MISSING
    if (dim := m.fixed(dim)) is None:
        return m.run_torch(lambda x, i: x.view(-1).gather(0, i.view(-1)), input, indices)
    if input.dim() != indices.dim() or not -input.dim() <= dim < input.dim():
        return MISSING

    def take(x: Tensor, i: Tensor) -> Tensor:
        x, i = x.movedim(dim, -1), i.movedim(dim, -1)
        others = torch.broadcast_shapes(x.shape[:-1], i.shape[:-1])
        x, i = (part.expand(*others, -1).movedim(-1, dim) for part in (x, i))
        return x.gather(dim, i % x.size(dim))

    return m.run_torch(take, input, indices)


@intrinsic(torch.kron, Tensor.kron)
def _kron(m: Machine, input: Any, other: Any, **out: Any) -> Any:
    if out or not _have_varying_sizes(input, other):
        return MISSING

    def kron(a: Tensor, b: Tensor) -> Tensor:
        rank = max(a.dim(), b.dim())
        a, b = (x[(None,) * (rank - x.dim())] for x in (a, b))
        product = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
        return product.reshape([i * j for i, j in zip(a.shape, b.shape)])

    return m.run_torch(kron, input, other)


@intrinsic(torch.block_diag)
def _block_diag(m: Machine, *blocks: Any) -> Any:
    if not _have_varying_sizes(*blocks) or any(x.dim() > 2 for x in blocks):
        return MISSING

    def block_diag(*blocks: Tensor) -> Tensor:
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in blocks])
        matrices = [torch.atleast_2d(x).to(dtype) for x in blocks]
        widths = [x.size(1) for x in matrices]
        margins = [(sum(widths[:i]), sum(widths[i + 1 :])) for i in range(len(widths))]
        return torch.cat(list(map(F.pad, matrices, margins)))

    return m.run_torch(block_diag, *blocks)


@intrinsic(F.max_pool1d, torch.max_pool1d)
def _max_pool1d(m: Machine, input: Any, *args: Any, **options: Any) -> Any:
    """As pooling in two dimensions, over a height of one."""
    names = "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"
    given = dict(zip(names, args))
    if len(given) < len(args) or given.keys() & options.keys() or options.keys() - set(names):
        return MISSING
    given |= options
    if not _have_varying_sizes(input) or input.dim() not in (2, 3) or "kernel_size" not in given:
        return MISSING
    has_indices = m.fixed(given.pop("return_indices", False))
    rest = {name: m.fixed(x) for name, x in given.items() if name != "kernel_size"}
    is_dense = rest.get("padding", 0) == 0 and rest.get("dilation", 1) == 1
    if isinstance(kernel := given["kernel_size"], torch.SymInt) and is_dense:
        is_global = numbers.apply(m, operator.eq, kernel, input.size(-1))
        if rest.get("stride") is None and m.static(is_global):
            return m.run_torch(F.adaptive_max_pool1d, input, 1, has_indices)
    rest["kernel_size"] = m.fixed(kernel)
    for name in rest.keys() & names[:4]:
        if lengths := [rest[name]] if type(rest[name]) is int else rest[name]:
            rest[name] = [0 if name == "padding" else 1, *lengths]
    rows = m.run_torch(Tensor.unsqueeze, input, -2)
    pooled = m.run_torch(F.max_pool2d_with_indices, rows, **rest)
    values, indices = (m.run_torch(Tensor.squeeze, x, -2) for x in pooled)
    return (values, indices) if has_indices else values


@intrinsic(torch.einsum)
def _einsum(m: Machine, equation: Any, *operands: Any) -> Any:
    """The order of the products is chosen for this call's sizes, and is right for any."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(m.iterate(operands[0]))
    if not isinstance(equation, str) or len(operands) < 3:
        return MISSING
    if not all(isinstance(x, Tensor) for x in operands):
        return MISSING
    shapes = [tuple(map(_likely, x.shape)) for x in operands]
    path = m.run_python(_compat.contraction_path, equation, shapes)
    return m.run_torch(_compat.einsum_along, equation, operands, path=path)


def _likely(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    return int(size.node.hint) if size.node.has_hint() else 1  # This one goes with any other.
