"""Writes through `.data`, which eager allows even to a tensor that it has saved for backward.

Its gradient then sees the new value. In the IR a write makes a new value and leaves the old one, so
such a write is left to Python.
"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture import history
from torch_anf._capture.fallback import Reporter, Unsupported
from torch_anf._frontends.source.machine import Machine

_CONSTRUCT = "a write through `.data` to what backward reads"


def has_refused_write(m: Machine, reporter: Reporter) -> bool:
    """For a part of a program, which cannot see what the parts before it have saved."""
    return any((_CONSTRUCT, location) in reporter.warned for location in m.data_reads.values())


def _are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether two views surely share no element, as different columns of a table don't."""
    if a.dtype != b.dtype:
        return False
    periods = {x for x in (*a.stride(), *b.stride()) if isinstance(x, int) and x > 1}
    for period in (*periods, sys.maxsize):
        first, second = _places(a, period), _places(b, period)
        if first and second and (first.stop <= second.start or second.stop <= first.start):
            return True
    return False


def _places(view: Tensor, period: int) -> range | None:
    """Where its elements may lie, modulo the period."""
    offset: object = view.storage_offset()
    if not isinstance(offset, int):
        return None
    last = first = offset % period
    for size, stride in zip(view.shape, view.stride()):
        if isinstance(stride, int) and stride % period == 0:
            continue
        if not isinstance(stride, int) or not isinstance(size, int):
            return None
        last += (size - 1) * stride
    return range(first, last + 1) if last < period else None


def _refusal(m: Machine, storage: int) -> Unsupported:
    refusal = Unsupported(_CONSTRUCT)
    refusal.location = m.data_reads[storage]
    return refusal


def _check_views(m: Machine, targets: Sequence[Tensor], end: int | None) -> None:
    """Refuses one that comes before a gradient for a view of the same memory.

    On our fakes it bumps the version. That gives the view a new history, and hides its readers.
    """
    written = {_compat.storage_id(x.tensor) for x in m.recorder.written[:end]}
    for x in targets:
        storage = _compat.storage_id(x)
        if storage in written and storage in m.data_reads and _compat.is_view(x) and x.grad_fn:
            raise _refusal(m, storage)


def check(m: Machine, results: Sequence[Tensor]) -> None:
    """Refuses one that comes between a node's saving and a gradient that passes that node."""
    written, inner = m.recorder.written, m.runner.gradients
    if not any(_compat.storage_id(x.tensor) in m.data_reads for x in written):
        return
    _check_views(m, results if len(results) > 1 else (), None)
    for call, (request, _, _) in inner.taken.items():
        _check_views(m, request.xs, inner.writes_before[call])
    # Each with the count of writes before it. An optimiser's come just after its gradient.
    gradients: list[tuple[Any, int | None]] = [(history.edges_of(results), None)]
    gradients += [(ys, inner.writes_before[call]) for call, (_, ys, _) in inner.taken.items()]
    for edges, end in gradients:
        writes = [x for x in written[:end] if _compat.storage_id(x.tensor) in m.data_reads]
        nodes = {node for node, _ in history.edges_behind(edges)}
        saved = [(node, x) for node in nodes for x in _compat.saved_by(node)]
        for node, tensor in saved:
            storage, start = _compat.storage_id(tensor), _compat.time_of(node)
            for write in writes:
                if _compat.storage_id(write.tensor) != storage:
                    continue
                if storage not in m.indexed_storages and _are_apart(tensor, write.tensor):
                    continue
                # In a loop, the next trip's write to older memory comes after all of this one.
                memory = m.recorder.memory(write.tensor)
                recurs = any(memory.join or memory.birth < x for x in write.loop_starts)
                if start < write.autograd_time or (recurs and end is None):
                    raise _refusal(m, storage)
