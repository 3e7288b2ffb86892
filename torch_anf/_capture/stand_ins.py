"""Learns what an operator gives by running its real kernel, on stand-ins for the fakes.

PyTorch's fake kernels are written in Python, and take a millisecond or more. On a few zeros the
real one takes microseconds, and its strides are eager's by definition.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.operators import Operator, tensors_in
from torch_anf._capture.trace import map_operands

_MOST_ELEMENTS = 1 << 14

# Like element-wise operators, these accept zeros, never warn, and give no more than they are given.
_HARMLESS = {
    *("sum", "sum.dim_IntList", "mean", "mean.dim", "amax", "amin", "max", "min", "cat", "stack"),
    *("_softmax", "_log_softmax", "native_layer_norm", "nll_loss_forward"),
}


def run_on_stand_ins(op: Operator, args: Sequence[Any]) -> Any:
    """The result, or None to leave the call to the fakes. They must have constant sizes."""
    fakes = tensors_in(args)
    if op.written or op.is_random or any(isinstance(x, _compat.Symbolic) for x in args):
        return None
    if not op.is_view and not ((op.is_pointwise or op.name in _HARMLESS) and _are_small(fakes)):
        return None

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        # A view reads no element, so it may have any size and device.
        memory = torch.zeros(_reach(x), dtype=x.dtype, device="meta" if op.is_view else "cpu")
        return memory.as_strided(x.shape, x.stride(), x.storage_offset())

    try:
        with _compat.below_modes():
            return op(*map_operands(stand_in, args))
    except Exception:  # Such as a division of ints by zero. The fakes will raise a real error.
        return None


def _are_small(fakes: list[Tensor]) -> bool:
    dimensions = itertools.zip_longest(*(x.shape[::-1] for x in fakes), fillvalue=1)
    return math.prod(map(max, dimensions)) <= _MOST_ELEMENTS and all(
        _compat.device_of(x).type == "cpu" and _reach(x) <= _MOST_ELEMENTS for x in fakes
    )


def _reach(x: Tensor) -> int:
    """How many elements its storage needs."""
    return int(x.storage_offset() + 1 + sum(max(n - 1, 0) * s for n, s in zip(x.shape, x.stride())))
