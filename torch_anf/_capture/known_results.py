"""Remembers what operators give on fakes of constant sizes, from one recording to the next.

PyTorch's own cache of fake results costs several times as much as all else that a recorded call
does, and a body is recorded again and again until its types settle.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fake_results import plain_result
from torch_anf._capture.operators import Operator

MAX_ENTRIES = 50_000

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout)


class _Result(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    geometry: tuple[Any, ...]  # Its offset, sizes and strides.
    is_view: bool  # Of the first argument.


class _Unusual(Exception):
    """An argument that a key cannot stand for."""


_SAME = "the first argument itself"
_known: dict[Hashable, _Result | str] = {}


def _key(item: Any) -> tuple[Any, ...]:
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    if type(item) in _CONSTANTS or type(item) is torch.memory_format:
        return type(item), item
    if type(item) is torch.SymFloat:  # Such as a learning rate. No size can depend on it.
        return (torch.SymFloat,)
    if not _is_usual(item):
        raise _Unusual
    return item.dtype, _compat.device_of(item), _geometry(item)


def _is_usual(x: Any) -> bool:
    return _compat.is_blank_fake(x) and not (_compat.has_symbols(x) or x.is_conj() or x.is_neg())


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), tuple(x.shape), x.stride()


def result_of(op: Operator, args: Sequence[Any]) -> Any:
    """`op(*args)`, on fakes."""
    first = args[0] if args else None
    first = first[0] if isinstance(first, list | tuple) and first else first
    if op.is_custom or op.changes_metadata or op.sizes_from_data or not isinstance(first, Tensor):
        return op(*args)
    if not op.is_pointwise and any(type(x) is torch.SymFloat for x in args):
        return op(*args)
    try:
        key = op, torch.get_default_dtype(), _key(args)
    except _Unusual:
        return op(*args)
    known = _known.get(key)
    if isinstance(known, _Result):
        return _compat.fake_beside(first, *known)
    if known is _SAME:
        return first
    if (result := plain_result(op.name, args)) is None:
        result = op(*args)
    if len(_known) >= MAX_ENTRIES:
        _known.clear()
    if result is first:
        _known[key] = _SAME
    elif _is_usual(result):
        is_view = _compat.storage_id(result) == _compat.storage_id(first)
        if is_view or not (op.is_view or op.written or result.storage_offset()):
            _known[key] = _Result(
                result.dtype, _compat.device_of(result), _geometry(result), is_view
            )
    return result
