"""Ctrl-C while a program is recorded.

PyTorch calls a fake tensor's Python code from places in C++ where an exception ends the process. So
the signal waits until the recording is between two calls.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_waiting: list[FrameType | None] = []
_handlers: list[Any] = []  # Those that `_wait` has replaced.


def _wait(number: int, frame: FrameType | None) -> None:
    _waiting.append(frame)


def _is_main_thread() -> bool:
    """The only one that handles signals."""
    return threading.current_thread() is threading.main_thread()


def deliver() -> None:
    if _waiting and _is_main_thread():
        frame, _waiting[:] = _waiting[-1], []
        _handlers[-1](signal.SIGINT, frame)


@contextlib.contextmanager
def held() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if handler is _wait or not callable(handler) or not _is_main_thread():
        yield
        return
    _handlers.append(handler)
    signal.signal(signal.SIGINT, _wait)
    try:
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
            deliver()
        finally:
            _handlers.pop()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For real work in the midst of a recording, which may never end."""
    if signal.getsignal(signal.SIGINT) is not _wait or not _is_main_thread():
        yield
        return
    deliver()
    signal.signal(signal.SIGINT, _handlers[-1])
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _wait)
