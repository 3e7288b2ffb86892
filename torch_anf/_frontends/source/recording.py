"""Records one call: runs the interpreter again and again, until it needs no more restarts."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_anf import _compat
from torch_anf._capture import interrupts
from torch_anf._capture.compiler import RecordingError, recording_lock
from torch_anf._capture.fallback import Refusal, Unsupported
from torch_anf._capture.user_rules import BadRule
from torch_anf._frontends.source import (
    blame,
    intrinsics,  # noqa: F401 (It registers them.)
    linking,
)
from torch_anf._frontends.source.interpreter import MAX_DECISIONS
from torch_anf._frontends.source.machine import Machine
from torch_anf._frontends.source.values import Raised, Restart, StagingHints

MAX_RESTARTS = 100
_PYTHON_FRAMES = 20_000  # The interpreter takes a few dozen for each of the user's calls.

# Interprets something, and gives its result.
Program = Callable[[Machine], Any]


@dataclass
class Recording:
    m: Machine
    finished: tuple[Any, ...] = ()  # What `linking.link` takes.
    refusal: Refusal | None = None
    is_doubtful: bool = False  # Only eager can tell a mistake in the program from a limit of ours.


def call_root(m: Machine) -> Any:
    """The program whose root is (function, args, kwargs)."""
    function, args, kwargs = m.outside.root()
    return m.call(function, *args, **m.outside.contents(kwargs))


def record(new_machine: Callable[[StagingHints], Machine], program: Program) -> Recording:
    hints = StagingHints()
    for _ in range(MAX_RESTARTS):
        m = new_machine(hints)
        with (
            recording_lock,
            interrupts.held(),
            _room_to_recurse(),
            without_collections(),
            _compat.faking(m.shapes),
            _compat.keep_modes(),
            m.runner,
        ):
            try:
                return Recording(m, _interpret(m, program))
            except Restart:
                continue
            except BadRule:
                raise
            except Exception as error:
                return _refused(m, _as_unsupported(error))
    return _refused(m, Unsupported(f"code with over {MAX_RESTARTS} places that cannot be staged"))


def _interpret(m: Machine, program: Program) -> tuple[Any, ...]:
    modes = _compat.ambient_modes(), dict(m.hidden_settings)
    with m.recorder:
        if _compat.function_modes(None):
            m.outside.pin_result(_compat.function_modes)
        result = program(m)
        if (_compat.ambient_modes(), m.hidden_settings) != modes:
            raise Unsupported("a function that leaves grad mode or autocast changed")
        return result, *linking.finish(m, result)


def _as_unsupported(error: Exception) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    if isinstance(error, RecursionError):
        failure = Unsupported("data or code that is nested this deeply")
    elif isinstance(error, Raised):
        failure = RecordingError(f"code that may raise {type(error.error).__name__}")
    elif _compat.is_undecidable(error):
        failure = Unsupported("a choice that depends on a size known only at run time")
    else:  # Such as an intrinsic that is given the wrong arguments.
        failure = RecordingError.of(error)
    failure.__cause__ = error
    return failure


def _refused(m: Machine, failure: Unsupported) -> Recording:
    if m.decisions >= MAX_DECISIONS and m.hints.avoided:  # Each trip assumed its way round that.
        return Recording(m, refusal=m.hints.avoided)
    refusal = blame.refusal_for(failure, m.recorder.location)
    return Recording(m, refusal=refusal, is_doubtful=isinstance(failure, RecordingError))


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A recording's many objects would bring on a full one, which takes longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _PYTHON_FRAMES))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
