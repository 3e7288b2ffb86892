"""NumPy arrays. NumPy computes with them as the program is recorded, so their values are constants.

An array from outside is compared with its old values on every call, and is never written. A tensor
made from the program's own array is a copy, which is wrong if one is written and the other is read.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.fallback import Unsupported
from torch_anf._frontends.source.guarded_inputs import GuardedInputs
from torch_anf._frontends.source.state import State
from torch_anf._frontends.source.values import MISSING, Raised


@dataclass
class _Copy:
    """A tensor that would share its array's memory in eager."""

    tensor: Tensor
    array: Any
    contents: bytes
    is_array_read: bool


class Arrays:
    def __init__(self, m: State, outside: GuardedInputs) -> None:
        self._m = m
        self._outside = outside
        self._values: dict[int, Any] = {}  # Read-only copies of the arrays from outside.
        self._inputs = 0  # The tensors that are views of arrays from outside.
        self._copies: list[_Copy] = []
        self._results: list[Any] = []

    def is_array(self, thing: Any) -> bool:
        numpy = sys.modules.get("numpy")
        return numpy is not None and isinstance(thing, numpy.ndarray)

    def is_from_outside(self, thing: Any) -> bool:
        return self.is_array(thing) and self._outside.owns(thing)

    def _overlap(self, a: Any, b: Any) -> bool:
        return bool(sys.modules["numpy"].may_share_memory(a, b))

    def values(self, array: Any) -> Any:
        """What NumPy computes with in its place."""
        if array.dtype.hasobject or type(array) is not sys.modules["numpy"].ndarray:
            raise Unsupported("a NumPy array of objects, or of a subclass")
        if not self._outside.owns(array):
            for copy in self._copies:
                copy.is_array_read |= self._overlap(array, copy.array)
            return array
        if id(array) not in self._values:
            self._outside.pin_result(_facts, array)
            self._values[id(array)] = array.copy(order="K")
            self._values[id(array)].flags.writeable = False
        return self._values[id(array)]

    def compute(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function on plain values. It may write to arrays among them, as by `out=`."""
        m = self._m
        given = filter(self.is_array, _compat.tree_leaves((args, kwargs))) if m.regions else ()
        before = [(array, array.tobytes()) for array in given]
        try:
            result = m.run_python(function, *args, **kwargs)
        except Raised as raised:
            if self._values and "read-only" in str(raised.error):
                raise Unsupported("a write to a NumPy array from outside") from None
            raise
        if isinstance(result, str):
            self.note_shown((args, kwargs))
        if any(array.tobytes() != contents for array, contents in before):
            raise m.hints.unstage(m.regions[-1])  # The journal cannot undo it.
        return result

    def note_shown(self, value: Any) -> None:
        """The text of an array, or of a scalar of NumPy's, depends on the print options."""
        if any(type(x).__module__ == "numpy" for x in _compat.tree_leaves(value)):
            self._outside.pin_result(_print_options)

    def as_tensor(self, array: Any, function: Any, *args: Any, **options: Any) -> Any:
        """torch.from_numpy or torch.as_tensor, which share the array's memory if they can."""
        m = self._m
        if self.is_from_outside(array):
            share, self._inputs = _sharer(self._inputs), self._inputs + 1
            with _compat.without_modes():
                slot = self._outside.slot_for_result(share, self._outside.slot_of(array))
            if (tensor := self._outside.read(slot)) is not MISSING:
                return m.run_torch(torch.as_tensor, tensor, *args, **options)
        values = self.values(array)
        tensor = m.run_torch(function, values, *args, **options)
        is_held = not values.flags.writeable or any(
            self._overlap(values, copy.array) for copy in self._copies
        )
        self._copies.append(_Copy(tensor, values, values.tobytes(), is_held))
        return tensor

    def note_result(self, value: Any) -> None:
        """Each call gets a copy of it, which must then be all that reaches that memory."""
        if not self.is_array(value):
            return
        others = [x for x in self._results if x is not value] + [x.array for x in self._copies]
        if not value.flags.writeable or any(self._overlap(value, other) for other in others):
            raise Unsupported("a NumPy array that shares its memory and outlives the call")
        self._results.append(self.values(value))

    def finish(self) -> None:
        m = self._m
        for copy in self._copies:
            is_written = m.recorder.may_be_written_since(copy.tensor, 0)
            if (is_written and copy.is_array_read) or copy.array.tobytes() != copy.contents:
                raise Unsupported("a write to memory that a tensor and a NumPy array share")
        for given in self._outside.inputs if self._values else ():
            # PyTorch cannot resize the memory that NumPy has seen.
            is_shared = (
                isinstance(given.real, Tensor) and not given.real.untyped_storage().resizable()
            )
            if is_shared and m.recorder.is_written(given.value):
                raise Unsupported(
                    "a write to an array's memory, in code that reads arrays with NumPy"
                )


def _print_options(_: object) -> Any:
    return sys.modules["numpy"].get_printoptions()


def _facts(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides, array.tobytes()


@functools.cache
def _sharer(count: int) -> Callable[[Any], Any]:
    """The reader calls a function only once for an array, and each use needs its own tensor."""

    def share(array: Any) -> Any:
        try:
            return torch.from_numpy(array) if array.flags.writeable else MISSING
        except (TypeError, ValueError):
            return MISSING

    return share
