"""Telling the user what runs through PyTorch, and where it is in their code."""

import functools
import os
import re
import traceback
import warnings
from typing import NamedTuple

import torch

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


class FallbackWarning(UserWarning):
    """Part of a program could not be compiled, and runs through PyTorch."""

    __module__ = "torch_anf"


class UnsupportedError(RuntimeError):
    """Part of a program could not be compiled, and `strict` forbids falling back."""

    __module__ = "torch_anf"


class Location(NamedTuple):
    file: str
    line: int


class Unsupported(Exception):
    """Abandons a recording. The message names the construct."""

    location: Location | None = None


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
    if code is None or code.co_filename.startswith((*_LIBRARIES, "<eval_with_key>")):
        return name, caller_location()
    return name, Location(code.co_filename, code.co_firstlineno)


class Reporter:
    """Warns once for each source line that falls back or, if strict, raises."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._warned: set[Location] = set()

    def report(self, construct: str, location: Location) -> None:
        facts = f"{location.file}:{location.line}: torch_anf cannot compile {construct}"
        if self.strict:
            raise UnsupportedError(facts) from None
        if location not in self._warned:
            warnings.warn_explicit(f"{facts}; it runs through PyTorch", FallbackWarning, *location)
            self._warned.add(location)

    def forget(self) -> None:
        self._warned.clear()
