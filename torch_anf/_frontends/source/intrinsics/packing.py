"""Packed sequences, written as indexing, so that new lengths need no new recording.

A packed sequence holds the rows of each time step one after another, the longest sequence first.
`batch_sizes[t]` says how many sequences are still running at step `t`. ATen walks those numbers in
C++, which a fake tensor cannot follow. Malformed arguments are left to ATen, and to its errors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._frontends.source import numbers
from torch_anf._frontends.source.registry import intrinsic
from torch_anf._frontends.source.values import MISSING


def places(batch_sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The time step and the sequence that each row belongs to."""
    ends, positions = batch_sizes.cumsum(0), torch.arange(rows)
    times = torch.searchsorted(ends, positions, right=True)
    return times, positions - (ends - batch_sizes)[times]


def _is_count_vector(counts: Any) -> bool:
    is_tensor = isinstance(counts, Tensor)
    return is_tensor and counts.dim() == 1 and counts.dtype == torch.int64 and counts.is_cpu


def _descend_to_one(counts: Tensor) -> Tensor:
    return (counts > 0).all() & (counts > 0).any() & (counts.cummin(0)[0] == counts).all()


def _assume(m: Any, condition: Any, *args: Any) -> bool:
    """Its value in this call. A call that gives the other takes another variant."""
    return bool(m.static(numbers.item(m, m.call(condition, *args))))


def _fits(data: Tensor, batch_sizes: Tensor, states: Sequence[Tensor]) -> Tensor:
    fits = _descend_to_one(batch_sizes) & (batch_sizes.sum() == data.size(0))
    for state in states:
        fits = fits & (batch_sizes[:1].sum() == state.size(1))
    return fits


def is_packed(m: Any, data: Tensor, batch_sizes: Any, states: Sequence[Tensor]) -> bool:
    """Whether the two form a packed sequence, and each state has a row for each sequence."""
    return _is_count_vector(batch_sizes) and _assume(m, _fits, data, batch_sizes, states)


def _can_pack(xs: Tensor, lengths: Tensor) -> Tensor:
    has_one_each = torch.ones_like(lengths).sum() == xs.size(1)
    return _descend_to_one(lengths) & (lengths <= xs.size(0)).all() & has_one_each


def _pack(xs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    batch_sizes = (torch.arange(int(lengths[0]))[:, None] < lengths).sum(1)
    return xs[places(batch_sizes, int(lengths.sum()))].contiguous(), batch_sizes


@intrinsic(_compat.pack_padded_sequence)
def _pack_padded(m: Any, xs: Tensor, lengths: Any, batch_first: Any) -> Any:
    if not _is_count_vector(lengths) or xs.dim() < 2 or any(n == 0 for n in xs.shape[2:]):
        return MISSING
    xs = m.run_torch(Tensor.transpose, xs, 0, 1) if m.fixed(batch_first) else xs
    return m.call(_pack, xs, lengths) if _assume(m, _can_pack, xs, lengths) else MISSING


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, steps: int
) -> tuple[Tensor, Tensor]:
    count = int(batch_sizes[0])
    blank = data.new_full((steps, count, *data.shape[1:]), padding)
    padded = blank.index_put(places(batch_sizes, data.size(0)), data)
    lengths = (torch.arange(count)[:, None] < batch_sizes).sum(1)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _can_pad(data: Tensor, batch_sizes: Tensor, steps: int) -> Tensor:
    return _fits(data, batch_sizes, ()) & ((batch_sizes > 0).sum() <= steps)


@intrinsic(_compat.pad_packed_sequence)
def _pad_packed(
    m: Any, data: Tensor, batch_sizes: Any, batch_first: Any, padding: Any, steps: Any
) -> Any:
    if not _is_count_vector(batch_sizes) or not _assume(m, _can_pad, data, batch_sizes, steps):
        return MISSING
    return m.call(_pad, data, batch_sizes, batch_first, padding, steps)
