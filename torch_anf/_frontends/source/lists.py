"""Lists whose length is known only at run time."""

from operator import add, gt, le, lt, mul
from typing import Any

import torch
from torch import Tensor

from torch_anf._capture.operators import type_of
from torch_anf._frontends.source import numbers
from torch_anf._frontends.source.joiner import Joiner
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.patterns import TensorLeaf, bind_opaque, bundle, make_join
from torch_anf._frontends.source.values import Number, Run


def run_length(m: Machine, run: Run) -> Number:
    return Number(m.recorder.emit("list_size", [run.value], int), int)


def length(m: Machine, items: list[Any]) -> Any:
    size = run_length(m, items[0])
    return numbers.apply(m, add, size, len(items) - 1) if len(items) > 1 else size


def wrapped(m: Machine, index: Any, size: Any, error: BaseException) -> Any:
    """An index counted from the front, once it is known to be in range."""
    is_negative = numbers.apply(m, lt, index, 0)
    index = numbers.apply(m, add, index, numbers.apply(m, mul, is_negative, size))
    is_inside = numbers.apply(
        m, mul, numbers.apply(m, le, 0, index), numbers.apply(m, lt, index, size)
    )
    m.require(is_inside, error)
    return index


def run_item(m: Machine, run: Run, index: Any) -> Any:
    index = wrapped(m, index, run_length(m, run), IndexError("list index out of range"))
    sample = run.sample
    kind: Any = sample if isinstance(sample, type) else (*type_of(sample)[:3], None)  # type: ignore[index]
    entries = m.recorder.emit("list_get", [run.value, numbers.operand(m, index), 1], [kind])
    value = m.recorder.emit("getitem", [entries, 0], kind)
    if isinstance(sample, type):
        return Number(value, sample)
    return bind_opaque(m, bundle(m, run.site, [sample]), value)  # type: ignore[arg-type]


def item(m: Machine, items: list[Any], index: Any) -> Any:
    run, tail = items[0], items[1:]
    if isinstance(index, int) and index < 0:
        return tail[index] if -index <= len(tail) else run_item(m, run, index + len(tail))
    if tail:
        run = Joiner(m, run.site).as_run(items)
    return run_item(m, run, index)


def stack_run(m: Machine, run: Run, dim: int) -> Tensor:
    sample = run.sample
    if not isinstance(sample, Tensor):
        raise m.hints.unstage(run.site)
    dim %= sample.dim() + 1
    sizes = list(sample.shape)
    operands = [m.recorder.operand(size) for size in sizes]
    operands.insert(dim, run_length(m, run).value)
    sizes.insert(dim, None)  # type: ignore[arg-type]
    m.recorder.use(sample)
    leaf = TensorLeaf(sample.dtype, sample.device, sizes, sample.requires_grad)
    with m.recorder.paused():
        # Stacking copies, so the result shares the sample's history but not its memory.
        fake = make_join(m, run.site, [leaf], [[sample]]).outputs[0].clone()
    value = m.recorder.emit("list_stack", [run.value, dim, operands], type_of(fake))
    return bind_opaque(m, fake, value)


def _has_items(m: Machine, items: list[Any], error: type[Exception]) -> bool:
    """Whether there is a run to stack. Without one, the rest of the list must do."""
    has_items = numbers.apply(m, gt, run_length(m, items[0]), 0)
    if len(items) > 1:
        return bool(m.static(has_items))
    m.require(has_items, error("expected a non-empty list of Tensors"))
    return True


def stack(m: Machine, items: list[Any], dim: int) -> Any:
    parts = [stack_run(m, items[0], dim)] if _has_items(m, items, RuntimeError) else []
    if len(items) > 1:
        parts.append(m.run_torch(torch.stack, items[1:], dim))
    return m.run_torch(torch.cat, parts, dim) if len(parts) > 1 else parts[0]


def cat(m: Machine, items: list[Any], dim: int) -> Any:
    run, parts = items[0], items[1:]
    if not isinstance(run.sample, Tensor) or not run.sample.dim():
        raise m.hints.unstage(run.site)
    dim %= run.sample.dim()
    if _has_items(m, items, ValueError):
        parts.insert(0, m.run_torch(Tensor.flatten, stack_run(m, run, dim), dim, dim + 1))
    return m.run_torch(torch.cat, parts, dim) if len(items) > 1 else parts[0]


def rows(m: Machine, run: Run) -> Tensor | None:
    """The items as one tensor, unless there are none."""
    return stack_run(m, run, 0) if m.static(numbers.apply(m, gt, run_length(m, run), 0)) else None
