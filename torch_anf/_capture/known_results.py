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
from torch_anf._capture.stand_ins import run_on_stand_ins

MAX_ENTRIES = 50_000

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout)


class _Result(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    geometry: tuple[Any, ...]  # Its offset, sizes and strides.
    is_view: bool  # Of the first argument.


class _Unusual(Exception):
    """An argument that a key cannot stand for."""


_Known = _Result | Sequence[_Result] | str
_SAME = "the first argument itself"
_known: dict[Hashable, _Known] = {}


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
    if len(_known) >= MAX_ENTRIES:
        _known.clear()
    if (known := _known.get(key)) is not None:
        return _fakes_for(known, first)
    result = plain_result(op.name, args)
    if result is None and (known := _measure(op, args, first)) is not None:
        _known[key] = known
        return _fakes_for(known, first)
    if result is None:
        result = op(*args)
    if result is first:
        _known[key] = _SAME
    elif _is_usual(result):
        is_view = _compat.storage_id(result) == _compat.storage_id(first)
        if is_view or not (op.is_view or op.written or result.storage_offset()):
            _known[key] = _Result(
                result.dtype, _compat.device_of(result), _geometry(result), is_view
            )
    return result


def _measure(op: Operator, args: Sequence[Any], first: Tensor) -> _Known | None:
    real = run_on_stand_ins(op, args)
    parts = real if isinstance(real, list | tuple) else [real]
    if not all(isinstance(x, Tensor) and not (x.is_conj() or x.is_neg()) for x in parts):
        return None
    if not op.is_view and any(x.storage_offset() for x in parts):
        return None
    found = [_Result(x.dtype, _compat.device_of(first), _geometry(x), op.is_view) for x in parts]
    if isinstance(real, Tensor):
        return found[0]
    return found if isinstance(real, list) else tuple(found)


def _fakes_for(known: _Known, first: Tensor) -> Any:
    if isinstance(known, str):
        return first
    if isinstance(known, _Result):
        return _compat.fake_beside(first, *known)
    fakes = [_compat.fake_beside(first, *part) for part in known]
    return fakes if isinstance(known, list) else tuple(fakes)
