"""Finds where a program could tell that a tensor's strides are not the ones that eager gives it.

The fakes' strides are wrong in two places. After a staged branch or loop, every tensor is taken to
be contiguous. And a size that depends on data is taken to be at least 2, though a transposed matrix
of one row is contiguous too. Few things can tell: asking for the strides, the order in which draws
fill a tensor, whether `contiguous` or `reshape` has copied, and whether `view` raises.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_anf import _compat
from torch_anf._capture.assumptions import depends_on_data
from torch_anf._capture.fallback import Location
from torch_anf._frontends.source.identity import JoiningRecorder
from torch_anf._frontends.source.values import Restart, StagingHints

_READ_STRIDES = {"is_contiguous", "stride", "as_strided", "as_strided_", "as_strided_scatter"}
_MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}


class _MaybeCopy(NamedTuple):
    operand: Tensor
    result: Tensor
    location: Location


class Layouts:
    def __init__(
        self, recorder: JoiningRecorder, hints: StagingHints, decide: Callable[[Any], Any]
    ) -> None:
        self._recorder = recorder
        self._hints = hints
        self._decide = decide
        self._read: list[Tensor] = []
        self._copies: list[_MaybeCopy] = []
        self.results: Sequence[Tensor] = ()  # What the caller gets, once that is known.

    def call(self, function: Any, args: Sequence[Any], kwargs: Any, is_tried: bool) -> Any:
        """Calls a torch function, and notes what it makes of its first argument's strides.

        `is_tried` says that a handler would see its error.
        """
        name = getattr(function, "__name__", "")
        if name == "view" and args and isinstance(args[0], Tensor):
            self._read += [args[0]] * is_tried
            return self._view(function, args, kwargs)
        may_copy = name in _MAY_COPY or (name == "to" and "memory_format" in kwargs)
        if not (may_copy or name in _READ_STRIDES) or not args or not isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        tensor, location = args[0], self._recorder.location
        if location in self._hints.decided or not may_copy:
            self._decide_small_sizes(tensor)
        result = function(*args, **kwargs)
        if may_copy:
            self._copies.append(_MaybeCopy(tensor, result, location))
        else:
            self._read.append(tensor)
        return result

    def _view(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, ValueError):
            if site := self._recorder.blame_for_layout(args[0]):  # Eager's strides may allow it.
                raise self._hints.peel_first(site) from None
            raise

    def _decide_small_sizes(self, tensor: Tensor) -> None:
        if _compat.is_surely_contiguous(tensor):
            return
        for size in filter(depends_on_data, tensor.shape):
            is_large = self._decide(size >= 2)
            _compat.assume(size >= 2 if is_large else size == self._decide(size))

    def check(self) -> None:
        """Restarts the recording if any of this may have gone otherwise in eager."""
        recorder, hints = self._recorder, self._hints
        written = {id(recorder.memory(tensor)) for tensor, *_ in recorder.written}
        returned = {id(recorder.memory(tensor)) for tensor in self.results}
        shown = [*self._read, *recorder.drawn_like]
        for operand, result, location in self._copies:
            old, new = recorder.memory(operand), recorder.memory(result)
            is_held = id(old) in returned or old.birth == 0 or old.join is not None
            if not written & {id(old), id(new)} and not (is_held and id(new) in returned):
                continue
            shown.append(operand)
            may_be_small = old is not new and any(map(depends_on_data, operand.shape))
            if may_be_small and location not in hints.decided:
                hints.decided.add(location)
                raise Restart
        for result in self.results:  # A run would give a contiguous copy, in the place of a view.
            if recorder.memory(result).join and recorder.blame_for_layout(result):
                others = [x for x in self.results if x is not result]
                shown += [result] * recorder.may_share_memory(result, others)
        for tensor in shown:
            if site := recorder.blame_for_layout(tensor):
                raise hints.peel_first(site)
