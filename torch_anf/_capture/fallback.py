"""Telling the user what runs through PyTorch, and where it is in their code."""

import contextlib
import contextvars
import functools
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

LOOP_MEMORY = 1 << 30  # The default, in bytes.

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, _PACKAGE + os.sep
_FROM_FX = "<eval_with_key>"  # The file of a graph module's generated code.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class FallbackWarning(UserWarning):
    """Part of a program could not be compiled, and runs through PyTorch."""

    __module__ = "torch_anf"


class UnsupportedError(RuntimeError):
    """Part of a program could not be compiled, and `strict` forbids falling back."""

    __module__ = "torch_anf"


class Location(NamedTuple):
    file: str
    line: int


class Refusal(NamedTuple):
    """What cannot be compiled, as `Reporter.report` takes it."""

    construct: str
    location: Location
    caller: Location | None = None


class Unsupported(Exception):
    """Abandons a recording. The message names the construct."""

    location: Location | None = None


class Split(Unsupported):
    """The statement calls what drives a step: PyTorch's engine, DDP, FSDP2 or L-BFGS.

    Python runs it between two compiled programs, and that is no fallback.
    """


SPLIT = "a split"  # The construct of a refusal that is no fallback.


@functools.lru_cache(maxsize=1024)
def frames(stack_trace: str) -> tuple[tuple[Location, str], ...]:
    """Each frame's place and function name in a formatted stack, outermost first."""
    found = _FRAME.findall(stack_trace)
    return tuple((Location(file, int(line)), function) for file, line, function in found)


def user_location(stack_trace: str) -> Location | None:
    """The innermost frame of a formatted stack that is the user's, or else the outermost."""
    places = [place for place, _ in frames(stack_trace)]
    users = [place for place in places if not place.file.startswith(_LIBRARIES)]
    return users[-1] if users else next(iter(places), None)


def caller_location() -> Location:
    """The user's line that is running now."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return Location(frame.f_code.co_filename, line)
    return Location("<unknown>", 0)


def describe(obj: object) -> tuple[str, Location]:
    """A callable's name, and where the user wrote it or else is using it."""
    function = getattr(obj, "forward", None) if isinstance(obj, torch.nn.Module) else obj
    code = getattr(function, "__code__", None)
    name = getattr(obj, "__name__", None) or type(obj).__name__
    if code is None or code.co_filename.startswith((*_LIBRARIES, _FROM_FX)):
        return name, caller_location()
    return name, Location(code.co_filename, code.co_firstlineno)


@functools.lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package, and so is not the user's."""
    return file.startswith((*_LIBRARIES, _STANDARD_LIBRARY, "<frozen", _FROM_FX)) or bool(
        {"site-packages", "dist-packages"}.intersection(file.split(os.sep))
    )


def _calling_line() -> Location | None:
    stack = (Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((place for place in stack if not is_installed(place.file)), None)


class Reporter:
    """Warns once for each source line and cause that falls back or, if strict, raises.

    Every part of a compiled function shares one, so it also carries that function's `loop_memory`.
    """

    def __init__(self, strict: bool, loop_memory: int = LOOP_MEMORY) -> None:
        if type(loop_memory) is not int or loop_memory <= 0:
            raise ValueError(f"loop_memory must be a positive int of bytes, not {loop_memory!r}")
        self.strict = strict
        self.loop_memory = loop_memory
        self.warned: dict[tuple[str, Location], None] = {}  # In the order of the warnings.

    def report(self, construct: str, location: Location, caller: Location | None = None) -> None:
        """`caller` is the user's line that led to a library's. By default, it is running now."""
        if construct is SPLIT:
            return
        others = () if self.strict else _enclosing.get()
        if any((construct, location) in reporter.warned for reporter in (self, *others)):
            return
        facts = f"{location.file}:{location.line}: torch_anf cannot compile {construct}"
        if is_installed(location.file) and (caller := caller or _calling_line()):
            facts += f" (reached from {caller.file}:{caller.line})"
        if self.strict:
            raise UnsupportedError(facts) from None
        warnings.warn_explicit(f"{facts}; it runs through PyTorch", FallbackWarning, *location)
        self.warned[construct, location] = None

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        """Compiled functions that are called meanwhile do not repeat this one's warnings."""
        token = _enclosing.set((self, *(x for x in _enclosing.get() if x is not self)))
        try:
            yield
        finally:
            _enclosing.reset(token)


_enclosing = contextvars.ContextVar[tuple[Reporter, ...]]("enclosing", default=())
